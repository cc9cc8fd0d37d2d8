"""Results as text and as a plot."""

import pathlib

from matplotlib.figure import Figure

from benchmarks.measure import Json


def _spread(q: Json, scale: float = 1.0, digits: int = 2) -> str:
    low, middle, high = (f"{q[name] * scale:.{digits}f}" for name in ("q1", "median", "q3"))
    return f"{middle} ({low}-{high})"


def table(result: Json) -> str:
    """A Markdown table: medians, with the quartiles in brackets."""
    if "figures" in result:
        lines = (f"| {name} | {_spread(q, digits=3)} |" for name, q in result["figures"].items())
        return "\n".join(["| figure | value |", "| --- | --- |", *lines])
    if "contenders" not in result:
        return _growth_table(result)
    contenders = result["contenders"]
    known = ("MultiSteps", "optax.microbatch", "two programs", "packed on the host", "make_step")
    peers = [peer for peer in known if peer in contenders][:2] or [next(iter(contenders))]
    rows = [["", "ms a window", *(f"speed against {p}" for p in peers), "peak", "compile s"]]
    rows.append(["---"] * len(rows[0]))
    for name, r in contenders.items():
        speeds = [_spread(r["speedup"][peer]) for peer in peers]
        seconds = f"{r['compile_seconds']:.1f}" if "compile_seconds" in r else ""
        rows.append([name, _spread(r["seconds"], 1e3, 1), *speeds, f"{r['peak']:.2f} P", seconds])
    facts = ", ".join(f"{name}: {x}" for name, x in result.items() if name != "contenders")
    return "\n".join(f"| {' | '.join(row)} |" for row in rows) + f"\n\n{facts}"


def counts(by_compiler: Json) -> str:
    """A Markdown table of counts, with the compilers' columns side by side."""
    first = next(iter(by_compiler.values()))
    columns = [(name, figure) for figure in next(iter(first.values())) for name in by_compiler]
    rows = [["", *(f"{figure}, {name}" for name, figure in columns)], ["---"] * (1 + len(columns))]
    for row in first:
        rows.append([row, *(f"{by_compiler[n][row][figure]:.2f}" for n, figure in columns)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _growth_table(result: Json) -> str:
    lines = ["| size | | compile s | ms a window | peak |", "| --- | --- | --- | --- | --- |"]
    for size, contenders in result.items():
        for name, r in contenders.items():
            run = f"{_spread(r['seconds'], 1e3, 0)} | {r['peak']:.2f} P" if "peak" in r else " | "
            lines.append(f"| {size} | {name} | {r['compile_seconds']:.1f} | {run} |")
    return "\n".join(lines)


def plot(results: Json, title: str, path: pathlib.Path) -> None:
    races = {name: result for name, result in results.items() if "contenders" in result}
    if not races:
        return
    heights = [len(result["contenders"]) + 1 for result in races.values()]
    figure = Figure(figsize=(8, 1 + 0.3 * sum(heights) + 0.3 * len(races)), layout="constrained")
    figure.suptitle(title, fontsize=10)
    panels = figure.subplots(len(races), squeeze=False, height_ratios=heights)[:, 0]
    for axes, (name, result) in zip(panels, races.items()):
        times = sorted(result["contenders"].items(), key=lambda item: item[1]["seconds"]["median"])
        for label, r in times:
            low, middle, high = (1e3 * r["seconds"][q] for q in ("q1", "median", "q3"))
            color = (
                "tab:blue"
                if label.startswith(("apply_gradients", "tx.update", "make_step"))
                else "0.7"
            )
            axes.barh(label, middle, xerr=[[middle - low], [high - middle]], color=color)
        if "bandwidth_limit_seconds" in result:
            limit = 1e3 * result["bandwidth_limit_seconds"]
            axes.axvline(limit, color="tab:red", linestyle="--", label="memory bandwidth limit")
            axes.legend(loc="upper right")
        axes.invert_yaxis()
        axes.set_title(name, loc="left", fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
    panels[-1].set_xlabel("ms a window: median and quartiles (shorter is better)")
    figure.savefig(path, dpi=100)
