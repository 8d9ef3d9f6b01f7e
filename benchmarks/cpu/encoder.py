"""A sentence encoder in int8, beside ONNX Runtime's int8 and PyTorch's float32."""

import copy
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnxruntime
import torch
import transformers
from onnxruntime.quantization import QuantType, quantize_dynamic
from torch import Tensor, nn

import torch_layered_mm as lmm
from benchmarks.cpu import model
from benchmarks.cpu.generating import medians

MODEL, PEER = "sentence-transformers/all-MiniLM-L6-v2", "ONNX Runtime, int8"
TEXTS = {(1, 16): 40, (16, 64): 2}  # calls in a turn, by their shape

Encoder = Callable[[Tensor, Tensor], Tensor]


class _States(nn.Module):
    def __init__(self, encoder: Any) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        return self.encoder(input_ids=ids, attention_mask=mask)[0]


def _of_onnx_runtime(inputs: tuple[Tensor, Tensor]) -> Encoder:
    eager = _States(transformers.AutoModel.from_pretrained(MODEL, attn_implementation="eager")).eval()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or its threads slow the next contender
    with tempfile.TemporaryDirectory() as folder, torch.inference_mode(False):
        dense, packed = Path(folder, "dense.onnx"), Path(folder, "int8.onnx")
        torch.onnx.export(eager, tuple(x.clone() for x in inputs), dense, input_names=["ids", "mask"], dynamo=False)
        quantize_dynamic(dense, packed, per_channel=True, weight_type=QuantType.QInt8, reduce_range=True)
        session = onnxruntime.InferenceSession(packed, options)
    return lambda ids, mask: torch.from_numpy(session.run(None, {"ids": ids.numpy(), "mask": mask.numpy()})[0])


def _ours(dense: Any, strategy: str | None) -> Encoder:
    lmm.quantize_model(encoder := copy.deepcopy(dense), "int8-channel", strategy=strategy, progress=False)
    lmm.replay(encoder)
    return _States(encoder)


def _repeated(encode: Encoder, inputs: tuple[Tensor, Tensor], count: int) -> None:
    for _ in range(count):
        encode(*inputs)


def measure() -> dict[str, dict[str, float]]:
    """Calls a second."""
    with torch.inference_mode(False):
        dense = transformers.AutoModel.from_pretrained(MODEL).eval()
    field = {
        "dense float32": _States(dense),
        "no option": _ours(dense, None),
        "`precision=int8`": _ours(dense, model.INT8),
    }
    speeds = {}
    for shape, count in TEXTS.items():
        ids = torch.randint(1000, 20000, shape, generator=torch.Generator().manual_seed(0))
        inputs = ids, torch.ones_like(ids)
        with torch.inference_mode(False):
            contenders = {PEER: _of_onnx_runtime(inputs), **field}
        for name, encode in contenders.items():
            if torch.cosine_similarity(encode(*inputs).mean(1), field["dense float32"](*inputs).mean(1)).min() < 0.9:
                raise SystemExit(f"{name} gives other embeddings than the dense model")
        times = medians({name: functools.partial(_repeated, x, inputs, count) for name, x in contenders.items()}, 7)
        speeds[f"{shape[0]} × {shape[1]} tokens"] = {name: round(count / seconds, 1) for name, seconds in times.items()}
    return speeds
