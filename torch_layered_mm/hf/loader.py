"""Opens a dense or a quantized checkpoint as a transformers model on the operator."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

import transformers
from torch import nn

from ..checkpoints.files import TensorFiles
from ..checkpoints.formats import PRODUCERS, layered_mm, read_method
from ..checkpoints.formats.layered_mm import Table
from ..checkpoints.layers import QuantizedLayers, find_layers
from ..checkpoints.settings import Settings
from ..errors import InvalidInputError
from ..nn.convert import convert_model
from .quantizer import LayeredConfig, attach_quantizer
from .repository import OPTIONS, Repository


def load(name_or_folder: str | os.PathLike[str], options: dict[str, Any]) -> nn.Module:
    if "quantization_config" in options:
        raise InvalidInputError("quantization_config is given; expected none. Call quantize_model on the result")
    repository = Repository(name_or_folder, **{key: options.pop(key) for key in OPTIONS if key in options})
    settings = repository.settings("config.json", required=True)
    if settings is None:
        raise InvalidInputError(f"{repository.name} has no config.json; expected a transformers checkpoint")
    quantization = _take_quantization(settings)
    model_class, config = _architecture(settings)
    files = repository.tensors()
    source = _source(repository, files, quantization)

    if model_class.can_generate():
        own, generation = repository.settings("generation_config.json"), transformers.GenerationConfig
        options.setdefault(
            "generation_config", generation.from_dict(own.values) if own else generation.from_model_config(config)
        )
    if source is not None:
        options["quantization_config"] = LayeredConfig.for_source(*source)
    model, info = model_class.from_pretrained(
        None,
        config=config,
        state_dict=files.read(files.entries if source is None else source[0].dense_names()),
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # they are refused below, by name
        **options,
    )
    for name, given, expected in sorted(info["mismatched_keys"]):
        raise InvalidInputError(
            f"{files.where([name])}: tensor {name} has shape {tuple(given)}; {settings.where} expects {tuple(expected)}"
        )
    for name in sorted(info["missing_keys"]):
        raise InvalidInputError(f"{files.where()}: tensor {name} is missing; {settings.where} expects it")
    model.name_or_path = model.config.name_or_path = repository.name
    convert_model(model, None, on_change=attach_quantizer)
    return model


def _take_quantization(settings: Settings) -> Settings | None:
    """Removes it from the config, or transformers would ask for its producer's package."""
    values = settings.values.pop("quantization_config", None)
    if isinstance(text_config := settings.values.get("text_config"), dict):  # some multimodal models keep it there
        values = text_config.pop("quantization_config", None) or values
    return None if values is None else Settings(values, f"{settings.where}.quantization_config")


def _architecture(settings: Settings) -> tuple[Any, Any]:
    known = transformers.CONFIG_MAPPING
    kind = settings.get("model_type", lambda kind: isinstance(kind, str) and kind in known, "one that transformers has")
    with tempfile.TemporaryDirectory() as folder:  # `AutoConfig` reads only files
        Path(folder, "config.json").write_text(json.dumps(settings.values))
        try:
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # each config class validates in its own way
            raise InvalidInputError(f"{settings.where} is not valid for {kind}: {error}") from error
    names = settings.names("architectures")
    named = [getattr(transformers, name, None) for name in names]
    for candidate in (*named, transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)):
        if isinstance(candidate, type) and issubclass(candidate, transformers.PreTrainedModel):
            return candidate, config
    raise InvalidInputError(f"{settings.where}.architectures is {names}; expected a transformers class")


def _source(
    repository: Repository, files: TensorFiles, settings: Settings | None
) -> tuple[QuantizedLayers, Table | None] | None:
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
        return QuantizedLayers(files, table.method), table
    method = read_method(settings)
    if not layers:
        raise InvalidInputError(
            f"{settings.where} is set, but no tensor in {files.where()} is quantized; expected some"
        )
    return QuantizedLayers(files, method), None


def _side_config(repository: Repository) -> Settings | None:
    for producer in PRODUCERS.values():
        if producer.side_file and (settings := repository.settings(producer.side_file)):
            settings = settings.child(producer.side_key) if producer.side_key else settings
            return Settings({"quant_method": producer.name, **settings.values}, settings.where)
    return None
