"""The commands `stoker run --verify` and `--summary`, where a trainer hides the loaders."""

import os
import sys
from pathlib import Path

import pytest

from tests.doctor.running import command, write
from tests.frameworks.host import OFFLINE
from tests.libraries.test_older_releases import RELEASES

pytestmark = pytest.mark.timeout(400)

DATA = """
class Rows(Dataset):
    def __len__(self):
        return 400
    def __getitem__(self, index):
        return torch.rand(8) + index

train, held_out = (DataLoader(Rows(), 8, shuffle, num_workers=1) for shuffle in (True, False))
"""
SCRIPTS = {
    "lightning": """
import lightning

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)
    def training_step(self, batch):
        return self.layer(batch).mean()
    def validation_step(self, batch):
        pass
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)

trainer = lightning.Trainer(max_epochs=int(sys.argv[1]), logger=False, enable_progress_bar=False)
trainer.fit(Model(), train, held_out)
""",
    "accelerate": """
from accelerate import Accelerator

train, held_out = Accelerator(cpu=True).prepare(train, held_out)
for epoch in range(int(sys.argv[1])):
    for batch in train:
        pass
    for batch in held_out:
        pass
""",
}


@pytest.fixture(autouse=True)
def time_for_several_runs(monkeypatch):
    monkeypatch.setattr("tests.doctor.running.DEADLINE", 300)


def run(folder, release, *arguments, epochs=1000):
    script = write(folder, DATA + SCRIPTS[release.partition("==")[0]])
    # The newest release is the environment's own, and has no such folder.
    paths = {"PYTHONPATH": os.fspath(Path(sys.prefix, "releases", release))}
    return command(folder, "run", *arguments, script, epochs, env={**OFFLINE, **paths})


@pytest.mark.parametrize("release", [*SCRIPTS, *RELEASES])
def test_both_loaders_are_served_and_equal(release, tmp_path):
    done = run(tmp_path, release, "--verify", "--batches=4", "--summary")
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("Equal: ") == done.stderr.count(": served") == 2
    assert "Not compared" not in done.stdout and "never iterated" not in done.stderr
    assert "StokerWarning" not in done.stderr


def test_each_rank_is_compared(tmp_path):
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"
    done = run(tmp_path, "accelerate", "--verify", *torchrun, "--local-addr=127.0.0.1")
    assert done.returncode == 0, done.stdout + done.stderr
    assert (done.stdout.count("[rank 1]"), done.stdout.count("Equal: 20 batches")) == (2, 4)
