"""Where 0.1.0 kept what has moved. Its pickles and its users' imports name these paths, so they stay importable."""

import sys
from types import ModuleType
from typing import Any

from . import checkpoints  # noqa: F401
from .call.strategy import Strategy
from .explaining import Explanation, explain
from .models import fuse_swiglu, load_pretrained, quantize_model
from .plan.problem.lines import LineSizes
from .tuning.tuner import Tuned, tune
from .tuning.warming import warmup
from .virtual import VirtualInput, VirtualOutput, launch_kernel_virtual

_VIRTUAL = (VirtualInput, VirtualOutput, launch_kernel_virtual)

OLD_PATHS: dict[str, tuple[Any, ...]] = {
    "checkpoints": (load_pretrained,),
    "nn": (fuse_swiglu, quantize_model),
    "plan.lines": (LineSizes,),
    "plan.strategy": (Strategy,),
    "tools": (explain, tune, warmup, *_VIRTUAL),
    "tools.explaining": (Explanation, explain),
    "tools.tuner": (Tuned, tune),
    "tools.virtual": _VIRTUAL,
    "tools.warming": (warmup,),
}

for _path, _objects in OLD_PATHS.items():
    _name = f"{__package__}.{_path}"
    _module = sys.modules.setdefault(_name, ModuleType(_name))
    vars(_module).update({value.__name__: value for value in _objects})
    _parent, _, _child = _name.rpartition(".")
    setattr(sys.modules[_parent], _child, _module)
