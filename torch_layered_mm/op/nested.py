"""Refuses nested tensors by name. A jagged one would otherwise answer that it doesn't know the operator."""

from typing import Any, NoReturn

import torch

from ..call.checks import nested_error
from ..torch_private import JaggedTensor, are_present


def refuse_nested(library: torch.library.Library, name: str) -> None:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise nested_error(f"an argument of {name}")

    for key in ("NestedTensorCPU", "NestedTensorCUDA"):
        library.impl(name, refuse, key)
    if are_present(JaggedTensor):
        torch.library.register_torch_dispatch(f"{library.ns}::{name}", JaggedTensor, refuse, lib=library)
