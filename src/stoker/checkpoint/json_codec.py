"""Values to JSON's types and back. Reading runs no code that the data names.

A dict stands for anything but a scalar or a list, as {tag: contents}. An object of a kind that has
no tag stays as it is, in a list apart.
"""

from __future__ import annotations

import base64
import dataclasses
import enum
import functools
import pathlib
import random
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from stoker.fetch import rng_state

_SCALARS = frozenset({type(None), bool, int, float, str})
_COLLECTIONS = {kind.__name__: kind for kind in (tuple, set, frozenset)}
_MAPPINGS = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, set, dict)}
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()


class Encoder:
    """The encoder of values as JSON, which sets aside what it has no form for."""

    def __init__(self) -> None:
        self.objects: list[Any] = []

    def encode(self, value: Any) -> Any:
        kind = type(value)
        if kind in _SCALARS:
            return value
        if kind is list:
            return self._items(value)
        tag, contents = self._container(value) or self._numeric(value) or self._other(value)
        return {tag: contents}

    def _items(self, values: Any) -> list[Any]:
        if _SCALARS.issuperset(map(type, values)):
            return list(values)
        return list(map(self.encode, values))

    def _pairs(self, mapping: Any) -> list[Any]:
        return [self._items(mapping.keys()), self._items(mapping.values())]

    def _container(self, value: Any) -> tuple[str, Any] | None:
        kind = type(value)
        if kind in _COLLECTIONS.values():
            return kind.__name__, self._items(value)
        if kind in _MAPPINGS.values():
            return kind.__name__, self._pairs(value)
        if kind is defaultdict and value.default_factory in _FACTORIES.values():
            return "defaultdict", [value.default_factory.__name__, *self._pairs(value)]
        if kind is deque:
            return "deque", [self._items(value), value.maxlen]
        if kind is range or kind is slice:
            return kind.__name__, self._items([value.start, value.stop, value.step])
        if kind is bytes or kind is bytearray:
            return kind.__name__, _text(value)
        return None

    def _numeric(self, value: Any) -> tuple[str, Any] | None:
        kind = type(value)
        if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind not in "OV":
            tag = "array" if kind is np.ndarray else "scalar"
            return tag, [value.dtype.str, list(value.shape), _text(value.tobytes())]
        if kind is torch.Tensor and value.is_cpu and value.layout is torch.strided:
            data = value.detach().flatten().clone().view(torch.uint8).numpy().tobytes()
            return "tensor", [str(value.dtype).removeprefix("torch."), [*value.shape], _text(data)]
        if rng_state.is_generator(value) and (name := _generator_kind(value)):
            return "generator", [*name, self.encode(rng_state.get_state(value))]
        return None

    def _other(self, value: Any) -> tuple[str, Any]:
        kind = type(value)
        name = [kind.__module__, kind.__qualname__]
        if isinstance(value, pathlib.PurePath) and kind.__module__.startswith("pathlib"):
            return "path", str(value)
        if _find(*name) is kind:
            if isinstance(value, enum.Enum) and value.name in kind.__members__:
                return "enum", [*name, value.name]
            if isinstance(value, tuple) and hasattr(kind, "_fields"):
                return "namedtuple", [*name, self._items(value)]
            if dataclasses.is_dataclass(kind) and hasattr(value, "__dict__"):
                return "dataclass", [*name, *self._pairs(vars(value))]
        self.objects.append(value)
        return "object", len(self.objects) - 1


def storable(value: Any) -> Any:
    """The value, or None if it holds an object that has no tag."""
    encoder = Encoder()
    encoder.encode(value)
    return None if encoder.objects else value


def _generator_kind(generator: Any) -> tuple[str, str] | None:
    if isinstance(generator, torch.Generator):
        return "torch", str(generator.device)
    if isinstance(generator, random.Random):
        return "random", ""
    bits = getattr(generator, "bit_generator", getattr(generator, "_bit_generator", generator))
    wrapper = next(
        (kind.__name__ for kind in _WRAPPERS.values() if isinstance(generator, kind)), "bits"
    )
    return (wrapper, type(bits).__name__) if type(bits).__name__ in _BIT_GENERATORS else None


_WRAPPERS: dict[str, Any] = {"Generator": np.random.Generator, "RandomState": np.random.RandomState}


def _find(module: str, name: str) -> Any:
    """Only among modules that the program has imported."""
    step = lambda owner, part: getattr(owner, "__dict__", {}).get(part)  # noqa: E731
    return functools.reduce(step, name.split("."), sys.modules.get(module))


def _class(module: str, name: str, fits: Callable[[type], bool]) -> Any:
    kind = _find(module, name)
    if not isinstance(kind, type) or not fits(kind):
        raise ValueError(f"it holds a {module}.{name}, which this program has not imported")
    return kind


def decode(data: Any, objects: list[Any]) -> Any:
    if type(data) is list:
        if _SCALARS.issuperset(map(type, data)):
            return list(data)
        return [decode(item, objects) for item in data]
    if type(data) is not dict:
        return data
    ((tag, contents),) = data.items()
    contents = decode(contents, objects)
    if tag == "object":
        return objects[contents]
    if tag in _COLLECTIONS:
        return _COLLECTIONS[tag](contents)
    if tag in _MAPPINGS:
        return _MAPPINGS[tag](_dict(*contents))
    return _DECODERS[tag](*(contents if type(contents) is list else [contents]))


def _dict(keys: list[Any], values: list[Any]) -> dict[Any, Any]:
    return dict(zip(keys, values, strict=True))


def _array(dtype: str, shape: list[int], text: str) -> Any:
    return np.frombuffer(bytearray(base64.b64decode(text)), np.dtype(dtype)).reshape(shape)


def _tensor(dtype: str, shape: list[int], text: str) -> torch.Tensor:
    kind = vars(torch)[dtype]
    if not isinstance(kind, torch.dtype):
        raise ValueError(f"{dtype!r} is no dtype")
    data = torch.from_numpy(_array("u1", [-1], text)) if text else torch.empty(0, dtype=kind)
    return data.view(kind).reshape(shape)


def _generator(kind: str, detail: str, state: Any) -> Any:
    generator: Any
    if kind == "torch":
        generator = torch.Generator(detail)
    elif kind == "random":
        generator = random.Random()
    else:
        generator = getattr(np.random, _BIT_GENERATORS[_BIT_GENERATORS.index(detail)])()
        generator = generator if kind == "bits" else _WRAPPERS[kind](generator)
    rng_state.set_state(generator, state)
    return generator


def _dataclass(module: str, name: str, keys: list[str], values: list[Any]) -> Any:
    value = object.__new__(_class(module, name, dataclasses.is_dataclass))
    vars(value).update(_dict(keys, values))
    return value


def _namedtuple(module: str, name: str, fields: list[Any]) -> Any:
    return tuple.__new__(_class(module, name, lambda kind: hasattr(kind, "_fields")), fields)


def _enum(module: str, name: str, member: str) -> Any:
    return _class(module, name, lambda kind: issubclass(kind, enum.Enum))[member]


_DECODERS: dict[str, Callable[..., Any]] = {
    "defaultdict": lambda factory, *pairs: defaultdict(_FACTORIES[factory], _dict(*pairs)),
    "deque": deque,
    "range": range,
    "slice": slice,
    "bytes": base64.b64decode,
    "bytearray": lambda text: bytearray(base64.b64decode(text)),
    "array": _array,
    "scalar": lambda *contents: _array(*contents)[()],
    "tensor": _tensor,
    "generator": _generator,
    "path": pathlib.Path,
    "enum": _enum,
    "namedtuple": _namedtuple,
    "dataclass": _dataclass,
}
