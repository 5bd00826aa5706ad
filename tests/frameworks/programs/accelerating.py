"""Accelerate is imported by each program, as some call stoker.install() first."""

import warnings

import torch

import stoker
from tests.frameworks.data import BATCH, SIZE, ResumableStream, mark, sample, seen
from tests.support.datasets import Computed

EXTRAS = {
    "schedule": "sample",
    "threads": 2,
    "device": torch.device("cpu"),
    "batch_transform": mark,
    "on_error": "replace",
    "max_errors": 7,
    "max_restarts": 1,
    "stall_warning": 99.0,
    "memory_limit": 1 << 28,
}


def accelerator(**config):
    from accelerate import Accelerator, DataLoaderConfiguration

    if "data_seed" in config and not hasattr(DataLoaderConfiguration, "data_seed"):
        torch.manual_seed(config.pop("data_seed"))  # which its sampler takes before 1.1
    return Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**config))


def make_loader(kind, **arguments):
    arguments = {"num_workers": 2, "batch_transform": mark, **arguments}
    if kind == "stream":
        return stoker.DataLoader(ResumableStream(), BATCH, **arguments)
    return stoker.DataLoader(Computed(sample, SIZE), BATCH, shuffle=True, **arguments)


def rows(loader):
    return [row for batch in loader for row in seen(batch)]


def keeps_arguments(install_first):
    if install_first:
        stoker.install()
    from accelerate import skip_first_batches

    stoker.install()
    original = make_loader("map", **EXTRAS)
    prepared = accelerator().prepare(original)
    kept = []
    for loader in (prepared, skip_first_batches(prepared, 2), skip_first_batches(original, 2)):
        inner = getattr(loader, "base_dataloader", loader)
        kept.append(({name: getattr(inner, name) for name in EXTRAS} == EXTRAS, rows(loader)))
    return kept, prepared.stats().batches


def without_install():
    from accelerate import skip_first_batches

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", stoker.StokerWarning)
        accelerator().prepare(torch.utils.data.DataLoader(Computed(sample)))
        assert make_loader("map").pin_memory_device == ""
        quiet = len(caught)
        loaded = rows(accelerator().prepare(make_loader("map")))
        skip_first_batches(make_loader("map"), 1)
    return [str(warning.message) for warning in caught], quiet, loaded


def one_epoch(loader, config, skip=0):
    torch.manual_seed(0)
    driver = accelerator(use_seedable_sampler=True, **config)
    loader = driver.prepare(loader)
    return rows(driver.skip_first_batches(loader, skip) if skip else loader)


def skipping(kind, config):
    """A whole epoch and the rest of one, from torch's loader and then from stoker's."""

    def torchs_loader():
        dataset = make_loader(kind).dataset
        return torch.utils.data.DataLoader(dataset, BATCH, shuffle=kind == "map", num_workers=2)

    torchs = [one_epoch(torchs_loader(), config, skip) for skip in (0, 1)]
    stoker.install()
    return torchs, [one_epoch(make_loader(kind), config, skip) for skip in (0, 1)]


def resuming(kind, config, arguments):
    """Three epochs with a checkpoint after each batch of the second, and a run from each."""
    stoker.install()

    def train(checkpoint=None, first_epoch=0):
        torch.manual_seed(0 if checkpoint is None else 1)
        driver = accelerator(use_stateful_dataloader=True, data_seed=0, **config)
        loader = driver.prepare(make_loader(kind, **arguments))
        if checkpoint is not None:
            driver.load_state(checkpoint)
        batches, saved = [], []
        for epoch in range(first_epoch, 3):
            for batch in loader:
                batches.append(seen(batch))
                if checkpoint is None and epoch == 1:
                    driver.save_state(f"after-{len(batches)}")
                    saved.append((len(batches), epoch + loader.end_of_dataloader))
        driver.wait_for_everyone()
        return batches, saved

    whole, saved = train()
    return whole, {done: train(f"after-{done}", epoch)[0] for done, epoch in (saved[0], saved[-1])}


def excluded():
    class Special(torch.utils.data.DataLoader):
        pass

    stoker.install(exclude=Special, num_workers=2, batch_transform=mark)
    prepared = accelerator().prepare(Special(Computed(sample, SIZE), BATCH))
    return rows(prepared), prepared.num_workers, prepared.stats().served


def with_a_renamed_method():
    from accelerate import data_loader

    original = data_loader.DataLoaderAdapter.__init__
    del data_loader.DataLoaderDispatcher._fetch_batches
    stoker.install()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", stoker.StokerWarning)
        accelerator(use_stateful_dataloader=True).prepare(make_loader("map"))
    messages = [str(one.message) for one in caught if one.category is stoker.StokerWarning]
    return messages, data_loader.DataLoaderAdapter.__init__ is original


def state_that_was_not_kept():
    stoker.install()
    prepared = accelerator().prepare(make_loader("map", num_workers=0))
    for _ in prepared:
        return prepared.state_dict()


def torchdatas_loader():
    from torchdata.stateful_dataloader import StatefulDataLoader

    stoker.install()
    loader = StatefulDataLoader(Computed(sample, SIZE), BATCH)
    prepared = accelerator(use_stateful_dataloader=True).prepare(loader)
    return type(prepared.base_dataloader).__name__, rows(prepared)
