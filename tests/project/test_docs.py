"""The documents' links lead somewhere, and the code is layered as they say."""

import ast
import functools
import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "src" / "stoker"
DOCUMENTS = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def prose(document):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", document.read_text(encoding="utf-8"))


def links(document):
    text = re.sub(r"`[^`\n]*`", "", prose(document))
    return re.findall(r"\]\(([^)\s]+)", text) + re.findall(r"(?m)^\[[^\]^]+\]: +(\S+)", text)


def anchors(document):
    """As GitHub makes them."""
    found = set()
    for heading in re.findall(r"(?m)^#+ +(.*?) *$", prose(document)):
        slug = name = re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")
        repeat = 0
        while name in found:
            repeat += 1
            name = f"{slug}-{repeat}"
        found.add(name)
    return found


def resolves(link, document):
    parts = urlsplit(link)
    if parts.scheme or parts.netloc:
        return True
    target = document.parent / unquote(parts.path) if parts.path else document
    if target.exists() and parts.fragment and target.suffix == ".md":
        return unquote(parts.fragment) in anchors(target)
    return target.exists()


@pytest.mark.parametrize("document", DOCUMENTS, ids=lambda document: document.name)
def test_relative_links_resolve(document):
    assert {link for link in links(document) if not resolves(link, document)} == set()


def layers():
    """The row of each package in the architecture's table."""
    section = prose(ROOT / "docs" / "architecture.md").split("## Packages")[1].split("\n## ")[0]
    cells = re.findall(r"(?m)^\| (`.*?) \|", section)
    return {name: row for row, cell in enumerate(cells) for name in re.findall(r"`(\w+)`", cell)}


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = path.relative_to(PACKAGE.parent).parts[: -node.level]
            module = ".".join(filter(None, [*start, node.module]))
            yield from (f"{module}.{alias.name}" for alias in node.names)


@functools.cache
def imports():
    """Each pair of an importing and an imported package, or top-level module, of stoker."""
    return {
        (path.relative_to(PACKAGE).parts[0].removesuffix(".py"), name.split(".")[1])
        for path in PACKAGE.rglob("*.py")
        for name in imported_names(path)
        if name.startswith("stoker.")
    }


def test_the_table_lists_the_packages_that_exist():
    packages = {path.parent.name for path in PACKAGE.glob("*/__init__.py")}
    modules = {path.stem for path in PACKAGE.glob("*.py")}
    assert layers().keys() - modules == packages - {"readers"}


def test_imports_point_down_the_table():
    row = layers()
    listed = {pair for pair in imports() if row.keys() >= set(pair)}
    assert listed
    assert {(user, used) for user, used in listed if row[used] < row[user]} == set()


def test_readers_use_only_the_samplers_and_the_image_kernels():
    used = {used for user, used in imports() if user == "readers"}
    assert used & layers().keys() <= {"samplers", "images"}
