"""Writes the files that rows read: JPEGs, a video and LMDB shards."""

import itertools
import os
import random
from importlib.resources import files
from pathlib import Path

import numpy as np
from PIL import Image

# Photographs in scikit-image's wheel. They are read as files,
# because skimage.data's functions download whatever they do not find.
SOURCES = (
    "astronaut.png",
    "chelsea.png",
    "coffee.png",
    "hubble_deep_field.jpg",
    "ihc.png",
    "motorcycle_left.png",
    "rocket.jpg",
)
WIDTH, HEIGHT = 640, 360  # of the video
_SCENE = 750  # frames


def write_jpegs(folder: Path, count: int, size: tuple[int, int], tiles: int = 1) -> None:
    """Write `count` JPEGs of `size`, each a mosaic of `tiles` x `tiles` random crops.

    A mosaic keeps a large image as detailed as a real one. An enlarged photograph would be
    smooth, and so too cheap to decode.
    """
    photographs = [_read(name) for name in SOURCES]
    rng = random.Random(0)
    width, height = size[0] // tiles, size[1] // tiles
    for number in range(count):
        mosaic = Image.new("RGB", size)
        for column, row in itertools.product(range(tiles), repeat=2):
            tile = _random_crop(rng.choice(photographs), width, height, rng)
            mosaic.paste(tile, (column * width, row * height))
        mosaic.save(folder / f"{number:04}.jpg", quality=92)


def _read(name: str) -> Image.Image:
    with (files("skimage") / "data" / name).open("rb") as file:
        return Image.open(file).convert("RGB")


def _random_crop(image: Image.Image, width: int, height: int, rng: random.Random) -> Image.Image:
    scale = min(image.width / width, image.height / height) * rng.uniform(0.8, 0.99)
    left = rng.uniform(0, image.width - width * scale)
    top = rng.uniform(0, image.height - height * scale)
    return image.resize(
        (width, height), box=(left, top, left + width * scale, top + height * scale)
    )


def write_image_folder(
    folder: Path, distinct: int, count: int, size: tuple[int, int], tiles: int = 1
) -> None:
    """One class of `count` JPEGs, which are hard links to `distinct` files."""
    (folder / "0").mkdir()
    write_jpegs(folder / "0", distinct, size, tiles)
    for number in range(distinct, count):
        os.link(folder / "0" / f"{number % distinct:04}.jpg", folder / "0" / f"{number:04}.jpg")


def write_video(path: Path, gop: int, count: int) -> None:
    """A pan over a photograph, with grain. It is encoded once, and repeated packet by packet."""
    import av

    photo = np.asarray(_read("coffee.png").resize((1200, 800)), np.int16)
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


def write_shards(folder: Path, shards: int, records: int, size: int = 1024) -> None:
    import lmdb

    for number in range(shards):
        with lmdb.open(str(folder / f"{number}"), 1 << 32, sync=False) as shard:  # noqa: SIM117
            with shard.begin(write=True) as transaction:
                for key in range(number * records, (number + 1) * records):
                    transaction.put(b"%08d" % key, bytes(size))
