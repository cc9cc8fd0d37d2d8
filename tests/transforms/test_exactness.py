"""Any split of a batch into ragged microbatches gives the full batch's update."""

import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    assert_close,
    full_batch,
    make_batch,
    make_params,
    mean_loss,
    micro_step,
    momentum,
    summed_loss,
    sweep,
    take,
)

import optax_accum as oa

ROWS, STEPS = 12, 5


def split(batch, rng):
    """Deals the rows to microbatches at random, so that some get many and some get none."""
    owner = rng.choice(STEPS, ROWS, p=rng.dirichlet(np.full(STEPS, 0.5)))
    return [batch | {"mask": batch["mask"] & (owner == i)[:, None]} for i in range(STEPS)]


def stack(trees):
    return jax.tree.map(lambda *x: jnp.stack(x), *trees)


def runner(mode, tx, loss_fn):
    step = micro_step(tx, loss_fn)
    step = {"jit": jax.jit(step), "donate": jax.jit(step, donate_argnums=(0, 1))}.get(mode, step)

    def loop(params, parts):
        params = jax.tree.map(jnp.copy, params)
        state = tx.init(params)
        for part in parts:
            params, state = step(params, state, part)
        return params

    @jax.jit
    def scan(params, parts):
        return jax.lax.scan(lambda c, x: (step(*c, x), None), (params, tx.init(params)), parts)[0][
            0
        ]

    def vmap(params, parts):
        # The other replica sees the data in another order, so the replicas' branches differ.
        replicas = jax.vmap(scan, (None, 0))(params, stack([stack(parts), stack(parts[::-1])]))
        return jax.tree.map(lambda x: x[0], replicas)

    return {"scan": lambda p, parts: scan(p, stack(parts)), "vmap": vmap}.get(mode, loop)


CUTS = itertools.product(
    ["eager", "jit", "donate", "scan", "vmap"],
    ["float32", "float64"],
    ["mean", "sum with a fixed scale", "all wrappers"],
)
QUICK = [
    ("eager", "float32", "mean"),
    ("donate", "float64", "sum with a fixed scale"),
    ("vmap", "float32", "all wrappers"),
]


@pytest.mark.parametrize(("mode", "dtype", "variant"), sweep(CUTS, QUICK))
def test_any_split_gives_the_full_batch_update(mode, dtype, variant):
    dtype, tolerance = {"float32": (np.float32, 1e-5), "float64": (np.float64, 1e-12)}[dtype]
    with jax.enable_x64(dtype == np.float64):
        inner, options, loss_fn = momentum(), {}, mean_loss
        if variant == "all wrappers":
            inner = oa.dynamic_loss_scale(
                oa.skip_spikes(oa.track_norms(inner)), compute_dtype=dtype
            )
        elif variant != "mean":
            options, loss_fn = {"reduction": "sum", "loss_scale": 100.0}, summed_loss
        run = runner(mode, oa.accumulate(inner, STEPS, dtype=dtype, **options), loss_fn)
        for seed in range(1 if mode == "eager" else 8):
            rng, params = np.random.default_rng(seed), make_params(seed, dtype)
            batches = [make_batch(ROWS, 2 * seed + i, dtype) for i in range(2)]
            result = run(params, [part for batch in batches for part in split(batch, rng)])
            assert_close(result, full_batch(momentum(), params, batches), tolerance, start=params)


def test_microbatches_may_differ_in_shape_and_close_on_a_token_budget():
    params, batch = make_params(), make_batch(ROWS)
    tx = oa.accumulate(momentum(), target_weight=batch["mask"].sum())
    result, state = params, tx.init(params)
    for rows in np.split(np.arange(ROWS), [1, 8]):
        result, state = jax.jit(micro_step(tx))(result, state, take(batch, rows))
    assert_close(result, full_batch(momentum(), params, [batch]), start=params)


def test_unweighted_equals_multisteps():
    params, rng = make_params(), np.random.default_rng(0)
    ours, peer = (
        oa.accumulate(optax.adam(0.1), 3, weighted=False),
        optax.MultiSteps(optax.adam(0.1), 3),
    )
    our_state, peer_state = ours.init(params), peer.init(params)
    for seed in rng.integers(100, size=6):
        updates, our_state = jax.jit(ours.update)(make_params(seed), our_state, params)
        expected, peer_state = jax.jit(peer.update)(make_params(seed), peer_state, params)
        chex.assert_trees_all_close(updates, expected, atol=1e-5)


def test_float16_training_follows_float32():
    params, batch = make_params(), make_batch(8)
    tx = oa.accumulate(oa.dynamic_loss_scale(momentum(), oa.LossScaleConfig(1024.0)), 2)
    result, state = params, tx.init(params)
    for rows in (slice(3), slice(3, 8)):
        result, state = jax.jit(micro_step(tx))(result, state, take(batch, rows))
    assert_close(result, full_batch(momentum(), params, [batch]), 5e-3, start=params)
    chex.assert_trees_all_equal_dtypes(result, params)


def test_strict_promotion_and_debug_nans_find_nothing():
    inner = oa.dynamic_loss_scale(oa.skip_spikes(optax.sgd(0.5)), compute_dtype=jnp.float32)
    tx, params = oa.accumulate(inner, 2, drop_nonfinite=True, track_noise=True), make_params()
    with jax.numpy_dtype_promotion("strict"), jax.debug_nans(True):
        state = tx.init(params)
        for weight in (1, 3):
            grads = jax.tree.map(lambda g, s=state: oa.scale_loss(g, s), params)
            updates, state = jax.jit(tx.update)(grads, state, params, weight=weight)
    assert_close(updates, optax.tree.scale(-0.5, params))


def test_strict_promotion_finds_nothing_in_bfloat16_alone():
    tx = oa.accumulate(oa.stochastic_rounding(optax.sgd(0.5, 0.9)), 2, dtype=jnp.bfloat16)
    params = grads = jnp.ones(4, jnp.bfloat16)
    with jax.numpy_dtype_promotion("strict"), jax.debug_nans(True):
        state, step = tx.init(params), jax.jit(oa.apply_gradients, static_argnums=0)
        for weight in (1, 3):
            params, state = step(tx, grads, state, params, weight=weight)
        fused = oa.make_step(
            lambda p, x: (p.astype(jnp.float32).sum() * x.mean(), len(x)), tx, microbatch_size=1
        )
        other, _, _ = jax.jit(fused)(grads, tx.init(grads), jnp.ones(2))
        wide = oa.carry_over(state, optax.sgd(0.5, 0.9).init(jnp.ones(4)))
    assert params.tolist() == other.tolist() == [0.5] * 4
    chex.assert_trees_all_equal(optax.tree.get(wide, "trace"), jnp.ones(4), strict=True)
