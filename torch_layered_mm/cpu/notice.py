"""Says that the kernels are lost, since nothing but the speed would show it."""

import warnings

_said = False


def warn_once(reason: str) -> None:
    """A flag of our own, as Python forgets the warnings that it has shown whenever a library touches its filters."""
    global _said
    if not _said:
        _said = True
        warnings.warn(
            f"quantized products on the CPU run on PyTorch's operations, which is much slower: {reason}. "
            "LAYERED_MM_BACKEND=reference chooses them without this warning",
            stacklevel=1,
        )
