"""Trains with DDP on a stream that is split unevenly. It names stoker only to read its stats."""

import argparse
import glob
import itertools
import json
import os
import warnings

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

parser = argparse.ArgumentParser()
parser.add_argument("library", choices=["datasets", "webdataset"])
parser.add_argument("--workers", type=int, default=0)
parser.add_argument("--save-after", type=int)
parser.add_argument("--resume", action="store_true")
options = parser.parse_args()
dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()


def report(kind, value):
    with open(f"{kind}-{rank}.json", "w") as file:
        json.dump(value, file)


def end_the_hang(message, category, *_):
    if category.__name__ == "StokerWarning" and "went on" in str(message):
        report("warning", str(message))
        os._exit(3)


warnings.showwarning = end_the_hang
if options.library == "datasets":
    import datasets
    from datasets.distributed import split_dataset_by_node

    files = sorted(glob.glob("*.jsonl"))
    stream = datasets.load_dataset("json", data_files=files, split="train", streaming=True)
    stream = split_dataset_by_node(stream, rank, ranks)
else:
    import webdataset

    settings = {"nodesplitter": webdataset.split_by_node, "shardshuffle": False}
    stream = webdataset.WebDataset(sorted(glob.glob("*.tar")), empty_check=False, **settings)
    stream = stream.map(lambda sample: {"number": int(sample["txt"])})

model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
optimiser = torch.optim.SGD(model.parameters(), 1e-6)
loader = DataLoader(stream, 2, num_workers=options.workers)
first_epoch, steps, epochs = 0, itertools.count(1), []
if options.resume:
    state = torch.load(f"state-{rank}.pt", weights_only=True)
    loader.load_state_dict(state)
    first_epoch = state["epoch"]
for _ in range(first_epoch, 2):
    epochs.append([])
    for batch in loader:
        model(batch["number"].float()[:, None]).sum().backward()
        optimiser.step()
        epochs[-1].append(batch["number"].tolist())
        if next(steps) == options.save_after:
            torch.save(loader.state_dict(), f"state-{rank}.pt")
report("result", {"epochs": epochs, "stats": loader.stats().to_dict()})
dist.barrier()
dist.destroy_process_group()
