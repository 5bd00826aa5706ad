"""The doctor on scripts that misbehave, and its trials on real datasets."""

import pytest

from tests.doctor.running import examine, marked, of_kind, write
from tests.support.processes import linux_only

pytestmark = linux_only

SLOW = """
class Slow(Dataset):
    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        time.sleep(0.005)  # cause
        return index
"""


def test_a_worker_that_keeps_the_gil_for_ever_is_found(tmp_path):
    script = write(
        tmp_path,
        """
        class Stuck(Dataset):
            def __len__(self):
                return 100

            def __getitem__(self, index):
                return sum(range(10**15))  # cause

        next(iter(DataLoader(Stuck(), num_workers=1)))
        """,
    )
    (loader,) = examine(script, seconds=0.1)["loaders"]
    assert loader["verdict"] == "hang"
    assert [finding["line"] for finding in of_kind(loader, "hang")] == marked(script, "cause")


@pytest.mark.parametrize(
    ("ending", "status", "says"),
    [
        ("os.kill(os.getpid(), 11)", -11, "11)): it was killed by signal SIGSEGV"),
        ("os._exit(7)", 7, "exit status 7"),
    ],
    ids=["segfault", "os._exit"],
)
def test_what_was_learned_survives_a_sudden_end(tmp_path, ending, status, says):
    loop = "import resource\nresource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
    loop += f"for step, _ in enumerate(DataLoader(Slow(), 8)):\n    step == 12 and {ending}\n"
    report = examine(write(tmp_path, SLOW + loop), seconds=30)
    assert (report["outcome"], report["exit_status"]) == ("failed", status)
    assert says in report["notes"][0]
    assert [loader["verdict"] for loader in report["loaders"]] == ["io"]


def test_the_line_of_a_crash_is_named_and_so_is_a_loader_that_was_never_used(tmp_path):
    ending, unused, _ = examine(write(tmp_path, "DataLoader(range(4))\n{}['absent']\n"))["notes"]
    assert "script.py:5 ({}['absent']): KeyError: 'absent'" in ending
    assert "iterated none" in unused


def test_each_loader_has_its_own_verdict_and_one_made_per_epoch_counts_once(tmp_path):
    loop = """
for epoch in range(2):
    for _ in DataLoader(range(4), 1):
        time.sleep(0.05)
    for _ in DataLoader(Slow(), 8, sampler=range(48)):
        pass
"""
    report = examine(write(tmp_path, SLOW + loop), seconds=30)
    assert report["outcome"] == "finished"
    found = [(each["dataset"], each["verdict"], each["batches"]) for each in report["loaders"]]
    assert found == [("range", "not-bottleneck", 8), ("Slow", "io", 12)]


@pytest.mark.parametrize("style", ["threads", "async"])
def test_samples_in_flight_together_are_traced_to_their_line(tmp_path, style):
    source = SLOW + "import asyncio\nfor _ in DataLoader(Slow(), 8, threads=2):\n    pass\n"
    if style == "async":
        source = source.replace("def __getitem__", "async def __getitem__")
        source = source.replace("time.sleep", "await asyncio.sleep")
    script = write(tmp_path, source)
    (loader,) = examine(script, seconds=0.6)["loaders"]
    assert loader["verdict"] == "io"
    assert [loader["findings"][0]["line"]] == marked(script, "cause")


def test_a_trial_measures_a_change_and_leaves_the_script_s_draws_alone(tmp_path):
    loop = """
torch.manual_seed(0)
loader = DataLoader(Slow(), batch_size=8)
try:
    for _ in loader:
        state = torch.get_rng_state()
finally:
    open(sys.argv[1], "w").write(str(bool((state == torch.get_rng_state()).all())))
"""
    script = write(tmp_path, SLOW + loop)
    report = examine(script, tmp_path / "same", seconds=0.6, trial_seconds=0.4)
    (advice,) = of_kind(report["loaders"][0], "advice")
    assert advice["measured"], advice
    assert advice["gain"] > 1
    assert "loader = DataLoader(Slow(), batch_size=8, num_workers=" in advice["code"]
    assert (tmp_path / "same").read_text() == "True"


@pytest.mark.parametrize(
    ("effect", "reason"),
    [
        ('open(sys.argv[1], "a").write(f"{index} ")', "calls write()"),
        ('print(index, file=open(sys.argv[1], "a"))', "would write to a file"),
    ],
    ids=["seen in its code", "stopped as it runs"],
)
def test_no_trial_repeats_a_side_effect(tmp_path, effect, reason):
    source = SLOW.replace("return index", f"{effect}\n        return index")
    script = write(tmp_path, source + "list(DataLoader(Slow(), 8, sampler=range(80)))\n")
    report = examine(script, tmp_path / "log", seconds=30, trial_seconds=0.3)
    (advice,) = of_kind(report["loaders"][0], "advice")
    assert not advice["measured"]
    assert reason in advice["message"]
    assert (tmp_path / "log").read_text().split() == list(map(str, range(80)))


def test_a_trial_writes_nothing_to_a_file_that_was_open_already(tmp_path):
    source = SLOW.replace("return index", "print(index, file=log, flush=True)\n        return 0")
    loop = 'log = open(sys.argv[1], "w")\nlist(DataLoader(Slow(), 8, sampler=range(80)))\n'
    examine(write(tmp_path, source + loop), tmp_path / "log", seconds=30, trial_seconds=0.3)
    assert (tmp_path / "log").read_text().split() == list(map(str, range(80)))
