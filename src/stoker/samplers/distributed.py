"""torch's DistributedSampler, without set_epoch, padded repeats or a list of every index."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch.utils.data

from stoker.samplers.base import LaunchedSampler
from stoker.samplers.permutation import Permutation

MAX_TORCH_ORDER = 1 << 22  # up to here the order is torch's own, which takes 8 bytes an index
_CHUNK = 4096


class DistributedSampler(LaunchedSampler, torch.utils.data.DistributedSampler[int]):
    """A sampler that gives each rank its shard of the dataset. Each pass is the next epoch.

    Args:
        num_replicas: The number of ranks. None: as torch.distributed or the launcher says when
            the sampler is used, and otherwise 1.
        rank: This process's. None: likewise.
        seed: Must be the same on every rank.
        drop_last: Even out the ranks by leaving out a few samples, not by repeating a few.
        exact: Neither: each sample comes once, and some ranks get one fewer. For evaluation.
    """

    def __init__(
        self,
        dataset: Any,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        *,
        exact: bool = False,
    ) -> None:
        if exact and drop_last:
            raise ValueError("exact=True gives every sample, and drop_last=True does not. Choose.")
        if not hasattr(dataset, "__len__"):
            raise TypeError(
                f"DistributedSampler needs len(), which {type(dataset).__name__} lacks."
            )
        self.dataset = dataset
        self.shuffle = shuffle
        self.drop_last = drop_last
        self.exact = exact
        super().__init__(seed, num_replicas, rank)

    def __getattr__(self, name: str) -> int:
        """Not properties, as subclasses of torch's sampler assign these."""
        if name == "num_samples":
            return self._length(self.num_replicas, self.rank)
        if name == "total_size":
            return self._records if self.exact else self.num_samples * self.num_replicas
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    @property
    def _records(self) -> int:
        return len(self.dataset)  # type: ignore[arg-type]

    @property
    def _evens_ranks(self) -> bool:
        return not self.exact

    def _length(self, ranks: int, rank: int) -> int:
        if self.exact:
            return len(range(rank, self._records, ranks))
        return self._records // ranks if self.drop_last else -(-self._records // ranks)

    def _unpadded_length(self, ranks: int, rank: int) -> int:
        return min(self._length(ranks, rank), len(range(rank, self._records, ranks)))

    def _shape(self) -> dict[str, int]:
        flags = {"shuffle": self.shuffle, "drop_last": self.drop_last, "exact": self.exact}
        return {"records": self._records, **{name: bool(flag) for name, flag in flags.items()}}

    def _order(self, seed: int, epoch: int, ranks: int, rank: int, start: int) -> Iterator[int]:
        records = self._records
        stop = self._length(ranks, rank)
        at = self._shuffle(seed, epoch)
        for first in range(start, stop, _CHUNK):
            positions = np.arange(first, min(stop, first + _CHUNK), dtype=np.int64) * ranks + rank
            yield from at(positions % records).tolist()

    def _shuffle(self, seed: int, epoch: int) -> Callable[[Any], Any]:
        if not self.shuffle:
            return np.asarray
        if self._records > MAX_TORCH_ORDER:
            return Permutation(self._records, seed, epoch).at
        generator = torch.Generator().manual_seed(seed + epoch)
        return torch.randperm(self._records, generator=generator, device="cpu").numpy().take
