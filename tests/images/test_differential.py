"""The fast path against the libraries themselves. `make test-images` runs the long mode."""

import io
import os
import random
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageFile

from stoker.images import FastImages, _kernels, deferred, jpeg, recipes
from stoker.readers.images import decoding
from stoker.readers.images.geometry import CropOptions
from tests.images import chains, files

CASES = int(os.environ.get("IMAGES_CASES", "200"))
FIRST = int(os.environ.get("IMAGES_FIRST", "0"))
SEEDS = range(FIRST, FIRST + CASES)
IS_LONG = "IMAGES_CASES" in os.environ

pytestmark = [
    pytest.mark.usefixtures("unchecked"),
    pytest.mark.timeout(120 + CASES),
    pytest.mark.filterwarnings("ignore:::PIL"),
]


def compare(cases):
    """`cases` gives pairs of a name and a function to call both ways."""
    fast = FastImages()
    for name, function in cases:
        expected = function()
        with fast:
            result = function()
        assert (result == expected) is True, f"case {name} differs"
    counts = fast.take()
    assert counts.mismatch is None
    return counts


def chain_cases(seeds):
    for seed in seeds:
        open_image = chains.source(random.Random(-seed))
        yield seed, lambda: chains.run(open_image, seed)  # noqa: B023


def test_chains_of_operations(instructions):
    assert compare(chain_cases(SEEDS)).share > 0.5


def test_chains_when_truncated_files_are_allowed_and_memory_is_short(monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    monkeypatch.setattr(recipes, "MAX_HELD_BYTES", 20_000)
    assert compare(chain_cases(seed + 10**7 for seed in SEEDS[::4])).fast


def test_regions_of_sound_and_damaged_jpegs(instructions, monkeypatch):
    def region(data, box):
        image, error = chains.attempt(lambda: Image.open(io.BytesIO(data)))
        if image is None or image.width * image.height > 4_000_000:
            return error
        cropped, error = chains.attempt(image.crop, box)
        return error or cropped.tobytes()

    def cases():
        for seed in SEEDS:
            rng = random.Random(seed)
            size = rng.randint(1, 150), rng.randint(1, 100)
            sound = files.jpeg(rng, *size)
            for data in (sound, sound, files.damage(rng, sound), files.damage(rng, sound)):
                left, top = (rng.randrange(n) for n in size)
                box = left, top, rng.randint(left + 1, size[0]), rng.randint(top + 1, size[1])
                yield seed, lambda: region(data, box)  # noqa: B023

    decoded = []
    decode = _kernels.decode_jpeg
    monkeypatch.setattr(
        _kernels, "decode_jpeg", lambda *a: decoded.append(decode(*a)) or decoded[-1]
    )
    monkeypatch.setattr(recipes, "WHOLE_READS", 0)
    compare(cases())
    assert decoded.count(True) > 1.3 * CASES
    assert decoded.count(False) > 0


def test_the_readers_give_the_same_pixels_and_errors_either_way(monkeypatch):
    def render(data, plan):
        pixels, error = chains.attempt(lambda: decoding.ImageFile(data).render(plan))
        return error or pixels.numpy().tobytes()

    regions = []
    decode = jpeg.decode_rgb
    monkeypatch.setattr(jpeg, "decode_rgb", lambda *a: regions.append(decode(*a)) or regions[-1])
    for seed in SEEDS:
        rng = random.Random(seed)
        size = rng.randint(1, 400), rng.randint(1, 300)
        data = files.jpeg(rng, *size)
        options = CropOptions.checked(files.side(rng, 60), rng.choice(["random", "center"]), True)
        plan = options.plan(size, 1, np.random.default_rng(seed))
        if rng.random() < 0.2:
            scan = data.rfind(b"\xff\xda")
            at = rng.randrange(scan + 10, len(data))
            data = data[:at] + bytes(60) + data[at + 60 :]
        monkeypatch.setenv("STOKER_FAST_IMAGES", "0")
        expected = render(data, plan)
        monkeypatch.delenv("STOKER_FAST_IMAGES")
        assert (render(data, plan) == expected) is True, f"case {seed} differs"
    assert sum(region is not None for region in regions) > CASES / 3


def test_resizes(instructions):
    def cases():
        for seed in SEEDS:
            rng = random.Random(seed)
            longest = 1200 if seed % 50 == 0 else 200
            array = files.pixels(rng, files.side(rng, longest), files.side(rng, longest))
            image = Image.fromarray(array).convert(rng.choice(["RGB", "RGB", "L"]))
            size = files.side(rng, longest), files.side(rng, longest)
            resample = rng.randint(1, 4)
            yield seed, lambda: image.resize(size, resample).tobytes()  # noqa: B023

    assert compare(cases()).share > 0.9


@pytest.mark.parametrize(("mode", "target"), [("RGB", "HSV"), ("HSV", "RGB"), ("RGB", "L")])
def test_conversions_of_every_color(instructions, mode, target):
    colors = np.arange(0, 1 << 24, 1 if IS_LONG else 61, dtype=np.uint32)
    recipe = recipes.Recipe.of(mode, colors[: len(colors) // 4096 * 4096].reshape(-1, 4096))
    deferred.admit_recipes()
    assert compare([(mode, lambda: deferred.image_of(recipe).convert(target).tobytes())]).share == 1


@pytest.mark.skipif("IMAGES_FOLDER" not in os.environ, reason="IMAGES_FOLDER names no real files")
def test_every_file_in_a_folder():
    paths = [path for path in Path(os.environ["IMAGES_FOLDER"]).rglob("*") if path.is_file()]
    cases = (
        ((path.name, seed), lambda: chains.run(lambda: Image.open(path), seed))  # noqa: B023
        for path in sorted(paths)
        for seed in SEEDS[:25]
    )
    assert compare(cases).fast
