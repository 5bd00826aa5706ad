"""The large lists, dicts and sets that a dataset reaches, for reports on memory."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

import numpy as np
import torch

from stoker.fetch.spec import FetchSpec
from stoker.inspect import discovery, graph

MAX_LISTED = 16
_MAX_DEPTH = 3


class Container(NamedTuple):
    """One of them, with estimates from a few of its items."""

    path: str
    length: int
    bytes: int
    object_bytes: int  # without arrays' data, which reading does not copy in a fork


def largest(spec: FetchSpec, *, loads_here: bool) -> list[Container]:
    found = []
    for node in discovery.walk(spec, loads_here=loads_here, whole=True):
        with graph.best_effort():
            if graph.is_a(node.value, graph.CONTAINERS):
                found.append(Container(node.path, graph.size(node.value), *_measure(node.value)))
            for name, value in graph.attributes(node.value).items():
                if type(value) is np.ndarray and value.dtype == object and value.size:
                    each = _measure(value.flat[0])
                    sizes = (value.size * size for size in each)
                    found.append(Container(f"{node.path}.{name}", value.size, *sizes))
    found.sort(key=lambda one: (-one.bytes, -one.length))
    return found[:MAX_LISTED]


def _measure(value: Any, depth: int = _MAX_DEPTH) -> tuple[int, int]:
    """Its bytes with, and without, the data of arrays."""
    own = object.__sizeof__(value)
    if graph.is_a(value, (np.ndarray, torch.Tensor)):
        return own + value.nbytes, own
    if graph.package_of(type(value)) == "PIL" and hasattr(value, "size"):
        return own + 4 * value.size[0] * value.size[1], own
    if graph.is_a(value, (str, bytes, bytearray)):
        own = sys.getsizeof(value)
        return own, min(own, 4096)  # its count of references lies in its first page
    if graph.is_a(value, graph.CONTAINERS):
        items = [item for _, item in graph.probe(value)]
        count = graph.size(value)
        own += 8 * count
    else:
        items = list(graph.attributes(value).values())
        count = len(items)
    if not (depth and items):
        return own, own
    sizes = [_measure(item, depth - 1) for item in items[:16]]
    whole, objects = (
        own + count * sum(column) // len(sizes) for column in zip(*sizes, strict=True)
    )
    return whole, objects
