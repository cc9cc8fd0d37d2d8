"""Draws the README's first figure, from the batch of the benchmark on buckets."""

import numpy as np
from matplotlib import colors
from matplotlib.figure import Figure

from benchmarks import ragged


def image(parts: list[np.ndarray], counts: list[float]) -> np.ndarray:
    """For each position: log2 of how much it counts, -9 for padding, or NaN if it is trimmed."""
    rows = []
    for part, count in zip(parts, counts):
        values = np.where(part[:, 1:] != ragged.PAD, np.log2(count), -9)
        missing = ragged.LENGTH - values.shape[1]
        rows.append(np.pad(values, ((0, 0), (0, missing)), constant_values=np.nan))
    return np.concatenate(rows)


def main() -> None:
    batch = ragged.paragraphs()
    padded, trimmed = np.split(batch, ragged.STEPS), ragged.trimmed_on_the_host(batch)
    tokens = np.array([ragged.lengths(part).sum() for part in padded])
    counts = tokens.mean() / tokens
    panels = {
        f"optax.MultiSteps\na token counts {counts.min():.1f} to {counts.max():.1f} times": image(
            padded, list(counts)
        ),
        "optax_accum\nevery token counts once": image(trimmed, [1.0] * len(trimmed)),
    }
    palette = colors.LinearSegmentedColormap.from_list("", ["#2166ac", "#3d3d3d", "#f0541e"])
    palette = palette.with_extremes(under="#dddddd", bad="white")
    figure = Figure((9, 3.1), layout="constrained")
    axes = figure.subplots(1, 2)
    for axis, (title, values) in zip(axes, panels.items()):
        shown = axis.imshow(values, palette, vmin=-2, vmax=2, aspect="auto", interpolation="none")
        work = f"{np.isfinite(values).sum():,} positions computed (light grey is padding)"
        axis.set(title=title, xlabel=work, xticks=[], yticks=[], frame_on=False)
    axes[0].set_ylabel(f"{ragged.ROWS} paragraphs")
    bar = figure.colorbar(shown, ax=axes, label="how much a token counts")
    bar.set_ticks([-2, -1, 0, 1, 2], labels=["1/4", "1/2", "1", "2", "4 or more"])
    figure.savefig("docs/images/problem.png", dpi=110)


if __name__ == "__main__":
    main()
