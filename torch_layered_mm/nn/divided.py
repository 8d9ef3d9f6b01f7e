"""AWQ's scaled activation."""

from torch import Tensor, nn


class Divided(nn.Module):
    """An activation whose output is divided by `scales`, by which AWQ has multiplied the next layer's weight."""

    def __init__(self, activation: nn.Module, scales: Tensor) -> None:
        super().__init__()
        self.activation, self.scales = activation, nn.Parameter(scales, requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(x) / self.scales
