"""What is done about a worker's fault, and where workers start afterwards."""

import pytest

from stoker.scheduling.recovery import Action, Cause, Fault, Recovery
from stoker.scheduling.start_policy import ConnectionUse, Hazard, StartHistory, StartPolicy

FORKS = StartPolicy("fork", is_explicit=False, may_resort_to_fork=False)


def decisions(*faults, max_restarts=3, may_drop=False, history=None):
    recovery = Recovery(max_restarts, history or StartHistory(), may_drop=may_drop)
    return [recovery.decide(fault) for fault in faults]


def killed(sample=None, **more):
    return Fault(Cause.KILLED, 0, True, sample, **more)


def test_restarts_run_out():
    assert decisions(*map(killed, range(3)), max_restarts=2) == [
        *(Action.RESTART, Action.RESTART, Action.FAIL_RESTARTS)
    ]


@pytest.mark.parametrize(("may_drop", "last"), [(False, "FAIL_SAMPLE"), (True, "DROP_SAMPLE")])
@pytest.mark.parametrize("cause", [Cause.CRASHED, Cause.DEADLOCKED])
def test_a_sample_is_blamed_only_after_a_spawned_worker_fails_too(cause, may_drop, last):
    faults = [Fault(cause, 0, forked, "sample") for forked in (True, True, False)]
    expected = [Action.RESTART, Action.RESTART_WITH_SPAWN, Action[last]]
    assert decisions(*faults, may_drop=may_drop) == expected


def test_a_fork_that_breaks_every_worker_costs_one_restart():
    faults = [Fault(Cause.CRASHED, worker, True, worker) for worker in range(8)]
    assert set(decisions(*faults, max_restarts=1)) == {Action.RESTART}


@pytest.mark.parametrize("cause", [Cause.BLOCKED, Cause.REFUSED, Cause.SHARED_CONNECTION])
def test_what_a_fork_is_certain_to_do_again_is_not_forked_again(cause):
    fault = Fault(cause, 0, True)
    assert decisions(fault) == [Action.RESTART_WITH_SPAWN]
    assert decisions(fault, history=StartHistory(spawn_problem="no")) == [Action.LOAD_IN_PROCESS]


def test_a_worker_is_not_replaced_if_that_would_repeat_records():
    assert decisions(killed(would_repeat_records=True)) == [Action.FAIL_REPEATS]


def test_a_batch_that_kills_twice_is_searched_sample_by_sample():
    assert decisions(*[killed(batch=1)] * 3) == [
        *(Action.RESTART, Action.READ_ONE_BY_ONE, Action.FAIL_BATCH)
    ]


def test_a_sample_that_loads_at_a_later_try_is_forgiven():
    recovery = Recovery(3, StartHistory(), may_drop=False)
    recovery.decide(killed("sample"))
    recovery.loaded(0, {"sample"})
    assert recovery.decide(killed("sample")) is Action.RESTART


@pytest.mark.parametrize(
    ("policy", "history", "hazard", "expected"),
    [
        (FORKS, StartHistory(), None, (4, "fork")),
        (FORKS, StartHistory(fork_problem="crashed"), None, (4, "spawn")),
        (FORKS, StartHistory(), Hazard(1, "", ""), (1, "fork")),
        (FORKS, StartHistory(hazard=Hazard(0, "", "")), Hazard(1, "", ""), (0, "none")),
        (
            StartPolicy("forkserver", False, True),
            StartHistory(spawn_problem="no"),
            None,
            (4, "fork"),
        ),
        (StartPolicy("spawn", True, False), StartHistory(spawn_problem="no"), None, (4, "spawn")),
    ],
)
def test_where_workers_start(policy, history, hazard, expected):
    assert policy.plan(4, hazard, history)[:2] == expected


@pytest.mark.parametrize(
    ("use", "workers", "granted"),
    [
        (ConnectionUse(0), 2, [False, False]),
        (ConnectionUse.BY_WORKER_ID, 2, [True, False]),
        (ConnectionUse.UNDER_LOCK, 2, [True, True]),
        (ConnectionUse(0), 1, [True]),
    ],
)
def test_who_gets_an_inherited_connection(use, workers, granted):
    history = StartHistory()
    assert [history.grant_connection(7, w, workers, use) for w in range(workers)] == granted
