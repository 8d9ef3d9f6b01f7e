"""Checks what `calibration` is given, and makes it the arguments of some calls of the model."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..errors import InvalidInputError
from ..nn.libraries import pretrained_of

MAX_INPUTS = 1024  # each is a suspended call
ROW = 256  # tokens, into which a text that is too long for a row is cut
BATCH_TOKENS, BATCH_ROWS = 1024, 16  # in a call, when a single batch is cut
SET_ASIDE = 16  # one in so many measures the result

_EXPECTED = '"self", token ids, or an iterable of the model\'s inputs, each a tensor, a tuple or a dict'


class Input(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def tensors(self) -> list[Tensor]:
        return [x for x in (*self.args, *self.kwargs.values()) if isinstance(x, Tensor)]

    def map(self, function: Any) -> "Input":
        return Input(*_mapped((self.args, self.kwargs), function))

    def rows_of(self, x: Tensor, mask: str = "attention_mask") -> Tensor:
        """An activation's vectors, without those of padding."""
        is_real, rows = self.kwargs.get(mask), x.reshape(-1, x.shape[-1])
        if isinstance(is_real, Tensor) and is_real.dim() == 2 and x.shape[:-1] in (is_real.shape, (is_real.numel(),)):
            return rows[is_real.to(x.device).flatten() != 0]
        return rows


def is_self(calibration: Any) -> bool:
    return isinstance(calibration, str) and calibration == "self"


def inputs_of(calibration: Any, model: nn.Module) -> list[Input]:
    inner = pretrained_of(model)
    if is_self(calibration):
        can_generate = inner is not None and inner.can_generate()
        cause = f"starts from {inner.main_input_name}" if can_generate else "is no transformers model that can generate"
        raise InvalidInputError(
            f'calibration is "self", but {type(model).__name__} can\'t write its own text, as it {cause}; expected '
            "token ids or an iterable of its inputs"
        )
    if isinstance(calibration, str | bytes) or not isinstance(calibration, Iterable):
        what = repr(calibration)[:40] if isinstance(calibration, str) else f"a {type(calibration).__name__}"
        raise InvalidInputError(f"calibration is {what}; expected {_EXPECTED}")
    is_batch = isinstance(calibration, Tensor | np.ndarray | Mapping) or _are_ids(calibration)
    items = [calibration] if is_batch else list(itertools.islice(calibration, MAX_INPUTS + 1))
    if len(items) > MAX_INPUTS:
        raise InvalidInputError(f"calibration has over {MAX_INPUTS} inputs; expected fewer, or larger batches")
    device, inputs = next(model.parameters()).device, []
    for at, item in enumerate(items):
        name = "calibration" if is_batch else f"calibration[{at}]"
        each = _checked(name, _as_input(name, item, inner)).map(lambda x: x.detach().to(device, copy=True))
        if inner is not None:
            each = _for_transformers(name, each, inner)
        if all(x.numel() for x in each.tensors):
            inputs += _batches(each) if is_batch or (inner is not None and len(items) == 1) else [each]
    if not inputs:
        raise InvalidInputError(f"calibration is empty; expected {_EXPECTED}")
    return inputs


def split(inputs: list[Input]) -> tuple[list[Input], list[Input]]:
    """Those to calibrate on, and those that are set aside. The last is among the latter."""
    aside = range(len(inputs) - 1, 0, -SET_ASIDE)
    return [x for at, x in enumerate(inputs) if at not in aside], [inputs[at] for at in aside]


def _are_ids(x: Any) -> bool:
    return isinstance(x, list | tuple) and bool(x) and all(type(item) is int for item in x)


def _as_input(name: str, item: Any, inner: Any) -> Input:
    def as_tensor(x: Any) -> Any:
        is_rows = isinstance(x, list) and bool(x) and all(_are_ids(row) and len(row) == len(x[0]) for row in x)
        is_ids = inner is not None and isinstance(x, list) and (is_rows or _are_ids(x))
        return torch.tensor(x) if isinstance(x, np.ndarray) or is_ids else x

    if isinstance(item, str | bytes):
        raise InvalidInputError(f"{name} is text; expected token ids, such as tokenizer(text, return_tensors='pt')")
    item = torch.tensor(item) if _are_ids(item) else as_tensor(item)
    if isinstance(item, Mapping):
        return Input((), {key: as_tensor(x) for key, x in item.items()})
    return Input(tuple(map(as_tensor, item)) if type(item) in (list, tuple) else (item,), {})


def _checked(name: str, each: Input) -> Input:
    if not each.args and not each.kwargs:
        raise InvalidInputError(f"{name} is empty; expected {_EXPECTED}")
    for key, x in (*enumerate(each.args), *each.kwargs.items()):
        if isinstance(x, Tensor) and x.is_floating_point() and x.layout == torch.strided:
            may_be_a_mask = "mask" in key if isinstance(key, str) else key != 0
            if not (x.isfinite() | (x.isneginf() & may_be_a_mask)).all():
                raise InvalidInputError(f"{name} holds NaN or inf; expected finite values")
    return each


def _for_transformers(name: str, each: Input, model: Any) -> Input:
    """With keywords, the model's dtype and rows of tokens, and without labels, which would only add a loss."""
    kwargs = {key: x for key, x in each.kwargs.items() if key not in ("labels", "label")}
    if model.config.is_encoder_decoder and isinstance(labels := each.kwargs.get("labels"), Tensor):
        kwargs |= {} if "decoder_input_ids" in kwargs else {"labels": labels}  # the decoder's input is made of them
    args = each.args
    if len(args) == 1 and isinstance(model.main_input_name, str):
        args, kwargs = (), {model.main_input_name: each.args[0]}
    if isinstance(ids := kwargs.get("input_ids"), Tensor) and ids.numel():
        _check_ids(name, ids, model)
        longest = getattr(model.config, "max_position_embeddings", None) or ids.shape[-1]
        if len(kwargs) == 1 and (ids.shape[-1] > longest or (ids.numel() == ids.shape[-1] > 2 * ROW)):
            length = min(ROW, longest)
            kwargs["input_ids"] = ids.unfold(-1, length, length).reshape(-1, length).long()
        elif ids.dim() == 1:
            kwargs = _mapped(kwargs, lambda x: x[None] if x.shape == ids.shape else x)
        if ids.dtype not in (torch.int32, torch.int64):
            kwargs["input_ids"] = kwargs["input_ids"].long()
    return Input(args, kwargs).map(lambda x: x.to(model.dtype) if x.is_floating_point() else x)


def _check_ids(name: str, ids: Tensor, model: Any) -> None:
    if ids.is_floating_point() or ids.dtype == torch.bool or not ids.dim():
        raise InvalidInputError(f"{name} is {ids.dtype} of shape {tuple(ids.shape)}; expected rows of token ids")
    count = getattr(model.config.get_text_config(encoder=True), "vocab_size", None)
    low, high = map(int, ids.long().aminmax())
    if count and (low < 0 or (high >= count and not model.config.sub_configs)):  # an image's token may lie past them
        raise InvalidInputError(
            f"{name} has the token id {low if low < 0 else high}; expected the model's own, from 0 to {count - 1}"
        )


def _batches(whole: Input) -> list[Input]:
    """Cuts a batch along its first axis, if all its tensors have that. The last rows, to be set aside, stay apart."""
    if not whole.tensors or any(x.dim() < 2 for x in whole.tensors) or len({len(x) for x in whole.tensors}) > 1:
        return [whole]
    first = whole.tensors[0]
    size = BATCH_TOKENS // first[0].numel() if not first.is_floating_point() else BATCH_ROWS
    size = max(size, 1, len(first) // 64)
    last = len(first) - min(size, max(len(first) // SET_ASIDE, 1))
    starts = [*range(0, last, size), last, len(first)]
    return [whole.map(lambda x, rows=rows: x[slice(*rows)]) for rows in itertools.pairwise(starts)]


def _mapped(x: Any, function: Any) -> Any:
    if isinstance(x, Tensor):
        return function(x)
    if type(x) in (list, tuple):
        return type(x)(_mapped(item, function) for item in x)
    return {key: _mapped(item, function) for key, item in x.items()} if type(x) is dict else x
