"""The Trainer, datasets and fast tokenizers. Nothing is downloaded."""

import contextlib
import io
import itertools
import json
import os
import warnings

import datasets
import tokenizers
import torch
import transformers
from datasets.distributed import split_dataset_by_node
from torch.utils.data import DataLoader as TorchLoader
from transformers import (
    DataCollatorWithPadding,
    DistilBertConfig,
    DistilBertForSequenceClassification,
    PreTrainedTokenizerFast,
    Trainer,
    TrainingArguments,
)

import stoker
from tests.frameworks.data import BATCH, SIZE, Seen, in_stokers_worker

datasets.disable_progress_bars()
transformers.logging.disable_progress_bar()
transformers.logging.set_verbosity_error()

WORDS = ["[PAD]", "[UNK]", "coal", "steam", "fire"]
RECORDS = [
    {"index": index, "text": " ".join(WORDS[2:][: 1 + index % 3] * 2), "label": index % 2}
    for index in range(SIZE)
]


def used_tokenizer():
    """Its Rust thread pool is running, and so is missing in a fork."""
    os.environ.pop("TOKENIZERS_PARALLELISM", None)
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, pad_token="[PAD]")
    threads = len(os.listdir("/proc/self/task"))
    tokenizer([record["text"] for record in RECORDS] * 50)
    assert len(os.listdir("/proc/self/task")) > threads
    return tokenizer


def stream_from_files():
    names = [f"{os.getpid()}-{shard}.jsonl" for shard in range(4)]
    for shard, name in enumerate(names):
        with open(name, "w") as file:
            file.writelines(json.dumps(record) + "\n" for record in RECORDS[shard::4])
    return datasets.load_dataset("json", data_files=names, split="train", streaming=True)


def tokenized(kind, tokenizer):
    def encode(rows):
        encoded = tokenizer(rows["text"], padding=True, return_token_type_ids=False)
        served = [int(in_stokers_worker())] * len(rows["text"])
        return {**encoded, "index": rows["index"], "label": rows["label"], "served": served}

    if kind == "map":
        return datasets.Dataset.from_list(RECORDS).with_transform(encode)
    return stream_from_files().map(encode, batched=True, batch_size=3, remove_columns="text")


def mark(batch):
    return {**batch, "transforms": batch.get("transforms", 0 * batch["index"]) + 1}


def seen(batch):
    columns = (batch[name].tolist() for name in ("index", "served", "transforms"))
    return [Seen(index, 0, *rest) for index, *rest in zip(*columns, strict=True)]


def plain(batches):
    return [{name: column.tolist() for name, column in batch.items()} for batch in batches]


def beside_torch(kind, extras):
    tokenizer = used_tokenizer()
    dataset = tokenized(kind, tokenizer)
    if kind == "stream":
        dataset = dataset.shuffle(seed=0, buffer_size=4)
    arguments = {
        "num_workers": 2,
        "shuffle": kind == "map",
        "collate_fn": DataCollatorWithPadding(tokenizer),
    }
    runs = []
    for make, more in ((stoker.DataLoader, extras), (TorchLoader, {})):
        torch.manual_seed(0)
        runs.append(plain(make(dataset, BATCH, **arguments, **more)))
    return runs


def stream_over_ranks():
    tokenizer, group = used_tokenizer(), torch.distributed
    share = split_dataset_by_node(
        tokenized("stream", tokenizer), group.get_rank(), group.get_world_size()
    )
    collate = DataCollatorWithPadding(tokenizer)
    loader = stoker.DataLoader(share, 3, num_workers=2, collate_fn=collate, batch_transform=mark)
    return [row for batch in loader for row in seen(batch)]


def resumed_stream(shuffled, arguments):
    """Two epochs, and the same from a checkpoint in the first."""

    def make():
        stream = stream_from_files()
        stream = stream.shuffle(seed=0, buffer_size=4) if shuffled else stream
        return stoker.DataLoader(stream, 2, **arguments)

    given = []
    with make() as loader:
        for batch in itertools.chain(loader, loader):
            given.append(batch["index"].tolist())
            if len(given) == 5:
                torch.save(loader.state_dict(), "state.pt")
    with make() as loader, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", stoker.StokerWarning)
        loader.load_state_dict(torch.load("state.pt", weights_only=True))
        resumed = [batch["index"].tolist() for batch in itertools.chain(loader, loader)]
    return given, resumed, any("fast-forwarded" in str(warning.message) for warning in caught)


class Recording(Trainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        (self.trained if model.training else self.evaluated).extend(seen(inputs))
        inputs = {name: inputs[name] for name in ("input_ids", "attention_mask", "labels")}
        return super().compute_loss(model, inputs, *args, **kwargs)


def training(kind, saved_at):
    """Two epochs with an evaluation, and the same again from a checkpoint."""
    stoker.install(batch_transform=mark)
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    steps, tokenizer = SIZE // BATCH // ranks, used_tokenizer()

    def train(checkpoint=None):
        torch.manual_seed(0)
        config = DistilBertConfig(vocab_size=5, dim=8, hidden_dim=8, n_layers=1, n_heads=1)
        arguments = TrainingArguments(
            "run",
            max_steps=2 * steps,
            save_steps=saved_at,
            per_device_train_batch_size=BATCH,
            per_device_eval_batch_size=BATCH,
            dataloader_num_workers=2,
            remove_unused_columns=False,
            use_cpu=True,
            disable_tqdm=True,
            report_to="none",
        )
        trainer = Recording(
            DistilBertForSequenceClassification(config),
            arguments,
            DataCollatorWithPadding(tokenizer, padding="max_length", max_length=6),
            tokenized(kind, tokenizer),
        )
        trainer.trained, trainer.evaluated = [], []
        trainer.train(checkpoint)
        return trainer

    with contextlib.redirect_stdout(io.StringIO()):
        whole = train()
        whole.evaluate(tokenized("map", tokenizer))
        resumed = train(f"run/checkpoint-{saved_at}")
    weights = [trainer.model.classifier.weight.tolist() for trainer in (whole, resumed)]
    return whole.trained, whole.evaluated, resumed.trained, weights
