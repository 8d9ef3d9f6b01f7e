"""compressed-tensors, as llm-compressor writes it."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ....errors import InvalidInputError
from ....integers import block_count
from ....quant.dtypes import E8M0, FLOATS, INDICES, WORDS
from ....tensor.subclass import QuantizedTensor
from ...conversions import bit_fields, block_part, build, expect, from_fields, from_nvfp4, from_scaled, order_of
from ...producer import FormatOf, LayerFormat, Producer
from ...settings import Settings

_INTEGER_FORMATS = ("pack-quantized", "int-quantized")
_FLOAT_FORMATS = ("float-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized")


def from_pack_quantized(
    weight_packed: Tensor,
    weight_scale: Tensor,
    weight_shape: Tensor,
    weight_zero_point: Tensor | None = None,
    weight_g_idx: Tensor | None = None,
    *,
    bits: int,
    block: tuple[int, int],
    dtype: torch.dtype,
) -> QuantizedTensor:
    """compressed-tensors' packed integers, which are stored plus 2 ** (bits - 1)."""
    expect("weight_shape", weight_shape, INDICES, (2,))
    n, k = weight_shape.tolist()
    expect("weight_packed", weight_packed, WORDS, (n, block_count(k * bits, 32)))
    scale = block_part("weight_scale", weight_scale, FLOATS, (n, k), block)
    codes, offset = bit_fields(weight_packed, bits, k), 1 << bits - 1
    if weight_zero_point is None:
        codes, zero = codes - offset, None
    elif block[0] == 1:  # only the zeros of rows and of groups are packed
        expect("weight_zero_point", weight_zero_point, WORDS, (block_count(n * bits, 32), scale.shape[1]))
        zero = bit_fields(weight_zero_point.T, bits, n).T
    else:
        zero = (
            block_part("weight_zero_point", weight_zero_point, (torch.int8,), (n, k), block).view(torch.uint8) + offset
        )
    return from_fields(codes, bits, scale, zero, block, order_of("weight_g_idx", weight_g_idx, k, block[1]), dtype)


def from_packed_mxfp4(weight_packed: Tensor, weight_scale: Tensor, *, dtype: torch.dtype) -> QuantizedTensor:
    n, pairs = expect("weight_packed", weight_packed, (torch.uint8,), (None, None))
    scale = block_part("weight_scale", weight_scale, E8M0, (n, 2 * pairs), (1, 32))
    return build("mxfp4", dtype, codes=weight_packed, scale=scale)


def _from_config(settings: Settings) -> FormatOf:
    settings.refuse("transform_config", "rotations of the weights")
    settings.child("sparsity_config", {}).choice("format", "dense", default="dense")
    groups = settings.child("config_groups", {})
    targets: list[tuple[str, LayerFormat]] = []
    for key in groups.values:
        group = groups.child(key)
        owner = group if group.values.get("format") else settings
        if group.values.get("weights") is not None and owner.values.get("format") != "dense":
            format = _group_format(owner, group.child("weights"))
            format = format._replace(activations=group.child("input_activations", {}).values or None)
            targets += [(target, format) for target in group.names("targets")]
    # As in compressed-tensors, an exact name beats a pattern, and a pattern beats a class.
    exact = dict(targets)
    patterns = [
        (groups.pattern(target.removeprefix("re:")), format) for target, format in targets if target.startswith("re:")
    ]

    def format_of(*names: str, kind: str = "Linear") -> LayerFormat:
        named = (exact[name] for name in names if name in exact)
        matches = (format for pattern, format in patterns if any(map(pattern.match, names)))
        format = next(named, None) or next(matches, None) or exact.get(kind)
        if format is None:
            raise InvalidInputError(f"it is quantized, but nothing in {groups.where} targets it")
        return format

    return format_of


def _group_format(owner: Settings, weights: Settings) -> LayerFormat:
    format = owner.choice("format", *_INTEGER_FORMATS, "naive-quantized", *_FLOAT_FORMATS)
    symmetric = weights.choice("symmetric", True, False, default=True)
    if "fp4" in format:
        for key, value in (("num_bits", 4), ("group_size", 32 if "mx" in format else 16), ("symmetric", True)):
            weights.choice(key, value, default=value)
        if "mx" in format:
            return LayerFormat(from_packed_mxfp4, ("weight_packed", "weight_scale"))
        convert_nvfp4 = functools.partial(from_nvfp4, divides=True)
        return LayerFormat(convert_nvfp4, ("weight_packed", "weight_scale", "weight_global_scale"))

    strategy = weights.choice("strategy", "tensor", "channel", "group", "block")
    if strategy == "block":
        block = weights.block("block_structure")
    else:
        block = (int(strategy != "tensor"), weights.group_size("group_size") if strategy == "group" else 0)
    kinds = ("int",) if format in _INTEGER_FORMATS else ("float",) if format in _FLOAT_FORMATS else ("int", "float")
    floating = weights.choice("type", *kinds, default=kinds[0]) == "float"
    if floating:
        weights.choice("symmetric", True, default=True)
    bits = weights.choice("num_bits", *([8] if floating else range(2, 9)))
    tensors: tuple[str, ...] = ("weight", "weight_scale")
    convert: Callable[..., QuantizedTensor] = functools.partial(from_scaled, block=block, floating=floating)
    if format == "pack-quantized":
        tensors = ("weight_packed", "weight_scale", "weight_shape")
        convert = functools.partial(from_pack_quantized, bits=bits, block=block)
    if not symmetric:
        return LayerFormat(convert, (*tensors, "weight_zero_point"), ("weight_g_idx",))

    def without_zero(*parts: Any, dtype: Any) -> QuantizedTensor:
        *parts, zero, g_idx = parts  # type: ignore[assignment]
        if zero is not None and zero.float().any():  # older releases store zeros of 0
            raise InvalidInputError(f"weight_zero_point is not 0; expected none, as {weights.where} is symmetric")
        return convert(*parts, None, g_idx, dtype=dtype)

    return LayerFormat(without_zero, tensors, ("weight_zero_point", "weight_g_idx"))


PRODUCER = Producer(
    "compressed-tensors", _from_config, ("weight_packed", "weight_scale", "weight_zero_point", "weight_global_scale")
)
