"""`quantize`, and the helper operator that keeps it one node in a traced graph."""

import functools
from typing import Any

import torch
from torch import Tensor

from .. import backends
from ..call.checks import MAX_RANK
from ..errors import InvalidInputError
from ..op.library import library
from ..quant.dtypes import E8M0, FLOATS, SCALES, STORES, wide
from ..quant.encode import Recipe, allocate, encode
from ..quant.parts import Parts, refusal
from ..quant.scales import decode_scale
from ..quant.scheme import PRESETS, Scheme
from ..torch_private import is_exporting
from .subclass import QuantizedTensor, checked_dim, wrap

# x is (*batch, free, K). The result is the codes and the scale, then the zero and the global scale if there are any.
library.define(
    "quantize(Tensor x, str scheme, *, ScalarType? store=None, ScalarType? scale_dtype=None, "
    "bool symmetric_range=False, bool check=True, bool search=False) -> Tensor[]",
    tags=(torch.Tag.pt2_compliant_tag,),
)
library.define("_quantize_by_rows(Tensor x, str scheme) -> Tensor[]", tags=(torch.Tag.pt2_compliant_tag,))
# `torch.export` records operators, not constructors. This one decomposes into nothing.
library.define(
    "_wrap(Tensor codes, Tensor scale, Tensor? zero, Tensor? global_scale, Tensor? order, str scheme, int k_dim, "
    "ScalarType dtype, SymInt[] shape) -> Tensor"
)
library.impl("_wrap", lambda *parts: QuantizedTensor(*parts), "CompositeImplicitAutograd")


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
        search: tries more scales for each block, negative ones too, and keeps one with a smaller error.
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
    return _quantized(
        torch.ops.layered.quantize.default,
        x,
        str(scheme),
        checked_dim(dim, x.dim()),
        store=store,
        scale_dtype=scale_dtype,
        **options,
    )


def quantize_input(x: Tensor, scheme: str) -> Tensor:
    """For a layer, whose rows are tokens: none gets another's NaN, nor a global scale that depends on another."""
    if is_preset(scheme):
        return _quantized(torch.ops.layered._quantize_by_rows.default, x, scheme, -1)
    factor = None
    if not scales_each_row(scheme):
        is_finite = x.isfinite().all(-1, keepdim=True)
        x, factor = torch.where(is_finite, x, 0), torch.where(is_finite, 1.0, torch.nan)
    return _quantized(torch.ops.layered.quantize.default, x, scheme, -1, factor, check=False, scale_dtype=torch.float32)


def is_preset(scheme: str) -> bool:
    return "-" not in scheme


def scales_each_row(scheme: str) -> bool:
    """Of a scheme as `str` spells it. A tracer can't follow `Scheme.parse`."""
    return scheme.endswith("-channel") or "-g" in scheme


def _quantized(
    operator: Any, x: Tensor, scheme: str, k_dim: int, factor: Tensor | None = None, **options: Any
) -> QuantizedTensor:
    rows = x.detach()
    rows = rows.unsqueeze(0) if x.dim() == 1 else rows.mT if k_dim == -2 else rows
    parts = operator(rows, scheme, **options)

    def as_x(part: Tensor) -> Tensor:
        return part.squeeze(0) if x.dim() == 1 else part.mT if k_dim == -2 else part

    codes, scale, *others = [as_x(part) if part.dim() else part for part in parts]
    if scale.dtype == torch.float8_e4m3fn:
        factor, others = others[-1], others[:-1]
    factor = factor.reshape(()) if factor is not None and x.dim() == 1 else factor
    build = torch.ops.layered._wrap.default if is_exporting() else QuantizedTensor
    return build(codes, scale, others[0] if others else None, factor, None, scheme, k_dim, x.dtype, tuple(x.shape))


def quantize_weight(name: str, weight: Tensor, scheme: Scheme, dim: int = -1, search: bool = False) -> QuantizedTensor:
    """`quantize` for a model's matrix, whose name an error then gives."""
    rows = weight.detach() if dim == -1 else weight.detach().mT
    recipe = checked_recipe(rows, scheme, search=search, name=name)
    parts = allocate(rows, recipe) if rows.is_meta else checked_finite(name, rows, encode(rows, recipe))
    return wrap(parts if dim == -1 else parts.transposed(), weight.dtype)


def checked_recipe(
    x: Tensor,
    scheme: Scheme | str,
    store: torch.dtype | None = None,
    scale_dtype: torch.dtype | None = None,
    symmetric_range: bool = False,
    search: bool = False,
    global_by_rows: bool = False,
    name: str = "x",
) -> Recipe:
    """Every check that needs no values, for x as (*batch, free, K). Errors call it `name`."""
    scheme, store = Scheme.parse(scheme), store or torch.uint8
    format = scheme.format
    if x.dtype not in FLOATS:
        raise InvalidInputError(f"{name} has dtype {x.dtype}; expected one of {', '.join(map(str, FLOATS))}")
    if store not in STORES and not (store == format.dtype and format.bits == 8):
        raise InvalidInputError(f"store is {store}; expected torch.uint8 or torch.int32")
    scale_dtype = scale_dtype or (PRESETS[scheme.preset][2] if scheme.preset else x.dtype)
    if scale_dtype not in SCALES:
        raise InvalidInputError(f"scale_dtype is {scale_dtype}; expected one of {', '.join(map(str, SCALES))}")
    if symmetric_range and format.has_zero:
        raise InvalidInputError(f"symmetric_range is set, but {scheme} has a zero point; expected a signed value")
    if len(scheme.block) > x.dim():
        raise InvalidInputError(
            f"scheme is {scheme}, with blocks for {len(scheme.block) - 2} batch dimensions; expected at most the "
            f"{x.dim() - 2} of {name}"
        )
    length, count = x.shape[scheme.packed_dim], scheme.num_quants(store)
    if length % count:
        raise InvalidInputError(
            f"{name} has {length} values along {'the free axis' if scheme.mn else 'K'}; expected a multiple of "
            f"{count}, which is what one {store} holds of {scheme}"
        )
    return Recipe(
        scheme,
        store,
        torch.uint8 if scale_dtype in E8M0 else scale_dtype,
        symmetric_range,
        search,
        global_by_rows=global_by_rows,
    )


def _real(x: Tensor, scheme: str, *, check: bool = True, **options: Any) -> list[Tensor]:
    recipe = checked_recipe(x, scheme, **options)._replace(merges_rows=not check)
    encoded = (None if check or recipe.search else _by_kernel(x, recipe)) or encode(x, recipe)
    return list((checked_finite("x", x, encoded) if check else encoded).tensors().values())


def _fake(x: Tensor, scheme: str, *, check: bool = True, **options: Any) -> list[Tensor]:
    return list(allocate(x, checked_recipe(x, scheme, **options)._replace(merges_rows=not check)).tensors().values())


def _by_kernel(x: Tensor, recipe: Recipe) -> Parts | None:
    """Activations are quantized on every call, so the usual schemes have a kernel. None for the others."""
    if recipe.store != torch.uint8:
        return None
    result = backends.quantize_rows(x, recipe.scheme, recipe.scale_dtype, recipe.symmetric_range)
    return result and Parts(*result, None, None, None, recipe.scheme, -1)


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


_OPTIONS: dict[str, dict[str, Any]] = {"quantize": {}, "_quantize_by_rows": {"check": False, "global_by_rows": True}}
for _name, _options in _OPTIONS.items():
    library.impl(_name, functools.partial(_real, **_options), "CompositeExplicitAutograd")
    library.impl(_name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"layered::{_name}", functools.partial(_fake, **_options), lib=library)
