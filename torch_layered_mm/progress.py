"""Progress bars."""

import sys
from collections.abc import Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")


def with_bar(items: Sequence[T], title: str, unit: str, show: bool | None) -> Iterable[T]:
    """With `show` of None, the bar appears in a terminal or a notebook only."""
    if show is None:
        show = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if not show or not items:
        return items
    from tqdm import tqdm  # here, so that the GPU report runs on a machine without it

    return tqdm(items, desc=title, unit=unit)
