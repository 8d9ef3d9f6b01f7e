"""A slow float64 decoder, written from the definitions of the formats. It shares no code with the package."""

import re

import numpy as np
import torch

NF4 = [
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635, -0.18477343022823334,
    -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
]  # fmt: skip
BITS = {"int8": 8, "int4": 4, "int2": 2, "uint8": 8, "uint4": 4, "uint2": 2, "e4m3": 8, "e5m2": 8, "e2m1": 4, "nf4": 4}
FP4 = [float(np.float32(sign * value / 12)) for sign in (1, -1) for value in (0, 0.0625, 8, 12, 4, 6, 2, 3)]
TABLES = {"nf4": NF4, "fp4": FP4, "iq4": [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]}
ALL_BITS = BITS | dict.fromkeys(TABLES, 4)  # the fuzzers draw from `BITS`, where nf4 stands for every table
# Codes in two planes, with the bits of the first; and formats with two levels of scales, with their runs.
LOW_BITS = {f"{kind}{bits}": low for kind in ("int", "uint") for bits, low in ((3, 2), (5, 4), (6, 4))}
RUNS = {"uint2k16": 16, "int3k16": 16, "uint4k32": 32, "uint5k32": 32, "int6k16": 16, "iq4k32": 32}
LATTICES = {"iq2k16": 16, "iq3xk32": 32, "iq3sk32": 32}  # whose values the gguf package is the judge of
LAYERED = [*LOW_BITS, *RUNS]
SPELLED = {"mxfp4": "e2m1-b1x32", "mxfp8": "e4m3-b1x32", "nvfp4": "e2m1-b1x16", "channel": "b1x0", "tensor": "b0x0"}


def base_of(value):
    return value.partition("k")[0]


def bits_of(value):
    return ALL_BITS.get(base_of(value)) or int(base_of(value)[-1])


def unit_of(value, store):
    """The fewest values that fill every part."""
    low = LOW_BITS.get(base_of(value), 0)
    return max(8 * store.itemsize // (bits_of(value) - low), RUNS.get(value, 0))


def code_value(value, code):
    value = base_of(value)
    if value in TABLES:
        return TABLES[value][code]
    if "int" in value:
        return code - (value[0] == "i") * (code >> bits_of(value) - 1 << bits_of(value))
    exponent_bits, mantissa_bits = int(value[1]), int(value[3])
    sign, rest = divmod(code, 1 << exponent_bits + mantissa_bits)
    exponent, mantissa = divmod(rest, 1 << mantissa_bits)
    if value == "e4m3" and rest == 127:
        return np.nan
    if value == "e5m2" and exponent == 31:
        return np.nan if mantissa else (-1) ** sign * np.inf
    bias = 2 ** (exponent_bits - 1) - 1
    return (-1) ** sign * ((exponent > 0) + mantissa / 2**mantissa_bits) * 2.0 ** (max(exponent, 1) - bias)


def parse(scheme):
    text = re.sub("|".join(SPELLED), lambda match: SPELLED[match[0]], str(scheme)).replace("-g", "-b1x")
    value, level, *mn = text.split("-")
    return value, [int(size) for size in level[1:].split("x")], bool(mn)


def spread(part, scheme, shape):
    """A scale or a zero for each value of a (*batch, free, K) tensor."""
    blocks = parse(scheme)[1]
    part = part.reshape((1,) * (len(shape) - part.dim()) + part.shape)
    for dim, block in enumerate([1] * (len(shape) - len(blocks)) + blocks):
        if part.shape[dim] > 1:
            part = part.index_select(dim, torch.arange(shape[dim]) // block)
    return part.expand(shape)


def scale_values(scale):
    if scale.dtype in (torch.uint8, torch.float8_e8m0fnu):
        byte = scale.view(torch.uint8).double()
        return torch.where(byte == 255, torch.nan, 2 ** (byte - 127))
    return scale.double()


def code_values(codes, scheme, high_codes=None):
    value, _, mn = parse(scheme)
    bits, width = bits_of(value), codes.itemsize * 8

    def fields_of(plane, bits):
        words = (plane.view(torch.uint8) if width == 8 else plane).long()
        words = words.mT if mn else words
        return torch.stack([words >> shift & 2**bits - 1 for shift in range(0, width, bits)], -1).flatten(-2)

    fields = fields_of(codes, low := LOW_BITS.get(base_of(value), bits))
    fields = fields if high_codes is None else fields + (fields_of(high_codes, bits - low) << low)
    table = torch.tensor([code_value(value, code) for code in range(2**bits)], dtype=torch.float64)
    return table[fields.mT if mn else fields]


def decode(codes, scale, zero, scheme, high_codes=None, sub_scale=None):
    """The values of (*batch, free, K) parts."""
    values = code_values(codes, scheme, high_codes)
    scale = spread(scale_values(scale), scheme, values.shape)
    zero = 0 if zero is None else spread(zero.double(), scheme, values.shape)
    if sub_scale is None:
        return (values - zero) * scale
    value, _, mn = parse(scheme)
    factors = sub_scale.long().repeat_interleave(RUNS[value], -1 - mn)
    if value[0] != "u":
        return values * factors * scale
    size = 16**sub_scale.itemsize
    return values * (factors % size) * scale - (factors // size % size) * zero


def values_of(x):
    """The float64 values of a dense tensor or a QuantizedTensor."""
    if not hasattr(x, "codes"):
        return x.double()

    def turn(part):
        if part is None or part.dim() == 0:
            return part
        return part[None] if part.dim() == 1 else part.mT if x.k_dim == -2 else part

    stored = decode(turn(x.codes), turn(x.scale), turn(x.zero), x.scheme, turn(x.high_codes), turn(x.sub_scale))
    if x.global_scale is not None:
        stored = stored * turn(x.global_scale).double()
    values = stored.clone()
    if x.order is not None:
        values[..., x.order.long()] = stored
    return values[0] if x.dim() == 1 else turn(values)


def random_parts(scheme, shape, store=torch.uint8, scale_dtype=torch.float32):
    """Finite (*batch, free, K) parts, with scales that are powers of two."""
    value, blocks, mn = parse(scheme)
    words = list(shape)
    words[-1 - mn] = words[-1 - mn] * ALL_BITS[value] // 8
    codes = torch.randint(256, words, dtype=torch.uint8)
    if value in ("e4m3", "e5m2"):
        codes &= 0xBF
    if store != torch.uint8:
        codes = codes.mT.contiguous().view(store).mT if mn else codes.view(store)
    blocks = [1] * (len(shape) - len(blocks)) + blocks
    counts = [-(-size // block) if block else 1 for size, block in zip(shape, blocks, strict=True)]
    exponents = torch.randint(-2, 2, counts)
    scale = (exponents + 127).byte() if scale_dtype == torch.uint8 else (2.0**exponents).to(scale_dtype)
    zero = torch.randint(2 ** ALL_BITS[value], counts, dtype=torch.uint8) if value[0] == "u" else None
    return codes, scale, zero


def assert_close(actual, expected, tolerance=1e-5):
    """Every element is within a fraction of the largest one."""
    assert actual.shape == expected.shape
    bound = tolerance * expected.abs().max().item() if expected.numel() else 0
    torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=bound)
