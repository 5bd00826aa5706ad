"""What stoker uses of torch.distributed's default group: its store, and its count of collectives.

No caller keeps the group's own store, which would then outlive destroy_process_group().
"""

from __future__ import annotations

import os
import sys
import traceback
from typing import Any

import torch.distributed
from torch.utils.data import get_worker_info

from stoker.errors import log

_is_fork_of_rank = False


def _note_fork() -> None:
    global _is_fork_of_rank
    _is_fork_of_rank = _is_fork_of_rank or _is_initialized()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def _is_initialized() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def is_helper() -> bool:
    """Whether this process is a rank's worker or fork, and so must not speak for it."""
    return _is_fork_of_rank or get_worker_info() is not None


def default_group() -> Any:
    return torch.distributed.group.WORLD if _is_initialized() else None


def store() -> Any:
    """The one through which the ranks met. None without a group, or if this torch hides it."""
    if (group := default_group()) is None:
        return None
    try:
        if hasattr(group, "get_group_store"):
            return group.get_group_store()
        return torch.distributed.distributed_c10d._get_default_store()
    except AttributeError as error:
        log.info("The process group's store is out of reach: %s", error)
        return None


def new_connection() -> Any:
    """For another thread, as a TCPStore serves one call at a time. None if none is needed."""
    shared = innermost = store()
    while hasattr(innermost, "underlying_store"):
        innermost = innermost.underlying_store
    is_tcp = isinstance(innermost, torch.distributed.TCPStore)  # type: ignore[attr-defined]
    return shared.clone() if is_tcp and hasattr(shared, "clone") else None


def collectives_issued() -> int | None:
    """By this process so far, in all its groups. None if this torch or backend does not count."""
    try:
        groups: list[Any] = list(torch.distributed.distributed_c10d._world.pg_map)
        return sum(group._get_sequence_number_for_group() for group in groups)
    except (AttributeError, RuntimeError):
        return None


def is_in_collective(thread: int) -> bool:
    return _modules_on_stack(thread)[:1] == ["torch.distributed.distributed_c10d"]


def is_joined(thread: int) -> bool:
    """Whether it has reached the end of a Join, where it answers the other ranks' collectives."""
    return "torch.distributed.algorithms.join" in _modules_on_stack(thread)


def _modules_on_stack(thread: int) -> list[str]:
    """Innermost first."""
    if (top := sys._current_frames().get(thread)) is None:
        return []
    return [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(top)]
