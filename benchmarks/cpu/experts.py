"""Times a layer of Qwen3-30B-A3B's experts beside transformers' own and ggml's `mul_mat_id`."""

import contextlib
import copy
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

import torch_layered_mm as lmm
from benchmarks.cpu import ggml
from benchmarks.cpu.products import Contender, Sample, race

EXPERTS, TOP_K, HIDDEN, INNER = 128, 8, 2048, 768
ROUTINGS = 16  # that take turns. One token's then cover every expert, so that none is found in the cache
INT8 = "auto:precision=int8"


def _layer(implementation: str, weights: Any = None) -> Any:
    sizes = {"num_experts": EXPERTS, "hidden_size": HIDDEN, "moe_intermediate_size": INNER}
    config = transformers.Qwen3MoeConfig(**sizes, experts_implementation=implementation)
    with torch.device("meta"):
        layer = Qwen3MoeExperts(config)
    weights = weights or {name: (torch.randn(x.shape) / 32).bfloat16() for name, x in layer.state_dict().items()}
    layer.load_state_dict(weights, assign=True)
    return layer


def _routings(tokens: int) -> list[Tensor]:
    if tokens == 1:
        return list(torch.randperm(EXPERTS).view(ROUTINGS, 1, TOP_K))
    return [torch.rand(tokens, EXPERTS).topk(TOP_K).indices for _ in range(ROUTINGS)]


def _contender(
    name: str, bind: Callable[[Tensor, Tensor], Callable[..., Any]], want: Callable[..., Tensor]
) -> Contender:
    def samples(x: Tensor) -> Iterator[Sample]:
        routings = _routings(len(x))
        calls = [bind(x, ids) for ids in routings]
        exact = want(x, routings[0]).float()
        if not (calls[0](True) - exact).norm() < 0.3 * exact.norm():  # 4 bits cost 0.1 in each product
            raise SystemExit(f"{name} gives a wrong result")
        return itertools.cycle((call, 1) for call in calls)

    return Contender(name, samples, None)


def _whole(layer: Any, x: Tensor, ids: Tensor) -> Callable[..., Tensor]:
    x, weights = x.bfloat16(), torch.full(ids.shape, 1 / TOP_K, dtype=torch.bfloat16)
    return lambda *_: layer(x, ids, weights)


def _inputs(x: Tensor) -> tuple[Tensor, Tensor]:
    return x[:, None], x[:, None, :INNER].repeat(1, TOP_K, 1)


def _products(layer: Any, strategy: str | None, x: Tensor, ids: Tensor) -> Callable[..., Tensor]:
    pairs = list(zip(_inputs(x.bfloat16()), (layer.gate_up_proj.mT, layer.down_proj.mT), strict=True))
    return lambda *_: [lmm.gather_mm(rows, weight, ids, strategy=strategy) for rows, weight in pairs][-1]


def _in_ggml(stacks: list[ggml.Weights], x: Tensor, ids: Tensor) -> Callable[..., Any]:
    first, second = (stack.bind(rows, stack.copies, ids) for stack, rows in zip(stacks, _inputs(x), strict=True))
    return lambda read=False: first() or second(read)


def measure(tokens: tuple[int, ...], threads: list[int], seconds: float) -> dict[str, Any]:
    """Microseconds by threads, contender and tokens."""
    torch.manual_seed(0)
    dense = _layer("eager")
    layers = {f"layer: transformers {name}": _layer(name, dense.state_dict()) for name in ("eager", "grouped_mm")}
    lmm.quantize_model(packed := _layer("eager", dense.state_dict()), "int4-g128")
    rounding = copy.copy(packed)
    rounding.strategy = INT8
    layers |= {"layer: int4-g128": packed, "layer: int4-g128, precision=int8": rounding}
    field = [
        _contender(name, functools.partial(_whole, x), lambda *a: _whole(dense, *a)()) for name, x in layers.items()
    ]

    def want(x: Tensor, ids: Tensor) -> Tensor:
        return torch.stack([dense.down_proj[row].float() @ each[:INNER] for each, row in zip(x, ids, strict=True)])

    for name, strategy in (("int4-g128", None), ("int4-g128, precision=int8", INT8)):
        field.append(_contender(f"products: {name}", functools.partial(_products, packed, strategy), want))
    results: dict[str, Any] = {}
    with contextlib.ExitStack() as stack:
        for repacked in (False, True):
            theirs = [
                stack.enter_context(contextlib.closing(ggml.Weights(x.float(), "Q4_0", repacked, 1)))
                for x in dense.parameters()
            ]
            if all(each.copies for each in theirs):
                name = "products: ggml Q4_0" + " repacked" * repacked
                field.append(_contender(name, functools.partial(_in_ggml, theirs), want))
        for count, m in itertools.product(threads, tokens):
            torch.set_num_threads(count)
            for name, least in race(field, torch.randn(m, HIDDEN), seconds).items():
                results.setdefault(str(count), {}).setdefault(name, {})[str(m)] = round(least * 1e6, 1)
    torch.set_num_threads(1)
    return results
