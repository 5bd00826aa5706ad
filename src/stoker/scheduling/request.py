"""The indices of one batch, on their way from the sampler to whoever loads them."""

from __future__ import annotations

import random
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple


class BatchRequest(NamedTuple):
    """One batch to load, or a part of one.

    A position counts through the keys. Each further round of that length stands for another
    attempt to fill the same rows, with spare keys.
    """

    keys: Sequence[Any]  # without batching, the one key
    offset: int  # of its first sample in the epoch
    seed: int  # the epoch's, with the rank in it
    number: int = 0  # of the batch, in the sampler's order
    spares: Sequence[Any] = ()  # keys that may stand in for bad samples
    skip_positions: Mapping[int, Any] | None = None  # that kill a worker, each with its Failure
    one_by_one: bool = False  # look for the sample that kills a worker
    part: range | None = None  # load these positions, and leave the collating to another
    gathered: Sequence[Any] = ()  # packed parts to collate

    def key_at(self, position: int) -> Any:
        if position < len(self.keys):
            return self.keys[position]
        draw = random.Random(f"{self.seed}/{self.offset}/{position}")
        return self.spares[draw.randrange(len(self.spares))]
