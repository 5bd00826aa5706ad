"""A hypothesis strategy for nested sample types. It gives recipes, which `build` makes real."""

import collections
import math

import numpy as np
import torch
from hypothesis import strategies as st

Pair = collections.namedtuple("Pair", "left right")

LARGE_BYTES = 300_000
TORCH_DTYPES = [
    *(torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.complex64),
    *(torch.uint8, torch.int16, torch.int64, torch.bool),
]
NUMPY_DTYPES = ["float32", "float16", "complex128", "uint8", "int8", "uint16", "int64", "bool"]
SHAPES = [(), (1,), (5,), (0, 3), (3, 4, 5), "large"]
LAYOUTS = ["contiguous", "transposed", "strided", "offset"]

SCALARS = {
    "int": lambda index: index * 2**33 - 7,
    "float": lambda index: (index / 3, -0.0, math.inf, math.nan)[index % 4],
    "bool": lambda index: index % 3 == 0,
    "str": lambda index: "é" * (index % 4),
    "bytes": lambda index: bytes(index),
    "numpy float": lambda index: np.float32(index / 7),
    "numpy int": lambda index: np.int16(-index),
}
CONTAINERS = {
    "list": list,
    "tuple": tuple,
    "named tuple": lambda parts: Pair(parts[0], parts[-1]),
    "dict": lambda parts: {f"field{-n}": part for n, part in enumerate(parts)},
    "ordered dict": lambda parts: collections.OrderedDict(enumerate(parts)),
}


def _arrays(kind, dtypes):
    shapes = st.sampled_from(SHAPES) | st.just("large")
    return st.tuples(st.just(kind), st.sampled_from(dtypes), shapes, st.sampled_from(LAYOUTS))


recipes = st.recursive(
    _arrays("tensor", TORCH_DTYPES)
    | _arrays("array", NUMPY_DTYPES)
    | st.tuples(st.sampled_from(list(SCALARS))),
    lambda parts: st.tuples(
        st.sampled_from(list(CONTAINERS)), st.lists(parts, min_size=1, max_size=3)
    ),
    max_leaves=4,
)


def build_array(kind, dtype, shape, layout, index):
    if shape == "large":
        itemsize = dtype.itemsize if kind == "tensor" else np.dtype(dtype).itemsize
        shape = (3, 100, LARGE_BYTES // 300 // itemsize)
    count = math.prod(shape)
    pool = np.random.default_rng(index).integers(0, 2 if "bool" in str(dtype) else 99, 2 * count)
    pool = torch.from_numpy(pool).to(dtype) if kind == "tensor" else pool.astype(dtype)
    if layout == "transposed" and len(shape) > 1:
        return pool[:count].reshape(shape[::-1]).swapaxes(0, -1)
    part = {"strided": slice(None, None, 2), "offset": slice(count, None)}.get(layout, slice(count))
    return pool[part].reshape(shape)


def build(recipe, index):
    kind, *details = recipe
    if kind in SCALARS:
        return SCALARS[kind](index)
    if kind in CONTAINERS:
        parts = [build(part, index + 100 * n) for n, part in enumerate(details[0])]
        return CONTAINERS[kind](parts)
    return build_array(kind, *details, index)
