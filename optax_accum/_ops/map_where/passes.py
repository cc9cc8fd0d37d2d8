"""The forward and the backward pass over the chunks. Neither keeps anything of a chunk.

The backward pass computes each chunk again. But the gradient of one total is known up to a factor,
so the forward pass makes it at once, which saves a head one of four matrix multiplications.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from optax_accum._devices.array_types import match_type
from optax_accum._jaxpr import arithmetic
from optax_accum._jaxpr.backward import RESIDUALS, Backward
from optax_accum._jaxpr.traced import Traced
from optax_accum._ops.map_where.blocks import Selection
from optax_accum._util import trees
from optax_accum._util.trees import Tree

Mask: TypeAlias = Callable[[jax.Array], jax.Array]
# Of the shared arrays and of the entries, those that are differentiated, by their numbers.
Differentiated: TypeAlias = tuple[dict[int, Any], dict[int, Any]]


@dataclasses.dataclass(frozen=True)
class Passes:
    """`map_where` with its custom derivative.

    Attributes:
        traced: The user's function of `(shared, chunk)`, where `shared` is what it closes over.
        adds_up: Whether the results are summed over the entries.
    """

    traced: Traced
    adds_up: bool

    def __call__(self, selection: Selection, shared: list[Any], entries: list[Any]) -> list[Any]:
        """Returns the leaves of the result for `[blocks, entries, ...]` arrays, with a VJP."""
        mapped = jax.custom_vjp(lambda *given: self._values(*given))
        mapped.defvjp(self._forward, self._backward, symbolic_zeros=True)
        return mapped(selection, shared, entries)

    def _values(self, selection: Selection, shared: list[Any], entries: list[Any]) -> list[Any]:
        """Runs the function on all chunks. Returns each result for all entries, or its total."""

        def visit(mask: Mask, chunk: list[Any]) -> Tree:
            results = self._on_chunk(mask, shared, chunk)
            return ([], results) if self.adds_up else (results, [])

        values, totals = selection.loop(visit, entries)
        return values + totals

    def _on_chunk(self, mask: Mask, shared: Sequence[Any], chunk: Sequence[Any]) -> list[Any]:
        """Returns the function's results for one chunk, or their totals without its padding.

        `mask(x)` puts zeros in the padding of a result.
        """
        results = [*map(jnp.asarray, jax.tree.leaves(self.traced(shared, chunk)))]
        return [trees.widen(mask(x)).sum(0) for x in results] if self.adds_up else results

    def _forward(self, *primals: Tree) -> tuple[list[Any], Tree]:
        """The forward rule: returns the results, and what the backward rule needs.

        That is the arguments, which of them are differentiated, and for a single total its
        gradients.
        """
        given = selection, shared, entries = jax.tree.map(lambda x: x.value, primals)
        differentiated = tuple(
            {i: () for i, x in enumerate(part) if x.perturbed} for part in primals[1:]
        )
        types = jax.tree.leaves(self.traced.result_types)
        floats = [i for i, x in enumerate(types) if jnp.issubdtype(x.dtype, jnp.inexact)]
        is_one_total = self.adds_up and [types[i].ndim for i in floats] == [1]
        if not (is_one_total and arithmetic.has_scalable_gradient(self.traced)):
            return self._values(*given), (given, differentiated, None)

        def visit(mask: Mask, chunk: list[Any]) -> Tree:
            seeds = {floats[0]: 1.0}
            results, grads = self._gradients(mask, shared, chunk, differentiated, seeds)
            shared_grads, entry_grads = grads
            return entry_grads, (results, shared_grads)

        entry_grads, (totals, shared_grads) = selection.loop(visit, entries)
        return totals, (given, differentiated, (shared_grads, entry_grads))

    def _backward(self, saved: Tree, cotangents: list[Any]) -> Tree:
        """The backward rule: returns the cotangents of the three arguments.

        It scales the gradients that the forward rule has made, or else runs each chunk again.
        """
        (selection, shared, entries), differentiated, unit_grads = saved
        seeds = {i: x for i, x in enumerate(cotangents) if not isinstance(x, SymbolicZero)}

        def visit(mask: Mask, chunk: list[Any]) -> Tree:
            # The cotangents of values for each entry come in chunks too, after the arrays.
            arrays, chunk_cotangents = chunk[: len(entries)], chunk[len(entries) :]
            chunk_seeds = seeds | dict(zip(seeds, map(mask, chunk_cotangents)))
            _, grads = self._gradients(mask, shared, arrays, differentiated, chunk_seeds)
            shared_grads, entry_grads = grads
            return entry_grads, shared_grads

        def scaled(x: jax.Array, is_used: jax.Array) -> jax.Array:
            (factor,) = seeds.values()
            x = trees.widen(x)
            is_used = jnp.expand_dims(is_used, range(is_used.ndim, x.ndim))
            return x * trees.zeros_unless(is_used, factor.astype(x.dtype))  # It may be 1 / 0.

        def as_cotangents(grads: dict[int, Any], primals: list[Any]) -> list[Any]:
            return [match_type(grads[i], x) if i in grads else None for i, x in enumerate(primals)]

        if not seeds:
            shared_grads, entry_grads = {}, {}
        elif unit_grads is None:
            per_entry = [] if self.adds_up else list(seeds.values())
            entry_grads, shared_grads = selection.loop(visit, entries + per_entry)
        else:
            shared_grads, entry_grads = unit_grads
            shared_grads = {i: scaled(x, selection.where.any()) for i, x in shared_grads.items()}
            entry_grads = {i: scaled(x, selection.where) for i, x in entry_grads.items()}
        return None, as_cotangents(shared_grads, shared), as_cotangents(entry_grads, entries)

    def _gradients(
        self,
        mask: Mask,
        shared: list[Any],
        chunk: list[Any],
        differentiated: Any,
        seeds: dict[int, Any],
    ) -> tuple[list[Any], Differentiated]:
        """Returns one chunk's results, and its gradients for `shared` and `chunk`.

        `differentiated` has the indices of the arrays that need one, and `seeds` the cotangents by
        the index of their result. A gradient that is sure to be zero is left out.
        """

        def forward(values: Differentiated) -> tuple[dict[int, Any], list[Any]]:
            given = [
                [new.get(i, x) for i, x in enumerate(old)]
                for old, new in zip((shared, chunk), values)
            ]
            results = self._on_chunk(mask, *given)
            return {i: results[i] for i in seeds}, results

        start = tuple(
            {i: part[i] for i in indices} for part, indices in zip((shared, chunk), differentiated)
        )
        values, pullback, results = jax.vjp(forward, start, has_aux=True)
        backward = Backward.from_vjp(pullback, values)
        grads = backward(jax.tree.map(match_type, seeds, values))
        shared_grads, chunk_grads = (
            {i: x for i, x in part.items() if is_needed[i]}
            for part, is_needed in zip(grads, _needed(backward))
        )
        return results, (shared_grads, chunk_grads)


def _needed(backward: Backward) -> Tree:
    """Returns for each gradient of `backward` whether it may be other than zero.

    It raises `ValueError` if one depends on the residuals alone, as Flax's FP8 state does.
    """
    dependencies = backward.dependencies()
    if RESIDUALS in jax.tree.leaves(dependencies):
        raise ValueError(
            "The function of `map_where` has a layer that returns its state as a gradient, as "
            "Flax's FP8 layers do. That cannot be added up over chunks. Use a plain layer here."
        )
    return jax.tree.map(bool, dependencies)
