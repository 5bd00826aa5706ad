"""Leaks under a real memory limit, in a cgroup that the test makes inside its own."""

import json
import os

import pytest

from stoker.system import cgroups
from tests.support import processes
from tests.support.events import eventually
from tests.support.messages import assert_mentions
from tests.support.processes import run_script

pytestmark = pytest.mark.timeout(300)

LIMIT = 600 << 20
LEAK = 2 << 20  # by each sample

SCRIPT = f"""
    import ctypes, json, sys, torch, stoker

    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p

    class Decoder(torch.utils.data.Dataset):
        def __init__(self, leak):
            self.leak = leak

        def __len__(self):
            return {10 * LIMIT // LEAK}

        def __getitem__(self, index):
            ctypes.memset(libc.malloc(self.leak), 1, self.leak)
            return index, torch.rand(())

    def epoch(make_loader, leak):
        torch.manual_seed(0)
        loader = make_loader(Decoder(leak), 2, shuffle=True, num_workers=2)
        return [[field.tolist() for field in batch] for batch in loader], loader

    expected, _ = epoch(torch.utils.data.DataLoader, 1)
    kind = stoker.DataLoader if sys.argv[1] == "stoker" else torch.utils.data.DataLoader
    batches, loader = epoch(kind, {LEAK})
    print(json.dumps({{"same": batches == expected, **loader.stats().to_dict()}}))
"""


@pytest.fixture
def group(monkeypatch):
    """Inside this process's own, so that every limit on that one holds too."""
    monkeypatch.setattr(processes, "DEADLINE", 240)
    folder = next(iter(cgroups.folders("memory")), None)
    if folder is None:
        pytest.skip("needs cgroups")
    folder /= f"stoker-test-{os.getpid()}"
    try:
        folder.mkdir()
    except OSError as error:
        pytest.skip(f"cannot make a cgroup: {error}")
    try:
        files = [folder / name for name in ("memory.max", "memory.limit_in_bytes")]
        if not any(file.exists() for file in files):
            pytest.skip("the memory controller is not delegated")
        next(file for file in files if file.exists()).write_text(str(LIMIT))
        yield folder
    finally:
        eventually(lambda: not (folder / "cgroup.procs").read_text())
        folder.rmdir()


def run_in(group, directory, *arguments, script=SCRIPT):
    enter = ["sh", "-c", 'echo $$ > "$0/cgroup.procs" && exec "$@"', str(group)]
    stdout, stderr = run_script(directory, script, prefix=enter, arguments=arguments)
    return json.loads(stdout), stderr, kills_in(group)


def kills_in(group):
    counters = next(f for n in ("memory.events", "memory.oom_control") if (f := group / n).exists())
    return int(dict(line.split() for line in counters.read_text().splitlines())["oom_kill"])


def test_a_dataset_that_leaks_ten_times_the_limit_finishes_its_epoch(group, tmp_path):
    result, stderr, kills = run_in(group, tmp_path, "stoker")
    assert result["same"] and result["memory_restarts"] >= 10
    assert result["restarts"] == kills == 0
    assert stderr.count("StokerWarning") == 1
    assert_mentions(stderr, "workers grow by", "native library")


def test_under_torch_it_is_killed(group, tmp_path):
    with pytest.raises(AssertionError):
        run_in(group, tmp_path, "torch")
    assert kills_in(group)


READS_A_LIST = """
    import json, sys, stoker

    class Captions:
        def __init__(self, count):
            self.captions = [f"{number:1000}" for number in range(count)]

        def __len__(self):
            return len(self.captions)

        def __getitem__(self, index):
            return len(self.captions[index])

    dataset = Captions(int(sys.argv[1]))
    loader = stoker.DataLoader(dataset, 500, num_workers=3, persistent_workers=True)
    for batch in loader:
        pass
    print(json.dumps(loader.stats().to_dict()))
"""


def test_a_list_whose_copies_would_not_fit_is_named(group, tmp_path):
    result, stderr, kills = run_in(group, tmp_path, "170000", script=READS_A_LIST)
    assert result["samples"] == 170_000 and result["memory_restarts"] and not kills
    assert_mentions(stderr, r"170,000 items of dataset\.captions", "SharedList")


def test_a_list_whose_copies_fit_is_not(group, tmp_path):
    result, stderr, _ = run_in(group, tmp_path, "40000", script=READS_A_LIST)
    assert (result["memory_restarts"], stderr) == (0, "")
