"""Each option has an effect: on the compiled code, on the grid or on what is inferred."""

import re

import pytest
import torch

from benchmarks.compiling import main_loop
from tests.gpu.planning import meta, plan, problem_of
from torch_layered_mm.call.call import Call
from torch_layered_mm.call.strategy import Strategy
from torch_layered_mm.gpu import planner
from torch_layered_mm.gpu.runtime.compiling import compile_launch
from torch_layered_mm.gpu.target.device import named_device
from torch_layered_mm.tuning.cases import Case

CASE = Case(1000, 1024, 512, scheme="int4-g128")
BASE = {"block": "32x64x64", "warps": 2, "stages": 2, "split_k": 1}


def planned(case=CASE, algorithm="auto", gpu="h100", **options):
    given = {name: value for name, value in (BASE | options).items() if value is not None}
    return plan(case, f"{algorithm}:" + ",".join(f"{name}={value}" for name, value in given.items()), gpu)


def compiled(*arguments, **options):
    chosen = planned(*arguments, **options)
    return compile_launch(chosen.launches[0], chosen.selection.device)


def instructions(kernel):
    return re.findall(r"^\s+(?:@\S+ )?([a-z][\w.:]+)\s", kernel.asm["ptx"], re.MULTILINE)


@pytest.mark.parametrize(
    ("option", "stage", "pattern", "without", "with_it"),
    [
        ({"block": "32x32x64"}, "ttir", r"tt\.dot .*-> tensor<32x32xf32>", 0, 1),
        ({"x_swap": "false"}, "ttir", r"tt\.dot .*-> tensor<32x64xf32>", 0, 1),
        ({"warps": 1}, "ptx", r"\.reqntid 32\b", 0, 1),
        ({"stages": 1}, "ttir", r"tt\.num_stages = 1\b", 0, 1),
        ({"split_k": 2}, "ttir", r"tt\.store .*ptr<f32>", 0, 1),
        ({"partition_buffering": "double"}, "ttir", r"tt\.load .*ptr<i8>", 1, 2),
        ({"loading_precompute": "always"}, "ttir", r"scf\.for .*iter_args.*ptr<i8>", 0, 1),
        ({"partition": 2}, "ttir", r"scf\.for", 1, 2),
        ({"cube_count": "sm"}, "ttir", r"scf\.for", 1, 2),
        ({"x_scaling": "operand"}, "ttir", r"arith\.mulf .*tensor<64x32xf32>", 1, 0),
    ],
    ids=str,
)
def test_what_an_option_does_to_the_code(option, stage, pattern, without, with_it):
    base = {"x_swap": "true", "x_scaling": "product", "loading_precompute": "never"}
    counts = [len(re.findall(pattern, compiled(**options).asm[stage])) for options in (base, base | option)]
    assert counts == [without, with_it]


@pytest.mark.parametrize(
    ("options", "by_columns", "swizzle"),
    [({"order": "row"}, False, 1), ({"order": "col"}, True, 1), ({"order": "swizzle_col", "swizzle": 3}, True, 3)],
)
def test_the_order_reaches_the_batch_layer(options, by_columns, swizzle):
    batch = planned(**options).launches[0].config.batch  # tests/gpu/kernels/test_batch.py follows the walk itself
    assert (batch.by_columns, batch.swizzle) == (by_columns, swizzle)


@pytest.mark.parametrize(
    ("options", "grid"),
    [
        ({}, (512, 1, 1)),
        ({"split_k": 4}, (2048, 1, 1)),
        ({"partition": 3}, (171, 1, 1)),
        ({"cube_count": "sm", "block": "16x16x64"}, (8 * 132, 1, 1)),  # at 128 registers, 16 warps fit an SM
        ({"cube_count": "spread"}, (8, 8, 8)),
        ({"cube_count": "from_problem", "split_k": 2}, (16, 32, 2)),
    ],
)
def test_options_that_change_the_grid(options, grid):
    assert planned(**options).launches[0].grid == grid


def test_multi_row_multiplies_the_rows_of_the_block():
    def rows(setting, m=1000):
        return planned(Case(m, 1024, 512), block=None, multi_row=setting).selection.block[0]

    assert [rows("always2"), rows("always4")] == [2 * rows("never"), 4 * rows("never")]
    assert rows("adaptive8", 8 * rows("always2")) == rows("always2")
    assert rows("adaptive8", 7 * rows("always2")) == rows("never")


def test_a_strict_reader_infers_a_block_whose_loads_divide_evenly():
    case = Case(8, 16, 4096)
    assert planned(case, block=None, warps=8).selection.block == (8, 16, 64)
    assert planned(case, block=None, warps=8, reader_mode="strict").selection.block == (8, 16, 256)


def test_load_specialization_adds_warps():
    free = dict.fromkeys(BASE)
    assert compiled(Case(512, 512, 512), **free, load_specialization="true").metadata.num_warps == 12


@pytest.mark.parametrize(
    ("dtype", "algorithm", "precision", "instruction"),
    [
        (torch.float32, "auto", "ieee", None),
        (torch.float32, "auto", "tf32", "tf32.tf32"),
        (torch.float32, "auto", "flex32", "f16.f16"),
        (torch.float64, "auto", None, "f64.f64"),
        (torch.int8, "auto", None, "s8.s8"),
        (torch.float8_e4m3fn, "auto", None, "f16.f16"),
        (torch.bfloat16, "double_unit", None, None),
    ],
)
def test_the_matrix_instruction_on_an_a100(dtype, algorithm, precision, instruction):
    kernel = compiled(Case(64, 64, 64, dtype), algorithm, "a100", block="16x16x32", precision=precision)
    used = [opcode for opcode in instructions(kernel) if opcode.startswith("mma")]
    assert used and all(instruction in opcode for opcode in used) if instruction else not used


def test_hopper_s_fp8_sums_are_promoted_at_bounded_intervals():
    kernel = compiled(Case(64, 64, 4096, torch.float8_e4m3fn), block="64x16x256", warps=4)
    assert "maxNumImpreciseAcc = 128" in kernel.asm["ttgir"]


def test_ada_s_fp8_sums_leave_the_tensor_cores_after_each_step():
    loop = main_loop(compiled(Case(64, 64, 4096, torch.float8_e4m3fn), gpu="rtx4090", block="64x64x128", warps=4))
    assert loop["FADD"] == 64 * 64 // 128


@pytest.mark.parametrize("gpu", ["a100", "h100"])
@pytest.mark.parametrize("m", [8, 128])
def test_a_weight_that_is_contiguous_along_n_is_pipelined_too(gpu, m):
    problem, device = problem_of(Call.of(meta(m, 1024), meta(1024, 1024))), named_device(gpu)
    used = instructions(compile_launch(planner.plan(problem, Strategy("double_buffering"), device).launches[0], device))
    assert "cp.async.cg.shared.global" in used
    assert not any(opcode.startswith("ld.global") for opcode in used)
