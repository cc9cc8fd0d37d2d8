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


def with_noise_schedule(params, x):
    """The schedule ends at 0, where the gradient of its root is infinite."""
    return (params["w"] * x).mean() + jnp.sqrt(params["schedule"]).sum(), len(x)


SCHEDULED = {"w": jnp.ones(()), "schedule": jnp.array([1.0, 0.0])}
IS_FROZEN = {"w": False, "schedule": True}


def mapping(function):
    return optax.stateless(lambda grads, _: jax.tree.map(function, grads))


TOLERANT = {
    "freeze first": optax.chain(optax.freeze(IS_FROZEN), optax.clip_by_global_norm(1.0), ADAM),
    "freeze last": optax.chain(ADAM, optax.freeze(IS_FROZEN)),
    "set_to_zero": optax.partition({False: ADAM, True: optax.set_to_zero()}, IS_FROZEN),
    "nan_to_num": optax.chain(mapping(lambda x: jnp.nan_to_num(x, posinf=0)), ADAM),
    "nan_to_num last": optax.chain(ADAM, mapping(jnp.nan_to_num)),
    "an overwritten entry": optax.chain(mapping(lambda x: x.at[1].set(0) if x.ndim else x), ADAM),
    "a slice": optax.chain(mapping(lambda x: jnp.pad(x[:1], (0, 1)) if x.ndim else x), ADAM),
    "where": optax.chain(mapping(lambda x: jnp.where(abs(x) < 1e9, x, 0)), ADAM),
}
FROZEN_BEHIND = {
    "scaler": lambda x: oa.accumulate(oa.dynamic_loss_scale(x, compute_dtype="f4"), 2),
    "scaler outside": lambda x: oa.dynamic_loss_scale(oa.accumulate(x, 2), compute_dtype="f4"),
    "skip_spikes": lambda x: oa.accumulate(oa.skip_spikes(oa.track_norms(x)), 2),
    "drop_nonfinite": lambda x: oa.accumulate(x, 2, drop_nonfinite=True),
}
WRAPPERS = FROZEN_BEHIND | {"none": lambda x: x, "accumulate": lambda x: oa.accumulate(x, 2)}
TOLERATED = [(name, wrapper) for name in TOLERANT for wrapper in ("none", "accumulate")]
TOLERATED += [("set_to_zero", wrapper) for wrapper in FROZEN_BEHIND]


@pytest.mark.parametrize(("name", "wrapper"), TOLERATED)
def test_an_infinite_gradient_that_the_optimizer_ignores_stops_no_update(name, wrapper):
    plain, x = TOLERANT[name], jnp.arange(4.0)
    grads = jax.grad(with_noise_schedule, has_aux=True)(SCHEDULED, x)[0]
    expected = optax.apply_updates(SCHEDULED, plain.update(grads, plain.init(SCHEDULED))[0])
    tx = WRAPPERS[wrapper](plain)
    if wrapper != "scaler outside":
        step = jax.jit(oa.make_step(with_noise_schedule, tx, microbatch_size=2))
        assert_close(step(SCHEDULED, tx.init(SCHEDULED), x)[0], expected, 1e-4, start=SCHEDULED)
    one = micro_step(tx, with_noise_schedule)
    for run in (one, jax.jit(one)) if wrapper != "none" else ():
        params, _ = run(*run(SCHEDULED, tx.init(SCHEDULED), x[:2]), x[2:])
        assert_close(params, expected, 1e-4, start=SCHEDULED)


FRAGILE = {
    "a trained leaf beside a frozen one": optax.chain(
        optax.freeze({"w": True, "schedule": False}), ADAM
    ),
    "a norm over the frozen leaf": optax.chain(
        optax.clip_by_global_norm(1.0), ADAM, optax.freeze(IS_FROZEN)
    ),
    "a filter that lets infinity pass": optax.chain(optax.zero_nans(), ADAM),
    "finite updates from a spoilt state": optax.lion(0.1),
    "the same behind a filter": optax.chain(optax.zero_nans(), optax.lion(0.1)),
    "another entry overwritten": optax.chain(
        mapping(lambda x: x.at[0].set(0) if x.ndim else x), ADAM
    ),
    "a delay": optax.GradientTransformation(optax.tree.zeros_like, lambda g, old, _=None: (old, g)),
}


@pytest.mark.parametrize("name", FRAGILE)
def test_an_infinite_gradient_that_would_reach_an_update_is_skipped(name):
    tx = FRAGILE[name]
    step = jax.jit(oa.make_step(with_noise_schedule, tx, microbatch_size=2))
    *new, m = step(SCHEDULED, tx.init(SCHEDULED), jnp.arange(4.0))
    assert m.outcome == oa.Outcome.NONFINITE
    chex.assert_trees_all_equal(new, [SCHEDULED, tx.init(SCHEDULED)])
