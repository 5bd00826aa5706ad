import multiprocessing
import shutil
import tempfile

import pytest

from tests.cluster import driver as driver_module
from tests.support.events import eventually
from tests.support.processes import training_process


@pytest.fixture(scope="module")
def ray_folder():
    """A short path, as Ray keeps its sockets there. None of Ray's processes may outlive it."""
    folder = tempfile.mkdtemp(prefix="ray", dir="/tmp")
    yield folder
    ended = eventually(lambda: not driver_module.processes_of(folder))
    left = driver_module.processes_of(folder)
    for process in left:
        process.kill()
    shutil.rmtree(folder, ignore_errors=True)
    assert ended, f"Ray's processes were left behind: {left}"


@pytest.fixture(scope="module")
def driver(ray_folder):
    ours, theirs = multiprocessing.Pipe()
    with pytest.MonkeyPatch.context() as patch, ours:
        patch.delenv("RAY_ADDRESS", raising=False)
        for name, value in driver_module.environment(ray_folder).items():
            patch.setenv(name, value)
        with training_process(driver_module.serve, theirs) as (_, result):
            theirs.close()
            yield ours
            ours.send(None)
            result()
