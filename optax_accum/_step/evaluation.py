"""The result of evaluating a batch, and how those of several batches add up."""

from typing import Self

import jax
import jax.numpy as jnp
import optax
from flax import struct

from optax_accum._state import reasons
from optax_accum._state.metrics import Term
from optax_accum._step import reductions
from optax_accum._util import trees
from optax_accum._util.trees import Tree


class Evaluation(struct.PyTreeNode):
    """The result of one batch, or of several that were merged.

    Attributes:
        loss: The weighted mean loss; NaN if there was no weight.
        weight: The total weight.
        aux: The reduced auxiliary values.
        terms: If the loss has terms, the `.loss` and `.weight` of each.
        remainders: For each leaf of those four, what rounding has taken from it so far.
        kinds: For each leaf, its reduction.
        reason: 0, or why a batch was rejected, or not split as asked, as a `Reason`.
    """

    loss: jax.Array
    weight: jax.Array
    aux: Tree
    terms: dict[str, Term] | None
    remainders: tuple[jax.Array | None, ...] = struct.field(repr=False)
    kinds: tuple[str, ...] = struct.field(pytree_node=False, repr=False)
    reason: jax.Array | int = 0

    def merge(self, other: "Evaluation") -> Self:
        """Returns the result of both batches together. `a + b` and `sum(results)` do the same."""
        if self.weight.ndim:  # The results of `pmap`, which are the same on each device.
            return jax.vmap(type(self).merge)(self, other)
        ours, theirs = ((x.loss, x.weight, x.aux, x.terms) for x in (self, other))
        if self.kinds != other.kinds or not trees.same_structure(ours, theirs):
            raise ValueError(
                "These results have different aux or terms. Merge those of one eval step."
            )
        leaves = map(jax.tree.leaves, (self._weights(), other._weights(), self.kinds, ours, theirs))
        parts = zip(*leaves, self.remainders, other.remainders)
        values, remainders = zip(*(_merge(*part) for part in parts))
        loss, weight, aux, terms = trees.unflatten_like(ours, values)
        loss = reductions.sum_of(terms) if terms else loss
        reason = reasons.first(self.reason, other.reason)
        return type(self)(loss, weight, aux, terms, remainders, self.kinds, reason)

    def _weights(self) -> Tree:
        """Returns the weight behind each leaf of `(loss, weight, aux, terms)`, in order."""
        terms = {name: (x.weight, x.weight) for name, x in (self.terms or {}).items()}
        return jax.tree.map(lambda _: self.weight, (self.loss, self.weight, self.aux)), terms

    def __add__(self, other: "Evaluation") -> Self:
        """Returns `self.merge(other)`."""
        return self.merge(other) if isinstance(other, Evaluation) else NotImplemented

    def __radd__(self, other: int) -> Self:
        """Returns this result for `0 + self`, so that Python's `sum` works."""
        return self if other == 0 else NotImplemented


def _merge(
    a_weight: jax.Array,
    b_weight: jax.Array,
    kind: str,
    a: jax.Array,
    b: jax.Array,
    a_rest: jax.Array | None,
    b_rest: jax.Array | None,
) -> tuple[jax.Array, jax.Array | None]:
    """Merges the leaves `a` and `b` of two results, by the reduction `kind`.

    Each comes with its batch's weight, and with the rounding error that it has lost so far, or
    `None`. The merged leaf and its rounding error are returned.
    """
    if kind == "concat" and a.ndim == b.ndim:  # Zeros pad the narrower, as they do for buckets.
        size = [max(pair) for pair in zip(a.shape[1:], b.shape[1:])]
        pads = ([(0, 0), *((0, n - m) for n, m in zip(size, x.shape[1:]))] for x in (a, b))
        return jnp.concatenate([*map(jnp.pad, (a, b), pads)]), None
    if a.shape != b.shape:
        raise ValueError(
            f"A value of aux has the shapes {a.shape} and {b.shape} in these results, so it has no "
            f"{kind!r}. Reduce it over the positions in your loss, or use 'concat' for it."
        )
    if kind in ("max", "min"):
        return (jnp.maximum if kind == "max" else jnp.minimum)(a, b), None
    if a_rest is None or b_rest is None:
        return a + b, None
    if kind == "sum":
        return _add(a, b, a_rest + b_rest)
    share = b_weight / (a_weight + b_weight)
    merged = _add(a, (b - a) * share, a_rest + (b_rest - a_rest) * share)
    # The mean of a batch without weight is NaN, and takes no part.
    return optax.tree.where(
        a_weight != 0, optax.tree.where(b_weight != 0, merged, (a, a_rest)), (b, b_rest)
    )


def _add(a: jax.Array, b: jax.Array, rest: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns `a + b + rest`, and the rounding error of that sum. This is compensated summation."""
    total = a + b
    from_b = total - a
    rest = jnp.where(jnp.isfinite(total), (a - (total - from_b)) + (b - from_b) + rest, 0)
    return total + rest, rest - ((total + rest) - total)
