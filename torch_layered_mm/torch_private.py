"""Every private name of PyTorch that the package uses. Where one is missing, only what needs it fails."""

import copy
import functools
import itertools
import operator
import pkgutil
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch.autograd import forward_ad

from .errors import UnavailableError

MISSING: list[str] = []  # a test wants it empty


def _find(path: str, feature: str) -> Any:
    """The object, or a class in its place that says what is missing when it is used."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        MISSING.append(path)

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        name = path.replace(":", ".")
        raise UnavailableError(f"{feature} needs {name}, which torch {torch.__version__} lacks; use another torch")

    return type("Missing", (), {"__new__": refuse, "apply": refuse, "is_missing": True})


def are_present(*found: Any) -> bool:
    return not any(getattr(each, "is_missing", False) is True for each in found)


BelowAutograd = _find("torch:_C._AutoDispatchBelowADInplaceOrView", "the operator")
# Unlike `autograd.Function`, it may be applied inside the dispatcher while `torch.func` transforms are active.
SingleLevelFunction = _find("torch:autograd.function._SingleLevelFunction", "a gradient")
in_transform = _find("torch:_C._are_functorch_transforms_active", "a gradient")
allow_single_level = _find("torch._functorch.utils:enable_single_level_autograd_function", "torch.func")
is_forward_grad_enabled = _find("torch:_C._is_fwd_grad_enabled", "torch.func")
set_forward_grad_enabled = _find("torch.autograd.forward_ad:_set_fwd_grad_enabled", "forward mode")

# Dynamo knows `DisableTorchFunctionSubclass` by identity, so an alias traces.
make_wrapper_subclass = _find("torch:Tensor._make_wrapper_subclass", "QuantizedTensor")
DisableTorchFunctionSubclass = _find("torch:_C.DisableTorchFunctionSubclass", "QuantizedTensor")
has_compatible_shallow_copy_type = _find("torch:_has_compatible_shallow_copy_type", "`.data =`")
can_take_data = _find("torch:ops.aten._has_compatible_shallow_copy_type.default", "`.data =`")
_swap_impl = _find("torch:_C._swap_tensor_impl", "making a weight dense")
to_copy = _find("torch:ops.aten._to_copy.default", "moving a QuantizedTensor")
unsafe_view = _find("torch:ops.aten._unsafe_view.default", "reshaping a QuantizedTensor")
# What `F.grouped_mm` calls.
grouped_mm = _find("torch:_grouped_mm", "F.grouped_mm")
grouped_mm_operator = _find("torch:ops.aten._grouped_mm.default", "F.grouped_mm")

cpu_attention = _find("torch:ops.aten._scaled_dot_product_flash_attention_for_cpu.default", "rewriting attention")

JaggedTensor = _find("torch.nested._internal.nested_tensor:NestedTensor", "refusing a nested tensor")

# For the shortcut past the dispatcher. Without them, every call takes the dispatcher.
_SHORTCUT = "skipping the dispatcher"
_included_keys = _find("torch:_C._dispatch_tls_local_include_set", _SHORTCUT)
_TensorGuards = _find("torch:_C._dynamo.guards.TensorGuards", _SHORTCUT)
_has_function_mode = _find("torch:_C._is_torch_function_mode_enabled", _SHORTCUT)
_has_profiler = _find("torch:_C._autograd._profiler_enabled", _SHORTCUT)
_CAN_WATCH = are_present(_included_keys, _TensorGuards, _has_function_mode, _has_profiler)

# For `replay`. Without them, every call is eager.
DispatchMode = _find("torch.utils._python_dispatch:TorchDispatchMode", "replay")
dict_version = _find("torch:_C._dynamo.guards.dict_version", "replay")
HOOKS = ("_forward_hooks", "_forward_pre_hooks")
UNREAD_BY_FORWARD = {name for name in vars(torch.nn.Module()) if "hook" in name or "persistent" in name} - {*HOOKS}


def can_record() -> bool:
    return _CAN_RECORD


def global_hooks() -> list[dict[int, Any]]:
    return [getattr(torch.nn.modules.module, f"_global{name}") for name in HOOKS]


_CAN_RECORD = are_present(DispatchMode, dict_version)


def key_set(*names: str) -> Any:
    keys = [torch.DispatchKeySet(getattr(torch.DispatchKey, name)) for name in names]  # type: ignore[attr-defined]
    return functools.reduce(operator.or_, keys)


# What a thread includes outside and inside `inference_mode`, with no mode, transform or tracer active.
_IDLE = {key_set("BackendSelect", "ADInplaceOrView").raw_repr(), key_set("BackendSelect").raw_repr()}
AFTER_AUTOGRAD = _find("torch:_C._after_autograd_keyset", "the operator")

_forward_state = vars(forward_ad)


def in_dual_level() -> bool:
    """Whether any tensor can have a tangent. `torch.func.jvp` opens a dual level too."""
    return _forward_state.get("_current_level", 0) >= 0


def is_watched() -> bool:
    """Whether something on this thread might see a call that no dispatch key stands for."""
    return not _CAN_WATCH or _has_function_mode() or _has_profiler() or _forward_state.get("_current_level", 0) >= 0


def has_plain_keys(device_type: str) -> bool:
    """Whether this thread has no autocast, dispatch mode, transform or tracer."""
    return not torch.is_autocast_enabled(device_type) and _included_keys().raw_repr() in _IDLE


def tensor_guard(tensors: Sequence[torch.Tensor], leading: Sequence[int | None]) -> Callable[..., bool]:
    """A test that tensors are like these in type, dtype, device, sizes, strides, `requires_grad` and dispatch keys.

    Those include the thread's own keys. Where `leading` has a number, so many sizes may differ, and any strides.
    """
    if not _CAN_WATCH:
        return lambda *_: False
    sizes = [[None] * (free or 0) + list(x.shape[free or 0 :]) for x, free in zip(tensors, leading, strict=True)]
    strides = [list(x.stride()) if free is None else [None] * x.dim() for x, free in zip(tensors, leading, strict=True)]
    if len(set(map(id, tensors))) == len(tensors):
        return _TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
    # One guard refuses a tensor that is given twice, as a residual may be.
    first, rest = tensor_guard(tensors[:1], leading[:1]), tensor_guard(tensors[1:], leading[1:])
    return lambda x, *others: first(x) and rest(*others)


def mutates(target: object) -> bool:
    return isinstance(target, torch._ops.OpOverload) and target._schema.is_mutable


def written_by(operator: Any, args: Any, kwargs: Any) -> list[Any]:
    """The arguments that an operator writes into, with lists taken apart."""
    arguments = operator._schema.arguments
    given = dict(zip((argument.name for argument in arguments), args, strict=False)) | kwargs
    written = (given.get(each.name) for each in arguments if each.alias_info is not None and each.alias_info.is_write)
    return [item for value in written for item in (value if isinstance(value, list | tuple) else [value])]


def local_tensor(tensor: torch.Tensor) -> Any:
    """A DTensor's own shard and not a view of it, or any other tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def inductor_is_imported() -> bool:
    return "torch._inductor.config" in sys.modules


def is_aot_compiling() -> bool:
    """Whether AOTInductor, and not `torch.compile` or `torch.export`, is tracing."""
    virtualized = sys.modules.get("torch._inductor.virtualized")
    return virtualized is not None and virtualized.V.aot_compilation is True


def is_in_onnx_export() -> bool:
    """Whether `torch.onnx.export` is tracing. It needn't be imported to ask."""
    return "torch.onnx" in sys.modules and is_tracing() and torch.onnx.is_in_onnx_export()


def swap_in_place(first: Any, second: Any) -> None:
    """`torch.utils.swap_tensors`, which would refuse a tensor that has a view, or that a compiled graph has seen."""
    _swap_impl(first, second)
    first.__class__, second.__class__ = second.__class__, first.__class__
    first.__dict__, second.__dict__ = second.__dict__, first.__dict__


def is_being_installed() -> bool:
    """Whether `nn.Parameter` or `load_state_dict` is the caller, which set `requires_grad` as a matter of course."""
    codes = torch.nn.Parameter.__new__.__code__, torch.nn.Module._load_from_state_dict.__code__
    return any(frame.f_code in codes for frame, _ in itertools.islice(traceback.walk_stack(sys._getframe()), 6))


def with_children(module: torch.nn.Module, children: Mapping[str, torch.nn.Module | None]) -> torch.nn.Module:
    """A shallow copy of a module, with some other children."""
    changed = copy.copy(module)
    changed._modules = {**module._modules, **children}
    return changed


def version_of(tensor: torch.Tensor) -> int:
    """It grows with each write."""
    return tensor._version


def has_hooks(module: torch.nn.Module) -> bool:
    hooks = (module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks)
    return any(hooks)


# Up to 2.14, Dynamo takes `torch.compiler.is_exporting()` to be true under `torch.compile` too, and `is_compiling()` is
# false in code that the compiler runs on fake tensors.
_HAS_EXPORT_FLAG = hasattr(torch.compiler, "_is_exporting_flag")
_HAS_CONTEXT = hasattr(getattr(torch, "_guards", None), "TracingContext")


def is_exporting() -> bool:
    return torch.compiler._is_exporting_flag if _HAS_EXPORT_FLAG else torch.compiler.is_exporting()  # type: ignore[attr-defined, unused-ignore]


def is_tracing() -> bool:
    return torch.compiler.is_compiling() or (_HAS_CONTEXT and torch._guards.TracingContext.try_get() is not None)


LOWERINGS = "torch._inductor.lowering"


def lower_with(operator: Any, lower: Callable[..., Any]) -> None:
    """Gives Inductor a lowering. Where that returns None, the graph calls the operator, as it would without one."""
    lowering = sys.modules[LOWERINGS]
    lowering.make_fallback(operator, warn=False)
    fallback = lowering.lowerings[operator]

    def lowered(*args: Any, **kwargs: Any) -> Any:
        result = lower(*args, **kwargs)
        return fallback(*args, **kwargs) if result is None else result

    lowering.lowerings[operator] = lowered


COLLECTIVES = "torch.distributed._functional_collectives"

# Looked up on use, since most are slow to import, and import Triton.
_BACKEND, _SHARDING, _DTENSOR = 'backend="layered"', "DTensor", "torch.distributed.tensor"
_NATIVE = "calling a kernel from a compiled graph"
LAZY = {
    "Inductor": ("torch:_TorchCompileInductorWrapper", _BACKEND),
    "CustomGraphPass": ("torch._inductor.custom_graph_pass:CustomGraphPass", _BACKEND),
    "inductor_config": ("torch._inductor:config", _BACKEND),
    "inductor_ir": ("torch._inductor.ir", _NATIVE),
    "inductor_state": ("torch._inductor.virtualized:V", _NATIVE),
    "as_expressions": ("torch._inductor.utils:convert_shape_to_inductor", _NATIVE),
    "without_modes": ("torch.utils._python_dispatch:_disable_current_modes", _NATIVE),
    "FunctionalTensorMode": ("torch._subclasses.functional_tensor:FunctionalTensorMode", "AOTInductor"),
    "RuntimeSchemaInfo": (f"{_DTENSOR}._op_schema:RuntimeSchemaInfo", _SHARDING),
    "expand_to_full_mesh_op_strategy": (f"{_DTENSOR}._ops.utils:expand_to_full_mesh_op_strategy", _SHARDING),
    "register_op_strategy": (f"{_DTENSOR}:DTensor._op_dispatcher.sharding_propagator.register_op_strategy", _SHARDING),
    "all_gather": ("torch:ops._c10d_functional.all_gather_into_tensor.default", _SHARDING),
    "wait_tensor": ("torch:ops._c10d_functional.wait_tensor.default", _SHARDING),
    "wrap_pending": (f"{COLLECTIVES}:torch.ops._c10d_functional._wrap_tensor_autograd.default", _SHARDING),
    "all_to_all": ("torch:ops._dtensor.shard_dim_alltoall.default", _SHARDING),
    "resolve_group": ("torch.distributed.distributed_c10d:_resolve_process_group", _SHARDING),
}


def __getattr__(name: str) -> Any:
    if name not in LAZY:
        raise AttributeError(name)
    return _find(*LAZY[name])
