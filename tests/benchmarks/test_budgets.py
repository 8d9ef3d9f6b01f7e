"""A few of the budgets, so that both Triton versions meet them in CI. `make budgets` checks them all."""

import dataclasses

import pytest
import torch

from benchmarks import code_budgets, host_budgets
from benchmarks.compiling import plan_of
from torch_layered_mm.gpu.target.device import GPUS, named_device
from torch_layered_mm.tuning.cases import Case

DECODE = Case(8, 4096, 4096, scheme="int4-g128")


def broken(case, gpu, strategy=None):
    plan = plan_of(case, named_device(gpu) if isinstance(gpu, str) else gpu, strategy)
    codes = [code_budgets.inspect(launch, plan.selection.device) for launch in plan.launches]
    return list(code_budgets.broken(case, plan, codes))


@pytest.mark.parametrize("gpu", ["h100", "a100", "rtx4090", "b200", "rtx5090", "mi300x"])
@pytest.mark.parametrize("case", [DECODE, Case(4096, 4096, 4096, bias=True, activation="gelu")], ids=str)
@pytest.mark.slow
def test_the_headline_cases_on_every_gpu(case, gpu):
    assert broken(case, gpu) == []


@pytest.mark.parametrize("scheme", code_budgets.INSTRUCTIONS)
@pytest.mark.slow
def test_decoding_each_format(scheme):
    assert broken(Case(8, 8192, 8192, scheme=scheme), "h100") == []


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_large_8_bit_products(dtype):
    assert broken(Case(4096, 4096, 4096, dtype), "h100") == []


@pytest.mark.parametrize("gpu", ["h100", "a100", "rtx4090"])
@pytest.mark.parametrize("m", [1, 16, 128])
def test_one_launch_a_resident_split_and_overlapped_decoding(gpu, m):
    assert broken(Case(m, 4096, 4096, scheme="int4-g128"), gpu) == []


def test_the_budgets_can_break():
    old, new = (dataclasses.replace(GPUS["h100"], triton=version) for version in ((3, 8), (3, 9)))
    plan = plan_of(DECODE, new, "simple:block=16x64x128,warps=4,x_swap=true,split_k=1")  # which `old` refuses
    plan = dataclasses.replace(plan, selection=dataclasses.replace(plan.selection, device=old))
    faults = " ".join(code_budgets.broken(DECODE, plan, [code_budgets.inspect(x, old) for x in plan.launches]))
    assert all(fault in faults for fault in ("from registers", "warps are resident", "in flight", "waits for a load"))
    assert "not wgmma fed by TMA" in broken(Case(4096, 4096, 4096), "h100", "double_buffering")[0]


@pytest.mark.parametrize("scheme", [None, "int4-g128"])
def test_few_kernels_as_m_varies(scheme):
    assert host_budgets.compilations(4096, 4096, scheme, named_device("h100")) <= 8
