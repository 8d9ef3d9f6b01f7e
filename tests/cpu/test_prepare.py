"""Prepared CPU calls: what they share, what they still check, and threads."""

import ctypes
import math
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import torch_layered_mm as lmm
from tests.gpu.kernels.operands import dense, integers, quantized
from torch_layered_mm.backends import cache, find
from torch_layered_mm.cpu import prepare as cpu
from torch_layered_mm.cpu.program import Program


@pytest.fixture
def preparations(monkeypatch):
    cache.forget_plans()
    calls, prepare = [], cpu.prepare
    monkeypatch.setattr(cpu, "prepare", lambda signature: calls.append(signature) or prepare(signature))
    return calls


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("case", ["plain", "residual", "int8-g32", "uint4-g32", "float32"])
def test_a_new_m_is_not_a_new_plan(preparations, backend, case):
    weight = dense(1024, 512, dtype=torch.float32) if case == "float32" else quantized(40, 64, scheme="int4-g32")
    (n, k), bias = weight.values.shape, integers(len(weight.values))
    for rows in ((1, 1), (2, 1), (1, 7), (0, 3), (3, 11), (1, 300)):
        x = quantized(*rows, k, scheme=case, small=True) if "-" in case else dense(*rows, k, dtype=torch.float32)
        residual = integers(*rows, n) if case == "residual" else None
        with lmm.backend(backend):
            got = lmm.mm(
                **x.arguments("lhs"), **weight.arguments("rhs"), bias=bias, residual=residual, out_dtype=torch.float32
            )
        assert torch.equal(got.double(), x.values @ weight.values.T + bias + (0 if residual is None else residual))
    assert len(preparations) == 1


@pytest.mark.parametrize(
    ("first", "message"),
    [
        ({"bias": torch.ones(2, 40)}, "bias has shape"),
        ({"residual": torch.ones(2, 40)}, "residual has shape"),
        ({"alpha": torch.ones(2, 1)}, "alpha has shape"),
        ({"lhs_scheme": "int8-channel", "lhs_scale": torch.ones(2, 1)}, "lhs_scale has shape"),
        ({"lhs_scheme": "int8-b2x0", "lhs_scale": torch.ones(1, 1)}, "lhs_scale has shape"),
    ],
)
def test_what_suited_one_m_is_checked_for_the_next(first, message):
    weight = quantized(40, 64, scheme="int4-g32").arguments("rhs")
    dtype = torch.int8 if "lhs_scheme" in first else torch.float32
    lmm.mm(torch.ones(2, 64, dtype=dtype), **weight, **first)
    with pytest.raises(lmm.InvalidInputError, match=message):
        lmm.mm(torch.ones(3, 64, dtype=dtype), **weight, **first)


def test_one_scale_for_a_block_of_rows_is_not_taken_for_one_a_row():
    weight, options = quantized(40, 64, scheme="int4-g32").arguments("rhs"), {"lhs_scheme": "int8-b128x0"}
    lmm.mm(torch.ones(1, 64).char(), **weight, lhs_scale=torch.ones(1, 1), **options)
    with pytest.raises(lmm.InvalidInputError, match="lhs_scale has shape"):
        lmm.mm(torch.ones(3, 64).char(), **weight, lhs_scale=torch.ones(3, 1), **options)


@pytest.mark.parametrize("work", ["mm", "gather_mm"])
def test_a_program_runs_from_its_data_alone(kernels, work):
    weight, ids = quantized(3, 40, 64, scheme="int4-g32"), torch.tensor([[2, 0], [1, 1], [0, 2]])
    x, options = dense(3, 2, 64, dtype=torch.float32), (None, "int4-g32", None, None, None)
    if work == "mm":
        tensors, want = (x.data, weight.data[0].T, None, None, weight.scale[0].T), x.values @ weight.values[0].T
    else:
        tensors = x.data, weight.data.mT, ids, None, None, weight.scale.mT
        want = torch.einsum("tik,tink->tin", x.values, weight.values[ids])
    program = find(work, tensors, options)
    assert isinstance(program, Program)

    leading = list(tensors[program.shaper].shape)
    del leading[program.fixed]
    count, out = math.prod(leading), torch.empty(*leading, *program.out_shape, dtype=program.out_dtype)
    addresses = [0 if slot is None else tensors[slot].data_ptr() for slot in program.slots]
    fields = torch.tensor([*addresses, out.data_ptr(), count * program.rows_each, 0])
    entry = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p)(ctypes.cast(program.entry(count), ctypes.c_void_p).value)
    assert count in program.counts and entry(fields.numpy().tobytes() + program.constants) == 0
    assert torch.equal(out.double(), want)


def test_a_weight_that_changes_in_place_is_read_anew():
    q, other, x = *(lmm.quantize(torch.randn(32, 64), "int4-g32") for _ in range(2)), torch.randn(2, 64)
    torch.nn.functional.linear(x, q)
    q.codes.data, q.scale.data = other.codes.T.contiguous().T, other.scale.contiguous()
    torch.testing.assert_close(torch.nn.functional.linear(x, q), x @ other.dequantize().T)


def test_a_freed_storage_is_refused(kernels):
    q = lmm.quantize(torch.randn(32, 64), "int4-g32")
    torch.nn.functional.linear(torch.ones(2, 64), q)
    q.scale.untyped_storage().resize_(0)
    with pytest.raises(lmm.InvalidInputError, match="rhs_scale has no memory"):
        torch.nn.functional.linear(torch.ones(2, 64), q)


def test_eight_threads_make_the_first_call_together(kernels):
    weight, barrier = quantized(200, 720, scheme="uint2-g48"), threading.Barrier(8)
    inputs = [dense(m, 720, dtype=torch.float16) for m in (1, 1, 2, 3, 9, 9, 40, 300)]

    def call(x):
        barrier.wait()
        return [lmm.mm(x.data, **weight.arguments("rhs"), out_dtype=torch.float32) for _ in range(20)]

    with ThreadPoolExecutor(8) as pool:
        for x, results in zip(inputs, pool.map(call, inputs), strict=True):
            assert all(torch.equal(result.double(), x.values @ weight.values.T) for result in results)


@pytest.mark.skipif(sys.platform != "linux", reason="counts the threads in /proc")
def test_torch_s_threads_and_a_fork(kernels):
    code = """
import os, signal, torch, torch_layered_mm as lmm
def threads():
    return len(os.listdir("/proc/self/task"))
torch.set_num_threads(1)
x, q = torch.randn(8, 1024), lmm.quantize(torch.randn(1024, 1024), "int4-g32").T
before, want = threads(), lmm.mm(x, q)
assert threads() == before
torch.set_num_threads(3)
before = threads()
assert torch.equal(lmm.mm(x, q), want) and threads() == before + 2
torch.ones(2**20).sum()
assert threads() == before + 2  # the pool is PyTorch's own
if not (child := os.fork()):
    signal.alarm(60)
    os._exit(int(not (torch.equal(lmm.mm(x, q), want) and torch.equal(lmm.mm(x[:2], q), want[:2]))))
assert os.waitpid(child, 0)[1] == 0
"""
    subprocess.run([sys.executable, "-c", code], check=True)
