"""A sum of gradients that is stored in bfloat16."""

import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    assert_close,
    data_parallel,
    full_batch,
    make_batch,
    make_mesh,
    make_params,
    mapped_step,
    mean_loss,
    micro_step,
    momentum,
    place,
    sweep,
    take,
)

import optax_accum as oa
from optax_accum.checkpoint import Checkpointer

HALF = jnp.bfloat16


def both(optimizer, steps, **options):
    return oa.accumulate(oa.stochastic_rounding(optimizer), steps, dtype=HALF, **options)


def halved(tree):
    return optax.tree.cast(tree, HALF)


def test_a_sum_of_2048_microbatches_does_not_stall():
    rng = np.random.default_rng(0)
    grads, weights = np.float32(rng.normal(1, 1, (2048, 2000))), rng.integers(1, 999, 2048)
    tx = oa.accumulate(optax.identity(), 2048, dtype=HALF)

    def add(state, given):
        return tx.update(given[0], state, weight=given[1], value=3.0)[::-1]

    state, means = jax.lax.scan(add, tx.init(grads[0]), (grads, weights))
    ratios = np.float64(means[-1]) / np.average(np.float64(grads), 0, weights)
    assert abs(ratios.mean() - 1) < 0.005 and ratios.std() < 0.07
    m = oa.metrics(state)
    assert (state.buffer.dtype, m.window.dtype, means.dtype) == (HALF, HALF, jnp.float32)
    assert (m.weight, m.loss, m.window.loss_scale.dtype) == (weights.sum(), 3, jnp.float32)


WAYS = ["loop", "fused", "loop, axis_name", "fused, axis_name", "data_axis", "data_axis, explicit"]


@pytest.mark.parametrize("way", sweep(WAYS, quick=["fused", "loop, axis_name", "data_axis"]))
def test_each_path_is_unbiased_over_many_windows_and_all_reduces_in_float32(way):
    """The batch is the same each time, so random bits that came again would show as a bias."""
    rows = np.float32(np.random.default_rng(0).normal(1, 1, (16, 96)))
    params, mesh = jnp.zeros(96), make_mesh((4,), explicit="explicit" in way)
    axis = "data" if "axis_name" in way else None
    tx = oa.accumulate(optax.sgd(1.0), 4, dtype=HALF, axis_name=axis)

    def loss_fn(params, rows):
        return (rows * params).sum(1).mean(), len(rows)

    def looped(params, state, rows):
        for part in jnp.split(rows, 4):
            params, state = micro_step(tx, loss_fn)(params, state, part)
        return params, state

    def fused(*given):
        return oa.make_step(loss_fn, tx, data_axis="data" if "data_axis" in way else None)(*given)[
            :2
        ]

    step, batch, state = looped if "loop" in way else fused, rows, tx.init(params)
    if "axis" in way:
        params, batch = place(params, mesh), place(rows, mesh, "data")
        state = oa.init_sharded(tx, params)
    if axis:
        specs = jax.P(), oa.state_specs(state)
        step = jax.shard_map(step, mesh=mesh, in_specs=(*specs, jax.P("data")), out_specs=specs)
    step, wanted = jax.jit(step), -np.float64(rows).mean(0)
    text = step.lower(params, state, batch).compile().as_text()
    reduced_dtypes = re.findall(r"(\w+)\[(?:1,)?96\][^=]* all-reduce\(", text)
    assert set(reduced_dtypes) == ({"f32"} if "axis" in way else set())

    once = step(params, state, batch)[0]
    assert 1e-3 < np.linalg.norm(once - wanted) / np.linalg.norm(wanted) < 1e-2
    for _ in range(200):
        params, state = jax.block_until_ready(step(params, state, batch))
    assert_close(np.float64(params) / 200, wanted, 6e-4)
    assert len({np.asarray(x.data).tobytes() for x in params.addressable_shards}) == 1


@pytest.mark.slow
def test_devices_add_up_what_bfloat16_could_not():
    """In bfloat16, 256 + 1 is 256."""
    tx = oa.accumulate(optax.identity(), 1, dtype=HALF, axis_name="data", reduction="sum")

    def mean(grad):
        return tx.update(grad, tx.init(grad), weight=1)[0]

    actual = jax.vmap(mean, axis_name="data")(jnp.array([256.0, 1.0, -256.0, 0.0]))
    assert actual.tolist() == [0.25] * 4


def test_all_three_paths_give_the_same_bits_with_mixed_dtypes():
    params = halved(make_params()) | {"gain": jnp.ones(4)}
    rows, tx = make_batch(4)["x"][:, 0, 0], both(oa.scale_by_weight_schedule(lambda _: -1e-3), 4)

    def loss_fn(params, x):  # Its gradient is exact, however it is compiled.
        return sum(p.astype(jnp.float32).sum() for p in jax.tree.leaves(params)) * x[0], 2

    def applying(params, state, x):
        grads, weight = jax.grad(loss_fn, has_aux=True)(params, x)
        return oa.apply_gradients(tx, grads, state, params, weight=weight)

    wanted = jax.jit(oa.make_step(loss_fn, tx))(params, tx.init(params), rows)[0]
    assert (wanted["head"] != params["head"]).any()
    for step in map(jax.jit, (micro_step(tx, loss_fn), applying)):
        run = params, tx.init(params)
        for x in rows:
            run = step(*run, x[None])
        chex.assert_trees_all_equal(run[0], wanted, strict=True)


@pytest.mark.slow
def test_parameters_that_shard_map_splits_are_rounded_without_an_error():
    mesh, tx = make_mesh((4,)), both(optax.sgd(2.0**-8), 1, axis_name="data")
    params = place(jnp.ones(4096, HALF), mesh, "data")

    def loss_fn(shard, x):
        return jax.lax.all_gather(shard, "data", tiled=True).sum(dtype=jnp.float32) * x.mean(), 1

    specs = jax.P("data"), jax.P()
    step = jax.shard_map(
        lambda *x: oa.make_step(loss_fn, tx)(*x)[:2],
        mesh=mesh,
        in_specs=(*specs, jax.P("data")),
        out_specs=specs,
    )
    actual = np.float64(jax.jit(step)(params, tx.init(params), jnp.full(4, 0.5))[0]).reshape(4, -1)
    assert actual.mean() == pytest.approx(1 - 2.0**-9, abs=1e-4)
    assert abs(np.corrcoef(actual) - np.eye(4)).max() < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("option", ["buckets", "terms", "whole_batch", "replay", "mapped"])
def test_the_steps_other_options_give_the_whole_batchs_update(option):
    params, batch, loss_fn, options = make_params(), make_batch(8), mean_loss, {}
    inner = momentum()
    if option == "buckets":
        options = {"buckets": oa.Buckets(lambda x: x["mask"].sum(1), (2, 9), 18)}
    elif option == "terms":
        loss_fn = lambda *x: tuple({"only": y} for y in mean_loss(*x))  # noqa: E731
    elif option == "whole_batch":
        encode = lambda p, x: (jnp.stack([mean_loss(p, x)[0], 1]) * x["mask"].sum(), 1)  # noqa: E731
        loss_fn = oa.whole_batch(encode, lambda _, sums: sums[0] / sums[1], reduction="sum")
    elif option == "replay":
        inner = oa.dynamic_loss_scale(inner, oa.LossScaleConfig(2.0**20))
        options = {"max_replays": 9}
    tx = oa.accumulate(inner, 2, dtype=HALF, axis_name="data" if option == "mapped" else None)
    step = oa.make_step(loss_fn, tx, **options)
    step = data_parallel(step, make_mesh((2,))) if option == "mapped" else jax.jit(step)
    actual = step(params, tx.init(params), batch)[0]
    assert_close(actual, full_batch(momentum(), params, [batch]), 1e-2, start=params)


def test_complex_leaves_and_fp8_state_are_not_rounded():
    tx = oa.accumulate(optax.identity(), 2, dtype=HALF)
    grads = {"z": jnp.complex64(1.001j), "_overwrite_with_gradient": jnp.float32(1.001)}
    params = optax.tree.zeros_like(grads)
    _, state = tx.update(grads, tx.init(params), params, weight=1)
    chex.assert_trees_all_equal(oa.flush(tx, state, params)[0], grads)


def test_a_resume_in_mid_window_is_exact_on_another_mesh(tmp_path):
    rng, tx = np.random.default_rng(0), both(optax.sgd(2.0**-8, 0.5), 2)
    params, *grads = HALF(rng.normal(size=(6, 8, 16)))
    step = jax.jit(lambda run, x: oa.apply_gradients(tx, x, run[1], run[0], weight=2))

    def go_on(run, grads):
        for x in grads:
            run = step(run, np.asarray(x))
        return run

    def start(*spec):
        placed = place(params, make_mesh((2 * len(spec),)), *spec)
        return placed, oa.init_sharded(tx, placed)

    with Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(3, go_on(start("data"), grads[:3]))
        actual = go_on(checkpointer.restore(start(None, "data")), grads[3:])
    wanted = go_on((params, tx.init(params)), grads)
    chex.assert_trees_all_equal(*jax.device_get((actual, wanted)))


@pytest.mark.slow
def test_per_device_sums_finish_on_one_device(tmp_path):
    mesh, params, batch = make_mesh((4,)), make_params(), make_batch(8)
    many, one = (oa.accumulate(momentum(), 2, dtype=HALF, axis_name=x) for x in ("data", None))
    state = oa.init_sharded(many, place(params, mesh))
    _, state = mapped_step(many, mesh, state)(params, state, take(batch, slice(4)))
    with Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, state)
        state = checkpointer.restore(one.init(params))
    actual, _ = jax.jit(micro_step(one))(params, state, take(batch, slice(4, 8)))
    assert_close(actual, full_batch(momentum(), params, [batch]), 1e-2, start=params)


def test_a_saved_run_moves_to_bfloat16_and_back_in_mid_window(tmp_path):
    params = jnp.zeros(64)
    grads = np.float32(np.random.default_rng(0).normal(size=(6, 64)))
    full = oa.accumulate(optax.sgd(1.0, 0.5), 2, loss_scale=3.0)
    half = both(optax.sgd(1.0, 0.5), 2)

    def go_on(tx, run, grads):
        step = jax.jit(lambda run, x: oa.apply_gradients(tx, x, run[1], run[0], weight=1))
        for x in grads:
            run = step(run, x * run[1].window.loss_scale)
        return run

    def moved(run, number, tx, dtype):
        start = params.astype(dtype)
        with Checkpointer(tmp_path) as checkpointer:
            checkpointer.save(number, run)
            with pytest.raises(ValueError, match=r"as it was saved, and then use .*carry_over"):
                checkpointer.restore((start, tx.init(start)))
            saved, state = checkpointer.restore(jax.eval_shape(lambda: run))
        state = oa.carry_over(state, tx.init(start))
        chex.assert_trees_all_equal_dtypes(state, tx.init(start))
        return saved.astype(dtype), state

    run = moved(go_on(full, (params, full.init(params)), grads[:3]), 1, half, HALF)
    assert optax.tree.get(run[1], "draws") == 1
    run = go_on(full, moved(go_on(half, run, grads[3:5]), 2, full, jnp.float32), grads[5:])
    means = np.float64(grads).reshape(3, 2, 64).mean(1)
    assert_close(run[0], -np.array([1.75, 1.5, 1]) @ means, 1e-2)
    assert oa.metrics(run[1]).accumulation.total_updates == 3


@pytest.mark.slow
def test_the_budget_sees_the_saving():
    def loss_fn(params, x):
        x, _ = jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x.astype(params.dtype), params)
        return x.mean(dtype=jnp.float32), len(x)

    def fit(tx, dtype):
        def build(size):
            step = oa.make_step(loss_fn, tx, microbatch_size=size)
            return jax.jit(step, donate_argnums=(0, 1))

        params, batch = (jax.ShapeDtypeStruct(x, dtype) for x in [(32, 256, 256), (512, 256)])
        state, limit = jax.eval_shape(tx.init, params), 3.9 * 4 * params.size
        return oa.fit_microbatch_size(build, params, state, batch, memory_limit=limit, sizes=[8])

    assert fit(both(optax.adam(1e-3), 8), HALF) == 8
    with pytest.raises(ValueError, match=r"No size fits.*stochastic_rounding"):
        fit(optax.adam(1e-3), jnp.float32)
