"""Making the rows of a batch shorter, or empty, so that a wrong weight shows.

As in the step, the loss's weight chooses what padding is. Some positions of the batch itself are
tried, and then the usual constants. Padding is whatever lowers the weight when it fills every row.
A correct loss is exact on any batch, so it is no harm if the new rows are odd. They only must not
contradict themselves, as a mask and its stored sum would.
"""

import collections
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, Self

import jax
import numpy as np

from optax_accum._batching.weighing import OTHER_PADDINGS
from optax_accum._jaxpr.traced import Traced
from optax_accum._util import trees
from optax_accum._util.trees import Tree

# The positions that shortened rows keep. With so few, a miscount of one is a large error.
_KEPT = (2, 7, 3, 11)


@dataclasses.dataclass(frozen=True)
class Shortener:
    """A batch and its padding. The leaves of the batch go by their numbers.

    Attributes:
        batch: The rows, on the host.
        padding: The padding value of each leaf that marks it. It is empty if none was found.
        weighed: The leaves that the weight depends on.
    """

    batch: Tree
    padding: dict[int, Any]
    weighed: frozenset[int]

    @classmethod
    def from_batch(cls, batch: Tree, loss: Traced, weigh: Callable[[Tree], float]) -> Self:
        """`loss` maps `(params, batch)` to losses and weights. `weigh` gives a batch's weight."""
        leaves = jax.tree.leaves(batch)
        numbers = trees.unflatten_like(batch, range(len(leaves)))
        read, weighed = (
            frozenset(x for names in part.values() for x in _names(names) if x != "params")
            for part in loss.dependencies("params", numbers)
        )
        arrays = {n: leaves[n] for n in read | weighed if isinstance(leaves[n], np.ndarray)}
        markers = {n: x for n, x in arrays.items() if _may_mark_padding(x, n in weighed)}
        if not weighed:  # No batch can contradict a constant weight.
            return cls(batch, dict.fromkeys(markers, 0), weighed)
        is_by_position = any(markers[n].ndim > 1 for n in weighed & markers.keys())
        counts = {
            n for n, x in arrays.items() if x.ndim == 1 and x.dtype.kind in "iu"
        } - markers.keys()
        if not (counts if is_by_position else counts & weighed):
            given = weigh(batch)
            for padding in _candidates(markers, weighed):
                # A weight of up to 1 may be a floor under the count.
                weight = weigh(cls(batch, padding, weighed).emptied(slice(None)))
                if weight <= 1 and weight < given:
                    return cls(batch, padding, weighed)
        return cls(batch, {}, weighed)

    def sorted(self) -> Self:
        """Returns the rows from the one with the most padding to the one with the least."""
        leaves = jax.tree.leaves(self.batch)
        sizes = np.zeros(len(leaves[0]))
        for number in self._counted:
            sizes += self._is_real(number).reshape(len(sizes), -1).sum(1)
        order = np.argsort(sizes, kind="stable")
        return dataclasses.replace(self, batch=jax.tree.map(lambda x: x[order], self.batch))

    def emptied(self, rows: slice) -> Tree:
        """Returns the batch with nothing but padding in these rows."""
        return self._padded(rows)

    def shortened(self) -> Tree | None:
        """Returns rows with a few real positions, or `None` unless all markers have one shape."""
        leaves = jax.tree.leaves(self.batch)
        shapes = {leaves[number].shape for number in self.padding}
        if len(shapes) != 1 or len(shape := shapes.pop()) < 2:
            return None
        is_real = np.all([self._is_real(number) for number in self._counted], axis=0)
        kept = np.resize(_KEPT, shape[0]).reshape(-1, *[1] * (len(shape) - 1))
        return self._padded(is_real.cumsum(-1) - is_real >= kept)

    @property
    def _counted(self) -> list[int]:
        return [n for n in self.padding if n in self.weighed] or list(self.padding)

    def _is_real(self, number: int) -> np.ndarray:
        x, padding = jax.tree.leaves(self.batch)[number], self.padding[number]
        return x == x if padding != padding else x != padding

    def _padded(self, where: np.ndarray | slice) -> Tree:
        leaves = jax.tree.leaves(self.batch)
        for number, value in self.padding.items():
            leaves[number] = leaves[number].copy()
            leaves[number][where] = np.array(value).astype(leaves[number].dtype)
        return trees.unflatten_like(self.batch, leaves)


def _names(dependencies: Tree) -> frozenset[Any]:
    return frozenset().union(*jax.tree.leaves(dependencies))


def _may_mark_padding(x: np.ndarray, is_weighed: bool) -> bool:
    """Tokens, labels and masks may. A mask of rows does only if the weight counts it."""
    is_mask = bool(np.isin(x, (0, 1)).all())
    if x.ndim == 1:
        return is_mask and is_weighed
    return is_mask or is_weighed or x.dtype.kind in "iu"


def _candidates(
    markers: dict[int, np.ndarray], weighed: frozenset[int]
) -> Iterator[dict[int, Any]]:
    """Yields a padding value for each of the markers."""
    if len({x.shape for x in markers.values()}) == 1:
        # What the arrays hold together at one position is sure to be consistent.
        tried = set()
        for columns, count in (np.s_[-1:], 2), (np.s_[:1], 1), (np.s_[:], 3):
            values = np.stack([x[..., columns].ravel() for x in markers.values()], 1).astype(float)
            for position, _ in collections.Counter(map(bytes, values)).most_common(count):
                if position not in tried:
                    tried.add(position)
                    yield dict(zip(markers, np.frombuffer(position)))
    if markers.keys() <= weighed:
        for value in (*OTHER_PADDINGS, 1):
            yield dict.fromkeys(markers, value)
