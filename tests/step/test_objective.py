import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    assert_close,
    data_parallel,
    make_batch,
    make_mesh,
    place,
    sweep,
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
def test_a_loss_or_keyword_that_would_be_misread_raises(loss_fn, keywords, message):
    tx = oa.accumulate(SGD, 2)
    with pytest.raises((TypeError, ValueError), match=message):
        oa.make_step(loss_fn, tx)(0.0, tx.init(0.0), jnp.ones(4), **keywords)


def test_a_loss_that_is_reduced_over_devices_twice_or_never_raises():
    def trace(axis_name, reduce):
        tx = oa.accumulate(SGD, 2, axis_name=axis_name)
        step = oa.make_step(lambda p, x: (reduce((p * x).mean()), len(x)), tx)
        data_parallel(step, make_mesh((2,)))(0.0, tx.init(0.0), jnp.ones(4))

    with pytest.raises(ValueError, match="already reduced"):
        trace("data", lambda loss: jax.lax.pmean(loss, "data"))
    with pytest.raises(ValueError, match="as axis_name"):
        trace(None, lambda loss: loss)


def test_keywords_reach_the_optimizer_and_a_loss_that_might_want_them_raises():
    def update(grads, state, params=None, *, value, beta):
        return value * beta, state

    tx = oa.accumulate(optax.GradientTransformationExtraArgs(optax.init_empty_state, update), 2)
    args = 0.0, tx.init(0.0), jnp.array([2.0, 6.0])
    assert jax.jit(oa.make_step(lambda p, x: (p + x[0], 1), tx))(*args, beta=0.5)[0] == 2
    with pytest.raises(TypeError, match="beta would go to the optimizer"):
        jax.eval_shape(oa.make_step(lambda p, x, **keywords: (p + x[0], 1), tx), *args, beta=0.5)


def lora_loss(params, batch, base, factor):
    weight = base.astype(params["a"].dtype) / 8 + params["a"] @ params["b"]
    out = jnp.tanh(batch["x"].astype(weight.dtype) @ weight).astype(jnp.float32)
    return factor * ((out - batch["y"]) ** 2).mean(-1).mean(where=batch["mask"]), batch[
        "mask"
    ].sum()


LORA = itertools.product(
    ["one device", "fsdp"], ["float32", "float16"], ["bfloat16", "int8", "float8_e4m3fn"]
)
QUICK = [("one device", "float32", "int8"), ("fsdp", "float16", "float8_e4m3fn")]


@pytest.mark.parametrize(("devices", "compute", "dtype"), sweep(LORA, QUICK))
def test_a_frozen_base_is_passed_on_as_it_is(devices, compute, dtype):
    def loss_fn(params, batch, base, factor):
        assert (base.dtype.name, base.shape, params["a"].dtype.name) == (dtype, (8, 4), compute)
        return lora_loss(params, batch, base, factor)

    rng, batch = np.random.default_rng(0), make_batch(16)
    params = {
        "a": np.float32(0.3 * rng.normal(size=(8, 4))),
        "b": np.float32(0.3 * rng.normal(size=(4, 4))),
    }
    base = rng.integers(-4, 5, (8, 4)).astype(jnp.dtype(dtype))
    expected, _ = jax.jit(jax.grad(lora_loss, has_aux=True))(params, batch, base, 0.5)
    scaler = oa.dynamic_loss_scale(
        optax.identity(), oa.LossScaleConfig(256.0), compute_dtype=compute
    )
    tx, start = oa.accumulate(scaler, 2), params
    if devices == "fsdp":
        params, batch, base = place((params, batch, base), make_mesh((4,)), "data")
    result = jax.jit(oa.make_step(loss_fn, tx, max_replays=1))(
        params, tx.init(params), batch, base, 0.5
    )[0]
    assert_close(
        jax.tree.map(np.subtract, result, start), expected, 1e-5 if compute == "float32" else 5e-3
    )
