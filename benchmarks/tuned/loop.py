"""The training loop: it reads every batch, and afterwards checks what it read."""

import itertools
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


class WrongSamplesError(Exception):
    """The loader did not give what the dataset holds."""


@dataclass(frozen=True)
class Expected:
    shape: tuple[int, ...]
    sums: list[float] | None  # of the samples that the dataset goes round; None if random


@dataclass(frozen=True)
class Run:
    """Times are seconds since `iter()`."""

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
    batch_size: int
    expected: Expected
    device: str
    in_order: bool

    def run(self, loader: Iterable[Any], samples: int, cap: float | None) -> Run:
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
        return Run(self.batch_size, first_sample, arrivals, None if stopped else finished)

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
