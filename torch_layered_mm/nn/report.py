"""What `quantize_model` did."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple


class LayerReport(NamedTuple):
    scheme: str
    error: float | None  # |quantized - dense| / |dense| in the Frobenius norm; None if the dense values are unknown
    nbytes: int


class Divergence(NamedTuple):
    """Of the quantized model's outputs from the dense one's."""

    value: float
    measure: str  # "KL", in nats for each row of logits; for any other output, "relative error"
    outputs: int  # those rows, or the output's vectors
    is_set_aside: bool  # a single input both calibrates and measures

    def __str__(self) -> str:
        where = "inputs that were set aside" if self.is_set_aside else "the one input, which also calibrated it"
        return f"{self.measure} {self.value:.3g} from the dense model, over {self.outputs:,} outputs for {where}"


@dataclass(frozen=True)
class Report:
    """`layers` has each quantized layer by its name, and `dense` the reason for each other weight by its name."""

    bytes_before: int
    bytes_after: int
    layers: dict[str, LayerReport]
    dense: dict[str, str]
    kept: tuple[str, ...] = ()  # the layers that were quantized already
    widened: tuple[str, ...] = ()  # those that got 8 bits, to keep a change that the scheme would have rounded away
    overrides: dict[str, str | None] = field(default_factory=dict)  # those given, after the choices of `bits`
    bits: float | None = None  # the mean that `bits` led to
    uncalibrated: dict[str, str] = field(default_factory=dict)  # why a layer only got the search
    divergence: Divergence | None = None

    def __str__(self) -> str:
        summary = f"{_size(self.bytes_before)} -> {_size(self.bytes_after)}, "
        summary += f"{len(self.layers) - len(self.kept)} layers quantized"
        for scheme, count in Counter(self.layers[name].scheme for name in self.kept).items():
            summary += f", {count} left as {scheme}"
        if self.widened:
            summary += f", {len(self.widened)} of them to 8 bits, which keep what was merged into them"
        if self.bits is not None:
            summary += f", {self.bits:.2f} bits a weight outside the embedding and the head"
        if self.divergence is not None:
            summary += f"\n{self.divergence}"
        rows = list(self._rows())
        width = max((len(name) for name, _ in rows), default=0)
        return "\n".join([summary, *(f"  {name:{width}}  {text}" for name, text in rows)])

    def _rows(self) -> Iterator[tuple[str, str]]:
        for title, names in _folded({name: layer.scheme for name, layer in self.layers.items()}):
            layers = [self.layers[name] for name in names]
            errors = [layer.error for layer in layers if layer.error is not None]
            error = f", error {'up to ' * (len(names) > 1)}{max(errors):.2%}" if errors else ""
            yield title, f"{layers[0].scheme}, {_size(sum(layer.nbytes for layer in layers))}{error}"
        for title, names in _folded(self.uncalibrated):
            yield title, f"not calibrated, only searched: {self.uncalibrated[names[0]]}"
        yield from ((title, f"dense: {self.dense[names[0]]}") for title, names in _folded(self.dense))


def _folded(kinds: dict[str, str]) -> Iterator[tuple[str, list[str]]]:
    """Names of one kind that differ only in their numbers share a title."""
    groups = defaultdict(list)
    for name, kind in kinds.items():
        groups[re.sub(r"\b\d+\b", "*", name), kind].append(name)
    for (pattern, _), names in groups.items():
        yield f"{pattern} ({len(names)})" if len(names) > 1 else names[0], names


def _size(nbytes: int) -> str:
    return f"{nbytes / 1e6:,.1f} MB" if nbytes >= 1e6 else f"{nbytes / 1e3:.1f} kB"
