"""A GGUF file's metadata as a transformers config, by its architecture's row."""

from typing import Any

import transformers

from ....checkpoints.gguf.files import GgufFiles
from ....checkpoints.settings import Settings
from ....errors import InvalidInputError
from .architectures import COMMON_FIELDS, OPTIONAL_FIELDS, architecture_of
from .keys import Config, metadata_of
from .tokens import special_tokens, suppressed_tokens


def config_of(files: GgufFiles) -> Settings:
    metadata = metadata_of(files)
    metadata.choice("general.type", "model", default=None)
    row, keys = architecture_of(files)
    if row.model_type not in transformers.CONFIG_MAPPING:
        raise InvalidInputError(
            f"{metadata.where}.general.architecture is {row.name!r}, and transformers {transformers.__version__} has "
            f"no {row.model_type} model; expected a newer transformers"
        )
    if (blocks := keys.count("block_count")) > len(files.entries):  # before anything is made for each
        keys.shape(f"blk.{blocks - 1}.attn_norm.weight")
        raise keys.wrong("block_count", f"fewer than the {len(files.entries)} tensors")
    config: Config = {"model_type": row.model_type}
    for name, field in {**COMMON_FIELDS, **OPTIONAL_FIELDS, **row.fields}.items():
        if (value := field(keys) if callable(field) else field) is not None or name not in OPTIONAL_FIELDS:
            config[name] = value
    config |= special_tokens(metadata, config["vocab_size"])
    for step in row.steps:
        config |= step(keys, config)
    if "rope_theta" in config["rope_parameters"]:  # one base for all layers
        keys.only("rope.freq_base_swa", config["rope_parameters"]["rope_theta"])
    keys.refuse_the_rest(row.of_no_effect)
    return Settings(config, metadata.where)


def generation_of(files: GgufFiles, config: Any) -> Any:
    generation = transformers.GenerationConfig.from_model_config(config)
    if suppressed := suppressed_tokens(metadata_of(files), config.vocab_size):
        generation.suppress_tokens = suppressed
        generation._from_model_config = False  # or transformers would make it anew from the config
    return generation
