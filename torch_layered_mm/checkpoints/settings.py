"""Checked reading of a config's values."""

import re
from collections.abc import Callable
from typing import Any

from ..errors import InvalidInputError
from ..quant.scheme import MAX_SCALE_BLOCK

REQUIRED = object()
MAX_PATTERN_LENGTH = 1024


class Settings:
    """A JSON object whose values are checked as they are read."""

    def __init__(self, values: Any, where: str) -> None:
        if not isinstance(values, dict):
            raise InvalidInputError(f"{where} is {values!r:.100}; expected a JSON object")
        self.values, self.where = values, where

    def get(self, key: str, accepts: Callable[[Any], bool], expected: str, default: Any = REQUIRED) -> Any:
        value = self.values.get(key)
        if value is None and default is not REQUIRED:
            return default
        if value is None or not accepts(value):
            given = "missing" if value is None else f"{value!r:.100}"
            raise InvalidInputError(f"{self.where}.{key} is {given}; expected {expected}")
        return value

    def choice(self, key: str, *choices: Any, default: Any = REQUIRED) -> Any:
        def plain(value: Any) -> Any:
            return value.lower() if isinstance(value, str) else value

        def accepts(value: Any) -> bool:
            return any(type(value) is type(choice) and plain(value) == choice for choice in choices)

        return plain(self.get(key, accepts, " or ".join(map(repr, choices)), default))

    def group_size(self, key: str) -> int:
        """-1, for one group, is read as 0."""
        return max(self.get(key, lambda size: _is_size(size) or (type(size) is int and size == -1), "a size or -1"), 0)

    def block(self, key: str, default: Any = REQUIRED) -> tuple[int, int]:
        def accepts(sizes: Any) -> bool:
            return isinstance(sizes, list) and len(sizes) == 2 and all(map(_is_size, sizes))

        return tuple(self.get(key, accepts, "two sizes", default))

    def names(self, *keys: str) -> list[str]:
        def accepts(names: Any) -> bool:
            return isinstance(names, list) and all(isinstance(name, str) for name in names)

        return [name for key in keys for name in self.get(key, accepts, "a list of names", [])]

    def child(self, key: str, default: Any = None) -> "Settings":
        value = self.values.get(key)
        return Settings(default if value is None else value, f"{self.where}.{key}")

    def overridden(self, other: "Settings") -> "Settings":
        return Settings(self.values | other.values, other.where)

    def pattern(self, text: str) -> re.Pattern[str]:
        try:
            if len(text) > MAX_PATTERN_LENGTH:
                raise re.error(f"longer than {MAX_PATTERN_LENGTH} characters")
            return re.compile(text)
        except (re.error, OverflowError, RecursionError) as error:
            raise InvalidInputError(f"{self.where} has {text!r:.100} ({error}); expected a valid pattern") from None

    def refuse(self, key: str, what: str) -> None:
        self.get(key, lambda value: not value, f"none: {what} are not supported", None)


def _is_size(value: Any) -> bool:
    return type(value) is int and 0 < value <= MAX_SCALE_BLOCK
