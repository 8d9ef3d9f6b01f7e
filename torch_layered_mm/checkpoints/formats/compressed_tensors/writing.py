"""Writes a layer's weight as compressed-tensors has it."""

from typing import Any

import torch
from torch import Tensor

from ....errors import InvalidInputError
from ....quant.dtypes import FLOATS
from ....quant.levels import in_one_level
from ....quant.packing import as_bytes
from ....quant.parts import Parts
from ....quant.scheme import Scheme
from ...conversions import bit_stream

Group = dict[str, Any]  # an entry of `config_groups`, but for its targets
Inputs = dict[str, Any]  # a group's `input_activations`


def write(parts: Parts, inputs: Inputs | None) -> tuple[dict[str, Tensor], Group]:
    """The tensors of an (N, K) weight by their suffixes. They share its memory where the bits are the same."""
    parts = in_one_level(parts)
    scheme, (n, k) = parts.scheme, parts.shape
    if scheme.mn or parts.k_dim != -1 or parts.order is not None:
        raise InvalidInputError(f"its {scheme} is packed along N or stores K in an order; expected neither")
    if scheme.block[0] == 1 and scheme.block[1] and k % scheme.block[1]:
        raise InvalidInputError(f"K = {k} leaves {scheme} a short last group; expected a group size that divides K")
    scale = parts.with_exact_scale().scale
    tensors = {"weight_scale": scale.flatten() if scheme.block == (0, 0) else scale}
    weights = {"num_bits": scheme.format.bits, "symmetric": parts.zero is None, **_strategy(scheme, n, k)}
    kind = scheme.value, scheme.block, scale.dtype
    if kind == ("e2m1", (1, 16), torch.float8_e4m3fn):
        format, weights["strategy"] = "nvfp4-pack-quantized", "tensor_group"
        tensors |= {"weight_packed": as_bytes(parts.codes), "weight_global_scale": _divisor(parts.global_scale)}
    elif parts.global_scale is not None:
        raise InvalidInputError(f"its {scheme} has a global scale; expected one with nvfp4 only")
    elif kind == ("e2m1", (1, 32), torch.uint8):
        format, tensors["weight_packed"] = "mxfp4-pack-quantized", as_bytes(parts.codes)
    elif scheme.value == "e4m3" and (scale.dtype in FLOATS or kind[1:] == ((1, 32), torch.uint8)):
        format = "float-quantized" if scale.dtype in FLOATS else "mxfp8-quantized"
        tensors["weight"] = as_bytes(parts.codes).view(torch.float8_e4m3fn)
    elif scheme.value == "int8" and inputs and not _needs_packing(weights, inputs) and scale.dtype in FLOATS:
        format, tensors["weight"] = "int-quantized", as_bytes(parts.codes).view(torch.int8)
    elif scheme.format.is_integer and scale.dtype in FLOATS:
        format, tensors = "pack-quantized", tensors | _packed_integers(parts, tensors["weight_scale"].shape)
    else:
        raise InvalidInputError(
            f"it is {scheme} with scales of {scale.dtype}; expected integers, e4m3, mxfp4, mxfp8 or nvfp4"
        )
    weights |= {"type": "int" if scheme.format.is_integer else "float", "dynamic": False}
    weights |= {} if scale.dtype in FLOATS else {"scale_dtype": str(kind[2])}
    return tensors, {"format": format, "weights": weights, "input_activations": inputs}


def _needs_packing(weights: dict[str, Any], inputs: Inputs) -> bool:
    """vLLM has int8 by int8 with groups on either side only as `pack-quantized`."""
    is_dynamic_int = inputs.get("type", "int") == "int" and bool(inputs.get("dynamic"))
    return is_dynamic_int and "group" in (weights["strategy"], inputs.get("strategy"))


def _strategy(scheme: Scheme, n: int, k: int) -> dict[str, Any]:
    rows, columns = scheme.block
    if columns == 0 and rows <= 1:
        return {"strategy": "channel" if rows else "tensor"}
    if rows == 1:
        return {"strategy": "group", "group_size": columns}
    return {"strategy": "block", "block_structure": [rows or n, columns or k]}


def _divisor(factor: Tensor | None) -> Tensor:
    factors = torch.ones(1) if factor is None else factor.float().unique()
    if len(factors) > 1:
        raise InvalidInputError("its rows have different global scales; expected one for the layer")
    return factors.reciprocal()


def _packed_integers(parts: Parts, blocks: torch.Size) -> dict[str, Tensor]:
    """Signed codes are stored plus half their range, which makes them unsigned ones."""
    bits = parts.scheme.format.bits
    codes = parts.scheme.format.unpack(parts.tensors, -1).view(torch.uint8)
    tensors = {"weight_shape": torch.tensor(parts.shape)}
    if parts.zero is None:
        return tensors | {"weight_packed": bit_stream(codes + 2 ** (bits - 1), bits)}
    zero = parts.lift(parts.zero).expand(parts.with_exact_scale().scale.shape)
    if not torch.equal(zero, zero.long().clamp(0, 2**bits - 1).to(zero.dtype)):
        raise InvalidInputError(f"its zero points are not codes; expected integers from 0 to {2**bits - 1}")
    if parts.scheme.block[0] == 1:
        zero = bit_stream(zero.T.to(torch.uint8), bits).T
    else:
        zero = (zero.int() - 2 ** (bits - 1)).to(torch.int8).reshape(blocks)
    return tensors | {"weight_packed": bit_stream(codes, bits), "weight_zero_point": zero}


def calibrated_suffixes(inputs: Inputs) -> list[str]:
    """The tensors that a layer with such activations must have."""
    shared = ["input_global_scale"] if inputs.get("strategy") == "tensor_group" else []
    if inputs.get("dynamic"):
        return shared
    return [*shared, "input_scale", *([] if inputs.get("symmetric", True) else ["input_zero_point"])]


def input_activations(text: str | None) -> Inputs | None:
    """Those of an `activation_scheme`, which quantizes on every call."""
    if text is None:
        return None
    scheme = Scheme.parse(text)
    if (
        scheme.value not in ("int8", "e4m3", "e2m1")
        or scheme.block[0] != 1
        or (scheme.value == "e2m1" and text != "mxfp4")
    ):
        raise InvalidInputError(
            f"its activation_scheme is {scheme}; expected int8 or e4m3 by channel or group, mxfp8 or mxfp4"
        )
    strategy = {"strategy": "group", "group_size": scheme.block[1]} if scheme.block[1] else {"strategy": "token"}
    kind = {"num_bits": scheme.format.bits, "type": "int" if scheme.format.is_integer else "float", "symmetric": True}
    return {**kind, **strategy, "dynamic": True, **({"scale_dtype": "torch.uint8"} if scheme.preset else {})}
