"""Other libraries' roundings of a Llama, each as a dense float32 model."""

import copy
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import torch_layered_mm as lmm


def torchao_config(make: Callable) -> Callable[[Tensor], Tensor]:
    def round_trip(weight: Tensor) -> Tensor:
        from torchao import quantization

        layer = nn.Linear(1, 1, bias=False)
        layer.weight = nn.Parameter(weight)
        quantization.quantize_(layer, make(quantization))
        return layer.weight.dequantize()

    return round_trip


def torchao_int4(group: int, mapping: str) -> Callable[[Tensor], Tensor]:
    return torchao_config(
        lambda ao: ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(group), mapping_type=ao.MappingType[mapping])
    )


def torchao_mxfp4(weight: Tensor) -> Tensor:
    from torchao.prototype.mx_formats.mx_tensor import MXTensor

    return MXTensor.to_mx(weight, torch.float4_e2m1fn_x2).dequantize(torch.float32)


def torchao_nvfp4(weight: Tensor) -> Tensor:
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

    scale = per_tensor_amax_to_scale(weight.abs().max())
    return NVFP4Tensor.to_nvfp4(weight, per_tensor_scale=scale).dequantize(torch.float32)


def bitsandbytes_nf4(weight: Tensor) -> Tensor:
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    return dequantize_4bit(*quantize_4bit(weight, blocksize=64, quant_type="nf4"))


# Each takes float32 weights and gives them back rounded, so its scales are float32 where ours are bfloat16.
ROUND_TRIPS = {
    "torchao:int8-channel": torchao_config(lambda ao: ao.Int8WeightOnlyConfig()),
    "torchao:e4m3-channel": torchao_config(lambda ao: ao.Float8WeightOnlyConfig()),
    "torchao:int4-g32": torchao_int4(32, "SYMMETRIC"),
    "torchao:uint4-g32": torchao_int4(32, "ASYMMETRIC"),
    "torchao:mxfp4": torchao_mxfp4,
    "torchao:nvfp4": torchao_nvfp4,
    "bitsandbytes:nf4-g64": bitsandbytes_nf4,
}


def by_round_trip(dense: Any, name: str) -> Any:
    """The embedding stays dense."""
    model = copy.deepcopy(dense).float()
    for layer in model.model.modules():
        if isinstance(layer, nn.Linear):
            layer.weight.copy_(ROUND_TRIPS[name](layer.weight.detach()))
    return model


def importance_of(dense: Any, tokens: Tensor) -> dict[str, Tensor]:
    """Each input column's mean square, as `llama-imatrix` gathers it, by the GGUF tensor's name."""
    import gguf

    model, names = (
        copy.deepcopy(dense).float(),
        gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, len(dense.model.layers)),
    )
    found = {}
    for name, layer in model.model.named_modules(prefix="model"):
        if isinstance(layer, nn.Linear):
            key = f"{names.get_name(name)}.weight"
            layer.register_forward_pre_hook(lambda _, x, key=key: found.update({key: x[0].square().mean((0, 1))}))
    model.model(tokens, use_cache=False)
    return found


def by_llama_cpp(dense: Any, kind: str, importance: dict[str, Tensor] | None) -> tuple[Any, int]:
    """With its own quantizer, and a Q8_0 embedding. Also the file's bytes."""
    from benchmarks.cpu import llama

    with tempfile.TemporaryDirectory() as folder:
        llama.quantize_gguf(dense, path := Path(folder, "packed.gguf"), kind, "Q8_0", importance)
        return lmm.dequantize_model(lmm.load_pretrained(path, dtype=torch.float32)), path.stat().st_size
