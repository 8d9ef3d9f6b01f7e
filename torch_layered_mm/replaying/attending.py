"""The array of the attention kernel, for the sizes at which it beats PyTorch's."""

from .kernels.attention import attention
from .kernels.nest import LANES
from .launches import Draft, draft_over_rows, float_bits
from .steps import Place

MAX_SCORES = 2**12  # of a head. With more, PyTorch's blocked attention is as fast


def draft_attention(
    out: Place, q: Place, k: Place, v: Place, mask: Place | None, is_causal: bool, scale: float | None
) -> Draft | None:
    """Each is (batch, heads, positions, depth). Several heads of the queries may share one of the keys."""
    (batch, heads, rows, depth), (_, shared, count, _) = q.shape, k.shape
    is_small = rows <= LANES or rows * count <= MAX_SCORES
    is_plain = k.shape == v.shape and k.shape[0] == batch and not depth % LANES and LANES <= count < 2**31
    tensors = [out, q, k, v, *([mask.expanded((batch, heads, rows, count))] if mask else [])]
    if not is_small or not is_plain or any(x.strides[-1] != 1 or not x.size for x in tensors):
        return None
    places: list[Place] = []
    group = heads // shared
    for x in tensors:  # as (batch, the keys' head, the queries' head among those, row)
        first, head, row, _ = x.strides
        strides = (first, head, 0, 0, 1) if len(places) in (2, 3) else (first, head * group, head, row, 1)
        places.append(x._replace(shape=(batch, shared, group, rows, depth), strides=strides))
    steps = (x.strides[2] * x.dtype.itemsize for x in (k, v))
    extras = float_bits(depth**-0.5 if scale is None else scale), count, *steps
    # Much of a cache is masked, and a thread only repays what isn't.
    return draft_over_rows((attention, depth, is_causal), places, extras, count // 2, keeps=1 + is_causal)
