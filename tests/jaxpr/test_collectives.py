"""Models whose gradients cross the devices that share a window."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, gradient_all_reduces, make_batch, make_mesh, make_params, place
from jax import lax

import optax_accum as oa

MEAN = optax.identity()
P = jax.P


def sequence_loss(params, batch, gather=lambda x: lax.all_gather(x, "seq", axis=1, tiled=True)):
    """Each position sees the mean of its whole sequence."""
    x = jnp.tanh(batch["x"].astype(params["head"].dtype) @ params["body"]["w"])
    out = (x + gather(x).mean(1, keepdims=True)) @ params["head"]
    errors = ((out.astype(jnp.float32) - batch["y"]) ** 2).mean(-1)
    return (errors * batch["mask"]).sum() / batch["mask"].sum(), batch["mask"].sum()


def sequence_gradient(params, batch):
    return jax.jit(jax.grad(lambda p: sequence_loss(p, batch, lambda x: x)[0]))(params)


def on_sequence_shards(step, tx, batch):
    params, mesh = make_params(), make_mesh((2, 3), ("data", "seq"))
    specs = {"in_specs": (P(), P("data", "seq")), "out_specs": P()}
    run = jax.shard_map(lambda p, b: step(p, tx.init(p), b)[0], mesh=mesh, **specs)
    compiled = jax.jit(run).lower(params, batch).compile()
    return optax.tree.sub(compiled(params, batch), params), compiled.as_text()


def loop(tx, loss_fn=sequence_loss, **options):
    def step(params, state, batch):
        grad_fn = oa.value_and_grad(loss_fn, state, has_aux=True, **options)
        (_, count), grads = grad_fn(params, batch)
        return oa.apply_gradients(tx, grads, state, params, weight=count, flush=True)

    return step


@pytest.mark.parametrize("lengths", [[9, 8, 7, 7], [9, 4, 1, 0]], ids=["unequal", "empty shards"])
@pytest.mark.parametrize("path", ["make_step", "loop"])
def test_sequence_parallelism_is_exact(path, lengths):
    tx, batch = oa.accumulate(MEAN, 2, axis_name=("data", "seq")), make_batch(4, lengths=lengths)
    step = (
        oa.make_step(sequence_loss, tx)
        if path == "make_step"
        else loop(tx, weight=lambda n: n, reduction="mean")
    )
    gradient, text = on_sequence_shards(step, tx, batch)
    assert_close(gradient, sequence_gradient(make_params(), batch), 1e-6)
    assert path == "loop" or gradient_all_reduces(text) == ["ENTRY"]


def test_a_summed_loss_is_exact_in_the_loop():
    def summed(params, batch):
        loss, count = sequence_loss(params, batch)
        return jnp.where(count > 0, loss * count, 0), count

    tx = oa.accumulate(MEAN, 2, reduction="sum", axis_name=("data", "seq"))
    batch = make_batch(4, lengths=[9, 4, 1, 0])
    gradient, _ = on_sequence_shards(
        loop(tx, summed, weight=lambda n: n, reduction="sum"), tx, batch
    )
    assert_close(gradient, sequence_gradient(make_params(), batch), 1e-6)


def test_large_weights_cost_float16_no_headroom():
    def heavy_loss(params, batch):
        loss, count = sequence_loss(params, batch)
        return loss, 100_000 * count

    inner = oa.dynamic_loss_scale(MEAN, oa.LossScaleConfig(4096.0))
    tx, batch = (
        oa.accumulate(inner, 2, axis_name=("data", "seq")),
        make_batch(4, lengths=[9, 4, 1, 2]),
    )
    gradient, _ = on_sequence_shards(oa.make_step(heavy_loss, tx), tx, batch)
    assert_close(gradient, sequence_gradient(make_params(), batch), 5e-3)


def test_the_loop_raises_without_the_weight():
    tx = oa.accumulate(MEAN, 2, axis_name=("data", "seq"))
    with pytest.raises(ValueError, match=r"collective.*weight=lambda"):
        on_sequence_shards(loop(tx), tx, make_batch(4))


def test_the_weight_needs_its_reduction():
    with pytest.raises(ValueError, match="also pass the reduction"):
        oa.value_and_grad(sequence_loss, (), weight=1)


def test_the_noise_scale_raises_where_its_samples_are_mixed():
    tx = oa.accumulate(MEAN, 2, axis_name=("data", "seq"), track_noise=True)
    with pytest.raises(ValueError, match="track_noise"):
        on_sequence_shards(oa.make_step(sequence_loss, tx), tx, make_batch(4))


@pytest.mark.filterwarnings("error")
def test_a_collective_that_carries_no_gradient_is_allowed():
    tx = oa.accumulate(MEAN, 1, axis_name="data")

    def gradient(x):
        return oa.value_and_grad(lambda p: p * lax.psum(x, "data"), tx.init(0.0))(0.0)[1]

    assert jax.vmap(gradient, axis_name="data")(jnp.array([1.0, 2.0])).tolist() == [3, 3]


def expert_loss(params, batch):
    """Device d holds expert d, which takes half d of every row's features."""
    x = (batch["x"][:, 0] @ params["router"]).reshape(-1, 2, 4)
    x = lax.all_to_all(x, "data", split_axis=1, concat_axis=0, tiled=True)
    x = jnp.tanh(x @ params["experts"][0])
    x = lax.all_to_all(x, "data", split_axis=0, concat_axis=1, tiled=True)
    mask = batch["mask"][:, 0]
    return (((x.sum(1) - batch["y"][:, 0]) ** 2).sum(1) * mask).sum() / mask.sum(), mask.sum()


def with_experts(tx, step, batch):
    rng, mesh = np.random.default_rng(0), make_mesh((2,))
    start = {
        "router": np.float32(rng.normal(size=(8, 8))),
        "experts": np.float32(rng.normal(size=(2, 4, 4))),
    }
    params = {
        "router": place(start["router"], mesh),
        "experts": place(start["experts"], mesh, "data"),
    }
    state = oa.init_sharded(tx, params)
    specs = jax.tree.map(lambda x: x.sharding.spec, (params, state))
    mapped = jax.shard_map(
        lambda *a: step(*a)[:2], mesh=mesh, in_specs=(*specs, P("data")), out_specs=specs
    )
    return start, *jax.jit(mapped)(params, state, batch)


@pytest.mark.parametrize("replays", [0, 1])
@pytest.mark.parametrize("lengths", [[1, 1, 1, 0, 0, 1, 0, 0], [1, 1, 1, 0, 0, 0, 0, 0]])
def test_experts_that_are_split_over_the_data_axis_are_exact(lengths, replays):
    inner = oa.dynamic_loss_scale(optax.trace(0.9), compute_dtype=jnp.float32)
    tx, batch = oa.accumulate(inner, 2, axis_name="data"), make_batch(8, lengths=lengths)
    start, params, _ = with_experts(tx, oa.make_step(expert_loss, tx, max_replays=replays), batch)

    def loss(p):
        x = (batch["x"][:, 0] @ p["router"]).reshape(-1, 2, 4)
        out = jnp.tanh(jnp.einsum("rei,eio->reo", x, p["experts"])).sum(1)
        return ((out - batch["y"][:, 0]) ** 2).sum(1).mean(where=batch["mask"][:, 0])

    assert_close(jax.tree.map(np.subtract, params, start), jax.jit(jax.grad(loss))(start))


def test_split_parameters_refuse_a_norm_and_the_loop():
    tx = oa.accumulate(optax.clip_by_global_norm(1.0), 2, axis_name="data")
    with pytest.raises(ValueError, match="one shard only"):
        with_experts(tx, oa.make_step(expert_loss, tx), make_batch(8))

    def looped(params, state, batch):
        return oa.value_and_grad(expert_loss, state, has_aux=True, weight=1, reduction="mean")(
            params, batch
        )

    with pytest.raises(ValueError, match="Use make_step"):
        with_experts(tx, looped, make_batch(8))


def acting(change):
    """An optimizer that changes the experts' gradient."""
    return optax.stateless(lambda grads, _: grads | {"experts": change(grads["experts"])})


def clip_over_devices(x):
    return x / jnp.sqrt(lax.psum((x**2).sum(), "data"))


def after_a_collective(tx):
    return optax.chain(acting(lambda x: x * lax.pmean(abs(x).sum(), "data")), tx)


@pytest.mark.parametrize(
    "optimizer",
    [
        after_a_collective(optax.clip_by_global_norm(1.0)),
        acting(lambda x: x * (x >= lax.top_k(x.ravel(), 3)[0][-1])),
        acting(lambda x: x.cumsum(0)),
        acting(lambda x: lax.pmean(x, "data")),
        optax.add_noise(1.0, 0.0, 0),
        optax.lamb(0.1),
        optax.adafactor(0.1, min_dim_size_to_factor=2),
    ],
    ids=["psum and clip", "top_k", "cumsum", "mean of shards", "noise", "lamb", "adafactor"],
)
def test_split_parameters_refuse_what_is_not_known_to_be_right_on_a_shard(optimizer):
    tx = oa.accumulate(optimizer, 2, axis_name="data")
    with pytest.raises((TypeError, ValueError), match="Use an elementwise optimizer"):
        with_experts(tx, oa.make_step(expert_loss, tx), make_batch(8))


@pytest.mark.parametrize(
    ("steps", "on_shards", "whole"),
    [
        (1, MEAN, MEAN),
        (2, *[acting(lambda x: lax.reduce_precision(x, 8, 7))] * 2),
        (2, *[optax.adamw(optax.cosine_decay_schedule(0.1, 10))] * 2),
        (2, acting(clip_over_devices), acting(lambda x: x / jnp.linalg.norm(x))),
    ],
    ids=["a window of one", "reduce_precision", "adamw", "a norm over the devices"],
)
def test_split_parameters_allow_what_is(steps, on_shards, whole):
    def moved(optimizer, steps):
        tx = oa.accumulate(optimizer, steps, axis_name="data")
        start, params, _ = with_experts(tx, oa.make_step(expert_loss, tx), make_batch(8))
        return start, jax.tree.map(np.subtract, params, start)

    start, grads = moved(MEAN, 2)
    assert_close(moved(on_shards, steps)[1], whole.update(grads, whole.init(start), start)[0], 1e-3)
