import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    INF,
    NAN,
    assert_close,
    make_mesh,
    make_params,
    place,
    sweep,
)

import optax_accum as oa

HALF = jnp.bfloat16
LARGEST = float(jnp.finfo(HALF).max)
AS_GIVEN = oa.stochastic_rounding(optax.identity())


def exact(tree):
    return jax.tree.map(lambda x: np.asarray(x, np.float64), tree)


def train(tx, params, grads, steps=1, state=None):
    def step(carry, _):
        updates, state = tx.update(grads, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    start = params, tx.init(params) if state is None else state
    return jax.jit(lambda start: jax.lax.scan(step, start, length=steps)[0])(start)


def test_the_mean_of_many_roundings_is_exact_for_updates_of_any_size():
    """Also where an update is far larger than the parameter, or nearly cancels it."""
    rng, draws = np.random.default_rng(0), 20_000
    starts = exact(HALF(rng.normal(size=240) * 10.0 ** rng.uniform(-6, 3, 240)))
    ratios = [*rng.choice([-1, 1], 200) * 10.0 ** rng.uniform(-4, 4, 200), *rng.normal(-1, 0.1, 40)]
    moves = np.float32(starts * ratios)
    tiled = np.ones((draws, 1), np.float32)
    actual = exact(train(AS_GIVEN, HALF(starts * tiled), moves * tiled)[0])
    wanted = starts + moves
    last_bit = 2.0 ** (np.floor(np.log2(np.maximum(abs(wanted), abs(moves)))) - 7)
    assert (abs(actual - wanted) < 3 * last_bit).all()
    errors = (actual.mean(0) - wanted) / (actual.std(0) + 1e-3 * last_bit) * draws**0.5
    assert abs(errors).max() < 4.5
    small = abs(np.array(ratios)) < 0.4
    assert (abs(actual - wanted) < last_bit)[:, small].all()


def test_thousands_of_updates_far_below_the_last_bit_add_up():
    params, sgd = jnp.ones(4096, HALF), optax.sgd(1e-5)  # The last bit is 400 times that.
    assert (train(sgd, params, params, 5000)[0] == 1).all()
    actual = exact(train(oa.stochastic_rounding(sgd), params, params, 5000)[0])
    assert actual.mean() == pytest.approx(0.95, abs=1e-3)
    # As for independent draws. Bits that came again at each step would spread far more.
    assert actual.std() == pytest.approx((0.05 * 2.0**-8) ** 0.5, rel=0.05)


def test_adams_second_moment_decays():
    params, adam = jnp.ones(4096, HALF), optax.adam(0.0)
    for tx, decay in [(adam, 1), (oa.stochastic_rounding(adam), 0.999**2000)]:
        state = optax.tree.set(tx.init(params), nu=params)
        nu = optax.tree.get(train(tx, params, 0 * params, 2000, state)[1], "nu")
        assert nu.dtype == HALF and exact(nu).mean() == pytest.approx(decay, rel=0.01)


def test_leaves_seeds_and_moments_round_independently():
    ones = jnp.ones(20_000, HALF)
    params, half_a_bit = {"a": ones, "b": ones}, jnp.full(ones.shape, 2.0**-8)

    def draws(seed):
        tx = oa.stochastic_rounding(optax.trace(1.0), seed)
        state = optax.tree.set(tx.init(params), trace=params)
        moved, state = train(
            tx, optax.tree.zeros_like(params), dict.fromkeys("ab", half_a_bit), 1, state
        )
        return exact(jax.tree.leaves((moved, oa.inner_state(state))))

    actual = np.array([*draws(0), *draws(1)])
    actual = np.concatenate(
        [actual[:, 1:], actual[:1, :-1]]
    )  # And each element with its neighbour.
    assert abs(np.corrcoef(actual) - np.eye(9)).max() < 0.03


def test_infinities_nans_and_the_largest_numbers_keep_their_meaning():
    odd_nans = np.array([0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF], np.uint32).view(np.float32)
    cases = [
        *[(x, 0, x) for x in (0, 1, LARGEST, -LARGEST, INF, -INF, NAN)],
        *[(1, x, x) for x in (INF, -INF, NAN, *odd_nans)],
        *[(LARGEST, 1e36, LARGEST), (-LARGEST, -1e36, -LARGEST), (0, 3.4e38, LARGEST)],
        *[(LARGEST, LARGEST, INF), (INF, -1, INF), (INF, -INF, NAN), (LARGEST, -LARGEST, 0)],
    ]
    starts, moves, wanted = (np.tile(np.array(x, np.float32), (200, 1)) for x in zip(*cases))
    tx = oa.stochastic_rounding(optax.trace(1.0))
    np.testing.assert_array_equal(exact(train(AS_GIVEN, HALF(starts), moves)[0]), wanted)
    state = optax.tree.set(tx.init(HALF(starts)), trace=HALF(starts))
    state = train(tx, HALF(starts), moves, 1, state)[1]
    np.testing.assert_array_equal(exact(oa.inner_state(state).trace), wanted)


def test_float32_leaves_are_untouched_and_no_dtype_changes():
    params = make_params() | {"half": jnp.ones(3, HALF), "scalar": jnp.ones((), HALF)}
    adam = optax.adamw(1e-2)
    (ours, state), (theirs, plain) = (
        train(tx, params, params, 3) for tx in (oa.stochastic_rounding(adam), adam)
    )
    chex.assert_trees_all_equal_dtypes((ours, oa.inner_state(state)), (theirs, plain))
    chex.assert_trees_all_equal(ours["body"], theirs["body"])
    updates, _ = AS_GIVEN.update(params, AS_GIVEN.init(params), params)
    chex.assert_trees_all_equal_dtypes(updates, params)


OPTIMIZERS = {
    "adamw": lambda: optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(3e-4)),
    "injected": lambda: optax.inject_hyperparams(optax.adamw)(3e-4),
    "adafactor": lambda: optax.adafactor(1e-3, min_dim_size_to_factor=8),
    "muon": lambda: optax.contrib.muon(1e-3),
    "lion": lambda: optax.lion(3e-4),
    "schedule_free": lambda: optax.contrib.schedule_free_sgd(1e-3),
    "finite": lambda: optax.apply_if_finite(optax.sgd(1e-3, 0.9), 3),
}


@pytest.mark.parametrize("name", sweep(OPTIMIZERS, quick=["adamw", "injected"]))
def test_any_optimizer_moves_as_it_does_in_float32(name):
    rng, optimizer = np.random.default_rng(0), OPTIMIZERS[name]()
    start, grads = (HALF(rng.normal(size=(64, 256))) for _ in range(2))
    wanted = train(optimizer, *(x.astype(jnp.float32) for x in (start, grads)), 30)[0]
    actual = train(oa.stochastic_rounding(optimizer), start, grads, 30)[0]
    actual, wanted = (exact(x) - exact(start) for x in (actual, wanted))
    assert np.vdot(actual, wanted) / np.vdot(wanted, wanted) == pytest.approx(1, abs=0.04)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda tx: oa.accumulate(oa.dynamic_loss_scale(oa.skip_spikes(tx)), 1, dtype=HALF),
        lambda tx: oa.accumulate(optax.apply_if_finite(tx, 3), 1, dtype=HALF),
        lambda tx: optax.with_extra_args_support(optax.apply_if_finite(tx, 3)),
    ],
    ids=["ours", "both", "optax"],
)
def test_a_skipped_update_moves_nothing(wrap):
    tx, params = wrap(oa.stochastic_rounding(optax.adam(1e-3))), HALF(make_params()["head"])
    update = jax.jit(lambda grads, state: tx.update(grads, state, params, weight=3))
    _, before = update(params, tx.init(params))
    updates, after = update(params.at[0, 0].set(NAN), before)
    assert not updates.any() and optax.tree.get(before, "mu").dtype == HALF
    for field in ("mu", "nu", "count", "draws"):
        chex.assert_trees_all_equal(*(optax.tree.get(x, field) for x in (before, after)))


@pytest.mark.parametrize("way", sweep(["auto", "explicit", "shard_map"], ["explicit", "shard_map"]))
def test_the_bits_are_the_same_on_any_mesh(way):
    rng, tx = np.random.default_rng(0), oa.stochastic_rounding(optax.sgd(2.0**-10, 0.5))
    specs = {
        "rows": jax.P("b"),
        "both": jax.P("b", "a"),
        "last": jax.P(None, ("a", "b")),
        "no": jax.P(),
    }
    params, grads = ({x: HALF(rng.normal(size=(16, 24))) for x in specs} for _ in range(2))

    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    wanted = jax.jit(step)(*step(params, tx.init(params), grads), grads)
    mesh = make_mesh((2, 4), ("a", "b"), explicit=way == "explicit")
    params, grads = ({x: place(t[x], mesh, *specs[x]) for x in specs} for t in (params, grads))
    state = oa.init_sharded(tx, params)
    if way == "shard_map":
        given = jax.tree.map(lambda x: x.sharding.spec, (params, state, grads))
        step = jax.shard_map(step, mesh=mesh, in_specs=given, out_specs=given[:2])
    step = jax.jit(step)
    chex.assert_trees_all_equal(*jax.device_get((step(*step(params, state, grads), grads), wanted)))


def test_the_derivative_is_that_of_the_expected_update():
    def moved(rate):
        tx, params = oa.stochastic_rounding(optax.sgd(rate)), jnp.ones(4, HALF)
        return tx.update(3 * params, tx.init(params), params)[0].sum(dtype=jnp.float32)

    assert jax.grad(moved)(1e-4) == -12


def test_optax_finds_the_moments_and_settings_stay_exact_inside_accumulate():
    def build(b2):
        return oa.stochastic_rounding(optax.adam(0.1, b2=b2))

    params, tx = {"w": jnp.ones(2, HALF)}, build(0.999)
    state = optax.tree_map_params(tx, lambda x: x + 1, tx.init(params))
    assert (optax.tree.get(state, "nu")["w"].tolist(), state.draws) == ([1, 1], 0)
    tx = oa.accumulate(optax.chain(optax.trace(0.9), optax.inject_hyperparams(build)(0.999)), 2)
    state = tx.init(params)
    assert optax.tree.get(state, "b2") == np.float32(0.999)
    assert [optax.tree.get(state, x)["w"].dtype for x in ("trace", "mu")] == [jnp.float32, HALF]


def test_an_nnx_model_gets_the_same_bits_in_a_loop_and_in_the_fused_step(nnx):
    def loss_fn(model, x):
        return model(x).astype(jnp.float32).sum(1).mean(), len(x)

    def start():
        model = nnx.Linear(8, 32, param_dtype=HALF, rngs=nnx.Rngs(0))
        tx = oa.accumulate(oa.stochastic_rounding(optax.sgd(1e-3, 0.9)), 2, dtype=HALF)
        return model, nnx.Optimizer(model, tx, wrt=nnx.Param)

    @nnx.jit
    def add(model, optimizer, x):
        optimizer.update(model, nnx.grad(lambda m: loss_fn(m, x)[0])(model), weight=len(x))

    rows, fused, looped = HALF(np.arange(32).reshape(4, 8) % 5), start(), start()
    nnx.jit(oa.nnx.make_step(loss_fn))(*fused, rows)
    for x in np.split(rows, 2):
        add(*looped, x)
    chex.assert_trees_all_equal(nnx.state(fused[0]), nnx.state(looped[0]))
    assert_close(exact(fused[0].bias[...]), np.full(32, -1e-3), 1e-2)
