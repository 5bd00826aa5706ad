"""Unchanged datasets give torch's batches in every kind of loader, and rows are lent safely."""

import io

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision.transforms import v2

from stoker.fetch.rows import InPlaceCollator, allocate_privately
from stoker.images import FastImages
from tests.images import files
from tests.support.compare import assert_same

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
