"""Drawing a run."""

import functools
import io
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from optax_accum._state.states import Outcome
from optax_accum.history._report import finite_losses, printable
from optax_accum.history._run import Run

try:
    import matplotlib
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.legend import Legend
    from matplotlib.ticker import MaxNLocator
except ImportError as error:
    raise ImportError("Plots need Matplotlib. Run `pip install matplotlib`.") from error

_NAMED_GROUPS = 20
_AUX_PANELS = 12
_STRETCHES = 5000
_SKIPS = {Outcome.NONFINITE: ("non-finite", "tab:red"), Outcome.SPIKE: ("spike", "tab:purple")}


class _Figure(Figure):
    """Shows in a notebook without pyplot, whose global state a library should leave alone."""

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


def plot(run: Run) -> Figure:
    if not run.updates and not run.skips:
        raise ValueError("There is nothing to plot yet. Call `record` until a window has closed.")
    panels: dict[str, Callable[[Axes], None]] = {"Loss": functools.partial(_loss, run)}
    if run.term_names():
        panels["Terms of the loss"] = functools.partial(_terms, run)
    scales = [*run.column("loss_scale"), *(skip.loss_scale for skip in run.skips)]
    if np.isfinite(scales).any():
        panels["Loss scale"] = functools.partial(_scale, run)
    by_group = {
        "Gradient norm": run.by_group("gradient_norms"),
        "Parameter norm": run.by_group("parameter_norms"),
        "Update norm / parameter norm": run.update_ratios(),
        "Learning rate": run.by_group("learning_rates"),
    }
    for title, values in by_group.items():
        if np.isfinite(values).any():
            panels[title] = functools.partial(_groups, run, values, title != "Learning rate")

    # A KL and a reward have unlike units, so each gets a panel.
    names = [name for name in run.other_names() if name.startswith("aux")]
    for name in names[:_AUX_PANELS]:
        panels[name] = functools.partial(_aux, run, name)

    columns = min(2, len(panels))
    rows = -(-len(panels) // columns)
    figure = _Figure(figsize=(5 * columns + 1.5, 2.5 * rows + 0.5), dpi=110, layout="constrained")
    for index, (title, draw) in enumerate(panels.items()):
        axes = figure.add_subplot(rows, columns, index + 1, sharex=next(iter(figure.axes), None))
        draw(axes)
        axes.set_title(printable(title), loc="left", fontsize=11, parse_math=False, usetex=False)
        axes.set_xlabel("update" if index >= len(panels) - columns else "")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    if panels.keys() & by_group.keys():
        _legend(figure, figure.axes[-1 - len(names[:_AUX_PANELS])], run.group_names)
    return figure


def _loss(run: Run, axes: Axes) -> None:
    axes.plot(*_thinned(run.column("step"), run.column("loss")), color="0.2", linewidth=1.2)
    steps, losses = finite_losses(run)
    if losses.size and 0 < 100 * losses.min() < losses.max():
        axes.set_yscale("log")
    if losses.size and steps[-1] < run.last_step:
        axes.axvspan(steps[-1], run.last_step, color="tab:red", alpha=0.1, label="no finite loss")
    for outcome, (label, color) in _SKIPS.items():
        at = [skip.step + 0.5 for skip in run.kept_skips() if skip.outcome == outcome]
        if at:
            where = axes.get_xaxis_transform()
            axes.plot(
                at, [0.97] * len(at), "x", color=color, transform=where, label=f"{label} skip"
            )
    if axes.get_legend_handles_labels()[0]:
        axes.legend(loc="lower right", bbox_to_anchor=(1, 0.96), ncols=3, frameon=False, fontsize=8)


def _terms(run: Run, axes: Axes) -> None:
    steps, losses = run.column("step"), run.by_term()[..., 0]
    # Black and other colours than the groups', which have the figure's legend.
    colors = ["0.2", *matplotlib.colormaps["Dark2"](range(8))]
    for column, color in zip(losses.T, itertools.cycle(colors)):
        known = ~np.isnan(column)  # A rare term would otherwise be lone points, which do not show.
        axes.plot(*_thinned(steps[known], column[known]), color=color, linewidth=1.1)
    if (losses > 0).any() and 0 < 30 * np.nanmin(losses) < np.nanmax(losses):
        axes.set_yscale("log")
    lines = axes.get_lines()
    _label(axes.legend(lines, ["x"] * len(lines), frameon=False, fontsize=8), run.term_names())


def _aux(run: Run, name: str, axes: Axes) -> None:
    axes.plot(*_thinned(run.column("step"), run.others([name])[:, 0]), color="0.2", linewidth=1.2)


def _thinned(steps: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of a long run, the least and the largest value of each short stretch, which look the same."""
    if len(steps) <= 2 * _STRETCHES:
        return steps, values
    starts = np.linspace(0, len(steps), _STRETCHES, endpoint=False).astype(int)
    ends = [extreme.reduceat(values, starts) for extreme in (np.fmin, np.fmax)]
    return steps[starts].repeat(2), np.stack(ends, axis=1).ravel()


def _scale(run: Run, axes: Axes) -> None:
    skips = [skip for skip in run.kept_skips() if skip.outcome == Outcome.NONFINITE]
    marks = [(skip.step + 0.5, skip.loss_scale) for skip in skips]
    points = [*zip(run.column("step"), run.column("loss_scale")), *marks]
    points.sort(key=lambda point: point[0])
    axes.set_yscale("log", base=2)
    if points:
        axes.step(*_thinned(*np.transpose(points)), where="post", color="0.2", linewidth=1.2)
    if marks:
        axes.plot(*zip(*marks), "x", color="tab:red")


def _groups(run: Run, values: np.ndarray, log: bool, axes: Axes) -> None:
    colors, steps = matplotlib.colormaps["tab10"], run.column("step")
    for index, column in enumerate(values.T):
        style: dict[str, Any] = {
            "color": colors(index % 10),
            "linestyle": "-" if index < 10 else "--",
        }
        style = style if index < _NAMED_GROUPS else {"color": "0.8", "zorder": 1}
        axes.plot(*_thinned(steps, column), linewidth=1.1, **style)
    if log and (values > 0).any():
        axes.set_yscale("log", nonpositive="mask")


def _legend(figure: Figure, axes: Axes, names: tuple[str, ...]) -> None:
    labels = list(names[:_NAMED_GROUPS])
    if len(names) > _NAMED_GROUPS:
        labels.append(f"{len(names) - _NAMED_GROUPS} more")
    lines = axes.get_lines()[: len(labels)]
    legend = figure.legend(lines, ["x"] * len(lines), loc="outside right upper", frameon=False)
    _label(legend, labels)


def _label(legend: Legend, labels: list[str]) -> None:
    # The texts come afterwards: Matplotlib hides a label that starts with _, and reads $ as math.
    for text, label in zip(legend.get_texts(), labels):
        text.set(text=printable(label), parse_math=False, usetex=False)
