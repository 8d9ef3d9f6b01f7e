"""compressed-tensors, as llm-compressor writes it."""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...errors import InvalidInputError
from ...integers import block_count
from ...quant.dtypes import FLOATS
from ...tensor.subclass import QuantizedTensor
from ..conversions import INDICES, WORDS, bit_fields, block_part, expect, from_fields, from_nvfp4, from_scaled, order_of
from ..producer import LayerFormat, Producer
from ..settings import Settings

MAX_PATTERN_LENGTH = 1024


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


def _from_config(settings: Settings) -> Callable[[str], LayerFormat]:
    settings.refuse("transform_config", "rotations of the weights")
    settings.child("sparsity_config", {}).choice("format", "dense", default="dense")
    groups = settings.child("config_groups")
    targets: list[tuple[str, LayerFormat]] = []
    for key in groups.values:
        group = groups.child(key)
        if group.values.get("weights") is not None:
            format = _group_format(group if group.values.get("format") else settings, group.child("weights"))
            targets += [(target, format) for target in group.names("targets")]
    # As in compressed-tensors, an exact name beats a pattern, and a pattern beats a class.
    exact = dict(targets)
    patterns = [(_pattern(target, groups.where), format) for target, format in targets if target.startswith("re:")]

    def format_of(name: str) -> LayerFormat:
        matches = (format for pattern, format in patterns if pattern.match(name))
        format = exact.get(name) or next(matches, None) or exact.get("Linear")
        if format is None:
            raise InvalidInputError(f"it is quantized, but nothing in {groups.where} targets it")
        return format

    return format_of


def _pattern(target: str, where: str) -> re.Pattern[str]:
    try:
        if len(target) > MAX_PATTERN_LENGTH:
            raise re.error(f"longer than {MAX_PATTERN_LENGTH} characters")
        return re.compile(target.removeprefix("re:"))
    except (re.error, OverflowError, RecursionError) as error:
        raise InvalidInputError(f"{where} has the target {target!r:.100} ({error}); expected a valid pattern") from None


def _group_format(owner: Settings, weights: Settings) -> LayerFormat:
    format = owner.choice(
        "format", "pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "nvfp4-pack-quantized"
    )
    symmetric = weights.choice("symmetric", True, False, default=True)
    if format == "nvfp4-pack-quantized":
        for key, value in (("num_bits", 4), ("group_size", 16), ("symmetric", True)):
            weights.choice(key, value, default=value)
        convert_nvfp4 = functools.partial(from_nvfp4, divides=True)
        return LayerFormat(convert_nvfp4, ("weight_packed", "weight_scale", "weight_global_scale"))

    strategy = weights.choice("strategy", "tensor", "channel", "group", "block")
    if strategy == "block":
        block = weights.block("block_structure")
    else:
        block = (int(strategy != "tensor"), weights.group_size("group_size") if strategy == "group" else 0)
    kinds = {"naive-quantized": ("int", "float"), "float-quantized": ("float",)}.get(format, ("int",))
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
