"""A shuffle of any length that is computed position by position, and so takes no memory."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

_ROUNDS = 6
_ODD = np.uint64(0x94D049BB133111EB)


class Permutation:
    """A Feistel network over the next power of four. Values past the end go through it again."""

    def __init__(self, length: int, seed: int, epoch: int) -> None:
        self._length = np.uint64(length)
        self._half = np.uint64((max(length - 1, 1).bit_length() + 1) // 2)
        self._keys = np.random.SeedSequence([seed % 2**64, epoch]).generate_state(
            _ROUNDS, np.uint64
        )

    def at(
        self, positions: NDArray[np.int64], variants: NDArray[np.uint64] | None = None
    ) -> NDArray[np.uint64]:
        """Each number in `variants` chooses another permutation for the position beside it."""
        tweaks = np.zeros(len(positions), np.uint64) if variants is None else variants * _ODD
        values = self._scramble(positions.astype(np.uint64), tweaks)
        outside = np.flatnonzero(values >= self._length)
        while outside.size:
            values[outside] = self._scramble(values[outside], tweaks[outside])
            outside = outside[values[outside] >= self._length]
        return values

    def _scramble(
        self, values: NDArray[np.uint64], tweaks: NDArray[np.uint64]
    ) -> NDArray[np.uint64]:
        half = self._half
        left = values >> half
        right = values & np.uint64((1 << int(half)) - 1)
        for key in self._keys:
            mixed = (right + key + tweaks) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ mixed >> np.uint64(29)) * np.uint64(0xBF58476D1CE4E5B9)
            left, right = right, left ^ mixed >> (np.uint64(64) - half)
        return np.asarray(left << half | right)
