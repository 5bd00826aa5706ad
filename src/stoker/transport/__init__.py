"""Moves batches between processes: a socket for messages, reused shared buffers for the bulk."""
