"""The operators' schemas, with their real and their fake implementations."""

import functools
from typing import Any

import torch
from torch import Tensor

from .. import backends
from ..call.call import call_of
from ..call.checks import check
from .cache_key import enter_cache_key
from .nested import refuse_nested

# Exported programs store arguments by name and leave defaults out, so this may only grow, by arguments with defaults.
_LAST = (
    "Tensor? lhs_high_codes=None, Tensor? rhs_high_codes=None, Tensor? lhs_sub_scale=None, Tensor? rhs_sub_scale=None, "
    "*, str? lhs_scheme=None, str? rhs_scheme=None, str? activation=None, ScalarType? out_dtype=None, "
    "str? strategy=None"
)
SCHEMA = (
    "mm(Tensor lhs, Tensor rhs, Tensor? bias=None, Tensor? lhs_scale=None, Tensor? rhs_scale=None, "
    f"Tensor? lhs_zero=None, Tensor? rhs_zero=None, Tensor? alpha=None, Tensor? residual=None, {_LAST}) -> Tensor"
)
GROUPED_SCHEMA = (
    "gather_mm(Tensor lhs, Tensor rhs, Tensor ids, Tensor? bias=None, Tensor? lhs_scale=None, Tensor? rhs_scale=None, "
    f"Tensor? lhs_zero=None, Tensor? rhs_zero=None, Tensor? alpha=None, {_LAST}) -> Tensor"
)


def _fake(product: str, *tensors: Any, **options: Any) -> Tensor:
    enter_cache_key()  # every trace passes here before its key is computed
    call = call_of(product, *tensors, **options)
    checked = check(call)
    return call.lhs.data.new_empty(checked.out_shape, dtype=checked.out_dtype)


def _define(schema: str) -> Any:
    # The plan is chosen from the strides, so a compiled graph must pass the ones that eager mode would.
    name = library.define(schema, tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag))
    library.impl(name, functools.partial(backends.execute, name), "CompositeExplicitAutograd")
    torch.library.register_fake(f"layered::{name}", functools.partial(_fake, name), lib=library)
    refuse_nested(library, name)
    return getattr(torch.ops.layered, name).default


library = torch.library.Library("layered", "FRAGMENT")
MM = _define(SCHEMA)
GATHER_MM = _define(GROUPED_SCHEMA)
