"""The workers of one iterator: tasks out, results in, and one wait over results and exits."""

from __future__ import annotations

import sys
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

from stoker.fetch import reports
from stoker.fetch.failure import Failure
from stoker.fetch.spec import FetchSpec
from stoker.fetch.worker_status import MILLICORES, WANTS_CONTAINERS
from stoker.pool.handle import Death, stop_all
from stoker.pool.launch import WorkerLauncher
from stoker.pool.probes import ExitDescriber
from stoker.pool.slot import Symptom, WorkerSlot, WorkerStatus
from stoker.scheduling.scheduler import Task
from stoker.system import memory
from stoker.system.shared_file import SharedFile
from stoker.transport import packing
from stoker.transport.channel import wait_for
from stoker.transport.slab import Slab
from stoker.transport.slab_pool import SlabPool
from stoker.worker import signals
from stoker.worker.arguments import WorkerSetup
from stoker.worker.protocol import Allow, Created, Forget, Grant, Load, Need, NewEpoch, Result
from stoker.worker.state import WorkerState


class Answered(NamedTuple):
    """The event of a worker's result for its oldest task. It counts once it is `accept`ed."""

    worker: int
    result: Result


class Troubled(NamedTuple):
    """The event of a worker that has exited or stands still."""

    worker: int
    symptom: Symptom
    in_trial: bool = False  # it is the trial beside that worker


class TrialAnswered(NamedTuple):
    """The event of a trial that has loaded the task on which its worker still stands."""

    worker: int
    result: Result


Event = Answered | Troubled | TrialAnswered


class WorkerPool:
    """The worker processes with their channels and slabs. Nothing else touches a worker."""

    def __init__(
        self, spec: FetchSpec, launcher: WorkerLauncher, slabs: SlabPool, stall_warning: float
    ) -> None:
        self._spec = spec
        self._launcher = launcher
        self._stall_warning = stall_warning
        self._slots: dict[int, WorkerSlot] = {}
        self._joining: set[int] = set()
        self._describer = ExitDescriber()
        self._spares_sigterm = signals.script_handles_sigterm()
        self.slabs = slabs

    def __len__(self) -> int:
        return len(self._slots)

    @property
    def processes(self) -> list[Any]:
        return [slot.worker.process for slot in list(self._slots.values())]

    @property
    def states(self) -> list[WorkerState]:
        """Each worker's, after the last result received."""
        return [slot.state for slot in self._slots.values()]

    @property
    def has_cursor(self) -> bool:
        return any(slot.has_cursor for slot in self._slots.values())

    # Starting and stopping.

    def add(self, setups: Sequence[WorkerSetup], queue_for: Callable[[int], deque[Task]]) -> None:
        """Start workers. Those that join a running pool are `starting` until they are ready."""
        workers = self._launcher.start(setups)
        if self._slots:
            self._joining.update(setup.id for setup in setups)
        for setup, worker in zip(setups, workers, strict=True):
            tasks = queue_for(setup.id)
            self._slots[setup.id] = WorkerSlot(setup, worker, tasks, self._stall_warning)

    def starting(self) -> set[int]:
        self._joining = {worker for worker in self._joining if self._slots[worker].is_starting}
        return self._joining

    def remove(self, workers: Sequence[int]) -> None:
        """Stop workers that have no task."""
        stop_all([self._slots[worker].worker for worker in workers])
        for worker in workers:
            self._vacate(self._slots.pop(worker))
            self._joining.discard(worker)

    def let_finish(self, workers: Collection[int], seconds: float) -> bool:
        """Whether these have exited within that time, after the samples that they are on."""
        processes = [slot.worker for number, slot in self._slots.items() if number in workers]
        deadline = time.monotonic() + seconds
        running = [process for process in processes if process.is_alive()]
        for process in running:
            process.ask_to_stop()
        return all(process.wait_for_exit(deadline) for process in running)

    def kill(self, worker: int) -> None:
        self._vacate(self._slots[worker])

    def replace(self, worker: int) -> None:
        """Start a process in a killed one's place, with its state and its unanswered tasks."""
        slot = self._slots[worker]
        slot.fill(*self._launcher.start([slot.setup._replace(state=slot.state)]))
        slot.is_replacement = True
        for task in slot.tasks:
            self._post(slot, task)

    def retire(self, worker: int) -> None:
        """Send a worker no more tasks. They wait for `replace_retired`."""
        slot = self._slots[worker]
        if slot.last_task is None:
            slot.last_task = slot.tasks[-1].number if slot.tasks else -1

    @property
    def has_retiring(self) -> bool:
        return any(slot.last_task is not None for slot in self._slots.values())

    def replace_retired(self) -> int:
        """Replace those that have answered all that they were sent. Returns how many."""
        done = [
            worker
            for worker, slot in self._slots.items()
            if slot.last_task is not None
            and not (slot.tasks and slot.tasks[0].number <= slot.last_task)
        ]
        if done:
            stop_all([self._slots[worker].worker for worker in done])
        for worker in done:
            self.kill(worker)
            self.replace(worker)
        return len(done)

    def _vacate(self, slot: WorkerSlot) -> None:
        """End a slot's process, and take back its slabs."""
        self._end_trial(slot)
        slot.worker.dispose()
        for slab in slot.granted.values():
            self.slabs.put(slab, reusable=slab.reserved > 0)
        slot.granted.clear()
        slot.known.clear()
        slot.bytes_needed = 0

    def close(self, *, after_epoch: bool, keep_actors: bool) -> None:
        slots = self._slots_and_trials()
        stop_all([slot.worker for slot in slots], after_epoch=after_epoch)
        for slot in self._slots.values():
            self._vacate(slot)
        self._launcher.close(keep=keep_actors)

    def start_epoch(self) -> None:
        """For persistent workers, once every task has been answered."""
        for slot in self._slots.values():
            slot.state = slot.state.next_epoch()
            if self._spec.is_iterable:
                slot.setup = slot.setup._replace(resumes_stream=False)
                slot.gave_data = False
                slot.channel.post(NewEpoch())

    # Sending.

    def submit(self, task: Task) -> None:
        """Raises, and sends nothing, if the task's keys cannot be pickled."""
        slot = self._slots[task.worker]
        if slot.last_task is None:
            self._post(slot, task)
        else:
            packing.pack(tuple(task.request))

    def _post(self, slot: WorkerSlot, task: Task, allowance: int | None = None) -> None:
        request = packing.pack(tuple(task.request))
        slab = task.shared_slab
        grant, file = (None, None) if slab is None else self._introduce(slot, slab)
        slot.channel.post(Load(task.number, request, allowance or task.allowance, grant), file)

    @staticmethod
    def _introduce(slot: WorkerSlot, slab: Slab) -> tuple[Grant, SharedFile | None]:
        file = None if slab.name in slot.known else slab.file
        slot.known.add(slab.name)
        return Grant(slab.name, slab.reserved), file

    def flush(self, may_grow: Callable[[int, int], bool]) -> None:
        """Hand out free slabs and the allowances that `may_grow` grants, and send it all."""
        slabs = self.slabs
        slabs.reclaim()
        if slabs.free:
            self._grant_slabs()
        while slabs.dropped:
            self._forget(slabs.dropped.pop())
        for worker, slot in self._slots.items():
            if slot.bytes_needed and may_grow(worker, slot.bytes_needed):
                slot.channel.post(Allow(slot.bytes_needed))
                slot.bytes_needed = 0
            slot.channel.flush()
            if slot.trial is not None:
                slot.trial.channel.flush()

    def _grant_slabs(self) -> None:
        # The tasks that start soonest come first.
        waiting = [
            (turn, task.number, slot)
            for slot in self._slots.values()
            for turn, task in enumerate(t for t in slot.tasks if t.request.part is None)
            if turn >= len(slot.granted)
        ]
        for _, _, slot in sorted(waiting, key=lambda entry: entry[:2]):
            if (slab := self.slabs.take()) is None:
                return
            slot.channel.post(*self._introduce(slot, slab))
            slot.granted[slab.name] = slab

    def _forget(self, slab: Slab) -> None:
        for slot in self._slots.values():
            if slab.name in slot.known:
                slot.known.remove(slab.name)
                slot.channel.post(Forget(slab.name))
        slab.file.close()

    def share_cores(self, cores: int) -> None:
        for slot in self._slots.values():
            slot.worker.status[MILLICORES] = 1000 * cores // len(self._slots)

    # Receiving.

    def wait(self, timeout: float) -> set[int]:
        """The ready descriptors. It changes nothing, so Ctrl-C may land here at no cost."""
        readers: list[int] = []
        writers = []
        for slot in self._slots_and_trials():
            readers += (slot.descriptor, *slot.exit_descriptors)
            if slot.channel.has_unsent:
                writers.append(slot.descriptor)
        return wait_for(readers, writers, timeout)

    def descriptors(self) -> list[int]:
        """Those on which the workers' results arrive."""
        return [slot.descriptor for slot in self._slots.values()]

    def poll(self, ready: set[int]) -> Iterator[Event]:
        """What has come in. Once a worker is replaced, its later results are left out."""
        for worker, slot in list(self._slots.items()) if ready else ():
            process = slot.worker
            trial = slot.trial
            results, is_gone = self._read(slot, ready)
            for result in results:
                if not slot.tasks or slot.tasks[0].number != result.task:
                    raise RuntimeError(
                        f"DataLoader worker {worker} answered out of turn, as it may after an "
                        "exception from a signal handler. Call iter() again."
                    )
                yield Answered(worker, result)
                if slot.worker is not process:
                    break
            if is_gone and slot.worker is process:
                yield Troubled(worker, Symptom.EXITED)
            if trial is not None and trial is slot.trial and slot.worker is process:
                results, is_gone = self._read(trial, ready)
                if results:
                    yield TrialAnswered(worker, results[0])
                elif is_gone:
                    yield Troubled(worker, Symptom.EXITED, in_trial=True)

    @staticmethod
    def _read(slot: WorkerSlot, ready: set[int]) -> tuple[list[Result], bool]:
        """A worker's new results, and whether it has gone."""
        exited = not ready.isdisjoint(slot.exit_descriptors)
        results = []
        for message, file in slot.channel.receive() if exited or slot.descriptor in ready else ():
            slot.messages += 1
            if isinstance(message, Result):
                results.append(message)
            elif isinstance(message, Need):
                slot.bytes_needed = message.size
            elif isinstance(message, Created) and file is not None:
                slot.granted[message.slab] = Slab(message.slab, file)
                slot.known.add(message.slab)
        return results, slot.channel.peer_gone or (exited and not slot.worker.is_alive())

    def accept(self, worker: int, result: Result) -> tuple[Slab | None, WorkerState, int]:
        """Take over a result's slab. Also returns the worker's state after it, and its pid."""
        slot = self._slots[worker]
        if slot.trial is not None:
            self._end_trial(slot)  # before a slab that both were writing to is lent
        slab = None
        if result.slab is not None:
            slab = slot.granted.pop(result.slab.slab)
            slab.reserved = result.slab.reserved
        ended = result.outcome is None and self._spec.is_iterable
        slot.gave_data = not ended
        slot.has_answered = True
        if result.rng_states or result.stream is not None:
            slot.state = slot.state.after_batch(result.rng_states, result.stream, ended=ended)
        if (report := result.report) is not None:
            slot.has_cursor |= report.cursor is not None
            if report.late_generators:
                late = {**slot.state.late_generators, **report.late_generators}
                slot.state = slot.state._replace(late_generators=late)
        return slab, slot.state, slot.worker.pid

    # Looking at workers.

    def check(self, now: float) -> Iterator[Troubled]:
        # A script can set its handler at any time, also after the workers have started.
        if (spares := signals.script_handles_sigterm()) != self._spares_sigterm:
            self._spares_sigterm = spares
            for slot in self._slots.values():
                slot.worker.spare_sigterm(spares)
        is_iterable = self._spec.is_iterable
        for worker, slot in list(self._slots.items()):
            if symptom := slot.check(now, joining=worker in self._joining, is_iterable=is_iterable):
                yield Troubled(worker, symptom)
            trial = slot.trial
            if trial and (symptom := trial.check(now, joining=False, is_iterable=is_iterable)):
                yield Troubled(worker, symptom, in_trial=True)

    def status(self, worker: int) -> WorkerStatus:
        return self._slots[worker].status(is_iterable=self._spec.is_iterable)

    def statuses(self) -> list[WorkerStatus]:
        return list(map(self.status, self._slots))

    def stack(self, worker: int) -> list[reports.Frame]:
        """Of the thread that is loading."""
        process = self._slots[worker].worker
        return reports.loading_stack(process.stack_dump(), process.activity().thread)

    def is_suspended(self, worker: int) -> bool:
        return self._slots[worker].worker.is_suspended()

    def describe_exit(self, worker: int) -> Death:
        return self._slots[worker].worker.describe_exit(self._describer)

    def silence(self, worker: int) -> Death | None:
        """What it comes to, if the worker's whole machine did not answer the last `stack`."""
        return self._slots[worker].worker.silence()

    def working(self) -> dict[int, int]:
        """By pid, the workers that have loaded a batch."""
        return {s.worker.pid: worker for worker, s in self._slots.items() if s.has_answered}

    def ask_for_containers(self, worker: int) -> None:
        """They come with its next result."""
        self._slots[worker].worker.status[WANTS_CONTAINERS] = 1

    def private_bytes(self) -> int | None:
        """Of one worker."""
        return memory.private_bytes(next(iter(self._slots.values())).worker.pid)

    # Trials: another process tries the task that a worker stands on, and that worker lives on.

    def trial_method(self, worker: int) -> str | None:
        trial = self._slots[worker].trial
        return None if trial is None else trial.worker.method

    def start_trial(self, worker: int, method: str) -> None:
        slot = self._slots[worker]
        self._end_trial(slot)
        setup = slot.setup._replace(state=slot.state)
        (process,) = self._launcher.start([setup], method)
        slot.trial = WorkerSlot(setup, process, deque([slot.tasks[0]]), float("inf"))
        self._post(slot.trial, slot.tasks[0], allowance=sys.maxsize)

    def end_trial(self, worker: int) -> None:
        self._end_trial(self._slots[worker])

    def _end_trial(self, slot: WorkerSlot) -> None:
        trial = slot.trial
        if trial is not None:
            slot.trial = None
            if trial.worker.is_alive():
                stop_all([trial.worker])  # it may hold a lock that others share
            self._vacate(trial)

    def promote_trial(self, worker: int) -> None:
        """Kill a worker whose trial has answered, and give the trial its place and later tasks."""
        slot = self._slots[worker]
        trial = slot.trial
        assert trial is not None
        slot.trial = None
        self._vacate(slot)
        slot.fill(trial.worker)
        slot.granted = trial.granted
        slot.known = trial.known
        slot.is_replacement = True
        for task in list(slot.tasks)[1:]:
            self._post(slot, task)

    def _slots_and_trials(self) -> list[WorkerSlot]:
        slots = list(self._slots.values())
        return slots + [slot.trial for slot in slots if slot.trial is not None]


def failures_in(result: Result) -> list[Failure]:
    found = (result.outcome, *(dropped.failure for dropped in result.dropped))
    return [failure for failure in found if isinstance(failure, Failure)]
