"""ggml's `mul_mat`, from the libraries that llama-cpp-python builds, as the peer to time against."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t
from ctypes import c_void_p as Pointer
from pathlib import Path
from typing import Any

import llama_cpp
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from torch import Tensor

F32, I32 = GGMLQuantizationType.F32, GGMLQuantizationType.I32
FEATURES = ("avx2", "avx_vnni", "avx512", "avx512_vnni", "amx_int8", "neon", "dotprod", "matmul_int8", "llamafile")


class _Arena(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("buffer", Pointer), ("no_alloc", c_bool))


_LIBRARIES = [
    ctypes.CDLL(str(min(Path(llama_cpp.__file__).with_name("lib").glob(f"*ggml-{part}.*")))) for part in ("base", "cpu")
]
_SILENT = llama_cpp.llama_log_callback(lambda *_: None)
llama_cpp.llama_log_set(_SILENT, None)


def call(name: str, *arguments: Any, result: Any = Pointer) -> Any:
    """Arguments are ctypes values. A pointer comes back as one, so that it can be passed on."""
    function = next(getattr(library, f"ggml_{name}") for library in _LIBRARIES if hasattr(library, f"ggml_{name}"))
    function.restype = result
    value = function(*arguments)
    return Pointer(value) if result is Pointer else value


def features() -> list[str]:
    return [name for name in FEATURES if call(f"cpu_has_{name}", result=c_int)]


@functools.cache
def _backend() -> Pointer:
    return call("backend_cpu_init")


def _buffer_type(repacked: bool) -> Pointer | None:
    """llama.cpp keeps weights in a buffer type of their own, which interleaves rows for the faster kernels."""
    if not repacked:
        return call("backend_cpu_buffer_type")
    address = call("backend_reg_get_proc_address", call("backend_cpu_reg"), b"ggml_backend_dev_get_extra_bufts")
    types = ctypes.CFUNCTYPE(ctypes.POINTER(Pointer), Pointer)(address.value)(call("backend_get_device", _backend()))
    for found in map(Pointer, iter(functools.partial(next, iter(types)), None)):
        if b"REPACK" in call("backend_buft_name", found, result=c_char_p):
            return found
    return None


@functools.lru_cache(maxsize=4)  # the K types take seconds
def quantized(weight: Tensor, kind: str) -> Tensor:
    """The bytes of each row, from float32."""
    type_, k = GGMLQuantizationType[kind], weight.shape[-1]
    block, block_bytes = GGML_QUANT_SIZES[type_]
    packed = torch.empty(*weight.shape[:-1], k // block * block_bytes, dtype=torch.uint8)
    sizes = map(c_int64, (0, weight.numel() // k, k))
    call("quantize_chunk", c_int(type_), Pointer(weight.data_ptr()), Pointer(packed.data_ptr()), *sizes, None)
    return packed


class Weights:
    """Copies of an (N, K) or (E, N, K) weight in one of ggml's types. `copies` is empty if it has no kernel here."""

    def __init__(self, weight: Tensor, kind: str, repacked: bool, pool_bytes: int) -> None:
        self._cleanups: list[tuple[str, Pointer]] = []
        (self.n, self.k), type_, self.copies = weight.shape[-2:], GGMLQuantizationType[kind], list[Pointer]()
        block, block_bytes = GGML_QUANT_SIZES[type_]
        if self.k % block or not (buffer_type := _buffer_type(repacked)):
            return
        size, context = weight.numel() // block * block_bytes, self._context()
        copies = [_tensor(context, type_, *weight.shape) for _ in range(-(-pool_bytes // size))]
        self._allocate(context, buffer_type)
        ids = _tensor(context, I32, 1, 1) if weight.dim() > 2 else None
        probe = _product(context, copies[0], _tensor(context, F32, 1, self.k), ids)
        if call("backend_supports_op", _backend(), probe, result=c_bool):
            packed = quantized(weight, kind)
            for copy in copies:
                _transfer("set", copy, packed)
            self.copies = copies

    def bind(self, x: Tensor, copies: Sequence[Pointer], ids: Tensor | None = None) -> Callable[[bool], Tensor | None]:
        """One graph of `x @ copy.T` for each copy, so that no Python runs between them. It can read a result back."""
        context = self._context()
        rows, graph = _tensor(context, F32, *x.shape), call("new_graph", context)
        chosen = None if ids is None else _tensor(context, I32, *ids.shape)
        outputs = [_product(context, copy, rows, chosen) for copy in copies]
        for output in outputs:
            call("build_forward_expand", graph, output)
        self._allocate(context, _buffer_type(repacked=False))
        _transfer("set", rows, x.float())
        if chosen:
            _transfer("set", chosen, ids.int())
        shape = (len(x), self.n) if ids is None else (*ids.shape, self.n)
        call("backend_cpu_set_n_threads", _backend(), c_int(torch.get_num_threads()))
        compute = functools.partial(_LIBRARIES[0].ggml_backend_graph_compute, _backend(), graph)

        def run(read: bool = False) -> Tensor | None:
            compute()
            return _transfer("get", outputs[0], torch.empty(shape)) if read else None

        return run

    def _context(self) -> Pointer:
        self._cleanups.append(("free", call("init", _Arena(1 << 20, None, True))))
        return self._cleanups[-1][1]

    def _allocate(self, context: Pointer, buffer_type: Pointer | None) -> None:
        self._cleanups.append(
            ("backend_buffer_free", call("backend_alloc_ctx_tensors_from_buft", context, buffer_type))
        )

    def close(self) -> None:
        while self._cleanups:
            call(*self._cleanups.pop())


def _tensor(context: Pointer, type_: int, *shape: int) -> Pointer:
    return call(f"new_tensor_{len(shape)}d", context, c_int(type_), *map(c_int64, reversed(shape)))


def _product(context: Pointer, weight: Pointer, rows: Pointer, ids: Pointer | None) -> Pointer:
    return call("mul_mat", context, weight, rows) if ids is None else call("mul_mat_id", context, weight, rows, ids)


def _transfer(direction: str, theirs: Pointer, ours: Tensor) -> Tensor:
    call(f"backend_tensor_{direction}", theirs, Pointer(ours.data_ptr()), c_size_t(0), c_size_t(ours.nbytes))
    return ours
