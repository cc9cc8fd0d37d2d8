"""Draws a `Run` as a grid of panels that share the axis of updates.

The loss always has a panel. The terms of the loss, the loss scale, each vector of `track_norms`
and each scalar `aux` value have one if the run recorded them.
"""

import functools
import io
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from optax_accum._state.states import Outcome
from optax_accum.history._report import finite_losses, printable
from optax_accum.history._run import Run

try:
    import matplotlib
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D
    from matplotlib.ticker import MaxNLocator
except ImportError as error:
    raise ImportError("Plots need Matplotlib. Run `pip install matplotlib`.") from error

# The title of each panel, with the function that draws it.
Panels: TypeAlias = dict[str, Callable[[Axes], None]]

_MAX_NAMED_GROUPS = 20
_MAX_AUX_PANELS = 12
_DOWNSAMPLING_BINS = 5000
_MAIN_LINE: dict[str, Any] = {"color": "0.2", "linewidth": 1.2}
_SKIP_LABELS_AND_COLORS = {
    Outcome.NONFINITE: ("non-finite", "tab:red"),
    Outcome.SPIKE: ("spike", "tab:purple"),
}


class _Figure(Figure):
    """A figure that a notebook shows without pyplot, whose global state a library should avoid."""

    def _repr_png_(self) -> bytes:
        """Returns the figure as a PNG image, for IPython to display."""
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


def plot(run: Run) -> Figure:
    """Returns the figure of `run`. It raises `ValueError` if `run` has no update and no skip."""
    if not run.updates and not run.skips:
        raise ValueError("There is nothing to plot yet. Call `record` until a window has closed.")
    group_panels = _group_panels(run)
    aux_panels = _aux_panels(run)
    panels = _loss_panels(run) | group_panels | aux_panels

    columns = min(2, len(panels))
    rows = math.ceil(len(panels) / columns)
    figure = _Figure(figsize=(5 * columns + 1.5, 2.5 * rows + 0.5), dpi=110, layout="constrained")
    for index, (title, draw) in enumerate(panels.items()):
        first_axes = figure.axes[0] if figure.axes else None
        axes = figure.add_subplot(rows, columns, index + 1, sharex=first_axes)
        draw(axes)
        is_at_bottom = index >= len(panels) - columns
        axes.set_title(printable(title), loc="left", fontsize=11, parse_math=False, usetex=False)
        axes.set_xlabel("update" if is_at_bottom else "")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    if group_panels:
        last_group_axes = figure.axes[-1 - len(aux_panels)]
        _add_group_legend(figure, last_group_axes, run.group_names)
    return figure


def _loss_panels(run: Run) -> Panels:
    """Returns the panel of the loss, and those of its terms and its scale if `run` has them."""
    panels: Panels = {"Loss": functools.partial(_draw_loss, run)}
    if run.term_names():
        panels["Terms of the loss"] = functools.partial(_draw_terms, run)
    if np.isfinite(run.loss_scales()).any():
        panels["Loss scale"] = functools.partial(_draw_loss_scale, run)
    return panels


def _group_panels(run: Run) -> Panels:
    """Returns a panel for each quantity of `track_norms` that has a finite value in `run`."""
    values_by_title = {
        "Gradient norm": run.by_group("gradient_norms"),
        "Parameter norm": run.by_group("parameter_norms"),
        "Update norm / parameter norm": run.update_ratios(),
        "Learning rate": run.by_group("learning_rates"),
    }
    return {
        title: functools.partial(_draw_groups, run, values, log_scale=title != "Learning rate")
        for title, values in values_by_title.items()
        if np.isfinite(values).any()
    }


def _aux_panels(run: Run) -> Panels:
    """Returns a panel for each of the first `aux` values. They share none, since units differ."""
    names = [name for name in run.other_names() if name.startswith("aux")]
    return {name: functools.partial(_draw_aux, run, name) for name in names[:_MAX_AUX_PANELS]}


def _draw_loss(run: Run, axes: Axes) -> None:
    """Draws the loss on `axes`, marks the skips, and shades any final span of non-finite loss."""
    axes.plot(*_downsample(run.column("step"), run.column("loss")), **_MAIN_LINE)
    steps, losses = finite_losses(run)
    if losses.size and 0 < 100 * losses.min() < losses.max():
        axes.set_yscale("log")
    if losses.size and steps[-1] < run.last_step:
        axes.axvspan(steps[-1], run.last_step, color="tab:red", alpha=0.1, label="no finite loss")
    for outcome, (label, color) in _SKIP_LABELS_AND_COLORS.items():
        positions = [skip.step + 0.5 for skip in run.kept_skips() if skip.outcome == outcome]
        if positions:
            axes.plot(
                positions,
                [0.97] * len(positions),
                "x",
                color=color,
                transform=axes.get_xaxis_transform(),  # With this, y is a share of the panel.
                label=f"{label} skip",
            )
    labelled_artists, _ = axes.get_legend_handles_labels()
    if labelled_artists:
        axes.legend(loc="lower right", bbox_to_anchor=(1, 0.96), ncols=3, frameon=False, fontsize=8)


def _draw_terms(run: Run, axes: Axes) -> None:
    """Draws a line on `axes` for each term of the loss, with a legend."""
    steps = run.column("step")
    losses = run.by_term()[..., 0]
    # These colors differ from those of the groups, which the figure's legend explains.
    colors = ["0.2", *matplotlib.colormaps["Dark2"](range(8))]
    for term_losses, color in zip(losses.T, itertools.cycle(colors)):
        # With its NaNs, a rare term would be isolated points, which a line plot does not show.
        is_known = ~np.isnan(term_losses)
        axes.plot(*_downsample(steps[is_known], term_losses[is_known]), color=color, linewidth=1.1)
    if (losses > 0).any() and 0 < 30 * np.nanmin(losses) < np.nanmax(losses):
        axes.set_yscale("log")
    _add_legend(axes, axes.get_lines(), run.term_names(), fontsize=8)


def _draw_loss_scale(run: Run, axes: Axes) -> None:
    """Draws the loss scale on `axes` as a staircase, and marks each overflow."""
    overflows = [
        (skip.step + 0.5, skip.loss_scale)
        for skip in run.kept_skips()
        if skip.outcome == Outcome.NONFINITE
    ]
    points = [*zip(run.column("step"), run.column("loss_scale")), *overflows]
    points.sort(key=lambda point: point[0])
    axes.set_yscale("log", base=2)
    if points:
        steps, scales = np.transpose(points)
        axes.step(*_downsample(steps, scales), where="post", **_MAIN_LINE)
    if overflows:
        axes.plot(*zip(*overflows), "x", color="tab:red")


def _draw_groups(run: Run, values: np.ndarray, axes: Axes, *, log_scale: bool) -> None:
    """Draws a line on `axes` for each group of the `[updates, groups]` values.

    The first ten lines are solid, the next ten are dashed, and any others are gray.
    """
    colors = matplotlib.colormaps["tab10"]
    steps = run.column("step")
    for index, group_values in enumerate(values.T):
        style: dict[str, Any]
        if index < _MAX_NAMED_GROUPS:
            style = {"color": colors(index % 10), "linestyle": "-" if index < 10 else "--"}
        else:
            style = {"color": "0.8", "zorder": 1}
        axes.plot(*_downsample(steps, group_values), linewidth=1.1, **style)
    if log_scale and (values > 0).any():
        axes.set_yscale("log", nonpositive="mask")


def _draw_aux(run: Run, name: str, axes: Axes) -> None:
    """Draws the scalar `aux` value that is called `name` on `axes`."""
    values = run.others([name])[:, 0]
    axes.plot(*_downsample(run.column("step"), values), **_MAIN_LINE)


def _downsample(steps: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns `[n]` steps and values reduced to at most two points per bin.

    A long run is split into `_DOWNSAMPLING_BINS` bins, and each keeps its smallest and its largest
    value. The line therefore looks the same, and no spike is lost. A short run is left as it is.
    """
    if len(steps) <= 2 * _DOWNSAMPLING_BINS:
        return steps, values
    bin_starts = np.linspace(0, len(steps), _DOWNSAMPLING_BINS, endpoint=False).astype(int)
    minima = np.fmin.reduceat(values, bin_starts)
    maxima = np.fmax.reduceat(values, bin_starts)
    return steps[bin_starts].repeat(2), np.stack([minima, maxima], axis=1).ravel()


def _add_group_legend(figure: Figure, axes: Axes, names: tuple[str, ...]) -> None:
    """Adds a legend of the groups' `names` to `figure`, in the styles of the lines on `axes`."""
    labels = list(names[:_MAX_NAMED_GROUPS])
    if len(names) > _MAX_NAMED_GROUPS:
        labels.append(f"{len(names) - _MAX_NAMED_GROUPS} more")
    lines = axes.get_lines()[: len(labels)]
    _add_legend(figure, lines, labels, loc="outside right upper")


def _add_legend(
    parent: Figure | Axes, lines: Sequence[Line2D], labels: list[str], **options: Any
) -> None:
    """Adds a legend to `parent` that shows `labels` literally. `options` go to Matplotlib."""
    # The labels are set afterwards, since `legend` hides one that starts with _ and parses $.
    placeholders = ["x"] * len(lines)
    legend = parent.legend(lines, placeholders, frameon=False, **options)
    for text, label in zip(legend.get_texts(), labels):
        text.set(text=printable(label), parse_math=False, usetex=False)
