"""A batch whose rows do not divide over the devices of `data_axis`.

Each device gets an equal share, and one row more. On the first devices that row is one of those
left over. On the others it is a copy, on which the loss runs as on any row, and does not count.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from optax_accum._core import reasons
from optax_accum._core.trees import Tree
from optax_accum._step.batching import plan
from optax_accum._step.batching.plan import Carry, Microbatch, Plan, Positions
from optax_accum._step.batching.samples import Sampler

# The number of the last row's microbatch, which no other has.
_LAST = 2**30


def dealt(rows: int, devices: int) -> np.ndarray:
    """The batch's rows in the order in which the devices hold them."""
    share, left = divmod(rows, devices)
    last = share * devices + np.arange(devices) % left
    return np.column_stack([np.arange(share * devices).reshape(devices, share), last]).ravel()


def places(rows: int, devices: int) -> np.ndarray:
    """Where each of the batch's rows is among those that are `dealt`."""
    return np.unique(dealt(rows, devices), return_index=True)[1]


@dataclasses.dataclass(frozen=True)
class WithLeftover:
    """A `Plan` for a device's share, if any, and then for its last row, if that `is_real`."""

    share: Plan | None
    last: Plan
    is_real: jax.Array

    @classmethod
    def of(cls, cut: Callable[[Tree], Plan], batch: Tree, is_real: jax.Array) -> Self:
        share, last = _parted(batch)
        return cls(cut(share) if plan.count_rows(batch) > 1 else None, cut(last), is_real)

    @property
    def reason(self) -> jax.Array:
        return reasons.first(*(x.reason for x in self._plans))

    @property
    def most_microbatches(self) -> int:
        return sum(x.most_microbatches for x in self._plans)

    def loop(
        self,
        body: Callable[[Carry, Microbatch], tuple[Carry, Tree]],
        carry: Carry,
        extras: Tree = None,
    ) -> tuple[Carry, Tree]:
        def of_last(carry: Carry, microbatch: Microbatch) -> tuple[Carry, Tree]:
            return body(carry, microbatch._replace(number=jnp.int32(_LAST), is_real=self.is_real))

        def joined(*parts: Any) -> Any:
            if isinstance(first := parts[0], plan.Tagged):
                plan.check_one_shape(first.name, [x.value.shape[1:] for x in parts])
            return jax.tree.map(lambda *x: jnp.concatenate(x), *parts)

        if self.share is None:
            return self.last.loop(of_last, carry, extras)
        first, last = _parted(extras)
        carry, earlier = self.share.loop(body, carry, first)
        carry, later = self.last.loop(of_last, carry, last)
        return carry, plan.map_tagged(joined, earlier, later)

    def examples(self) -> list[Microbatch]:
        return [example for x in self._plans[::-1] for example in x.examples()]

    def positions(self) -> Positions | None:
        if (last := self.last.positions()) is None:
            return None
        last = last._replace(real=jnp.where(self.is_real, last.real, 0))
        return jax.tree.map(jnp.add, last, self.share.positions()) if self.share else last

    def balanced(self, per_row: list[Any]) -> Self:
        return dataclasses.replace(self, share=self.share and self.share.balanced(per_row))

    def without_empty_rows(self, has_weight: Callable[[Microbatch], jax.Array]) -> Self:
        share = self.share and self.share.without_empty_rows(has_weight)
        return dataclasses.replace(self, share=share)

    def checked(self, sampler: Sampler) -> Self:
        share = self.share and self.share.checked(sampler)
        return dataclasses.replace(self, share=share, last=self.last.checked(sampler))

    @property
    def _plans(self) -> list[Plan]:
        return [self.share, self.last] if self.share else [self.last]


def _parted(rows: Tree) -> tuple[Tree, Tree]:
    return jax.tree.map(lambda x: x[:-1], rows), jax.tree.map(lambda x: x[-1:], rows)
