"""Puts what a reader has found into the model that transformers is loading, and checks the result."""

import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from transformers.integrations.accelerate import get_device

from ..checkpoints.layers import QuantizedLayers
from ..errors import InvalidInputError
from ..nn.embedding import accept_parts
from ..nn.linear import as_parameter
from ..progress import with_bar
from ..tensor.subclass import QuantizedTensor
from .readers.reading import Reading, check_shape, is_in_a_head, no_layer, takes_packed


def restructure(model: Any, reading: Reading) -> None:
    """On the meta device, before transformers decides where each module goes."""
    for name, change in reading.changes:
        if (changed := change(module := model.get_submodule(name))) is not module:
            model.set_submodule(name, changed)
    for weight in reading.weights:
        for key in weight.keys:
            model.all_tied_weights_keys.pop(key, None)  # it has values of its own


def install(model: Any, reading: Reading, load_the_rest: Callable[[Any], Any], device_map: Any) -> Any:
    """`load_the_rest` is transformers' loader, whose result this returns less the weights that are put in here."""
    shapes = {key: parameter.shape for key, parameter in model.named_parameters(remove_duplicate=False)}
    result = load_the_rest(reading.rest)
    info = result[0] if isinstance(result, tuple) else result
    for key, loaded in model.named_parameters():  # beside a quantizer, some of its releases take any shape
        check_shape(f"{reading.files.where([key])}: tensor {key}", loaded.shape, shapes[key])
        if isinstance(loaded, QuantizedTensor):
            loaded.requires_grad_(False)

    for keys, read, _, where in with_bar(reading.weights, "Loading", "weight", None):
        holders, dtype = [model.get_submodule(key.rpartition(".")[0]) for key in keys], _dtype_of(model, keys[0])
        check_shape(where, (weight := read(dtype)).shape, shapes[keys[0]])
        if isinstance(weight, QuantizedTensor) and not takes_packed(holders[0]):
            weight = weight.dequantize()
        device = get_device(device_map, keys[0], valid_torch_device=True) if device_map else "cpu"
        parameter: Any = as_parameter(weight.to(device, dtype), True)
        parameter._is_hf_initialized = True
        for key, module in zip(keys, holders, strict=True):
            setattr(module, key.rpartition(".")[2], parameter)
            accept_parts(module)
            info.missing_keys.discard(key)
            # transformers must still fill a module's own buffers, such as the scale of Gemma's embedding.
            if not [*module.buffers(), *(x for x in module.parameters() if x.is_meta)]:
                module._is_hf_initialized = True
    return result


def _dtype_of(model: Any, key: str) -> torch.dtype:
    """Some models keep a few modules in float32."""
    dtype, plan = model.get_parameter(key).dtype, getattr(model, "dtype_plan", None) or {}
    if hasattr(model, "_get_dtype_plan"):
        plan = model._get_dtype_plan(dtype)
    return next((plan[glob] for glob in plan if re.search(glob.replace("*", ".*"), key)), dtype)


def check_complete(
    model: Any, info: Mapping[str, Any], where: Callable[..., str], foreign: QuantizedLayers | None
) -> None:
    """Refuses a tensor that is misshapen, missing or left over.

    A head may be spare, as BERT's are, unless the checkpoint is another producer's, with these `foreign` layers.
    """
    for name, given, expected in sorted(info["mismatched_keys"]):
        check_shape(f"{where([name])}: tensor {name}", given, expected)
    if info["missing_keys"]:
        raise InvalidInputError(f"{where()}: tensor {min(info['missing_keys'])} is missing; the config expects it")
    modules, leftovers = dict(model.named_modules()), sorted(info["unexpected_keys"])
    for name in leftovers:
        if foreign and name.rpartition(".")[0] in foreign.tensors:
            raise no_layer(foreign, name.rpartition(".")[0], model)
        if foreign or not is_in_a_head(name) or name.rpartition(".")[0] in modules:
            raise InvalidInputError(
                f"{where([name])}: tensor {name} has no place in {type(model).__name__}; expected none"
            )
    if leftovers:
        warnings.warn(f"{type(model).__name__} has no use for {', '.join(leftovers)}", stacklevel=4)
