"""Puts a model's linear layers on the operator."""

import contextlib
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor, nn

from ..call.strategy import Strategy
from ..errors import InvalidInputError
from ..progress import with_bar
from ..quant.dtypes import wide
from ..quant.scheme import Scheme
from ..quant.windows import slab_size, windows
from ..tensor import QuantizedTensor
from ..tensor.quantization import quantize_weight
from ..tensor.subclass import parts_of
from .foreign import is_conv1d
from .linear import as_parameter, checked_options, convert_to_linear
from .report import LayerReport, Report
from .weights import Overrides, Weight, select, weights_of


def convert_model(
    model: nn.Module,
    scheme: Scheme | str | None,
    filter: Callable[[str, nn.Module], bool] | None = None,
    overrides: Overrides | None = None,
    activation_scheme: Scheme | str | None = None,
    strategy: Strategy | str | None = None,
    search: bool = False,
    progress: bool | None = None,
    on_change: Callable[[nn.Module], None] = lambda model: None,
) -> Report:
    """`quantize_model`'s work. `on_change` is called if the model would no longer be stored as a dense one."""
    if filter is not None and not callable(filter):
        raise InvalidInputError(f"filter is a {type(filter).__name__}; expected a function of a name and a module")
    options = checked_options(0, activation_scheme=activation_scheme, strategy=strategy)
    input_scheme = options["activation_scheme"]
    weights = select(model, scheme, overrides, filter)
    if input_scheme is not None and not any(weight.layers and not weight.reason for weight in weights):
        raise InvalidInputError(f"activation_scheme is {input_scheme}, but no weight is quantized; expected a scheme")
    bytes_before = _nbytes(model)
    converted = [weight for weight in weights if weight.layers]
    changes_format = strategy is not None or any(
        not weight.reason or any(map(is_conv1d, weight.layers.values())) for weight in converted
    )

    # The packed weights wait in host memory, so that an accelerator never holds both kinds.
    packed, errors, devices = {}, {}, {}
    chosen = [(weight, weight.scheme) for weight in weights if weight.scheme]
    for weight, own_scheme in with_bar(chosen, "Quantizing", "layer", progress):
        quantized = quantize_weight(weight.names[0], weight.rows, own_scheme, search=search)
        errors[weight], devices[weight] = _relative_error(quantized, weight.rows), quantized.device
        packed[weight] = quantized if quantized.is_meta else quantized.cpu()
    with _undone_on_failure(module for weight in converted for _, module, _ in weight.holders):
        for weight in converted:
            _install(weight, packed.pop(weight, None), input_scheme, options["strategy"])
        if changes_format:
            on_change(model)
    try:
        _move_back(devices)
    finally:  # the dense weights are gone by now, so an interrupt waits for the rest
        _move_back(devices)

    layers, dense = {}, {}
    for weight in weights:
        tensor = weight.tensor
        if isinstance(tensor, QuantizedTensor):
            entry = LayerReport(str(tensor.scheme), errors.get(weight), tensor.nbytes)
            layers.update({name: entry for name, _, _ in weight.holders})
        elif tensor.dim() > 1:
            dense.update(dict.fromkeys(weight.names, weight.reason))
    return Report(bytes_before, _nbytes(model), layers, dense)


@contextlib.contextmanager
def _undone_on_failure(modules: Iterable[nn.Module]) -> Iterator[None]:
    before = [(module, type(module), dict(vars(module)), _own_parameters(module)) for module in modules]
    try:
        yield
    except BaseException:
        for module, kind, attributes, parameters in before:
            module.__class__, module.__dict__ = kind, attributes
            for name, parameter in parameters.items():
                setattr(module, name, parameter)
        raise


def _own_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    return dict(module.named_parameters(recurse=False, remove_duplicate=False))


def _move_back(devices: dict[Weight, torch.device]) -> None:
    for weight, device in devices.items():
        if weight.tensor.device != device:
            parameter = as_parameter(weight.tensor.to(device), False)
            for _, module, attribute in weight.holders:
                setattr(module, attribute, parameter)


def _install(weight: Weight, quantized: Tensor | None, activation_scheme: str | None, strategy: str | None) -> None:
    if quantized is not None:
        parameter = as_parameter(quantized, False)
    elif is_conv1d(weight.holders[0][1]):
        parameter = as_parameter(weight.rows, weight.tensor.requires_grad)
    else:
        parameter = None
    for name, module, attribute in weight.holders:
        if name in weight.layers:
            layer = convert_to_linear(module, parameter)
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
    dtype = wide(dense.dtype)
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
