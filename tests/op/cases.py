"""One table of calls, and the operator's definition in plain differentiable PyTorch to compare them with."""

import math

import torch
import torch.nn.functional as F

import torch_layered_mm as lmm
from tests.quant.reference import decode

MM = torch.ops.layered.mm.default
F64 = torch.float64

ACTIVATIONS = {
    None: lambda y: y,
    "relu": torch.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda y: F.gelu(y, approximate="tanh"),
    "silu": lambda y: y * y.sigmoid(),
    "swiglu": lambda y: y[..., 0::2] * y[..., 0::2].sigmoid() * y[..., 1::2],
}


def reference(lhs, rhs, bias=None, alpha=None, residual=None, activation=None, out_dtype=None, strategy=None, **parts):
    """The result in float64."""
    lhs, rhs = (
        values(
            side,
            data,
            *(parts.get(f"{side}_{part}") for part in ("scale", "zero", "scheme", "high_codes", "sub_scale")),
        )
        for side, data in (("lhs", lhs), ("rhs", rhs))
    )
    y = lhs @ rhs
    y = y if alpha is None else y * alpha.double()
    y = y if bias is None else y + bias.double()
    y = ACTIVATIONS[activation](y)
    return y if residual is None else y + residual.double()


def values(side, data, scale, zero, scheme, high_codes=None, sub_scale=None):
    """Decodes integer codes with shifts and repeats, and none of the package's decoding."""
    if scheme is None:
        return data.double()
    if sub_scale is not None:
        parts = (x.mT if side == "rhs" else x for x in (data, scale, zero, high_codes, sub_scale))
        data, scale, zero, *words = parts
        return decode(data, scale, zero, scheme, *words).transpose(-1, -2 if side == "rhs" else -1)
    scheme = lmm.Scheme.parse(scheme)
    bits, (packed, blocks) = scheme.format.bits, _axes(side, scheme, data.dim())
    shifts = range(0, 8 * data.itemsize, bits)
    codes = torch.stack([(data.long() >> shift) % 2**bits for shift in shifts], packed + 1).flatten(packed, packed + 1)
    if zero is None:
        codes = codes - (codes >= 2 ** (bits - 1)) * 2**bits

    def spread(part):
        part = part.double()[(None,) * (codes.dim() - part.dim())]
        for dim, block in enumerate(blocks):
            if part.shape[dim] > 1:
                part = part.index_select(dim, torch.arange(codes.shape[dim], device=part.device) // block)
        return part

    return (codes if zero is None else codes - spread(zero)) * spread(scale)


def _axes(side, scheme, rank):
    """The packed dimension and the block of each dimension, in the operator's own layout."""
    if rank == 1:
        return 0, scheme.block[-1:]
    *batch, free, k = (1,) * (rank - len(scheme.block)) + scheme.block
    blocks = (*batch, k, free) if side == "rhs" else (*batch, free, k)
    return rank - (2 if scheme.mn == (side == "lhs") else 1), blocks


def packed(side, shape, scheme, dtype=F64, store=torch.uint8):
    """The arguments of a random quantized operand whose values have this shape."""
    parsed = lmm.Scheme.parse(scheme)
    dim, blocks = _axes(side, parsed, len(shape))
    words = list(shape)
    words[dim] //= 8 * store.itemsize // parsed.format.bits
    groups = [math.ceil(size / block) if block else 1 for size, block in zip(shape, blocks, strict=True)]
    limits = torch.iinfo(store)
    parts = {
        side: torch.randint(limits.min, limits.max, words, dtype=store),
        f"{side}_scale": ((torch.rand(groups, dtype=F64) + 0.5) / 2**parsed.format.bits).to(dtype),
        f"{side}_scheme": scheme,
    }
    if scheme.startswith("uint"):
        parts[f"{side}_zero"] = (torch.rand(groups, dtype=F64) * 2**parsed.format.bits).to(dtype)
    return parts


def _two_levels(side, rows, dtype):
    """`uint5k32`, which has every part, over K = 64."""
    sizes = {"": 32, "_high_codes": 8, "_sub_scale": 2}
    parts = {name: torch.randint(256, (rows, size), dtype=torch.uint8) for name, size in sizes.items()}
    parts["_sub_scale"] = (parts["_sub_scale"].int() * 3 & 0x0707).short()
    parts |= {name: (torch.rand(rows, 1, dtype=F64) / size).to(dtype) for name, size in (("_scale", 64), ("_zero", 4))}
    return {side + name: x.T if side == "rhs" else x for name, x in parts.items()} | {f"{side}_scheme": "uint5k32-g64"}


def dense(dtype=F64, **shapes):
    return {name: torch.randn(shape, dtype=F64).to(dtype) for name, shape in shapes.items()}


def _transposed(dtype):
    return {name: tensor.mT for name, tensor in dense(dtype, lhs=(2, 4, 3), rhs=(6, 4)).items()}


def _replace(call, **changes):
    return call | {name: change(call[name]).clone() for name, change in changes.items()}


def _fused(activation, n=4):
    width = n // 2 if activation == "swiglu" else n
    return lambda t: (
        dense(t, lhs=(2, 3, 5), rhs=(5, n), bias=(n,), alpha=(3, 1), residual=(3, width)) | {"activation": activation}
    )


# name: a function from the float dtype to the operator's keyword arguments
CASES = {
    "plain": lambda t: dense(t, lhs=(3, 5), rhs=(5, 4)),
    "transposed": _transposed,
    "broadcast": lambda t: dense(t, lhs=(2, 1, 3, 4), rhs=(3, 4, 2), bias=(3, 1, 2), alpha=(), residual=(2, 1, 1, 1)),
    "shared_lhs": lambda t: dense(t, lhs=(1, 3, 4), rhs=(2, 2, 4, 3), alpha=(1, 1)),
    "vector_lhs": lambda t: dense(t, lhs=(4,), rhs=(2, 4, 3), bias=(2, 1), alpha=(3,)) | {"activation": "gelu"},
    "vector_rhs": lambda t: dense(t, lhs=(2, 3, 4), rhs=(4,), bias=(3,), residual=(2, 1)),
    "vectors": lambda t: dense(t, lhs=(4,), rhs=(4,), bias=(), alpha=(), residual=()),
    "vector_swiglu": lambda t: dense(t, lhs=(4,), rhs=(4, 6), residual=(3,)) | {"activation": "swiglu"},
    "relu_alone": lambda t: dense(t, lhs=(3, 5), rhs=(5, 4), bias=(4,), alpha=()) | {"activation": "relu"},
    **{activation: _fused(activation) for activation in ACTIVATIONS if activation},
    "strategy": lambda t: dense(t, lhs=(3, 5), rhs=(5, 4)) | {"strategy": "simple:split_k=1,batch_invariant"},
    "int4_rhs": lambda t: (
        dense(t, lhs=(2, 3, 10), bias=(4,)) | packed("rhs", (10, 4), "int4-g4", t) | {"activation": "silu"}
    ),
    "uint4_words": lambda t: dense(t, lhs=(3, 16), alpha=()) | packed("rhs", (16, 3), "uint4-g8", t, torch.int32),
    "int2_lhs_mn": lambda t: dense(t, rhs=(5, 2), alpha=(8, 1)) | packed("lhs", (8, 5), "int2-b3x2-mn", t),
    "uint8_experts": lambda t: _replace(
        dense(t, lhs=(2, 1, 2, 4)) | packed("rhs", (3, 4, 2), "uint8-b2x1x0", t), rhs_zero=lambda zero: zero[0, :, :1]
    ),
    "int8_tensor": lambda t: _replace(
        dense(t, rhs=(2, 4, 3)) | packed("lhs", (3, 4), "int8-tensor", t), lhs_scale=torch.squeeze
    ),
    "int4_vector": lambda t: dense(t, lhs=(3, 8)) | packed("rhs", (8,), "int4-g4", t),
    "two_levels": lambda t: _two_levels("lhs", 3, t) | _two_levels("rhs", 2, t) | {"out_dtype": t},
    "both_quantized": lambda t: (
        packed("lhs", (2, 3, 8), "uint8-channel", t) | packed("rhs", (8, 4), "uint4-g4", t) | {"out_dtype": t}
    ),
}  # fmt: skip


IN_FLOAT32 = ("two_levels", "both_quantized")  # with no dense operand, that is what they sum in


def make(name, dtype=F64, device="cpu"):
    torch.manual_seed(0)
    return {key: x.to(device) if torch.is_tensor(x) else x for key, x in CASES[name](dtype).items()}


def floats(call):
    """The names of the arguments that can have a gradient."""
    return [name for name, x in call.items() if torch.is_tensor(x) and x.is_floating_point()]


def as_function(op, call, names):
    """`op` as a function of the named arguments, and their values as leaves."""
    leaves = tuple(call[name].detach().requires_grad_() for name in names)
    return lambda *args: op(**call | dict(zip(names, args, strict=True))), leaves


def assert_near(actual, expected, dtype=None):
    """Element by element, within a few roundings of `dtype` at the size of the largest element."""
    tolerance = {F64: 1e-11, torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}[dtype or actual.dtype]
    size = expected.abs().max().item() if expected.numel() else 0
    torch.testing.assert_close(actual.double().cpu(), expected.double().cpu(), rtol=0, atol=tolerance * size)
