"""`stoker run --summary`: a line for each loader, from each process of the script as it ends."""

from __future__ import annotations

import contextlib
import os
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing import util
from typing import Any

from stoker.cli.watch import Role, Watch
from stoker.engine.metrics import Metrics
from stoker.errors import show_bytes
from stoker.samplers import ranks
from stoker.stats import Stats


@dataclass
class Totals:
    """The figures of all loaders in one role."""

    latest: Stats | None = None
    loaders: int = 0
    batches: int = 0
    samples: int = 0
    seconds: float = 0.0
    waited: float = 0.0
    restarts: int = 0
    errors: int = 0
    cache_hits: int = 0
    cache_misses: int = 0
    living: dict[int, Metrics] = field(default_factory=dict)

    def fold(self, key: int) -> None:
        if (metrics := self.living.pop(key, None)) is not None:
            self.add(metrics.stats())

    def add(self, stats: Stats) -> None:
        self.latest = stats
        self.loaders += 1
        self.batches += stats.batches
        self.samples += stats.samples
        self.seconds += stats.seconds
        self.waited += stats.seconds * stats.wait_fraction
        self.restarts += stats.restarts
        self.errors += len(stats.errors)
        self.cache_hits += stats.cache_hits
        self.cache_misses += stats.cache_misses

    def __str__(self) -> str:
        stats = self.latest
        if stats is None:
            return "never iterated"
        workers = f"{stats.workers} worker{'' if stats.workers == 1 else 's'}"
        if not stats.served:
            return (
                f"not served, because {stats.start_reason.partition('because ')[2][:-1]}; {workers}"
            )
        how = stats.start_method if stats.workers else stats.start_reason.rstrip(".")
        seconds = self.seconds or float("inf")
        parts = [
            "served" + f", made {self.loaders:,} times" * (self.loaders > 1),
            f"{workers} ({how})",
            f"{self.batches:,} batches, {self.samples / seconds:,.1f} samples/s",
            f"waiting {self.waited / seconds:.0%}",
            f"fast path {_fast_path(stats)}",
            f"cache {_cache(stats, self.cache_hits, self.cache_misses)}",
        ]
        if self.restarts or self.errors:
            parts.append(f"{self.restarts} restarts, {self.errors} samples skipped or replaced")
        return "; ".join(" ".join(part.split()) for part in parts)


def _fast_path(stats: Stats) -> str:
    share = "unused" if stats.fast_image_share is None else f"{stats.fast_image_share:.0%}"
    return f"{share} ({stats.fast_image_note.rstrip('.')})" if stats.fast_image_note else share


def _cache(stats: Stats, hits: int, misses: int) -> str:
    if not stats.cache_size:
        return "off"
    held = f"{show_bytes(stats.cache_bytes)} of {show_bytes(stats.cache_size)}"
    return f"{hits:,} hits, {misses:,} misses, {held}"


class Summary:
    """The figures of this process's loaders. It keeps nothing else of them."""

    def __init__(self, command: int) -> None:
        """`command` is the pid of `stoker run`, which the script has, or else its parent."""
        self._totals: dict[Role, Totals] = {}
        self._pid = 0
        Watch(self._add_role, self._iterate, tells_datasets_apart=False)
        if command == (os.getppid() if sys.platform == "win32" else os.getpid()):
            self._claim_process()

    def _claim_process(self) -> None:
        """A forked rank speaks only of what it has iterated itself."""
        if self._pid != os.getpid():
            if self._pid:
                self._totals = {}
            self._pid = os.getpid()
            # Unlike atexit, this also runs in a rank that multiprocessing has started.
            util.Finalize(None, self._show, exitpriority=0)

    def _add_role(self, role: Role) -> None:
        if self._pid in (0, os.getpid()):
            self._totals[role] = Totals()

    def _iterate(self, start: Callable[[], Any], loader: Any, role: Role) -> Any:
        self._claim_process()
        state = loader._stoker_state
        totals = self._totals.setdefault(role, Totals())
        if id(state) not in totals.living:
            totals.living[id(state)] = state.metrics
            weakref.finalize(state, totals.fold, id(state)).atexit = False
        return start()

    def _show(self) -> None:
        # A framework iterates a loader of its own in place of the one that it was given.
        used = {role.dataset_id for role in self._totals if role.was_iterated}
        lines = []
        for role, totals in self._totals.items():
            for key in list(totals.living):
                totals.fold(key)
            if role.was_iterated or role.dataset_id not in used:
                lines.append(f"{role.label}: {totals}")
        lines = lines or ["the script's own process made no DataLoader."]
        with contextlib.suppress(OSError, ValueError, AttributeError):  # a stream that is closed
            sys.stdout.flush()
        with contextlib.suppress(OSError, ValueError, AttributeError):
            sys.stderr.write("".join(f"stoker: {ranks.label()}{line}\n" for line in lines))
            sys.stderr.flush()
