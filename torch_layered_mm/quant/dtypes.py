"""The kinds of dtype that operands, codes and scales may have."""

import torch

FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
HALVES = (torch.float16, torch.bfloat16)
FLOAT8S = (torch.float8_e4m3fn, torch.float8_e5m2)
INTEGERS = (torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64)
INDICES = (torch.int32, torch.int64)
WORDS = (torch.int32,)
STORES = (torch.uint8, torch.int32)
E8M0 = (torch.uint8, torch.float8_e8m0fnu)  # a scale of either dtype is 2 ** (byte - 127), and 0xFF is NaN


def wide(*dtypes: torch.dtype) -> torch.dtype:
    """The dtype for arithmetic on these: float64 if one of them is, else float32."""
    return torch.float64 if torch.float64 in dtypes else torch.float32


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
