"""The self-tests' gate and the spot checks. One mismatch turns the whole fast path off."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from PIL import Image

from stoker.images.counts import ImageCounts, thread

# A prime, so that operations which take turns are all checked.
CHECK_EVERY = 499
EARLY_CHECKS = (2, 37)
MAX_TEST_PIXELS = 10_000

self_tests: dict[str, Callable[[], bool]] = {}
failure: str | None = None  # what differed
_passed: set[str] = set()
_testing: dict[str, int] = {}  # the thread that runs each self-test now
_calls: dict[str, int] = {}

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_testing.clear)


@contextlib.contextmanager
def counting_in(counts: ImageCounts | None) -> Iterator[None]:
    """With None, this thread's calls go to the libraries."""
    outer = thread.counts
    thread.counts = counts
    try:
        yield
    finally:
        thread.counts = outer


def ready(operation: str) -> bool:
    """Whether the operation's self-test has passed. The first call runs it."""
    if operation in _passed:
        return True
    if (Image.MAX_IMAGE_PIXELS or MAX_TEST_PIXELS) < MAX_TEST_PIXELS:
        return False  # Pillow would refuse the test's images
    me = threading.get_ident()
    if operation in _testing or _testing.setdefault(operation, me) != me:
        # The test itself uses the kernel. Other threads take the library's way meanwhile.
        return _testing.get(operation) == me
    try:
        with counting_in(ImageCounts()):
            passed = self_tests[operation]()
        if not passed:
            fail(f"the self-test of {operation} gave another result")
    except Exception as error:
        fail(f"the self-test of {operation} raised {error!r}")
    finally:
        del _testing[operation]
    if failure is None:
        _passed.add(operation)
    return failure is None


def is_testing() -> bool:
    """Whether this thread is running a self-test."""
    return bool(_testing) and threading.get_ident() in list(_testing.values())


def is_due(operation: str) -> bool:
    """Whether this call of the operation is one of those that are compared with the library's."""
    if _testing:
        return False
    _calls[operation] = calls = _calls.get(operation, 0) + 1
    return calls % CHECK_EVERY == 0 or calls in EARLY_CHECKS


def compare(operation: str, ours: Any, by_library: Callable[[], Any]) -> Any:
    """A spot check. Returns the library's result if the two differ."""
    with counting_in(None):
        theirs = by_library()
        if same(ours, theirs):
            return ours
    fail(f"a spot check of {operation} gave another result")
    return theirs


def fail(what: str) -> None:
    global failure
    failure = failure or what


def same(ours: Any, theirs: Any) -> bool:
    if type(ours) is not type(theirs):
        return False
    if isinstance(ours, Image.Image):
        return bool(_describe_image(ours) == _describe_image(theirs))
    if isinstance(ours, torch.Tensor):
        return _describe_tensor(ours) == _describe_tensor(theirs)
    return bool(ours == theirs)


def _describe_image(image: Any) -> tuple[Any, ...]:
    pixels = image.tobytes()
    return image.mode, image.size, image.info.keys(), vars(image).keys(), image.readonly, pixels


def _describe_tensor(tensor: torch.Tensor) -> tuple[Any, ...]:
    # A copy, since numpy() would leave the tensor's storage unresizable.
    values = tensor.as_subclass(torch.Tensor).clone().numpy().tobytes()
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.requires_grad, values
