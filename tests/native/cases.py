"""Graphs with each kind of call that Inductor hands to a kernel, and their results in float64."""

import contextlib
import math

import torch

import torch_layered_mm as lmm
from tests.op.cases import assert_near

K, N, EXPERTS = 64, 48, 3


class Layers(torch.nn.Module):
    """On rows of (tokens, K): packed and dense weights, an epilogue, a view with an offset, and experts."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        weights = {"packed": torch.randn(N, K), "experts": torch.randn(EXPERTS, N, K)}
        for name, weight in weights.items():
            self.register_parameter(name, torch.nn.Parameter(lmm.quantize(weight, "int4-g32"), requires_grad=False))
        self.register_buffer("dense", torch.randn(N + 16, K).bfloat16())
        self.register_buffer("bias", torch.randn(1, N))

    def forward(self, x, ids):
        return (
            lmm.mm(x, self.packed.T, self.bias, residual=x[:, 1 : N + 1], activation="relu", strategy=INT16),
            lmm.mm(x.bfloat16(), self.dense[16:].T, out_dtype=torch.float32, strategy="auto:batch_invariant"),
            lmm.gather_mm(x[:, None], self.experts.mT, ids, strategy=INT16),
        )

    def expected(self, x, ids):
        wide, packed, experts = x.double(), self.packed.dequantize().double(), self.experts.dequantize().double()
        gathered = (experts[ids.clamp(0, EXPERTS - 1)] * wide[:, None, None]).sum(-1)
        return (
            (wide @ packed.T + self.bias).relu() + wide[:, 1 : N + 1],
            x.bfloat16().double() @ self.dense[16:].double().T,
            torch.where((ids < EXPERTS)[..., None], gathered, 0),
        )


INT16 = "auto:precision=int16"


def inputs(tokens):
    torch.manual_seed(tokens)
    return torch.randn(tokens, K), torch.randint(EXPERTS + 1, (tokens, 2))


def assert_computes(function, model, tokens):
    for ours, exact in zip(function(*inputs(tokens)), model.expected(*inputs(tokens)), strict=True):
        assert_near(ours, exact, torch.float16)  # int16 activations


def assert_keeps_infinities(function, model):
    """Integers can't hold one, so the kernel reports it, and that row is computed again in float32."""
    x, ids = inputs(6)
    x[2, 0] = math.inf
    outputs = function(x, ids)
    assert outputs[0][2].isinf().any()
    for ours, exact in zip(outputs, model.expected(x, ids), strict=True):
        torch.testing.assert_close(ours.double(), exact, rtol=0, atol=0.02, equal_nan=True)


@contextlib.contextmanager
def operator_calls():
    """Gives a list, which afterwards has the name of each call of the library's operators."""
    names = []
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        yield names
    names += [event.name for event in profile.events() if event.name.startswith("layered::")]
