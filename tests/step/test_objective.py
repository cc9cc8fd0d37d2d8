import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import (
    data_parallel,
    make_mesh,
)

import optax_accum as oa

SGD = optax.sgd(1.0)


def test_each_microbatch_and_device_gets_a_key_of_its_own():
    def loss_fn(param, rows, key):
        return param, 1, jax.nn.one_hot(rows[0], 12) * jax.random.uniform(key)

    tx = oa.accumulate(SGD, 3, axis_name="data")
    step = oa.make_step(loss_fn, tx, has_aux=True, aux_reduction="sum")
    keyed = data_parallel(lambda *args: step(*args, key=jax.random.key(0)), make_mesh((4,)))
    draws = keyed(0.0, tx.init(0.0), jnp.arange(12))[2].aux
    assert len(set(draws.tolist()) - {0}) == 12


@pytest.mark.parametrize(
    ("loss_fn", "keywords", "message"),
    [
        (lambda p, x: (len(x), p), {}, r"must return \(loss, weight\)"),
        (lambda p, x, rng=None: (p, 1), {"rng": 1}, "does not take rng="),
        (lambda p, x: (p, 1), {"weight": 1}, "does not take weight="),
        (lambda p, x, key: (p, 1), {"key": {"dropout": 1}}, "Pass one key"),
        (lambda p, x, model_state: (p, 1, {"n": 0.5}), {"model_state": {"n": 0}}, "got float"),
        (lambda p, x, model_state: (p, 1, {"m": 0}), {"model_state": {"n": 0}}, r"\['m'\]"),
    ],
)
def test_a_loss_or_keyword_that_would_be_misread_is_refused(loss_fn, keywords, message):
    tx = oa.accumulate(SGD, 2)
    with pytest.raises((TypeError, ValueError), match=message):
        oa.make_step(loss_fn, tx)(0.0, tx.init(0.0), jnp.ones(4), **keywords)


def test_a_loss_that_is_reduced_over_devices_twice_or_never_is_refused():
    def trace(axis_name, reduce):
        tx = oa.accumulate(SGD, 2, axis_name=axis_name)
        step = oa.make_step(lambda p, x: (reduce((p * x).mean()), len(x)), tx)
        data_parallel(step, make_mesh((2,)))(0.0, tx.init(0.0), jnp.ones(4))

    with pytest.raises(ValueError, match="already reduced"):
        trace("data", lambda loss: jax.lax.pmean(loss, "data"))
    with pytest.raises(ValueError, match="as axis_name"):
        trace(None, lambda loss: loss)


def test_keywords_reach_the_optimizer_and_a_loss_that_might_want_them_gets_a_warning():
    def update(grads, state, params=None, *, value, beta):
        return value * beta, state

    tx = oa.accumulate(optax.GradientTransformationExtraArgs(optax.init_empty_state, update), 2)
    args = 0.0, tx.init(0.0), jnp.array([2.0, 6.0])
    assert jax.jit(oa.make_step(lambda p, x: (p + x[0], 1), tx))(*args, beta=0.5)[0] == 2
    with pytest.warns(UserWarning, match="beta goes to the optimizer"):
        jax.eval_shape(oa.make_step(lambda p, x, **keywords: (p + x[0], 1), tx), *args, beta=0.5)
