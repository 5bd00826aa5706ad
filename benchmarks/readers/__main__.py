"""The command line."""

import argparse
import os
import tempfile
from pathlib import Path

from benchmarks import report
from benchmarks.readers import images, memory, shards, video

BENCHMARKS = {
    "photos": images.photos,
    "large-photos": images.large_photos,
    "gpu-photos": images.gpu_photos,
    "frames": video.frames,
    "frames-long-gop": video.frames_long_gop,
    "clips": video.clips,
    "clips-long-gop": video.clips_long_gop,
    "slow-shards": shards.slow_shards,
    "slow-records": shards.slow_records,
    "memory": memory.growth,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.readers", description="Measure the readers and print Markdown."
    )
    parser.add_argument("names", nargs="*", help=f"{', '.join(BENCHMARKS)} (default: all)")
    parser.add_argument("--runs", type=int, default=3, help="runs per contender (default: 3)")
    arguments = parser.parse_args()
    for name in arguments.names:
        if name not in BENCHMARKS:
            parser.error(f"no benchmark is called {name!r}: choose from {', '.join(BENCHMARKS)}")
    if arguments.runs < 1:
        parser.error("--runs must be at least 1")
    print(report.setting())
    for name in dict.fromkeys(arguments.names or BENCHMARKS):
        print(f"\n## {name}\n", flush=True)
        with tempfile.TemporaryDirectory(prefix="stoker-benchmark-") as temporary:
            os.environ["STOKER_CACHE_DIR"] = os.path.join(temporary, "cache")
            folder = Path(temporary, "data")
            folder.mkdir()
            BENCHMARKS[name](folder, arguments.runs)


if __name__ == "__main__":
    main()
