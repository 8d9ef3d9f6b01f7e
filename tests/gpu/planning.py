import torch

from torch_layered_mm.call.checks import check
from torch_layered_mm.gpu import planner
from torch_layered_mm.gpu.target.device import named_device
from torch_layered_mm.problem.describe import describe
from torch_layered_mm.tuning.cases import make_call


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def problem_of(call):
    return describe(call, check(call))


def plan(case, strategy=None, gpu="h100", allow_tf32=False):
    call = make_call(case, "meta")._replace(strategy=strategy)
    return planner.plan(
        problem_of(call), check(call).strategy, named_device(gpu) if isinstance(gpu, str) else gpu, allow_tf32
    )
