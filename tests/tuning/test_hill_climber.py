import collections

import pytest

from stoker.scheduling.hill_climber import HillClimber


def rate(count, cpu, latency, served):
    """On four cores, from storage that serves so many reads at once."""
    return min(count / (cpu + latency), 4 / cpu, served / latency)


def climb(cpu, latency, served=1000, room=None, rounds=200, climber=None):
    climber, counts = climber or HillClimber(1, 256, 4, stride=4), []
    for _ in range(rounds):
        speed = rate(climber.count, cpu, latency, served)
        counts.append(climber.observe(speed, speed * cpu, room))
    return counts


def usual(counts):
    return collections.Counter(counts).most_common(1)[0]


@pytest.mark.parametrize("latency", [1e-9, 0.002, 0.01, 0.05])
def test_it_soon_keeps_the_cores_busy_without_waste(latency):
    counts = climb(0.001, latency)
    count, rounds = usual(counts)
    assert count in counts[:10] and rounds > 170
    assert rate(count, 0.001, latency, 1000) * 0.001 >= 0.5 * 4
    assert count <= 2 * 4 * (0.001 + latency) / 0.001


@pytest.mark.parametrize("served", [1, 4, 16])
def test_a_step_that_does_not_help_is_taken_back_and_seldom_tried_again(served):
    count, rounds = usual(climb(1e-5, 0.01, served))
    assert served <= count < 4 * served
    assert rounds > 180


def test_it_finds_out_when_more_would_help_after_all():
    climber = HillClimber(1, 256, 4, stride=4)
    climb(1e-5, 0.01, served=1, climber=climber)
    assert climb(1e-5, 0.01, climber=climber, rounds=500)[-1] == 256


def test_it_keeps_within_its_limit_and_the_room():
    assert max(climb(1e-9, 1)) == 256
    assert max(climb(1e-9, 1, room=10)) == 10


def test_a_reset_ends_a_trial():
    climber = HillClimber(2, 256, 4, stride=4)
    assert 2 < climber.observe(100, 0) <= 8 and climber.on_trial
    climber.reset_to(3)
    assert not climber.on_trial
    assert climber.observe(1, 0, room=3) == 3
