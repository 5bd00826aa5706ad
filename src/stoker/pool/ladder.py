"""Where workers start: a guarded fork, a fresh interpreter, a Ray cluster, or not at all."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from stoker.fetch.spec import FetchSpec
from stoker.pool import launch
from stoker.pool.handle import Worker
from stoker.safety import audit
from stoker.safety.analysis import Limit, Repair
from stoker.safety.rules import BUILD_PER_WORKER
from stoker.system import on_linux_route
from stoker.worker.arguments import WorkerSetup
from stoker.worker.payload import Unpicklable

if TYPE_CHECKING:
    from stoker.ray.pool import ActorPool, IdleActors


class WorkersUnusable(Exception):
    """The dataset has to be loaded in the training process. The message says why."""

    def __init__(self, problem: str, fix: str = BUILD_PER_WORKER) -> None:
        super().__init__(problem)
        self.fix = fix


class StartOver(Exception):
    """The lessons have changed, and a new ladder will start workers another way."""


@dataclass
class Lessons:
    """What a loader has learnt about its dataset, and keeps for later epochs."""

    fork_fails: bool = False
    pickling_fails: bool = False
    workers_fail: bool = False
    idle_actors: IdleActors | None = None

    def close(self) -> None:
        if self.idle_actors is not None:
            self.idle_actors.close()


def _crew_for(spec: FetchSpec, lessons: Lessons) -> ActorPool:
    from stoker.ray import pool  # which few programs need

    lessons.idle_actors = lessons.idle_actors or pool.IdleActors()
    return pool.ActorPool(spec, lessons.idle_actors)


class Ladder:
    def __init__(
        self, spec: FetchSpec, workers: int, most: int, context: object, lessons: Lessons
    ) -> None:
        """`most` is how many workers there may come to be."""
        self._spec = spec
        self._lessons = lessons
        self._explicit = context is not None
        self._crew = _crew_for(spec, lessons) if spec.executor == "ray" else None
        self._usual_method = "ray" if self._crew else launch.default_method(context)
        # From Python 3.14 Linux can still fork, though it is no longer the default.
        is_default = not self._explicit and self._usual_method == launch.pythons_default()
        self._may_resort_to_fork = is_default and self._usual_method != "fork" and on_linux_route()
        if self._may_resort_to_fork and lessons.pickling_fails:
            self._usual_method, self._may_resort_to_fork = "fork", False
        self._audit = audit.inspect(spec, most, forking=self.method == "fork")
        self.has_helper_threads = self._audit.has_helper_threads
        self.hazard = self._audit.hazard
        self.workers = workers if self.hazard is None else int(self.hazard.limit)

    @property
    def method(self) -> str:
        gave_up_forking = self._usual_method == "fork" and self._lessons.fork_fails
        return "spawn" if gave_up_forking else self._usual_method

    @property
    def reason(self) -> str:
        """Why workers start as they do."""
        if self._crew is not None:
            return 'executor="ray" was given.'
        if self.hazard is not None:
            return f"There is one worker, because {self.hazard.problem}."
        if self._lessons.fork_fails:
            return "Forked workers deadlocked, or could not use CUDA."
        if self._lessons.pickling_fails:
            return "The dataset cannot be pickled, as multiprocessing's default here would need."
        if self._explicit:
            return "multiprocessing_context was given."
        return "That is multiprocessing's default here, and so torch's."

    @property
    def repairs(self) -> tuple[Repair, ...]:
        return self._audit.repairs if self.method == "fork" else ()

    def start(self, setups: Sequence[WorkerSetup]) -> list[Worker]:
        if self.hazard is not None and self.hazard.limit is Limit.TRAINING_PROCESS:
            raise WorkersUnusable(f"{self.hazard.problem}.", self.hazard.fix)
        if self._crew is not None:
            return self._crew.start(setups)
        try:
            return self._launch(self.method, self._audit.repairs, setups)
        except Unpicklable as error:
            if self._may_resort_to_fork:
                self._lessons.pickling_fails = True
                raise StartOver from None
            problem = f"Workers that start by {self.method} get the dataset as a pickle: {error}."
            if self._explicit and self._usual_method != "fork" and on_linux_route():
                # The script chose this method, and could choose another.
                warnings.warn(f"{problem} {BUILD_PER_WORKER}", UserWarning, stacklevel=2)
                raise (error.__cause__ or error) from None
            raise WorkersUnusable(problem) from None

    def add(self, setups: Sequence[WorkerSetup], *, fresh: bool = False) -> list[Worker]:
        """Workers for a pool that is already running."""
        if self._crew is not None:
            return self._crew.add(setups)
        method, repairs = "spawn" if fresh else self.method, self._audit.repairs
        if method == "fork":
            # Offsets and positions may have moved since the last look.
            repairs = audit.inspect(self._spec, self.workers, forking=True).repairs
        workers = self._launch(method, repairs, setups)
        self._lessons.fork_fails |= fresh
        return workers

    def _launch(
        self, method: str, repairs: tuple[Repair, ...], setups: Sequence[WorkerSetup]
    ) -> list[Worker]:
        instead = self._usual_method == "fork"
        return [*launch.launch(self._spec, method, repairs, setups, in_place_of_fork=instead)]

    def close(self, *, keep: bool) -> None:
        """Once the workers have stopped. `keep`: another epoch is likely to follow."""
        if self._crew is not None:
            self._crew.close(keep=keep)

    def fork_was_blameless(self) -> None:
        self._lessons.fork_fails = False
