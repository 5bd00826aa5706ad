"""The command line."""

import argparse
import os
import tempfile
from pathlib import Path

from benchmarks import report
from benchmarks.arguments import parse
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
    arguments = parse(parser, BENCHMARKS, runs=3)
    print(report.setting())
    for name in arguments.names:
        print(f"\n## {name}\n", flush=True)
        with tempfile.TemporaryDirectory(prefix="stoker-benchmark-") as temporary:
            os.environ["STOKER_CACHE_DIR"] = os.path.join(temporary, "cache")
            folder = Path(temporary, "data")
            folder.mkdir()
            BENCHMARKS[name](folder, arguments.runs)


if __name__ == "__main__":
    main()
