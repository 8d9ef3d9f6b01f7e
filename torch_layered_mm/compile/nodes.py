"""Reading and inserting the nodes of a graph whose values are fake tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import map_arg

from ..op.library import MM

RESHAPES = (torch.ops.aten.reshape.default, torch.ops.aten.view.default)


def insert(before: Node, target: Any, *args: Any, beside: Node | None = None, **kwargs: Any) -> Node:
    """`beside` is a node whose value is one tensor, if `before` has several."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args, kwargs)
    fake_args, fake_kwargs = map_arg((args, kwargs), value_of)
    with value_of(beside or before).fake_mode:
        node.meta["val"] = target(*fake_args, **fake_kwargs)
    if target is MM:
        node.meta["eager_input_vals"] = fake_args, fake_kwargs  # the strides that Inductor must pass
    node.meta.update({key: before.meta[key] for key in ("stack_trace", "nn_module_stack") if key in before.meta})
    return node


def only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def value_of(node: Any) -> Any:
    return node.meta["val"]


def same(left: Sequence[int], right: Sequence[int]) -> bool:
    """Equal for every value of the symbols: a pass may add no guard."""
    return len(left) == len(right) and all(statically_known_true(a == b) for a, b in zip(left, right, strict=True))
