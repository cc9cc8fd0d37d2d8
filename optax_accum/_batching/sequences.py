"""A batch as the sequences that get packed, and the two ways between it and a packed row.

A *position* counts a sequence's real tokens from 0, and a *column* is an index in the padded batch.
They differ with padding on the left, and after a gap:

    tokens      0 7 8 0 9
    column        1 2   4
    position      0 1   2

An array with one column less holds a value for each label. Its entry `c - 1` goes with the token
in column `c`. In a packed row it lies just before that token, and so moves across a gap.
"""

import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from optax_accum._batching.batch_arrays import reshape, take, zeroed
from optax_accum._batching.buckets import Grid, Spans
from optax_accum._util import randomness, trees
from optax_accum._util.randomness import is_key
from optax_accum._util.trees import Tree


class Slots(NamedTuple):
    """What each column of some packed rows holds. All arrays have the shape `[rows, width]`.

    Attributes:
        sequence: The number of a sequence in the pool.
        position: A position of that sequence, or 0 for padding.
        segment: The number of the segment, counting from 1 in each row, or 0 for padding.
        parent: The number of that segment's parent, or 0. It is `None` without `prefix`.
    """

    sequence: jax.Array
    position: jax.Array
    segment: jax.Array
    parent: jax.Array | None = None


class Sequences(NamedTuple):
    """The sequences of one pool, or of this program's batch.

    Attributes:
        arrays: The leaves of the batch, each `[sequences, columns, ...]`. One for labels has one
            column less, and one with a single value for a sequence has one column.
        lengths: `[sequences]`, the number of real positions.
        is_real: `[sequences, columns]`.
        columns: `[sequences, columns]`, the column of each position, or `None` if they are equal.
    """

    arrays: list[jax.Array]
    lengths: jax.Array
    is_real: jax.Array
    columns: jax.Array | None = None

    @classmethod
    def from_batch(cls, batch: Tree, grid: Grid, spans: Spans) -> Self:
        """Returns the sequences of `batch`, with the leading axes of `grid` merged into one.

        `spans` says where their real positions lie. An array that does not fit the grid counts as
        one value for its row.
        """

        def flatten(x: jax.Array, fits: bool = True) -> jax.Array:
            axis = len(grid.lead)
            x = jnp.expand_dims(x, range(x.ndim if fits else 1, axis + 1))
            x = jnp.broadcast_to(x, (*grid.lead, *x.shape[axis:]))
            rows = jax.typeof(x).sharding.spec[0]
            return reshape(x, axis, (math.prod(grid.lead),), (rows,))

        arrays = [flatten(x, grid.fits(x)) for x in jax.tree.leaves(batch)]
        is_real = flatten(spans.is_real(grid.columns))
        return cls(arrays, is_real.sum(1, jnp.int32), is_real)

    @property
    def width(self) -> int:
        """The number of columns."""
        return self.is_real.shape[-1]

    @property
    def positions(self) -> jax.Array:
        """`[sequences, columns]`, the position of each real column. Others repeat a neighbour's."""
        return jnp.maximum(self.is_real.cumsum(1, jnp.int32) - 1, 0)

    def with_gaps_closed(self) -> Self:
        """Returns these sequences with `columns` filled in: the column of each real position.

        Gathering through it skips padding on the left, and any gap inside a sequence.
        """
        columns = jnp.arange(self.width, dtype=jnp.int32)
        targets = jnp.where(self.is_real, self.positions, self.width)
        inverse = jax.vmap(lambda x: (0 * x).at[x].set(columns, mode="drop"))(targets)
        return self._replace(columns=inverse)

    def gather(self, slots: Slots) -> list[jax.Array]:
        """Returns each array as packed rows, `[rows, width, ...]`. Their padding holds anything."""
        column = self._column(slots.sequence, slots.position)
        has_next = slots.position + 1 < take(self.lengths, slots.sequence)
        next_column = self._column(slots.sequence, slots.position + has_next)
        return self.gather_columns(slots.sequence, column, next_column - has_next)

    def gather_columns(
        self, sequence: jax.Array, column: jax.Array, label_column: jax.Array
    ) -> list[jax.Array]:
        """Returns `x[sequence, column]` for each of the arrays, as `[rows, width, ...]`.

        All three indices are `[rows, width]`. An array for labels is read at `label_column`
        instead, and comes back with one column less.
        """

        def pick(x: jax.Array) -> jax.Array:
            is_labels = 1 < x.shape[1] < self.width
            index = jnp.minimum(label_column if is_labels else column, x.shape[1] - 1)
            picked = take(x, sequence, index)
            return picked[:, :-1] if is_labels else picked

        return [pick(x) for x in self.arrays]

    def contents(self, reads: list[bool]) -> list[jax.Array]:
        """Returns the bits of each array that is read, as uint32 `[sequences, positions, words]`.

        `reads` has a flag for each array. An array without entries is left out. A label's value
        counts as part of its token's position, so position 0 holds zeros. An array with one value
        for each sequence has one position.
        """
        sequence = jnp.arange(len(self.lengths), dtype=jnp.int32)[:, None]
        position = jnp.arange(self.width, dtype=jnp.int32)[None]
        column = jnp.broadcast_to(self._column(sequence, position), self.is_real.shape)

        def by_position(x: jax.Array) -> jax.Array:
            words = _as_words(x)
            if x.shape[1] == 1:
                return words
            if x.shape[1] < self.width:
                return zeroed(take(words, sequence, jnp.maximum(column - 1, 0)), position > 0)
            return words if self.columns is None else take(words, sequence, column)

        return [by_position(x) for x, is_read in zip(self.arrays, reads) if is_read and x.size]

    def to_columns(self, stored: jax.Array, owners: jax.Array | None) -> jax.Array:
        """Returns values that are stored by position at their columns, with zeros for padding.

        Args:
            stored: `[sequences, columns, ...]`, or with one column less for labels.
            owners: `[sequences, columns]`, the sequence under which each position's value is
                stored. With `None`, that is always its own.
        """
        position, is_valid = self.positions, self.is_real
        sequence = jnp.arange(len(self.lengths), dtype=jnp.int32)[:, None]
        # A position at the start of a branch is computed several times. The copy that directly
        # follows the previous position has the same neighbours as in a row by itself.
        previous = jnp.maximum(position - 1, 0)
        owner = sequence if owners is None else take(owners, sequence, previous)
        owner = jnp.broadcast_to(owner, position.shape)
        if stored.shape[1] < self.width:
            is_valid = (is_valid & (position > 0))[:, 1:]
            owner, position = owner[:, 1:], previous[:, 1:]
        is_in_place = self.columns is None and owners is None
        return zeroed(stored if is_in_place else take(stored, owner, position), is_valid)

    def _column(self, sequence: jax.Array, position: jax.Array) -> jax.Array:
        """Returns the column in the batch of each `position` of each `sequence`."""
        return position if self.columns is None else take(self.columns, sequence, position)


def fingerprints(contents: list[jax.Array], lengths: jax.Array, width: int) -> jax.Array:
    """Returns a `[sequences, positions]` hash of `contents`. It is 0 beyond a sequence's end."""
    total = jnp.zeros((len(lengths), width), jnp.uint32)
    for number, words in enumerate(contents):
        salts = randomness.random_words(words.shape[2:], jnp.uint32(number))
        total += randomness.mix(words + salts).sum(2, jnp.uint32)
    return jnp.where(jnp.arange(width, dtype=jnp.int32) < lengths[:, None], total | 1, 0)


def padding_in_batch(x: jax.Array, is_real: jax.Array) -> jax.Array:
    """Returns what the `[sequences, columns, ...]` array is padded with, in the shape `[...]`.

    That is its value far from any token: at the outer end of the shortest sequence that is not
    empty. If no sequence has padding, it is 0, or the lowest value if that is negative, as -100 is.
    """
    columns = jnp.arange(x.shape[1], dtype=jnp.int32)
    is_padding = ~is_real[:, -x.shape[1] :] & is_real.any(1, keepdims=True)
    amount = is_padding.sum(1, jnp.int32, keepdims=True)
    is_padding &= amount == amount.max()
    # The last column comes first, and then the others from the left.
    preference = jnp.where(is_padding, x.shape[1] - (columns + 1) % x.shape[1], 0)
    is_chosen = jnp.expand_dims(is_padding & (preference == preference.max()), range(2, x.ndim))
    value = jnp.where(is_chosen, x, x.max((0, 1))).min((0, 1))
    return jnp.where(is_padding.any(), value, jnp.minimum(x.min((0, 1)), jnp.zeros((), x.dtype)))


def can_be_padded(x: jax.Array) -> bool:
    """Whether the `[sequences, columns, ...]` array has an ordered value for each position."""
    return x.shape[1] > 1 and x.size > 0 and not is_key(x) and not jnp.iscomplexobj(x)


def padding_values(sequences: Sequences, drops_padding: bool = False) -> list[jax.Array | None]:
    """Returns what fills up a packed row: an integer array's own padding, and otherwise zeros.

    With `None`, an array keeps some real row's value there. That is so for keys. If the model
    `drops_padding`, it is so for every value of a whole row, since it may divide by a temperature.
    """

    def padding(x: jax.Array) -> jax.Array | None:
        if is_key(x) or (drops_padding and x.shape[1] == 1):
            return None
        if can_be_padded(x) and not trees.is_inexact(x):
            return padding_in_batch(x, sequences.is_real)
        return jnp.zeros((), x.dtype)

    return [padding(x) for x in sequences.arrays]


def with_padding(x: jax.Array, is_kept: jax.Array, padding: jax.Array | None) -> jax.Array:
    """Returns the `[rows, width, ...]` array with `padding` where `is_kept` is false.

    If `padding` is `None`, it returns `x` as it is.
    """
    if padding is None:
        return x
    return jnp.where(jnp.expand_dims(is_kept[:, : x.shape[1]], range(2, x.ndim)), x, padding)


def missing_columns(name: str, value: Any, rows: int, width: int) -> int:
    """Returns how many columns the `value` of packed rows lacks: 0, or 1 if it is for labels.

    It raises `ValueError`, with its `name`, unless the shape is `[rows, width, ...]` or `[rows,
    width - 1, ...]`.
    """
    if value.shape[:2] not in ((rows, width), (rows, width - 1)):
        raise ValueError(
            f"{name} has shape {value.shape} on {rows} packed rows of {width} positions. With "
            "pack=True, return an entry for each position, or for all but the last. Add "
            "them up over a row afterwards, or in the `loss` of whole_batch."
        )
    return width - value.shape[1]


def _as_words(x: Any) -> jax.Array:
    """Returns `[sequences, columns, words]` of uint32, which are equal only for equal values."""
    if is_key(x):
        x = jax.random.key_data(x)
    if jnp.iscomplexobj(x):
        x = jnp.stack([x.real, x.imag], -1)
    if x.dtype.itemsize < 4:
        x = x.astype(jnp.float32 if trees.is_inexact(x) else jnp.int32)
    words = jax.lax.bitcast_convert_type(jax.lax.stop_gradient(x), jnp.uint32)
    return words.reshape(*x.shape[:2], -1)
