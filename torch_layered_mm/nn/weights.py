"""Decides what becomes of each weight of a model, without changing anything."""

import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from ..errors import InvalidInputError
from ..quant.recipe import Recipe
from ..quant.scheme import Scheme
from ..tensor import QuantizedTensor
from .ends import VOCABULARY_SCHEME, ends_of
from .experts import named_stacks, stacks_of
from .libraries import adapters_of, is_conv1d, is_offloaded
from .linear import is_linear, is_variant
from .names import Overrides, Schemes, is_under, mixture_of


@dataclass(eq=False)
class Weight:
    """One weight, with every place that holds it. It refers to modules only, so that a replaced tensor is freed."""

    holders: list[tuple[str, nn.Module, str]] = field(default_factory=list)  # module name, module, attribute
    layers: dict[str, nn.Module] = field(default_factory=dict)  # the holders that are converted, by `layer_name`
    recipe: Recipe | None = None  # to quantize it with
    reason: str = ""  # why not
    is_vocabulary: bool = False  # a token embedding or a language head, whose scheme no pattern has chosen

    @property
    def tensor(self) -> Tensor:
        return getattr(*self.holders[0][1:])

    @property
    def names(self) -> list[str]:
        return [f"{name}.{attribute}".removeprefix(".") for name, _, attribute in self.holders]

    @property
    def is_transposed(self) -> bool:
        """Whether it is stored as (K, N)."""
        return is_transposed(self.holders[0][1])

    @property
    def rows(self) -> Tensor:
        return self.tensor.detach().mT if self.is_transposed else self.tensor


def is_transposed(module: nn.Module) -> bool:
    return is_conv1d(module) or bool(stacks_of(module) and module.is_transposed)


def layer_name(name: str, module: nn.Module, attribute: str) -> str:
    """A stack of experts goes by its weight's name, and any other layer by its module's."""
    return f"{name}.{attribute}".removeprefix(".") if attribute in stacks_of(module) else name


def gives_the_scheme(weights: Sequence[Weight]) -> bool:
    """Whether any is to be quantized, besides those that get 8 bits whatever the scheme is."""
    return any(weight.recipe and not weight.is_vocabulary for weight in weights)


def searches(scheme: Scheme, search: bool | None) -> bool:
    """By default, not for 8 bits, which lose too little to gain, nor for scales that are powers of two."""
    return scheme.format.bits < 8 and scheme.preset != "mxfp4" if search is None else bool(search)


def warn_of_two_bits(weights: Sequence[Weight]) -> None:
    """For weights that are about to be quantized without calibration."""
    if scheme := next((x.recipe.scheme for x in weights if x.recipe and x.recipe.scheme.format.bits < 3), None):
        warnings.warn(
            f"{scheme} has 2 bits, and without calibration that destroys a model. Give quantize_model "
            'calibration="self" or your own inputs, or the command --calibration; or take 4 bits',
            stacklevel=3,
        )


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
    left_out: Sequence[str] = (),
    search: bool | None = None,
    rounds_inputs: bool = False,
) -> list[Weight]:
    if filter is not None and not callable(filter):
        raise InvalidInputError(f"filter is a {type(filter).__name__}; expected a function of a name and a module")
    modules = dict(model.named_modules(remove_duplicate=False))
    linear = [name for name, module in modules.items() if is_linear(module) or is_variant(module)]
    routers = {name for name in linear if hasattr(modules.get(mixture_of(name)), "experts")}  # type: ignore[arg-type]
    embeddings = [name for name, module in modules.items() if isinstance(module, nn.Embedding) and not module.max_norm]
    weights, ends = weights_of(model), ends_of(model)
    vocabulary = _vocabulary(weights, ends.vocabulary) & {*linear, *embeddings}
    task_heads = {name for name in linear if modules[name] in ends.task_heads}
    shared = {name for weight in weights if len(weight.holders) > 1 for name, _, _ in weight.holders}
    tied_heads = vocabulary & shared & {*linear}  # they follow the rule of their embedding
    usual = [name for name in (*linear, *named_stacks(model)) if name not in routers and name not in tied_heads]
    own_defaults = dict.fromkeys(task_heads) | dict.fromkeys(vocabulary, VOCABULARY_SCHEME)
    schemes = Schemes(scheme, overrides, usual, [*routers, *embeddings, *tied_heads], own_defaults)
    named_embeddings = {name for name in embeddings if schemes.pattern_of(name) and schemes.of(name)}
    convertible = {*usual, *routers, *tied_heads, *named_embeddings, *(vocabulary if schemes.default else ())}
    adapters = adapters_of(model)

    for module in left_out:
        if not any(is_under(name, [module]) for weight in weights for name in weight.names):
            known = usual[-1:] or list(modules)[1:2]
            raise InvalidInputError(f"modules_to_not_convert: the model has no {module}; expected names like {known}")
    for weight in weights:
        holders = (
            (layer_name(*each), each[1]) for each in weight.holders if each[2] in ("weight", *stacks_of(each[1]))
        )
        layers = {name: module for name, module in holders if name in convertible}
        if not layers:
            weight.reason = _why_no_layer(weight)
        elif not adapters.isdisjoint(layers.values()):
            weight.reason = "part of an adapter"
        elif filter is not None and not all(filter(name, module) for name, module in layers.items()):
            weight.reason = "left out by the filter"
        elif len({is_conv1d(module) for _, module, _ in weight.holders}) > 1:
            weight.reason = "a Conv1D shares it with a module of another kind"
        elif any(map(is_offloaded, layers.values())):
            weight.reason = "offloaded by accelerate"
        else:
            weight.layers, named = layers, layers.keys() & {*schemes.patterns, *named_embeddings, *vocabulary}
            meant = [name for name in layers if schemes.pattern_of(name)]
            weight.is_vocabulary = not meant and vocabulary.issuperset(layers)
            if not isinstance(weight.tensor, QuantizedTensor) and any(is_under(name, left_out) for name in layers):
                weight.reason = "in modules_to_not_convert"
                continue
            deciding = named & named_embeddings or _deciding(list(layers), schemes, vocabulary)
            _choose(weight, {name: schemes.of(name) for name in deciding}, bool(named), search)
            if weight.recipe:  # vLLM's kernels for quantized inputs take no negative scale
                weight.recipe = weight.recipe._replace(may_widen=not meant, positive_scales=rounds_inputs)
            if weight.reason and routers.issuperset(layers) and not any(map(schemes.of, layers)):
                weight.reason = "a router"
            if weight.reason and schemes.default and task_heads.issuperset(layers) and not meant:
                weight.reason = "a task's head"
    return weights


def _vocabulary(weights: list[Weight], layers: set[nn.Module]) -> set[str]:
    """Their names, and those of the modules that share their weights, as an encoder's and a decoder's embeddings do."""
    names: set[str] = set()
    for weight in weights:
        modules = {name: module for name, module, attribute in weight.holders if attribute == "weight"}
        is_rewritten = any(getattr(module, "max_norm", None) for module in modules.values())
        if not layers.isdisjoint(modules.values()) and not is_rewritten:
            names.update(modules)
    return names


def _deciding(layers: list[str], schemes: Schemes, vocabulary: set[str]) -> list[str]:
    """Of the layers that share a weight. What is said of a head or its embedding overrules the other's default."""
    if not vocabulary.issuperset(layers):
        return layers
    meant = [name for name in layers if schemes.pattern_of(name)]
    for names in (filter(schemes.of, meant), (name for name in layers if not schemes.of(name))):
        if deciding := list(names):
            return deciding
    return layers


def _choose(weight: Weight, schemes: dict[str, Scheme | None], named: bool, search: bool | None) -> None:
    scheme, *others = dict.fromkeys(schemes.values())
    if others:
        given = ", ".join(f"{name}: {scheme}" for name, scheme in schemes.items())
        raise InvalidInputError(f"layers that share a weight have different schemes ({given}); expected one")
    tied = {each[0]: each[1] for each in weight.holders if layer_name(*each) not in weight.layers}
    if isinstance(weight.tensor, QuantizedTensor):
        return
    if scheme is None:
        weight.reason = "its scheme is None"
    elif type(weight.tensor) is not nn.Parameter:
        weight.reason = f"it is a {type(weight.tensor).__name__}"
    elif tied and not (named and all(isinstance(module, nn.Embedding) for module in tied.values())):
        weight.reason = f"{next(iter(weight.layers))} is tied to {next(iter(tied))}"
    elif scheme.mn and any(isinstance(module, nn.Embedding) for _, module, _ in weight.holders):
        raise InvalidInputError(
            f"scheme is {scheme} for {weight.names[0]}; expected no -mn, as an embedding reads rows"
        )
    elif len(scheme.block) > 2:
        raise InvalidInputError(
            f"scheme is {scheme}, with batch blocks; expected none, as each matrix is quantized by itself"
        )
    else:
        try:
            Recipe(scheme).checked_for(weight.rows, "it")
            weight.recipe = Recipe(scheme, search=searches(scheme, search))
        except InvalidInputError as error:
            weight.reason = str(error)


def _why_no_layer(weight: Weight) -> str:
    module = weight.holders[0][1]
    kind = type(module).__name__
    if isinstance(module, nn.Embedding):
        return "an embedding"
    if stacks_of(module):
        return "it is no stack of the experts' matrices"
    if kind.endswith("Router"):
        return "a router"
    if (
        weight.tensor.dim() == 3
        and min(weight.tensor.shape) > 1
        and not isinstance(module, nn.Conv1d | nn.ConvTranspose1d)
    ):
        return f"a 3-D weight of {kind}, which lacks transformers' experts interface"
    if isinstance(module, nn.Linear):
        return f"{kind} is a variant of nn.Linear whose parent reads its weight"
    return f"{kind} is not a linear layer"


def _identity(tensor: Tensor) -> Hashable:
    """Two parameters are also tied if they view the same memory."""
    if type(tensor) is not nn.Parameter or tensor.layout != torch.strided or not tensor.data_ptr():
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
