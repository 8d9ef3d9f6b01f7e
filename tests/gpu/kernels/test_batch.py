import hypothesis
import hypothesis.strategies as st
import torch
import triton
import triton.language as tl

import torch_layered_mm as lmm


@triton.jit
def ones(args, batch, rows, ks, mask):
    return mask.to(tl.float32)


@triton.jit
def count_writes(args, batch, rows, cols, mask, values):
    counts, m, n = args
    tl.atomic_add(counts + (batch * m + rows) * n + cols, values, mask=mask)


@hypothesis.settings(max_examples=40, suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture])
@hypothesis.given(
    sizes=st.tuples(st.integers(1, 3), st.integers(1, 26), st.integers(1, 22)),
    order=st.sampled_from(["row", "col", "swizzle_row,swizzle=3", "swizzle_col,swizzle=2"]),
    cube_count=st.sampled_from(["from_problem", "flattened", "sm", "spread"]),
    partition=st.sampled_from([1, 3]),
)
def test_every_block_is_written_exactly_once(device, sizes, order, cube_count, partition):
    batches, m, n = sizes
    counts = torch.zeros(sizes, device=device)
    operand = lmm.VirtualInput(ones, (), torch.float32)
    strategy = f"simple_unit:block=4x4x1,warps=1,order={order},cube_count={cube_count},partition={partition}"
    out = lmm.VirtualOutput(count_writes, (counts, m, n))
    lmm.launch_kernel_virtual(operand, operand, out, m=m, n=n, k=1, batches=batches, strategy=strategy)
    assert torch.equal(counts, torch.ones_like(counts))
