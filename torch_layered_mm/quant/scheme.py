"""`Scheme`: how a quantized operand is decoded, as a typed object and as a string."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ..errors import InvalidInputError
from ..integers import block_count
from .formats import FORMATS, Format
from .part_table import WORD_PARTS

MAX_LENGTH = 256
MAX_SCALE_BLOCK = 2**31 - 1

# name: value, block, the dtype that `quantize` gives the scales
PRESETS = {
    "mxfp4": ("e2m1", (1, 32), torch.uint8),
    "mxfp8": ("e4m3", (1, 32), torch.uint8),
    "nvfp4": ("e2m1", (1, 16), torch.float8_e4m3fn),
}
_NAMED_LEVELS: dict[str, tuple[int, ...]] = {"channel": (1, 0), "tensor": (0, 0)}
_EXPECTED = (
    f"<value>-<level>[-mn] with a value among {', '.join(FORMATS)} and a level of g<G>, b<F>x<G>, channel or tensor, "
    f"as in int4-g128 or nf4-g64, or one of {', '.join(PRESETS)}"
)


@dataclass(frozen=True)
class Scheme:
    """A value format, the block that shares one scale, and the axis along which values are packed.

    Args:
        value: a format's name, such as `int4`.
        block: (*batch, F, G), for F positions of the free axis by G positions of K, where 0 is the whole axis.
        mn: values are packed along the free axis, and not along K.
        preset: only tells `quantize` which scales to make; decoding reads the scale's dtype from the tensor.
    """

    value: str
    block: tuple[int, ...]
    mn: bool = False
    preset: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.value, str) or self.value not in FORMATS:
            raise InvalidInputError(f"scheme: unknown value {self.value!r}; expected one of {', '.join(FORMATS)}")
        sizes = self.block if isinstance(self.block, tuple) else ()
        if len(sizes) < 2 or not all(type(size) is int and 0 <= size <= MAX_SCALE_BLOCK for size in sizes):
            raise InvalidInputError(
                f"scheme: block is {self.block!r}; expected a tuple of two or more integers from 0 to {MAX_SCALE_BLOCK}"
            )
        if (sub := self.format.sub) and self.block[self.packed_dim] % sub:
            raise InvalidInputError(
                f"scheme: {self} has a block that cuts a sub-scale's run; expected a multiple of {sub}"
            )
        if self.preset is not None and PRESETS.get(self.preset, ())[:2] != (self.value, self.block):
            raise InvalidInputError(f"scheme: {self.preset!r} is not a preset of {self.value} in blocks {self.block}")

    @staticmethod
    def parse(text: "str | Scheme", name: str = "scheme") -> "Scheme":
        """Reads a scheme string. `name` is the argument that an error blames."""
        if isinstance(text, Scheme):
            return text
        if not isinstance(text, str):
            raise InvalidInputError(f"{name} is a {type(text).__name__}; expected a string or a Scheme")
        if len(text) > MAX_LENGTH:
            raise InvalidInputError(f"{name} has {len(text)} characters; expected at most {MAX_LENGTH}")
        scheme = _parse(text)
        if scheme is None:
            value = text.strip().lower()
            hint = f"a group size too, such as '{value}-g64'" if value in FORMATS else _EXPECTED
            raise InvalidInputError(f"{name}: unknown scheme {text!r}; expected {hint}")
        return scheme

    def __str__(self) -> str:
        return (self.preset or f"{self.value}-{self._level()}") + ("-mn" if self.mn else "")

    def _level(self) -> str:
        for level, block in _NAMED_LEVELS.items():
            if block == self.block:
                return level
        return f"g{self.block[1]}" if self.block[:-1] == (1,) else "b" + "x".join(map(str, self.block))

    @property
    def format(self) -> Format:
        return FORMATS[self.value]

    @property
    def packed_dim(self) -> int:
        """The dimension of a (*batch, free, K) tensor along which values are packed."""
        return -2 if self.mn else -1

    @property
    def scales_each_row(self) -> bool:
        """Whether no word and no block spans two positions of any axis but K."""
        return self.block[:-1] == (1,) and not self.mn

    def num_quants(self, store: torch.dtype) -> int:
        """How many values one word of the codes holds, in this dtype."""
        return self.format.per_word(store)

    def transposed(self) -> "Scheme":
        """The scheme of the same data when the free axis is contracted in place of K."""
        *batch, free, group = self.block
        return Scheme(self.value, (*batch, group, free), not self.mn)

    def blocks(self, rank: int) -> tuple[int, ...]:
        """The block of each dimension of a (*batch, free, K) tensor. Unnamed batch dimensions have blocks of 1."""
        return (1,) * (rank - len(self.block)) + self.block

    def covers(self, part: str, store: torch.dtype, rank: int) -> tuple[int, ...]:
        """The same for one element of any part that a kernel reads."""
        if part not in WORD_PARTS:
            return self.blocks(rank)
        count = self.format.per_word(store, part)
        return (1,) * (rank - 2) + ((count, 1) if self.mn else (1, count))

    def by_sub_blocks(self) -> "Scheme":
        """Of a two-level scheme: with a block for each run that has a sub-scale."""
        return Scheme(self.value, self.covers("sub_scale", torch.uint8, 2), self.mn)

    def scale_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The shape of the scales of a (*batch, free, K) tensor."""
        return tuple(map(block_count, shape, self.blocks(len(shape))))


def format_of(text: str) -> Format:
    """Of a valid scheme. Unlike `Scheme.parse`, a tracer can follow it."""
    value = text.strip().lower().partition("-")[0]
    return FORMATS[PRESETS[value][0] if value in PRESETS else value]


@functools.lru_cache(maxsize=1024)
def _parse(text: str) -> Scheme | None:
    text = text.strip().lower()
    body = text.removesuffix("-mn")
    mn = body != text
    if body in PRESETS:
        return Scheme(*PRESETS[body][:2], mn, body)
    value, _, level = body.partition("-")
    block = _NAMED_LEVELS.get(level)
    if re.fullmatch(r"g[0-9]+", level):
        block = (1, int(level[1:]))
    elif re.fullmatch(r"b[0-9]+(x[0-9]+)+", level):
        block = tuple(map(int, level[1:].split("x")))
    if value not in FORMATS or block is None or max(block) > MAX_SCALE_BLOCK:
        return None
    return Scheme(value, block, mn)
