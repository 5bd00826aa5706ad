"""Digests by which the samples and the random draws of different workers can be compared."""

from __future__ import annotations

import itertools
import math
import pickle
import random
import re
import sys
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from stoker.errors import show
from stoker.fetch import rng_state
from stoker.inspect import graph
from stoker.scheduling.repeats import SampleDigest

_Path = tuple[tuple[Any, bool], ...]  # each key, and whether it is an attribute's name

_VALUES_HASHED = 1024
_MAX_FIELDS = 32
_MAX_DEPTH = 4
_DRAWS_SEARCHED = (256, 20_000)
_LAST_NUMBER = re.compile(r"(\d{1,15})\D{0,16}$")


def sample_digest(key: Any, sample: Any) -> SampleDigest:
    fields = [_describe(value) for _, value in itertools.islice(_fields(sample), _MAX_FIELDS)]
    hashes, levels = zip(*fields, strict=True) if fields else ((), ())
    return SampleDigest(_describe(key)[0], hashes, levels)


def field_names(sample: Any) -> list[str]:
    paths = (path for path, _ in itertools.islice(_fields(sample), _MAX_FIELDS))
    return [
        "sample" + "".join(f".{key}" if is_name else f"[{show(key)}]" for key, is_name in path)
        for path in paths
    ]


def _fields(value: Any, path: _Path = ()) -> Iterator[tuple[_Path, Any]]:
    """A list is taken apart only if it is the sample itself: others are mostly data."""
    parts: Iterable[tuple[Any, Any]] = ()
    is_object = False
    if len(path) == _MAX_DEPTH or graph.is_atom(value) or _is_array_or_image(value):
        pass
    elif isinstance(value, tuple) or (isinstance(value, list) and not path):
        parts = enumerate(value)
    elif isinstance(value, dict):
        parts = dict.items(value)
    elif not isinstance(value, list):
        parts = graph.attributes(value).items()
        is_object = True
    is_leaf = True
    for key, field in parts:
        is_leaf = False
        yield from _fields(field, (*path, (key, is_object)))
    if is_leaf:
        yield path, value


def _is_array_or_image(value: Any) -> bool:
    image = getattr(sys.modules.get("PIL.Image"), "Image", ())
    return graph.is_a(value, (torch.Tensor, np.ndarray, np.generic)) or graph.is_a(value, image)


def _describe(value: Any, depth: int = _MAX_DEPTH) -> tuple[int, float]:
    """A hash that is the same in any process, and a mean. Large arrays are sampled."""
    if type(value) in (int, float, bool):
        return hash(value) if value == value else 0, float(value) if abs(
            value
        ) < 1e300 else math.nan
    if isinstance(value, torch.Tensor):
        value = _sampled_tensor(value)
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        values = value.flat[:: max(1, value.size // _VALUES_HASHED) | 1]
        with np.errstate(all="ignore"):
            is_real = values.size and values.dtype.kind in "biuf"
            level = float(values.sum(dtype=np.float64)) / values.size if is_real else math.nan
        return zlib.crc32(values.tobytes()), level
    if isinstance(value, str | bytes):
        text = value if len(value) <= 1 << 16 else value[:: len(value) >> 15]
        data = text if isinstance(text, bytes) else ascii(text).encode()
        number = _LAST_NUMBER.search(data[-32:].decode("latin-1"))
        return zlib.crc32(data), float(number[1]) if number else math.nan
    if graph.is_atom(value):
        return zlib.crc32(repr(value).encode()), math.nan
    if graph.is_a(value, getattr(sys.modules.get("PIL.Image"), "Image", ())):
        if (file := getattr(value, "fp", None)) is not None:  # not decoded, and perhaps damaged
            return _describe(getattr(value, "filename", "") or getattr(file, "getvalue", bytes)())
        return _describe(np.frombuffer(value.resize((16, 16), 0).tobytes(), np.uint8))
    if isinstance(value, dict):  # any other mapping may load what it is asked for
        value = dict.values(value)
    elif not isinstance(value, list | tuple):
        value = graph.attributes(value).values()
    parts = [
        _describe(part, depth - 1) for part in itertools.islice(value, _MAX_FIELDS * (depth > 0))
    ]
    levels = [level for _, level in parts if not math.isnan(level)]
    return hash(tuple(part for part, _ in parts)), sum(levels) / len(levels) if levels else math.nan


def _sampled_tensor(tensor: torch.Tensor) -> Any:
    """An array of some of its values. None of a subclass's own code runs."""
    if type(tensor) is not torch.Tensor:
        tensor = torch.Tensor.as_subclass(tensor, torch.Tensor)
    if not tensor.is_cpu or tensor.layout is not torch.strided or tensor.is_nested:
        return None
    try:
        return tensor.numpy(force=True)
    except TypeError:  # numpy lacks its dtype
        return (
            tensor.detach().dequantize().numpy()
            if tensor.is_quantized
            else tensor.detach().float().numpy()
        )


def state_digest(generator: Any) -> int:
    return zlib.crc32(pickle.dumps(rng_state.get_state(generator)))


def draw_digests(start: Any, current: Any) -> set[int]:
    """Of the state it is in, and of the state it began in if it has run on from there unseeded."""
    upcoming = _raw_draws(rng_state.clone(current), 8)[2:6].tobytes()
    ran_on = any(
        upcoming in _raw_draws(rng_state.clone(start), count).tobytes() for count in _DRAWS_SEARCHED
    )
    return {state_digest(current), *([state_digest(start)] if ran_on else [])}


def _raw_draws(generator: Any, count: int) -> np.ndarray[Any, Any]:
    if isinstance(generator, torch.Generator):
        draws = torch.empty(count, dtype=torch.int16, device=generator.device)
        return draws.random_(generator=generator).cpu().numpy()
    if isinstance(generator, random.Random):
        return np.frombuffer(generator.randbytes(4 * count), np.uint32)
    if isinstance(generator, np.random.RandomState):
        return np.frombuffer(generator.bytes(4 * count), np.uint32)
    return np.asarray(getattr(generator, "bit_generator", generator).random_raw(count))
