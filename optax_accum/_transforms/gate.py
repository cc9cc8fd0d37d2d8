"""The gate: what runs an inner optimizer on some calls, and leaves everything alone on the rest."""

from collections.abc import Callable

import jax

from optax_accum._devices.array_types import match_type, zeros_of_type
from optax_accum._jaxpr.conditional import run_if
from optax_accum._transforms.call import Call
from optax_accum._util import trees
from optax_accum._util.checks import is_traced
from optax_accum._util.trees import Tree

# (call, state) -> (the call's result, state)
Step = Callable[[Call, Tree], tuple[Tree, Tree]]


def step_if(condition: jax.Array, step: Step, call: Call, state: Tree) -> tuple[Tree, Tree, Tree]:
    """Runs `step` if `condition` holds, in place.

    Returns:
        What `step` gave, or else zeros for updates and the same parameters; the gradients' buffer,
        which is intact if `condition` was false and is otherwise meaningless; and the state, with
        the dtypes that it had.
    """
    grads, params = call.buffer, call.params

    def conforming(grads: Tree, state: Tree, moving: Tree) -> tuple[Tree, Tree]:
        given = call.with_buffer(grads)._replace(params=moving if call.applies else call.params)
        result, new_state = step(given, state)
        result = jax.tree.map(match_type, result, moving) if call.applies else result
        return result, jax.tree.map(match_type, new_state, state)

    if not is_traced(condition) and condition:
        result, state = conforming(grads, state, params)
        return result, grads, state

    traced = jax.jit(conforming)  # Its cache lets one trace serve both `eval_shape` and the gate.
    types = traced.eval_shape(grads, state, params if call.applies else None)
    state = jax.tree.map(match_type, state, types[1])
    if call.applies:
        params = jax.tree.map(match_type, params, types[0])
        _, (params, state) = run_if(condition, lambda c: traced(grads, c[1], c[0]), (params, state))
        return params, grads, state
    if trees.same_structure(types[0], grads):
        # Each update overwrites a gradient of its type. The zeros fuse into `optax.apply_updates`.
        def overwritten(tree: Tree, others: Tree) -> Tree:
            return jax.tree.map(lambda fits, x, y: x if fits else y, fitting, tree, others)

        fitting = jax.tree.map(_same_type, types[0], grads)
        condition, (updates, state) = run_if(
            condition,
            lambda c: traced(overwritten(c[0], grads), c[1], None),
            (overwritten(grads, zeros_of_type(types[0])), state),
        )
        masked = updates if call.is_masked_later else trees.zeros_unless(condition, updates)
        return masked, overwritten(updates, grads), state
    # Updates of another structure, such as lookahead's, need a buffer of their own.
    _, (updates, state) = run_if(
        condition, lambda c: traced(grads, c[1], None), (zeros_of_type(types[0]), state)
    )
    return updates, grads, state


def _same_type(a: object, b: object) -> bool:
    x, y = (
        (t.shape, t.dtype, t.sharding.spec, t.manual_axis_type) for t in map(jax.typeof, (a, b))
    )
    return x == y
