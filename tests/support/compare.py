"""Exact comparison of batches, and of whole runs with those of torch's loader."""

import dataclasses
import itertools
import random
import struct
from collections.abc import Mapping, Sequence

import numpy as np
import torch

import stoker

LOADERS = (stoker.DataLoader, torch.utils.data.DataLoader)


def _bits(tensor):
    if tensor.is_nested:
        return [(part.shape, _bits(part)) for part in tensor.unbind()]
    if tensor.is_quantized:
        return _bits(tensor.int_repr()), _bits(tensor.dequantize())
    dense = tensor.detach().to_dense()
    packed = torch.empty(dense.shape, dtype=dense.dtype).copy_(dense).reshape(-1)
    return dense.shape, packed.view(torch.uint8).numpy().tobytes() if packed.numel() else b""


def assert_same(got, want, where="batches"):
    """Equal in type, structure, dtype, shape and every bit."""
    assert type(got) is type(want), where
    if isinstance(want, torch.Tensor):
        for name in ("dtype", "layout", "device", "requires_grad"):
            assert getattr(got, name) == getattr(want, name), f"{where}.{name}"
        if _bits(got) != _bits(want):
            raise AssertionError(f"{where}: {got!r} is not {want!r}")
    elif isinstance(want, np.ndarray | np.generic):
        assert (got.dtype, got.shape) == (want.dtype, want.shape), where
        if want.dtype.hasobject:
            assert_same(got.tolist(), want.tolist(), where)
        elif got.tobytes() != want.tobytes():
            raise AssertionError(f"{where}: {got!r} is not {want!r}")
    elif type(want).__module__.startswith("PIL."):
        assert (got.mode, got.getpalette()) == (want.mode, want.getpalette()), where
        assert_same(np.asarray(got), np.asarray(want), where)
    elif dataclasses.is_dataclass(want):
        assert_same(vars(got), vars(want), where)
    elif isinstance(want, Mapping):
        assert list(got) == list(want), where
        for key in want:
            assert_same(got[key], want[key], f"{where}[{key!r}]")
    elif isinstance(want, Sequence) and not isinstance(want, str | bytes | bytearray):
        assert len(got) == len(want), where
        for position, pair in enumerate(zip(got, want, strict=True)):
            assert_same(*pair, f"{where}[{position}]")
    elif isinstance(want, float):
        assert struct.pack("d", got) == struct.pack("d", want), where
    else:
        assert got == want, where


def seed_everything(seed=0):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def generator_states(loader):
    own = loader.generator.get_state() if loader.generator else None
    return hash(random.getstate()), np.random.get_state(), torch.get_rng_state(), own


def record_run(loader, epochs=(None, None), seed=0):
    """The batches and generator states of each epoch. An epoch is its batch limit, or None."""
    seed_everything(seed)
    run = []
    for limit in epochs:
        batches = list(itertools.islice(loader, limit))
        run.append({"batches": batches, "generators": generator_states(loader)})
    return run


def assert_like_torch(dataset, epochs=(None, None), **options):
    """For datasets and options that loading leaves unchanged."""
    got, want = (record_run(cls(dataset, **options), epochs) for cls in LOADERS)
    assert_same(got, want, "epochs")


def assert_scenario_like_torch(scenario):
    """`scenario(loader_class)` returns the same for both loaders, from the same seeds."""
    results = []
    for cls in LOADERS:
        seed_everything()
        results.append(scenario(cls))
    assert_same(*results, "result")


def values(batches):
    """The samples of batches of numbers, as one list."""
    return [value for batch in batches for value in batch.tolist()]
