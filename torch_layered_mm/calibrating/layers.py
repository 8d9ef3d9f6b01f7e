"""A model whose layers answer to the calibration, for a while."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InvalidInputError, LayeredError
from ..nn import experts
from ..nn.convert import Options, Packed, Snapshot, put_in
from ..nn.libraries import is_pretrained
from ..nn.weights import Weight
from .inputs import Input
from .lockstep import Stop, current_run

Handler = Callable[[Stop], Any]


class Layers:
    """Inside `borrowed`. A layer's call stops its run, or outside one goes to the handler."""

    def __init__(self, model: nn.Module, weights: Sequence[Weight], options: Options) -> None:
        self.model, self.device, self._options = model, next(model.parameters()).device, options
        self.weights: dict[nn.Module, list[Weight]] = {}
        for weight in weights:
            for module in dict.fromkeys(weight.layers.values()):
                self.weights.setdefault(module, []).append(weight)
        self._forwards = {module: vars(module).get("forward") for module in self.weights}
        self._handler: Handler | None = None
        for module in self.weights:
            vars(module)["forward"] = functools.partial(self._intercept, module)

    def _intercept(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if run := current_run():
            return run.wait(module, args, kwargs)
        return (self._handler or self.compute)(Stop(module, args, kwargs, None))

    def run(self, each: Input, handler: Handler | None = None) -> Any:
        """The model's result, on this thread."""
        self._handler = handler
        try:
            return self.call(each)
        finally:
            self._handler = None

    def call(self, each: Input) -> Any:
        each = each.map(torch.clone)  # a model may write to its input
        with blaming_calibration():
            return self.model(*each.args, **each.kwargs)

    def compute(self, stop: Stop) -> Any:
        module = stop.module
        with torch.autocast(**stop.autocast) if stop.autocast else contextlib.nullcontext():
            if experts.stacks_of(module):
                return experts.forward(module, *arguments_of(stop)[:3])
            forward = self._forwards[module] or functools.partial(type(module).forward, module)
            return forward(*stop.args, **stop.kwargs)

    @contextlib.contextmanager
    def quantized(self, module: nn.Module, packed: Packed) -> Iterator[None]:
        """One layer as it will be, so that a device holds one packed weight at a time."""
        snapshot = Snapshot(holder for weight in self.weights[module] for _, holder, _ in weight.holders)
        try:
            for weight in self.weights[module]:
                put_in(weight, packed[weight].to(weight.tensor.device), self._options)
            yield
        finally:
            snapshot.restore()


@contextlib.contextmanager
def borrowed(model: nn.Module, weights: Sequence[Weight], options: Options) -> Iterator[Layers]:
    """In eval mode, and with its dense weights on the operator, which multiplies 16 bits well on any CPU."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.callback(Snapshot(holder for weight in weights for _, holder, _ in weight.holders).restore)
        # That path reads a layer's weight without calling it.
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        configs: list[Any] = [module.config for module in model.modules() if is_pretrained(module)]
        for config in configs:
            if getattr(config, "use_cache", False):  # it would hold every layer's keys
                stack.callback(setattr, config, "use_cache", config.use_cache)
                config.use_cache = False
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        for module in model.modules():
            if module.training:
                stack.callback(setattr, module, "training", True)
                module.training = False
        for weight in weights:
            put_in(weight, None, Options())
            for layer in weight.layers.values():  # with a hook there, nothing is replayed
                stack.enter_context(layer.register_forward_pre_hook(lambda *_: None))
        yield Layers(model, weights, options)


@contextlib.contextmanager
def blaming_calibration() -> Iterator[None]:
    try:
        yield
    except (LayeredError, torch.OutOfMemoryError):
        raise
    except (TypeError, ValueError, IndexError, AttributeError, RuntimeError) as error:
        raise InvalidInputError(
            f"calibration makes the model fail with {error!r}; expected inputs that it takes, with a tuple for several "
            "arguments and a dict for keywords"
        ) from error


def arguments_of(stop: Stop) -> tuple[Tensor, ...]:
    """In the order of the layer's own `forward`."""
    if not stop.kwargs:
        return stop.args
    return inspect.signature(type(stop.module).forward).bind(None, *stop.args, **stop.kwargs).args[1:]
