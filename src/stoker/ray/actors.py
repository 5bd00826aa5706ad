"""Ray actors as the training process holds them: creation, placement on nodes, and shutdown."""

from __future__ import annotations

import functools
import itertools
import time
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from stoker.ray.host import Host
from stoker.ray.session import Session, import_ray

# Samples that wait for storage need more workers than cores, so actors may share a CPU.
CPU_SHARES = (1.0, 0.5, 0.25, 0.125)
_CPU_RELEASE_TIMEOUT = 1.0  # seconds until Ray counts the CPUs of actors that were just killed
_LAST_PLACEMENT_TIMEOUT = 10.0  # seconds to wait for a placement group with the smallest share
_PLACEMENT_TIMEOUT = 2.0  # and for one with a larger share, before a smaller is tried

_live_actors: set[Actor] = set()


class Actor:
    """The training process's handle to one `Host` actor."""

    def __init__(
        self, session: Session, strategy: Any, share: float = 0.0, node: str | None = None
    ) -> None:
        self.session = session
        self.node = node
        self._group = getattr(strategy, "placement_group", None)
        self.has_started = False
        self._call_numbers = itertools.count()
        self._handle = _host_class().options(num_cpus=share, scheduling_strategy=strategy).remote()
        _live_actors.add(self)

    def send(self, commands: Sequence[Any], spec: Any = None) -> Future[None]:
        return _future(self._handle.send.remote(next(self._call_numbers), commands, spec))

    def poll(self) -> Future[list[Any]]:
        return _future(self._handle.poll.remote())

    def has_lost_placement(self) -> bool:
        """Whether the placement group is gone. Ray would wait for ever for its node to return."""
        if self._group is None:
            return False
        return bool(import_ray().util.placement_group_table(self._group).get("state") != "CREATED")

    def kill(self) -> None:
        if self not in _live_actors:
            return
        _live_actors.discard(self)
        if self.session.is_reachable:
            ray = import_ray()
            ray.kill(self._handle)
            if self._group and not any(other._group is self._group for other in list(_live_actors)):
                ray.util.remove_placement_group(self._group)


def _future(reference: Any) -> Future[Any]:
    future: Future[Any] = reference.future()
    return future


@functools.cache
def _host_class() -> Any:
    return import_ray().remote(max_concurrency=2, max_restarts=0)(Host)


def _strategies() -> Any:
    return import_ray().util.scheduling_strategies


def create(session: Session, count: int) -> list[Actor]:
    """Actors that reserve CPUs, spread over the nodes. They start in the background."""
    if not count:
        return []
    if session.is_own_cluster:  # where, as with local workers, there is always room
        return [create_unreserved(session) for _ in range(count)]
    ray = import_ray()
    has_others = any(actor.session is session for actor in list(_live_actors))
    total = ray.cluster_resources().get("CPU", 0)
    deadline = time.monotonic() + _CPU_RELEASE_TIMEOUT
    while (free := ray.available_resources().get("CPU", 0)) < min(count, total):
        if has_others or time.monotonic() > deadline:
            break
        time.sleep(0.05)
    # What is free may be spread over the nodes in pieces smaller than a share.
    max_share = cpu_share(count, free) or 0
    for share in CPU_SHARES:
        if share <= max_share and (group := _reserve(count, share)) is not None:
            strategy = _strategies().PlacementGroupSchedulingStrategy
            return [Actor(session, strategy(group, bundle), share) for bundle in range(count)]
    # A training and a validation loader are not busy at the same time, so they may share CPUs.
    if has_others and cpu_share(count, total):
        return [create_unreserved(session) for _ in range(count)]
    raise RuntimeError(
        f"The Ray cluster has no room for {count} DataLoader workers: {free:g} of its {total:g} "
        f"CPUs are free, and each worker needs at least {CPU_SHARES[-1]:g}.\n"
        "Fix: Add nodes, end other jobs on the cluster, or lower num_workers."
    )


def _reserve(count: int, share: float) -> Any:
    util = import_ray().util
    group = util.placement_group([{"CPU": share}] * count, "SPREAD")
    granted = False
    try:
        granted = group.wait(
            _LAST_PLACEMENT_TIMEOUT if share == CPU_SHARES[-1] else _PLACEMENT_TIMEOUT
        )
    finally:
        if not granted:
            util.remove_placement_group(group)
    return group if granted else None


def create_unreserved(session: Session, suspects: Collection[str | None] = ()) -> Actor:
    """An actor that reserves nothing, so that it starts even if the nodes are full."""
    nodes = [node for node in import_ray().nodes() if node["Alive"]]
    cpus = {node["NodeID"]: node["Resources"].get("CPU", 0) for node in nodes}
    node = least_crowded(cpus, (actor.node for actor in list(_live_actors)), suspects)
    return Actor(session, _strategies().NodeAffinitySchedulingStrategy(node, soft=True), node=node)


def cpu_share(actors: int, free_cpus: float) -> float | None:
    """The CPUs that each actor reserves. None if there is no room."""
    return next((share for share in CPU_SHARES if actors * share <= free_cpus), None)


def least_crowded(
    cpus: Mapping[str, float], taken: Iterable[str | None], suspects: Collection[str | None]
) -> str:
    """The node with the fewest actors for each CPU.

    `suspects` come last: Ray lists a node as alive for some seconds after it has gone.
    """
    actors = Counter(taken)
    return min(
        cpus,
        key=lambda node: (not cpus[node], node in suspects, (actors[node] + 1) / (cpus[node] or 1)),
    )
