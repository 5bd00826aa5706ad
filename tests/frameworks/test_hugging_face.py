import pytest

from tests.frameworks.data import BATCH, SIZE, indices, served_and_marked
from tests.frameworks.host import host
from tests.support.processes import linux_only

pytestmark = linux_only

EVERY = list(range(SIZE))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with host("hugging_face", tmp_path_factory.mktemp("hugging_face")) as run:
        yield run


@pytest.mark.parametrize(
    ("kind", "extras"), [("map", {}), ("map", {"schedule": "sample"}), ("stream", {})], ids=str
)
def test_datasets_give_torchs_batches_with_a_tokenizer_used_before_the_fork(run, kind, extras):
    ours, torchs = run("beside_torch", kind, extras)
    assert {flag for batch in ours for flag in batch.pop("served")} == {1}
    assert {flag for batch in torchs for flag in batch.pop("served")} == {0}
    assert ours == torchs
    assert sorted(index for batch in ours for index in batch["index"]) == EVERY


def test_a_stream_splits_over_ranks_and_their_workers(run):
    first, second = run("stream_over_ranks", ranks=2)
    assert served_and_marked(first + second)
    assert sorted(indices(first + second)) == EVERY


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize(
    "arguments", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}], ids=str
)
def test_a_resumed_stream_loses_nothing_in_that_epoch_or_the_next(run, shuffled, arguments):
    whole, resumed, fast_forwarded = run("resumed_stream", shuffled, arguments)
    assert resumed == whole[5:] != []
    assert fast_forwarded == shuffled


@pytest.mark.parametrize(
    ("kind", "ranks", "saved_at"), [("map", 1, 7), ("map", 2, 4), ("stream", 2, 2)]
)
def test_the_trainer_trains_evaluates_and_resumes(run, kind, ranks, saved_at):
    results = run("training", kind, saved_at, ranks=ranks)
    for trained, evaluated, resumed, (weights, resumed_weights) in results:
        assert served_and_marked(trained + evaluated + resumed)
        assert resumed == trained[saved_at * BATCH :]
        assert resumed_weights == weights
    assert sorted(row.index for trained, *_ in results for row in trained[: SIZE // ranks]) == EVERY
    assert sorted(row.index for _, evaluated, *_ in results for row in evaluated) == EVERY
