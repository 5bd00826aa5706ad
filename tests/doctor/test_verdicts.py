"""Verdicts, findings and advice as a pure function of a recording."""

import ast

import pytest

from stoker.doctor.analysis import diagnosis, tuning
from stoker.doctor.records import (
    Call,
    ContainerSize,
    Frame,
    ResourceSample,
    Stack,
    StackDump,
    Tick,
    Trial,
)
from tests.doctor.loops import COLLATE, FETCH, FILE, NAME, READ, SOURCE, TRAINER, Loop

MIB = 1 << 20
with_any_workers = pytest.mark.parametrize("workers", [0, 1, 4])


def advice(loader):
    return next(finding for finding in loader.findings if finding.kind == "advice")


@with_any_workers
@pytest.mark.parametrize(
    ("how", "verdict", "line"),
    [
        ({"sample": 0.02}, "cpu", READ),
        ({"sample": 0.04, "cpu": 0.25, "queued": 0.75}, "cpu", READ),
        ({"sample": 0.02, "cpu": 0.05}, "io", READ),
        ({"sample": 0.02, "cpu": 0.1, "queued": 0.5}, "io", READ),
        ({"slow": lambda index: 0.3 * (index % 70 == 30)}, "stragglers", FETCH),
        ({"collate": 0.1}, "transfer", COLLATE),
    ],
    ids=["cpu", "cpu on a busy machine", "io", "io on a busy machine", "stragglers", "collate"],
)
def test_a_cause_gives_its_verdict_and_its_line(workers, how, verdict, line):
    loader = Loop(workers).epoch(**how).judged()
    assert (loader.verdict, loader.findings[0].location.line) == (verdict, line)
    assert advice(loader).gain > 1


@with_any_workers
@pytest.mark.parametrize(
    "how", [{"start": 1.0}, {"slow": lambda index: 1.0 * (index == 0)}], ids=["init", "first read"]
)
def test_work_at_the_start_of_each_epoch_is_startup(workers, how):
    loader = Loop(workers).epoch(20, **how).epoch(20, **how).epoch(20, **how).judged()
    assert (loader.verdict, loader.findings[0].location.line) == ("startup", FETCH)
    assert ("persistent_workers=True" in advice(loader).code) == bool(workers)


@pytest.mark.parametrize(
    ("workers", "how"),
    [
        (0, {"step": 0.2}),
        (0, {"step": 0.03, "cpu": 0.2, "queued": 0.8}),
        (4, {"batches": 12, "step": 0.15, "sample": 0.06}),
        (4, {"step": 0.1, "slow": lambda index: 0.3 * (index % 70 == 69)}),
        (2, {"batches": 20, "step": 0.04, "start": 0.2}),
        (0, {"batches": 3, "step": 0.0}),
    ],
    ids=["slow step", "busy", "slow first batch", "hidden stragglers", "usual start", "tiny"],
)
def test_nothing_is_found_in_a_healthy_loop(workers, how):
    loader = Loop(workers).epoch(**how).judged()
    assert (loader.verdict, loader.findings) == ("not-bottleneck", [])


def test_a_wait_that_is_forgiven_is_explained():
    loader = Loop(2).epoch(10, step=0.04, start=0.2).judged()
    assert loader.wait_fraction > 0.3
    assert "mostly for an ordinary start of its workers. The loader is not" in loader.summary


def test_a_sample_that_only_waited_for_a_core_is_no_straggler():
    loop = Loop().epoch(sample=0.004)
    ended = loop.spend(None, loop.now, 2.0, "sample", READ, 3, cpu=0.002, queued=0.998)
    assert loop.add(Call(NAME, loop.now, ended, "batch")).judged().verdict == "cpu"


def test_a_late_tick_does_not_make_a_straggler_of_a_quick_sample():
    loop = Loop().epoch(sample=0.004)
    late = [record for record in loop.records if type(record) is Tick][100]
    assert loop.add(late._replace(unit=-1, seconds=2.0, cpu=2.0)).judged().verdict == "cpu"


def test_time_in_an_installed_transform_is_traced_to_the_line_that_makes_it():
    loop = Loop(4, source=SOURCE + "transform = T.Blur(9)\n").epoch(sample=0.02)
    frames = [Frame("/venv/site-packages/vision.py", 90, "forward", False, "Blur")]
    loop.add(*(Stack(pid, READ, frames) for pid in loop.pids))
    found = advice(loop.judged())
    assert "Make Blur cheaper" in found.message
    assert (found.location.file, found.location.line) == (FILE, 7)


def test_the_time_between_epochs_is_no_part_of_the_loop():
    loop = Loop().epoch(step=0.008)
    loop.now += 100
    assert loop.epoch(step=0.008).judged().wait_fraction == pytest.approx(0.5, abs=0.01)


def test_the_slowest_samples_are_named_by_index():
    loader = Loop(2).epoch(slow=lambda index: {45: 0.4, 200: 0.9}.get(index, 0)).judged()
    (finding,) = (finding for finding in loader.findings if finding.kind == "slow-samples")
    assert [sample.key for sample in finding.samples] == [200, 45]


def test_a_sample_that_never_ends_is_a_hang_unless_all_are_that_slow():
    for sample, verdict in [(0.001, "hang"), (4.0, "cpu")]:
        loop = Loop(1).epoch(2, sample=sample).stall(5)
        loop.spend(0, loop.now, 5, "sample", FETCH, key=37)
        assert loop.judged().verdict == verdict


def test_a_long_batch_that_makes_progress_is_no_hang():
    loop = Loop(1).epoch(0).stall(6)
    for position in range(60):
        loop.spend(0, loop.now + position / 10, 0.1, "sample", READ, position, cpu=0)
    assert loop.judged().verdict == "io"


def test_a_worker_that_falls_silent_is_a_hang_with_or_without_its_stack():
    loop = Loop(1).epoch().stall(5)
    assert loop.judged().verdict == "hang"
    loop.add(StackDump(loop.pids[0], [Frame(FILE, FETCH, "__getitem__", True)]))
    assert loop.judged().findings[0].location.line == FETCH


@pytest.mark.parametrize(
    ("allocated", "private", "items", "verdict"),
    [
        (lambda t: 200 * t, lambda t: 200 * t, 0, "memory"),
        (lambda t: 0, lambda t: 90 * min(1, 5 * t), 500_000, "memory"),
        (lambda t: 0, lambda t: 90 * min(1, 5 * t), 100, "not-bottleneck"),
        (lambda t: 300 * min(1, 9 * t), lambda t: 300 * min(1, 9 * t), 0, "not-bottleneck"),
        (lambda t: 300 * (7 * t % 1), lambda t: 300 * (7 * t % 1), 0, "not-bottleneck"),
    ],
    ids=["leak", "copied list", "parent writes", "working set", "rises and falls"],
)
def test_only_lasting_growth_is_a_memory_verdict(allocated, private, items, verdict):
    loop = Loop(1).epoch(step=0.1)
    for n in range(50):
        sizes = int((400 + allocated(n / 50)) * MIB), int((10 + private(n / 50)) * MIB)
        loop.add(ResourceSample(NAME, loop.pids[0], 0, 1000 + 0.08 * n, *sizes, 1))
    loop.add(ContainerSize(NAME, loop.pids[0], 1001, "dataset.cache", "list", items))
    assert loop.judged().verdict == verdict


@pytest.mark.parametrize(
    "why",
    [{"is_iterable": True}, {"stateful": "it counts"}, {"side_effect": "its code calls save()"}],
    ids=lambda why: next(iter(why)),
)
def test_no_trial_is_planned_where_it_is_unsafe(why):
    assert diagnosis.trial_plans(Loop().epoch(sample=0.01).recording(), 1)
    assert not diagnosis.trial_plans(Loop(**why).epoch(sample=0.01).recording(), 1)


@pytest.mark.parametrize("why", [{"shares_handles": True}, {"is_iterable": True}])
def test_threads_are_not_advised_where_they_cannot_work(why):
    assert "threads=" in advice(Loop().epoch(sample=0.01, cpu=0).judged()).code
    assert "threads=" not in advice(Loop(**why).epoch(sample=0.01, cpu=0).judged()).code


def test_a_stream_that_does_not_split_itself_gets_one_worker_at_most():
    loader = Loop(is_iterable=True).epoch(sample=0.01, step=0.05, cpu=0).judged()
    assert "num_workers=1)" in advice(loader).code


@pytest.mark.parametrize(
    ("baseline", "tried", "idle", "expected"),
    [
        (3.6, 1.2, 4.0, (True, 3.0)),
        (0.9, 0.3, 4.0, (False, 4.5)),
        (3.6, 3.6, 0.0, (False, 4.5)),
    ],
    ids=["measured", "from a cache", "on a busy machine"],
)
def test_a_gain_counts_as_measured_only_if_the_trial_was_fair(baseline, tried, idle, expected):
    loop = Loop().epoch(sample=0.01)
    loop.add(Trial(NAME, {}, [baseline], "", idle))
    loop.add(Trial(NAME, {"num_workers": 4}, [tried], "", idle))
    found = advice(loop.judged("exited"))
    assert (found.measured, round(found.gain, 1)) == expected
    assert "num_workers=4" in found.code


def test_a_short_trial_is_extended_to_an_epoch_without_repeating_its_start():
    plan = tuning.TrialPlan(NAME, [], 100, 0, 1, 9, 0.01, 0, False)
    arrivals = [2.0, 2.0, 2.2, 2.2, 2.4, 2.4]
    assert tuning.whole_epoch(plan, arrivals, 2.4, workers=2) == pytest.approx(2.4 + 94 * 0.1)


@pytest.mark.parametrize(
    ("call", "rewritten"),
    [
        ("x = DataLoader(d, 8, True, None, None, 0)", "x = DataLoader(d, 8, True, None, None, 4)"),
        ("x = data.DataLoader(\n  d, num_workers=n  # all\n)", "x = DataLoader(d, num_workers=4)"),
        ("x = DataLoader(d, **more)", "x = DataLoader(d, **dict(more, num_workers=4))"),
        ("for a, b in DataLoader(d): f()", "for a, b in DataLoader(d, num_workers=4):"),
        ("trainer.fit(model)", "stoker.install(num_workers=4)"),
    ],
)
def test_the_advice_is_the_scripts_own_call_with_the_change(call, rewritten):
    source = "".join([*SOURCE.splitlines(keepends=True)[:-1], call])
    code = advice(Loop(source=source).epoch(sample=0.01).judged()).code
    assert rewritten in code
    ast.parse(code)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_lone_batch_is_judged_against_what_follows_it(workers):
    def verdict(after):
        loop = Loop(workers).epoch(1, sample=0.05, step=0)
        loop.records.pop()  # the epoch never ends
        return (
            loop.add(ResourceSample("", TRAINER, None, loop.now + after, 0, 0, 1)).judged().verdict
        )

    assert (verdict(after=0.01), verdict(after=5)) == ("cpu", "not-bottleneck")


def test_the_step_before_the_stop_counts_and_few_batches_are_warned_of():
    loop = Loop().epoch(2, sample=0.125, step=1)
    loop.add(loop.records.pop()._replace(kind="stop"))
    assert loop.judged().wait_fraction == pytest.approx(0.5, abs=0.01)
    assert "only 2 batches" in loop.report().notes[-1]
