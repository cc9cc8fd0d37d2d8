from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    INF,
    assert_close,
    data_parallel,
    feed,
    make_batch,
    make_mesh,
    make_params,
    mean_loss,
    outcomes,
)

import optax_accum as oa
from optax_accum.checkpoint import Checkpointer

CLOCK = oa.scale_by_weight_schedule(lambda weight: weight)


def clock_of(state):
    return float(optax.tree.get(state, "applied_weight"))


def test_alone_it_reads_the_weight_of_each_call():
    updates, states = feed(CLOCK, [(1, 3), (1, 0.5), (1, -1), (1, 2), (1, 0)])
    assert (updates, clock_of(states[-1])) == ([0, 3, 3.5, 3.5, 5.5], 5.5)


@pytest.mark.parametrize(
    "guard", [lambda x: oa.dynamic_loss_scale(x, oa.LossScaleConfig(1.0)), oa.skip_spikes]
)
def test_it_counts_the_windows_that_were_applied(guard):
    tx = oa.accumulate(guard(optax.chain(optax.sgd(1.0), CLOCK)), 2)
    updates, states = feed(tx, [(1, 3), (1, 4), (INF, 50), (1, 1), (1, 0), (1, 0), (1, 2), (1, 8)])
    assert outcomes(states)[1::2] == ["APPLIED", "NONFINITE", "EMPTY", "APPLIED"]
    assert (updates[-1], clock_of(states[-1])) == (-7, 17)


def test_it_is_exact_past_ten_trillion_tokens_and_across_a_resume(tmp_path):
    tx = oa.accumulate(oa.scale_by_weight_schedule(optax.linear_schedule(1.0, 0.0, 2e13)), 1)
    weights = np.random.default_rng(0).integers(2**23, 2**24, (2, 400_000), dtype=np.int32)
    run = jax.jit(lambda s, w: jax.lax.scan(lambda s, w: tx.update(1.0, s, weight=w)[::-1], s, w))
    with Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(0, run(tx.init(0.0), weights[0])[0])
        state, updates = run(checkpointer.restore(tx.init(0.0)), weights[1])
    total = weights.sum(dtype=np.int64)
    assert int(optax.tree.get(state, "applied_weight")) == total > 10**13
    assert np.isclose(updates[-1], 1 - total / 2e13)


def test_the_fused_step_counts_all_devices():
    tx, params, batch = oa.accumulate(CLOCK, axis_name="data"), make_params(), make_batch(8)
    step = data_parallel(oa.make_step(mean_loss, tx, microbatch_size=1), make_mesh((4,)))
    assert clock_of(step(params, tx.init(params), batch)[1]) == batch["mask"].sum()


def test_mistakes_are_named():
    with pytest.raises(TypeError, match="inside `accumulate`, or if there is none, pass weight="):
        feed(CLOCK, [1])
    with pytest.raises(TypeError, match="no function"):
        oa.scale_by_weight_schedule(0.1)
    with pytest.raises(ValueError, match="as a float"):
        oa.scale_by_weight_schedule(optax.linear_schedule(1.0, 0.0, 10**13))
    with pytest.raises(TypeError, match="inside `accumulate`"):
        tx = optax.chain(oa.accumulate(optax.sgd(1.0), 2), CLOCK)
        oa.apply_gradients(tx, 1.0, tx.init(0.0), 0.0, weight=1)


def test_target_weight_follows_a_schedule_of_the_applied_updates():
    inner = oa.skip_spikes(optax.identity())
    tx = oa.accumulate(inner, target_weight=lambda updates: 2 + 3 * updates)
    _, states = feed(tx, [(1, 2), (INF, 4), (1, 1), (1, 4), (1, 1), (1, 7), (1, 1)])
    assert [x[:2] for x in outcomes(states)] == ["AP", "AC", "NO", "AC", "AP", "AC", "AP"]
    with pytest.raises(ValueError, match=r"target_weight\(0\)"):
        oa.accumulate(inner, target_weight=lambda updates: updates)


def test_a_window_that_only_a_flush_closes():
    tx = oa.accumulate(optax.identity())
    updates, states = feed(
        tx, [(1, 1, {"flush": False})] * 20 + [(4, 10, {"flush": jnp.array(True)})]
    )
    assert updates == [0] * 20 + [2] and oa.metrics(states[0]).accumulation.accumulation_steps == 0
    with pytest.raises(ValueError, match="Pass microbatch_size or buckets"):
        oa.make_step(mean_loss, tx)


BY_TOKENS = oa.scale_by_weight_schedule(lambda tokens: 0.25)
NORMALIZING = ["adamw", "lion", "adafactor", "sign_sgd", "rmsprop", "radam", "lamb", "yogi"]


@pytest.mark.parametrize("name", NORMALIZING)
def test_before_an_optimizer_that_would_undo_it_it_raises(name):
    tx, params = optax.chain(BY_TOKENS, getattr(optax, name)(1.0)), make_params()
    with pytest.raises(ValueError, match="Chain it last"):
        jax.eval_shape(oa.accumulate(tx, 2).init, params)
    step = oa.make_step(mean_loss, tx, microbatch_size=2)
    with pytest.raises(ValueError, match="Chain it last"):
        jax.eval_shape(step, params, tx.init(params), make_batch(4))


class NotAdamState(NamedTuple):
    nu: jax.Array


def only_head(tx):
    return optax.masked(tx, {"body": False, "head": True})


# Each takes the schedule, or a plain factor in its place.
HARMLESS = {
    "momentum": lambda x: optax.chain(x, optax.sgd(1.0, momentum=0.9)),
    "a clip of the updates": lambda x: optax.chain(optax.adam(1.0), x, optax.clip(1e-3)),
    "momentum and a clip": lambda x: optax.chain(
        x, optax.trace(0.9), optax.clip_by_global_norm(0.01)
    ),
    "decay and a clip": lambda x: optax.chain(x, optax.add_decayed_weights(0.1), optax.clip(0.05)),
    "Adam on other leaves": lambda x: optax.chain(
        only_head(x), optax.masked(optax.adam(1.0), {"body": True, "head": False})
    ),
    "a field called nu": lambda x: optax.chain(
        x, optax.GradientTransformation(lambda _: NotAdamState(jnp.ones(())), lambda *x: x[:2])
    ),
    "real shapes": lambda x: optax.chain(
        x, only_head(optax.stateless_with_tree_map(lambda g, _: g @ np.eye(4)))
    ),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_before_anything_else_it_is_a_plain_factor(name):
    params, plain = make_params(), HARMLESS[name](optax.scale(0.25))
    tx = oa.accumulate(HARMLESS[name](BY_TOKENS), 1)
    updates, _ = jax.jit(tx.update)(params, tx.init(params), params, weight=1)
    assert_close(updates, plain.update(params, plain.init(params), params)[0])
