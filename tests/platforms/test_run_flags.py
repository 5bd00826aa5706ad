"""`stoker run --verify` and `--summary`. The script runs in a fork, to spare importing torch."""

import collections
import dataclasses
import json
import multiprocessing
import os
import runpy
import subprocess
import sys
import textwrap
import warnings

import numpy as np
import pytest
import torch

from stoker import cli
from stoker.cli import launch
from stoker.cli.activation import activate
from stoker.cli.verify import recorder  # noqa: F401 (once, and not in each fork)
from stoker.cli.verify.comparison import first_difference
from stoker.cli.verify.fields import fields_of
from tests.support.processes import isolated

PREAMBLE = """
import os, random
import numpy as np, torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

class Rows(Dataset):
    def __init__(self, size, change=lambda index, row: row):
        self.size, self.change = size, change
    def __len__(self):
        return self.size
    def __getitem__(self, index):
        row = torch.rand(3) + np.random.rand() + random.random()
        return {"index": index, "row": self.change(index, row)}

def in_stokers_worker():
    return type(get_worker_info()).__module__.startswith("stoker.")
"""


class Fork:
    """As much of a Popen as the command uses."""

    def __init__(self, command, environment):
        settings = json.loads(environment[launch.SETTINGS])
        self._process = multiprocessing.get_context("fork").Process(
            target=run_script, args=(command[-1], settings)
        )
        self._process.start()
        self.pid = self._process.pid
        self.kill = self._process.kill

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired("script", timeout)
        return self.poll()


def run_script(script, settings):
    warnings.resetwarnings()
    activate(settings)
    runpy.run_path(script, run_name="__main__")


def run_command(folder, arguments):
    os.chdir(folder)
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT), descriptor)
    launch.start = Fork
    launch.become = lambda *how: Fork(*how).wait()
    status = cli.main(["run", *arguments, str(folder / "train.py")])
    sys.stdout.flush()
    return status


@pytest.fixture
def run(tmp_path):
    def run(source, *arguments):
        (tmp_path / "train.py").write_text(PREAMBLE + textwrap.dedent(source))
        status = isolated(run_command, tmp_path, arguments)
        return status, *((tmp_path / name).read_text() for name in ("stdout", "stderr"))

    return run


def test_each_loader_of_an_endless_unseeded_script_is_found_equal(run, tmp_path):
    status, report, notices = run(
        """
        train, held_out = (DataLoader(Rows(n), 4, True, num_workers=2) for n in (10**5, 8))
        unused = DataLoader(Rows(4))
        while True:
            for batch in train:
                torch.rand(1)
            for batch in held_out:
                pass
            for batch in DataLoader(Rows(50)):
                pass
        """,
        "--verify",
        "--batches=3",
    )
    assert status == 0, report + notices
    assert report.count("Equal: 3 batches") == report.count("batches/s, stoker") >= 3
    assert report.count("Not compared") == 1
    assert notices.index("starts the script more than once") < notices.index("running under")


def test_a_difference_is_named_and_torch_found_to_agree_with_itself(run):
    status, report, _ = run(
        """
        def change(index, row):
            row[1] += 0.5 * (index == 9 and in_stokers_worker())
            return row
        for batch in DataLoader(Rows(8), 4):
            pass
        for batch in DataLoader(Rows(64, change), 4, num_workers=1):
            pass
        """,
        "--verify",
    )
    assert status == 1
    assert "Equal: 2 batches" in report
    assert "batch 2, batch['row']: 1 of 12 values differ, by up to 0.5; first at [1, 1]" in report
    assert "torch agrees with itself." in report


def test_a_script_that_does_not_repeat_itself_is_told_so(run):
    source = "next(iter(DataLoader(Rows(8, lambda _, row: os.getpid()))))"
    status, report, _ = run(source, "--verify")
    assert status == 1
    assert "torch does not agree with itself either, at batch 0, batch['row']" in report


def test_a_script_written_for_stoker_is_compared_with_torchs_iterator(run):
    status, report, _ = run(
        """
        import stoker
        rows = Rows(8, lambda _, row: in_stokers_worker())
        pick = lambda batch: batch["row"]
        list(stoker.DataLoader(rows, 4, num_workers=1, batch_transform=pick, device="cpu"))
        """,
        "--verify",
    )
    assert status == 1
    assert "batch 0, batch: 4 of 4 values differ; first at [0], False from torch" in report


def test_a_subclass_that_cuts_epochs_from_one_iterator_reaches_the_next_loader(run):
    status, report, _ = run(
        """
        class Endless(DataLoader):
            def __iter__(self):
                iterator = super().__iter__()
                for _ in range(len(self)):
                    yield next(iterator)
        for loader in (Endless(Rows(64)), DataLoader(Rows(64))):
            list(loader)
        """,
        "--verify",
        "--batches=2",
    )
    assert (status, report.count("Equal: 2 batches")) == (0, 2)


@pytest.mark.parametrize(
    ("source", "expected", "words"),
    [
        ("pass", 1, "took no batch from a DataLoader"),
        ("list(DataLoader(Rows(1))); 1 / 0", 1, "torch's loader the script ended with status 1"),
        ("assert len(list(DataLoader(Rows(9)))) == 9", 0, "after an epoch was cut short"),
        (
            "list(DataLoader(Rows(9))); assert not hasattr(DataLoader, 'stats')",
            1,
            "stoker's loader the script ended with status 1",
        ),
    ],
)
def test_a_script_that_proves_less_than_it_might(run, source, expected, words):
    status, report, _ = run(source, "--verify", "--batches=2")
    assert (status, words in report) == (expected, True), report


def test_batches_without_verify_is_refused(capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["run", "--batches", "3", __file__])
    assert "--batches needs --verify" in capsys.readouterr().err


def test_the_summary_has_a_line_for_each_loader_even_after_a_crash(run):
    status, _, errors = run(
        """
        class Own(DataLoader):
            def __iter__(self):
                yield from self.dataset
        unused = DataLoader(Rows(1))
        for epoch in range(3):
            list(DataLoader(Rows(8), 4, num_workers=2))
        list(Own([1, 2]))
        raise SystemExit(3)
        """,
        "--summary",
    )
    unused, served, own = errors.splitlines()
    assert status == 3
    assert "DataLoader(Rows) at train.py:" in unused and unused.endswith("never iterated")
    assert "served, made 3 times; 2 workers (fork); 6 batches" in served
    assert all(word in served for word in ("samples/s", "waiting", "fast path", "cache"))
    assert "Own(list)" in own and "not served, because its class has an iterator of its own" in own


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object


class Plain:
    def __init__(self, value):
        self.value = value
        self.itself = self


Pair = collections.namedtuple("Pair", "key value")
HOLDERS = {
    "batch": lambda value: value,
    "batch[1]['a']": lambda value: (0, {"a": value}),
    "batch.value": Slotted,
    "batch[0].value": lambda value: [Plain(value)],
    "batch['k'].value": lambda value: collections.UserDict(k=Pair("k", value)),
    "batch[0]": lambda value: collections.deque([value]),
}
CHANGES = [
    (torch.zeros(2), torch.tensor([0.0, -0.0]), "1 of 2 values differ, by up to 0"),
    (torch.ones(2).bfloat16(), torch.ones(2).bfloat16() * 3, "2 of 2 values differ, by up to 2"),
    (np.int8([-128]), np.int8([127]), "by up to 255"),
    (torch.zeros(2), torch.zeros(3), "shape (2,) from a, Tensor of torch.float32, shape (3,)"),
    (torch.zeros(()), torch.zeros((), dtype=torch.float64), "torch.float64"),
    (np.array(["x"]), np.array(["y"]), "x from a, y from b"),
    ([1], (1,), "list of 1 from a, tuple of 1 from b"),
    (float("nan"), 1.0, "nan from a, 1.0 from b"),
]


def difference(one, other):
    return first_difference(([list(fields_of(one))], [list(fields_of(other))]), ("a", "b"))


@pytest.mark.parametrize("path", HOLDERS)
def test_a_difference_is_found_whatever_holds_it(path):
    hold = HOLDERS[path]
    for one, other, words in CHANGES:
        assert difference(hold(one), hold(one)) is None
        found = difference(hold(one), hold(other))
        assert found.field == path and words in found.size


def test_sparse_tensors_and_missing_batches_differ():
    sparse = torch.eye(2).to_sparse()
    assert difference(sparse, sparse * 2).field == "batch.values()"
    batch = list(fields_of(1))
    found = first_difference(([batch, batch], [batch]), ("a", "b"))
    assert str(found) == "batch 1: a gives it, and b does not"
