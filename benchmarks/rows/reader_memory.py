"""Private memory after an epoch of each reader, on some data and on ten times as much."""

import io
import tarfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from benchmarks.files import write_image_folder, write_shards, write_video
from benchmarks.harness import Bench, row
from benchmarks.process import isolated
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


def growth(write: Callable[[Path, int], None], make_reader: Any, bench: Bench) -> None:
    for times in (1, 10):
        root = bench.folder / str(times)
        root.mkdir()
        isolated(partial(write, root, times))
        records, grown = isolated(partial(_grown, partial(make_reader, root)))
        bench.report(f"MiB added by {records:,} records", [grown])


for name, write, make_reader in [
    (
        "images",
        lambda root, n: write_image_folder(root, 16, 1000 * n, (160, 120)),
        lambda root: Images(root, 64, "random"),
    ),
    ("video", lambda root, n: write_video(root / "video.mp4", 30, 750 * n), Video),
    ("lmdb", lambda root, n: write_shards(root, 4 * n, 5000), LmdbShards),
    ("tar", lambda root, n: _write_tars(root, 4 * n), TarShards),
]:
    row(name, f"Private memory of the {name} reader")(partial(growth, write, make_reader))
