"""Find the processes, descriptors and shared memory that a piece of code left behind."""

import contextlib
import gc
import os
import re
import tempfile
from multiprocessing import forkserver, resource_tracker
from pathlib import Path

import psutil

from stoker.system import WINDOWS
from tests.support.events import eventually

# Other programs use /dev/shm too; these are the names that a loader's buffers can have. Semaphores
# are left out: stoker makes none, and those of torch's loader in a parallel test would be blamed.
SHM_PREFIXES = ("stoker", "torch_", "psm_")


def running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def children():
    """Every descendant but the two that multiprocessing keeps until the interpreter exits."""
    permanent = {resource_tracker._resource_tracker._pid, forkserver._forkserver._forkserver_pid}
    found = {child for child in psutil.Process().children(True) if child.pid not in permanent}
    return {child for child in found if not (WINDOWS and is_wines_desktop(child))}


def is_wines_desktop(process):
    """Wine starts it for the first program that loads a graphics library, as PyAV does."""
    with contextlib.suppress(psutil.Error, OSError):
        return process.cmdline()[-1:] == ["/desktop"]
    return False


def descriptors():
    permanent = {
        resource_tracker._resource_tracker._fd,
        forkserver._forkserver._forkserver_alive_fd,
    }
    found = set()
    for link in Path("/proc/self/fd").glob("*"):
        with contextlib.suppress(OSError):
            target = os.readlink(link)
            is_heap_of_multiprocessing = "/pym-" in target
            if int(link.name) not in permanent and not is_heap_of_multiprocessing:
                found.add(f"descriptor {link.name} -> {target}")
    return found


def shm_entries():
    if WINDOWS:  # where buffers are temporary files, and have names
        return set(map(str, Path(tempfile.gettempdir()).glob("stoker-*")))
    found = (path for path in Path("/dev/shm").glob("*") if path.name.startswith(SHM_PREFIXES))
    return {str(path) for path in found if not is_another_tests(path)}


def is_another_tests(path):
    """torch's files bear their maker's pid, and have a name only for a moment."""
    if not (maker := re.match(r"torch_(\d+)_", path.name)):
        return False
    try:
        process = psutil.Process(int(maker[1]))
        return psutil.Process() not in (process, *process.parents())
    except psutil.NoSuchProcess:
        return not path.exists()


def buffer_mappings():
    """This process's mappings of the loader's buffers, as lines of /proc/self/maps."""
    maps = Path("/proc/self/maps")
    lines = maps.read_text().splitlines() if maps.exists() else []
    return {line for line in lines if "/memfd:stoker" in line or "/dev/shm/stoker" in line}


def buffer_bytes():
    spans = (line.split()[0].split("-") for line in buffer_mappings())
    return sum(int(end, 16) - int(start, 16) for start, end in spans)


def resources():
    return children() | descriptors() | shm_entries() | buffer_mappings()


def describe(resource):
    try:
        return str(resource)
    except OSError:  # Wine does not tell the name of a process
        return f"process {resource.pid}"


class Baseline:
    """What was held when this was made."""

    def __init__(self):
        self.held = resources()

    def leaks(self):
        return sorted(map(describe, resources() - self.held))

    def lasting_leaks(self):
        def clean_after_collection():
            gc.collect()
            return not self.leaks()

        if not self.leaks() or eventually(clean_after_collection, within=3):
            return []
        return self.leaks()

    def kill_new_children(self):
        left = children() - self.held
        # SIGTERM comes first because torch's loader raises anywhere if a worker of its is killed.
        for end in (psutil.Process.terminate, psutil.Process.kill):
            for child in left:
                with contextlib.suppress(psutil.NoSuchProcess):
                    end(child)
            eventually(lambda: not any(running(child.pid) for child in left), within=1)
