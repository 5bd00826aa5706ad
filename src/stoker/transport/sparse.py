"""Sparse tensors as their dense parts.

torch keeps every sparse tensor that its own pickling rebuilds, until the next torch.load.
"""

from __future__ import annotations

from typing import Any

import torch

from stoker.compat import torch_private

_BY_ROW = (torch.sparse_csr, torch.sparse_bsr)
_BY_COLUMN = (torch.sparse_csc, torch.sparse_bsc)


def is_sparse(tensor: torch.Tensor) -> bool:
    return tensor.layout in (torch.sparse_coo, *_BY_ROW, *_BY_COLUMN)


def reduce(tensor: torch.Tensor) -> tuple[Any, ...]:
    tensor, shape = tensor.detach(), tuple(tensor.shape)
    if tensor.layout is torch.sparse_coo:
        return _rebuild_coo, (*torch_private.coo_parts(tensor), shape, tensor.is_coalesced())
    if tensor.layout in _BY_ROW:
        indices = tensor.crow_indices(), tensor.col_indices()
    else:
        indices = tensor.ccol_indices(), tensor.row_indices()
    return _rebuild_compressed, (*indices, tensor.values(), shape, tensor.layout)


def _rebuild_coo(
    indices: torch.Tensor, values: torch.Tensor, shape: tuple[int, ...], is_coalesced: bool
) -> torch.Tensor:
    return torch.sparse_coo_tensor(
        indices, values, shape, device="cpu", check_invariants=False, is_coalesced=is_coalesced
    )


def _rebuild_compressed(
    compressed: torch.Tensor,
    plain: torch.Tensor,
    values: torch.Tensor,
    shape: tuple[int, ...],
    layout: torch.layout,
) -> torch.Tensor:
    return torch.sparse_compressed_tensor(
        compressed, plain, values, shape, layout=layout, device="cpu", check_invariants=False
    )
