"""Random chains of Pillow's and torchvision's operations, and all that can be seen of a run."""

import io
import pickle
import random
import warnings
import zlib

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageOps
from torchvision import transforms as v1
from torchvision.transforms import v2

from tests.images import files


def source(rng):
    """A function that opens the same image each time."""
    width, height = files.side(rng), files.side(rng)
    kind = rng.random()
    if kind < 0.15:
        array = files.pixels(rng, width, height)
        view = rng.choice([array, array[:, ::-1], array[::2], array[..., 0]])
        return lambda: Image.fromarray(view)
    if kind < 0.3:
        mode = rng.choice(["RGB", "RGB", "L", "RGBA", "P", "1"])
        transparent = {"RGB": (0, 0, 0), "L": 0, "P": 0}.get(mode) if rng.random() < 0.3 else None
        options = {} if transparent is None else {"transparency": transparent}
        file = io.BytesIO()
        Image.fromarray(files.pixels(rng, width, height)).convert(mode).save(file, "PNG", **options)
        # Text after the pixels reaches `info` only when the image is loaded.
        text = b"tEXtlate\0text"
        chunk = (len(text) - 4).to_bytes(4, "big") + text + zlib.crc32(text).to_bytes(4, "big")
        data = file.getvalue()[:-12] + chunk + file.getvalue()[-12:]
    else:
        data = files.jpeg(rng, width, height)
        if rng.random() < 0.3:
            data = files.damage(rng, data)
    return lambda: Image.open(io.BytesIO(data))


def crop(rng, image):
    margin = rng.choice([0, 0, 0, 6])
    xs, ys = ([rng.randint(-margin, n + margin) for _ in "ab"] for n in image.size)
    box = min(xs), min(ys), max(xs) + (margin == 0), max(ys)
    return image.crop(tuple(n + rng.choice([0.5, 0.3]) for n in box) if rng.random() < 0.1 else box)


def resize(rng, image):
    size = [rng.choice([files.side(rng), files.side(rng), n]) for n in image.size]
    return image.resize(tuple(size), rng.choice([None, 0, 1, 1, 2, 2, 3, 3, 4, 5]))


def expand(rng, image):
    border = rng.choice([3, 0, -1, (1, 2), (1, 0, 5, 2), (1, 2, 3)])
    return ImageOps.expand(image, border, rng.choice([0, 77, 70000, (1, 2, 3), "red", None]))


def enhance(rng, image):
    kinds = (
        ImageEnhance.Brightness,
        ImageEnhance.Color,
        ImageEnhance.Contrast,
        ImageEnhance.Sharpness,
    )
    return rng.choice(kinds)(image).enhance(rng.choice([0, 1, 0.5, rng.uniform(-1, 3)]))


def rotate(rng, image):
    angle = rng.choice([90, 180, 45, rng.uniform(-180, 180)])
    fill = rng.choice([None, 9, (124, 116, 104)])
    return image.rotate(angle, rng.choice([0, 2, 3]), rng.random() < 0.3, fillcolor=fill)


def shear(rng, image):
    matrix = 1, rng.choice([0, rng.uniform(-0.4, 0.4)]), rng.choice([0, 3, 2.5, -1.37]), 0, 1, 0
    return image.transform(image.size, Image.Transform.AFFINE, matrix, rng.choice([2, 3]))


def draw(rng, image):
    ImageDraw.Draw(image).line((0, 0, 30, 20), "white")
    return image


def load(rng, image):
    image.load()
    return image


def thumbnail(rng, image):
    image.thumbnail((files.side(rng), files.side(rng)))
    return image


def exif_in_place(rng, image):
    ImageOps.exif_transpose(image, in_place=True)
    return image


def augment(rng, image):
    version = rng.choice([v1, v2])
    size = files.side(rng, 80)
    mode = rng.choice([v1.InterpolationMode.BILINEAR, v1.InterpolationMode.BICUBIC])
    make = rng.choice(
        [
            lambda: version.RandomResizedCrop(size, interpolation=mode),
            lambda: version.Resize(size, interpolation=mode, max_size=300),
            lambda: version.CenterCrop(size),
            lambda: version.RandomCrop(size, 4, pad_if_needed=True, fill=rng.choice([0, 200])),
            lambda: version.RandomCrop(8, 4, padding_mode="reflect"),
            lambda: version.RandomHorizontalFlip(),
            lambda: version.ColorJitter(0.4, 0.4, 0.4, 0.2),
            lambda: version.RandomGrayscale(0.8),
            lambda: version.RandAugment(interpolation=v1.InterpolationMode.BILINEAR),
        ]
    )
    return make()(image)


OPERATIONS = [
    *[crop, resize, augment] * 4,
    *[lambda rng, image: image.transpose(rng.randrange(7))] * 2,
    *[lambda rng, image: image.convert("RGB")] * 2,
    lambda rng, image: image.convert(rng.choice(["L", "HSV", "RGBA", None])),
    lambda rng, image: image.copy(),
    lambda rng, image: image.filter(rng.choice([ImageFilter.SMOOTH, ImageFilter.SHARPEN])),
    lambda rng, image: ImageOps.exif_transpose(image),
    lambda rng, image: pickle.loads(pickle.dumps(image)),
    lambda rng, image: Image.fromarray(np.asarray(image)),
    *(expand, enhance, rotate, shear, draw, load, thumbnail, exif_in_place),
]


def to_tensor(rng):
    count = rng.choice([3, 3, 3, 1])
    mean = [rng.choice([0, 0.5, rng.random()]) for _ in range(count)]
    std = [rng.choice([1, 0.5, 0.1 + rng.random()]) for _ in range(count)]
    same = lambda tensor: tensor  # noqa: E731
    scale = v2.ToDtype(torch.float32, scale=True)
    return rng.choice(
        [
            v1.ToTensor(),
            v1.PILToTensor(),
            v1.Compose([v1.ToTensor(), v1.Normalize(mean, std, inplace=rng.random() < 0.3)]),
            v1.Compose([v1.ToTensor(), same, v1.Normalize(torch.tensor(mean), torch.tensor(std))]),
            v1.Compose(
                [v1.PILToTensor(), v1.ConvertImageDtype(torch.float32), v1.Normalize(mean, std)]
            ),
            v1.Compose([v1.PILToTensor(), v1.Normalize(mean, std)]),
            v1.Compose([v1.ToTensor(), v1.Normalize(mean, [0] * count)]),
            v2.Compose([v2.ToImage()]),
            v2.Compose([v2.ToImage(), scale, v2.Normalize(mean, std)]),
            v2.Compose([v2.ToImage(), scale, same, v2.Normalize(mean, std)]),
            v2.Compose([v2.PILToTensor(), v2.ToDtype(torch.float32), v2.Normalize(mean, std)]),
            v2.Compose([v2.ToImage(), scale, v2.Normalize(mean, std), v2.ToPureTensor()]),
            v2.Compose([v2.ToImage(), v2.ToDtype(torch.float16, scale=True)]),
        ]
    )


def describe(value):
    if isinstance(value, torch.Tensor):
        return type(value), value.dtype, value.shape, value.stride(), value.numpy().tobytes()
    data = value.tobytes()
    # Even the byte that pads each pixel can be seen.
    padded = value.tobytes("raw", "RGBX") if value.mode == "RGB" else None
    fields = sorted(vars(value)), value.readonly, getattr(value, "tile", None)
    return type(value), value.mode, value.size, value.info, fields, data, padded


def attempt(function, *arguments):
    try:
        return function(*arguments), None
    except Exception as error:
        return None, (type(error), str(error).split(" at 0x")[0])


def run(open_image, seed):
    """Each step's error, then the images and tensors, the warnings, and the next random number."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        image, error = attempt(open_image)
        if image is None or image.width * image.height > 4_000_000:
            return [error]
        seen = []
        images = [image]
        for _ in range(rng.randint(1, 6)):
            # Mostly a line, but some images are used twice, or changed after they are used.
            parent = rng.choice(images) if rng.random() < 0.15 else images[-1]
            image, error = attempt(rng.choice(OPERATIONS), rng, parent)
            seen.append(error)
            if image is not None:
                images.append(image)
        tensor, error = attempt(to_tensor(rng), images[-1])
        seen.append(error or describe(tensor))
        # The last first, so that it is computed from regions of the others.
        seen.extend(attempt(describe, image) for image in reversed(images))
    return [*seen, [str(warning.message) for warning in caught], torch.rand(1).item()]
