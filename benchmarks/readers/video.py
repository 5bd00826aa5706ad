"""Frames in order, and random clips, of an H.264 video with B-frames."""

import itertools
import multiprocessing
import random
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
from PIL import Image

from benchmarks.readers.contest import WORKERS, compare, compete, isolated, rate
from stoker import DataLoader
from stoker.readers import Video

WIDTH, HEIGHT = 640, 360
FRAMES = 6000
BATCH = 64
CLIP = 16
_SCENE = 750


def write_video(path: Path, gop: int, count: int = FRAMES) -> None:
    """A pan over a photograph, with grain. It is encoded once, and repeated packet by packet."""
    with (files("skimage") / "data" / "coffee.png").open("rb") as file:
        photo = np.asarray(Image.open(file).convert("RGB").resize((1200, 800)), np.int16)
    grain = np.random.default_rng(0).integers(-3, 4, (HEIGHT + 64, WIDTH + 64, 1), np.int16)
    scene = path.with_name("scene.mp4")
    with av.open(scene, "w") as container:
        settings = {"preset": "veryfast", "x264-params": f"keyint={gop}:scenecut=0"}
        stream = container.add_stream("libx264", 25, settings, width=WIDTH, height=HEIGHT)
        for number in range(_SCENE):
            x, y = int(280 + 270 * np.sin(number / 60)), int(220 + 200 * np.cos(number / 90))
            pixels = photo[y:, x:][:HEIGHT, :WIDTH]
            pixels = pixels + grain[number * 7 % 64 :, number * 13 % 64 :][:HEIGHT, :WIDTH]
            frame = av.VideoFrame.from_ndarray(pixels.clip(0, 255).astype(np.uint8))
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    with av.open(path, "w") as container:
        for turn in range(count // _SCENE):
            with av.open(scene) as source:
                if not turn:
                    stream = container.add_stream_from_template(source.streams.video[0])
                for packet in source.demux(video=0):
                    if packet.size:
                        shift = int(turn * _SCENE / 25 / packet.time_base)
                        packet.pts, packet.dts = packet.pts + shift, packet.dts + shift
                        packet.stream = stream
                        container.mux(packet)
    scene.unlink()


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


def frames(folder: Path, runs: int, gop: int = 30) -> None:
    path = folder / "video.mp4"
    isolated(partial(write_video, path, gop))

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
    rates = compete(contenders, runs, "Frames/s")
    for subject, (baseline, target) in itertools.product(
        ("Video, one order", "Video, a stretch each"),
        (("cv2, a seek per frame", 30), ("PyAV, straight", 1.5)),
    ):
        compare(rates, subject, baseline, target)
    compare(rates, "PyAV, two at once", "PyAV, straight")


def frames_long_gop(folder: Path, runs: int) -> None:
    frames(folder, runs, gop=250)


def clips_long_gop(folder: Path, runs: int) -> None:
    clips(folder, runs, gop=250, count=48)


def clips(folder: Path, runs: int, gop: int = 30, count: int = 128) -> None:
    isolated(partial(write_video, folder / "video.mp4", gop))
    path = str(folder / "video.mp4")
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
    rates = compete(contenders, runs, "Clips/s")
    compare(rates, "Video", "torchcodec", 1)
    compare(rates, "Video", "decord", 1)
