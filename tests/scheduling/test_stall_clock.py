import math

import pytest

from stoker.scheduling.stalls import StallClock, check_interval


def report_times(activity_at, until):
    clock = StallClock(10)
    return [now for now in range(until) if clock.report_due(clock.observe(activity_at(now), now))]


def test_reports_come_each_time_the_stall_has_doubled():
    assert report_times(lambda _: "sample", 100) == [10, 20, 40, 80]


def test_progress_starts_the_count_again():
    assert report_times(lambda now: now // 25, 50) == [10, 20, 35, 45]


def test_slow_progress_and_idleness_are_no_stalls():
    assert report_times(lambda now: now // 10, 100) == []
    assert report_times(lambda _: None, 100) == []


@pytest.mark.parametrize("limits", [(), (0,), (math.inf,), (0, 30), (0.2, 30), (30, 0.1), (1e-9,)])
def test_checks_are_more_frequent_than_any_limit_but_never_spin(limits):
    assert 0.001 < check_interval(*limits) <= 1
    assert all(check_interval(*limits) < limit for limit in limits if limit >= 0.1)
