"""Where the control groups that limit this process are."""

from __future__ import annotations

from pathlib import Path

from stoker.system import on_linux_route

_ROOT = Path("/sys/fs/cgroup")


def folders(controller: str) -> list[Path]:
    """This process's group for a controller, then each group around it."""
    if not on_linux_route():
        return []
    try:
        lines = Path("/proc/self/cgroup").read_text().splitlines()
    except OSError:
        return []
    found = []
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            inner = Path(path.lstrip("/"))
            found += [_ROOT / controllers / part for part in (inner, *inner.parents)]
    return [folder for folder in found if folder.is_dir()]
