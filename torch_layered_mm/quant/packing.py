"""Codes in words: value i of a word lies in bits [i * bits, (i + 1) * bits), and words are little-endian."""

import torch
from torch import Tensor

# A byte widens to one integer that has a byte for each of its codes. Each step moves the upper half of every
# field to a place of its own. This keeps the codes in order without an interleaving copy, which ATen runs unvectorized.
_SPREAD = {
    4: (torch.int16, ((4, 0x0F0F),)),
    2: (torch.int32, ((12, 0x000F000F), (6, 0x03030303))),
}


def as_bytes(words: Tensor, dim: int = -1) -> Tensor:
    """The same bits as uint8, with each word's bytes along `dim`. A view where the strides allow."""
    return words.view(torch.uint8) if words.itemsize == 1 else _reinterpret(words, torch.uint8, dim)


def unpack(words: Tensor, bits: int, dim: int = -1) -> Tensor:
    """One uint8 for each code, holding its bits. Only 8-bit codes may share memory with `words`."""
    packed = as_bytes(words, dim)
    if bits == 8:
        return packed
    dtype, steps = _SPREAD[bits]
    wide = packed.movedim(dim, -1).to(dtype, memory_format=torch.contiguous_format)
    for shift, mask in steps:
        wide = wide.bitwise_or_(wide * (1 << shift)).bitwise_and_(mask)
    return _reinterpret(wide, torch.uint8, -1).movedim(-1, dim)


def pack(codes: Tensor, bits: int, dim: int = -1, store: torch.dtype = torch.uint8) -> Tensor:
    """Packs the low bits of one-byte codes along `dim`, whose size is a whole number of words."""
    packed = codes.view(torch.uint8)
    if bits < 8:
        count = 8 // bits
        fields = (packed.movedim(dim, -1) & (1 << bits) - 1).unflatten(-1, (codes.shape[dim] // count, count))
        packed = fields[..., 0]
        for index in range(1, count):
            packed = packed | fields[..., index] * (1 << index * bits)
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
