import pytest

from tests.frameworks.data import BATCH, SIZE, indices, served_and_marked
from tests.frameworks.host import host

WAYS_TO_SPLIT = [
    ("map", {}),
    ("map", {"dispatch_batches": True}),
    ("stream", {}),
    ("stream", {"dispatch_batches": False}),
]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with host("accelerating", tmp_path_factory.mktemp("accelerate")) as run:
        yield run


@pytest.mark.parametrize("install_first", [True, False])
def test_prepare_and_skip_keep_stoker_and_its_arguments(run, install_first):
    loaders, batches = run("keeps_arguments", install_first)
    assert batches == SIZE // BATCH
    for (kept, rows), count in zip(loaders, (SIZE, 16, 16), strict=True):
        assert kept
        assert served_and_marked(rows)
        assert len(set(indices(rows))) == count


def test_without_install_each_replacement_is_warned_of(run):
    messages, before_any, rows = run("without_install")
    assert before_any == 0
    assert len(messages) == 2
    assert all(
        "Accelerate is replacing" in text and "stoker.install()" in text for text in messages
    )
    assert not any(row.by_stoker for row in rows)


@pytest.mark.parametrize(("kind", "config"), WAYS_TO_SPLIT, ids=str)
def test_two_ranks_share_an_epoch_and_skip_into_it(run, kind, config):
    ranks = run("skipping", kind, config, ranks=2)
    assert {row.index for _, (whole, _) in ranks for row in whole} == set(range(SIZE))
    for torchs, ours in ranks:
        assert served_and_marked(ours[0] + ours[1])
        assert not any(row.by_stoker for row in torchs[0])
        assert [row[:2] for rows in ours for row in rows] == [
            row[:2] for rows in torchs for row in rows
        ]
    first, second = (whole[:BATCH] for _, (whole, _) in ranks)
    assert set(indices(first)).isdisjoint(indices(second))


@pytest.mark.parametrize(
    ("kind", "config", "arguments", "ranks"),
    [
        ("map", {}, {}, 1),
        ("map", {"use_seedable_sampler": True}, {"schedule": "sample"}, 2),
        ("map", {}, {}, 2),
        ("stream", {}, {}, 2),
    ],
    ids=str,
)
def test_load_state_goes_on_as_a_run_that_never_stopped(run, kind, config, arguments, ranks):
    for whole, resumed in run("resuming", kind, config, arguments, ranks=ranks):
        assert served_and_marked(row for batch in whole for row in batch)
        assert resumed == {done: whole[done:] for done in resumed}


def test_a_state_that_was_not_asked_for_is_refused(run):
    with pytest.raises(AssertionError, match=r"RuntimeError: .*\nFix: .*use_stateful_dataloader"):
        run("state_that_was_not_kept")


def test_a_loader_of_torchdatas_stays_torchdatas(run):
    kind, rows = run("torchdatas_loader")
    assert (kind, indices(rows)) == ("StatefulDataLoader", list(range(SIZE)))


def test_an_excluded_loader_stays_torchs_when_it_is_prepared(run):
    rows, workers, served = run("excluded")
    assert (indices(rows), workers, served) == (list(range(SIZE)), 0, False)
    assert not any(row.transforms for row in rows)


def test_hooks_that_do_not_all_fit_are_left_out_and_warned_of(run):
    (message,), is_untouched = run("with_a_renamed_method")
    assert is_untouched
    assert "lacks _fetch_batches" in message
