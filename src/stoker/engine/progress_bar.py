"""progress=True: a bar for one epoch."""

from __future__ import annotations

import threading
import warnings

from stoker.engine.config import LoaderConfig
from stoker.engine.metrics import Metrics
from stoker.engine.progress import EpochProgress
from stoker.fetch.spec import length_of

_SECONDS_BETWEEN_FIGURES = 0.1


class ProgressBar:
    """A tqdm bar. Like tqdm(loader), it asks the dataset for its length."""

    def __init__(self, metrics: Metrics, config: LoaderConfig, progress: EpochProgress) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # a notebook without widgets gets a text bar
            from tqdm.auto import tqdm

        class Bar(tqdm):  # type: ignore[type-arg]
            """A bar that starts no thread."""

            monitor_interval = 0  # its monitor is a thread that would outlive the loader

        # tqdm's own lock is a multiprocessing one, which fixes the program's start method.
        Bar.set_lock(threading.RLock())
        self._metrics = metrics
        self._start = metrics.samples, metrics.waited, metrics.step
        self._shown = -_SECONDS_BETWEEN_FIGURES
        self._bar = Bar(
            total=_batches(config),
            initial=progress.batches,
            desc=f"Epoch {progress.epoch - progress.peeks}",
            unit="batch",
            miniters=1,
        )

    def advance(self) -> None:
        self._set_figures(_SECONDS_BETWEEN_FIGURES)
        self._bar.update()

    def _set_figures(self, at_most_every: float) -> None:
        metrics, (samples, waited, stepped) = self._metrics, self._start
        samples = metrics.samples - samples
        waited = metrics.waited - waited
        seconds = waited + metrics.step - stepped
        if metrics.step > stepped and seconds - self._shown >= at_most_every:
            self._shown = seconds
            figures = f"{samples / seconds:,.0f} samples/s, waiting {waited / seconds:.0%}"
            self._bar.set_postfix_str(figures, refresh=False)

    def close(self) -> None:
        self._set_figures(0.0)
        self._bar.close()


def _batches(config: LoaderConfig) -> int | None:
    if not config.spec.is_iterable:
        return length_of(config.sampler.sampler)
    length = length_of(config.spec.dataset)
    size = config.sampler.batch_size or 1
    if length is None:
        return None
    return length // size if config.spec.drop_last else -(-length // size)
