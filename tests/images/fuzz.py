"""Calls every kernel with random shapes, strides and JPEG bytes, as AVX2 and as portable code.

python -m tests.images.fuzz EXTENSION CASES
"""

import importlib.util
import random
import sys

import numpy as np
from PIL import _imaging

from tests.images import files


def memory(array):
    return array.ctypes.data, array.nbytes


def calls(kernels, rng):
    """Pairs of an output and the call that fills it. No array has a byte to spare."""

    def image(width, height, dtype):
        data = bytearray(rng.randbytes(width * height * np.dtype(dtype).itemsize))
        array = np.frombuffer(data, dtype).reshape(height, width).copy()
        return rng.choice([array, array, array[::-1, ::-1], array.reshape(width, height).T])

    def output(width, height, dtype):
        return np.zeros((max(height + (rng.random() < 0.02), 1), width), dtype)

    dtype = rng.choice([np.uint8, np.uint32, np.uint32])
    width, height, other = (files.side(rng) for _ in range(3))
    source = image(width, height, dtype)

    for vertical in (False, True):
        axis = rng.randint(1, 4), files.side(rng, 600), other
        start = rng.randrange(other)
        count = rng.randint(1, other - start)
        low, high = kernels.support(axis, start, start + count)
        high -= rng.random() < 0.05 and high - low > 1
        part = image(*(width, high - low) if vertical else (high - low, height), dtype)
        out = output(*(width, count) if vertical else (count, height), dtype)
        yield out, (kernels.resample, part, out, vertical, axis, low, start)

    out = output(width, height, rng.choice([np.uint8, np.uint32]))
    yield out, (kernels.convert, source, out, rng.randrange(4))
    out = output(width, height, dtype)
    yield out, (kernels.copy, source, out)
    yield out, (kernels.blend, source, image(width, height, dtype), out, rng.uniform(-3, 3))
    weights = tuple(rng.uniform(-9, 9) for _ in range(9))
    yield out, (kernels.convolve, source, out, weights, rng.uniform(-9, 9), 0)
    yield out, (kernels.add_padding, image(3 * width, height, np.uint8).copy(), out)
    rows = image(3 * width + 5, height, np.uint8).copy()
    step = rows.shape[1] + rng.choice([0, 0, 0, 1, -9, -(10**6)])
    yield out, (kernels.add_padding, rows.reshape(-1)[rng.randrange(7) :], out, step)
    extremes = [0, 1, 1e300, -1e18, float("nan"), float("inf")]
    matrix = tuple(rng.choice([rng.uniform(-2, 2)] * 30 + extremes) for _ in range(6))
    out = output(other, height, np.uint32)
    yield out, (kernels.affine, source, out, matrix, rng.choice([2, 3]), 7)

    channels = 1 if dtype is np.uint8 else 3
    out = output(channels * width, height, np.uint8)
    yield out, (kernels.drop_padding, source, memory(out))
    table = np.arange(256 * channels, dtype=np.float32)
    floats = np.arange(3 * width * height, dtype=np.float32)
    out = output(channels * width, height, np.float32)
    interleaved = rng.random() < 0.5
    yield out, (kernels.look_up, source, memory(table), memory(out), interleaved)
    yield out, (kernels.normalize, memory(floats), memory(out), (1, 2, 3), (3, 5, 7), interleaved)
    yield out, (kernels.deinterleave, memory(floats), memory(out))

    sound = files.jpeg(rng, width, height)
    for data in [sound] + [files.damage(rng, sound) for _ in range(8)]:
        data = np.frombuffer(data, np.uint8).copy()
        kernels.inspect_jpeg(data)
        reduction = rng.choice([1, 1, 1, 2, 4, 8])
        columns, rows = (-(-side // reduction) + (rng.random() < 0.02) for side in (width, height))
        left, top = rng.randrange(columns) // 16 * 16, rng.randrange(rows)
        out = output(rng.randint(1, columns - left), rng.randint(1, rows - top), dtype)
        yield out, (kernels.decode_jpeg, data, out, left, top, reduction, rng.random() < 0.5)


def run(kernels, seeds):
    """Returns how many calls were accepted."""
    assert kernels.bind_libjpeg(_imaging.__file__, True)
    accepted = 0
    for seed in seeds:
        for out, (kernel, *arguments) in calls(kernels, random.Random(seed)):
            results = []
            for avx2 in (False, True):
                kernels.allow_avx2(avx2)
                out[...] = 0
                try:
                    results.append(kernel(*arguments) is not False and out.tobytes())
                except ValueError:
                    results.append(False)
            assert results[0] == results[1], f"{kernel.__name__} differs at seed {seed}"
            accepted += bool(results[0])
    return accepted


if __name__ == "__main__":
    spec = importlib.util.spec_from_file_location("_kernels", sys.argv[1])
    print(run(importlib.util.module_from_spec(spec), range(int(sys.argv[2]))), "calls agreed")
