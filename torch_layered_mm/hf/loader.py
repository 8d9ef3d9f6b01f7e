"""Opens a dense or a quantized checkpoint as a transformers model on the operator."""

import contextlib
import functools
import json
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from ..checkpoints.files import TensorFiles
from ..checkpoints.formats import PRODUCERS, layered_mm, read_method
from ..checkpoints.layers import QuantizedLayers, find_layers
from ..checkpoints.settings import Settings
from ..errors import InvalidInputError
from ..nn.convert import convert_model
from .experts import keeping_a_choice
from .foreign import Foreign
from .gguf import Gguf
from .gguf_config import config_of
from .placement import is_in_a_head
from .quantizer import LayeredConfig, attach_quantizers
from .repository import OPTIONS, Repository
from .source import LayerSource, Lazy, Source

# Options of `from_pretrained` that would put something else in the checkpoint's place.
_REFUSED = {
    "quantization_config": "Call quantize_model on the result",
    "state_dict": "The weights come from the files",
    "config": "Give its fields as options",
    "adapter_kwargs": "Call load_adapter on the result",
}
_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_LOADING = {
    "dtype", "torch_dtype", "device_map", "max_memory", "offload_folder", "offload_buffers", "low_cpu_mem_usage",
    "attn_implementation", "experts_implementation", "generation_config", "key_mapping", "use_safetensors",
    "weights_only", "output_loading_info", "ignore_mismatched_sizes", "use_kernels", "kernel_config", "tp_plan",
    "tp_size", "device_mesh", "distributed_config", "disable_mmap", "tqdm_class",
}  # fmt: skip


def load(name_or_folder: str | os.PathLike[str], options: dict[str, Any], recipe: LayeredConfig | None = None) -> Any:
    """`recipe` quantizes a dense checkpoint's weights as they are read."""
    for option in _REFUSED.keys() & {key for key, value in options.items() if value is not None}:
        raise InvalidInputError(f"{option} is given; expected none. {_REFUSED[option]}")
    options = {key: value for key, value in options.items() if key not in _REFUSED}
    repository = Repository(name_or_folder, **{key: options.pop(key) for key in OPTIONS if key in options})
    gguf = repository.gguf() if repository.gguf_file else None
    settings = config_of(gguf) if gguf else repository.settings("config.json", required=True)
    if settings is None:
        raise InvalidInputError(
            f"{repository.name} has no config.json; expected a transformers checkpoint, or gguf_file="
        )
    if options.pop("trust_remote_code", False) and "auto_map" in settings.values:
        raise InvalidInputError(
            "trust_remote_code is set for a model with code of its own; expected transformers' code"
        )
    quantization = _take_quantization(settings)
    model_class, config, options = _architecture(settings, options)
    files = None if gguf or options.get("use_safetensors") is False else repository.tensors()
    packed = LayeredConfig._reading(Gguf(gguf)) if gguf else _packed(repository, files, quantization)
    source = None if packed is None else packed._source
    if source is not None or recipe is not None:  # transformers would look at a tensor, and these are not read yet
        options["dtype"] = _dtype(options, config, files)

    if model_class.can_generate():
        own, generation = None if gguf else repository.settings("generation_config.json"), transformers.GenerationConfig
        options.setdefault(
            "generation_config", generation.from_dict(own.values) if own else generation.from_model_config(config)
        )
    wants_info, allows_mismatch = (
        options.pop("output_loading_info", False),
        options.pop("ignore_mismatched_sizes", False),
    )
    options |= {
        "config": config,
        "output_loading_info": True,
        "ignore_mismatched_sizes": True,
    }  # refused below, by name
    if source is not None or recipe is not None:
        options["quantization_config"] = recipe if packed is None else packed
    with _naming_unknown_values(settings):
        if source is not None:
            model, info = model_class.from_pretrained(None, state_dict=source.state_dict, **options)
        elif files is not None:
            state = (
                files.read(files.entries)
                if recipe is None
                else {name: Lazy(functools.partial(_copy, files, name)) for name in files.entries}
            )
            model, info = model_class.from_pretrained(None, state_dict=state, **options)
        else:
            model, info = model_class.from_pretrained(repository.name, **repository.options, **options)
    where = source.where if source else files.where if files else lambda names=(): repository.name
    for name, given, expected in () if allows_mismatch else sorted(info["mismatched_keys"]):
        raise InvalidInputError(
            f"{where([name])}: tensor {name} has shape {tuple(given)}; {settings.where} expects {tuple(expected)}"
        )
    for name in sorted(info["missing_keys"]):
        raise InvalidInputError(f"{where()}: tensor {name} is missing; {settings.where} expects it")
    _account_for(sorted(info["unexpected_keys"]), model, source, where)
    model.name_or_path = model.config.name_or_path = repository.name
    with keeping_a_choice(model):
        convert_model(model, None, on_change=attach_quantizers)
    if options.get("experts_implementation") is not None:
        model.set_experts_implementation(options["experts_implementation"])
    if files is not None and (adapter := repository.find("adapter_config.json")):
        model.load_adapter(str(adapter.parent))
    return (model, info) if wants_info else model


@contextlib.contextmanager
def _naming_unknown_values(settings: Settings) -> Iterator[None]:
    """transformers looks up a name such as `hidden_act` only as it builds the model."""
    try:
        yield
    except KeyError as error:
        for field in (field for field, value in settings.values.items() if (value,) == error.args):
            raise InvalidInputError(
                f"{settings.where}.{field} is {error}; expected one that transformers has"
            ) from error
        raise


def _dtype(options: dict[str, Any], config: Any, files: TensorFiles | None) -> Any:
    asked = options.pop("dtype", None) or options.pop("torch_dtype", None) or "auto"
    stored = (_DTYPES[entry.dtype] for entry in (files.entries.values() if files else ()) if entry.dtype in _DTYPES)
    return config.dtype or next(stored, torch.float32) if asked == "auto" else asked


def _copy(files: TensorFiles, name: str) -> torch.Tensor:
    """A mapped tensor would keep its file in memory."""
    return files.read([name])[name].clone()


def _account_for(leftovers: list[str], model: nn.Module, source: Source | None, where: Callable[..., str]) -> None:
    """Only a dense checkpoint's spare heads may be left, such as those that BERT was trained with."""
    modules = dict(model.named_modules())
    for name in leftovers:
        owner = name.rpartition(".")[0]
        if isinstance(source, LayerSource) and owner in source.layers.tensors:
            raise source.no_layer(owner)
        if isinstance(source, Foreign) or not is_in_a_head(name) or owner in modules:
            raise InvalidInputError(
                f"{where([name])}: tensor {name} has no place in {type(model).__name__}; expected none"
            )
    if leftovers:
        warnings.warn(f"{type(model).__name__} has no use for {', '.join(leftovers)}", stacklevel=4)


def _take_quantization(settings: Settings) -> Settings | None:
    """Removes it from the config, or transformers would ask for its producer's package."""
    values = settings.values.pop("quantization_config", None)
    if isinstance(text_config := settings.values.get("text_config"), dict):  # some multimodal models keep it there
        values = text_config.pop("quantization_config", None) or values
    return None if values is None else Settings(values, f"{settings.where}.quantization_config")


def _architecture(settings: Settings, options: dict[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
    """The model's class, its config, and the options that are not the config's."""
    known = transformers.CONFIG_MAPPING
    kind = settings.get("model_type", lambda kind: isinstance(kind, str) and kind in known, "one that transformers has")
    fields = {key: value for key, value in options.items() if key not in _LOADING}
    with tempfile.TemporaryDirectory() as folder:  # `AutoConfig` reads only files
        Path(folder, "config.json").write_text(json.dumps(settings.values))
        try:
            config, rest = transformers.AutoConfig.from_pretrained(
                folder, trust_remote_code=False, return_unused_kwargs=True, **fields
            )
        except Exception as error:  # each config class validates in its own way
            raise InvalidInputError(f"{settings.where} is not valid for {kind}: {error}") from error
    for option in fields.keys() & rest.keys():
        raise InvalidInputError(
            f"{option} is given; expected an option of from_pretrained, or a field of {kind}'s config"
        )
    names = settings.names("architectures")
    named = [getattr(transformers, name, None) for name in names]
    for candidate in (*named, transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)):
        if isinstance(candidate, type) and issubclass(candidate, transformers.PreTrainedModel):
            return candidate, config, {key: value for key, value in options.items() if key in _LOADING}
    raise InvalidInputError(f"{settings.where}.architectures is {names}; expected a transformers class")


def _packed(repository: Repository, files: TensorFiles | None, settings: Settings | None) -> LayeredConfig | None:
    if files is None:
        if settings is not None:
            raise InvalidInputError(
                f"{repository.name} is quantized, in PyTorch's format; expected weights in safetensors"
            )
        return None
    layers = find_layers(files)
    if settings is None and not layers:
        return None
    if (settings := settings or _side_config(repository)) is None:
        first_layer, *_ = layers.values()
        name, *_ = first_layer.values()
        raise InvalidInputError(f"{files.where([name])}: tensor {name} is quantized, but no config says how")
    if settings.values.get("quant_method") == layered_mm.METHOD:
        settings.choice("format_version", layered_mm.FORMAT_VERSION)
        table = layered_mm.read_table(files)
        return LayeredConfig.for_source(QuantizedLayers(files, table.method), table)
    method = read_method(settings)
    if not layers:
        warnings.warn(f"{settings.where} is set, but every weight is dense, and is loaded so", stacklevel=4)
    return LayeredConfig.for_source(QuantizedLayers(files, method), None)


def _side_config(repository: Repository) -> Settings | None:
    for producer in PRODUCERS.values():
        if producer.side_file and (settings := repository.settings(producer.side_file)):
            settings = settings.child(producer.side_key) if producer.side_key else settings
            return Settings({"quant_method": producer.name, **settings.values}, settings.where)
    return None
