"""The doctor reads the loader's real messages rightly, also with a rank before them."""

import os
import signal
import threading
import time
import warnings

import numpy as np
import pytest
import torch

from stoker import DataLoader, StokerWarning
from stoker.doctor.agent.observer import _summary
from stoker.doctor.analysis import messages
from stoker.doctor.records import Note
from stoker.engine import observation
from stoker.system import memory
from tests.support.processes import isolated, linux_only

pytestmark = linux_only

LOCK = threading.Lock()


class Failing:
    def __init__(self, how):
        self.how = how

    def __len__(self):
        return 1

    def __getitem__(self, index):
        self.how()
        return index


def sleep():
    time.sleep(100)


def lock():
    with LOCK:
        pass


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def allocate_with_numpy():
    np.empty(1 << 57, np.uint8)


def allocate_with_torch():
    torch.empty(1 << 57, dtype=torch.uint8)


def mislead():
    raise ValueError("the transaction is deadlocked (code 7): out of memory")


def notes_of(how, arguments, kernel_killed):
    os.environ.update(RANK="1", WORLD_SIZE="2")
    kills = iter(range(1000))
    memory.kills_so_far = lambda: next(kills) * kernel_killed
    said = []

    class Listener(observation.Observer):
        def noted(self, kind, message):
            said.append((kind, message))

    observation.make_observer = lambda loader: Listener()
    warnings.simplefilter("ignore", StokerWarning)
    with LOCK, DataLoader(Failing(how), num_workers=1, **arguments) as loader:
        try:
            list(loader)
        except Exception as error:
            said.append(("raised", _summary(error)))
    return [Note("", 0.0, kind, message, []) for kind, message in said]


@pytest.mark.parametrize(
    ("how", "arguments", "kernel_killed", "meaning"),
    [
        (sleep, {"timeout": 0.2}, False, "hang"),
        (die, {}, True, "memory"),
        (die, {}, False, None),
        (allocate_with_numpy, {}, False, "memory"),
        (allocate_with_torch, {}, False, "memory"),
        (mislead, {}, False, None),
    ],
)
def test_a_failure_is_a_hang_or_a_lack_of_memory_only_if_it_is(
    how, arguments, kernel_killed, meaning
):
    notes = isolated(notes_of, how, arguments, kernel_killed)
    assert "[rank 1] " in notes[-1].message
    assert messages.proves_a_hang(notes[-1]) == (meaning == "hang"), notes
    assert messages.says_out_of_memory(notes[-1]) == (meaning == "memory"), notes


def test_a_deadlock_that_a_fresh_interpreter_cures_is_known_as_such():
    notes = isolated(notes_of, lock, {}, False)
    assert all(map(messages.proves_a_hang, notes)), notes
    assert list(map(messages.says_forks_were_given_up, notes)) == [False, True], notes
