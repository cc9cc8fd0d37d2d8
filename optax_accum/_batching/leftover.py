"""A batch whose rows do not divide over the devices of `data_axis`.

Each device gets an equal share, and one row more. On the first devices that row is one of those
left over. On the others it is a copy, on which the loss runs as on any row, and does not count.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from optax_accum._batching import plan
from optax_accum._batching.batch_arrays import count_rows
from optax_accum._batching.plan import Carry, Microbatch, Plan, Positions, Usage
from optax_accum._util.trees import Tree

# The number of the last row's microbatch, which no other has.
_LAST = 2**30


def padded_order(rows: int, devices: int) -> np.ndarray:
    """Returns the indices of the batch's `rows`, in the order in which the `devices` hold them.

    Some appear twice, so that all devices get equally many. For 5 rows on 2 devices, that is
    `0 1 4, 2 3 4`.
    """
    share, left_over = divmod(rows, devices)
    last_rows = share * devices + np.arange(devices) % left_over
    return np.column_stack([np.arange(share * devices).reshape(devices, share), last_rows]).ravel()


def places(rows: int, devices: int) -> np.ndarray:
    """Returns `[rows]`: the index of each of the batch's rows in the `padded_order`."""
    return np.unique(padded_order(rows, devices), return_index=True)[1]


@dataclasses.dataclass(frozen=True)
class WithLeftover:
    """A `Plan` that is made of two: one for a device's share, and one for its last row.

    Attributes:
        parts: The two plans, or only the second if there are more devices than rows.
        is_real: Whether this device's last row counts.
        rows: The number of rows on all devices that count.
    """

    parts: tuple[Plan, ...]
    is_real: jax.Array
    rows: int

    @classmethod
    def from_batch(
        cls, make_plan: Callable[[Tree], Plan], batch: Tree, is_real: jax.Array, rows: int
    ) -> Self:
        """Returns the plan for one device's `batch`, whose last row is a leftover one.

        `make_plan` plans each of the two parts. `is_real` and `rows` are as in the attributes.
        """
        share, last_row = slice(None, -1), slice(-1, None)
        pieces = [share, last_row] if count_rows(batch) > 1 else [last_row]
        parts = (make_plan(jax.tree.map(operator.itemgetter(x), batch)) for x in pieces)
        return cls(tuple(parts), is_real, rows)

    @property
    def most_microbatches(self) -> int:
        """A static upper bound on the microbatches of both parts."""
        return sum(part.most_microbatches for part in self.parts)

    @property
    def misfits(self) -> dict[int, str]:
        """Describes, by index, the batch's leaves that have no place in a microbatch."""
        return self.parts[0].misfits

    def examples(self) -> list[Microbatch]:
        """Returns a microbatch of each shape, those of the last row first."""
        return [example for part in self.parts[::-1] for example in part.examples()]

    def arranged(self, usage: Usage) -> Self:
        """Returns the plan to run, with both parts arranged for a model of this `usage`."""
        # The last rows stay where they are, since only their own devices know which of them count.
        *share, last = self.parts
        parts = *(x.arranged(usage) for x in share), last.arranged(usage._replace(may_move=False))
        return dataclasses.replace(self, parts=parts)

    def loop(
        self, body: Callable[[Carry, Microbatch], tuple[Carry, Tree]], carry: Carry
    ) -> tuple[Carry, Tree]:
        """Scans `body(carry, microbatch)` over both parts in turn, as `Plan.loop` does."""

        def visit(index: int, carry: Carry, microbatch: Microbatch) -> tuple[Carry, Tree]:
            def write(stores: list[Tree], x: jax.Array) -> list[Tree]:
                return [*stores[:index], microbatch.write(stores[index], x), *stores[index + 1 :]]

            changed = microbatch._replace(write=write)
            if index == len(self.parts) - 1:
                changed = changed._replace(number=jnp.int32(_LAST), is_real=self.is_real)
            return body(carry, changed)

        outputs = []
        for index, part in enumerate(self.parts):
            carry, output = part.loop(functools.partial(visit, index), carry)
            outputs.append(output)
        return carry, plan.concatenate_outputs(*outputs)

    def empty_store(self, name: str, types: list[Any]) -> list[Tree]:
        """Returns a store for each part, for a per-row value of these `types`."""
        *share, last = self.parts
        count = len(last.examples())
        return [
            *(x.empty_store(name, types[count:]) for x in share),
            last.empty_store(name, types[:count]),
        ]

    def to_batch(self, store: list[Tree]) -> jax.Array:
        """Returns the values in the `store` of each part, in the rows of the batch of all devices.

        The devices' equal shares come first in the batch, and then the rows that are left over. The
        copies after those are dropped.
        """
        pieces = [part.to_batch(x) for part, x in zip(self.parts, store)]
        return jnp.concatenate(pieces)[: self.rows]

    def positions(self) -> Positions | None:
        """Returns the computed and the real positions of both parts, if they know them."""
        *share, last = (part.positions() for part in self.parts)
        if last is None:
            return None
        last = last._replace(real=jnp.where(self.is_real, last.real, 0))
        return jax.tree.map(jnp.add, last, share[0]) if share else last
