"""Each example, run as a user would run it."""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from PIL import Image

EXAMPLES = Path(__file__).parent.parent / "examples"
DEADLINE = 90
SHORT_DEMO = ("--steps", "2", "--rounds", "1")


def run_example(name: str, *arguments: str, status: int = 0) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, str(EXAMPLES / name), *arguments]
    # In a process group of its own, so that a hung example's workers can be ended with it.
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as process:
        try:
            stdout, stderr = process.communicate(timeout=DEADLINE)
        except subprocess.TimeoutExpired:
            _kill_group(process.pid)
            stdout, stderr = process.communicate()
            pytest.fail(f"{name} did not end in {DEADLINE} s:\n{stdout}{stderr}")
        except BaseException:
            _kill_group(process.pid)
            raise
    assert process.returncode == status, stdout + stderr
    return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)


def _kill_group(leader: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)


def only_warning(stderr: str) -> str:
    _, *warnings = stderr.split("StokerWarning:")
    assert len(warnings) == 1, stderr
    return warnings[0]


@pytest.mark.parametrize(
    ("name", "result"),
    [
        ("opencv_transform.py", "32 images, 32 with their landmarks in place"),
        ("silent_hang.py", "epoch 0: 20 samples\nepoch 1: 20 samples\nepoch 2: 20 samples"),
        ("threaded_reads.py", "48 images, 48 with the right pixels"),
        ("lmdb_shards_per_worker.py", "2048 records, 2048 distinct, refilled in 4 workers"),
    ],
    ids=["opencv_transform", "silent_hang", "threaded_reads", "lmdb_shards_per_worker"],
)
def test_example_runs_without_a_warning(name: str, result: str) -> None:
    finished = run_example(name)
    assert result in finished.stdout
    assert "StokerWarning" not in finished.stderr


def test_video_is_read_by_three_workers_and_told_of_its_dropped_frames() -> None:
    finished = run_example("video_frames.py")
    assert "99 of 101 frames from 3 workers, 99 with the right label" in finished.stdout
    assert re.search(r"\blen\b|__len__", only_warning(finished.stderr))


def test_refilled_queue_is_read_where_its_thread_lives() -> None:
    finished = run_example("lmdb_shards.py")
    assert "2048 records, 2048 distinct, refilled in the training process" in finished.stdout
    assert "ready_records" in only_warning(finished.stderr)


def test_demo_gives_equal_losses_and_both_speeds() -> None:
    finished = run_example("demo.py", *SHORT_DEMO)
    assert "The losses are equal" in finished.stdout
    assert re.findall(r"^(\w+) +\d+ images/s", finished.stdout, re.MULTILINE) == ["torch", "stoker"]
    assert "StokerWarning" not in finished.stderr


def test_demo_trains_on_a_folder_and_ignores_stray_files(tmp_path: Path) -> None:
    for name, mode in [("cats/a.JPG", "RGB"), ("cats/b.png", "RGBA"), ("dogs/c.jpg", "L")]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.linear_gradient("L").convert(mode).save(tmp_path / name)
    for stray in ["notes.txt", "cats/._a.JPG", "dogs/broken.jpg"]:
        (tmp_path / stray).write_text("not a photograph")

    finished = run_example("demo.py", str(tmp_path), *SHORT_DEMO)
    assert "3 photographs in 2 classes" in finished.stdout
    assert "The losses are equal" in finished.stdout


@pytest.mark.parametrize(("name", "reason"), [("gone", "is not a folder"), ("", "holds no photo")])
def test_demo_explains_an_unusable_folder(tmp_path: Path, name: str, reason: str) -> None:
    finished = run_example("demo.py", str(tmp_path / name), status=2)
    assert f"{tmp_path / name} {reason}" in finished.stderr
    assert "Traceback" not in finished.stderr
