"""BucketSampler in fine-tuning, and what the samplers themselves cost.

The model is the pretrained all-MiniLM-L6-v2 from the Hugging Face Hub, with a new head, trained by
AdamW on the CPU to tell which module of Python's standard library a docstring is from. Texts are
cut at 128 tokens, and each batch is padded to its longest. Only real tokens are counted. Every
contender uses stoker's loader, and each run is the next few steps of its epoch.
"""

import ast
import itertools
import sysconfig
import time
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.harness import row

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MAX_LENGTH = 128
BATCH_SIZE = 16
BASELINE = "shuffled batches"
BUDGETS = {
    "BucketSampler by count": {"batch_size": BATCH_SIZE},
    "BucketSampler by tokens": {"max_tokens": 1024},
}


def docstrings():
    """Each text, and the number of its module."""
    for label, path in enumerate(sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and ast.get_docstring(node):
                yield ast.get_docstring(node), label


def prepare_training(name, steps):
    from transformers import AutoModelForSequenceClassification, AutoTokenizer, logging

    import stoker

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    torch.manual_seed(0)
    texts, labels = zip(*docstrings(), strict=True)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    encoded = tokenizer(list(texts), truncation=True, max_length=MAX_LENGTH)["input_ids"]
    dataset = [{"input_ids": x, "labels": y} for x, y in zip(encoded, labels, strict=True)]
    model = AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=max(labels) + 1)
    optimizer = torch.optim.AdamW(model.train().parameters(), 5e-5)
    if name == BASELINE:
        options = {"batch_size": BATCH_SIZE, "shuffle": True}
    else:
        options = {"batch_sampler": stoker.BucketSampler(map(len, encoded), **BUDGETS[name])}
    loader = stoker.DataLoader(
        dataset, collate_fn=partial(tokenizer.pad, return_tensors="pt"), **options
    )
    batches = itertools.chain.from_iterable(itertools.repeat(loader))

    def train():
        real = padded = 0
        for batch in itertools.islice(batches, steps):
            model(**batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            real += int(batch["attention_mask"].sum())
            padded += batch["attention_mask"].numel()
        return real, padded

    return train


@row("fine-tuning", "Fine-tuning MiniLM on texts of many lengths")
def fine_tuning(bench):
    steps = 2 if bench.quick else 12
    names = [BASELINE, *BUDGETS]
    runs = bench.compare({name: partial(prepare_training, name, steps) for name in names})
    rates = {name: [run.value[0] / run.seconds for run in runs[name]] for name in names}
    bench.report_rates(rates, "tokens/s", [(name, BASELINE, None) for name in BUDGETS])
    for name in names:
        shares = [100 * (1 - run.value[0] / run.value[1]) for run in runs[name]]
        bench.report(f"{name}, % padding", shares)


def seconds_and_megabytes(work):
    """Memory is traced in a call of its own, since tracing slows it down."""
    started = time.perf_counter()
    work()
    seconds = time.perf_counter() - started
    tracemalloc.start()
    work()
    return seconds, tracemalloc.get_traced_memory()[1] / 1e6


def bucket_lengths(count, budget):
    import stoker

    lengths = np.random.default_rng(0).lognormal(4.5, 0.8, count).astype(int).tolist()
    return seconds_and_megabytes(lambda: next(iter(stoker.BucketSampler(lengths, **budget))))


@row("many-lengths", "BucketSampler from a list of 10 million lengths to its first batch")
def many_lengths(bench):
    count = 100_000 if bench.quick else 10_000_000
    budgets = {"by count": {"batch_size": 32}, "by tokens": {"max_tokens": 16384}}
    runs = bench.compare_isolated(
        {name: partial(bucket_lengths, count, budget) for name, budget in budgets.items()}
    )
    for name, results in runs.items():
        seconds, megabytes = zip(*results, strict=True)
        bench.report(f"{name}, s", seconds, at_most=5)
        bench.report(f"{name}, peak MB", megabytes, at_most=300)


def draw_from_mixture(count):
    import stoker

    sampler = stoker.MixtureSampler([900_000_000, 99_999_000, 1000], [5, 4, 1])
    return seconds_and_megabytes(lambda: sum(itertools.islice(sampler, count)))


@row("mixture", "MixtureSampler over a billion samples")
def mixture(bench):
    count = 100_000 if bench.quick else 1_000_000
    results = bench.compare_isolated({"mixture": partial(draw_from_mixture, count)})["mixture"]
    bench.report("indices/s", [count / seconds for seconds, _ in results])
    bench.report("peak MB", [megabytes for _, megabytes in results])
