import pytest

from tests.frameworks.data import BATCH, SIZE, indices, served_and_marked
from tests.frameworks.host import host

EVERY = list(range(SIZE))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with host("lightning_fits", tmp_path_factory.mktemp("lightning")) as run:
        yield run


def epoch(steps, number):
    return [row for at, rows in steps if at == number for row in rows]


@pytest.mark.parametrize(("ranks", "in_hook"), [(1, False), (2, False), (2, True)])
def test_fit_and_predict_are_served_and_ranks_share_the_data(run, ranks, in_hook):
    results = run("fit_and_predict", in_hook, ranks=ranks)
    for result in results:
        assert result["kept"] == ("AutoWorkers", 2, 7)
        assert result["batches"] == 2 * SIZE // BATCH // ranks
        assert served_and_marked(epoch(result["steps"], 0))
        assert served_and_marked(result["validated"] + result["predicted"])
    first, second = ([row for r in results for row in epoch(r["steps"], n)] for n in (0, 1))
    assert sorted(indices(first)) == sorted(indices(second)) == EVERY
    assert indices(first) != indices(second)
    assert sorted(row.index for result in results for row in result["predicted"]) == EVERY


def test_stokers_class_may_first_be_imported_in_a_hook(run):
    first, second = run("first_used_in_a_hook", ranks=2)
    assert served_and_marked(first + second)
    assert sorted(indices(first + second)) == EVERY


def test_install_brings_in_loaders_that_were_written_for_torch(run):
    ranks = run("torchs_loader", ranks=2)
    for first, second in zip(*ranks, strict=True):
        assert served_and_marked(first + second)
        assert sorted(indices(first + second)) == EVERY


@pytest.mark.parametrize(
    ("kind", "arguments", "limits", "ranks"),
    [
        ("shuffled", {}, {}, 1),
        ("shuffled", {"persistent_workers": True}, {"max_steps": 20, "limit_val_batches": 0}, 1),
        ("shuffled", {"schedule": "sample"}, {"limit_train_batches": 3}, 1),
        ("stream", {}, {}, 1),
        ("stream", {"num_workers": 0}, {"limit_val_batches": 0}, 1),
        ("shuffled", {"schedule": "sample"}, {}, 2),
        ("own sampler", {"schedule": "sample"}, {}, 2),
    ],
    ids=str,
)
def test_every_checkpoint_goes_on_as_a_run_that_never_stopped(run, kind, arguments, limits, ranks):
    for runs in run("resuming", kind, arguments, limits, ranks=ranks):
        assert runs.keys() >= {"mid-epoch", "last batch", "epoch end"}
        assert "validation end" in runs or "limit_val_batches" in limits
        for checkpoint, (resumed, expected) in runs.items():
            assert resumed == expected != [], checkpoint


def test_other_data_after_an_epochs_end_is_warned_of_and_read_whole(run):
    steps, (message,) = run("going_on_with_other_data")
    assert sorted(indices(epoch(steps, 1))) == list(range(8))
    assert "state is not used" in message


def test_hooks_that_do_not_all_fit_are_left_out_and_warned_of(run):
    (message,), is_untouched, steps = run("with_a_renamed_method")
    assert is_untouched and steps == 2 * SIZE // BATCH
    assert "lacks _load_state_dicts" in message
