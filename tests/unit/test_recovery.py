import pytest

from stoker.scheduling.recovery import Cause, Fault, Recovery, Verdict

RESTART = Verdict.RESTART


def fault(cause=Cause.DIED, worker=0, forked=True, **where):
    return Fault(cause, worker, forked, **where)


def verdicts(*faults, restarts=3, may_drop=False):
    recovery = Recovery(restarts, may_drop=may_drop)
    return [recovery.decide(each) for each in faults]


@pytest.mark.parametrize("restarts", [0, 1, 3])
@pytest.mark.parametrize("may_drop", [False, True])
def test_restarts_run_out(restarts, may_drop):
    got = verdicts(*[fault()] * (restarts + 1), restarts=restarts, may_drop=may_drop)
    assert got == [RESTART] * restarts + [Verdict.FAIL_RESTARTS]


@pytest.mark.parametrize("cause", Cause)
def test_records_are_never_replayed(cause):
    assert verdicts(fault(cause, would_replay=True), may_drop=True) == [Verdict.FAIL_REPLAY]


@pytest.mark.parametrize(
    ("may_drop", "last"), [(False, Verdict.FAIL_SAMPLE), (True, Verdict.DROP_SAMPLE)]
)
def test_a_sample_is_convicted_by_two_deaths_or_one_timeout(may_drop, last):
    assert verdicts(*[fault(sample=0)] * 2, may_drop=may_drop) == [RESTART, last]
    assert verdicts(fault(Cause.TIMED_OUT, sample=0), may_drop=may_drop) == [last]


def test_dropped_samples_use_up_no_restarts():
    faults = [fault(sample=n // 2) for n in range(20)]
    assert verdicts(*faults, restarts=0, may_drop=True) == [RESTART, Verdict.DROP_SAMPLE] * 10


def test_a_sample_that_loads_at_the_second_try_has_used_one():
    recovery = Recovery(1, may_drop=True)
    assert recovery.decide(fault(sample="a")) is RESTART
    recovery.finished({"a"})
    assert recovery.decide(fault()) is Verdict.FAIL_RESTARTS


def test_a_batch_that_fails_twice_is_searched():
    whole, search = fault(batch=0), [RESTART, Verdict.READ_ONE_BY_ONE]
    found = fault(batch=0, sample=5)
    assert verdicts(whole, whole, found, may_drop=True) == [*search, Verdict.DROP_SAMPLE]
    assert verdicts(whole, whole, whole, may_drop=True) == [*search, Verdict.FAIL_BATCH]
    assert verdicts(fault(Cause.TIMED_OUT, batch=0)) == [Verdict.READ_ONE_BY_ONE]


def test_deadlocks_go_down_the_ladder():
    forked = fault(Cause.DEADLOCKED)
    fresh = fault(Cause.DEADLOCKED, forked=False, may_work_locally=True)
    assert verdicts(forked, forked, fresh) == [RESTART, Verdict.GO_FRESH, Verdict.GO_LOCAL]


def test_a_deadlock_that_would_hang_the_training_process_is_never_taken_there():
    got = verdicts(*[fault(Cause.DEADLOCKED, forked=False, sample=1)] * 2)
    assert got == [RESTART, Verdict.FAIL_SAMPLE]


def test_one_bad_moment_to_fork_costs_one_restart():
    faults = [fault(Cause.DEADLOCKED, worker) for worker in range(8)]
    assert verdicts(*faults, fault(), restarts=1) == [RESTART] * 8 + [Verdict.FAIL_RESTARTS]


def test_cuda_needs_a_fresh_interpreter_or_the_training_process():
    recovery = Recovery(0, may_drop=False)
    assert recovery.decide(fault(Cause.NEEDS_CUDA)) is Verdict.GO_FRESH
    recovery.fresh_is_possible = False
    assert recovery.decide(fault(Cause.NEEDS_CUDA)) is Verdict.GO_LOCAL
