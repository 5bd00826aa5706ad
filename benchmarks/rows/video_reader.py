"""Frames in order, and random clips, of an H.264 video with B-frames.

Each run is one epoch in a new process, timed from before the loader is built. So it includes
starting the workers, but not indexing the files.
"""

import itertools
import multiprocessing
import random
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import av
import torch

from benchmarks.files import write_video
from benchmarks.harness import Bench, rate, row
from benchmarks.process import isolated
from stoker import DataLoader
from stoker.readers import Video

WORKERS = 2
FRAMES = 6000
BATCH = 64
CLIP = 16


class Opened(torch.utils.data.Dataset):
    """Opens its file once in each worker."""

    def __init__(self, open_file: Callable[[], Any], read: Callable[..., Any], keys: Any) -> None:
        self.open_file, self.read, self.keys, self.file = open_file, read, keys, None

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, index: int) -> Any:
        if self.file is None:
            self.file = self.open_file()
        return self.read(self.file, self.keys[index])

    def rate(self, batch_size: int) -> float:
        loader = torch.utils.data.DataLoader(self, batch_size, num_workers=WORKERS)
        return rate(lambda: loader, len(self))


def _straight(path: Path, count: int) -> float:
    with av.open(path) as container:
        container.streams.video[0].thread_count = 1
        convert = partial(av.video.reformatter.VideoReformatter().reformat, threads=1)
        decoded = itertools.islice(container.decode(video=0), count)
        arrays = (convert(frame, format="rgb24").to_ndarray()[None] for frame in decoded)
        return rate(lambda: arrays, count)


def frames(bench: Bench, gop: int) -> None:
    path = bench.folder / "video.mp4"
    isolated(partial(write_video, path, gop, FRAMES))

    def seek_per_frame() -> float:
        import cv2

        def read(capture: Any, position: int) -> Any:
            capture.set(cv2.CAP_PROP_POS_FRAMES, position)
            return capture.read()[1]

        return Opened(lambda: cv2.VideoCapture(str(path)), read, range(250, 500, 2)).rate(16)

    def side_by_side() -> float:
        """What two cores can give: two decodes that hand nothing over."""
        started = time.perf_counter()
        with ProcessPoolExecutor(WORKERS, multiprocessing.get_context("fork")) as pool:
            list(pool.map(_straight, [path] * WORKERS, [FRAMES // WORKERS] * WORKERS))
        return FRAMES / (time.perf_counter() - started)

    def ours(stretches: bool) -> float:
        video = Video(path)
        options = {"batch_size": BATCH, "num_workers": WORKERS}
        sampler = video.sampler(shuffle=False, **options) if stretches else None
        return rate(lambda: DataLoader(video, sampler=sampler, **options), FRAMES)

    contenders = {
        "cv2, a seek per frame": seek_per_frame,
        "Video, one order": partial(ours, False),
        "PyAV, straight": partial(_straight, path, FRAMES),
        "Video, a stretch each": partial(ours, True),
        "PyAV, two at once": side_by_side,
    }
    pairs = [
        (subject, baseline, target)
        for subject in ("Video, one order", "Video, a stretch each")
        for baseline, target in (("cv2, a seek per frame", 30), ("PyAV, straight", 1.5))
    ]
    pairs.append(("PyAV, two at once", "PyAV, straight", None))
    bench.report_rates(bench.compare_isolated(contenders), "frames/s", pairs)


def clips(bench: Bench, gop: int, count: int) -> None:
    isolated(partial(write_video, bench.folder / "video.mp4", gop, FRAMES))
    path = str(bench.folder / "video.mp4")
    starts = random.Random(0).sample(range(FRAMES - CLIP), count)

    def with_torchcodec() -> float:
        try:
            from torchcodec.decoders import VideoDecoder

            VideoDecoder(path)
        except (OSError, RuntimeError) as error:
            raise ImportError("it cannot load FFmpeg's libraries") from error

        def read(decoder: Any, start: int) -> Any:
            return decoder.get_frames_in_range(start, start + CLIP).data

        return Opened(lambda: VideoDecoder(path, num_ffmpeg_threads=1), read, starts).rate(4)

    def with_decord() -> float:
        import decord

        def read(reader: Any, start: int) -> Any:
            return reader.get_batch(range(start, start + CLIP)).asnumpy()

        return Opened(lambda: decord.VideoReader(path, num_threads=1), read, starts).rate(4)

    def ours(loader: Any) -> float:
        video = Video(path, clip=CLIP)
        return rate(lambda: loader(video, 4, sampler=starts, num_workers=WORKERS), count)

    contenders = {
        "torchcodec": with_torchcodec,
        "Video": partial(ours, DataLoader),
        "decord": with_decord,
        "Video in torch's loader": partial(ours, torch.utils.data.DataLoader),
    }
    peers = ["torchcodec", "decord"]
    rates = bench.compare_isolated(contenders, peers)
    bench.report_rates(rates, "clips/s", [("Video", peer, 1) for peer in peers])


row("frames", "Frames in order, a keyframe every 30")(partial(frames, gop=30))
row("frames-long-gop", "Frames in order, a keyframe every 250")(partial(frames, gop=250))
row("clips", "Random clips, a keyframe every 30")(partial(clips, gop=30, count=128))
row("clips-long-gop", "Random clips, a keyframe every 250")(partial(clips, gop=250, count=48))
