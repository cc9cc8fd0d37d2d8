"""A run changes its wrappers and still ends where plain Optax does on the whole batches."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    INF,
    assert_close,
    feed,
    full_batch,
    make_batch,
    make_mesh,
    make_params,
    mapped_step,
    mean_loss,
    micro_step,
    place,
    replicate,
    sweep,
    take,
)

import optax_accum as oa

RATE = optax.linear_schedule(0.3, 0.05, 4)
CLIP = optax.clip_by_global_norm(5.0)
# With so large an epsilon, Adam is sensitive to the size of the gradient.
ADAM = optax.adam(RATE, eps=1.0)
OPTIMIZER, MEAN = optax.chain(CLIP, ADAM), optax.identity()
BATCHES = [make_batch(4, seed, lengths=[9, 1, 2, 5]) for seed in range(3)]
HALVES = [take(batch, rows) for batch in BATCHES for rows in (slice(2), slice(2, 4))]


def scaled(inner, scale=1024.0, dtype=jnp.float32):
    return oa.dynamic_loss_scale(inner, oa.LossScaleConfig(scale), compute_dtype=dtype)


SET_UPS = {
    "plain": lambda: oa.accumulate(OPTIMIZER, 2),
    "fixed": lambda: oa.accumulate(OPTIMIZER, 2, loss_scale=48.0),
    "scaler": lambda: oa.accumulate(scaled(OPTIMIZER), 2),
    "around": lambda: scaled(oa.accumulate(OPTIMIZER, 2), 64.0),
    "all": lambda: oa.accumulate(
        scaled(oa.skip_spikes(optax.chain(CLIP, oa.track_norms(ADAM, learning_rates=RATE))), 8.0),
        2,
        track_noise=True,
    ),
}


def train(tx, params, state, batches):
    step = jax.jit(micro_step(tx), donate_argnums=(0, 1))
    for batch in batches:
        params, state = step(params, state, batch)
    return params, state


def assert_on_course(params):
    assert_close(params, full_batch(OPTIMIZER, make_params(), BATCHES), start=make_params())


@pytest.mark.parametrize(
    ("before", "after"),
    sweep(
        [(a, b) for a in SET_UPS for b in SET_UPS if a != b],
        quick=[("fixed", "all"), ("scaler", "plain")],
    ),
)
def test_wrappers_come_and_go_in_the_middle_of_a_window(before, after):
    old, new = SET_UPS[before](), SET_UPS[after]()
    params, state = train(old, make_params(), old.init(make_params()), HALVES[:3])
    params, state = train(new, params, oa.carry_over(state, new.init(params)), HALVES[3:])
    assert_on_course(params)
    m = oa.metrics(state)
    assert (m.accumulation.total_updates, int(m.lifetime_weight)) == (3, 51)
    if after == "all":
        assert m.step.step == 3 and np.isclose(m.step.learning_rates, RATE(2))


@pytest.mark.parametrize(
    "old",
    [OPTIMIZER, optax.MultiSteps(OPTIMIZER, 1), optax.chain(CLIP, optax.MultiSteps(ADAM, 1))],
    ids=["bare", "MultiSteps", "clipping outside"],
)
def test_moments_and_clocks_come_from_optax_and_go_back(old):
    def advance(params, state, batch):
        updates, state = old.update(
            jax.grad(mean_loss, has_aux=True)(params, batch)[0], state, params
        )
        return optax.apply_updates(params, updates), state

    advance, new = jax.jit(advance), SET_UPS["all"]()
    params, state = advance(make_params(), old.init(make_params()), BATCHES[0])
    params, state = train(new, params, oa.carry_over(state, new.init(params)), HALVES[2:4])
    assert oa.metrics(state).accumulation.total_updates == oa.metrics(state).step.step == 2
    assert_on_course(advance(params, oa.carry_over(state, old.init(params)), BATCHES[2])[0])


def test_a_scale_is_kept_unless_the_dtype_changes():
    _, states = feed(oa.accumulate(scaled(MEAN, 8.0), 2), [(INF, 1), (0, 1), (4 * 1, 1)])
    for dtype, scale in [(jnp.float32, 4), (jnp.float16, 512)]:
        new = oa.accumulate(scaled(MEAN, 512.0, dtype), 2)
        state = oa.carry_over(states[-1], new.init(0.0))
        assert (oa.scale_loss(1.0, state), oa.metrics(state).precision.total_skipped) == (scale, 1)
        assert feed(new, [(5 * scale, 3)], state)[0] == [4]


def test_a_window_that_was_not_measured_stays_out_of_the_noise_scale():
    old, new = oa.accumulate(MEAN, 3), oa.accumulate(MEAN, 3, track_noise=True)
    state = oa.carry_over(feed(old, [(50, 1)])[1][-1], new.init(0.0))
    later = [(1, 1), (2, 1), (4, 1)]
    actual = feed(new, [(1, 1), (3, 1), *later], state)[1][-1]
    assert oa.metrics(actual).noise_scale == oa.metrics(feed(new, later)[1][-1]).noise_scale


def test_a_run_without_a_buffer_finishes_the_window():
    new = oa.accumulate(MEAN, 1)
    state = oa.carry_over(feed(oa.accumulate(MEAN, 4), [(1, 1)])[1][-1], new.init(0.0))
    assert feed(new, [(5, 3), (7, 1)], state)[0] == [4, 7]


@pytest.mark.parametrize("how", sweep(["shard_map", "pmap"], ["shard_map"]))
def test_per_device_sums_stay_where_they_are(how):
    mesh, params, state = make_mesh((2,)), make_params(), None
    params = place(params, mesh) if how == "shard_map" else replicate(params, 2)
    for inner, batches in [(OPTIMIZER, HALVES[:3]), (scaled(OPTIMIZER), HALVES[3:])]:
        tx = oa.accumulate(inner, 2, axis_name="data")
        fresh = oa.init_sharded(tx, params) if how == "shard_map" else jax.pmap(tx.init)(params)
        state = fresh if state is None else oa.carry_over(state, fresh)
        for ours, wanted in zip(*map(jax.tree.leaves, (state, fresh)), strict=True):
            assert ours.sharding.is_equivalent_to(wanted.sharding, ours.ndim)
        step = (
            mapped_step(tx, mesh, state) if how == "shard_map" else jax.pmap(micro_step(tx), "data")
        )
        for batch in batches:
            batch = batch if how == "shard_map" else jax.tree.map(lambda x: x[:, None], batch)
            params, state = step(params, state, batch)
    assert_on_course(params if how == "shard_map" else take(params, 0))


@pytest.mark.slow
def test_an_open_window_of_hundreds_of_split_arrays_is_carried_without_a_hang():
    ones = np.ones((256, 256), "f4")
    params = place({str(n): ones for n in range(400)}, make_mesh((2,)), "data")
    old, new = oa.accumulate(MEAN, 2), oa.accumulate(MEAN, 3)
    _, state = jax.jit(old.update)(params, oa.init_sharded(old, params), weight=2.0)
    carried = oa.carry_over(state, oa.init_sharded(new, params))
    assert_close(carried.window, state.window)


def test_nnx_and_half_precision_moments(nnx):
    model = nnx.Linear(2, 2, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    old = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
    old.update(model, nnx.state(model))
    new = nnx.Optimizer(model, oa.accumulate(optax.adam(0.1), 2), wrt=nnx.Param)
    new.opt_state = oa.carry_over(old.opt_state, new.opt_state)
    moment, before = (x[0].mu["kernel"][...] for x in (new.opt_state.inner_state, old.opt_state))
    assert moment.dtype == jnp.float32 and (moment == before).all() and moment.any()
    new.update(model, nnx.state(model), weight=1, flush=True)
    with pytest.raises(ValueError, match="Pass the run's state first"):
        oa.carry_over(old.opt_state, new.opt_state)
    assert oa.metrics(new.opt_state).accumulation.total_updates == 2
    with pytest.raises(ValueError, match="would be rounded to bfloat16"):
        oa.carry_over(new.opt_state, nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param).opt_state)


@pytest.mark.parametrize(
    ("old", "gradient", "new", "message"),
    [
        (optax.MultiSteps(MEAN, 2), 1, oa.accumulate(MEAN, 2), "mini_step is 0"),
        (oa.accumulate(MEAN, 2), 1, MEAN, "no `accumulate`"),
        (oa.accumulate(MEAN, 2), 1, optax.MultiSteps(MEAN, 2), "MultiSteps has no weights"),
        (oa.accumulate(MEAN, 2), 1, oa.accumulate(MEAN, 2, axis_name="data"), "other devices"),
        (oa.accumulate(scaled(MEAN), 2), INF, oa.accumulate(MEAN, 2), "not be finite"),
        (oa.accumulate(MEAN, 2), 1e37, oa.accumulate(scaled(MEAN), 2), "not be finite"),
        (oa.accumulate(ADAM, 2), 1, oa.accumulate(optax.lion(RATE), 2), "nu: expected nothing"),
    ],
)
def test_what_cannot_be_kept_exactly_raises(old, gradient, new, message):
    with pytest.raises(ValueError, match=message):
        oa.carry_over(feed(old, [(gradient, 1)])[1][-1], new.init(jnp.zeros(())))


def test_misuse_is_named():
    state = ADAM.init(jnp.zeros(2))
    with pytest.raises(TypeError, match=r"tx.init\(params\)"):
        oa.carry_over(state, ADAM)
    with pytest.raises(TypeError, match="Outside jit"):
        jax.jit(oa.carry_over)(state, state)
    with pytest.raises(ValueError, match=r"expected shape \(3,\), got shape \(2,\)"):
        oa.carry_over(state, ADAM.init(jnp.zeros(3)))


def test_an_injected_setting_that_differs_raises_until_one_is_chosen():
    old, new = (optax.inject_hyperparams(optax.sgd)(rate) for rate in (1.0, 0.1))
    tx = oa.accumulate(new, 1)
    with pytest.raises(ValueError, match=r"injected learning_rate is 1.0 in the old state"):
        oa.carry_over(old.init(0.0), tx.init(0.0))
    chosen = optax.tree.set(old.init(0.0), learning_rate=jnp.float32(0.1))
    assert feed(tx, [(1, 1)], oa.carry_over(chosen, tx.init(0.0)))[0] == [pytest.approx(-0.1)]
