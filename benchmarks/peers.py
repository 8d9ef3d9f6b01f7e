"""The libraries that the operator is timed beside. Each turns a call's operands into a function of no arguments."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_layered_mm.call.call import Call
from torch_layered_mm.quant.packing import unpack
from torch_layered_mm.tuning.cases import Case

Run = Callable[[], Tensor]


class Peer(NamedTuple):
    takes: Callable[[Case], bool]
    prepare: Callable[[Call], Run]
    rehearses_on: str | None = "cpu"  # where its calls can be tried without a GPU
    is_slow: bool = False  # it tunes for each shape, so it is timed after everything else


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    y = x @ weight.mT if weight.dim() > 2 else F.linear(x, weight, bias)
    if activation == "swiglu":
        gate, up = y.chunk(2, -1)
        return F.silu(gate) * up
    return F.gelu(y) if activation == "gelu" else y


@functools.cache
def _compiled_linear() -> Callable[..., Tensor]:
    torch._dynamo.config.recompile_limit = 1024  # one for each shape; past the limit it would run eagerly
    return torch.compile(_linear, mode="max-autotune-no-cudagraphs", dynamic=False, fullgraph=True)


def _dense(call: Call, linear: Callable[..., Tensor] = _linear) -> Run:
    """On bf16 operands of the same values. For swiglu it gets its own best layout, the gate's rows first."""
    operands = (call.rows_by_k(side) for side in ("lhs", "rhs"))
    x, weight = (side.data if side.is_dense else side.dequantize(torch.bfloat16).contiguous() for side in operands)
    bias = call.epilogue.bias
    if call.epilogue.activation == "swiglu":
        weight, bias = (torch.cat([part[0::2], part[1::2]]) for part in (weight, bias))
    return functools.partial(linear, x, weight, bias, call.epilogue.activation)


def _offset_codes(call: Call) -> Tensor:
    """int4 as uint8 from 0 to 15, with a zero point of 8, as (N, K)."""
    return unpack(call.rhs.data.mT, 4) ^ 8


def _int4pack(call: Call) -> Run:
    codes = _offset_codes(call)
    packed = torch._convert_weight_to_int4pack((codes[:, 0::2] << 4 | codes[:, 1::2]).contiguous(), 8)
    scales_and_offsets = torch.stack(
        [call.rhs.others["scale"], torch.zeros_like(call.rhs.others["scale"])], -1
    ).contiguous()
    return functools.partial(torch._weight_int4pack_mm, call.lhs.data, packed, 128, scales_and_offsets)


def _gemlite(call: Call) -> Run:
    import gemlite

    (n, k), dtype = (
        _offset_codes(call).shape,
        gemlite.DType.BF16 if call.lhs.data.dtype == torch.bfloat16 else gemlite.DType.FP16,
    )
    layer = gemlite.GemLiteLinear(4, 128, in_features=k, out_features=n, input_dtype=dtype, output_dtype=dtype)
    layer.pack(_offset_codes(call).contiguous(), call.rhs.others["scale"].mT.contiguous(), 8)
    return functools.partial(layer, call.lhs.data)


def _int8pack(call: Call) -> Run:
    return functools.partial(
        torch._weight_int8pack_mm, call.lhs.data, call.rhs.data.mT.view(torch.int8), call.rhs.others["scale"].flatten()
    )


def _scaled_mm(call: Call) -> Run:
    lhs, rhs = (codes.view(torch.float8_e4m3fn) for codes in (call.lhs.data, call.rhs.data))
    # Row scales must be contiguous, and block scales contiguous along their first axis.
    scales: Any = [side.others.get("scale") for side in (call.lhs, call.rhs)]
    if call.rhs.scheme_text == "e4m3-channel":
        scales = (scale.flatten().clone().view(scale.shape) for scale in scales)
    else:
        scales = (scale.mT.contiguous().mT for scale in scales)
    return functools.partial(torch._scaled_mm, lhs, rhs, *scales, out_dtype=torch.bfloat16)


def _int_mm(call: Call) -> Run:
    lhs, rhs = call.lhs.data.view(torch.int8), call.rhs.data.view(torch.int8)
    if call.lhs.is_dense:
        return functools.partial(torch._int_mm, lhs, rhs)
    return lambda: (torch._int_mm(lhs, rhs) * call.lhs.others["scale"] * call.rhs.others["scale"]).bfloat16()


def _grouped_mm(call: Call) -> Run:
    """On bf16 weights, and rows that are sorted already, so it is timed with less to do. Its result is sorted too."""
    rhs, (in_order, order) = call.rows_by_k("rhs"), call.ids.flatten().sort(stable=True)
    experts = range(len(rhs.data))
    weight = rhs.data if rhs.is_dense else torch.stack([rhs.matrix(e).dequantize(torch.bfloat16) for e in experts])
    rows = call.lhs.data.expand(*call.ids.shape, -1).flatten(0, 1)[order]
    ends = torch.searchsorted(in_order, order.new_tensor(experts), right=True, out_int32=True)
    return functools.partial(F.grouped_mm, rows, weight.mT, offs=ends)


def _is_int4(case: Case) -> bool:
    return case.scheme == "int4-g128" and case.lhs_scheme is None


PEERS = {
    "cuBLAS bf16": Peer(lambda case: case.dtype == torch.bfloat16, _dense),
    "grouped_mm": Peer(lambda case: case.top_k > 0, _grouped_mm),
    "Inductor": Peer(
        lambda case: case.dtype == torch.bfloat16 and case.scheme is None and min(case.m, case.n, case.k) >= 1024,
        lambda call: _dense(call, _compiled_linear()),
        is_slow=True,
    ),
    "int4pack": Peer(
        lambda case: _is_int4(case) and case.dtype == torch.bfloat16 and case.m <= 64, _int4pack, "fake tensors"
    ),
    "GemLite": Peer(lambda case: _is_int4(case) and case.m <= 64, _gemlite, None, is_slow=True),
    "int8pack": Peer(lambda case: case.scheme == "int8-channel" and case.lhs_scheme is None, _int8pack),
    "scaled_mm": Peer(lambda case: (case.lhs_scheme or "").startswith("e4m3"), _scaled_mm, "fake tensors"),
    "int_mm": Peer(lambda case: case.dtype == torch.int8 or case.lhs_scheme == "int8-channel", _int_mm),
}


def takes(name: str, case: Case) -> bool:
    return PEERS[name].takes(case) and (name == "grouped_mm" or not case.top_k)


def installed() -> dict[str, Peer]:
    return {name: peer for name, peer in PEERS.items() if name != "GemLite" or importlib.util.find_spec("gemlite")}
