"""A `PaddedBatch` shortens or empties the rows of a batch, so that a wrong weight shows.

A weight that counts one token too many is nearly right on long rows, and far off on short ones.
To shorten rows, the check must know the padding value. As in the step, the loss's weight decides:
padding is a value that lowers the weight to 1 or less when it replaces every entry. Values from
the batch itself are tried first, and then the usual constants. With the padding value 0:

    as given        shortened       first row emptied
    5 6 7 8 0       5 6 0 0 0       0 0 0 0 0
    1 2 3 4 9       1 2 3 4 9       1 2 3 4 9

A correct loss is exact on any batch, so the new rows need not be realistic. But they must not
contradict themselves, as a changed mask would contradict its stored sum.
"""

import collections
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, Self

import jax
import numpy as np

from optax_accum._batching.weighing import OTHER_PADDINGS
from optax_accum._check.trial import take_rows
from optax_accum._jaxpr.traced import Traced
from optax_accum._util import trees
from optax_accum._util.trees import Tree

# Shortened rows keep these numbers of positions in turn. A miscount of one is then a large error.
_SHORT_LENGTHS = (2, 7, 3, 11)


@dataclasses.dataclass(frozen=True)
class PaddedBatch:
    """A batch together with its padding values. Leaves go by their flat index.

    Attributes:
        batch: The rows, on the host.
        padding_values: The padding value of each leaf that marks padding, by the leaf's index. It
            is empty if no padding was found.
        weight_leaves: The indices of the leaves that the weight depends on.
    """

    batch: Tree
    padding_values: dict[int, Any]
    weight_leaves: frozenset[int]

    @classmethod
    def from_batch(cls, batch: Tree, loss: Traced, weigh: Callable[[Tree], float]) -> Self:
        """Returns `batch` with the first padding values that the loss's weight does not count.

        Args:
            batch: The rows, on the host.
            loss: The result of `Subject.trace`, which shows the leaves that the loss reads.
            weigh: A function that returns the total weight of a batch of this shape.
        """
        leaves = jax.tree.leaves(batch)
        indices = trees.unflatten_like(batch, range(len(leaves)))
        loss_dependencies, weight_dependencies = loss.dependencies("params", indices)
        weight_leaves = _batch_leaves_in(weight_dependencies)
        read_leaves = _batch_leaves_in(loss_dependencies) | weight_leaves
        arrays = {i: leaves[i] for i in read_leaves if isinstance(leaves[i], np.ndarray)}
        markers = {i: x for i, x in arrays.items() if _may_mark_padding(x, i in weight_leaves)}
        if not weight_leaves:  # No batch can contradict a constant weight.
            return cls(batch, dict.fromkeys(markers, 0), weight_leaves)

        without_padding = cls(batch, {}, weight_leaves)
        if _may_store_counts(arrays, markers, weight_leaves):
            return without_padding
        full_weight = weigh(batch)
        for padding_values in _padding_candidates(markers, weight_leaves):
            candidate = cls(batch, padding_values, weight_leaves)
            empty_weight = weigh(candidate.padded_at(slice(None)))
            # A weight of up to 1 may be a floor under the count.
            if empty_weight <= 1 and empty_weight < full_weight:
                return candidate
        return without_padding

    def sorted_by_length(self) -> Self:
        """Returns the same rows, from the one with the most padding to the one with the least."""
        num_rows = len(jax.tree.leaves(self.batch)[0])
        lengths = np.zeros(num_rows)
        for is_real in self._real_masks():
            lengths += is_real.reshape(num_rows, -1).sum(1)
        order = np.argsort(lengths, kind="stable")
        return dataclasses.replace(self, batch=take_rows(self.batch, order))

    def shortened(self) -> Tree | None:
        """Returns the batch with only the first few real positions left in each row.

        It returns `None` unless all leaves that mark padding have one shape `[rows, ..., columns]`.
        """
        leaves = jax.tree.leaves(self.batch)
        shapes = {leaves[index].shape for index in self.padding_values}
        if len(shapes) != 1:
            return None
        (shape,) = shapes
        if len(shape) < 2:
            return None
        is_real = np.all(self._real_masks(), axis=0)
        real_before = is_real.cumsum(-1) - is_real
        new_lengths = np.resize(_SHORT_LENGTHS, shape[0])
        new_lengths = np.expand_dims(new_lengths, tuple(range(1, len(shape))))
        return self.padded_at(real_before >= new_lengths)

    def padded_at(self, where: np.ndarray | slice) -> Tree:
        """Returns a copy of the batch in which the leaves that mark padding have it at `where`.

        `where` is a slice or a `[rows]` mask of the rows, or a mask with the shape of those leaves.
        """
        leaves = jax.tree.leaves(self.batch)
        for index, value in self.padding_values.items():
            leaves[index] = leaves[index].copy()
            leaves[index][where] = np.array(value).astype(leaves[index].dtype)
        return trees.unflatten_like(self.batch, leaves)

    def _real_masks(self) -> list[np.ndarray]:
        """Returns a mask of the entries that are not padding, for each leaf that marks padding.

        If the weight depends on some of those leaves, the others are left out.
        """
        leaves = jax.tree.leaves(self.batch)
        counted = {i: x for i, x in self.padding_values.items() if i in self.weight_leaves}
        return [
            ~np.isnan(leaves[index]) if np.isnan(value) else leaves[index] != value
            for index, value in (counted or self.padding_values).items()
        ]


def _batch_leaves_in(dependencies: dict[str, Tree]) -> frozenset[int]:
    """Returns the indices of the batch's leaves that occur in any term's sets of `dependencies`."""
    return frozenset(
        name
        for term in dependencies.values()
        for name in frozenset().union(*jax.tree.leaves(term))
        if name != "params"
    )


def _may_mark_padding(x: np.ndarray, affects_weight: bool) -> bool:
    """Returns whether the `[rows, ...]` leaf `x` may say which entries are padding.

    Tokens, labels, masks and whatever affects the weight may do so. A `[rows]` vector may only if
    it is a mask that affects the weight.
    """
    is_mask = bool(np.isin(x, (0, 1)).all())
    if x.ndim == 1:
        return is_mask and affects_weight
    return is_mask or affects_weight or x.dtype.kind in "iu"


def _may_store_counts(
    arrays: dict[int, np.ndarray], markers: dict[int, np.ndarray], weight_leaves: frozenset[int]
) -> bool:
    """Returns whether the loss may read stored lengths, which new padding would contradict.

    A `[rows]` vector of integers is suspected if the weight depends on it, or if the weight counts
    positions.

    Args:
        arrays: The leaves that the loss reads, by their index.
        markers: Those of them that may mark padding.
        weight_leaves: The indices of the leaves that the weight depends on.
    """
    integer_vectors = {i for i, x in arrays.items() if x.ndim == 1 and x.dtype.kind in "iu"}
    suspects = integer_vectors - markers.keys()
    counts_positions = any(markers[i].ndim > 1 for i in weight_leaves & markers.keys())
    return bool(suspects if counts_positions else suspects & weight_leaves)


def _padding_candidates(
    markers: dict[int, np.ndarray], weight_leaves: frozenset[int]
) -> Iterator[dict[int, Any]]:
    """Yields guesses at the padding, the likeliest first. Each has a value for every marker.

    Args:
        markers: The leaves that may mark padding, by their index.
        weight_leaves: The indices of the leaves that the weight depends on.
    """
    if len({x.shape for x in markers.values()}) == 1:
        # The values that the leaves hold together at one position are sure to be consistent. The
        # most common ones are taken from the last column, the first column, and all columns.
        tried = set()
        for columns, num_guesses in (np.s_[-1:], 2), (np.s_[:1], 1), (np.s_[:], 3):
            flat_markers = [x[..., columns].ravel() for x in markers.values()]
            values = np.stack(flat_markers, 1).astype(float)  # [positions, markers]
            frequencies = collections.Counter(map(bytes, values))  # As bytes, NaN equals NaN.
            for guess, _ in frequencies.most_common(num_guesses):
                if guess not in tried:
                    tried.add(guess)
                    yield dict(zip(markers, np.frombuffer(guess)))
    if markers.keys() <= weight_leaves:
        for value in (*OTHER_PADDINGS, 1):
            yield dict.fromkeys(markers, value)
