"""The cases that the budgets and the GPU report share."""

from typing import Any

import torch

from torch_layered_mm.tuning.cases import Case

LLAMA_8B = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))
WEIGHTS = (*LLAMA_8B, (8192, 8192), (8192, 28672))  # N and K; the last two are Llama 3 70B's
LARGEST = ((28672, 4096), (8192, 8192), (8192, 28672))
# As GGUF's Q4_0, Q4_1, Q5_0, Q5_1, Q2_K to Q6_K and IQ4_XS load in 16 bits.
GGUF_SCHEMES = (
    "int4-g32", "uint4-g32", "int5-g32", "uint5-g32",
    "uint2k16-g256", "int3k16-g256", "uint4k32-g256", "uint5k32-g256", "int6k16-g256", "iq4k32-g256",
)  # fmt: skip
ODD_SCHEMES = ("int3-g128", "uint3-g128", "int5-g128", "uint5-g32", "int6-g32", "uint6-g128")
DECODE_SCHEMES = (
    "uint4-g128",
    "int4-g32",
    "int8-channel",
    "int8-g128",
    "e4m3-channel",
    "int2-g128",
    "mxfp4",
    "nvfp4",
    "nf4-g64",
)


def _cases(tokens: tuple[int, ...], weights: tuple[tuple[int, int], ...] = WEIGHTS, **fields: Any) -> list[Case]:
    return [Case(m, n, k, **fields) for n, k in weights for m in tokens]


def _codes(scheme: str, lhs_scheme: str) -> list[Case]:
    return _cases((1024, 4096), scheme=scheme, lhs_scheme=lhs_scheme, scale_dtype=torch.float32)


# Experts, top-k, hidden size and intermediate size: Mixtral-8x7B, Qwen3-30B-A3B, gpt-oss-120b and DeepSeek-V3.
MIXTURES = ((8, 2, 4096, 14336), (128, 8, 2048, 768), (128, 4, 2880, 2880), (256, 8, 7168, 2048))


def _experts(scheme: str | None) -> list[Case]:
    return [
        Case(tokens, n, k, scheme=scheme, batch=count, top_k=top_k, shares_rows=is_first, is_skewed=is_skewed)
        for tokens in (1, 16, 256, 4096)
        for is_skewed in (False, True)[: 1 + (tokens > 1)]
        for count, top_k, hidden, inner in MIXTURES
        for n, k, is_first in ((2 * inner, hidden, True), (hidden, inner, False))
    ]


_FLOAT16_SCALES: dict[str, Any] = {"scale_dtype": torch.float16, "zero_dtype": torch.float16}

# Most important first.
GROUPS = {
    "int4 decode": _cases((1, 8, 16), scheme="int4-g128"),
    "bf16 large": _cases((1024, 4096)),
    "int4 prefill": _cases((32, 64, 128, 256, 512, 1024, 2048, 4096), scheme="int4-g128"),
    "bf16 decode": _cases((1, 8, 16)),
    "other decode": [case for scheme in DECODE_SCHEMES for case in _cases((1, 16), LARGEST, scheme=scheme)]
    + _cases((1, 16), LARGEST, scheme="int4-g128", dtype=torch.float16),
    "int4 experts": _experts("int4-g128"),
    "bf16 experts": _experts(None),
    "odd widths": [case for scheme in ODD_SCHEMES for case in _cases((1, 8, 256), LARGEST[:1], scheme=scheme)],
    "gguf decode": [
        case
        for scheme in GGUF_SCHEMES
        for dtype in (torch.float16, torch.bfloat16)
        for case in _cases((1, 8), LARGEST[:1], scheme=scheme, dtype=dtype, **_FLOAT16_SCALES)
    ],
    "gguf prefill": [
        case
        for scheme in GGUF_SCHEMES[4:]
        for case in _cases((16, 64, 256, 4096), LARGEST[:1], scheme=scheme, **_FLOAT16_SCALES)
    ],
    "epilogue": _cases((4096,), bias=True, activation="gelu") + _cases((4096,), bias=True, activation="swiglu"),
    "fp8": _codes("e4m3-channel", "e4m3-channel") + _codes("e4m3-b128x128", "e4m3-g128"),
    "int8": _cases((1024, 4096), dtype=torch.int8) + _codes("int8-channel", "int8-channel"),
    "int8 by int4": _cases((128, 1024), LLAMA_8B, scheme="int4-g128", lhs_scheme="int8-channel"),
    "squares": [Case(size, size, size) for size in (512, 1024, 2048, 4096, 8192)],
    "batched": [Case(1, 4096, 4096, batch=16), Case(4096, 1, 4096, batch=16), Case(4096, 4096, 1, batch=4)],
}


# The first part of the GPU report: these beside their peers, and then each mechanism's plan beside its rival.
HEADLINES = {
    "int4 decode": _cases((1, 16), ((4096, 4096), (28672, 4096)), scheme="int4-g128"),
    "bf16 large": _cases((4096,), ((4096, 4096), (28672, 4096))),
    "int4 prefill": _cases((64, 256, 1024), ((4096, 4096),), scheme="int4-g128"),
}
_INT4 = {"scheme": "int4-g128"}
_FP8 = {"scheme": "e4m3-b128x128", "lhs_scheme": "e4m3-g128", "scale_dtype": torch.float32}
DUELS = {
    "one launch": (Case(1, 4096, 4096, **_INT4), "auto", "auto:x_warp_split=1"),
    "one launch, a large weight": (Case(4, 28672, 4096, **_INT4), "auto", "auto:x_warp_split=1"),
    "dependent launch": (Case(1, 4096, 4096, **_INT4), "auto:x_dependent_launch=true", "auto"),
    "128 rows at M = 16": (Case(16, 8192, 8192, **_INT4), "auto:block=16x128x128,warps=2", "auto"),
    "the weight in registers": (Case(256, 8192, 8192, **_INT4), "auto", "double_buffering:x_swap=false"),
    "no dense copy": (Case(1024, 8192, 8192, **_INT4), "auto:x_unpack=false", "auto:x_unpack=true"),
    "idle memory for stages": (Case(128, 4096, 4096), "auto", "auto:stages=3"),
    "two fp8 blocks": (Case(4096, 4096, 4096, **_FP8), "auto", "auto:block=128x128x128,warps=8"),
    "the TMA store": (Case(4096, 4096, 4096), "tma:x_tma_store=true", "auto"),
    "int4 as int8": (Case(256, 8192, 8192, lhs_scheme="int8-channel", **_INT4), "auto", "auto:x_scaling=operand"),
    "block-scaled instructions": (
        Case(4096, 4096, 4096, scheme="mxfp4", lhs_scheme="mxfp4"), "auto:x_scaling=native", "auto:x_unpack=true",
    ),
}  # fmt: skip
