"""Grouped products against float64."""

import torch

from tests.gpu.kernels.operands import ACTIVATIONS, moved


def expected(lhs, rhs, ids, bias=None, alpha=None, activation=None, **_):
    """From the values of lhs, (*ids.shape, K) or with a shared row, and of rhs, (E, N, K)."""
    (experts, n, k), is_real = rhs.shape, (ids >= 0) & (ids < len(rhs))
    sums, rows = lhs.new_zeros(*ids.shape, n), lhs.expand(*ids.shape, k)
    for expert in ids[is_real].unique().tolist():
        own = rows[ids == expert] @ rhs[expert].T
        own = own if alpha is None else own * alpha.to(own.dtype).expand(experts, n)[expert]
        sums[ids == expert] = own if bias is None else own + bias.to(own.dtype).expand(experts, n)[expert]
    return ACTIVATIONS[activation](sums)


def check_grouped(device, lhs, rhs, ids, place=None, **options):
    """For equality, unless something must round. `place` puts each argument in memory."""
    arguments = lhs.arguments("lhs") | rhs.arguments("rhs") | {"ids": ids} | options
    place = place or (lambda value: moved(value, device))
    got = torch.ops.layered.gather_mm(**{name: place(value) for name, value in arguments.items()}).cpu()
    want = expected(lhs.values, rhs.values, ids, **options)
    assert got.shape == want.shape and got.is_contiguous()
    has_nf4 = any("nf4" in (side.scheme or "") for side in (lhs, rhs))
    if options.get("activation") in (None, "relu") and not has_nf4:
        torch.testing.assert_close(got, want.to(got.dtype), rtol=0, atol=0, equal_nan=True)
        return got
    terms = {name: x.abs() for name in ("alpha", "bias") if (x := options.get(name)) is not None}
    size = expected(lhs.values.abs(), rhs.values.abs(), ids, **terms) + 1
    size = 2 * size[..., 0::2] * size[..., 1::2] if options.get("activation") == "swiglu" else size
    allowed = (2**-7 if has_nf4 else 1e-6) * size + torch.finfo(got.dtype).eps * want.abs()
    overflows = got.isinf() & (want.abs() + allowed > torch.finfo(got.dtype).max)
    assert (((got.double() - want).abs() <= allowed) | overflows).all()
    return got


def routed(*shape, experts, dtype=torch.int64):
    """With ids that are out of range on both sides."""
    return torch.randint(-1, experts + 1, shape, dtype=dtype)
