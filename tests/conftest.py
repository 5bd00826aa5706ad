"""Checks that apply to every test: nothing leaks, and nothing warns unless the test expects it."""

import gc
import multiprocessing
import sys
from multiprocessing import forkserver

import pytest

from tests.support.calm import torch
from tests.support.events import Flag, Journal
from tests.support.leaks import Baseline

pytest_plugins = ["tests.support.variants"]
pytest.register_assert_rewrite("tests.support.compare", "tests.support.messages")

WARNING_FILTERS = [
    "error::stoker.StokerWarning",
    # A warning raised on a thread or in a finaliser cannot reach the test by itself.
    "error::pytest.PytestUnhandledThreadExceptionWarning",
    "error::pytest.PytestUnraisableExceptionWarning",
    "ignore:This DataLoader will create:UserWarning",
]
FAILED = pytest.StashKey[bool]()


def pytest_configure(config):
    for line in WARNING_FILTERS:
        config.addinivalue_line("filterwarnings", line)


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # or each search for leaks would walk every library that any test imports


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed:
        item.stash[FAILED] = True
    return report


@pytest.fixture(autouse=True)
def nothing_left_behind(request):
    baseline = Baseline()
    yield
    if (host := sys.modules.get("stoker.cache.host")) is not None:
        host.forget()  # a process keeps its store until it ends
    # The traceback of a failed test keeps its loaders alive, which is no leak of theirs.
    failed = request.node.stash.get(FAILED, False)
    leaks = [] if failed else baseline.lasting_leaks()
    if failed or leaks:
        baseline.kill_new_children()
    assert not leaks, f"the test left behind: {leaks}"


@pytest.fixture(autouse=True)
def seeded():
    """A test's draws depend neither on chance nor on the tests before it."""
    from tests.support.compare import seed_everything  # after register_assert_rewrite

    seed_everything()


@pytest.fixture(params=["native", "portable"])
def route(request, monkeypatch):
    """Run the test twice, the second time as on a system without memfd and /proc."""
    if request.param == "portable":
        monkeypatch.setenv("STOKER_PORTABLE", "1")
    elif request.config.getoption("portable"):
        pytest.skip("needs memfd and /proc")
    else:
        monkeypatch.delenv("STOKER_PORTABLE", raising=False)


@pytest.fixture
def one_torch_thread():
    """On a busy machine, OpenMP's spinning takes longer than the tests themselves."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def quick_spawn(monkeypatch):
    """A worker that would be spawned comes from the fork server, as clean and seconds sooner."""
    forkserver.ensure_running()  # now, as a spawn holds signals back
    contexts = multiprocessing.context._concrete_contexts
    monkeypatch.setitem(contexts, "spawn", contexts["forkserver"])


@pytest.fixture
def flag(tmp_path):
    return Flag(tmp_path / "flag")


@pytest.fixture
def journal(tmp_path):
    return Journal(tmp_path / "journal")
