"""Arithmetic on sizes. `cdiv` and `block_count` also take symbolic sizes and generated code's values."""

from typing import Any


def cdiv(numerator: Any, denominator: Any) -> Any:
    return (numerator + (denominator - 1)) // denominator


def block_count(size: int, block: int) -> int:
    """How many blocks cover an axis. A block of 0 is the whole axis."""
    return cdiv(size, block) if block else 1


def ceil_power_of_two(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()
