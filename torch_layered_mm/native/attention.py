"""`layered::_attention`, which the pass puts in place of PyTorch's for a few queries, and its kernel's call."""

import functools
import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backends import current_backend
from ..backends.prepare import current_processor
from ..cpu import threads
from ..op.library import library
from ..replaying.steps import Place
from .direct import CPU, Layout

if TYPE_CHECKING:
    from ..replaying.launches import Draft

TENSORS = ("query", "key", "value", "mask")


def _attention(query: Tensor, key: Tensor, value: Tensor, mask: Any = None, **options: Any) -> Tensor:
    """The result is (batch, queries, heads, depth)."""
    heads = F.scaled_dot_product_attention(query, key, value, mask, **options, enable_gqa=True)
    return heads.transpose(1, 2).contiguous()


library.define(
    "_attention(Tensor query, Tensor key, Tensor value, Tensor? mask=None, *, bool is_causal=False, float? scale=None) "
    "-> Tensor"
)
library.impl("_attention", _attention, "CompositeExplicitAutograd")
torch.library.register_fake(
    "layered::_attention", lambda query, *_, **__: query.new_empty(query.transpose(1, 2).shape), lib=library
)
ATTENTION = torch.ops.layered._attention.default


class DirectAttention:
    """As `DirectCall`. It takes the addresses of the given tensors, and then the output's."""

    def __init__(self, layouts: Sequence[Layout | None], options: dict[str, Any]) -> None:
        self.layouts, self.options = tuple(layouts), options

    def __repr__(self) -> str:
        return f"DirectAttention({self.layouts!r}, {self.options!r})"

    def draft(self) -> "Draft | None":
        """Its places' storages number the addresses."""
        if not current_processor(CPU).instruction_sets:
            return None
        from ..replaying.attending import draft_attention  # it needs llvmlite

        places: list[Any] = [x and Place(at, *x, 0) for at, x in enumerate(self.layouts)]
        _, heads, rows, depth = places[0].shape
        strides = rows * heads * depth, depth, heads * depth, 1
        out = places[0]._replace(storage=sum(map(bool, places)), strides=strides)
        return draft_attention(out, *places, self.options["is_causal"], self.options["scale"])  # type: ignore[call-arg]

    @functools.cached_property
    def _launch(self) -> tuple[Any, Any, list[Any], list[tuple[int, int]]] | None:
        if (draft := self.draft()) is None:
            return None
        from ..cpu.compiler import load

        words = [*draft.words]
        slots = [(at, word.storage) for at, word in enumerate(words) if isinstance(word, Place)]
        entry = load([draft.function], current_processor(CPU).instruction_sets[0])
        return entry, struct.Struct(f"={len(words)}q").pack, words, slots

    def __call__(self, *addresses: int) -> bool:
        if current_backend() != "auto" or self._launch is None:
            return False
        entry, pack, words, slots = self._launch
        words = [threads.lost, *words[1:]]
        for at, slot in slots:
            words[at] = addresses[slot]
        entry(pack(*words))  # it writes its status into those bytes, which nothing else has
        return True


def attention_of(tensors: Sequence[Any], options: dict[str, Any]) -> DirectAttention | None:
    """From fake tensors, if the kernel takes them. Their sizes must be fixed."""
    from torch.fx.experimental.symbolic_shapes import is_concrete_int

    given = [x for x in tensors if x is not None]
    are_floats = all(x.is_cpu and x.dtype in (torch.float32, torch.bfloat16, torch.float16) for x in given)
    if not are_floats or not all(is_concrete_int(size) for x in given for size in (*x.shape, *x.stride())):
        return None
    layouts = [None if x is None else (x.dtype, (*map(int, x.shape),), (*map(int, x.stride()),)) for x in tensors]
    call = DirectAttention(layouts, options)
    return call if call.draft() else None
