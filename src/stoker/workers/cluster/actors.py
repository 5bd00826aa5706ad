"""Hosts as the training process holds them: made, placed and killed."""

from __future__ import annotations

import functools
import itertools
import time
from collections.abc import Collection, Sequence
from concurrent.futures import Future
from typing import Any

from stoker.workers.cluster import placement
from stoker.workers.cluster.host import Host
from stoker.workers.cluster.session import Session, import_ray

_TO_FREE = 1.0  # seconds until Ray counts the CPUs of actors that were just killed
_TO_RESERVE = 10.0
_TO_TRY_LESS = 2.0

_living: set[Actor] = set()


class Actor:
    def __init__(
        self, session: Session, strategy: Any, share: float = 0.0, node: str | None = None
    ) -> None:
        self.session, self.node = session, node
        self._group = getattr(strategy, "placement_group", None)
        self.has_started = False
        self._numbers = itertools.count()
        self._handle = _host_class().options(num_cpus=share, scheduling_strategy=strategy).remote()
        _living.add(self)

    def tell(self, mail: Sequence[Any], job: Any = None) -> Future[None]:
        return _future(self._handle.tell.remote(next(self._numbers), mail, job))

    def news(self) -> Future[list[Any]]:
        return _future(self._handle.news.remote())

    def has_lost_its_place(self) -> bool:
        """Ray would keep an actor that has yet to start waiting for its node to come back."""
        if self._group is None:
            return False
        return bool(import_ray().util.placement_group_table(self._group).get("state") != "CREATED")

    def kill(self) -> None:
        if self not in _living:
            return
        _living.discard(self)
        if self.session.is_reachable:
            ray = import_ray()
            ray.kill(self._handle)
            if self._group and not any(other._group is self._group for other in list(_living)):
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
        return [crowd_in(session) for _ in range(count)]
    ray = import_ray()
    has_others = any(actor.session is session for actor in list(_living))
    total, deadline = ray.cluster_resources().get("CPU", 0), time.monotonic() + _TO_FREE
    while (free := ray.available_resources().get("CPU", 0)) < min(count, total):
        if has_others or time.monotonic() > deadline:
            break
        time.sleep(0.05)
    # What is free may be spread over the nodes in pieces smaller than a share.
    most = placement.cpu_share(count, free) or 0
    for share in placement.SHARES:
        if share <= most and (group := _reserve(count, share)) is not None:
            strategy = _strategies().PlacementGroupSchedulingStrategy
            return [Actor(session, strategy(group, place), share) for place in range(count)]
    # A training and a validation loader take turns.
    if has_others and placement.cpu_share(count, total):
        return [crowd_in(session) for _ in range(count)]
    raise RuntimeError(
        f"The Ray cluster has no room for {count} DataLoader workers: {free:g} of its {total:g} "
        f"CPUs are free, and each worker needs at least {placement.SHARES[-1]:g}.\n"
        "Fix: Add nodes, end other jobs on the cluster, or lower num_workers."
    )


def _reserve(count: int, share: float) -> Any:
    util = import_ray().util
    group, granted = util.placement_group([{"CPU": share}] * count, "SPREAD"), False
    try:
        granted = group.wait(_TO_RESERVE if share == placement.SHARES[-1] else _TO_TRY_LESS)
    finally:
        if not granted:
            util.remove_placement_group(group)
    return group if granted else None


def crowd_in(session: Session, suspects: Collection[str | None] = ()) -> Actor:
    """An actor that reserves nothing, so that it starts even if the nodes are full."""
    nodes = [node for node in import_ray().nodes() if node["Alive"]]
    cpus = {node["NodeID"]: node["Resources"].get("CPU", 0) for node in nodes}
    node = placement.least_crowded(cpus, (actor.node for actor in list(_living)), suspects)
    return Actor(session, _strategies().NodeAffinitySchedulingStrategy(node, soft=True), node=node)
