"""llvmlite's IR builder with Python's operators, so that generated code reads like the code that it generates."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

from llvmlite import ir

from ...integers import cdiv

I8, I16, I32, I64 = map(ir.IntType, (8, 16, 32, 64))
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()
POINTER, VOID = ir.PointerType(), ir.VoidType()

Type: TypeAlias = Any
ValueLike: TypeAlias = "Value | int | float"


def vector(element: Type, count: int) -> Type:
    return ir.VectorType(element, count)


def _width(element: Type) -> int:
    return element.width if isinstance(element, ir.IntType) else {F16: 16, F32: 32, F64: 64}[element]


def _arithmetic(integers: str, floats: str = "", reflected: bool = False) -> Any:
    def method(self: "Value", other: ValueLike) -> "Value":
        operands = self.raw, self.b.like(self, other).raw
        emit = getattr(self.b.ir, floats if self.is_float else integers)
        return Value(self.b, emit(*(operands[::-1] if reflected else operands)))

    return method


def _comparison(symbol: str) -> Any:
    def method(self: "Value", other: ValueLike) -> "Value":
        emit = self.b.ir.fcmp_ordered if self.is_float else self.b.ir.icmp_signed
        return Value(self.b, emit(symbol, self.raw, self.b.like(self, other).raw))

    return method


class Value:
    """A scalar or a vector at run time. An address is an int64. `//`, `%` and `>>` are unsigned."""

    def __init__(self, b: "Builder", raw: Any) -> None:
        self.b, self.raw, self.type = b, raw, raw.type
        self.count: int = getattr(raw.type, "count", 0)  # 0 for a scalar
        self.element: Type = raw.type.element if self.count else raw.type
        self.is_float = not isinstance(self.element, ir.IntType)

    __add__ = __radd__ = _arithmetic("add", "fadd")
    __sub__, __rsub__ = _arithmetic("sub", "fsub"), _arithmetic("sub", "fsub", reflected=True)
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __truediv__, __rtruediv__ = _arithmetic("", "fdiv"), _arithmetic("", "fdiv", reflected=True)
    __floordiv__, __rfloordiv__ = _arithmetic("udiv"), _arithmetic("udiv", reflected=True)
    __mod__ = _arithmetic("urem")
    __and__, __or__, __xor__ = _arithmetic("and_"), _arithmetic("or_"), _arithmetic("xor")
    __lshift__, __rshift__, signed_shift = _arithmetic("shl"), _arithmetic("lshr"), _arithmetic("ashr")
    __lt__, __le__, __gt__, __ge__, equals = map(_comparison, ("<", "<=", ">", ">=", "=="))

    def __bool__(self) -> bool:
        raise TypeError("a Value is known only when the kernel runs; use Builder.when or Builder.select")

    def is_nan(self) -> "Value":
        return Value(self.b, self.b.ir.fcmp_unordered("uno", self.raw, self.raw))

    def view(self, element: Type) -> "Value":
        """The same bits, as elements of another type."""
        count = self.count * _width(self.element) // _width(element)  # a scalar stays one
        return Value(self.b, self.b.ir.bitcast(self.raw, vector(element, count) if count else element))

    def to(self, element: Type, signed: bool = True) -> "Value":
        """Converts each element. `signed` says how to read an integer."""
        if element == self.element:
            return self
        grows, to_float = _width(element) > _width(self.element), not isinstance(element, ir.IntType)
        if self.is_float:
            name = "fptosi" if not to_float else "fpext" if grows else "fptrunc"
        elif to_float:
            name = "sitofp" if signed else "uitofp"
        else:
            name = "trunc" if not grows else "sext" if signed else "zext"
        return Value(self.b, getattr(self.b.ir, name)(self.raw, vector(element, self.count) if self.count else element))

    def splat(self, count: int) -> "Value":
        return Value(self.b, self.b.ir.bitcast(self.raw, vector(self.type, 1))).pick([0] * count)

    def pick(self, indices: Iterable[int], second: "Value | None" = None) -> "Value":
        """The elements at these positions of this vector, followed by `second`."""
        positions, other = list(indices), self if second is None else second
        return Value(self.b, self.b.ir.shuffle_vector(self.raw, other.raw, vector(I32, len(positions))(positions)))


class Builder:
    """Writes a module. Every function in it takes int64 arguments and returns one."""

    def __init__(self) -> None:
        self.module, self.ir = ir.Module(), ir.IRBuilder()

    def function(self, name: str, arguments: int) -> list[Value]:
        """Starts a function, and gives its arguments."""
        function = ir.Function(self.module, ir.FunctionType(I64, [I64] * arguments), name)
        function.attributes.add("nounwind")
        function.attributes.alignstack = 64  # or half of the spilled vectors straddle two cache lines
        self.ir.position_at_end(function.append_basic_block())
        return [Value(self, argument) for argument in function.args]

    def finish(self, result: ValueLike = 0) -> None:
        self.ir.ret(self.index(result).raw)

    def address_of(self, function: str) -> Value:
        return Value(self, self.ir.ptrtoint(self.module.globals[function], I64))

    def call(self, name: str, result: Type, *arguments: ValueLike, **flags: Any) -> Value:
        """Calls an intrinsic, or a function of this module, of another or of the process."""
        raw = [self.index(argument).raw for argument in arguments]
        if name not in self.module.globals:
            ir.Function(self.module, ir.FunctionType(result, [argument.type for argument in raw]), name)
        return Value(self, self.ir.call(self.module.globals[name], raw, **flags))

    def constant(self, kind: Type, value: float | Sequence[float]) -> Value:
        return Value(self, kind(value))

    def index(self, value: ValueLike) -> Value:
        return value if isinstance(value, Value) else self.constant(I64, value)

    def like(self, model: Value, value: ValueLike) -> Value:
        return value if isinstance(value, Value) else self.constant(model.type, value)

    # Arithmetic that has no operator

    def math(self, name: str, first: Value, *others: ValueLike) -> Value:
        """An element-wise intrinsic, such as `fma` or `smin`."""
        return self.call(f"llvm.{name}.{_suffix(first)}", first.type, first, *(self.like(first, x) for x in others))

    def fma(self, left: Value, right: ValueLike, addend: ValueLike) -> Value:
        return self.math("fma", left, right, addend)

    def minimum(self, left: Value, right: ValueLike) -> Value:
        return self.math("smin", left, right)

    def maximum(self, left: Value, right: ValueLike) -> Value:
        return self.math("smax", left, right)

    def reduce(self, name: str, values: Value) -> Value:
        return self.call(f"llvm.vector.reduce.{name}.{_suffix(values)}", values.element, values)

    def select(self, condition: Value, yes: ValueLike, no: ValueLike) -> Value:
        model = yes if isinstance(yes, Value) else self.index(no)
        return Value(self, self.ir.select(condition.raw, self.like(model, yes).raw, self.like(model, no).raw))

    def concatenate(self, parts: Sequence[Value]) -> Value:
        if len(parts) == 1:
            return parts[0]
        low, high = self.concatenate(parts[: len(parts) // 2]), self.concatenate(parts[len(parts) // 2 :])
        return low.pick(range(2 * low.count), high)

    def opaque(self, value: Value, register: str = "r") -> Value:
        """The same value, in a register of this class. LLVM can't see through it, and so leaves its arithmetic be."""
        kind = ir.FunctionType(value.type, [value.type])
        return Value(self, self.ir.asm(kind, "", f"={register},0", [value.raw], False))

    # Memory. Nothing is assumed of an address's alignment.

    def _pointer(self, address: Value) -> Value:
        return Value(self, self.ir.inttoptr(address.raw, POINTER))

    def load(self, kind: Type, address: Value) -> Value:
        return Value(self, self.ir.load(self._pointer(address).raw, typ=kind, align=1))

    def store(self, address: Value, value: ValueLike) -> None:
        self.ir.store(self.index(value).raw, self._pointer(address).raw, align=1)

    def set_bits(self, address: Value, bits: Value) -> None:
        self.ir.atomic_rmw("or", self._pointer(address).raw, bits.raw, "monotonic")

    def prefetch(self, address: Value, level: int = 2) -> None:
        """Into that level of the cache. Any address will do: a prefetch never faults."""
        flags = (self.constant(I32, flag) for flag in (0, 4 - level, 1))  # to read, its locality, data
        self.call("llvm.prefetch.p0", VOID, self._pointer(address), *flags)

    def stack(self, size: int) -> Value:
        """The address of a few bytes that last until the function returns."""
        start = ir.IRBuilder()
        start.position_at_start(self.ir.function.entry_basic_block)
        slot = start.alloca(ir.ArrayType(I64, cdiv(size, 8)))
        self.ir.position_at_end(self.ir.block)
        return Value(self, self.ir.ptrtoint(slot, I64))

    # Control flow. `carried` holds the variables that the body assigns: it replaces the list's items.

    @contextmanager
    def when(self, condition: Value, carried: list[Value] | None = None, rarely: bool = False) -> Iterator[None]:
        carried = carried or []
        before, unchanged = self.ir.block, list(carried)
        body, after = self.ir.append_basic_block(), self.ir.append_basic_block()
        branch = self.ir.cbranch(condition.raw, body, after)
        if rarely:
            branch.set_weights([1, 1000])
        self.ir.position_at_end(body)
        yield
        last = self.ir.block
        self.ir.branch(after)
        self.ir.position_at_end(after)
        carried[:] = [self._phi((old, before), (new, last)) for old, new in zip(unchanged, carried, strict=True)]

    @contextmanager
    def loop(
        self, start: ValueLike, stop: ValueLike, step: ValueLike = 1, carried: list[Value] | None = None
    ) -> Iterator[Value]:
        """`for index in range(start, stop, step)`, which must not be empty."""
        carried = carried or []
        before, body = self.ir.block, self.ir.append_basic_block()
        self.ir.branch(body)
        self.ir.position_at_end(body)
        index, *carried[:] = phis = [self._phi((value, before)) for value in (self.index(start), *carried)]
        yield index
        following = index + step
        for phi, value in zip(phis, (following, *carried), strict=True):
            phi.raw.add_incoming(value.raw, self.ir.block)
        after = self.ir.append_basic_block()
        self.ir.cbranch((following < stop).raw, body, after)
        self.ir.position_at_end(after)

    def _phi(self, *incoming: tuple[Value, Any]) -> Value:
        phi = self.ir.phi(incoming[0][0].type)
        for value, block in incoming:
            phi.add_incoming(value.raw, block)
        return Value(self, phi)


def _suffix(value: Value) -> str:
    element = f"{'f' if value.is_float else 'i'}{_width(value.element)}"
    return f"v{value.count}{element}" if value.count else element
