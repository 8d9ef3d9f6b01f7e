import ast
import importlib
import inspect
import re
from pathlib import Path

import pytest
import torch
from torch.autograd import forward_ad

from torch_layered_mm import torch_private
from torch_layered_mm.op.gradients import autograd


@pytest.mark.parametrize("name", torch_private.LAZY)
def test_every_lazy_name_is_still_there(name):
    assert getattr(torch_private, name) is not None


def test_no_other_module_uses_a_private_name():
    package = Path(torch_private.__file__).parent
    trees = {path: ast.parse(path.read_text()) for path in package.rglob("*.py") if path.name != "torch_private.py"}
    found = []
    for path, tree in trees.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute | ast.Import | ast.ImportFrom):
                text = ast.unparse(node)
                if re.match(r"(torch|from torch|import torch)\b(?!\.ops\.layered).*[. ]_[a-zA-Z]", text):
                    found.append(f"{path.relative_to(package)}: {text}")
    assert found == []


@pytest.mark.parametrize(
    ("name", "module"),
    [
        ("_stable_hash_for_caching", "torch._functorch._aot_autograd.autograd_cache"),
        ("eager_input_vals", "torch._inductor.graph"),
    ],
)
def test_pytorch_still_reads_the_names_that_we_provide(name, module):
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
