"""Decides how much of the cluster a loader's actors reserve, and where a replacement goes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping

# Samples that wait for storage need more workers than cores, so actors may share a CPU.
SHARES = (1.0, 0.5, 0.25, 0.125)


def cpu_share(actors: int, free_cpus: float) -> float | None:
    """What each actor reserves. None if there is no room."""
    return next((share for share in SHARES if actors * share <= free_cpus), None)


def least_crowded(
    cpus: Mapping[str, float], taken: Iterable[str | None], suspects: Collection[str | None]
) -> str:
    """Ray lists a node as alive for some seconds after it has gone, hence `suspects`."""
    actors = Counter(taken)
    return min(
        cpus,
        key=lambda node: (not cpus[node], node in suspects, (actors[node] + 1) / (cpus[node] or 1)),
    )
