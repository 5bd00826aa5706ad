"""What a row measured, in the form that is saved as JSON."""

import statistics
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Entry:
    """One set-up's timings, a value for each run."""

    library: str
    settings: str
    rates: list[float] = field(default_factory=list)
    first_batches: list[float] = field(default_factory=list)
    unevenness: list[float] = field(default_factory=list)

    @property
    def rate(self) -> float:
        return statistics.median(self.rates)


@dataclass
class Result:
    name: str
    title: str
    limit: float
    limit_basis: str
    baseline: Entry
    subject: Entry
    peers: list[Entry]
    screened: dict[str, float]
    notes: list[str]

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Result":
        entries = {role: Entry(**saved[role]) for role in ("baseline", "subject")}
        return cls(**{**saved, **entries, "peers": [Entry(**peer) for peer in saved["peers"]]})
