"""`stoker run --verify`: a script's first batches under torch's loader and under stoker's."""
