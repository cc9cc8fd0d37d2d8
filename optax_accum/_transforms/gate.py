"""The gate: it runs an optimizer on some calls, and leaves everything alone on the rest.

In effect it is `lax.cond(condition, update, do_nothing)`. But a conditional copies every array that
passes through it, or on a GPU runs both branches. So the gate is a loop of zero or one iterations,
in which each result overwrites an argument of the same type:

| the call returns | which overwrite |
| --- | --- |
| new parameters | the old parameters |
| updates | the gradient |
"""

from collections.abc import Callable
from typing import NamedTuple

import jax

from optax_accum._devices.array_types import match_type, zeros_of_type
from optax_accum._jaxpr.conditional import run_if
from optax_accum._transforms.call import Call
from optax_accum._util import trees
from optax_accum._util.checks import is_traced
from optax_accum._util.trees import Tree


class Gated(NamedTuple):
    """What comes out of the gate.

    Attributes:
        result: The new parameters or the updates. If the gate was shut, the old ones or zeros.
        buffer: The call's buffer. It is intact if the gate was shut, and otherwise meaningless.
        state: The new state, with the dtypes of the old one. If the gate was shut, the old state.
    """

    result: Tree
    buffer: Tree
    state: Tree


def update_if(
    condition: jax.Array,
    update: Callable[[Call, Tree], tuple[Tree, Tree]],
    call: Call,
    state: Tree,
    zeroes_updates: bool = True,
) -> Gated:
    """Runs `update(call, state)`, which returns a result and a new state, if `condition` holds.

    Without `zeroes_updates`, the updates are meaningless if the gate was shut. That saves a pass
    over them, for a caller that is going to mask them anyway.
    """
    buffer, params = call.buffer, call.params

    def update_keeping_types(buffer: Tree, state: Tree, carried_params: Tree) -> tuple[Tree, Tree]:
        given = call._replace(buffer=buffer, params=carried_params if call.applies else call.params)
        result, new_state = update(given, state)
        if call.applies:
            result = jax.tree.map(match_type, result, carried_params)
        return result, jax.tree.map(match_type, new_state, state)

    if not is_traced(condition) and condition:
        result, state = update_keeping_types(buffer, state, params)
        return Gated(result, buffer, state)

    jitted = jax.jit(update_keeping_types)  # Its cache lets one trace serve `eval_shape` too.
    result_types, state_types = jitted.eval_shape(buffer, state, params if call.applies else None)
    state = jax.tree.map(match_type, state, state_types)

    def overwrite_params(carry: Tree) -> Tree:
        old_params, old_state = carry
        return jitted(buffer, old_state, old_params)

    def overwrite_zeros(carry: Tree) -> Tree:
        _, old_state = carry
        return jitted(buffer, old_state, None)

    if call.applies:
        start = jax.tree.map(match_type, params, result_types), state
        _, (params, state) = run_if(condition, overwrite_params, start)
        return Gated(params, buffer, state)
    if not trees.same_structure(result_types, buffer):
        # Updates of another structure, such as lookahead's, need a buffer of their own.
        start = zeros_of_type(result_types), state
        _, (updates, state) = run_if(condition, overwrite_zeros, start)
        return Gated(updates, buffer, state)

    is_shared = jax.tree.map(_same_type, result_types, buffer)

    def where_shared(tree: Tree, others: Tree) -> Tree:
        """Takes a leaf from `tree` if an update overwrites a gradient there, else from `others`."""
        return jax.tree.map(lambda shared, x, y: x if shared else y, is_shared, tree, others)

    def overwrite_gradient(carry: Tree) -> Tree:
        carried_buffer, old_state = carry
        return jitted(where_shared(carried_buffer, buffer), old_state, None)

    start = where_shared(buffer, zeros_of_type(result_types)), state
    condition, (updates, state) = run_if(condition, overwrite_gradient, start)
    # These zeros fuse into `optax.apply_updates`.
    masked = trees.zeros_unless(condition, updates) if zeroes_updates else updates
    return Gated(masked, where_shared(updates, buffer), state)


def _same_type(a: object, b: object) -> bool:
    """Whether two arrays, or types of arrays, have one shape, dtype and placement on devices."""

    def describe(x: object) -> tuple[object, ...]:
        kind = jax.typeof(x)
        return kind.shape, kind.dtype, kind.sharding.spec, kind.manual_axis_type

    return describe(a) == describe(b)
