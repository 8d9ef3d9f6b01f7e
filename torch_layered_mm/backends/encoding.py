"""Sends the quantizing of activations to its backend's kernel."""

from collections.abc import Hashable

import torch
from torch import Tensor

from ..cpu import encoding as cpu
from ..gpu import prepare as gpu
from ..integers import block_count
from ..problem.problem import MAX_EXTENT
from ..quant.dtypes import FLOAT8S, HALVES
from ..quant.scheme import Scheme
from . import cache
from .choice import current_backend

_DTYPES = (torch.float32, *HALVES)


def quantize_rows(
    x: Tensor, scheme: Scheme, scale_dtype: torch.dtype, symmetric_range: bool
) -> tuple[Tensor, Tensor] | None:
    """The codes and scales of `x` along its last axis, from one kernel. None where PyTorch's operations serve."""
    backend = current_backend()
    if backend == "reference" or not _has_kernel(x, scheme, scale_dtype):
        return None
    rows, recipe = x.reshape(-1, x.shape[-1]), (scheme, scale_dtype, symmetric_range)
    if x.is_cpu and backend == "auto":
        key: Hashable = backend, x.dtype, recipe
        prepared = cache.find(key) or cache.remember(key, cpu.prepare_encoder(x.dtype, *recipe))
    else:
        key = gpu.encoder_key(rows, backend), recipe
        prepared = cache.find(key) or cache.remember(key, gpu.prepare_encoder(rows, *recipe, backend))
    codes = x.new_empty(x.shape, dtype=torch.uint8)
    *leading, k = x.shape
    scale = x.new_empty(block_count(k, scheme.block[1]), *leading, dtype=scale_dtype)
    return (codes, scale.movedim(0, -1)) if prepared(rows, codes, scale) else None


def _has_kernel(x: Tensor, scheme: Scheme, scale_dtype: torch.dtype) -> bool:
    is_by_rows = scheme.block[:-1] == (1,) and not scheme.mn
    has_dtypes = x.dtype in _DTYPES and scale_dtype in _DTYPES and scheme.format.dtype in (torch.int8, *FLOAT8S)
    return is_by_rows and has_dtypes and 0 < x.numel() <= MAX_EXTENT // 2
