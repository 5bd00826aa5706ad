"""Train a small network on real photographs with torch's loader and with stoker's.

The dataset, the network and the seed are the same, so the losses must be equal to the last bit.
"""

import argparse
import random
import statistics
import sys
import tempfile
import time
from importlib.resources import files
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

import stoker

LOADERS: dict[str, type[DataLoader]] = {"torch": DataLoader, "stoker": stoker.DataLoader}
BATCH_SIZE = 64
WORKERS = 2
MOST_PHOTOS = 1000
SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp")
SAMPLE_PHOTOS = (
    "astronaut.png",
    "chelsea.png",
    "coffee.png",
    "hubble_deep_field.jpg",
    "ihc.png",
    "motorcycle_left.png",
    "retina.jpg",
    "rocket.jpg",
)


class Photos(Dataset[tuple[Tensor, int]]):
    """`length` random crops, going round the labelled photographs."""

    def __init__(self, photos: list[tuple[Path, int]], length: int) -> None:
        self.photos = photos
        self.length = length
        self.transform = transforms.Compose(
            [
                transforms.RandomResizedCrop(224),
                transforms.RandomHorizontalFlip(),
                transforms.ToTensor(),
                transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
            ]
        )

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        path, label = self.photos[index % len(self.photos)]
        with Image.open(path) as image:
            # A camera's JPEG decoded at full size would stretch the demo to minutes.
            image.draft("RGB", (448, 448))
            return self.transform(image.convert("RGB")), label


def write_sample_photos(folder: Path) -> None:
    """Save the photographs in scikit-image's wheel as JPEGs of ImageNet's size."""
    for name in SAMPLE_PHOTOS:
        with (files("skimage") / "data" / name).open("rb") as file:
            image = Image.open(file).convert("RGB")
        image.thumbnail((500, 500))
        image.save(folder / f"{Path(name).stem}.jpg", quality=92)


def find_photos(folder: Path) -> list[tuple[Path, int]]:
    """Label photographs by their subfolder. Those outside any subfolder are a class each."""
    paths = [
        path.relative_to(folder)
        for path in sorted(folder.rglob("*"))
        if path.suffix.lower() in SUFFIXES
    ]
    random.Random(0).shuffle(paths)
    photos: list[tuple[Path, int]] = []
    labels: dict[str, int] = {}
    for path in paths:
        if not any(part.startswith(".") for part in path.parts) and is_image(folder / path):
            photos.append((folder / path, labels.setdefault(path.parts[0], len(labels))))
        if len(photos) == MOST_PHOTOS:
            break
    return photos


def is_image(path: Path) -> bool:
    try:
        with Image.open(path) as image:
            image.draft("RGB", (1, 1))
            image.load()
    except (OSError, Image.DecompressionBombError):
        print(f"Ignoring {path}: Pillow cannot read it.", file=sys.stderr)
        return False
    return True


def train(loader_class: type[DataLoader], dataset: Photos, classes: int) -> list[float]:
    torch.manual_seed(0)
    # Tiny, so that the loop waits for data as it would in front of a GPU.
    network = nn.Sequential(
        nn.Conv2d(3, 16, kernel_size=2, stride=16),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(),
        # With a single class every loss would be zero, and equal whatever was loaded.
        nn.Linear(64, max(classes, 2)),
    )
    optimizer = torch.optim.Adam(network.parameters(), lr=0.02)
    losses = []
    for images, labels in loader_class(dataset, BATCH_SIZE, shuffle=True, num_workers=WORKERS):
        loss = nn.functional.cross_entropy(network(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def compare(photos: list[tuple[Path, int]], steps: int, rounds: int) -> None:
    classes = len({label for _, label in photos})
    print(
        f"{len(photos)} photographs in {classes} classes; "
        f"{steps} steps of {BATCH_SIZE} crops, {WORKERS} workers"
    )
    # The training step's idle OpenMP threads would spin on cores that the workers need.
    torch.set_num_threads(1)
    # Untimed, so that whichever goes first does not pay for lazy imports and cold files.
    for loader_class in LOADERS.values():
        train(loader_class, Photos(photos, WORKERS * BATCH_SIZE), classes)

    dataset = Photos(photos, steps * BATCH_SIZE)
    rates: dict[str, list[float]] = {name: [] for name in LOADERS}
    losses: dict[str, list[float]] = {}
    for turn in range(rounds):
        for name in reversed(LOADERS) if turn % 2 else LOADERS:
            started = time.perf_counter()
            losses[name] = train(LOADERS[name], dataset, classes)
            rates[name].append(len(dataset) / (time.perf_counter() - started))
        if losses["torch"] != losses["stoker"]:
            sys.exit(f"The losses differ.\ntorch:  {losses['torch']}\nstoker: {losses['stoker']}")

    speeds = {name: statistics.median(rates[name]) for name in LOADERS}
    for name, speed in speeds.items():
        first, last = losses[name][0], losses[name][-1]
        print(f"{name:<7}{speed:6.0f} images/s   loss {first:.6f} -> {last:.6f}")
    ratio = speeds["stoker"] / speeds["torch"]
    print(f"The losses are equal at every step. stoker ran at {ratio:.2f}x torch's speed.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "folder",
        nargs="?",
        type=Path,
        help="photographs, flat or in one subfolder per class (default: scikit-image's)",
    )
    parser.add_argument("--steps", type=int, default=12, help="steps in a round (default: 12)")
    parser.add_argument("--rounds", type=int, default=4, help="rounds per loader (default: 4)")
    arguments = parser.parse_args()
    if arguments.steps < 1 or arguments.rounds < 1:
        parser.error("--steps and --rounds must be at least 1")

    with tempfile.TemporaryDirectory() as temporary:
        if arguments.folder is None:
            folder = Path(temporary)
            write_sample_photos(folder)
        else:
            folder = arguments.folder.expanduser()
        if not folder.is_dir():
            parser.error(f"{folder} is not a folder")
        photos = find_photos(folder)
        if not photos:
            parser.error(f"{folder} holds no photographs (looked for {', '.join(SUFFIXES)})")
        compare(photos, arguments.steps, arguments.rounds)


if __name__ == "__main__":
    main()
