"""The entry point of a worker on a Ray node: the ordinary worker loop, with opaque results."""

from __future__ import annotations

import dataclasses
import faulthandler
import gc
import signal
from collections.abc import Sequence
from typing import NamedTuple

from stoker.fetch.spec import FetchSpec
from stoker.ray import payload
from stoker.ray.payload import ProcessEnv
from stoker.system import procfs
from stoker.system.shared_file import SharedFile
from stoker.transport import packing
from stoker.transport.channel import Channel
from stoker.transport.slab import Bytes
from stoker.worker.arguments import WorkerChannels, WorkerSetup
from stoker.worker.main import run_worker
from stoker.worker.payload import PickledSpec
from stoker.worker.protocol import Created, Result, SlabUse

_CRASH_SIGNALS = ("SIGSEGV", "SIGBUS", "SIGABRT", "SIGILL", "SIGFPE")


class OpaqueMessage(NamedTuple):
    """A worker's message, still pickled: it may hold classes that the host cannot import."""

    message: bytes
    is_result: bool = False
    slab: SlabUse | None = None
    spans: Sequence[packing.Span] = ()


class SpecPayload(PickledSpec):
    """The pickled fetch spec from the training process, with the environment to unpickle it in."""

    def __init__(self, data: Bytes, env: ProcessEnv, address: str) -> None:
        self._data = data
        self._env = env
        self._address = address

    def open(self) -> FetchSpec:
        self._env.apply()
        spec = payload.unpack(self._data, self._address)
        if not procfs.was_forked():
            self._env.match_blas()
        return spec


class _OpaqueChannel(Channel):
    """The worker's end of the channel, which wraps each message in an `OpaqueMessage`."""

    def post(self, message: object, file: SharedFile | None = None) -> None:
        if not isinstance(message, Created):
            opaque = OpaqueMessage(packing.pack(message).inline or b"")
            if isinstance(message, Result):
                spans = getattr(message.outcome, "spans", ())
                opaque = opaque._replace(is_result=True, slab=message.slab, spans=spans)
            message = opaque
        super().post(message, file)


def main(setup: WorkerSetup, channels: WorkerChannels, spec: SpecPayload) -> None:
    gc.freeze()  # Ray's objects must never be finalised here, where its threads are missing
    gc.enable()
    # Ray's handlers would turn every crash into an abort.
    faulthandler.disable()
    for name in _CRASH_SIGNALS:
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_DFL)
    channel = _OpaqueChannel(channels.channel.detach())
    run_worker(setup, dataclasses.replace(channels, channel=channel), spec)
