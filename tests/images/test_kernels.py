"""The extension refuses what does not fit. `make test-images` fuzzes it under the sanitizers."""

import numpy as np
import pytest

from stoker.images import _kernels
from tests.images import files, fuzz

COLOR = np.zeros((9, 12), np.uint32)
GRAY = np.zeros((9, 12), np.uint8)
FLOATS = np.zeros(3 * 9 * 12, np.float32)
MEMORY = fuzz.memory(FLOATS)


@pytest.mark.parametrize(
    ("kernel", "arguments"),
    [
        ("resample", (COLOR, COLOR.copy(), False, (2, 24, 12), 0, 0)),
        ("resample", (COLOR, COLOR.copy(), False, (2, 12, 12), 0, 1)),
        ("resample", (COLOR, COLOR.copy(), False, (0, 12, 12), 0, 0)),
        ("resample", (COLOR, COLOR[1:].copy(), False, (2, 12, 12), 0, 0)),
        ("resample", (COLOR, GRAY, False, (2, 12, 12), 0, 0)),
        ("convert", (COLOR, GRAY, _kernels.RGB_TO_HSV)),
        ("convert", (COLOR, GRAY[1:], _kernels.RGB_TO_GRAY)),
        ("blend", (COLOR, COLOR[1:], COLOR.copy(), 0.5)),
        ("blend", (COLOR, COLOR, COLOR.copy(), float("nan"))),
        ("convolve", (COLOR, COLOR.copy(), (1,) * 9, 0, 0)),
        ("affine", (GRAY, COLOR, (1,) * 6, 2, 0)),
        ("copy", (COLOR, COLOR.copy()[:, ::-1])),
        ("copy", (COLOR[:0], COLOR[:0])),
        ("add_padding", (GRAY, COLOR)),
        ("drop_padding", (COLOR, MEMORY)),
        ("look_up", (COLOR, MEMORY, MEMORY, False)),
        ("normalize", (MEMORY, fuzz.memory(FLOATS[3:]), (0,) * 3, (1,) * 3, False)),
        ("normalize", (MEMORY, MEMORY, (0,) * 2, (1,) * 2, True)),
        ("deinterleave", (MEMORY, (0, FLOATS.nbytes))),
        ("decode_jpeg", (files.photo(), COLOR, -16, 0)),
    ],
)
def test_sizes_are_checked(kernel, arguments):
    with pytest.raises(ValueError):
        getattr(_kernels, kernel)(*arguments)


def test_avx2_and_the_portable_code_agree_on_fuzzed_input():
    assert fuzz.run(_kernels, range(60)) > 500
