"""What a host's child runs: the ordinary worker, with a job from afar and sealed results."""

from __future__ import annotations

import dataclasses
import faulthandler
import gc
import signal
from collections.abc import Sequence
from typing import NamedTuple

from stoker.fetching.job import Job
from stoker.system import procfs
from stoker.system.shared_file import SharedFile
from stoker.transport import packing
from stoker.transport.channel import Channel
from stoker.transport.slab import Bytes
from stoker.workers import serve
from stoker.workers.arguments import Identity, Wiring
from stoker.workers.cluster import shipment
from stoker.workers.cluster.surroundings import Surroundings
from stoker.workers.messages import Created, Result, SlabUse
from stoker.workers.payload import Parcel

_CRASHES = ("SIGSEGV", "SIGBUS", "SIGABRT", "SIGILL", "SIGFPE")


class Sealed(NamedTuple):
    """A message may hold keys of the user's classes, which the host must not need to know."""

    message: bytes
    is_result: bool = False
    slab: SlabUse | None = None
    spans: Sequence[packing.Span] = ()


class ShippedParcel(Parcel):
    def __init__(self, data: Bytes, surroundings: Surroundings, address: str) -> None:
        self._data, self._surroundings, self._address = data, surroundings, address

    def open(self) -> Job:
        self._surroundings.enter()
        job = shipment.unpack(self._data, self._address)
        if not procfs.was_forked():
            self._surroundings.match_blas()
        return job


class _SealingChannel(Channel):
    def post(self, message: object, file: SharedFile | None = None) -> None:
        if not isinstance(message, Created):
            sealed = Sealed(packing.pack(message).inline or b"")
            if isinstance(message, Result):
                spans = getattr(message.outcome, "spans", ())
                sealed = sealed._replace(is_result=True, slab=message.slab, spans=spans)
            message = sealed
        super().post(message, file)


def main(identity: Identity, wiring: Wiring, parcel: ShippedParcel) -> None:
    gc.freeze()  # Ray's objects must never be finalised here, where its threads are missing
    gc.enable()
    # Ray's handlers would turn every crash into an abort.
    faulthandler.disable()
    for name in _CRASHES:
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_DFL)
    channel = _SealingChannel(wiring.channel.detach())
    serve.main(identity, dataclasses.replace(wiring, channel=channel), parcel)
