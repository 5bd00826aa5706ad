"""Which open files keep one offset for all processes, and what is said when that is in doubt."""

import contextlib
import multiprocessing
import os
import sys
import tempfile
import zipfile

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset

from stoker import DataLoader
from tests.support.compare import values
from tests.support.datasets import Computed, InWorkers
from tests.support.messages import warns_once
from tests.support.processes import isolated, linux_only

pytestmark = linux_only

COUNT = 16
EVERYTHING = list(range(COUNT))


@pytest.fixture
def path(tmp_path):
    (tmp_path / "records").write_bytes(bytes(EVERYTHING))
    return tmp_path / "records"


@pytest.fixture
def library(monkeypatch):
    """A module that no walk enters, as an installed package's or native code's state is hidden."""
    monkeypatch.setattr(sys, "hidden", None, raising=False)
    return sys


class ReadsOn(IterableDataset):
    def __init__(self, file, read):
        self.file = file
        self.read = read

    def __iter__(self):
        return (self.read(self.file) for _ in range(4))


@pytest.mark.parametrize(
    "read",
    [
        lambda file: file.read(1)[0],
        lambda file: int(np.fromfile(file, np.uint8, 1)[0]),
        lambda file: os.read(file.fileno(), 1)[0],
    ],
    ids=["read", "numpy", "descriptor"],
)
def test_an_only_worker_reads_on_from_epoch_to_epoch(read, path):
    with path.open("rb", buffering=0) as file:
        epochs = [values(DataLoader(ReadsOn(file, read), 4, num_workers=1)) for _ in range(4)]
    assert [number for epoch in epochs for number in epoch] == EVERYTHING


class WrapsAround(IterableDataset):
    def __init__(self, file, lock):
        self.file = file
        self.lock = lock

    def __iter__(self):
        for _ in range(6):
            with self.lock:
                if not (byte := self.file.read(1)):
                    self.file.seek(0)
                    byte = self.file.read(1)
            yield byte[0]


def read_around(path, workers):
    lock = multiprocessing.Lock() if workers > 1 else contextlib.nullcontext()
    with path.open("rb", buffering=0) as file:
        loader = DataLoader(WrapsAround(file, lock), 6, num_workers=workers)
        return [sorted(values(loader)) for _ in range(3)]


@pytest.mark.parametrize("workers", [1, 2])
def test_a_file_that_wraps_around_at_its_end_is_read_on_too(workers, path):
    size = 6 * workers
    expected = [sorted(n % COUNT for n in range(e * size, (e + 1) * size)) for e in range(3)]
    assert isolated(read_around, path, workers) == expected


def test_an_only_worker_that_seeks_leaves_the_offset_alone(tmp_path):
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.writestr("only", os.urandom(50_000))
    with zipfile.ZipFile(tmp_path / "all.zip") as archive:
        offset = os.lseek(archive.fp.fileno(), 0, os.SEEK_CUR)
        dataset = ReadsOn(archive, lambda archive: len(archive.read("only")))
        assert values(DataLoader(dataset, 4, num_workers=1)) == [50_000] * 4
        assert os.lseek(archive.fp.fileno(), 0, os.SEEK_CUR) == offset


class TakesTurns(Computed):
    def __init__(self, file):
        self.size = COUNT
        self.file = file
        self.lock = multiprocessing.Lock()

    def __getitem__(self, index):
        with self.lock:
            return self.file.read(1)[0]


def read_under_a_lock(path):
    with path.open("rb", buffering=0) as file:
        return sorted(values(DataLoader(InWorkers(TakesTurns(file)), 2, num_workers=2)))


def test_workers_may_take_turns_at_a_file_under_a_lock(path):
    assert isolated(read_under_a_lock, path) == EVERYTHING


@pytest.mark.parametrize("offset", [0, COUNT])
def test_a_file_that_native_code_has_open_for_update_is_unshared(offset, path, library):
    def read(index):
        os.lseek(library.hidden, index, os.SEEK_SET)
        return os.read(library.hidden, 1)[0]

    library.hidden = os.open(path, os.O_RDWR)
    os.lseek(library.hidden, offset, os.SEEK_SET)
    assert (
        values(DataLoader(InWorkers(Computed(read, COUNT - 1)), 2, num_workers=2))
        == EVERYTHING[:-1]
    )
    assert os.lseek(library.hidden, 0, os.SEEK_CUR) == offset
    os.close(library.hidden)


def test_a_text_log_that_no_walk_reaches_keeps_every_line(library):
    with tempfile.TemporaryFile("w+") as library.hidden:
        dataset = Computed(lambda index: print(index, file=library.hidden, flush=True) or 0)
        list(DataLoader(InWorkers(dataset), 2, num_workers=2))
        library.hidden.seek(0)
        assert sorted(map(int, library.hidden)) == EVERYTHING


def append_in_workers(library):
    dataset = Computed(lambda index: os.write(library.hidden, bytes([index])))
    list(DataLoader(InWorkers(dataset), 2, num_workers=2))
    os.close(library.hidden)


def test_workers_that_write_on_in_an_unshared_file_are_told_how_to_append(path, library):
    library.hidden = os.open(path, os.O_RDWR | os.O_TRUNC)
    with warns_once("records", "overwrite", 'mode "a"'):
        append_in_workers(library)
    library.hidden = os.open(path, os.O_RDWR | os.O_TRUNC | os.O_APPEND)
    append_in_workers(library)
    assert sorted(path.read_bytes()) == EVERYTHING


def test_a_seek_that_no_reading_of_the_code_shows_is_reported(path):
    with path.open("r+b", buffering=0) as file:
        file.read()

        def load(index):
            getattr(file, "".join(["se", "ek"]))(index)
            return torch.tensor(file.write(b""))

        with warns_once("file", "seek"):
            list(DataLoader(Computed(load, 8), 2, num_workers=2))
