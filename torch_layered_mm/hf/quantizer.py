"""The transformers quantizer and its config."""

import functools
import gc
import json
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..call.strategy import Strategy
from ..checkpoints.files import TensorFiles
from ..checkpoints.formats import layered_mm
from ..checkpoints.layers import QuantizedLayers
from ..errors import InvalidInputError
from ..nn import experts
from ..nn.convert import convert_model
from ..nn.linear import Linear, as_parameter, checked_options
from ..nn.names import Overrides, checked_names, checked_overrides
from ..nn.restore import restore_model
from ..nn.weights import is_transposed, select
from ..quant.scheme import Scheme
from ..tensor.quantization import quantize_weight
from ..tensor.subclass import QuantizedTensor
from .experts import keeping_a_choice
from .foreign import Foreign
from .placement import Placement
from .repository import has_all_shards
from .saving import flatten
from .source import Source


@register_quantization_config(layered_mm.METHOD)
class LayeredConfig(QuantizationConfigMixin):
    """For `from_pretrained(..., quantization_config=...)`.

    Args:
        scheme, overrides, modules_to_not_convert, activation_scheme, strategy, search: as in `quantize_model`.
        quant_method, format_version: what a saved config holds. Leave them out.
    """

    _source: Source | None = None
    # Saved only if they are given, so that the config stays one that 0.1.0 opens.
    strategy: str | None = None
    modules_to_not_convert: Sequence[str] = ()

    def __init__(
        self,
        scheme: Scheme | str | None = None,
        *,
        overrides: Overrides | None = None,
        modules_to_not_convert: Sequence[str] | None = None,
        activation_scheme: Scheme | str | None = None,
        strategy: Strategy | str | None = None,
        search: bool = False,
        quant_method: str = layered_mm.METHOD,
        format_version: int = layered_mm.FORMAT_VERSION,
    ) -> None:
        if (quant_method, format_version) != (layered_mm.METHOD, layered_mm.FORMAT_VERSION):
            raise InvalidInputError(
                f"quantization_config is {quant_method} with format_version {format_version!r}; expected "
                f"{layered_mm.METHOD} with {layered_mm.FORMAT_VERSION}"
            )
        self.quant_method, self.format_version = quant_method, format_version  # type: ignore[assignment]
        self.scheme = None if scheme is None else str(Scheme.parse(scheme))
        self.overrides = {key: value and str(value) for key, value in checked_overrides(overrides).items()}
        options = checked_options(0, activation_scheme=activation_scheme, strategy=strategy)
        self.activation_scheme = options["activation_scheme"]
        if strategy is not None:
            self.strategy = options["strategy"]
        if names := checked_names(modules_to_not_convert):
            self.modules_to_not_convert = names
        self.search = bool(search)

    @classmethod
    def for_source(cls, layers: QuantizedLayers, table: layered_mm.Table | None) -> "LayeredConfig":
        """How `load_pretrained` hands the quantizer a checkpoint that it has opened."""
        return cls._reading(Foreign(layers) if table is None else Placement(layers, table))

    @classmethod
    def _reading(cls, source: Source) -> "LayeredConfig":
        config = cls()
        config._source = source
        return config

    def to_dict(self) -> dict[str, Any]:
        return json.loads(json.dumps({key: value for key, value in vars(self).items() if key != "_source"}))

    def __deepcopy__(self, memo: Any) -> "LayeredConfig":
        return LayeredConfig(**self.to_dict())


@register_quantizer(layered_mm.METHOD)
class LayeredQuantizer(HfQuantizer):
    """Quantizes each dense weight as it is read, or loads a quantized checkpoint."""

    quantization_config: LayeredConfig
    is_trainable = is_compileable = True  # type: ignore[assignment]

    def __init__(self, quantization_config: LayeredConfig, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        self.schemes: dict[str, Scheme] = {}  # of the weights to quantize as they arrive
        self._source: Source | None = None

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        if isinstance(device_map, dict) and "disk" in device_map.values():
            raise InvalidInputError("device_map offloads to disk; expected devices that hold the quantized model")

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        config = self.quantization_config
        self._source, config._source = config._source, None
        if self.pre_quantized:
            table = layered_mm.read_table(files := _current_files(kwargs["checkpoint_files"]))
            self._source = Placement(QuantizedLayers(files, table.method), table)
        if self._source is not None:
            self._source.prepare(model)
            return
        tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}  # they wait until they are tied
        for weight in select(model, config.scheme, config.overrides, left_out=config.modules_to_not_convert):
            if weight.scheme is not None and tied.isdisjoint(weight.names) and len(weight.names) == 1:
                self.schemes[weight.names[0]] = weight.scheme

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        source, expected, self._source, self.schemes = self._source, self.schemes, None, {}
        for inner in (module for module in model.modules() if isinstance(module, PreTrainedModel)):
            vars(inner).setdefault("hf_quantizer", self)
            vars(inner)["is_quantized"] = False  # with it, transformers refuses `.half()`, which works
        with keeping_a_choice(model):
            if source is not None:
                source.finish()
            else:
                self._convert_the_rest(model, list(expected))

    def _convert_the_rest(self, model: Any, expected: list[str]) -> None:
        """A weight that never arrived was newly initialized, and so stays dense, to be trained."""
        config = self.quantization_config
        new = {
            name.removesuffix(".weight")
            for name in expected
            if not isinstance(model.get_parameter(name), QuantizedTensor)
        }
        options = {name: getattr(config, name) for name in ("overrides", "activation_scheme", "strategy", "search")}
        report = convert_model(
            model,
            config.scheme,
            lambda name, _: name not in new,
            progress=False,
            left_out=config.modules_to_not_convert,
            **options,
        )
        if config.scheme is not None and not report.layers:
            warnings.warn(
                f"no layer of {type(model).__name__} was quantized to {config.scheme}:\n{report}", stacklevel=2
            )

    def dequantize(self, model: Any, dtype: Any = None) -> Any:
        restore_model(model, dtype)
        detach_quantizers(model)
        return model

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return param_name in self.schemes

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        """For `device_map="auto"`."""
        if self._source is not None and param_name in self._source.element_sizes:
            return self._source.element_sizes[param_name]
        if param_name not in self.schemes or not param.numel():
            return param.element_size()
        return self.quantized(model, param_name, param.to("meta")).nbytes / param.numel()

    def quantized(self, model: Any, name: str, weight: Tensor) -> Tensor:
        dim = -2 if is_transposed(model.get_submodule(name.rpartition(".")[0])) else -1
        return quantize_weight(name, weight, self.schemes[name], dim=dim, search=self.quantization_config.search)

    def get_quantize_ops(self) -> ConversionOps:
        return _Quantize(self)

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor], dict[str, str]]:
        if getattr(model.config, "quantization_config", None) is None:  # a model inside another
            model.config.quantization_config = LayeredConfig()
        return flatten(model)

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True


class _Quantize(ConversionOps):
    def __init__(self, quantizer: LayeredQuantizer) -> None:
        self._quantizer = quantizer

    def convert(self, input_dict: dict[str, Any], model: Any = None, **kwargs: Any) -> dict[str, Any]:  # type: ignore[override]
        converted = dict(input_dict)
        for name in input_dict.keys() & self._quantizer.schemes.keys():
            dense = input_dict[name][0] if isinstance(input_dict[name], list) else input_dict[name]
            if dense.shape != (shape := model.get_parameter(name).shape):  # transformers leaves this check to us
                raise InvalidInputError(f"tensor {name} has shape {tuple(dense.shape)}; expected {tuple(shape)}")
            converted[name] = as_parameter(self._quantizer.quantized(model, name, dense), False)
        return converted


def _current_files(paths: list[str]) -> TensorFiles:
    """transformers prefers a single file, even one that shards have since replaced."""
    index = Path(f"{paths[0]}.index.json")
    if index.exists() and has_all_shards(index):
        raise InvalidInputError(f"{paths[0]} is older than the shards that {index.name} lists; expected it deleted")
    return TensorFiles(paths)


def attach_quantizers(changed: nn.Module) -> None:
    """Lets `save_pretrained` store each transformers model in a module that has changed."""
    models: list[Any] = [module for module in changed.modules() if isinstance(module, PreTrainedModel)]
    for model in models:
        if getattr(model, "hf_quantizer", None) is None:
            model.hf_quantizer = LayeredQuantizer(LayeredConfig())
    if models and getattr(models[0].config, "quantization_config", None) is None:
        models[0].config.quantization_config = LayeredConfig()


def detach_quantizers(restored: nn.Module) -> None:
    """Undoes that for each model that has no quantized weight left."""
    for model in (module for module in restored.modules() if isinstance(module, PreTrainedModel)):
        if not any(isinstance(module, Linear) for module in model.modules()) and not _packed_weights(model):
            for name in ("hf_quantizer", "quantization_method", "is_quantized"):
                vars(model).pop(name, None)
            vars(model.config).pop("quantization_config", None)
            for module in filter(experts.uses_operator, model.modules()):
                experts.use_operator(module, model.get_correct_experts_implementation(None))


def _packed_weights(model: nn.Module) -> list[QuantizedTensor]:
    return [weight for weight in model.parameters() if isinstance(weight, QuantizedTensor)]


@functools.wraps(_dense_footprint := PreTrainedModel.get_memory_footprint)
def _footprint(model: Any, *args: Any, **kwargs: Any) -> int:
    saved = sum(weight.numel() * weight.itemsize - weight.nbytes for weight in _packed_weights(model))
    return _dense_footprint(model, *args, **kwargs) - saved


# It multiplies each weight's size by its element's, and has no hook for one that stores less.
PreTrainedModel.get_memory_footprint = _footprint  # type: ignore[method-assign, assignment]


def models_around(module: nn.Module) -> list[nn.Module]:
    """A module doesn't know its parents, so this looks among the living models."""
    living = [x for x in gc.get_objects() if issubclass(type(x), PreTrainedModel) and hasattr(x, "training")]
    return [model for model in living if any(each is module for each in model.modules())]
