"""`Buckets`, the user's options for trimming and packing, and what they say about a batch.

`Grid` is the shape of the batch's positions, and `Spans` says where the real ones lie. With
`lengths=lambda tokens: tokens != 0`:

    tokens   7 8 9 0      grid    2 rows of 4 columns
             0 0 4 5      spans   starts 0 and 2, lengths 3 and 2
"""

import dataclasses
import math
import numbers
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from optax_accum._batching.batch_arrays import count_rows, named_leaves
from optax_accum._jaxpr.traced import Traced
from optax_accum._util import checks, trees
from optax_accum._util.trees import Tree

# A length that is beyond that of any row, and still fits an int32.
_LONGEST = 2**30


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
        widths, row_counts = np.unique(rounded, return_counts=True)
        rows_up_to = row_counts.cumsum()
        # Dynamic programming. For each last width, `costs` has the fewest positions that hold all
        # rows up to it, and `choices` the widths that do so. Each round allows one more width.
        costs = widths * rows_up_to
        choices: list[tuple[int, ...]] = [(int(width),) for width in widths]
        for _ in range(count - 1):
            earlier_costs, earlier_choices = costs.copy(), list(choices)
            for last in range(1, len(widths)):
                rows_in_last = rows_up_to[last] - rows_up_to[:last]
                options = earlier_costs[:last] + rows_in_last * widths[last]
                best = int(options.argmin())
                costs[last] = options[best]
                choices[last] = (*earlier_choices[best], int(widths[last]))
        return choices[-1]


class Grid(NamedTuple):
    """The shape `[*lead, columns]` of an array with an entry for each position of the batch.

    Each index of the `lead` axes is one *sequence*: a row, or with `axis=2` one answer of a row.
    """

    lead: tuple[int, ...]
    columns: int

    @classmethod
    def from_batch(cls, buckets: Buckets, batch: Tree) -> Self:
        """Returns the shape of the positions in `batch`, or raises `ValueError` if it has none.

        It is that of the mask that `buckets.lengths` returns, or else of the widest array that this
        function reads. If that array is one column narrower than another, it is taken for labels,
        and the wider one counts. If the function reads only stored counts or arrays of one column,
        the shape is that of the batch's widest array.
        """
        axis = buckets.axis
        leaves = jax.tree.leaves(batch)
        traced = Traced.from_function(lambda batch: jnp.asarray(buckets.lengths(batch)), batch)
        read_leaves = traced.dependencies(trees.unflatten_like(batch, range(len(leaves))))
        all_shapes = [x.shape[: axis + 1] for x in leaves if x.ndim > axis]
        if not all_shapes:
            raise ValueError(
                f"Buckets takes axis {axis} for the positions, but no array of the batch has such "
                "an axis. Name theirs with `axis`, or say how to trim them with `trim`."
            )

        is_mask = traced.result_types.ndim == axis + 1
        if is_mask:
            shapes = [traced.result_types.shape]
        else:
            read = [leaves[index] for index in sorted(read_leaves)]
            shapes = [x.shape[: axis + 1] for x in read if x.ndim > axis]
        shapes = [shape for shape in shapes if shape[axis] != 1] or all_shapes
        width = max(shape[axis] for shape in shapes)
        if not width:
            raise ValueError(
                f"The batch has no positions along axis {axis}. Pad it to one or more."
            )
        # `lengths` may have read an array of labels, which has one column less than the tokens.
        if not is_mask and any(shape[axis] == width + 1 for shape in all_shapes):
            width += 1
        shapes += [shape for shape in all_shapes if shape[axis] == width]
        *lead, _ = map(max, zip(*shapes))
        return cls(tuple(lead), width)

    @property
    def answers(self) -> int:
        """The number of sequences in one row."""
        return math.prod(self.lead[1:])

    def has_positions(self, x: jax.Array) -> bool:
        """Whether `x` has an entry for each position, or for each label."""
        axis = len(self.lead)
        return x.ndim > axis and x.shape[axis] in (self.columns, max(1, self.columns - 1))

    def fits(self, x: jax.Array) -> bool:
        """Whether `x` has positions, or one value for each row or each sequence."""
        is_constant = x.ndim <= len(self.lead) or x.shape[len(self.lead)] == 1
        has_lead = all(n in (1, size) for n, size in zip(x.shape, self.lead))
        return has_lead and (is_constant or self.has_positions(x))

    def describe_misfits(self, batch: Tree, fits: Callable[[jax.Array], bool]) -> dict[int, str]:
        """Returns a phrase on each leaf of the batch for which `fits` is false, by its number."""
        positions = f"but the positions have {(*self.lead, self.columns)}"
        return {
            number: f"{name} has the shape {x.shape}, {positions}"
            for number, (name, x) in enumerate(named_leaves(batch).items())
            if not fits(x)
        }


class Spans(NamedTuple):
    """Where each sequence's real positions lie.

    Attributes:
        starts: `[*lead]`, the first real column, or `None` if that is always 0.
        lengths: `[*lead]`, the number of columns from there to the last real one.
        mask: `[*lead, columns]`, if `lengths` gave a mask. It may have gaps inside a span.
    """

    starts: jax.Array | None
    lengths: jax.Array
    mask: jax.Array | None = None

    def for_whole_rows(self) -> "Spans":
        """Returns for each row the span that holds all of its sequences."""
        starts, lengths = self.starts, self.lengths
        answer_axes = tuple(range(1, lengths.ndim))
        if starts is None:
            return Spans(None, lengths.max(answer_axes))
        ends = jnp.where(lengths > 0, starts + lengths, 0).max(answer_axes)
        starts = jnp.minimum(jnp.where(lengths > 0, starts, _LONGEST).min(answer_axes), ends)
        return Spans(starts, ends - starts)

    def is_real(self, columns: int) -> jax.Array:
        """Returns a `[*lead, columns]` mask of the real positions, for spans from `measure`."""
        if self.mask is not None:
            return self.mask
        assert self.starts is None  # Only `for_whole_rows` gives starts without a mask.
        return jnp.arange(columns, dtype=jnp.int32) < self.lengths[..., None]


def measure(buckets: Buckets, batch: Tree, grid: Grid | None) -> Spans:
    """Calls `buckets.lengths` on `batch`, and returns where each sequence's real positions lie.

    It raises `ValueError` if the result is neither a count for each row nor a mask in the shape of
    `grid`. With the user's own `trim`, `grid` is `None`.
    """
    given = jnp.asarray(buckets.lengths(batch))
    lead, columns = grid or ((count_rows(batch),), None)
    if given.dtype == bool and given.shape == (*lead, columns):
        starts = given.argmax(-1).astype(jnp.int32)
        ends = (given * jnp.arange(1, given.shape[-1] + 1, dtype=jnp.int32)).max(-1)
        return Spans(starts, ends - starts, given)
    if given.dtype == bool or given.shape not in (lead[:1], lead):
        mask = f", or a boolean mask of the shape {(*lead, columns)}, as in attention_mask == 1"
        other = ". A mask cannot be combined with `trim`" if buckets.trim else mask
        if not buckets.trim and given.ndim > len(lead) + (given.dtype == bool):
            other += f". If the positions are not axis {buckets.axis}, name theirs with `axis`"
        raise ValueError(
            f"`lengths` gave {given.dtype}{list(given.shape)} for {lead[0]} rows. Return one count "
            f"for each row, as in attention_mask.sum(1){other}."
        )
    if trees.is_half(given):
        raise ValueError(f"`lengths` gave {given.dtype}, which rounds. Sum the mask as integers.")
    # A NaN is taken for the longest row, which is not trimmed.
    counts = jnp.ceil(jnp.nan_to_num(jax.lax.stop_gradient(given), nan=_LONGEST))
    if counts.dtype.itemsize >= 4:  # A narrower dtype could not hold the bound.
        counts = counts.clip(0, _LONGEST)
    counts = counts.astype(jnp.int32)
    counts = jnp.expand_dims(counts, range(counts.ndim, len(lead)))
    return Spans(None, jnp.broadcast_to(counts, lead))


def misfit_error(buckets: Buckets, misfits: list[str]) -> ValueError:
    """Returns the error for arrays that the model reads, and that have no place in a microbatch."""
    fix = "Say how to trim them with trim=lambda microbatch, width: ..."
    if buckets.pack:
        fix = (
            "Read an array that covers only the answers in the `loss` of whole_batch, or pad it "
            "to the whole row. If an array has a vector for each row, give it one column, as in "
            f"jnp.expand_dims(x, {buckets.axis}). Make keys with jax.random.key."
        )
    return ValueError(
        f"{'. '.join(misfits)}. All arrays that the model reads need the same number of columns, "
        f"or one less for a value for each label, or none. {fix} If the positions have another "
        "shape, let `lengths` return their mask."
    )
