"""A cache of fixed shapes that stands in for transformers' `DynamicCache` during one token, so that the call replays.

The caller's cache stays what it was: after each token its tensors are views of the stand-in's.
"""

import mmap
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

LEAST_ROOM = 256  # positions


class _Layer(CacheLayerMixin):
    """It holds the positions from `offset` on. Its Python never changes, as the counts are tensors."""

    is_compileable = True

    def __init__(self, keys: Tensor, values: Tensor, seen: Tensor, offset: Tensor | int) -> None:
        self.keys, self.values, self.seen, self.offset = keys, values, seen, offset

    is_initialized = property(lambda self: True)  # type: ignore[assignment]
    is_sliding = property(lambda self: isinstance(self.offset, Tensor))

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        position = (self.seen - self.offset).view(1)
        return self.keys.index_copy_(2, position, key_states), self.values.index_copy_(2, position, value_states)  # type: ignore[union-attr]

    def get_mask_sizes(self, *query: Any) -> Any:
        return self.get_max_length(), self.offset

    def get_seq_length(self) -> Any:
        return self.seen

    def get_max_length(self) -> int:
        return self.keys.shape[2]  # type: ignore[union-attr]

    get_max_cache_shape = get_max_length  # its name in transformers 5.0

    def lazy_initialization(self, *states: Any) -> None:
        raise AssertionError("it is made with its tensors")


def can_stand_in_for(cache: Any) -> bool:
    def is_plain(layer: Any) -> bool:
        is_known = type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) and not getattr(layer, "record_past", False)
        return is_known and all(
            type(x) is Tensor and x.dim() == 4 and x.is_cpu and x.numel() for x in (layer.keys, layer.values)
        )

    if type(cache) is not DynamicCache or cache.offloading or not cache.layers or not all(map(is_plain, cache.layers)):
        return False
    layers: list[Any] = cache.layers
    return len({layer.get_seq_length() for layer in layers}) == 1


class StandIn:
    def __init__(self, cache: Any, expected: int = 0) -> None:
        """`expected` is a length that it is likely to reach. Few sizes are used, since each needs a tape."""
        self.length = cache.get_seq_length()
        room = max(LEAST_ROOM, 1 << max(self.length, expected - 1).bit_length())
        self._seen, self._limit = torch.tensor(self.length, device="cpu"), room
        offsets: dict[int, Tensor] = {}
        self._firsts, layers, self.width = [], [], room
        for layer in cache.layers:
            first, size, offset = self.length - layer.keys.shape[2], room, 0
            if layer.is_sliding:
                size = min(room, layer.sliding_window + LEAST_ROOM)
                offset = offsets.setdefault(layer.sliding_window, torch.tensor(first, device="cpu"))  # type: ignore[assignment]
                self._limit, self.width = min(self._limit, first + size), max(self.width, room + size)
            self._firsts.append(first)
            layers.append(_Layer(_with_room(layer.keys, size), _with_room(layer.values, size), self._seen, offset))
        self.cache, self._count = Cache(layers=layers), self._seen.numpy()  # type: ignore[arg-type]
        self._shown = [x for layer in cache.layers for x in (layer.keys, layer.values)]

    @property
    def is_full(self) -> bool:
        return self.length >= self._limit

    def continues(self, cache: Any) -> bool:
        """False once a beam search, a crop or an eager call has given that cache other tensors."""
        tensors = [x for layer in cache.layers for x in (getattr(layer, "keys", None), getattr(layer, "values", None))]
        is_same = [*map(id, tensors)] == [*map(id, self._shown)] and cache.get_seq_length() == self.length
        return is_same and not self.is_full and self._seen.is_inference() == torch.is_inference_mode_enabled()

    def advance(self) -> None:
        self.length += 1
        self._count[()] = self.length

    def show_in(self, cache: Any) -> None:
        own: Any
        for layer, own, first in zip(cache.layers, self.cache.layers, self._firsts, strict=True):
            start, stop = 0, self.length - first
            if layer.is_sliding:
                start, layer.cumulative_length = max(stop - layer.sliding_window + 1, 0), self.length
            layer.keys, layer.values = (
                own.keys.narrow(2, start, stop - start),
                own.values.narrow(2, start, stop - start),
            )
        self._shown = [x for layer in cache.layers for x in (layer.keys, layer.values)]


def _with_room(x: Tensor, size: int) -> Tensor:
    """The system gives a mapping its pages as they are first written, so the room takes no memory."""
    batch, heads, length, depth = x.shape
    memory = mmap.mmap(-1, batch * heads * size * depth * x.itemsize, access=mmap.ACCESS_COPY)
    whole = torch.frombuffer(memory, dtype=x.dtype).view(batch, heads, size, depth)
    whole[:, :, :length] = x
    return whole
