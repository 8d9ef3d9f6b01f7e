"""Recognizes an activation by the function it computes.

Inductor has decomposed gelu and silu by now, differently in each release and for each dtype, and models spell them
by hand too. So no pattern is matched: the elementwise nodes that depend on nothing but the product are evaluated.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.fx import Node

aten, prims = torch.ops.aten, torch.ops.prims

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_MAX_NODES = 24
_erf = np.vectorize(math.erf)

_FUNCTIONS: dict[str, Callable[[Any], Any]] = {
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x / 2 * (1 + _erf(x / math.sqrt(2))),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "silu": lambda x: x / (1 + np.exp(-x)),
}

# Smooth functions only: what is built of them can't agree at every probe and yet differ in between, as a clamp could.
_SMOOTH: dict[Any, Callable[..., Any]] = {
    aten.add.Tensor: np.add,
    aten.sub.Tensor: np.subtract,
    aten.mul.Tensor: np.multiply,
    aten.div.Tensor: np.divide,
    aten.neg.default: np.negative,
    aten.reciprocal.default: np.reciprocal,
    aten.pow.Tensor_Scalar: np.power,
    aten.exp.default: np.exp,
    aten.erf.default: _erf,
    aten.tanh.default: np.tanh,
    aten.sigmoid.default: lambda x: 1 / (1 + np.exp(-x)),
}
_CAST = prims.convert_element_type.default
_SIZES = np.concatenate([np.linspace(0, 6, 48), np.geomspace(1e-6, 1e38, 45)])
_PROBES = np.concatenate([-_SIZES, _SIZES])


def find_activation(source: Node) -> tuple[str, list[Node]] | None:
    """The activation that alone reads `source`, and its nodes in order. Only the last one has other readers."""
    values: dict[Node, Any] = {source: _PROBES}
    found = None
    with np.errstate(all="ignore"):
        for node in _elementwise_nodes(source):
            inputs = [values[arg] if isinstance(arg, Node) else arg for arg in node.args]
            if node.target is _CAST:
                values[node] = inputs[0]
            else:
                values[node] = _SMOOTH.get(node.target, _FUNCTIONS["relu"])(*inputs)
            if all(user in values for inner in values if inner is not node for user in inner.users):
                name = next((name for name, function in _FUNCTIONS.items() if _is(values[node], function)), None)
                # The search goes on, since a cast back to the product's dtype may follow.
                found = found if name is None else (name, list(values)[1:])
    return found


def _is(values: Any, function: Callable[[Any], Any]) -> bool:
    # Models write these constants to eight digits or more; gelu and gelu_tanh differ in the fourth.
    return np.allclose(values, function(_PROBES), rtol=1e-7, atol=1e-8)


def _elementwise_nodes(source: Node) -> Iterator[Node]:
    """The nodes that are functions of `source` alone, each after its inputs."""
    known = [source]
    for parent in known:
        for node in parent.users:
            if len(known) <= _MAX_NODES and node not in known and _extends(known, node):
                known.append(node)
                yield node


def _extends(known: list[Node], node: Node) -> bool:
    if node.kwargs or not all(parent in known for parent in node.all_input_nodes):
        return False
    if node.target is aten.relu.default:
        allowed = all(other.target is _CAST for other in known[1:])
    else:
        after_relu = any(other.target is aten.relu.default for other in known[1:])
        allowed = node.target is _CAST or (node.target in _SMOOTH and not after_relu)
    return allowed and node.meta["val"].dtype in DTYPES
