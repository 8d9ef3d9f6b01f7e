"""Opens a dense or a quantized checkpoint as a transformers model on the operator."""

import contextlib
import functools
import json
import os
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from ..checkpoints.files import Files
from ..checkpoints.folders import WEIGHTS_KEY
from ..checkpoints.formats import PRODUCERS, layered_mm, read_method
from ..checkpoints.layers import QuantizedLayers, find_layers
from ..checkpoints.settings import Settings
from ..errors import InvalidInputError
from ..nn.convert import convert_model
from ..nn.libraries import is_conv1d
from ..nn.weights import select
from ..tensor import QuantizedTensor
from .experts import keeping_a_choice
from .installing import check_complete
from .quantizer import READER, LayeredConfig, mark
from .readers.gguf.config import config_of, generation_of
from .readers.gguf.weights import read as read_gguf
from .readers.layered_mm import read as read_layered_mm
from .readers.producers import read as read_producers
from .readers.reading import lazy
from .repository import OPTIONS, Repository

# Options of `from_pretrained` that would put something else in the checkpoint's place.
_REFUSED = {
    "quantization_config": "Call quantize_model on the result",
    "state_dict": "The weights come from the files",
    "config": "Give its fields as options",
    "adapter_kwargs": "Call load_adapter on the result",
}
_ADAPTER, _ACCESS = "adapter_config.json", ("token", "cache_dir", "local_files_only", "proxies")
_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_LOADING = {
    "dtype", "torch_dtype", "device_map", "max_memory", "offload_folder", "offload_buffers", "low_cpu_mem_usage",
    "attn_implementation", "experts_implementation", "generation_config", "key_mapping", "use_safetensors",
    "weights_only", "output_loading_info", "ignore_mismatched_sizes", "use_kernels", "kernel_config", "tp_plan",
    "tp_size", "device_mesh", "distributed_config", "disable_mmap", "tqdm_class",
}  # fmt: skip


def load(name_or_folder: str | os.PathLike[str], options: dict[str, Any], recipe: LayeredConfig | None = None) -> Any:
    """`recipe` quantizes a dense checkpoint's weights as they are read."""
    if option := next((key for key in _REFUSED if options.get(key) is not None), None):
        raise InvalidInputError(f"{option} is given; expected none. {_REFUSED[option]}")
    options = {key: value for key, value in options.items() if key not in _REFUSED}
    repository = Repository(name_or_folder, **{key: options.pop(key) for key in OPTIONS if key in options})
    if not repository.gguf_file and not repository.find("config.json") and (adapter := repository.settings(_ADAPTER)):
        base = adapter.get("base_model_name_or_path", lambda name: isinstance(name, str) and bool(name), "a model")
        loaded = load(
            base, options | {key: repository.options.get(key) for key in _ACCESS if key in repository.options}, recipe
        )
        _load_adapter(loaded[0] if isinstance(loaded, tuple) else loaded, repository)
        return loaded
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
    quantization, named = (
        _take_quantization(settings),
        settings.get(WEIGHTS_KEY, lambda x: isinstance(x, str), "a file", None),
    )
    settings.values.pop(WEIGHTS_KEY, None)
    model_class, config, options = _architecture(settings, options)
    files = gguf or (None if options.get("use_safetensors") is False else repository.tensors(named))
    reader = functools.partial(read_gguf, gguf) if gguf else _reader(repository, files, quantization)
    if files is not None:  # transformers would look at a tensor, and these are not read yet
        options["dtype"] = _dtype(options, config, None if gguf else files)

    if model_class.can_generate():
        options.setdefault(
            "generation_config", generation_of(gguf, config) if gguf else _generation(repository, config)
        )
    wants_info, allows_mismatch = (
        options.pop(key, False) for key in ("output_loading_info", "ignore_mismatched_sizes")
    )
    options |= {
        "config": config,
        "output_loading_info": True,
        "ignore_mismatched_sizes": True,
    }  # refused below, by name
    options["quantization_config"] = LayeredConfig() if reader else recipe
    options |= repository.options if files is None else {"state_dict": lazy(files, files.entries)}
    token = READER.set(reader)
    try:
        with _naming_unknown_values(settings):
            model, info = model_class.from_pretrained(None if files else repository.name, **options)
    finally:
        READER.reset(token)
    where = files.where if files else lambda names=(): repository.name
    foreign = reader.args[0] if reader and reader.func is read_producers else None
    check_complete(model, info | {"mismatched_keys": ()} if allows_mismatch else info, where, foreign)
    model.name_or_path = model.config.name_or_path = repository.name
    with keeping_a_choice(model):
        convert_model(model, select(model, None, None, _is_stored_alike))
    mark(model)
    if options.get("experts_implementation") is not None:
        model.set_experts_implementation(options["experts_implementation"])
    if files is not None and not gguf:
        _load_adapter(model, repository)
    return (model, info) if wants_info else model


def _generation(repository: Repository, config: Any) -> Any:
    own, generation = repository.settings("generation_config.json"), transformers.GenerationConfig
    return generation.from_dict(own.values) if own else generation.from_model_config(config)


def _load_adapter(model: Any, repository: Repository) -> None:
    if config := repository.find(_ADAPTER):
        repository.find("adapter_model.safetensors")  # from the Hub, it comes to lie beside the config
        try:
            model.load_adapter(str(config.parent))
        except (KeyError, TypeError, ValueError) as error:
            raise InvalidInputError(
                f"{config}: PEFT can't load this adapter ({error!r}); expected one that it saved"
            ) from error


@contextlib.contextmanager
def _naming_unknown_values(settings: Settings) -> Iterator[None]:
    """transformers looks up a name such as `hidden_act` only as it builds the model."""
    try:
        yield
    except KeyError as error:
        if field := next((field for field, value in settings.values.items() if (value,) == error.args), None):
            raise InvalidInputError(
                f"{settings.where}.{field} is {error}; expected one that transformers has"
            ) from error
        raise


def _dtype(options: dict[str, Any], config: Any, files: Files | None) -> Any:
    asked = options.pop("dtype", None) or options.pop("torch_dtype", None) or "auto"
    stored = (_DTYPES[entry.dtype] for entry in (files.entries.values() if files else ()) if entry.dtype in _DTYPES)
    return config.dtype or next(stored, torch.float32) if asked == "auto" else asked


def _is_stored_alike(name: str, layer: Any) -> bool:
    """A dense `Conv1D` stays one, since a `Linear` would store its weight transposed."""
    return not is_conv1d(layer) or isinstance(layer.weight, QuantizedTensor)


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
    if option := min(fields.keys() & rest.keys(), default=None):
        raise InvalidInputError(
            f"{option} is given; expected an option of from_pretrained, or a field of {kind}'s config"
        )
    names = settings.names("architectures")
    named = [getattr(transformers, name, None) for name in names]
    for candidate in (*named, transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)):
        if isinstance(candidate, type) and issubclass(candidate, transformers.PreTrainedModel):
            return candidate, config, {key: value for key, value in options.items() if key in _LOADING}
    raise InvalidInputError(f"{settings.where}.architectures is {names}; expected a transformers class")


def _reader(repository: Repository, files: Files | None, settings: Settings | None) -> Any:
    """None for a dense checkpoint, all of which transformers can place."""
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
        return functools.partial(read_layered_mm, files)
    method = read_method(settings)
    if not layers:
        warnings.warn(f"{settings.where} is set, but every weight is dense, and is loaded so", stacklevel=4)
    return functools.partial(read_producers, QuantizedLayers(files, method))


def _side_config(repository: Repository) -> Settings | None:
    for producer in PRODUCERS.values():
        if producer.side_file and (settings := repository.settings(producer.side_file)):
            settings = settings.child(producer.side_key) if producer.side_key else settings
            return Settings({"quant_method": producer.name, **settings.values}, settings.where)
    return None
