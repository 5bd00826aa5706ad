"""lmdb_shards.py on stoker's LmdbShards reader: no refill thread, and each record once."""

import pickle
import tempfile
import time
from pathlib import Path

from lmdb_shards import SECONDS_PER_SAMPLE, make_shards

from stoker import DataLoader
from stoker.readers import LmdbShards


def decode(key, value):
    time.sleep(SECONDS_PER_SAMPLE)
    return pickle.loads(value)


def main(folder):
    for shard in make_shards(folder):
        shard.close()
    records = LmdbShards(folder, decode)
    loader = DataLoader(records, 256, sampler=records.sampler(), num_workers="auto", threads="auto")
    ids = [number for batch in loader for number in batch["id"].tolist()]
    print(f"{len(ids)} records, {len(set(ids))} distinct")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
