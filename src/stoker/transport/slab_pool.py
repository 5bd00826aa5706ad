"""The training process's side of the slabs: lent to the user, taken back, and used again.

A slab is reused only when nothing can see its batch: no tensor, array or view in this process,
and no process that was forked while one of those lived.
"""

from __future__ import annotations

import os
import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from stoker.system.forks import STRANGER, Child, ForkAware
from stoker.system.shared_file import PAGE, Mapping, round_up_to_page
from stoker.transport.packing import Span
from stoker.transport.slab import LEND_FROM, Bytes, Lease, Slab

# Each loan costs a descriptor and a mapping. Past this many more than the window holds, batches
# are copied out instead.
_MAX_LOANS = 16
# A loan that outlives this many later ones is being kept, so its unused parts are given back.
_USUAL_LOAN_AGE = 3


@dataclass(eq=False)
class _Region:
    """One lent field of a batch."""

    span: Span
    lease: weakref.ref[Lease]
    seen_by: set[Child] = field(default_factory=set)

    @property
    def visible(self) -> bool:
        return self.lease() is not None or any(child.alive for child in self.seen_by)


class _Loan:
    """A slab whose batch the user has."""

    def __init__(self, slab: Slab, number: int) -> None:
        self.slab = slab
        self.number = number
        self.regions: list[_Region] = []
        self.kept = False
        self._mapping: Mapping = slab.mapping()
        self._pid = os.getpid()

    def lend(self, span: Span) -> Bytes:
        lease = Lease(self._mapping, *span)
        self.regions.append(_Region(span, weakref.ref(lease)))
        # Also keeps this loan, and so its knowledge of forks, for as long as the lease.
        weakref.finalize(lease, self._on_return).atexit = False
        return lease.array()

    def _on_return(self) -> None:
        if self.kept:
            self.trim()

    def trim(self) -> None:
        """Give back the pages of every field that nothing can see any more."""
        spans = sorted(region.span for region in self.regions if region.visible)
        if not spans or os.getpid() != self._pid:
            return
        start = 0
        for offset, size in [*spans, (self._mapping.size, 0)]:
            if (gap := offset // PAGE * PAGE - start) > 0:
                self._mapping.discard(start, gap)
            start = max(start, round_up_to_page(offset + size))


class _AllLoans(ForkAware):
    """Every loan in this process, including those that have outlived their pool."""

    def __init__(self) -> None:
        super().__init__()
        self.loans: weakref.WeakValueDictionary[int, _Loan] = weakref.WeakValueDictionary()

    def before_fork(self, child: Child) -> None:
        for reference in self.loans.valuerefs():
            for region in getattr(reference(), "regions", ()):
                if region.lease() is not None:
                    region.seen_by = {child, *(other for other in region.seen_by if other.alive)}


_all_loans: _AllLoans | None = None


def _record(loan: _Loan) -> None:
    global _all_loans
    _all_loans = _all_loans or _AllLoans()
    _all_loans.loans[id(loan)] = loan


class SlabPool(ForkAware):
    """One iterator's slabs that no worker holds: those that are free, and those on loan."""

    def __init__(self) -> None:
        super().__init__()
        self.free: list[Slab] = []
        self._loans: list[_Loan] = []
        self._loans_made = 0
        self._saw_fork = False
        self.window = 0  # batches that may be in flight
        self._widest_now = self._widest_before = 0  # that were, in this epoch and in the last
        self._recent_sizes: deque[int] = deque(maxlen=32)
        self.dropped: list[Slab] = []  # for the owner to announce to the workers, and clear

    def lend(self, slab: Slab, spans: Sequence[Span], *, reusable: bool) -> list[Bytes]:
        """The contents of each span: on loan if large, otherwise a copy."""
        self._recent_sizes.append(max(offset + size for offset, size in spans))
        self._loans_made += 1
        loan = _Loan(slab, self._loans_made)
        _record(loan)
        # A field that is small beside the others would, if kept, hold on to all of the slab.
        smallest = max(LEND_FROM, max(size for _, size in spans) // 16)
        may_lend = reusable and len(self._loans) < _MAX_LOANS + self.window
        contents = [
            loan.lend(span)
            if may_lend and span.size >= smallest
            else Lease(slab.mapping(), *span).array().copy()
            for span in spans
        ]
        if loan.regions:
            self._loans.append(loan)
        else:
            self.put(slab, reusable=reusable)
        return contents

    def put(self, slab: Slab, *, reusable: bool = True) -> None:
        outsized = slab.reserved > max(4 * max(self._recent_sizes, default=slab.reserved), 1 << 20)
        (self.free if reusable and not outsized else self.dropped).append(slab)

    @property
    def has_loans(self) -> bool:
        return bool(self._loans)

    def take(self) -> Slab | None:
        """The free slab that was used last, whose pages are the likeliest to be in a cache."""
        return self.free.pop() if self.free else None

    def reclaim(self) -> None:
        """Take back the slabs that the user has let go of."""
        if not self._loans and not self.free:
            return
        still_out = []
        for loan in self._loans:
            self._saw_fork |= any(region.seen_by for region in loan.regions)
            if any(STRANGER in region.seen_by for region in loan.regions):
                self._give_up(loan)
            elif any(region.visible for region in loan.regions):
                still_out.append(loan)
                self._notice_if_kept(loan)
            else:
                # A kept loan has holes, which could not be filled without a risk of SIGBUS.
                self.put(loan.slab, reusable=not loan.kept)
        self._loans = still_out
        self._keep_free(self._max_in_flight + 2)

    def end_epoch(self) -> None:
        """Drop what bad moments have added, or the pool would creep up over the epochs.

        A full window and the loop's batch are needed, and one more if the loop holds its last batch
        through the next fork.
        """
        self.reclaim()
        self._keep_free(self._max_in_flight + (not self._loans) + self._saw_fork)
        self._saw_fork = False
        self._widest_before = self._widest_now
        self._widest_now = 0

    def look_further(self, batches: int) -> None:
        """Note how many are in flight. Their slabs stay, as making one costs several batches."""
        self._widest_now = max(self._widest_now, batches)

    @property
    def _max_in_flight(self) -> int:
        return max(self.window, self._widest_now, self._widest_before)

    def _keep_free(self, most: int) -> None:
        while len(self.free) > most:
            self.dropped.append(self.free.pop(0))

    def _notice_if_kept(self, loan: _Loan) -> None:
        old = self._loans_made - loan.number >= _USUAL_LOAN_AGE
        if old and not loan.kept and not all(region.visible for region in loan.regions):
            loan.kept = True
            loan.trim()

    def _give_up(self, loan: _Loan) -> None:
        loan.kept = True
        loan.trim()
        self.dropped.append(loan.slab)

    def unpin(self) -> None:
        """Undo what an earlier iterator has registered with a device."""
        for slab in (*self.free, *(loan.slab for loan in self._loans)):
            slab.unpin()

    def close_dropped(self) -> None:
        """When no worker is left to announce them to."""
        while self.dropped:
            self.dropped.pop().file.close()

    def clear(self) -> None:
        """Let go of every slab. What is on loan lives as long as the user keeps it."""
        for loan in self._loans:
            self._give_up(loan)
        for slab in (*self.free, *self.dropped):
            slab.file.close()
        self.free = []
        self._loans = []
        self.dropped = []

    after_fork = clear
