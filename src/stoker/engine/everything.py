"""What a loader needs in order to load. Importing stoker leaves it to the first loader.

It is imported whole, and before any fork, so that neither an epoch nor a worker pays for it.
"""

from stoker.checkpoint.sampler_state import SamplerInfo
from stoker.checkpoint.subject import Subject
from stoker.engine import staging
from stoker.engine.config import Settings
from stoker.engine.iterator import Iterator
from stoker.engine.loader_state import Record
from stoker.pool.supervisor import Limits

__all__ = ["Iterator", "Limits", "Record", "SamplerInfo", "Settings", "Subject", "staging"]
