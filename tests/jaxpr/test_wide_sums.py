"""What we cast to half precision has its gradient added up in float32."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close

import optax_accum as oa

_FIXED = oa.LossScaleConfig(init_scale=1024.0, max_scale=1024.0)


def tokens_by_rank(rows):
    shares = 1 / np.arange(1, 64)
    return np.random.default_rng(0).choice(np.arange(1, 64), (rows, 1024), p=shares / shares.sum())


def language_model(kind):
    def loss_fn(params, tokens):
        if kind == "nn.Embed":
            x = nn.Embed(64, 16).apply({"params": {"embedding": params["embed"]}}, tokens[:, :-1])
        else:
            x = params["embed"][tokens[:, :-1]]
        logits = x @ (params["embed"].T if kind == "tied" else params["head"])
        losses = optax.softmax_cross_entropy_with_integer_labels(
            logits.astype(jnp.float32), tokens[:, 1:]
        )
        return losses.mean(), losses.size

    keys = jax.random.split(jax.random.key(0))
    shapes = {"embed": (64, 16), "head": (16, 64)}
    return loss_fn, {n: 0.3 * jax.random.normal(k, shapes[n]) for n, k in zip(shapes, keys)}


def step_gradient(loss_fn, params, batch, dtype):
    tx = optax.trace(0.0)  # Its state is the gradient, which an update of the parameters rounds.
    tx = oa.dynamic_loss_scale(tx, _FIXED) if dtype == jnp.float16 else tx
    step = oa.make_step(loss_fn, tx, microbatch_size=len(batch), compute_dtype=dtype)
    return optax.tree.get(jax.jit(step)(params, tx.init(params), batch)[1], "trace")


def exact(loss_fn, params, batch):
    return jax.jit(jax.grad(loss_fn, has_aux=True))(params, batch)[0]


@pytest.mark.parametrize(
    "kind, rows, dtype",
    [
        *[("plain", rows, jnp.bfloat16) for rows in (32, 1)],
        *[(kind, 8, jnp.bfloat16) for kind in ("tied", "nn.Embed")],
        ("plain", 32, jnp.float16),
    ],
)
def test_the_gradient_of_a_table_is_as_exact_as_one_rounding(kind, rows, dtype):
    (loss_fn, params), batch = language_model(kind), tokens_by_rank(rows)
    actual = step_gradient(loss_fn, params, batch, dtype)["embed"]
    assert_close(
        actual, exact(loss_fn, params, batch)["embed"], 6e-3 if "b" in str(dtype) else 2e-3
    )


def test_value_and_grad_adds_up_a_table_in_float32():
    (loss_fn, params), batch = language_model("plain"), tokens_by_rank(8)
    state = oa.dynamic_loss_scale(optax.sgd(1.0), _FIXED, compute_dtype=jnp.bfloat16).init(params)
    grads = jax.jit(oa.value_and_grad(loss_fn, state, has_aux=True))(params, batch)[1]
    assert_close(grads["embed"] / 1024, exact(loss_fn, params, batch)["embed"], 6e-3)


def _scanned(w, x):
    return jax.lax.scan(lambda total, x: (total + (w * x).astype(jnp.float32), None), 0.0, x)[0]


USES = {
    "a loop": _scanned,
    "a loop under checkpoint": jax.checkpoint(_scanned),
    "a bias": lambda w, x: (w + x).astype(jnp.float32).sum(),
    "written out": lambda w, x: sum((w * x[i]).astype(jnp.float32) for i in range(400)) * 2.5,
}


@pytest.mark.parametrize("use", USES)
def test_a_weight_that_is_used_a_thousand_times_gets_all_of_its_gradient(use):
    def loss_fn(w, x):
        return USES[use](w, x[0].astype(w.dtype)), 1

    actual = step_gradient(loss_fn, jnp.ones(()), jnp.ones((1, 1000)), jnp.bfloat16)
    np.testing.assert_allclose(actual, 1000, rtol=2**-8)


def test_the_forward_pass_is_left_alone():
    def loss_fn(w, x):  # In bfloat16 this sum stops at 256, and so does its derivative's factor.
        total = jnp.zeros(1, w.dtype).at[jnp.zeros(1000, int)].add(w * x[0].astype(w.dtype))[0]
        return total.astype(jnp.float32) ** 2, 1

    params, batch, loss = jnp.ones(()), jnp.ones((1, 1000)), jax.checkpoint(loss_fn)
    value = jax.jit(loss_fn)(params.astype(jnp.bfloat16), batch)[0] ** 0.5
    actual = step_gradient(lambda w, x: (loss(w, x)[0], 1), params, batch, jnp.bfloat16)
    np.testing.assert_allclose(actual, 2 * value * 1000, rtol=2**-7)
