"""Verdict: io. Records from LMDB shards, by a thread that workers would lack."""

import queue
import sys
import threading
import time

import lmdb
from torch.utils.data import DataLoader, Dataset


class ShardedRecords(Dataset):
    def __init__(self, shards):
        self.shards, self.ready = shards, queue.Queue(512)
        threading.Thread(target=self.refill, daemon=True).start()

    def refill(self):
        for shard in self.shards:
            with shard.begin() as transaction:
                for _, value in transaction.cursor():
                    self.ready.put(value)

    def __len__(self):
        return 256 * len(self.shards)

    def __getitem__(self, index):
        record = self.ready.get()  # hazard
        time.sleep(0.005)  # cause
        return int(record)


shards = [lmdb.open(f"{sys.argv[1]}/shard{number}", sync=False) for number in range(4)]
for shard in shards:
    with shard.begin(write=True) as transaction:
        for key in range(256):
            transaction.put(b"%08d" % key, b"%d" % key)
for _ in DataLoader(ShardedRecords(shards), batch_size=32, num_workers=4):
    pass
