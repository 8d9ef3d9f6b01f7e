"""Lowers a call to a line of Inductor's wrapper that hands a kernel the addresses of its tensors."""

import functools
import hashlib
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.node import map_arg

from .. import torch_private
from ..backends import current_backend
from ..backends.prepare import current_processor
from ..call.call import KEYWORDS, PRODUCTS
from ..cpu.processor import Processor
from . import attention
from .direct import CPU, for_cpp
from .products import Product, product_of

ir, state = torch_private.inductor_ir, torch_private.inductor_state
_contiguous = ir.FlexibleLayout.contiguous_strides


def register() -> None:
    for work in PRODUCTS:
        torch_private.lower_with(getattr(torch.ops.layered, work).default, functools.partial(_lower_product, work))
    torch_private.lower_with(attention.ATTENTION, _lower_attention)


def _lower_product(work: str, *args: Any, **kwargs: Any) -> Any:
    """None leaves the call to the operator."""
    given, tensors = _arguments(PRODUCTS[work], args, kwargs)
    if (processor := _processor(tensors[0])) is None:
        return None
    product = product_of(work, tensors, [given.get(name) for name in KEYWORDS], processor)
    if product is None or not (state.graph.aot_mode or product.is_fastest):
        return None
    names = PRODUCTS[work]
    strides = {name: x.stride() for name, x in zip(names, tensors, strict=True) if x is not None}
    strides |= {names[at]: _contiguous(given[names[at]].get_size()) for at in product.in_rows}
    addressed = [names[slot] for slot in product.program.slots if slot is not None]
    return ir.TensorBox.create(_Kernel(product, processor, given, strides, addressed, [product.count]))


def _lower_attention(*args: Any, **kwargs: Any) -> Any:
    given, tensors = _arguments(attention.TENSORS, args, kwargs)
    options = {"is_causal": given.get("is_causal", False), "scale": given.get("scale")}
    if (processor := _processor(tensors[0])) is None or (call := attention.attention_of(tensors, options)) is None:
        return None
    strides = {name: x.stride() for name, x in zip(attention.TENSORS, tensors, strict=True) if x is not None}
    return ir.TensorBox.create(_Kernel(call, processor, given, strides, [*strides], []))


def _arguments(names: Sequence[str], args: Any, kwargs: Any) -> tuple[dict[str, Any], list[Any]]:
    """Inductor's own by name, and a fake tensor or None for each of `names`."""

    def by_name(args: Any, kwargs: Any) -> dict[str, Any]:
        named = dict(zip(names, args, strict=False)) | dict(kwargs)
        return {name: value for name, value in named.items() if value is not None}

    node = state.graph.current_node
    values = by_name(*map_arg((node.args, node.kwargs), lambda x: x.meta["val"]))
    values |= by_name(*node.meta.get("eager_input_vals", ((), {})))  # the strides that an eager call is planned for
    return by_name(args, kwargs), [values.get(name) for name in names]


def _processor(x: Any) -> Processor | None:
    """The one whose kernels the wrapper can call, if any."""
    if not x.is_cpu or current_backend() != "auto" or getattr(state.graph, "fx_wrapper", False):
        return None
    return for_cpp() if state.graph.cpp_wrapper else current_processor(CPU)


class _Kernel(ir.ExternKernelOut):  # type: ignore[name-defined]
    """It takes `numbers`, the addresses of the tensors that `addressed` names, and that of its contiguous output."""

    def __init__(
        self,
        native: Product | attention.DirectAttention,
        processor: Processor,
        given: dict[str, Any],
        strides: dict[str, Any],
        addressed: list[str],
        numbers: list[Any],
    ) -> None:
        out, extern = state.graph.current_node.meta["val"], ir.ExternKernel
        inputs = [extern.require_exact_strides(extern.realize_input(given[name]), x) for name, x in strides.items()]
        sizes = torch_private.as_expressions(out.shape)
        layout = ir.FixedLayout(out.device, out.dtype, sizes, _contiguous(sizes))
        super().__init__(layout, inputs, torch_private.as_expressions(numbers))
        self.native, self.processor, self.tensor_names, self.addressed = native, processor, [*strides], addressed
        self.options = {name: value for name, value in given.items() if name not in strides}

    def codegen(self, wrapper: Any) -> None:
        tensors = dict(zip(self.tensor_names, self.inputs, strict=True))
        addresses = map(_address, [*map(tensors.get, self.addressed), self])
        arguments = ", ".join([*map(wrapper.codegen_sizevar, self.constant_args), *addresses])
        if state.graph.cpp_wrapper:
            wrapper.writeline(f"{self._define_in_cpp(wrapper)}({arguments});")
            return
        call = self.native.call if isinstance(self.native, Product) else self.native
        name = f"layered_{hashlib.sha256(repr(call).encode()).hexdigest()[:16]}"
        wrapper.add_import_once(f"from {type(call).__module__} import {type(call).__name__}")
        wrapper.add_import_once(f"{name} = {call!r}")
        named = [f"{key}={x.codegen_reference()}" for key, x in tensors.items()]
        named += (f"{key}={value!r}" for key, value in self.options.items())
        operator = f"torch.ops.{self.fx_node.target}({', '.join(named)})"
        wrapper.writeline(f"if not {name}({arguments}): {self.codegen_reference()}.copy_({operator})")

    def _define_in_cpp(self, wrapper: Any) -> str:
        from . import cpp  # it needs llvmlite

        write: Any = cpp.product_function if isinstance(self.native, Product) else cpp.attention_function
        instruction_set = self.processor.instruction_sets[0]
        name, definitions = write(self.native, instruction_set)
        written = vars(wrapper).setdefault("layered_definitions", set())
        for code in (*definitions, *[cpp.level_note(instruction_set)] * state.graph.aot_mode):
            if code not in written:
                written.add(code)
                wrapper.header.splice(code)
        return name


def _address(x: Any) -> str:
    """A view costs more than a small kernel, so none is made for the sake of an address that its base has too."""
    is_at_base = isinstance(x, ir.ReinterpretView) and x.get_layout().offset == 0
    return f"{x.get_name() if is_at_base else x.codegen_reference()}.data_ptr()"
