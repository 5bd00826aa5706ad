"""stoker's faster settings against torch, SPDL, Grain, torchdata and the machine's limit.

Run `python -m benchmarks.tuned --help` from the repository's root. It needs `fork`, and the
`demo` and `bench` extras.

Method
------
A *set-up* is one library with one choice of settings. Each runs in a process of its own, forked
from an interpreter that has built the dataset and never runs a loader. All get the same dataset,
in sequential order, and the same loop, which sums every sample of every batch. torch and OpenCV
are held to one thread, as the peers advise, so that the loop costs the same for all. The exception
is `threads`, which is about that very problem: there stoker gets the defaults, and the plain loop
whichever of the two is faster. Workers are persistent wherever a library allows it.

Checks. Every run must give each index once, in order, in full batches of the right shape, and
each sample's sum must match a direct read. `photos` is randomly augmented, so its sums need only
be finite. Grain's processes with threads interleave samples, and may. A peer's variant that
fails is listed with its error; a failure of torch or stoker ends the row.

Clock. A run is one epoch and ends when its last batch has been read. stoker's clock starts at
`iter()`. Everyone else's starts when the first sample begins to load, in whichever process, so
they pay nothing for starting up, which short epochs would exaggerate. Time to the first batch is
from `iter()` for all.

Screening. Every variant of a peer gets about a second, at rising thread counts until one is
clearly slower, and the fastest goes on. Where a row fixes the number of workers, processes
are held to it, and so are threads if samples only sleep. Variants that give a whole batch to one
thread are left out where that alone would outlast an epoch (`reads`, `http`), or where they are
torch's scheme again (`evenness`). On `reads` and `http` they could catch up in a long epoch, with
dozens of batches in memory. `gpu` has no peers.

Timing. After a warm-up the set-ups take turns, one working while the others idle, and the order
is reversed each time. Rates are medians and ratios are of medians. Where samples sleep, a peer is
stopped after 2.5 s. A stopped run counts at the best average that it reached in its last third, so
that stopping between two bursts costs it nothing. On `reads` and `http` torch's rate is set by
the latency alone, so its epoch is one batch per worker, and on `http` it is timed once.

"auto". It runs for 5 s before it is timed. The `auto-` rows screen fixed settings, each for a whole
epoch after a warm-up, and time the fastest in turns with it.

Limits. For decoding, the cores times the rate of one that only loads samples. For arrays, the
cores times the rate at which one copies them, or the rate from pinned memory to the GPU. For
samples that wait, concurrency over latency, with a whole batch in flight where threads are free.
The first two are measured, and so as noisy as the rest.
"""
