"""The words for work that is stuck: where it stands, the likely cause, and the fix."""

from __future__ import annotations

import linecache
import re
from collections.abc import Sequence
from typing import NamedTuple

from stoker.errors import is_own_file, name_samples, show
from stoker.fetch.worker_status import Activity, Phase
from stoker.scheduling.request import BatchRequest

_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
_MAX_FRAMES = 12
_MAX_THREAD_NAMES = 4
AWAITING = "Task"  # heads the frames of a suspended coroutine in a dump

_STAGES = {
    Phase.LAUNCHING: "during start-up, while Python imports torch",
    Phase.STARTING: "during start-up",
    Phase.WORKER_INIT: "in worker_init_fn",
    Phase.OPENING_STREAM: "in iter(dataset)",
    Phase.WAITING_FOR_MEMORY: "while waiting for memory",
    Phase.IDLE: "between batches",
}
_BATCH_STAGES = {
    Phase.GETITEMS: "in __getitems__ for",
    Phase.COLLATE: "in collate_fn for",
    Phase.PACKING: "while handing over",
}

# Tried in order against the innermost frames' files and source lines.
_CAUSES = (
    (
        r"socket|ssl\.py|http|urllib|requests|\.recv|boto",
        "A network request is not being answered. Give the client a timeout.",
    ),
    (
        r"subprocess|\.communicate\(|popen",
        "A child process has not finished. Give the call a timeout.",
    ),
    (
        r"cv2\.|VideoCapture|capture|\.decode\(|\.demux\(",
        "A native decoder is busy, or waits for threads that a fork does not copy. "
        "Open it in the worker: stoker.PerWorker(YourDataset, ...).",
    ),
    (
        r"threading\.py|queue|synchronize\.py|futures|(?<![a-z])lock|Lock|\.acquire\(|\.wait\(|\.join\(\)",
        "It waits on a lock, a queue or a thread. Threads do not follow into workers, and a lock "
        "that was held at the fork stays held. Make them in the worker: "
        "stoker.PerWorker(YourDataset, ...), and check that no lock is taken twice.",
    ),
    (
        r"sleep\(",
        "It sleeps, perhaps waiting for something that never comes, such as the work of a thread "
        "that stayed in the training process. Bound the wait, or start that thread in the worker: "
        "stoker.PerWorker(YourDataset, ...).",
    ),
    (
        r"\.read|open\(|\.load\(|imread",
        "A read is not returning: slow or unreachable storage, or an empty pipe. Check the source.",
    ),
)
_OTHERWISE = "The last line above is slow, or loops without end. Check it with this sample."


class Frame(NamedTuple):
    """One line of a stack."""

    file: str
    line: int
    function: str

    @property
    def source(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    def __str__(self) -> str:
        place = f'  File "{self.file}", line {self.line}, in {self.function}'
        return f"{place}\n    {self.source}".rstrip()


def whereabouts(activity: Activity, request: BatchRequest | None, *, is_iterable: bool) -> str:
    if activity.phase in _STAGES or request is None:
        return _STAGES.get(activity.phase, _STAGES[Phase.IDLE])
    if activity.phase is Phase.SAMPLE:
        if is_iterable:
            return f"on sample {activity.position} of its stream"
        return f"on sample {show(request.key_at(activity.position))}"
    batch = f"the batch that ends at sample {activity.position}"
    return f"{_BATCH_STAGES[activity.phase]} {batch if is_iterable else name_samples(request.keys)}"


def crashed_thread(dump: str) -> int:
    found = re.search(r"Current thread 0x([0-9a-f]+)", dump)
    return int(found[1], 16) if found else 0


def loading_stack(dump: str, thread: int) -> list[Frame]:
    """From faulthandler's dump, outermost first. The main thread is the one that it lists last."""
    blocks = [block for block in re.split(r"(?m)^(?=\S)", dump) if _FRAME.search(block)]
    awaiting = [block for block in blocks if block.startswith(AWAITING)]
    named = [block for block in blocks if re.search(rf"hread 0x0*{thread:x}\b", block)]
    threads = awaiting or named or blocks
    frames = [
        Frame(_unescape(file), int(line), function)
        for file, line, function in _FRAME.findall(threads[-1] if threads else "")
    ]
    return frames[::-1]


def _unescape(name: str) -> str:
    """faulthandler writes ASCII only."""
    escape = r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U([0-9a-f]{8}))"
    return re.sub(escape, lambda match: chr(int(match[match.lastindex or 0], 16)), name)


def show_stack(stack: Sequence[Frame]) -> str:
    """The frames below stoker's own: a forked worker's stack also holds all of its parent's."""
    last_own = max((n for n, frame in enumerate(stack) if is_own_file(frame.file)), default=-1)
    frames = stack[last_own + 1 :] or stack[-1:]
    if len(frames) > 2 * _MAX_FRAMES:
        frames = [*frames[:_MAX_FRAMES], *frames[-_MAX_FRAMES:]]
    lines = list(map(str, frames))
    return "\n".join(["Its stack (most recent call last):", *lines]) if lines else ""


def likely_cause(stack: Sequence[Frame]) -> str:
    for frame in stack[:-4:-1]:
        clue = f"{frame.file if 'lib' in frame.file.lower() else ''} {frame.source}"
        for pattern, cause in _CAUSES if not is_own_file(frame.file) else ():
            if re.search(pattern, clue):
                return cause
    return _OTHERWISE if stack else "Its stack could not be read; the machine may be overloaded."


def name_threads(names: Sequence[str]) -> str:
    shown = ", ".join(sorted(set(names))[:_MAX_THREAD_NAMES])
    count = "other thread" if len(names) == 1 else f"{len(names)} other threads"
    return f"the training process's {count} ({shown})"


def deadlock_advice(missing_threads: Sequence[str]) -> str:
    """For a deadlock that is proven, and so is neither slow code nor an endless loop."""
    advice = "It takes a lock that it holds, or waits for what no thread will provide."
    if not missing_threads:
        return f"{advice} Check the last line above. A lock that was held at a fork stays held."
    return (
        f"{advice} A fork copies the locks but not {name_threads(missing_threads)}. If one of "
        'those is the cause, pass multiprocessing_context="spawn".'
    )


def stuck(headline: str, stack: Sequence[Frame], closing: str = "") -> str:
    parts = [headline, show_stack(stack), f"Likely cause and fix: {likely_cause(stack)}", closing]
    return "\n".join(filter(None, parts))
