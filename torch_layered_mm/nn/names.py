"""What a caller says about layers by their names."""

import fnmatch
import re
from collections.abc import Iterable, Mapping, Sequence

from ..errors import InvalidInputError
from ..quant.scheme import Scheme

Overrides = Mapping[str, Scheme | str | None]


class Schemes:
    """The scheme of each layer. An optional layer, such as an embedding, stays dense unless a pattern means it."""

    def __init__(
        self,
        scheme: Scheme | str | None,
        overrides: Overrides | None,
        usual: list[str],
        optional: list[str],
        own_defaults: Mapping[str, Scheme | None],
    ) -> None:
        """`own_defaults` take the place of a `scheme` that is given, for some layers of either kind."""
        self.default = None if scheme is None else Scheme.parse(scheme)
        self.patterns = checked_overrides(overrides)
        for pattern in self.patterns:
            if not fnmatch.filter([*usual, *optional], pattern):
                raise InvalidInputError(
                    f"overrides: {pattern!r} matches no linear layer, experts or embedding; "
                    f"expected names like {usual[:3]}"
                )
        # `*` and `model.layers.0.*` are about the usual layers, whatever else they match.
        self._narrow = [text for text in self.patterns if not (text.endswith("*") and fnmatch.filter(usual, text))]
        self._optional, self._own_defaults = set(optional), own_defaults

    def of(self, name: str) -> Scheme | None:
        if (pattern := self.pattern_of(name)) is not None:
            return self.patterns[pattern]
        if self.default is None or name not in self._own_defaults:
            return None if name in self._optional else self.default
        wide = (scheme for text, scheme in self.patterns.items() if fnmatch.fnmatchcase(name, text))
        return next(wide, self.default) and self._own_defaults[name]  # a wide pattern can still keep it dense

    def pattern_of(self, name: str) -> str | None:
        patterns = self._narrow if name in self._optional else self.patterns
        return next((text for text in patterns if fnmatch.fnmatchcase(name, text)), None)


def checked_overrides(overrides: Overrides | None) -> dict[str, Scheme | None]:
    if overrides is None:
        return {}
    if not isinstance(overrides, Mapping) or not all(isinstance(pattern, str) for pattern in overrides):
        raise InvalidInputError(f"overrides is {overrides!r}; expected a mapping from name patterns to schemes")
    return {key: None if text is None else Scheme.parse(text, f"overrides[{key!r}]") for key, text in overrides.items()}


def checked_names(names: Iterable[str] | None) -> list[str]:
    if names is not None and (not isinstance(names, list | tuple | set) or not all(isinstance(x, str) for x in names)):
        raise InvalidInputError(f'modules_to_not_convert is {names!r}; expected a list of names, such as ["lm_head"]')
    return list(names or ())


def is_under(name: str, modules: Sequence[str]) -> bool:
    """Whether one of them is a run of the name's own parts, as `lm_head` or `layers.0` may be."""
    return any(fnmatch.fnmatchcase(f".{name}.", f"*.{module}.*") for module in modules)


def mixture_of(name: str) -> str | None:
    """The module whose router this would be, by its name."""
    found = re.fullmatch(r"(?:(.*)\.)?(?:gate|router|shared_expert_gate)(?:\.\w+)?", name)
    return found and (found[1] or "")
