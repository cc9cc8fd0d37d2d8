"""Finding out how a batch marks its padding, so that rows can be made shorter, or empty.

The loss says it: a mask holds only 0 and 1, and the value that tokens or labels are compared with
is their padding. Exactness has to hold for every batch, so it is no harm if the new rows are odd.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np

from optax_accum._core import trees
from optax_accum._core.trees import Tree
from optax_accum._jaxpr import masks
from optax_accum._jaxpr.traced import Traced

# The positions that shortened rows keep. With so few, a miscount of one is a large error.
_KEPT = (2, 7, 3, 11)


@dataclasses.dataclass(frozen=True)
class Padding:
    """The leaves of the batch go by their numbers.

    Attributes:
        batch: The rows, on the host.
        values: For each leaf that may mark padding, the value that does.
        counted: The leaves that the weight, or a divisor of the loss, is computed from.
        weighed: All that the weight is computed from, which may include the model.
    """

    batch: Tree
    values: dict[int, Any]
    counted: list[int]
    weighed: set[Any]

    @classmethod
    def of(cls, batch: Tree, loss: Traced, weigh: Callable[[Tree], float]) -> Self:
        """Nothing is `counted` unless the padding that was found does lower the weight."""
        compared = masks.compared_values(loss)
        (_, in_weights), divisors = masks.direct_uses(loss)
        weighed = set().union(*in_weights.values())
        values: dict[int, Any] = {}
        flipped: dict[int, Any] = {}
        for index, x in enumerate(jax.tree.leaves(batch)):
            if not isinstance(x, np.ndarray):  # Keys.
                continue
            if np.isin(x, (0, 1)).all():
                values[index] = not x.any()
                flipped |= {index: x.any()} if index in weighed else {}
            elif options := compared.get(index):
                values[index] = max(options, key=lambda value: (x == value).sum())
            elif index in weighed or (index in divisors and x.ndim == 1):
                values[index] = np.nan if (x != x).any() else 0
        counted = sorted((weighed | divisors) & set(values))
        for tried in (values, values | flipped):  # In some masks, 1 means padding.
            found = cls(batch, tried, counted, weighed)
            if weighed.isdisjoint(counted) or weigh(found.emptied(slice(None))) < weigh(batch):
                return found
        return cls(batch, values, [], weighed)

    def is_real(self, index: int, x: np.ndarray) -> np.ndarray:
        """Which entries of `x`, a part of that leaf, are not padding."""
        return x == x if np.isnan(self.values[index]) else x != self.values[index]

    @property
    def has_positions(self) -> bool:
        leaves = jax.tree.leaves(self.batch)
        return any(leaves[index].ndim > 1 or self._is_length(index) for index in self.counted)

    def sorted(self) -> Self:
        """From the smallest row to the largest."""
        order = np.argsort(self.sizes(), kind="stable")
        return dataclasses.replace(self, batch=jax.tree.map(lambda x: x[order], self.batch))

    def sizes(self) -> np.ndarray:
        """For each row, a number that grows with what it holds."""
        leaves = jax.tree.leaves(self.batch)
        sizes = np.zeros(len(leaves[0]))
        for index in self.counted:
            x = leaves[index]
            real = x if self._is_length(index) else self.is_real(index, x)
            sizes += real.reshape(len(x), -1).sum(1)
        return sizes

    def emptied(self, rows: np.ndarray | slice) -> Tree:
        return self._padded(dict.fromkeys(self.counted, rows))

    def shortened(self) -> Tree | None:
        """`None` if the leaves might then contradict each other, as a mask and its stored sum."""
        leaves = jax.tree.leaves(self.batch)
        kept = np.resize(_KEPT, len(leaves[0]))
        if any(map(self._is_length, self.counted)):
            if len(self.counted) > 1:
                return None
            (index,) = self.counted
            leaves[index] = np.minimum(leaves[index], kept).astype(leaves[index].dtype)
            return trees.with_leaves(self.batch, leaves)
        wide = [index for index in self.counted if leaves[index].ndim > 1]
        if not wide or (self.weighed and len({leaves[index].shape for index in wide}) > 1):
            return None

        def tail(x: np.ndarray) -> np.ndarray:
            alike = (index for index in wide if leaves[index].shape == x.shape)
            real = np.all([self.is_real(index, leaves[index]) for index in alike], axis=0)
            return real.cumsum(-1) - real >= kept.reshape(-1, *[1] * (x.ndim - 1))

        return self._padded({index: tail(leaves[index]) for index in wide})

    def _padded(self, where: dict[int, Any]) -> Tree:
        leaves = jax.tree.leaves(self.batch)
        for index, places in where.items():
            leaves[index] = leaves[index].copy()
            leaves[index][places] = np.array(self.values[index]).astype(leaves[index].dtype)
        return trees.with_leaves(self.batch, leaves)

    def _is_length(self, index: int) -> bool:
        x = jax.tree.leaves(self.batch)[index]
        return x.ndim == 1 and self.values[index] == 0 and x.max() > 1 and not (x % 1).any()
