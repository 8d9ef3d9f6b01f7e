"""Evaluates straight-line PTX on arrays of 32-bit registers, after the PTX ISA's definition of each instruction."""

import re

import numpy as np
import torch

HALVES = {"f16x2": torch.float16, "bf16x2": torch.bfloat16}


def floats(bits, dtype):
    """The values of the low 8 or 16 bits."""
    return torch.from_numpy(bits.astype(np.uint8 if dtype.itemsize == 1 else np.uint16)).view(dtype).double()


def bits_of(values, dtype):
    return values.to(dtype).view(torch.uint16 if dtype.itemsize == 2 else torch.uint32).numpy().astype(np.uint64)


def prmt(a, b, selector):
    result = 0
    for place in range(4):
        nibble = selector >> 4 * place & 15
        byte = (b << 32 | a) >> 8 * (nibble & 7) & 0xFF
        result |= np.where(nibble & 8, (byte >> 7) * 0xFF, byte) << 8 * place
    return result


def lop3(a, b, c, table):
    terms = [(a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) for row in range(8)]
    return np.bitwise_or.reduce([term * (table >> row & 1) for row, term in enumerate(terms)])


def fma(dtype):
    def in_pairs(*operands):
        halves = ([floats(x >> shift, dtype) for x in operands] for shift in (0, 16))
        low, high = (bits_of(a * b + c, dtype) for a, b, c in halves)
        return high << 16 | low

    return in_pairs


def singles(bits):
    return torch.from_numpy(bits.astype(np.uint32)).view(torch.float32).double()


def to_pair(dtype):
    return lambda high, low: bits_of(singles(high), dtype) << 16 | bits_of(singles(low), dtype)


def e4m3_pair(x):
    low, high = (bits_of(floats(x >> shift, torch.float8_e4m3fn), torch.float16) for shift in (0, 8))
    return high << 16 | low


INSTRUCTIONS = {
    "mov.b32": lambda x: x,
    "and.b32": np.bitwise_and,
    "or.b32": np.bitwise_or,
    "xor.b32": np.bitwise_xor,
    "shl.b32": np.left_shift,
    "shr.b32": np.right_shift,
    "mul.lo.u32": np.multiply,
    "prmt.b32": prmt,
    "lop3.b32": lop3,
    "cvt.rn.f16x2.e4m3x2": e4m3_pair,
    "cvt.f32.f16": lambda x: bits_of(floats(x, torch.float16), torch.float32),
    "fma.rn.f32": lambda a, b, c: bits_of(singles(a) * singles(b) + singles(c), torch.float32),
    **{f"cvt.rn.{name}.f32": to_pair(dtype) for name, dtype in HALVES.items()},
    **{f"fma.rn.{name}": fma(dtype) for name, dtype in HALVES.items()},
}


def run(text, outputs, *inputs):
    """The output registers. Element i of each array is a thread in lane i % 32."""
    registers = {f"${outputs + index}": x.astype(np.uint64) for index, x in enumerate(inputs)}
    registers["%laneid"] = np.arange(len(inputs[0]), dtype=np.uint64) % 32

    def read(name):
        return np.full(len(inputs[0]), int(name, 0), np.uint64) if name[0].isdigit() else registers[name]

    for opcode, rest in re.findall(r"(?<=; )([a-z][\w.]+) ([^;]+)", text):
        names = re.findall(r"[^{}, ]+", rest)
        if rest.startswith("{"):  # `mov` takes a register apart
            registers[names[0]], registers[names[1]] = read(names[2]) & 0xFFFF, read(names[2]) >> 16
        else:
            registers[names[0]] = INSTRUCTIONS[opcode](*map(read, names[1:])) & 0xFFFFFFFF
    return [registers[f"${index}"] for index in range(outputs)]
