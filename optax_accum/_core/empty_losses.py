"""One backward pass for several losses, of which some may be empty.

An empty mean is 0 / 0, and its gradient is NaN even under a cotangent of 0. Once that has been
added to another term's gradient, or sent to another device, no mask can take it out. But a backward
pass is linear: a value that comes from empty losses alone should be zero. So we run the pass as JAX
has traced it, and mask each such value just before it meets another. The forward pass, and so
every value that the user computes, is left alone.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from optax_accum._core import collectives, jaxprs, trees
from optax_accum._core.backward import Backward
from optax_accum._core.devices import Axes
from optax_accum._core.jaxprs import Labels
from optax_accum._core.trees import Tree

# The label of what holds a part of another device's loss. The others are the losses' numbers.
_REMOTE = "remote"


def backward_without(
    empty: Tree,
    backward: Backward,
    cotangents: Tree,
    axes: Axes = (),
    only_nans: bool = False,
) -> Tree:
    """`backward(cotangents)` with nothing from the losses that are `empty`.

    Args:
        empty: A flag for each of the `cotangents`.
        backward: The pass.
        cotangents: Its argument.
        axes: The devices that the pass crosses. Without any, the caller must itself drop the
            gradient if every loss is empty.
        only_nans: Whether the flags are only suspicions, so that finite values must be kept.
    """
    run = _Pass(jax.tree.leaves(empty), axes, only_nans)
    labels = [frozenset([index]) for index in range(len(run.empty))]
    left_to_caller = frozenset() if axes or only_nans else jaxprs.union(labels)
    arguments = [*backward.residuals, *jax.tree.leaves(cotangents)]
    results = run.function(backward.jaxpr, arguments, backward.labelled(labels))
    return backward.structure.unflatten(run.mask(x, own, left_to_caller) for x, own in results)


@dataclasses.dataclass(frozen=True)
class _Pass:
    empty: list[jax.Array]
    axes: Axes
    only_nans: bool

    def rule(self, equation: Any, operands: list[Labels]) -> Labels:
        labels = jaxprs.union(operands)
        return labels | {_REMOTE} if labels and self._crosses(equation) else labels

    def mask(self, x: Any, own: Labels, joined: Labels) -> Any:
        """`x`, which comes from the losses `own`, made fit to join those that are `joined`."""
        if not own or own == joined or _REMOTE in own or not trees.is_inexact(x):
            return x
        empty = jnp.array([flag for index, flag in enumerate(self.empty) if index in own], bool)
        drop = empty.all() & jnp.isnan(x) if self.only_nans else empty.all()
        return jnp.where(drop, jnp.full_like(x, -0.0), x)

    def function(self, closed: Any, arguments: Any, labels: Any) -> list[tuple[Any, Labels]]:
        known = dict(zip(getattr(closed, "jaxpr", closed).invars, labels))

        def read(atoms: Any) -> list[Labels]:
            return [
                frozenset() if jaxprs.is_literal(x) else known.get(x, frozenset()) for x in atoms
            ]

        def step(equation: Any, operands: list[Any]) -> list[Any]:
            found = list(self._equation(equation, operands, read(equation.invars)))
            known.update(zip(equation.outvars, (own for _, own in found)))
            return [x for x, _ in found]

        results = jaxprs.interpret(closed, arguments, step)
        return list(zip(results, read(getattr(closed, "jaxpr", closed).outvars)))

    def _equation(self, equation: Any, operands: Any, labels: list[Labels]) -> Any:
        name, joined = equation.primitive.name, self.rule(equation, labels)
        if all(own in (joined, frozenset()) or _REMOTE in own for own in labels):
            pass  # Nothing meets here that could be empty by itself.
        elif name in ("jit", "closed_call"):
            return self.function(self._inner(equation)[0], operands, labels)
        elif name == "remat2":  # As JAX does, lest the compiler reuse the first forward pass.
            kept = equation.params["prevent_cse"]
            operands = lax.optimization_barrier(operands) if kept else operands
            return self.function(self._inner(equation)[0], operands, labels)
        elif name in ("cond", "scan"):
            results = jaxprs.propagate_through(equation, labels, self.rule)
            run = self._branches if name == "cond" else self._scan
            return zip(run(equation, operands, labels, results), results)
        masked = map(functools.partial(self.mask, joined=joined), operands, labels)
        return [(x, joined) for x in jaxprs.bind(equation, list(masked))]

    def _branches(self, equation: Any, operands: Any, labels: Any, results: Any) -> list[Any]:
        def branch(closed: Any) -> list[Any]:
            return self._joining(self.function(closed, operands[1:], labels[1:]), results)

        return lax.switch(
            operands[0], [functools.partial(branch, x) for x in self._inner(equation)]
        )

    def _scan(self, equation: Any, operands: Any, labels: Any, results: Any) -> list[Any]:
        where, params = jaxprs.Scan.of(equation), equation.params
        inputs = labels[where.constants] + results[: where.carried] + labels[where.sliced]

        def body(carry: list[Any], sliced: list[Any]) -> tuple[list[Any], list[Any]]:
            arguments = operands[where.constants] + carry + sliced
            found = self._joining(self.function(params["jaxpr"], arguments, inputs), results)
            return found[: where.carried], found[where.carried :]

        start = self._joining(zip(operands[where.carry], labels[where.carry]), results)
        options = {name: params[name] for name in ("length", "reverse", "unroll")}
        carry, stacked = lax.scan(body, start, operands[where.sliced], **options)
        return carry + stacked

    def _joining(self, found: Any, results: list[Labels]) -> list[Any]:
        return [self.mask(x, own, joined) for (x, own), joined in zip(found, results)]

    def _inner(self, equation: Any) -> tuple[Any, ...]:
        params = equation.params
        return params.get("branches") or (params.get("jaxpr") or params["call_jaxpr"],)

    def _crosses(self, equation: Any) -> bool:
        inner = (x for jaxpr in jaxprs.inner_functions(equation) for x in jaxprs.equations(jaxpr))
        return bool(self.axes) and any(
            collectives.communicates(x, self.axes) for x in (equation, *inner)
        )
