"""Length buckets: what the user says, and the shapes of microbatches that follow from it."""

import dataclasses
import functools
import itertools
import math
import numbers
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from optax_accum._core import checks, trees
from optax_accum._core.trees import Tree


@dataclasses.dataclass(frozen=True)
class Buckets:
    """Spends less time on padding, by trimming it from each microbatch or by packing the rows.

    Pass it to `make_step` or `make_eval_step` as `buckets=`. The rows are grouped inside the one
    compiled program, so new lengths compile nothing. The model is compiled once for each width. On
    several devices, rows move so that all have about the same work.

    The step checks its cut in each call. It computes a few rows both ways, and the weight of all.
    If they differ, that call trims or packs nothing. It also looks for content outside `lengths`:
    such a row is not trimmed, and with `pack` the batch is rejected. `metrics.reason` says which of
    these happened, and `check_loss` finds the cause.

    All arrays with positions have the same number of columns. One with a value for each label may
    have one less, and then has one less in each microbatch too.

    Args:
        lengths: `lengths(batch)` gives, for each row, how many leading columns matter. Or it gives
            a boolean mask of the positions that do. A row then reaches from its first true
            position to its last, so that padding is dropped on both sides. With `pack`, a gap
            in between has the segment 0, and `positions` skips it.
        widths: The numbers of columns that a microbatch may have. If the batch is wider than all of
            them, its own width is added, so a row is never cut short. With `pack`, one is enough,
            and it may be more than the batch's.
        max_tokens: About how many positions, rows times width, a microbatch holds; under `pmap` or
            `shard_map`, on one device. It has at least one row on each device.
        trim: `trim(microbatch, width)` drops the padding. By default it keeps `width` entries along
            `axis` of every array that has such an axis.
        pack: Lays several rows end to end in each row of a microbatch, and fills the rest with
            each integer array's own padding value, or with zeros. The loss gets two more keywords:
            `segment_ids` numbers those rows from 1, with 0 for padding, and `positions` counts from
            0 in each. It must keep them apart. A leaf with one value a row is repeated over that
            row's positions. A `"concat"` value needs an entry for each position, or for all but the
            last, and comes back in the batch's own rows and columns, with zeros for padding.
        axis: The axis of the positions, such as 2 for `[prompts, answers, positions]`. `lengths`
            may then measure each answer, and `max_tokens` counts the positions of all of them.
            With `pack`, each answer is packed by itself.
        check: False turns all those checks off, for a model that is meant to depend on the width
            or on a microbatch's other rows.
        prefix: With `pack` and `axis=2`, `prefix(batch)` gives for each prompt how many of its
            first real tokens all its answers share. All but the last of those are packed once, as
            a segment of their own. The last opens each answer's segment, whose `positions` count
            on from there. The loss gets the keyword `prefix_ids` too, for `attention_mask`: the
            segment of each position's prefix, or 0. No token of the prefix may be a label. If one
            is, or the answers differ there, or the model does not see it, nothing is shared. If
            they differ only at its last token, the prefix is one shorter.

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
    pack: bool = False
    axis: int = 1
    check: bool = True
    prefix: Callable[[Tree], ArrayLike] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.axis, numbers.Integral) or self.axis < 1:
            raise ValueError(
                f"axis={self.axis!r} is refused. Count from the rows' axis, 0: pass 1 or more."
            )
        for name, flag in {"pack": self.pack, "check": self.check}.items():
            if not isinstance(flag, bool | np.bool_):
                raise TypeError(f"{name}={flag!r} is refused. Pass True or False.")
        if self.trim is not None and (self.pack or self.axis != 1):
            raise ValueError(
                f"`trim` cannot be combined with {'pack' if self.pack else 'axis'}, which cuts the "
                "arrays by itself. Give them all one width, and leave `trim` out."
            )
        if not callable(self.lengths) or not (self.trim is None or callable(self.trim)):
            raise TypeError(
                "`lengths` and `trim` must be functions, as in "
                "lengths=lambda batch: (batch != 0).sum(1)."
            )
        if self.prefix is not None and not (callable(self.prefix) and self.pack and self.axis > 1):
            raise ValueError(
                "`prefix` needs pack=True, and a batch of [prompts, answers, positions] with "
                "axis=2. It is a function, as in prefix=lambda batch: batch['prompt_length']."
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
    return buckets.trim or functools.partial(_trim, buckets.axis)


def lead_and_columns(buckets: Buckets, batch: Tree) -> tuple[tuple[int, ...], int]:
    """The sizes of the axes before that of the positions, and its own."""
    axis, shapes = buckets.axis, {}
    for path, leaf in jax.tree.leaves_with_path(batch):
        if leaf.ndim > axis:
            shapes[f"batch{jax.tree_util.keystr(path)}"] = leaf.shape[: axis + 1]
    # Packing repeats a single column, as `keepdims` leaves it, over its sequence. Values that go
    # with labels have one column less.
    columns = {x[axis] for x in shapes.values()}
    if not columns or columns - {max(columns), max(columns) - 1, *[1] * buckets.pack}:
        found = ", ".join(f"{name} has {x[axis]}" for name, x in shapes.items())
        fix = "Say what to cut with trim=lambda microbatch, width: ..."
        if buckets.pack:
            fix = (
                "Pad an array that covers only the answers to the whole row. "
                f"If an array has a vector for each row, give it one column, as in "
                f"jnp.expand_dims(x, {axis}). Make keys with jax.random.key."
            )
        raise ValueError(
            f"Buckets takes axis {axis} for the positions, so all arrays need the same number of "
            f"columns, or one less for a value for each label. But {found or 'none has any'}. {fix}"
        )
    *lead, width = map(max, zip(*shapes.values()))
    if not width:
        raise ValueError(f"The batch has no positions along axis {axis}. Pad it to one or more.")
    return tuple(lead), width


def count_answers(buckets: Buckets, batch: Tree) -> int:
    """The sequences in one row."""
    return 1 if buckets.trim else math.prod(lead_and_columns(buckets, batch)[0][1:])


def shapes_for(buckets: Buckets, batch: Tree) -> list[Shape]:
    """From the narrowest to one that cuts nothing, each as high as the budget allows."""
    trim, widths = trim_of(buckets), buckets.widths
    if buckets.trim is None:
        columns = lead_and_columns(buckets, batch)[1]
        _check_axis(batch, buckets.axis, columns, widths)
        widths = sorted({min(width, columns) for width in widths})
    shapes, budget = [], buckets.max_tokens // count_answers(buckets, batch)
    for width in widths:
        cut = functools.partial(_checked, trim, width)
        shapes.append(Shape(width, budget // width, cut))
        pairs = zip(*map(jax.tree.leaves, (batch, jax.eval_shape(cut, batch))))
        full = max(math.ceil(width * whole.size / max(1, part.size)) for whole, part in pairs)
        full = columns if buckets.trim is None else full
        if full <= width:
            return shapes
    # A divisor of the height before it, so that this rare shape takes no rows from the others.
    most, before = budget // full, shapes[-1].height
    height = next((n for n in range(most, 0, -1) if before % n == 0), 0)
    return [*shapes, Shape(full, height, lambda rows: rows)]


def _check_axis(batch: Tree, axis: int, columns: int, widths: Sequence[int]) -> None:
    """Refuses widths that were evidently chosen for a later axis of the tokens or their mask."""
    for path, leaf in jax.tree.leaves_with_path(batch):
        fits_better = widths[-1] in leaf.shape[axis + 1 :] and not trees.is_inexact(leaf)
        if fits_better and widths[0] < columns < widths[-1]:
            raise ValueError(
                f"Buckets trims axis {axis}, but batch{jax.tree_util.keystr(path)} has the shape "
                f"{leaf.shape}, and the widths {widths} fit a later axis. Name it, as in "
                f"axis={leaf.shape.index(widths[-1], axis + 1)}."
            )


def _trim(axis: int, rows: Tree, width: int) -> Tree:
    def cut(x: jax.Array) -> jax.Array:
        return x[*[slice(None)] * axis, : width - columns + x.shape[axis]] if x.ndim > axis else x

    columns = max(x.shape[axis] for x in jax.tree.leaves(rows) if x.ndim > axis)
    return jax.tree.map(cut, rows)


def _checked(trim: Callable[[Tree, int], Tree], width: int, rows: Tree) -> Tree:
    trimmed = trim(rows, width)
    leaves = itertools.chain(*map(jax.tree.leaves, (rows, trimmed)))
    if not trees.same_structure(trimmed, rows) or len({np.shape(x)[:1] for x in leaves}) > 1:
        raise ValueError(
            "`trim` must return the same arrays with all their rows. Cut only their other axes."
        )
    return trimmed
