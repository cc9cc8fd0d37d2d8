"""Length buckets: what the user says, and the shapes of microbatches that follow from it."""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from optax_accum._core import checks, trees
from optax_accum._core.trees import Tree
from optax_accum._step.batching.plan import count_rows


@dataclasses.dataclass(frozen=True)
class Buckets:
    """Groups a batch's rows by length, and trims the padding from each microbatch.

    Pass it to `make_step` or `make_eval_step` as `buckets=`. The rows are grouped inside the one
    compiled program, so new lengths compile nothing. The model is compiled once for each width.

    The columns past a row's length must not matter to the loss. The step checks that in two ways,
    and trims less where it has to. A row is not trimmed to a width at which `lengths` measures it
    differently. And no row is trimmed if that would change the batch's weight.

    Args:
        lengths: `lengths(batch)` gives, for each row, how many leading columns matter.
        widths: The numbers of columns that a microbatch may be trimmed to. If the batch is wider
            than all of them, its own width is added, so a row is never cut short.
        max_tokens: About how many positions, rows times width, a microbatch holds; under `pmap` or
            `shard_map`, on one device. It has at least one row on each device.
        trim: `trim(microbatch, width)` drops the padding. By default it keeps the first `width`
            entries along axis 1 of every array that has such an axis.

    Example:
        >>> import jax, jax.numpy as jnp, optax_accum as oa
        >>> buckets = oa.Buckets(lambda x: (x != 0).sum(1), widths=(2, 4), max_tokens=4)
        >>> loss_fn = lambda p, x: (p * x.mean(where=x != 0), (x != 0).sum(), x.size)
        >>> step = oa.make_eval_step(loss_fn, buckets=buckets, has_aux=True, aux_reduction="sum")
        >>> result = step(1.0, jnp.array([[7, 0, 0, 0], [1, 1, 1, 1], [1, 2, 0, 0]]))
        >>> print(result.loss, result.aux)  # It saw 8 positions of 12.
        2.0 8.0
    """

    lengths: Callable[[Tree], ArrayLike]
    widths: Sequence[int]
    max_tokens: int
    trim: Callable[[Tree, int], Tree] | None = None

    def __post_init__(self) -> None:
        if not callable(self.lengths) or not (self.trim is None or callable(self.trim)):
            raise TypeError(
                "`lengths` and `trim` must be functions, as in "
                "lengths=lambda batch: (batch != 0).sum(1)."
            )
        if np.ndim(self.widths) != 1 or not len(self.widths):
            raise ValueError(f"widths={self.widths!r} is refused. Pass ints, as in (128, 512).")
        for width in self.widths:
            checks.check_count("width", width)
        checks.check_count("max_tokens", self.max_tokens)
        object.__setattr__(self, "widths", tuple(sorted(set(map(int, self.widths)))))

    @staticmethod
    def choose_widths(lengths: ArrayLike, count: int = 4, multiple: int = 8) -> tuple[int, ...]:
        """At most `count` widths that leave the least padding in rows of these lengths.

        Args:
            lengths: A sample of the rows' lengths. Include your batches' full width, which is then
                the last width.
            count: How many widths you will compile.
            multiple: Each width but the last is a multiple of this.

        Example:
            >>> import optax_accum as oa
            >>> oa.Buckets.choose_widths([5, 7, 8, 20, 30, 31, 100], count=3)
            (8, 32, 100)
        """
        checks.check_count("count", count)
        checks.check_count("multiple", multiple)
        sample = np.asarray(lengths).ravel()
        if sample.dtype.kind not in "iu" or not (sample > 0).any():
            raise ValueError("`lengths` must hold integers, of which some are positive.")
        sample = sample[sample > 0].astype(np.int64)
        rounded = np.minimum(-(-sample // multiple) * multiple, sample.max())
        widths, rows = np.unique(rounded, return_counts=True)
        rows = rows.cumsum()
        # For each last width: the fewest positions that hold all rows up to it, and their widths.
        costs = widths * rows
        choices: list[tuple[int, ...]] = [(int(width),) for width in widths]
        for _ in range(count - 1):
            earlier, chosen = costs.copy(), list(choices)
            for last in range(1, len(widths)):
                options = earlier[:last] + (rows[last] - rows[:last]) * widths[last]
                best = int(options.argmin())
                costs[last], choices[last] = options[best], (*chosen[best], int(widths[last]))
        return choices[-1]


class Shape(NamedTuple):
    """A kind of microbatch: the longest row that it holds, and its rows from each block."""

    width: int
    height: int
    trim: Callable[[Tree], Tree]


def trim_of(buckets: Buckets) -> Callable[[Tree, int], Tree]:
    return buckets.trim or _trim


def measure(buckets: Buckets, rows: Tree) -> jax.Array:
    return _as_lengths(buckets.lengths(rows), count_rows(rows))


def shapes_for(buckets: Buckets, batch: Tree) -> list[Shape]:
    """From the narrowest to one that cuts nothing, each as high as the budget allows."""
    trim, widths = trim_of(buckets), buckets.widths
    if buckets.trim is None:
        columns = _count_columns(batch)
        _check_axis(batch, columns, widths)
        widths = sorted({min(width, columns) for width in widths})
    shapes = []
    for width in widths:
        cut = functools.partial(_checked, trim, width)
        shapes.append(Shape(width, buckets.max_tokens // width, cut))
        pairs = zip(*map(jax.tree.leaves, (batch, jax.eval_shape(cut, batch))))
        full = max(math.ceil(width * whole.size / max(1, part.size)) for whole, part in pairs)
        if full <= width:
            return shapes
    # A divisor of the height before it, so that this rare shape takes no rows from the others.
    most, before = buckets.max_tokens // full, shapes[-1].height
    height = next((n for n in range(most, 0, -1) if before % n == 0), 0)
    return [*shapes, Shape(full, height, lambda rows: rows)]


def safe_lengths(buckets: Buckets, batch: Tree, shapes: list[Shape]) -> jax.Array:
    """The rows' lengths, raised past each width whose trim `lengths` itself shows to cut them."""

    def changes(shape: Shape) -> jax.Array:
        return measure(buckets, shape.trim(batch)) != given

    def drops_content(shape: Shape) -> jax.Array:
        rest = _dropped(shape.trim, batch)
        blank = jax.tree.map(lambda x, whole: x if x is whole else jnp.zeros_like(x), rest, batch)
        return measure(buckets, rest) > measure(buckets, blank)

    lengths = given = measure(buckets, batch)
    for shape, cuts in itertools.product(shapes[:-1], (changes, drops_content)):
        # A `lengths` that takes the full width only has nothing to tell here.
        with contextlib.suppress(TypeError, ValueError, IndexError):
            lengths = jnp.where(cuts(shape), jnp.maximum(lengths, shape.width + 1), lengths)
    return lengths


def _dropped(trim: Callable[[Tree], Tree], batch: Tree) -> Tree:
    """The end of each array that `trim` cuts off. An array that is not cut so stays whole."""

    def axes(x: jax.Array, part: Tree) -> list[int]:
        return [axis for axis in range(1, x.ndim) if x.shape[axis] != part.shape[axis]]

    def positions(x: jax.Array, part: Tree) -> np.ndarray:
        shape, axis = (1, *x.shape[1:]), [*axes(x, part), 0][0]
        return np.broadcast_to(np.indices(shape, np.int32, sparse=True)[axis], shape)

    def rest(x: jax.Array, kept: np.ndarray) -> jax.Array:
        if len(axes(x, kept)) == 1:
            (axis,) = axes(x, kept)
            if kept.max() == kept.shape[axis] - 1:
                return jax.lax.slice_in_dim(x, kept.shape[axis], None, axis=axis)
            if kept.min() == x.shape[axis] - kept.shape[axis]:
                return jax.lax.slice_in_dim(x, 0, int(kept.min()), axis=axis)
        return x

    parts = jax.eval_shape(trim, batch)
    with jax.ensure_compile_time_eval():
        kept = jax.tree.map(np.asarray, trim(jax.tree.map(positions, batch, parts)))
    return jax.tree.map(rest, batch, kept)


def _as_lengths(lengths: ArrayLike, rows: int) -> jax.Array:
    lengths = jnp.asarray(lengths)
    if lengths.shape != (rows,) or lengths.dtype == bool:
        raise ValueError(
            f"`lengths` gave {lengths.dtype}{list(lengths.shape)} for {rows} rows. Return one "
            "count for each row, as in (batch != 0).sum(1)."
        )
    if lengths.dtype in (jnp.float16, jnp.bfloat16):
        raise ValueError(f"`lengths` gave {lengths.dtype}, which rounds. Sum the mask as integers.")
    # A NaN is taken for the longest row, which is not trimmed.
    return jnp.ceil(jnp.nan_to_num(jax.lax.stop_gradient(lengths), nan=2**30)).astype(jnp.int32)


def _check_axis(batch: Tree, columns: int, widths: Sequence[int]) -> None:
    """Refuses widths that were evidently chosen for a later axis of the tokens or their mask."""
    for path, leaf in jax.tree.leaves_with_path(batch):
        fits_better = widths[-1] in leaf.shape[2:] and not trees.is_inexact(leaf)
        if fits_better and widths[0] < columns < widths[-1]:
            raise ValueError(
                f"Buckets trims axis 1, but batch{jax.tree_util.keystr(path)} has the shape "
                f"{leaf.shape}, and the widths {widths} fit a later axis. Say what to cut, as in "
                "trim=lambda microbatch, width: microbatch[:, :, :width]."
            )


def _trim(rows: Tree, width: int) -> Tree:
    return jax.tree.map(lambda x: x[:, :width] if x.ndim > 1 else x, rows)


def _checked(trim: Callable[[Tree, int], Tree], width: int, rows: Tree) -> Tree:
    trimmed = trim(rows, width)
    leaves = itertools.chain(*map(jax.tree.leaves, (rows, trimmed)))
    if not trees.same_structure(trimmed, rows) or len({np.shape(x)[:1] for x in leaves}) > 1:
        raise ValueError(
            "`trim` must return the same arrays with all their rows. Cut only their other axes."
        )
    return trimmed


def _count_columns(batch: Tree) -> int:
    columns = {
        f"batch{jax.tree_util.keystr(path)}": leaf.shape[1]
        for path, leaf in jax.tree.leaves_with_path(batch)
        if leaf.ndim > 1
    }
    if len(set(columns.values())) != 1:
        found = ", ".join(f"{name} has {n}" for name, n in columns.items())
        raise ValueError(
            f"Buckets trims axis 1, so all arrays need the same number of columns, but "
            f"{found or 'none has any'}. Say what to cut with trim=lambda microbatch, width: ..."
        )
    return next(iter(columns.values()))
