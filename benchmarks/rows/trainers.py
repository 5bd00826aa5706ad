"""Whole training runs of timm and ultralytics, as `python SCRIPT` and as `stoker run SCRIPT`.

The script is the same file for both, and knows nothing of stoker. It trains on the CPU, from random
weights, on 500x375 JPEGs that are made here. Times are wall-clock: of the whole command, imports
included, and of the training alone, as the script reads its clock. Both runs must end with the same
weights. The libraries are those of tests/libraries/requirements.txt.
"""

import os
import random
import shutil
import subprocess
import sys
import time
from functools import partial
from importlib.resources import files
from pathlib import Path

from benchmarks.files import write_image_folder, write_jpegs
from benchmarks.harness import Bench, ratios, row

SIZE = 500, 375
OFFLINE = {"HF_HUB_OFFLINE": "1", "YOLO_OFFLINE": "true"}
ENDING = """
weights = sum(float(p.detach().double().abs().sum()) for p in model.parameters())
print("result", time.perf_counter() - began, weights.hex())
"""
TIMM = """
import time, timm.optim, timm.utils, torch
from timm.data import create_dataset, create_loader

timm.utils.random_seed(0)
model = timm.create_model("mobilenetv3_small_050", num_classes=10)
optimizer = timm.optim.create_optimizer_v2(model, "sgd", lr=0.01)
loader = create_loader(
    create_dataset("", "."), 128, 32, is_training=True, auto_augment="rand-m9-mstd0.5",
    interpolation="random", re_prob=0.25, num_workers=2, device=torch.device("cpu"),
)
began = time.perf_counter()
for epoch in range(2):
    for images, labels in loader:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
"""
ULTRALYTICS = """
import time
from ultralytics import YOLO

model = YOLO("yolo11n.yaml")
began = time.perf_counter()
model.train(
    data="data.yaml", epochs=2, imgsz=160, batch=16, device="cpu", pretrained=False, amp=False,
    plots=False, close_mosaic=1, project="runs", exist_ok=True,
)
"""


def train(folder: Path, *prefix: str) -> tuple[float, float, str]:
    """Seconds in all, seconds of training, and a checksum of the weights."""
    began = time.perf_counter()
    done = subprocess.run(
        [sys.executable, *prefix, "train.py"],
        cwd=folder,
        env={**os.environ, **OFFLINE, "YOLO_CONFIG_DIR": str(folder)},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise RuntimeError(done.stderr[-2000:])
    _, seconds, weights = done.stdout.splitlines()[-1].split()
    return time.perf_counter() - began, float(seconds), weights


def compare(bench: Bench, script: str) -> None:
    (bench.folder / "train.py").write_text(script + ENDING)
    plain, served = (
        partial(train, bench.folder),
        partial(train, bench.folder, "-m", "stoker", "run"),
    )
    runs = bench.take_turns({"torch": plain, "stoker": served})
    if len({weights for results in runs.values() for *_, weights in results}) != 1:
        raise RuntimeError("the runs ended with different weights")
    for place, what in enumerate(("whole command", "training")):
        torchs, stokers = ([result[place] for result in runs[name]] for name in runs)
        bench.report(f"{what}, seconds with torch", torchs)
        bench.report(f"{what}, speed-up", ratios(torchs, stokers))


@row("timm", "timm's loader, with RandAugment, training MobileNetV3")
def with_timm(bench: Bench) -> None:
    write_image_folder(bench.folder, 64, 384, SIZE)
    compare(bench, TIMM)


@row("ultralytics", "ultralytics training YOLO11n")
def with_ultralytics(bench: Bench) -> None:
    rng = random.Random(0)
    for split, count in (("train", 96), ("val", 16)):
        images, labels = (bench.folder / part / split for part in ("images", "labels"))
        images.mkdir(parents=True)
        labels.mkdir(parents=True)
        write_jpegs(images, count, SIZE)
        for image in sorted(images.iterdir()):
            box = (rng.uniform(0.3, 0.6) for _ in range(4))
            (labels / f"{image.stem}.txt").write_text(f"0 {' '.join(map(str, box))}\n")
    (bench.folder / "data.yaml").write_text(
        f"path: {bench.folder}\ntrain: images/train\nval: images/val\nnames: [thing]\n"
    )
    # It would download a font of this name, though it draws nothing.
    (bench.folder / "Ultralytics").mkdir()
    font = files("matplotlib") / "mpl-data" / "fonts" / "ttf" / "DejaVuSans.ttf"
    shutil.copy(str(font), bench.folder / "Ultralytics" / "Arial.ttf")
    compare(bench, ULTRALYTICS)
