"""Every private name of PyTorch that the package uses. Its test fails when one of them moves."""

import pkgutil
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch._functorch.utils import enable_single_level_autograd_function
from torch._subclasses.functional_tensor import FunctionalTensorMode as FunctionalTensorMode
from torch.autograd import forward_ad

DispatchKey = torch._C.DispatchKey
DispatchKeySet = torch._C.DispatchKeySet
ExcludeKeys = torch._C._ExcludeDispatchKeyGuard
BelowAutograd = torch._C._AutoDispatchBelowADInplaceOrView
AFTER_AUTOGRAD = torch._C._after_autograd_keyset
any_requires_grad = torch._C._any_requires_grad  # type: ignore[attr-defined]

# Unlike `autograd.Function`, it may be applied inside the dispatcher while `torch.func` transforms are active.
SingleLevelFunction = torch.autograd.function._SingleLevelFunction
in_transform = torch._C._are_functorch_transforms_active
allow_single_level = enable_single_level_autograd_function
is_forward_grad_enabled = torch._C._is_fwd_grad_enabled
set_forward_grad_enabled = forward_ad._set_fwd_grad_enabled


def in_dual_level() -> bool:
    """Whether any tensor can have a tangent. `torch.func.jvp` opens a dual level too."""
    return forward_ad._current_level >= 0


_included_keys = torch._C._dispatch_tls_local_include_set
_IDLE = {  # what a thread includes outside and inside `inference_mode`, with no mode, transform or tracer active
    (DispatchKeySet(DispatchKey.BackendSelect) | DispatchKeySet(DispatchKey.ADInplaceOrView)).raw_repr(),
    DispatchKeySet(DispatchKey.BackendSelect).raw_repr(),
}
_TensorGuards: Any = torch._C._dynamo.guards.TensorGuards
_has_function_mode = torch._C._is_torch_function_mode_enabled
_has_autocast = torch._C._is_any_autocast_enabled
_has_profiler = torch._C._autograd._profiler_enabled


def is_watched() -> bool:
    """Whether something on this thread would see a call that no dispatch key stands for."""
    return _has_function_mode() or _has_profiler() or forward_ad._current_level >= 0


def has_plain_keys() -> bool:
    """Whether this thread has no autocast, dispatch mode, transform or tracer."""
    return not _has_autocast() and _included_keys().raw_repr() in _IDLE


def guard_any_rows(lhs: torch.Tensor, *others: torch.Tensor) -> Callable[..., bool]:
    """A test that tensors are like these in type, dtype, sizes, strides, `requires_grad` and dispatch keys.

    Those include the thread's own keys. Of the lhs's sizes and strides, only its last size counts.
    """
    sizes = [[*[None] * (lhs.dim() - 1), lhs.shape[-1]], *(list(x.shape) for x in others)]
    strides = [[None] * lhs.dim(), *(list(x.stride()) for x in others)]
    return _TensorGuards(lhs, *others, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def mutates(target: object) -> bool:
    return isinstance(target, torch._ops.OpOverload) and target._schema.is_mutable


def local_tensor(tensor: torch.Tensor) -> Any:
    """A DTensor's own shard and not a view of it, or any other tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def inductor_is_imported() -> bool:
    return "torch._inductor.config" in sys.modules


def is_aot_compiling() -> bool:
    """Whether AOTInductor, and not `torch.compile` or `torch.export`, is tracing."""
    virtualized = sys.modules.get("torch._inductor.virtualized")
    return virtualized is not None and virtualized.V.aot_compilation is True


COLLECTIVES = "torch.distributed._functional_collectives"

# Looked up on use, since most are slow to import, and import Triton.
LAZY = {
    "Inductor": "torch:_TorchCompileInductorWrapper",
    "CustomGraphPass": "torch._inductor.custom_graph_pass:CustomGraphPass",
    "inductor_config": "torch._inductor:config",
    "RuntimeSchemaInfo": "torch.distributed.tensor._op_schema:RuntimeSchemaInfo",
    "expand_to_full_mesh_op_strategy": "torch.distributed.tensor._ops.utils:expand_to_full_mesh_op_strategy",
    "register_op_strategy": "torch.distributed.tensor:DTensor._op_dispatcher.sharding_propagator.register_op_strategy",
    # These are missing from a build without torch.distributed.
    "all_gather": "torch:ops._c10d_functional.all_gather_into_tensor.default",
    "wait_tensor": "torch:ops._c10d_functional.wait_tensor.default",
    "wrap_pending": f"{COLLECTIVES}:torch.ops._c10d_functional._wrap_tensor_autograd.default",
    "all_to_all": "torch:ops._dtensor.shard_dim_alltoall.default",
    "resolve_group": "torch.distributed.distributed_c10d:_resolve_process_group",
}


def __getattr__(name: str) -> Any:
    if name not in LAZY:
        raise AttributeError(name)
    return pkgutil.resolve_name(LAZY[name])


# For the tensor subclass. Dynamo knows `DisableTorchFunctionSubclass` by identity, so an alias traces.
make_wrapper_subclass = torch.Tensor._make_wrapper_subclass
DisableTorchFunctionSubclass = torch._C.DisableTorchFunctionSubclass


def is_exporting() -> bool:
    """On 2.11, Dynamo takes `torch.compiler.is_exporting()` to be true under `torch.compile` too."""
    return torch.compiler._is_exporting_flag


def is_tracing() -> bool:
    """On 2.11, `torch.compiler.is_compiling()` is false in code that the compiler runs on fake tensors."""
    return torch.compiler.is_compiling() or torch._guards.TracingContext.try_get() is not None


def has_hooks(module: torch.nn.Module) -> bool:
    hooks = (module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks)
    return any(hooks)
