"""Runs a function on each rank of a job, whose ranks meet in a file."""

import contextlib
import datetime
import os

import torch
import torch.distributed as dist

from tests.support.processes import training_process


def run_job(folder, ranks, function, *args):
    """What each rank returns."""
    with contextlib.ExitStack() as stack:
        started = [
            stack.enter_context(training_process(_rank, str(folder), own, ranks, function, args))
            for own in range(ranks)
        ]
        outcomes, failures = [], []
        for _, result in started:
            try:
                outcomes.append(result())
            except AssertionError as error:  # one rank's failure breaks the others' collectives
                failures.append(str(error))
        assert not failures, "\n".join(failures)
        return outcomes


def _rank(folder, own, ranks, function, args):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=30)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, ranks, own)
    result = function(own, *args)
    dist.barrier()
    return result


def step():
    """Fails, or hangs, unless every rank takes it."""
    ones = torch.ones(1)
    dist.all_reduce(ones)
    assert ones.item() == dist.get_world_size()
