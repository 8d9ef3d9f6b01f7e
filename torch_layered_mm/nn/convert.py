"""`quantize_model`: puts a model's linear layers on the operator."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InvalidInputError
from ..plan.strategy import Strategy
from ..progress import with_bar
from ..quant.scheme import Scheme
from ..quant.windows import slab_size, windows
from ..tensor import QuantizedTensor, quantize
from ..tensor.subclass import parts_of
from .linear import adopt, as_parameter, checked_options, is_conv1d
from .report import LayerReport, Report
from .selection import Overrides, Weight, select, weights_of
from .staging import Staging, uninterrupted


def quantize_model(
    model: nn.Module,
    scheme: Scheme | str | None,
    *,
    filter: Callable[[str, nn.Module], bool] | None = None,
    overrides: Overrides | None = None,
    activation_scheme: Scheme | str | None = None,
    strategy: Strategy | str | None = None,
    search: bool = False,
    progress: bool | None = None,
) -> Report:
    """Turns every `nn.Linear` and transformers `Conv1D` into a `Linear` with a quantized weight, in place.

    If it fails, the model is as it was. A weight that is quantized already stays as it is.

    Args:
        scheme: None keeps the weights dense.
        filter: takes a layer's name and module. A layer for which it is false is not touched.
        overrides: schemes by glob patterns of layer names; the first match wins. A layer that is tied to an embedding
            stays dense unless its exact name is here.
        activation_scheme: the quantized layers also quantize their input, on every call.
        strategy: for every layer that is converted, such as `auto:precision=int8`. None leaves a `Linear` its own.
        search: as in `quantize`.
        progress: shows a bar; by default only in a terminal or a notebook.
    """
    if not isinstance(model, nn.Module):
        raise InvalidInputError(f"model is a {type(model).__name__}; expected an nn.Module")
    if filter is not None and not callable(filter):
        raise InvalidInputError(f"filter is a {type(filter).__name__}; expected a function of a name and a module")
    options = checked_options(0, activation_scheme=activation_scheme, strategy=strategy)
    input_scheme = options["activation_scheme"]
    weights = select(model, scheme, overrides, filter)
    if input_scheme is not None and not any(weight.layers and not weight.reason for weight in weights):
        raise InvalidInputError(f"activation_scheme is {input_scheme}, but no weight is quantized; expected a scheme")
    bytes_before = _nbytes(model)
    pending = [weight for weight in weights if weight.scheme is not None]
    changes_format = strategy is not None or any(
        not w.reason or any(map(is_conv1d, w.layers.values())) for w in weights
    )
    make_savable = saving_hook(model) if changes_format else lambda: None

    # Everything that can fail comes first, and leaves the model alone.
    staged: dict[int, Callable[[], Tensor]] = {}
    errors: dict[int, float | None] = {}
    with Staging(budget=max((weight.tensor.nbytes for weight in pending), default=0)) as staging:
        for weight in with_bar(pending, "Quantizing", "layer", progress):
            quantized = quantize_layer(weight.names[0], weight.rows, weight.scheme, search=search)
            staged[id(weight)], errors[id(weight)] = staging.hold(quantized), _relative_error(quantized, weight.rows)
            del quantized
        with uninterrupted():
            for weight in weights:
                if weight.layers:
                    _install(
                        weight, staged.pop(id(weight))() if weight.scheme else None, input_scheme, options["strategy"]
                    )
            make_savable()

    layers, dense = {}, {}
    for weight in weights:
        tensor = weight.tensor
        if isinstance(tensor, QuantizedTensor):
            entry = LayerReport(str(tensor.scheme), errors.get(id(weight)), tensor.nbytes)
            layers.update({name: entry for name, _, _ in weight.holders})
        elif tensor.dim() > 1:
            dense.update(dict.fromkeys(weight.names, weight.reason))
    return Report(bytes_before, _nbytes(model), layers, dense)


def quantize_layer(name: str, weight: Tensor, scheme: Any, **options: Any) -> QuantizedTensor:
    try:
        return quantize(weight, scheme, **options)
    except InvalidInputError as error:
        raise InvalidInputError(name + str(error).removeprefix("x")) from None


def saving_hook(model: nn.Module) -> Callable[[], None]:
    """A function that lets `save_pretrained` store the transformers models in a module, once they have changed."""
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    outermost = next((module for module in model.modules() if isinstance(module, base)), None)
    if outermost is None:
        return lambda: None
    from ..hf import attach_quantizer  # imports transformers, which such a model has done already

    return lambda: attach_quantizer(outermost)


def _install(weight: Weight, quantized: Tensor | None, activation_scheme: str | None, strategy: str | None) -> None:
    if quantized is not None:
        parameter = as_parameter(quantized, False)
    elif is_conv1d(weight.holders[0][1]):
        parameter = as_parameter(weight.rows, weight.tensor.requires_grad)
    else:
        parameter = None
    for name, module, attribute in weight.holders:
        if name in weight.layers:
            layer = adopt(module, parameter)
            if activation_scheme is not None and not weight.reason:
                layer.activation_scheme = activation_scheme
            if strategy is not None:
                layer.strategy = strategy
        elif parameter is not None:
            setattr(module, attribute, parameter)


def _relative_error(quantized: QuantizedTensor, dense: Tensor) -> float | None:
    if dense.is_meta:
        return None
    parts, dense = parts_of(quantized), dense.detach()
    dtype = torch.promote_types(dense.dtype, torch.float32)
    squares = torch.zeros(2, dtype=torch.float64, device=dense.device)
    for window in windows(dense.shape, slab_size(dense.device), parts.blocks):
        exact = dense[window].to(dtype)
        squares += torch.stack([parts.values(dtype, window).sub_(exact).norm(), exact.norm()]).double().square()
    error, total = squares.sqrt().tolist()
    return error / total if total else 0.0


def _nbytes(model: nn.Module) -> int:
    tensors = [*(weight.tensor for weight in weights_of(model)), *model.buffers()]
    return sum(
        tensor.nbytes for tensor in tensors if tensor.layout == torch.strided and not nn.parameter.is_lazy(tensor)
    )
