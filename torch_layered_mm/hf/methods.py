"""What three methods of transformers' models do for ours. Each takes the original method first."""

import contextlib
import inspect
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from transformers import GenerationConfig
from transformers.utils import GENERATION_CONFIG_NAME

from ..checkpoints.folders import replacing
from ..errors import InvalidInputError
from ..nn.linear import Linear
from ..tensor.subclass import QuantizedTensor
from .installing import install
from .quantizer import LayeredQuantizer, mark
from .saving import needs_our_format


def save_pretrained(save: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    mark(model)  # a module doesn't know its parents, so only now can a model tell whether a part was converted
    if not any(isinstance(module, Linear) for module in model.modules()) and not needs_our_format(model):
        return save(model, *args, **kwargs)
    call = inspect.signature(save).bind(model, *args, **kwargs)
    if not call.arguments.get("is_main_process", True):
        return save(model, *args, **kwargs)
    folder = call.arguments["save_directory"]
    if call.arguments.get("push_to_hub"):
        call.arguments.setdefault("kwargs", {}).setdefault("repo_id", os.path.basename(os.path.abspath(folder)))
    with replacing(folder) as draft, _keeping_generation_config(model, draft):
        call.arguments["save_directory"] = str(draft)
        return save(*call.args, **call.kwargs)


@contextlib.contextmanager
def _keeping_generation_config(model: Any, folder: Path) -> Iterator[None]:
    """transformers loads some that it refuses to save, such as one with a temperature and no `do_sample`."""
    config = getattr(model, "generation_config", None)
    try:
        config and config.validate(strict=True)
    except ValueError:
        model.generation_config = GenerationConfig()
    try:
        yield
    finally:
        if config is not None and model.generation_config is not config:
            model.generation_config = config
            if (folder / GENERATION_CONFIG_NAME).exists():
                config.to_json_file(folder / GENERATION_CONFIG_NAME, use_diff=True)


def get_memory_footprint(footprint: Callable[..., int], model: Any, *args: Any, **kwargs: Any) -> int:
    """It multiplies each weight's size by its element's, and has no hook for one that stores less."""
    packed = (weight for weight in model.parameters() if isinstance(weight, QuantizedTensor))
    return footprint(model, *args, **kwargs) - sum(x.numel() * x.itemsize - x.nbytes for x in packed)


def load_pretrained_model(
    load: Callable[..., Any], model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, **kwargs: Any
) -> Any:
    """A quantizer has no hook to read tensors itself, nor to raise an error."""
    quantizer = load_config.hf_quantizer
    if isinstance(quantizer, LayeredQuantizer) and quantizer.reading is not None:
        if load_config.device_mesh is not None:
            raise InvalidInputError(
                "tp_plan is given for a quantized checkpoint; expected none. Shard the loaded model"
            )
        return install(
            model,
            quantizer.reading,
            lambda rest: load(model, rest, None, load_config, **kwargs),
            load_config.device_map,
        )
    result = load(model, state_dict, checkpoint_files, load_config, **kwargs)
    if isinstance(quantizer, LayeredQuantizer) and quantizer.error is not None:
        raise quantizer.error
    return result
