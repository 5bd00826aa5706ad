"""Private memory after an epoch of each reader, on some data and on ten times as much."""

import io
import tarfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from benchmarks.readers.contest import isolated
from benchmarks.readers.images import write_photos
from benchmarks.readers.shards import write_shards
from benchmarks.readers.video import write_video
from stoker.readers import Images, LmdbShards, TarShards, Video


def _write_tars(folder: Path, shards: int) -> None:
    for number in range(shards):
        with tarfile.open(folder / f"{number}.tar", "w") as archive:
            for key in range(1000):
                member = tarfile.TarInfo(f"{number}-{key}.bin")
                member.size = 4096
                archive.addfile(member, io.BytesIO(bytes(member.size)))


def _grown(make_reader: Callable[[], Any]) -> tuple[int, float]:
    def private() -> int:
        info = psutil.Process().memory_info()
        return info.rss - getattr(info, "shared", 0)

    before = private()
    reader = make_reader()
    for index in reader.sampler():
        reader[index]
    return len(reader), (private() - before) / 2**20


def growth(folder: Path, runs: int) -> None:
    cases: dict[str, tuple[Callable[[Path, int], None], Callable[[Path], Any]]] = {
        "Images": (
            lambda root, n: write_photos(root, 16, 1000 * n, (160, 120), tiles=1),
            lambda root: Images(root, 64, "random"),
        ),
        "Video": (lambda root, n: write_video(root / "video.mp4", 30, 750 * n), Video),
        "LmdbShards": (lambda root, n: write_shards(root, 4 * n, 5000), LmdbShards),
        "TarShards": (lambda root, n: _write_tars(root, 4 * n), TarShards),
    }
    print("| Reader | Records | MiB | Records | MiB |\n|---|--:|--:|--:|--:|")
    for name, (write, make_reader) in cases.items():
        cells = []
        for times in (1, 10):
            root = folder / f"{name}{times}"
            root.mkdir()
            isolated(partial(write, root, times))
            records, grown = isolated(partial(_grown, partial(make_reader, root)))
            cells += [f"{records:,}", f"{grown:.1f}"]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
