"""schedule="sample": workers share each batch out, and nobody can tell from the result."""

import os
import threading

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.utils.data import Subset, TensorDataset, default_collate

from stoker import DataLoader, SharedList
from tests.support.compare import assert_same, record_run, values
from tests.support.datasets import (
    BAD,
    IMAGE,
    SIZE,
    Augmented,
    Computed,
    Stream,
    draws,
    faulty,
    image,
    raiser,
    with_draws,
)
from tests.support.events import block_forever
from tests.support.messages import assert_mentions, stall_reports, stoker_warnings, warns_once
from tests.support.processes import die, wait_until_idle, worker_pids
from tests.support.samples import build, recipes
from tests.support.schedules import assert_any_count_agrees, run_by_sample, split_into

pytestmark = pytest.mark.usefixtures("one_torch_thread")

IMAGE_BYTES = 4 * int(np.prod(IMAGE))


@pytest.fixture
def in_threes(monkeypatch):
    split_into(3, monkeypatch)


def noisy_image(index):
    return {"image": image(index) + torch.rand(()), "about": [with_draws(index), f"name {index}"]}


def by_sample(dataset, batch_size=8, workers=2, **options):
    return DataLoader(dataset, batch_size, num_workers=workers, schedule="sample", **options)


def test_workers_load_parts_of_the_first_batch_at_once(journal):
    def load(index):
        if index in (0, 7):
            journal.add(index)
            journal.wait_for(2)
        return index

    assert values(by_sample(Computed(load, 24))) == list(range(24))


def test_a_slow_sample_does_not_idle_the_other_worker(flag):
    def load(index):
        if index == 0:
            flag.wait()
        if index == 4 * 8:  # beyond the four batches that torch would have asked for
            flag.set()
        return index

    assert values(by_sample(Computed(load, 80))) == list(range(80))


def test_out_of_order_a_slow_batch_is_overtaken(flag):
    iterator = iter(by_sample(faulty(flag.wait, [0], 40), 1, in_order=False))
    first = next(iterator).tolist()
    flag.set()
    assert first != [0]
    assert sorted(first + values(iterator)) == list(range(40))


@pytest.mark.usefixtures("in_threes")
@settings(
    max_examples=10,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
    phases=["generate"],
)
@given(recipes, st.sampled_from([None, 1, 4, 7]), st.booleans(), st.integers(1, 3))
def test_nested_samples_are_batched_as_torch_would(recipe, batch_size, shuffle, workers):
    dataset = Computed(lambda index: (build(recipe, index), draws()), 17)
    batches = assert_any_count_agrees(dataset, [workers], batch_size=batch_size, shuffle=shuffle)
    (want,) = record_run(torch.utils.data.DataLoader(dataset, batch_size, shuffle), [None])
    assert_same([batch[0] for batch in batches], [batch[0] for batch in want["batches"]])


@pytest.mark.usefixtures("in_threes")
@pytest.mark.parametrize("persistent", [False, True])
def test_early_breaks_leave_later_epochs_alike(persistent):
    dataset, epochs = Augmented(noisy_image, 45), (2, None, 1)
    options = {"batch_size": 8, "shuffle": True}
    got = run_by_sample(dataset, 3, epochs, persistent_workers=persistent, **options)
    assert_same(got, run_by_sample(dataset, 0, epochs, **options))


def test_fresh_interpreters_give_the_same_batches():
    dataset = Augmented(SharedList(map(image, range(20))).__getitem__, 20)
    options = {"batch_size": 6, "shuffle": True, "epochs": (1, None)}
    fresh = {"multiprocessing_context": "forkserver", "persistent_workers": True}
    got = run_by_sample(dataset, 2, **fresh, **options)
    assert_same(got, run_by_sample(dataset, 0, **options))


IRREGULAR = {
    "another dtype in one part": lambda n: image(n).double() if n % 8 > 5 else image(n),
    "another dtype within a part": lambda n: image(n).double() if n % 8 == 1 else image(n),
    "arrays among tensors": lambda n: image(n) if n % 8 == 4 else image(n).numpy(),
    "keys in another order": lambda n: dict([("a", image(n)), ("b", -image(n))][:: (-1) ** n]),
    "an extra key": lambda n: {"a": image(n), **({"b": image(n)} if n % 8 else {})},
    "one tensor twice": lambda n: [image(n)] * 2,
    "a size for each batch": lambda n: torch.full((1 + n // 8 % 2 * 90_000,), float(n)),
}


@pytest.mark.usefixtures("in_threes")
@pytest.mark.parametrize("kind", IRREGULAR)
def test_irregular_samples_give_torchs_batches(kind):
    dataset = Computed(IRREGULAR[kind], 24)
    assert_same(list(by_sample(dataset)), list(torch.utils.data.DataLoader(dataset, 8)))


@pytest.mark.usefixtures("in_threes")
@pytest.mark.parametrize("odd", [[3, 4, 5], [4]])
def test_unequal_shapes_raise_as_in_torch_and_the_epoch_goes_on(odd):
    iterator = iter(by_sample(Computed(lambda n: image(n)[: 1 if n in odd else 3], 16)))
    with pytest.raises(RuntimeError) as caught:
        next(iterator)
    assert_mentions(caught.value, rf"sample {odd[0]}\b", r"1, 160, 160")
    assert next(iterator)[:, 0, 0, 0].tolist() == list(range(8, 16))


@pytest.mark.usefixtures("in_threes")
def test_uneven_and_empty_batches_from_a_batch_sampler():
    keys = [[5], [], [9, 9, 9, 1, 2, 3, 4], [0, 1]]
    batches = assert_any_count_agrees(Computed(with_draws), batch_sampler=keys, collate_fn=list)
    assert [[sample[0] for sample in batch] for batch in batches] == keys
    assert len(set(batches[2])) == 7


@pytest.mark.usefixtures("route", "in_threes")
def test_a_custom_collate_sees_its_whole_batch_and_draws_alike():
    def mix(samples):
        return len(samples), draws(), default_collate(samples)

    batches = assert_any_count_agrees(Computed(noisy_image, 20), batch_size=8, collate_fn=mix)
    assert [batch[0] for batch in batches] == [8, 8, 4]
    assert len({batch[1] for batch in batches}) == 3


@pytest.mark.usefixtures("in_threes")
def test_a_custom_collate_may_take_samples_that_cannot_be_pickled():
    dataset = Computed(lambda index: (threading.Lock(), with_draws(index)), 20)
    batches = assert_any_count_agrees(
        dataset, batch_size=8, collate_fn=lambda samples: [sample[1] for sample in samples]
    )
    assert [sample[0] for batch in batches for sample in batch] == list(range(20))


@pytest.mark.parametrize("place", ["dataset", "collate_fn"])
def test_sums_have_the_same_last_bits_without_workers(place):
    def total(_):
        return torch.rand(1_000_003).sum(), torch.get_num_threads()

    dataset, collate = (Computed(total, 4), None) if place == "dataset" else (Computed(), total)
    torch.set_num_threads(2)
    assert_any_count_agrees(dataset, batch_size=4, collate_fn=collate)
    assert torch.get_num_threads() == 2


class Padded(Computed):
    def __getitems__(self, keys):
        if BAD in keys:
            raise OSError("unreadable")
        return [(key, len(keys), max(keys), draws()) for key in keys]


@pytest.mark.usefixtures("in_threes")
@pytest.mark.parametrize("wrap", [lambda d: d, lambda d: Subset(d, range(16))], ids=["", "Subset"])
def test_getitems_sees_its_whole_batch(wrap):
    batches = assert_any_count_agrees(wrap(Padded()), batch_size=8)
    assert values(batch[1] for batch in batches) == [8] * 16
    assert values(batch[2] for batch in batches) == [7] * 8 + [15] * 8


def test_a_tensor_dataset_is_shuffled_alike():
    dataset = TensorDataset(torch.arange(50), torch.rand(50, 3))
    batches = assert_any_count_agrees(dataset, epochs=(2, None), batch_size=8, shuffle=True)
    assert len(set(values(batch[0] for batch in batches))) == 16


@pytest.mark.usefixtures("in_threes")
def test_the_first_bad_sample_of_a_batch_is_the_one_raised():
    iterator = iter(by_sample(faulty(raiser(KeyError, "lost"), [BAD, BAD + 5])))
    assert values(next(iterator) for _ in range(BAD // 8)) == list(range(BAD - 1))
    with pytest.raises(KeyError) as caught:
        next(iterator)
    assert_mentions(caught.value, f"sample {BAD}")
    assert values(iterator) == list(range(BAD + 7, SIZE))


@pytest.mark.usefixtures("in_threes")
@pytest.mark.parametrize("collate", [None, list])
@pytest.mark.parametrize("policy", ["skip", "replace"])
def test_error_policies_do_not_depend_on_workers(policy, collate):
    one, a_part, a_batch = [1], [11, 12, 13], range(16, 24)
    dataset = faulty(raiser(OSError), [*one, *a_part, *a_batch], 36, noisy_image)
    with stoker_warnings() as texts:
        batches = assert_any_count_agrees(
            dataset, batch_size=8, on_error=policy, collate_fn=collate
        )
    sizes = [len(batch if collate else batch["image"]) for batch in batches]
    assert sizes == ([7, 5, 1, 8, 4] if policy == "skip" else [8, 8, 8, 8, 4])
    assert len(texts) == 2


@pytest.mark.parametrize("policy", ["skip", "replace"])
def test_error_policies_with_getitems(policy):
    with stoker_warnings():
        batches = assert_any_count_agrees(Padded(size=SIZE), batch_size=8, on_error=policy)
    keys = values(batch[0] for batch in batches)
    assert BAD not in keys
    assert len(keys) == SIZE - (policy == "skip")


@pytest.mark.usefixtures("in_threes")
@pytest.mark.parametrize("workers", [0, 2])
def test_max_errors_counts_over_the_parts(workers):
    dataset = faulty(raiser(OSError), [0, 3, 6], 16)
    with stoker_warnings(), pytest.raises(OSError, match="max_errors=2"):
        list(by_sample(dataset, workers=workers, on_error="skip", max_errors=2))


@pytest.mark.usefixtures("in_threes")
@pytest.mark.parametrize("place", ["dataset", "collate_fn"])
def test_a_restart_changes_nothing(place, flag):
    def load(index):
        if place == "dataset" and index == 12 and flag.claim():
            die()
        return noisy_image(index)

    def collate(samples):
        if flag.claim():
            die()
        return draws(), default_collate(samples)

    dataset = Augmented(load, 32)
    options = {"batch_size": 8, "collate_fn": collate if place == "collate_fn" else None}
    with warns_once("SIGKILL"):
        got = run_by_sample(dataset, 2, **options)
    assert_same(got, run_by_sample(dataset, 0, **options))


@pytest.mark.usefixtures("in_threes")
@pytest.mark.parametrize(
    ("policy", "fault", "timeout"),
    [("skip", die, 0), ("replace", die, 0), ("replace", block_forever, 0.5)],
)
def test_a_sample_that_kills_or_hangs_is_dropped_like_one_that_raises(policy, fault, timeout):
    options = {"batch_size": 8, "on_error": policy}
    with stoker_warnings():
        got = run_by_sample(faulty(fault, [12], 24, noisy_image), 2, timeout=timeout, **options)
        want = run_by_sample(faulty(raiser(OSError), [12], 24, noisy_image), 0, **options)
    assert_same(got, want)


@pytest.mark.usefixtures("in_threes")
def test_a_sample_that_always_kills_is_named():
    with stoker_warnings(), pytest.raises(RuntimeError) as caught:
        list(by_sample(faulty(die, [BAD + 3])))
    assert_mentions(caught.value, BAD + 3, "SIGKILL", "on_error")


@pytest.mark.quick_start
@pytest.mark.usefixtures("in_threes")
def test_a_stall_in_a_later_part_names_its_sample(flag):
    with stall_reports(flag) as texts:
        batches = list(by_sample(faulty(flag.wait, [BAD + 3]), stall_warning=0.3))
    assert values(batches) == list(range(SIZE))
    assert_mentions(texts[0], BAD + 3)


@pytest.mark.usefixtures("route", "in_threes")
@pytest.mark.parametrize("collate", [None, lambda samples: default_collate(samples)])
def test_batches_larger_than_the_memory_limit_get_through_and_can_be_kept(collate):
    dataset = Computed(image, 40)
    got = list(by_sample(dataset, memory_limit=1, collate_fn=collate))
    assert_same(got, list(torch.utils.data.DataLoader(dataset, 8)))


@pytest.mark.usefixtures("in_threes")
def test_memory_limit_bounds_what_is_loaded_ahead(journal):
    dataset = Computed(lambda index: journal.add(index) or image(index), 120)
    iterator = iter(by_sample(dataset, 6, prefetch_factor=8, memory_limit=3 * 6 * IMAGE_BYTES))
    for delivered in range(1, 6):
        next(iterator)
        wait_until_idle(worker_pids(iterator))
        # A worker learns the size of a batch by loading it, so each may be one over the limit.
        assert len(journal.entries()) / 6 - delivered <= 3 + 2
    assert len(list(iterator)) == 15


@pytest.mark.usefixtures("in_threes")
def test_a_healthy_sample_is_loaded_once_and_in_a_worker(journal):
    dataset = Computed(lambda index: journal.add([index, os.getpid()]) or noisy_image(index), 48)
    assert len(list(by_sample(dataset))) == 6
    indices, pids = zip(*journal.entries(), strict=True)
    assert sorted(indices) == list(range(48))
    assert os.getpid() not in pids


def test_an_iterable_dataset_is_refused():
    with pytest.raises(ValueError) as caught:
        DataLoader(Stream(), schedule="sample")
    assert_mentions(caught.value, "schedule", "map-style", "iterable")


def test_an_unknown_schedule_is_refused():
    with pytest.raises(ValueError) as caught:
        DataLoader(Computed(), schedule="samples")
    assert_mentions(caught.value, "'samples'", '"batch"', '"sample"')
