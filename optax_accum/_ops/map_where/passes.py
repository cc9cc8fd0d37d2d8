"""The forward and the backward pass over the chunks. Neither keeps anything of a chunk.

The backward pass computes each chunk again. But the gradient of one total is known up to a factor,
so the forward pass makes it at once, which saves a head one of its four products.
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
Moving: TypeAlias = tuple[dict[int, Any], dict[int, Any]]


@dataclasses.dataclass(frozen=True)
class Passes:
    traced: Traced
    adds_up: bool

    def __call__(self, selection: Selection, shared: list[Any], entries: list[Any]) -> list[Any]:
        mapped = jax.custom_vjp(lambda *given: self._values(*given))
        mapped.defvjp(self._forward, self._backward, symbolic_zeros=True)
        return mapped(selection, shared, entries)

    def _values(self, selection: Selection, shared: list[Any], entries: list[Any]) -> list[Any]:
        def visit(mask: Mask, chunk: list[Any]) -> Tree:
            found = self._on_chunk(mask, shared, chunk)
            return ([], found) if self.adds_up else (found, [])

        values, totals = selection.loop(visit, entries)
        return values + totals

    def _on_chunk(self, mask: Mask, shared: Sequence[Any], chunk: Sequence[Any]) -> list[Any]:
        found = [*map(jnp.asarray, jax.tree.leaves(self.traced(shared, chunk)))]
        return [trees.widen(mask(x)).sum(0) for x in found] if self.adds_up else found

    def _forward(self, *primals: Tree) -> tuple[list[Any], Tree]:
        given = selection, shared, entries = jax.tree.map(lambda x: x.value, primals)
        moving = tuple({i: () for i, x in enumerate(part) if x.perturbed} for part in primals[1:])
        types = jax.tree.leaves(self.traced.result_types)
        floats = [i for i, x in enumerate(types) if jnp.issubdtype(x.dtype, jnp.inexact)]
        is_one_total = self.adds_up and [types[i].ndim for i in floats] == [1]
        if not (is_one_total and arithmetic.has_scalable_gradient(self.traced)):
            return self._values(*given), (given, moving, None)

        def visit(mask: Mask, chunk: list[Any]) -> Tree:
            found, grads = self._gradients(mask, shared, chunk, moving, {floats[0]: 1.0})
            return grads[1], (found, grads[0])

        of_entries, (totals, of_shared) = selection.loop(visit, entries)
        return totals, (given, moving, (of_shared, of_entries))

    def _backward(self, saved: Tree, cotangents: list[Any]) -> Tree:
        (selection, shared, entries), moving, grads = saved
        seeds = {i: x for i, x in enumerate(cotangents) if not isinstance(x, SymbolicZero)}

        def visit(mask: Mask, chunk: list[Any]) -> Tree:
            chunk, own = chunk[: len(entries)], dict(zip(seeds, map(mask, chunk[len(entries) :])))
            return self._gradients(mask, shared, chunk, moving, seeds | own)[1][::-1]

        def scaled(x: jax.Array, is_used: jax.Array) -> jax.Array:
            (factor,), x = seeds.values(), trees.widen(x)
            is_used = jnp.expand_dims(is_used, range(is_used.ndim, x.ndim))
            return x * trees.zeros_unless(is_used, factor.astype(x.dtype))  # It may be 1 / 0.

        if not seeds:
            grads = {}, {}
        elif grads is None:
            per_entry = [] if self.adds_up else [*seeds.values()]
            grads = selection.loop(visit, entries + per_entry)[::-1]
        else:
            of_shared = {i: scaled(x, selection.where.any()) for i, x in grads[0].items()}
            grads = of_shared, {i: scaled(x, selection.where) for i, x in grads[1].items()}
        return None, *(
            [match_type(found[i], x) if i in found else None for i, x in enumerate(part)]
            for part, found in zip((shared, entries), grads)
        )

    def _gradients(
        self, mask: Mask, shared: list[Any], chunk: list[Any], moving: Any, seeds: dict[int, Any]
    ) -> tuple[list[Any], Moving]:
        """A chunk's results, and the gradients for the cotangents `seeds` that are not zero."""

        def forward(values: Moving) -> tuple[dict[int, Any], list[Any]]:
            given = [
                [new.get(i, x) for i, x in enumerate(old)]
                for old, new in zip((shared, chunk), values)
            ]
            found = self._on_chunk(mask, *given)
            return {i: found[i] for i in seeds}, found

        start = tuple({i: part[i] for i in own} for part, own in zip((shared, chunk), moving))
        values, pull, found = jax.vjp(forward, start, has_aux=True)
        backward = Backward.from_vjp(pull, values)
        grads = backward(jax.tree.map(match_type, seeds, values))
        needed = _needed(backward)
        return found, tuple({i: x[i] for i in x if own[i]} for x, own in zip(grads, needed))  # type: ignore[return-value]


def _needed(backward: Backward) -> Tree:
    """For each gradient, whether it may be other than zero, and so needs a sum."""
    dependencies = backward.dependencies()
    if RESIDUALS in jax.tree.leaves(dependencies):
        raise ValueError(
            "The function of `map_where` has a layer that returns its state as a gradient, as "
            "Flax's FP8 layers do. That cannot be added up over chunks. Use a plain layer here."
        )
    return jax.tree.map(bool, dependencies)
