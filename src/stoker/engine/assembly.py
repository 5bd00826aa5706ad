"""What workers have sent for one batch, and how it becomes the value that the loop gets."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from stoker.fetch import parts
from stoker.fetch.failure import Failure
from stoker.fetch.spec import Dropped
from stoker.scheduling.request import BatchRequest
from stoker.transport import packing
from stoker.transport.slab import Bytes, Slab
from stoker.transport.slab_pool import SlabPool
from stoker.worker.protocol import Result
from stoker.worker.state import WorkerState


class BatchResult:
    """A batch's contents. Once it is done it has a packed value, a ready value, or a failure."""

    packed: packing.Packed | None = None
    slab: Slab | None = None  # that holds its large fields, until they are lent
    slab_is_reusable = True
    value: Any = None
    lent: Sequence[Bytes] = ()  # the memory of the value's large fields
    staged: Future[Any] | None = None  # the value, on its way to the device
    failure: Failure | None = None
    dropped: list[Dropped] | tuple[()] = ()
    samples = 0
    worker_state: WorkerState | None = None
    parts: dict[int, Result] | None = None  # by first position, while it is split


def whole(result: Result, slab: Slab | None, earlier: BatchResult | None) -> BatchResult:
    """From one worker that has made all of it, perhaps out of the parts in `earlier`."""
    contents = BatchResult()
    if isinstance(result.outcome, Failure):
        contents.failure = result.outcome
    else:
        contents.packed = result.outcome
    contents.slab = slab
    contents.slab_is_reusable = result.slab is None or result.slab.reusable
    contents.samples = result.timing.samples
    contents.dropped = result.dropped if earlier is None else [*earlier.dropped, *result.dropped]
    return contents


def unpack(contents: BatchResult, slabs: SlabPool) -> None:
    """Make its value, whose large fields are on loan."""
    packed = contents.packed
    slab = contents.slab
    if packed is None:
        return
    contents.packed = None
    if slab is None or not packed.spans:
        contents.value = packing.unpack(packed)
        return
    contents.slab = None
    contents.lent = slabs.lend(slab, packed.spans, reusable=contents.slab_is_reusable)
    contents.value = packing.unpack(packed, contents.lent)


def release(contents: BatchResult, slabs: SlabPool) -> None:
    if contents.slab is not None:
        slabs.put(contents.slab, reusable=contents.slab_is_reusable)
    contents.slab = contents.packed = contents.value = contents.staged = contents.parts = None
    contents.lent = ()


def join(contents: BatchResult, request: BatchRequest, slabs: SlabPool) -> int | BatchRequest:
    """Join all the parts of a batch. Returns its bytes, or the request that one worker must finish.

    Under the default collate_fn the workers have written their rows into one slab. Any other
    collate_fn runs in a worker, on the gathered parts.
    """
    results = [result for _, result in sorted((contents.parts or {}).items())]
    contents.parts = None
    outcomes = [result.outcome for result in results]
    packed = [outcome for outcome in outcomes if isinstance(outcome, packing.Packed)]
    contents.dropped = [dropped for result in results for dropped in result.dropped]
    contents.failure = next((outcome for outcome in outcomes if isinstance(outcome, Failure)), None)
    contents.samples = sum(result.timing.samples for result in results)
    size = sum(part.size for part in packed)
    try:
        if contents.failure is not None:
            return size
        if len(packed) < len(results) or len(contents.dropped) >= len(request.keys):
            raise parts.Irregular
        if contents.slab is None:
            return request._replace(gathered=packed)
        return size + _assemble(contents, contents.slab, list(map(packing.unpack, packed)), slabs)
    except parts.Irregular:
        contents.dropped = ()
        return request
    finally:
        if contents.slab is not None:
            slabs.put(contents.slab)
            contents.slab = None


def _assemble(contents: BatchResult, slab: Slab, loaded: list[parts.Part], slabs: SlabPool) -> int:
    """Returns the bytes of the rows."""
    spans = [column.span for column in parts.common_columns(loaded)]
    if spans and any(part.columns is None for part in loaded):
        raise parts.Irregular  # that part has not reserved its pages
    fields = []
    if spans:
        slab.reserved = max(slab.reserved, parts.extent(spans))
        contents.slab = None
        fields = contents.lent = slabs.lend(slab, spans, reusable=True)
    contents.value = parts.assemble(loaded, fields)
    return sum(span.size for span in spans)
