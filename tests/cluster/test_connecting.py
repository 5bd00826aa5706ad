"""How executor="ray" finds or starts its cluster, and what it says when it cannot."""

import contextlib
import os
import socket
import sys
import textwrap
import threading

import pytest

import stoker
from tests.project.test_doc_samples import samples
from tests.project.test_docs import ROOT
from tests.support.datasets import Computed
from tests.support.messages import assert_mentions, text_of
from tests.support.processes import isolated, linux_only, run_script

pytestmark = linux_only


def on_ray(dataset):
    return stoker.DataLoader(dataset, num_workers=1, executor="ray")


def test_a_missing_package_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ModuleNotFoundError, match=r"pip install .*\[ray\]"):
        iter(on_ray(Computed()))


def complaint(dataset):
    with pytest.raises(Exception) as caught:
        iter(on_ray(dataset))
    assert not sys.modules["ray"].is_initialized()
    return caught.type, text_of(caught.value)


def complaint_of_a_lock():
    dataset = Computed()
    dataset.cache = {"lock": threading.Lock()}
    return complaint(dataset)


def test_an_unpicklable_dataset_is_refused_before_a_cluster_starts():
    kind, text = isolated(complaint_of_a_lock)
    assert kind is TypeError
    assert_mentions(text, r"dataset\.cache\['lock'\]", "PerWorker")


@contextlib.contextmanager
def own_port():
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        os.environ["RAY_ADDRESS"] = address = f"127.0.0.1:{server.getsockname()[1]}"
        yield server, address


def answer_as_a_web_server(server):
    with server.accept()[0] as connection:
        connection.recv(1024)
        connection.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")


def complain_of_addresses():
    from stoker.ray import session

    session._REPLY_TIMEOUT = 1
    with own_port() as (server, address):
        kind, text = complaint(Computed())
        assert kind is ConnectionError
        assert_mentions(text, address, "refused", "RAY_ADDRESS")
        server.listen()
        threading.Thread(target=answer_as_a_web_server, args=[server], daemon=True).start()
        assert_mentions(complaint(Computed())[1], address, "not Ray")
        assert_mentions(complaint(Computed())[1], address, "does not answer")
    os.environ["RAY_ADDRESS"] = "no-port"
    kind, text = complaint(Computed())
    assert kind is ValueError
    assert_mentions(text, "no-port", "host:port")


def test_an_unreachable_cluster_is_a_prompt_error():
    isolated(complain_of_addresses)


def test_a_script_gets_a_silent_cluster_on_loopback(tmp_path, ray_folder):
    script = """
        import os, signal, psutil, torch, stoker

        class Squares:
            def __len__(self):
                return 6

            def __getitem__(self, index):
                return index * index, os.getppid()

        loader = stoker.DataLoader(Squares(), 3, num_workers=1, executor="ray")
        first, second = list(loader), list(loader)
        assert torch.cat([squares for squares, _ in first]).tolist() == [0, 1, 4, 9, 16, 25]
        assert first[0][1][0] == second[0][1][0], "the actor was not kept"

        import ray

        assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
        servers = [child for child in psutil.Process().children() if child.is_running()]
        assert not [s for s in servers if any("dashboard.py" in word for word in s.cmdline())]
        assert {s.environ()["RAY_USAGE_STATS_ENABLED"] for s in servers} == {"0"}
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        assert not ray.get_runtime_context().runtime_env, "the working folder was copied"
        still_open = iter(loader)
    """
    folder = {"RAY_TMPDIR": ray_folder, "RAY_ADDRESS": ""}
    (sample,) = samples(ROOT / "docs" / "ray.md")
    (tmp_path / "run").write_text('"$@"; exit $?')
    as_uv_run = ["bash", "-c", 'exec -a uv bash run "$@"', "-"]  # Ray looks at its ancestors
    printed = run_script(tmp_path, sample + textwrap.dedent(script), prefix=as_uv_run, env=folder)
    assert printed == ("torch.Size([32, 3, 64, 64])\n" * 8, "")
