"""The transformers quantizer and its config."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..call.strategy import Strategy
from ..checkpoints.files import SafetensorsFiles
from ..checkpoints.formats import layered_mm
from ..errors import InvalidInputError, LayeredError
from ..nn import experts
from ..nn.convert import convert_model
from ..nn.linear import as_parameter, checked_options
from ..nn.names import Overrides, checked_names, checked_overrides
from ..nn.restore import restore_model
from ..nn.together import groups_of, quantize_together
from ..nn.weights import Weight, is_transposed, select, warn_of_two_bits
from ..quant.recipe import Recipe
from ..quant.scheme import Scheme
from ..tensor.quantization import quantize_weight
from ..tensor.subclass import QuantizedTensor
from .experts import keeping_a_choice
from .installing import restructure
from .readers.layered_mm import read as read_layered_mm
from .readers.reading import ReadFunction, Reading, check_shape
from .repository import has_all_shards
from .saving import flatten, needs_our_format

# How `load_pretrained` hands the quantizer the files that it has opened.
READER: ContextVar[ReadFunction | None] = ContextVar("reader", default=None)


@register_quantization_config(layered_mm.METHOD)
class LayeredConfig(QuantizationConfigMixin):
    """For `from_pretrained(..., quantization_config=...)`.

    Args:
        scheme, overrides, modules_to_not_convert, activation_scheme, strategy, search: as in `quantize_model`.
        quant_method, format_version: what a saved config holds. Leave them out.
    """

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
        search: bool | None = None,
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
        self.search = None if search is None else bool(search)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Earlier releases' pickles hold a private field, which a saved config must not."""
        vars(self).update({key: value for key, value in state.items() if not key.startswith("_")})


@register_quantizer(layered_mm.METHOD)
class LayeredQuantizer(HfQuantizer):
    """Quantizes each dense weight as it is read, or loads a quantized checkpoint."""

    quantization_config: LayeredConfig
    is_trainable = is_compileable = True  # type: ignore[assignment]
    # While a quantized checkpoint loads: what it holds, and the bytes of each weight.
    reading: Reading | None = None
    sizes: Mapping[str, int] = {}
    # While a dense one loads: the recipe and the group of each weight to quantize, those that wait for their group,
    # and the first error, of which transformers would keep only the text.
    recipes: Mapping[str, tuple[Recipe, list[str]]] = {}
    waiting: dict[str, Tensor]
    error: Exception | None = None

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        if isinstance(device_map, dict) and "disk" in device_map.values():
            raise InvalidInputError("device_map offloads to disk; expected devices that hold the quantized model")

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        reader = READER.get()
        if reader is None and self.pre_quantized:
            reader = functools.partial(read_layered_mm, _current_files(kwargs["checkpoint_files"]))
        if reader is not None:
            self.reading = reader(model)
            restructure(model, self.reading)
            self.sizes = {key: x.nbytes for x in self.reading.weights for key in x.keys if x.nbytes is not None}
            return
        tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}  # they wait until they are tied
        warn_of_two_bits(weights := self._select(model))
        alone = [weight for weight in weights if len(weight.names) == 1 and weight.names[0] not in tied]
        self.waiting, self.recipes = {}, {}
        for group, recipe in groups_of(alone):
            names = [weight.names[0] for weight in group]
            self.recipes |= dict.fromkeys(names, (recipe, names))

    def _select(self, model: Any, filter: Callable[[str, nn.Module], bool] | None = None) -> list[Weight]:
        config = self.quantization_config
        left_out, rounds_inputs = config.modules_to_not_convert, config.activation_scheme is not None
        return select(model, config.scheme, config.overrides, filter, left_out, config.search, rounds_inputs)

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        reading, expected, self.reading, self.recipes, self.sizes = self.reading, self.recipes, None, {}, {}
        self.waiting = {}
        for inner in (module for module in model.modules() if isinstance(module, PreTrainedModel)):
            vars(inner).setdefault("hf_quantizer", self)
            vars(inner)["is_quantized"] = False  # with it, transformers refuses `.half()`, which works
        with keeping_a_choice(model):
            if reading is None:
                self._convert_the_rest(model, list(expected))
            for module in experts.named_stacks(model).values() if reading else ():
                experts.use_operator(module)

    def _convert_the_rest(self, model: Any, expected: list[str]) -> None:
        """A weight that never arrived was newly initialized, and so stays dense, to be trained."""
        config = self.quantization_config
        new = {x.removesuffix(".weight") for x in expected if not isinstance(model.get_parameter(x), QuantizedTensor)}
        weights = self._select(model, lambda name, _: name not in new)
        report = convert_model(model, weights, config.activation_scheme, config.strategy, progress=False)
        packed = (weight for weight in weights if isinstance(weight.tensor, QuantizedTensor))
        if config.scheme is not None and all(weight.is_vocabulary for weight in packed):
            warnings.warn(
                f"no layer of {type(model).__name__} was quantized to {config.scheme}:\n{report}", stacklevel=2
            )

    def dequantize(self, model: Any, dtype: Any = None) -> Any:
        restore_model(model, dtype)
        mark_restored(model)
        return model

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return param_name in self.recipes

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        """For `device_map="auto"`."""
        if param_name in self.sizes:
            return self.sizes[param_name] / max(param.numel(), 1)
        if param_name not in self.recipes or not param.numel():
            return param.element_size()
        rows = _as_rows(model, param_name, param.to("meta"))
        return quantize_weight(param_name, rows, self.recipes[param_name][0]).nbytes / param.numel()

    def take(self, model: Any, name: str, dense: Tensor) -> Tensor:
        """What to load in a weight's place. It stays dense until the last of its group comes, which packs them all."""
        check_shape(f"tensor {name}", dense.shape, model.get_parameter(name).shape)  # transformers leaves it to us
        (recipe, group), self.waiting[name] = self.recipes[name], dense
        if not all(key in self.waiting for key in group):
            return dense
        rows = {key: _as_rows(model, key, self.waiting.pop(key)) for key in group}
        for key, packed in quantize_together(rows, recipe).items():
            parameter: Any = as_parameter(_as_rows(model, key, packed), False)
            parameter._is_hf_initialized = True
            setattr(model.get_submodule(key.rpartition(".")[0]), key.rpartition(".")[2], parameter)
        return model.get_parameter(name)

    def get_quantize_ops(self) -> ConversionOps:
        return _Quantize(self)

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor], dict[str, str]]:
        return flatten(model)

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True


class _Quantize(ConversionOps):
    def __init__(self, quantizer: LayeredQuantizer) -> None:
        self._quantizer = quantizer

    def convert(self, input_dict: dict[str, Any], model: Any = None, **kwargs: Any) -> dict[str, Any]:  # type: ignore[override]
        converted = dict(input_dict)
        for name in input_dict.keys() & self._quantizer.recipes.keys():
            dense = input_dict[name][0] if isinstance(input_dict[name], list) else input_dict[name]
            try:
                converted[name] = self._quantizer.take(model, name, dense)
            except LayeredError as error:
                self._quantizer.error = self._quantizer.error or error
        return converted


def _as_rows(model: Any, name: str, weight: Tensor) -> Tensor:
    """From the parameter's orientation to (…, N, K), or back."""
    return weight.mT if is_transposed(model.get_submodule(name.rpartition(".")[0])) else weight


def _current_files(paths: list[str]) -> SafetensorsFiles:
    """transformers prefers a single file, even one that shards have since replaced."""
    index = Path(f"{paths[0]}.index.json")
    if index.exists() and has_all_shards(index):
        raise InvalidInputError(f"{paths[0]} is older than the shards that {index.name} lists; expected it deleted")
    return SafetensorsFiles(paths)


def mark(changed: nn.Module) -> None:
    """Gives our quantizer to those transformers models in a module that can't be stored as dense ones."""
    models: list[Any] = [module for module in changed.modules() if isinstance(module, PreTrainedModel)]
    for model in models:
        quantizer = getattr(model, "hf_quantizer", None)
        if _has_another_format(model):
            continue
        if needs_our_format(model):
            model.hf_quantizer = quantizer or LayeredQuantizer(LayeredConfig())
        elif isinstance(quantizer, LayeredQuantizer):
            for name in ("hf_quantizer", "quantization_method", "is_quantized"):
                vars(model).pop(name, None)
    for model in models[:1]:  # those inside it may share its config
        config = getattr(model.config, "quantization_config", None)
        if isinstance(getattr(model, "hf_quantizer", None), LayeredQuantizer):
            model.config.quantization_config = config or LayeredConfig()
        elif isinstance(config, LayeredConfig):
            del model.config.quantization_config


def _has_another_format(model: Any) -> bool:
    """As an export has, while it is saved."""
    config = getattr(model.config, "quantization_config", None)
    return isinstance(config, dict) and config.get("quant_method") != layered_mm.METHOD


def mark_restored(restored: nn.Module) -> None:
    """After `restore_model`. Experts go back to transformers' own code."""
    mark(restored)
    for model in (module for module in restored.modules() if isinstance(module, PreTrainedModel)):
        for module in filter(experts.uses_operator, model.modules()):
            experts.use_operator(module, model.get_correct_experts_implementation(None))
