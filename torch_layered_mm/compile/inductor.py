"""The pass as Inductor takes it, and the backend that gives it to Inductor."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from .. import torch_private
from ..op.cache_key import fingerprint
from .rewrite import rewrite

log = logging.getLogger(__package__)

# After autograd both passes are plain functional graphs, subclasses and autocast are gone, and a value that the
# backward pass needs has a second reader. Before Inductor's own patterns, every product is still an `mm` of some kind.
HOOK = "post_grad_custom_pre_pass"


class LayeredPass(torch_private.CustomGraphPass):  # type: ignore[name-defined]
    """Rewrites a graph's products to `torch.ops.layered.mm`, and folds their epilogues into them.

    It is a value for Inductor's option `post_grad_custom_pre_pass`.

    Args:
        after: another such pass, to run first.
    """

    def __init__(self, after: Callable[[fx.Graph], None] | None = None) -> None:
        self._after = [] if after is None else list(after) if isinstance(after, Sequence) else [after]

    def __call__(self, graph: fx.Graph) -> None:
        for other in self._after:
            other(graph)
        counts = rewrite(graph)
        log.info("%s", ", ".join(f"{what}: {count}" for what, count in sorted(counts.items())) or "nothing to rewrite")

    def uuid(self) -> str | None:
        """What Inductor's cache knows the pass by. None turns the cache off, as the other pass alone would."""
        others = [other.uuid() if hasattr(other, "uuid") else None for other in self._after]
        return repr((fingerprint(), *others)) if all(others) else None


def backend(
    module: fx.GraphModule, inputs: Sequence[Any], *, mode: str | None = None, options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """The entry point that `torch.compile` finds.

    Args:
        module, inputs: the graph and its example inputs.
        mode, options: Inductor's.
    """
    options = {"shape_padding": False, **(options or {})}  # padding is for cuBLAS, and would come between the nodes
    options[HOOK] = LayeredPass(after=options.get(HOOK, getattr(torch_private.inductor_config, HOOK)))
    return torch_private.Inductor(mode, options, None)(module, inputs)
