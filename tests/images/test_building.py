"""An install builds the extension, and goes on without it where there is no compiler."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]

pytestmark = pytest.mark.skipif("IMAGES_CASES" not in os.environ, reason="part of the long mode")


@pytest.mark.parametrize("editable", [False, True], ids=["plain", "editable"])
@pytest.mark.parametrize("has_compiler", [True, False], ids=["compiler", "no-compiler"])
def test_pip_install(tmp_path, editable, has_compiler):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "src", source / "src", ignore=shutil.ignore_patterns("*.so"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    command = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", site]
    settings = {} if has_compiler else {"CC": str(tmp_path / "missing")}
    subprocess.run(
        [*command, *["--editable"] * editable, source], check=True, env=os.environ | settings
    )

    package = (source / "src" if editable else site) / "stoker"
    assert (package / "images" / "context.py").exists()
    assert len(list((package / "images").glob("_kernels*.so"))) == has_compiler
