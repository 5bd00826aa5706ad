"""JPEG files cut from the photographs in scikit-image's wheel."""

import itertools
import random
from importlib.resources import files
from pathlib import Path

from PIL import Image

# Read as files, because skimage.data's functions download whatever they do not find.
SOURCES = (
    "astronaut.png",
    "chelsea.png",
    "coffee.png",
    "hubble_deep_field.jpg",
    "ihc.png",
    "motorcycle_left.png",
    "rocket.jpg",
)


def write_jpegs(folder: Path, count: int, size: tuple[int, int], tiles: int = 1) -> None:
    """Write `count` JPEGs of `size`, each a mosaic of `tiles` x `tiles` random crops.

    A mosaic keeps a large image as detailed as a real one. An enlarged photograph would be
    smooth, and so too cheap to decode.
    """
    photographs = [_read(name) for name in SOURCES]
    draws = random.Random(0)
    width, height = size[0] // tiles, size[1] // tiles
    for number in range(count):
        mosaic = Image.new("RGB", size)
        for column, row in itertools.product(range(tiles), repeat=2):
            tile = _random_crop(draws.choice(photographs), width, height, draws)
            mosaic.paste(tile, (column * width, row * height))
        mosaic.save(folder / f"{number:04}.jpg", quality=92)


def _read(name: str) -> Image.Image:
    with (files("skimage") / "data" / name).open("rb") as file:
        return Image.open(file).convert("RGB")


def _random_crop(image: Image.Image, width: int, height: int, draws: random.Random) -> Image.Image:
    scale = min(image.width / width, image.height / height) * draws.uniform(0.8, 0.99)
    left = draws.uniform(0, image.width - width * scale)
    top = draws.uniform(0, image.height - height * scale)
    return image.resize(
        (width, height), box=(left, top, left + width * scale, top + height * scale)
    )
