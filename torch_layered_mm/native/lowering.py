"""Lowers a product to a line of Inductor's wrapper that hands a kernel the addresses of its tensors."""

import functools
import hashlib
from typing import Any

import torch
from torch.fx.node import map_arg

from .. import torch_private
from ..backends.prepare import current_processor
from ..call.call import KEYWORDS, PRODUCTS
from .direct import CPU
from .products import Product, product_of

ir, state = torch_private.inductor_ir, torch_private.inductor_state


def register() -> None:
    for work in PRODUCTS:
        torch_private.lower_with(getattr(torch.ops.layered, work).default, functools.partial(_lower, work))


def _lower(work: str, *args: Any, **kwargs: Any) -> Any:
    """None leaves the call to the operator."""
    graph, node = state.graph, state.graph.current_node

    def by_name(args: Any, kwargs: Any) -> dict[str, Any]:
        named = dict(zip(PRODUCTS[work], args, strict=False)) | dict(kwargs)
        return {name: value for name, value in named.items() if value is not None}

    given, values = by_name(args, kwargs), by_name(*map_arg((node.args, node.kwargs), lambda x: x.meta["val"]))
    values |= by_name(*node.meta.get("eager_input_vals", ((), {})))  # the strides that an eager call is planned for
    if not values["lhs"].is_cpu or getattr(graph, "fx_wrapper", False):
        return None
    processor = current_processor(CPU)
    if graph.cpp_wrapper and processor.instruction_sets:
        from .assembly import CAN_EMBED, target

        if not CAN_EMBED:
            return None
        processor = target()
    tensors = [values.get(name) for name in PRODUCTS[work]]
    product = product_of(work, tensors, [given.get(name) for name in KEYWORDS], processor)
    if product is None or not (graph.aot_mode or product.is_fastest):
        return None

    def laid_out(at: int) -> Any:
        x = ir.ExternKernel.realize_input(given[PRODUCTS[work][at]])
        strides = _contiguous(x.get_size()) if at in product.in_rows else tensors[at].stride()
        return ir.ExternKernel.require_exact_strides(x, strides)

    inputs = {at: laid_out(at) for at, x in enumerate(tensors) if x is not None}
    sizes = [*map(_expression, (out := node.meta["val"]).shape)]
    layout = ir.FixedLayout(out.device, out.dtype, sizes, _contiguous(sizes))
    return ir.TensorBox.create(_Kernel(layout, inputs, product))


_contiguous = ir.FlexibleLayout.contiguous_strides


def _expression(size: Any) -> Any:
    return torch_private.as_expressions([size])[0]


class _Kernel(ir.ExternKernelOut):  # type: ignore[name-defined]
    def __init__(self, layout: Any, inputs: dict[int, Any], product: Product) -> None:
        super().__init__(layout, [*inputs.values()], [_expression(product.count)])
        self.positions, self.product = [*inputs], product

    def codegen(self, wrapper: Any) -> None:
        call, inputs = self.product.call, dict(zip(self.positions, self.inputs, strict=True))
        tensors = [*(inputs[slot] for slot in self.product.program.slots if slot is not None), self]
        arguments = ", ".join([wrapper.codegen_sizevar(self.constant_args[0]), *map(_address, tensors)])
        if state.graph.cpp_wrapper:
            from .cpp import level_note, product_function

            name, definitions = product_function(self.product)
            if state.graph.aot_mode:
                definitions.append(level_note(self.product.program.kernel.weight.tile.instruction_set))
            _define(wrapper, definitions)
            wrapper.writeline(f"{name}({arguments});")
            return
        name = f"layered_{hashlib.sha256(repr(call).encode()).hexdigest()[:16]}"
        wrapper.add_import_once(f"from {type(call).__module__} import DirectCall")
        wrapper.add_import_once(f"{name} = {call!r}")
        named = {PRODUCTS[call.work][at]: x.codegen_reference() for at, x in inputs.items()}
        named |= {key: repr(value) for key, value in zip(KEYWORDS, call.options, strict=True) if value is not None}
        operator = f"torch.ops.layered.{call.work}.default({', '.join(f'{key}={x}' for key, x in named.items())})"
        wrapper.writeline(f"if not {name}({arguments}): {self.codegen_reference()}.copy_({operator})")


def _address(x: Any) -> str:
    """A view costs more than a small kernel, so none is made for the sake of an address that its base has too."""
    is_at_base = isinstance(x, ir.ReinterpretView) and x.get_layout().offset == 0
    return f"{x.get_name() if is_at_base else x.codegen_reference()}.data_ptr()"


def _define(wrapper: Any, definitions: list[str]) -> None:
    written = vars(wrapper).setdefault("layered_definitions", set())
    for code in definitions:
        if code not in written:
            written.add(code)
            wrapper.header.splice(code)
