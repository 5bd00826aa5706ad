"""Decides, from what the pool sees, which workers to report, replace or start another way."""

from __future__ import annotations

import functools
import math
import os
import re
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from stoker.errors import Kind, log
from stoker.fetch import reports
from stoker.fetch.failure import Failure
from stoker.fetch.spec import FetchSpec
from stoker.fetch.worker_status import Phase
from stoker.inspect import discovery
from stoker.pool.handle import Death
from stoker.pool.pool import TrialAnswered, Troubled, WorkerPool, failures_in
from stoker.pool.slot import MAX_START_SECONDS, Symptom, WorkerStatus
from stoker.safety.advice import BUILD_PER_WORKER, CONNECT_PER_WORKER
from stoker.scheduling.recovery import Action, Cause, Fault, Recovery
from stoker.scheduling.request import BatchRequest
from stoker.scheduling.start_policy import ConnectionUse, Hazard, StartHistory
from stoker.system import connections
from stoker.worker.payload import Unpicklable
from stoker.worker.protocol import Result

# In an exception's own message, and not as part of a path or a key. CUDA's second does not say so.
_BLAMES_FORK = re.compile(
    r"(?<![/\\_'\"-])\bfork(s|ed|ing)?\b(?![/\\_'\"]|\.\w)|CUDA.*initialization error",
    re.IGNORECASE,
)
_MAX_PATH_SHOWN = 60
_TO_FINISH_A_REQUEST = 30.0  # seconds
_MAX_TRIALS = 3  # for a loader, since a slow dataset would have each of its batches tried
_IN_DATASET = (Phase.SAMPLE, Phase.GETITEMS)
_REPLACED = (
    "The epoch goes on with the same batches and random draws; "
    "any other state in that worker starts again."
)
_SPAWNED = (
    "A spawned worker loaded the same batch, so the fork is the cause: this loader's workers are "
    "now spawned, with the same seeds. They get those globals and class attributes that your "
    "loading code names and that can be pickled, but no other change made since the imports.\n"
    'Fix: None is needed. multiprocessing_context="spawn" would skip the failed attempt but, as in '
    "torch, give workers no value that the script sets under its __main__ guard."
)
_REFUSALS = {
    Action.FAIL_REPEATS: "It is not replaced: a new worker would repeat records already given.",
    Action.FAIL_SAMPLE: 'This sample failed each time. To leave it out, pass on_error="skip".',
    Action.FAIL_BATCH: "The batch fails each time, though no one sample of it does.",
    Action.FAIL_RESTARTS: "It is not replaced: this epoch has used up max_restarts.",
}


class WorkersUnusable(Exception):
    """The signal that this pool cannot go on. The loader's `StartHistory` says what can."""


class TimedOut(Exception):
    """The signal that `timeout` has passed. The pool is intact, and the wait can be resumed."""


class Limits(NamedTuple):
    """The loader's arguments that bound waits and restarts."""

    timeout: float
    stall_warning: float
    max_restarts: int


class FaultReport(NamedTuple):
    """What was seen of a fault, and its likely cause if the fork is not."""

    seen: str
    advice: str = ""

    def __str__(self) -> str:
        return f"{self.seen}\nLikely cause and fix: {self.advice}" if self.advice else self.seen


@dataclass
class _Retry:
    """A fault whose task is being loaded again. The outcome decides what the user is told."""

    fault: Fault
    report: FaultReport
    suspects: set[Hashable] = field(default_factory=set)
    spawned: bool = False  # to find out whether the fork was the cause
    is_told: bool = False


class Supervisor:
    """The handler of a pool's faults. It reads statuses, and acts through the pool's methods."""

    def __init__(
        self,
        pool: WorkerPool,
        spec: FetchSpec,
        limits: Limits,
        history: StartHistory,
        warnings: list[tuple[Kind, str]],
        *,
        has_helper_threads: bool,
        on_fault: Callable[[str, str], None],
    ) -> None:
        """It adds to `warnings`, for its owner to give. `on_fault` is the observer's `noted`."""
        self._pool = pool
        self._spec = spec
        self._limits = limits
        self._history = history
        self._has_helper_threads = has_helper_threads
        self.pass_number: Callable[[BatchRequest], int] = lambda request: 0
        """Limits are for an epoch or, under an endless sampler, for a pass over the dataset."""
        self._losses: dict[str | None, float] = {}  # when each machine was last found gone
        self._last_tried: object = None
        self._connection_hazard: Hazard | None = None
        self.retries: dict[int, _Retry] = {}  # by worker
        self.restarts = 0
        self._warnings = warnings
        self._on_fault = on_fault
        self.start_epoch()

    def start_epoch(self, pass_number: int = 0) -> None:
        may_drop = self._spec.on_error != "raise" and not self._spec.is_iterable
        self._recovery = Recovery(self._limits.max_restarts, self._history, may_drop=may_drop)
        self._pass = pass_number

    # Results.

    def accepts(self, worker: int, result: Result) -> bool:
        """False if the result is a fault of the fork's, and its worker has been replaced."""
        status = self._pool.status(worker)
        failures = failures_in(result)
        retry = self.retries.get(worker)
        # A connection that was opened under the script's __main__ guard is missing in a spawn.
        may_lack = retry is not None and retry.fault.cause is Cause.SHARED_CONNECTION
        if (
            retry is not None
            and retry.spawned
            and failures
            and (result.failed_to_start or may_lack)
        ):
            self._give_up_spawning(status, retry, f"it fails ({failures[0].summary})")
            return False
        refusal = next((f for f in failures if _BLAMES_FORK.search(f.summary)), None)
        is_suspect = status.method == "fork" or self._is_from_fork_server(status)
        is_new = Cause.REFUSED not in self._history.not_the_forks_fault
        if refusal is not None and is_suspect and is_new and not status.would_repeat_records:
            report = FaultReport(f"{status.name} raised {refusal.summary}")
            self._recover(status, Cause.REFUSED, report)
            return False
        if retry is not None:
            self._conclude(worker, cured=refusal is None)
        return True

    def _conclude(self, worker: int, *, cured: bool) -> None:
        retry = self.retries.pop(worker)
        self._recovery.loaded(worker, retry.suspects)
        if retry.spawned and not cured:
            self._rule_out_fork(retry.fault.cause)
        elif retry.spawned:
            self._history.fork_problem = self._history.fork_problem or retry.fault.cause.value
            if not self._history.spawn_works:
                self._history.spawn_works = True
                self._warnings.append(("spawned", f"{retry.report.seen}\n{_SPAWNED}"))
        elif not retry.is_told:
            self._tell_of_restart(retry)
            for other in self.retries.values():  # one cause, one message
                other.is_told |= (
                    other.fault.cause is retry.fault.cause and not other.fault.has_loaded
                )

    def _tell_of_restart(self, retry: _Retry) -> None:
        retry.is_told = True
        self._warnings.append(("restart", f"{retry.report}\nThe worker was replaced. {_REPLACED}"))

    def close(self) -> None:
        """Tell of the faults whose retries will never be answered."""
        untold = [retry for retry in self.retries.values() if not retry.is_told]
        if untold and untold[0].fault.cause in (Cause.CRASHED, Cause.DEADLOCKED):
            self._tell_of_restart(untold[0])
        if not self._history.spawn_works:
            self._history.fork_problem = ""
        self.retries.clear()

    # Exits and stalls.

    def handle(self, event: Troubled) -> None:
        """Raises RuntimeError or WorkersUnusable if the pool cannot go on."""
        status = self._pool.status(event.worker)
        if event.in_trial:
            self._handle_stuck_trial(status, event.symptom)
        elif event.symptom is Symptom.EXITED and status.connection:
            self._handle_connection(status)
        elif event.symptom is Symptom.EXITED:
            self._handle_exit(status, self._pool.describe_exit(status.id))
        elif event.symptom is Symptom.DEADLOCKED:
            advice = reports.deadlock_advice(status.missing_threads)
            report = self._stuck(status, "is deadlocked")._replace(advice=advice)
            self._on_fault("deadlock", str(report))
            self._recover(status, Cause.DEADLOCKED, report)
        elif event.symptom is Symptom.IDLE_WAIT:
            self._handle_idle_wait(status)
        elif event.symptom is Symptom.WAS_SUSPENDED:
            report = self._stall_report(status, suspended=True)
            self._warnings.append(("stall", f"{report} It was sent SIGCONT."))
        else:
            closing = "The loader keeps waiting. Set timeout= to raise, or a longer stall_warning=."
            self._warnings.append(("stall", f"{self._stall_report(status)}\n{closing}"))

    def _handle_exit(self, status: WorkerStatus, death: Death) -> None:
        if death.fatal or death.lost_with is not None:
            self._handle_lost_machine(status, death)
            return
        dump = death.dump
        stack = reports.show_stack(reports.loading_stack(dump, reports.crashed_thread(dump)))
        others = status.samples_in_flight - 1
        beside = f", or one of {others} others in flight" if others > 0 else ""
        seen = f"{status.name} {death.ending} {status.where}{beside}.\n{stack}".rstrip()
        crashed = death.crashed and status.oldest_task is not None
        report = FaultReport(seen, death.cause)
        self._on_fault("out-of-memory" if death.ending.endswith("memory") else "died", str(report))
        self._recover(status, Cause.CRASHED if crashed else Cause.KILLED, report)

    def _handle_connection(self, status: WorkerStatus) -> None:
        """The worker has left because its dataset reads from a connection that it inherited."""
        history = self._history
        inode = status.connection
        use = status.connection_use
        found = connections.find(
            connections.open_descriptors(),
            parent=os.getpid(),
            with_timeouts=functools.partial(discovery.sockets_with_timeouts, self._spec),
        )
        connection = next((each for each in found if each.inode == inode), None)
        holder = (
            None if connection is None else discovery.holder_of(self._spec, connection.ends[inode])
        )
        name = f"{connection or 'a connection'}" + (
            f" ({holder:.{_MAX_PATH_SHOWN}})" if holder else ""
        )
        seen = f"the dataset reads from {name} that the training process opened"
        shared = f"{seen}, on which processes would take one another's answers"
        if status.would_repeat_records or ConnectionUse.REQUEST_SENT in use:
            raise RuntimeError(f"{status.name} cannot go on: {shared}.\nFix: {CONNECT_PER_WORKER}")
        is_private = connection is not None and connection.peer is None
        if history.grant_connection(inode, status.id, len(self._pool), use):
            if len(self._pool) == 1 and not is_private and ConnectionUse.UNDER_LOCK not in use:
                risk = "If both use it, or it is encrypted, they get wrong answers or errors"
                message = f"In the worker, {seen}. {risk}.\nFix: {CONNECT_PER_WORKER}"
                self._warnings.append(("shared-connection", message))
            self._pool.kill(status.id)
            self._pool.replace(status.id)
            return
        if holder or is_private:  # a spawned worker would be sent the same one
            history.spawn_problem = history.spawn_problem or "it would share the connection too"
        # One worker can have what only it was meant to use. Anything else is safest where it is.
        self._connection_hazard = Hazard(int(is_private), shared, CONNECT_PER_WORKER)
        self._recover(status, Cause.SHARED_CONNECTION, FaultReport(f"In {status.name}, {shared}."))

    def _handle_lost_machine(self, status: WorkerStatus, death: Death) -> None:
        """All the workers that one machine takes along cost one restart, and one warning."""
        report = FaultReport(f"{status.name} {death.ending}.", death.cause)
        if death.fatal:
            raise RuntimeError(str(report))
        is_news = status.started > self._losses.get(death.lost_with, -math.inf)
        self._pool.kill(status.id)
        if is_news or status.would_repeat_records:
            self._losses[death.lost_with] = time.monotonic()
            fault = Fault(
                Cause.KILLED, status.id, False, would_repeat_records=status.would_repeat_records
            )
            if (action := self._recovery.decide(fault)) in _REFUSALS:
                raise RuntimeError(f"{report}\n{_REFUSALS[action]}")
            remedy = "It is replaced, as is any other worker lost there."
            self._warnings.append(("restart", f"{report}\n{remedy} {_REPLACED}"))
        self._replace(status.id)

    def _stall_report(self, status: WorkerStatus, *, suspended: bool = False) -> FaultReport:
        what = f"has made no progress for {status.stalled:.1f} s"
        if suspended or self._pool.is_suspended(status.id):
            advice = "It was stopped by a signal such as SIGSTOP. Find the program that sends it."
            return FaultReport(f"{status.name} {what} {status.where}.", advice)
        return self._stuck(status, what)

    def _stuck(self, status: WorkerStatus, what: str) -> FaultReport:
        stack = self._pool.stack(status.id)
        seen = f"{status.name} {what} {status.where}.\n{reports.show_stack(stack)}".rstrip()
        return FaultReport(seen, reports.likely_cause(stack))

    # A wait that cannot be proven. The worker lives until another process has shown it to be stuck:
    # a second fork must wait too, and a spawned worker must then load the batch first.

    def _handle_idle_wait(self, status: WorkerStatus) -> None:
        history = self._history
        if status.would_repeat_records or not self._spec.audit:
            return
        if history.spawn_works and history.fork_problem == Cause.BLOCKED.value:
            self._recover(
                status, Cause.BLOCKED, FaultReport(f"{status.name} waits {status.where}.")
            )
        elif not history.spawn_problem and history.trials < _MAX_TRIALS:
            is_under_way = any(self._pool.trial_method(each.id) for each in self._pool.statuses())
            if not is_under_way and status.oldest_task is not self._last_tried:
                log.info("Worker %d waits, using no CPU. Another tries its batch.", status.id)
                history.trials += 1
                self._last_tried = status.oldest_task
                self._pool.start_trial(status.id, "fork")

    def _handle_stuck_trial(self, status: WorkerStatus, symptom: Symptom) -> None:
        waits_too = symptom in (Symptom.IDLE_WAIT, Symptom.DEADLOCKED)
        if waits_too and self._pool.trial_method(status.id) == "fork":
            try:
                self._pool.start_trial(status.id, "spawn")
            except Unpicklable as error:
                log.info("No spawned worker can try that batch: %s.", error)
                self._history.spawn_problem = str(error)
        else:
            self._pool.end_trial(status.id)

    def promotes(self, event: TrialAnswered) -> bool:
        """Whether the trial has taken its worker's place, so that its result counts."""
        status = self._pool.status(event.worker)
        if self._pool.trial_method(status.id) == "fork" or failures_in(event.result):
            self._pool.end_trial(status.id)
            return False
        threads = reports.name_threads(status.missing_threads)
        report = self._stuck(status, f"has waited for {status.stalled:.1f} s, using no CPU,")
        self._on_fault("deadlock", str(report))
        self._pool.promote_trial(status.id)
        self.restarts += 1
        self._history.fork_problem = Cause.BLOCKED.value
        self._history.spawn_works = True
        message = f"{report.seen}\nA fork does not copy {threads}. {_SPAWNED}"
        self._warnings.append(("spawned", message))
        return True

    # timeout=

    def check_timeout(self) -> bool:
        """Once `timeout` has passed with no result. Returns whether the wait starts over."""
        timeout = self._limits.timeout
        busy = {s.oldest_task.number: s for s in self._pool.statuses() if s.oldest_task is not None}
        if not busy:
            return False
        status = busy[min(busy)]
        headline = f"DataLoader timed out after {timeout} seconds. "
        phase = status.activity.phase
        is_young = time.monotonic() - status.started < MAX_START_SECONDS
        if (
            (status.is_replacement or status.method == "ray")
            and phase <= Phase.STARTING
            and is_young
        ):
            return True
        skips = self._spec.on_error != "raise"
        may_drop = skips and phase in _IN_DATASET
        # Where samples can be dropped, the limit is on each step of a batch and not on their sum.
        is_by_step = skips and not status.would_repeat_records and not self._spec.is_iterable
        if not is_by_step or (not may_drop and status.stalled >= timeout):
            text = f"{headline}{self._stall_report(status)}"
            self._on_fault("timeout", text)
            raise TimedOut(f"{text}\n{_REFUSALS[Action.FAIL_REPEATS]}" if may_drop else text)
        for status in busy.values():  # only a sample that has itself used up the time is dropped
            if status.activity.phase in _IN_DATASET and status.stalled >= timeout:
                report = self._stall_report(status)
                if (death := self._pool.silence(status.id)) is not None:
                    self._handle_lost_machine(status, death)
                elif self._pool.status(status.id).activity == status.activity:
                    report = report._replace(seen=headline + report.seen)
                    self._on_fault("timeout", str(report))
                    self._recover(status, Cause.TIMED_OUT, report)
        return False

    # Replacing a worker.

    def _is_from_fork_server(self, status: WorkerStatus) -> bool:
        return status.method == "forkserver" and bool(self._history.fork_problem)

    def _fault(self, status: WorkerStatus, cause: Cause) -> Fault:
        task = status.task
        phase = status.activity.phase
        sample = batch = None
        if task is not None:
            # Of several samples in flight any may be to blame, unless the oldest has timed out.
            unsure = cause is not Cause.TIMED_OUT and status.samples_in_flight > 1
            if phase is Phase.SAMPLE and not unsure:
                sample = task.number, status.activity.position
            if phase is Phase.GETITEMS or unsure or task.request.one_by_one:
                batch = task.number
        forked = status.method == "fork"
        # One that had loaded other samples lacks no thread: this sample would hang anywhere.
        lacks_threads = self._has_helper_threads and not status.has_loaded
        return Fault(
            cause,
            status.id,
            forked or self._is_from_fork_server(status),
            sample,
            batch,
            would_repeat_records=status.would_repeat_records,
            has_loaded=status.has_loaded,
            may_work_in_process=(forked and status.in_native_code) or lacks_threads,
        )

    def _recover(self, status: WorkerStatus, cause: Cause, report: FaultReport) -> None:
        """Add a fault to what is known of its worker's retry, and act on it."""
        fault = self._fault(status, cause)
        if status.task is not None and (now := self.pass_number(status.task.request)) > self._pass:
            self.start_epoch(now)
        retry = self.retries.setdefault(status.id, _Retry(fault, report))
        if retry.spawned and not fault.forked and cause is not Cause.KILLED:
            if status.activity.phase <= Phase.STARTING:
                self._give_up_spawning(status, retry, "it dies while it starts")
                return
            self._rule_out_fork(retry.fault.cause)
        if cause is not Cause.KILLED and self._is_from_fork_server(status):
            self._history.fork_server_fails = True
        retry.fault = fault
        retry.report = report
        retry.suspects |= {fault.sample, fault.batch}
        self._act(status, retry)

    def _rule_out_fork(self, cause: Cause) -> None:
        """A spawned worker has failed as the forked one did."""
        self._history.not_the_forks_fault.add(cause)
        if not self._history.spawn_works:
            self._history.fork_problem = ""

    def _give_up_spawning(self, status: WorkerStatus, retry: _Retry, problem: str) -> None:
        self._history.spawn_problem = problem
        self._history.fork_problem = ""
        self._act(status, retry)

    def _act(self, status: WorkerStatus, retry: _Retry) -> None:
        """Kill the worker, and do what `Recovery` decides."""
        history = self._history
        fault = retry.fault
        report = retry.report
        self._pool.kill(status.id)
        action = self._recovery.decide(fault)
        retry.spawned = action is Action.RESTART_WITH_SPAWN
        if retry.spawned:
            history.fork_problem = history.fork_problem or fault.cause.value
            try:
                self._replace(status.id)
            except Unpicklable as error:
                problem = str(error)
            else:
                return
            self._give_up_spawning(status, retry, problem)
            return
        if fault.forked and history.spawn_problem and fault.cause is not Cause.KILLED:
            untried = f"\nNo spawned worker can take over: {history.spawn_problem}."
            report = report._replace(seen=report.seen + untried)
        if action is Action.LOAD_IN_PROCESS:
            owners = {owner for owner in history.connections.values() if owner is not None}
            if not self._pool.let_finish(owners, _TO_FINISH_A_REQUEST):
                unread = "A worker that had it to itself has left an answer unread."
                raise RuntimeError(f"{report.seen} {unread}\nFix: {CONNECT_PER_WORKER}")
            history.hazard = self._connection_hazard or Hazard(0, report.seen, BUILD_PER_WORKER)
            raise WorkersUnusable(report.seen)
        if action in _REFUSALS:
            raise RuntimeError(f"{report}\n{_REFUSALS[action]}")
        if action is not Action.RESTART:
            self._change_task(status, action, fault, report)
        self._replace(status.id)
        if action is Action.DROP_SAMPLE:
            retry.is_told = True  # by on_error's own warning
        elif fault.cause in (Cause.KILLED, Cause.TIMED_OUT):
            self._tell_of_restart(retry)
        if status.oldest_task is None and status.task is None:
            del self.retries[status.id]

    def _change_task(
        self, status: WorkerStatus, action: Action, fault: Fault, report: FaultReport
    ) -> None:
        """Change the worker's task, so that its replacement finds or skips the fatal sample."""
        task = status.task or status.oldest_task
        assert task is not None
        if action is Action.READ_ONE_BY_ONE:
            task.request = task.request._replace(one_by_one=True)
            return
        assert isinstance(fault.sample, tuple)
        skipped = dict(task.request.skip_positions or {})
        skipped[fault.sample[1]] = Failure.from_report(str(report))
        if len(skipped) > self._spec.max_errors:
            raise RuntimeError(f"{report}\nMore than max_errors={self._spec.max_errors} failed.")
        task.request = task.request._replace(skip_positions=skipped)

    def _replace(self, worker: int) -> None:
        self._pool.replace(worker)
        self.restarts += 1
