"""Codes in words: value i of a word lies in bits [i * bits, (i + 1) * bits), and words are little-endian."""

import torch
from torch import Tensor


def as_bytes(words: Tensor, dim: int = -1) -> Tensor:
    """The same bits as uint8, with each word's bytes along `dim`. A view where the strides allow."""
    return words.view(torch.uint8) if words.itemsize == 1 else _reinterpret(words, torch.uint8, dim)


def unpack(words: Tensor, bits: int, dim: int = -1, signed: bool = False) -> Tensor:
    """One byte for each code: uint8, or with `signed` its two's complement as int8. 8-bit codes may be a view."""
    byte = torch.int8 if signed else torch.uint8
    packed = as_bytes(words, dim).view(byte)
    if bits == 8:
        return packed
    # Each byte widens to an integer with one byte for each of its codes. That keeps them in order without an
    # interleaving copy, which ATen would not vectorize.
    packed = packed.movedim(dim, -1)
    if bits == 4:
        # Times 16, the upper byte is the upper code, already extended, and the lower byte needs a shift back.
        wide = packed.to(torch.int16, memory_format=torch.contiguous_format).mul_(16)
        shifts = wide.new_full(wide.shape[-1:], 4)
        codes = _reinterpret(wide, byte, -1).bitwise_right_shift_(shifts.view(byte))
    elif bits == 2:
        wide = packed.view(torch.uint8).to(torch.int32, memory_format=torch.contiguous_format)
        wide = (wide | wide << 12) & 0x000F000F
        codes = _reinterpret((wide | wide << 6) & 0x03030303, byte, -1)
        codes = (codes ^ 2) - 2 if signed else codes
    else:
        assert bits == 1 and not signed, "other widths are planes of these"
        codes = (packed.unsqueeze(-1) >> torch.arange(8, dtype=byte, device=packed.device) & 1).flatten(-2)
    return codes.movedim(-1, dim)


def pack(codes: Tensor, bits: int, dim: int = -1, store: torch.dtype = torch.uint8) -> Tensor:
    """Packs the low bits of one-byte codes along `dim`, whose size is a whole number of words."""
    packed = codes.view(torch.uint8)
    if bits < 8:
        assert 8 % bits == 0, "other widths are planes of these"
        count = 8 // bits
        fields, mask = packed.movedim(dim, -1).unflatten(-1, (codes.shape[dim] // count, count)), (1 << bits) - 1
        packed = fields[..., 0] & mask
        for index in range(1, count):
            packed.add_(fields[..., index] & mask, alpha=1 << index * bits)
        packed = packed.movedim(-1, dim)
    return packed.view(store) if store.itemsize == 1 else _reinterpret(packed, store, dim)


def _reinterpret(tensor: Tensor, dtype: torch.dtype, dim: int) -> Tensor:
    """`Tensor.view(dtype)` along any dimension, with a copy where the strides rule out a view."""
    tensor = tensor.movedim(dim, -1)
    if tensor.numel() == 0:
        length = tensor.shape[-1] * tensor.itemsize // dtype.itemsize
        return tensor.new_empty((*tensor.shape[:-1], length), dtype=dtype).movedim(-1, dim)
    ratio = max(dtype.itemsize // tensor.itemsize, 1)
    if tensor.stride(-1) != 1 or any(step % ratio for step in (tensor.storage_offset(), *tensor.stride()[:-1])):
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    return tensor.view(dtype).movedim(-1, dim)
