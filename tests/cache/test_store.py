"""The store by itself: its size, its index, and writers that are killed or stopped."""

import hashlib
import os
import random
import signal

import pytest

from stoker.cache import host
from stoker.cache import store as store_module
from stoker.cache.host import CacheSpec
from tests.support.events import eventually
from tests.support.messages import warns_once
from tests.support.processes import die, isolated, linux_only


def key(number):
    return hashlib.sha256(b"%d" % number).digest()[:16]


def value(number, size):
    return (key(number) * (size // 16 + 1))[:size]


def opened(size):
    return CacheSpec(size, None).open()


def resident(store):
    return os.fstat(store.file.descriptor).st_blocks * 512


def fork(work):
    if (pid := os.fork()) == 0:
        try:
            work()
        finally:
            os._exit(0)
    return pid


def test_it_behaves_as_a_dict_whose_entries_never_change(route):
    store, expected, rng = opened(64 << 20), {}, random.Random(0)
    for step in range(3000):
        number = rng.randrange(2000)
        assert store.get(key(number)) == expected.get(number)
        data = value(
            step, rng.choice([0, 1, 1011, 1012, 1013, 5000] + [200_000] * (step % 99 == 0))
        )
        assert store.put(key(number), [data[:7], memoryview(data)[7:]])
        expected.setdefault(number, data)
    assert {number: store.get(key(number)) for number in expected} == expected


def test_keys_that_share_a_slots_bits_stay_apart():
    store = opened(1 << 20)
    for number in range(100):
        store.put(b"\xff" * 4 + key(number)[4:], [value(number, 9)])
    assert all(store.get(b"\xff" * 4 + key(n)[4:]) == value(n, 9) for n in range(100))


@linux_only
@pytest.mark.parametrize("size", [40, 3000, 150_000])
def test_it_never_passes_its_size_and_knows_what_would_hold_everything(size):
    store = opened(500_000)
    count = 1_200_000 // (size + 24)
    for number in range(count):
        if not store.put(key(number), [value(number, size)]):
            store.note_refused(key(number), size)
            store.note_refused(key(number), size)
        assert resident(store) <= 500_000
    usage = store.usage()
    assert 500_000 - max(size, 90_000) - 8192 < resident(store) <= usage.used <= 500_000
    assert usage.needed == pytest.approx(count * (size + 24), rel=0.08)
    assert store.get(key(0)) == value(0, size)


@linux_only
def test_small_entries_cost_a_fifth_more_at_most():
    store = opened(64 << 20)
    for number in range(12_000):
        store.put(key(number), [value(number, 200)])
        assert number < 4000 or resident(store) < 1.2 * 200 * number


def test_its_size_is_the_largest_that_is_asked_for():
    assert [opened(size << 20).usage().capacity >> 20 for size in (2, 8, 4)] == [2, 8, 8]


def test_a_size_beyond_the_free_memory_is_lowered(monkeypatch):
    monkeypatch.setattr(host.memory, "available", lambda: 100 << 20)
    with warns_once("1.0 GiB", "100.0 MiB free", "lowered to 80.0 MiB"):
        assert opened(1 << 30).usage().capacity == opened(1 << 30).usage().capacity == 80 << 20


def test_it_stops_growing_when_memory_runs_short(monkeypatch):
    store = opened(64 << 20)
    monkeypatch.setattr(store_module, "_MEMORY_CHECK_BYTES", 1 << 20)
    monkeypatch.setattr(host.memory, "available", lambda: 1 << 20)
    assert [store.put(key(n), [bytes(400_000)]) for n in range(4)] == [True, True, False, False]
    assert store.usage().is_short_of_memory


@linux_only
def test_it_is_private_and_outside_dev_shm():
    descriptor = opened(1 << 20).file.descriptor
    assert os.readlink(f"/proc/self/fd/{descriptor}").startswith("/memfd:")
    assert os.fstat(descriptor).st_mode & 0o777 == 0o600


def _kill_a_writer_at_each_write():
    store = opened(256 << 20)
    write = store._write_some
    for number in range(204):  # the next one makes the index grow
        store.put(key(number), [value(number, 50)])
    for step in range(12):

        def put_and_die(step=step):
            calls = iter(range(step))

            def write_part(offset, data):
                if next(calls, None) is None:
                    write(offset, data[: len(data) // 2 if len(data) > 4096 else 0])
                    die()
                return write(offset, data)

            store._write_some = write_part
            for number in (300 + 2 * step, 301 + 2 * step):
                store.put(key(number), [value(number, 200_000)])

        os.waitpid(fork(put_and_die), 0)
        for number in (300 + 2 * step, 301 + 2 * step):
            assert store.get(key(number)) in (None, value(number, 200_000))
            assert store.put(key(number), [value(number, 200_000)])
            assert store.get(key(number)) == value(number, 200_000)
        assert all(store.get(key(number)) == value(number, 50) for number in range(204))


@linux_only
def test_a_writer_that_is_killed_at_any_write_leaves_no_bad_entry_and_no_lock():
    isolated(_kill_a_writer_at_each_write)


def _race_and_kill():
    store = opened(256 << 20)

    def size(number):
        return 300_000 if number % 20 == 0 else 100

    def write():
        for number in random.sample(range(1500), 1500):
            store.put(key(number), [value(number, size(number))])

    random.seed()
    for entries in range(100, 1100, 100):
        writers = [fork(write) for _ in range(3)]
        assert eventually(lambda: store._read_header().entries >= entries)  # noqa: B023
        for pid in writers:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
    write()
    assert all(store.get(key(number)) == value(number, size(number)) for number in range(1500))


@linux_only
def test_writers_that_race_and_are_killed_leave_only_whole_entries():
    isolated(_race_and_kill)


def _stop_a_writer():
    store = opened(8 << 20)
    store.put(key(0), [b"old"])

    def hold(lock):
        store._try_lock(lock)
        os.kill(os.getpid(), signal.SIGSTOP)

    store_module.MAX_LOCK_WAIT = store._patience = 0.01
    for lock, expected in ((store_module._INDEX_LOCK, None), (store_module._WRITE_LOCK, True)):
        pid = fork(lambda: hold(lock))  # noqa: B023
        os.waitpid(pid, os.WUNTRACED)
        store.put(key(1), [b"abc", value(1, 300_000)])
        found = store.get(key(1))
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        assert (found and found == b"abc" + value(1, 300_000)) is expected
        assert store.get(key(0)) == b"old"


@linux_only
def test_a_writer_that_is_stopped_holds_nobody_up():
    isolated(_stop_a_writer)
