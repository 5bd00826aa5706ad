"""The drop-in DataLoader."""

from __future__ import annotations

import dis
import functools
import itertools
import types
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import torch.utils.data
from torch.utils.data import Dataset, IterableDataset

from stoker import options, serving
from stoker.compat import accelerate, lightning, torch_private
from stoker.engine import observation
from stoker.fetch.spec import ErrorPolicy, Executor, FetchSpec, Threads
from stoker.samplers import ranks
from stoker.scheduling.uneven_ranks import UnevenRanks
from stoker.serving import subclasses
from stoker.stats import Stats
from stoker.system import cores
from stoker.system.lazy import lazy_property

if TYPE_CHECKING:
    from stoker.engine.config import LoaderConfig
    from stoker.engine.entry import Engine
    from stoker.engine.loader_state import LoaderState

_T_co = TypeVar("_T_co", covariant=True)
_Loader = TypeVar("_Loader", bound="DataLoader[Any]")


class DataLoader(torch.utils.data.DataLoader[_T_co]):
    """torch's DataLoader: the same arguments and the same batches, sooner, with no silent hang.

    Args:
        num_workers: Also "auto": start from the cores available, and grow or shrink as needed.
        schedule: "batch" assigns and seeds as torch does. "sample" splits batches between workers
            and seeds each sample by itself, so results are the same for any number of workers.
            None: "sample" for a map-style dataset with num_workers="auto", otherwise "batch".
        threads: Samples loaded at once in each worker, or "auto". The dataset must be thread-safe,
            and only `stoker.rng()` stays reproducible.
        device: Deliver batches there, the copy overlapped with the step before.
        batch_transform: Called on each batch in the training process, after that copy.
        on_error: What becomes of a sample that raises, crashes or times out: "raise", "skip", or
            "replace" it with another.
        max_errors: Samples that may be skipped or replaced in an epoch before it raises.
        max_restarts: Workers that may be replaced in an epoch, not counting those lost to samples
            that `on_error` drops.
        stall_warning: Seconds without progress before a report.
        memory_limit: Bytes of batches in flight. None: half of the memory that is free.
        progress: Show a bar for each epoch, with the rate and the share of time spent waiting.
        executor: "ray" runs the workers of a map-style dataset on a Ray cluster.
        audit: False turns off the look at the dataset, the repairs after a fork, and the warnings
            of mistakes. Workers are still supervised.
        fast_images: Run Pillow's and torchvision's usual operations on stoker's kernels, with the
            same bits.
        cache: Bytes, or a size such as "8G". Keep decoded images and the results of
            `stoker.cached` functions, in one copy for all workers, epochs and ranks of this host.
        uneven_ranks: When one rank's IterableDataset ends before another's: "warn" if the job then
            hangs, "stop" every rank at the shortest, or "repeat" samples up to the longest.
    """

    schedule: Literal["batch", "sample"] | None
    threads: Threads
    device: torch.device | None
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
    cache: int | None
    uneven_ranks: UnevenRanks
    # Private names have a prefix, since subclasses that were written for torch use the plain ones.
    _stoker_options: options.Options
    in_order = True  # for loaders that torch 2.4 or 2.5 made, and install() took over
    _stoker_overrides = False  # the class has an __iter__ or a _get_iterator of its own
    _stoker_reads = ""  # what its methods name of torch's iterator, and stoker's lacks
    _awaits_workers = False  # those from install()

    def __init_subclass__(cls, /, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        subclasses.prepare(cls, DataLoader)

    @serving.accept_newer_arguments
    @options.with_defaults
    def __init__(
        self,
        dataset: Dataset[_T_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[list[Any]] | None = None,
        num_workers: int | Literal["auto"] = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        schedule: Literal["batch", "sample"] | None = None,
        threads: Threads = 1,
        device: torch.device | str | int | None = None,
        batch_transform: Callable[[Any], Any] | None = None,
        on_error: ErrorPolicy = "raise",
        max_errors: int = 100,
        max_restarts: int = 3,
        stall_warning: float = 30.0,
        memory_limit: int | None = None,
        progress: bool = False,
        executor: Executor = "local",
        audit: bool = True,
        fast_images: bool = True,
        cache: int | str | None = None,
        uneven_ranks: UnevenRanks = "warn",
    ) -> None:
        given = (
            schedule,
            threads,
            device,
            batch_transform,
            on_error,
            max_errors,
            max_restarts,
            stall_warning,
            memory_limit,
            progress,
            executor,
            audit,
            fast_images,
            cache,
            uneven_ranks,
        )
        extra = options.resolve_all(given)
        own = vars(self)
        own["_stoker_options"] = extra
        if type(self) is DataLoader:
            own.update(options.DEFAULT_VALUES if extra is options.DEFAULTS else extra._asdict())
        else:  # a subclass may have a __setattr__ of its own
            for name, value in zip(extra._fields, extra, strict=True):
                if _is_ours(type(self), name):
                    setattr(self, name, value)
        if num_workers or extra is not options.DEFAULTS:
            own["_stoker_state"] = _engine().LoaderState()
        else:  # it may never be needed: see engine/short_epochs.py
            _engine()
        if "num_workers" in options.defaults:
            own["_awaits_workers"] = True
        super().__init__(
            dataset,
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            options.resolve("num_workers", num_workers) if num_workers else num_workers,
            collate_fn,
            pin_memory,
            drop_last,
            timeout,
            worker_init_fn,
            multiprocessing_context,
            generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            **own.get("_stoker_newer", {}),
        )
        if own.pop("_awaits_workers", False):
            serving.impose_workers(self)
        accelerate.watch()
        lightning.drop_wrong_record(self, DataLoader)
        own["in_order"] = in_order  # set here, as torch 2.4 and 2.5 lack the argument
        if extra is not options.DEFAULTS or torch_private.missing():
            options.check_dataset_kind(dataset, self._stoker_options)
        self._find_observer()

    def _find_observer(self) -> None:
        if observation.make_observer is not None and self._stoker_state.metrics.observer is None:
            self._stoker_state.metrics.observer = observation.make_observer(self)

    @lazy_property
    def _stoker_state(self) -> LoaderState:
        state: LoaderState = _engine().short_epochs.loader_state(self)
        return state

    def __len__(self) -> int:
        lightning.meet_loader()
        return super().__len__()

    def _get_iterator(self) -> Any:
        may_be_short = _may_use_short_epochs(self)
        if may_be_short and (short := _engine().short_epochs.start(self)) is not None:
            return short
        options.check_dataset_kind(self.dataset, self._stoker_options)
        if (reason := serving.left_to_torch(self)) is not None:
            serving.report(self, reason)
            return super()._get_iterator()
        if self.num_workers == 0:
            if self.timeout != 0:
                raise AssertionError("timeout needs num_workers > 0")
        else:
            self.check_worker_number_rationality()
            if not self.prefetch_factor:
                raise AssertionError("prefetch_factor must be greater than 0 with workers")
        self._find_observer()
        iterator = _engine().LoaderIterator(self, self._stoker_config(), self._stoker_state)
        self._stoker_state.add_iterator(iterator)
        if may_be_short and not isinstance(self.dataset, IterableDataset):
            _engine().short_epochs.note_usual_start(self.dataset)
        return iterator

    def check_worker_number_rationality(self) -> None:
        is_local = self._stoker_options.executor == "local"  # it counts this machine's cores
        if self.num_workers and is_local and not self._awaits_workers:
            super().check_worker_number_rationality()

    def _stoker_config(self) -> LoaderConfig:
        engine = _engine()
        extra = self._stoker_options
        observer = self._stoker_state.metrics.observer
        batched = self.batch_sampler is not None
        is_iterable = isinstance(self.dataset, IterableDataset)
        auto_workers = isinstance(self.num_workers, options.AutoWorkers)
        if isinstance(self.num_workers, options.AutoWorkers) and self.num_workers.is_stale:
            self.num_workers = options.AutoWorkers.from_cores()
        splits_by_default = auto_workers and not (extra.schedule or is_iterable)
        threads = 1 if is_iterable else extra.threads
        rank = ranks.current()
        spec = FetchSpec(
            dataset=self.dataset,
            collate_fn=self.collate_fn,
            worker_init_fn=self.worker_init_fn,
            batched=batched,
            drop_last=self.drop_last,
            on_error=extra.on_error,
            max_errors=extra.max_errors,
            by_sample=extra.schedule == "sample" or splits_by_default,
            threads=threads,
            cores=cores.available() / max(1, self.num_workers) if threads == "auto" else 1,
            has_peers=rank.total > 1,
            executor=extra.executor,
            worker_hook=None if observer is None else observer.worker_hook or observation.no_hook,
            audit=extra.audit,
            fast_images=extra.fast_images,
            cache=_cache_spec(extra, observer) if extra.cache or observer else None,
        )
        sampler = engine.SamplerInfo(
            self.batch_sampler if batched else self.sampler,
            self.generator,
            batched=batched,
            stream=self.dataset if is_iterable else None,
            baseline=self._stoker_state.checkpointer.baseline,
        )
        config: LoaderConfig = engine.LoaderConfig(
            spec=spec,
            sampler=sampler,
            workers=int(self.num_workers),
            auto_workers=auto_workers,
            persistent=self.persistent_workers and self.num_workers > 0,
            prefetch=self.prefetch_factor or 0,
            in_order=self.in_order,
            timeout=self.timeout,
            multiprocessing_context=self.multiprocessing_context,
            pin_memory=self.pin_memory,
            pin_memory_device=self.pin_memory_device if self.pin_memory else "",
            device=extra.device,
            batch_transform=extra.batch_transform,
            max_restarts=extra.max_restarts,
            stall_warning=extra.stall_warning,
            memory_limit=None if extra.memory_limit is None else int(extra.memory_limit),
            progress=extra.progress,
            ranks=rank,
            uneven_ranks=extra.uneven_ranks,
        )
        return config

    def state_dict(self) -> dict[str, Any]:
        """A checkpoint after the last batch delivered. It loads with torch.load(weights_only=True).

        It is empty for a loader that stoker does not serve.
        """
        if (reason := self._why_not_served()) is not None:
            if self._stoker_state.metrics.start_method != "none":  # frameworks ask before any epoch
                serving.warn_of_no_position(self, reason, is_loading=False)
            return {}
        config = self._stoker_config()
        saved = self._stoker_state.checkpointer.save(config, torch_private.length_told(self))
        marked: dict[str, Any] = _engine().wrapped_state.flag_if_inexact(self, config, saved)
        return marked

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iter() resume from there, and set the RNG states that the loader uses.

        Raises ValueError, and changes nothing, if the state is damaged or does not fit.
        """
        reason = self._why_not_served()
        if reason is None and self._stoker_overrides and state == {}:
            reason = serving.OWN_ITERATOR  # as the run that saved it had seen
        if reason is not None:
            serving.warn_of_no_position(self, reason, is_loading=True, has_one=state != {})
            return
        config = self._stoker_config()
        checkpoint = self._stoker_state.checkpointer.load(
            config, torch_private.length_told(self), state
        )
        _engine().wrapped_state.warn_on_load(self, config, state)
        for iterator in self._stoker_state.iterators():
            iterator.note_loaded_state()
        if config.persistent:
            DataLoader.close(self)
        saved_workers = checkpoint.signature.workers
        if config.auto_workers and saved_workers and not config.spec.by_sample:
            self.num_workers = options.AutoWorkers(saved_workers)

    def _why_not_served(self) -> serving.Reason | None:
        return serving.why_not_served(self)

    def _hand_over(self, rebuilt: DataLoader[Any]) -> None:
        """To a loader that a framework has made from this one, with torch's arguments alone."""
        for name, value in self._stoker_options._asdict().items():
            if _is_ours(type(rebuilt), name):
                vars(rebuilt)[name] = value
        rebuilt._stoker_options = self._stoker_options
        if "dataset" in vars(self) and serving.left_to_torch(self) == serving.EXCLUDED:
            vars(rebuilt)["_stoker_excluded"] = True
            serving.set_workers(rebuilt, self.num_workers)

    def stats(self) -> Stats:
        """A snapshot of what this loader has done."""
        metrics = self._stoker_state.metrics
        if not metrics.batches and (reason := self._why_not_served()) is not None:
            return serving.with_reason(metrics.stats(), self, reason)
        metrics.read_worker_memory(
            [p for each in self._stoker_state.iterators() for p in each._workers]
        )
        return metrics.stats()

    def close(self) -> None:
        """Stop the workers and free the buffers. Batches stay valid, and iter() starts anew."""
        for iterator in self._stoker_state.iterators():
            iterator._shutdown_workers()
        torch_private.forget_iterator(self)
        self._stoker_state.resources.close()
        _engine().stop_idle_thread()

    def __enter__(self: _Loader) -> _Loader:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class _Argument:
    """An attribute of the loader whose value is checked when it is assigned."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, loader: Any, owner: type | None = None) -> Any:
        if loader is None:
            raise AttributeError(self._name)
        try:
            return loader.__dict__[self._name]
        except KeyError:
            return getattr(super(DataLoader, loader), self._name)

    def __set__(self, loader: Any, value: Any) -> None:
        name = self._name
        own = loader.__dict__
        if name == "num_workers" and type(value) is int and not value:
            own[name] = value
            return
        if name == "num_workers" or _is_ours(type(loader), name):
            value = options.resolve(name, value)
            if "_stoker_short_epochs" in own:  # which began with the old value
                _engine().short_epochs.loader_state(loader)
            if name != "num_workers":
                loader._stoker_options = loader._stoker_options._replace(**{name: value})
        own[name] = value

    def __delete__(self, loader: Any) -> None:
        if loader.__dict__.pop(self._name, self) is self:
            raise AttributeError(self._name)


for _name in ("num_workers", *options.Options._fields):
    setattr(DataLoader, _name, _Argument(_name))


@functools.cache
def _engine() -> type[Engine]:
    """Importing stoker leaves the engine's import to the first loader."""
    from stoker.engine.entry import Engine

    return Engine


def _may_use_short_epochs(loader: DataLoader[Any]) -> bool:
    """Whether it has no workers, no argument of stoker's, and nothing that watches it."""
    own = vars(loader)
    return (
        type(loader) is DataLoader
        and own.get("_stoker_options") is options.DEFAULTS
        and not (own["num_workers"] or "_stoker_newer" in own)
        and not (observation.make_observer or serving.exclusions)
    )


def _cache_spec(extra: options.Options, observer: observation.Observer | None) -> Any:
    if not (extra.cache or (observer is not None and observer.measures_cache)):
        return None
    from stoker.cache.host import CacheSpec

    return CacheSpec.of_loader(int(extra.cache or 0), is_remote=extra.executor == "ray")


def _is_ours(kind: type, name: str) -> bool:
    """A subclass that was written for torch may have a `device` or `schedule` of its own."""
    for subclass in kind.__mro__[: kind.__mro__.index(DataLoader)]:
        codes = [getattr(member, "__code__", None) for member in vars(subclass).values()]
        if name in vars(subclass) or any(_assigns(code, name) for code in codes if code):
            return False
    return True


def _assigns(method: types.CodeType, attribute: str) -> bool:
    """Whether a method sets this attribute of its `self`."""
    if attribute not in method.co_names:
        return False
    steps = [step for step in dis.get_instructions(method) if step.opname != "EXTENDED_ARG"]
    for before, step in itertools.pairwise(steps):
        # Newer Pythons load two variables in one instruction.
        loaded = before.argval[-1:] if isinstance(before.argval, tuple) else (before.argval,)
        if (step.opname, step.argval) == ("STORE_ATTR", attribute) and loaded == method.co_varnames[
            :1
        ]:
            return True
    return False
