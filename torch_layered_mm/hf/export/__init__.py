"""Saves a quantized model as compressed-tensors, for vLLM, SGLang and transformers."""

import copy
import os
import warnings
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from ...checkpoints.formats.compressed_tensors.writing import input_activations, write
from ...errors import InvalidInputError
from ...nn.libraries import adapters_of
from ...nn.swiglu import SwiGLU, unfused_mlp
from ...quant.scheme import Scheme
from ...tensor import quantize
from ...tensor.subclass import parts_of
from ...torch_private import with_children
from .config import quantization_config
from .engines import check_fused, lacks
from .names import saving_rules, spellings
from .tensors import contents_of


def export(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    if not isinstance(model, PreTrainedModel) or adapters_of(model):
        raise InvalidInputError(
            f"model is a {type(model).__name__}; expected a transformers model with its adapters merged"
        )
    if not isinstance(folder, str | os.PathLike) or os.path.isfile(folder):
        raise InvalidInputError(f"folder is {folder!r}; expected the path of a folder")
    plain: Any = copy.copy(_unfused(model))
    plain._weight_conversions = saving_rules(plain)
    contents = contents_of(plain)
    check_fused(contents)
    # An engine wraps a model that doesn't generate, such as one for embeddings, in a module of its own.
    root = None if model.can_generate() else f"{model.base_model_prefix}."
    config = quantization_config(contents, spellings(plain, contents), root)
    if cache := getattr(model, "kv_cache_scheme", None):
        config["kv_cache_scheme"] = cache
    for message in lacks(contents):
        warnings.warn(message, stacklevel=3)
    plain.config = copy.deepcopy(plain.config)
    plain.config.quantization_config = config
    vars(plain).pop("hf_quantizer", None)
    plain.save_pretrained(folder, state_dict=contents.tensors)


def check_schemes(scheme: Scheme, activation_scheme: str | None) -> None:
    """Refuses what no model could be written in, before one is loaded."""
    rows, columns = (size if size > 1 else 8 for size in scheme.block[-2:])
    sample = parts_of(quantize(torch.empty(8 * rows, 8 * columns, device="meta"), scheme))
    try:
        write(sample.with_tensors(global_scale=None, zero=None), input_activations(activation_scheme))
    except InvalidInputError as error:
        raise InvalidInputError(f"a layer can't be written as compressed-tensors: {error}") from None


def _unfused(module: nn.Module) -> nn.Module:
    """With gate and up apart again. Only what holds a fused MLP is copied, as a parametrized module can't be."""
    if isinstance(module, SwiGLU):
        return unfused_mlp(module)
    if not any(isinstance(inner, SwiGLU) for inner in module.modules()):
        return module
    children = module.named_modules(remove_duplicate=False)
    return with_children(module, {name: _unfused(child) for name, child in children if name and "." not in name})
