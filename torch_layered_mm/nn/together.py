"""Quantizes the weights that must agree: those that serving engines fuse, and the two stacks of a module of experts."""

import warnings
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ..quant.encode import choose_global_scale
from ..quant.grid import lies_just_off
from ..quant.recipe import Recipe
from ..quant.scheme import Scheme
from ..tensor.quantization import quantize_weight
from ..tensor.subclass import QuantizedTensor, parts_of
from .fusing import fused_together
from .weights import Weight


def groups_of(weights: Sequence[Weight]) -> list[list[Weight]]:
    """Of those that have a recipe. Each is in one group, which has one scheme."""
    chosen = {weight.names[0].removesuffix(".weight"): weight for weight in weights if weight.recipe}
    firsts = {name: names[0] for names in fused_together(chosen) for name in names}
    groups: dict[object, list[Weight]] = {}
    for name, weight in chosen.items():
        owner = weight.holders[0][1] if weight.tensor.dim() > 2 else firsts.get(name, name)
        groups.setdefault((owner, weight.recipe), []).append(weight)
    return list(groups.values())


def quantize_together(rows: Mapping[str, Tensor], recipe: Recipe) -> dict[str, QuantizedTensor]:
    """For (…, N, K) weights by their names."""
    shared = recipe
    if len(rows) > 1 and all(x.dim() == 2 and not x.is_meta for x in rows.values()):  # an engine keeps one for them all
        scales = [choose_global_scale(x.detach(), recipe.checked_for(x, name)) for name, x in rows.items()]
        if finite := [scale.cpu() for scale in scales if scale is not None and scale.isfinite()]:
            shared = recipe._replace(global_scale=torch.stack(finite).max())
    packed = {name: quantize_weight(name, x, shared) for name, x in rows.items()}
    if not recipe.may_widen or not any(lies_just_off(x.detach(), parts_of(packed[name])) for name, x in rows.items()):
        return packed
    scheme = recipe.scheme
    has_grid = scheme.format.bits == 8  # then other groups give it another grid
    wider = Scheme("int8", (1, 16 if scheme.block == (1, 32) else 32) if has_grid else scheme.block)
    warnings.warn(
        f"some weights lie just off the grid of {scheme}, as after merging an adapter, and get {wider} so that the "
        "change is kept. A pattern in overrides gives them its scheme regardless",
        stacklevel=1,  # one place, so that it shows once
    )
    return quantize_together(rows, Recipe(wider, search=recipe.search))
