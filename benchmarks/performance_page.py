"""Writes a GPU report's tables and plots into docs/performance.md: `python -m benchmarks.performance_page REPORT`."""

import importlib.util
import json
import statistics
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.cases import GROUPS, LARGEST

Report = dict[str, Any]
Row = dict[str, Any]

START, END = "<!-- measured -->", "<!-- /measured -->"
COPY = "a copy"
CUBLAS = ("cuBLAS bf16",)


class Target(NamedTuple):
    group: str
    cases: str
    beside: tuple[str, ...]  # the fastest of these counts
    least: float
    applies: Callable[[Row], bool] = lambda row: True
    summary: Callable[[Iterable[float]], float] = min


def _is_largest(row: Row) -> bool:
    return (row["n"], row["k"]) in LARGEST


TARGETS = (
    Target("bf16 large", "geometric mean", CUBLAS, 0.97, summary=statistics.geometric_mean),
    Target("bf16 large", "every shape", CUBLAS, 0.9),
    Target("epilogue", "K ≤ 4096", (*CUBLAS, "Inductor"), 1.05, lambda row: row["k"] <= 4096),
    Target("epilogue", "K > 4096", (*CUBLAS, "Inductor"), 0.97, lambda row: row["k"] > 4096),
    Target("bf16 decode", "every shape", CUBLAS, 1.0),
    Target("int4 decode", "every shape", ("int4pack", "GemLite"), 1.2),
    Target("int4 decode", "the largest weights", (COPY,), 0.8, _is_largest),
    Target("int4 prefill", "M ≤ 64", CUBLAS, 1.5, lambda row: row["m"] <= 64),
    Target("int4 prefill", "M ≥ 2048", CUBLAS, 0.85, lambda row: row["m"] >= 2048),
    Target("int4 prefill", "every shape", CUBLAS, 0.7),
    Target("other decode", "every shape", (COPY,), 0.7),
    Target("bf16 experts", "every shape", ("grouped_mm",), 1.0),
    Target("int4 experts", "up to 16 tokens", ("grouped_mm",), 2.5, lambda row: row["m"] <= 16),
    Target("fp8", "every shape", ("scaled_mm",), 0.95),
    Target("int8", "every shape", ("int_mm",), 1.0),
)
UNTUNED_SHARE = 0.9


def one_line(result: Row) -> str:
    if "error" in result:
        return "FAILED\n" + result["error"]
    if "group" not in result:
        return json.dumps(result)
    times = [f"{name} {'ran' if time is None else f'{time * 1e6:.1f} us'}" for name, time in result["seconds"].items()]
    return ", ".join(times + [f"{name} failed ({error})" for name, error in result["peer_errors"].items()])


def rows_of(report: Report, group: str) -> list[Row]:
    """A row for each case. Its `speed` is ours over each peer's, each from the run in which both were timed."""
    ceilings, rows = report["items"].get("ceilings", {}), {}
    for item in report["items"].values():
        if item.get("group") == group:
            ours = item["seconds"]["ours"]
            row = rows.setdefault(item["case"], item | {"speed": {}})
            row["speed"] |= {name: time / ours for name, time in item["seconds"].items() if name != "ours"}
            if "bytes_a_second" in ceilings:
                row["speed"].setdefault(COPY, item["bytes"] / ours / ceilings["bytes_a_second"])
                row.setdefault("arithmetic", item["flops"] / ours / ceilings["flops_a_second"])
    return list(rows.values())


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in (header, ["---"] * len(header), *rows))


def _tuned(report: Report) -> list[Row]:
    return [item for item in report["items"].values() if "untuned_seconds" in item]


def verdicts(report: Report) -> str:
    def verdict(ratios: list[float], summary: Callable[[Iterable[float]], float], least: float) -> tuple[str, ...]:
        if not ratios:
            return f"{least}", "not measured", ""
        return (
            f"{least}",
            f"{summary(ratios):.2f} over {len(ratios)} cases",
            "yes" if summary(ratios) >= least else "no",
        )

    lines = []
    for target in TARGETS:
        rows = [row["speed"] for row in rows_of(report, target.group) if target.applies(row)]
        ratios = [min(found) for row in rows if (found := [row[name] for name in target.beside if name in row])]
        timed = [name for name in target.beside if any(name in row for row in rows)] or target.beside
        lines.append(
            (f"{target.group}, {target.cases}", ", ".join(timed), *verdict(ratios, target.summary, target.least))
        )
    shares = [item["seconds"] / item["untuned_seconds"] for item in _tuned(report)]
    lines.append(("untuned `auto`", "the tuner's best", *verdict(shares, min, UNTUNED_SHARE)))
    return _table(("work", "beside", "target", "measured", "met"), lines)


def _group_table(rows: list[Row]) -> str:
    names = list(dict.fromkeys(name for row in rows for name in row["speed"] if name != COPY))

    def cells(row: Row) -> list[str]:
        shares = (f"{share:.0%}" if share else "" for share in (row["speed"].get(COPY), row.get("arithmetic")))
        speeds = (f"{row['speed'][name]:.2f}×" if name in row["speed"] else "" for name in names)
        return [row["case"], f"{row['seconds']['ours'] * 1e6:.1f}", *shares, *speeds]

    return _table(("M×N×K", "µs", "of copy bandwidth", "of bf16 peak", *names), map(cells, rows))


def _duels(report: Report) -> list[list[str]]:
    def cell(strategy: str, time: float | str) -> str:
        return f"`{strategy}`: " + ("refused" if isinstance(time, str) else f"{time * 1e6:.1f} µs")

    return [
        [name.removeprefix("duel: "), item["duel"], *(cell(*entry) for entry in item["times"].items())]
        for name, item in report["items"].items()
        if "duel" in item
    ]


def _plot(report: Report, path: Path) -> bool:
    rows = [
        row for group in ("int4 decode", "int4 prefill") for row in rows_of(report, group) if CUBLAS[0] in row["speed"]
    ]
    if not rows or not importlib.util.find_spec("matplotlib"):
        return False
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for n, k in dict.fromkeys((row["n"], row["k"]) for row in rows):
        points = sorted((row["m"], row["speed"][CUBLAS[0]]) for row in rows if (row["n"], row["k"]) == (n, k))
        axes.plot(*zip(*points, strict=True), marker="o", label=f"{n} × {k}")
    axes.axhline(1, color="gray", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.set(xlabel="M", ylabel="speed over bf16 cuBLAS", title=f"int4-g128 on {report['environment']['card']}", ylim=0)
    axes.legend(title="N × K")
    figure.savefig(path, dpi=120)
    return True


def write(report: Report, docs: Path) -> None:
    if report["environment"]["card"] == "rehearsal":
        raise SystemExit("a rehearsal has no timings to publish")
    items = report["items"]
    parts = [
        "Measured on {card} with torch {torch} and Triton {triton}, at commit {commit}.".format(**report["environment"])
    ]
    if "bytes_a_second" in (ceilings := items.get("ceilings", {})):
        parts.append(
            f"A copy moves {ceilings['bytes_a_second'] / 1e12:.2f} TB/s there, and cuBLAS reaches "
            f"{ceilings['flops_a_second'] / 1e12:.0f} bf16 TFLOP/s. A ratio above 1 means that the operator is faster."
        )
    parts.append(verdicts(report))
    if _plot(report, docs / "int4-speed.png"):
        parts.append("![int4 beside bf16 cuBLAS, by M](int4-speed.png)")
    if duels := _duels(report):
        parts += ["### Each mechanism beside its rival", _table(("mechanism", "case", "with it", "without"), duels)]
    if steps := [item for item in items.values() if "tokens_a_second" in item]:
        rates = ([step["sequences"], *map(round, step["tokens_a_second"].values())] for step in steps)
        parts += ["### Decoder, in tokens a second", _table(("sequences", *steps[0]["tokens_a_second"]), rates)]
    for group in GROUPS:
        if rows := rows_of(report, group):
            parts += [f"### {group}", _group_table(rows)]
    if failed := [name for name, item in items.items() if "error" in item]:
        parts.append("Failed: " + "; ".join(failed) + ".")

    page = docs / "performance.md"
    before, rest = page.read_text(encoding="utf-8").split(START)
    page.write_text("\n\n".join([before + START, *parts, END + rest.split(END)[1]]), encoding="utf-8")


if __name__ == "__main__":
    write(json.loads(Path(sys.argv[1]).read_text()), Path(__file__).resolve().parent.parent / "docs")
