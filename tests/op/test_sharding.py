"""Each `check_` function runs on every rank."""

import itertools

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import torch_layered_mm as lmm
from tests.op.cases import CASES, F64, IN_FLOAT32, MM, assert_near, dense, floats, make, packed, reference
from tests.op.ranks import run_on_ranks


def spread(call, mesh, **dims):
    """Shards the named arguments along a dimension, and replicates the rest."""

    def distribute(name, x):
        placements = [Shard(dims[name]) if name in dims else Replicate()]
        return distribute_tensor(x, mesh, placements, src_data_rank=None)

    return {name: distribute(name, x) if torch.is_tensor(x) else x for name, x in call.items()}


def assert_local(call, mesh, placement, **dims):
    """The call needs no communication, and gives this placement."""
    sharded = spread(call, mesh, **dims)
    with CommDebugMode() as communication:
        out = MM(**sharded)
    assert communication.get_total_counts() == 0
    assert out.placements == (placement,)
    assert_near(out.full_tensor(), reference(**call))


def check_each_axis_is_local(mesh):
    call = dense(lhs=(4, 5, 6), rhs=(6, 8), bias=(8,), alpha=(5, 1), residual=(4, 5, 8))
    assert_local(call, mesh, Replicate())
    assert_local(call | {"activation": "gelu"}, mesh, Shard(0), lhs=0)
    assert_local(call | {"activation": "gelu"}, mesh, Shard(1), lhs=1)
    assert_local(call | {"activation": "gelu"}, mesh, Shard(2), rhs=1, bias=0)
    assert_local(call, mesh, Partial(), lhs=2, rhs=0)
    assert_local(dense(lhs=(4, 1, 2, 3), rhs=(6, 3, 2)), mesh, Shard(1), rhs=0)
    assert_local(dense(lhs=(3, 6), rhs=(6, 8), residual=(4,)) | {"activation": "swiglu"}, mesh, Shard(1), rhs=1)


def check_scales_and_zeros_follow_their_codes(mesh):
    call = dense(lhs=(3, 16), bias=(6,)) | packed("rhs", (16, 6), "uint4-g4")
    assert_local(call, mesh, Shard(1), rhs=1, rhs_scale=1, rhs_zero=1)
    assert_local(call, mesh, Partial(), lhs=1, rhs=0, rhs_scale=0, rhs_zero=0)
    assert_local(call | packed("rhs", (16, 6), "uint4-channel"), mesh, Partial(), lhs=1, rhs=0)
    assert_local(dense(rhs=(4, 3)) | packed("lhs", (8, 4), "int2-b4x2-mn"), mesh, Shard(0), lhs=0, lhs_scale=0)


def check_an_activation_never_sees_a_partial_sum(mesh):
    call = dense(lhs=(3, 6), rhs=(6, 4), bias=(4,))
    sharded = spread(call, mesh, lhs=1, rhs=0)
    for activation in (None, "relu", None, "swiglu"):  # the same placements each time, so the rules' cache is asked
        assert_near(MM(**sharded, activation=activation).full_tensor(), reference(**call, activation=activation))
    partial = MM(sharded["lhs"], sharded["rhs"])
    weight = dense(rhs=(4, 2))
    expected = (call["lhs"] @ call["rhs"] @ weight["rhs"]).relu()
    assert_near(MM(partial, **spread(weight, mesh), activation="relu").full_tensor(), expected)


def check_the_rules_cache_tells_the_terms_apart(mesh):
    for name in ("bias", "alpha"):  # with a residual, both calls have as many arguments
        call = dense(lhs=(5, 6), rhs=(6, 4), residual=(4,), **{name: (4,)})
        assert_local(call, mesh, Partial(), lhs=1, rhs=0)


def check_an_integer_bias_is_added_once(mesh):
    call = {name: torch.randint(-9, 9, shape) for name, shape in (("lhs", (3, 6)), ("rhs", (6, 4)), ("bias", (4,)))}
    assert torch.equal(MM(**spread(call, mesh, lhs=1, rhs=0)).full_tensor(), reference(**call).long())


def check_a_split_that_would_cut_a_group_is_made_elsewhere(mesh):
    for k, scheme in ((12, "int4-g4"), (10, "int8-g4"), (6, "int4-channel"), (12, "int4-g8")):
        call = dense(lhs=(3, k)) | packed("rhs", (k, 4), scheme)
        assert_near(MM(**spread(call, mesh, lhs=1, rhs=0, rhs_scale=0)).full_tensor(), reference(**call))
    call = dense(lhs=(3, 4), rhs=(4, 6)) | {"activation": "swiglu"}  # three columns each would part a pair
    assert_near(MM(**spread(call, mesh, rhs=1)).full_tensor(), reference(**call))


def check_any_placement_is_right_in_both_passes(mesh):
    for name in CASES:
        call = make(name)
        wanted = [key for key in floats(call) if not key.endswith(("_scale", "_zero"))]
        twins = {key: call[key].clone().requires_grad_() for key in wanted}
        expected = reference(**call | twins)
        grads = torch.autograd.grad(expected.square().sum(), list(twins.values())) if wanted else ()
        for lhs, rhs in itertools.zip_longest(range(call["lhs"].dim()), range(call["rhs"].dim()), fillvalue=0):
            sharded = spread(call, mesh, lhs=call["lhs"].dim() - 1 - lhs, rhs=rhs)
            leaves = [sharded[key].requires_grad_() for key in wanted]
            out = MM(**sharded).full_tensor()
            assert_near(out, expected, torch.float32 if name in IN_FLOAT32 else F64)
            for ours, plain in zip(
                torch.autograd.grad(out.square().sum(), leaves) if wanted else (), grads, strict=True
            ):
                assert_near(ours.full_tensor(), plain)


def check_bad_input_is_named(mesh):
    with pytest.raises(RuntimeError, match="expected the same K"):
        MM(**spread(dense(lhs=(3, 6), rhs=(4, 4)), mesh, lhs=0))


def check_the_front_makes_a_sharded_alpha(mesh):
    call = dense(lhs=(3, 6), rhs=(6, 4))
    assert_near(lmm.mm(**spread(call, mesh, lhs=1, rhs=0), alpha=0.5).full_tensor(), reference(**call) / 2)


def check_compiles(mesh):
    call = dense(torch.float32, lhs=(3, 16), bias=(6,)) | packed("rhs", (16, 6), "int4-g4", torch.float32)
    sharded = spread(call, mesh, lhs=1, rhs=0, rhs_scale=0)
    compiled = torch.compile(lambda: MM(**sharded).full_tensor().relu(), backend="aot_eager", fullgraph=True)
    assert_near(compiled(), reference(**call).relu())


def two_mesh_dimensions(_):
    mesh = init_device_mesh("cpu", (2, 2))
    for k in (16, 8):  # four ranks may share four groups, but not two
        call = dense(lhs=(4, k), bias=(6,)) | packed("rhs", (k, 6), "int4-g4")
        for lhs, rhs in (([Shard(1)] * 2, [Shard(0)] * 2), ([Shard(0), Shard(1)], [Replicate(), Shard(0)])):
            placements = {"lhs": lhs, "rhs": rhs, "rhs_scale": rhs, "bias": [Replicate()] * 2}
            sharded = {name: distribute_tensor(call[name], mesh, where) for name, where in placements.items()}
            assert_near(MM(**call | sharded).full_tensor(), reference(**call))


CHECKS = [name for name in list(globals()) if name.startswith("check_")]


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    return run_on_ranks("tests.op.test_sharding", CHECKS, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.slow
def test_on_two_ranks(failures, check):
    assert not failures[check], failures[check]


@pytest.mark.full
def test_on_a_mesh_of_two_dimensions(tmp_path):
    (failure,) = run_on_ranks("tests.op.test_sharding", ["two_mesh_dimensions"], tmp_path, ranks=4).values()
    assert not failure, failure
