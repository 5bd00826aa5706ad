"""Takes a batch of any type apart, into what can be compared with no import of the script's."""

from __future__ import annotations

import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from stoker.cli.verify.records import UNREADABLE, Field
from stoker.errors import show

_PLAIN = (type(None), bool, int, float, complex, str, bytes)
_NAMED = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)


def fields_of(value: Any, path: str = "batch", above: tuple[int, ...] = ()) -> Iterator[Field]:
    kind = type(value).__name__
    if type(value) in _PLAIN:
        yield Field(path, kind, value)
    elif isinstance(value, _NAMED):
        yield Field(path, kind, value.__name__)
    elif isinstance(value, torch.Tensor):
        yield from _of_tensor(value, path, kind)
    elif isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        yield Field(path, f"{kind} of {value.dtype}, shape {value.shape}", np.asarray(value))
    elif id(value) in above:
        yield Field(path, f"{kind}, which contains itself")
    else:
        try:
            parts = _parts(value)
        except Exception as error:
            yield Field(path, f"{UNREADABLE} {kind} ({type(error).__name__})")
            return
        yield Field(path, f"{kind} of {len(parts)}")
        for step, part in parts:
            yield from fields_of(part, path + step, (*above, id(value)))


def _of_tensor(tensor: torch.Tensor, path: str, kind: str) -> Iterator[Field]:
    """A subclass's attributes are left out: MONAI's, for one, hold addresses."""
    if tensor.is_nested:
        yield from fields_of(list(tensor.unbind()), path)
        return
    kind = f"{kind} of {tensor.dtype}, shape {tuple(tensor.shape)}"
    if tensor.is_meta:
        yield Field(path, kind)
    elif tensor.layout is not torch.strided:
        entries = tensor.to_sparse().coalesce()
        yield Field(path, f"{kind}, {tensor.layout}")
        yield from fields_of(entries.indices(), f"{path}.indices()")
        yield from fields_of(entries.values(), f"{path}.values()")
    else:
        plain = tensor.dequantize() if tensor.is_quantized else tensor.as_subclass(torch.Tensor)
        try:
            yield Field(path, kind, plain.numpy(force=True))
        except TypeError:  # a dtype that numpy lacks, all of whose values a wider one has
            wider = torch.complex64 if plain.is_complex() else torch.float32
            yield Field(path, kind, plain.to(wider).numpy(force=True))


def _parts(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, Mapping):
        return [(f"[{show(key)}]", item) for key, item in value.items()]
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return [(f".{name}", item) for name, item in zip(value._fields, value, strict=True)]
    if isinstance(value, set | frozenset):
        value = sorted(value, key=repr)
    if isinstance(value, np.ndarray):
        value = list(value.flat)
    if isinstance(value, list | tuple):
        return [(f"[{place}]", item) for place, item in enumerate(value)]
    return _pickled_parts(value)


def _pickled_parts(value: Any) -> list[tuple[str, Any]]:
    """What pickle would save of it, which is what reaches the loop from a worker."""
    if isinstance(value, bytearray | memoryview):
        return [("", np.frombuffer(bytes(value), np.uint8))]
    if isinstance(value, torch.dtype | torch.device):
        return [("", str(value))]
    reduced = value.__reduce_ex__(4)
    if isinstance(reduced, str):
        return [("", reduced)]
    state, items, pairs = (*reduced[2:], None, None, None)[:3]
    parts = [("", one) for one in reduced[1] if not isinstance(one, type)]
    # An object with slots gives two dicts.
    for piece in state if type(state) is tuple else [state]:
        if type(piece) is dict:
            parts += [(f".{name}", item) for name, item in piece.items()]
        elif piece is not None:
            parts.append(("", piece))
    parts += [(f"[{place}]", item) for place, item in enumerate(items or ())]
    return parts + [(f"[{show(key)}]", item) for key, item in pairs or ()]
