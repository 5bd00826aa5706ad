"""A loader's sampler with its wrappers, and the generators that they may draw from."""

from __future__ import annotations

import contextlib
import copy
import pickle
import re
import zlib
from collections import Counter
from collections.abc import Sequence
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

_WRAPPED = ("batch_sampler", "_batch_sampler", "sampler", "_sampler")
_RANK_NAMES = (("rank", "num_replicas"), ("rank", "world_size"), ("process_index", "num_processes"))
_EPOCH = re.compile(r"_?(cur(rent)?_)?epoch(_(count|counter|id|idx|index|num))?")
_MAX_DEPTH = 8
_HEAD = 64
_SHUFFLING = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
_TORCHS = (*_SHUFFLING, data.SequentialSampler, data.DistributedSampler, list, tuple, range)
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
    def __init__(
        self, sampler: Any, generator: Any, *, batched: bool, stream: Any, baseline: dict[Any, Any]
    ) -> None:
        """`sampler` is the batch sampler, if there is batching.

        `baseline` is the loader's, and keeps the sampler's attributes as they were first seen.
        """
        is_iterable, self._baseline = stream is not None, baseline
        self.sampler, self.generator = sampler, generator
        self.batched, self.is_iterable = batched, is_iterable
        self.batches_core = batched and type(sampler) is data.BatchSampler
        self.core = sampler.sampler if self.batches_core else sampler
        self.chain = [] if is_iterable else _chain(sampler)
        self._counting = [stream] if is_iterable else self.chain
        by_key = self.batches_core or not batched
        own_order = isinstance(self.core, RankSampler) and (
            type(self.core).__iter__.__module__.startswith("stoker.")
        )
        self.can_deal = by_key and own_order
        # These give the same order again from the same seeds, however they are interrupted.
        self.is_known = is_iterable or self.can_deal or (by_key and type(self.core) in _TORCHS)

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

    def all_keys(self) -> Sequence[Any] | None:
        """Every key that it can give, where that is known and cheap to send."""
        core, kind = self.core, type(self.core)
        if kind in (data.RandomSampler, data.SequentialSampler):
            return range(len(core.data_source))
        if isinstance(core, RankSampler) and kind.__module__.startswith("stoker."):
            return range(core._shape()["records"])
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
        if self.is_known and not all_globals:
            shuffles = type(self.core) in _SHUFFLING and self.core.generator is None
            found = {_TORCH: found[_TORCH]} if shuffles or self.generator is None else {}
        if self.generator is not None:
            found["generator"] = self.generator
        for depth, member in enumerate(self.chain):
            for name, value in _attributes(member).items():
                if rng_state.is_generator(value) and value is not self.generator:
                    found[f"sampler {depth}.{name}"] = value
        return found

    def draws(self, *, all_globals: bool = False) -> RngStates:
        generators = self.generators(all_globals=all_globals)
        return {name: rng_state.get_state(found) for name, found in generators.items()}

    def set_draws(self, draws: RngStates) -> None:
        for name, generator in self.generators(all_globals=True).items():
            if name in draws:
                rng_state.set_state(generator, draws[name])

    def origins(self) -> dict[str, int]:
        """Equal on ranks that are seeded alike, until the sampler's generators are drawn from."""
        globals_ = rng_state.global_generators()
        return {
            name: _origin(torch.default_generator if name in globals_ else generator)
            for name, generator in self.generators(all_globals=True).items()
        }

    def epochs(self) -> dict[tuple[int, str], int]:
        found = {}
        for depth, member in enumerate(self._counting):
            if isinstance(member, RankSampler):
                found[depth, "epoch"], found[depth, "seed"] = member._upcoming()[0], member.seed
                continue
            for name, value in _attributes(member).items():
                if type(value) is int and (
                    _EPOCH.fullmatch(name) or self._moves(depth, name, value)
                ):
                    found[depth, name] = value
        return found

    def _moves(self, depth: int, name: str, now: object) -> bool:
        """Whether a sampler with no state_dict changes this from pass to pass."""
        if self.is_known or stateful.is_stateful(self.chain[depth]):
            return False
        if self._baseline.setdefault((depth, name), now) != now:
            self._baseline[depth, name] = None
        return self._baseline[depth, name] is None

    def _orders(self) -> dict[tuple[int, str], Any]:
        """Lists that a sampler shuffles in place."""
        found = {}
        for depth, member in enumerate(() if self.is_known else self.chain):
            for name, value in _attributes(member).items():
                if type(value) in (list, np.ndarray) and self._moves(depth, name, _head(value)):
                    with contextlib.suppress(Exception):  # it may hold anything
                        if json_codec.storable(value[:_HEAD]) is not None:
                            found[depth, name] = copy_of(value)
        return found

    def set_orders(self, orders: dict[tuple[int, str], Any]) -> None:
        """Not where the list holds other indices here, as another rank's would."""
        self._orders()
        for (depth, name), saved in orders.items():
            own: Any = _attributes(self.chain[depth]).get(name) if depth < len(self.chain) else None
            if type(own) is type(saved) and (not len(own) or _contents(own) == _contents(saved)):
                setattr(self.chain[depth], name, copy.deepcopy(saved))

    def set_epochs(self, epochs: dict[tuple[int, str], int]) -> None:
        self.epochs()  # for the baseline
        for (depth, name), value in epochs.items():
            member = self._counting[depth] if depth < len(self._counting) else None
            if isinstance(member, RankSampler) and name == "epoch":
                member._move_to(value, 0)
            elif name in _attributes(member):
                setattr(member, name, value)

    def opening(self) -> SamplerStartState:
        states = {}
        for depth, member in enumerate(() if self.is_known else self.chain):
            if not isinstance(member, RankSampler) and stateful.is_stateful(member):
                with contextlib.suppress(Exception):  # many have no state before their first pass
                    states[depth] = copy_of(stateful.snapshot(member).own)
        return SamplerStartState(self.epochs(), states, self.draws(), self._orders())

    def load_states(self, states: dict[int, list[Any]]) -> None:
        for depth, member in enumerate(self.chain):
            stateful.load(member, copy.deepcopy(states.get(depth, [])))


def _head(items: Any) -> object:
    """Changes when these are shuffled, or the lists among them."""
    if isinstance(items, np.ndarray):
        return items.flat[:_HEAD].tobytes()
    return [(id(item), type(item) is list and [*map(id, item[:_HEAD])]) for item in items[:_HEAD]]


def _contents(items: Any) -> Counter[str]:
    parts = (item if isinstance(item, list | np.ndarray) else [item] for item in items)
    return Counter(repr(part) for inner in parts for part in inner)


def _origin(generator: Any) -> int:
    if isinstance(generator, torch.Generator):
        return generator.initial_seed()
    return zlib.crc32(pickle.dumps(rng_state.get_state(generator)))
