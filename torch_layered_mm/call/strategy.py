"""`Strategy`: an algorithm and its selection, as a typed object and as a string. Unset fields are inferred."""

import dataclasses
import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..errors import InvalidConfigError
from .algorithms import ALGORITHMS

MAX_LENGTH = 1024
MAX_BLOCK = 1024

ALGORITHM_NAMES = ("auto", *ALGORITHMS)
FLOAT32_PRECISIONS = ("tf32", "flex32")  # these need a float32 operand
CPU_PRECISIONS = ("int16", "int8")  # these allow the CPU kernels to round, and a GPU has no use for them


class _Option(NamedTuple):
    expected: str
    accepts: Callable[[Any], bool]
    read: Callable[[str], Any] = str
    write: Callable[[Any], str] = str


def _one_of(*names: str) -> _Option:
    return _Option(f"one of {', '.join(names)}", lambda value: value in names)


def _integer(text: str) -> int | str:
    return int(text) if re.fullmatch(r"[0-9]{1,9}", text) else text


def _count(limit: int) -> _Option:
    return _Option(f"an integer from 1 to {limit}", lambda value: type(value) is int and 1 <= value <= limit, _integer)


def _power_of_two(limit: int) -> _Option:
    count = _count(limit)
    return _Option(f"a power of two up to {limit}", lambda n: count.accepts(n) and n & (n - 1) == 0, _integer)


_FLAG = _Option(
    "true or false",
    lambda value: type(value) is bool,
    lambda text: {"true": True, "1": True, "false": False, "0": False}.get(text, text),
    lambda value: str(value).lower(),
)
_BLOCK = _Option(
    f"MxNxK, each a power of two up to {MAX_BLOCK}",
    lambda sizes: isinstance(sizes, tuple) and len(sizes) == 3 and all(map(_power_of_two(MAX_BLOCK).accepts, sizes)),
    lambda text: tuple(map(_integer, text.split("x"))),
    lambda sizes: "x".join(map(str, sizes)),
)
_MULTI_ROW = _Option(
    "never, always<1, 2 or 4> or adaptive<a count of blocks>, as in always2",
    lambda text: isinstance(text, str) and bool(re.fullmatch(r"never|always[124]|adaptive[1-9][0-9]{0,5}", text)),
)

_OPTIONS = {
    "block": _BLOCK,
    "warps": _power_of_two(16),
    "stages": _count(8),
    "split_k": _count(1024),
    "precision": _one_of("ieee", *FLOAT32_PRECISIONS, *CPU_PRECISIONS),
    "batch_invariant": _FLAG,
    "plane_dim": _power_of_two(64),
    "multi_row": _MULTI_ROW,
    "partition_buffering": _one_of("single", "double"),
    "loading_precompute": _one_of("never", "always"),
    "reader_mode": _one_of("strict", "relaxed"),
    "load_specialization": _FLAG,
    "order": _one_of("row", "col", "swizzle_row", "swizzle_col"),
    "swizzle": _count(1024),
    "cube_count": _one_of("from_problem", "flattened", "sm", "spread"),
    "partition": _count(1024),
    "x_swap": _FLAG,
    "x_scaling": _one_of("product", "operand", "native"),
    "x_unpack": _FLAG,
    "x_warp_split": _power_of_two(8),
    "x_dependent_launch": _FLAG,
    "x_tma_store": _FLAG,
}
_GROUPED = {
    "split_k": 1, "load_specialization": False, "cube_count": "flattened", "partition": 1,
    "x_unpack": False, "x_dependent_launch": False, "x_tma_store": False,
}  # fmt: skip


@dataclass(frozen=True)
class Strategy:
    """An algorithm with options. What is None is inferred; what is given is used or refused.

    Args:
        algorithm: `auto`, or one of `call/algorithms.py`.
        block: the M, N and K that one program takes in a step.
        warps: in a program.
        stages: how many K steps are in flight.
        split_k: into how many slices K is cut.
        precision: `ieee`; `tf32` or `flex32` for float32 on a GPU; `int16` or `int8` for activations on the CPU.
        batch_invariant: a row's result is the same whatever the other rows are.
        plane_dim: the warp size that the caller expects.
        multi_row: `never`, `always<n>` or `adaptive<n>`, for the rows of tiles that a warp takes.
        partition_buffering: `double` fetches the next K step into registers.
        loading_precompute: `always` carries pointers through the K loop, and `never` computes them again.
        reader_mode: `strict` refuses a block whose loads don't divide among the threads.
        load_specialization: some warps only load.
        order, swizzle: in which order blocks are taken, and the width of a swizzled strip.
        cube_count, partition: how blocks are dealt to programs, and how many at a time.
        x_swap, x_scaling, x_unpack, x_warp_split, x_dependent_launch, x_tma_store: tuning knobs, which hold for one
            release only. See docs/strategies.md.
    """

    algorithm: str = "auto"
    _: dataclasses.KW_ONLY
    block: tuple[int, int, int] | None = None
    warps: int | None = None
    stages: int | None = None
    split_k: int | None = None
    precision: str | None = None
    batch_invariant: bool | None = None
    plane_dim: int | None = None
    multi_row: str | None = None
    partition_buffering: str | None = None
    loading_precompute: str | None = None
    reader_mode: str | None = None
    load_specialization: bool | None = None
    order: str | None = None
    swizzle: int | None = None
    cube_count: str | None = None
    partition: int | None = None
    x_swap: bool | None = None
    x_scaling: str | None = None
    x_unpack: bool | None = None
    x_warp_split: int | None = None
    x_dependent_launch: bool | None = None
    x_tma_store: bool | None = None

    def __post_init__(self) -> None:
        if self.algorithm not in ALGORITHM_NAMES:
            raise InvalidConfigError(
                f"strategy: unknown algorithm {self.algorithm!r}; expected one of {', '.join(ALGORITHM_NAMES)}"
            )
        for name, value in self.options().items():
            if not _OPTIONS[name].accepts(value):
                raise InvalidConfigError(f"strategy: {name} is {value!r}; expected {_OPTIONS[name].expected}")

    @staticmethod
    def parse(text: "str | Strategy | None") -> "Strategy":
        """Reads `name` or `name:option=value,...`. None is `auto`."""
        if isinstance(text, Strategy):
            return text
        if text is not None and not isinstance(text, str):
            raise InvalidConfigError(f"strategy is a {type(text).__name__}; expected a string or a Strategy")
        return _parse("auto" if text is None else text)

    def options(self) -> dict[str, Any]:
        """The options that are set."""
        return {name: getattr(self, name) for name in _OPTIONS if getattr(self, name) is not None}

    def for_backward(self) -> "Strategy":
        """What reaches the backward pass, whose products have other shapes and so plan for themselves."""
        return Strategy(precision=self.precision, batch_invariant=self.batch_invariant)

    def option_against_grouping(self) -> str | None:
        """A block of a grouped product is a list of rows, which one program finds for itself and reads by pointers."""
        if self.algorithm != "auto" and ALGORITHMS[self.algorithm].reader.has_descriptors:
            return f"the descriptors of {self.algorithm}"
        others = (name for name, only in _GROUPED.items() if getattr(self, name) not in (None, only))
        return next((f"{name}={_OPTIONS[name].write(getattr(self, name))}" for name in others), None)

    def __str__(self) -> str:
        options = ",".join(f"{name}={_OPTIONS[name].write(value)}" for name, value in self.options().items())
        return f"{self.algorithm}:{options}" if options else self.algorithm


@functools.lru_cache(maxsize=1024)
def _parse(text: str) -> Strategy:
    if len(text) > MAX_LENGTH:
        raise InvalidConfigError(f"strategy has {len(text)} characters; expected at most {MAX_LENGTH}")
    algorithm, colon, rest = text.lower().partition(":")
    options: dict[str, Any] = {}
    for item in rest.split(",") if colon else ():
        name, equals, value = (part.strip() for part in item.partition("="))
        if name not in _OPTIONS:
            raise InvalidConfigError(
                f"strategy: unknown option {name!r} in {text!r}; expected one of {', '.join(_OPTIONS)}"
            )
        if name in options:
            raise InvalidConfigError(f"strategy: {name} is given twice in {text!r}; expected it once")
        bare_flag = not equals and _OPTIONS[name] is _FLAG
        options[name] = True if bare_flag else _OPTIONS[name].read(value)
    return Strategy(algorithm.strip(), **options)
