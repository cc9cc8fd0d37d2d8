import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import assert_close, make_batch, make_params, mean_loss

import optax_accum as oa

SGD = optax.sgd(1.0)
CONFIG = oa.LossScaleConfig(8.0)


@pytest.mark.parametrize(
    ("tx", "scale"),
    [
        (SGD, 1),
        (oa.accumulate(SGD, 2), 1),
        (oa.accumulate(SGD, 2, loss_scale=4.0), 4),
        (oa.accumulate(oa.dynamic_loss_scale(SGD, CONFIG, compute_dtype=jnp.float32), 2), 8),
        (
            oa.dynamic_loss_scale(oa.accumulate(SGD, 2, loss_scale=4), CONFIG, compute_dtype="f4"),
            32,
        ),
    ],
)
def test_the_loss_is_unscaled_and_the_gradients_are_scaled(tx, scale):
    params, batch = make_params(), make_batch(3)
    out, grads = oa.value_and_grad(mean_loss, tx.init(params), has_aux=True)(params, batch=batch)
    expected, plain = jax.value_and_grad(mean_loss, has_aux=True)(params, batch)
    assert_close((out, grads), (expected, optax.tree.scale(scale, plain)))
    assert oa.scale_loss(2.0, tx.init(params)) == 2 * scale


@pytest.mark.parametrize(
    "mask", [{"norm": True, "w": False}, lambda p: {"norm": {"gain": True}, "w": False}]
)
def test_only_floating_parameters_outside_the_mask_are_cast(mask):
    params = {
        "norm": {"gain": jnp.ones(2)},
        "w": {"a": jnp.ones(2), "ids": jnp.arange(2), "f": abs},
    }
    state, seen = oa.dynamic_loss_scale(SGD, CONFIG).init(0.0), []

    def loss(p):
        seen.extend(x.dtype.name for x in (p["norm"]["gain"], p["w"]["a"], p["w"]["ids"]))
        return p["w"]["f"](p["norm"]["gain"] * p["w"]["a"]).sum()

    _, grads = oa.value_and_grad(loss, state, keep_float32=mask)(params)
    assert seen == ["float32", "float16", "int32"]
    assert (grads["w"]["ids"], grads["w"]["f"], grads["w"]["a"].dtype) == (None, None, jnp.float32)
    assert grads["w"]["a"].tolist() == [8, 8]


def test_scaling_saves_a_gradient_that_float16_would_lose():
    def gradient(scale):
        tx = oa.dynamic_loss_scale(optax.identity(), oa.LossScaleConfig(scale))
        _, grad = oa.value_and_grad(lambda p: p.astype(jnp.float32) * 2.0**-30, tx.init(1.0))(1.0)
        return tx.update(grad, tx.init(1.0))[0]

    assert (gradient(1.0), gradient(65536.0)) == (0, 2.0**-30)


def test_a_float16_loss_gets_a_warning():
    with pytest.warns(UserWarning, match="Cast the logits"):
        oa.value_and_grad(jnp.sum, oa.dynamic_loss_scale(SGD).init(jnp.ones(2)))(jnp.ones(2))


def test_misuse_is_named():
    params, batch = make_params(), make_batch(2)
    state = oa.dynamic_loss_scale(SGD).init(params)
    with pytest.raises(TypeError, match="has_aux=False"):
        oa.value_and_grad(mean_loss, state)(params, batch)
    with pytest.raises(ValueError, match="`keep_float32` does not fit"):
        oa.value_and_grad(mean_loss, state, has_aux=True, keep_float32={"x": True})(params, batch)
    with pytest.raises(ValueError, match="must hold booleans"):
        oa.value_and_grad(mean_loss, state, has_aux=True, keep_float32="head")(params, batch)
    with pytest.raises(TypeError, match="is in the state from"):
        oa.scale_loss(1.0, oa.dynamic_loss_scale(SGD))
    with pytest.raises(TypeError, match="the loss is a tuple"):
        oa.scale_loss((1.0, 3), state)
    with pytest.raises(TypeError, match="after adding a wrapper"):
        oa.dynamic_loss_scale(SGD).update(params, SGD.init(params))
    beside = optax.chain(oa.dynamic_loss_scale(optax.identity()), oa.accumulate(SGD, 2))
    with pytest.raises(ValueError, match="Nest them"):
        oa.scale_loss(1.0, beside.init(params))
    unequal = optax.chain(oa.accumulate(SGD, 2, loss_scale=2.0), oa.accumulate(SGD, 2))
    with pytest.raises(ValueError, match="same loss_scale"):
        oa.scale_loss(1.0, unequal.init(params))


def test_a_result_that_does_not_depend_on_the_parameters_gets_a_warning():
    with pytest.warns(UserWarning, match="does not depend on the parameters"):
        oa.value_and_grad(lambda p: (jnp.float32(2), p * p), SGD.init(0.0), has_aux=True)(3.0)
