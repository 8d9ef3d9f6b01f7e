"""Tensors that touch an unreadable page, so that a kernel which strays by one byte crashes."""

import ctypes
import mmap

import torch

_libc = ctypes.CDLL(None, use_errno=True)


def guarded_empty(shape, strides, dtype, at_start=False):
    """Full of NaN. Its last byte ends the readable memory, or with `at_start` its first begins it."""
    size = (1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))) * dtype.itemsize
    if 0 in shape:
        return torch.empty(shape, dtype=dtype)
    inner = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = mmap.mmap(-1, inner + 2 * mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    for guard in (address, address + mmap.PAGESIZE + inner):
        assert _libc.mprotect(ctypes.c_void_p(guard), ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    offset = mmap.PAGESIZE + (0 if at_start else inner - size)
    data = torch.frombuffer(memory, dtype=torch.uint8, count=size, offset=offset).fill_(0xFF)
    return data.view(dtype).as_strided(shape, strides)


def guarded(tensor, at_start=False):
    """A copy with the same strides, and NaN in its gaps."""
    if not isinstance(tensor, torch.Tensor):
        return tensor
    copy = guarded_empty(tensor.shape, tensor.stride(), tensor.dtype, at_start)
    stored = tuple(slice(0, 1) if stride == 0 else slice(None) for stride in tensor.stride())
    copy[stored] = tensor[stored]
    return copy


def guarded_output(like, *shape, dtype=None):
    """In place of `Tensor.new_empty`."""
    meta = torch.empty(*shape, device="meta")
    return guarded_empty(meta.shape, meta.stride(), dtype or like.dtype)
