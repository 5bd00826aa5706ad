"""How `rows/tuned.py` measures: the checked loop, screening, and the machine's limit."""

import ctypes
import itertools
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset

from benchmarks import peers
from benchmarks.harness import Bench, ratios, usable_cores
from benchmarks.peers import Indices, Setup, Variant
from benchmarks.process import CallError, Process, isolated

SETTLE_SECONDS = 5.0
SLEEPING_PEER_SECONDS = 2.5
SCREEN_SECONDS = 0.8
# Several times the longest sample, or the result would be a matter of luck.
SLEEPING_SCREEN_SECONDS = 1.2
# Enough for spawned workers to import torch.
SCREEN_DEADLINE = 15.0
# Less than 1, so that noise does not end the search before a peer's best count.
CLEARLY_SLOWER = 0.9
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@dataclass(frozen=True)
class Workload:
    """A dataset, the set-ups that load it, and the least ratios that stoker's should reach."""

    samples: int  # per epoch, in whole batches
    batch_size: int
    open_dataset: Callable[[Path, int], AbstractContextManager[Any]]  # from a folder and `samples`
    distinct: int | None  # how many samples the dataset goes round; None if they are random
    limit: Callable[[Any], float]  # the most samples per second that the machine allows
    baselines: tuple[Setup, ...]  # the fastest is used
    subject: Setup
    peer_counts: Callable[[Variant], tuple[int, ...]] | None  # of threads or processes, rising
    over_baseline: float | None = None
    over_peers: float | None = None
    judges_evenness: bool = False
    sleeps: bool = False
    baseline_samples: int | None = None
    device: str = "cpu"


class Stamped(Dataset[tuple[Tensor, int, int]]):
    """Gives each sample with its index and the moment at which it began to load."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> tuple[Tensor, int, int]:
        began = time.monotonic_ns()
        return self.dataset[index][0], index, began


class WrongSamplesError(Exception):
    """The loader did not give what the dataset holds."""


@dataclass(frozen=True)
class Expected:
    """What a direct read of the dataset gives."""

    shape: tuple[int, ...]
    sums: list[float] | None  # of the samples that the dataset goes round; None if random


@dataclass(frozen=True)
class Epoch:
    """One epoch. Times are seconds since `iter()`."""

    batch_size: int
    first_sample: float
    arrivals: list[float]
    finished: float | None  # None if stopped early

    def rate(self, *, from_iter: bool) -> float:
        start = 0.0 if from_iter else self.first_sample
        if self.finished is not None:
            return len(self.arrivals) * self.batch_size / (self.finished - start)
        averages = [n * self.batch_size / (at - start) for n, at in enumerate(self.arrivals, 1)]
        return max(averages[2 * len(averages) // 3 :])

    @property
    def unevenness(self) -> float:
        """The longest wait after the first, over the mean of all."""
        waits = [later - earlier for earlier, later in itertools.pairwise(self.arrivals)]
        return max(waits, default=0.0) * len(self.arrivals) / self.arrivals[-1]


@dataclass(frozen=True)
class Loop:
    """The training loop. It reads every batch, and afterwards checks what it read."""

    batch_size: int
    expected: Expected
    device: str
    in_order: bool

    def run(self, loader: Iterable[Any], samples: int, cap: float | None) -> Epoch:
        """One epoch, or as far as the first batch that comes after `cap` seconds of loading."""
        arrivals: list[float] = []
        sums, indices, stamps = [], [], []
        first_sample, stopped = 0.0, False
        started = time.monotonic()
        for batch in loader:
            arrivals.append(time.monotonic() - started)
            values, index, began = map(torch.as_tensor, batch)
            if values.shape != (self.batch_size, *self.expected.shape):
                raise WrongSamplesError(f"a batch has the shape {tuple(values.shape)}")
            sums.append(values.to(self.device, non_blocking=True).flatten(1).sum(1))
            # Copies, as a view would keep the loader from using the batch's memory again.
            indices.append(index.clone())
            stamps.append(began.clone())
            if len(arrivals) == 1:
                first_sample = began.min().item() / 1e9 - started
            if len(arrivals) * self.batch_size == samples:
                sums[-1].cpu()  # waits for the device
                finished = time.monotonic() - started
            elif cap is not None and arrivals[-1] - first_sample > cap:
                stopped = True
                break
        if not stopped and (count := len(arrivals) * self.batch_size) != samples:
            raise WrongSamplesError(f"the epoch had {count} samples and not {samples}")
        self._check(torch.cat(indices).cpu(), torch.cat(sums).cpu(), stopped)
        first_sample = max(0.0, torch.cat(stamps).min().item() / 1e9 - started)
        return Epoch(self.batch_size, first_sample, arrivals, None if stopped else finished)

    def _check(self, indices: Tensor, sums: Tensor, stopped: bool) -> None:
        if stopped and not self.in_order:
            right = len(indices.unique()) == len(indices)
        else:
            ordered = indices if self.in_order else indices.sort().values
            right = torch.equal(ordered, torch.arange(len(indices)))
        if not right:
            raise WrongSamplesError("samples are missing, repeated or out of order")
        if self.expected.sums is None:
            right = bool(sums.isfinite().all())
        else:
            known = torch.tensor(self.expected.sums)
            right = torch.allclose(sums, known[indices % len(known)], rtol=1e-5)
        if not right:
            raise WrongSamplesError("a sample's values differ from the dataset's")


class Trainer(Process):
    """One set-up on one workload, in a process of its own."""

    def __init__(self, workload: Workload, dataset: Any, expected: Expected, setup: Setup) -> None:
        self.setup = setup
        self._workload = workload
        self._dataset = dataset
        self._loop = Loop(workload.batch_size, expected, workload.device, setup.in_order)
        self._indices = Indices(workload.samples)
        self._loader: Iterable[Any] | None = None
        # The peers complain at length when they are stopped in the middle of an epoch.
        super().__init__(str(setup), self._run_here, quiet=setup.library in peers.MODULES)

    def run(self, samples: int | None = None, cap: float | None = None, **how: Any) -> Epoch:
        """Only torch's, stoker's and the plain loop's epochs can be cut down to `samples`."""
        return self.call(samples or self._workload.samples, cap, **how)

    def warm_up(self) -> None:
        workload, setup = self._workload, self.setup
        if "'auto'" in setup.settings:
            settled_at = time.monotonic() + SETTLE_SECONDS
            while time.monotonic() < settled_at:
                self.run()
        elif not workload.sleeps or len(workload.baselines) > 1:
            if setup.keeps_workers:
                self.run()
        # Samples that sleep have nothing to warm, and so it is enough to start the workers.
        elif setup is workload.subject or (
            setup in workload.baselines and not workload.baseline_samples
        ):
            self.run(workload.batch_size)

    def timed_run(self) -> Epoch:
        workload = self._workload
        if self.setup.library in peers.MODULES:
            return self.run(cap=SLEEPING_PEER_SECONDS if workload.sleeps else None)
        return self.run(None if self.setup is workload.subject else workload.baseline_samples)

    def screen(self, *, warm: bool) -> float:
        """Its rate in a short run. The process ends."""
        workload = self._workload
        cap = SLEEPING_SCREEN_SECONDS if workload.sleeps else SCREEN_SECONDS
        with self:
            if warm:  # a second of a first epoch may be all stragglers, or all new buffers
                batches = workload.samples // workload.batch_size // (4 if workload.sleeps else 1)
                self.run(batches * workload.batch_size)
            epoch = self.run(cap=None if warm else cap, deadline=SCREEN_DEADLINE)
        print(f"  {self.setup}: {epoch.rate(from_iter=False):,.0f}/s", file=sys.stderr)
        return epoch.rate(from_iter=False)

    def _run_here(self, samples: int, cap: float | None) -> Epoch:
        if self._loader is None:
            if self.setup.one_thread:
                _hold_to_one_thread()
            self._loader = self.setup.build(self._dataset, self._indices, self._loop.batch_size)
        self._indices.count = samples
        return self._loop.run(self._loader, samples, cap)


def measure(workload: Workload, bench: Bench) -> None:
    if workload.device == "cuda" and not isolated(torch.cuda.is_available):
        bench.note("Not run: there is no CUDA device.")
        return
    with ExitStack() as stack:
        dataset = Stamped(
            stack.enter_context(workload.open_dataset(bench.folder, workload.samples))
        )
        expected, limit = isolated(partial(_read_directly, workload, dataset))
        start = partial(Trainer, workload, dataset, expected)
        baseline = workload.baselines[0]
        if len(workload.baselines) > 1:
            baseline = max(workload.baselines, key=lambda setup: start(setup).screen(warm=True))
        base = "best fixed setting" if baseline.library == "stoker" else baseline.library
        setups = {base: baseline, "stoker": workload.subject}
        for library in peers.MODULES if bench.with_peers and workload.peer_counts else ():
            if not peers.is_installed(library):
                bench.note(f"Left out: {library} is not installed")
            elif best := _best_of_peer(library, workload, start, bench):
                setups[library] = best
        trainers = {name: stack.enter_context(start(setup)) for name, setup in setups.items()}
        for trainer in trainers.values():
            trainer.warm_up()
        epochs = bench.take_turns({n: t.timed_run for n, t in trainers.items()}, peers.MODULES)

    rates = {
        name: [epoch.rate(from_iter=setups[name].library == "stoker") for epoch in runs]
        for name, runs in epochs.items()
    }
    others = [name for name in rates if name in peers.MODULES]
    for name, values in rates.items():
        bench.report(f"{name} ({setups[name].settings}), samples/s", values)
    for name in [*others, "stoker"]:
        least = workload.over_baseline if name == "stoker" else None
        bench.report(f"{name} / {base}", ratios(rates[name], rates[base]), at_least=least)
    bench.report(f"limit / {base}", [limit / statistics.median(rates[base])])
    if others:
        best = max(others, key=lambda name: statistics.median(rates[name]))
        over_best = ratios(rates["stoker"], rates[best])
        bench.report(f"stoker over the best peer, {best}", over_best, at_least=workload.over_peers)
    if workload.judges_evenness:
        firsts = ([epoch.arrivals[0] for epoch in epochs[name]] for name in (base, "stoker"))
        bench.report(f"first batch, times sooner than {base}'s", ratios(*firsts), at_least=3)
        for name, most in ((base, None), ("stoker", 1.3)):
            waits = [epoch.unevenness for epoch in epochs[name]]
            bench.report(f"{name}, longest later wait over the mean", waits, at_most=most)


def _best_of_peer(
    library: str, workload: Workload, start: Callable[[Setup], Trainer], bench: Bench
) -> Setup | None:
    rates: dict[Setup, float] = {}
    for variant in (variant for variant in peers.VARIANTS if variant.library == library):
        peak = 0.0
        for setup in map(variant.at, workload.peer_counts(variant)):
            try:
                rates[setup] = start(setup).screen(warm=False)
            except CallError as error:
                bench.note(f"Left out: {error}")
                break
            if rates[setup] < CLEARLY_SLOWER * peak:
                break
            peak = max(peak, rates[setup])
    return max(rates, key=rates.__getitem__, default=None)


def _read_directly(workload: Workload, dataset: Any) -> tuple[Expected, float]:
    _hold_to_one_thread()
    sums = [dataset[index][0].sum().item() for index in range(workload.distinct or 0)]
    return Expected(tuple(dataset[0][0].shape), sums or None), workload.limit(dataset)


def _hold_to_one_thread() -> None:
    torch.set_num_threads(1)
    if "cv2" in sys.modules:
        sys.modules["cv2"].setNumThreads(0)
    # For workers that are spawned.
    os.environ.update(OMP_NUM_THREADS="1", OPENCV_FOR_THREADS_NUM="1")


def decoding_limit(dataset: Any) -> float:
    # glibc would give each large sample new pages, a cost that a loader can avoid.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)
    return usable_cores() * _best_rate(dataset.__getitem__)


def copying_limit(dataset: Any) -> float:
    # As large as a batch, so that the copies go to memory and not to the processor's cache.
    batch = torch.zeros(128, *dataset[0][0].shape)
    rate = _best_rate(lambda n: batch[n % len(batch)].copy_(dataset[n % len(dataset)][0]))
    return usable_cores() * rate


def uploading_limit(dataset: Any) -> float:
    pinned = torch.zeros(128, *dataset[0][0].shape).pin_memory()
    on_device = pinned.cuda()
    return len(pinned) * _best_rate(lambda _: on_device.copy_(pinned))


def _best_rate(step: Callable[[int], object]) -> float:
    rates = []
    for _ in range(3):
        started, steps = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - started) < 0.25:
            step(steps)
            steps += 1
        rates.append(steps / elapsed)
    return max(rates)
