"""What happens to a batch between its arrival and the loop, and the thread that does it."""

from __future__ import annotations

import contextlib
import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import torch

from stoker.compat import accelerator, torch_private
from stoker.transport.channel import Channel, wait_for
from stoker.transport.slab import Bytes, Lease

_MAX_WATCH_SECONDS = 0.1  # at a time, since the interpreter's exit waits for the thread


def will_pin(device: str) -> bool:
    """Whether pin_memory=True has an effect here."""
    if device:
        _warn(f"pin_memory_device={device!r} is deprecated and ignored: the accelerator is used.")
    if accelerator.available_kind() is None:
        _warn("'pin_memory' is set, but no accelerator is found, so memory is not pinned.")
        return False
    if torch.backends.mps.is_available():
        _warn("'pin_memory' is set, but is not supported on MPS, so memory is not pinned.")
        return False
    return True


def _warn(message: str) -> None:
    warnings.warn(message, UserWarning, stacklevel=6)


class Incoming:
    """A batch on its way to a stage, with the leases that keep its shared buffer from reuse."""

    def __init__(self, value: Any, lent: Sequence[Bytes] = ()) -> None:
        self._value = value
        owners: list[Any] = [span.base for span in lent]
        self._leases = [owner for owner in owners if isinstance(owner, Lease)]
        self.memory = self._leases[0].mapping if self._leases else None

    def take(self) -> Any:
        """The batch, to which the caller then has the only reference."""
        value = self._value
        self._value = None
        return value

    def release(self) -> bool:
        """Let the buffer be reused. False if something else still refers to it."""
        references = list(map(weakref.ref, self._leases))
        self._leases.clear()
        return all(reference() is None for reference in references)


class Stage:
    """The work on each batch, in two steps. With workers, the first runs ahead, on a thread."""

    runs_ahead = True  # False: both steps run on the loop's thread
    registers_buffers = False

    def bind_thread(self) -> None:
        """Called first on the thread that runs `prepare`, unless that is the loop's."""

    def prepare(self, incoming: Incoming) -> Any:
        raise NotImplementedError

    def hand_over(self, prepared: Any) -> Any:
        """Called on the loop's thread."""
        return prepared

    def run(self, batch: Any) -> Any:
        return self.hand_over(self.prepare(Incoming(batch)))


class Pin(Stage):
    """The stage for pin_memory, bound to the device that is current now."""

    def __init__(self) -> None:
        self._api = accelerator.api_for(accelerator.available_kind() or "cuda")
        self._index = self._api.current_device()

    def bind_thread(self) -> None:
        self._api.set_device(self._index)
        torch.set_num_threads(1)  # or each copy starts a team of threads beside the workers

    def prepare(self, incoming: Incoming) -> Any:
        return torch_private.pin(incoming.take())


class _Watch(NamedTuple):
    """The descriptors to wait on, and what to call with the ready ones until it returns False."""

    descriptors: list[int]
    receive: Callable[[set[int]], bool]


class Stager:
    """The thread that prepares upcoming batches, and waits for the next during the loop's step."""

    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self._thread = ThreadPoolExecutor(1, "stoker-stage", initializer=stage.bind_thread)
        self._lock = threading.RLock()  # held while a watch receives
        self._watch: _Watch | None = None
        self._waker, self._woken = Channel.pair()

    def submit(self, incoming: Incoming) -> Future[Any]:
        return self._thread.submit(self._stage.prepare, incoming)

    def finish(self, staged: Future[Any]) -> Any:
        try:
            return self._stage.hand_over(staged.result())
        finally:
            del staged  # it holds an error, whose traceback holds this frame

    def watch(self, descriptors: list[int], receive: Callable[[set[int]], bool]) -> None:
        """`receive` has the pool to itself until `stop_watching`, and must not raise."""
        self._watch = _Watch(descriptors, receive)
        self._look_later(self._watch)

    def stop_watching(self) -> None:
        with self._lock:
            if self._watch is not None:
                self._watch = None
                self._waker.post(None)
                self._waker.flush()

    def _look_later(self, watch: _Watch) -> None:
        with contextlib.suppress(RuntimeError):  # the interpreter is exiting
            self._thread.submit(self._look, watch)

    def _look(self, watch: _Watch) -> None:
        ready = set()
        if self._watch is watch:
            ready = wait_for([*watch.descriptors, self._woken.fileno()], [], _MAX_WATCH_SECONDS)
        with self._lock:
            self._woken.receive()
            if self._watch is not watch:
                return
            if watch.receive(ready):
                self._look_later(watch)
            else:
                self._watch = None

    def close(self) -> None:
        self.stop_watching()
        with contextlib.suppress(RuntimeError):  # a collection can run this on that very thread
            self._thread.shutdown(cancel_futures=True)
        self._waker.close()
        self._woken.close()
