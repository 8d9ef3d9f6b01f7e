"""What vLLM 0.36 and SGLang 1.0 need of an export beyond its format, on NVIDIA's cards, and transformers 5.27."""

from collections.abc import Iterator
from typing import NamedTuple

from ...checkpoints.formats.compressed_tensors.writing import Group
from ...errors import InvalidInputError
from ...nn.fusing import fused_together
from .tensors import Contents


def check_fused(contents: Contents) -> None:
    """An engine has one scheme for a layer that it fuses and for a module of experts, and one global scale a layer."""
    layers, fused = contents.layers, fused_together(contents.layers)
    experts: dict[str, list[str]] = {}
    for name, layer in layers.items():
        if layer.experts:
            experts.setdefault(layer.experts, []).append(name)
    for first, *rest in (*fused, *experts.values()):
        if other := next((name for name in rest if layers[name].group != layers[first].group), None):
            raise InvalidInputError(
                f"{first} is {layers[first].label} and {other} is {layers[other].label}, but vLLM and SGLang fuse "
                "them into one layer; expected one scheme for both, with blocks of one size"
            )
    for shards in fused:
        scales = (contents.tensors.get(f"{name}.weight_global_scale") for name in shards)
        if len({float(scale) for scale in scales if scale is not None}) > 1:
            raise InvalidInputError(
                f"{', '.join(shards)} have different global scales, but vLLM and SGLang fuse them into one layer; "
                "expected one scale, as quantize_model gives them when it quantizes them together"
            )


def lacks(contents: Contents) -> Iterator[str]:
    """A message for each scheme that an engine has nothing for."""
    kinds: dict[tuple[str, _Kind], str] = {}
    for name, layer in contents.layers.items():
        if layer.group is not None:
            kinds.setdefault((layer.label, _kind(layer.group, bool(layer.experts))), name)
    for (label, kind), name in kinds.items():
        has = {"vLLM": _vllm_has(kind), "SGLang": _sglang_has(kind)}
        what = f"{'experts' if kind.experts else 'linear layers'} in {label}, such as {name}"
        if engines := [engine for engine in has if not has[engine]]:
            yield f"the export is valid, but {' and '.join(engines)} can't run {what}"
    for name, layer in contents.layers.items():  # its kernel reads them as unsigned integers
        is_packed = layer.group and layer.group["format"] == "pack-quantized" and layer.group["input_activations"]
        if is_packed and (contents.tensors[f"{name}.weight_scale"] < 0).any():
            yield (
                f"the export is valid, but vLLM can't run negative scales beside quantized inputs, as in {name}, and "
                "may give wrong results without an error; give quantize_model the activation_scheme with the scheme"
            )
            break
    # It decodes all experts in one scheme, and without a global scale.
    experts = {(x.format, x.bits, x.strategy, x.group_size, x.symmetric) for _, x in kinds if x.experts}
    if len(experts) > 1 or any(format == "nvfp4" for format, *_ in experts):
        what = "several schemes" if len(experts) > 1 else "nvfp4"
        yield (
            f"the export is valid, but transformers can't run experts in {what}, and may load wrong values without "
            "an error; open it with vLLM, SGLang or load_pretrained"
        )


class _Kind(NamedTuple):
    format: str  # without the endings that all have, but for pack-quantized
    bits: int
    strategy: str
    group_size: int | None
    symmetric: bool
    inputs: str | None  # their type and bits, such as int8
    per: str | None  # their strategy
    experts: bool


def _kind(group: Group, experts: bool) -> _Kind:
    weights, inputs, format = group["weights"], group["input_activations"] or {}, group["format"]
    return _Kind(
        format if format == "pack-quantized" else format.partition("-")[0],
        weights["num_bits"],
        weights["strategy"],
        weights.get("group_size"),
        weights["symmetric"],
        f"{inputs.get('type', 'int')}{inputs.get('num_bits', 8)}" if inputs else None,
        inputs.get("strategy"),
        experts,
    )


def _both_have(kind: _Kind) -> bool:
    """NVFP4, and e4m3 with scales that are floats."""
    if kind.format == "nvfp4":
        return kind.inputs is None or (kind.inputs, kind.per) == ("float4", "tensor_group")
    if kind.format != "float" or kind.strategy == "group":
        return False
    if kind.experts:
        matched = (kind.strategy, kind.per) in (("tensor", "tensor"), ("channel", "token"))
        return kind.inputs == "float8" and (matched or kind.strategy == "block")
    return kind.strategy != "block" or kind.inputs == "float8"


def _is_w8a8(kind: _Kind) -> bool:
    return kind.format == "int" and kind.inputs == "int8" and kind.strategy in ("tensor", "channel")


def _is_w4a8(kind: _Kind) -> bool:
    return (kind.bits, kind.group_size, kind.symmetric, kind.inputs, kind.per) == (4, 128, True, "float8", "token")


def _vllm_has(kind: _Kind) -> bool:
    if _both_have(kind) or kind.format in ("mxfp4", "mxfp8"):
        return True
    if kind.format == "float":
        return kind.strategy == "block" and not kind.experts
    if _is_w8a8(kind):
        return not kind.experts or (kind.strategy, kind.per) == ("channel", "token")
    if kind.format != "pack-quantized" or kind.strategy not in ("channel", "group"):
        return False
    if kind.inputs == "int8" and kind.experts:
        return False
    return kind.inputs is None or _is_w4a8(kind) or (kind.inputs == "int8" and kind.per in ("token", "group"))


def _sglang_has(kind: _Kind) -> bool:
    if _both_have(kind) or kind.format == "mxfp4":
        return True
    if kind.format == "mxfp8":
        return (kind.inputs, kind.per) == ("float8", "group") and not kind.experts
    if _is_w8a8(kind):
        return not kind.experts
    if kind.format != "pack-quantized" or kind.strategy not in ("channel", "group"):
        return False
    if kind.inputs is not None:
        return kind.experts and _is_w4a8(kind)
    return kind.bits in (4, 8) and kind.group_size in (None, 32, 64, 128)  # those of Marlin, its one kernel
