import itertools
import math

import pytest

from stoker.system.cores import share
from stoker.system.procfs import is_endless_private_wait


@pytest.mark.parametrize(
    ("machine", "allowed", "quota", "ranks", "cores"),
    [
        (64, 64, math.inf, 1, 64),
        (64, 6, math.inf, 1, 6),
        (64, 64, math.inf, 8, 8),
        (64, 8, math.inf, 8, 8),  # the launcher has pinned each rank
        (64, 32, math.inf, 8, 4),
        (64, 64, 16, 4, 4),
        (64, 2, 16, 1, 2),
        (64, 64, 2.2, 1, 2),
        (64, 64, 2.9, 1, 3),
        (64, 64, 0.1, 1, 1),
        (2, 2, math.inf, 8, 1),
    ],
)
def test_a_ranks_share_of_the_cores(machine, allowed, quota, ranks, cores):
    assert share(machine, allowed, quota, ranks) == cores


def test_a_share_is_a_whole_number_within_the_affinity():
    for allowed, quota, ranks in itertools.product(range(1, 17), [0.5, 3.5, math.inf], [1, 3, 32]):
        cores = share(16, allowed, quota, ranks)
        assert type(cores) is int and 1 <= cores <= allowed


def syscall(operation, timeout=0, number=202):
    return f"{number} 0x55d0c8 {operation:#x} 0x0 {timeout:#x} 0x0 0xffffffff 0x7ffc10 0x7f3a2b\n"


@pytest.mark.parametrize("operation", [0x80, 0x89, 0x189])
def test_a_private_wait_is_endless_unless_it_is_timed(operation):
    assert is_endless_private_wait(syscall(operation), 202)
    assert is_endless_private_wait(syscall(operation, number=98), 98)
    assert not is_endless_private_wait(syscall(operation, timeout=0x7FFC20), 202)


@pytest.mark.parametrize(
    "line",
    [syscall(0), syscall(0x109), syscall(0x81), syscall(0x80, 0, 7), "running", "-1 0x7f 0x7f", ""],
    ids=["shared", "semaphore", "wake", "poll", "running", "in no call", "empty"],
)
def test_anything_else_may_end(line):
    assert not is_endless_private_wait(line, 202)
