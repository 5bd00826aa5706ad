"""A rule for each thing that a worker's copy gets wrong: `check(analysis)` yields its findings."""
