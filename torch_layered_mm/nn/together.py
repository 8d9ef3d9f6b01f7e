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


def partners_of(weights: Sequence[Weight]) -> list[list[Weight]]:
    """Each is in one list."""
    named = {weight.names[0].removesuffix(".weight"): weight for weight in weights}
    leaders = {name: names[0] for names in fused_together(named) for name in names}
    partners: dict[object, list[Weight]] = {}
    for name, weight in named.items():
        owner = weight.holders[0][1] if weight.tensor.dim() > 2 else leaders.get(name, name)
        partners.setdefault(owner, []).append(weight)
    return list(partners.values())


def groups_of(weights: Sequence[Weight]) -> list[tuple[list[Weight], Recipe]]:
    """Of those that have a recipe. Each is in one group, which takes up a packed partner's global scale."""
    groups = []
    for partners in partners_of(weights):
        packed = [x for weight in partners if isinstance(x := weight.tensor, QuantizedTensor) and x.dim() == 2]
        for recipe in dict.fromkeys(weight.recipe for weight in partners if weight.recipe):
            scale = next((x.global_scale for x in packed if x.scheme == recipe.scheme), None)
            groups.append(([x for x in partners if x.recipe == recipe], recipe._replace(global_scale=scale)))
    return groups


def quantize_together(rows: Mapping[str, Tensor], recipe: Recipe) -> dict[str, QuantizedTensor]:
    """For (…, N, K) weights by their names. A global scale in the recipe is the least that they get."""
    least, shared = recipe.global_scale, recipe._replace(global_scale=None)
    if (len(rows) > 1 or least is not None) and all(x.dim() == 2 and not x.is_meta for x in rows.values()):
        scales = [least, *(choose_global_scale(x.detach(), shared.checked_for(x, name)) for name, x in rows.items())]
        if finite := [x.cpu().float() for x in scales if x is not None and not x.dim() and x.isfinite()]:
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
    return quantize_together(rows, Recipe(wider, search=recipe.search, positive_scales=recipe.positive_scales))
