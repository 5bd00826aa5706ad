"""Kernels, containers and inherited settings that differ from the usual."""

import contextlib
import ctypes
import errno
import functools
import multiprocessing
import os
import signal
import subprocess
import threading
import types
from pathlib import Path

import psutil
import pytest

from stoker import DataLoader
from stoker.pool.probes import ExitDescriber
from stoker.safety.rules import captures, files
from stoker.system import cgroups, lifeline, memory, procfs, shared_file
from stoker.worker import signals
from tests.support.datasets import Computed
from tests.support.events import eventually
from tests.support.processes import isolated, linux_only

pytestmark = linux_only

V2 = "30 25 0:26 {} /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1 = "31 25 0:27 {} /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpuacct,cpu\n"
UNIFIED = "32 25 0:28 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n"


@pytest.mark.parametrize(
    ("memberships", "mountinfo", "expected"),
    [
        ("0::/a/b:c\n", V2.format("/"), ["a/b:c", "a", ""]),
        ("0::/\n", V2.format("/"), [""]),
        ("0::/docker/1/job\n", V2.format("/docker/1"), ["job", ""]),
        ("0::/a b/job\n", V2.format(r"/a\040b"), ["job", ""]),
        ("0::/../other\n", V2.format("/"), [""]),
        ("3:cpuacct,cpu:/docker/1\n", V1.format("/docker/1"), ["cpu,cpuacct"]),
        ("0::/b\n3:cpu:/a\n", V1.format("/") + UNIFIED, ["cpu,cpuacct/a", "cpu,cpuacct"]),
        ("3:cpuset:/a\n0::/b\n", V1.format("/") + UNIFIED, ["unified/b", "unified"]),
        ("0::/a\n", "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n", []),
        ("", V2.format("/"), []),
    ],
)
def test_control_groups_are_found_through_their_mounts(memberships, mountinfo, expected):
    found = cgroups.locate("cpu", memberships, cgroups.parse_mounts(mountinfo))
    assert list(found) == [Path("/sys/fs/cgroup", name) for name in expected]


@pytest.mark.parametrize(
    "group",
    [
        {
            "memory.max": 1000,
            "memory.current": 990,
            "memory.stat": "active_file 100\ninactive_file 200\nshmem 50\nslab_reclaimable 400",
        },
        {
            "memory.limit_in_bytes": 1000,
            "memory.usage_in_bytes": 990,
            "memory.kmem.usage_in_bytes": 400,
            "memory.stat": "active_file 1\ntotal_active_file 100\ntotal_inactive_file 200",
        },
    ],
    ids=["version 2", "version 1"],
)
def test_what_the_kernel_can_drop_counts_as_free(group, tmp_path, monkeypatch):
    for name, text in group.items():
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(cgroups, "folders", lambda _: [tmp_path])
    assert memory.available() == 710


def test_a_temporary_file_stands_in_for_a_forbidden_memfd(monkeypatch):
    def refuse(*_):
        ctypes.set_errno(errno.ENOSYS)
        return -1

    monkeypatch.setattr(shared_file, "_libc", lambda: types.SimpleNamespace(memfd_create=refuse))
    file = shared_file.SharedFile.create("test")
    file.reserve(0, 4096)
    assert os.fstat(file.descriptor).st_size == 4096
    file.close()


@contextlib.contextmanager
def deadlocked(before):
    def hang():
        before()
        threading.Event().wait()

    process = multiprocessing.get_context("fork").Process(target=hang)
    process.start()
    try:
        yield process.pid
    finally:
        process.kill()
        process.join()


def look_at_deadlocks():
    with deadlocked(lambda: Path("/proc/self/comm").write_bytes(b") S\r\xc3")) as pid:
        assert eventually(lambda: procfs.blocked_threads(pid, 0))
        assert procfs.has_layout_of(pid)
        procfs.shows_our_pids, usual = lambda: False, procfs.shows_our_pids
        assert procfs.blocked_threads(pid, 0) is None
        assert lifeline.descendants(os.getpid()) == []
        procfs.shows_our_pids = usual
    create, timer = ctypes.CDLL("librt.so.1").timer_create, ctypes.c_void_p()
    with deadlocked(lambda: create(0, None, ctypes.byref(timer))) as pid:
        if Path("/proc/self/timers").exists():
            assert eventually(lambda: procfs._has_posix_timer(pid))
            assert not eventually(lambda: procfs.blocked_threads(pid, 0), within=0.1)


def test_a_proof_survives_any_name_but_not_a_timer_or_a_foreign_proc():
    isolated(look_at_deadlocks)


def test_a_thread_that_has_ended_is_not_given_the_time_of_the_process():
    thread = threading.Thread(target=int)
    thread.start()
    thread.join()
    assert eventually(lambda: thread.native_id not in procfs.own_threads())
    assert procfs.ThreadTimes(thread.native_id)() == (0, 0)
    assert procfs.ThreadTimes(threading.get_native_id())()[0] > 0


def test_descendants_are_found_where_other_users_are_hidden(monkeypatch):
    def refuse(*_, **__):
        raise psutil.AccessDenied(1)

    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        assert not procfs.has_layout_of(child.pid)
        usual = set(lifeline.descendants(os.getpid()))
        with monkeypatch.context() as patch:
            patch.setattr(psutil.Process, "children", refuse)
            assert psutil.Process(child.pid) in usual & set(lifeline.descendants(os.getpid()))


def has_a_lifeline_thread():
    return "stoker-lifeline" in [thread.name for thread in threading.enumerate()]


def spawn():
    process = multiprocessing.get_context("spawn").Process(target=int)
    process.start()
    process.kill()
    process.join()


CHILDREN = {
    "spawn": spawn,
    "fork": lambda: os.waitpid(os.fork() or os._exit(0), 0),
    "subprocess": lambda: subprocess.run(["true"]),
    "system": lambda: os.system("true"),
    "posix_spawn": lambda: os.waitpid(os.posix_spawnp("true", ["true"], os.environ), 0),
}


def around_a_child(way, _):
    before = has_a_lifeline_thread()
    CHILDREN[way]()
    return before, has_a_lifeline_thread()


def in_a_worker(function):
    loader = DataLoader(Computed(function, 1), None, num_workers=1, multiprocessing_context="fork")
    return next(iter(loader))


@pytest.mark.parametrize("way", CHILDREN)
def test_a_worker_knows_of_its_child(way):
    assert list(isolated(in_a_worker, functools.partial(around_a_child, way))) == [False, True]


def load_without_f_setsig():
    lifeline.fcntl.F_SETSIG = 999  # a command that the kernel does not know
    return in_a_worker(lambda _: has_a_lifeline_thread())


def test_a_thread_stands_in_where_a_pipe_cannot_kill():
    assert isolated(load_without_f_setsig)


def load_with_signals_blocked():
    ours = {signals.DUMP_STACK, signals.REPORT_ALARM}
    signal.pthread_sigmask(signal.SIG_BLOCK, ours)
    return in_a_worker(lambda _: len(ours & signal.pthread_sigmask(signal.SIG_BLOCK, ())))


def test_a_worker_answers_signals_that_its_starter_blocks():
    assert isolated(load_with_signals_blocked) == 0


def load_beside_a_file_that_cannot_be_reopened():
    def stale(*_):
        raise OSError(errno.ESTALE, "Stale file handle")

    files._reopen = stale
    with open(__file__):
        return in_a_worker(lambda _: 7)


def test_a_stale_file_that_the_dataset_does_not_use_is_no_obstacle():
    assert isolated(load_beside_a_file_that_cannot_be_reopened) == 7


def test_signals_of_the_kernel_are_not_put_down_to_another_program():
    assert "ulimit -t" in ExitDescriber().explain(-signal.SIGXCPU)[1]
    assert "crashed" in ExitDescriber().explain(-signal.SIGTRAP)[1]
    assert "Another program" in ExitDescriber().explain(-signal.SIGUSR1)[1]


def test_labels_and_sound_are_not_taken_for_video():
    packet = b"G" + bytes(187)
    assert not captures.looks_like_video((b"Golf,1\n" + b"Polo,2\n" * 99)[:512])
    assert not captures.looks_like_video(b"RIFF\0\0\0\0WAVEfmt ")
    for head in (packet * 3, (bytes(4) + packet) * 3, b"RIFF\0\0\0\0AVI ", b"YUV4MPEG2 W8"):
        assert captures.looks_like_video(head[:512])
