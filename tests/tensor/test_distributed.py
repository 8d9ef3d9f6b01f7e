"""Quantized weights under PyTorch's own parallelism. Each `check_` function runs on every rank."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import torch_layered_mm as lmm
from tests.op.cases import assert_near
from tests.op.ranks import LOOPBACK, run_on_ranks
from torch_layered_mm import torch_private

SCHEMES = [None, "int4-g16", "uint4-g32", "int8-channel", "int8-tensor", "nvfp4", "mxfp4", "nf4-g16", "e4m3-b16x16"]


def mlp(scheme, sizes=(32, 64, 32)):
    """A model, and its twin of plain float64 layers with the same values. The biases are what is trained."""
    twin = nn.Sequential(nn.Linear(*sizes[:2]), nn.GELU(), nn.Linear(*sizes[1:]))
    model = copy.deepcopy(twin)
    lmm.quantize_model(model, scheme, strategy="auto:precision=ieee")
    for index in (0, 2) if scheme else ():
        assert isinstance(model[index].weight, lmm.QuantizedTensor)
        twin[index].weight = nn.Parameter(model[index].weight.dequantize(), requires_grad=False)
    return model, twin.double()


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_trains_alike(model, twin, run=None, shared_batch=True, dtype=None):
    optimizers = [torch.optim.SGD([p for p in m.parameters() if p.requires_grad], 0.5) for m in (model, twin)]
    for _ in range(2):
        batch = torch.randn(dist.get_world_size(), 2, 3, twin[0].in_features)
        own = slice(None) if shared_batch else dist.get_rank()
        x = batch.clone().requires_grad_()
        out, expected = (run or model)(x[own]), twin(batch.double())
        assert_near(out, expected[own], dtype)
        for result in (out, expected):  # about 0, a lone output's gradient would be a sum that cancels
            (result - 1).square().mean().backward()
        for ours, plain in zip(model.parameters(), twin.parameters(), strict=True):
            assert ours.requires_grad == plain.requires_grad
            if ours.requires_grad:
                assert_near(whole(ours.grad), plain.grad, dtype)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def parallelize(model, mesh, **options):
    return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()}, **options)


def check_tensor_parallel(mesh):
    for scheme in SCHEMES:
        model, twin = mlp(scheme)
        size = model[0].weight.nbytes
        parallelize(model, mesh)
        if scheme:
            local = model[0].weight.to_local()
            assert isinstance(local, lmm.QuantizedTensor)
            assert local.shape == (32, 32)
            assert local.nbytes <= size / 2 + 4
        assert_trains_alike(model, twin)
        with CommDebugMode() as communication, torch.no_grad():
            model(torch.randn(3, 32)).sum()
        assert communication.get_total_counts() == 1  # the sum after the second layer


def check_tensor_parallel_under_inference_mode_and_autocast(mesh):
    model, twin = mlp("int4-g16")
    parallelize(model, mesh, src_data_rank=None)
    x = torch.randn(3, 32)
    with torch.inference_mode():
        assert_near(model(x), twin(x.double()))
    with torch.autocast("cpu", torch.bfloat16):
        out = model(x)
    assert out.dtype == torch.bfloat16
    assert_near(out, twin(x.double()))


def check_tensor_parallel_compiles(mesh):
    model, twin = mlp("uint4-g16")
    parallelize(model, mesh)
    assert_trains_alike(model, twin, torch.compile(model, backend="aot_eager", fullgraph=True))


def check_the_first_ranks_weight_is_distributed(mesh):
    weights = [lmm.quantize(torch.randn(5, 32), "uint4-g16") for _ in range(2)]
    for placement in (Shard(0), Shard(1), Replicate()):  # five rows make uneven shards
        sharded = distribute_tensor(weights[dist.get_rank()].clone(), mesh, [placement])
        assert torch.equal(sharded.full_tensor().dequantize(), weights[0].dequantize())


def check_an_activation_after_a_split_k(mesh):
    x, bias = torch.randn(3, 64), torch.randn(6)
    for scheme in ("int4-g16", "int8-channel"):
        weight = lmm.quantize(torch.randn(6, 64), scheme)
        sharded = [distribute_tensor(t, mesh, [p]) for t, p in ((x, Shard(1)), (weight, Shard(1)), (bias, Replicate()))]
        out = lmm.mm(sharded[0], sharded[1].t(), sharded[2], activation="gelu")
        assert_near(out.full_tensor(), F.gelu(F.linear(x.double(), weight.dequantize().double(), bias.double())))


def check_all_to_all(mesh):
    """DTensor uses it on GPUs only."""
    weight, rank = lmm.quantize(torch.randn(6, 64), "uint4-g16"), dist.get_rank()
    rows = torch_private.all_to_all(weight.chunk(2, 1)[rank], 1, 0, mesh.get_group().group_name)
    assert torch.equal(rows.dequantize(), weight.dequantize().chunk(2)[rank])


def check_a_stored_order(mesh):
    stored = lmm.quantize(torch.randn(6, 32), "int4-g16")
    weight = lmm.QuantizedTensor.from_parts(
        stored.codes, stored.scale, stored.scheme, order=torch.randperm(32), dtype=torch.float32
    )
    x = torch.randn(3, 32)
    out = lmm.mm(distribute_tensor(x, mesh, [Replicate()]), distribute_tensor(weight, mesh, [Shard(0)]).t())
    assert_near(out.full_tensor(), x.double() @ weight.dequantize().double().T)
    with pytest.raises(lmm.InvalidInputError, match="K is stored in an order of its own"):
        distribute_tensor(weight, mesh, [Shard(1)])


def check_a_split_that_would_cut_a_group_is_refused(mesh):
    model, _ = mlp("int4-g32", (32, 96, 32))
    with pytest.raises(lmm.InvalidInputError, match="a cut at 48 along dim 1 splits a group of 32 of int4-g32"):
        parallelize(model, mesh)


def sharded_mlp(mesh, *args, **options):
    model, twin = mlp(*args)
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh, **options)
    return model, twin


def check_fsdp(mesh):
    for scheme in SCHEMES:
        model, twin = sharded_mlp(mesh, scheme)
        assert_trains_alike(model, twin, shared_batch=False)
        assert model[0].weight.to_local().shape == (32, 32)
        assert isinstance(model[0].weight.to_local(), lmm.QuantizedTensor) == bool(scheme)


def check_fsdp_with_uneven_shards(mesh):
    for scheme, outputs in (("uint4-g16", 5), ("int8-channel", 3), ("uint8-tensor", 3), ("nvfp4", 1)):
        assert_trains_alike(*sharded_mlp(mesh, scheme, (32, 32, outputs)), shared_batch=False)


def check_fsdp_with_mixed_precision(mesh):
    model, twin = sharded_mlp(mesh, "int4-g16", mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    assert_trains_alike(model, twin, shared_batch=False, dtype=torch.bfloat16)


def check_ddp(mesh):
    for scheme in ("uint4-g16", "nvfp4"):
        models = [mlp(scheme) for _ in range(2)]
        model = models[dist.get_rank()][0]  # the ranks start apart, and must all get the first one's weights
        assert_trains_alike(model, models[0][1], DistributedDataParallel(model), shared_batch=False)


def check_a_flattened_weight_gives_no_values(mesh):
    with pytest.raises(lmm.InvalidInputError, match="dequantize"):
        lmm.quantize(torch.randn(4, 16), "int4-g16").view(-1).sum()


def fsdp_over_tensor_parallel(_):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    model, twin = mlp("uint4-g16")
    fully_shard(parallelize(model, mesh["tensor"]), mesh=mesh["data"])
    assert_trains_alike(model, twin)


CHECKS = [name for name in list(globals()) if name.startswith("check_")]


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    return run_on_ranks("tests.tensor.test_distributed", CHECKS, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.slow
def test_on_two_ranks(failures, check):
    assert not failures[check], failures[check]


@pytest.mark.full
def test_on_a_mesh_of_two_dimensions(tmp_path):
    (failure,) = run_on_ranks("tests.tensor.test_distributed", ["fsdp_over_tensor_parallel"], tmp_path, 4).values()
    assert not failure, failure


@pytest.mark.parametrize("scheme", SCHEMES[1:])
def test_padding_and_new_zeros_hold_zeros(scheme):
    torch.manual_seed(0)
    weight = lmm.quantize(torch.randn(16, 32), scheme)
    assert torch.equal(F.pad(weight, (0, 32, 0, 3)).dequantize(), F.pad(weight.dequantize(), (0, 32, 0, 3)))
    assert torch.equal(weight.new_zeros(5, 32).dequantize(), torch.zeros(5, 32))


@pytest.mark.parametrize(("pad", "value"), [((0, 2), 0), ((0, 0, 1, 0), 0), ((0, 0, 0, 1), 1), ((0, 0, 0, -1), 0)])
def test_padding_that_would_not_hold_zeros_is_refused(pad, value):
    with pytest.raises(lmm.InvalidInputError, match="padd"):
        F.pad(lmm.quantize(torch.ones(4, 8), "uint4-channel"), pad, value=value)


@pytest.mark.full
def test_the_example():
    example = Path(__file__).parents[2] / "examples" / "tensor_parallel.py"
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    result = subprocess.run(
        [*launch, example], env=os.environ | LOOPBACK, stdout=subprocess.PIPE, text=True, check=True
    )
    assert "2 ranks match the unsplit model" in result.stdout
