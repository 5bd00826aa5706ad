"""The arguments that stoker adds: their values, their defaults, and the datasets they suit."""

from __future__ import annotations

import functools
import inspect
import numbers
import operator
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeVar, cast

import torch
from torch.utils.data import IterableDataset, IterDataPipe, MapDataPipe, get_worker_info

from stoker.cache import sizes
from stoker.compat import torch_private
from stoker.errors import show, warn
from stoker.fetch.spec import ErrorPolicy, Executor, Threads
from stoker.fetch.worker_status import MAX_SLOTS
from stoker.scheduling.uneven_ranks import UnevenRanks
from stoker.system import cores

Init = TypeVar("Init", bound=Callable[..., None])


class Options(NamedTuple):
    """The values of the arguments that stoker adds to torch's."""

    schedule: Literal["batch", "sample"] | None
    threads: Threads
    device: Any
    batch_transform: Callable[[Any], Any] | None
    on_error: ErrorPolicy
    max_errors: int
    max_restarts: int
    stall_warning: float
    memory_limit: int | None
    progress: bool
    executor: Executor
    audit: bool
    fast_images: bool
    cache: int | str | None  # bytes, once resolved
    uneven_ranks: UnevenRanks


class _Rule(NamedTuple):
    """The values that an argument takes, and the words for them."""

    accepts: str
    types: tuple[type, ...]
    allows: Callable[[Any], bool]


_MAX_WORKERS = 1024
_COUNT = _Rule("an integer of 0 or more", (numbers.Integral,), lambda value: value >= 0)
_RULES = {
    "schedule": _Rule(
        'None, "batch" or "sample"',
        (str, type(None)),
        lambda value: value in (None, "batch", "sample"),
    ),
    "threads": _Rule(
        f'"auto" or an integer from 1 to {MAX_SLOTS}',
        (numbers.Integral, str),
        lambda value: value == "auto" if isinstance(value, str) else 1 <= value <= MAX_SLOTS,
    ),
    "batch_transform": _Rule(
        "None or a callable", (object,), lambda value: value is None or callable(value)
    ),
    "on_error": _Rule(
        '"raise", "skip" or "replace"', (str,), lambda value: value in ("raise", "skip", "replace")
    ),
    "uneven_ranks": _Rule(
        '"warn", "stop" or "repeat"', (str,), lambda value: value in ("warn", "stop", "repeat")
    ),
    "max_errors": _COUNT,
    "max_restarts": _COUNT,
    "stall_warning": _Rule(
        "a number of seconds above 0 (math.inf for no reports)",
        (numbers.Real,),
        lambda value: value > 0,
    ),
    "memory_limit": _Rule(
        "None or a number of bytes above 0",
        (numbers.Real, type(None)),
        lambda value: value is None or 1 <= value < float("inf"),
    ),
    "progress": _Rule("True or False", (bool,), lambda value: True),
    "fast_images": _Rule("True or False", (bool,), lambda value: True),
    "audit": _Rule("True or False", (bool,), lambda value: True),
    "executor": _Rule('"local" or "ray"', (str,), lambda value: value in ("local", "ray")),
}
# The values that an iterable dataset allows, where it does not allow all.
_FOR_STREAMS = {"schedule": (None, "batch"), "threads": (1, "auto"), "executor": ("local",)}

defaults: dict[str, Any] = {}
"""Given to stoker.install(): values for loaders that give none, and a num_workers for all."""

built_in: dict[str, Any] = {}
"""Each argument of the loader's constructor, with its default."""

DEFAULTS: Options
"""Stoker's among those. A loader that was given none of them has this very object."""
DEFAULT_VALUES: dict[str, Any] = {}


class AutoWorkers(int):
    """The number that num_workers="auto" starts from. Frameworks compare it and pass it on."""

    ranks_on_host: int | None = None  # among which it was divided; None if a checkpoint gave it

    @classmethod
    def from_cores(cls) -> AutoWorkers:
        workers = cls(min(cores.available(), _MAX_WORKERS))
        workers.ranks_on_host = cores.ranks_on_host()
        return workers

    @property
    def is_stale(self) -> bool:
        """Lightning's first rank builds its loaders before it starts the other ranks."""
        return self.ranks_on_host not in (None, cores.ranks_on_host())


def resolve(name: str, value: Any) -> Any:
    """What a loader stores when `name` is set to `value`."""
    if name == "num_workers" and isinstance(value, str):
        if value != "auto":  # TypeError is what torch raises for a string
            raise TypeError(f'num_workers must be an integer or "auto", but got {show(value)}')
        return AutoWorkers.from_cores()
    if name == "num_workers" and isinstance(value, int) and value > _MAX_WORKERS:
        raise ValueError(
            f"num_workers must be at most {_MAX_WORKERS}, but got num_workers={show(value)}. Each "
            "is a process: to overlap more reads, use threads=."
        )
    if name == "device" and value is not None:
        return _usable_device(value)
    if name == "cache" and value is not None:
        if (size := sizes.parse_size(value)) is None:
            raise ValueError(f"cache must be {sizes.FORMS}, but got cache={show(value)}")
        return size
    if name in _RULES:
        _check(name, _RULES[name], value)
    return value


def resolve_all(given: tuple[Any, ...]) -> Options:
    if all(map(operator.is_, given, DEFAULTS)):
        return DEFAULTS
    return Options._make(map(resolve, Options._fields, given))


def _usable_device(value: Any) -> torch.device:
    """Asks without starting CUDA, which would keep forked workers from using it."""
    try:
        device = torch.device(value)
    except (RuntimeError, TypeError) as error:
        raise ValueError(
            f'device must be None or a torch device such as "cuda:0", but got device={show(value)}'
            f" ({str(error).splitlines()[0]})"
        ) from None
    if device.type not in ("cpu", "meta"):
        backend = getattr(torch, device.type, None)
        count = backend.device_count() if hasattr(backend, "device_count") else 0  # type: ignore[union-attr]
        if (device.index or 0) >= count:
            raise ValueError(
                f"device={show(value)} is not available: torch finds {count} {device.type} "
                "devices. Check the driver and the torch build, or pass device=None."
            )
    return device


def _check(name: str, rule: _Rule, value: Any) -> None:
    right_type = isinstance(value, rule.types) and (type(value) is not bool or bool in rule.types)
    if not right_type or not rule.allows(value):
        # Also for a wrong type, as torch does for batch_size and drop_last.
        raise ValueError(f"{name} must be {rule.accepts}, but got {name}={show(value)}")


def is_left_to_torch(dataset: Any) -> bool:
    """Only torch's own iterator seeds and shards a DataPipe's graph."""
    return isinstance(dataset, IterDataPipe | MapDataPipe) or bool(torch_private.missing())


@functools.cache
def _warn_of_this_torch() -> None:
    warn(
        f"torch {torch.__version__} lacks {', '.join(torch_private.missing())}, which stoker "
        "needs, so torch's own loader serves the batches: with none of stoker's speed, repairs, "
        "added arguments or checkpoints. Upgrade stoker, or use a torch that its README names.",
        "compatibility",
    )


def check_dataset_kind(dataset: Any, extra: Options) -> None:
    if torch_private.missing():
        if extra.device is not None or extra.batch_transform is not None:
            raise RuntimeError(
                f"device= and batch_transform= cannot work with torch {torch.__version__}, which "
                f"lacks {', '.join(torch_private.missing())}. Do that in the loop instead."
            )
        _warn_of_this_torch()
    elif is_left_to_torch(dataset):
        given = extra.device, extra.batch_transform, extra.memory_limit, extra.schedule
        chosen = extra.on_error, extra.threads, extra.executor, extra.progress
        if any(given) or chosen != ("raise", 1, "local", False):
            raise ValueError(
                "A DataPipe is loaded by torch's own iterator, which knows none of schedule, "
                "threads, device, batch_transform, on_error, memory_limit, progress and executor."
            )
    if isinstance(dataset, IterableDataset):
        for name, allowed in _FOR_STREAMS.items():
            if (value := getattr(extra, name)) not in allowed:
                raise ValueError(
                    f"{name}={value!r} needs a map-style dataset: an iterable one gives its "
                    f"samples only one after another. Leave {name} out, or add __getitem__ "
                    "and __len__ to a plain Dataset."
                )


def defaults_for(dataset: Any) -> dict[str, Any]:
    """Those that suit it. A loader inside a worker is the dataset's own affair."""
    if not defaults or is_left_to_torch(dataset) or get_worker_info() is not None:
        return {}
    limits: dict[str, Any] = _FOR_STREAMS if isinstance(dataset, IterableDataset) else {}
    return {name: value for name, value in defaults.items() if value in limits.get(name, [value])}


def with_defaults(init: Init) -> Init:
    """Wraps DataLoader.__init__, which cannot tell a value that was given from its own default."""
    global DEFAULTS
    built_in.update({name: one.default for name, one in inspect.signature(init).parameters.items()})
    DEFAULT_VALUES.update({name: built_in[name] for name in Options._fields})
    DEFAULTS = Options(**DEFAULT_VALUES)

    @functools.wraps(init)
    def fill_in(self: Any, /, *args: Any, **kwargs: Any) -> None:
        if not defaults:
            return init(self, *args, **kwargs)
        suited = defaults_for(args[0] if args else kwargs.get("dataset"))
        suited.pop("num_workers", None)
        init(self, *args, **{**suited, **kwargs})

    return cast(Init, fill_in)


def in_force(extra: Options) -> list[str]:
    """The arguments that ask for something. One that is False only turns something off."""
    pairs = zip(extra._fields, extra, strict=True)
    return [name for name, value in pairs if value is not False and value != built_in[name]]


def given(extra: Options) -> list[str]:
    """Those of them that do not come from stoker.install()."""
    unset = object()
    return [name for name in in_force(extra) if getattr(extra, name) != defaults.get(name, unset)]
