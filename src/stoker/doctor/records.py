"""What the script's processes record. Times are time.monotonic()'s, which they all share."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeVar

_Record = TypeVar("_Record")

Stage = Literal[
    "start",  # iter(), a worker's start, worker_init_fn, iter(dataset)
    "sample",
    "batch",  # __getitems__
    "collate",
    "pack",
    "receive",  # the training process takes a batch over
    "loop",  # the user's code in the training process: a sampler, or batch_transform
]

# Why loading failed. The warning or the exception that follows from it quotes its message.
FAULTS = ("died", "out-of-memory", "deadlock", "timeout")


class Frame(NamedTuple):
    """One frame of a stack."""

    file: str
    line: int
    function: str
    users: bool  # not from Python, stoker or an installed package
    transform: str = ""  # the class of the object that is being called
    column: int | None = None  # where its call begins, on the way to making a loader


class Function(NamedTuple):
    """A function of the user's that the dataset, collate_fn or worker_init_fn can reach."""

    file: str
    first: int
    last: int
    name: str


class LoaderInfo(NamedTuple):
    """A description of a loader, made at its first iter()."""

    loader: str  # what the other records call it
    pid: int
    rank: int | None
    dataset: str
    site: list[Frame]  # where it was made, outermost first
    arguments: dict[str, Any]
    length: int | None  # in batches
    cores: int
    is_iterable: bool = False
    splits_itself: bool = False  # it asks which worker it is in
    stateful: str = ""  # why more workers or threads might change its samples
    side_effect: str = ""  # why loading extra samples might do harm
    shares_handles: bool = False  # threads would
    pools: tuple[str, ...] = ()  # native thread pools that were running before the fork
    functions: tuple[Function, ...] = ()
    needs_workers: bool = False  # its code or its arguments would not work without


class LoaderCreated(NamedTuple):
    """The construction of a loader, which may never be used."""

    site: list[Frame]


class WorkerStarted(NamedTuple):
    """The start of a worker. It is written at once, since the worker may hang right after."""

    loader: str
    pid: int
    worker: int
    at: float


class Call(NamedTuple):
    """One call of iter() or next() by the training loop."""

    loader: str
    began: float
    ended: float
    # "end" gave no batch, "open" never returned, and at "stop" the doctor ended the loop.
    kind: Literal["iter", "batch", "end", "open", "stop"]
    step_cpu: float = 0.0  # used by the training process since its call before


class Work(NamedTuple):
    """The loading of a batch, or of a part of one."""

    loader: str
    pid: int
    worker: int | None
    began: float
    seconds: float
    collate: float
    pack: float
    samples: int
    size: int
    typical: float  # seconds of its median sample
    slowest: list[tuple[float, Any]]  # seconds and index


class ImageWork(NamedTuple):
    """A loader's image work so far, in pixels: what stoker's kernels did, and what they left."""

    loader: str
    fast: int
    slow: int
    off_reason: str
    slow_line: str  # "file:line: cause", with the file's base name


class CacheUse(NamedTuple):
    """A loader's use of `cache=` so far. Without one, the decoding that it could have kept."""

    loader: str
    share_seen: float  # samples loaded over the dataset's length. With a cache, all ranks' count
    capacity: int
    needed: int
    offered_bytes: int
    offered_share: float  # of the time spent loading


class Stack(NamedTuple):
    """A stack that ticks refer to by its number."""

    pid: int
    number: int
    frames: list[Frame]  # outermost first


class Tick(NamedTuple):
    """One profiler reading of a process that works for a loader, for the time since the last.

    `cpu` and `queued` hold all that was used since the last tick, so only their sums are exact.
    """

    loader: str
    pid: int
    worker: int | None
    ended: float
    seconds: float
    stage: Stage
    unit: int  # stays the same for as long as one sample, or one stage of a batch, lasts
    position: int
    stack: int
    cpu: float
    queued: float  # ready to run, while the cores were taken
    share: float = 1.0  # below 1 where several samples were in flight
    key: Any = None  # the sample's index, once it has lasted a while


class ResourceSample(NamedTuple):
    """A reading of one process's memory and threads."""

    loader: str  # empty for a training process
    pid: int
    worker: int | None
    at: float
    allocated: int  # resident bytes that no file or shared buffer backs, inherited ones included
    private: int  # of those, the bytes that no other process shares
    busy_threads: int


class ContainerSize(NamedTuple):
    """The length, at one moment, of a container that the dataset reaches."""

    loader: str
    pid: int
    at: float
    path: str
    kind: str
    length: int
    empty_slots: int = 0  # items of a list that are None

    @property
    def name(self) -> str:
        """That of its attribute or variable."""
        return self.path.partition("[")[0].rpartition(".")[2]


class Note(NamedTuple):
    """A repair, a warning, a worker's failure or an exception of the loader's.

    The kind is that of a StokerWarning, one of FAULTS, "repair", "raised" or "interrupted".
    """

    loader: str
    at: float
    kind: str
    message: str
    frames: list[Frame]


class UncaughtError(NamedTuple):
    """The exception that ended a process."""

    pid: int
    summary: str
    frames: list[Frame]


class StackDump(NamedTuple):
    """A main thread's stack when its process was stopped or crashed. Taking it needs no GIL."""

    pid: int
    frames: list[Frame]


class Trial(NamedTuple):
    """The result of loading with some arguments changed."""

    loader: str
    changes: dict[str, Any]  # none for the baseline
    epochs: list[float]  # seconds that each would take in full
    failure: str = ""
    idle_cores: float | None = None  # of the machine's, just before it


class Ending(NamedTuple):
    """How the doctor's run of the script ended."""

    how: Literal["exited", "deadline", "interrupted"]
    status: int | None = None  # if it exited: negative for a signal
    seconds: float = 0.0  # since it was started


KINDS = (
    LoaderInfo,
    LoaderCreated,
    WorkerStarted,
    Call,
    Work,
    ImageWork,
    CacheUse,
    Stack,
    Tick,
    ResourceSample,
    ContainerSize,
    Note,
    UncaughtError,
    StackDump,
    Trial,
)


@dataclass
class Recording:
    """All records of one run of the doctor: the only input of the analysis."""

    records: list[Any]
    ending: Ending
    sources: dict[str, list[str]] = field(default_factory=dict)  # the lines of each file named

    def of(self, kind: type[_Record]) -> list[_Record]:
        return [record for record in self.records if type(record) is kind]

    def source(self, file: str, line: int) -> str:
        lines = self.sources.get(file, [])
        return lines[line - 1].strip() if 0 < line <= len(lines) else ""
