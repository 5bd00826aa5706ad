"""`LmdbShards`: the values of LMDB databases."""
