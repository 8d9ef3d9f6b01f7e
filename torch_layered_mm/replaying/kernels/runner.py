"""The loop over a tape's kernels, and the kernel that runs several products in one parallel region."""

from llvmlite import ir

from ...cpu.config import CALL_FIELDS, PART
from ...cpu.kernels.builder import I32, I64, Builder, Value

MAX_WORDS = 768  # of a kernel's array


def _call(entry: Value, array: Value) -> Value:
    function = entry.b.ir.inttoptr(entry.raw, ir.FunctionType(I32, [I64]).as_pointer())
    return Value(entry.b, entry.b.ir.call(function, [array.raw])).to(I64)


def runner(name: str) -> Builder:
    """Runs the kernels from `first` on, and returns the first that has no entry or gives a status, or else `end`.

    The table has each one's entry and first word. A word is a value plus one of the call's `bases`, so a tape is never
    written, and threads can share it.
    """
    b = Builder()
    table, values, choices, bases, first, end = b.function(name, 6)
    array = b.stack(8 * MAX_WORDS)
    with b.loop(first, end) as index:
        entry, start, stop = (b.load(I64, table + 16 * index + at) for at in (0, 8, 24))
        with b.when(entry > 0, status := [b.index(1)]):
            with b.loop(start, stop) as word:
                base = b.load(I64, bases + 8 * b.load(I32, choices + 4 * word).to(I64))
                b.store(array + 8 * (word - start), b.load(I64, values + 8 * word) + base)
            status[0] = _call(entry, array)
        with b.ir.if_then((status[0] > 0).raw):
            b.finish(index)
    b.finish(end)
    return b


def together(name: str) -> Builder:
    """Its array: the threads, the most that are worth it, the status and the count of products. Each of those then has
    its entry, the length of its array, and that array.
    """
    b = Builder()
    first, last, array = b.function(worker := f"{name}_worker", 3)
    own, parts = b.stack(8 * MAX_WORDS), b.load(I64, array)
    with b.loop(first, last) as part, b.loop(0, b.load(I64, array + 24), carried=(member := [array + 32])):
        length = 8 * b.load(I64, member[0] + 8)
        b.call("memcpy", I64, own, member[0] + 16, length)
        b.store(own + 8 * CALL_FIELDS.index("share"), part * PART + parts)
        with b.when(_call(b.load(I64, member[0]), own) > 0, rarely=True):
            b.store(array + 16, 1)
        member[0] += 16 + length
    b.finish()

    (array,) = b.function(name, 1)
    b.store(array, parts := b.minimum(b.load(I64, array), b.load(I64, array + 8)))
    b.call("torch_parallel_for", I32, 0, parts, 1, b.address_of(worker), array)
    b.finish(b.load(I64, array + 16))
    return b
