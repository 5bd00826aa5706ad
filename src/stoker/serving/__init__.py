"""Whether stoker's iterator serves a loader. If it does not, the user is told why."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch.utils.data

from stoker import options
from stoker.compat import torch_iterator, torch_private
from stoker.errors import show
from stoker.stats import UNSERVED, Stats

TORCH_LOADER: Any = torch.utils.data.DataLoader  # install() gives that name to stoker's class

# As defaults from install(), these ask only for speed or for limits, which change no batch.
_NOT_MISSED = frozenset(
    {"threads", "memory_limit", "stall_warning", "max_errors", "max_restarts", "cache"}
)

exclusions: list[Callable[[Any], object]] = []
"""Given to stoker.install(): each takes a loader, and is true if torch is to serve it."""


class Reason(NamedTuple):
    """Why stoker does not serve a loader."""

    because: str
    is_surprise: bool = False  # it is warned of even if no argument of stoker's is lost


EXCLUDED = Reason("stoker.install(exclude=...) covers it")
OWN_ITERATOR = Reason("its class has an iterator of its own")
ONLY_WRAPS = Reason("it passes on the batches of another loader")
_DATAPIPE = Reason("its dataset is a DataPipe, which only torch's iterator seeds and shards")
_TORCH_TOO_NEW = Reason("this torch lacks a private name that stoker needs")
_NO_POSITION_EXPECTED = (_DATAPIPE, ONLY_WRAPS)


def left_to_torch(loader: Any) -> Reason | None:
    """Why this loader's next iterator has to be torch's."""
    own = vars(loader)
    if options.is_left_to_torch(loader.dataset):
        return _TORCH_TOO_NEW if torch_private.missing() else _DATAPIPE
    if "_stoker_excluded" in own:  # a framework has made it from such a loader
        return EXCLUDED
    if exclusions and any(is_excluded(loader) for is_excluded in exclusions):
        return EXCLUDED
    context = getattr(loader, "multiprocessing_context", None)
    if context is not None and type(context).__module__ != "multiprocessing.context":
        name = type(context).__name__
        return Reason(f"its multiprocessing_context is a {name}, which has its own workers", True)
    for name, default in _newer_arguments(TORCH_LOADER.__init__).items():
        value = own.get(name, own.get("_stoker_newer", {}).get(name, default))
        if value is not default and value != default:
            return Reason(f"{name}={show(value)} is an argument that stoker does not know", True)
    return _depends_on_torchs_iterator(loader)


def _depends_on_torchs_iterator(loader: Any) -> Reason | None:
    if patcher := torch_iterator.patcher():
        because = f"{patcher} has patched torch's iterator"
    elif loader._stoker_reads:
        because = f"its class uses {loader._stoker_reads} of torch's iterator"
    else:
        return None
    is_installed = torch.utils.data.DataLoader is not TORCH_LOADER
    if is_installed and not options.given(loader._stoker_options):
        return Reason(because, True)
    if patcher:  # the loader was written for stoker, and may count on its arguments and its state
        loader._stoker_state.warnings.warn_once(
            "compatibility",
            f"{because}, which has no effect on a stoker.DataLoader.\nFix: if this loader needs "
            "that patch, use torch's class for it.",
        )
    return None


@functools.lru_cache(maxsize=1)
def _newer_arguments(init: Callable[..., None]) -> dict[str, Any]:
    """With their defaults."""
    found = torch_iterator.parameters(init)
    return {name: one.default for name, one in found.items() if name not in options.built_in}


def accept_newer_arguments(init: options.Init) -> options.Init:
    """Wraps DataLoader.__init__, and sets aside for torch's what only that one knows."""
    signature = inspect.signature(init)
    known = signature.parameters.keys()

    @functools.wraps(init)
    def set_aside(self: Any, /, *args: Any, **kwargs: Any) -> None:
        if not kwargs.keys() <= known:
            names = kwargs.keys() & _newer_arguments(TORCH_LOADER.__init__)
            vars(self)["_stoker_newer"] = {name: kwargs.pop(name) for name in names}
        init(self, *args, **kwargs)

    # Lightning rebuilds a loader from the attributes that its signature names.
    torchs = torch_iterator.parameters(TORCH_LOADER.__init__).values()
    newer = [one.replace(kind=one.KEYWORD_ONLY) for one in torchs if one.name not in known]
    wrapper: Any = set_aside
    wrapper.__signature__ = signature.replace(parameters=[*signature.parameters.values(), *newer])
    return wrapper  # type: ignore[no-any-return]


def why_not_served(loader: Any) -> Reason | None:
    """What is known so far: a class's own iterator shows only at its first batch."""
    own = vars(loader)
    if "dataset" not in own or "batch_sampler" not in own:
        return ONLY_WRAPS
    return own.get("_stoker_iterator_reason") or left_to_torch(loader)


def _describe(loader: Any, reason: Reason) -> tuple[int, str, str]:
    text = f"stoker does not serve this loader, because {reason.because}."
    return int(vars(loader).get("num_workers", 0)), UNSERVED, text


def with_reason(stats: Stats, loader: Any, reason: Reason) -> Stats:
    workers, method, text = _describe(loader, reason)
    return dataclasses.replace(stats, workers=workers, start_method=method, start_reason=text)


def report(loader: Any, reason: Reason) -> None:
    """At each epoch that stoker does not serve."""
    loader._stoker_state.metrics.started(*_describe(loader, reason))
    if reason in (_DATAPIPE, _TORCH_TOO_NEW):  # options.check_dataset_kind speaks of these
        return
    lost = options.given(loader._stoker_options)
    if reason not in (EXCLUDED, ONLY_WRAPS):
        in_force = options.in_force(loader._stoker_options)
        lost = [name for name in in_force if name in lost or name not in _NOT_MISSED]
    start = f"stoker does not serve this {type(loader).__name__}, because {reason.because}."
    if lost:
        values = ", ".join(f"{name}={show(getattr(loader._stoker_options, name))}" for name in lost)
        loader._stoker_state.warnings.warn_once(
            "unserved",
            f"{start} So it ignores {values}.\nFix: do without that here, or use a plain "
            "stoker.DataLoader. install(exclude=...) keeps stoker's defaults from a loader.",
        )
    elif reason.is_surprise:
        loader._stoker_state.warnings.warn_once(
            "compatibility",
            f"{start} It runs on torch's iterator, as it would without stoker.\n"
            "To silence this, name it in stoker.install(exclude=...).",
        )


def warn_of_no_position(
    loader: Any, reason: Reason, *, is_loading: bool, has_one: bool = False
) -> None:
    """`has_one`: the state that is being loaded holds a position."""
    is_expected = reason in _NO_POSITION_EXPECTED or (reason == EXCLUDED and not is_loading)
    if is_expected and not has_one:
        return
    loader._stoker_state.warnings.warn_once(
        "checkpoint",
        f"This {type(loader).__name__} cannot {'load' if is_loading else 'save'} its position, "
        f"because {reason.because}. After a resume its epoch starts again.",
    )


def impose_workers(loader: Any) -> None:
    """Put the num_workers from install() in place of the script's, where that is safe."""
    dataset = loader.dataset
    asked = loader.num_workers
    workers = options.defaults_for(dataset).get("num_workers")
    if workers is None or left_to_torch(loader) is not None:
        return
    # A stream that was written for one process is not split, and several would repeat it. One
    # behind an iterator of its library's own has been told how many workers there are.
    has_own_iterator = type(loader)._get_iterator.__module__ != "stoker.loader"
    if isinstance(dataset, torch.utils.data.IterableDataset) and (asked <= 1 or has_own_iterator):
        return
    if workers and not asked and (path := _loader_within(dataset)):
        loader._stoker_state.warnings.warn_once(
            "compatibility",
            f"This {type(loader).__name__} keeps num_workers=0, because {path} is a loader or its "
            "iterator: the dataset has workers of its own, and copies of it would repeat records.",
        )
        return
    set_workers(loader, workers)


def set_workers(loader: Any, workers: int) -> None:
    loader.num_workers = workers
    loader.prefetch_factor = (loader.prefetch_factor or 2) if workers else None
    if not workers:  # torch refuses these without workers
        loader.timeout = 0
        loader.multiprocessing_context = None
        vars(loader)["persistent_workers"] = False  # which torch lets nobody set


def _loader_within(dataset: Any) -> str | None:
    """Its path, in a dataset such as TorchIO's Queue."""
    from stoker.engine.iterator import LoaderIterator  # which a loader has imported by now
    from stoker.inspect import graph

    kinds = TORCH_LOADER, LoaderIterator, torch_iterator.BASE
    nodes = graph.walk({"dataset": dataset})
    return next((node.path for node in nodes if node.held and graph.is_a(node.value, kinds)), None)
