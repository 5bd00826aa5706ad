"""The loaders under comparison, by name. Each is imported only in the process that measures it."""

from collections.abc import Callable, Iterable
from typing import Any

# Takes a dataset and the keyword arguments of torch's loader; the result is iterated once an epoch.
LoaderFactory = Callable[..., Iterable[Any]]

BASELINE = "torch"
SUBJECT = "stoker"


def import_torch() -> LoaderFactory:
    from torch.utils.data import DataLoader

    return DataLoader


def import_stoker() -> LoaderFactory:
    from stoker import DataLoader

    return DataLoader


LOADERS: dict[str, Callable[[], LoaderFactory]] = {BASELINE: import_torch, SUBJECT: import_stoker}
