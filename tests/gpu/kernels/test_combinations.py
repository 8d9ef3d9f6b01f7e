"""Algorithms, schemes and options together. The default set holds every pair of choices."""

import itertools
import random

import pytest
import torch

import torch_layered_mm as lmm
from tests.gpu.kernels.operands import check_product, dense, integers, quantized, require_descriptors
from tests.quant.reference import BITS
from torch_layered_mm.call.strategy import ALGORITHM_NAMES
from torch_layered_mm.gpu.target.compiler_faults import FAULTS
from torch_layered_mm.gpu.target.device import GPUS

CHOICES = {
    "algorithm": ALGORITHM_NAMES[1:],
    "value": list(BITS),
    "level": ["tensor", "channel", "g32", "g96", "b16x64", "b2x1x128"],
    "sides": ["lhs", "rhs", "both"],
    "packing": ["", "-mn"],
    "store": [torch.uint8, torch.int32],
    "scale_dtype": [torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.uint8],
    "dtype": [torch.bfloat16, torch.float16],
    "activation": [None, "relu", "swiglu"],
    "order": ["row", "col", "swizzle_row", "swizzle_col"],
}


def pairs_of(case):
    return set(itertools.combinations(case.items(), 2))


def covering_set():
    """One case for each algorithm and value, with the other choices drawn to cover the most new pairs."""
    rng, covered, cases = random.Random(0), set(), []
    for algorithm, value in itertools.product(CHOICES["algorithm"], CHOICES["value"]):
        drawn = ({name: rng.choice(options) for name, options in CHOICES.items()} for _ in range(100))
        tries = [case | {"algorithm": algorithm, "value": value} for case in drawn]
        cases.append(max(tries, key=lambda case: len(pairs_of(case) - covered)))
        covered |= pairs_of(cases[-1])
    return cases


CASES = covering_set()


def name_of(case):
    return "-".join(str(choice).removeprefix("torch.") for choice in case.values())


def operands(case):
    torch.manual_seed(0)
    scheme = {"scheme": f"{case['value']}-{case['level']}{case['packing']}", "small": case["sides"] == "both"}
    scheme |= {"store": case["store"], "scale_dtype": case["scale_dtype"]}
    is_described = case["algorithm"] in ("tma", "specialized")  # rows and K must then be multiples of 16 bytes
    m = 64 if is_described else 2 if "vecmat" in case["algorithm"] and case["sides"] == "rhs" else 16
    n, k = (64, 192) if is_described else (16, 144)
    batches = {"lhs": 1 if case["algorithm"] == "specialized" else 3, "rhs": 3}  # see SPECIALIZED_BATCHES
    return [
        quantized(batches[side], rows, k, **scheme)
        if case["sides"] in (side, "both")
        else dense(rows, k, dtype=case["dtype"])
        for side, rows in (("lhs", m), ("rhs", n))
    ]


def has_no_vector(case):
    shares_words = case["packing"] and (
        case["store"] == torch.int32 or case["value"] not in ("int8", "uint8", "e4m3", "e5m2")
    )
    both_tied = case["sides"] == "both" or (case["sides"] == "lhs" and case["activation"] == "swiglu")
    return "vecmat" in case["algorithm"] and shares_words and both_tied


def outgrows_float16(case):
    """The float16 operand is then widened too."""
    is_wide = case["value"] in ("uint8", "e4m3", "e5m2") and case["scale_dtype"] == torch.float8_e4m3fn
    return is_wide and case["dtype"] == torch.float16 and case["sides"] != "both"


def run(device, case):
    if case["algorithm"] in ("tma", "specialized"):
        require_descriptors(device)
    lhs, rhs = operands(case)
    options = {"activation": case["activation"], "strategy": f"{case['algorithm']}:order={case['order']}"}
    if has_no_vector(case):
        with pytest.raises(lmm.LineSizeError, match="use double_unit"):
            check_product(device, lhs, rhs, **options)
        return
    if case["algorithm"] == "specialized" and outgrows_float16(case):
        with pytest.raises(lmm.InvalidConfigError, match="must be unpacked or converted"):
            check_product(device, lhs, rhs, **options)
        return
    options |= {"bias": integers(rhs.values.shape[-2]), "out_dtype": torch.float32}
    try:
        check_product(device, lhs, rhs, **options)
    except lmm.UnavailableError as error:
        assert case["algorithm"] == "specialized" and any(str(fault) in str(error) for fault in FAULTS)
        pytest.skip(str(error))


def test_the_set_holds_every_pair():
    everything = {
        ((first, one), (second, other))
        for first, second in itertools.combinations(CHOICES, 2)
        for one, other in itertools.product(CHOICES[first], CHOICES[second])
    }
    assert set().union(*map(pairs_of, CASES)) == everything


@pytest.mark.parametrize("case", CASES, ids=name_of)
@pytest.mark.slow
def test_pairs(device, case):
    run(device, case)


@pytest.mark.full
@pytest.mark.parametrize("packing", CHOICES["packing"])
@pytest.mark.parametrize("sides", CHOICES["sides"])
@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_every_algorithm_value_side_and_packing(device, case, sides, packing):
    run(device, case | {"sides": sides, "packing": packing})


@pytest.mark.full
@pytest.mark.parametrize("gpu", [name for name in GPUS if name != "h200"])
@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_it_compiles_or_is_unavailable(case, gpu):
    lhs, rhs = operands(case)
    arguments = lhs.arguments("lhs") | rhs.arguments("rhs") | {"activation": case["activation"]}
    try:
        text = str(lmm.explain(**arguments, strategy=case["algorithm"], gpu=gpu, compile=True))
    except lmm.InvalidConfigError:
        assert case["algorithm"] == "specialized" and outgrows_float16(case)
        return
    except (lmm.UnavailableError, lmm.LineSizeError) as error:
        assert (
            has_no_vector(case) if isinstance(error, lmm.LineSizeError) else case["algorithm"] in ("tma", "specialized")
        )
        return
    used = [int(line.split("spills, ")[1].split()[0]) for line in text.splitlines() if line.startswith("launch")]
    assert 0 <= max(used) <= GPUS[gpu].shared_bytes
