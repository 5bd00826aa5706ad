"""Imports a module of programs once, and runs each in forks of its own, as one rank or several."""

import contextlib
import gc
import importlib
import multiprocessing
import os
import sys
import tempfile
import traceback

import torch

from tests.support import processes

OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "NO_ALBUMENTATIONS_UPDATE": "1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
}


@contextlib.contextmanager
def host(module, folder):
    """Yields run(program, *args, ranks=None), which returns its result, or each rank's."""
    ours, theirs = multiprocessing.Pipe()

    def run(program, *args, ranks=None):
        ours.send((program, args, ranks))
        assert ours.poll(processes.DEADLINE + 45), f"{program} hangs"
        returned, value = ours.recv()
        assert returned, value
        return value if ranks else value[0]

    with ours, theirs, processes.training_process(_serve, module, folder, theirs) as (_, result):
        theirs.close()
        yield run
        ours.send(None)
        result()


def _serve(module, folder, requests):
    os.environ.update(OFFLINE, HF_HOME=str(folder / "cache"))
    torch.set_num_threads(1)
    programs = importlib.import_module(f"tests.frameworks.programs.{module}")
    gc.freeze()  # the frameworks collect garbage often, and have imported a million objects
    processes._server = multiprocessing.get_context("fork")
    for name, args, ranks in iter(requests.recv, None):
        try:
            place = tempfile.mkdtemp(dir=folder)
            requests.send((True, _run(getattr(programs, name), args, ranks or 1, place)))
        except Exception:
            requests.send((False, traceback.format_exc()))


def _run(program, args, ranks, place):
    with contextlib.ExitStack() as stack:
        started = [
            stack.enter_context(processes.training_process(_rank, program, args, own, ranks, place))
            for own in range(ranks)
        ]
        return [result() for _, result in started]


def _rank(program, args, own, total, place):
    os.chdir(place)
    if total == 1:
        return program(*args)
    # What torchrun sets. The ranks meet in a file, so that no port has to be free.
    os.environ.update(dict.fromkeys(("RANK", "LOCAL_RANK"), str(own)))
    os.environ.update(dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(total)))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", OMP_NUM_THREADS="1")
    torch.distributed.init_process_group(
        "gloo", f"file://{place}/ranks", rank=own, world_size=total
    )
    result = program(*args)
    torch.distributed.barrier()
    return result
