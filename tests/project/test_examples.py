"""Each example, run as a script."""

import re
import runpy
import sys
from pathlib import Path

import pytest
from PIL import Image

from tests.support.processes import linux_only, run_as_main, run_script

EXAMPLES = Path(__file__).parents[2] / "examples"
SHORT_DEMO = ("--steps", "2", "--rounds", "1")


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
        ("cached_volumes.py", "16 hits, 8 misses"),
    ],
    ids=["opencv_transform", "silent_hang", "threaded_reads", "lmdb_per_worker", "cached_volumes"],
)
def test_example_runs_without_a_warning(name: str, result: str, tmp_path: Path) -> None:
    stdout, stderr = run_as_main(tmp_path, EXAMPLES / name)
    assert result in stdout
    assert "StokerWarning" not in stderr


def test_video_is_read_by_three_workers_and_told_of_its_dropped_frames(tmp_path: Path) -> None:
    stdout, stderr = run_as_main(tmp_path, EXAMPLES / "video_frames.py")
    assert "99 of 101 frames from 3 workers, 99 with the right label" in stdout
    assert re.search(r"\blen\b|__len__", only_warning(stderr))


def test_refilled_queue_is_read_where_its_thread_lives(tmp_path: Path) -> None:
    stdout, stderr = run_as_main(tmp_path, EXAMPLES / "lmdb_shards.py")
    assert "2048 records, 2048 distinct, refilled in the training process" in stdout
    assert "ready_records" in only_warning(stderr)


def test_demo_gives_equal_losses_and_both_speeds(tmp_path: Path) -> None:
    source = (EXAMPLES / "demo.py").read_text()
    stdout, stderr = run_script(tmp_path, source, arguments=SHORT_DEMO)
    assert "The losses are equal" in stdout
    assert re.findall(r"^(\w+) +\d+ images/s", stdout, re.MULTILINE) == ["torch", "stoker"]
    assert "StokerWarning" not in stderr


def run_demo_here(monkeypatch: pytest.MonkeyPatch, *arguments: str) -> None:
    monkeypatch.setattr(sys, "argv", ["demo.py", *arguments])
    runpy.run_path(str(EXAMPLES / "demo.py"), run_name="__main__")


@linux_only
@pytest.mark.usefixtures("one_torch_thread")
def test_demo_trains_on_a_folder_and_ignores_stray_files(tmp_path, monkeypatch, capsys) -> None:
    for name, mode in [("cats/a.JPG", "RGB"), ("cats/b.png", "RGBA"), ("dogs/c.jpg", "L")]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.linear_gradient("L").convert(mode).save(tmp_path / name)
    for stray in ["notes.txt", "cats/._a.JPG", "dogs/broken.jpg"]:
        (tmp_path / stray).write_text("not a photograph")

    run_demo_here(monkeypatch, str(tmp_path), *SHORT_DEMO)
    stdout = capsys.readouterr().out
    assert "3 photographs in 2 classes" in stdout
    assert "The losses are equal" in stdout


@pytest.mark.parametrize(("name", "reason"), [("gone", "is not a folder"), ("", "holds no photo")])
def test_demo_explains_an_unusable_folder(tmp_path, monkeypatch, capsys, name, reason) -> None:
    with pytest.raises(SystemExit, match="2"):
        run_demo_here(monkeypatch, str(tmp_path / name))
    assert f"{tmp_path / name} {reason}" in capsys.readouterr().err
