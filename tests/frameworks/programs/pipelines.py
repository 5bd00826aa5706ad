"""WebDataset and albumentations."""

import itertools
import os
import warnings

import albumentations
import numpy as np
import torch
import webdataset
from torch.utils.data import DataLoader as TorchLoader

import stoker
from tests.frameworks.data import BATCH, SIZE, mark, sample, seen
from tests.support.datasets import Computed

PICTURE = (np.arange(32 * 32 * 3) % 251).astype(np.uint8).reshape(32, 32, 3)


def shards():
    names = [f"{os.getpid()}-{shard}.tar" for shard in range(4)]
    for shard, name in enumerate(names):
        with open(name, "wb") as file, webdataset.TarWriter(file) as writer:
            for index in range(shard, SIZE, 4):
                writer.write({"__key__": f"{index:04}", "cls": index, "png": PICTURE})
    dataset = webdataset.WebDataset(
        names, shardshuffle=False, nodesplitter=webdataset.split_by_node
    )
    return dataset.decode("rgb8").to_tuple("cls", "png").map(check_and_describe)


def check_and_describe(decoded):
    assert np.array_equal(decoded[1], PICTURE)
    return sample(decoded[0])


def rows(loader):
    torch.manual_seed(0)
    return [row for batch in loader for row in seen(batch)]


def shards_beside_torch():
    ours = stoker.DataLoader(shards(), BATCH, num_workers=2, batch_transform=mark)
    return rows(ours), rows(TorchLoader(shards(), BATCH, num_workers=2))


def web_loader():
    stoker.install(schedule="sample", threads=4)  # neither can apply to a stream
    loader = webdataset.WebLoader(shards(), batch_size=3, num_workers=2, batch_transform=mark)
    return rows(
        loader.compose(itertools.chain.from_iterable)
        .shuffle(8)
        .batched(BATCH, collation_fn=torch.stack)
    )


class Augmented(Computed):
    def __init__(self):
        super().__init__(size=SIZE)
        steps = [albumentations.RandomResizedCrop((16, 16)), albumentations.GaussNoise(p=1)]
        self.pipeline = albumentations.Compose(steps, seed=7)

    def __getitem__(self, index):
        return sample(index), self.pipeline(image=PICTURE)["image"]


def pictures(loader):
    torch.manual_seed(0)
    return [picture.numpy().tobytes() for _, batch in loader for picture in batch]


def augmented_beside_torch():
    makers = stoker.DataLoader, TorchLoader
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", stoker.StokerWarning)
        runs = [pictures(make(Augmented(), BATCH, num_workers=2)) for make in makers]
    return *runs, [str(w.message) for w in caught if w.category is stoker.StokerWarning]


def augmented_by_sample():
    dataset = Augmented()
    sampler = torch.utils.data.DistributedSampler(dataset)
    loader = stoker.DataLoader(dataset, BATCH, sampler=sampler, num_workers=2, schedule="sample")
    torch.manual_seed(0)
    batches = list(loader)
    described = [row for batch, _ in batches for row in seen(batch)]
    return described, pictures(batches)
