"""What differs between operating systems."""

from __future__ import annotations

import os
import sys

WINDOWS = sys.platform == "win32"


def on_linux_route() -> bool:
    """Whether memfd, pidfd and /proc are used. STOKER_PORTABLE=1 tries the other route on Linux."""
    return sys.platform == "linux" and os.environ.get("STOKER_PORTABLE") != "1"
