"""A pytest plugin that selects the core tests, and runs them as on other systems."""

import contextlib
import multiprocessing
import sys
from pathlib import Path

import pytest
import torch

from tests.support import optional

TESTS = Path(__file__).parents[1]
# These need the extras throughout, or the package index.
NOT_CORE = {
    TESTS / name
    for name in (
        *("cluster", "doctor", "frameworks", "images", "libraries", "project", "readers"),
        "cache/test_images.py",
    )
}
# Files and tests that need what Windows or Wine lacks.
NEED_UNIX = {
    "test_resources.py": "resource limits",
    "test_limits.py": "resource limits",
    "test_shutdown.py": "signals",
    "test_a_folder_has_image_folders_classes_and_order": "symbolic links, and / in paths",
    "test_a_blank_entry_does_not_stand_for_the_working_folder": "paths with no drive",
    "test_a_workers_share_of_an_ordered_epoch_needs_one_decoder": "a count of descriptors",
    "test_many_files_keep_few_open": "symbolic links",
    "test_the_next_video_is_opened_before_it_is_needed": "symbolic links",
}


def pytest_addoption(parser):
    group = parser.getgroup("stoker")
    group.addoption(
        "--core",
        action="store_true",
        help="run the core tests alone, and skip those that need a package that is missing",
    )
    group.addoption(
        "--portable",
        choices=["spawn", "forkserver"],
        help="start workers this way and use neither /proc nor memfd, as on macOS and Windows",
    )
    group.addoption(
        "--without-processes",
        action="store_true",
        help="skip each test at the moment it starts a process, which under Wine takes long",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "linux_only: is about fork or /proc, and gets both")
    config.addinivalue_line("markers", "quick_start: has no time for each worker to import torch")


def pytest_ignore_collect(collection_path, config):
    if sys.platform == "win32" and collection_path.name in NEED_UNIX:
        return True
    return True if collection_path in NOT_CORE and config.getoption("core") else None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    error = call.excinfo and call.excinfo.value
    lacked = error.name if optional.is_missing(error) and item.config.getoption("core") else None
    if sys.platform == "win32" and isinstance(error, ValueError) and "'fork" in str(error):
        lacked = "fork"  # the test names that start method, or the fork server
    if lacked:
        report.outcome = "skipped"
        report.longrepr = str(item.path), item.location[1] + 1, f"Skipped: needs {lacked}"
    return report


@contextlib.contextmanager
def _default_start_method(method):
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method(method, force=True)
    try:
        yield
    finally:
        multiprocessing.set_start_method(before, force=True)


@pytest.fixture(autouse=True)
def start_method(request, monkeypatch):
    """How stoker's workers start in this test, unless it names a context."""
    usual, portable = multiprocessing.get_all_start_methods()[0], request.config.option.portable
    method = portable or usual
    if sys.platform == "win32" and request.node.originalname in NEED_UNIX:
        pytest.skip(f"needs {NEED_UNIX[request.node.originalname]}")
    if request.node.get_closest_marker("linux_only"):
        if portable or sys.platform != "linux":
            pytest.skip("needs fork and /proc")
        method = "fork"
    if method == "spawn" and request.node.get_closest_marker("quick_start"):
        pytest.skip("its deadlines are shorter than importing torch")
    if request.config.option.without_processes:
        skip = staticmethod(lambda: pytest.skip("starts a process"))
        monkeypatch.setattr(multiprocessing.process.BaseProcess, "start", skip)
    if portable:
        monkeypatch.setenv("STOKER_PORTABLE", "1")
    if method != "fork" and sys.platform == "linux":
        # torch's loader is only the reference. Forked, it takes the tests' closures, and is quick.
        for name in ("Process", "Queue", "Event"):
            forking = getattr(multiprocessing.get_context("fork"), name)
            monkeypatch.setattr(torch.multiprocessing, name, forking)
    with contextlib.nullcontext() if method == usual else _default_start_method(method):
        yield method
