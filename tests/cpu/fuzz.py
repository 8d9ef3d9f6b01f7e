"""A differential fuzzer for the CPU kernels. Every tensor ends, or begins, at an unreadable page.

    python -m tests.cpu.fuzz 0 20000 [--instruction-set avx2]

Neighbouring seeds share their dtypes, schemes and layouts, and so most of their machine code.
"""

import argparse
import math
import random
import traceback
from collections import Counter

import torch

import torch_layered_mm as lmm
from tests.cpu.bounds import check
from tests.gpu.kernels.operands import ACTIVATIONS, Operand, column_major, dense, integers, quantized, suited
from tests.quant.reference import BITS, LAYERED, decode, parse, unit_of

FAMILY = 20
FLOATS = [torch.float32, torch.bfloat16, torch.float16]
LEVELS = ["g16", "g32", "g32", "g64", "g128", "g128", "g96", "g256", "g20", "g7", "channel", "tensor"]
LEVELS += ["b128x128", "b16x32", "b3x48", "b128x1", "b16x1", "b0x1", "b2x1x32"]
SCALES = [*FLOATS, *FLOATS, torch.float64, torch.uint8, torch.float8_e4m3fn]
ZEROS = [torch.uint8, torch.uint8, torch.int8, torch.int32, torch.int64, *FLOATS]
LAYOUTS = {
    "as made": lambda x: x,
    "turned": lambda x: column_major(x) if x.is_contiguous() else x.contiguous(),
    "padded": lambda x: _inside(x, 1, 3),
    "stepped": lambda x: _inside(x, 2, 0),
}


def _inside(x, step, padding):
    if not x.is_contiguous():
        return _inside(x.mT.contiguous(), step, padding).mT
    wide = x.new_empty(*x.shape[:-1], x.shape[-1] * step + padding)
    return wide[..., : x.shape[-1] * step : step].copy_(x)


def draw_kind(rng, is_quantized):
    """What one operand has in a whole family of cases."""
    kind = {"layout": rng.choice(["as made"] * 7 + ["turned", "padded", "padded", "stepped"])}
    kind["factors"] = rng.choice(["as made"] * 5 + list(LAYOUTS))
    if is_quantized:
        kind["scheme"] = f"{rng.choice([*BITS, *BITS, *LAYERED, 'int4', 'int8'])}-{rng.choice(LEVELS)}" + "-mn" * (
            rng.random() < 0.2
        )
        kind["options"] = {"scale_dtype": rng.choice(SCALES), "zero_dtype": rng.choice(ZEROS), "small": True}
        kind["scheme"], kind["options"]["scale_dtype"] = suited(kind["scheme"], kind["options"]["scale_dtype"]).values()
        kind["options"]["store"] = torch.int32 if rng.random() < 0.2 else torch.uint8
    return kind


def units(kind):
    """The multiples that the free axis and K must be."""
    if "scheme" not in kind:
        return 1, 1
    value, _, mn = parse(kind["scheme"])
    count = unit_of(value, kind["options"]["store"])
    return (count, 1) if mn else (1, count)


def make_operand(rng, kind, shape, dtype, exact):
    if "scheme" in kind:
        scheme = (
            kind["scheme"]
            if len(shape) > 2
            else kind["scheme"].replace("b2x1x", "b1x").replace("b2x16x", "b16x").replace("b2x32x", "b32x")
        )
        x = quantized(*shape, scheme=scheme, **kind["options"] | {"small": exact})
        x = x if exact else _with_any_parts(x)
    else:
        x = dense(*shape, dtype=dtype)
        if not exact:
            exponents = torch.randint(-3, 4, shape) + torch.randint(-4, 4, (*shape[:-1], 1))
            data = (torch.randn(shape) * 2.0**exponents).to(dtype)
            if rng.random() < 0.1:
                data.view(-1)[rng.randrange(data.numel())] = rng.choice([math.nan, math.inf, -math.inf])
            x = Operand(data.double(), data)
    planes = x.map(LAYOUTS[kind["layout"]])
    return x.map(LAYOUTS[kind["factors"]])._replace(data=planes.data, high_codes=planes.high_codes)


def _with_any_parts(x):
    """Scales of every mantissa, zeros with fractions, any sub-scale, and every finite fp8 code."""
    data, scale, zero = x.data, x.scale, x.zero
    if x.scheme[:4] in ("e4m3", "e5m2") and data.dtype == torch.uint8:
        data = torch.randint_like(data, 0x7F if x.scheme[1] == "4" else 0x7C) | data & 0x80
    if scale.dtype != torch.uint8:
        scale = (torch.rand_like(scale.float()) / 16 + 0.002).to(scale.dtype)
    if zero is not None and zero.is_floating_point():
        zero = zero + torch.rand_like(zero)
    sub_scale = (
        None if x.sub_scale is None else torch.randint_like(x.sub_scale, 2**15, dtype=torch.int32).to(x.sub_scale.dtype)
    )
    parts = data, scale, zero, x.scheme, x.high_codes, sub_scale
    return Operand(decode(*parts), *parts)


def draw(seed):
    """The arguments of `check`."""
    family, rng = random.Random(f"family {seed // FAMILY}"), random.Random(seed)
    torch.manual_seed(seed)
    sides = family.choice([(False, True)] * 10 + [(False, False)] * 2 + [(True, True)] * 3 + [(True, False)])
    left, right = (draw_kind(family, side) for side in sides)
    if all(sides) and family.random() < 0.6:
        left["scheme"] = f"{family.choice(['int8', 'int8', 'e4m3'])}-{family.choice(['channel', 'g32', 'g128'])}"
    dtype, precision = family.choice(FLOATS), family.choice([None, None, None, "ieee", "int16", "int8", "int8"])
    activation = family.choice([None] * 5 + list(ACTIVATIONS))
    batch = family.choice([()] * 4 + [(3,), (2, 3)])
    batches = [tuple(family.choice([size, size, 1]) for size in batch)[family.randrange(2) :] for _ in sides]
    batch, few = torch.broadcast_shapes(*batches), family.randint(1, 4)

    def size(choices, *multiples):
        return -(-rng.choice(choices) // math.lcm(*multiples)) * math.lcm(*multiples)

    m = size([few, few, rng.randint(5, 20), rng.randint(5, 70), 259 if rng.random() < 0.1 else 16], units(left)[0])
    n = size([rng.randint(17, 140)] * 8 + [64, rng.randint(1, 16), 1090], units(right)[0], 1 + (activation == "swiglu"))
    whole = family.choice([1, 16])
    k = size([rng.randint(257, 700)] * 8 + [512, rng.randint(1, 256)], units(left)[1], units(right)[1], whole)
    schemes = left.get("scheme", "") + right.get("scheme", "")
    exact = rng.random() < 0.4 and "nf4" not in schemes and precision != "int8"
    lhs = make_operand(rng, left, (*batches[0], m, k), dtype, exact)
    rhs = make_operand(rng, right, (*batches[1], n, k), dtype, exact)

    options = {"activation": activation, "out_dtype": family.choice([None, *FLOATS, torch.float32, torch.float64])}
    for name in ("alpha", "bias", "residual"):
        if family.random() < 0.35:
            columns = n // 2 if name == "residual" and activation == "swiglu" else n
            shape = family.choice([(), (columns,), (columns,), (m, 1), (m, columns), (*batch, m, columns)])
            term = integers(1, *shape, dtype=family.choice([*FLOATS, torch.float64]))[0]
            options[name] = LAYOUTS[family.choice(list(LAYOUTS))](term) if len(shape) > 1 else term
    return {"lhs": lhs, "rhs": rhs, "exact": exact, "precision": precision, "at_start": rng.random() < 0.2, **options}


def run_case(seed):
    """What ran it."""
    case = draw(seed)
    check(**case, kernel=False)
    arguments = case["lhs"].arguments("lhs") | case["rhs"].arguments("rhs")
    strategy = case["precision"] and f"auto:precision={case['precision']}"
    text = str(lmm.explain(**arguments, strategy=strategy, gpu="cpu"))
    return next(line for line in text.splitlines() if line.startswith("runs on")).removeprefix("runs on").strip()


def main():
    from tests.cpu import processors

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("stop", type=int)
    parser.add_argument("--instruction-set", default=processors.HOST.instruction_sets[0])
    options, outcomes = parser.parse_args(), Counter()
    with processors.running(options.instruction_set):
        for seed in range(options.first, options.stop):
            try:
                outcomes[run_case(seed)] += 1
            except Exception:
                outcomes["FAILED"] += 1
                print(f"seed {seed}:", traceback.format_exc(limit=-1), flush=True)
    print(dict(outcomes))
    return int("FAILED" in outcomes)


if __name__ == "__main__":
    raise SystemExit(main())
