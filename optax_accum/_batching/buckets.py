"""Length buckets: what the user says, and the shapes of microbatches that follow from it."""

import dataclasses
import numbers
from collections.abc import Callable, Sequence

import numpy as np
from jax.typing import ArrayLike

from optax_accum._util import checks
from optax_accum._util.trees import Tree


@dataclasses.dataclass(frozen=True)
class Buckets:
    """Spends less time on padding, by trimming it from each microbatch or by packing the rows.

    Pass it to `make_step` or `make_eval_step` as `buckets=`. The rows are grouped inside the one
    compiled program, so new lengths compile nothing. The model is compiled once for each width. On
    several devices, rows move so that all have about the same work.

    The step checks this in each call. It computes a sample of the rows both ways, and the weight of
    all. If they differ, that call trims, packs or shares nothing, and `metrics.reason` says so.
    `check_loss` finds the cause.

    All arrays with positions have the same number of columns. One with a value for each label may
    have one less, and then has one less in each microbatch too. An array that the model does not
    read may have any shape after its rows.

    Args:
        lengths: `lengths(batch)` gives, for each row, how many leading columns matter. Or it gives
            a boolean mask of the positions that do. A row then reaches from its first true
            position to its last, so that padding is dropped on both sides. With `pack`, a gap
            in between is closed, so the token after it is predicted from the token before it.
        widths: The numbers of columns that a microbatch may have. If the batch is wider than all of
            them, its own width is added, so a row is never truncated. With `pack`, one is enough,
            and it may be more than the batch's.
        max_tokens: About how many positions, rows times width, a microbatch holds; under `pmap` or
            `shard_map`, on one device. It has at least one row on each device.
        trim: `trim(microbatch, width)` drops the padding. By default it keeps `width` entries along
            `axis` of every array that has such an axis.
        pack: Lays several rows end to end in each row of a microbatch, and fills the rest with
            padding that the loss does not count. The loss gets two more keywords:
            `segment_ids` numbers those rows from 1, with 0 for padding, and `positions` counts from
            0 in each. It must keep them apart. A leaf with one value a row is repeated over that
            row's positions. A `"concat"` value needs an entry for each position, or for all but the
            last, and comes back in the batch's own rows and columns, with zeros for padding.
        axis: The axis of the positions, such as 2 for `[prompts, answers, positions]`. `lengths`
            may then measure each answer, and `max_tokens` counts the positions of all of them.
            With `pack`, each answer is packed by itself.
        check: False turns all those checks off, for a model that is meant to depend on the width
            or on a microbatch's other rows.
        prefix: With `pack`, True lets rows that begin alike share that work, to any depth. They
            may be in any order, and share positions while every array that the model reads is
            equal. Each node of the resulting tree is a segment. The model also gets the keyword
            `prefix_ids`, for `attention_mask`: the segment of the node's parent, or 0. It needs
            `whole_batch` or `make_map`, which return the values to the batch's own rows.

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
    prefix: bool = False

    def __post_init__(self) -> None:
        """Sorts the widths, and raises for a value or a combination that cannot work."""
        if not isinstance(self.axis, numbers.Integral) or self.axis < 1:
            raise ValueError(
                f"axis={self.axis!r} cannot hold positions. Axis 0 has the rows: pass 1 or more."
            )
        if callable(self.prefix):
            raise TypeError(
                "`prefix` is no longer a function, since the step finds the common prefixes "
                "itself. Pass prefix=True, and write the loss as whole_batch(encode, loss): "
                "`encode` returns a value for each position, and `loss` sees the padded batch."
            )
        if self.prefix is None:
            object.__setattr__(self, "prefix", False)
        for name, flag in {"pack": self.pack, "check": self.check, "prefix": self.prefix}.items():
            if not isinstance(flag, bool | np.bool_):
                raise TypeError(f"{name}={flag!r} is no boolean. Pass True or False.")
        if self.trim is not None and (self.pack or self.axis != 1):
            raise ValueError(
                f"`trim` cannot be combined with {'pack' if self.pack else 'axis'}, which trims "
                "the arrays by itself. Give them all one width, and leave `trim` out."
            )
        if not callable(self.lengths) or not (self.trim is None or callable(self.trim)):
            raise TypeError(
                "`lengths` and `trim` must be functions, as in "
                "lengths=lambda batch: (batch != 0).sum(1)."
            )
        if self.prefix and not self.pack:
            raise ValueError("prefix=True shares work within a packed row. Pass pack=True too.")
        if np.ndim(self.widths) != 1 or not len(self.widths):
            raise ValueError(f"widths={self.widths!r} is no list. Pass ints, as in (128, 512).")
        for width in self.widths:
            checks.check_count("width", width)
        checks.check_count("max_tokens", self.max_tokens)
        object.__setattr__(self, "widths", tuple(sorted(set(map(int, self.widths)))))

    @staticmethod
    def choose_widths(lengths: ArrayLike, count: int = 4, multiple: int = 8) -> tuple[int, ...]:
        """Returns at most `count` widths that leave the least padding in rows of these lengths.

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
