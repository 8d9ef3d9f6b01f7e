"""A GGUF file's rotary embedding, as transformers' `rope_parameters`."""

import math

import torch
from torch import Tensor

from ....checkpoints.gguf.files import GgufFiles
from ....errors import InvalidInputError
from ..reading import check_shape
from .keys import Config, Keys

ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
DEFAULT_BASE = 1e4


def whole_heads(keys: Keys, config: Config) -> Config:
    keys.only("rope.dimension_count", config["head_dim"])
    return {"rope_parameters": rope_of(keys, rotated_of(keys, config["head_dim"]))}


def partial_heads(keys: Keys, config: Config) -> Config:
    rotated = rotated_of(keys, config["head_dim"])
    return {"rope_parameters": rope_of(keys, rotated), "partial_rotary_factor": rotated / config["head_dim"]}


def rotated_of(keys: Keys, head: int) -> int:
    """How many values of a head turn."""
    if (rotated := keys.count("rope.dimension_count", head)) > head or rotated % 2:
        raise InvalidInputError(f"{keys.where} rotates {rotated} values of a head of {head}; expected pairs within it")
    return rotated


def original_context(keys: Keys) -> int:
    return keys.count("rope.scaling.original_context_length", 0, least=0) or keys.count("context_length")


def log_multiplier(keys: Keys, rope: Config) -> float:
    """It tempers YaRN's gain. Unstretched positions have none."""
    if rope["rope_type"] not in ("default", "yarn"):
        keys.only("rope.scaling.yarn_log_multiplier", 0)
    multiplier = keys.number("rope.scaling.yarn_log_multiplier", 0, may_be_zero=True)
    return multiplier if rope["rope_type"] == "yarn" else 0


def proportional(keys: Keys, head: int) -> Config:
    """Gemma 4 stops the slower pairs of a head, by dividing their frequencies by 1e30."""
    keys.only("rope.dimension_count", head)
    keys.only("rope.scaling.type", "none")
    keys.shape(name := ROPE_TENSORS[0])
    divisors, *others = (_factors(keys.files, each, head // 2) for each in ROPE_TENSORS)
    turning = 0 if divisors is None else int((divisors == 1).cumprod(0).sum())
    if divisors is None or not (divisors[turning:] > 1e20).all() or any(other is not None for other in others):
        raise InvalidInputError(
            f"{keys.files.where([name])}: tensor {name} stretches the rotation; expected ones and then 1e30, alone"
        )
    base = float(keys.number("rope.freq_base", DEFAULT_BASE))
    return {"rope_type": "proportional", "rope_theta": base, "partial_rotary_factor": 2 * turning / head}


def rope_of(keys: Keys, rotated: int) -> Config:
    files = keys.files
    base, longest = float(keys.number("rope.freq_base", DEFAULT_BASE)), keys.count("context_length")
    older = keys.number("rope.scale_linear", 0, may_be_zero=True)
    factor = float(keys.number("rope.scaling.factor", older, may_be_zero=True) or 1)
    kind = keys.choice("rope.scaling.type", "none", "linear", "yarn", "longrope", default="linear")
    context = original_context(keys)
    divisors, long, short = (_factors(files, name, rotated // 2) for name in ROPE_TENSORS)
    is_stretched, is_long = kind != "none" and factor != 1, kind == "longrope" or long is not None or short is not None
    if is_stretched + (divisors is not None) + is_long > 1 or (is_long and (long is None or short is None)):
        raise InvalidInputError(f"{files.where()} mixes kinds of rope scaling, or has half of one; expected one kind")

    scaling: Config = {"rope_type": kind, "factor": factor} if is_stretched else {"rope_type": "default"}
    if long is not None and short is not None:
        scaling = _by_frequency(long, short, context, longest, keys.number("rope.scaling.attn_factor", 1.0))
    elif divisors is not None:
        scaling = _as_llama3(divisors, base) or _by_frequency(divisors, divisors, context, longest, 1.0)
    elif is_stretched and kind == "yarn":
        scaling |= {
            "original_max_position_embeddings": context,
            "beta_fast": keys.number("rope.scaling.yarn_beta_fast", 32.0),
            "beta_slow": keys.number("rope.scaling.yarn_beta_slow", 1.0),
            "truncate": keys.choice("rope.scaling.yarn_truncate", True, False, default=True),
        }
    return {"rope_theta": base, **scaling}


def _factors(files: GgufFiles, name: str, count: int) -> Tensor | None:
    if name not in files.entries:
        return None
    factors = files.read(name)
    check_shape(f"{files.where([name])}: tensor {name}", factors.shape, (count,))
    if not factors.is_floating_point():
        raise InvalidInputError(f"{files.where([name])}: tensor {name} is quantized; expected floats")
    return factors.float()


def _by_frequency(long: Tensor, short: Tensor, context: int, longest: int, gain: float) -> Config:
    factors = {"long_factor": long.tolist(), "short_factor": short.tolist(), "attention_factor": gain}
    return {"rope_type": "longrope", "original_max_position_embeddings": context, "factor": longest / context} | factors


def _as_llama3(divisors: Tensor, base: float) -> Config | None:
    """Llama 3.1's rule, if that made them. Unlike `longrope`, it doesn't look at the positions on the host."""
    factor, count = float(divisors.max()), len(divisors)
    frequencies = base ** -(torch.arange(count) / count)
    kept = ((8192 * frequencies / (2 * math.pi) - 1) / 3).clamp(0, 1)
    if not torch.allclose(divisors, 1 / (kept + (1 - kept) / factor), rtol=1e-4):
        return None
    bounds = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
    return {"rope_type": "llama3", "factor": factor, **bounds}
