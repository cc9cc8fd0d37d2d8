"""The gate: what runs an inner optimizer on some calls, and leaves everything alone on the rest."""

import abc
from collections.abc import Callable
from typing import Any

import jax

from optax_accum import _nesting, _trees
from optax_accum._checks import is_traced
from optax_accum._control import conform, run_if, zeros
from optax_accum._states import AccumulateState
from optax_accum._trees import Tree

# (gradients, state, params) -> (the updates or the new parameters, state)
Step = Callable[[Tree, Tree, Tree], tuple[Tree, Tree]]


class Wrapper(abc.ABC):
    """One of our transformations. Besides making updates, it can apply them behind its gate."""

    def update(
        self, updates: Tree, state: Any, params: Tree = None, **extra_args: Any
    ) -> tuple[Tree, Any]:
        grads = self.complete(_trees.as_gradients(updates), state, params)
        return self.run(grads, state, params, extra_args, apply=False)

    def complete(self, grads: Tree, state: Any, params: Tree) -> Tree:
        """`grads` with zeros for the integer parameters that `state` has a buffer for."""
        for window in _nesting.outermost(state, AccumulateState):
            grads = _trees.with_zeros(grads, window.gradient_shapes(), params)
        return grads

    @abc.abstractmethod
    def run(
        self, grads: Tree, state: Any, params: Tree, extra_args: dict[str, Any], apply: bool
    ) -> tuple[Tree, Any]:
        """Returns the updates, or with `apply` the new parameters, and the new state."""


def wrapper_of(update: Any) -> Wrapper | None:
    """The wrapper whose `update` this is, if it is one of ours."""
    wrapper = getattr(update, "__self__", None)
    return wrapper if isinstance(wrapper, Wrapper) else None


def step_if(
    condition: jax.Array, step: Step, grads: Tree, state: Tree, params: Tree, apply: bool
) -> tuple[Tree, Tree, Tree]:
    """Runs `step` if `condition` holds, in place.

    Returns:
        What `step` gave, or else zeros for updates and the same parameters; the gradients' buffer,
        which is intact if `condition` was false and is otherwise meaningless; and the state, with
        the dtypes that it had.
    """

    def conforming(grads: Tree, state: Tree, moving: Tree) -> tuple[Tree, Tree]:
        result, new_state = step(grads, state, moving if apply else params)
        result = jax.tree.map(conform, result, moving) if apply else result
        return result, jax.tree.map(conform, new_state, state)

    if not is_traced(condition) and condition:
        result, state = conforming(grads, state, params)
        return result, grads, state

    traced = jax.jit(conforming)  # Its cache lets one trace serve both `eval_shape` and the gate.
    types = traced.eval_shape(grads, state, params if apply else None)
    state = jax.tree.map(conform, state, types[1])
    if apply:
        params = jax.tree.map(conform, params, types[0])
        _, (params, state) = run_if(condition, lambda c: traced(grads, c[1], c[0]), (params, state))
        return params, grads, state
    if _same_types(types[0], grads):
        # The updates overwrite the gradients, and the zeros fuse into `optax.apply_updates`.
        condition, (grads, state) = run_if(condition, lambda c: traced(*c, None), (grads, state))
        return _trees.keep_if(condition, grads), grads, state
    # Updates of another type, such as lookahead's, need a buffer of their own.
    _, (updates, state) = run_if(
        condition, lambda c: traced(grads, c[1], None), (zeros(types[0]), state)
    )
    return updates, grads, state


def _same_types(a: Tree, b: Tree) -> bool:
    def types(tree: Tree) -> list[tuple[Any, ...]]:
        avals = map(jax.typeof, jax.tree.leaves(tree))
        return [(t.shape, t.dtype, t.sharding.spec, t.manual_axis_type) for t in avals]

    return _trees.same_structure(a, b) and types(a) == types(b)
