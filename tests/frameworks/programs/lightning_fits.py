"""Only `torchs_loader` calls stoker.install(): Lightning keeps a loader's class by itself."""

import importlib
import logging
import warnings

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader as TorchLoader

import stoker
from tests.frameworks.data import BATCH, SIZE, ResumableStream, mark, sample, seen
from tests.support.datasets import Computed

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
warnings.filterwarnings("ignore", category=UserWarning, module="lightning")


class Model(lightning.LightningModule):
    def __init__(self, make_loader=None):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
        self.make_loader = make_loader
        self.steps, self.validated = [], []

    def train_dataloader(self):
        return self.make_loader()

    def training_step(self, batch):
        self.steps.append((self.current_epoch, seen(batch)))
        return self.layer(batch[:, :1].float()).square().mean()

    def validation_step(self, batch):
        self.validated += seen(batch)

    def predict_step(self, batch):
        return seen(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-4)


def trainer(epochs, callbacks=(), **arguments):
    ranks = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
    return lightning.Trainer(
        accelerator="cpu",
        devices=ranks,
        strategy="ddp" if ranks > 1 else "auto",
        max_epochs=epochs,
        callbacks=list(callbacks),
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
        logger=False,
        num_sanity_val_steps=0,
        **arguments,
    )


def make_loader(kind="shuffled", size=SIZE, **arguments):
    arguments = {"num_workers": 2, "batch_transform": mark, **arguments}
    if kind == "stream":
        return stoker.DataLoader(ResumableStream(), BATCH, **arguments)
    dataset = Computed(sample, size)
    if kind == "own sampler":
        arguments["sampler"] = stoker.DistributedSampler(dataset)
    return stoker.DataLoader(dataset, BATCH, shuffle=kind == "shuffled", **arguments)


def fit_and_predict(in_hook):
    lightning.seed_everything(0, workers=True)
    extras = {"num_workers": "auto", "threads": 2, "max_errors": 7}
    model, fitter = Model(lambda: make_loader(**extras)), trainer(2)
    fitter.fit(model, None if in_hook else make_loader(**extras), make_loader("in order"))
    used = fitter.train_dataloader
    predicted = fitter.predict(model, make_loader("in order", persistent_workers=True))
    return {
        "steps": model.steps,
        "validated": model.validated,
        "predicted": [row for batch in predicted for row in batch],
        "kept": (type(used.num_workers).__name__, used.threads, used.max_errors),
        "batches": used.stats().batches,
    }


def first_used_in_a_hook():
    def make():
        new_class = importlib.reload(importlib.import_module("stoker.loader")).DataLoader
        return new_class(Computed(sample, SIZE), BATCH, num_workers=2, batch_transform=mark)

    model = Model(make)
    trainer(1).fit(model)
    return [row for _, rows in model.steps for row in rows]


class Subclass(TorchLoader):
    def __init__(self, dataset, **arguments):
        super().__init__(dataset, **arguments)


def torchs_loader():
    early = Subclass(Computed(sample, SIZE), batch_size=BATCH, num_workers=2)
    stoker.install(batch_transform=mark)
    model = Model(lambda: TorchLoader(Computed(sample, SIZE), BATCH, num_workers=2))
    trainer(1).fit(model)
    predicted = trainer(1).predict(model, early)
    return [row for _, rows in model.steps for row in rows], sum(predicted, [])  # noqa: RUF017


class SaveEverywhere(lightning.Callback):
    """In the second epoch, at each place where ModelCheckpoint can."""

    def __init__(self):
        self.steps = {}

    def save(self, trainer, name):
        if trainer.current_epoch == 1:
            self.steps[name] = trainer.global_step
            trainer.save_checkpoint(f"{name}.ckpt")

    def on_train_batch_end(self, trainer, model, outputs, batch, index):
        if index == 0:
            self.save(trainer, "mid-epoch")
        elif trainer.is_last_batch:
            self.save(trainer, "last batch")

    def on_validation_end(self, trainer, model):
        self.save(trainer, "validation end")

    def on_train_epoch_end(self, trainer, model):
        self.save(trainer, "epoch end")


def resuming(kind, arguments, limits):
    def fit(seed, callbacks=(), checkpoint=None):
        lightning.seed_everything(0)
        torch.manual_seed(seed)
        model = Model(lambda: make_loader(kind, **arguments))
        # Lightning may leave out a validation on resuming, so it must not move the generators.
        validation = stoker.DataLoader(torch.zeros(2, 4, dtype=int), generator=torch.Generator())
        fitter = trainer(-1 if "max_steps" in limits else 4, callbacks, **limits)
        fitter.fit(model, None, validation, ckpt_path=checkpoint)
        return model.steps

    saver = SaveEverywhere()
    whole = fit(0, [saver])
    seed = 0 if torch.distributed.is_initialized() else 1  # only rank 0's generators are saved
    return {
        name: (fit(seed, (), f"{name}.ckpt"), whole[step:]) for name, step in saver.steps.items()
    }


def going_on_with_other_data():
    first = lightning.Trainer(max_epochs=1, logger=False, enable_progress_bar=False)
    first.fit(Model(make_loader))
    (saver,) = (found for found in first.callbacks if isinstance(found, ModelCheckpoint))
    model = Model(lambda: make_loader(size=8))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", stoker.StokerWarning)
        trainer(2).fit(model, ckpt_path=saver.best_model_path)
    return model.steps, [str(w.message) for w in caught if w.category is stoker.StokerWarning]


def with_a_renamed_method():
    loops = lightning.pytorch.loops
    original = loops._FitLoop.on_save_checkpoint
    del lightning.pytorch.utilities.CombinedLoader._load_state_dicts
    model = Model(make_loader)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", stoker.StokerWarning)
        trainer(2).fit(model)
    messages = [str(one.message) for one in caught if one.category is stoker.StokerWarning]
    return messages, loops._FitLoop.on_save_checkpoint is original, len(model.steps)
