"""The judgement of workers' first samples, with no process."""

import collections
import types

import numpy as np
import pytest
import torch

from stoker.safety.digests import sample_digest
from stoker.scheduling.repeats import RepeatDetector, Suspicion


class Image(torch.Tensor):
    pass


RECORDS = list(range(32))
SHUFFLED = np.random.default_rng(0).permutation(64).tolist()


def verdict(*streams, is_iterable=True, batch=4, keys=None, ended=False, **evidence):
    """Each stream is the samples of one worker."""
    detector = RepeatDetector(len(streams), is_iterable=is_iterable)
    found = []
    for first in range(0, max(map(len, streams)), batch):
        for worker, stream in enumerate(streams):
            samples = enumerate(stream[first : first + batch], first)
            digests = [sample_digest(keys or (worker, n), sample) for n, sample in samples]
            found.append(detector.add(worker, digests, **evidence))
    for worker in range(len(streams)) if ended else ():
        found.append(detector.add(worker, [], ended=True, **evidence))
    return next(filter(None, found), None)


def noisy(values, scale, seed):
    return (np.array(values) + np.random.default_rng(seed).normal(0, scale, len(values))).tolist()


def beside_noise(values):
    """For two workers, samples with a random field and these values."""
    return [[*zip(noisy([0] * len(values), 1, seed), values, strict=True)] for seed in (1, 2)]


@pytest.mark.parametrize(
    "streams",
    [
        [RECORDS],
        [RECORDS[::2], RECORDS[1::2]],
        [RECORDS, RECORDS, list(range(32, 64))],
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


def test_equal_samples_count_even_if_the_dataset_splits_itself():
    assert verdict(RECORDS, RECORDS, splits=True).field is None


@pytest.mark.parametrize("is_iterable", [False, True])
def test_an_irregular_field_counts_by_itself(is_iterable):
    assert verdict(*beside_noise(SHUFFLED), is_iterable=is_iterable).field == 1
    assert verdict(*beside_noise(SHUFFLED), is_iterable=is_iterable, splits=True)  # a mere seeding
    split = verdict(*beside_noise(SHUFFLED), is_iterable=is_iterable, splits=True, divides=True)
    assert (split is None) == is_iterable


REGULAR = {
    "step": RECORDS,
    "schedule": [0.9**step for step in RECORDS],
    "wave": [np.sin(step / 3) for step in RECORDS],
    "name": [f"sample_{step}" for step in RECORDS],
    "grid": [torch.tensor(divmod(step, 8)) * torch.tensor([11, 1]) for step in RECORDS],
    "positions": [torch.arange(4) + 4 * step for step in RECORDS],
}


@pytest.mark.parametrize("name", REGULAR)
def test_a_field_that_runs_like_a_counter_needs_a_cursor_too(name):
    streams = beside_noise(REGULAR[name])
    assert not verdict(*streams, suspicion=Suspicion.POSSIBLE)
    assert verdict(*streams, suspicion=Suspicion.READS_RECORDS)


@pytest.mark.parametrize("values", [[3] * 64, [step // 2 for step in range(64)], [0, 1, 2] * 20])
def test_a_constant_divided_or_cycling_field_is_no_repeat(values):
    assert not verdict(*beside_noise(values), suspicion=Suspicion.READS_RECORDS)


@pytest.mark.parametrize("kind", [types.SimpleNamespace, collections.UserDict])
def test_any_record_is_compared_field_by_field(kind):
    streams = [[kind(noise=a, name=b) for a, b in each] for each in beside_noise(SHUFFLED)]
    assert verdict(*streams).field == 1


def test_ragged_labels_count():
    assert verdict(*beside_noise([value % 3 for value in SHUFFLED]))


@pytest.mark.parametrize("records", [SHUFFLED, RECORDS])
def test_an_augmentation_does_not_hide_a_cursor(records):
    streams = [noisy(records, 0.5, seed) for seed in (1, 2)]
    found = verdict(*streams, is_iterable=False, suspicion=Suspicion.READS_RECORDS)
    assert not found.is_exact


def test_sorted_records_that_are_rightly_split_are_not_close():
    streams = [noisy(range(worker, 128, 2), 0.1, worker) for worker in range(2)]
    assert not verdict(*streams, is_iterable=False, suspicion=Suspicion.READS_RECORDS)


def test_independent_draws_never_agree_even_on_a_schedule():
    for seed in range(60):
        schedule = [[0] * 64, [1, 5, 9, 2] * 16, np.minimum(np.arange(64), 10)][seed % 3]
        streams = [noisy(schedule, 0.3, [seed, worker]) for worker in range(2)]
        assert not verdict(*streams, batch=16, suspicion=Suspicion.POSSIBLE), seed


def test_map_style_samples_may_agree_for_reasons_of_their_own():
    assert not verdict(SHUFFLED, SHUFFLED, is_iterable=False, keys="the same")
    assert not verdict(SHUFFLED, SHUFFLED, is_iterable=False, batch=1)  # two captions an image
    periodic = SHUFFLED[:16] * 4
    assert not verdict(periodic, periodic, is_iterable=False, batch=16)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda t: t.as_subclass(Image),
        torch.nn.Parameter,
        torch.Tensor.bfloat16,
        lambda t: {"a": {"b": t}},
    ],
    ids=["subclass", "parameter", "bfloat16", "nested"],
)
def test_tensors_are_compared_by_value(wrap):
    images = torch.rand(2, 16, 3, 4, 4, generator=torch.Generator().manual_seed(0))
    first, second = ([wrap(image) for image in part] for part in images)
    assert verdict(first, [wrap(image.clone()) for image in images[0]])
    assert not verdict(first, second)
