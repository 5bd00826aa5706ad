"""Keeps the patches in place for as long as any thread of the process is loading."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable

from stoker.images import checks, deferred, jpeg, pillow_ops, recipes, self_tests, torchvision_ops
from stoker.images.patches import Patch

checks.self_tests.update(self_tests.SELF_TESTS)

# A library is patched only once the user's code has imported it.
_waiting: dict[str, Callable[[], list[Patch]]] = {
    "PIL.Image": pillow_ops.make_patches,
    "torchvision.transforms": torchvision_ops.make_v1_patches,
    "torchvision.transforms.v2": torchvision_ops.make_v2_patches,
}
_patches: list[Patch] = []
_lock = threading.RLock()
_users = 0


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


def _find_patches() -> None:
    for name in list(_waiting):
        module = sys.modules.get(name)
        if module is None or getattr(module.__spec__, "_initializing", False):
            continue
        try:
            _patches.extend(_waiting.pop(name)())
        except (AttributeError, KeyError) as error:
            checks.fail(f"{name} lacks {error}")


def acquire() -> str | None:
    """Applies the patches until `release`, or else returns why not. It is all or nothing."""
    global _users
    with _lock:
        if not _users:
            _find_patches()
            if checks.failure is not None:
                return checks.failure
            for patch in _patches:
                if (obstacle := patch.obstacle()) is not None:
                    return obstacle
            deferred.admit_recipes()
            for patch in _patches:
                patch.apply()
        _users += 1
    return None


def release() -> None:
    global _users
    with _lock:
        _users -= 1
        if not _users:
            for patch in _patches:
                patch.revert()


def decode_rgb(data: bytes, box: jpeg.Box, reduction: int) -> recipes.Pixels | None:
    if not jpeg.IS_AVAILABLE or checks.failure is not None or not checks.ready("reduced decode"):
        return None
    return jpeg.decode_rgb(data, box, reduction)


def failure() -> str | None:
    return checks.failure
