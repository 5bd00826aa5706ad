"""What code in and around the fast path can see of it."""

import copy
import gc
import io
import pickle
import threading
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageFile, ImageFilter, ImageOps
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import functional, v2

from stoker.images import (
    FastImages,
    ImageCounts,
    _kernels,
    checks,
    context,
    crop_draws,
    deferred,
    recipes,
)
from tests.images import chains, files
from tests.support.processes import run_script

PHOTO = files.photo()
MEAN_STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def opened():
    return Image.open(io.BytesIO(PHOTO))


def small():
    return opened().convert("RGB").crop((70, 40, 120, 100)).resize((30, 20))


def is_deferred(image):
    return type(vars(image)[deferred.CORE]) is recipes.Recipe


def patched_functions():
    return Image.Image.resize, Image.fromarray, functional.to_tensor, v2.Compose.forward


def both_ways(function):
    expected = function()
    fast = FastImages()
    with fast:
        result = function()
    assert chains.describe(result) == chains.describe(expected)
    return fast.take() or ImageCounts()


def drawn_on(image):
    ImageDraw.Draw(image).ellipse((2, 2, 15, 15), "red")
    return image.tobytes()


def with_pixel_access(image):
    access = image.load()
    access[3, 4] = 1, 2, 3
    return type(access), image.tobytes()


def saved(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def adopted(image):
    other = Image.Image()
    vars(other).update(vars(image))
    return other.getpixel((1, 1))


def closed(image):
    image.close()
    return chains.attempt(image.crop, (0, 0, 2, 2))


@pytest.mark.parametrize(
    "use",
    [
        drawn_on,
        with_pixel_access,
        saved,
        adopted,
        closed,
        pickle.dumps,
        lambda image: np.array(image).tolist(),
        lambda image: copy.copy(image).tobytes() + copy.deepcopy(image).tobytes(),
        lambda image: image == small(),
        lambda image: image.getcolors(1000),
        lambda image: (type(image), type(image.im), sorted(vars(image))),
    ],
)
@pytest.mark.parametrize("inside", [True, False], ids=["inside", "afterwards"])
def test_a_deferred_image_behaves_as_pillows(use, inside, unchecked):
    with FastImages():
        image = small()
        assert is_deferred(image)
        result = use(image) if inside else None
    assert (result if inside else use(image)) == use(small())


def test_changing_a_source_leaves_what_was_made_from_it():
    def load():
        array = np.array(opened())
        first = Image.fromarray(array)
        array[:] = 0
        second = first.copy()
        first.paste("blue", (0, 0, 50, 50))
        third = first.resize((40, 40))
        first.paste("red", (0, 0, 50, 50))
        second.paste(third)
        return second

    assert both_ways(load).fast


def test_only_the_region_in_use_is_decoded(monkeypatch, unchecked, tmp_path):
    (tmp_path / "photo.jpg").write_bytes(PHOTO)
    regions = []
    decode = _kernels.decode_jpeg
    with FastImages():
        small().tobytes()
        monkeypatch.setattr(recipes._forecast, "whole_reads", 0)
        monkeypatch.setattr(
            _kernels, "decode_jpeg", lambda *a: regions.append(a[1].shape) or decode(*a)
        )
        with Image.open(tmp_path / "photo.jpg") as image:
            image.load()
            upright = ImageOps.exif_transpose(ImageOps.exif_transpose(image).convert("RGB"))
        (tmp_path / "photo.jpg").unlink()
        v1.Compose([v1.Resize(60), v1.CenterCrop(10), v1.ToTensor()])(upright)
    ((height, width),) = regions
    assert height < 30 and width < 50


def test_the_file_is_left_as_pillow_leaves_it(tmp_path):
    (tmp_path / "photo.jpg").write_bytes(PHOTO)

    def load():
        shared = io.BytesIO(PHOTO + bytes(3 * ImageFile.MAXBLOCK))
        Image.open(shared).convert("RGB")
        image = Image.open(tmp_path / "photo.jpg")
        own = image.fp
        image.convert("RGB")
        return shared.tell(), shared.closed, own.closed, image.fp

    expected = load()
    with FastImages():
        assert load() == expected


def test_a_truncated_file_raises_at_the_line_that_loads_it():
    def load():
        image = Image.open(io.BytesIO(PHOTO[:-200]))
        image = image.convert("RGB")
        return image.crop((0, 0, 8, 8)).tobytes()

    with FastImages(), pytest.raises(OSError, match="truncated") as caught:
        load()
    assert traceback.extract_tb(caught.tb)[1].line == 'image = image.convert("RGB")'


@pytest.mark.parametrize(
    "misuse",
    [
        lambda image: image.crop(1, 2, 3, 4),
        lambda image: image.crop((5, 5, 1, 9)),
        lambda image: image.crop((5.2, 5, 5.1, 9)),
        lambda image: image.crop((0, 0, 60000, 60000)),
        lambda image: image.resize(),
        lambda image: image.resize((0, 5)),
        lambda image: image.resize((5.0, 5)),
        lambda image: image.resize((5, 5), 99),
        lambda image: image.resize((5, 5), filter=2),
        lambda image: image.transpose(9),
        lambda image: image.convert("rgb"),
        lambda image: image.filter(3),
        lambda image: Image.blend(image, image.convert("L"), 0.5),
        lambda image: Image.fromarray(np.zeros((2, 2, 3))),
        lambda image: functional.to_tensor([image]),
        lambda image: functional.normalize(functional.to_tensor(image), [0] * 3, [1e-60] * 3),
    ],
)
def test_wrong_arguments_raise_the_librarys_error(misuse):
    _, expected = chains.attempt(misuse, opened())
    with FastImages():
        assert chains.attempt(misuse, opened())[1] == expected != None  # noqa: E711


def test_a_subclass_keeps_its_own_methods():
    class Inverted(Image.Image):
        def copy(self):
            return ImageOps.invert(self)

    def load():
        image = small()
        image.__class__ = Inverted
        return image.convert("RGB")

    both_ways(load)


def test_a_long_chain_and_many_kept_images_stay_within_limits(monkeypatch):
    def flipped():
        image = small()
        for _ in range(2001):
            image = ImageOps.mirror(image)
        return image

    both_ways(flipped)
    gc.collect()
    before = recipes.held.size
    monkeypatch.setattr(recipes, "MAX_HELD_BYTES", before + 200_000)
    with FastImages():
        kept = [Image.new("RGB", (100, 100)).resize((4, 4)) for _ in range(100)]
    assert 0 < recipes.held.size - before < 300_000
    del kept
    assert recipes.held.size == before


def test_other_threads_and_later_code_see_no_change():
    before = patched_functions()
    fast = FastImages()
    with ThreadPoolExecutor(1) as other, fast:
        with fast:
            assert is_deferred(small())
        assert is_deferred(small())
        assert not is_deferred(other.submit(small).result())
    assert patched_functions() == before
    assert not is_deferred(small())


def test_threads_can_share_a_deferred_image(unchecked):
    def crops(image):
        return [image.crop((n, n, 50 + n, 50)).tobytes() for n in range(4)]

    def load(image):
        with fast:
            barrier.wait()
            return crops(image)

    fast = FastImages()
    barrier = threading.Barrier(4)
    expected = crops(opened().resize((90, 70)))
    with ThreadPoolExecutor(4) as pool:
        for _ in range(20):
            with fast:
                shared = opened().resize((90, 70))
            assert list(pool.map(load, [shared] * 4)) == [expected] * 4


@pytest.mark.parametrize("how", ["fast_images=False", "STOKER_FAST_IMAGES=0"])
def test_switched_off_it_patches_nothing(how, monkeypatch):
    if how.startswith("STOKER"):
        monkeypatch.setenv("STOKER_FAST_IMAGES", "0")
    before = patched_functions()
    fast = FastImages(enabled=how.startswith("STOKER"))
    with fast:
        assert patched_functions() == before
    assert fast.take() == ImageCounts(off_reason=how)
    assert fast.take() is None


def test_it_stands_back_from_a_patch_of_someone_elses(monkeypatch):
    both_ways(small)
    monkeypatch.setattr(functional, "normalize", lambda tensor, *rest: tensor.flip(1))
    counts = both_ways(lambda: v1.Compose([v1.ToTensor(), v1.Normalize(*MEAN_STD)])(small()))
    assert "functional.normalize has been replaced" in counts.off_reason
    assert counts.mismatch is None


def test_transforms_that_are_changed_or_watched_are_honored():
    def load():
        normalize = v1.Normalize(list(MEAN_STD[0]), MEAN_STD[1])
        pipeline = v1.Compose([v1.ToTensor(), normalize])
        first = pipeline(small())
        normalize.mean[1] = 0.1
        second = pipeline(small())
        normalize.register_forward_hook(lambda module, inputs, output: output.flip(2))
        return torch.stack([first, second, pipeline(small())])

    assert both_ways(load).share == 1


def test_torchs_modes_and_settings_are_honored():
    first = v1.Compose([v1.ToTensor(), v1.Normalize(*MEAN_STD)])
    second = v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, True), v2.Normalize(*MEAN_STD)])
    for pipeline in (first, second):
        for setting in (torch.inference_mode, lambda: tv_tensors.set_return_type("TVTensor")):
            with setting():
                assert both_ways(lambda: pipeline(small())).fast  # noqa: B023
    with torch.device("meta"), FastImages():
        assert v1.ToTensor()(small()).is_cpu
    torch.set_default_dtype(torch.float64)
    try:
        both_ways(lambda: first(small()))
    finally:
        torch.set_default_dtype(torch.float32)
    with FastImages():
        assert first.transforms[1](torch.ones(3, 4, 4, requires_grad=True)).grad_fn is not None


def test_transforms_can_be_scripted_while_the_patches_are_in_place():
    model = torch.nn.Sequential(
        v1.RandomResizedCrop([5, 5], (1.0, 1.0), (1.0, 1.0)), v1.Pad([1]), v1.Normalize(*MEAN_STD)
    )
    tensor = torch.rand(3, 5, 5)
    with FastImages(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # newer versions of torch deprecate it
        scripted = torch.jit.script(model)
    assert torch.equal(scripted(tensor), model(tensor))


def test_random_resized_crop_makes_the_librarys_draws():
    def draws():
        torch.manual_seed(0)
        sizes = [(500, 375), (3, 900), (1, 1), (64, 64)] * 100
        ranges = [((0.08, 1.0), (3 / 4, 4 / 3)), ((0.5, 2), (0.1, 9.0)), ([0.2, 1], (1, 2))] * 134
        draw = v1.RandomResizedCrop.get_params
        boxes = [
            draw(Image.new("1", size), *each) for size, each in zip(sizes, ranges, strict=False)
        ]
        return boxes, torch.rand(1).item()

    expected = draws()
    with FastImages():
        assert draws() == expected
    assert crop_draws.quicker(v1.RandomResizedCrop.get_params) is not None
    assert crop_draws.quicker(lambda *given: torch.rand(1)) is None


def test_the_counts_name_the_line_that_is_left_to_pillow():
    def load():
        return small().filter(ImageFilter.BLUR).resize((8, 8))

    counts = both_ways(load)
    line = load.__code__.co_firstlineno + 1
    assert counts.slow_line == f"test_behavior.py:{line}: filter other than SMOOTH"
    assert counts.slow == 30 * 20
    doubled = pickle.loads(pickle.dumps(counts)) + counts + ImageCounts()
    assert (doubled.slow, doubled.share) == (2 * counts.slow, counts.share)

    progressive = files.photo(progressive=True)
    counts = both_ways(lambda: Image.open(io.BytesIO(progressive)).convert("RGB"))
    assert counts.slow_line.endswith("decoding a progressive JPEG")
    assert counts.slow == 160 * 120


def patched_batches(load, count, kind=None):
    before = patched_functions()
    fast = FastImages(kind=kind)
    patched = []
    total = ImageCounts()
    for _ in range(count):
        with fast:
            patched.append(patched_functions() != before)
            load()
        total += fast.take() or ImageCounts()
    return patched, total


def test_loaders_without_images_stop_patching_but_look_again(monkeypatch):
    monkeypatch.setattr(context, "MAX_QUICK_BATCH", 60)
    patched, counts = patched_batches(list, 10_000, kind=list)
    assert sum(patched) < 50 and any(patched[-5000:])
    assert counts == ImageCounts()
    assert sum(patched_batches(list, 1, kind=list)[0][0] for _ in range(100)) <= 1


def test_a_slow_batch_brings_the_patches_back(monkeypatch):
    monkeypatch.setattr(context, "MAX_QUICK_BATCH", 60)
    assert patched_batches(list, 2, kind=list)[0] == [True, False]
    monkeypatch.setattr(context, "MAX_QUICK_BATCH", -1)
    assert patched_batches(list, 3, kind=list)[0] == [False, True, True]


def test_it_pauses_for_images_that_gain_nothing_and_only_for_those():
    array = np.zeros((8, 8, 3), np.uint8)
    patched, counts = patched_batches(lambda: Image.fromarray(array).rotate(5), 300)
    assert sum(patched) < 30
    assert counts.off_reason.startswith("paused")
    patched, counts = patched_batches(lambda: v1.ToTensor()(Image.fromarray(array)), 300)
    assert all(patched) and counts.off_reason is None


def spoil(monkeypatch, kernel):
    def wrong(source, out, *rest):
        right(source, out, *rest)
        out[-1, -1] ^= 1

    right = getattr(_kernels, kernel)
    monkeypatch.setattr(_kernels, kernel, wrong)


KERNELS = {
    "resample": small,
    "convert": lambda: small().convert("L"),
    "convolve": lambda: small().filter(ImageFilter.SMOOTH),
    "affine": lambda: small().rotate(10, Image.Resampling.BICUBIC),
}


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_wrong_kernel_fails_its_self_test(kernel, monkeypatch):
    monkeypatch.setattr(checks, "_passed", set())
    spoil(monkeypatch, kernel)
    counts = both_ways(KERNELS[kernel])
    assert "self-test" in counts.off_reason
    assert "fast_images=False" in counts.mismatch


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_kernel_that_goes_wrong_later_is_caught_and_reported_once(kernel, monkeypatch):
    expected = KERNELS[kernel]().tobytes()
    both_ways(KERNELS[kernel])
    spoil(monkeypatch, kernel)
    monkeypatch.setattr(checks, "CHECK_EVERY", 5)
    fast = FastImages()
    results = []
    mismatches = []
    for _ in range(10):
        with fast:
            results.append(KERNELS[kernel]().tobytes())
        mismatches.append((fast.take() or ImageCounts()).mismatch)
    (warning,) = filter(None, mismatches)
    assert "spot check" in warning and "may differ" in warning
    assert set(results[mismatches.index(warning) :]) == {expected}


def test_without_the_extension_it_says_why_and_imports_stay_light(tmp_path):
    stdout, stderr = run_script(
        tmp_path,
        """
        import sys

        from stoker.images import FastImages

        fast = FastImages()
        with fast:
            print("PIL" in sys.modules, fast.take())
        sys.modules["stoker.images._kernels"] = None
        from PIL import Image

        with fast:
            print(Image.new("RGB", (9, 9), "red").resize((2, 2)).getpixel((1, 1)))
        print(fast.take().off_reason)
        """,
    )
    assert stdout.startswith("False None\n(255, 0, 0)\nstoker's C extension is missing")
    assert stderr == ""
