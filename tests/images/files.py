"""Seeded images and files, sound and damaged. The fuzzer uses these too, so torch stays out."""

import io
from unittest import mock

import cv2
import numpy as np
from PIL import Image, ImageFile


def pixels(rng, width, height):
    """Noise, flat areas or gradients, which stress rounding and clipping in different ways."""
    noise = np.frombuffer(rng.randbytes(width * height * 3), np.uint8).reshape(height, width, 3)
    kind = rng.randrange(4)
    if kind == 0:
        return noise.copy()
    if kind == 1:
        return (noise // 128 * 255).astype(np.uint8)
    coarse = Image.fromarray(noise[: 1 + height // 9, : 1 + width // 9])
    return np.array(coarse.resize((width, height), 0 if kind == 2 else 3))


def side(rng, longest=200):
    return rng.choice([rng.randint(1, 9), rng.randint(10, 70), rng.randint(10, longest)])


@mock.patch.object(ImageFile, "MAXBLOCK", 1 << 22)  # or noise overflows a progressive encode
def jpeg(rng, width, height):
    array = pixels(rng, width, height)
    quality = rng.choice([1, 30, 75, 92, 100])
    if rng.random() < 0.4:  # Pillow writes neither 4:4:0 nor 4:1:1
        options = {
            cv2.IMWRITE_JPEG_QUALITY: quality,
            cv2.IMWRITE_JPEG_SAMPLING_FACTOR: rng.choice([0x11, 0x21, 0x12, 0x22, 0x41]) << 16
            | 0x1111,
            cv2.IMWRITE_JPEG_RST_INTERVAL: rng.choice([0, 0, 1, 3, 20]),
            cv2.IMWRITE_JPEG_OPTIMIZE: rng.randrange(2),
        }
        return cv2.imencode(".jpg", array, [n for pair in options.items() for n in pair])[
            1
        ].tobytes()
    exif = Image.Exif()
    exif[0x0112] = rng.randint(1, 8)
    file = io.BytesIO()
    image = Image.fromarray(array).convert(rng.choice(["RGB"] * 6 + ["L", "L", "CMYK"]))
    image.save(
        file,
        "JPEG",
        quality=quality,
        subsampling=rng.randrange(3),
        progressive=rng.random() < 0.1,
        optimize=quality < 90 and rng.random() < 0.5,
        exif=exif.tobytes() if rng.random() < 0.3 else b"",
    )
    return file.getvalue()


def damage(rng, data):
    data = bytearray(data)
    scan = data.rfind(b"\xff\xda")
    for _ in range(rng.choice([1, 1, 2, 10])):
        at = rng.randrange(rng.choice([2, scan, scan]), max(len(data), scan + 1))
        kind = rng.randrange(8)
        if kind == 0:
            del data[at:]
        elif kind == 1:
            del data[at : at + rng.randint(1, 40)]
        elif kind == 2:
            data[at:at] = bytes([255, rng.choice([0, 255, 0xD0, 0xD1, 0xD9, 0xC4, 0xDA, 0x02])])
        elif kind == 3:
            data[at:at] = rng.randbytes(rng.randint(1, 9))
        elif kind == 4:
            data += rng.randbytes(20)
        else:
            data[at : at + 1] = rng.randbytes(1)
    return bytes(data)


def photo(seed=0, size=(160, 120), **options):
    """A plain JPEG file's bytes."""
    coarse = np.random.RandomState(seed).randint(0, 256, (15, 20, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(coarse).resize(size, 3).save(file, "JPEG", **options)
    return file.getvalue()
