"""A term that is empty in some microbatches, however its mean is written."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import data_parallel, make_mesh, run_step

import optax_accum as oa

X = np.float32([1, 2, 3, 4, 5, 6, 7, 8])
MASK = np.float32([0, 1, 0, 1, 0, 0, 0, 0])  # No even row has it, and no row of the second half.


def divided(y, mask):
    return (y * mask).sum() / mask.sum()


@jax.custom_vjp
def by_hand(y, mask):
    return divided(y, mask)


by_hand.defvjp(
    lambda y, mask: (divided(y, mask), mask), lambda mask, g: (g * mask / mask.sum(), None)
)


def in_a_shard_map(y, mask):
    return jax.shard_map(divided, mesh=make_mesh((1,)), in_specs=jax.P(), out_specs=jax.P())(
        y, mask
    )


def in_a_scan(y, mask):
    return jax.lax.scan(
        lambda total, _: (total + divided(y, mask) / 2, None), 0 * y.sum(), length=2
    )[0]


MEANS = {
    "divided": divided,
    "where": lambda y, mask: y.mean(where=mask > 0),
    "reciprocal": lambda y, mask: (y * mask).sum() * (1 / mask.sum()),
    "shares": lambda y, mask: (y * (mask / mask.sum())).sum(),
    "custom_vjp": by_hand,
    "checkpoint": jax.checkpoint(divided),
    "shard_map": in_a_shard_map,
    "scan": in_a_scan,
}


def two_terms(mean, wrap=lambda f: f):
    def losses(p, x, mask):
        y = jnp.tanh(p * x / 8)
        return {"all": y.mean(), "some": mean(y * y, mask)}

    return lambda p, rows: (wrap(losses)(p, *rows), {"all": len(rows[0]), "some": rows[1].sum()})


def assert_exact(new):
    whole = jax.grad(lambda p: sum(two_terms(divided)(p, (X, MASK))[0].values()))(1.0)
    assert new - 1 == pytest.approx(float(whole), rel=1e-5)


def gradient(loss_fn):
    return run_step(oa.accumulate(optax.identity(), 2), (X, MASK), loss_fn, jnp.ones(()))


@pytest.mark.parametrize("name", MEANS)
def test_it_adds_nothing(name):
    assert_exact(gradient(two_terms(MEANS[name]))[0])


@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint])
def test_all_terms_may_be_inside_one_function(wrap):
    assert_exact(gradient(two_terms(MEANS["reciprocal"], wrap))[0])


@pytest.mark.parametrize("name", ["reciprocal", "custom_vjp"])
def test_it_adds_nothing_on_a_device_either(name):
    tx, params = oa.accumulate(optax.identity(), 2, axis_name="data"), jnp.ones(())
    step = data_parallel(oa.make_step(two_terms(MEANS[name]), tx), make_mesh((2,)))
    assert_exact(step(params, tx.init(params), (X, MASK))[0])


def test_terms_that_cannot_be_told_apart_are_skipped_and_not_applied():
    def stacked(p, rows):
        masks = jnp.stack([jnp.ones_like(rows[1]), rows[1]])
        means = jax.vmap(divided, (None, 0))(p * rows[0], masks)
        return dict(zip("ab", means)), dict(zip("ab", masks.sum(1)))

    params, _, m = gradient(stacked)
    assert (params, m.outcome) == (1, oa.Outcome.NONFINITE)


def test_counts_whose_sum_is_beyond_an_int32_do_not_wrap():
    def loss_fn(p, rows):
        return {"a": p * rows[0].mean(), "b": p}, dict.fromkeys("ab", jnp.int32(1_500_000_001))

    params, _, m = gradient(loss_fn)
    assert params == pytest.approx(1 + 4.5 + 1)
    assert int(m.lifetime_weight) == 6_000_000_004
