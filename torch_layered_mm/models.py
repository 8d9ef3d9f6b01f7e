"""The public functions on whole models. It imports `nn`, and `hf` only when a transformers model needs it."""

import glob
import importlib
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from .calibrating.budget import Budget
from .calibrating.calibrate import calibrate, check_request
from .calibrating.inputs import Input, inputs_of
from .calibrating.sensitivity import costs_without_data
from .call.strategy import Strategy
from .errors import InvalidInputError, UnavailableError
from .nn.convert import install, layer_options, quantize_weights
from .nn.libraries import pretrained_of
from .nn.names import Overrides, checked_names, checked_overrides
from .nn.report import Report
from .nn.restore import restore_model
from .nn.swiglu import fuse_mlps
from .nn.weights import gives_the_scheme, select, warn_of_two_bits
from .quant.scheme import Scheme
from .replaying.handle import Handle, Replacements, replacements_of


def quantize_model(
    model: nn.Module,
    scheme: Scheme | str | None,
    *,
    filter: Callable[[str, nn.Module], bool] | None = None,
    overrides: Overrides | None = None,
    modules_to_not_convert: Sequence[str] | None = None,
    activation_scheme: Scheme | str | None = None,
    strategy: Strategy | str | None = None,
    search: bool | None = None,
    calibration: Any = None,
    bits: float | None = None,
    seed: int = 0,
    progress: bool | None = None,
) -> Report:
    """Quantizes the weights of a model's linear layers and experts in place, and puts them on the operator.

    If it fails, the model is as it was. A weight that is quantized already stays as it is. In a transformers model,
    the token embedding and the language head get `int8-g32`, tied or not, and a task's head stays dense.

    Args:
        model: any module.
        scheme: None keeps the weights dense.
        filter: takes a layer's name and module. A layer for which it is false is not touched. It is also asked about
            the token embedding.
        overrides: schemes by glob patterns of layer names; the first match wins. Any other embedding, or a router,
            stays dense unless a pattern means it, and a layer that is tied to one unless its exact name is here.
            Other layers get 8 bits if the scheme would round away an adapter that was merged into them.
        modules_to_not_convert: names, or parts of names such as `lm_head`, of modules that stay dense.
        activation_scheme: the quantized layers also quantize their input, on every call; a language head only if
            `overrides` gives its scheme.
        strategy: for every layer that is converted, such as `auto:precision=int8`. None leaves a `Linear` its own.
        search: as in `quantize`. By default, schemes of under 8 bits get it.
        calibration: "self" for text that the model samples, token ids, or an iterable of the model's inputs, each a
            tensor, a tuple or a dict. Scales and codes are then chosen for the outputs that those give.
        bits: a budget for the mean bits a weight, scales included, outside the embedding and the head. The layers
            that suffer most get more than the scheme's.
        seed: for what calibration samples.
        progress: shows a bar; by default only in a terminal or a notebook.
    """
    left_out, rounds_inputs = checked_names(modules_to_not_convert), activation_scheme is not None
    weights = select(_checked(model), scheme, overrides, filter, left_out, search, rounds_inputs)
    options = layer_options(weights, activation_scheme, strategy)
    budget = None if bits is None else Budget(model, weights, bits, search)
    if calibration is None:
        chosen = budget.spend(costs_without_data(budget.ladders)) if budget else {}
        warn_of_two_bits(weights)
        report = install(model, weights, *quantize_weights(weights, progress), options)
    else:
        check_request(weights, search, seed)
        found = calibrate(model, weights, _inputs(calibration, model, seed, progress), budget, options, seed, progress)
        chosen, report = found.chosen, install(model, weights, found.packed, found.errors, options)
        report = replace(report, uncalibrated=found.uncalibrated, divergence=found.divergence)
    given = {pattern: str(x) if x else None for pattern, x in checked_overrides(overrides).items()}
    chosen = {glob.escape(name): x for name, x in chosen.items()}
    report = replace(report, overrides=chosen | given, bits=budget.mean() if budget else None)
    _in_transformers("mark", model)
    if scheme is not None and not gives_the_scheme(weights):
        cause = "the quantized ones stay as they are" if report.kept else "print the report to see why"
        warnings.warn(f"quantize_model has quantized no layer to {scheme}; {cause}", stacklevel=2)
    return report


def dequantize_model(model: nn.Module) -> nn.Module:
    """Makes a model a plain, dense one again, in place, and returns it. transformers then saves it as any other.

    Args:
        model: any module. Its weights keep the values that they stood for, and fused MLPs come apart.
    """
    restore_model(_checked(model))
    _in_transformers("mark_restored", model)
    return model


def export_pretrained(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Saves a transformers model as compressed-tensors, with its codes and scales unchanged.

    Args:
        model: a quantized model. A scheme that the format lacks is refused before anything is written.
        folder: where `save_pretrained` would put it.
    """
    from_hf("export_pretrained", "export").export(_checked(model), folder)


def fuse_swiglu(model: nn.Module) -> list[str]:
    """Fuses each submodule that computes `down_proj(silu(gate_proj(x)) * up_proj(x))`, and returns their names.

    The weights, dense or quantized, keep their values. An MLP is left alone if it has hooks or shared weights, or if
    its two layers differ in scheme or options.

    Args:
        model: any module. It changes in place.
    """
    fused = fuse_mlps(_checked(model))
    _in_transformers("mark", model)
    return fused


def load_pretrained(name_or_folder: str | os.PathLike[str], **options: Any) -> nn.Module:
    """Loads a transformers model from safetensors or GGUF, in eval mode, with its layers on the operator.

    Quantized weights stay packed: GGUF, GPTQ, AWQ, AutoRound, compressed-tensors, ModelOpt, FP8, MXFP4, bitsandbytes,
    and what `save_pretrained` wrote after `quantize_model`.

    Args:
        name_or_folder: a model on the Hub, a local folder, or a `.gguf` file in either.
        options: `gguf_file`, `subfolder`, `variant`, `revision`, `token`, `cache_dir` and `local_files_only` choose the
            files. The others, such as `dtype`, `device_map` and the config's own fields, are `from_pretrained`'s.
    """
    return from_hf("load_pretrained", "loader").load(name_or_folder, options)


def replay(model: nn.Module) -> Handle:
    """Makes repeated calls of a model on the CPU run without its Python, in place. `generate` needs no further option.

    The model gives what it would give without it, whatever is changed afterwards.

    Args:
        model: any module. A second call for the same one starts afresh.
    """
    devices = {x.device.type for x in (*_checked(model).parameters(), *model.buffers())} - {"cpu"}
    if devices:
        return Handle([], f"the model is on {', '.join(sorted(devices))}, and only the CPU's calls are replayed")
    hf = from_hf("replay", "replay") if f"{__package__}.hf" in sys.modules else None
    names, installed = {module: name for name, module in model.named_modules()}, []
    for module in dict.fromkeys([model, *(hf.entrances(model) if hf else ())]):
        if earlier := replacements_of(module):
            earlier.remove()
        installed.append(replacements := Replacements(module, names[module] or type(module).__name__))
        hf.install(replacements) if hf else replacements.put("forward", replacements.replayer)
    return Handle(installed)


def from_hf(user: str, module: str) -> Any:
    try:
        return importlib.import_module(f".hf.{module}", __package__)
    except (ImportError, AttributeError) as error:
        raise UnavailableError(f"{user} needs torch-layered-mm[transformers]: {error}") from error


def _checked(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise InvalidInputError(f"model is a {type(model).__name__}; expected an nn.Module")
    return model


def _inputs(calibration: Any, model: nn.Module, seed: int, progress: bool | None) -> Callable[[], list[Input]]:
    """What is given is checked now. The result samples what is missing."""
    if (inner := pretrained_of(model)) is not None and inner.can_generate():
        return from_hf("calibration", "sampling").sampler_of(calibration, inner, seed, progress)
    return inputs_of(calibration, model).copy


def _in_transformers(function: str, model: nn.Module) -> None:
    if f"{__package__}.hf" in sys.modules:  # which it is once transformers has a model
        getattr(from_hf(function, "quantizer"), function)(model)
