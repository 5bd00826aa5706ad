"""Where the control groups that limit this process are."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from stoker.system import on_linux_route

_VERSION_2 = ""  # as /proc/self/cgroup names its controllers


class Mount(NamedTuple):
    """A mounted cgroup hierarchy."""

    controllers: list[str]
    group: PurePosixPath  # the one at its top, which in a container is the container's own
    folder: Path


def folders(controller: str) -> list[Path]:
    """This process's group for a controller, then each group around it."""
    if not on_linux_route():
        return []
    found = locate(controller, _read("/proc/self/cgroup"), _mounts())
    return list(filter(os.path.isdir, found))


def locate(controller: str, memberships: str, mounts: list[Mount]) -> Iterator[Path]:
    groups = {
        name: PurePosixPath(path)
        for names, path in re.findall(r"^\d+:([^:]*):(.*)", memberships, re.MULTILINE)
        for name in names.split(",")
    }
    # Where both versions are mounted, a controller that is bound to the first is not in the second.
    name = controller if controller in groups else _VERSION_2
    group = groups.get(name)
    usable = [mount for mount in mounts if name in mount.controllers]
    if group is None or not usable:
        return
    # A process can be in a group that no mount shows. The container's own is then the best guess.
    mount = usable[-1]
    inner = PurePosixPath()
    for other in usable:
        if group.is_relative_to(other.group) and ".." not in group.relative_to(other.group).parts:
            mount = other
            inner = group.relative_to(other.group)
    yield from (mount.folder / part for part in (inner, *inner.parents))


def parse_mounts(mountinfo: str) -> list[Mount]:
    mounts = []
    for line in mountinfo.split("\n"):
        place, _, source = (half.split(" ") for half in line.partition(" - "))
        if source[0] in ("cgroup", "cgroup2"):
            controllers = source[-1].split(",") if source[0] == "cgroup" else [_VERSION_2]
            group, folder = map(_unescape, place[3:5])
            mounts.append(Mount(controllers, PurePosixPath(group), Path(folder)))
    return mounts


@functools.cache
def _mounts() -> list[Mount]:
    return parse_mounts(_read("/proc/self/mountinfo"))


def _unescape(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), path)


def _read(path: str) -> str:
    try:
        return os.fsdecode(Path(path).read_bytes())
    except OSError:
        return ""
