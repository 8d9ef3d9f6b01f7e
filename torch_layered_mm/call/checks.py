"""Every check of a call's arguments. The real and the fake operator both take their output from `check`."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import InvalidConfigError, InvalidInputError
from ..quant.dtypes import FLOAT8S, FLOATS, INDICES, INTEGERS, dtype_name, wide
from ..quant.operand import Operand
from ..quant.part_table import OPERAND_PARTS, PARTS, WORD_PARTS
from ..quant.scheme import Scheme
from .activations import check_activation, is_exact, sums_per_output
from .algorithms import ALGORITHMS
from .call import SIDES, Call, CheckedCall, k_dim_of
from .strategy import FLOAT32_PRECISIONS, Strategy

MAX_RANK = 32
MAX_EXTENT = 2**31 - 2**21  # a kernel's indices are 32-bit, and its last K slice may reach 2**20 past the end
MAX_EXPERTS = 1022  # the GPU's sort counts them in 1,024 bins


def check(call: Call) -> CheckedCall:
    """Raises a `LayeredError` that names the argument at fault, or returns the call's sizes and dtypes."""
    _check_tensors(call)
    strategy = Strategy.parse(call.strategy)
    if strategy.stages and strategy.algorithm != "auto":  # wrong on any device, so the CPU path says so too
        if objection := ALGORITHMS[strategy.algorithm].objection_to(strategy.stages):
            raise InvalidConfigError(f"strategy: {objection}")
    lhs, rhs, epilogue = call.lhs, call.rhs, call.epilogue
    *lhs_batch, m, k = logical_shape(lhs, -1, "lhs")
    *rhs_batch, n, rhs_k = logical_shape(rhs, k_dim_of("rhs", rhs.data), "rhs")
    if _differ(k, rhs_k):
        raise InvalidInputError(
            f"lhs of shape {_show(lhs.data)} has K = {k} and rhs of shape {_show(rhs.data)} has K = {rhs_k}; "
            "expected the same K"
        )
    if call.ids is None:
        batch = _broadcast_batches(lhs_batch, rhs_batch)
        product_shape = batch + ((m,) if lhs.data.dim() > 1 else ()) + ((n,) if rhs.data.dim() > 1 else ())
        term_shape = product_shape
    else:
        _check_grouped(call, call.ids, strategy)
        batch, m = tuple(rhs_batch), math.prod(call.ids.shape)
        product_shape, term_shape = (*call.ids.shape, n), (*batch, n)
    check_extents(m, n, k, math.prod(batch))
    out_shape = _activated_shape(epilogue.activation, product_shape, n)

    sum_dtype, out_dtype = _dtypes(lhs, rhs, epilogue.out_dtype)
    integer_out = out_dtype in INTEGERS
    if integer_out and not is_exact(epilogue.activation):
        raise InvalidInputError(
            f"activation is {epilogue.activation!r}; expected relu or none for an output of {out_dtype}"
        )
    for name, shape in (("bias", term_shape), ("alpha", term_shape), ("residual", out_shape)):
        if (term := call.tensor(name)) is not None:
            _check_dtype(name, term, INTEGERS if integer_out else FLOATS, f" for an output of {out_dtype}")
            _check_broadcast(name, term, shape)

    if integer_out:
        epilogue_dtype = torch.promote_types(sum_dtype, out_dtype)
    else:
        epilogue_dtype = sum_dtype if sum_dtype in FLOATS else torch.float32
    has_float32 = any(side.is_dense and side.data.dtype == torch.float32 for side in (lhs, rhs))
    if strategy.precision in FLOAT32_PRECISIONS and not has_float32:
        raise InvalidConfigError(
            f"strategy: precision={strategy.precision} is for float32 operands, and lhs is {lhs.data.dtype} and rhs "
            f"is {rhs.data.dtype}; leave it out, or use precision=ieee"
        )
    return CheckedCall(batch, m, n, k, product_shape, out_shape, out_dtype, sum_dtype, epilogue_dtype, strategy)


def check_extents(m: int, n: int, k: int, batches: int) -> None:
    """Symbolic sizes are left to the real call, since a test would narrow their range."""
    for name, size in (("M", m), ("N", n), ("K", k), ("the number of batches", batches)):
        if type(size) is int and size > MAX_EXTENT:
            raise InvalidInputError(f"lhs and rhs: {name} is {size}; the kernels expect at most {MAX_EXTENT}")


def nested_error(name: str) -> InvalidInputError:
    return InvalidInputError(f"{name} is a nested tensor; expected a plain one, such as its values() or a padded copy")


def logical_shape(operand: Operand, k_dim: int, side: str | None) -> tuple[int, ...]:
    """Checks one operand's parts, and returns the shape of its values as (*batch, free, K).

    Errors name that side's arguments, or with no side those of `from_parts`.
    """
    data, name, prefix = operand.data, side or "codes", f"{side}_" if side else ""
    scheme = None if operand.scheme_text is None else Scheme.parse(operand.scheme_text, f"{prefix}scheme")
    if not 1 <= data.dim() <= MAX_RANK:
        raise InvalidInputError(f"{name} has {data.dim()} dimensions; expected 1 to {MAX_RANK}")
    shape = [1, *data.shape] if data.dim() == 1 else list(data.shape)
    if k_dim == -2:
        shape[-2:] = shape[-1], shape[-2]
    if scheme is None:
        if operand.others:
            part = next(iter(operand.others))
            raise InvalidInputError(f"{prefix}{part} is given without {prefix}scheme; expected both or neither")
        _check_dtype(name, data, FLOATS + FLOAT8S + INTEGERS, " for a dense operand")
        return tuple(shape)

    own_dtype = () if scheme.format.dtype is None else (scheme.format.dtype,)
    _check_dtype(name, data, PARTS["codes"].dtypes + own_dtype, f" for the codes of {scheme}")
    num_quants = scheme.num_quants(data.dtype)
    if scheme.mn and data.dim() == 1 and num_quants > 1:
        raise InvalidInputError(f"{prefix}scheme is {scheme}, but a 1-D {name} has no free axis; expected no -mn")
    if len(scheme.block) > len(shape):
        raise InvalidInputError(
            f"{prefix}scheme is {scheme}, with blocks for {len(scheme.block) - 2} batch dimensions; expected at most "
            f"the {len(shape) - 2} of {name}"
        )
    shape[scheme.packed_dim] *= num_quants
    for part in OPERAND_PARTS[1:]:
        if (part in operand.others) != (part in scheme.format.parts):
            given, wanted = ("given", "none") if part in operand.others else ("missing", "one")
            raise InvalidInputError(f"{prefix}{part} is {given}, but {prefix}scheme is {scheme}; expected {wanted}")
    for part, tensor in operand.others.items():
        own = {"high_codes": (data.dtype,), "sub_scale": (scheme.format.sub_dtype,)}
        is_outer = scheme.format.sub and part not in own
        _check_dtype(prefix + part, tensor, FLOATS if is_outer else own.get(part, PARTS[part].dtypes))
        if expected := _misfit(part, tensor, data, scheme, shape, k_dim):
            raise InvalidInputError(
                f"{prefix}{part} has shape {_show(tensor)}; expected {expected} for {scheme} on {name} of shape "
                f"{_show(data)}"
            )
    return tuple(shape)


def _misfit(part: str, tensor: Tensor, data: Tensor, scheme: Scheme, shape: list[int], k_dim: int) -> str | None:
    """The shape that a part should have had, if it has another."""
    sizes = list(shape if part in WORD_PARTS else scheme.scale_shape(shape))
    if part in WORD_PARTS:
        count = scheme.format.per_word(data.dtype, part)
        sizes[scheme.packed_dim] //= count
        if _differ(shape[scheme.packed_dim] % count, 0):
            return f"a packed extent of whole units of {scheme.format.per_unit(data.dtype)} values"
    *batch, free, along_k = sizes
    matrix = (along_k,) if data.dim() == 1 else (along_k, free) if k_dim == -2 else (free, along_k)
    expected = (*batch, *matrix)
    # Too few dimensions are refused even where they would broadcast: orientation is never guessed.
    given = (1,) * len(matrix) if tensor.dim() == 0 else tuple(tensor.shape)
    exact = 0 if PARTS[part].broadcasts else len(matrix) if PARTS[part].is_factor else len(expected)
    if len(given) >= max(len(matrix), exact) and _broadcasts(given, expected):
        if not any(map(_differ, given[len(given) - exact :], expected[len(expected) - exact :])):
            return None
    return f"{expected}, where any dimension may be 1, or 0-D," if PARTS[part].broadcasts else str(expected)


def _check_grouped(call: Call, ids: Tensor, strategy: Strategy) -> None:
    lhs, rhs = call.lhs.data, call.rhs.data
    _check_dtype("ids", ids, INDICES)
    if rhs.dim() != 3:
        raise InvalidInputError(f"rhs has shape {_show(rhs)}; expected (experts, K, N)")
    if _known(rhs.shape[0] == 0) or _known(rhs.shape[0] > MAX_EXPERTS):
        raise InvalidInputError(f"rhs has {rhs.shape[0]} experts; expected 1 to {MAX_EXPERTS}")
    if (scheme := call.lhs.scheme) and scheme.mn:
        raise InvalidInputError(f"lhs_scheme is {scheme}; expected no -mn, as ids pick single rows")
    rows = lhs.shape[:-1]
    fits = len(rows) == ids.dim() and not any(map(_differ, rows[:-1], ids.shape[:-1]))
    if not fits or not _broadcasts(rows[-1:], ids.shape[-1:]):
        raise InvalidInputError(
            f"lhs has shape {_show(lhs)} and ids has shape {_show(ids)}; expected a row of lhs for each id, or one for "
            "all the ids along their last axis"
        )
    if call.epilogue.residual is not None:
        raise InvalidInputError("residual is given with ids; a grouped product expects none")
    if option := strategy.option_against_grouping():
        raise InvalidConfigError(f"strategy: a grouped product can't have {option}; leave it out")


def _check_tensors(call: Call) -> None:
    for name, tensor in zip(call.names, call.tensors, strict=True):
        if tensor is None and name not in SIDES:
            continue
        if not isinstance(tensor, Tensor):
            raise InvalidInputError(f"{name} is a {type(tensor).__name__}; expected a tensor")
        if tensor.is_nested:
            raise nested_error(name)
        if tensor.layout != torch.strided:
            raise InvalidInputError(f"{name} has layout {tensor.layout}; expected torch.strided")
        if tensor.device != call.lhs.data.device:
            raise InvalidInputError(
                f"{name} is on device {tensor.device}; expected {call.lhs.data.device}, where lhs is"
            )


def _dtypes(lhs: Operand, rhs: Operand, out_dtype: torch.dtype | None) -> tuple[torch.dtype, torch.dtype]:
    """The dtypes of the sum and of the output."""
    dense = [side.data.dtype for side in (lhs, rhs) if side.is_dense]
    if len(dense) == 2 and dense[0] != dense[1] and not all(dtype in FLOAT8S for dtype in dense):
        raise InvalidInputError(f"lhs has dtype {dense[0]} and rhs has dtype {dense[1]}; expected the same dtype")
    allowed: tuple[torch.dtype, ...] = FLOATS
    if len(dense) == 2 and dense[0] in INTEGERS:
        sum_dtype = default = torch.int64 if dense[0] == torch.int64 else torch.int32
        allowed += (torch.int32, torch.int64)
    else:
        default = dense[0] if dense and dense[0] in FLOATS else torch.bfloat16
        sum_dtype = wide(default)
    if out_dtype is not None and out_dtype not in allowed:
        raise InvalidInputError(f"out_dtype is {out_dtype}; expected one of {_names(allowed)} for these operands")
    return sum_dtype, out_dtype or default


def _activated_shape(activation: str | None, shape: tuple[int, ...], n: int) -> tuple[int, ...]:
    check_activation(activation)
    if (count := sums_per_output(activation)) == 1:
        return shape
    if _differ(n % count, 0):
        raise InvalidInputError(f"activation is {activation!r} and rhs has N = {n}; expected an even N")
    return (*shape[:-1], n // count)


def _broadcast_batches(lhs: Sequence[int], rhs: Sequence[int]) -> tuple[int, ...]:
    rank = max(len(lhs), len(rhs))
    batch = []
    for left, right in zip(*([1] * (rank - len(side)) + list(side) for side in (lhs, rhs)), strict=True):
        if not _known(left == 1) and not _known(right == 1) and _differ(left, right):
            raise InvalidInputError(
                f"lhs has batch dimensions {tuple(lhs)} and rhs has {tuple(rhs)}; expected them to broadcast"
            )
        batch.append(right if _known(left == 1) else left)
    return tuple(batch)


def _check_broadcast(name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    if not _broadcasts(tensor.shape, shape):
        raise InvalidInputError(f"{name} has shape {_show(tensor)}; expected one that broadcasts to {shape}")


def _broadcasts(given: Sequence[int], shape: Sequence[int]) -> bool:
    pairs = zip(reversed(given), reversed(shape), strict=False)
    return len(given) <= len(shape) and all(_known(size == 1) or not _differ(size, full) for size, full in pairs)


def _check_dtype(name: str, tensor: Tensor, allowed: tuple[torch.dtype, ...], context: str = "") -> None:
    if tensor.dtype not in allowed:
        raise InvalidInputError(f"{name} has dtype {tensor.dtype}; expected one of {_names(allowed)}{context}")


def _known(condition: Any) -> bool:
    """False for a condition on data-dependent sizes, which can't be decided while tracing."""
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # slow to import, and only tracing needs it

    return guard_or_false(condition)


def _differ(left: int, right: int) -> bool:
    """Where tracing can't tell, the real call checks again."""
    return _known(left != right)


def _show(tensor: Tensor) -> tuple[int, ...]:
    return tuple(tensor.shape)


def _names(dtypes: Iterable[torch.dtype]) -> str:
    return ", ".join(map(dtype_name, dtypes))
