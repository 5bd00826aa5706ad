"""Images from the cache are those of Pillow and OpenCV, and only pure steps are kept."""

import io
import os
import random
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from cv2 import imread
from PIL import Image, ImageDraw, ImageOps, PngImagePlugin
from torchvision import transforms as v1

from stoker import DataLoader
from stoker.cache.context import Caching
from stoker.cache.host import CacheSpec
from stoker.fetch.rng_state import fingerprint
from stoker.images import FastImages, checks
from tests.images import chains, files
from tests.support.compare import assert_same, record_run

COUNT, SIZE = 24, (160, 120)
DECODED = 3 * SIZE[0] * SIZE[1]
CASES = int(os.environ.get("IMAGES_CASES", "40"))
CROP = v1.Compose([v1.RandomResizedCrop(32), v1.RandomHorizontalFlip(), v1.ToTensor()])

pytestmark = pytest.mark.filterwarnings("ignore:::PIL")


@pytest.fixture(autouse=True)
def no_mismatch(monkeypatch):
    monkeypatch.setattr(checks, "failure", None)
    yield
    assert checks.failure is None


@pytest.fixture(params=[True, False], ids=["fast", "plain"])
def caching(request):
    return Caching(
        CacheSpec(256 << 20, None), FastImages(request.param), fingerprint, has_threads=False
    )


class Files(torch.utils.data.Dataset):
    def __init__(self, paths, load):
        self.paths = paths
        self.load = load

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.load(self.paths[index])


def write(folder, suffix="jpg"):
    paths = [folder / f"{number}.{suffix}" for number in range(COUNT)]
    for number, path in enumerate(paths):
        Image.open(io.BytesIO(files.photo(number, SIZE))).save(path)
    return paths


def through(*steps):
    return lambda path: v1.Compose(steps)(Image.open(path).convert("RGB"))


def stats_of_run_like_torchs(dataset, epochs=3, workers=0, cache="64M", **options):
    common = {"batch_size": 6, "shuffle": True, "num_workers": workers}
    with DataLoader(dataset, cache=cache, **common, **options) as loader:
        run = record_run(loader, [None] * epochs)
    assert_same(run, record_run(torch.utils.data.DataLoader(dataset, **common), [None] * epochs))
    return loader.stats()


@pytest.mark.parametrize(
    ("suffix", "workers", "fast"),
    [("jpg", 2, True), ("jpg", 0, False), ("png", 2, True), ("webp", 0, True), ("bmp", 0, False)],
)
def test_augmentation_stays_random_and_each_file_is_decoded_once(tmp_path, suffix, workers, fast):
    dataset = Files(write(tmp_path, suffix), through(CROP))
    stats = stats_of_run_like_torchs(dataset, workers=workers, fast_images=fast)
    assert (stats.cache_hits, stats.cache_misses) == (2 * COUNT, COUNT)
    assert COUNT * DECODED < stats.cache_bytes == stats.cache_needed < 1.05 * COUNT * DECODED
    assert f"{2 * COUNT} hits" in str(stats)


@pytest.mark.parametrize("suffix", ["jpg", "png"])
@pytest.mark.parametrize(
    "steps",
    [
        [v1.Resize(48)],
        [lambda image: ImageOps.exif_transpose(image), v1.CenterCrop(120), v1.Resize(48)],
        [v1.Resize(96), v1.Resize(48)],
    ],
    ids=["resize", "square", "twice"],
)
def test_a_fixed_resize_is_kept_in_place_of_the_file(tmp_path, settled, suffix, steps):
    dataset = Files(write(tmp_path, suffix), through(*steps, CROP))
    stats = stats_of_run_like_torchs(dataset)
    assert (stats.cache_hits, stats.cache_misses) == (2 * COUNT, COUNT)
    assert stats.cache_bytes < COUNT * DECODED / 4


def test_a_resize_to_a_random_size_is_not_kept(tmp_path):
    dataset = Files(
        write(tmp_path), through(lambda x: v1.Resize(random.randrange(40, 119))(x), CROP)
    )
    stats = stats_of_run_like_torchs(dataset, epochs=5)
    assert stats.cache_hits > 3.6 * COUNT
    assert stats.cache_bytes < 1.2 * COUNT * DECODED


@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_a_file_whose_resize_is_kept_can_be_put_to_another_use(tmp_path, settled, suffix):
    paths = write(tmp_path, suffix)
    stats_of_run_like_torchs(Files(paths, through(v1.Resize(48), CROP)), epochs=1)
    assert stats_of_run_like_torchs(Files(paths, through(CROP)), epochs=2).cache_hits == COUNT


def test_half_the_size_gives_half_the_hits(tmp_path, settled):
    size = COUNT * DECODED // 2 + 40_000
    stats = stats_of_run_like_torchs(Files(write(tmp_path), through(CROP)), cache=size)
    assert (stats.cache_hits, stats.cache_misses) == (COUNT, 2 * COUNT)
    assert stats.cache_bytes <= stats.cache_size == size
    assert stats.cache_needed == pytest.approx(COUNT * DECODED, rel=0.04)


def by_opencv(path):
    image = cv2.imread(str(path))
    image[:9] = random.randrange(256)
    gray = imread(str(path), flags=cv2.IMREAD_GRAYSCALE)
    return image, gray, cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_REDUCED_COLOR_2)


def test_opencv_by_path_and_from_bytes(tmp_path, settled):
    before = cv2.imread, imread, Image.open(io.BytesIO(files.photo())).load.__func__
    stats = stats_of_run_like_torchs(Files(write(tmp_path), by_opencv), epochs=2)
    assert (stats.cache_hits, stats.cache_misses) == (3 * COUNT, 3 * COUNT)
    assert before == (cv2.imread, imread, Image.open(io.BytesIO(files.photo())).load.__func__)


@pytest.mark.parametrize(
    "call",
    [
        lambda: cv2.imread("/missing.jpg"),
        lambda: cv2.imread(),
        lambda: cv2.imread(__file__),
        lambda: cv2.imread(__file__, "color"),
        lambda: cv2.imdecode(b"bytes", 1),
        lambda: cv2.imdecode(np.frombuffer(files.photo(), np.uint8)),
        lambda: cv2.imdecode(np.zeros(0, np.uint8), 1),
    ],
)
def test_opencvs_failures_are_its_own(call, caching):
    expected = chains.attempt(call)
    with caching:
        assert chains.attempt(call) == chains.attempt(call) == expected


@pytest.mark.parametrize("is_settled", [True, False])
@pytest.mark.parametrize("read", [lambda p: np.array(Image.open(p)), lambda p: cv2.imread(p)])
def test_a_file_that_has_changed_is_read_again(tmp_path, caching, read, is_settled, request):
    if is_settled:
        request.getfixturevalue("settled")
    path = tmp_path / "image.bmp"
    for shade in range(4):
        Image.new("RGB", (9, 9), (shade,) * 3).save(path)
        if is_settled:
            os.utime(path, (shade, shade))
        with caching:
            assert [read(str(path)).max(), read(str(path)).max()] == [shade] * 2
    assert caching.session.take()[:2] == (4, 4)


def encoded(mode, format, **options):
    file = io.BytesIO()
    Image.open(io.BytesIO(files.photo())).convert(mode).save(file, format, **options)
    return file.getvalue()


def with_text_after_the_pixels():
    data = encoded("RGB", "PNG")
    chunk = io.BytesIO()
    PngImagePlugin.putchunk(chunk, b"tEXt", b"late\0words")
    return data[:-12] + chunk.getvalue() + data[-12:]


FRAMES = {"save_all": True, "append_images": [Image.new("RGB", SIZE, "red")]}
KINDS = {
    **{mode: encoded(mode, "PNG") for mode in ("1", "L", "LA", "RGBA")},
    "16 bits": cv2.imencode(".png", np.arange(600, dtype=np.uint16).reshape(20, 30) * 99)[
        1
    ].tobytes(),
    "palette": encoded("P", "PNG", transparency=3),
    "late text": with_text_after_the_pixels(),
    "jpeg": encoded("RGB", "JPEG", comment="words", dpi=(72, 72)),
    "exif": encoded("RGB", "JPEG", exif=b"Exif\0\0II*\0\x08\0\0\0\0\0\0\0\0\0"),
    "progressive": encoded("RGB", "JPEG", progressive=True),
    "cmyk": encoded("CMYK", "JPEG"),
    "webp": encoded("RGBA", "WEBP"),
    "mpo": encoded("RGB", "MPO", **FRAMES),
    "animation": encoded("RGB", "PNG", **FRAMES),
    "gif": encoded("P", "GIF"),
    "truncated": encoded("RGB", "PNG")[:-900],
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_loaded_file_is_in_the_state_that_pillow_leaves_it_in(kind, caching, tmp_path, settled):
    def state(source):
        with Image.open(source) as image:
            file = image.fp
            header = [repr(vars(image).get(n)) for n in ("tile", "app", "layer", "quantization")]
            image.load()
            found = [
                header,
                dict(image.info),
                sorted(vars(image)),
                image.fp,
                file.closed or file.tell(),
            ]
            found += image.readonly, image.getpalette(), image.convert("RGBA").tobytes()
            ImageDraw.Draw(image).point((0, 0), 1)
            if getattr(image, "n_frames", 1) > 1:
                image.seek(1)
            return found, image.crop((0, 0, 9, 9)).tobytes()

    (tmp_path / "file").write_bytes(KINDS[kind])
    for source in (lambda: tmp_path / "file", lambda: io.BytesIO(KINDS[kind])):
        expected = chains.attempt(state, source())
        with caching:
            assert [chains.attempt(state, source()) for _ in range(3)] == [expected] * 3
    hits = caching.session.take().hits
    assert hits == 0 if kind in ("animation", "gif", "truncated") else hits >= 4


def test_a_draft_is_kept_apart_from_the_whole_image(caching):
    def load(size):
        image = Image.open(io.BytesIO(files.photo()))
        image.draft("L", size)
        return image.tobytes()

    sizes = [(40, 30), (160, 120), (80, 60)] * 2
    expected = list(map(load, sizes))
    with caching:
        assert list(map(load, sizes)) == expected


def compare_twice(caching, cases):
    for name, function in cases:
        expected = function()
        with caching:
            caching.start_epoch()
            assert [function(), function()] == [expected] * 2, f"case {name} differs"
    assert caching.session.take().hits > 0


def test_chains_of_operations_on_sound_and_damaged_files(caching):
    sources = {seed: chains.source(random.Random(-seed)) for seed in range(CASES)}
    # Two chains on each file, which must not get each other's results.
    seeds = [(seed, seed + shift) for seed in sources for shift in (0, 10**6)]
    compare_twice(caching, ((s, lambda f=f, s=s: chains.run(sources[f], s)) for f, s in seeds))


@pytest.mark.skipif("IMAGES_FOLDER" not in os.environ, reason="IMAGES_FOLDER names no real files")
def test_every_file_in_a_folder(caching):
    paths = sorted(path for path in Path(os.environ["IMAGES_FOLDER"]).rglob("*") if path.is_file())
    cases = [(path, seed) for path in paths for seed in range(6)]
    compare_twice(
        caching, ((c, lambda c=c: chains.run(lambda: Image.open(c[0]), c[1])) for c in cases)
    )
