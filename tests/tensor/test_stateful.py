"""Chains of views, copies and writes on a `QuantizedTensor`, beside a dense twin."""

import copy
import pickle
import random
import subprocess
import sys

import pytest
import torch

import torch_layered_mm as lmm
from tests.quant.reference import values_of

pytestmark = pytest.mark.filterwarnings("ignore:a weight in .* has become dense")
SCHEMES = ["uint4-g16", "int8-channel", "e4m3-tensor", "nvfp4", "mxfp4", "int2-b8x16-mn", "int4-b2x4x8", "nf4-b0x1x16"]


def first_tensor(rng, scheme):
    shape = rng.choice([(4, 16, 32), (1, 8, 32), (2, 2, 8, 16), (3, 1, 32), (16, 32), (1, 16), (32,)])
    parsed = lmm.Scheme.parse(scheme)
    if (len(shape) < len(parsed.block) and len(parsed.block) > 2) or (parsed.mn and (1, *shape)[-2] % 4):
        shape = (4, 16, 32)
    q = lmm.quantize(torch.randn(shape), scheme)
    parts = {"zero": q.zero, "global_scale": q.global_scale, "dtype": torch.float64}
    if rng.random() < 0.2:
        parts["order"] = torch.randperm(shape[-1])
    scale = q.scale
    if len(shape) > 2 and rng.random() < 0.3:
        scale = rng.choice([scale[:1].clone(), scale[:1].expand_as(scale)])
    return lmm.QuantizedTensor.from_parts(q.codes, scale, scheme, **parts)


def draw_step(rng, x):
    """A function that a dense tensor of this shape takes too, or refuses."""
    dim, other = rng.randrange(x.dim()), rng.randrange(x.dim())
    size = x.shape[dim]
    start, stop = sorted(rng.choice([0, 1, 2, 4, 8, 16, size // 2, size]) % (size + 1) for _ in range(2))
    index = torch.tensor([rng.randrange(size + 1) for _ in range(rng.choice([1, 3, 4, 8]))])
    steps = {
        "narrow": lambda x: x.narrow(dim, start, stop - start),
        "select": lambda x: x.select(dim, start),
        "chunk": lambda x: x.chunk(2, dim)[-1],
        "unbind": lambda x: x.unbind(dim)[-1] if size else x,
        "transpose": lambda x: x.transpose(dim, other),
        "mT": lambda x: x.mT,
        "unsqueeze": lambda x: x.unsqueeze(dim),
        "squeeze": lambda x: x.squeeze(dim),
        "expand": lambda x: x.expand(2, *x.shape),
        "flatten": lambda x: x.flatten(0, max(x.dim() - 3, 0)),
        "unflatten": lambda x: x.reshape(2, -1, *x.shape[1:]),
        "detach": lambda x: x.detach(),
        "data": lambda x: x.data,
        "contiguous": lambda x: x.contiguous(),
        "clone": lambda x: x.clone(memory_format=torch.contiguous_format),
        "deepcopy": lambda x: copy.deepcopy(x).clone(memory_format=torch.contiguous_format),
        "pickle": lambda x: pickle.loads(pickle.dumps(x)).clone(memory_format=torch.contiguous_format),
        "index_select": lambda x: x.index_select(dim, index),
        "cat": lambda x: torch.cat([x, x], dim).contiguous(),
        "stack": lambda x: torch.stack([x, x]),
    }
    name = rng.choice([*steps, "narrow", "narrow", "select"])
    return f"{name} {dim} {other} {start} {stop}", steps[name]


def draw_source(rng, q):
    """Other values in the same layout, with some of the parts changed."""
    source = q.clone()
    if not isinstance(source, lmm.QuantizedTensor):
        return source.normal_()
    source.codes.copy_(torch.randint_like(source.codes, 0x70))
    for name in ("scale", "zero", "global_scale"):
        if (part := getattr(source, name)) is not None and rng.random() < 0.5:
            part.copy_(torch.randint(1, 4, part.shape) + 125 * (name == "scale" and part.dtype == torch.uint8))
    return source


def run_chain(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    q = first_tensor(rng, rng.choice(SCHEMES))
    pairs, history, writes = [(q, values_of(q).contiguous())], [repr(q)], 0
    for _ in range(14):
        place = rng.randrange(len(pairs))
        q, twin = pairs[place]
        try:
            if rng.random() < 0.35:
                history.append(f"write {place}")
                source = draw_source(rng, q)
                try:
                    q.copy_(source)
                except RuntimeError:
                    with pytest.raises(RuntimeError, match="more than one element"):
                        twin.copy_(source + 0)
                    continue
                once = tuple(
                    slice(None) if stride or not size else slice(1)
                    for size, stride in zip(twin.shape, twin.stride(), strict=True)
                )
                twin[once] = (source + 0)[once]  # an expanded twin refuses any write
                writes += 1
            else:
                name, step = draw_step(rng, q)
                history.append(f"{name} of {place}")
                try:
                    dense = step(twin)
                except (RuntimeError, IndexError):
                    with pytest.raises((RuntimeError, IndexError)):
                        step(q).dequantize()
                else:
                    pairs.append((step(q), dense))
        except lmm.InvalidInputError:
            history[-1] += ", refused"
        for place, (q, twin) in enumerate(pairs):
            assert q.shape == twin.shape and torch.allclose(q + 0, twin, rtol=1e-12, atol=0), (place, history)
    return writes


@pytest.mark.parametrize(
    "first", [*range(0, 300, 100), *(pytest.param(n, marks=pytest.mark.full) for n in range(300, 4000, 100))]
)
@pytest.mark.slow
def test_each_step_gives_the_twins_values_or_changes_nothing(first):
    assert sum(map(run_chain, range(first, first + 100))) > 200


@pytest.mark.slow
def test_no_public_method_crashes_the_interpreter():
    code = """
import contextlib, warnings, torch, torch_layered_mm as lmm
warnings.simplefilter("ignore")
makers = {"q": lambda: lmm.quantize(torch.ones(2, 16), "int4-g16"), "d": lambda: torch.ones(2, 16)}
makers |= {"f": lambda: lambda *_: 1.0, "0": int}
for name in dir(torch.Tensor):
    if name.startswith("_") and not name.endswith("__") or name in ("__class__", "__new__", "__init_subclass__"):
        continue
    for kinds in ("q", "qf", "q0", "qd", "dq", "qq", "dqf", "dqqf", "dqq"):
        member, arguments = getattr(torch.Tensor, name), [makers[kind]() for kind in kinds]
        print(name, kinds, flush=True)
        with contextlib.suppress(Exception):
            repr((member if callable(member) else member.__get__ if len(kinds) == 1 else member.__set__)(*arguments))
        with contextlib.suppress(Exception):
            repr(arguments)
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-100:]
