"""`make_step` with an optimizer that has no `accumulate`, and with `compute_dtype`."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    INF,
    assert_close,
    data_parallel,
    full_batch,
    make_batch,
    make_mesh,
    make_params,
    mean_loss,
    momentum,
    run_step,
    sweep,
)

import optax_accum as oa
from optax_accum.history import History

SGD = optax.sgd(1.0)
OPTIMIZERS = {
    "adamw": optax.chain(
        optax.clip_by_global_norm(0.1), optax.adamw(optax.linear_schedule(0.1, 0, 9))
    ),
    "injected": optax.inject_hyperparams(optax.sgd)(0.1, momentum=0.9),
    "guarded": optax.apply_if_finite(momentum(), 3),
}


@pytest.mark.parametrize("name", sweep(OPTIMIZERS, ["adamw"]))
def test_a_run_moves_between_plain_optax_and_the_step_with_its_own_state(name):
    tx = OPTIMIZERS[name]

    @jax.jit
    def theirs(params, state, batch):
        grads, _ = jax.grad(mean_loss, has_aux=True)(params, batch)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    ours = jax.jit(oa.make_step(mean_loss, tx, microbatch_size=3))
    mixed = expected = make_params(), tx.init(make_params())
    for seed, step in enumerate([theirs, ours, ours, theirs]):
        batch = make_batch(7, seed)
        mixed, expected = step(*mixed, batch)[:2], theirs(*expected, batch)
        chex.assert_trees_all_equal_dtypes(mixed, expected)
        chex.assert_trees_all_close(mixed, expected, rtol=1e-4, atol=1e-6)


def test_wrappers_report_and_an_empty_or_overflowed_batch_moves_nothing():
    tx = oa.dynamic_loss_scale(oa.track_norms(momentum()), oa.LossScaleConfig(8.0))
    step, good, bad = (
        jax.jit(oa.make_step(mean_loss, tx, microbatch_size=2)),
        make_batch(4),
        make_batch(4),
    )
    bad["x"][0] = INF
    params, history, actual = make_params(), History(), []
    state = tx.init(params)
    for batch in [good, make_batch(4, lengths=[0] * 4), bad, good]:
        params, state, m = step(params, state, batch)
        history.record(m)
        actual.append(oa.Outcome(int(m.outcome)).name)
    assert actual == ["APPLIED", "EMPTY", "NONFINITE", "APPLIED"]
    assert_close(params, full_batch(momentum(), make_params(), [good] * 2), 1e-2, make_params())
    assert m.precision.loss_scale == 4 and m.weight == good["mask"].sum()
    assert m.accumulation is m.window is m.lifetime_weight is m.total_rejected is None
    assert "total_updates" not in m.flat() and len(history) == 2 and str(history.report())


def test_float64_parameters_are_added_up_in_float64():
    with jax.enable_x64():
        start, batch = make_params(dtype=np.float64), make_batch(6, dtype=np.float64)
        params = run_step(momentum(), batch, params=start, microbatch_size=2)[0]
        assert_close(params, full_batch(momentum(), start, [batch]), 1e-12, start)


@pytest.mark.parametrize(
    ("tx", "message"),
    [
        (optax.MultiSteps(SGD, 2), "the optimizer that MultiSteps wraps"),
        (optax.chain(optax.clip(1.0), oa.accumulate(SGD, 2)), "outermost"),
        (oa.dynamic_loss_scale(oa.accumulate(SGD, 2)), "outermost"),
        (optax.chain(optax.clip(1.0), oa.dynamic_loss_scale(SGD)), "must come first"),
    ],
)
def test_what_would_not_step_once_on_the_whole_batch_raises(tx, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run_step(tx, make_batch(4), microbatch_size=2)


def test_devices_that_would_train_by_themselves_raise():
    step = oa.make_step(mean_loss, SGD, microbatch_size=1)
    params, mesh = make_params(), make_mesh((2,))
    with pytest.raises(ValueError, match="train by itself"):
        data_parallel(step, mesh, check_vma=False)(params, SGD.init(params), make_batch(4))
    with pytest.raises(ValueError, match="train by itself"):
        jax.pmap(step, in_axes=(None, None, 0))(
            params, SGD.init(params), jax.tree.map(lambda x: x[:, None], make_batch(2))
        )


@pytest.mark.parametrize("tx", [SGD, oa.accumulate(SGD, 2)])
def test_compute_dtype_casts_for_the_loss_and_the_sum_stays_in_float32(tx):
    def loss_fn(params, rows):
        return (params["a"] + params["b"] * rows[0]).astype("f4"), 1, optax.tree.cast(params, "f4")

    options = {"has_aux": True, "keep_float32": {"a": True, "b": False}, "microbatch_size": 1}
    start, rows = {"a": 257.0, "b": 257.0}, jnp.array([512.0, 1.0])
    params, _, m = run_step(tx, rows, loss_fn, start, compute_dtype=jnp.bfloat16, **options)
    assert m.aux == {"a": 257, "b": 256} and params == {"a": 256, "b": 0.5}


def test_float16_needs_a_scale_and_the_scaler_must_agree():
    options = {"microbatch_size": 2, "compute_dtype": "float16"}
    with pytest.raises(ValueError, match="not scaled"):
        run_step(SGD, make_batch(2), **options)
    with pytest.raises(ValueError, match="has bfloat16"):
        run_step(oa.dynamic_loss_scale(SGD, compute_dtype="bfloat16"), make_batch(2), **options)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "tx", [oa.accumulate(SGD, loss_scale=8.0), oa.dynamic_loss_scale(SGD, oa.LossScaleConfig(8.0))]
)
def test_float16_with_a_scale_gets_no_warning(tx):
    batch = make_batch(2)
    params = run_step(tx, batch, microbatch_size=2, compute_dtype="float16")[0]
    assert_close(params, full_batch(SGD, make_params(), [batch]), 1e-2, make_params())


def test_nnx_casts_and_counts_only_applied_updates(nnx):
    def loss_fn(model, rows):
        return jnp.float32(model.w[...]) * rows.mean(), rows.sum()

    model = nnx.Dict(w=nnx.Param(jnp.float32(257)))
    optimizer = nnx.Optimizer(model, optax.sgd(1.0, momentum=0.5), wrt=nnx.Param)
    step = nnx.jit(oa.nnx.make_step(loss_fn, microbatch_size=1, compute_dtype=jnp.bfloat16))
    assert step(model, optimizer, jnp.ones(2)).loss == 256
    assert step(model, optimizer, jnp.zeros(2)).outcome == oa.Outcome.EMPTY
    assert (optimizer.step[...], model.w[...]) == (1, 256)


@pytest.mark.parametrize("tx", [SGD, oa.accumulate(SGD, 1)])
def test_replicas_that_would_never_meet_raise(tx):
    step = oa.make_step(lambda p, x: (p * x.mean(), len(x)), tx, microbatch_size=1)
    with pytest.raises(ValueError, match="each device would train by itself"):
        jax.pmap(lambda x: step(1.0, tx.init(1.0), x))(jnp.ones((1, 2)))
