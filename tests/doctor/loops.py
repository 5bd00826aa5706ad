"""Makes the recording of a loop that never ran, so that verdicts are tested with no clock."""

import itertools
import math

from stoker.doctor.analysis import diagnosis
from stoker.doctor.records import (
    Call,
    Ending,
    Frame,
    Function,
    LoaderInfo,
    Recording,
    Stack,
    Tick,
    Work,
    WorkerStarted,
)

FILE = "/project/train.py"
SOURCE = """\
class Rows(Dataset):
    def __getitem__(self, index):
        row = read(index)
        self.cache[index] = fetch(index)
        return collate(row)
loader = DataLoader(Rows("a"), 8, num_workers=2)
"""
READ, FETCH, COLLATE, SITE = 3, 4, 5, 6
NAME, TRAINER, BATCH = "100.0", 100, 8
_TICK = 0.005


class Loop:
    """Each batch is loaded in the loop's thread, or by workers in turn, two ahead of the loop."""

    def __init__(self, workers=0, *, file=FILE, source=SOURCE, **described):
        arguments = {
            "batch_size": BATCH,
            "num_workers": workers,
            "auto_workers": False,
            "persistent_workers": False,
            "prefetch_factor": 2 if workers else None,
            "schedule": None,
            "threads": 1,
            "executor": "local",
            "on_error": "raise",
        }
        site = [Frame(file, SITE, "<module>", True)]
        loader = LoaderInfo(NAME, TRAINER, None, "Rows", site, arguments, 10_000, 4)
        functions = (Function(file, 2, 5, "__getitem__"),)
        self.records = [loader._replace(functions=functions, **described)]
        self.now, self.workers, self.file, self.source = 1000.0, workers, file, source
        self.pids = [TRAINER]
        self._numbers = itertools.count(TRAINER + 1)

    def spend(self, worker, at, seconds, stage, line, position=0, *, cpu=1.0, queued=0.0, key=None):
        """`cpu` and `queued` are shares of the time. Returns when it ends."""
        pid, unit, count = self.pids[worker or 0], next(self._numbers), math.ceil(seconds / _TICK)
        self.records.append(Stack(pid, line, [Frame(self.file, line, "__getitem__", True)]))
        for number in range(1, count + 1):
            each = seconds / count
            what = stage, unit, position, line, cpu * each, queued * each, 1.0, key
            self.records.append(Tick(NAME, pid, worker, at + number * each, each, *what))
        return at + seconds

    def epoch(self, batches=40, *, step=0.01, sample=0.001, collate=0.0, start=0.0, **how):
        """`slow` gives a sample's extra seconds; the rest of `how` goes to `spend`."""
        self.records.append(Call(NAME, self.now, self.now + 0.001, "iter"))
        self.now += 0.001
        lanes = list(range(self.workers)) or [None]
        if self.workers:
            self.pids = [next(self._numbers) for _ in lanes]
            self.records += [WorkerStarted(NAME, self.pids[n], n, self.now) for n in lanes]
        free = {lane: self.spend(lane, self.now, start, "start", FETCH) for lane in lanes}
        taken, ahead = [], 2 * self.workers
        for number, lane in zip(range(batches), itertools.cycle(lanes)):
            asked = (taken[number - ahead] if number >= ahead else 0) if ahead else self.now
            free[lane] = self._load(lane, max(free[lane], asked), number, sample, collate, **how)
            taken.append(max(self.now, free[lane]))
            self.records.append(Call(NAME, self.now, taken[-1], "batch"))
            self.now = taken[-1] + step
        self.records.append(Call(NAME, self.now, self.now, "end"))
        return self

    def _load(self, lane, began, number, sample, collate, slow=lambda index: 0.0, **how):
        at, times = began, []
        for position, index in enumerate(range(BATCH * number, BATCH * (number + 1))):
            seconds, line = sample + slow(index), FETCH if slow(index) else READ
            at = self.spend(lane, at, seconds, "sample", line, position, **how)
            times.append((seconds, index))
        at = self.spend(lane, at, collate, "collate", COLLATE)
        slowest = sorted(times, reverse=True)[:3]
        done = began, at - began, collate, 0.0, BATCH, 4096, sample, slowest
        self.records.append(Work(NAME, self.pids[lane or 0], lane, *done))
        return at

    def stall(self, seconds):
        """The watch ends in a call that has lasted that long."""
        self.records = [r for r in self.records if not (type(r) is Call and r.kind == "end")]
        self.records.append(Call(NAME, self.now, self.now + seconds, "open"))
        return self

    def add(self, *records):
        self.records += records
        return self

    def recording(self, how="deadline"):
        ending = Ending(how, 0 if how == "exited" else None, self.now - 1000)
        return Recording(self.records, ending, {self.file: self.source.splitlines(keepends=True)})

    def report(self, how="deadline"):
        return diagnosis.diagnose(self.recording(how), self.file)

    def judged(self, how="deadline"):
        (loader,) = self.report(how).loaders
        return loader
