"""What a loader needs in order to load. Importing stoker leaves it to the first loader.

It is imported whole, and before any fork, so that neither an epoch nor a worker pays for it.
"""

from stoker.iteration import staging
from stoker.iteration.iterator import Iterator
from stoker.iteration.record import Record
from stoker.iteration.settings import Settings
from stoker.resume.sampling import Sampling
from stoker.resume.subject import Subject
from stoker.workers.supervisor import Limits

__all__ = ["Iterator", "Limits", "Record", "Sampling", "Settings", "Subject", "staging"]
