"""`load_pretrained`: a Hugging Face model on the operator, from a dense or a quantized checkpoint."""

import os
from typing import Any

from torch import nn

from ..errors import InvalidInputError, UnavailableError
from ..nn import quantize_model
from . import native
from .files import Repository, TensorFiles
from .layers import QuantizedLayers, find_layers
from .methods import Settings, read_method

_HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only")


def load_pretrained(name_or_folder: str | os.PathLike[str], **options: Any) -> nn.Module:
    """Loads a transformers model from safetensors, in eval mode, with every linear layer a `Linear`.

    Quantized weights stay packed: GPTQ, AWQ, compressed-tensors, ModelOpt NVFP4, FP8, bitsandbytes NF4, and what
    `save_pretrained` wrote after `quantize_model`. `revision`, `token`, `cache_dir` and `local_files_only` go to the
    Hub, and other options, such as `dtype` and `device_map`, to `from_pretrained`.
    """
    try:
        import transformers

        from .. import hf
    except ImportError as error:
        raise UnavailableError(f"load_pretrained needs torch-layered-mm[transformers]: {error}") from error
    if "quantization_config" in options:
        raise InvalidInputError("quantization_config is given; expected none. Call quantize_model on the result")
    repository = Repository(name_or_folder, **{key: options.pop(key) for key in _HUB_OPTIONS if key in options})
    values = repository.json("config.json")
    if values is None:
        raise InvalidInputError(f"{repository.name} has no config.json; expected a transformers checkpoint")
    where = os.path.join(repository.name, "config.json")
    quantization = values.pop("quantization_config", None)
    if isinstance(values.get("text_config"), dict):  # some multimodal models keep it there
        quantization = values["text_config"].pop("quantization_config", None) or quantization
    model_class, config = _architecture(transformers, values, where)
    files = repository.tensors()
    source = _source(repository, files, quantization, f"{where}: quantization_config")

    generation = repository.json("generation_config.json")
    if generation is not None and model_class.can_generate():
        options.setdefault("generation_config", transformers.GenerationConfig.from_dict(generation))
    elif model_class.can_generate():
        options.setdefault("generation_config", transformers.GenerationConfig.from_model_config(config))
    if source is not None:
        options["quantization_config"] = hf.LayeredConfig.for_source(*source)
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
            f"{files.where([name])}: tensor {name} has shape {tuple(given)}; {where} expects {tuple(expected)}"
        )
    for name in sorted(info["missing_keys"]):
        raise InvalidInputError(f"{files.where()}: tensor {name} is missing; {where} expects it")
    model.name_or_path = model.config.name_or_path = repository.name
    quantize_model(model, None)
    return model


def _architecture(transformers: Any, values: dict[str, Any], where: str) -> tuple[Any, Any]:
    settings = Settings(values, f"{where}: config")
    known = transformers.CONFIG_MAPPING
    kind = settings.get("model_type", lambda kind: isinstance(kind, str) and kind in known, "one that transformers has")
    try:
        config = known[kind].from_dict(values)
    except Exception as error:  # each config class validates in its own way
        raise InvalidInputError(f"{where} is not a valid {kind} config: {error}") from error
    named = [getattr(transformers, name, None) for name in settings.names("architectures")]
    for candidate in (*named, transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)):
        if isinstance(candidate, type) and issubclass(candidate, transformers.PreTrainedModel):
            return candidate, config
    raise InvalidInputError(f"{where} has architectures {values.get('architectures')}; expected a transformers class")


def _source(
    repository: Repository, files: TensorFiles, config: Any, where: str
) -> tuple[QuantizedLayers, native.Table | None] | None:
    if config is None:
        layers = find_layers(files)
        if not layers:
            return None
        config, where = _separate_config(repository)
        if config is None:
            name = next(iter(next(iter(layers.values())).values()))
            raise InvalidInputError(f"{files.where([name])}: tensor {name} is quantized, but no config says how")
    settings = Settings(config, where)
    if settings.values.get("quant_method") != native.METHOD:
        source = QuantizedLayers(files, read_method(config, where))
        if not source.tensors:
            raise InvalidInputError(f"{where} is set, but no tensor in {files.where()} is quantized; expected some")
        return source, None
    settings.choice("format_version", native.FORMAT_VERSION)
    table = native.read_table(files)
    return QuantizedLayers(files, table.method), table


def _separate_config(repository: Repository) -> tuple[dict[str, Any] | None, str]:
    """Before transformers had `quantization_config`, producers wrote files of their own."""
    if (config := repository.json("quantize_config.json")) is not None:
        return {"quant_method": "gptq", **config}, os.path.join(repository.name, "quantize_config.json")
    where = os.path.join(repository.name, "hf_quant_config.json")
    if (config := repository.json("hf_quant_config.json")) is not None:
        return {"quant_method": "modelopt", **Settings(config, where).child("quantization").values}, where
    return None, where
