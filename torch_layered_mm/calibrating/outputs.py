"""How far a model's output is from another: by KL if it has logits, and otherwise by its squared error."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import InvalidInputError
from ..nn.convert import Packed
from ..nn.report import Divergence
from ..quant.dtypes import wide
from .inputs import Input
from .layers import Layers
from .lockstep import Stop


class Output(NamedTuple):
    rows: Tensor  # without those of padding
    are_logits: bool

    @staticmethod
    def of(result: Any, each: Input) -> "Output":
        logits = result.get("logits") if isinstance(result, Mapping) else None
        are_logits = isinstance(logits, Tensor) and logits.shape[-1] > 1
        if (x := logits if are_logits else next(_floats_in(result), None)) is None:
            raise InvalidInputError(
                f"model returns a {type(result).__name__} with no float tensor; expected one for calibration to measure"
            )
        mask = "decoder_attention_mask" if "decoder_input_ids" in each.kwargs else "attention_mask"
        return Output(each.rows_of(torch.atleast_1d(x), mask), are_logits)

    def random_loss(self, generator: torch.Generator) -> Tensor:
        """The square of its gradient is, on average, the curvature of the measure."""
        rows = self.rows.to(wide(self.rows.dtype))
        if not self.are_logits:
            return (rows * torch.randn(rows.shape, generator=generator, device="cpu").to(rows)).sum()
        return rows.log_softmax(-1).gather(1, drawn(rows.detach(), generator)).sum()


def drawn(logits: Tensor, generator: torch.Generator) -> Tensor:
    """A class for each row, as a column. One random number a row takes far less time than `multinomial`."""
    sums = logits.to(wide(logits.dtype)).softmax(-1).cumsum(-1)
    if not sums[:, -1].isfinite().all():
        raise InvalidInputError("calibration leads to NaN or inf in the logits; expected a model that stays finite")
    chances = torch.rand(len(sums), 1, generator=generator, device="cpu").to(sums) * sums[:, -1:]
    return torch.searchsorted(sums, chances, right=True).clamp_(max=sums.shape[1] - 1)


def divergence_of(layers: Layers, packed: Packed, inputs: Sequence[Input], is_set_aside: bool) -> Divergence:
    uncalled = dict.fromkeys(layers.weights)

    def unchanged(stop: Stop) -> Any:
        uncalled.pop(stop.module, None)
        return layers.compute(stop)

    def quantized(stop: Stop) -> Any:
        with layers.quantized(stop.module, packed):
            return layers.compute(stop)

    total = norm = 0.0
    count = 0
    for each in inputs:
        dense, are_logits = Output.of(layers.run(each, unchanged), each)
        with contextlib.ExitStack() as stack:
            for module in uncalled:  # its parent may read its weight
                stack.enter_context(layers.quantized(module, packed))
            own = Output.of(layers.run(each, quantized), each).rows
        if own.shape != dense.shape:
            raise InvalidInputError("model returns other shapes once it is quantized; expected outputs to compare")
        count += len(dense)
        for want, got in zip(dense.split(64), own.split(64), strict=True):
            want, got = want.to(wide(want.dtype)), got.to(wide(got.dtype))
            if are_logits:
                want, got = want.log_softmax(-1), got.log_softmax(-1)
                total += torch.where(want.isneginf(), 0, (want - got) * want.exp()).sum().item()
            else:
                total, norm = total + (got - want).square().sum().item(), norm + want.square().sum().item()
    if are_logits:
        return Divergence(max(total, 0) / max(count, 1), "KL", count, is_set_aside)
    return Divergence(math.sqrt(total / norm) if norm else total, "relative error", count, is_set_aside)


def _floats_in(x: Any) -> Iterator[Tensor]:
    if isinstance(x, Tensor):
        yield from [x] if x.is_floating_point() else []
    elif isinstance(x, list | tuple):
        for item in x:
            yield from _floats_in(item)
    elif isinstance(x, Mapping):
        yield from _floats_in([item for key, item in x.items() if key != "loss"])
    elif hasattr(x, "__dict__") and not isinstance(x, type | torch.nn.Module):
        yield from (item for item in vars(x).values() if isinstance(item, Tensor) and item.is_floating_point())
