"""on_error="skip" and "replace"."""

import pytest
import torch
from torch.utils.data import Subset

from stoker import DataLoader
from tests.support.compare import values
from tests.support.datasets import BAD, IMAGE, SIZE, Computed, faulty, image, raiser
from tests.support.events import block_forever
from tests.support.messages import assert_mentions, stoker_warnings
from tests.support.processes import die, segfault

any_workers = pytest.mark.parametrize("workers", [0, 2])
either_policy = pytest.mark.parametrize("policy", ["skip", "replace"])

corrupt = raiser(OSError, "corrupt file")


def epoch(loader):
    """The batches, after checking that the loader did not keep its losses to itself."""
    torch.manual_seed(0)
    with stoker_warnings() as texts:
        batches = list(loader)
    assert any(str(index) in text for index in loader.stats().errors for text in texts), texts
    return batches


def all_but(*lost, size=SIZE):
    return [index for index in range(size) if index not in lost]


@any_workers
@pytest.mark.parametrize(
    "wrap", [lambda d: d, lambda d: Subset(d, range(SIZE))], ids=["", "subset"]
)
@pytest.mark.parametrize("fault", [corrupt, raiser(StopIteration)], ids=["error", "stop"])
def test_skip_drops_only_the_bad_samples(fault, wrap, workers):
    bad = [0, 7, BAD, BAD + 1]
    loader = DataLoader(wrap(faulty(fault, bad)), 8, num_workers=workers, on_error="skip")
    batches = epoch(loader)
    assert values(batches) == all_but(*bad)
    assert len(batches) == len(loader)
    assert sorted(loader.stats().errors) == bad


@pytest.mark.usefixtures("route")
def test_skip_leaves_no_hole_in_a_large_batch():
    dataset = faulty(corrupt, [0, 5, 11], 12, image)
    batches = epoch(DataLoader(dataset, 4, num_workers=2, on_error="skip"))
    assert [batch.shape for batch in batches] == [(3, *IMAGE)] * 3
    assert torch.equal(
        torch.cat(batches), torch.stack([image(n) for n in all_but(0, 5, 11, size=12)])
    )


@any_workers
def test_a_batch_left_empty_gets_one_replacement(workers):
    bad = range(8, 12)
    batches = epoch(DataLoader(faulty(corrupt, bad, 20), 4, num_workers=workers, on_error="skip"))
    assert [len(batch) for batch in batches] == [4, 4, 1, 4, 4]
    assert batches[2].item() in all_but(*bad, size=20)


@any_workers
@either_policy
def test_without_batching_the_number_of_samples_holds(policy, workers):
    got = epoch(DataLoader(faulty(corrupt, [3], 8), None, num_workers=workers, on_error=policy))
    assert got.pop(3) in all_but(3, size=8)
    assert got == all_but(3, size=8)


@any_workers
def test_replace_keeps_batch_sizes_and_is_reproducible(workers):
    bad = range(0, SIZE, 3)

    def run():
        return epoch(DataLoader(faulty(corrupt, bad), 8, num_workers=workers, on_error="replace"))

    batches = run()
    assert [len(batch) for batch in batches] == [8] * 20
    assert set(values(batches)) == set(all_but(*bad))
    assert values(run()) == values(batches)


@any_workers
def test_a_replacement_stays_inside_the_subset(workers):
    training_split = Subset(faulty(corrupt, [1, 2]), range(8))
    loader = DataLoader(training_split, 4, num_workers=workers, on_error="replace")
    assert set(values(epoch(loader))) == set(all_but(1, 2, size=8))


@pytest.mark.quick_start
@either_policy
@pytest.mark.parametrize(
    ("fault", "timeout"),
    [(segfault, 0), (die, 0), (block_forever, 1)],
    ids=["segv", "kill", "hang"],
)
def test_samples_that_crash_or_time_out_are_covered_and_cost_no_restarts(fault, timeout, policy):
    loader = DataLoader(
        faulty(fault), 8, num_workers=2, on_error=policy, timeout=timeout, max_restarts=0
    )
    got = values(epoch(loader))
    assert set(got) == set(all_but(BAD))
    assert len(got) == SIZE - (policy == "skip")
    assert loader.stats().errors == [BAD]


@any_workers
def test_max_errors_is_allowed_in_each_epoch(workers):
    dataset = faulty(corrupt, [3, 60, BAD])
    loader = DataLoader(dataset, 8, num_workers=workers, on_error="skip", max_errors=3)
    with stoker_warnings():
        assert values(loader) == values(loader) == all_but(3, 60, BAD)


@any_workers
@either_policy
@pytest.mark.parametrize("bad", [[3, 12, BAD], range(SIZE)], ids=["one too many", "all"])
def test_more_than_max_errors_raises(bad, policy, workers):
    loader = DataLoader(faulty(corrupt, bad), 8, num_workers=workers, on_error=policy, max_errors=2)
    with stoker_warnings(), pytest.raises((OSError, RuntimeError)) as caught:
        list(loader)
    assert_mentions(caught.value, "max_errors", "corrupt file")


@either_policy
def test_a_policy_changes_nothing_in_a_healthy_run(policy):
    loader = DataLoader(Computed(), 4, num_workers=2, on_error=policy)
    assert values(loader) == list(range(16))
    assert loader.stats().errors == []


def test_ctrl_c_inside_a_sample_is_not_skipped():
    with pytest.raises(KeyboardInterrupt):
        list(DataLoader(faulty(raiser(KeyboardInterrupt)), 8, on_error="skip"))


def test_an_error_in_worker_init_is_not_skipped():
    with pytest.raises(OSError, match="corrupt file"):
        list(DataLoader(Computed(), num_workers=1, worker_init_fn=corrupt, on_error="skip"))
