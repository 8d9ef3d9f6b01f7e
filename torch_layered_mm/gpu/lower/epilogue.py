"""The epilogue's config, for whichever launch finishes the sums."""

from ...call.call import TERMS
from ...problem.problem import Problem
from ..select.selection import Selection
from .config import EpilogueConfig
from .launch import Binder, Descriptor


def epilogue_config(problem: Problem, binder: Binder) -> EpilogueConfig:
    layouts = problem.layouts()
    views = {
        name: binder.view(name, layouts[name], problem.shape(name), "mn") for name in (*TERMS, "out") if name in layouts
    }
    if problem.writer:
        binder.divides("n", problem.writer.line_size)
    if (sums := problem.sums_per_output) > 1:  # the output's and the residual's lines divide what is left of N
        for name in ("out", "residual"):
            if name in views and views[name].col.is_contiguous:
                binder.divides("n", sums * binder.pointers[name].alignment // layouts[name].dtype.itemsize)
    function = problem.writer.function if problem.writer else None
    alpha, bias, residual = map(views.get, TERMS)
    return EpilogueConfig(
        problem.epilogue_dtype, problem.activation, sums, alpha, bias, residual, views["out"], function
    )


def with_tma_store(epilogue: EpilogueConfig, selection: Selection, binder: Binder) -> EpilogueConfig:
    """Each piece of a block leaves in one asynchronous copy."""
    m, n = selection.problem.shape("out")
    box = selection.block[0], selection.block[1] // (epilogue.pieces * epilogue.sums_per_output)
    descriptor = Descriptor((m, n), (n, 1), box, follows_m=True)
    binder.pointers["out"] = binder.pointers["out"]._replace(descriptor=descriptor)
    return epilogue._replace(descriptor=selection.problem.out.dtype)
