"""One epoch: its orders and its bookmark, new or replayed from a checkpoint."""

from __future__ import annotations

import time

from stoker.checkpoint.bookmark import Bookmark
from stoker.checkpoint.deals import any_left
from stoker.checkpoint.pulls import Pulls, Trail
from stoker.checkpoint.restore import Resumption
from stoker.checkpoint.subject import Subject
from stoker.engine import checks
from stoker.engine.index_stream import Orders
from stoker.engine.loader_state import Record
from stoker.engine.watchdog import SamplerWatchdog
from stoker.samplers import ranks
from stoker.scheduling import seeds


class Epoch:
    def __init__(
        self,
        subject: Subject,
        record: Record,
        pulls: Pulls,
        base_seed: int,
        watchdog: SamplerWatchdog,
    ) -> None:
        seed = seeds.epoch_seed(base_seed, record.epochs, *ranks.current())
        self.orders = Orders(subject, pulls, seed, watchdog)
        self.mark = Bookmark(record.epochs, base_seed, pulls.trail)
        self.shuffle: object = None  # see checks.check_shuffle
        checks.check_split(subject.spec, subject.sampling, record)
        self.began = time.monotonic()
        self.counters_for_next: dict[tuple[int, str], int] | None = None
        """Set if a resumed epoch may have nothing left: what the script gave set_epoch()."""
        record.epochs += 1


def replay(
    subject: Subject,
    record: Record,
    resumption: Resumption,
    watchdog: SamplerWatchdog,
    *,
    undisturbed: bool,
) -> Epoch:
    """Runs the sampler up to the checkpoint, and leaves the generators as that found them.

    `undisturbed`: no other loader has drawn from them since the state was loaded.
    """
    sampling, state = subject.sampling, resumption.state
    within = state.within
    assert within is not None and state.base_seed is not None
    draws = {**sampling.draws(all_globals=True), **(state.draws if undisturbed else {})}
    counters, deal = sampling.epochs(), within.deal
    delivered = min(within.pending, default=within.given)

    pulls = watchdog.call(Pulls, sampling, Trail(state.opening, within))
    epoch = Epoch(subject, record, pulls, state.base_seed, watchdog)
    if not (subject.spec.is_iterable or epoch.orders.catch_up()):
        checks.warn_of_other_order(record)
    if deal is not None and sampling.core._upcoming()[0] <= deal.epoch:
        sampling.core._use_up(deal.epoch)
    epoch.mark.batches, epoch.mark.turn = state.batches, state.turn
    sampling.set_draws(draws)

    if deal is not None:
        # A rank may have nothing left of an epoch that others have yet to finish.
        epoch.counters_for_next = None if any_left(sampling, deal, delivered) else {}
    elif state.batches or resumption.discard:
        epoch.counters_for_next = dict(counters.items() - state.opening.epochs.items())
    return epoch
