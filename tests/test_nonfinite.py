"""One rule on every path: a window whose gradient is not finite is skipped, with a NaN loss."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    assert_close,
    data_parallel,
    full_batch,
    make_batch,
    make_mesh,
    make_params,
    mean_loss,
    micro_step,
    place,
    take,
)

import optax_accum as oa

ADAM = optax.adam(0.01)


def fused(tx, **options):
    return tx, jax.jit(oa.make_step(mean_loss, tx, **options))


def on_devices():
    (tx, step), mesh = fused(ADAM, microbatch_size=4, data_axis="data"), make_mesh((2,))
    return tx, lambda *x: step(*place(x, mesh))


def mapped():
    tx = oa.accumulate(ADAM, 1, axis_name="data")
    return tx, data_parallel(oa.make_step(mean_loss, tx, microbatch_size=2), make_mesh((2,)))


def own_loop(tx, applies):
    def applying(params, state, rows):
        (loss, weight), grads = jax.value_and_grad(mean_loss, has_aux=True)(params, rows)
        return oa.apply_gradients(tx, grads, state, params, weight=weight, value=loss)

    one = jax.jit(applying if applies else micro_step(tx))

    def step(params, state, batch):
        for rows in (slice(4), slice(4, 8)):
            params, state = one(params, state, take(batch, rows))
        return params, state, oa.metrics(state)

    return tx, step


PATHS = {
    "plain optimizer": lambda: fused(ADAM, microbatch_size=4),
    "accumulate": lambda: fused(oa.accumulate(ADAM, 2)),
    "data_axis": on_devices,
    "shard_map": mapped,
    "update": lambda: own_loop(oa.accumulate(ADAM, 2), applies=False),
    "apply_gradients": lambda: own_loop(oa.accumulate(ADAM, 2), applies=True),
    "chained": lambda: own_loop(optax.chain(oa.accumulate(optax.identity(), 2), ADAM), True),
}


def with_a_nan(batch):
    batch["x"][5, 0, 0] = np.nan
    return batch


@pytest.mark.parametrize("path", PATHS)
def test_a_run_goes_on_as_if_the_bad_batch_had_not_come(path):
    (tx, step), start = PATHS[path](), make_params()
    good = [make_batch(8, seed) for seed in range(3)]
    params, state, seen = start, tx.init(start), []
    for batch in (*good[:2], with_a_nan(make_batch(8, 9)), good[2]):
        params, state, m = step(params, state, batch)
        seen.append((oa.Outcome(int(m.outcome)).name, bool(np.isnan(m.loss))))
    assert seen == [("APPLIED", False)] * 2 + [("NONFINITE", True), ("APPLIED", False)]
    assert_close(params, full_batch(ADAM, start, good), 1e-4, start=start)


def test_a_finite_loss_with_an_infinite_gradient_is_reported_as_nan():
    tx, params = optax.sgd(1.0), jnp.zeros(())
    step = oa.make_step(lambda p, x: (jnp.sqrt(p * x.sum()), len(x)), tx, microbatch_size=1)
    new, _, m = step(params, tx.init(params), jnp.ones(2))
    assert new == 0 and m.outcome == oa.Outcome.NONFINITE and np.isnan(m.loss)


def test_the_users_own_zero_nans_decides():
    tx, params = optax.chain(optax.zero_nans(), optax.sgd(1.0)), jnp.zeros(2)
    step = oa.make_step(lambda p, x: ((p * x).mean(0).sum(), len(x)), tx, microbatch_size=1)
    new, _, m = jax.jit(step)(params, tx.init(params), jnp.array([[np.nan, 1.0], [1.0, 3.0]]))
    assert new.tolist() == [0, -2] and m.outcome == oa.Outcome.APPLIED


@pytest.mark.parametrize("tx", [ADAM, oa.accumulate(ADAM, 1)])
@pytest.mark.parametrize("bad", [np.nan, -1.0])
def test_one_invalid_weight_rejects_the_whole_batch(tx, bad):
    params, rows = jnp.ones(()), jnp.array([1.0, 2.0, bad, 4.0])
    step = oa.make_step(lambda p, x: (p * 2, x.sum()), tx, microbatch_size=1)
    new, state, m = jax.jit(step)(params, tx.init(params), rows)
    assert new == 1 and np.isnan(m.loss) and m.outcome == oa.Outcome.EMPTY and m.weight == 0
    chex.assert_trees_all_equal(optax.tree.get(state, "mu"), jnp.zeros(()))
