"""Files, connections, executors and databases opened before the fork work in every worker.

Repairs are silent, cost no worker, and leave the training process's own copy as it was.
"""

import functools
import gzip
import http.client
import io
import os
import sqlite3
import tarfile
import tempfile
import threading
import types
import zipfile
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from torch.utils import data

from stoker import DataLoader
from tests.support.compare import values
from tests.support.datasets import Computed, InWorkers, share
from tests.support.messages import warns_once
from tests.support.optional import optional
from tests.support.processes import linux_only

h5py = optional("h5py")
lmdb = optional("lmdb")
requests = optional("requests")

pytestmark = linux_only

COUNT = 24
RECORD_BYTES = 20_000  # more than a file object buffers
EVERYTHING = list(range(COUNT))


def record(index):
    return bytes([index]) * RECORD_BYTES


RECORDS = [record(index) for index in range(COUNT)]


def load(dataset, workers=2, **options):
    loader = DataLoader(InWorkers(dataset, workers), None, num_workers=workers, **options)
    return list(loader)


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "records.bin"
    path.write_bytes(b"".join(RECORDS))
    return path


def read_record(file, index):
    file.seek(index * RECORD_BYTES)
    return file.read(RECORD_BYTES)


def offset_of(file):
    """The kernel's offset. If workers cannot move ours, they cannot move each other's."""
    return os.lseek(file.fileno(), 0, os.SEEK_CUR)


class Records(Computed):
    def __init__(self, file):
        self.file = file
        self.size = COUNT

    def __getitem__(self, index):
        return read_record(self.file, index)


def filled(file, path):
    file.write(path.read_bytes())
    file.flush()
    return file


def deleted(path):
    file = path.open("rb")
    path.unlink()
    return file


def replaced(path):
    file = deleted(path)
    path.write_bytes(b"something else")
    return file


def compressed(path):
    path.write_bytes(gzip.compress(path.read_bytes(), compresslevel=0))
    return gzip.open(path)


FILES = {
    "buffered": lambda path: path.open("rb"),
    "unbuffered": lambda path: path.open("rb", buffering=0),
    "read-write": lambda path: path.open("r+b"),
    "temporary": lambda path: filled(tempfile.TemporaryFile(), path),  # noqa: SIM115
    "named temporary": lambda path: filled(tempfile.NamedTemporaryFile(), path),  # noqa: SIM115
    "deleted": deleted,
    "replaced": replaced,
    "gzip": compressed,
}


@pytest.mark.parametrize("kind", FILES)
def test_an_open_file(kind, path):
    with FILES[kind](path) as file:
        assert read_record(file, 2) == record(2)
        offset = offset_of(file)
        assert load(Records(file), workers=3) == RECORDS
        assert offset_of(file) == offset
        assert file.read(RECORD_BYTES) == record(3)


class Slotted:
    __slots__ = ("file",)

    def __init__(self, file):
        self.file = file

    def __call__(self, index):
        return read_record(self.file, index)


def in_a_cycle(file):
    dataset = Records(file)
    dataset.family = [dataset, {"me": dataset}]
    return dataset


def deep_in_containers(file):
    store = types.SimpleNamespace(shards={"train": [(0, file)]})
    return Computed(lambda index: read_record(store.shards["train"][0][1], index), COUNT)


def behind_many_paths(file):
    held = {"before": [f"{n}.jpg" for n in range(300_000)], "reader": Records(file)}
    held["after"] = list(held["before"])
    return Computed(lambda index: held["reader"][index], COUNT)


HIDING_PLACES = {
    "subset": lambda file: data.Subset(Records(file), range(COUNT)),
    "concat": lambda file: data.ConcatDataset([[], Records(file)]),
    "closure": lambda file: Computed(lambda index: read_record(file, index), COUNT),
    "default argument": lambda file: Computed(lambda index, f=file: read_record(f, index), COUNT),
    "partial": lambda file: Computed(functools.partial(read_record, file), COUNT),
    "bound method": lambda file: Computed(Records(file).__getitem__, COUNT),
    "slots": lambda file: Computed(Slotted(file), COUNT),
    "cycle": in_a_cycle,
    "containers": deep_in_containers,
    "behind many paths": behind_many_paths,
}


@pytest.mark.parametrize("place", HIDING_PLACES)
def test_a_file_is_found_wherever_the_dataset_holds_it(place, path):
    with path.open("rb") as file:
        assert load(HIDING_PLACES[place](file)) == RECORDS
        assert offset_of(file) == 0


def test_the_audit_runs_none_of_the_datasets_code(journal):
    class Touchy(Computed):
        @property
        def expensive(self):
            journal.add("property")

        def __getitem__(self, index):
            journal.add(index)
            return index

    assert load(Touchy(size=4), workers=1) == [0, 1, 2, 3]
    assert journal.entries() == [0, 1, 2, 3]


def test_a_zip_archive(tmp_path):
    with zipfile.ZipFile(tmp_path / "records.zip", "w") as archive:
        for index in range(COUNT):
            archive.writestr(str(index), record(index))
    with zipfile.ZipFile(tmp_path / "records.zip") as archive:
        offset = offset_of(archive.fp)
        assert load(Computed(lambda index: archive.read(str(index)), COUNT)) == RECORDS
        assert offset_of(archive.fp) == offset
        assert archive.read("5") == record(5)


def test_a_tar_archive(tmp_path):
    with tarfile.open(tmp_path / "records.tar", "w") as archive:
        for index in range(COUNT):
            member = tarfile.TarInfo(str(index))
            member.size = RECORD_BYTES
            archive.addfile(member, io.BytesIO(record(index)))
    with tarfile.open(tmp_path / "records.tar") as archive:
        members = archive.getmembers()
        offset = offset_of(archive.fileobj)
        assert load(Computed(lambda n: archive.extractfile(members[n]).read(), COUNT)) == RECORDS
        assert offset_of(archive.fileobj) == offset


class Lines(data.IterableDataset):
    def __init__(self, file, split):
        self.file = file
        self.split = split
        file.readline()

    def __iter__(self):
        numbers = [int(line) for line in self.file]
        return iter(share(numbers) if self.split else numbers)


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "labels.txt"
    path.write_text("header\n" + "".join(f"{n:>2000}\n" for n in range(COUNT)))
    with path.open() as file:
        yield file


def test_each_worker_reads_on_from_where_the_parent_stopped(text):
    loader = DataLoader(Lines(text, split=True), num_workers=3)
    assert values(loader) == values(loader) == EVERYTHING


def test_a_stream_that_relied_on_a_shared_offset_is_told_of_its_repeats(text):
    with warns_once("get_worker_info"):
        got = values(DataLoader(Lines(text, split=False), 4, num_workers=2))
    assert set(got) == set(EVERYTHING)


@pytest.mark.parametrize("mode", ["w", "a", "w+"])
def test_a_shared_log_keeps_every_line(mode, tmp_path):
    with (tmp_path / "log").open(mode) as log:
        load(Computed(lambda index: (log.write(f"{index}\n"), log.flush()), COUNT))
        log.write(f"{COUNT}\n")
    assert sorted(map(int, (tmp_path / "log").read_text().split())) == [*EVERYTHING, COUNT]


class Echo(BaseHTTPRequestHandler):
    """Answers with the path, and with the port that identifies the connection."""

    protocol_version = "HTTP/1.1"
    wbufsize = -1

    def do_GET(self):
        body = f"{self.path[1:]} {self.client_address[1]}".encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def port():
    with ThreadingHTTPServer(("127.0.0.1", 0), Echo) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server.server_port
        server.shutdown()


def test_a_keep_alive_connection(port):
    with requests.Session() as client:
        client.trust_env = False

        def ask(index):
            return [int(n) for n in client.get(f"http://127.0.0.1:{port}/{index}").text.split()]

        _, ours = ask(0)
        answers = load(Computed(ask, COUNT), workers=3)
        assert [index for index, _ in answers] == EVERYTHING
        assert len({connection for _, connection in answers} - {ours}) == 3
        assert ask(7) == [7, ours]


def test_a_bare_http_connection(port):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=20)

    def ask(index):
        connection.request("GET", f"/{index}")
        return [int(n) for n in connection.getresponse().read().split()]

    _, ours = ask(0)
    answers = load(Computed(ask, COUNT))
    assert [index for index, _ in answers] == EVERYTHING
    assert ask(7) == [7, ours]
    connection.close()


@pytest.mark.parametrize("state", ["unused", "idle", "busy"])
def test_a_thread_pool(state, journal):
    release = threading.Event()
    with ThreadPoolExecutor(2) as pool:
        if state == "idle":
            list(pool.map(abs, range(8)))
        if state == "busy":
            pool.submit(release.wait), pool.submit(release.wait)
            pool.submit(journal.add, "queued in the parent")
        try:
            assert load(Computed(lambda n: sum(pool.map(abs, [-n, 0])), COUNT)) == EVERYTHING
        finally:
            release.set()
        assert pool.submit(abs, -1).result() == 1
    assert journal.entries() == (["queued in the parent"] if state == "busy" else [])


def test_a_thread_pool_keeps_its_initializer():
    local = threading.local()
    with ThreadPoolExecutor(1, initializer=setattr, initargs=(local, "base", 100)) as pool:
        dataset = Computed(lambda index: pool.submit(lambda: local.base + index).result(), 4)
        assert dataset[0] == 100
        assert load(dataset) == [100, 101, 102, 103]


@pytest.mark.parametrize("through", ["transaction", "cursor"])
def test_lmdb_read_by_key(through, tmp_path):
    with lmdb.open(str(tmp_path)) as env, env.begin(write=True) as writer:
        for index in range(COUNT):
            writer.put(bytes([index]), record(index))
    with lmdb.open(str(tmp_path), readonly=True) as env, env.begin() as transaction:
        reader = transaction if through == "transaction" else transaction.cursor()
        assert load(Computed(lambda index: reader.get(bytes([index])), COUNT)) == RECORDS
        assert reader.get(bytes([4])) == record(4)
        assert str(os.getpid()) in env.readers().split()


def test_h5py(tmp_path):
    with h5py.File(tmp_path / "numbers.h5", "w") as file:
        file["numbers"] = EVERYTHING
    with h5py.File(tmp_path / "numbers.h5") as file:
        numbers = file["numbers"]
        assert load(Computed(lambda index: int(numbers[index]), COUNT)) == EVERYTHING
        assert numbers[3] == 3


def test_sqlite(tmp_path):
    connection = sqlite3.connect(tmp_path / "records.db")
    with connection:
        connection.execute("create table records (id, body)")
        connection.executemany("insert into records values (?, ?)", enumerate(RECORDS))
    cursor = connection.cursor()

    def look_up(index):
        return cursor.execute("select body from records where id = ?", [index]).fetchone()[0]

    assert load(Computed(look_up, COUNT)) == RECORDS
    assert look_up(4) == record(4)
    connection.close()
