import ast
import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.autograd import forward_ad

from torch_layered_mm import torch_private
from torch_layered_mm.op.gradients import autograd


def test_every_name_is_still_there():
    assert torch_private.are_present(*(getattr(torch_private, name) for name in torch_private.LAZY))
    assert torch_private.MISSING == []


@pytest.mark.slow
def test_without_a_name_only_its_feature_fails():
    code = """
import warnings, pytest, torch, torch.autograd.forward_ad
del torch._C._dynamo.guards.TensorGuards, torch.autograd.forward_ad._set_fwd_grad_enabled
import torch_layered_mm as lmm
x = torch.ones(1, 32, requires_grad=True)
(x @ lmm.quantize(torch.ones(4, 32), "int4-g32").T).sum().backward()
assert x.grad.eq(4).all() and lmm.mm(x.detach(), x.detach().T).item() == 32
with pytest.raises(lmm.UnavailableError, match=r"_set_fwd_grad_enabled, which torch \\d+\\.\\d+"):
    with torch.autograd.forward_ad.dual_level():
        lmm.mm(torch.autograd.forward_ad.make_dual(x, x), x.T)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def private_uses(tree):
    """Imports from the insides of PyTorch or Triton, and attributes that are private names of theirs."""
    theirs = {*dir(torch.nn.Module()), *dir(torch.Tensor)}
    for node in ast.walk(tree):
        text = ast.unparse(node) if isinstance(node, ast.Attribute | ast.Import | ast.ImportFrom) else ""
        is_private = re.match(r"(from |import )?(torch|aten|c10d|triton)\b(?!\.ops\.layered).*[. ]_[a-zA-Z]", text)
        is_internal = re.match(r"(from |import )?triton\.(backends|compiler|runtime\.)", text)
        is_member = isinstance(node, ast.Attribute) and re.match("_[a-z]", node.attr) and node.attr in theirs
        if (is_private or is_internal or is_member) and not text.startswith("super()."):  # a hook that is overridden
            yield text


def test_no_other_module_uses_a_private_name():
    paths = (path for path in Path(torch_private.__file__).parent.rglob("*.py") if not path.stem.endswith("_private"))
    assert [f"{path.name}: {use}" for path in paths for use in private_uses(ast.parse(path.read_text()))] == []


@pytest.mark.parametrize(
    "code",
    ["module._modules", "aten._to_copy.default", "from triton.backends.nvidia.driver import CudaDriver", "torch._C.x"],
)
def test_what_counts_as_a_private_name(code):
    assert list(private_uses(ast.parse(code)))


@pytest.mark.parametrize(
    ("name", "module"),
    [
        ("_stable_hash_for_caching", "torch._functorch._aot_autograd.autograd_cache"),
        ("eager_input_vals", "torch._inductor.graph"),
    ],
)
def test_pytorch_still_reads_the_names_that_we_provide(name, module):
    if name == "_stable_hash_for_caching" and torch.__version__ < "2.12":
        pytest.skip("this torch has no such hook yet")
    assert name in inspect.getsource(importlib.import_module(module))


def test_both_kinds_of_forward_mode_open_a_dual_level():
    seen = [torch_private.in_dual_level()]
    with forward_ad.dual_level():
        seen.append(torch_private.in_dual_level())
    torch.func.jvp(lambda x: seen.append(torch_private.in_dual_level()) or x, (torch.ones(()),), (torch.ones(()),))
    assert seen == [False, True, True]


def test_plain_tensors_skip_the_second_dispatch(monkeypatch):
    monkeypatch.setattr(autograd, "MM", None)
    assert torch.ops.layered.mm(torch.ones(2), torch.ones(2)).item() == 2


def test_mutation_is_read_from_the_schema():
    assert torch_private.mutates(torch.ops.aten.add_.Tensor)
    assert not torch_private.mutates(torch.ops.aten.add.Tensor)
