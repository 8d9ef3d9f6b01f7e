import dataclasses
import subprocess
import sys

import hypothesis
import hypothesis.strategies as st
import pytest
import torch

import torch_layered_mm as lmm
from tests.gpu.planning import plan
from torch_layered_mm.gpu.select.resources import shared_bytes
from torch_layered_mm.gpu.target.device import GPUS, Device
from torch_layered_mm.tuning.cases import Case

UNKNOWN = [
    Device("sm86", "cuda", 86, 28, 32, 101376),
    Device("sm75", "cuda", 75, 40, 32, 65536),
    Device("sm103", "cuda", 103, 160, 32, 232448),
]
SIZES = st.one_of(st.integers(1, 70), st.integers(1, 5000), st.sampled_from([128, 4096, 14336, 128256]))
SCHEMES = st.sampled_from(
    [
        None,
        None,
        "int4-g128",
        "uint4-g32",
        "int2-b128x1-mn",
        "int8-channel",
        "e4m3-g128",
        "e5m2-b3x5",
        "nvfp4",
        "nf4-g64",
    ]
)
DTYPES = st.sampled_from(
    [torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.float8_e4m3fn, torch.int8, torch.int64]
)


@hypothesis.settings(max_examples=250)
@hypothesis.given(
    SIZES, SIZES, SIZES, DTYPES, SCHEMES, SCHEMES, st.sampled_from([1, 1, 3, 500]), st.sampled_from([*GPUS, *UNKNOWN])
)
def test_every_inferred_plan_is_legal_and_its_strategy_selects_it_again(m, n, k, dtype, scheme, lhs_scheme, batch, gpu):
    m, n, k = (
        size + -size % 4 * bool(packed) for size, packed in ((m, lhs_scheme), (n, scheme), (k, scheme or lhs_scheme))
    )
    hypothesis.assume(batch * m * n < 2**36)  # an output that some card could hold
    case = Case(m, n, k, dtype, scheme, lhs_scheme, batch)
    inferred = plan(case, gpu=gpu)
    selection = inferred.selection
    assert shared_bytes(selection) <= selection.device.shared_bytes
    assert selection.threads <= 1024
    assert not selection.risks_wgmma_fault
    assert all(0 < launch.grid[0] < 2**31 and launch.grid[1:] == (1, 1) for launch in inferred.launches)
    assert plan(case, str(inferred.strategy), gpu).launches == inferred.launches


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("scheme", [None, "int4-g128"])
def test_auto_gives_a_large_product_to_pipelined_tensor_cores(gpu, scheme):
    selection = plan(Case(4096, 4096, 4096, scheme=scheme), gpu=gpu).selection
    assert selection.on_tensor_cores and selection.stages > 1


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize(
    "case", [Case(1, 4096, 4096), Case(4096, 1, 4096), Case(1, 4096, 4096, scheme="int4-g128")], ids=str
)
def test_auto_keeps_every_multiprocessor_busy_on_a_vector(gpu, case):
    chosen = plan(case, gpu=gpu)
    share = 0.75 if chosen.selection.warp_split > 1 else 1  # one launch has only the weight's rows to deal out
    assert chosen.launches[0].grid[0] >= share * GPUS[gpu].multiprocessors


@pytest.mark.parametrize("k", [1, 2, 4])
def test_auto_pads_no_short_k(k):
    assert plan(Case(4096, 4096, k)).selection.depth == k


@pytest.mark.parametrize(
    ("case", "gpu", "register"),
    [
        (Case(256, 256, 256, torch.float8_e4m3fn), "h100", torch.float8_e4m3fn),
        (Case(256, 256, 256, torch.float8_e4m3fn), "a100", torch.float16),
        (Case(256, 256, 256, scheme="e4m3-b128x128", lhs_scheme="e4m3-g128"), "h100", torch.float8_e4m3fn),
        (Case(256, 256, 256, scheme="int8-channel", lhs_scheme="int8-g64"), "a100", torch.int8),
        (Case(256, 256, 256, scheme="int8-channel", lhs_scheme="int8-g16"), "a100", torch.bfloat16),
        (Case(256, 256, 2**17, scheme="int8-channel", lhs_scheme="int8-channel"), "h100", torch.bfloat16),
        (Case(256, 256, 256, torch.float64), "h100", torch.float64),
    ],
    ids=str,
)
def test_dtypes_are_adjusted_to_the_device(case, gpu, register):
    assert plan(case, gpu=gpu).selection.dtypes.lhs == register


def test_tf32_only_when_asked_for():
    case = Case(256, 256, 256, torch.float32)
    assert plan(case).strategy.precision == "ieee"
    assert plan(case, allow_tf32=True).strategy.precision == "tf32"
    assert plan(case, "auto:precision=ieee", allow_tf32=True).strategy.precision == "ieee"


def test_a_dense_copy_only_at_large_m_and_within_its_limit():
    def buffers(m, n, strategy=None):
        return set(plan(Case(m, n, 8192, scheme="int4-g128"), strategy).buffers) - {"partials"}

    assert buffers(4096, 8192) == {"rhs_unpacked"}
    assert not buffers(512, 8192) | buffers(4096, 128256) | buffers(4096, 8192, "auto:x_unpack=false")


@pytest.mark.parametrize("scheme", [None, "int4-g128"])
def test_batch_invariance_makes_one_kernel_for_every_m(scheme):
    plans = [plan(Case(m, 4096, 4096, scheme=scheme), "auto:batch_invariant=true") for m in (1, 7, 300, 8192)]
    assert len({(each.strategy, each.launches[0].config, len(each.launches)) for each in plans}) == 1


@pytest.mark.parametrize(
    ("case", "forced"),
    [
        (Case(8, 4096, 4096, scheme="int4-g128"), "auto:block=8x64x128,warps=4,x_swap=true"),
        (Case(256, 256, 256, scheme="int4-g128"), "tma:block=64x64x64,warps=4,x_swap=true"),
        (Case(256, 256, 256, scheme="nf4-g64", lhs_scheme="int4-g128"), "double_buffering:block=64x64x64,warps=4"),
        (Case(256, 256, 256), "double_buffering:block=64x64x64,warps=4,partition_buffering=double"),
    ],
)
def test_the_wgmma_fault_is_avoided_when_inferred_and_refused_when_forced(case, forced):
    old, new = (dataclasses.replace(GPUS["h100"], triton=version) for version in ((3, 8), (3, 9)))
    assert not plan(case, "auto:warps=4", old).selection.feeds_wgmma_from_registers
    with pytest.raises(lmm.UnavailableError, match=r"wrong results.*11781.*warps=2"):
        plan(case, forced, old)
    assert plan(case, forced.replace("warps=4", "warps=2"), old).launches
    assert plan(case, forced, new).selection.feeds_wgmma_from_registers


@pytest.mark.parametrize("arch", [120, 121])
def test_the_faulty_scaled_dot_is_avoided_on_the_whole_family(arch):
    case = Case(256, 256, 256, scheme="mxfp4", lhs_scheme="mxfp4")
    old, new = (dataclasses.replace(GPUS["rtx5090"], arch=arch, triton=version) for version in ((3, 8), (3, 9)))
    assert plan(case, gpu=new).selection.dtypes.is_scaled and not plan(case, gpu=old).selection.dtypes.is_scaled
    with pytest.raises(lmm.UnavailableError, match="dot_scaled"):
        plan(case, "auto:x_scaling=native", old)


DENSE = Case(256, 256, 256)


@pytest.mark.parametrize(
    ("case", "gpu", "strategy", "error", "cure"),
    [
        (DENSE, "a100", "tma", lmm.UnavailableError, "double_buffering"),
        (Case(256, 256, 255), "h100", "tma", lmm.LineSizeError, "double_buffering"),
        (Case(8, 8, 0), "h100", "tma", lmm.InvalidConfigError, "double_buffering"),
        (DENSE, "h100", "tma:block=64x64x512,stages=1", lmm.InvalidConfigError, "block=64x64x256"),
        (DENSE, "h100", "tma:partition_buffering=double", lmm.InvalidConfigError, "partition_buffering=single"),
        (DENSE, "h100", "tma:loading_precompute=always", lmm.InvalidConfigError, "loading_precompute=never"),
        (DENSE, "h100", "tma:load_specialization=true", lmm.InvalidConfigError, "specialized"),
        (DENSE, "h100", "specialized:warps=8", lmm.UnavailableError, "warps=4"),
        (DENSE, "h100", "specialized:cube_count=flattened", lmm.InvalidConfigError, "cube_count=sm"),
        (DENSE, "h100", "specialized:block=64x64x64", lmm.InvalidConfigError, "block=128x128x64"),
        (Case(256, 256, 256, torch.float32), "h100", "specialized", lmm.UnavailableError, "tma"),
        (DENSE, "h100", "simple:stages=3", lmm.InvalidConfigError, "stages=1"),
        (DENSE, "h100", "double_buffering:stages=1", lmm.InvalidConfigError, "stages=2"),
        (DENSE, "h100", "simple:block=16x16x8", lmm.InvalidConfigError, "block=16x16x16"),
        (DENSE, "mi300x", "auto:plane_dim=32", lmm.InvalidConfigError, "plane_dim=64"),
        (DENSE, "h100", "simple_vecmat:block=16x16x16", lmm.InvalidConfigError, "block=1x16x16"),
        (DENSE, "h100", "simple_unit:multi_row=never", lmm.InvalidConfigError, "double_buffering"),
        (DENSE, "h100", "auto:order=col,swizzle=4", lmm.InvalidConfigError, "order=swizzle_col"),
        (
            DENSE,
            "h100",
            "simple:block=16x16x16,warps=4,reader_mode=strict",
            lmm.InvalidConfigError,
            "reader_mode=relaxed",
        ),
        (Case(256, 256, 256, torch.int32), "h100", "simple", lmm.UnavailableError, "double_unit"),
        (
            Case(2, 2, 2, batch=70000),
            "h100",
            "auto:cube_count=from_problem",
            lmm.InvalidConfigError,
            "cube_count=flattened",
        ),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_a_refusal_names_a_choice_that_works(case, gpu, strategy, error, cure):
    with pytest.raises(error, match=f"use {cure}"):
        plan(case, strategy, gpu)
    algorithm, _, options = strategy.partition(":")
    kept = [option for option in options.split(",") if option and option.partition("=")[0] != cure.partition("=")[0]]
    cured = [algorithm, *kept, cure] if "=" in cure else [cure, *kept]
    assert plan(case, cured[0] + ":" * (len(cured) > 1) + ",".join(cured[1:]), gpu).launches


@pytest.mark.parametrize("gpu", ["rtx4090", "rtx5090", UNKNOWN[0]], ids=lambda gpu: getattr(gpu, "name", gpu))
def test_the_largest_block_does_not_fit_a_small_card(gpu):
    with pytest.raises(lmm.UnavailableError, match=r"shared memory.*101376"):
        plan(Case(4096, 4096, 4096), "double_buffering:block=128x256x64,stages=4", gpu)


@pytest.mark.parametrize(
    "strategy", ["simple:block=1024x1024x16", "simple:block=256x256x64,warps=1", "naive:block=128x128x128"]
)
def test_blocks_that_would_compile_for_minutes_are_refused(strategy):
    with pytest.raises(lmm.InvalidConfigError, match="gives each thread"):
        plan(DENSE, strategy)


@pytest.mark.parametrize(
    "option", ["x_unpack=true", "x_scaling=product", "precision=tf32", "multi_row=never,block=64x64x64"]
)
def test_an_option_without_meaning_here_is_refused(option):
    with pytest.raises(lmm.InvalidConfigError, match=option.partition("=")[0]):
        plan(DENSE, f"auto:{option}")


@pytest.mark.slow
def test_planning_and_the_cpu_path_need_no_triton():
    script = """
import sys
sys.modules["triton"] = sys.modules["tqdm"] = None
import pytest, torch, torch_layered_mm as lmm
x = torch.ones(4, 128)
assert (x @ lmm.quantize(x, "int4-g128").T).tolist() == [[128] * 4] * 4
assert "b200" in str(lmm.explain(x, x.T, gpu="b200"))
assert "transformers" not in sys.modules and not torch.cuda.is_initialized()
with lmm.backend("interpreter"), pytest.raises(lmm.UnavailableError, match="need Triton"):
    lmm.mm(x, x.T)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("scheme", ["e4m3-g128", "int8-channel", "mxfp4"])
def test_the_batches_of_quantized_activations_merge_into_m(scheme):
    weight = lmm.quantize(torch.ones(256, 512), "e4m3-b128x128").T
    batched, flat = (lmm.quantize(torch.ones(*rows, 512), scheme, check=False) for rows in ((4, 2), (8,)))
    assert str(lmm.explain(batched, weight, gpu="h100")) == str(lmm.explain(flat, weight, gpu="h100"))


@pytest.mark.parametrize("scaling", ["operand", "product"])
def test_a_forced_scaling_keeps_the_tensor_cores(scaling):
    selection = plan(Case(3, 4096, 4096, scheme="uint4-g32"), f"auto:split_k=1,x_scaling={scaling}").selection
    assert selection.on_tensor_cores and selection.scaling_of(selection.problem.rhs) == scaling
