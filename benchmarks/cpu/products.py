"""Times single products through `lmm.mm`, beside ggml and PyTorch, on weights that come from memory."""

import contextlib
import functools
import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import torch_layered_mm as lmm
from benchmarks.cpu import ggml
from torch_layered_mm.checkpoints import from_gguf

POOL_BYTES = 96 << 20  # of copies of each weight: well over the last-level cache
SAMPLE_BYTES = 4 << 20  # one sample multiplies by this much of them, or by one
LEAST_ROUNDS = 5
READ = "reading the weight"
GGML = {"4": ("Q4_0", "Q4_K"), "8": ("Q8_0",)}  # by their bits

Sample = tuple[Callable[..., Any], int]  # a call, and how many products it makes. With True it returns a result


class Contender(NamedTuple):
    name: str
    samples: Callable[[Tensor], Iterator[Sample]]  # for an x, without end
    values: Tensor | None  # of the weight, which a result is checked against


def _groups(copies: Sequence[Any]) -> list[Sequence[Any]]:
    size = math.ceil(len(copies) * SAMPLE_BYTES / POOL_BYTES)
    return [copies[start : start + size] for start in range(0, len(copies), size)]


def _in_python(product: Callable[..., Tensor], pool: Iterator[Sequence[Any]], dtype: torch.dtype) -> Any:
    def run(x: Tensor, weights: Sequence[Any], _: bool = False) -> Tensor:
        for weight in weights:
            result = product(x, weight)
        return result

    return lambda x: ((functools.partial(run, x.to(dtype), weights), len(weights)) for weights in pool)


def _in_ggml(weights: ggml.Weights, x: Tensor) -> Iterator[Sample]:
    return itertools.cycle([(weights.bind(x, group), len(group)) for group in _groups(weights.copies)])


def _on_reference(x: Tensor, weight: Tensor) -> Tensor:
    with lmm.backend("reference"):
        return lmm.mm(x, weight)


@contextlib.contextmanager
def contenders(weight: Tensor, names: Sequence[str]) -> Iterator[list[Contender]]:
    """A name is READ, `ggml <bits or type>`, or a weight's scheme or dtype and how to multiply by it.

    That is `torch`, `reference`, `W8A8`, the activations' dtype, or `int8` for bfloat16 with that precision.
    """

    @functools.cache  # contenders share a pool and its position, so that none finds another's weights in the cache
    def pool_of(kind: str) -> tuple[Iterator[Sequence[Any]], Tensor]:
        if "float" in kind:
            stored = values = weight.to(getattr(torch, kind))
        elif kind.isupper():  # a GGUF type, as it loads
            stored = from_gguf(ggml.quantized(weight, kind), kind, dtype=torch.bfloat16)
            values = stored.float().dequantize()
        else:  # ggml's scales are float16 too
            stored = lmm.quantize(weight, kind, scale_dtype=torch.float16 if "-" in kind else None)
            values = stored.dequantize()
        return itertools.cycle(
            _groups([stored.clone().T for _ in range(math.ceil(POOL_BYTES / stored.nbytes))])
        ), values

    found = []
    with contextlib.ExitStack() as stack:
        for name in names:
            kind, _, how = name.partition(" ")
            if name == READ:
                found.append(
                    Contender(name, _in_python(lambda _, w: w.sum(), pool_of("float32")[0], torch.float32), None)
                )
            elif kind == "ggml":
                for type_, repacked in itertools.product(GGML.get(how, (how,)), (False, True)):
                    theirs = stack.enter_context(contextlib.closing(ggml.Weights(weight, type_, repacked, POOL_BYTES)))
                    if theirs.copies:
                        title = f"ggml {type_} repacked" if repacked else f"ggml {type_}"
                        values = from_gguf(ggml.quantized(weight, type_), type_).dequantize()
                        found.append(Contender(title, functools.partial(_in_ggml, theirs), values))
            else:
                pool, values = pool_of(kind)
                dtype = values.dtype if "float" in kind else torch.float32 if how == "float32" else torch.bfloat16
                found.append(Contender(name, _in_python(_PRODUCTS.get(how, lmm.mm), pool, dtype), values))
        yield found


_PRODUCTS: dict[str, Callable[..., Tensor]] = {
    "torch": torch.mm,
    "reference": _on_reference,
    "int8": functools.partial(lmm.mm, strategy="auto:precision=int8"),
    "W8A8": lambda x, w: lmm.mm(lmm.quantize(x, "int8-channel", scale_dtype=torch.float32, check=False), w),
}


def race(field: Sequence[Contender], x: Tensor, seconds: float) -> dict[str, float]:
    """The least time of one product. Contenders take turns, and a slow one sits out rounds to stay near `seconds`."""
    turns = {contender.name: contender.samples(x) for contender in field}
    for name, _, values in field:
        got = next(turns[name])[0](True)
        if values is not None:
            want = x[:4].double() @ values.double().T
            if not (got[:4] - want).norm() < 0.02 * want.norm():
                raise SystemExit(f"{name} gives a wrong result at M = {len(x)}")
    best, spent, rounds = dict.fromkeys(turns, math.inf), dict.fromkeys(turns, 0.0), 200
    for index, (name, turn) in itertools.product(range(rounds), turns.items()):
        if spent[name] <= seconds * index / rounds or index % (rounds // LEAST_ROUNDS) == 0:
            call, count = next(turn)
            start = time.perf_counter()
            call()
            elapsed = time.perf_counter() - start
            best[name], spent[name] = min(best[name], elapsed / count), spent[name] + elapsed
    return best


def by_rows(field: Sequence[Contender], k: int, rows: Sequence[int], seconds: float) -> dict[str, dict[str, float]]:
    """Microseconds by contender and M."""
    times = dict[str, dict[str, float]]()
    for m in rows:
        for name, least in race(field, torch.randn(m, k), seconds).items():
            times.setdefault(name, {})[str(m)] = round(least * 1e6, 1)
    return times


def measure(shape: str, names: Sequence[str], rows: Sequence[int], seconds: float) -> dict[str, dict[str, float]]:
    """For a weight of `NxK`."""
    torch.manual_seed(0)
    weight = torch.randn(*map(int, shape.split("x")))
    with contenders(weight, names) as field:
        return by_rows(field, weight.shape[1], rows, seconds)


def tiny_layers() -> dict[str, float]:
    """Microseconds for a call of a 64 x 64 layer on one row, which is all host time."""
    x, layers = torch.randn(1, 64), {"nn.Linear": torch.nn.Linear(64, 64)}
    for name, scheme, activations in (("int4-g32", "int4-g32", None), ("W8A8", "int8-channel", "int8-channel")):
        layers[name] = lmm.Linear(64, 64)
        lmm.quantize_model(layers[name], scheme, activation_scheme=activations)
    field = [
        Contender(name, _in_python(lambda x, layer: layer(x), itertools.repeat([layer] * 50), x.dtype), None)
        for name, layer in layers.items()
    ]
    return {name: round(least * 1e6, 1) for name, least in race(field, x, 1).items()}
