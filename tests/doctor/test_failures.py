"""Loaders that fail or give wrong data: real failures first, then the decisions as pure code."""

import typing

import pytest

from stoker import errors
from stoker.doctor.analysis import failures
from stoker.doctor.formats import text
from stoker.doctor.records import ContainerSize, Frame, Note
from tests.doctor.loops import FETCH, FILE, NAME, READ, Loop
from tests.doctor.running import examine, marked, of_kind, write
from tests.support.processes import linux_only

FAILING = """
import resource
import numpy as np
import stoker.system.memory

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
os.environ.update(RANK="1", WORLD_SIZE="2")  # which puts a rank before each message
LOCK = threading.Lock()

class Failing(Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, index):
        if {when}:
            {fault}  # cause
        return index

if __name__ == "__main__":
    {before}
    loader = DataLoader(Failing(), 4, {arguments})
    print(len(list(loader)))
"""
RAISE = "raise ValueError('deadlocked, timed out and out of memory')"
SEGFAULT = "os.kill(os.getpid(), 11)"
KILL = "os.kill(os.getpid(), 9)"
OOM_KILLS = "stoker.system.memory.kills_so_far = iter(range(99)).__next__"


def failing(folder, fault, arguments="num_workers=1", when="index == 9", before="pass"):
    script = write(folder, FAILING.format(**locals()))
    (loader,) = examine(script, seconds=60)["loaders"]
    return script, loader


@linux_only
@pytest.mark.parametrize("fault", [RAISE, SEGFAULT], ids=["raises", "segfaults"])
@pytest.mark.parametrize("workers", [0, 1])
def test_one_bad_sample_is_a_crash_that_the_advice_cures(tmp_path, fault, workers):
    script, loader = failing(tmp_path, fault, f"num_workers={workers}")
    assert loader["verdict"] == "crash"
    assert [loader["findings"][0]["line"]] == marked(script, "cause")
    advice = of_kind(loader, "advice")[-1]
    lines = script.read_text().splitlines()
    lines[advice["line"] - 1] = "\n".join(f"    {line}" for line in advice["code"].splitlines())
    script.write_text("\n".join(lines))
    report = examine(script, seconds=60)
    assert (report["outcome"], report["loaders"][0]["batches"]) == ("finished", 4)
    assert report["loaders"][0]["verdict"] != "crash"


@linux_only
@pytest.mark.parametrize(
    ("fault", "arguments", "verdict"),
    [
        (RAISE, "num_workers=0", "crash"),
        (RAISE, "num_workers=2", "crash"),
        (RAISE, "num_workers=2, on_error='skip'", "crash"),
        (SEGFAULT, "num_workers=1", "crash"),
        ("time.sleep(100)", "num_workers=1, timeout=0.2", "hang"),
    ],
)
def test_skipping_is_not_advised_when_every_sample_fails(tmp_path, fault, arguments, verdict):
    _, loader = failing(tmp_path, fault, arguments, when="True")
    assert loader["verdict"] == verdict
    assert "on_error" not in str([(f["message"], f.get("code")) for f in loader["findings"]])


@linux_only
def test_a_bad_sample_in_the_first_batch_is_told_from_a_dataset_of_bad_samples(tmp_path):
    _, loader = failing(tmp_path, RAISE, when="index == 2")
    assert 'on_error="skip"' in of_kind(loader, "advice")[-1]["code"]


@linux_only
@pytest.mark.parametrize(
    ("fault", "how", "verdict"),
    [
        ("time.sleep(100)", {"arguments": "num_workers=1, timeout=0.2"}, "hang"),
        (KILL, {"before": OOM_KILLS}, "memory"),
        (KILL, {}, "crash"),
        ("np.empty(1 << 57, np.uint8)", {}, "memory"),
        ("torch.empty(1 << 57, dtype=torch.uint8)", {}, "memory"),
    ],
    ids=["timeout", "killed for memory", "killed", "numpy", "torch"],
)
def test_a_failure_is_a_hang_or_a_lack_of_memory_only_if_it_is(tmp_path, fault, how, verdict):
    assert failing(tmp_path, fault, **how)[1]["verdict"] == verdict


def note(kind, at=1000.5, message="Something happened.", line=READ, function="__getitem__"):
    return Note(NAME, at, kind, message, [Frame(FILE, line, function, True)])


def raising(loop, **how):
    """The loop's last call, which ends its epoch, raised."""
    return loop.add(note("raised", loop.now + 0.001, **how))


def codes(loader):
    return [finding.code for finding in loader.findings if finding.code]


def test_every_kind_of_wrong_data_is_a_kind_of_warning():
    assert failures.WRONG_DATA.keys() <= set(typing.get_args(errors.Kind))


@pytest.mark.parametrize("kind", failures.WRONG_DATA)
def test_wrong_data_comes_before_slowness_whatever_its_wording(kind):
    loader = Loop(2).epoch(sample=0.02).add(note(kind, line=FETCH)).judged()
    assert (loader.verdict, loader.findings[0].location.line) == ("wrong-data", FETCH)
    assert text.sections(loader)[0][1] == loader.findings[:1]
    assert "CPU time" in loader.summary
    assert any("num_workers=4" in code for code in codes(loader))


def test_a_crash_comes_before_wrong_data_and_that_before_a_hang():
    loop = Loop(2).epoch(step=0.2).add(note("deadlock", message="It is stuck."))
    assert loop.judged().verdict == "hang"
    assert loop.add(note("repeats")).judged().verdict == "wrong-data"
    assert raising(loop, message="KeyError: 7").judged().verdict == "crash"


def test_an_exception_that_quotes_a_deadlock_is_a_hang():
    loop = Loop(2).epoch(step=0.2).add(note("deadlock", message="Worker 0 is stuck."))
    loader = raising(loop, message="RuntimeError: Worker 0 is stuck.").judged()
    assert [finding.kind for finding in loader.findings] == ["hang", "advice"]
    assert loader.verdict == "hang"


def test_a_deadlock_that_spawning_cured_is_still_a_hang():
    loop = Loop(2).epoch(step=0.2).add(note("deadlock"), note("spawned"))
    loader = loop.judged()
    assert (loader.verdict, loader.findings[0].location.line) == ("hang", READ)
    assert 'DataLoader(stoker.PerWorker(Rows, "a"), 8, num_workers=2)' in codes(loader)[0]


@pytest.mark.parametrize("kinds", [["raised"], ["died", "restart"], ["error"]], ids=str)
def test_a_failure_that_the_epoch_survives_is_one_finding(kinds):
    loader = Loop(2).epoch(step=0.2).add(*map(note, kinds)).judged()
    assert (loader.verdict, [each.kind for each in loader.findings]) == (
        "not-bottleneck",
        ["error"],
    )


def test_skipping_is_advised_only_where_it_can_help():
    assert codes(raising(Loop(2).epoch()).judged())
    assert not codes(raising(Loop(2).epoch(), function="collate").judged())
    assert not codes(raising(Loop(2, is_iterable=True).epoch()).judged())
    assert not codes(raising(Loop(2).epoch().epoch(0)).judged())  # all fail in the second epoch


@pytest.mark.parametrize(
    ("batches", "position", "skips"), [(3, 0, True), (0, 4, True), (0, 0, False)]
)
def test_a_hang_is_skipped_only_if_other_samples_load(batches, position, skips):
    loop = Loop(1).epoch(batches).stall(5)
    loop.spend(0, loop.now, 5, "sample", FETCH, position)
    loader = loop.judged()
    assert loader.verdict == "hang"
    assert ["on_error" in code for code in codes(loader)] == [skips]


def caching(size, *, kind="dict", epochs=2, step=0.01, **arguments):
    """`size` gives a worker's container's length and empty slots, from the samples it loaded."""
    loop = Loop(1)
    loop.records[0].arguments.update(arguments)
    for _ in range(epochs):
        began = loop.now
        loop.epoch(sample=0.004, step=step, cpu=0)
        for samples in (20, 80, 240):
            at = began + 0.004 * samples
            loop.add(ContainerSize(NAME, loop.pids[0], at, "dataset.cache", kind, *size(samples)))
    return loop.judged("exited")


@pytest.mark.parametrize(
    "how",
    [{"size": lambda n: (n, 0)}, {"size": lambda n: (320, 320 - n), "kind": "list"}],
    ids=["dict", "slots"],
)
def test_a_cache_that_dies_with_its_workers_is_noticed(how):
    loader = caching(**how)
    assert [each.location.line for each in loader.findings if each.kind == "cache"] == [FETCH]
    assert codes(loader)
    assert all("persistent_workers=True" in code for code in codes(loader))


@pytest.mark.parametrize(
    "how",
    [
        {"persistent_workers": True},
        {"epochs": 1},
        {"step": 0.5},
        {"size": lambda n: (320, 0)},
        {"size": lambda n: (n // 20, 0)},
        {"kind": "list"},
    ],
    ids=["persistent", "one epoch", "no wait", "filled before", "open files", "a log"],
)
def test_no_other_container_is_taken_for_one(how):
    loader = caching(**{"size": lambda n: (n, 0), **how})
    assert "cache" not in [finding.kind for finding in loader.findings]
