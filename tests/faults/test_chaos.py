"""Workers are killed and stopped at random moments, and no sample is lost, repeated or changed.

The long run is `STOKER_CHAOS_FAULTS=1000 pytest tests/faults/test_chaos.py`.
"""

import collections
import itertools
import os
import random
import threading
import time

import psutil
import pytest
import torch

from stoker import DataLoader
from tests.support.compare import assert_same, generator_states, seed_everything
from tests.support.datasets import Augmented, draws, seed_own_generators
from tests.support.messages import stoker_warnings
from tests.support.processes import worker_pids

FAULTS = int(os.environ.get("STOKER_CHAOS_FAULTS", "32"))
FAULTS_PER_ROUND = 8
KINDS = ["kill", "stop and continue", "stop and kill"]

# A sample that is hit twice rightly raises. So a fault is over within STRIKE_STEPS steps, and the
# next comes only after every batch that was in flight has been delivered.
STRIKE_STEPS = 3
GAP = 12


def load(index):
    # Long enough that faults land inside samples, and not only between batches.
    pixels = torch.rand(3, 96, 96).sort().values
    return index, pixels, f"sample {index}"


def ragged_collate(samples):
    return samples, draws()


def strike(worker, kind, delay, pause):
    time.sleep(delay)
    if kind != "kill":
        worker.suspend()
        time.sleep(pause)
    if kind == "stop and continue":
        worker.resume()
    else:
        worker.kill()


def run(options, seed, faults):
    """Two epochs, with `faults` (by step) in the first; the restarts that those took."""
    seed_everything(seed)
    size = options["batch_size"] * GAP * (FAULTS_PER_ROUND + 1)
    dataset = Augmented(load, size)
    with DataLoader(dataset, max_restarts=FAULTS_PER_ROUND, **options) as loader:
        iterator, batches = iter(loader), []
        for step, batch in enumerate(iterator):
            batches.append(batch)
            if step in faults:
                victim, *details = faults[step]
                worker = psutil.Process(worker_pids(iterator)[victim])
                striker = threading.Thread(target=strike, args=(worker, *details))
                striker.start()
            if step - STRIKE_STEPS in faults:
                striker.join()
        restarts = loader.stats().restarts
        batches += itertools.islice(loader, 6)
    return (batches, generator_states(loader)), restarts


def plan_round(chance, count):
    options = {
        "batch_size": chance.choice([1, 3]),
        "shuffle": True,
        "num_workers": chance.choice([1, 2, 3]),
        "persistent_workers": chance.random() < 0.5,
        "collate_fn": chance.choice([None, ragged_collate]),
        "worker_init_fn": seed_own_generators,
    }
    faults = {
        GAP * number + chance.randrange(2): (
            chance.randrange(options["num_workers"]),
            chance.choice(KINDS),
            chance.uniform(0, 0.004),
            chance.uniform(0, 0.03),
        )
        for number in range(count)
    }
    return options, faults


@pytest.mark.quick_start
@pytest.mark.timeout(120 + FAULTS)
def test_random_faults_change_nothing(monkeypatch, capsys):
    tally = collections.Counter()
    for seed, done in enumerate(range(0, FAULTS, FAULTS_PER_ROUND)):
        monkeypatch.setenv("STOKER_PORTABLE", "1" if seed % 4 == 3 else "")
        options, faults = plan_round(random.Random(seed), min(FAULTS_PER_ROUND, FAULTS - done))
        kinds = [kind for _, kind, _, _ in faults.values()]
        kills = sum("kill" in kind for kind in kinds)

        undisturbed, _ = run(options, seed, {})
        with stoker_warnings() as texts:
            disturbed, restarts = run(options, seed, faults)

        assert_same(disturbed, undisturbed, f"round {seed}")
        assert restarts == len(texts) == kills, f"round {seed}"
        tally.update(kinds)
    with capsys.disabled():
        print(f"\n{tally.total()} faults, no sample lost, repeated or changed: {dict(tally)}")
