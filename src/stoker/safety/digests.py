"""Short marks by which the samples and the random draws of different workers can be compared."""

from __future__ import annotations

import itertools
import pickle
import random
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from stoker.compat.plain_tensors import is_plain
from stoker.fetch import rng_state
from stoker.inspect import graph

_VALUES_HASHED = 1024
_MAX_PARTS = 32
_DRAWS_SEARCHED = 20_000


def field_digests(sample: Any) -> Iterator[int]:
    is_record = isinstance(sample, Mapping | list | tuple)
    fields = sample.values() if isinstance(sample, Mapping) else sample if is_record else [sample]
    return map(digest, itertools.islice(fields, _MAX_PARTS))


def digest(value: Any, running: int = 0, depth: int = 4) -> int:
    """Equal for equal samples in any process. Large arrays are sampled."""
    if is_plain(value):
        flat = value.reshape(-1)
        value = flat[:: max(1, len(flat) // _VALUES_HASHED)].clone().view(torch.uint8).numpy()
        return zlib.crc32(value, running)
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        step = max(1, value.size // _VALUES_HASHED)
        return zlib.crc32(value.flat[::step].tobytes(), running)
    if isinstance(value, str | bytes):
        text = value if len(value) <= 1 << 16 else value[:: len(value) >> 15]
        return zlib.crc32(text if isinstance(text, bytes) else ascii(text).encode(), running)
    if graph.is_atom(value):
        return zlib.crc32(repr(value).encode(), running)
    if hasattr(value, "getdata") and hasattr(value, "resize"):  # a Pillow image
        return zlib.crc32(value.resize((16, 16), 0).tobytes(), running)
    if isinstance(value, Mapping):
        value = value.values()
    elif not isinstance(value, list | tuple):
        value = graph.attributes(value).values()
    for part in itertools.islice(value, _MAX_PARTS if depth else 0):
        running = digest(part, running, depth - 1)
    return running


def state_mark(generator: Any) -> int:
    return zlib.crc32(pickle.dumps(rng_state.get_state(generator)))


def stream_marks(start: Any, current: Any) -> set[int]:
    """The state it is in, and the state it began in if it has run on from there unseeded."""
    upcoming = _raw_draws(rng_state.clone(current), 8)[2:6]
    ran_on = upcoming.tobytes() in _raw_draws(rng_state.clone(start), _DRAWS_SEARCHED).tobytes()
    return {state_mark(current), *([state_mark(start)] if ran_on else [])}


def _raw_draws(generator: Any, count: int) -> np.ndarray[Any, Any]:
    if isinstance(generator, torch.Generator):
        draws = torch.empty(count, dtype=torch.int16, device=generator.device)
        return draws.random_(generator=generator).cpu().numpy()
    if isinstance(generator, random.Random):
        return np.frombuffer(generator.randbytes(4 * count), np.uint32)
    if isinstance(generator, np.random.RandomState):
        return np.frombuffer(generator.bytes(4 * count), np.uint32)
    return np.asarray(getattr(generator, "bit_generator", generator).random_raw(count))
