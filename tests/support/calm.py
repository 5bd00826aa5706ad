"""torch, with OpenMP threads that sleep when idle. Spinning, they starve the other tests."""

import os
from unittest import mock

# OpenMP reads this once, as it loads. The programs that tests start do not inherit it.
with mock.patch.dict(os.environ, OMP_WAIT_POLICY="passive"):
    import torch

__all__ = ["torch"]
