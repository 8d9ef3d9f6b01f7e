"""What `quantize_model` did."""

from dataclasses import dataclass
from typing import NamedTuple


class LayerReport(NamedTuple):
    scheme: str
    error: float | None  # |quantized - dense| / |dense| in the Frobenius norm; None if the dense values are unknown
    nbytes: int


@dataclass(frozen=True)
class Report:
    """`layers` has each quantized layer by module name, and `dense` the reason for each other weight by its name."""

    bytes_before: int
    bytes_after: int
    layers: dict[str, LayerReport]
    dense: dict[str, str]

    def __str__(self) -> str:
        lines = [f"{_size(self.bytes_before)} -> {_size(self.bytes_after)}, {len(self.layers)} layers quantized"]
        width = max(map(len, [*self.layers, *self.dense]), default=0)
        for name, (scheme, error, nbytes) in self.layers.items():
            lines.append(
                f"  {name:{width}}  {scheme}, {_size(nbytes)}" + ("" if error is None else f", error {error:.2%}")
            )
        lines += [f"  {name:{width}}  dense: {reason}" for name, reason in self.dense.items()]
        return "\n".join(lines)


def _size(nbytes: int) -> str:
    return f"{nbytes / 1e6:,.1f} MB" if nbytes >= 1e6 else f"{nbytes / 1e3:.1f} kB"
