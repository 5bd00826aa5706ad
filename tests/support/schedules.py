"""Comparisons between worker counts under schedule="sample"."""

from stoker import DataLoader
from stoker.scheduling.policies import SplitBatches
from tests.support.compare import assert_same, record_run


def split_into(size, monkeypatch):
    """Split every batch that can be, where cheap samples would soon be sent as whole batches."""

    def part_size(self, batch_size, workers):
        return min(size, batch_size) if self.splits else batch_size

    monkeypatch.setattr(SplitBatches, "part_size", part_size)


def run_by_sample(dataset, workers, epochs=(None,), seed=0, **options):
    with DataLoader(dataset, num_workers=workers, schedule="sample", **options) as loader:
        run = record_run(loader, epochs, seed)
        assert loader.stats().workers == workers
    return run


def assert_any_count_agrees(dataset, counts=(2,), epochs=(None,), **options):
    """Returns the batches of the first epoch."""
    want = run_by_sample(dataset, 0, epochs, **options)
    for workers in counts:
        assert_same(run_by_sample(dataset, workers, epochs, **options), want, f"{workers} workers")
    return want[0]["batches"]
