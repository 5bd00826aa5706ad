"""A drop-in replacement for PyTorch's DataLoader: the same batches, sooner, with no silent hang."""

import importlib
from typing import TYPE_CHECKING

# Names load on first use, so that the `stoker` command leaves importing torch to the script.
_HOMES = {
    "BucketSampler": "samplers.bucket",
    "DataLoader": "loader",
    "DistributedSampler": "samplers.distributed",
    "MixtureSampler": "samplers.mixture",
    "PerWorker": "per_worker",
    "SharedList": "shared_list",
    "StokerWarning": "errors",
    "cached": "cache.functions",
    "install": "installation",
    "rng": "sample_rng",
}
__all__ = [
    "BucketSampler",
    "DataLoader",
    "DistributedSampler",
    "MixtureSampler",
    "PerWorker",
    "SharedList",
    "StokerWarning",
    "cached",
    "install",
    "rng",
]

if TYPE_CHECKING:
    from stoker.cache.functions import cached
    from stoker.errors import StokerWarning
    from stoker.installation import install
    from stoker.loader import DataLoader
    from stoker.per_worker import PerWorker
    from stoker.sample_rng import rng
    from stoker.samplers.bucket import BucketSampler
    from stoker.samplers.distributed import DistributedSampler
    from stoker.samplers.mixture import MixtureSampler
    from stoker.shared_list import SharedList
else:

    def __getattr__(name: str) -> object:
        if name == "readers":
            return importlib.import_module("stoker.readers")
        if name not in _HOMES:
            raise AttributeError(f"module 'stoker' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"stoker.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
