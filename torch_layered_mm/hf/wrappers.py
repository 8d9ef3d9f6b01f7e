"""Every method of transformers that this package wraps. Each passes a model without our layers straight on."""

import functools
from typing import Any

from transformers import PreTrainedModel

from ..errors import InvalidInputError
from ..tensor.subclass import QuantizedTensor
from .installing import install
from .quantizer import LayeredQuantizer, mark


@functools.wraps(save_as_it_is := PreTrainedModel.save_pretrained)
def save_pretrained(model: Any, *args: Any, **kwargs: Any) -> Any:
    mark(model)  # a module doesn't know its parents, so only now can a model tell whether a part was converted
    return save_as_it_is(model, *args, **kwargs)


@functools.wraps(_footprint := PreTrainedModel.get_memory_footprint)
def get_memory_footprint(model: Any, *args: Any, **kwargs: Any) -> int:
    # It multiplies each weight's size by its element's, and has no hook for one that stores less.
    packed = (weight for weight in model.parameters() if isinstance(weight, QuantizedTensor))
    return _footprint(model, *args, **kwargs) - sum(x.numel() * x.itemsize - x.nbytes for x in packed)


@functools.wraps(_load := PreTrainedModel._load_pretrained_model)
def load_pretrained_model(model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, **kwargs: Any) -> Any:
    # A quantizer has no hook to read tensors itself.
    quantizer = load_config.hf_quantizer
    if not isinstance(quantizer, LayeredQuantizer) or (reading := quantizer.reading) is None:
        return _load(model, state_dict, checkpoint_files, load_config, **kwargs)
    if load_config.device_mesh is not None:
        raise InvalidInputError("tp_plan is given for a quantized checkpoint; expected none. Shard the loaded model")
    return install(model, reading, lambda rest: _load(model, rest, None, load_config, **kwargs), load_config.device_map)


PreTrainedModel.save_pretrained = save_pretrained  # type: ignore[method-assign, assignment]
PreTrainedModel.get_memory_footprint = get_memory_footprint  # type: ignore[method-assign, assignment]
PreTrainedModel._load_pretrained_model = staticmethod(load_pretrained_model)  # type: ignore[method-assign, assignment]
