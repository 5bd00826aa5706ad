"""The audit finds handles, globals and changes in the places where real projects keep them."""

import functools
import importlib.util
import os
import sys
import tempfile
import threading
import time
from fractions import Fraction
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import Subset

from stoker import DataLoader
from stoker.inspect.graph import is_installed, is_users
from tests.support.compare import values
from tests.support.datasets import BAD, Computed, InWorkers, faulty, worker_id
from tests.support.messages import assert_mentions, stoker_warnings, warns_once
from tests.support.optional import optional
from tests.support.processes import linux_only

requests = optional("requests")
Image = optional("PIL.Image")

pytestmark = linux_only

COUNT = 16
EVERYTHING = list(range(COUNT))
RECORD_BYTES = 20_000  # more than a file object buffers
SCALE = 1


def load(dataset):
    return values(DataLoader(InWorkers(dataset), 4, num_workers=2, timeout=5))


class Holds(Computed):
    def __init__(self, held):
        self.size = COUNT
        self.held = held

    def __getitem__(self, index):
        return None if self.held is None else index


class FromList(Holds):
    def __init__(self, files):
        super().__init__(files)
        self.seen = set()

    def __getitem__(self, index):
        self.seen.add(index)
        file = self.held[index % 2]
        file.seek(index * RECORD_BYTES)
        return file.read(RECORD_BYTES)[-1]


class ByName(Holds):
    def __getitem__(self, index):
        file = getattr(self, "held")[0]  # noqa: B009
        file.seek(index * RECORD_BYTES)
        if not (record := file.read(RECORD_BYTES)):
            print("short read")
        return record[-1]


class ByDescriptor(Holds):
    def __init__(self, files):
        super().__init__(files[0].fileno())

    def __getitem__(self, index):
        os.lseek(self.held, index * RECORD_BYTES, os.SEEK_SET)
        return os.read(self.held, RECORD_BYTES)[-1]


@pytest.mark.parametrize("kind", [FromList, ByName, ByDescriptor])
def test_workers_do_not_share_the_offset_of_a_read_write_file(kind):
    with tempfile.TemporaryFile() as first, tempfile.TemporaryFile() as second:
        files = [first, second]
        for file in files:
            file.write(b"".join(bytes([index]) * RECORD_BYTES for index in EVERYTHING))
            file.seek(0)
        assert load(kind(files)) == EVERYTHING
        assert [os.lseek(file.fileno(), 0, os.SEEK_CUR) for file in files] == [0, 0]


@pytest.fixture
def own_module(tmp_path, monkeypatch):
    def write(name, *lines):
        path = tmp_path / f"{name}.py"
        path.write_text("\n".join(lines))
        spec = importlib.util.spec_from_file_location(name, path)
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, name, module)
        spec.loader.exec_module(module)
        return module

    return write


@pytest.mark.parametrize("name", ["datasets", "wave"])
def test_a_module_named_like_a_library_is_audited(name, own_module):
    module = own_module(
        name,
        "class Cursor:",
        f"    def __init__(self): self.source = iter(range({COUNT}))",
        f"    def __len__(self): return {COUNT}",
        "    def __getitem__(self, index): return next(self.source)",
    )
    loader = DataLoader(module.Cursor(), 4, num_workers=2)
    with warns_once("source"):
        assert values(loader) == EVERYTHING
    assert loader.stats().workers == 1


def test_a_module_that_takes_the_place_of_a_library_is_the_users(own_module):
    assert is_installed(Fraction)
    assert not is_users(Fraction)
    own = own_module("fractions", "class Fraction: pass").Fraction
    assert not is_installed(own)
    assert is_users(own)


def test_a_module_named_like_a_library_need_not_be_registered(own_module, monkeypatch):
    own = own_module("datasets", "class Photos: pass").Photos
    monkeypatch.delitem(sys.modules, "datasets")
    assert is_users(own)


def test_a_generator_in_another_module_is_named(own_module):
    own_module(
        "augment", "import random", "rng = random.Random(0)", "def noise(): return rng.random()"
    )
    main = own_module("main", "import augment", "def load(_): return augment.noise()")
    with warns_once("rng", "same random draws"):
        load(Computed(main.load))


class EchoWithPort(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        body = f"[{self.path[1:]}, {self.client_address[1]}]".encode()
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))


@pytest.fixture
def url():
    with ThreadingHTTPServer(("127.0.0.1", 0), EchoWithPort) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


def new_session():
    session = requests.Session()
    session.trust_env = False
    return session


def in_a_thread_local(url, _):
    local = threading.local()
    local.session = new_session()
    return Computed(lambda index: local.session.get(f"{url}{index}").json()), local.session


def in_a_cache(url, _):
    session = functools.lru_cache(new_session)
    return Computed(lambda index: session().get(f"{url}{index}").json()), session()


def in_a_module(url, own_module):
    utils = own_module("utils", "def fetch(url): return SESSION.get(url).json()")
    utils.SESSION = new_session()
    main = own_module("main", "import utils", f"def load(i): return utils.fetch('{url}%d' % i)")
    return Computed(main.load), utils.SESSION


class Remote(Holds):
    def __init__(self, held, url):
        super().__init__(held)
        self.url, self.session = url, new_session()

    def __getitem__(self, index):
        return self.session.get(f"{self.url}{index}").json()


def beside_images(url, _):
    dataset = Remote([Image.new("L", (1, 1)) for _ in range(5000)], url)
    return dataset, dataset.session


def beside_metadata(url, _):
    dataset = Remote({a: {b: {"x": [1], "y": [2]} for b in range(60)} for a in range(60)}, url)
    return dataset, dataset.session


@pytest.mark.parametrize(
    "place", [in_a_thread_local, in_a_cache, in_a_module, beside_images, beside_metadata]
)
def test_workers_do_not_share_a_kept_connection(place, url, own_module):
    dataset, session = place(url, own_module)
    with session:
        _, our_port = dataset[0]
        answers = list(DataLoader(InWorkers(dataset), None, num_workers=2, timeout=3))
        assert [index for index, _ in answers] == EVERYTHING
        assert our_port not in {port for _, port in answers}
        assert dataset[1] == [1, our_port]


class Config:
    offset = 0


def scaled_outside_forks(index, imported_by=os.getpid()):  # noqa: B008
    if os.getpid() != imported_by:
        raise RuntimeError(
            "Cannot re-initialize CUDA in forked subprocess. To use CUDA with multiprocessing, "
            "you must use the 'spawn' start method"
        )
    return index * SCALE + Config.offset + (torch.ones(()).dtype is torch.float64)


def test_a_fresh_interpreter_in_place_of_a_fork_gets_the_current_globals(monkeypatch):
    monkeypatch.setitem(globals(), "SCALE", 10)
    loader = DataLoader(Computed(scaled_outside_forks), 4, num_workers=1)
    monkeypatch.setattr(Config, "offset", 2)
    torch.set_default_dtype(torch.float64)
    try:
        with warns_once("spawned"):
            assert values(loader) == [10 * index + 3 for index in EVERYTHING]
    finally:
        torch.set_default_dtype(torch.float32)
    assert (loader.stats().workers, loader.stats().start_method) == (1, "spawn")


def closure(value):
    return lambda: value


NUMBERS = np.arange(1000)
CHANGES = {
    "numpy float": (np.float64(1), np.float64(2)),
    "path": (Path("a"), Path("b")),
    "partial": (functools.partial(pow, 2), functools.partial(pow, 3)),
    "closure": (closure(1), closure(2)),
    "view": (NUMBERS[:100], NUMBERS[500:]),
    "object array": (np.array(["a", None]), np.array(["b", None])),
    "object of a library": (Fraction(1, 2), Fraction(1, 3)),
    "dtype": (torch.float32, torch.float16),
}


def assert_change_is_reported(dataset, name, value):
    with DataLoader(dataset, 8, num_workers=1, persistent_workers=True) as loader:
        before = values(loader)
        assert values(loader) == before
        setattr(dataset, name, value)
        with warns_once(name, "persistent"):
            assert values(loader) == before


@pytest.mark.parametrize("kind", CHANGES)
def test_a_change_that_persistent_workers_miss_is_reported(kind):
    before, after = CHANGES[kind]
    assert_change_is_reported(Holds(before), "held", after)


class ClassDefault(Computed):
    offset = 0

    def __getitem__(self, index):
        return index + self.offset


class NamesItsBase(Subset):
    def __getitem__(self, index):
        return Subset.__getitem__(self, index)

    def __getitems__(self, indices):
        return [self[index] for index in indices]


def test_an_attribute_first_set_after_the_workers_started_is_reported():
    assert_change_is_reported(ClassDefault(), "offset", 1)


def test_a_change_to_a_class_that_holds_settings_is_reported(monkeypatch):
    dataset = Computed(lambda index: index + Config.offset)
    with DataLoader(dataset, 8, num_workers=1, persistent_workers=True) as loader:
        list(loader)
        monkeypatch.setattr(Config, "offset", 1)
        with warns_once("Config.offset", "persistent"):
            list(loader)


def test_a_change_that_only_a_library_base_class_reads_is_reported():
    assert_change_is_reported(NamesItsBase(Computed(), [0, 1]), "indices", [2, 3])


@pytest.mark.usefixtures("quick_spawn")
def test_an_unrelated_thread_does_not_bring_a_deadlock_into_the_training_process():
    def deadlock():
        assert worker_id() >= 0, "the training process would hang here"
        lock = threading.Lock()
        with lock:
            lock.acquire()

    def monitor():
        while not stop.wait(0.05):
            seen["time"] = time.time()

    stop, seen = threading.Event(), {}
    threading.Thread(target=monitor, daemon=True).start()
    try:
        with stoker_warnings(), pytest.raises(RuntimeError) as caught:
            list(DataLoader(faulty(deadlock), 8, num_workers=1))
    finally:
        stop.set()
    assert_mentions(caught.value, "deadlock", BAD)
