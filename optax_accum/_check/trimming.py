"""Whether buckets change the gradient, and if they do, why."""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from optax_accum._check import causes
from optax_accum._check.padding import Padding
from optax_accum._check.report import Cause
from optax_accum._check.trial import Trial, take
from optax_accum._core import trees
from optax_accum._core.trees import Tree
from optax_accum._step.batching.buckets import Buckets, lead_and_columns, shapes_for, trim_of
from optax_accum._step.batching.spans import measure

__tracebackhide__ = True

LENGTHS = Cause(
    "`lengths` cuts content",
    "Some rows hold more than padding past their length.",
    "let `lengths` cover the prompt too, and the tokens before any shift of the labels. For "
    "padding on the left, let it return a boolean mask, as in tokens != 0.",
)


def exposing(buckets: Buckets, batch: Tree, takes: Callable[[Tree], bool]) -> Buckets | None:
    """Buckets that trim each row by itself, or `None` if no row is short enough.

    One width is the narrowest that a row fits. Another is exactly some row's length, since a length
    that is one too small does harm only there.
    """
    lengths, shapes = (
        _lengths(buckets, batch),
        shapes_for(buckets, jax.tree.map(jnp.asarray, batch)),
    )
    full, grain = shapes[-1].width, math.gcd(*buckets.widths)
    narrowest = [x.width for x in shapes[:-1] if (lengths <= x.width).any()][:1]
    # A model with strides may need a round width, so the roundest length is tried.
    own = sorted({int(n) for n in lengths if 2 <= n < full}, key=lambda n: (-math.gcd(n, grain), n))
    exact = [n for n in own[:1] if takes(trim_of(buckets)(batch, n))]
    if not narrowest + exact:
        return None
    return dataclasses.replace(buckets, widths=[*narrowest, *exact, full], max_tokens=1)


def check(trial: Trial, buckets: Buckets, padding: Padding) -> None:
    """`trial.cut` is what `exposing` made of the user's `buckets`."""
    assert isinstance(trial.cut, Buckets)
    lengths = _lengths(buckets, trial.batch)
    cuts = cuts_content(buckets, padding, [*padding.values])
    if trial.gradient_differs():
        cause = LENGTHS if cuts else _reads_width(trial, int(lengths.argmin()))
        raise cause.error(causes.finding(trial))

    # The step's own guards keep the update right by trimming less, and that must not go unseen.
    fitting = lengths <= trial.cut.widths[-2]
    if (untrimmed := fitting & (trial.worst.size == trial.whole.size)).any():
        cause = Cause(
            "the weight changes with the width",
            "It counts padding too, or `lengths` cuts something that it counts.",
            "count only what is not padding, or count rows. Read no size from a trimmed axis.",
        )
        raise (LENGTHS if cuts else cause).error(
            f"The gradient is right only because the step refuses to trim {untrimmed.sum()} of "
            f"{fitting.sum()} short rows, so the buckets save little or nothing."
        )


def _lengths(buckets: Buckets, batch: Tree) -> np.ndarray:
    return np.asarray(measure(buckets, jax.tree.map(jnp.asarray, batch)).of_rows().lengths)


def cuts_content(buckets: Buckets, padding: Padding, among: list[int]) -> bool:
    """Whether any of those leaves holds more than padding, where the rows' lengths would cut it."""
    leaves, kept = jax.tree.leaves(padding.batch), _kept(buckets, padding.batch)
    wide = [index for index in among if not kept[index].all()]
    # A leaf with more axes, such as one-hot labels, only looks like a mask.
    rank = min((leaves[index].ndim for index in wide), default=0)
    cut = ((i, leaves[i][~kept[i]]) for i in wide if leaves[i].ndim == rank)
    return any(padding.is_real(index, x).any() for index, x in cut)


def _kept(buckets: Buckets, batch: Tree) -> list[np.ndarray]:
    """For each leaf, which of its entries lie within their row's length."""
    leaves, found = jax.tree.leaves(batch), measure(buckets, jax.tree.map(jnp.asarray, batch))
    lengths = np.asarray(found.lengths)
    if buckets.trim is None:
        starts = 0 if found.starts is None else np.asarray(found.starts)[..., None]
        places = np.arange(lead_and_columns(buckets, batch)[1]) - starts
        inside = (places >= 0) & (places < lengths[..., None])
        return [
            inside if x.shape[: inside.ndim] == inside.shape else np.array(True) for x in leaves
        ]
    numbers = [np.arange(math.prod(x.shape[1:])).reshape(1, *x.shape[1:]) for x in leaves]
    rows = [buckets.trim(trees.with_leaves(batch, numbers), max(int(n), 1)) for n in lengths]
    by_leaf = zip(numbers, zip(*map(jax.tree.leaves, rows)))
    return [np.concatenate([np.isin(x, row) for row in own]) for x, own in by_leaf]


def _reads_width(trial: Trial, shortest: int) -> Cause:
    """On copies of one row, a wrong divisor changes only the length of the gradient."""
    copies = take(trial.batch, np.full(len(trial.whole.size), shortest))
    alone = dataclasses.replace(trial, batch=copies)
    if alone.shows_something and alone.worst.is_finite and alone.worst.norm:
        ratio = alone.worst.norm / alone.whole.norm
        turned = alone.distance(
            alone.worst._replace(gradient=alone.worst.gradient / ratio), alone.whole
        )
        if turned < min(alone.tolerance, alone.error / 4):
            return Cause(
                "the loss divides by the width",
                f"Trimming the shortest row multiplies its gradient by {ratio:.3g}.",
                "divide by a count of tokens, or by a constant such as the greatest length. Take "
                "no plain mean over positions, and do not read mask.shape[-1].",
            )
    return Cause(
        "the model reads the padding",
        "A row's gradient changes when its padding is cut off.",
        "mask the padding in attention, pooling, norms and every part of the loss. Take positions "
        "from the mask, and sizes from no trimmed axis. Or leave the buckets out.",
    )
