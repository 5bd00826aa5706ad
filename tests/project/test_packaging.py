"""The package installs from a wheel and from git, and works outside the checkout."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.processes import run_script

ROOT = Path(__file__).resolve().parents[2]


def run(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def wheel(source):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", source / "dist", source)
    (built,) = (source / "dist").glob("stoker-*.whl")
    return built


def git_url(source):
    settings = ["user.name=Test", "user.email=test@example.invalid", "commit.gpgsign=false"]
    run("git", "init", cwd=source)
    run("git", "add", ".", cwd=source)
    run("git", *(part for s in settings for part in ("-c", s)), "commit", "-m", "Test", cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("publish", [wheel, git_url])
def test_an_installed_copy_loads_batches(publish, tmp_path):
    # A copy of the working tree, so that uncommitted changes are tested too.
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "src", source / "src")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, publish(source))
    shutil.rmtree(source)

    stdout, stderr = run_script(
        tmp_path,
        """
        import stoker

        print(stoker.__file__)
        print([batch.tolist() for batch in stoker.DataLoader(range(5), 2, num_workers=2)])
        """,
        env={"PYTHONPATH": str(site)},
    )
    assert stdout.splitlines() == [str(site / "stoker" / "__init__.py"), "[[0, 1], [2, 3], [4]]"]
    assert stderr == ""
    assert (site / "stoker" / "py.typed").exists()
