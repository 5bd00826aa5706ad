"""`TarShards`: the samples of WebDataset's tar shards."""
