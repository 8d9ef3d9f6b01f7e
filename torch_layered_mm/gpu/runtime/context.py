"""Triton makes a CUDA context current only as it launches, which is after it has encoded the host's descriptors."""

import ctypes
import sys
import threading

from ...errors import UnavailableError

_thread = threading.local()


def ensure_context(index: int) -> None:
    """A new thread, such as a server's or autograd's, has none until PyTorch calls CUDA on it."""
    if hasattr(_thread, "has_context"):
        return
    try:
        cuda = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError as error:
        raise UnavailableError(f"NVIDIA's driver can't be loaded: {error}") from error
    context, device = ctypes.c_void_p(), ctypes.c_int()
    status = cuda.cuCtxGetCurrent(ctypes.byref(context))
    if not status and not context:
        status = (
            cuda.cuDeviceGet(ctypes.byref(device), index)
            or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
            or cuda.cuCtxSetCurrent(context)
        )
    if status:
        raise UnavailableError(f"CUDA gave error {status} for the context of GPU {index} on this thread")
    _thread.has_context = True
