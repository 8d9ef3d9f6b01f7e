"""`Linear`: `nn.Linear` on the operator."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..call.activations import check_activation, sums_per_output
from ..call.strategy import Strategy
from ..errors import InvalidInputError
from ..op.shortcut import layer_shortcut
from ..quant.scheme import Scheme
from ..tensor import QuantizedTensor
from ..tensor.products import linear
from ..tensor.quantization import quantize_input
from ..tensor.stored import load_parts
from ..torch_private import is_exporting
from .libraries import is_conv1d, rebind_forward
from .precision import layer_strategy

OPTIONS = ("activation", "activation_scheme", "strategy")


class Linear(nn.Linear):
    """`activation(x @ weight.T + bias)` in one call, with a weight that is dense or a `QuantizedTensor`.

    Args:
        in_features, out_features, bias, device, dtype: as in `nn.Linear`.
        activation: one of the operator's. Under `swiglu`, the rows alternate between gate and up, and the output
            has `out_features / 2` columns.
        activation_scheme: quantizes the input on every call, as in `int8-channel` for one scale a token.
        strategy: passed to the operator. Unless it names a `precision`, the CPU kernels round a float32 input to int16
            beside a quantized weight.
    """

    activation: str | None = None
    activation_scheme: str | None = None
    strategy: str | None = None
    lent: tuple[str, int] | None = None  # its activation, while an adapter this many modules further out applies it

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str | None = None,
        activation_scheme: Scheme | str | None = None,
        strategy: Strategy | str | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.activation, self.activation_scheme, self.strategy = activation, activation_scheme, strategy  # type: ignore[assignment]

    def __setattr__(self, name: str, value: Any) -> None:
        """An option is checked where it is set, and kept as the text that the operator takes."""
        if name in OPTIONS:
            value = checked_options(self.out_features, **{name: value})[name]
        super().__setattr__(name, value)

    def forward(self, input: Tensor) -> Tensor:
        weight, bias, scheme = self.weight, self.bias, self.activation_scheme
        strategy = self.strategy if scheme else layer_strategy(input, weight, self.strategy)  # one rounding is enough
        if (result := layer_shortcut(input, weight, bias, self.activation, strategy, scheme)) is not None:
            return result
        if scheme is None:
            return linear(input, weight, bias, self.activation, strategy)
        return on_quantized_input(
            lambda rows: linear(rows, weight, bias, self.activation, strategy), input, scheme, self.training
        )

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """It also takes what `save_pretrained` wrote, which is how `Trainer` resumes."""
        if isinstance(self.weight, QuantizedTensor):
            load_parts(self.weight, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def extra_repr(self) -> str:
        scheme = self.weight.scheme if isinstance(self.weight, QuantizedTensor) else None
        options = {"scheme": scheme, **self._options()}
        return super().extra_repr() + "".join(f", {name}={value}" for name, value in options.items() if value)

    def _options(self) -> dict[str, str]:
        """The constructor's keyword arguments that are set."""
        return {name: str(value) for name in OPTIONS if (value := getattr(self, name)) is not None}


def checked_options(
    out_features: int,
    activation: str | None = None,
    activation_scheme: Scheme | str | None = None,
    strategy: Strategy | str | None = None,
) -> dict[str, str | None]:
    check_activation(activation)
    if out_features % sums_per_output(activation):
        raise InvalidInputError(
            f"activation is {activation!r} and out_features is {out_features}; expected an even number"
        )
    scheme = None if activation_scheme is None else Scheme.parse(activation_scheme, "activation_scheme")
    if scheme is not None and (scheme.mn or len(scheme.block) > 2):
        raise InvalidInputError(f"activation_scheme is {scheme}; expected no -mn and no batch blocks, as inputs vary")
    return {
        "activation": activation,
        "activation_scheme": None if scheme is None else str(scheme),
        "strategy": None if strategy is None else str(Strategy.parse(strategy)),
    }


def on_quantized_input(product: Callable[[Tensor], Tensor], x: Tensor, scheme: str, is_training: bool) -> Tensor:
    """The product of x, rounded to a scheme. The gradient passes straight through the rounding."""
    if x.dim() == 0 or isinstance(x, QuantizedTensor):
        raise InvalidInputError(
            "input is a number or is quantized; a layer with an activation_scheme expects dense rows"
        )
    quantized = quantize_input(x, scheme)
    if not (torch.is_grad_enabled() and x.requires_grad) or (is_exporting() and not is_training):
        return product(quantized)
    differentiable = product(quantized.dequantize() + (x - x.detach()))
    if is_training or not torch.compiler.is_compiling():
        return differentiable
    with torch.no_grad():
        value = product(quantized)
    return _WithGradientOf.apply(value, differentiable)


class _WithGradientOf(torch.autograd.Function):
    """The first tensor, with the second's gradient. A compiler then drops the product that gave the second."""

    generate_vmap_rule = True

    @staticmethod
    def forward(value: Tensor, differentiable: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, grad


def is_linear(module: nn.Module) -> bool:
    """Whether it can become a `Linear`. A subclass can't, since it may compute something else."""
    return type(module) in (nn.Linear, Linear) or is_conv1d(module)


def is_variant(module: nn.Module) -> bool:
    """A subclass, whose own `forward` can multiply a packed weight. That of `nn.MultiheadAttention` never runs."""
    is_subclass = isinstance(module, nn.Linear) and not is_linear(module)
    return is_subclass and not isinstance(module, nn.modules.linear.NonDynamicallyQuantizableLinear)


def as_parameter(weight: Tensor, requires_grad: bool) -> nn.Parameter:
    return nn.Parameter(weight.detach(), requires_grad and not isinstance(weight, QuantizedTensor))


def convert_to_linear(module: Any, weight: nn.Parameter | None = None) -> Linear:
    """Makes a linear layer a `Linear` in place, so that its hooks and every reference to it hold."""
    if is_conv1d(module):
        weight = as_parameter(module.weight.t(), module.weight.requires_grad) if weight is None else weight
        module.out_features, module.in_features = weight.shape
    module.__class__ = Linear
    if weight is not None:
        module.weight = weight
    rebind_forward(module)
    return module
