"""`quantize`, and the helper operator that keeps it one node in a traced graph."""

import functools
from typing import Any

import torch
from torch import Tensor

from .. import backends
from ..call.checks import MAX_RANK, nested_error
from ..errors import InvalidInputError
from ..op.library import library
from ..op.nested import refuse_nested
from ..quant.dtypes import wide
from ..quant.encode import allocate, encode
from ..quant.parts import Parts, refusal
from ..quant.recipe import Recipe
from ..quant.scales import SCALE_KINDS, decode_scale
from ..quant.scheme import Scheme, format_of
from ..quant.storage import check_storage
from ..torch_private import is_exporting
from .subclass import QuantizedTensor, checked_dim, wrap

# x is (*batch, free, K). The result is the scheme's parts, in the order of `PARTS`.
library.define(
    "quantize(Tensor x, str scheme, *, ScalarType? store=None, ScalarType? scale_dtype=None, "
    "bool symmetric_range=False, bool check=True, bool search=False) -> Tensor[]",
    tags=(torch.Tag.pt2_compliant_tag,),
)
library.define("_quantize_by_rows(Tensor x, str scheme) -> Tensor[]", tags=(torch.Tag.pt2_compliant_tag,))
# `torch.export` records operators, not constructors. This one decomposes into nothing.
library.define(
    "_wrap(Tensor codes, Tensor scale, Tensor? zero, Tensor? global_scale, Tensor? order, str scheme, int k_dim, "
    "ScalarType dtype, SymInt[] shape, Tensor? high_codes=None, Tensor? sub_scale=None) -> Tensor"
)
BY_ROWS: dict[str, Any] = {"check": False, "global_for_each_row": True}
_WRAPPED = ("codes", "scale", "zero", "global_scale", "order")
_WRAPPED_LAST = ("high_codes", "sub_scale")


def quantize(
    x: Tensor,
    scheme: Scheme | str,
    *,
    dim: int = -1,
    store: torch.dtype = torch.uint8,
    scale_dtype: torch.dtype | None = None,
    symmetric_range: bool = False,
    check: bool = True,
    search: bool = False,
) -> QuantizedTensor:
    """Rounds a float tensor to a scheme. The result is detached from x.

    Args:
        x: the values.
        scheme: such as `int4-g128`.
        dim: the axis that the scheme calls K, one of the last two.
        store: the word that holds the codes, uint8 or int32.
        scale_dtype: by default the preset's, else x's. uint8 means E8M0; e4m3 scales come with a global scale.
        symmetric_range: leaves out the most negative code of a signed integer.
        check: refuses NaN and inf, for which it waits for the device.
        search: tries several scales for each block, negative ones too, and keeps the least weighted error.
    """
    if isinstance(x, QuantizedTensor):
        raise refusal("x is quantized already")
    if not isinstance(x, Tensor):
        raise InvalidInputError(f"x is a {type(x).__name__}; expected a tensor")
    if not 1 <= x.dim() <= MAX_RANK or x.layout != torch.strided:
        raise InvalidInputError(f"x is {x.layout} with {x.dim()} dimensions; expected strided, with 1 to {MAX_RANK}")
    if not isinstance(scheme, (str, Scheme)):
        raise InvalidInputError(f"scheme is a {type(scheme).__name__}; expected a string or a Scheme")
    if not isinstance(store, torch.dtype):
        raise InvalidInputError(f"store is {store!r}; expected a torch.dtype")
    if scale_dtype is not None and not isinstance(scale_dtype, torch.dtype):
        raise InvalidInputError(f"scale_dtype is {scale_dtype!r}; expected a torch.dtype")
    options: dict[str, Any] = {"symmetric_range": bool(symmetric_range), "check": bool(check), "search": bool(search)}
    options |= {"store": store, "scale_dtype": scale_dtype}
    return _quantized(torch.ops.layered.quantize.default, x, str(scheme), checked_dim(dim, x.dim()), **options)


def quantize_input(x: Tensor, scheme: str) -> Tensor:
    """For a layer, whose rows are tokens: none gets another's NaN, nor a global scale that depends on another."""
    if x.is_nested:
        raise nested_error("input")
    if "-" not in scheme:  # a preset. A tracer can't follow `Scheme.parse`
        return _quantized(torch.ops.layered._quantize_by_rows.default, x, scheme, -1)
    factor = None
    if not scheme.endswith("-channel") and "-g" not in scheme:
        check_storage("x", x)
        is_finite = x.isfinite().all(-1, keepdim=True)
        x, factor = torch.where(is_finite, x, 0), torch.where(is_finite, 1.0, torch.nan)
    return _quantized(torch.ops.layered.quantize.default, x, scheme, -1, factor, check=False, scale_dtype=torch.float32)


def _quantized(
    operator: Any, x: Tensor, scheme: str, k_dim: int, factor: Tensor | None = None, **options: Any
) -> QuantizedTensor:
    rows = x.detach()
    rows = rows.unsqueeze(0) if x.dim() == 1 else rows.mT if k_dim == -2 else rows
    parts = operator(rows, scheme, **options)

    def as_x(part: Tensor) -> Tensor:
        return part.squeeze(0) if x.dim() == 1 else part.mT if k_dim == -2 else part

    names = format_of(scheme).parts
    names += SCALE_KINDS[parts[names.index("scale")].dtype].needs
    tensors = {name: as_x(part) if part.dim() else part for name, part in zip(names, parts, strict=True)}
    if (factor := tensors.get("global_scale", factor)) is not None:
        tensors["global_scale"] = factor.reshape(()) if x.dim() == 1 else factor
    if is_exporting():
        first, last = map(tensors.get, _WRAPPED), map(tensors.get, _WRAPPED_LAST)
        return torch.ops.layered._wrap.default(*first, scheme, k_dim, x.dtype, tuple(x.shape), *last)
    return QuantizedTensor(tensors, scheme, k_dim, x.dtype, tuple(x.shape))


def _wrap(*arguments: Any) -> QuantizedTensor:
    first, fields, last = arguments[:5], arguments[5:9], arguments[9:]
    return QuantizedTensor(dict(zip(_WRAPPED + _WRAPPED_LAST, first + last, strict=False)), *fields)


def quantize_weight(name: str, weight: Tensor, recipe: Recipe) -> QuantizedTensor:
    """`quantize` for a model's (…, N, K) weight, whose name an error then gives."""
    check_storage(name, weight)
    rows, recipe = weight.detach(), recipe.checked_for(weight, name)
    parts = allocate(rows, recipe) if rows.is_meta else checked_finite(name, rows, encode(rows, recipe))
    return wrap(parts, weight.dtype)


def recipe_of(x: Tensor, scheme: str, check: bool, store: torch.dtype | None = None, **options: Any) -> Recipe:
    return Recipe(Scheme.parse(scheme), store or torch.uint8, merges_rows=not check, **options).checked_for(x)


def _real(x: Tensor, scheme: str, *, check: bool = True, **options: Any) -> list[Tensor]:
    check_storage("x", x)
    recipe = recipe_of(x, scheme, check, **options)
    encoded = (None if check or recipe.search else _by_kernel(x, recipe)) or encode(x, recipe)
    return list((checked_finite("x", x, encoded) if check else encoded).tensors.values())


def _fake(x: Tensor, scheme: str, *, check: bool = True, **options: Any) -> list[Tensor]:
    return list(allocate(x, recipe_of(x, scheme, check, **options)).tensors.values())


def _by_kernel(x: Tensor, recipe: Recipe) -> Parts | None:
    """Activations are quantized on every call, so the usual schemes have a kernel. None for the others."""
    if recipe.store != torch.uint8:
        return None
    result = backends.find("quantize", (x,), (str(recipe.scheme), recipe.scale_dtype, recipe.symmetric_range))((x,))
    return result and Parts(dict(zip(recipe.scheme.format.parts, result, strict=True)), recipe.scheme, -1)


def checked_finite(name: str, x: Tensor, encoded: Parts) -> Parts:
    """NaN and inf always reach the scales, which are far fewer to test."""
    scale = decode_scale(encoded.scale, wide(x.dtype))
    if (scale if encoded.global_scale is None else scale * encoded.global_scale).isfinite().all():
        return encoded
    for what, found in (("NaN", x.isnan()), ("inf", x.isinf())):
        if count := int(found.sum()):
            raise InvalidInputError(f"{name} holds {what} in {count} of its {x.numel()} values; expected finite values")
    raise InvalidInputError(
        f"{name} reaches {x.abs().max().item():.3g}, which needs a scale beyond scale_dtype "
        f"{encoded.scale.dtype}; expected a wider scale_dtype"
    )


library.impl("_wrap", _wrap, "CompositeImplicitAutograd")
for _name, _options in (("quantize", {}), ("_quantize_by_rows", BY_ROWS)):
    library.impl(_name, functools.partial(_real, **_options), "CompositeExplicitAutograd")
    library.impl(_name, torch.library.fallthrough_kernel, "Autograd")
    refuse_nested(library, _name)
    torch.library.register_fake(f"layered::{_name}", functools.partial(_fake, **_options), lib=library)
