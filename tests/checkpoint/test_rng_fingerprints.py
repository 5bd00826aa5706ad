import random

import numpy as np
import pytest

from stoker.compat import rng_memory
from stoker.fetch import rng_state


@pytest.mark.parametrize("raw", [True, False], ids=["raw bytes", "unknown layout"])
@pytest.mark.parametrize(
    ("generator", "draw"),
    [
        (random, random.random),
        (random, lambda: random.gauss(0, 1)),
        (np.random, np.random.rand),
        (np.random, np.random.randn),  # every second one comes from a cache
    ],
)
def test_a_fingerprint_moves_with_each_draw_and_only_then(generator, draw, raw, monkeypatch):
    if not raw:
        monkeypatch.setattr(rng_memory, "PYTHON_IS_READABLE", False)
        monkeypatch.setattr(rng_memory, "NUMPY_IS_READABLE", False)
    for _ in range(4):
        before = rng_state.fingerprint(generator)
        assert rng_state.fingerprint(generator) == before
        draw()
        assert rng_state.fingerprint(generator) != before
