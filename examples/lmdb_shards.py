"""Sharded LMDB: a refill thread started in __init__, and a __getitem__ that ignores its index.

torch's workers have no refill thread: each repeats whatever was queued at the fork, then hangs.
stoker sees that workers would get this dataset wrong, loads it in the training process, and warns
with the fix. lmdb_shards_per_worker.py applies that fix.
"""

import os
import pickle
import queue
import tempfile
import threading
import time
from pathlib import Path

import lmdb
import numpy as np
from torch.utils.data import Dataset

from stoker import DataLoader  # was: from torch.utils.data import DataLoader

# Stand-ins for slow storage and for decoding.
SECONDS_PER_SHARD = 0.1
SECONDS_PER_SAMPLE = 0.001


class ShardedRecords(Dataset):
    def __init__(self, shards):
        self.shards = shards
        self.length = sum(shard.stat()["entries"] for shard in shards)
        self.ready_records = queue.Queue(maxsize=512)
        threading.Thread(target=self.refill, daemon=True).start()

    def refill(self):
        for shard in self.shards:
            time.sleep(SECONDS_PER_SHARD)
            with shard.begin() as transaction:
                for _, value in transaction.cursor():
                    self.ready_records.put((value, os.getpid()))

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        value, reader = self.ready_records.get()
        time.sleep(SECONDS_PER_SAMPLE)
        return {**pickle.loads(value), "reader": reader}


def make_shards(folder):
    """Write 8 shards of 256 records and return their environments, open for reading."""
    paths = [str(folder / f"shard{number}") for number in range(8)]
    for number, path in enumerate(paths):
        with lmdb.open(path) as shard, shard.begin(write=True) as transaction:
            for key in range(256 * number, 256 * (number + 1)):
                record = {"id": key, "features": np.random.rand(32).astype(np.float32)}
                transaction.put(b"%08d" % key, pickle.dumps(record))
    # Opened once and kept: lmdb refuses to open a path twice in a process, or again in its forks.
    return [lmdb.open(path, readonly=True, lock=False) for path in paths]


def read_epoch(loader):
    ids, readers = [], set()
    for batch in loader:
        ids += batch["id"].tolist()
        readers.update(batch["reader"].tolist())
    where = "the training process" if readers == {os.getpid()} else f"{len(readers)} workers"
    print(f"{len(ids)} records, {len(set(ids))} distinct, refilled in {where}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        dataset = ShardedRecords(make_shards(Path(temporary)))
        read_epoch(DataLoader(dataset, batch_size=256, num_workers=4))
