"""Prepares the kernel that quantizes activations."""

import struct
from collections.abc import Callable

import torch
from torch import Tensor

from ..quant.scheme import Scheme
from . import planner, threads
from .config import ENCODE_FIELDS, ENCODE_LANES, EncodeConfig, ViewConfig

Encoder = Callable[[Tensor, Tensor, Tensor], bool]  # fills the codes and the scales of a matrix, if it can

_pack = struct.Struct(f"={len(ENCODE_FIELDS)}q").pack


def prepare_encoder(dtype: torch.dtype, scheme: Scheme, scale_dtype: torch.dtype, symmetric_range: bool) -> Encoder:
    """For any number of contiguous rows. The codes are contiguous too, and the scales are (groups, rows)."""
    if scheme.block[1] % ENCODE_LANES or not planner.has_kernels():
        return lambda *_: False
    from .compiler import compile_encoder

    views = (
        ViewConfig(name, stored, (1, 1), (False, name != "scale"))
        for name, stored in (("x", dtype), ("codes", torch.uint8), ("scale", scale_dtype))
    )
    entry = compile_encoder(EncodeConfig(scheme.format, *scheme.format.range(symmetric_range), *views))
    group, size = scheme.block[1], scale_dtype.itemsize

    def encode(x: Tensor, codes: Tensor, scale: Tensor) -> bool:
        rows, k = x.shape
        if x.stride(1) != 1 or not x.data_ptr():
            return False
        addresses = x.data_ptr(), codes.data_ptr(), scale.data_ptr()
        strides = x.stride(0) * dtype.itemsize, 0, k, 0, size, rows * size
        entry(_pack(*addresses, *strides, rows, k, group or k, threads.lost))
        return True

    return encode
