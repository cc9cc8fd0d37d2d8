"""One gradient on its way to the optimizer, with all that the wrappers have learnt about it."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from optax_accum._devices import array_types, collectives
from optax_accum._state.states import LastCall, Outcome
from optax_accum._util import arithmetic, checks
from optax_accum._util.trees import Tree

# The keywords of `update`. Those that we do not know belong to the user's optimizer.
Keywords: TypeAlias = dict[str, Any]
HANDOVER = "optax_accum"
OURS = ("weight", "value", "flush")


class Handover(NamedTuple):
    """What one of our wrappers tells another, when a foreign one stands between them.

    It travels as the keyword `HANDOVER`. The first two fields are those of `Call`. `keywords` are
    those that only our wrappers may read.
    """

    present: jax.Array | bool
    dropped: jax.Array | bool
    keywords: Keywords


class Recipe(NamedTuple):
    """A gradient in float32 that is `compute(stored)`, and so need not be stored itself."""

    grads: Tree
    stored: Tree
    compute: Callable[[Tree], Tree]


class Call(NamedTuple):
    """The arguments of `update`, but for the state.

    Attributes:
        grads: The gradient.
        params: The parameters, if they were given.
        extra_args: The keywords.
        applies: Whether the result is to be the new parameters, and not the updates.
        is_mean: Whether the gradient is a window's mean, which `accumulate` has unscaled.
        dropped: Whether that window went on without a microbatch that overflowed.
        usable: False if this device's gradient is to be taken as zeros.
        present: False if the gradient is not to count as a microbatch, as in a flush.
        guarded: `None`, or the numbers of some leaves of the optimizer's state. The update is then
            skipped unless it and those are finite. It is set when a window leaves NaNs in its
            gradient to the user's optimizer.
        frozen: The paths of the leaves that the optimizer ignores, which need not be finite.
        is_masked_later: Whether the caller replaces the updates of a skip by zeros, which then
            costs no pass of its own.
        recipe: If the gradient is computed from a sum wherever it is read, how. A gate takes in
            the sum, and computes the gradient again inside.
    """

    grads: Tree
    params: Tree
    extra_args: Keywords
    applies: bool = False
    is_mean: bool = False
    dropped: jax.Array | bool = False
    usable: jax.Array | bool = True
    present: jax.Array | bool = True
    guarded: frozenset[int] | None = None
    frozen: frozenset[jax.tree_util.KeyPath] = frozenset()
    is_masked_later: bool = False
    recipe: Recipe | None = None

    @classmethod
    def from_arguments(
        cls, grads: Tree, params: Tree, keywords: Keywords, applies: bool = False
    ) -> "Call":
        """From the arguments of `update`."""
        keywords = dict(keywords)
        present, dropped, ours = keywords.pop(HANDOVER, (True, False, {}))
        checks.check_spelling(keywords, OURS)
        return cls(grads, params, keywords | ours, applies, dropped=dropped, present=present)

    @property
    def _own_recipe(self) -> Recipe | None:
        """It no longer holds once a stage has replaced the gradient."""
        return self.recipe if self.recipe and self.recipe.grads is self.grads else None

    @property
    def buffer(self) -> Tree:
        """The arrays that hold the gradient."""
        return self._own_recipe.stored if self._own_recipe else self.grads

    def with_buffer(self, buffer: Tree) -> "Call":
        recipe = self._own_recipe
        return self.computing(recipe.compute, buffer) if recipe else self._replace(grads=buffer)

    def computing(self, compute: Callable[[Tree], Tree], stored: Tree) -> "Call":
        grads = compute(stored)
        return self._replace(grads=grads, recipe=Recipe(grads, stored, compute))

    def result(self, updates: Tree, outcome: jax.Array) -> Tree:
        finish = arithmetic.apply_updates if self.applies else arithmetic.with_fp8_updates
        return finish(updates, self.grads, self.params, outcome == Outcome.APPLIED)

    def weight(self, dtype: DTypeLike) -> jax.Array:
        """The keyword's value: 1 if there is none, and 0 if it is not valid."""
        given = self.extra_args.get("weight")
        weight = checks.as_weight(1 if given is None else given).astype(dtype)
        return jnp.where(checks.is_valid_weight(weight) & (weight > 0), weight, 0)

    def describe(
        self, outcome: jax.Array, dtype: DTypeLike, axes: array_types.Axes = ()
    ) -> LastCall:
        """The `LastCall` of a wrapper that sees one gradient at a time."""
        weight, value = self.weight(dtype), self.extra_args.get("value")
        loss = 0 if value is None else checks.as_loss(value, dtype)
        own = jnp.where(weight > 0, jnp.stack([loss * weight, weight]), 0)
        loss_sum, weight = collectives.psum(own, axes)
        return LastCall(outcome, loss_sum, jnp.where(value is None, 0, weight), weight)

    def check_no_line_search(self) -> None:
        """Refuses the usual line-search call, whose `grad=` is the raw gradient over again."""
        pairs = zip(jax.tree.leaves(self.extra_args.get("grad")), jax.tree.leaves(self.grads))
        if any(a is b for a, b in pairs):
            raise ValueError(
                "`grad=` is one microbatch's raw gradient, but a line search needs the unscaled "
                "gradient and the `value_fn` of the whole batch. Pass those, or turn the search "
                "off, as in optax.lbfgs(learning_rate, linesearch=None)."
            )
