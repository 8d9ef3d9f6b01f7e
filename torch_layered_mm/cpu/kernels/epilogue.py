"""The epilogue: alpha, bias, activation and residual on a block's totals, and one rounding on the way out."""

from ...call.activations import sums_per_output
from ..config import NOT_FINITE, EpilogueConfig, ViewConfig
from .activations import ON_VECTORS
from .builder import F32, I32, Builder, Value, vector
from .numbers import from_float32
from .tile import INSTRUCTION_SETS
from .views import View, begin_task, row_at


def generate(name: str, config: EpilogueConfig) -> Builder:
    b, isa = Builder(), INSTRUCTION_SETS[config.instruction_set]
    call, task = begin_task(b, name)
    n, rows, totals = call["n"], task["rows"], task["totals"]
    first_column, columns = task["first_column"], task["columns"]
    gate = sums_per_output(config.activation)
    count = isa.lanes * gate

    def view(part: ViewConfig | None, size: Value) -> View | None:
        return part and View(part, call, task, axis=1, size=size)

    alpha, bias, residual = view(config.alpha, n), view(config.bias, n), view(config.residual, n // gate)
    out = View(config.out, call, task, axis=1, size=n // gate)
    seen = [b.constant(vector(F32, count), 0)]  # NaN once a sum is not finite
    with b.loop(0, rows, carried=seen) as index, b.loop(0, columns, count, seen) as offset:
        row, column = row_at(task, index, config.gathered), first_column + offset
        place = (offset // isa.columns * rows + index) * isa.columns + offset % isa.columns
        y = b.load(vector(F32, count), totals + 4 * place)
        if config.reports_overflow:
            nan_unless_finite = y * 0
            y, seen[0] = y + nan_unless_finite, seen[0] + nan_unless_finite
        if alpha:
            y *= alpha.load(row, column, count=count)
        if bias:
            y += bias.load(row, column, count=count)
        y = ON_VECTORS[config.activation](y)
        if residual:
            y += residual.load(row, column // gate, count=isa.lanes)
        out.store(row, column // gate, values=from_float32(y, config.out.dtype))
    b.finish(b.select(b.reduce("or", seen[0].is_nan().to(I32)).equals(0), 0, NOT_FINITE))
    return b
