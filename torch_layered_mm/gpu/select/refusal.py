"""Why an algorithm can't run a problem. `auto` collects these, and a caller sees one as an error."""

from ...errors import LayeredError


class Refusal(Exception):
    def __init__(self, kind: type[LayeredError], reason: str) -> None:
        self.kind, self.reason = kind, reason

    def error(self) -> LayeredError:
        return self.kind(f"strategy: {self.reason}")
