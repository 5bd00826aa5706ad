"""Gives each sample its own random streams."""

from __future__ import annotations

import functools
import random
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from stoker.fetch import rng_state
from stoker.scheduling import seeds
from stoker.scheduling.request import BatchRequest
from stoker.system.throttle import cost_clock

Reseed = Callable[[int], object]

_SAMPLES_WATCHED = 32
_CHEAP_SAMPLE = 500e-6  # CPU seconds; for anything slower, seeding adds under 5%
_WORD = 0xFFFFFFFF


class SampleRng:
    """What stoker.rng() returns: made at the first call for a sample, and kept for its others."""

    def __init__(self, identify: Callable[[], tuple[int, ...]]) -> None:
        self._identify = identify
        self._made: tuple[tuple[int, ...], np.random.Generator] | None = None

    def __call__(self) -> np.random.Generator:
        identity = self._identify()
        if self._made is None or self._made[0] != identity:
            self._made = identity, np.random.default_rng(identity)
        return self._made[1]


def identify_sample(request: BatchRequest, position: int) -> tuple[int, ...]:
    attempt, row = divmod(position, len(request.keys))
    return seeds.sample_number(request.offset + row), attempt, request.seed


def _reseeder(name: str, generator: Any) -> Reseed:
    """The tag keeps apart generators of one algorithm, which one seed would make draw alike."""
    tag = zlib.crc32(name.encode())
    if isinstance(generator, torch.Generator):
        return lambda seed: generator.manual_seed((seed ^ tag) & (1 << 63) - 1)
    if generator is random or isinstance(generator, random.Random):
        return lambda seed: generator.seed(seed << 32 | tag)
    if generator is np.random or isinstance(generator, np.random.RandomState):
        return lambda seed: generator.seed((tag, seed & _WORD, seed >> 32 & _WORD, seed >> 64))
    if rng_state.is_generator(generator):
        return functools.partial(_reseed_bits, getattr(generator, "bit_generator", generator), tag)
    return lambda seed: generator.set_random_seed(seed << 32 | tag)  # albumentations


def _reseed_bits(bits: Any, tag: int, seed: int) -> None:
    bits.state = type(bits)(seed << 32 | tag).state


class Seeder:
    """What seeds the global generators and the dataset's own for each sample.

    That takes some 25 us, ten times what a row in memory does. So if the first samples are cheap
    and never draw from a generator, it is left unseeded, and `went_unseeded` tells afterwards if
    it was drawn from after all. Those samples must then be loaded again.
    """

    def __init__(
        self, own: dict[str, Any], look_again: Callable[[], dict[str, Any]], *, may_skip: bool
    ) -> None:
        """`look_again` finds the dataset's generators anew, as its first sample may make one."""
        self._look_again: Callable[[], dict[str, Any]] | None = look_again
        self._generators = {**rng_state.global_generators(), **own}
        self._all = {name: _reseeder(name, found) for name, found in self._generators.items()}
        self._active = list(self._all.values())
        watchable = [name for name, found in self._generators.items() if _can_watch(found)]
        self._unused = set(watchable if may_skip else ())
        self._to_watch = _SAMPLES_WATCHED if may_skip else 0
        self._fingerprints: dict[str, object] = {}
        self._durations: list[float] = []
        self._sample_began = 0.0

    @property
    def is_idle(self) -> bool:
        return not self._active

    def seed_all(self, seed: int) -> None:
        self._fingerprints = {}
        for reseed in self._all.values():
            reseed(seed)

    def begin_run(self) -> None:
        self._fingerprints = {} if self._to_watch else self._take_fingerprints()

    def before_sample(self, seed: int) -> None:
        for reseed in self._active:
            reseed(seed)
        if self._to_watch:
            self._fingerprints = self._take_fingerprints()
            self._sample_began = cost_clock()

    def after_sample(self) -> None:
        if self._to_watch:
            self._durations.append(cost_clock() - self._sample_began)
            self._unused -= self._moved()
            self._to_watch -= 1
            if not self._to_watch:
                if sorted(self._durations)[len(self._durations) // 2] > _CHEAP_SAMPLE:
                    self._unused.clear()
                self._choose()
                self._fingerprints = self._take_fingerprints()

    def went_unseeded(self) -> bool:
        look_again = self._look_again
        self._look_again = None
        late = {n: g for n, g in (look_again or dict)().items() if n not in self._generators}
        self._generators.update(late)
        self._all.update({name: _reseeder(name, found) for name, found in late.items()})
        moved = set() if self._to_watch else self._moved()
        self._unused -= moved
        if late or moved:
            self._choose()
        return bool(late or moved)

    def _choose(self) -> None:
        skipped = () if self._to_watch else self._unused
        self._active = [reseed for name, reseed in self._all.items() if name not in skipped]

    def _take_fingerprints(self) -> dict[str, object]:
        return {name: rng_state.fingerprint(self._generators[name]) for name in self._unused}

    def _moved(self) -> set[str]:
        fingerprints = self._fingerprints.items()
        return {
            name
            for name, fingerprint in fingerprints
            if fingerprint != rng_state.fingerprint(self._generators[name])
        }


def _can_watch(generator: Any) -> bool:
    return generator is random or generator is np.random or rng_state.is_generator(generator)
