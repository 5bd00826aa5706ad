"""How many shared buffers a loader keeps."""

import torch
from torch.utils.data import IterableDataset, get_worker_info

from stoker import DataLoader
from stoker.transport.slab import Slab
from stoker.transport.slab_pool import SlabPool
from tests.support.datasets import Computed
from tests.support.leaks import descriptors
from tests.support.processes import linux_only


def large(index):
    return torch.full((100_000,), float(index))


def slabs():
    return sum("stoker-slab" in descriptor for descriptor in descriptors())


class Halves(IterableDataset):
    def __iter__(self):
        return map(large, range(get_worker_info().id, 12, 2))


@linux_only
def test_between_epochs_a_loader_keeps_at_most_a_window_and_one():
    with DataLoader(Computed(large, 24), 2, num_workers=2) as loader:
        kept = list(loader)
        assert len(kept) == 12  # each has taken a slab of its own
        del kept
        assert sum(map(len, loader)) == 24
        assert 0 < slabs() <= 5


def test_a_stream_of_large_batches_ends_cleanly_each_epoch():
    with DataLoader(Halves(), 2, num_workers=2, prefetch_factor=8) as loader:
        for _ in range(3):
            assert sorted(row[0].item() for batch in loader for row in batch) == list(range(12))


def test_the_slabs_of_a_wider_window_stay_for_one_more_epoch():
    pool, dropped = SlabPool(), []
    pool.window = 2
    pool.look_further(6)
    for _ in range(7):
        pool.put(Slab.create())
    for _ in range(3):
        pool.end_epoch()
        dropped.append(len(pool.dropped))
    pool.clear()
    assert dropped == [0, 0, 4]
