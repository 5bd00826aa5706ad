"""What the doctor concludes. Every string in it may come from the user's program."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Verdict = Literal[
    "crash",
    "wrong-data",
    "hang",
    "memory",
    "not-bottleneck",
    "startup",
    "stragglers",
    "transfer",
    "io",
    "cpu",
]
Kind = Literal[
    "hang",
    "error",
    "memory",
    "line",
    "transform",
    "images",
    "startup",
    "cache",
    "transfer",
    "slow-samples",
    "oversubscription",
    "repeats",
    "hazard",
    "repair",
    "advice",
]
SpanKind = Literal["step", "wait", "startup", "load", "slow", "transfer", "stuck"]


class Location(NamedTuple):
    """A line of source code."""

    file: str
    line: int
    function: str
    source: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" + (f" in {self.function}" if self.function else "")


class SlowSample(NamedTuple):
    """A sample's index, and the time that it took to load."""

    key: Any
    seconds: float


@dataclass(frozen=True)
class Finding:
    """One piece of evidence or of advice."""

    kind: Kind
    message: str
    location: Location | None = None
    callers: tuple[Location, ...] = ()  # the user's lines above it, innermost first
    share: float | None = None  # of the time spent loading
    samples: tuple[SlowSample, ...] = ()
    code: str = ""
    gain: float | None = None  # times the loop's speed in this run
    measured: bool = False


class Span(NamedTuple):
    """A stretch of time in one row of the timeline."""

    lane: int | None  # a worker's number, or None for the training process
    began: float
    ended: float
    kind: SpanKind
    label: str = ""


@dataclass
class LoaderReport:
    """The verdict, figures and findings for one loader."""

    dataset: str
    location: Location | None
    rank: int | None
    arguments: dict[str, Any]
    verdict: Verdict
    summary: str
    wait_fraction: float
    wait_by_cause: dict[str, float]  # shares of the wait
    seconds: float
    batches: int
    samples: int
    slowest: list[SlowSample]
    findings: list[Finding]
    spans: list[Span] = field(default_factory=list)
    memory: dict[tuple[int | None, int], list[tuple[float, int]]] = field(default_factory=dict)
    """Times and bytes, by worker and pid."""

    @property
    def title(self) -> str:
        names = ("batch_size", "num_workers")
        given = ", ".join(f"{name}={self.arguments[name]}" for name in names)
        rank = "" if self.rank is None else f", rank {self.rank}"
        return f"DataLoader({self.dataset}, {given}){rank}"


@dataclass
class Report:
    """The doctor's result for one script."""

    script: str
    outcome: Literal["finished", "stopped", "interrupted", "failed"]
    exit_status: int | None
    notes: list[str]
    loaders: list[LoaderReport]

    @property
    def failed(self) -> bool:
        """A script that a loader's deadlock has ended was diagnosed, not failed."""
        explained = any(
            finding.kind == "hang" and loader.verdict != "crash"
            for loader in self.loaders
            for finding in loader.findings
        )
        return not self.loaders or (self.outcome == "failed" and not explained)


def duration(seconds: float) -> str:
    if seconds >= 0.9995:
        return f"{seconds:.1f} s"
    if seconds >= 0.00995:
        return f"{seconds * 1e3:.0f} ms"
    return f"{seconds * 1e3:.2g} ms" if seconds >= 1e-5 else "under 0.01 ms"


def size(count: float) -> str:
    if count >= 2**30:
        return f"{count / 2**30:.1f} GiB"
    return f"{count / 2**20:.0f} MiB" if count >= 2**20 else f"{count / 2**10:.0f} KiB"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith('ch') else 's'}"
