"""Unpack each volume once for all workers and epochs, and still crop it at random every time."""

import gzip
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import Dataset

import stoker

SIDE, CROP = 96, 32


class Volumes(Dataset[torch.Tensor]):
    def __init__(self, paths: list[Path]) -> None:
        self.paths = paths

    def __len__(self) -> int:
        return len(self.paths)

    @stoker.cached  # the costly part, which is the same in every epoch
    def load(self, index: int) -> torch.Tensor:
        raw = np.frombuffer(gzip.decompress(self.paths[index].read_bytes()), np.int16)
        volume = torch.from_numpy(raw.astype(np.float32)).reshape(SIDE, SIDE, SIDE)
        return (volume - volume.mean()) / volume.std()

    def __getitem__(self, index: int) -> torch.Tensor:
        x, y, z = torch.randint(SIDE - CROP, (3,)).tolist()
        return self.load(index)[x : x + CROP, y : y + CROP, z : z + CROP].clone()


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{number}.gz") for number in range(8)]
        for number, path in enumerate(paths):
            noise = np.random.default_rng(number).integers(0, 64, SIDE**3, np.int16)
            path.write_bytes(gzip.compress(noise.tobytes(), 1))

        loader = stoker.DataLoader(Volumes(paths), 2, shuffle=True, num_workers=2, cache="64M")
        for epoch in range(3):
            began = time.perf_counter()
            total = sum(batch.sum().item() for batch in loader)
            print(f"epoch {epoch}: {time.perf_counter() - began:.3f} s, crops sum to {total:.1f}")
        print(loader.stats())


if __name__ == "__main__":
    main()
