"""A drop-in replacement for PyTorch's DataLoader: the same batches, sooner, with no silent hang."""

from stoker.errors import StokerWarning
from stoker.installation import install
from stoker.loader import DataLoader
from stoker.per_worker import PerWorker
from stoker.sample_rng import rng
from stoker.shared_list import SharedList

__all__ = ["DataLoader", "PerWorker", "SharedList", "StokerWarning", "install", "rng"]
