"""What a worker observes about its own copy of the dataset, for the training process to judge."""

from __future__ import annotations

import contextlib
import copy
import itertools
import os
import pickle
import random
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from stoker.audit import graph
from stoker.audit.provisions import own_generators
from stoker.audit.rules import cursors
from stoker.audit.scene import Scene
from stoker.fetching import random_state
from stoker.fetching.job import Job
from stoker.transport.packing import is_plain

_MOST_DIGESTS = 256
_VALUES_HASHED = 1024
_DRAWS_SEARCHED = 20_000


@dataclass
class Evidence:
    digests: list[int] = field(default_factory=list)
    # Per generator of the dataset's that was drawn from, marks that equal streams have in common.
    streams: dict[str, set[int]] = field(default_factory=dict)
    late_generators: dict[str, bytes] = field(default_factory=dict)  # made by the first sample
    cores: frozenset[int] | None = None
    has_cursor: bool = False


class Witness:
    """Made once worker_init_fn has run, since that is where users split and reseed."""

    def __init__(self, job: Job, inherited: Mapping[str, bytes]) -> None:
        self._job = job
        scene = Scene(job, loads_here=True)
        _put_back(scene.nodes, inherited)
        # Seeded for each sample, generators have nothing to show, and nothing to hand on.
        nodes = Scene(job, loads_here=True).nodes if inherited else scene.nodes
        self.generators = {} if job.by_sample else own_generators(nodes)
        self._undrawn = {name: copy.deepcopy(found) for name, found in self.generators.items()}
        self._may_repeat = job.is_stream or any(reader.ignores_key for reader in scene.readers)
        self._digests_wanted = _MOST_DIGESTS if self._may_repeat else 0
        self._first: Evidence | None = Evidence(
            cores=frozenset(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None,
            has_cursor=next(cursors.find(scene), None) is not None,
        )

    def after_batch(self, samples: Any) -> Evidence | None:
        evidence, self._first = self._first, None
        if evidence is not None and not self._job.by_sample:
            self._adopt_late_generators(evidence)
        if evidence is None and not self._digests_wanted and not self._undrawn:
            return None
        evidence = evidence or Evidence()
        if isinstance(samples, list | tuple):
            with contextlib.suppress(Exception):
                evidence.digests = [digest(sample) for sample in samples[: self._digests_wanted]]
            self._digests_wanted = max(0, self._digests_wanted - len(samples))
        for name, start in list(self._undrawn.items()):
            if random_state.get_state(start) != random_state.get_state(self.generators[name]):
                evidence.streams[name] = _stream_marks(start, self.generators[name])
                del self._undrawn[name]
        return evidence

    def _adopt_late_generators(self, evidence: Evidence) -> None:
        for name, generator in own_generators(Scene(self._job, loads_here=True).nodes).items():
            if name not in self.generators:
                evidence.late_generators[name] = pickle.dumps(generator)
                evidence.streams[name] = {_state_mark(generator)}
            self.generators[name] = generator


def _put_back(nodes: Sequence[graph.Node], generators: Mapping[str, bytes]) -> None:
    """Give a replacement the generators that its predecessor made while loading."""
    owners = {node.path: node.value for node in nodes} if generators else {}
    for path, data in generators.items():
        owner, _, name = path.rpartition(".")
        if owner in owners and name.isidentifier():
            with contextlib.suppress(AttributeError):
                setattr(owners[owner], name, pickle.loads(data))


def _state_mark(generator: Any) -> int:
    return zlib.crc32(pickle.dumps(random_state.get_state(generator)))


def _stream_marks(start: Any, current: Any) -> set[int]:
    """The state it is in, and the state it began in if it has run on from there unseeded."""
    upcoming = _raw_draws(copy.deepcopy(current), 8)[2:6]
    ran_on = upcoming.tobytes() in _raw_draws(copy.deepcopy(start), _DRAWS_SEARCHED).tobytes()
    return {_state_mark(current), *([_state_mark(start)] if ran_on else [])}


def _raw_draws(generator: Any, count: int) -> np.ndarray[Any, Any]:
    if isinstance(generator, torch.Generator):
        draws = torch.empty(count, dtype=torch.int16, device=generator.device)
        return draws.random_(generator=generator).cpu().numpy()
    if isinstance(generator, random.Random):
        return np.frombuffer(generator.randbytes(4 * count), np.uint32)
    if isinstance(generator, np.random.RandomState):
        return np.frombuffer(generator.bytes(4 * count), np.uint32)
    return np.asarray(getattr(generator, "bit_generator", generator).random_raw(count))


def digest(value: Any, running: int = 0, depth: int = 4) -> int:
    """Equal for equal samples in any process. Large arrays are sampled."""
    if is_plain(value):
        flat = value.reshape(-1)
        value = flat[:: max(1, len(flat) // _VALUES_HASHED)].clone().view(torch.uint8).numpy()
        return zlib.crc32(value, running)
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        step = max(1, value.size // _VALUES_HASHED)
        return zlib.crc32(value.flat[::step].tobytes(), running)
    if isinstance(value, str | bytes):
        text = value if len(value) <= 1 << 16 else value[:: len(value) >> 15]
        return zlib.crc32(text if isinstance(text, bytes) else ascii(text).encode(), running)
    if type(value) in graph.ATOMS:
        return zlib.crc32(repr(value).encode(), running)
    if hasattr(value, "getdata") and hasattr(value, "resize"):  # a Pillow image
        return zlib.crc32(value.resize((16, 16), 0).tobytes(), running)
    if isinstance(value, Mapping):
        value = value.values()
    elif not isinstance(value, list | tuple):
        value = graph.attributes(value).values()
    for part in itertools.islice(value, 32 if depth else 0):
        running = digest(part, running, depth - 1)
    return running
