"""The dataset of lmdb_shards.py, unchanged, with a refill thread in each of 4 workers.

PerWorker builds the dataset inside each worker, where its thread then lives. Copies over the same
shards would all start at the first record, so the factory gives each worker its own.
"""

import tempfile
from pathlib import Path

from lmdb_shards import ShardedRecords, make_shards, read_epoch
from torch.utils.data import get_worker_info

from stoker import DataLoader, PerWorker


def this_workers_records(shards):
    info = get_worker_info()
    if info is None:
        return ShardedRecords(shards)
    # Batches are dealt to workers in turn, so each share must hold the same number of whole
    # batches. For shards of uneven sizes, make the dataset an IterableDataset.
    return ShardedRecords(shards[info.id :: info.num_workers])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        dataset = PerWorker(this_workers_records, make_shards(Path(temporary)))
        read_epoch(DataLoader(dataset, batch_size=256, num_workers=4))
