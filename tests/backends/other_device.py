"""A stand-in for MPS: a device with no kernels, no float64 and no product of integers. It changes its process."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

import torch_layered_mm as lmm

_setup_privateuseone_for_python_backend("other")
DEVICE, aten = torch.device("other", 0), torch.ops.aten


class Other(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, x):
        assert x.dtype != torch.float64
        made = cls._make_wrapper_subclass(cls, x.shape, x.stride(), x.storage_offset(), dtype=x.dtype, device=DEVICE)
        made.held = x
        return made

    def tolist(self):
        return self.held.tolist()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise AssertionError("the mode answers first")


class Running(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if lmm.QuantizedTensor in types:
            return NotImplemented
        if func.namespace == "layered":
            with self:
                return func._op_dk(torch.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        is_there = any(type(x) is Other for x in tensors)
        assert not is_there or all(type(x) is Other or not x.dim() for x in tensors), f"{func} mixes devices"
        assert not is_there or func not in (aten.mm.default, aten.bmm.default) or args[0].is_floating_point()
        if kwargs.get("device") is not None:
            is_there, kwargs = kwargs["device"].type == "other", kwargs | {"device": torch.device("cpu")}
        args, kwargs = tree_map_only(Other, lambda x: x.held, (args, kwargs))
        result = func(*args, **kwargs)
        return tree_map_only(torch.Tensor, Other, result) if is_there else result


def tensor(values, *, dtype=None, device=None):
    """`torch.tensor` shows no mode its copy to a device."""
    return torch.as_tensor(values, dtype=dtype).to(device or "cpu")


def check(got, want):
    assert got.device == DEVICE
    torch.testing.assert_close(got.held.double(), want.double(), rtol=0, atol=1e-3)


def main():
    torch.tensor = tensor
    x, stack, ids = torch.randn(3, 128), torch.randn(2, 32, 128), torch.as_tensor([1, 0, 1])
    small, gradient = torch.randint(-128, 128, (4, 4096), dtype=torch.int8), torch.randn(3, 32)
    for backend in ("auto", "reference"):
        for scheme in ("int4-g32", "uint4-g32", "int8-channel", "nf4-g64", "mxfp4", "nvfp4"):
            packed = lmm.quantize(stack, scheme)
            values, rounded = packed.dequantize().double(), lmm.quantize(x, scheme, check=False).dequantize()
            with lmm.backend(backend), Running():
                there, rows = packed.to(DEVICE), x.to(DEVICE).requires_grad_()
                product = lmm.mm(rows, there[0].T, alpha=2.0, activation="relu")
                with torch.autograd.set_multithreading_enabled(False):
                    (grad,) = torch.autograd.grad(lmm.mm(rows, there[0].T), rows, gradient.to(DEVICE))
                grouped = lmm.gather_mm(rows.detach(), there.mT, ids.to(DEVICE))
                quantized = lmm.quantize(rows, scheme, check=False).dequantize()
                text = str(lmm.explain(rows, there[0].T))
            check(product, (2 * x.double() @ values[0].T).relu())
            check(grad, gradient.double() @ values[0])
            check(grouped, (values[ids] @ x.double()[..., None])[..., 0])
            check(quantized, rounded)
            assert "PyTorch operations" in text and "no kernels for other tensors" in text
    with Running():
        there = small.to(DEVICE)
        sums, text = lmm.mm(there, there.T), str(lmm.explain(there, there.T))
    check(sums, small.double() @ small.double().T)
    assert "on a copy on the CPU" in text
    for backend in ("triton", "interpreter"):
        try:
            with lmm.backend(backend), Running():
                lmm.mm(there, there.T)
        except lmm.LayeredError as error:
            assert "on device other:0" in str(error)
        else:
            raise AssertionError(f"{backend} fell back")


if __name__ == "__main__":
    main()
