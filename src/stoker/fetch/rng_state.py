"""Seeds the global generators, and records generators so that another process can go on."""

from __future__ import annotations

import copy
import functools
import itertools
import operator
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from stoker.compat import rng_memory

GENERATOR_TYPES = (
    random.Random,
    np.random.Generator,
    np.random.RandomState,
    np.random.BitGenerator,
    torch.Generator,
)
# The modules' functions are methods of these.
_INSTANCES: tuple[Any, ...] = (
    random.getstate.__self__,  # type: ignore[attr-defined]
    np.random.get_state.__self__,  # type: ignore[attr-defined]
    torch.default_generator,
)
_words_without_normal: list[bytes] = []


class _RawPythonState(NamedTuple):
    """A state of Python's generator that is quick to take and to send, unlike 625 integers."""

    memory: bytes
    gauss_next: float | None

    def exported(self) -> tuple[Any, ...]:
        return random.Random.VERSION, rng_memory.python_words(self.memory), self.gauss_next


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


def _global_instance(place: int) -> object:
    return _INSTANCES[place]


def reduce_global(value: object) -> tuple[Any, ...] | None:
    """Pickles what is behind `from random import choice` by name, as nobody would seed a copy."""
    for place in range(3) if is_generator(value) else ():
        if value is _global_instance(place):
            return _global_instance, (place,)
    return None


def is_global(generator: object) -> bool:
    return reduce_global(generator) is not None


def get_state(generator: Any) -> Any:
    """Plain data, which is equal for generators in the same state."""
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if generator is random or isinstance(generator, random.Random):
        return generator.getstate()
    if generator is np.random or isinstance(generator, np.random.RandomState):
        return _freeze(generator.get_state(legacy=False))
    return _freeze(getattr(generator, "bit_generator", generator).state)


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif generator is random or isinstance(generator, random.Random):
        generator.setstate(state.exported() if type(state) is _RawPythonState else state)
    elif generator is np.random or isinstance(generator, np.random.RandomState):
        generator.set_state(_thaw(state))
        _words_without_normal.clear()
    else:
        getattr(generator, "bit_generator", generator).state = _thaw(state)


def _freeze(state: Any) -> Any:
    """numpy's states hold arrays, which do not compare."""
    if isinstance(state, dict):
        return {name: _freeze(part) for name, part in state.items()}
    return (state.dtype.str, state.tobytes()) if isinstance(state, np.ndarray) else state


def _thaw(state: Any) -> Any:
    if isinstance(state, dict):
        return {name: _thaw(part) for name, part in state.items()}
    return np.frombuffer(state[1], state[0]).copy() if isinstance(state, tuple) else state


def clone(generator: Any) -> Any:
    """A plain generator in the same state, whatever a subclass would make of being copied."""
    if isinstance(generator, torch.Generator):
        return torch.Generator(generator.device).set_state(generator.get_state())
    if not isinstance(generator, random.Random):
        return copy.deepcopy(generator)
    twin = random.Random()
    twin.setstate(random.Random.getstate(generator))
    return twin


def portable(states: dict[str, Any]) -> dict[str, Any]:
    """The states of `RngTracker` in the form that a checkpoint stores."""
    return {
        name: state.exported() if type(state) is _RawPythonState else state
        for name, state in states.items()
    }


def set_states(generators: dict[str, Any], states: dict[str, Any]) -> None:
    for name in generators.keys() & states.keys():
        set_state(generators[name], states[name])


def fingerprints(generators: dict[str, Any]) -> dict[str, object]:
    return {name: fingerprint(generator) for name, generator in generators.items()}


def moved(generators: dict[str, Any], since: dict[str, object]) -> set[str]:
    return {
        name
        for name in since.keys() & generators.keys()
        if fingerprint(generators[name]) != since[name]
    }


def get_global_states() -> dict[str, Any]:
    return {name: get_state(generator) for name, generator in global_generators().items()}


def set_global_states(states: dict[str, Any]) -> None:
    for name, generator in global_generators().items():
        set_state(generator, states[name])


def fingerprint(generator: Any) -> object:
    """Changes whenever the generator draws. Raw bytes, where exporting the state is slow."""
    if generator is np.random and rng_memory.NUMPY_IS_READABLE:
        bits = np.random.get_bit_generator()
        if type(bits) is np.random.MT19937:
            words = rng_memory.numpy_bytes(bits)
            # A cached normal is drawn without moving the words, and made by moving them.
            if words not in _words_without_normal:
                if np.random.get_state(legacy=False)["has_gauss"]:
                    return get_state(generator)
                _words_without_normal[:] = [words]
            return words
    if generator is random and rng_memory.PYTHON_IS_READABLE:
        return rng_memory.python_bytes(_INSTANCES[0]), _INSTANCES[0].gauss_next
    return get_state(generator)


def _is_raw_python(generator: Any) -> bool:
    return rng_memory.PYTHON_IS_READABLE and (
        generator is random or type(generator) is random.Random
    )


def _quick_state(generator: Any) -> Any:
    if not _is_raw_python(generator):
        return get_state(generator)
    instance = _INSTANCES[0] if generator is random else generator
    return _RawPythonState(rng_memory.python_bytes(instance), instance.gauss_next)


def _fingerprinter(generator: Any) -> Callable[[], object]:
    """Like `fingerprint`, for one that is asked after every batch, perhaps among hundreds."""
    if _is_raw_python(generator):
        instance = _INSTANCES[0] if generator is random else generator
        head = rng_memory.python_head(instance).tobytes
        return lambda: (head(), instance.gauss_next)
    is_modern = type(generator) is np.random.Generator
    if is_modern and (view := rng_memory.numpy_view(generator.bit_generator)) is not None:
        return view.tobytes
    return functools.partial(fingerprint, generator)


class RngTracker:
    """A watch on the global generators and on the dataset's `own`, which may grow or change."""

    def __init__(self, own: dict[str, Any]) -> None:
        self._own = own
        self._states: dict[str, Any] = {}
        self._watched: dict[str, Any] = {}
        self._fingerprinters: list[Callable[[], object]] = []
        self._fingerprints: list[object] = []

    def generators(self) -> dict[str, Any]:
        return {**global_generators(), **self._own}

    def restore(self, states: dict[str, Any]) -> None:
        set_states(self.generators(), states)

    def moved(self) -> list[str]:
        """The names of those that have moved, or are new, since the last call."""
        if (generators := self.generators()) != self._watched:
            self._watch(generators)
        before = self._fingerprints
        now = self._fingerprints = [take() for take in self._fingerprinters]
        return list(itertools.compress(generators, map(operator.ne, now, before)))

    def _watch(self, generators: dict[str, Any]) -> None:
        pairs = zip(self._fingerprinters, self._fingerprints, strict=True)
        known = dict(zip(self._watched, pairs, strict=True))
        entries = [
            known[name] if self._watched.get(name) is found else (_fingerprinter(found), None)
            for name, found in generators.items()
        ]
        self._watched = generators
        self._fingerprinters = [take for take, _ in entries]
        self._fingerprints = [taken for _, taken in entries]

    def changes(self) -> dict[str, Any]:
        """The states of those that have `moved`."""
        changed = {name: _quick_state(self._watched[name]) for name in self.moved()}
        self._states.update(changed)
        return changed

    def keep_states(self) -> None:
        """Remember every state as it is now, for `rewind`."""
        self._states = {name: _quick_state(found) for name, found in self.generators().items()}

    def rewind(self) -> None:
        """Put back what `changes` or `keep_states` last saw."""
        before = self._fingerprints
        for name in self.moved():
            if name in self._states:
                set_state(self._watched[name], self._states[name])
        if len(before) == len(self._fingerprints):
            self._fingerprints = before
