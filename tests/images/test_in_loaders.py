"""Unchanged datasets give torch's batches in every kind of loader, and rows are lent safely."""

import io
import random

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision.transforms import v2

from stoker import DataLoader
from stoker.fetch.rows import InPlaceCollator, allocate_privately
from stoker.images import FastImages, _kernels, checks
from tests.doctor.running import examine, marked, of_kind, write
from tests.images import files
from tests.support.compare import assert_like_torch, assert_same, record_run
from tests.support.messages import warns_once

MEAN_STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
PHOTOS = [files.photo(seed, subsampling=seed % 3) for seed in range(12)]
V1 = v1.Compose([v1.Resize(72), v1.CenterCrop(64), v1.ToTensor(), v1.Normalize(*MEAN_STD)])
V2 = v2.Compose(
    [v2.Resize((64, 64)), v2.ToImage(), v2.ToDtype(torch.float32, True), v2.Normalize(*MEAN_STD)]
)


def opened(index):
    return Image.open(io.BytesIO(PHOTOS[index])).convert("RGB")


def in_steps(image):
    for step in V1.transforms:
        image = step(image)
    return image


class Photos(torch.utils.data.Dataset):
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return len(PHOTOS)

    def __getitem__(self, index):
        return self.transform(opened(index)), index


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (V1(opened(index).rotate(random.random(), 2)) for index in range(6))


AUGMENTED = [
    v1.Compose([v1.RandomResizedCrop(90), v1.ColorJitter(0.4, 0.4, 0.4, 0.1), V1]),
    v2.Compose([v2.RandomResizedCrop(90), v2.RandomHorizontalFlip(), v2.RandAugment(), V2]),
]


@pytest.mark.parametrize("transform", AUGMENTED, ids=["v1", "v2"])
@pytest.mark.parametrize("workers", [0, 2])
def test_batches_and_draws_are_torchs(transform, workers):
    assert_like_torch(Photos(transform), batch_size=5, shuffle=True, num_workers=workers)


def test_a_stream_gives_torchs_batches():
    assert_like_torch(Stream(), batch_size=4, num_workers=1)


@pytest.mark.parametrize(
    ("transform", "options"),
    [
        (AUGMENTED[0], {"schedule": "sample"}),
        (AUGMENTED[1], {"schedule": "sample", "num_workers": 2}),
        (V1, {"threads": 3}),
        (V2, {"threads": 3, "num_workers": 2}),
        (AUGMENTED[0], {"num_workers": 1, "multiprocessing_context": "spawn"}),
    ],
    ids=["by-sample", "by-sample-in-workers", "threads", "threads-in-workers", "spawn"],
)
def test_every_way_of_loading_takes_the_fast_path(transform, options):
    plain = {**options, "multiprocessing_context": None, "fast_images": False}
    with DataLoader(Photos(transform), 6, **plain) as loader:
        expected = record_run(loader, [None])
        assert loader.stats().fast_image_share is None
        assert loader.stats().fast_image_note == "fast_images=False"
    with DataLoader(Photos(transform), 6, **options) as loader:
        assert_same(record_run(loader, [None]), expected)
        assert loader.stats().fast_image_share > 0.7


def test_hugging_faces_image_feature():
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_dict({"image": [{"bytes": data} for data in PHOTOS]})
    rows = rows.cast_column("image", datasets.Image())
    rows.set_transform(lambda batch: {"x": [V1(each.convert("RGB")) for each in batch["image"]]})
    loader = DataLoader(rows, 4, num_workers=2)
    assert_same(list(loader), list(torch.utils.data.DataLoader(rows, 4)))
    assert loader.stats().fast_image_share == 1


@pytest.mark.linux_only
def test_a_mismatch_in_the_workers_warns_once(monkeypatch):
    monkeypatch.setattr(checks, "_passed", set())
    monkeypatch.setattr(_kernels, "resample", lambda source, out, *rest: out.fill(0))
    loader = DataLoader(Photos(V1), 3, num_workers=2)
    with warns_once("do not match", "fast_images=False"):
        assert_same(list(loader), list(torch.utils.data.DataLoader(Photos(V1), 3)))
    assert "self-test of resize" in str(loader.stats())


def test_the_doctor_names_the_line_that_is_left_to_pillow(tmp_path):
    script = write(
        tmp_path,
        """
        import numpy
        from PIL import Image, ImageFilter

        class Blurred(Dataset):
            def __len__(self):
                return 10_000

            def __getitem__(self, index):
                image = Image.new("RGB", (400, 400)).resize((300, 300))
                return numpy.array(image.filter(ImageFilter.GaussianBlur(2)))  # slow

        for batch in DataLoader(Blurred(), 4):
            pass
        """,
    )
    (loader,) = examine(script, seconds=0.7)["loaders"]
    (finding,) = of_kind(loader, "images")
    assert [finding["line"]] == marked(script, "slow")
    assert "% of the image work took the fast path" in finding["message"]
    assert {each["file"] for each in of_kind(loader, "line")} == {str(script)}


def collate_in_place(load, skipped=()):
    """The batch, and the addresses at which the samples' first fields were made."""
    samples = []
    addresses = []
    with FastImages():
        collator = InPlaceCollator(6, allocate_privately, promotes=False)
        for row in range(6):
            samples.append(load(row))
            addresses.append(samples[-1][0].data_ptr())
            if row in skipped:
                samples.pop()
            else:
                collator.add(samples, -1, row)
        return collator.collate(samples), addresses


def stacked(load, skipped=()):
    return torch.utils.data.default_collate([load(row) for row in range(6) if row not in skipped])


@pytest.mark.usefixtures("unchecked")
class TestLentRows:
    @pytest.mark.parametrize("transform", [V1, in_steps, lambda image: V1(image).mul_(2)])
    def test_images_after_the_first_are_made_in_the_batch(self, transform):
        def load(row):
            return transform(opened(row)), row

        collate_in_place(load)  # the self-tests make tensors too
        batch, addresses = collate_in_place(load)
        assert_same(batch, stacked(load))
        assert addresses[1:] == [image.data_ptr() for image in batch[0][1:]]

    @pytest.mark.parametrize(
        "keep",
        [lambda t: t, lambda t: t[1], torch.Tensor.numpy, torch.Tensor.detach],
        ids=["tensor", "view", "array", "detached"],
    )
    @pytest.mark.parametrize("skipped", [(), (3,)])
    def test_what_the_dataset_keeps_is_apart_from_the_batch(self, keep, skipped):
        def load(row):
            image = V1(opened(row))
            if row == 3:
                kept.append(keep(image))
            return image, row

        kept = []
        batch, _ = collate_in_place(load, skipped)
        assert_same(batch, stacked(load, skipped))
        batch[0].zero_()
        assert np.array_equal(kept[0], keep(V1(opened(3))))

    @pytest.mark.parametrize(
        "change",
        [
            lambda t: (t.transpose(1, 2), t + 1),
            lambda t: (t.transpose_(1, 2), t + 1),
            lambda t: (t + 1, t),
            lambda t: (t, t),
            lambda t: (t.flip(0), V1(opened(9))),
        ],
    )
    def test_a_sample_may_do_something_else_with_its_row(self, change):
        def load(row):
            image = V1(opened(row))
            return change(image) if row == 3 else (image, image + 1)

        assert_same(collate_in_place(load)[0], stacked(load))

    def test_a_dropped_sample_leaves_no_gap(self):
        def load(row):
            return V1(opened(row)), row

        assert_same(collate_in_place(load, (2, 5))[0], stacked(load, (2, 5)))

    def test_v2s_images_are_copied_into_planes(self):
        def load(row):
            return V2(opened(row)), row

        batch, _ = collate_in_place(load)
        assert_same(batch, stacked(load))
        assert batch[0].is_contiguous()
