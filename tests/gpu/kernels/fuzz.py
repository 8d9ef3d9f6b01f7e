"""A differential fuzzer: random calls must give float64's result, or a refusal of a forced strategy.

python -m tests.gpu.kernels.fuzz 0 2000            # the interpreter, or the GPU if there is one
python -m tests.gpu.kernels.fuzz 0 500 --ptxrun    # compiled for a GPU that each case draws
"""

import argparse
import contextlib
import random
import re
import traceback
from collections import Counter

import torch

import torch_layered_mm as lmm
from benchmarks.code_budgets import WGMMA_FAULT, WGMMA_FROM_REGISTERS
from tests.cpu.guarded import guarded
from tests.gpu.kernels.experts import check_grouped, routed
from tests.gpu.kernels.operands import ACTIVATIONS, check_product, column_major, dense, integers, quantized, suited
from tests.quant.reference import BITS, LAYERED, unit_of
from torch_layered_mm.call.strategy import ALGORITHM_NAMES
from torch_layered_mm.gpu.target.device import named_device

FLOATS = [torch.bfloat16, torch.bfloat16, torch.float16, torch.float16, torch.float32, torch.float64]
FLOAT8S = [torch.float8_e4m3fn, torch.float8_e5m2]
INTEGERS = [torch.int8, torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]
LEVELS = ["g16", "g32", "g64", "g96", "g128", "g7", "channel", "tensor", "b128x1", "b0x1", "b16x32", "b3x5", "b128x128"]
OPTIONS = {
    "warps": [1, 2, 4, 8],
    "stages": [1, 2, 3, 4],
    "split_k": [1, 2, 3, 9],
    "batch_invariant": ["true"],
    "multi_row": ["never", "always2", "adaptive1"],
    "partition_buffering": ["single", "double"],
    "loading_precompute": ["never", "always"],
    "reader_mode": ["strict", "relaxed"],
    "order": ["row", "col", "swizzle_row", "swizzle_col"],
    "swizzle": [2, 3],
    "cube_count": ["from_problem", "flattened", "sm", "spread"],
    "partition": [2, 3],
    "precision": ["ieee", "tf32", "flex32"],
    "x_swap": ["true", "false"],
    "x_scaling": ["product", "operand"],
    "x_unpack": ["true", "false"],
    "x_warp_split": [2, 4, 8],
    "x_dependent_launch": ["true"],
    "x_tma_store": ["true"],
}


def relaid(rng, tensor, is_tidy=False):
    """The same values, padded, offset, stepped or transposed in memory that is full of NaNs elsewhere."""
    if rng.random() < 0.3:
        tensor = column_major(tensor) if tensor.is_contiguous() else tensor.contiguous()
    if is_tidy or rng.random() < 0.7:
        return tensor
    step, offset, padding = rng.choice([1, 1, 1, 2]), rng.choice([0, 1, 2, 4, 16]), rng.choice([0, 1, 4, 16])
    is_turned = not tensor.is_contiguous()
    tensor = tensor.mT if is_turned else tensor
    width = offset + tensor.shape[-1] * step + padding
    room = torch.full((*tensor.shape[:-1], width * tensor.itemsize), 0xFF, dtype=torch.uint8)
    view = (
        room.view(-1).view(tensor.dtype).view(*tensor.shape[:-1], width)
        if room.numel()
        else tensor.new_empty(*tensor.shape[:-1], width)
    )
    view = view[..., offset::step][..., : tensor.shape[-1]].copy_(tensor)
    return view.mT if is_turned else view


def draw_scheme(rng, rank):
    """A scheme, its options, and the multiples that the rows and K must then be."""
    value, level = rng.choice([*BITS, *BITS, *LAYERED]), rng.choice(LEVELS)
    if rank > 2 and rng.random() < 0.3:
        level = rng.choice(["b2x1x32", "b0x0x0", "b2x4x0"])
    is_mn, store = rng.random() < 0.25, rng.choice([torch.uint8, torch.uint8, torch.int32])
    options = {
        **suited(f"{value}-{level}" + "-mn" * is_mn, rng.choice([*FLOATS, torch.uint8, torch.float8_e4m3fn])),
        "store": store,
        "zero_dtype": rng.choice([torch.uint8] * 6 + INTEGERS + FLOATS),
    }
    quants = unit_of(value, store)
    return options, (quants, 1) if is_mn else (1, quants)


def draw_strategy(rng, algorithm):
    if algorithm is None and rng.random() < 0.3:
        return None
    algorithm = algorithm or rng.choice([*ALGORITHM_NAMES, "auto", "auto", "double_buffering"])
    options = {name: rng.choice(OPTIONS[name]) for name in rng.sample(list(OPTIONS), rng.choice([0, 1, 1, 2, 3]))}
    if rng.random() < 0.3:
        rows = 1 if "vecmat" in algorithm else rng.choice([4, 8, 16, 32, 64, 128])
        options["block"] = f"{rows}x{rng.choice([2, 16, 32, 64, 128])}x{rng.choice([8, 16, 32, 64, 128])}"
    return algorithm + ":" * bool(options) + ",".join(f"{name}={value}" for name, value in options.items())


def draw(seed, algorithm=None):
    """Two operands and the options of one call."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    batch = rng.choice([(), (), (), (), (1,), (2,), (3,), (2, 2), (2, 1, 3)])
    strategy = draw_strategy(rng, algorithm)
    # Tiles without tensor cores are small, and so slow to simulate.
    is_slow = len(batch) > 1 or any(word in (strategy or "") for word in ("unit", "naive", "vecmat", "block=4", "x2x"))
    sizes = [1, 1, 2, 7, 8, 16, 17, 32] + [33, 48, 64, 80, 100, 144] * (not is_slow)
    m, n = (0 if rng.random() < 0.01 else rng.choice(sizes) for _ in range(2))
    k = rng.choice([0, 1, 3, 16, 34, 64, 96, 100, 128, 160] + [256, 320, 576] * (not is_slow))

    # Most calls would be refused by the algorithms with descriptors, so those mostly get what they can take.
    is_tidy = (strategy or "").startswith(("tma", "specialized")) and rng.random() < 0.8
    if is_tidy:
        m, n, k = (size + -size % 16 for size in (m + rng.choice([0, 130]), n, k or 1))
        batch = rng.choice([(), (), (), (2,)])

    batches = [
        [size if rng.random() < 0.7 else 1 for size in batch[rng.choice([0, 0, len(batch)]) :]] for _ in range(2)
    ]
    kinds = rng.choice(["dd", "dd", "dq", "dq", "dq", "qd", "qq"])
    schemes = [
        draw_scheme(rng, len(own) + 2) if kind == "q" else (None, (1, 1))
        for kind, own in zip(kinds, batches, strict=True)
    ]
    activation = rng.choice([None, None, None, *ACTIVATIONS])
    dtype = rng.choice([*FLOATS[:4], FLOAT8S[0], torch.int8] if is_tidy else FLOATS * 2 + FLOAT8S + INTEGERS)
    is_integer = kinds == "dd" and dtype in INTEGERS and rng.random() < 0.7
    if is_integer:
        activation = rng.choice([None, "relu"])
    m += -m % schemes[0][1][0]
    n += -n % max(schemes[1][1][0], 2 if activation == "swiglu" else 1)
    k += -k % max(multiples[1] for _, multiples in schemes)

    operands = []
    for rows, own, (scheme, _) in zip((m, n), batches, schemes, strict=True):
        if scheme:
            operand = quantized(*own, rows, k, **scheme, small=kinds == "qq")
        else:
            operand = dense(*own, rows, k, dtype=rng.choice(FLOAT8S) if dtype in FLOAT8S else dtype)
            if rng.random() < 0.1:
                axis = rng.randrange(operand.data.dim())
                data = operand.data.narrow(axis, 0, min(1, operand.data.shape[axis])).expand_as(operand.data)
                operands.append(operand._replace(values=data.double(), data=data))
                continue
        operands.append(operand.map(lambda part: relaid(rng, part, is_tidy)))

    options = {"activation": activation, "strategy": strategy}
    if is_integer:
        options["out_dtype"] = rng.choice([None, torch.int32, torch.int64])
    elif rng.random() < 0.4 or (kinds == "dd" and dtype in INTEGERS):
        options["out_dtype"] = rng.choice(FLOATS)
    for name in ("alpha", "bias", "residual"):
        if rng.random() < 0.3:
            full = (
                *torch.broadcast_shapes(*map(tuple, batches)),
                m,
                n // 2 if name == "residual" and activation == "swiglu" else n,
            )
            shape = [size if rng.random() < 0.7 else 1 for size in full[rng.randrange(len(full) + 1) :]]
            term = integers(*shape, dtype=rng.choice(INTEGERS if is_integer else FLOATS), limit=2)
            options[name] = relaid(rng, term) if term.dim() > 1 else term
    return *operands, options


def draw_grouped(seed):
    """Two operands, ids and the options of one grouped call."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    experts, shape = (
        rng.choice([1, 2, 3, 9, 31]),
        [rng.choice([1, 2, 3, 5, 24]), rng.choice([1, 2, 4])][: rng.choice([1, 2, 2])],
    )
    kinds, activation = rng.choice(["dd", "dq", "dq", "dq", "qd", "qq"]), rng.choice([None, None, *ACTIVATIONS])
    (left, (_, left_k)), (right, (right_n, right_k)) = draw_scheme(rng, len(shape) + 1), draw_scheme(rng, 3)
    left |= suited(left["scheme"].removesuffix("-mn"), left["scale_dtype"])
    n, k = rng.choice([1, 7, 16, 33, 48]), rng.choice([1, 16, 34, 64, 100, 160, 576])
    n, k = (
        n + -n % max(right_n, 2 if activation == "swiglu" else 1),
        k + -k % (32 if kinds[0] == "q" else max(left_k, right_k)),
    )
    rows, dtype = [*shape[:-1], rng.choice([1, shape[-1]])], rng.choice(FLOATS)
    lhs = quantized(*rows, k, **left, small=kinds == "qq") if kinds[0] == "q" else dense(*rows, k, dtype=dtype)
    rhs = (
        quantized(experts, n, k, **right, small=kinds == "qq") if kinds[1] == "q" else dense(experts, n, k, dtype=dtype)
    )
    options = {"activation": activation, "strategy": draw_strategy(rng, None) if rng.random() < 0.4 else None}
    for name in ("alpha", "bias"):
        if rng.random() < 0.3:
            options[name] = integers(
                *rng.choice([(), (n,), (experts, 1), (experts, n)]), dtype=rng.choice(FLOATS), limit=2
            )
    ids = routed(*shape, experts=experts, dtype=rng.choice([torch.int32, torch.int64]))
    return *(x.map(lambda part: relaid(rng, part)) for x in (lhs, rhs)), ids, options


def run_grouped_case(seed, device, place=None):
    *operands, options = draw_grouped(seed)
    try:
        check_grouped(device, *operands, place, **options)
    except (lmm.InvalidConfigError, lmm.LineSizeError, lmm.UnavailableError):
        if options["strategy"] is None or options["strategy"] == "auto":
            raise
        return False
    return True


def run_case(seed, device, algorithm=None):
    """Returns whether the call ran. Only a forced strategy may be refused."""
    lhs, rhs, options = draw(seed, algorithm)
    try:
        check_product(device, lhs, rhs, **options)
    except (lmm.InvalidConfigError, lmm.LineSizeError, lmm.UnavailableError):
        if options["strategy"] is None or options["strategy"] == "auto":
            raise
        return False
    return True


def arguments_of(lhs, rhs, options):
    return lhs.arguments("lhs") | rhs.arguments("rhs") | options


def summary(seed, algorithm):
    arguments = arguments_of(*draw(seed, algorithm))
    return {
        name: (tuple(value.shape), value.stride(), value.dtype) if isinstance(value, torch.Tensor) else value
        for name, value in arguments.items()
        if value is not None
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("first", type=int)
    parser.add_argument("stop", type=int)
    parser.add_argument("--ptxrun", action="store_true")
    parser.add_argument("--algorithm", choices=ALGORITHM_NAMES, help="draw only this one")
    parser.add_argument("--grouped", action="store_true", help="draw calls of gather_mm")
    parser.add_argument("--cpu", action="store_true", help="with --grouped, run the CPU kernels")
    arguments = parser.parse_args()
    outcomes = Counter()
    for seed in range(arguments.first, arguments.stop):
        backend, device, gpu = "interpreter", "cpu", contextlib.nullcontext()
        name = ("h100", "a100", "h100", "rtx4090", "h100", "rtx5090")[seed % 6]
        if arguments.ptxrun:
            import ptxrun

            backend, gpu = "triton", ptxrun.gpu(name)
        elif arguments.cpu:
            backend = "auto"
        elif torch.cuda.is_available():
            backend, device = "auto", "cuda"
        try:
            with gpu as simulator, lmm.backend(backend):
                if arguments.grouped:
                    place = guarded if arguments.cpu else None
                    outcomes["ran" if run_grouped_case(seed, torch.device(device), place) else "refused"] += 1
                    continue
                outcomes["ran" if run_case(seed, torch.device(device), arguments.algorithm) else "refused"] += 1
                if simulator and WGMMA_FAULT.applies(named_device(name)):
                    assert not any(re.search(WGMMA_FROM_REGISTERS, launch.ptx) for launch in simulator.launches)
        except Exception:
            outcomes["FAILED"] += 1
            case = "grouped" if arguments.grouped else summary(seed, arguments.algorithm)
            print(f"seed {seed} {name * arguments.ptxrun}: {case}")
            print(traceback.format_exc(limit=-1)[-600:], flush=True)
    print(dict(outcomes))
    raise SystemExit(outcomes["FAILED"] > 0)


if __name__ == "__main__":
    main()
