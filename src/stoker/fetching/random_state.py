"""Seeds the global generators, and records generators so that another process can go on."""

from __future__ import annotations

import ctypes
import pickle
import random
from typing import Any

import numpy as np
import torch

GENERATOR_TYPES = (
    random.Random,
    np.random.Generator,
    np.random.RandomState,
    np.random.BitGenerator,
    torch.Generator,
)
_MT19937_BYTES = 625 * 4


def draw_base_seed(generator: torch.Generator | None) -> int:
    return int(torch.empty((), dtype=torch.int64).random_(generator=generator).item())


def seed_worker(base_seed: int, worker: int) -> None:
    """The seeds that torch gives a worker."""
    random.seed(base_seed + worker)
    torch.manual_seed(base_seed + worker)
    entropy = [worker, base_seed & 0xFFFFFFFF, base_seed >> 32, 0]
    np.random.seed(np.random.SeedSequence(entropy).generate_state(4))


def global_generators() -> dict[str, Any]:
    """Each is a generator, or a module with a generator's functions."""
    return {"<random>": random, "<numpy>": np.random, "<torch>": torch.default_generator}


def is_generator(value: object) -> bool:
    kind = type(value)
    return issubclass(kind, GENERATOR_TYPES) and not issubclass(kind, random.SystemRandom)


def is_global(generator: object) -> bool:
    behind_modules = vars(random)["_inst"], vars(np.random.mtrand)["_rand"]
    return any(generator is other for other in (*behind_modules, torch.default_generator))


def get_state(generator: Any) -> Any:
    """Plain data, which is equal for generators in the same state."""
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if generator is random or isinstance(generator, random.Random):
        return generator.getstate()
    if generator is np.random or isinstance(generator, np.random.RandomState):
        return pickle.dumps(generator.get_state(legacy=False))
    return pickle.dumps(getattr(generator, "bit_generator", generator).state)


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif generator is random or isinstance(generator, random.Random):
        generator.setstate(state)
    elif generator is np.random or isinstance(generator, np.random.RandomState):
        generator.set_state(pickle.loads(state))
    else:
        getattr(generator, "bit_generator", generator).state = pickle.loads(state)


def get_global_states() -> dict[str, Any]:
    return {name: get_state(generator) for name, generator in global_generators().items()}


def set_global_states(states: dict[str, Any]) -> None:
    for name, generator in global_generators().items():
        set_state(generator, states[name])


class Recorder:
    """Reports the generators that have moved since it was last asked."""

    def __init__(self, own: dict[str, Any]) -> None:
        self._own = own  # the dataset's, which may grow
        self._states: dict[str, Any] = {}
        self._numpy_words: bytes | None = None

    def restore(self, states: dict[str, Any]) -> None:
        for name, generator in {**global_generators(), **self._own}.items():
            if name in states:
                set_state(generator, states[name])

    def changes(self) -> dict[str, Any]:
        changed = {}
        for name, generator in {**global_generators(), **self._own}.items():
            if generator is np.random and self._numpy_stood_still():
                continue
            state = get_state(generator)
            if state != self._states.get(name):
                changed[name] = self._states[name] = state
            if generator is np.random and pickle.loads(state)["has_gauss"]:
                self._numpy_words = None  # the cached normal can be drawn without moving the words
        return changed

    def _numpy_stood_still(self) -> bool:
        """numpy takes 80 us to export this state, so first compare its raw words."""
        bits = np.random.get_bit_generator()
        if type(bits) is not np.random.MT19937:
            return False
        before = self._numpy_words
        self._numpy_words = ctypes.string_at(bits.ctypes.state_address, _MT19937_BYTES)
        return before == self._numpy_words
