"""How the kernel schedules threads that share the GIL."""

from __future__ import annotations

import contextlib
import os


def stop_preempting() -> None:
    """When the calling thread wakes, it no longer takes the core from one that is running.

    That one usually holds the GIL, so the kernel would only have to switch back. Its share of the
    cores stays the same, and a policy that the user has chosen is left alone.
    """
    with contextlib.suppress(AttributeError, OSError):  # Linux alone has it, and sandboxes refuse
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
