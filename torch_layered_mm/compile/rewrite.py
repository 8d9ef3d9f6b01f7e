"""Rewrites the products of a functional ATen graph to the operator, and folds their epilogues into it.

addmm -> reshape -> gelu's nodes -> add      becomes      layered.mm(bias, activation, residual) -> reshape
"""

import logging
from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from .. import torch_private
from ..call.call import TENSORS
from ..op.gradients.value_grads import is_one
from ..op.library import MM
from .activations import DTYPES, find_activation
from .attention import rewrite_attention
from .nodes import RESHAPES, insert, only_user, same, value_of

aten = torch.ops.aten
log = logging.getLogger(__package__)

_PRODUCTS = {
    aten.mm.default: "mm",
    aten.bmm.default: "bmm",
    aten.addmm.default: "addmm",
    aten.baddbmm.default: "baddbmm",
}

Named = dict[str, Any]  # the operator's, by name, without those that are None


def rewrite(graph: Graph) -> Counter[str]:
    """Changes the graph in place, and counts what was rewritten, folded and left alone."""
    counts: Counter[str] = Counter()
    for node in list(graph.nodes):
        if node.target in _PRODUCTS:
            kind = _PRODUCTS[node.target]
            if reason := _unsupported(node):
                log.debug("left %s alone: %s", node.name, reason)
                counts[f"left {kind}"] += 1
                continue
            log.debug("rewrote %s", node.name)
            counts[f"rewrote {kind}"] += 1
            _replace([node], _from_aten(node), None)
    for node in graph.find_nodes(op="call_function", target=MM):
        counts.update(f"folded {what}" for what in _fold_all(node))
    for node in graph.find_nodes(op="call_function", target=torch_private.cpu_attention):
        counts.update(["rewrote attention"] * rewrite_attention(node))
    graph.lint()
    return counts


def _unsupported(node: Node) -> str | None:
    out = value_of(node)
    if out.dtype not in DTYPES:
        return f"its dtype is {out.dtype}"
    if out.device.type not in ("cpu", "cuda"):
        return f"it is on {out.device}"
    operands = [value_of(arg) for arg in node.args]
    if any(x.layout != torch.strided or x.device != out.device or x.dtype != out.dtype for x in operands):
        return "its operands differ from its output in layout, device or dtype"
    if node.kwargs.get("beta", 1) not in (0, 1) or not isinstance(node.kwargs.get("alpha", 1), (int, float)):
        return f"it has the factors {node.kwargs}"
    return None


def _from_aten(node: Node) -> Named:
    *added, lhs, rhs = node.args
    arguments: Named = {"lhs": lhs, "rhs": rhs}
    if added and node.kwargs.get("beta", 1) == 1:
        arguments["bias"] = added[0]
    if (alpha := node.kwargs.get("alpha", 1)) != 1:
        arguments["alpha"] = insert(
            node, aten.full.default, [], alpha, dtype=torch.float32, device=value_of(node).device
        )
    return arguments


def _fold_all(product: Node) -> list[str]:
    folded = []
    while value_of(product).dtype in DTYPES:
        chain = [product]
        while (user := only_user(chain[-1])) is not None and user.target in RESHAPES:
            chain.append(user)
        arguments = dict(zip(TENSORS, product.args, strict=False)) | dict(product.kwargs)
        arguments = {name: value for name, value in arguments.items() if value is not None}
        step = _fold_activation(chain, arguments) or _fold_addition(chain, arguments)
        if step is None:
            break
        what, nodes, arguments = step
        log.debug("folded %s, ending at %s, into %s", what, nodes[-1].name, product.name)
        folded.append(what)
        if value_of(nodes[-1]).dtype != value_of(product).dtype:
            arguments["out_dtype"] = value_of(nodes[-1]).dtype
        product = _replace(chain + nodes, arguments, chain[-1].args[1] if len(chain) > 1 else None)
    return folded


def _fold_activation(chain: list[Node], arguments: Named) -> tuple[str, list[Node], Named] | None:
    if "activation" in arguments or {"bias", "residual"} <= arguments.keys():
        return None
    found = find_activation(chain[-1])
    if found is None or not _can_end_at(chain, found[1][-1]):
        return None
    # What has been added so far comes before the activation.
    arguments = {"bias" if name == "residual" else name: value for name, value in arguments.items()}
    return found[0], found[1], arguments | {"activation": found[0]}


def _fold_addition(chain: list[Node], arguments: Named) -> tuple[str, list[Node], Named] | None:
    add = only_user(chain[-1])
    if add is None or add.target is not aten.add.Tensor or add.kwargs.get("alpha", 1) != 1:
        return None
    term = add.args[1] if add.args[0] is chain[-1] else add.args[0]
    if not isinstance(term, Node) or term is chain[-1] or not isinstance(value_of(term), Tensor):
        return None
    value, out = value_of(term), value_of(chain[0])
    if value.dtype not in DTYPES or value.device != out.device or not _can_end_at(chain, add):
        return None

    is_row = all(map(is_one, value.shape[:-1]))
    slots = ("residual",) if "activation" in arguments else ("bias", "residual") if is_row else ("residual", "bias")
    slot = next((slot for slot in slots if slot not in arguments), None)
    if slot is None:
        return None
    if len(chain) > 1:  # the term has the shape of the reshaped product, and needs that of the product
        reshaped = value_of(chain[-1]).shape
        if is_row and same(reshaped[-1:], out.shape[-1:]):
            shape = [-1] if value.dim() and out.dim() else []
        else:
            shape = [size if isinstance(size, int) else -1 for size in out.shape]
            if not same(value.shape, reshaped) or shape.count(-1) > 1:
                return None
        if 0 in shape and -1 in shape:
            return None
        if value.dim() > 1 or value.dim() != len(shape):
            term = insert(add, aten.reshape.default, term, shape)
    return slot, [add], arguments | {slot: term}


def _can_end_at(chain: list[Node], last: Node) -> bool:
    """Whether the operator can give this node's value, in this node's place."""
    before, after = value_of(chain[-1]), value_of(last)
    if after.dtype not in DTYPES or not same(before.shape, after.shape):
        return False
    dims = [dim for dim, size in enumerate(after.shape) if not is_one(size)]
    if not same([before.stride(dim) for dim in dims], [after.stride(dim) for dim in dims]):
        return False
    node = chain[0]
    while (node := node.next) is not last:  # the operands are read later than they were
        if torch_private.mutates(node.target):
            return False
    return True


def _replace(nodes: list[Node], arguments: Named, shape: Any) -> Node:
    """Puts one call, reshaped to `shape` if that is given, in place of the last of the nodes, and erases them all."""
    last = nodes[-1]
    count = max(index for index, name in enumerate(TENSORS) if name in arguments) + 1
    options = {name: value for name, value in arguments.items() if name not in TENSORS}
    product = insert(last, MM, *map(arguments.get, TENSORS[:count]), **options)
    last.replace_all_uses_with(product if shape is None else insert(last, aten.reshape.default, product, shape))
    for node in reversed(nodes):
        node.graph.erase_node(node)
    return product
