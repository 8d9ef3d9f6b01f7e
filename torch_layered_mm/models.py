"""The public functions on whole models. It imports `nn`, and `hf` only when a transformers model needs it."""

import importlib
import os
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from .call.strategy import Strategy
from .errors import InvalidInputError, UnavailableError
from .nn.convert import convert_model
from .nn.report import Report
from .nn.swiglu import fuse_mlps
from .nn.weights import Overrides
from .op.late import after_import
from .quant.scheme import Scheme

HF_MODELS = "transformers.modeling_utils"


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
        model: any module.
        scheme: None keeps the weights dense.
        filter: takes a layer's name and module. A layer for which it is false is not touched.
        overrides: schemes by glob patterns of layer names; the first match wins. A layer that is tied to an embedding
            stays dense unless its exact name is here.
        activation_scheme: the quantized layers also quantize their input, on every call.
        strategy: for every layer that is converted, such as `auto:precision=int8`. None leaves a `Linear` its own.
        search: as in `quantize`.
        progress: shows a bar; by default only in a terminal or a notebook.
    """
    return convert_model(
        _checked(model), scheme, filter, overrides, activation_scheme, strategy, search, progress, _make_savable
    )


def fuse_swiglu(model: nn.Module) -> list[str]:
    """Fuses each submodule that computes `down_proj(silu(gate_proj(x)) * up_proj(x))`, and returns their names.

    The weights, dense or quantized, keep their values. An MLP is left alone if it has hooks or shared weights, or if
    its two layers differ in scheme or options.

    Args:
        model: any module. It changes in place.
    """
    return fuse_mlps(_checked(model), _make_savable)


def load_pretrained(name_or_folder: str | os.PathLike[str], **options: Any) -> nn.Module:
    """Loads a transformers model from safetensors, in eval mode, with every linear layer a `Linear`.

    Quantized weights stay packed: GPTQ, AWQ, compressed-tensors, ModelOpt NVFP4, FP8, bitsandbytes NF4, and what
    `save_pretrained` wrote after `quantize_model`.

    Args:
        name_or_folder: a model on the Hub, or a local folder.
        options: `subfolder`, `variant`, `revision`, `token`, `cache_dir` and `local_files_only` choose the files.
            The others, such as `dtype`, `device_map` and the config's own fields, are `from_pretrained`'s.
    """
    try:
        from .hf.loader import load
    except ImportError as error:
        raise UnavailableError(f"load_pretrained needs torch-layered-mm[transformers]: {error}") from error
    return load(name_or_folder, options)


def _checked(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise InvalidInputError(f"model is a {type(model).__name__}; expected an nn.Module")
    return model


def _make_savable(model: nn.Module) -> None:
    if f"{__package__}.hf" in sys.modules:  # which it is once transformers has a model
        from .hf.quantizer import attach_quantizers, models_around

        for changed in (*models_around(model), model):
            attach_quantizers(changed)


def _register_quantizer() -> None:
    """So that `from_pretrained` knows our checkpoints. Before version 5 it has no way to."""
    if int(sys.modules["transformers"].__version__.split(".")[0]) >= 5:
        importlib.import_module(".hf", __package__)


after_import(HF_MODELS, _register_quantizer)
