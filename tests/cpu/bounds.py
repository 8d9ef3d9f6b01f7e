"""Checks a CPU product against float64, element by element, within the bounds that docs/operator.md states."""

import torch
import torch.nn.functional as F

import torch_layered_mm as lmm
from tests.cpu.guarded import guarded
from tests.gpu.kernels.operands import ACTIVATIONS
from tests.quant.reference import bits_of, decode, parse, scale_values, spread

STEP = {"int16": 2**-15, "int8": 1 / 254}  # of the largest of 128 values
EPS = 2**-24


def rounding_of(dense, other, precision):
    """How far each of an operand's values may move."""
    default = "int16" if dense.data.dtype in (torch.float16, torch.bfloat16) else None
    step = STEP.get(precision or default, 0) if dense.scheme is None and other.scheme else 0
    k, magnitudes = dense.values.shape[-1], dense.values.abs().nan_to_num(0, 0)
    peaks = F.pad(magnitudes, (0, -k % 128)).unflatten(-1, (-1, 128)).amax(-1)
    return step * (1 + 2**-15) * peaks.repeat_interleave(128, -1)[..., :k]


def magnitude_of(operand):
    """A zero point is taken from the sum, so float32's error follows the codes and the zero, not their difference."""
    magnitude = operand.values.abs().nan_to_num(0, 0)
    if operand.zero is None:
        return magnitude
    scale = spread(scale_values(operand.scale), operand.scheme, magnitude.shape).abs().nan_to_num(0, 0)
    if operand.sub_scale is not None:  # and so is an offset
        blank = operand._replace(scale=operand.scale.double() * 0)
        return magnitude + decode(*blank[1:]).abs()
    return magnitude + 2 ** bits_of(parse(operand.scheme)[0]) * scale / 8


def check(lhs, rhs, exact=False, precision=None, at_start=False, kernel=True, **options):
    """Runs lhs @ rhs.mT on guarded copies. `exact` demands float64's result, rounded once."""
    if precision:
        options["strategy"] = f"auto:precision={precision}"
    arguments = lhs.arguments("lhs") | rhs.arguments("rhs") | options
    arguments = {name: guarded(value, at_start) for name, value in arguments.items()}
    if kernel:
        assert "vector kernel" in (text := str(lmm.explain(**arguments, gpu="cpu"))), text
    got = torch.ops.layered.mm(**arguments)

    def term(name, default):
        return torch.as_tensor(default if options.get(name) is None else options[name]).double()

    activation = options.get("activation")
    before = term("alpha", 1) * (lhs.values @ rhs.values.mT) + term("bias", 0)
    activated = ACTIVATIONS[activation](before)
    want = activated + term("residual", 0)
    assert got.shape == want.shape and got.is_contiguous()
    if exact and activation in (None, "relu"):
        torch.testing.assert_close(got, want.to(got.dtype), rtol=0, atol=0, equal_nan=True)
        return got

    left, right, k = magnitude_of(lhs), magnitude_of(rhs), lhs.values.shape[-1]
    slack = rounding_of(lhs, rhs, precision) @ right.mT + left @ rounding_of(rhs, lhs, precision).mT
    slack = slack + 4 * EPS * (2 + min(k, 128) ** 0.5) * (left @ right.mT) + k * 2**-149
    slack = slack * term("alpha", 1).abs() + 2 * EPS * term("bias", 0).abs()
    if activation not in (None, "relu"):
        slack = 1.2 * slack + 4 * EPS * before.abs()
    if activation == "swiglu":
        gate, up = (before.abs() + slack)[..., 0::2], (before.abs() + slack)[..., 1::2]
        slack = slack[..., 0::2] * up + slack[..., 1::2] * gate
    info = torch.finfo(got.dtype)
    allowed = slack + 2 * EPS * (activated.abs() + want.abs()) + info.eps / 2 * (want.abs() + slack + info.tiny)
    overflows = (want.abs() + allowed > min(info.max, 3e38)) & got.isinf() & (got.sign() == want.sign())
    is_same = (got.double() == want) | (got.isnan() & want.isnan())
    if activation == "swiglu":  # in float32 such a gate is 0, and 0 * inf is NaN
        is_same |= got.isnan() & (before[..., 0::2] < -87) & before[..., 1::2].isinf()
    wrong = ~(is_same | (want.isfinite() & (((got.double() - want).abs() <= allowed) | overflows)))
    assert not wrong.any(), f"{int(wrong.sum())} elements are wrong, such as {got[wrong][0]} for {want[wrong][0]}"
    return got
