"""Puts a model's linear layers on the operator."""

import contextlib
import math
import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..call.strategy import Strategy
from ..errors import InvalidInputError
from ..progress import with_bar
from ..quant.dtypes import wide
from ..quant.scheme import Scheme
from ..quant.windows import slab_size, windows
from ..tensor import QuantizedTensor
from ..tensor.subclass import parts_of
from .embedding import accept_parts
from .experts import stacks_of, use_operator
from .libraries import is_conv1d
from .linear import as_parameter, checked_options, convert_to_linear, is_linear, is_variant
from .report import LayerReport, Report
from .together import groups_of, quantize_together
from .weights import Weight, layer_name, weights_of


class Options(NamedTuple):
    """Of the layers that are converted."""

    activation_scheme: str | None = None
    strategy: str | None = None


Packed = dict[Weight, Any]  # each a `QuantizedTensor`, as (…, N, K)


def quantize_weights(weights: list[Weight], progress: bool | None) -> tuple[Packed, dict[Weight, float | None]]:
    """Each one, and its error. They wait in host memory, so that an accelerator never holds both kinds."""
    packed: Packed = {}
    errors = {}
    for group, recipe in with_bar(groups_of(weights), "Quantizing", "layer", progress):
        results = quantize_together({weight.names[0]: weight.rows for weight in group}, recipe)
        for weight, quantized in zip(group, results.values(), strict=True):
            errors[weight] = relative_error(quantized, weight.rows)
            packed[weight] = quantized if quantized.is_meta else quantized.cpu()
    return packed, errors


def convert_model(
    model: nn.Module,
    weights: list[Weight],
    activation_scheme: Scheme | str | None = None,
    strategy: Strategy | str | None = None,
    progress: bool | None = None,
) -> Report:
    """Quantizes the weights that `select` has given a recipe, and puts their layers on the operator."""
    options = layer_options(weights, activation_scheme, strategy)
    return install(model, weights, *quantize_weights(weights, progress), options)


def layer_options(
    weights: list[Weight], activation_scheme: Scheme | str | None, strategy: Strategy | str | None
) -> Options:
    checked = checked_options(0, activation_scheme=activation_scheme, strategy=strategy)
    input_scheme, converted = checked["activation_scheme"], [weight for weight in weights if weight.layers]
    if input_scheme is not None and all(weight.reason or weight.is_vocabulary for weight in converted):
        raise InvalidInputError(f"activation_scheme is {input_scheme}, but no weight is quantized; expected a scheme")
    variants = {type(layer).__name__ for weight in converted for layer in weight.layers.values() if is_variant(layer)}
    if variants and (input_scheme or strategy):
        warnings.warn(
            f"{', '.join(variants)} keeps its own forward, without activation_scheme or strategy", stacklevel=3
        )
    return Options(input_scheme, checked["strategy"])


def install(
    model: nn.Module, weights: list[Weight], packed: Packed, errors: dict[Weight, float | None], options: Options
) -> Report:
    """It empties `packed`. If it fails, the model is as it was."""
    bytes_before, converted = nbytes_of(model), [weight for weight in weights if weight.layers]
    devices = {weight: weight.tensor.device for weight in packed}
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(Snapshot(module for weight in converted for _, module, _ in weight.holders).restore)
        for weight in converted:
            put_in(weight, packed.pop(weight, None), options)
        on_failure.pop_all()  # which also lets go of the dense weights
    try:
        _move_back(devices)
    finally:  # the dense weights are gone by now, so an interrupt waits for the rest
        _move_back(devices)
    for weight in converted:
        for _, module, _ in weight.holders:
            accept_parts(module)
        for module in weight.layers.values():
            if stacks_of(module) and type(weight.tensor) in (nn.Parameter, QuantizedTensor):
                use_operator(module)
    return report_of(weights, errors, bytes_before, nbytes_of(model))


def report_of(weights: list[Weight], errors: dict[Weight, float | None], before: int, after: int) -> Report:
    """`errors` has the weights that have just been quantized."""
    layers, dense, kept, widened = {}, {}, [], []
    for weight in weights:
        tensor, names = weight.tensor, [layer_name(*holder) for holder in weight.holders]
        if isinstance(tensor, QuantizedTensor):
            layers.update(dict.fromkeys(names, LayerReport(str(tensor.scheme), errors.get(weight), tensor.nbytes)))
            kept += names if weight not in errors else []
            widened += names if weight.recipe and weight.recipe.scheme != tensor.scheme else []
        elif tensor.dim() > 1:
            dense.update(dict.fromkeys(weight.names, weight.reason))
    return Report(before, after, layers, dense, tuple(kept), tuple(widened))


class Snapshot:
    """Some modules' classes, attributes and parameters."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._before = [
            (x, type(x), dict(vars(x)), dict(x.named_parameters("", False, remove_duplicate=False))) for x in modules
        ]

    def restore(self) -> None:
        for module, kind, attributes, parameters in self._before:
            module.__class__ = kind
            for name in vars(module).keys() - attributes.keys():  # in place, as a replay watches this very dict
                del vars(module)[name]
            vars(module).update(attributes)
            for name, parameter in parameters.items():
                setattr(module, name, parameter)


def _move_back(devices: dict[Weight, torch.device]) -> None:
    for weight, device in devices.items():
        if weight.tensor.device != device:
            parameter = as_parameter(weight.tensor.to(device), False)
            for _, module, attribute in weight.holders:
                setattr(module, attribute, parameter)


def put_in(weight: Weight, quantized: Tensor | None, options: Options) -> None:
    """Converts a weight's layers. `quantized` is (…, N, K), to which a `Conv1D` turns but a stack does not."""
    if quantized is not None:
        parameter = as_parameter(quantized.mT if weight.is_transposed and quantized.dim() > 2 else quantized, False)
    elif is_conv1d(weight.holders[0][1]):
        parameter = as_parameter(weight.rows, weight.tensor.requires_grad)
    else:
        parameter = None
    for name, module, attribute in weight.holders:
        is_converted = layer_name(name, module, attribute) in weight.layers
        if is_converted and is_linear(module):
            convert_to_linear(module, parameter)
        elif parameter is not None:
            setattr(module, attribute, parameter)
        if is_converted and (is_linear(module) or stacks_of(module)):
            rounds_input = not weight.reason and not weight.is_vocabulary
            own = options if rounds_input else options._replace(activation_scheme=None)
            vars(module).update({option: value for option, value in own._asdict().items() if value is not None})


def relative_error(quantized: QuantizedTensor, dense: Tensor) -> float | None:
    if dense.is_meta:
        return None
    parts, dense = parts_of(quantized), dense.detach()
    dtype = wide(dense.dtype)
    norms = []
    for window in windows(dense.shape, slab_size(dense.device), parts.blocks):
        exact = dense[window].to(dtype)
        norms.append(torch.stack([parts.values(dtype, window).sub_(exact).norm(), exact.norm()]))
    error, total = (math.hypot(*each) for each in torch.stack(norms).T.tolist()) if norms else (0, 0)
    return error / total if total else 0.0


def nbytes_of(model: nn.Module) -> int:
    tensors = [*(weight.tensor for weight in weights_of(model)), *model.buffers()]
    return sum(
        tensor.nbytes for tensor in tensors if tensor.layout == torch.strided and not nn.parameter.is_lazy(tensor)
    )
