"""Decides what becomes of each weight of a model, without changing anything."""

import fnmatch
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from ..errors import InvalidInputError
from ..quant.scheme import Scheme
from ..tensor import QuantizedTensor
from ..tensor.quantization import checked_recipe
from .foreign import is_conv1d, is_offloaded
from .linear import is_linear, rows_of

Overrides = Mapping[str, Scheme | str | None]


@dataclass(eq=False)
class Weight:
    """One weight, with every place that holds it. It refers to modules only, so that a replaced tensor is freed."""

    holders: list[tuple[str, nn.Module, str]] = field(default_factory=list)  # module name, module, attribute
    layers: dict[str, nn.Module] = field(default_factory=dict)  # the holders that become a `Linear`
    scheme: Scheme | None = None  # to quantize it with
    reason: str = ""  # why not

    @property
    def tensor(self) -> Tensor:
        return getattr(*self.holders[0][1:])

    @property
    def names(self) -> list[str]:
        return [f"{name}.{attribute}".removeprefix(".") for name, _, attribute in self.holders]

    @property
    def rows(self) -> Tensor:
        return rows_of(next(iter(self.layers.values())))


def weights_of(model: nn.Module) -> list[Weight]:
    """Every parameter once, however many modules share it."""
    found: dict[Hashable, Weight] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        for attribute, tensor in module.named_parameters(recurse=False, remove_duplicate=False):
            if not nn.parameter.is_lazy(tensor):
                found.setdefault(_identity(tensor), Weight()).holders.append((name, module, attribute))
    return list(found.values())


def select(
    model: nn.Module,
    scheme: Scheme | str | None,
    overrides: Overrides | None,
    filter: Callable[[str, nn.Module], bool] | None = None,
) -> list[Weight]:
    default = None if scheme is None else Scheme.parse(scheme)
    patterns = checked_overrides(overrides)
    names = [name for name, module in model.named_modules(remove_duplicate=False) if is_linear(module)]
    for pattern in patterns:
        if not fnmatch.filter(names, pattern):
            raise InvalidInputError(f"overrides: {pattern!r} matches no linear layer; expected names like {names[:3]}")

    def scheme_of(name: str) -> Scheme | None:
        return next((patterns[pattern] for pattern in patterns if fnmatch.fnmatchcase(name, pattern)), default)

    weights = weights_of(model)
    for weight in weights:
        layers = {name: module for name, module, key in weight.holders if key == "weight" and is_linear(module)}
        if not layers:
            weight.reason = _why_no_layer(weight)
        elif filter is not None and not all(filter(name, module) for name, module in layers.items()):
            weight.reason = "left out by the filter"
        elif len({is_conv1d(module) for _, module, _ in weight.holders}) > 1:
            weight.reason = "a Conv1D shares it with a module of another kind"
        elif any(map(is_offloaded, layers.values())):
            weight.reason = "offloaded by accelerate"
        else:
            weight.layers = layers
            _choose(weight, {name: scheme_of(name) for name in layers}, named=any(name in patterns for name in layers))
    return weights


def checked_overrides(overrides: Overrides | None) -> dict[str, Scheme | None]:
    if overrides is None:
        return {}
    if not isinstance(overrides, Mapping) or not all(isinstance(pattern, str) for pattern in overrides):
        raise InvalidInputError(f"overrides is {overrides!r}; expected a mapping from name patterns to schemes")
    return {key: None if text is None else Scheme.parse(text, f"overrides[{key!r}]") for key, text in overrides.items()}


def _choose(weight: Weight, schemes: dict[str, Scheme | None], named: bool) -> None:
    scheme, *others = dict.fromkeys(schemes.values())
    if others:
        listed = ", ".join(f"{name}: {scheme}" for name, scheme in schemes.items())
        raise InvalidInputError(f"layers that share a weight have different schemes ({listed}); expected one")
    tied = {name: module for name, module, _ in weight.holders if name not in weight.layers}
    if isinstance(weight.tensor, QuantizedTensor):
        return
    if scheme is None:
        weight.reason = "its scheme is None"
    elif type(weight.tensor) is not nn.Parameter:
        weight.reason = f"it is a {type(weight.tensor).__name__}"
    elif tied and not (named and all(isinstance(module, nn.Embedding) for module in tied.values())):
        weight.reason = f"{next(iter(weight.layers))} is tied to {next(iter(tied))}"
    elif tied and scheme.mn:
        raise InvalidInputError(
            f"scheme is {scheme} for {weight.names[0]}; expected no -mn, as an embedding reads rows"
        )
    elif len(scheme.block) > 2:
        raise InvalidInputError(f"scheme is {scheme}, with batch blocks; expected none, as a layer's weight is 2-D")
    else:
        try:
            checked_recipe(weight.rows, scheme, name="it")
            weight.scheme = scheme
        except InvalidInputError as error:
            weight.reason = str(error)


def _why_no_layer(weight: Weight) -> str:
    module = weight.holders[0][1]
    kind = type(module).__name__
    if isinstance(module, nn.Embedding):
        return "an embedding"
    if weight.tensor.dim() == 3 and not isinstance(module, nn.Conv1d | nn.ConvTranspose1d):
        return f"a 3-D weight of {kind}; stacked experts need a grouped product"
    if isinstance(module, nn.Linear):
        return f"{kind} is a variant of nn.Linear that may use its weight in other ways"
    return f"{kind} is not a linear layer"


def _identity(tensor: Tensor) -> Hashable:
    """Two parameters are also tied if they view the same memory."""
    if type(tensor) is not nn.Parameter or tensor.layout != torch.strided or not tensor.data_ptr():
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
