import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import INF, NAN, feed, make_params, outcomes

import optax_accum as oa

MEAN = optax.identity()


def scaler(inner=MEAN, **config):
    return oa.dynamic_loss_scale(inner, oa.LossScaleConfig(**config))


def scales(tx, calls):
    return [float(oa.metrics(state).precision.loss_scale) for state in feed(tx, calls)[1]]


def test_clipping_sees_unscaled_gradients():
    tx = scaler(optax.clip_by_global_norm(1.0), init_scale=1024.0)
    updates, _ = tx.update(jnp.array([3072, 4096], jnp.float16), tx.init(jnp.zeros(2)))
    np.testing.assert_allclose(updates, [0.6, 0.8], rtol=1e-6)


def test_a_skip_does_not_advance_the_schedule():
    tx = scaler(optax.sgd(lambda count: 0.1 * (count + 1)), init_scale=1.0)
    updates, states = feed(tx, [INF, 1])
    assert updates == [0, pytest.approx(-0.1)]
    chex.assert_trees_all_equal(states[0].inner_state, tx.init(0.0).inner_state)


def test_huge_finite_gradients_are_not_an_overflow():
    tx = scaler(init_scale=1.0)
    _, state = jax.jit(tx.update)(jnp.full(4096, 3e38), tx.init(jnp.zeros(4096)))
    assert outcomes([state]) == ["APPLIED"]


@pytest.mark.parametrize("bad", [NAN, INF, -INF])
def test_one_bad_element_in_a_large_leaf_is_found(bad):
    tx, grads = scaler(), jnp.ones((300, 301)).at[123, 300].set(bad)
    assert outcomes([jax.jit(tx.update)(grads, tx.init(grads))[1]]) == ["NONFINITE"]


def test_the_scale_grows_on_exactly_the_nth_good_step_in_a_row():
    assert scales(scaler(init_scale=8.0, growth_interval=3), [1, 1, INF, 1, 1, 1, 1]) == [
        *(8, 8, 4),
        *(4, 4, 8, 8),
    ]


def test_the_factors_and_the_ceiling_are_the_configs():
    tx = scaler(
        init_scale=5.0,
        scale_growth_factor=3.0,
        scale_backoff_factor=5.0,
        growth_interval=1,
        max_scale=40.0,
    )
    assert scales(tx, [1, 1, INF]) == [15, 40, 8]


def test_the_scale_stops_at_its_ceiling():
    tx = scaler(init_scale=2.0**15, growth_interval=1)
    assert scales(tx, [1] * 200 + [INF])[-2:] == [2**24, 2**23]


def test_the_floor_can_be_under_one():
    assert scales(scaler(init_scale=1.0, min_scale=0.25), [INF] * 3) == [0.5, 0.25, 0.25]


def test_lone_overflows_do_not_wear_the_scale_down():
    tx = scaler(init_scale=1024.0, hysteresis=2)
    assert scales(tx, [INF, 1, INF, INF, INF]) == [1024, 1024, 1024, 512, 256]


def test_overflows_at_the_floor_are_a_stall_and_never_get_through():
    updates, states = feed(scaler(init_scale=2.0), [INF] * 50 + [1])
    assert updates == [0] * 50 + [1]
    assert [bool(oa.metrics(s).stalled) for s in states] == [False] * 2 + [True] * 48 + [False]


def test_the_logged_loss_is_unscaled_on_every_call():
    tx, params = oa.accumulate(scaler(init_scale=2048.0), 8), jnp.array(2.0)
    state = tx.init(params)
    for _ in range(9):
        loss, grad = oa.value_and_grad(lambda p: p.astype(jnp.float32), state)(params)
        _, state = tx.update(grad, state, params, weight=3, value=loss)
        assert (grad, loss, oa.metrics(state).precision.loss) == (2048, 2, 2)


def test_a_dropped_microbatch_backs_the_scale_off_once_at_the_close():
    tx = oa.accumulate(scaler(init_scale=8.0), 3, drop_nonfinite=True)
    calls = [(INF, 1), (INF, 1), (24, 1)]
    assert (scales(tx, calls), feed(tx, calls)[0]) == ([8, 8, 4], [0, 0, 3])


def test_around_accumulate_an_overflow_is_as_if_it_never_came():
    tx = scaler(oa.accumulate(MEAN, 2), init_scale=8.0)
    updates, states = feed(tx, [(8, 1), (INF, 9), (20, 3)])
    assert updates == [0, 0, 4]
    chex.assert_trees_all_equal(states[0].inner_state, states[1].inner_state)


def test_alone_it_takes_padding_for_no_step():
    _, states = feed(scaler(optax.adam(0.1), init_scale=8.0), [(NAN, 0)])
    assert (outcomes(states), oa.metrics(states[0]).precision.loss_scale) == (["EMPTY"], 8)


@pytest.mark.parametrize("chain", [optax.chain, lambda tx: optax.named_chain(("scaler", tx))])
def test_the_first_transformation_of_a_chain_counts_as_first(chain):
    tx = oa.accumulate(chain(scaler(init_scale=8.0)), 2)
    assert feed(tx, [(8, 1), (40, 3)])[0] == [0, 4]


@pytest.mark.parametrize(
    ("tx", "message"),
    [
        (oa.accumulate(optax.chain(optax.clip(1.0), scaler()), 2), "must come first"),
        (oa.accumulate(optax.masked(scaler(), True), 2), "must come first"),
        (oa.accumulate(scaler(), 2, loss_scale=8.0), "both set the scale"),
        (scaler(oa.accumulate(scaler(), 2)), "inside another"),
        (oa.track_norms(scaler()), "scaled"),
        (oa.skip_spikes(oa.accumulate(MEAN, 2)), "partial"),
    ],
)
def test_a_wrong_order_raises_at_init(tx, message):
    with pytest.raises(ValueError, match=message):
        tx.init(make_params())


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"scale_backoff_factor": 0.5}, "Pass 2.0"),
        ({"scale_growth_factor": 0.5}, "shrink"),
        ({"init_scale": NAN}, "init_scale=nan"),
        ({"min_scale": NAN}, "min_scale=nan"),
        ({"max_scale": INF}, "max_scale=inf"),
        ({"max_scale": 2.0**127}, r"2\*\*126"),
        ({"min_scale": 2.0**-127}, r"2\*\*-126"),
        ({"init_scale": 4.0, "min_scale": 8.0, "max_scale": 2.0}, "out of order"),
        ({"growth_interval": 0}, "growth_interval=0"),
        ({"hysteresis": 1.5}, "hysteresis=1.5"),
    ],
)
def test_a_bad_config_raises(config, message):
    with pytest.raises(ValueError, match=message):
        oa.LossScaleConfig(**config)


def test_bad_arguments_raise():
    with pytest.raises(TypeError, match="LossScaleConfig"):
        oa.dynamic_loss_scale(MEAN, 1024.0)
    with pytest.raises(ValueError, match="compute_dtype=int8"):
        oa.dynamic_loss_scale(MEAN, compute_dtype=jnp.int8)
    with pytest.raises(ValueError, match=r"\['w'\]: expected shape \(2,\)"):
        scaler().update({"w": 1.0}, scaler().init({"w": jnp.ones(2)}), {"w": jnp.ones(2)})


def test_the_config_is_a_value_whose_bounds_hold_the_first_scale():
    config = oa.LossScaleConfig(2.0**30)
    assert dataclasses.astuple(config) == (2.0**30, 2, 2, 2000, 1, 2.0**30, 1)
    assert len({config, oa.LossScaleConfig(2.0**30)}) == 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.init_scale = 1.0


def test_other_transformations_get_only_the_documented_keywords():
    seen = set()

    def spy(grads, state, params=None, **keywords):
        seen.update(keywords)
        return grads, state

    transformation = optax.GradientTransformationExtraArgs(optax.init_empty_state, spy)
    for tx in (
        oa.accumulate(optax.chain(scaler(), transformation), 2),
        scaler(optax.chain(transformation, oa.accumulate(MEAN, 2))),
    ):
        jax.eval_shape(lambda tx=tx: oa.flush(tx, tx.update(1.0, tx.init(0.0), weight=1)[1]))
    assert seen == {"weight", "value", "flush", "optax_accum"}


def test_a_flush_passes_through_a_conditional_of_optaxs():
    tx = optax.apply_if_finite(oa.accumulate(MEAN, 3), 5)
    update, state = oa.flush(tx, feed(tx, [(2, 1)])[1][0])
    assert (update, state.inner_state.totals.total_micro_batches) == (2, 1)
