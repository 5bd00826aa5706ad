"""What each operation must get right, against the installed libraries, before its first use.

A worker runs these once, so each takes about a millisecond. None draws from a global generator.
"""

from __future__ import annotations

import functools
import io
import sys
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageFilter, ImageOps

from stoker.images import checks, jpeg, pillow_ops, recipes

Case = Callable[[], Any]


def _noise(*shape: int) -> recipes.Pixels:
    values = np.arange(np.prod(shape), dtype=np.uint32) * np.uint32(2654435761)
    return ((values ^ values >> 15) * np.uint32(2246822519) >> 24).astype(np.uint8).reshape(shape)


def _image(width: int = 43, height: int = 29) -> Image.Image:
    return Image.fromarray(_noise(height, width, 3))


def _agree(cases: Iterable[Case]) -> bool:
    for case in cases:
        ours = case()
        with checks.counting_in(None):
            if not checks.same(ours, case()):
                return False
    return True


def _on_image(*operations: Callable[[Image.Image], Any]) -> bool:
    return _agree(lambda operation=operation: operation(_image()) for operation in operations)


def _test_crop() -> bool:
    """Also the copies to and from Pillow, and the other steps that only move pixels."""
    return _on_image(
        Image.Image.tobytes,
        lambda image: image.crop((-3, 4.5, 30.5, 40)),
        lambda image: ImageOps.expand(image, (1, 2, 3, 4), (5, 6, 7)),
        lambda image: [
            image.transpose(turn).crop((1, 2, 9, 14)).tobytes() for turn in Image.Transpose
        ],
        lambda image: recipes.to_image("RGB", recipes.pixels_of(image)),
    )


def _test_decode() -> bool:
    def region(data: bytes, box: tuple[int, int, int, int]) -> Any:
        return Image.open(io.BytesIO(data)).crop(box)

    cases = []
    for mode, subsampling in (("RGB", 0), ("RGB", 1), ("RGB", 2), ("L", 0)):
        file = io.BytesIO()
        with checks.counting_in(None):
            _image(83, 53).convert(mode).save(file, "JPEG", subsampling=subsampling)
        for box in ((18, 32, 62, 47), (48, 17, 83, 53)):
            cases.append(functools.partial(region, file.getvalue(), box))
    return _agree(cases)


def _test_reduced_decode() -> bool:
    box = 18, 5, 38, 21
    with checks.counting_in(None):
        for subsampling, reduction in ((0, 1), (2, 1), (2, 2)):
            file = io.BytesIO()
            _image(84, 54).save(file, "JPEG", subsampling=subsampling)
            ours = jpeg.decode_rgb(file.getvalue(), box, reduction)
            image = Image.open(file)
            image.draft("RGB", (84 // reduction, 54 // reduction))
            if ours is None or ours.tobytes() != image.crop(box).tobytes():
                return False
    return True


def _test_resize() -> bool:
    """Finds the order of Pillow's passes, by sizes on both sides of each rule's boundary."""

    def resized(size: tuple[int, int], resample: int, mode: str = "RGB") -> Any:
        return _image().convert(mode).resize(size, resample)

    cases = [
        functools.partial(resized, *arguments)
        for arguments in (
            ((38, 18), 2),
            ((38, 19), 3),
            ((61, 28), 1),
            ((61, 30), 3),
            ((11, 9), 4),
            ((17, 40), 1, "L"),
        )
    ]
    for order in recipes.PASS_ORDERS:
        pillow_ops.pass_order = order
        if _agree(cases):
            return True
    return False


def _test_convert() -> bool:
    return _on_image(
        lambda image: image.convert("L").convert("RGB"),
        lambda image: image.convert("HSV"),
        lambda image: Image.frombytes("HSV", image.size, image.tobytes()).convert("RGB"),
    )


def _test_blend() -> bool:
    def blended(alpha: float) -> Any:
        return Image.blend(_image(), _image().transpose(Image.Transpose.ROTATE_180), alpha)

    return _agree(functools.partial(blended, alpha) for alpha in (0.1, 0.7, 1.3, -0.6))


def _test_transform() -> bool:
    def transformed(resample: Image.Resampling, matrix: tuple[float, ...]) -> Any:
        return _image().transform((40, 31), Image.Transform.AFFINE, matrix, resample, 1, (1, 2, 3))

    return _agree(
        functools.partial(transformed, resample, matrix)
        for resample in (Image.Resampling.BILINEAR, Image.Resampling.BICUBIC)
        for matrix in ((0.9, 0.3, -2.1, -0.3, 0.9, 4.2), (1, 0.1, 0, 0, 1, 0))
    )


def _test_normalize() -> bool:
    functional = sys.modules["torchvision.transforms"].functional
    planar = torch.from_numpy(_noise(3, 9, 13)).to(torch.float32) / 255
    interleaved = planar.permute(1, 2, 0).contiguous().permute(2, 0, 1)
    return _agree(
        functools.partial(functional.normalize, tensor, [0.485, 0.456, 0.406], [0.229, 0.224, 1])
        for tensor in (planar, interleaved)
    )


SELF_TESTS: dict[str, Callable[[], bool]] = {
    "crop": _test_crop,
    "decode": _test_decode,
    "reduced decode": _test_reduced_decode,
    "resize": _test_resize,
    "convert": _test_convert,
    "blend": _test_blend,
    "filter": lambda: _on_image(lambda image: image.filter(ImageFilter.SMOOTH)),
    "transform": _test_transform,
    "normalize": _test_normalize,
}
