"""A rule for each thing that a worker's copy gets wrong: `check(analysis)` yields its findings."""

SPLIT_BY_WORKER = (
    "Read the record that the index names. Or give each worker its own share: make the dataset an "
    "IterableDataset, or build it with stoker.PerWorker(YourDataset, ...), and split by worker "
    "with torch.utils.data.get_worker_info(), as in shards[info.id::info.num_workers]. Without "
    "that split every copy starts at the first record."
)
BUILD_PER_WORKER = (
    "Build the dataset in each worker, where its threads and handles then live: "
    "DataLoader(stoker.PerWorker(YourDataset, *args), ...)."
)
