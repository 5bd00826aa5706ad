"""stoker against torch's loader. Run `python -m benchmarks --help` from the repository's root.

Method
------
Both loaders get the same dataset, arguments and seed. A *case* is a workload with persistent
workers or without. For each case, each loader runs in a fresh interpreter of its own, so neither
inherits the other's allocator state. The loop sums every tensor of every batch, which reads each
byte once. The sums are hashed in order, and a case whose hashes differ misses its target.

Speed. Each interpreter builds one loader and goes through one warm-up epoch, which counts only
for the cold first batch. The two then take turns, one idle while the other works, and swap who
goes first each time. A *run* is a fixed number of whole epochs, timed from `iter()` until the
iterator is gone, so it includes starting and stopping workers that are not persistent. The
speed-up is the median of the ratios of paired runs; the spread is their least and greatest.

    workload        samples per epoch   batches per epoch   epochs per run
    photos                        768                   6                1
    large-photos                   96                   6                1
    arrays                      2,560                  20                1
    rows                      163,840                 640                1
    detection                   1,536                  48                1
    tensor-dataset             20,000                  79               16

Epochs this short weigh start-up more than real ones do. Files come from the page cache.

First batch. *Cold* is one measurement, and so noisy: from the loader's constructor to the first
batch of the warm-up. *Later* is the median, over the runs, from `iter()` to the first batch.

Memory (Linux only). Sampling slows a loader, so it has interpreters of its own, one at a time.
A reading is the PSS of the training process and its descendants, less their shared-memory pages,
plus the growth of `Shmem` in /proc/meminfo since before the loader was built. A shared page thus
counts once, be it in /dev/shm or a memfd, mapped or not. `Shmem` is machine-wide, and PSS splits
library pages with every process that uses them, so keep the machine otherwise idle. The loop
pauses halfway through each sampled epoch, so that even the shortest is seen with its workers.
Peaks are compared over the first 3 epochs. stoker then goes on to epoch 20, and is *flat* if that
epoch's peak is at most 5% above the highest of those 3.

To add a workload, extend `workloads.WORKLOADS`; to add a loader, `loaders.LOADERS`.

`benchmarks.tuned` measures the settings that go beyond torch's, against other libraries too.
"""
