"""The CPU report as tables and a plot."""

import functools
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

Report = dict[str, Any]
Times = dict[str, dict[str, float]]  # microseconds by contender and M

PAGE = "benchmarks/results/cpu.md"
ROWS = (1, 4, 16, 128)
TOKENS = (1, 16, 256)
DENSE, ONNX_RUNTIME = "float32 torch", "ONNX Runtime"
TITLES = {
    "int4-g128 int8": "`int4-g128`, `precision=int8`",
    "int4-g128 bfloat16": "`int4-g128`, bfloat16",
    "int4-g128 float32": "`int4-g128`, float32",
    "int4-g32 int8": "`int4-g32`, `precision=int8`",
    "int4-g32 bfloat16": "`int4-g32`, bfloat16",
    "int8-g32 bfloat16": "`int8-g32`, bfloat16",
}


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    rule = ["---", *["--:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(map(str, cells))} |" for cells in (header, rule, *rows))


def ggml_time(times: Times, bits: str, m: int | str) -> float:
    return min(row[str(m)] for name, row in times.items() if name.startswith(f"ggml Q{bits}"))


def _products_table(shape: str, threads: str, times: Times) -> str:
    n, k = map(int, shape.split("x"))
    # Bytes a microsecond, of whichever reads float32 weights the fastest.
    bandwidth = 4 * n * k / min(*times["reading the weight"].values(), times[DENSE]["1"])
    rows: list[list[object]] = [["PyTorch float32", *(f"{times[DENSE][str(m)]:,.0f}" for m in ROWS), ""]]
    rows += [[f"ggml, {bits} bits", *(f"{ggml_time(times, bits, m):,.0f}" for m in ROWS), ""] for bits in "48"]
    for name, title in TITLES.items():
        bits, group = name[3], int(name.split()[0].partition("-g")[2])
        cells = (f"{times[name][str(m)]:,.0f} ({times[name][str(m)] / ggml_time(times, bits, m):.2f})" for m in ROWS)
        rows.append([title, *cells, f"{n * k * (int(bits) / 8 + 2 / group) / times[name]['1'] / bandwidth:.0%}"])
    title = f"{n} × {k}, {threads} thread{'s' if threads != '1' else ''}"
    return table([title, *(f"M = {m}" for m in ROWS), f"of {bandwidth / 1000:.1f} GB/s"], rows)


def _products(report: Report) -> str:
    by_threads = report["products"]
    shapes = next(iter(by_threads.values()))
    return "\n\n".join(
        _products_table(shape, count, by_threads[count][shape]) for shape in shapes for count in by_threads
    )


def _onnx_runtime(report: Report) -> str:
    def row(title: str, times: Times) -> list[str]:
        ours = next(iter(times.values()))
        return [title, *(f"{ours[m] / time:.2f}" for m, time in times[ONNX_RUNTIME].items())]

    header = ["time beside ONNX Runtime's", *(f"M = {m}" for m in ROWS)]
    return table(header, (row(*item) for item in report["onnx-runtime"].items()))


def _schemes(report: Report) -> str:
    def row(name: str, times: Times) -> list[str]:
        scheme, how = name.split()
        peers = times[DENSE], times[f"{scheme} reference"]
        cells = (" / ".join(f"{time / peer[m]:.2f}" for peer in peers) for m, time in times[name].items())
        return [f"`{scheme}`" + (", W8A8" if how == "W8A8" else ""), *cells]

    first = next(iter(report["schemes"].values()))[DENSE]
    return table(["weight", *(f"M = {m}" for m in first)], (row(*item) for item in report["schemes"].items()))


def _host(report: Report) -> str:
    layers = report["host"]["layers"]
    rows = [
        [f"a 64 × 64 layer, {name}", f"{time:.0f} µs ({time / layers['nn.Linear']:.1f}×)"]
        for name, time in layers.items()
    ]
    return table(
        ["on the host", "time"], [*rows, ["compiling for the model's first token", f"{report['host']['compiling']} s"]]
    )


def _speeds(part: str, unit: str, report: Report) -> str:
    """The first contender is the peer."""
    ((threads, columns),) = report[part].items()
    peer, *_ = names = next(iter(columns.values()))
    rows = ([name, *(f"{x[name]:g} ({x[name] / x[peer]:.2f}×)" for x in columns.values())] for name in names)
    return table([f"{unit} a second, {threads} thread{'s' * (threads != '1')}", *columns], rows)


def _quality(report: Report) -> str:
    return table(["beside the int4 model in true float32", "KL"], report["quality"].items())


def _measured_on(setup: Report) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in setup["versions"].items())
    return (
        f"On {setup['processor']} with the `{setup['instruction set']}` kernels; {versions}; ggml built with "
        f"{', '.join(setup['ggml features'])}."
    )


def file_name(setup: Report) -> str:
    return re.sub(r"\W+", "-", f"cpu {setup['processor']} {setup['instruction set']}".lower()) + ".json"


def _experts(report: Report) -> str:
    def rows(threads: str, times: Times) -> Iterable[list[str]]:
        for name, row in times.items():
            work = name.partition(":")[0]
            peers = [x for other, x in times.items() if other.startswith(work) and "int4" not in other]
            yield [
                f"{name}",
                threads,
                *(f"{time:,.0f} ({time / min(peer[m] for peer in peers):.2f})" for m, time in row.items()),
            ]

    header = ["µs", "threads", *(f"{m} token{'s' * (m > 1)}" for m in TOKENS)]
    return table(header, (row for item in report["experts"].items() for row in rows(*item)))


def _gguf_types(report: Report) -> str:
    def ratios(kind: str, times: dict[str, Any], how: str, rows: Sequence[int]) -> list[str]:
        theirs = [each for name, each in times.items() if name.startswith("ggml")]
        return [f"{times[f'{kind} {how}'][str(m)] / min(each[str(m)] for each in theirs):.2f}" for m in rows]

    ends = ROWS[0], ROWS[-1]
    rows = (
        [kind, *ratios(kind, x, "int8", ROWS), *ratios(kind, x, "bfloat16", ends)]
        for kind, x in report["gguf-types"].items()
    )
    return table(
        ["time beside ggml's own", *(f"int8, M = {m}" for m in ROWS), *(f"bfloat16, M = {m}" for m in ends)], rows
    )


def _gguf_model(report: Report) -> str:
    ((threads, ways),) = report["gguf-model"].items()
    rows = ([name, f"{row['bytes'] / 1e6:.0f}", *list(row.values())[1:]] for name, row in ways.items())
    return table([f"Q4_K_M, {threads} threads", "MB", "same first tokens", "new tokens a second", "the prompt's"], rows)


SECTIONS: dict[str, Callable[[Report], str]] = {
    "products": _products,
    "onnx-runtime": _onnx_runtime,
    "schemes": _schemes,
    "host": _host,
    "model": functools.partial(_speeds, "model", "tokens"),
    "large-model": functools.partial(_speeds, "large-model", "tokens"),
    "compiled": functools.partial(_speeds, "compiled", "tokens"),
    "encoder": functools.partial(_speeds, "encoder", "calls"),
    "quality": _quality,
    "experts": _experts,
    "gguf-types": _gguf_types,
    "gguf-model": _gguf_model,
}


def plot(report: Report, path: Path) -> None:
    from matplotlib.figure import Figure

    threads, shapes = next(iter(report["products"].items()))
    shape, times = next(iter(shapes.items()))
    figure, rows = Figure(figsize=(7.5, 3.8), layout="constrained"), list(map(int, times[DENSE]))
    axes = figure.subplots()
    lines = {name: f"ours: {TITLES[name].replace('`', '')}" for name in list(TITLES)[:3]} | {DENSE: "PyTorch float32"}
    for name, label in lines.items():
        speeds = [ggml_time(times, "4", m) / times[name][str(m)] for m in rows]
        axes.plot(rows, speeds, marker="o", markersize=4, label=label, color="gray" if name == DENSE else None)
    axes.axhline(1, color="black", linewidth=1, linestyle="--", label="ggml's fastest 4-bit kernel")
    axes.set_xscale("log", base=2)
    axes.set_xticks(rows, map(str, rows))
    axes.set(xlabel="M, the tokens in a call", ylabel="speed beside ggml (higher is faster)", ylim=(0, None))
    axes.set_title(
        f"A {shape.replace('x', ' × ')} weight on {threads} thread\n{report['setup']['processor']}", fontsize=10
    )
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False, fontsize=8)
    figure.savefig(path, dpi=120, metadata={"Software": None})


def fill(page: Path, bodies: dict[str, str]) -> None:
    """Replaces what lies between each `<!-- name -->` and `<!-- /name -->` that the page has."""
    text = page.read_text(encoding="utf-8")
    for name, body in bodies.items():
        text = re.sub(f"(?s)(?<=<!-- {name} -->).*(?=<!-- /{name} -->)", f"\n\n{body}\n\n", text)
    page.write_text(text, encoding="utf-8")


def write(report: Report, root: Path) -> None:
    machine = _measured_on(report["setup"])
    fill(root / PAGE, {name: f"{SECTIONS[name](report)}\n\n{machine}" for name in SECTIONS.keys() & report.keys()})
    if "products" in report:
        plot(report, root / "docs/cpu.png")
