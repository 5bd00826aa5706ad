"""Scripts on Windows: by themselves, under `stoker run`, and under the doctor."""

import json
import subprocess
import sys

import psutil
import pytest

from tests.support import leaks
from tests.support.events import eventually

pytestmark = pytest.mark.timeout(600)

SCRIPT = """
import sys, time, torch
from torch.utils.data import DataLoader

class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 10**5
    def __getitem__(self, index):
        time.sleep(0.01)  # slow
        return torch.rand(3, 160, 160)

if __name__ == "__main__":
    loader = DataLoader(Slow(), 4, num_workers=int(sys.argv[1]))
    for step, batch in enumerate(loader):
        print("step", step, flush=True)
        if step == int(sys.argv[2]):
            sys.exit(7)
"""


@pytest.fixture
def script(tmp_path):
    path = tmp_path / "träining run.py"
    path.write_text(SCRIPT)
    return path


def stoker(*arguments):
    command = [sys.executable, "-m", "stoker", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=500)


def test_run_keeps_the_exit_status_and_ends_with_a_summary(script):
    done = stoker("run", "--summary", script, 1, 2)
    assert done.returncode == 7, done.stderr
    assert "served; 1 worker (spawn); 3 batches" in done.stderr


def test_verify(script):
    done = stoker("run", "--verify", "--batches=3", script, 1, -1)
    assert (done.returncode, "Equal: 3 batches" in done.stdout) == (0, True), done.stderr


def test_the_doctor_finds_the_slow_line(script, tmp_path):
    report = tmp_path / "report.json"
    done = stoker("doctor", "--seconds=3", "--setup-seconds=300", "--json", report, script, 0, -1)
    assert done.returncode == 0, done.stdout + done.stderr
    (loader,) = json.loads(report.read_text())["loaders"]
    line = next(n for n, text in enumerate(SCRIPT.splitlines(), 1) if text.endswith("# slow"))
    assert any(finding.get("line") == line for finding in loader["findings"]), done.stdout


def test_a_killed_training_process_leaves_no_worker_and_no_file(script):
    files = leaks.shm_entries()
    script.write_text(SCRIPT.replace("from torch.utils.data import", "from stoker import"))
    command = [sys.executable, script, "1", "-1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as training:
        try:
            assert training.stdout.readline().startswith(b"step")
            workers = psutil.Process(training.pid).children()
            assert workers and leaks.shm_entries() > files
        finally:
            training.kill()
    assert eventually(lambda: not any(leaks.running(worker.pid) for worker in workers))
    assert eventually(lambda: leaks.shm_entries() == files)
