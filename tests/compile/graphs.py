"""Runs the pass on the graphs that Inductor would give it, without waiting for Inductor's C++ compiler."""

from collections import Counter

import torch
from torch._inductor.compile_fx import compile_fx
from torch._inductor.fx_passes.post_grad import view_to_reshape

from torch_layered_mm.compile.rewrite import rewrite


class Rewriter:
    """A backend that is Inductor up to the pass, and then runs the graph as it is."""

    def __init__(self):
        self.counts, self.graphs = [], []

    def __call__(self, module, inputs):
        with torch._functorch.config.patch(enable_autograd_cache=False):
            return compile_fx(module, inputs, inner_compile=self._rewrite, config_patches={"shape_padding": False})

    def _rewrite(self, module, inputs, **options):
        view_to_reshape(module)
        self.counts.append(rewrite(module.graph))
        self.graphs.append(module.graph)
        module.recompile()

        def run(arguments):
            return module(*arguments)

        run._boxed_call = True
        return run

    @property
    def total(self):
        return dict(sum(self.counts, Counter()))


def rewritten(function, **options):
    torch.compiler.reset()
    rewriter = Rewriter()
    return torch.compile(function, backend=rewriter, fullgraph=True, **options), rewriter
