import pytest

from stoker.scheduling.repeats import Repeats

RECORDS = list(range(32))


def verdict(*streams, ended=False, splits=False):
    """A stream is of digests, or of numbers that stand for samples with one field."""
    repeats = Repeats(len(streams))
    for worker, stream in enumerate(streams):
        digests = [each if isinstance(each, tuple) else (each,) for each in stream]
        told = repeats.add(worker, digests, splits=splits, ended=ended)
    return told


def test_it_is_told_only_once_every_worker_has_given_enough():
    repeats = Repeats(3)
    told = [repeats.add(w, [(n,)], splits=False, ended=False) for n in RECORDS for w in range(3)]
    assert not any(told[:6]) and told[-1]
    assert told.index(True) % 3 == 2


@pytest.mark.parametrize(
    "streams",
    [
        [RECORDS],
        [RECORDS[::2], RECORDS[1::2]],
        [RECORDS, RECORDS, range(32, 64)],
        [RECORDS, []],
        [[0, 1] * 16] * 2,
        [[7]] * 2,
    ],
    ids=["one worker", "split", "one differs", "one is empty", "few values", "one record"],
)
@pytest.mark.parametrize("ended", [False, True])
def test_what_proves_nothing(streams, ended):
    assert not verdict(*streams, ended=ended)


@pytest.mark.parametrize("streams", [[[1, 2, 3]] * 2, [RECORDS, RECORDS[::-1]]])
def test_short_or_shuffled_streams_count_once_they_have_ended(streams):
    assert not verdict(*streams)
    assert verdict(*streams, ended=True)


def test_one_field_alike_counts_unless_the_dataset_splits_itself():
    augmented = [[(n, 100 * worker + n) for n in RECORDS] for worker in range(2)]
    assert verdict(*augmented)
    assert not verdict(*augmented, splits=True)
    assert verdict(RECORDS, RECORDS, splits=True)
