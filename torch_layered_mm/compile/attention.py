"""Rewrites the attention of a few queries on the CPU, as in decoding, to a kernel that skips what is masked.

It reads grouped keys where they are. transformers would copy the whole cache for each head that shares them.
"""

from typing import Any

import torch
from torch.fx import Node

from ..native.attention import attention_of
from .nodes import RESHAPES, insert, only_user, same, value_of

aten = torch.ops.aten
_NAMES = ("query", "key", "value", "dropout_p", "is_causal")


def rewrite_attention(node: Node) -> bool:
    named: dict[str, Any] = dict(zip(_NAMES, node.args, strict=False)) | dict(node.kwargs)
    result, mask, is_causal = only_user(node), named.get("attn_mask"), named.get("is_causal", False)
    if result is None or result.args[1:] != (0,) or named.get("dropout_p") or (is_causal and mask is not None):
        return False
    grouped = [_before_repeating(named[name]) for name in ("key", "value")]
    is_grouped = same(*(value_of(x).shape for x in grouped))
    tensors = [named["query"], *(grouped if is_grouped else (named["key"], named["value"])), mask]
    options = {"is_causal": is_causal, "scale": named.get("scale")}
    if isinstance(options["scale"], Node) or attention_of([x and value_of(x) for x in tensors], options) is None:
        return False
    rows = insert(node, torch.ops.layered._attention.default, *tensors, beside=result, **options)
    result.replace_all_uses_with(insert(node, aten.permute.default, rows, [0, 2, 1, 3], beside=result))
    node.graph.erase_node(result)
    node.graph.erase_node(node)
    return True


def _before_repeating(x: Any) -> Node:
    """Sees through `x[:, :, None].expand(batch, heads, copies, positions, depth).flatten(1, 2)`."""
    chain = [x]
    for targets in (RESHAPES, (aten.clone.default,), (aten.expand.default,), (aten.unsqueeze.default,)):
        if chain[-1].target not in targets:
            return x
        chain.append(chain[-1].args[0])
    repeated, copies, _, lifted, source = (value_of(node).shape for node in chain)
    if len(source) != 4 or not same(lifted, (*source[:2], 1, *source[2:])) or len(copies) != 5:
        return x
    batch, heads, positions, depth = source
    is_repeated = same(copies, (batch, heads, copies[2], positions, depth))
    return chain[-1] if is_repeated and same(repeated, (batch, heads * copies[2], positions, depth)) else x
