import io
import os

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torchvision import transforms
from torchvision.datasets import ImageFolder

from stoker import DataLoader
from stoker.readers import Images, Normalize, decode_image
from stoker.readers.images.geometry import CropOptions
from tests.readers.data import chw, encode, flat, mean_error, number_of, picture, write

PHOTO = encode(picture(), quality=90)


def oriented(orientation, kind="JPEG", size=(333, 251)):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return encode(picture(*size), kind, exif=exif)


def upright(data):
    return ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB")


def test_a_folder_has_image_folders_classes_and_order(tmp_path):
    names = [
        "b/2.png",
        "b/10.PNG",
        "b/x/1.png",
        "b/x-y/1.png",
        "b/x/z/1.png",
        "A/é.jpg",
        "猫/1.png",
    ]
    for number, name in enumerate(names):
        write(tmp_path / name, flat(number))
    theirs = ImageFolder(tmp_path)
    for stray in [".DS_Store", "b/Thumbs.db", "b/._2.png", ".ipynb_checkpoints/1.png"]:
        write(tmp_path / stray, b"junk")
    (tmp_path / "b" / "loop").symlink_to(tmp_path)
    ours = Images(tmp_path)
    assert (ours.classes, ours.class_to_idx) == (theirs.classes, theirs.class_to_idx)
    assert list(zip(ours.paths, ours.targets, strict=True)) == theirs.samples
    assert [(number_of(image), label) for image, label in ours] == [
        (names.index(os.path.relpath(path, tmp_path)), label) for path, label in theirs.samples
    ]


def test_lists_and_flat_folders(tmp_path):
    a = write(tmp_path / "x/a.png", flat(1))
    b = write(tmp_path / "y/b.png", flat(2))
    assert Images([b, a]).targets.tolist() == [1, 0]
    assert Images([b, "", a, " \n"]).classes == ["x", "y"]
    assert Images(tmp_path / "x").targets.tolist() == [0]
    assert list(Images(tmp_path / "*" / "*.png").paths) == [str(a), str(b)]
    assert [label for _, label in Images([(a, 7), (b, 3)])] == [7, 3]
    assert Images([(a, "dog"), (b, "cat")]).class_to_idx == {"cat": 0, "dog": 1}
    assert Images([(a, [1, 0]), (b, [0, 1])])[-1][1].tolist() == [0, 1]
    with pytest.raises(ValueError, match="label of image 0"):
        Images([(a, "dog"), (b, 1)])
    with pytest.raises(FileNotFoundError, match="nowhere"):
        Images(tmp_path / "nowhere")


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_applied_before_the_crop(orientation):
    for kind in ("JPEG", "PNG", "WEBP"):
        data = oriented(orientation, kind)
        assert torch.equal(decode_image(data), chw(upright(data)))
    data = oriented(orientation)
    usual = transforms.Compose([transforms.Resize(100), transforms.CenterCrop(100)])
    assert mean_error(decode_image(data, 100, "center"), chw(usual(upright(data)))) < 1.5
    assert mean_error(decode_image(data, (50, 90)), chw(upright(data).resize((90, 50), 2))) < 1.5


@pytest.mark.parametrize(
    "options", [{}, {"progressive": True}, {"subsampling": 0}, {"restart_marker_rows": 1}]
)
@pytest.mark.parametrize("side", [24, 60, 300])
def test_random_crops_are_pillows(options, side, monkeypatch):
    data = encode(picture(643, 487), quality=90, **options)
    for seed in range(6):
        rng = np.random.default_rng(seed)
        plan = CropOptions((side, side), "random", True).plan((643, 487), 1, rng)
        monkeypatch.setattr(
            "stoker.readers.images.decoding.rng", lambda seed=seed: np.random.default_rng(seed)
        )
        expected = upright(data).crop(plan.box).resize((side, side), Image.Resampling.BILINEAR)
        expected = ImageOps.mirror(expected) if plan.mirror else expected
        assert mean_error(decode_image(data, side, "random", True), chw(expected)) < 2


@pytest.mark.parametrize("size", [(500, 375), (1000, 20)])
def test_crops_are_drawn_as_random_resized_crop_draws_them(size):
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    blank = torch.empty(1, size[1], size[0])
    plans = [CropOptions((8, 8), "random", True).plan(size, 1, rng) for _ in range(1000)]
    draw = transforms.RandomResizedCrop.get_params
    theirs = [draw(blank, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(1000)]
    boxes = [(x, y, x + w, y + h) for y, x, h, w in theirs]
    for statistic in (np.mean, np.std):
        assert statistic([p.box for p in plans], 0) == pytest.approx(statistic(boxes, 0), abs=10)
    assert 450 < sum(plan.mirror for plan in plans) < 550


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("mode", "kind"),
    [
        *[("L", "JPEG"), ("CMYK", "JPEG"), ("P", "GIF"), ("RGB", "BMP"), ("CMYK", "TIFF")],
        *[(mode, "PNG") for mode in ("1", "L", "LA", "P", "RGBA")],
    ],
)
def test_every_mode_comes_out_as_rgb(mode, kind):
    options = {"transparency": bytes(range(200))} if (mode, kind) == ("P", "PNG") else {}
    data = encode(picture(40, 30).convert(mode), kind, **options)
    expected = Image.open(io.BytesIO(data)).convert("RGBA").convert("RGB")
    assert torch.equal(decode_image(data), chw(expected))


def test_16_bits_are_scaled_and_not_clipped():
    data = encode(Image.fromarray(np.array([[0, 256, 32768, 65535]], np.uint16)), "PNG")
    assert decode_image(data).tolist() == [[[0, 1, 128, 255]]] * 3


@pytest.mark.parametrize("size", [(1, 1), (1, 900), (900, 2), (17, 15)])
@pytest.mark.parametrize("crop", [None, "center", "random"])
def test_odd_shapes(size, crop):
    data = encode(Image.new("L", size, 90))
    for side in (1, 32):
        assert decode_image(data, side, crop).tolist() == torch.full((3, side, side), 90).tolist()


def test_harmless_oddities_are_read():
    for data in (PHOTO + b"trailer", PHOTO[:-2] + bytes(500) + PHOTO[-2:]):
        assert torch.equal(decode_image(data), decode_image(PHOTO))


PNG = encode(picture(), "PNG")
BAD = {
    "empty": (b"", "empty"),
    "html": (b"<html>", "no image"),
    "header": (PHOTO[:100], "truncated"),
    "truncated": (PHOTO[: len(PHOTO) * 9 // 10], "truncated"),
    "spliced": (PHOTO[:700] + b"\xff\xd9", "corrupt"),
    "truncated png": (PNG[:-500], "truncated"),
    "flipped png": (PNG[:5000] + bytes([PNG[5000] ^ 1]) + PNG[5001:], "corrupt"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_named_whatever_the_crop(tmp_path, name):
    data, cause = BAD[name]
    images = Images([write(tmp_path / "bad.jpg", data)], 32, "random")
    for _ in range(10):
        with pytest.raises(OSError, match=rf"image 0, .*bad\.jpg: .*{cause}"):
            images[0]


def test_overwritten_bytes_are_found():
    with pytest.raises(OSError, match="corrupt"):
        decode_image(PHOTO[:3000] + bytes(3000) + PHOTO[6000:])


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [10_000, 60_000])
def test_a_huge_image_is_refused_by_its_header(side):
    at = PHOTO.index(b"\xff\xc0") + 5
    with pytest.raises(OSError, match="limit of 89,478,485 pixels"):
        decode_image(PHOTO[:at] + side.to_bytes(2, "big") * 2 + PHOTO[at + 4 :])


def test_crops_depend_on_the_seed_and_not_on_the_workers(tmp_path):
    images = Images([write(tmp_path / "a.jpg", PHOTO)] * 8, 16, "random", True)

    def epoch(**options):
        torch.manual_seed(0)
        return torch.cat([x for x, _ in DataLoader(images, 4, schedule="sample", **options)])

    alone = epoch()
    assert len(alone.unique(dim=0)) == 8
    assert torch.equal(alone, epoch(num_workers=2, threads=2))


@pytest.mark.parametrize(
    "options", [{"crop": "random"}, {"size": 0}, {"size": (1, 2, 3)}, {"size": 8, "crop": "left"}]
)
def test_bad_arguments(options):
    with pytest.raises(ValueError, match=r"size|crop"):
        Images(["a.jpg"], **options)


def test_normalize_is_to_tensor_and_normalize():
    clips = torch.randint(0, 256, (2, 4, 3, 5, 6), dtype=torch.uint8)
    labels = torch.ones(2, dtype=torch.uint8)
    expected = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))(clips / 255)
    result = Normalize()([{"x": clips}, labels])
    torch.testing.assert_close(result[0]["x"], expected)
    assert result[1] is labels
    torch.testing.assert_close(Normalize(dtype=torch.half)(clips), expected.half())
    torch.testing.assert_close(Normalize(0.5, 0.5)(clips[:, :, :1]), clips[:, :, :1] / 127.5 - 1)
    with pytest.raises(TypeError, match="no uint8 images with 3 channels"):
        Normalize()(clips[:, :, :1])
