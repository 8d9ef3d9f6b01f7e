"""What `explain` returns, for either device."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..call.strategy import Strategy
from .lines import LineSizes, line_sizes, view_line_sizes
from .problem import Problem

Section = tuple[str, str]  # a title, and what is said under it


@dataclass(frozen=True)
class Explanation:
    """Print it to read it. `strategy` is complete: passed back, it gives the same kernel."""

    strategy: str
    line_sizes: LineSizes
    view_line_sizes: LineSizes
    text: str

    def __repr__(self) -> str:
        return self.text

    @staticmethod
    def of(sections: Sequence[Section], strategy: Strategy, problem: Problem) -> "Explanation":
        width = max(len(title) for title, _ in sections)
        text = "\n".join(f"{title:{width}}  {body}" for title, body in sections)
        return Explanation(str(strategy), line_sizes(problem), view_line_sizes(problem), text)
