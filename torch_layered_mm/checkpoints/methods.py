"""Reads a `quantization_config`: which tensors a quantized layer has, and which function converts them."""

import functools
import re
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from ..errors import InvalidInputError
from ..quant.scheme import MAX_BLOCK
from ..tensor import QuantizedTensor
from . import formats

MAX_PATTERN_LENGTH = 1024
_REQUIRED = object()


class Layout(NamedTuple):
    """`convert` takes the tensors in order, with None for an optional one that is absent, and then `dtype=`."""

    convert: Callable[..., QuantizedTensor]
    required: tuple[str, ...]
    optional: tuple[str, ...] = ()


class Method(NamedTuple):
    layout_of: Callable[[str], Layout]  # by layer name
    ignored: Collection[str] = ()  # the layers that the config says are dense


class Settings:
    """A JSON object whose values are checked as they are read."""

    def __init__(self, values: Any, where: str) -> None:
        if not isinstance(values, dict):
            raise InvalidInputError(f"{where} is {values!r:.100}; expected a JSON object")
        self.values, self.where = values, where

    def get(self, key: str, accepts: Callable[[Any], bool], expected: str, default: Any = _REQUIRED) -> Any:
        value = self.values.get(key)
        if value is None and default is not _REQUIRED:
            return default
        if value is None or not accepts(value):
            given = "missing" if value is None else f"{value!r:.100}"
            raise InvalidInputError(f"{self.where}.{key} is {given}; expected {expected}")
        return value

    def choice(self, key: str, *choices: Any, default: Any = _REQUIRED) -> Any:
        def plain(value: Any) -> Any:
            return value.lower() if isinstance(value, str) else value

        def accepts(value: Any) -> bool:
            return any(type(value) is type(choice) and plain(value) == choice for choice in choices)

        return plain(self.get(key, accepts, " or ".join(map(repr, choices)), default))

    def group_size(self, key: str) -> int:
        """-1, for one group, is read as 0."""
        return max(self.get(key, lambda size: _is_size(size) or (type(size) is int and size == -1), "a size or -1"), 0)

    def block(self, key: str, default: Any = _REQUIRED) -> tuple[int, int]:
        def accepts(sizes: Any) -> bool:
            return isinstance(sizes, list) and len(sizes) == 2 and all(map(_is_size, sizes))

        return tuple(self.get(key, accepts, "two sizes", default))

    def names(self, *keys: str) -> list[str]:
        def accepts(names: Any) -> bool:
            return isinstance(names, list) and all(isinstance(name, str) for name in names)

        return [name for key in keys for name in self.get(key, accepts, "a list of names", [])]

    def child(self, key: str, default: Any = None) -> "Settings":
        value = self.values.get(key)
        return Settings(default if value is None else value, f"{self.where}.{key}")

    def refuse(self, key: str, what: str) -> None:
        self.get(key, lambda value: not value, f"none: {what} are not supported", None)


def read_method(config: Any, where: str) -> Method:
    settings = Settings(config, where)
    is_old_bitsandbytes = "load_in_4bit" in settings.values  # its first checkpoints name no method
    name = settings.choice("quant_method", *_METHODS, default="bitsandbytes" if is_old_bitsandbytes else _REQUIRED)
    ignored = settings.names("ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules")
    layout = _METHODS[name](settings)
    return Method((lambda _: layout) if isinstance(layout, Layout) else layout, set(ignored))


def _is_size(value: Any) -> bool:
    return type(value) is int and 0 < value <= MAX_BLOCK


def _gptq(settings: Settings) -> Layout:
    version = settings.choice("format", "gptq", "gptq_v2", default="gptq")
    version = settings.choice("checkpoint_format", "gptq", "gptq_v2", default=version)
    settings.refuse("dynamic", "settings for single layers")
    settings.refuse("is_marlin_format", "Marlin's tiles")
    options = {"bits": settings.choice("bits", 2, 3, 4, 8), "group_size": settings.group_size("group_size")}
    convert = functools.partial(formats.from_gptq, **options, v2=version == "gptq_v2")
    if settings.choice("desc_act", True, False, default=False):
        return Layout(convert, ("qweight", "qzeros", "scales", "g_idx"))
    return Layout(convert, ("qweight", "qzeros", "scales"), ("g_idx",))


def _awq(settings: Settings) -> Layout:
    settings.choice("bits", 4, default=4)
    settings.choice("zero_point", True, default=True)
    for key in ("version", "format"):
        settings.choice(key, "gemm", default="gemm")
    convert = functools.partial(formats.from_awq, group_size=settings.group_size("group_size"))
    return Layout(convert, ("qweight", "qzeros", "scales"))


def _fp8(settings: Settings) -> Layout:
    block = settings.block("weight_block_size", default=(0, 0))
    convert = functools.partial(formats.from_scaled, block=block, floating=True)
    return Layout(convert, ("weight", "weight_scale_inv" if block[0] else "weight_scale"))


def _modelopt(settings: Settings) -> Layout:
    settings.choice("quant_algo", "nvfp4", "w4a16_nvfp4")
    settings.choice("group_size", 16, default=16)
    return Layout(functools.partial(formats.from_nvfp4, divides=False), ("weight", "weight_scale", "weight_scale_2"))


def _bitsandbytes(settings: Settings) -> Layout:
    settings.refuse("load_in_8bit", "LLM.int8() weights")
    settings.choice("bnb_4bit_quant_type", "nf4")
    tensors = ("weight", "weight.absmax", "weight.quant_map", "weight.quant_state.bitsandbytes__nf4")
    nested = ("weight.nested_absmax", "weight.nested_quant_map")
    if settings.choice("bnb_4bit_use_double_quant", True, False, default=False):
        return Layout(formats.from_bitsandbytes, tensors + nested)
    return Layout(formats.from_bitsandbytes, tensors, nested)


def _mxfp4(settings: Settings) -> Layout:
    return Layout(formats.from_mxfp4, ("weight_blocks", "weight_scales"))


def _compressed_tensors(settings: Settings) -> Callable[[str], Layout]:
    settings.refuse("transform_config", "rotations of the weights")
    settings.child("sparsity_config", {}).choice("format", "dense", default="dense")
    groups = settings.child("config_groups")
    targets: list[tuple[str, Layout]] = []
    for key in groups.values:
        group = groups.child(key)
        if group.values.get("weights") is not None:
            layout = _compressed_group(group if group.values.get("format") else settings, group.child("weights"))
            targets += [(target, layout) for target in group.names("targets")]
    # As in compressed-tensors, an exact name beats a pattern, and a pattern beats a class.
    exact = dict(targets)
    patterns = [(_pattern(target, groups.where), layout) for target, layout in targets if target.startswith("re:")]

    def layout_of(name: str) -> Layout:
        matches = (layout for pattern, layout in patterns if pattern.match(name))
        layout = exact.get(name) or next(matches, None) or exact.get("Linear")
        if layout is None:
            raise InvalidInputError(f"it is quantized, but nothing in {groups.where} targets it")
        return layout

    return layout_of


def _pattern(target: str, where: str) -> re.Pattern[str]:
    try:
        if len(target) > MAX_PATTERN_LENGTH:
            raise re.error(f"longer than {MAX_PATTERN_LENGTH} characters")
        return re.compile(target.removeprefix("re:"))
    except (re.error, OverflowError, RecursionError) as error:
        raise InvalidInputError(f"{where} has the target {target!r:.100} ({error}); expected a valid pattern") from None


def _compressed_group(owner: Settings, weights: Settings) -> Layout:
    format = owner.choice(
        "format", "pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "nvfp4-pack-quantized"
    )
    symmetric = weights.choice("symmetric", True, False, default=True)
    if format == "nvfp4-pack-quantized":
        for key, value in (("num_bits", 4), ("group_size", 16), ("symmetric", True)):
            weights.choice(key, value, default=value)
        from_nvfp4 = functools.partial(formats.from_nvfp4, divides=True)
        return Layout(from_nvfp4, ("weight_packed", "weight_scale", "weight_global_scale"))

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
    convert: Callable[..., QuantizedTensor] = functools.partial(formats.from_scaled, block=block, floating=floating)
    if format == "pack-quantized":
        tensors = ("weight_packed", "weight_scale", "weight_shape")
        convert = functools.partial(formats.from_pack_quantized, bits=bits, block=block)
    if not symmetric:
        return Layout(convert, (*tensors, "weight_zero_point"), ("weight_g_idx",))

    def without_zero(*parts: Any, dtype: Any) -> QuantizedTensor:
        *parts, zero, g_idx = parts  # type: ignore[assignment]
        if zero is not None and zero.float().any():  # older releases store zeros of 0
            raise InvalidInputError(f"weight_zero_point is not 0; expected none, as {weights.where} is symmetric")
        return convert(*parts, None, g_idx, dtype=dtype)

    return Layout(without_zero, tensors, ("weight_zero_point", "weight_g_idx"))


_METHODS: dict[str, Callable[[Settings], Layout | Callable[[str], Layout]]] = {
    "gptq": _gptq,
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "modelopt": _modelopt,
    "bitsandbytes": _bitsandbytes,
    "mxfp4": _mxfp4,
}
