import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import INF, NAN, assert_close, feed, make_params, outcomes

import optax_accum as oa

MEAN = optax.identity()
either_way = pytest.mark.parametrize("jit", [False, True], ids=["eager", "jit"])


@either_way
def test_the_mean_is_weighted(jit):
    assert feed(oa.accumulate(MEAN, 2), [(1, 1), (5, 3)], jit=jit)[0] == [0, 4]


def test_a_fractional_total_weight_is_not_clamped():
    assert feed(oa.accumulate(MEAN, 2), [(1, 0.0625), (5, 0.1875)])[0] == [0, 4]


@either_way
def test_padding_adds_nothing_even_when_it_is_nan(jit):
    tx = oa.accumulate(oa.dynamic_loss_scale(MEAN, oa.LossScaleConfig(4.0)), 2)
    updates, states = feed(tx, [(NAN, 0, {"value": NAN}), (12, 2, {"value": 7.0})], jit=jit)
    m = oa.metrics(states[-1])
    assert (updates[-1], m.loss, m.precision.loss_scale) == (3, 7, 4)


def test_flush_closes_a_partial_window_and_then_does_nothing():
    tx = oa.accumulate(optax.trace(0.5), 4)
    update, first = oa.flush(tx, feed(tx, [(2, 1), (4, 1)])[1][-1])
    nothing, second = oa.flush(tx, first)
    assert (update, nothing, outcomes([first, second])) == (3, 0, ["APPLIED", "EMPTY"])
    chex.assert_trees_all_equal(first._replace(last_call=None), second._replace(last_call=None))


@pytest.mark.parametrize("steps", [1, 3])
def test_flushing_a_new_state_changes_no_bit(steps):
    tx, params = oa.accumulate(optax.adam(0.1), steps, weighted=False), make_params()
    updates, state = oa.flush(tx, tx.init(params))
    chex.assert_trees_all_equal((updates, state), (optax.tree.zeros_like(params), tx.init(params)))


def test_the_optimizers_clock_runs_once_a_window():
    tx, params, seen = oa.accumulate(optax.adamw(0.1, weight_decay=0.1), 3), jnp.ones(()), []
    state = first = tx.init(params)
    for call in range(3):
        updates, state = jax.jit(tx.update)(1.0, state, params, weight=1)
        params = optax.apply_updates(params, updates)
        seen.append(float(params))
        if call < 2:
            chex.assert_trees_all_equal(state.inner_state, first.inner_state)
    assert seen == [1, 1, pytest.approx(0.89, abs=1e-5)]
    assert optax.tree.get(state, "count") == 1


def test_clipping_sees_the_mean():
    assert feed(oa.accumulate(optax.clip_by_global_norm(1.0), 2), [(3, 1), (-2, 1)])[0][-1] == 0.5


def test_inner_gets_the_mean_loss_and_the_closing_calls_keywords():
    def update(grads, state, params=None, *, value, bonus):
        return value + bonus, state

    tx = oa.accumulate(optax.GradientTransformationExtraArgs(optax.init_empty_state, update), 2)
    calls = [(0, 1, {"value": 2.0, "bonus": 10.0}), (0, 3, {"value": 4.0, "bonus": 100.0})]
    updates, states = feed(tx, calls)
    assert updates == [0, 103.5]
    assert oa.flush(tx, states[0], bonus=1.0)[0] == 3


@pytest.mark.parametrize(
    ("dtype", "values", "total"),
    [(jnp.bfloat16, [256] + [1] * 256, 512), (jnp.float16, [30000] * 4, 120000)],
)
def test_half_precision_gradients_are_summed_in_float32(dtype, values, total):
    tx = oa.accumulate(MEAN, len(values))
    state, update = tx.init(jnp.zeros((), dtype)), jax.jit(tx.update)
    for value in values:
        mean, state = update(jnp.array(value, dtype), state, weight=1)
    assert mean.dtype == jnp.float32
    assert float(mean) * len(values) == pytest.approx(total, rel=1e-6)


def test_a_gradient_is_cast_before_it_is_weighted():
    tx = oa.accumulate(MEAN, 1)
    assert tx.update(jnp.float16(30000), tx.init(jnp.float16(0)), weight=1024)[0] == 30000


@either_way
def test_scale_and_weight_are_divided_out_one_after_the_other(jit):
    tx = oa.accumulate(MEAN, 1, reduction="sum", loss_scale=2.0**70)
    assert feed(tx, [(2.0**120, 2.0**70)], jit=jit)[0] == [2.0**-20]


@pytest.mark.parametrize("inner", [optax.adafactor(0.1), optax.zero_nans(), optax.adam(0.1)])
def test_the_state_keeps_its_types_and_traces_once(inner):
    params = optax.tree.cast(make_params(), jnp.bfloat16)
    tx = oa.accumulate(oa.dynamic_loss_scale(oa.skip_spikes(oa.track_norms(inner))), 2)
    chex.clear_trace_counter()
    update, state = jax.jit(chex.assert_max_traces(tx.update, 1)), tx.init(params)
    for _ in range(4):
        _, state = update(params, state, params, weight=1)
    chex.assert_trees_all_equal_shapes_and_dtypes(state, tx.init(params))
    assert oa.metrics(state).accumulation.total_updates == 2


def test_half_precision_parameters_get_float32_moments():
    state = oa.accumulate(optax.adam(0.1), 2).init(jnp.ones(3, jnp.float16))
    assert optax.tree.get(state, "nu").dtype == jnp.float32


@either_way
@pytest.mark.parametrize(
    "guard",
    [
        oa.dynamic_loss_scale(MEAN, oa.LossScaleConfig(1.0)),
        oa.skip_spikes(MEAN),
        optax.apply_if_finite(MEAN, 5),
    ],
)
def test_a_nan_does_not_outlive_its_window(guard, jit):
    updates, states = feed(oa.accumulate(guard, 2), [(NAN, 1), (1, 1), (2, 1), (4, 1)], jit=jit)
    assert updates == [0, 0, 0, 3]
    assert outcomes(states) == ["ACCUMULATING", "NONFINITE", "ACCUMULATING", "APPLIED"]
    assert oa.metrics(states[-1]).accumulation.total_updates == 1


def test_a_nan_costs_one_window():
    updates, _ = feed(oa.accumulate(MEAN, 2), [(NAN, 1), (1, 1), (2, 1), (4, 1)])
    np.testing.assert_array_equal(updates, [0, 0, 0, 3])


def test_drop_nonfinite_drops_only_the_bad_microbatch():
    updates, states = feed(oa.accumulate(MEAN, 3, drop_nonfinite=True), [(2, 1), (NAN, 5), (4, 1)])
    m = oa.metrics(states[-1])
    assert (updates[-1], m.weight, m.total_dropped) == (3, 2, 1)


def test_a_schedule_counts_applied_updates():
    tx = oa.accumulate(MEAN, lambda updates: updates + 1)
    updates, states = feed(tx, [(9, 0), (1, 1), (2, 1), (4, 1), (3, 1), (3, 1), (6, 1)])
    assert updates == [0, 1, 0, 3, 0, 0, 4]
    stats = [oa.metrics(state).accumulation for state in states]
    assert [s.effective_batch_multiplier() for s in stats] == [1, 2, 2, 3, 3, 3, 4]


def test_one_step_needs_no_buffer():
    state = oa.accumulate(MEAN, 1).init(make_params())
    assert all(leaf.ndim == 0 for leaf in jax.tree.leaves(state))


@pytest.mark.parametrize("steps", [1, 2])
def test_none_masked_and_complex_leaves(steps):
    params = {"z": jnp.zeros(2, jnp.complex64), "none": None, "masked": optax.MaskedNode()}
    inner = oa.dynamic_loss_scale(oa.track_norms(optax.sgd(1.0)), oa.LossScaleConfig(2.0))
    tx = oa.accumulate(inner, steps, drop_nonfinite=True)
    state = tx.init(params)
    for _ in range(steps):
        grads = params | {"z": jnp.array([6j, 8])}
        updates, state = jax.jit(tx.update)(grads, state, params, weight=3)
    assert_close(updates, params | {"z": jnp.array([-3j, -4])})
    assert oa.metrics(state).step.gradient_norms == 5


def test_float64_is_kept_throughout():
    with jax.enable_x64():
        tx = oa.accumulate(oa.dynamic_loss_scale(optax.adam(0.1)), 2, dtype=jnp.float64)
        _, state = tx.update(jnp.float32(1), tx.init(jnp.float32(0)), weight=2**40 + 1)
        floats = [x for x in jax.tree.leaves(state) if jnp.issubdtype(x.dtype, jnp.floating)]
        assert {x.dtype.name for x in floats} == {"float64"}
        assert state.window.total_weight == int(oa.metrics(state).lifetime_weight) == 2**40 + 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"accumulation_steps": 0}, "accumulation_steps=0"),
        ({"accumulation_steps": 2.5}, "accumulation_steps=2.5"),
        ({"accumulation_steps": True}, "accumulation_steps=True"),
        ({"accumulation_steps": "4"}, "accumulation_steps='4'"),
        ({"accumulation_steps": lambda _: 0}, r"accumulation_steps\(0\)"),
        ({"target_weight": NAN}, "target_weight=nan"),
        ({"target_weight": 0}, "target_weight=0"),
        ({"dtype": jnp.float16}, "dtype=float16.*jnp.float32"),
        ({"dtype": "real"}, "dtype=real"),
        ({"dtype": jnp.float64}, "jax_enable_x64"),
        ({"reduction": "average"}, "'mean' or 'sum'"),
        ({"loss_scale": 0.0}, "loss_scale=0.0"),
        ({"loss_scale": 2.0**127}, r"2\*\*126"),
        ({"noise_decay": 1.0}, "noise_decay=1.0"),
    ],
)
def test_bad_arguments_raise(arguments, message):
    with pytest.raises(ValueError, match=message):
        oa.accumulate(MEAN, **{"accumulation_steps": 2, **arguments})


def test_inner_must_be_a_transformation():
    with pytest.raises(TypeError, match="Pass the optimizer first"):
        oa.accumulate(4)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({}, TypeError, "needs weight="),
        ({"weight": -1}, ValueError, "weight=-1"),
        ({"weight": NAN}, ValueError, "weight=nan"),
        ({"weight": jnp.array(INF)}, ValueError, "weight=inf"),
        ({"weight": np.ones(3)}, ValueError, r"shape \(3,\).*mask.sum"),
        ({"weight": "3"}, ValueError, "real scalar"),
        ({"weight": 1, "value": np.ones(3)}, ValueError, "`value`"),
        ({"weight": 1, "flush": np.ones(3, bool)}, ValueError, "`flush`"),
    ],
)
def test_bad_keywords_raise(keywords, error, message):
    tx = oa.accumulate(MEAN, 2)
    with pytest.raises(error, match=message):
        tx.update(1.0, tx.init(0.0), **keywords)


def test_a_half_precision_weight_raises():
    with pytest.raises(TypeError, match="4099"):
        feed(oa.accumulate(MEAN, 2), [(1, jnp.bfloat16(4099))])


@pytest.mark.parametrize("steps", [1, 2])
def test_mismatched_gradients_are_named_by_path(steps):
    tx, params = oa.accumulate(MEAN, steps), make_params()
    grads = {"body": {"w": jnp.ones((1, 12)), "b": None}, "head": params["head"] * 1j, "x": 1.0}
    with pytest.raises(ValueError, match="do not match") as error:
        tx.update(grads, tx.init(params), weight=1)
    for path in ("['body']['w']: expected shape (8, 12)", "['body']['b']", "['head']", "['x']"):
        assert path in str(error.value)


def test_a_state_from_another_configuration_raises():
    tx = oa.accumulate(MEAN, 2)
    with pytest.raises(ValueError, match="stores no sum"):
        tx.update(1.0, oa.accumulate(MEAN, 1).init(0.0), weight=1)
    with pytest.raises(ValueError, match="track_noise"):
        tx.update(1.0, oa.accumulate(MEAN, 2, track_noise=True).init(0.0), weight=1)
    with pytest.raises(ValueError, match="no window to flush"):
        oa.flush(MEAN, MEAN.init(0.0))
