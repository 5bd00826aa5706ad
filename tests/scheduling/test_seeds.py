import itertools

import pytest

from stoker.scheduling.seeds import collate_number, epoch_seed, sample_number, seed_for

WORD = 2**32 - 1


def test_an_epochs_seed_depends_on_each_of_its_inputs():
    inputs = list(itertools.product([0, 1, 11, 2**63 - 1], [0, 1, 11], [0, 1], [2, 3]))
    assert len({epoch_seed(*each) for each in inputs}) == len(inputs)


def test_samples_and_collates_have_slots_of_their_own():
    assert (
        len({slot(place) for slot in (sample_number, collate_number) for place in range(99)}) == 198
    )


@pytest.mark.parametrize(("ranks", "same_base"), [(1, True), (3, True), (7, False)])
def test_the_32_bits_that_torch_uses_never_collide_in_an_epoch(ranks, same_base):
    """Hashes of this many would collide about five times."""
    seeds = [epoch_seed(0 if same_base else rank, 0, rank, ranks) for rank in range(ranks)]
    slots = range(210_000 // ranks)
    assert len({seed_for(seed, slot) & WORD for seed in seeds for slot in slots}) == 210_000


def test_neighbouring_slots_get_unlike_seeds():
    words = [seed_for(epoch_seed(0, 0, 0, 1), slot) & WORD for slot in range(1000)]
    flipped = [(a ^ b).bit_count() for a, b in itertools.pairwise(words)]
    assert 14 < sum(flipped) / len(flipped) < 18


def test_a_seed_fits_in_96_bits():
    assert 0 <= seed_for(epoch_seed(2**63 - 1, 10**6, 99_999, 100_000), 2**40) < 2**96
