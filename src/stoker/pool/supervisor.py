"""Watches the pool while the loop waits: reports stalls, and replaces workers that fail."""

from __future__ import annotations

import math
import signal
import time
from collections.abc import Callable
from typing import NamedTuple

from stoker.errors import Kind
from stoker.fetch import reports, worker_status
from stoker.fetch.failure import Failure
from stoker.fetch.spec import FetchSpec
from stoker.fetch.worker_status import Activity, Phase
from stoker.pool import probes
from stoker.pool.handle import Death, Proof
from stoker.pool.ladder import Ladder, WorkersUnusable
from stoker.pool.pool import Arrival, Pool, Seat, Task
from stoker.scheduling.recovery import Cause, Fault, Recovery, Verdict
from stoker.scheduling.stalls import StallClock, check_interval
from stoker.transport import packing
from stoker.worker.payload import Unpicklable

_CUDA_AFTER_FORK = ("Cannot re-initialize CUDA in forked", "Cannot re-initialize XPU in forked")
_SUSPECT_AFTER = 0.2
_RESUME_AFTER = 5.0
_MAX_RESTART = 60.0  # not counted against `timeout`

_SAME_DRAWS = (
    "The epoch goes on with the same batches and random draws; "
    "any other state in that worker starts again."
)
_NOW_FRESH = (
    "This loader's workers now start as fresh interpreters, which takes longer; "
    "persistent_workers=True does it only once. They get the globals that the dataset's code "
    "names, but no other change to a module."
)
_REFUSALS = {
    Verdict.FAIL_REPLAY: "It is not replaced: a new worker would repeat records already given.",
    Verdict.FAIL_SAMPLE: 'This sample failed twice. To leave it out, pass on_error="skip".',
    Verdict.FAIL_BATCH: "The batch fails each time, though no one sample of it does.",
    Verdict.FAIL_RESTARTS: "It is not replaced: this epoch has used up max_restarts.",
}


class Limits(NamedTuple):
    timeout: float
    stall_warning: float
    max_restarts: int


class TimedOut(Exception):
    """The pool is intact, and the wait can be taken up again."""


class _Watch:
    def __init__(self, patience: float) -> None:
        self.clock = StallClock(patience)
        self.stalled = 0.0
        self.proof: Proof | None = None
        self.resumed = False


class Supervisor:
    def __init__(
        self,
        pool: Pool,
        ladder: Ladder,
        spec: FetchSpec,
        limits: Limits,
        on_restart: Callable[[], None],
    ) -> None:
        self._pool, self._ladder, self._spec, self._limits = pool, ladder, spec, limits
        self._on_restart = on_restart
        self._watches: dict[Seat, _Watch] = {}
        self._coroner = probes.Coroner()
        self._losses: dict[str | None, float] = {}  # when each machine was last found gone
        self._interval = check_interval(limits.timeout, limits.stall_warning)
        self._next_check = time.monotonic() + self._interval
        self._waiting_since = 0.0
        # Topics and messages, for the owner to give, as one may be raised as an error.
        self.warnings: list[tuple[Kind, str]] = []
        self.start_epoch()

    def start_epoch(self) -> None:
        may_drop = self._spec.on_error != "raise" and not self._spec.is_iterable
        self._recovery = Recovery(self._limits.max_restarts, may_drop=may_drop)
        self._suspects: dict[int, set[object]] = {}

    def _watch(self, seat: Seat) -> _Watch:
        return self._watches.get(seat) or _Watch(self._limits.stall_warning)

    def start_waiting(self) -> None:
        self._waiting_since = time.monotonic()

    def time_to_next_check(self) -> float:
        return max(0.0, self._next_check - time.monotonic())

    def collect(self, ready: set[int]) -> list[Arrival]:
        arrivals, gone = self._pool.collect(ready)
        arrivals = self._screen(arrivals)
        for seat in gone:
            if not seat.worker.is_alive() or seat.worker.channel.peer_gone:
                self._bury(seat)
        now = time.monotonic()
        if arrivals:
            self._waiting_since = now
        if now >= self._next_check:
            self._next_check = now + self._interval
            self._pool.share_sigterm_policy()
            self._watches = {seat: self._watch(seat) for seat in self._pool.seats}
            for seat in self._pool.seats:
                self._check(seat, now)
        return arrivals

    def _screen(self, arrivals: list[Arrival]) -> list[Arrival]:
        """Note what each result tells, and take back those that failed only for being forked."""
        accepted, redo = [], dict[Seat, list[Arrival]]()
        for arrival in arrivals:
            seat, result = arrival.seat, arrival.result
            if seat in redo or self._needs_fresh_cuda(arrival):
                redo.setdefault(seat, []).append(arrival)
                continue
            accepted.append(arrival)
            seat.gave_data = result.outcome is not None or not self._spec.is_iterable
            seat.setup.heritage.rng_states.update(result.rng_states)
            if result.evidence is not None:
                seat.setup.heritage.late_generators.update(result.evidence.late_generators)
                seat.has_cursor |= result.evidence.has_cursor
            if self._suspects:
                self._recovery.finished(self._suspects.pop(result.task, set()))
        for seat, failed in redo.items():
            for arrival in reversed(failed):
                self._pool.discard(arrival)
                seat.tasks.appendleft(arrival.task)
            self._recover(
                seat, Cause.NEEDS_CUDA, f"{self._name(seat)} cannot use CUDA after a fork."
            )
        return accepted

    def _needs_fresh_cuda(self, arrival: Arrival) -> bool:
        return (
            any(text in f.report for f in arrival.failures() for text in _CUDA_AFTER_FORK)
            and arrival.seat.worker.method == "fork"
            and not self._would_replay(arrival.seat)
        )

    def _bury(self, seat: Seat) -> None:
        worker = seat.worker
        death = worker.examine(self._coroner)
        if death.fatal or death.lost_with is not None:
            self._relocate(seat, death)
            return
        ending, cause, dump = death.ending, death.cause, death.dump
        stack = reports.show_stack(reports.loading_stack(dump, reports.crashed_thread(dump)))
        others = len(worker_status.in_flight(worker.status)) - 1
        beside = f", or one of {others} others in flight" if others > 0 else ""
        lines = [f"{self._name(seat)} {ending} {self._where(seat)}{beside}.", stack]
        report = "\n".join([*filter(None, lines), f"Likely cause and fix: {cause}"])
        self._recover(seat, Cause.DIED, report)

    def _relocate(self, seat: Seat, death: Death) -> None:
        """All the workers that one machine takes along cost one restart, and one warning."""
        report = f"{self._name(seat)} {death.ending}.\nLikely cause and fix: {death.cause}"
        if death.fatal:
            raise RuntimeError(report)
        is_news = seat.worker.started > self._losses.get(death.lost_with, -math.inf)
        fault = Fault(Cause.DIED, seat.setup.id, False, would_replay=self._would_replay(seat))
        self._pool.vacate(seat)
        if is_news or fault.would_replay:
            self._losses[death.lost_with] = time.monotonic()
            if (verdict := self._recovery.decide(fault)) in _REFUSALS:
                raise RuntimeError(f"{report}\n{_REFUSALS[verdict]}")
            self._note_restart(report, "It is replaced, as is any other worker lost there.")
        self._replace(seat, fresh=False)

    @staticmethod
    def _is_finding_its_host(seat: Seat, now: float) -> bool:
        """A cluster takes seconds to start an actor, which is no stall of the dataset's."""
        worker = seat.worker
        return not worker.pid and now - worker.started < _MAX_RESTART

    def _check(self, seat: Seat, now: float) -> None:
        watch, worker = self._watches[seat], seat.worker
        if not worker.is_alive() and not worker.channel.has_input():
            self._bury(seat)  # its children kept its descriptors open
            return
        busy = (bool(seat.tasks) or seat.joining) and seat.need is None
        busy = busy and not self._is_finding_its_host(seat, now)
        doing = (worker.pid, worker.activity(), seat.messages_heard) if busy else None
        watch.stalled = watch.clock.observe(doing, now) - worker.lag
        if watch.stalled < min(_SUSPECT_AFTER, self._limits.stall_warning):
            watch.proof, watch.resumed = None, False
            return
        if worker.activity().phase is not Phase.LAUNCHING:
            watch.proof = watch.proof or worker.deadlock_proof()
            if watch.proof.holds():
                self._recover(seat, Cause.DEADLOCKED, self._stuck(seat, "is deadlocked"))
                return
        if watch.stalled >= _RESUME_AFTER and not watch.resumed and worker.is_suspended():
            watch.resumed = True
            worker.signal(signal.SIGCONT)
            report = self._stall_report(seat, suspended=True)
            self.warnings.append(("stall", f"{report} It was sent SIGCONT."))
        elif watch.clock.report_due(watch.stalled):
            closing = "The loader keeps waiting. Set timeout= to raise, or a longer stall_warning=."
            self.warnings.append(("stall", f"{self._stall_report(seat)}\n{closing}"))

    def check_timeout(self) -> None:
        """Called when a wait has brought nothing."""
        timeout, now = self._limits.timeout, time.monotonic()
        if not timeout or now - self._waiting_since < timeout:
            return
        busy = [seat for seat in self._pool.seats if seat.tasks and seat.need is None]
        if not busy:
            return
        seat = min(busy, key=lambda seat: seat.tasks[0].number)
        phase = seat.worker.activity().phase
        headline = f"DataLoader timed out after {timeout} seconds. "
        if (
            (seat.replaced or seat.worker.method == "ray")
            and phase <= Phase.STARTING
            and now - seat.worker.started < _MAX_RESTART
        ):
            self.start_waiting()
        elif self._spec.on_error == "raise" or phase not in (Phase.SAMPLE, Phase.GETITEMS):
            raise TimedOut(headline + self._stall_report(seat))
        elif self._would_replay(seat) or self._spec.is_iterable:
            raise TimedOut(
                f"{headline}{self._stall_report(seat)}\n{_REFUSALS[Verdict.FAIL_REPLAY]}"
            )
        else:
            # Only a sample that has itself used up the time is dropped.
            for seat in busy:
                in_sample = seat.worker.activity().phase in (Phase.SAMPLE, Phase.GETITEMS)
                if in_sample and self._watch(seat).stalled >= timeout:
                    self._time_out(seat, headline)

    def _time_out(self, seat: Seat, headline: str) -> None:
        activity, report = seat.worker.activity(), headline + self._stall_report(seat)
        if (death := seat.worker.silence()) is not None:
            self._relocate(seat, death)
        elif seat.worker.activity() == activity:
            self._recover(seat, Cause.TIMED_OUT, report)

    def _stall_report(self, seat: Seat, *, suspended: bool = False) -> str:
        what = f"has made no progress for {self._watch(seat).stalled:.1f} s"
        if suspended or seat.worker.is_suspended():
            return (
                f"{self._name(seat)} {what} {self._where(seat)}.\nLikely cause and fix: It "
                "was stopped by a signal such as SIGSTOP. Find the program that sends it."
            )
        return self._stuck(seat, what)

    def _stuck(self, seat: Seat, what: str) -> str:
        stack = reports.loading_stack(seat.worker.stack_dump(), seat.worker.activity().thread)
        return reports.stuck(f"{self._name(seat)} {what} {self._where(seat)}.", stack)

    @staticmethod
    def _name(seat: Seat) -> str:
        return f"DataLoader worker ({seat.worker.label}, worker {seat.setup.id})"

    @staticmethod
    def _task_of(seat: Seat, activity: Activity) -> Task | None:
        return next((task for task in seat.tasks if task.number == activity.task), None)

    def _where(self, seat: Seat) -> str:
        activity = seat.worker.activity()
        order = getattr(self._task_of(seat, activity), "order", None)
        return reports.whereabouts(activity, order, is_iterable=self._spec.is_iterable)

    def _would_replay(self, seat: Seat) -> bool:
        return seat.gave_data and (self._spec.is_iterable or seat.has_cursor)

    def _describe(self, seat: Seat, cause: Cause) -> Fault:
        activity, proof = seat.worker.activity(), self._watch(seat).proof
        task, forked = self._task_of(seat, activity), seat.worker.method == "fork"
        sample = batch = None
        if task is not None:
            # Of several samples in flight any may be to blame, unless the oldest has timed out.
            unsure = (
                cause is not Cause.TIMED_OUT
                and len(worker_status.in_flight(seat.worker.status)) > 1
            )
            if activity.phase is Phase.SAMPLE and not unsure:
                sample = task.number, activity.position
            if activity.phase is Phase.GETITEMS or unsure or task.order.one_by_one:
                batch = task.number
            self._suspects.setdefault(task.number, set()).update((sample, batch))
        # One that had loaded other samples lacks nothing: this sample would hang anywhere.
        got_going = seat.gave_data or activity.position > 0
        native = forked and proof is not None and proof.in_native_code
        return Fault(
            cause,
            seat.setup.id,
            forked,
            sample,
            batch,
            would_replay=self._would_replay(seat),
            may_work_locally=native or (self._ladder.has_helper_threads and not got_going),
        )

    def _recover(self, seat: Seat, cause: Cause, report: str) -> None:
        """Raises RuntimeError or WorkersUnusable if the pool cannot go on."""
        fault, activity = self._describe(seat, cause), seat.worker.activity()
        self._pool.vacate(seat)
        verdict = self._recovery.decide(fault)
        if verdict is Verdict.GO_FRESH:
            try:
                self._replace(seat, fresh=True)
            except Unpicklable as error:
                report += f"\nA fresh interpreter cannot take over: {error}."
                self._recovery.fresh_is_possible = False
                verdict = self._recovery.decide(fault)
            else:
                self._note_restart(report, _NOW_FRESH)
                return
        if verdict is Verdict.GO_LOCAL:
            raise WorkersUnusable(report)
        if cause is Cause.DEADLOCKED and not fault.forked:
            self._ladder.fork_was_blameless()
        if verdict in _REFUSALS:
            raise RuntimeError(f"{report}\n{_REFUSALS[verdict]}")
        task = self._task_of(seat, activity)
        if task is not None and verdict is not Verdict.RESTART:
            self._amend(task, verdict, activity.position, report)
        self._replace(seat, fresh=False)
        if verdict is not Verdict.DROP_SAMPLE:
            self._note_restart(report, "The worker was replaced.")

    def _note_restart(self, report: str, remedy: str) -> None:
        self.warnings.append(("restart", f"{report}\n{remedy} {_SAME_DRAWS}"))

    def _amend(self, task: Task, verdict: Verdict, position: int, report: str) -> None:
        if verdict is Verdict.READ_ONE_BY_ONE:
            task.order = task.order._replace(one_by_one=True)
        else:
            skip_positions = {
                **(task.order.skip_positions or {}),
                position: Failure.from_report(report),
            }
            if len(skip_positions) > self._spec.max_errors:
                raise RuntimeError(
                    f"{report}\nMore than max_errors={self._spec.max_errors} failed."
                )
            task.order = task.order._replace(skip_positions=skip_positions)
        task.packed = packing.pack(tuple(task.order))

    def _replace(self, seat: Seat, *, fresh: bool) -> None:
        self._pool.refill(seat, *self._ladder.add([seat.setup], fresh=fresh))
        self._watches[seat] = _Watch(self._limits.stall_warning)
        self._on_restart()
        self.start_waiting()
