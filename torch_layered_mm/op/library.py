"""The operator's schema, with its real and its fake implementation."""

from typing import Any

import torch
from torch import Tensor

from .. import backends
from ..call.call import Call
from ..call.checks import check
from .cache_key import enter_cache_key

# Exported programs store arguments by name and leave defaults out, so this may only grow, by arguments with defaults.
SCHEMA = (
    "mm(Tensor lhs, Tensor rhs, Tensor? bias=None, Tensor? lhs_scale=None, Tensor? rhs_scale=None, "
    "Tensor? lhs_zero=None, Tensor? rhs_zero=None, Tensor? alpha=None, Tensor? residual=None, *, "
    "str? lhs_scheme=None, str? rhs_scheme=None, str? activation=None, ScalarType? out_dtype=None, "
    "str? strategy=None) -> Tensor"
)


def _fake(*tensors: Any, **options: Any) -> Tensor:
    enter_cache_key()  # every trace passes here before its key is computed
    call = Call.of(*tensors, **options)
    checked = check(call)
    return call.lhs.data.new_empty(checked.out_shape, dtype=checked.out_dtype)


library = torch.library.Library("layered", "FRAGMENT")
# The plan is chosen from the strides, so a compiled graph must pass the ones that eager mode would.
library.define(SCHEMA, tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag))
library.impl("mm", backends.execute, "CompositeExplicitAutograd")
torch.library.register_fake("layered::mm", _fake, lib=library)

MM = torch.ops.layered.mm.default
