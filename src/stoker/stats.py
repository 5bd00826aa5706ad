"""What loader.stats() returns."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stoker.errors import show, show_bytes

UNSERVED = "unserved"


class SlowSample(NamedTuple):
    """A sample's index, and how long it took to load."""

    index: Any
    seconds: float


@dataclass(frozen=True)
class Stats:
    """What a loader has done since its construction. The workers are the latest iterator's."""

    batches: int
    """Batches delivered."""
    restarts: int
    """Workers that were replaced."""
    errors: list[Any]
    """The index of each sample that `on_error` skipped or replaced, once each."""
    workers: int
    """Worker processes in use, which may be fewer than were asked for."""
    start_method: str
    """ "fork", "spawn", "forkserver", "ray", "none" in the training process, or "unserved"."""
    start_reason: str = ""
    """Why workers were started that way, or not at all."""
    threads: int = 1
    """Samples loaded at once in a worker, as "auto" last chose."""
    samples: int = 0
    """Samples delivered."""
    seconds: float = 0.0
    """The loop's time within epochs: waiting for the loader, and its own steps."""
    rate: float = 0.0
    """Samples per second."""
    wait_fraction: float = 0.0
    """The share of `seconds` spent in iter() and next()."""
    stages: dict[str, float] = field(default_factory=dict)
    """Seconds. The loop's: startup (until each epoch's first batch), wait (later), batch_transform
    and step. Summed over workers: load, collate, transfer, and the cpu time of those three."""
    slowest: list[SlowSample] = field(default_factory=list)
    """The ten slowest samples, slowest first."""
    worker_memory: list[int] = field(default_factory=list)
    """The bytes private to each worker, as last read. Readings take at most 0.5% of the time."""
    fast_image_share: float | None = None
    """The share of image work, in pixels, that stoker's kernels did. None if there was none."""
    fast_image_note: str = ""
    """Why the kernels are off, or else the line that kept the most work off them."""
    cache_hits: int = 0
    """Images and calls of `stoker.cached` functions that `cache=` served."""
    cache_misses: int = 0
    """Those that it did not have."""
    cache_bytes: int = 0
    """What the host's cache holds, for all loaders and ranks."""
    cache_size: int = 0
    """The most that it may hold."""
    cache_needed: int = 0
    """The size that would hold everything that it has been offered so far."""
    memory_restarts: int = 0
    """Workers that were replaced since they had grown too large. `restarts` leaves them out."""
    samples_dropped: int = 0
    """Samples of this rank that uneven_ranks="stop" left out."""
    dropped_more: bool = False
    """Whether a stream went on past those, which are all that were read and counted."""
    samples_repeated: int = 0
    """Samples that uneven_ranks="repeat" delivered again."""
    device_route: str = ""
    """How batches reach `device`: "registered", "pinned" or "plain". Empty without a device."""
    device_note: str = ""
    """Why a quicker route was given up."""

    @property
    def served(self) -> bool:
        """False if the batches come from torch's iterator or the class's own, and go uncounted."""
        return self.start_method != UNSERVED

    def to_dict(self) -> dict[str, float | str]:
        """Flat numbers and strings, as experiment trackers take them."""
        return {
            "batches": self.batches,
            "samples": self.samples,
            "seconds": self.seconds,
            "rate": self.rate,
            "wait_fraction": self.wait_fraction,
            **{f"{stage}_seconds": seconds for stage, seconds in self.stages.items()},
            "slowest_seconds": self.slowest[0].seconds if self.slowest else 0.0,
            "slowest_index": show(self.slowest[0].index) if self.slowest else "",
            "restarts": self.restarts,
            "errors": len(self.errors),
            "memory_restarts": self.memory_restarts,
            "samples_dropped": self.samples_dropped,
            "samples_repeated": self.samples_repeated,
            "workers": self.workers,
            "threads": self.threads,
            "worker_memory": sum(self.worker_memory),
            "fast_image_share": self.fast_image_share or 0.0,
            "cache_hits": self.cache_hits,
            "cache_misses": self.cache_misses,
            "cache_bytes": self.cache_bytes,
            "cache_size": self.cache_size,
            "cache_needed": self.cache_needed,
            "device_route": self.device_route,
            "start_method": self.start_method,
            "start_reason": self.start_reason,
        }

    def __str__(self) -> str:
        def stages(*names: str) -> str:
            return ", ".join(f"{name} {self.stages.get(name, 0.0):.2f} s" for name in names)

        slowest = (f"{show(index)} ({seconds * 1e3:.3g} ms)" for index, seconds in self.slowest[:5])
        memory = self.worker_memory
        share = self.fast_image_share
        images = self.fast_image_note
        if share is not None:
            images = f"{share:.0%} on the fast path. {images}"
        rows = {
            "Delivered": f"{self.batches:,} batches, {self.samples:,} samples in "
            f"{self.seconds:.2f} s: {self.rate:,.1f} samples/s",
            "Waiting": f"{self.wait_fraction:.0%} of the loop's time",
            "Loop": stages("startup", "wait", "batch_transform", "step"),
            "Loading": stages("load", "collate", "transfer", "cpu"),
            "Slowest": ", ".join(slowest),
            "Workers": f"{self.workers}, threads {self.threads}",
            "Start": f"{self.start_method}. {self.start_reason}",
            "Images": images,
            "Cache": self.cache_size
            and f"{self.cache_hits:,} hits, {self.cache_misses:,} misses. It holds "
            f"{show_bytes(self.cache_bytes)} of {show_bytes(self.cache_size)}; "
            f"{show_bytes(self.cache_needed)} would hold everything",
            "Device": self.device_route and f"{self.device_route} copies. {self.device_note}",
            "Memory": memory
            and f"{show_bytes(sum(memory))}; most in one {show_bytes(max(memory))}",
            "Growth": self.memory_restarts and f"{self.memory_restarts} workers replaced for it",
            "Ranks": (self.samples_dropped or self.samples_repeated)
            and f"{self.samples_dropped:,}{' or more' * self.dropped_more} samples dropped and "
            f"{self.samples_repeated:,} repeated, to keep the ranks even",
            "Faults": f"{self.restarts} restarts, {len(self.errors)} samples skipped or replaced",
        }
        return "\n".join(f"{name:<10} {text}".rstrip() for name, text in rows.items() if text)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))
