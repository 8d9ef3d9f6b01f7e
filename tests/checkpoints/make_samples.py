"""Makes the files in samples/ with the producers' own code. The tests read the files and need none of the producers.

    pip install compressed-tensors bitsandbytes gguf torchao nvidia-modelopt
    pip install --no-deps auto-gptq autoawq
    python tests/checkpoints/make_samples.py

Each file holds one layer's tensors, the producer's own dequantization as `expected`, and in its metadata the
`quantization_config` and the producer's version.
"""

import importlib.metadata
import importlib.util
import json
import sys
import types
from pathlib import Path

import torch
from safetensors.torch import save_file

N, K = 32, 96


def save(name, producer, tensors, expected, config=None):
    tensors = {key: tensor.detach().contiguous().clone() for key, tensor in {**tensors, "expected": expected}.items()}
    metadata = {"producer": f"{producer} {importlib.metadata.version(producer)}", "config": json.dumps(config)}
    save_file(tensors, Path(__file__).with_name("samples") / f"{name}.safetensors", metadata)


def without_init(package, module):
    """Imports one module of a package whose `__init__` needs a GPU or an old transformers."""
    folder = Path(importlib.util.find_spec(package).submodule_search_locations[0])
    parts = module.split(".")
    for depth in range(len(parts)):
        stub = types.ModuleType(".".join([package, *parts[:depth]]))
        stub.__path__ = [str(folder.joinpath(*parts[:depth]))]
        stub.__spec__ = importlib.util.spec_from_file_location(stub.__name__, folder / "__init__.py")
        stub.__spec__.submodule_search_locations = stub.__path__
        sys.modules.setdefault(stub.__name__, stub)
    return importlib.import_module(f"{package}.{module}")


def layer_on_grid(bits, g_idx):
    """A layer whose weights are exact codes, with its (N, groups) scales and zeros."""
    groups = int(g_idx.max()) + 1
    scales = (torch.rand(N, groups) / 2**bits + 0.01).half()
    zeros = torch.randint(1, 2**bits, (N, groups))
    layer = torch.nn.Linear(K, N, bias=False)
    layer.weight.data = (torch.randint(2**bits, (N, K)) - zeros[:, g_idx]) * scales[:, g_idx].float()
    return layer, scales.float(), zeros


def gptq(name, bits, group_size, desc_act=False, v2=False, zero_of_zero=False):
    import transformers.pytorch_utils  # noqa: F401

    module = without_init("auto_gptq", "nn_modules.qlinear.qlinear_cuda")
    g_idx = torch.arange(K) // (group_size if group_size > 0 else K)
    g_idx = g_idx[torch.randperm(K)] if desc_act else g_idx
    layer, scales, zeros = layer_on_grid(bits, g_idx)
    if zero_of_zero:
        layer.weight.data[7] += (zeros[7] * scales[7])[g_idx]
        zeros[7] = 0
    packed, shifted = (module.QuantLinear(bits, group_size, K, N, False, weight_dtype=torch.float32) for _ in range(2))
    packed.pack(layer, scales, zeros.float(), g_idx.int())
    shifted.pack(layer, scales, zeros.float() + 1, g_idx.int())  # `pack` subtracts 1, so this stores the zeros
    tensors = {**packed.state_dict(), "scales": packed.scales.half(), "qzeros": (shifted if v2 else packed).qzeros}
    config = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "desc_act": desc_act, "sym": False}
    config["checkpoint_format"] = "gptq_v2" if v2 else "gptq"
    save(name, "auto-gptq", tensors, packed(torch.eye(K)).T, config)


def awq():
    module = without_init("awq", "modules.linear.gemm")
    layer, scales, zeros = layer_on_grid(4, torch.arange(K) // 32)
    packed = module.WQLinear_GEMM.from_linear(layer, 4, 32, scales=scales.T, zeros=zeros.T)
    expected = module.dequantize_gemm(packed.qweight, packed.qzeros, packed.scales, 4, 32).T
    config = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True}
    save("awq", "autoawq", packed.state_dict(), expected, config)


def compressed(name, format, shape=(N, K), **options):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    weight, args = torch.randn(shape, dtype=torch.bfloat16) / 8, QuantizationArgs(**options)
    block = args.block_structure or {"tensor": shape, "channel": (1, shape[1])}.get(args.strategy, (1, args.group_size))
    high, low = (
        sign * torch.nn.functional.max_pool2d(sign * weight[None], block, ceil_mode=True)[0] for sign in (1, -1)
    )
    if args.strategy == "tensor":
        high, low = high[0], low[0]
    state = {"weight": weight}
    if format.startswith("nvfp4"):
        state["weight_global_scale"] = generate_gparam(low.min().float(), high.max().float())
    state["weight_scale"], state["weight_zero_point"] = calculate_qparams(
        low, high, args, state.get("weight_global_scale")
    )
    scheme = QuantizationScheme(targets=["Linear"], weights=args)
    compressor = BaseCompressor.get_value_from_registry(format)
    tensors = compressor.compress(state, scheme)
    expected = compressor.decompress(tensors, scheme)["weight"]
    config = QuantizationConfig(config_groups={"group_0": scheme}, format=format, ignore=["lm_head"]).model_dump(
        mode="json"
    )
    if name == "fp8-block":
        tensors = {"weight": tensors["weight"], "weight_scale_inv": tensors["weight_scale"]}
        config = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    save(name, "compressed-tensors", tensors, expected, config)


def modelopt():
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    packed, scale, scale_2 = NVFP4QTensor.quantize(torch.randn(N, K) / 8, 16)
    expected = packed.dequantize(scale=scale, double_scale=scale_2, block_sizes={-1: 16})
    tensors = {"weight": packed._quantized_data, "weight_scale": scale, "weight_scale_2": scale_2}
    config = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]}
    save("modelopt-nvfp4", "nvidia-modelopt", {**tensors, "input_scale": torch.tensor(0.01)}, expected, config)


def bitsandbytes(name, shape, double, storage=torch.uint8, kind="nf4"):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    weight = torch.randn(shape, dtype=torch.float16) / 8
    packed, state = quantize_4bit(weight, quant_type=kind, compress_statistics=double, quant_storage=storage)
    tensors = {"weight": packed, **{f"weight.{key}": tensor for key, tensor in state.as_dict(packed=True).items()}}
    config = {"quant_method": "bitsandbytes", "load_in_4bit": True, "load_in_8bit": False, "bnb_4bit_quant_type": kind}
    save(name, "bitsandbytes", tensors, dequantize_4bit(packed, state), {**config, "bnb_4bit_use_double_quant": double})


def bitsandbytes_int8():
    from bitsandbytes.functional import int8_vectorwise_dequant, int8_vectorwise_quant

    codes, peaks, _ = int8_vectorwise_quant(torch.randn(N, K, dtype=torch.float16) / 8)
    tensors = {"weight": codes, "SCB": peaks, "weight_format": torch.tensor(0, dtype=torch.uint8)}
    config = {"quant_method": "bitsandbytes", "load_in_4bit": False, "load_in_8bit": True}
    save("bnb-int8", "bitsandbytes", tensors, int8_vectorwise_dequant(codes, peaks), config)


def mxfp4():
    from torchao.prototype.mx_formats.mx_tensor import to_dtype, to_mx

    scales, codes = to_mx(torch.randn(2, 8, K), torch.float4_e2m1fn_x2, 32)
    expected = to_dtype(codes, scales, torch.float4_e2m1fn_x2, 32, torch.bfloat16)
    tensors = {"blocks": codes.view(torch.uint8).view(2, 8, 3, 16), "scales": scales.view(torch.uint8).view(2, 8, 3)}
    save("mxfp4", "torchao", tensors, expected)


def gguf(kind):
    from gguf import GGMLQuantizationType, quants

    data = quants.quantize(torch.randn(8, K).numpy(), GGMLQuantizationType[kind])
    expected = quants.dequantize(data, GGMLQuantizationType[kind])
    save(f"gguf-{kind}", "gguf", {"data": torch.from_numpy(data)}, torch.from_numpy(expected))


def main():
    torch.manual_seed(0)
    gptq("gptq-2", 2, 32)
    gptq("gptq-3-desc-act", 3, 32, desc_act=True)
    gptq("gptq-4", 4, 32)
    gptq("gptq-4-desc-act-short-group", 4, 64, desc_act=True)
    gptq("gptq-4-v2", 4, 32, v2=True)
    gptq("gptq-4-zero-wraps", 4, 32, zero_of_zero=True)
    gptq("gptq-8-channel-zero-wraps", 8, -1, zero_of_zero=True)
    awq()
    groups = {"strategy": "group", "group_size": 32}
    compressed("ct-pack-4", "pack-quantized", num_bits=4, **groups)
    compressed("ct-pack-4-zero", "pack-quantized", num_bits=4, symmetric=False, **groups)
    compressed("ct-pack-3-zero", "pack-quantized", num_bits=3, symmetric=False, **groups)
    compressed("ct-pack-4-padded", "pack-quantized", (N, 99), num_bits=4, symmetric=False, strategy="channel")
    compressed("ct-pack-8-tensor-zero", "pack-quantized", num_bits=8, symmetric=False, strategy="tensor")
    compressed("ct-pack-8", "pack-quantized", num_bits=8, strategy="channel")
    compressed("ct-int8", "int-quantized", num_bits=8, strategy="channel")
    compressed("ct-int8-zero", "int-quantized", num_bits=8, symmetric=False, strategy="channel")
    compressed("ct-fp8-tensor", "float-quantized", num_bits=8, type="float", strategy="tensor")
    blocks = {"num_bits": 8, "type": "float", "strategy": "block"}
    compressed("ct-fp8-block", "float-quantized", block_structure=[16, 32], **blocks)
    compressed("fp8-block", "float-quantized", (192, 136), block_structure=[128, 128], **blocks)
    fp4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
    compressed("ct-nvfp4", "nvfp4-pack-quantized", scale_dtype=torch.float8_e4m3fn, **fp4)
    modelopt()
    bitsandbytes("bnb-nf4", (N, 128), False, torch.bfloat16)
    bitsandbytes("bnb-nf4-double", (192, K), True)
    mxfp4()
    gguf("Q4_0")
    gguf("Q8_0")
    bitsandbytes("bnb-fp4", (N, 128), False, kind="fp4")
    bitsandbytes_int8()


if __name__ == "__main__":
    main()
