"""Packages that some core tests use, and that an install of the core alone lacks."""

import importlib

PACKAGES = frozenset(
    {"PIL", "albumentations", "av", "cv2", "h5py", "lmdb", "requests", "torchdata", "torchvision"}
)


class _Absent:
    def __init__(self, name):
        self._name = name

    def __getattr__(self, attribute):
        if attribute.startswith(("_", "pytest")):  # as collection asks of every global
            raise AttributeError(attribute)
        raise ModuleNotFoundError(f"No module named {self._name!r}", name=self._name)


def optional(name):
    """Import a module. If it is missing, only the tests that use it get the error.

    That error skips the test under --core, and fails it otherwise.
    """
    package = name.partition(".")[0]
    assert package in PACKAGES
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        return _Absent(package)


def is_missing(error):
    return isinstance(error, ModuleNotFoundError) and error.name in PACKAGES
