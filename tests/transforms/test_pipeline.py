"""Our wrappers, joined into one pipeline, with a user's own wrapper at any place among them."""

import functools

import chex
import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import INF

import optax_accum as oa

ACCUMULATE = functools.partial(oa.accumulate, accumulation_steps=2)
SCALE = functools.partial(oa.dynamic_loss_scale, config=oa.LossScaleConfig(8.0))
ORDERS = {
    "inside": [functools.partial(ACCUMULATE, drop_nonfinite=True), SCALE],
    "around": [SCALE, ACCUMULATE],
}


def watched(tx):
    """Requires the state that `tx.init` made, and no keyword but the documented ones."""

    def update(grads, state, params, **keywords):
        assert jax.tree.structure(state) == jax.tree.structure(tx.init(params))
        assert set(keywords) <= {"weight", "value", "flush", "optax_accum"}
        return tx.update(grads, state, params, **keywords)

    return optax.GradientTransformationExtraArgs(tx.init, update)


def run(wrappers):
    tx, params = optax.sgd(0.5, momentum=0.5), jnp.ones(())
    for wrap in reversed(wrappers):
        tx = wrap(tx)
    state, actual = tx.init(params), []
    apply = jax.jit(functools.partial(oa.apply_gradients, tx))
    calls = [(8.0, False), (24.0, False), (INF, False), (16.0, True), (INF, True), (4.0, False)]
    for grad, flush in calls:
        params, state = apply(grad, state, params, weight=2, value=1.0, flush=flush)
        actual.append((params, oa.metrics(state).flat()))
    updates, state = oa.flush(tx, state, params)
    return actual, updates, oa.metrics(state).flat()


@functools.cache
def unwatched(order):
    return run([*ORDERS[order], oa.skip_spikes, oa.track_norms])


@pytest.mark.parametrize("place", range(5))
@pytest.mark.parametrize("order", ORDERS)
def test_a_users_wrapper_sees_only_documented_states_and_changes_nothing(order, place):
    wrappers = [*ORDERS[order], oa.skip_spikes, oa.track_norms]
    wrappers.insert(place, watched)
    chex.assert_trees_all_close(run(wrappers), unwatched(order))


def test_a_decorated_update_is_called():
    inner = oa.skip_spikes(optax.identity())

    @functools.wraps(inner.update)
    def doubled(grads, *args, **keywords):
        return inner.update(2 * grads, *args, **keywords)

    tx = oa.accumulate(inner._replace(update=doubled), 1)
    assert tx.update(3.0, tx.init(0.0), weight=1)[0] == 6
