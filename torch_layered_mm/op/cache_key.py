"""Keeps Inductor's disk cache from serving graphs that another version of this package traced.

Its key holds the operator's name, but not the backward formula or the unwrapping of a `QuantizedTensor`.
"""

import functools
import hashlib
import os
from pathlib import Path

import torch

from .. import torch_private
from ..backends import current_backend
from ..backends.prepare import current_processor
from ..errors import UnavailableError
from ..version import __version__

_ENTRY = "torch.ops.layered.mm"


@functools.cache
def fingerprint() -> str:
    """The version, and a digest of the sources for installations between releases."""
    digest = hashlib.sha256()
    package = Path(__file__).parents[1]
    for path in sorted([*package.rglob("*.py"), *package.rglob("*.h")]):
        digest.update(path.read_bytes())
    return f"{__version__}+{digest.hexdigest()[:16]}"


def enter_cache_key() -> None:
    if not torch_private.inductor_is_imported():
        return
    config = torch_private.inductor_config
    if (entries := getattr(config, "unsafe_marked_cacheable_functions", None)) is None:
        raise UnavailableError(f"torch {torch.__version__} can't key its compile cache by this package's version")
    # A C++ wrapper holds the kernels themselves.
    sets, limit = current_processor(torch.device("cpu")).instruction_sets, os.environ.get("ATEN_CPU_CAPABILITY")
    if entries.get(_ENTRY) != (key := repr((fingerprint(), current_backend(), sets, limit))):
        # PyTorch caches the settings that it hashes, and notices an assignment but not a change in place.
        config.unsafe_marked_cacheable_functions = {**entries, _ENTRY: key}
