"""progress=True: a bar for one epoch."""

from __future__ import annotations

import threading
import warnings

from stoker.checkpoint.bookmark import Bookmark
from stoker.engine.config import Settings
from stoker.engine.metrics import Metrics
from stoker.fetch.spec import length_of

_SECONDS_BETWEEN_FIGURES = 0.1


class ProgressBar:
    def __init__(self, meter: Metrics, settings: Settings, mark: Bookmark) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # a notebook without widgets gets a text bar
            from tqdm.auto import tqdm

        class Bar(tqdm):  # type: ignore[type-arg]
            monitor_interval = 0  # its monitor is a thread that would outlive the loader

        # tqdm's own lock is a multiprocessing one, which fixes the program's start method.
        Bar.set_lock(threading.RLock())
        self._meter = meter
        self._start = meter.samples, meter.waited, meter.step
        self._shown = -_SECONDS_BETWEEN_FIGURES
        self._bar = Bar(
            total=_batches(settings),
            initial=mark.batches,
            desc=f"Epoch {mark.epoch}",
            unit="batch",
            miniters=1,
        )

    def advance(self) -> None:
        self._set_figures(_SECONDS_BETWEEN_FIGURES)
        self._bar.update()

    def _set_figures(self, at_most_every: float) -> None:
        meter, (samples, waited, stepped) = self._meter, self._start
        samples, waited = meter.samples - samples, meter.waited - waited
        seconds = waited + meter.step - stepped
        if meter.step > stepped and seconds - self._shown >= at_most_every:
            self._shown = seconds
            figures = f"{samples / seconds:,.0f} samples/s, waiting {waited / seconds:.0%}"
            self._bar.set_postfix_str(figures, refresh=False)

    def close(self) -> None:
        self._set_figures(0.0)
        self._bar.close()


def _batches(settings: Settings) -> int | None:
    if not settings.spec.is_iterable:
        return length_of(settings.sampling.sampler)
    length, size = length_of(settings.spec.dataset), settings.sampling.batch_size or 1
    if length is None:
        return None
    return length // size if settings.spec.drop_last else -(-length // size)
