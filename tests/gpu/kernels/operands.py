"""Operands made by hand from random codes, with their float64 values. Nothing here uses the package's packing."""

import math
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

import torch_layered_mm as lmm
from tests.quant.reference import LOW_BITS, RUNS, TABLES, base_of, bits_of, parse

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)
FLOAT8 = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
PRESET_SCALES = {"mxfp4": torch.uint8, "mxfp8": torch.uint8, "nvfp4": torch.float8_e4m3fn}
PARTS = ("data", "scale", "zero", "high_codes", "sub_scale")
ACTIVATIONS = {
    None: lambda y: y,
    "relu": torch.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda y: F.gelu(y, approximate="tanh"),
    "silu": F.silu,
    "swiglu": lambda y: F.silu(y[..., 0::2]) * y[..., 1::2],
}


def normal_quantiles():
    """NF4 from its definition: evenly spaced quantiles of a normal distribution, eight above 0 and seven below."""
    top = 0.9677083
    above, below = (torch.special.ndtri(torch.linspace(top, 0.5, n, dtype=torch.float64)[:-1]) for n in (9, 8))
    return torch.cat([-below, torch.zeros(1), above.flip(0)]) / above[0]


NF4 = normal_quantiles()


class Operand(NamedTuple):
    """Every part is (*batch, rows, K)."""

    values: torch.Tensor
    data: torch.Tensor
    scale: torch.Tensor | None = None
    zero: torch.Tensor | None = None
    scheme: str | None = None
    high_codes: torch.Tensor | None = None
    sub_scale: torch.Tensor | None = None

    def map(self, change):
        """Changes where the stored parts lie, not what they hold."""
        return self._replace(**{name: change(part) for name in PARTS if (part := getattr(self, name)) is not None})

    def arguments(self, side):
        turned = self.map(lambda part: part.mT if side == "rhs" else part)
        return {side: turned.data} | {f"{side}_{name}": getattr(turned, name) for name in (*PARTS[1:], "scheme")}


def integers(*shape, dtype=torch.float32, limit=3):
    return torch.randint(0 if dtype == torch.uint8 else -limit, limit + 1, shape).to(dtype)


def dense(*shape, dtype=torch.bfloat16):
    data = integers(*shape, dtype=dtype)
    return Operand(data.double(), data)


def column_major(tensor):
    return tensor.mT.contiguous().mT


def pack(codes, bits, axis, store):
    count = store.itemsize * 8 // bits
    fields = (codes.movedim(axis, -1) & (2**bits - 1)).unflatten(-1, (codes.shape[axis] // count, count))
    return (fields << bits * torch.arange(count)).sum(-1).to(store).movedim(-1, axis)


def quantized(*shape, scheme, scale_dtype=None, zero_dtype=torch.uint8, store=torch.uint8, small=False):
    """Scales are ± powers of 2, so products are exact. `small` keeps 8-bit values small enough to multiply together."""
    parsed = lmm.Scheme.parse(scheme)
    name, bits = base_of(parsed.value), bits_of(parsed.value)
    blocks = [
        block or max(size, 1)
        for size, block in zip(shape, (1,) * (len(shape) - len(parsed.block)) + parsed.block, strict=True)
    ]
    groups = [
        1 if whole == 0 else math.ceil(size / block)
        for size, block, whole in zip(shape, blocks, parsed.blocks(len(shape)), strict=True)
    ]

    def per_value(tensor):
        for axis, (size, block) in enumerate(zip(shape, blocks, strict=True)):
            tensor = tensor.index_select(axis, torch.arange(size) // block)
        return tensor

    span = min(2**bits, 16) if small else 2**bits
    codes, zero = torch.randint(0, span, shape), None
    if name in FLOAT8:
        values = integers(*shape, limit=7).double() / 2
        codes = values.to(FLOAT8[name]).view(torch.uint8).long()
    elif name in ("e2m1", "nf4"):
        values = (E2M1 if name == "e2m1" else NF4)[codes]
    elif name == "iq4":
        values = torch.tensor(TABLES[name], dtype=torch.float64)[codes]
    elif name.startswith("u") and parsed.value in RUNS:
        values = codes.double()
    elif name.startswith("u"):
        zero = torch.randint(0, min(span, 128) if zero_dtype == torch.int8 else span, groups)
        values, zero = (codes - per_value(zero)).double(), column_major(zero.to(zero_dtype))
    else:
        codes = codes - span // 2
        values = codes.double()

    exponents = torch.randint(-1, 2, groups)
    scale_dtype = scale_dtype or PRESET_SCALES.get(parsed.preset, torch.bfloat16)
    factors = 2.0 ** exponents.double() * (1 if scale_dtype == torch.uint8 else torch.randint(0, 2, groups) * 2 - 1)
    scale = (exponents + 127 if scale_dtype == torch.uint8 else factors).to(scale_dtype)
    axis, low, sub_scale = -2 if parsed.mn else -1, LOW_BITS.get(name, bits), None
    if run := RUNS.get(parsed.value):  # factors so small that bfloat16 holds the values
        runs = [size // run if at == axis else size for at, size in enumerate(shape, -len(shape))]
        first, second = torch.randint(0, 3, (2, *runs))
        if name.startswith("u"):
            multiples = torch.randint(-2, 3, groups)
            values = values * first.repeat_interleave(run, axis) - second.repeat_interleave(run, axis) * per_value(
                multiples
            )
            zero = column_major((multiples * factors).to(scale_dtype))
            sub_scale = (first + 16 * second).byte() if bits == 2 else (first + 256 * second).short()
        else:
            values, sub_scale = values * (first - second).repeat_interleave(run, axis), (first - second).to(torch.int8)
    high_codes = pack(codes >> low, bits - low, axis, store) if low < bits else None
    data, *words = (
        x if x is None else column_major(x) if parsed.mn else x.contiguous()
        for x in (pack(codes, low, axis, store), high_codes, sub_scale)
    )
    return Operand(values * per_value(factors), data, column_major(scale), zero, scheme, *words)


def suited(scheme, scale_dtype):
    """The nearest scheme and dtype that are allowed. Two levels take float scales, over whole runs."""
    value, blocks, mn = parse(scheme)
    if run := RUNS.get(value):
        blocks[-1 - mn] += -blocks[-1 - mn] % run
        scheme = f"{value}-b{'x'.join(map(str, blocks))}" + "-mn" * mn
        scale_dtype = scale_dtype if scale_dtype.itemsize > 1 else torch.float16
    return {"scheme": scheme, "scale_dtype": scale_dtype}


def check_product(device, lhs, rhs, **options):
    """Runs lhs @ rhs.mT and compares each element with float64: for equality, unless something must round."""
    arguments = lhs.arguments("lhs") | rhs.arguments("rhs") | options
    got = torch.ops.layered.mm(**{name: moved(value, device) for name, value in arguments.items()}).cpu()

    def term(name, default):
        return default if options.get(name) is None else options[name].double()

    activation = options.get("activation")
    activate = ACTIVATIONS[activation]
    before = term("alpha", 1) * (lhs.values @ rhs.values.mT) + term("bias", 0)
    want = activate(before) + term("residual", 0)
    assert got.shape == want.shape
    assert got.is_contiguous()
    nf4_sides = sum("nf4" in (side.scheme or "") for side in (lhs, rhs))
    if activation in (None, "relu") and not nf4_sides:
        torch.testing.assert_close(got, want.to(got.dtype), rtol=0, atol=0, equal_nan=True)
        return got

    # An nf4 value may be rounded to bf16, and an activation is good to a few units of its float type.
    slack = nf4_sides * 2**-8 * abs(term("alpha", 1)) * (lhs.values.abs() @ rhs.values.abs().mT)
    is_double = torch.float64 in (lhs.data.dtype, rhs.data.dtype)
    slack = slack + (1e-15 if is_double else 5e-7) * (before.abs() + 1)
    if activation == "swiglu":
        gate, up = (before.abs() + slack + 1)[..., 0::2], (before.abs() + slack + 1)[..., 1::2]
        slack = slack[..., 0::2] * up + slack[..., 1::2] * gate
    allowed = 1.2 * slack + torch.finfo(got.dtype).eps * (want.abs() + torch.finfo(got.dtype).tiny)
    overflows = want.abs() + allowed > torch.finfo(got.dtype).max
    wrong = ~((got.double() - want).abs() <= allowed) & ~(overflows & got.isinf())
    assert not wrong.any(), f"{int(wrong.sum())} elements are wrong, such as {got[wrong][0]} for {want[wrong][0]}"
    return got


def moved(value, device):
    """The same view of a copy of the whole storage, so that offsets and strides survive the move."""
    if not isinstance(value, torch.Tensor) or value.device.type == device.type:
        return value
    storage = value.untyped_storage().to(device=device)
    return value.new_empty(0, device=device).set_(storage, value.storage_offset(), value.shape, value.stride())


def require_descriptors(device):
    """Skips, with the reason, on a card that has no tensor memory accelerator."""
    operand = torch.empty(128, 128, dtype=torch.float16, device=device)
    try:
        lmm.explain(operand, operand, strategy="tma")
    except lmm.UnavailableError as error:
        pytest.skip(str(error))
