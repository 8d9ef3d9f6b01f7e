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
    private = re.compile(r"\btorch(\.\w+)*\._(?!_)\w+|from torch\S* import .*\b_[a-zA-Z]")
    package = Path(torch_private.__file__).parent
    found = [
        f"{path.relative_to(package)}: {line.strip()}"
        for path in package.rglob("*.py")
        if path.name != "torch_private.py"
        for line in path.read_text().splitlines()
        if private.search(line) and "torch.ops.layered." not in line and "`" not in line
    ]
    assert found == []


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
