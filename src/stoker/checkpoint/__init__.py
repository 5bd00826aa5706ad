"""Checkpoints: where an epoch stands as of the last delivered batch, and going on from there."""
