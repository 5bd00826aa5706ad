"""Inside a script: records each loader's first batches, and then hurries the script to its end.

An epoch is cut short after that many batches, so that the script comes to its other loaders. The
script is ended once it only goes back to loaders that are done.
"""

from __future__ import annotations

import _thread
import contextlib
import hashlib
import operator
import os
import random
import sys
import threading
import time
import types
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from stoker import options, serving
from stoker.cli.verify import records
from stoker.cli.verify.fields import fields_of
from stoker.cli.verify.records import Digest, Field, Header, RecordedBatch
from stoker.cli.watch import Role, Watch
from stoker.compat import patching
from stoker.engine import nesting
from stoker.errors import StokerWarning, show
from stoker.samplers import ranks

SEED = 0
_MAX_STORED_BYTES = 2 << 30  # by one process; later arrays leave only a digest
_MAX_IDLE_EPOCHS = 1  # that are let pass with nothing to record, as a new loader may follow
_MAX_ROLES = 32  # that are iterated


class Recorder:
    """The state of one of the script's processes during one run."""

    def __init__(self, folder: str, batches: int, *, is_baseline: bool) -> None:
        self.batches = batches
        self._folder = Path(folder)
        self._is_baseline = is_baseline
        self._numbers: dict[Role, int] = {}
        self._recorded: dict[Role, int] = {}
        self._stored_bytes = 0
        self._idle_epochs = 0
        self.calls = threading.local()  # `depth`: the calls of loaders under way on a thread
        if is_baseline:  # a script may import stoker's loader itself
            serving.exclusions.append(lambda _: True)
            warnings.filterwarnings("ignore", category=StokerWarning)
        Watch(self._add_role, self._iterate, tells_datasets_apart=True)
        random.seed(SEED)
        np.random.seed(SEED)
        torch.manual_seed(SEED)

    def _add_role(self, role: Role) -> None:
        self._numbers[role] = len(self._numbers)
        self._append(role, self._header(role))

    def _header(self, role: Role) -> Header:
        key = ranks.current().own, role.site, role.number
        return Header(key, ranks.label() + role.label, (os.getpid(), role.dataset_id))

    def _iterate(self, start: Callable[[], Any], loader: Any, role: Role) -> Any:
        is_done = self._recorded.setdefault(role, 0) >= self.batches
        if not getattr(self.calls, "depth", 0):
            self._idle_epochs += is_done
            if self._idle_epochs > _MAX_IDLE_EPOCHS or len(self._recorded) > _MAX_ROLES:
                self._stop()
        epoch = _Epoch(self, loader, role, time.perf_counter(), start())
        return _as_generator(epoch) if type(epoch.batches) is types.GeneratorType else epoch

    def finish(self, loader: Any, batch: Any) -> Any:
        """Does for torch's iterator what the script has left to stoker's."""
        if not (self._is_baseline and patching.is_stokers_class(type(loader))):
            return batch
        extra = loader._stoker_options
        if extra.device is not None:
            move = operator.methodcaller("to", extra.device)
            batch = nesting.map_tensors(batch, move, move)
        return batch if extra.batch_transform is None else extra.batch_transform(batch)

    def record(self, loader: Any, role: Role, batch: Any, seconds: float) -> None:
        if self._recorded[role] >= self.batches:
            return
        if not self._recorded[role] or not self._file(role).exists():
            self._append(role, self._describe(loader, role))
        self._recorded[role] += 1
        if not role.number:  # a later one from its site may be one of a new dataset each epoch
            self._idle_epochs = 0
        self._append(role, RecordedBatch(list(map(self._within_limit, fields_of(batch))), seconds))

    def _describe(self, loader: Any, role: Role) -> Header:
        header = self._header(role)
        if self._is_baseline:
            return header
        extra = loader._stoker_options
        reason = serving.why_not_served(loader)
        arguments = [f"{name}={show(getattr(extra, name))}" for name in options.in_force(extra)]
        is_auto = isinstance(vars(loader).get("num_workers"), options.AutoWorkers)
        if is_auto or "num_workers" in options.defaults:
            arguments.append(
                f"num_workers={'auto' if is_auto else vars(loader).get('num_workers')}"
            )
        return header._replace(
            unserved=reason.because if reason else "", arguments=tuple(arguments)
        )

    def _within_limit(self, field: Field) -> Field:
        if not isinstance(field.value, np.ndarray):
            return field
        self._stored_bytes += field.value.nbytes
        if self._stored_bytes <= _MAX_STORED_BYTES:
            return field
        return field._replace(value=Digest(hashlib.sha256(field.value.tobytes()).hexdigest()))

    def _file(self, role: Role) -> Path:
        return self._folder / f"{os.getpid()}-{self._numbers[role]}.{records.LOADER}"

    def _append(self, role: Role, entry: Header | RecordedBatch) -> None:
        try:
            records.append(self._file(role), entry)
        except OSError as error:
            raise SystemExit(
                f"stoker: --verify cannot store a batch in {self._folder}: {error.strerror}. Lower "
                "--batches, or point TMPDIR at a folder with room."
            ) from None

    def signal(self, what: str) -> None:
        (self._folder / f"{os.getpid()}.{what}").touch()

    def _stop(self) -> None:
        self.signal(records.STOPPED)
        if threading.current_thread() is not threading.main_thread():
            sys.excepthook = lambda *_: None
            _thread.interrupt_main()
        raise SystemExit(0)


class _Epoch:
    """A recording wrapper of a loader's iterator, whose other attributes it passes on."""

    __slots__ = ("_given", "_loader", "_recorder", "_role", "_since", "batches")

    def __init__(
        self, recorder: Recorder, loader: Any, role: Role, began: float, batches: Any
    ) -> None:
        self._recorder = recorder
        self._loader = loader
        self._role = role
        self._since = began
        self._given = 0
        self.batches = batches

    def __iter__(self) -> _Epoch:
        return self

    def __len__(self) -> int:
        return len(self.batches)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.batches, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__slots__:
            object.__setattr__(self, name, value)
        else:
            setattr(self.batches, name, value)

    def __next__(self) -> Any:
        recorder = self._recorder
        depth = getattr(recorder.calls, "depth", 0)
        # A loader that another's dataset reads from is not cut: that would change its samples.
        if self._given >= recorder.batches and not depth:
            recorder.signal(records.CUT)
            raise StopIteration
        recorder.calls.depth = depth + 1
        try:
            batch = recorder.finish(self._loader, next(self.batches))
        except StopIteration:
            raise
        except Exception as error:
            self._record(f"raises {type(error).__name__}")
            raise
        finally:
            recorder.calls.depth = depth
        self._record(batch)
        return batch

    def _record(self, batch: Any) -> None:
        self._given += 1
        self._recorder.record(self._loader, self._role, batch, time.perf_counter() - self._since)
        self._since = time.perf_counter()


def _as_generator(epoch: _Epoch) -> Iterator[Any]:
    with contextlib.closing(epoch.batches):
        for batch in epoch:  # noqa: UP028 (`yield from` would pass close() and throw() on to it)
            yield batch
