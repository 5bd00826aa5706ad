"""A loader's sampler with its wrappers, and the generators that they may draw from."""

from __future__ import annotations

import contextlib
import operator
import pickle
import re
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import data

from stoker.checkpoint import json_codec
from stoker.checkpoint.copying import copy_of
from stoker.checkpoint.state import RngStates, SamplerStartState
from stoker.fetch import rng_state, stateful
from stoker.samplers import ranks
from stoker.samplers.base import RankSampler
from stoker.samplers.resharding import ShardPlan

_WRAPPED = ("batch_sampler", "_batch_sampler", "sampler", "_sampler")
_RANK_NAMES = (("rank", "num_replicas"), ("rank", "world_size"), ("process_index", "num_processes"))
_EPOCH = re.compile(r"_?(cur(rent)?_)?epoch(_(count|counter|id|idx|index|num))?")
_MAX_DEPTH = 8
_HEAD = 64
_SHUFFLING = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
_TORCHS = (*_SHUFFLING, data.SequentialSampler, data.DistributedSampler, list, tuple, range)
_PLAIN = (data.RandomSampler, data.SequentialSampler)
_TORCH = "<torch>"


def _attributes(value: Any) -> dict[str, Any]:
    """Not through getattr, which wrappers pass on to what they wrap."""
    return getattr(value, "__dict__", {})


def _chain(sampler: Any) -> list[Any]:
    """Innermost first."""
    chain = [sampler]
    while len(chain) < _MAX_DEPTH:
        own = _attributes(chain[0])
        inner = [own.get(name) for name in _WRAPPED]
        inner.append(_attributes(own.get("dataset")).get("_sampler"))  # Lightning's wrapper
        inner += [value for value in own.values() if isinstance(value, data.Sampler)]
        found = next((one for one in inner if hasattr(type(one), "__iter__")), None)
        if found is None:
            break
        chain.insert(0, found)
    return chain


class SamplerInfo:
    """A loader's sampler with its wrappers, and access to all of their state that can be seen."""

    def __init__(
        self, sampler: Any, generator: Any, *, batched: bool, stream: Any, baseline: dict[Any, Any]
    ) -> None:
        """`sampler` is the batch sampler, if there is batching. `stream` is an IterableDataset.

        `baseline` is the loader's, and keeps the sampler's attributes as they were first seen.
        """
        self._baseline = baseline
        self.sampler = sampler
        self.generator = generator
        self.batched = batched
        self.is_iterable = stream is not None
        self.batches_core = batched and type(sampler) is data.BatchSampler
        core = self.core = sampler.sampler if self.batches_core else sampler
        by_key = self.batches_core or not batched
        self.is_plain = by_key and type(core) in _PLAIN
        """It is torch's, and has no state but its generator."""
        if self.is_iterable:
            self.chain = []
            self._counter_owners = [stream]
        elif self.is_plain:
            self.chain = [core, sampler] if self.batches_core else [core]
            self._counter_owners = []
        else:
            self.chain = self._counter_owners = _chain(sampler)
        self.can_reshard = (
            isinstance(core, RankSampler)
            and type(core).__iter__.__module__.startswith("stoker.")
            and (not self.batches_core if core._gives_batches else by_key)
        )
        self.is_replayable = (
            self.is_iterable or self.can_reshard or (by_key and type(core) in _TORCHS)
        )
        """It gives the same order again from the same seeds, however it is interrupted."""

    @property
    def name(self) -> str:
        """The innermost sampler's, whatever the number of ranks."""
        return type(self.chain[0]).__name__.removeprefix("Split") if self.chain else ""

    @property
    def batch_size(self) -> int | None:
        sizes = (_attributes(one).get("batch_size") for one in (self.sampler, *self.chain[::-1]))
        return next((size for size in sizes if type(size) is int), None) if self.batched else None

    @property
    def drop_last(self) -> bool:
        return self.batched and bool(_attributes(self.sampler).get("drop_last"))

    @property
    def batching(self) -> tuple[int | None, bool]:
        return self.batch_size, self.drop_last

    def has_batches_left(self, plan: ShardPlan, delivered: int) -> bool:
        """On any rank."""
        return bool(delivered < self.core._count_batches(plan, self.batching))

    def unsaved_iterators(self) -> list[str]:
        """The attributes in which a sampler with no state_dict reads on from pass to pass."""
        return [
            f"{type(member).__name__}.{name}"
            for member in (() if self.is_replayable else self.chain)
            if not stateful.is_stateful(member)
            for name, value in _attributes(member).items()
            if isinstance(value, Iterator) and value not in self.chain and not _is_used_up(value)
        ]

    def all_keys(self) -> Sequence[Any] | None:
        """Every key that it can give, where that is known and cheap to send."""
        core = self.core
        kind = type(self.core)
        if kind in (data.RandomSampler, data.SequentialSampler):
            return range(len(core.data_source))
        if isinstance(core, RankSampler) and kind.__module__.startswith("stoker."):
            return core._all_indices()
        if kind is data.DistributedSampler:
            return range(len(core.dataset))
        if kind is data.SubsetRandomSampler and isinstance(core.indices, range):
            return core.indices
        return None

    def split(self) -> ranks.Ranks | None:
        """The rank whose share it gives, if it splits by rank."""
        for member in self.chain[::-1]:
            if isinstance(member, RankSampler):
                return ranks.Ranks(member.rank, member.num_replicas)
            for names in _RANK_NAMES:
                own, total = map(_attributes(member).get, names)
                if type(own) is int and type(total) is int:
                    return ranks.Ranks(own, total)
        return None

    def generators(self, *, all_globals: bool = False) -> dict[str, Any]:
        found = rng_state.global_generators()
        if self.is_replayable and not all_globals:
            shuffles = type(self.core) in _SHUFFLING and self.core.generator is None
            found = {_TORCH: found[_TORCH]} if shuffles or self.generator is None else {}
        if self.generator is not None:
            found["generator"] = self.generator
        if self.is_plain:
            own = getattr(self.core, "generator", None)
            if own is not None and own is not self.generator:
                found["sampler 0.generator"] = own
            return found
        for depth, member in enumerate(self.chain):
            for name, value in _attributes(member).items():
                if rng_state.is_generator(value) and value is not self.generator:
                    found[f"sampler {depth}.{name}"] = value
        return found

    def rng_states(self, *, all_globals: bool = False) -> RngStates:
        generators = self.generators(all_globals=all_globals)
        return {name: rng_state.get_state(found) for name, found in generators.items()}

    def set_rng_states(self, rng_states: RngStates) -> None:
        for name, generator in self.generators(all_globals=True).items():
            if name in rng_states:
                rng_state.set_state(generator, rng_states[name])

    def initial_seeds(self) -> dict[str, int]:
        """Equal on ranks that are seeded alike, until the sampler's generators are drawn from."""
        globals_ = rng_state.global_generators()
        return {
            name: _initial_seed(torch.default_generator if name in globals_ else generator)
            for name, generator in self.generators(all_globals=True).items()
        }

    def counters(self) -> dict[tuple[int, str], int]:
        found = {}
        for depth, member in enumerate(self._counter_owners):
            if isinstance(member, RankSampler):
                found[depth, "epoch"] = member._upcoming()[0]
                found[depth, "seed"] = member.seed
                continue
            for name, value in _attributes(member).items():
                if type(value) is int and (
                    _EPOCH.fullmatch(name) or self._changes(depth, name, value)
                ):
                    found[depth, name] = value
        return found

    def _changes(self, depth: int, name: str, now: object) -> bool:
        """Whether a sampler with no state_dict changes this from pass to pass."""
        if self.is_replayable or stateful.is_stateful(self.chain[depth]):
            return False
        if self._baseline.setdefault((depth, name), now) != now:
            self._baseline[depth, name] = None
        return self._baseline[depth, name] is None

    def _shuffled_lists(self) -> dict[tuple[int, str], Any]:
        """Lists that a sampler shuffles in place."""
        found = {}
        for depth, member in enumerate(() if self.is_replayable else self.chain):
            for name, value in _attributes(member).items():
                if type(value) in (list, np.ndarray) and self._changes(depth, name, _head(value)):
                    with contextlib.suppress(Exception):  # it may hold anything
                        if json_codec.storable(value[:_HEAD]) is not None:
                            found[depth, name] = copy_of(value)
        return found

    def set_shuffled_lists(self, shuffled_lists: dict[tuple[int, str], Any]) -> None:
        """Not where the list holds other indices here, as another rank's would."""
        self._shuffled_lists()
        for (depth, name), saved in shuffled_lists.items():
            own: Any = _attributes(self.chain[depth]).get(name) if depth < len(self.chain) else None
            if type(own) is type(saved) and (not len(own) or _contents(own) == _contents(saved)):
                setattr(self.chain[depth], name, copy_of(saved))

    def set_counters(self, counters: dict[tuple[int, str], int]) -> None:
        self.counters()  # for the baseline
        for (depth, name), value in counters.items():
            member = self._counter_owners[depth] if depth < len(self._counter_owners) else None
            if isinstance(member, RankSampler) and name == "epoch":
                member._move_to(value, 0)
            elif name in _attributes(member):
                setattr(member, name, value)

    def start_state(self) -> SamplerStartState:
        if self.is_plain:
            return SamplerStartState({}, {}, self.rng_states(), {})
        state_dicts = {}
        for depth, member in enumerate(() if self.is_replayable else self.chain):
            if not isinstance(member, RankSampler) and stateful.is_stateful(member):
                with contextlib.suppress(Exception):  # many have no state before their first pass
                    state_dicts[depth] = copy_of(stateful.snapshot(member).own)
        return SamplerStartState(
            self.counters(), state_dicts, self.rng_states(), self._shuffled_lists()
        )

    def load_state_dicts(self, state_dicts: dict[int, list[Any]]) -> None:
        for depth, member in enumerate(self.chain):
            stateful.load(member, copy_of(state_dicts.get(depth, [])))


def _is_used_up(iterator: Iterator[Any]) -> bool:
    return getattr(iterator, "gi_frame", True) is None or not operator.length_hint(iterator, 1)


def digest(keys: Any) -> int | None:
    """Equal for equal keys in any process. None if they hold objects or sets."""
    encoder = json_codec.Encoder()
    text = ascii(encoder.encode(keys))
    return None if encoder.objects or "set'" in text else zlib.crc32(text.encode())


def _head(items: Any) -> object:
    """Changes when these are shuffled, or the lists among them."""
    if isinstance(items, np.ndarray):
        return items.flat[:_HEAD].tobytes()
    return [(id(item), type(item) is list and [*map(id, item[:_HEAD])]) for item in items[:_HEAD]]


def _contents(items: Any) -> Counter[str]:
    parts = (item if isinstance(item, list | np.ndarray) else [item] for item in items)
    return Counter(repr(part) for inner in parts for part in inner)


def _initial_seed(generator: Any) -> int:
    if isinstance(generator, torch.Generator):
        return generator.initial_seed()
    return zlib.crc32(pickle.dumps(rng_state.get_state(generator)))
