"""How a `Call` reaches a wrapper of ours that lies behind a foreign one, such as `optax.chain`.

Only the arguments of `update` pass through there, and a new keyword or a new type of state could
break a user's wrapper. But `last_call` is written and never read by `update`, and its weights are
never negative. So their sign bits carry the few facts that are needed, for the length of one call.
"""

from typing import Any

import jax
import jax.numpy as jnp

from optax_accum._core.reader import States
from optax_accum._core.states import AccumulateState, LossScaleState
from optax_accum._core.trees import Tree
from optax_accum._transforms.call import Call


def written(state: Tree, call: Call, on: bool = True) -> Tree:
    """`state` with what `call` has to tell. Unless `on`, it takes back what no wrapper has read."""
    if call.is_mean:
        return States(state).map_scalers(lambda x: _signed(x, on, on & call.dropped))
    if call.present is not True:
        absent = on & jnp.logical_not(call.present)
        return States(state).map_accumulators(lambda x: _signed(x, absent, False))
    return state


def is_absent(state: AccumulateState) -> jax.Array:
    return jnp.signbit(state.last_call.covered_weight)


def is_mean(state: LossScaleState) -> jax.Array:
    return jnp.signbit(state.last_call.covered_weight)


def has_dropped(state: LossScaleState) -> jax.Array:
    return jnp.signbit(state.last_call.loss_weight)


def _signed(state: Any, first: jax.Array | bool, second: jax.Array | bool) -> Any:
    def sign(x: jax.Array, negative: jax.Array | bool) -> jax.Array:
        return jnp.where(negative, -abs(x), abs(x))

    last = state.last_call
    weights = sign(last.covered_weight, first), sign(last.loss_weight, second)
    return state._replace(
        last_call=last._replace(covered_weight=weights[0], loss_weight=weights[1])
    )
