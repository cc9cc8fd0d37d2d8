"""Our wrappers as parts of Optax's combinators: equal to plain Optax, or they raise."""

import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import assert_close, full_batch, make_batch, make_params, mean_loss, take

import optax_accum as oa

RATE = optax.linear_schedule(0.5, 0.1, 3)


def window():
    return oa.accumulate(optax.identity(), 4)


def injected(*transformations):
    return optax.inject_hyperparams(lambda rate: optax.chain(*transformations, optax.sgd(rate)))(
        RATE
    )


# Each takes the transformations that come first, which are ours or none.
FOLLOWERS = {
    "adamw": lambda *x: optax.chain(*x, optax.adamw(0.01)),
    "decay": lambda *x: optax.chain(*x, optax.add_decayed_weights(0.5), optax.sgd(0.1)),
    "schedule": lambda *x: optax.chain(*x, optax.sgd(RATE, momentum=0.9)),
    "injected": injected,
    "named": lambda *x: optax.named_chain(*zip("a", x), ("adam", optax.adam(0.01))),
    "nested": lambda *x: optax.chain(optax.chain(*x, optax.clip(0.05)), optax.lion(0.01)),
}


@pytest.mark.parametrize("name", FOLLOWERS)
def test_what_follows_accumulate_steps_once_a_window(name):
    tx, start = FOLLOWERS[name](window()), make_params()
    batches = [make_batch(8, seed) for seed in range(3)]

    @jax.jit
    def step(params, state, rows):
        (loss, weight), grads = jax.value_and_grad(mean_loss, has_aux=True)(params, rows)
        return oa.apply_gradients(tx, grads, state, params, weight=weight, value=loss)

    params, state = start, tx.init(start)
    for batch in batches:
        for row in range(0, 8, 2):
            params, state = step(params, state, take(batch, slice(row, row + 2)))
    assert_close(params, full_batch(FOLLOWERS[name](), start, batches), 1e-4, start=start)


def test_a_flush_of_nothing_does_not_step_what_follows():
    tx, params = FOLLOWERS["adamw"](window()), jnp.ones(3)
    updates, state = oa.flush(tx, tx.init(params), params)
    assert not updates.any() and optax.tree.get(state, "count") == 0


def scaler():
    return oa.dynamic_loss_scale(optax.sgd(1.0))


def beside(ours, other):
    return optax.partition({"a": ours, "b": other}, {"a": "a", "b": "b"})


BY_TOKENS = oa.scale_by_weight_schedule(lambda tokens: 0.1)
REFUSED = {
    "scaler for a label": (lambda: beside(scaler(), optax.sgd(1.0)), "neither weighted nor"),
    "window for a label": (lambda: beside(window(), optax.scale(-1.0)), "neither weighted nor"),
    "a mask": (lambda: optax.masked(scaler(), {"a": True, "b": False}), "neither weighted nor"),
    "clipping first": (
        lambda: optax.chain(optax.clip(1.0), oa.accumulate(scaler(), 2)),
        "before `dynamic_loss_scale`",
    ),
    "schedule first": (
        lambda: oa.accumulate(optax.chain(BY_TOKENS, optax.adam(1.0)), 2),
        "Chain it last",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_an_order_that_cannot_be_right_raises(name):
    (build, message), params = REFUSED[name], {"a": jnp.ones(2), "b": jnp.ones(2)}
    with pytest.raises(ValueError, match=message):
        oa.apply_gradients(build(), params, build().init(params), params, weight=1)


def test_frozen_parameters_may_stand_beside_a_scaler():
    tx, params = beside(scaler(), optax.set_to_zero()), {"a": 3.0, "b": 3.0}
    grads = {"a": 65536.0, "b": 65536.0}
    assert oa.apply_gradients(tx, grads, tx.init(params), params)[0] == {"a": 2.0, "b": 3.0}


@pytest.mark.parametrize("slip, meant", [("flsuh", "flush"), ("vaule", "value")])
def test_a_misspelt_keyword_raises(slip, meant):
    tx = window()
    with pytest.raises(TypeError, match=f"{slip}= would be ignored. Pass {meant}="):
        tx.update(1.0, tx.init(0.0), weight=1, **{slip: True})
