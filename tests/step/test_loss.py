"""What the step reads from its one look at the loss."""

import collections
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import data_parallel, make_mesh, run_step, sweep

import optax_accum as oa

MEAN = oa.accumulate(optax.identity(), 4)
ROWS = np.float32(np.arange(16) < np.arange(1, 17)[:, None])
BUCKETS = oa.Buckets(lambda x: (x != 0).sum(1), widths=(2, 4, 8, 16), max_tokens=32)
ONE = jnp.ones(())


def mean(p, x):
    return (p * x).mean(where=x != 0), (x != 0).sum()


def terms(p, x):
    return {"a": mean(p, x)[0], "b": p * x[:, 0].mean()}, {"a": (x != 0).sum(), "b": len(x)}


def features(p, x):
    return p * x.sum(1), len(x)


@pytest.mark.parametrize("buckets", [None, BUCKETS], ids=["split", "buckets"])
@pytest.mark.parametrize("path", ["train", "replay", "shard_map", "evaluate"])
@pytest.mark.parametrize("function", [mean, terms, features])
def test_the_loss_is_traced_once_for_each_shape_and_at_most_once_more(function, path, buckets):
    shapes = collections.Counter()

    def loss_fn(p, x, model_state):
        shapes[x.shape] += 1
        # As many entries as some microbatch has rows, which is what the further trace asks about.
        return *function(p, x), [jnp.zeros(n) for n in (1, 2, 3, 4, 8, 15)], model_state + 1

    loss = oa.whole_batch(loss_fn, lambda _, y: y.var()) if function is features else loss_fn
    options, mapped = {"buckets": buckets, "has_aux": True}, path == "shard_map"
    scaler = oa.dynamic_loss_scale(optax.identity(), compute_dtype=jnp.float32)
    tx = oa.accumulate(scaler, 4, axis_name="data" if mapped else None)
    step = oa.make_step(loss, tx, max_replays=2 * (path == "replay"), **options)
    step, args = functools.partial(step, model_state=0), (ONE, tx.init(ONE), ROWS[2:])
    if path == "evaluate":
        step = functools.partial(oa.make_eval_step(loss, **options), model_state=0)
        args = args[::2]
    jax.eval_shape(data_parallel(step, make_mesh((2,))) if mapped else step, *args)
    # The check of buckets has a trace of its own, whose shape may be that of a microbatch.
    repeats = sum(shapes.values()) - len(shapes)
    assert repeats <= 1 + (len(buckets.widths) if buckets else 0) and max(shapes.values()) <= 2
    samples = {(1, width) for width in buckets.widths[:-1]} if buckets else set()
    assert len(set(shapes) - samples) <= (5 if buckets else 2) + 1


@pytest.mark.parametrize("with_terms", [False, True])
def test_a_custom_derivative_may_close_over_the_microbatch(with_terms):
    def loss_fn(p, x):
        @jax.custom_vjp
        def total(p):
            return p * x.mean()

        total.defvjp(lambda p: (p * x.mean(), None), lambda _, g: (2 * g * x.mean(),))
        return ({"a": total(p)}, {"a": len(x)}) if with_terms else (total(p), len(x))

    assert run_step(MEAN, jnp.arange(6.0), loss_fn, ONE)[0] == pytest.approx(1 + 2 * 2.5)


def test_results_in_the_wrong_order_are_loud():
    with pytest.raises(ValueError, match="Return the loss first"):
        run_step(MEAN, ROWS, lambda p, x: (x.sum(), mean(p, x)[0]), ONE)
    with pytest.warns(UserWarning, match="does not depend on the parameters"):
        run_step(MEAN, ROWS, lambda p, x: mean(jax.lax.stop_gradient(p), x), ONE)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_a_key_that_all_microbatches_share_raises(make_key):
    def run(choose, shape=jnp.shape, **keywords):
        def loss_fn(p, x, shared, **given):
            return p * jax.random.uniform(choose(shared, x, **given), shape(x)).mean(), len(x)

        step = oa.make_step(loss_fn, MEAN)
        jax.eval_shape(step, ONE, MEAN.init(ONE), jnp.arange(8), make_key(0), **keywords)

    for shared_by_all in (lambda shared, x: jax.random.split(shared)[1], lambda *_: make_key(0)):
        with pytest.raises(ValueError, match="Pass it to the step as key="):
            run(shared_by_all)
        run(shared_by_all, lambda x: (4,))  # As for noise on the weights.
    run(lambda shared, x: jax.random.fold_in(shared, x[0]))
    run(lambda shared, x, key: key, key=make_key(1))


@pytest.mark.parametrize("mapped", [False, True])
def test_the_users_arithmetic_is_left_alone(mapped):
    def loss_fn(p, x):
        return (p * x / x.sum()).sum() + 4 * p, len(x)

    tx = oa.accumulate(optax.identity(), 1, axis_name="data" if mapped else None)
    step = oa.make_step(loss_fn, tx)
    step = data_parallel(step, make_mesh((2,))) if mapped else jax.jit(step)
    params, _, m = step(ONE, tx.init(ONE), jnp.zeros(4))
    assert m.outcome == oa.Outcome.NONFINITE and params == 1


LOSSES = {"mean": mean, "terms": terms, "whole": oa.whole_batch(features, lambda _, y: y.var())}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "more"), sweep(itertools.product(LOSSES, [False, True]), [("mean", False)])
)
def test_no_tracer_leaks(name, more):
    loss_fn, options = LOSSES[name], {"buckets": BUCKETS, "max_replays": 1} if more else {}
    tx = oa.accumulate(oa.dynamic_loss_scale(optax.adam(0.1)), 2)

    def wide(p, x):
        return loss_fn(p.astype(jnp.float32), x)

    step = oa.make_step(wide if loss_fn in (mean, terms) else loss_fn, tx, **options)
    with jax.checking_leaks():
        assert jax.eval_shape(step, ONE, tx.init(ONE), ROWS)[0].shape == ()
        grad = oa.value_and_grad(lambda p: p.astype(jnp.float32), tx.init(ONE))
        jax.eval_shape(lambda p: oa.apply_gradients(tx, grad(p)[1], tx.init(p), p, weight=1), ONE)


def test_a_jitted_update_is_named_as_the_cause():
    with pytest.raises(TypeError, match=r"has been wrapped, as by jax\.jit"):
        oa.make_step(mean, MEAN._replace(update=jax.jit(MEAN.update)))


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg", "unsafe_rbg"])
def test_every_microbatch_of_every_step_gets_a_key_of_its_own(impl):
    def loss_fn(p, x, key):
        return p, 1, jax.random.key_data(key)[None]

    step = oa.make_eval_step(loss_fn, microbatch_size=1, has_aux=True, aux_reduction="concat")
    step, keys = (
        jax.jit(step),
        [jax.random.fold_in(jax.random.key(0, impl=impl), n) for n in range(8)],
    )
    actual = np.concatenate([step(ONE, jnp.ones(8), key=key).aux for key in keys])
    assert len(np.unique(actual, axis=0)) == 64
    if impl != "unsafe_rbg":  # These keep the keys that they always had.
        np.testing.assert_array_equal(
            actual[3], jax.random.key_data(jax.random.fold_in(keys[0], 3))
        )


def test_a_key_by_position_serves_a_batch_that_is_one_microbatch():
    def loss_fn(p, x, key):
        return (p * x * jax.random.uniform(key, x.shape)).mean(), len(x)

    x, key = jnp.arange(8.0), jax.random.key(0)
    (loss, _), grad = jax.value_and_grad(loss_fn, has_aux=True)(ONE, x, key)
    step = jax.jit(oa.make_step(loss_fn, optax.sgd(1.0), microbatch_size=8))
    np.testing.assert_allclose(ONE - step(ONE, optax.sgd(1.0).init(ONE), x, key)[0], grad, 1e-6)
    np.testing.assert_allclose(jax.jit(oa.make_eval_step(loss_fn))(ONE, x, key).loss, loss, 1e-6)
