"""No two processes read answers from one connection, whoever holds it and whatever its client does.

The clients here stand in for real ones, and keep their sockets where no walk of the dataset looks.
"""

import contextlib
import logging
import logging.handlers
import multiprocessing
import os
import socket
import socketserver
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import get_worker_info

from stoker import DataLoader, PerWorker
from tests.support.compare import assert_same, record_run, values
from tests.support.datasets import Computed, InWorkers, Stream, worker_id
from tests.support.events import eventually
from tests.support.messages import warns_once
from tests.support.processes import isolated, linux_only, run_script

pytestmark = linux_only

COUNT = 16
EVERYTHING = list(range(COUNT))


class Echo(socketserver.BaseRequestHandler):
    """Answers each byte with itself. 255 is a goodbye, and 200 to 254 get no answer."""

    def handle(self):
        while (byte := self.request.recv(1)) not in (b"", b"\xff"):
            self.server.received.append((self.client_address[1], byte[0]))
            if byte[0] < 200:
                self.request.sendall(byte)


@contextlib.contextmanager
def serving():
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Echo) as server:
        server.received = []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            for descriptor in Native.opened:
                with contextlib.suppress(OSError):
                    os.close(descriptor)
            Native.opened.clear()
            server.shutdown()


@pytest.fixture
def server():
    with serving() as server:
        yield server


class Native:
    """A client that has only a descriptor, as libpq does, and never reconnects."""

    opened = []  # noqa: RUF012

    def __init__(self, address):
        self.address = address
        self.lock = threading.Lock()  # like a real one, it cannot be pickled
        self.connect()

    def connect(self):
        self.descriptor = socket.create_connection(self.address).detach()
        self.opened.append(self.descriptor)

    def ask(self, number):
        os.write(self.descriptor, bytes([number, number]))
        answer = b""
        while len(answer) < 2:
            answer += self.receive()
        return answer[1]

    def receive(self):
        if not (byte := os.read(self.descriptor, 1)):
            raise ConnectionError("the server closed the connection")
        return byte


class Recovers(Native):
    """Like a pool that drops a broken connection, and raises."""

    def ask(self, number):
        try:
            return super().ask(number)
        except ConnectionError:
            os.write(self.descriptor, b"\xff")
            os.close(self.descriptor)
            self.connect()
            raise


class Swallows(Native):
    def ask(self, number):
        with contextlib.suppress(ConnectionError):
            return super().ask(number)
        return -1


class Spins(Native):
    def receive(self):
        return os.read(self.descriptor, 1)


class Asks(Computed):
    def __init__(self, kind, address):
        self.size = COUNT
        self.client = kind(address)

    def __getitem__(self, index):
        return self.client.ask(index)


@pytest.mark.parametrize("kind", [Native, Swallows, Spins])
def test_a_client_that_cannot_reconnect_is_used_where_it_works(kind, server):
    dataset = Asks(kind, server.server_address)
    loader = DataLoader(dataset, 4, num_workers=2, on_error="skip")
    with warns_once(f"127.0.0.1:{server.server_address[1]}", "PerWorker"):
        assert values(loader) == values(loader) == EVERYTHING
    assert loader.stats().workers == 0
    assert len(server.received) == 4 * COUNT  # no request was sent twice


def test_the_advice_gives_the_workers_back(server):
    dataset = InWorkers(PerWorker(Asks, Native, server.server_address))
    assert values(DataLoader(dataset, 4, num_workers=2)) == EVERYTHING


@pytest.mark.parametrize("kind", [Computed, Stream])
def test_a_client_that_recovers_from_an_error_reconnects_with_the_same_draws(kind, server):
    client = Recovers(server.server_address)
    loader = DataLoader(kind(lambda n: (torch.rand(()), client.ask(n))), 4, num_workers=2)
    plain = torch.utils.data.DataLoader(kind(lambda n: (torch.rand(()), n)), 4, num_workers=2)
    assert_same(record_run(loader), record_run(plain))
    assert (loader.stats().workers, loader.stats().restarts) == (2, 0)
    assert client.ask(7) == 7  # the goodbyes did not reach its connection


def test_a_goodbye_in_worker_init_fn_spares_the_training_process(server):
    dataset = Asks(Native, server.server_address)

    def reconnect(_):
        os.write(dataset.client.descriptor, b"\xff")
        os.close(dataset.client.descriptor)
        dataset.client.connect()

    assert values(DataLoader(dataset, 4, num_workers=2, worker_init_fn=reconnect)) == EVERYTHING
    assert dataset[7] == 7


def test_an_only_worker_gets_the_connection_with_a_word(server):
    loader = DataLoader(InWorkers(Asks(Native, server.server_address), 1), 4, num_workers=1)
    with warns_once("connection", "If both use it"):
        assert values(loader) == values(loader) == EVERYTHING


def test_connections_made_for_each_worker_are_left_to_them(server):
    clients = [Native(server.server_address) for _ in range(2)]
    dataset = InWorkers(Computed(lambda index: clients[worker_id()].ask(index)))
    loader = DataLoader(dataset, 4, num_workers=2)
    assert values(loader) == values(loader) == EVERYTHING


def ask_under_a_lock(is_managed):
    with multiprocessing.Manager() as manager, serving() as server:
        client = Native(server.server_address)
        lock = (manager if is_managed else multiprocessing).Lock()

        def ask(index):
            with lock:
                return client.ask(index)

        return values(DataLoader(InWorkers(Computed(ask)), 4, num_workers=2))


@pytest.mark.parametrize("is_managed", [False, True])
def test_a_connection_that_is_used_under_a_lock_stays_shared(is_managed):
    assert isolated(ask_under_a_lock, is_managed) == EVERYTHING


def test_a_connection_that_one_worker_was_given_is_left_with_no_answer_unread(server):
    dataset = Asks(Native, server.server_address)
    loader = DataLoader(
        dataset,
        4,
        num_workers=2,
        worker_init_fn=lambda n: setattr(get_worker_info().dataset, "number", n),
    )
    with warns_once("connection"):
        assert values(loader) == EVERYTHING


def test_an_only_worker_may_read_an_answer_in_a_later_batch(server):
    client = Native(server.server_address)

    def load(index):
        return client.receive()[0] if index else os.write(client.descriptor, bytes([7]))

    assert values(DataLoader(Computed(load, 2), num_workers=1)) == [1, 7]


def test_a_socket_pair_with_a_timeout_is_guarded_too():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.settimeout(20)
        theirs.sendall(bytes(EVERYTHING))
        with warns_once("connection"):
            assert (
                values(DataLoader(Computed(lambda _: ours.recv(1)[0]), 4, num_workers=2))
                == EVERYTHING
            )


def test_a_socket_that_is_only_written_to_gets_every_byte(server):
    client = Native(server.server_address)
    dataset = Computed(lambda index: os.write(client.descriptor, bytes([200 + index])))
    assert values(DataLoader(InWorkers(dataset), 4, num_workers=2)) == [1] * COUNT
    assert eventually(lambda: len(server.received) == COUNT)
    assert sorted(byte - 200 for _, byte in server.received) == EVERYTHING
    assert len({port for port, _ in server.received}) == 1


def test_a_message_larger_than_a_sockets_buffer_reaches_the_training_process():
    ours, theirs = multiprocessing.Pipe()
    received = []
    with ours, theirs:
        reader = threading.Thread(target=lambda: received.append(ours.recv_bytes()), daemon=True)
        reader.start()
        dataset = Computed(lambda index: index or theirs.send_bytes(bytes(5 << 20)) or 0, 2)
        assert values(DataLoader(InWorkers(dataset), num_workers=2)) == [0, 1]
        reader.join(20)
    assert received == [bytes(5 << 20)]


def test_a_program_on_pipes_is_left_to_one_worker():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        ThreadPoolExecutor(1) as other_thread,
        other_thread.submit(subprocess.Popen, ["cat"], text=True, **pipes).result() as program,
    ):

        def ask(index):
            print(index, file=program.stdin, flush=True)
            return int(program.stdout.readline())

        loader = DataLoader(Computed(ask), 4, num_workers=2)
        with warns_once("stdout", "connection"):
            assert values(loader) == values(loader) == EVERYTHING
    assert loader.stats().workers == 1


def test_a_stream_may_read_a_programs_output_in_its_only_worker():
    class Lines(torch.utils.data.IterableDataset):
        def __iter__(self):
            return map(int, program.stdout)

    command = ["sh", "-c", f"seq 0 {COUNT - 1}; echo -1; read _"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as program:
        batches = iter(DataLoader(Lines(), COUNT + 1, num_workers=1, prefetch_factor=1))
        assert next(batches).tolist() == [*EVERYTHING, -1]
        program.terminate()
        del batches


def share_on_purpose(directory):
    store = (directory / "store").as_uri()
    torch.distributed.init_process_group("gloo", store, world_size=1, rank=0)
    with multiprocessing.Manager() as manager, serving() as server:
        seen = manager.dict(first=True)
        handler = logging.handlers.SocketHandler(*server.server_address)
        handler.makePickle = lambda record: b"\xc8"
        logger = logging.Logger("tracker")
        logger.addHandler(handler)
        logger.warning("connected")

        def load(index):
            seen[index] = torch.distributed.get_rank()
            logger.warning("loaded")
            return index

        got = values(DataLoader(InWorkers(Computed(load)), 4, num_workers=2))
        torch.distributed.barrier()
        assert eventually(lambda: len(server.received) == COUNT + 1)
        handler.close()
        return got, len(seen)


def test_a_manager_a_tracker_and_a_process_group_work_as_under_torch(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    assert isolated(share_on_purpose, tmp_path) == (EVERYTHING, COUNT + 1)


def test_a_module_that_connects_when_it_is_imported_works_in_spawned_workers(server, tmp_path):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages" / "client.py").write_text(
        f"import socket\nconnection = socket.create_connection({server.server_address})\n"
        "def ask(n):\n connection.sendall(bytes([n]))\n return connection.recv(1)[0]"
    )
    source = """
        import multiprocessing, sys
        sys.path.insert(0, "site-packages")
        import client
        from stoker import DataLoader
        multiprocessing.set_start_method("fork")
        loader = DataLoader(range(1, 5), None, num_workers=2, collate_fn=lambda n: client.ask(n))
        print(list(loader), loader.stats().workers, loader.stats().start_method)
        """
    output, errors = run_script(tmp_path, source)
    assert output == "[1, 2, 3, 4] 2 spawn\n"
    assert errors.count("StokerWarning") == 1


@pytest.mark.parametrize("handle", ["socket.socket()", "open(__file__)"])
def test_what_a_library_opens_at_its_import_is_not_shared_through_the_fork_server(handle, tmp_path):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages" / "client.py").write_text(
        f"import os, socket\nhandle = {handle}\nowner = os.getpid()"
    )
    source = """
        import os, sys
        sys.path.insert(0, "site-packages")
        import client
        from stoker import DataLoader
        options = {"num_workers": 2, "multiprocessing_context": "forkserver"}
        is_own = lambda _: client.owner == os.getpid()
        loader = DataLoader(range(2), None, collate_fn=is_own, **options)
        print(list(loader) + list(loader))
        """
    assert run_script(tmp_path, source) == ("[True, True, True, True]\n", "")


def test_without_the_audit_a_worker_has_the_real_connection(server):
    client = Native(server.server_address)
    inode = os.fstat(client.descriptor).st_ino
    dataset = Computed(lambda _: os.fstat(client.descriptor).st_ino == inode, 1)
    assert values(DataLoader(dataset, num_workers=1, audit=False)) == [True]
    assert values(DataLoader(dataset, num_workers=1)) == [False]
