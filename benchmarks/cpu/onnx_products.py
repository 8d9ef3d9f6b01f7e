"""Single products beside ONNX Runtime's, which round activations to int8, on one thread."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import onnxruntime
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor

import torch_layered_mm as lmm
from benchmarks.cpu import page, products

CASES = {"int4-g128": 4096, "int8-channel": 768}  # with their N and K


def _session(packed: lmm.QuantizedTensor, count: int) -> Any:
    """Multiplies x by so many copies. ONNX Runtime would merge equal ones, so all but the first are changed."""
    n, k = packed.shape
    if packed.scheme.value == "int4":  # its codes count from -8
        operator, codes = "MatMulNBits", (packed.codes ^ 0x88).view(n, k // 128, 64)
        sizes = {"K": k, "N": n, "bits": 4, "block_size": 128, "accuracy_level": 4}
    else:
        operator, codes, sizes = "DynamicQuantizeMatMul", packed.codes.view(torch.int8).T, {}
    nodes, weights, outputs = [], [], []
    for at in range(count):
        parts = {f"codes{at}": codes.roll(at, 0), f"scale{at}": packed.scale.flatten() * (1 + at / 1024)}
        weights += [numpy_helper.from_array(x.contiguous().numpy(), name) for name, x in parts.items()]
        nodes.append(helper.make_node(operator, ["x", *parts], [f"y{at}"], domain="com.microsoft", **sizes))
        outputs.append(helper.make_tensor_value_info(f"y{at}", TensorProto.FLOAT, ["m", n]))
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["m", k])
    versions = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(nodes, "products", [x], outputs, weights)
    model = helper.make_model(graph, opset_imports=versions, ir_version=9)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def _contender(weight: Tensor, scheme: str) -> products.Contender:
    # Without VNNI its products of bytes saturate on 8 bits, so it is given 7, as `reduce_range` does.
    packed = lmm.quantize(weight, scheme)
    if scheme == "int8-channel":
        halved = packed.codes.view(torch.int8) // 2
        packed = lmm.QuantizedTensor.from_parts(halved, packed.scale * 2, scheme, dtype=weight.dtype)
    count = math.ceil(products.SAMPLE_BYTES / packed.nbytes)
    sessions = [_session(packed, count) for _ in range(math.ceil(products.POOL_BYTES / packed.nbytes / count))]

    def run(session: Any, x: Tensor, _: bool = False) -> Tensor:
        return torch.from_numpy(session.run(None, {"x": x.numpy()})[0])

    def samples(x: Tensor) -> Iterator[products.Sample]:
        return itertools.cycle([(functools.partial(run, session, x), count) for session in sessions])

    return products.Contender(page.ONNX_RUNTIME, samples, packed.dequantize(), 0.03)


def measure(seconds: float) -> dict[str, page.Times]:
    figures = {}
    for scheme, size in CASES.items():
        torch.manual_seed(0)
        weight = torch.randn(size, size)
        with products.contenders(weight, [f"{scheme} int8"]) as ours:
            field = [*ours, _contender(weight, scheme)]
            figures[f"`{scheme}`, {size} × {size}"] = products.by_rows(field, size, page.ROWS, seconds)
    return figures
