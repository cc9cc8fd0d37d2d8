"""Samples have the gradient G plus noise of variance 4 in each of 50 elements, and |G|^2 is 2."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import INF, feed

import optax_accum as oa

ANALYTIC = 50 * 4 / 2


def estimate(tx, key, summed=False, calls=2400):
    def call(state, key):
        keys = jax.random.split(key, 3)
        weight = jax.random.choice(keys[0], jnp.array([0, 1, 2, 7, 300]))
        grad = 0.2 + 2 * jax.random.normal(keys[1], (50,)) / jnp.sqrt(weight)
        grad = jnp.where(jax.random.uniform(keys[2]) < 0.01, INF, grad) * (weight if summed else 1)
        _, state = tx.update(oa.scale_loss(grad, state), state, weight=weight)
        return state, oa.metrics(state).precision.loss_scale

    state, scales = jax.lax.scan(call, tx.init(jnp.zeros(50)), jax.random.split(key, calls))
    return oa.metrics(state).noise_scale, scales


def tracking(steps, **options):
    scaler = oa.dynamic_loss_scale(optax.identity(), oa.LossScaleConfig(growth_interval=7))
    return oa.accumulate(scaler, steps, track_noise=True, **options)


@pytest.mark.parametrize("options", [{}, {"reduction": "sum"}, {"drop_nonfinite": True}], ids=str)
def test_the_estimate_is_within_15_percent_with_unequal_weights_and_a_moving_scale(options):
    keys = jax.random.split(jax.random.key(0), 5)
    actual, scales = jax.vmap(
        lambda k: estimate(tracking(6, **options), k, "reduction" in options)
    )(keys)
    assert len(np.unique(scales)) > 4
    np.testing.assert_allclose(actual, ANALYTIC, rtol=0.15)


def test_each_device_is_a_sample():
    keys = jax.random.split(jax.random.key(0), 6)
    run = jax.vmap(
        lambda k: estimate(tracking(1, axis_name="data"), k, calls=400), axis_name="data"
    )
    np.testing.assert_allclose(run(keys)[0], ANALYTIC, rtol=0.15)


@pytest.mark.parametrize("decay", [0.25, 0.75])
def test_windows_are_averaged_with_the_decay(decay):
    """By hand, the first window has a noise of 2 and a signal of 3, and the second 8 and 32."""
    tx = oa.accumulate(optax.identity(), 2, track_noise=True, noise_decay=decay)
    m = oa.metrics(feed(tx, [(1, 1), (3, 1), (4, 1), (8, 1)])[1][-1])
    assert m.noise_scale == pytest.approx((2 * decay + 8) / (3 * decay + 32))


def test_one_sample_gives_no_estimate():
    assert np.isnan(oa.metrics(feed(tracking(2), [(1, 5), (2, 0)])[1][-1]).noise_scale)


def test_it_costs_no_pass_over_the_gradient_when_off():
    def squares(**options):
        tx, grad = oa.accumulate(optax.identity(), 2, **options), jnp.ones(50)
        jaxpr = str(jax.make_jaxpr(tx.update)(grad, tx.init(grad), weight=1))
        return jaxpr.count("reduce_sum[axes=(0,)")

    assert squares() == 1 < squares(track_noise=True)  # That one looks for a NaN, once a window.
