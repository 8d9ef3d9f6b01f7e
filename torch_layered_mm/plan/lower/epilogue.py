"""The epilogue's config, for whichever launch finishes the sums."""

from ...call.call import TERMS
from ..problem.problem import Problem
from .config import EpilogueConfig
from .launch import Binder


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
