import importlib
import importlib.util
import subprocess
import sys

import pytest

from torch_layered_mm.op.late import after_import


@pytest.fixture
def module(tmp_path, monkeypatch):
    (tmp_path / "slow_module.py").write_text("ready = True\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    yield "slow_module"
    sys.modules.pop("slow_module", None)


def test_runs_once_when_the_module_is_complete(module):
    seen = []
    after_import(module, lambda: seen.append(("first", sys.modules[module].ready)))
    after_import(module, lambda: seen.append(("second", sys.modules[module].ready)))
    assert importlib.util.find_spec(module) is not None
    assert seen == []
    imported = importlib.reload(importlib.import_module(module))
    assert seen == [("first", True), ("second", True)]
    assert imported.__loader__.get_source(module) == "ready = True\n"


def test_runs_at_once_when_the_module_is_imported(module):
    importlib.import_module(module)
    seen = []
    after_import(module, lambda: seen.append(True))
    assert seen == [True]


def test_the_package_imports_nothing_slow_and_registers_later():
    program = (
        "import sys, torch, torch_layered_mm\n"
        "slow = {'triton', 'torch._dynamo', 'torch._inductor', 'torch.distributed.tensor'} & set(sys.modules)\n"
        "assert not slow, slow\n"
        "import torch._dynamo\n"
        "from torch.distributed.tensor import DTensor\n"
        "from torch.utils.flop_counter import flop_registry\n"
        "assert torch.ops.layered.mm in flop_registry\n"
        "assert torch.ops.layered.mm.default in DTensor._op_dispatcher.sharding_propagator.op_strategy_funcs\n"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.slow
def test_transformers_imports_when_a_name_has_moved():
    program = """
import pytest, torch, transformers.quantizers
del transformers.quantizers.register_quantization_config
import torch_layered_mm as lmm
with pytest.warns(UserWarning, match="register_quantization_config"):
    import transformers.modeling_utils
assert lmm.mm(torch.ones(2), torch.ones(2)).item() == 2
with pytest.raises(lmm.UnavailableError, match="load_pretrained needs.*register_quantization_config"):
    lmm.load_pretrained(".")
"""
    subprocess.run([sys.executable, "-c", program], check=True)
