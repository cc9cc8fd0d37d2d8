import re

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
    gradient_all_reduces,
    make_batch,
    make_mesh,
    make_params,
    mapped_step,
    mean_loss,
    micro_step,
    momentum,
    place,
    replicate,
    run_step,
    summed_loss,
    sweep,
    take,
)

import optax_accum as oa

SGD = optax.sgd(1.0)


@pytest.mark.parametrize(
    ("loss_fn", "options"),
    [
        (mean_loss, {"track_noise": True}),
        (summed_loss, {"reduction": "sum", "drop_nonfinite": True}),
    ],
)
def test_it_leaves_the_state_that_the_loop_leaves(loss_fn, options):
    config = oa.LossScaleConfig(8.0, growth_interval=1)
    inner = oa.track_norms(momentum(), learning_rates=0.5)
    tx = oa.accumulate(
        oa.dynamic_loss_scale(inner, config, compute_dtype=jnp.float32), 3, **options
    )
    fused = looped = (make_params(), tx.init(make_params()))
    step, single = jax.jit(oa.make_step(loss_fn, tx)), jax.jit(micro_step(tx, loss_fn))
    for seed in range(3):
        batch = make_batch(6, seed)
        batch["x"][0] *= INF if seed == 1 else 1
        fused = step(*fused, batch)[:2]
        for index in range(3):
            looped = single(*looped, take(batch, slice(index, None, 3)))
        # The buffer of an empty window means nothing.
        ours, theirs = ((p, s._replace(buffer=None)) for p, s in (fused, looped))
        chex.assert_trees_all_close(ours, theirs, rtol=1e-3, atol=1e-6)


def layered_loss(params, batch):
    x, _ = jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), batch["x"], params)
    return jnp.sum(x.sum(-1) ** 2 * batch["mask"]) / batch["mask"].sum(), batch["mask"].sum()


@pytest.mark.parametrize("loss_fn", [layered_loss, jax.checkpoint(layered_loss)])
@pytest.mark.parametrize(
    "where",
    sweep(["one device", "auto", "explicit", "vmap", "vmap of jit"], ["one device", "vmap of jit"]),
)
def test_scanned_layers_give_the_full_gradient_despite_nan_padding(loss_fn, where):
    params = 0.3 * jax.random.normal(jax.random.key(0), (3, 8, 8))
    batch = make_batch(12, lengths=[9, 0, 1] * 4)
    expected = params - jax.grad(layered_loss, has_aux=True)(params, batch)[0]
    tx = oa.accumulate(SGD, 3, loss_scale=4.0)
    step = oa.make_step(loss_fn, tx)
    state = tx.init(params)._replace(buffer=params * INF)
    if "vmap" in where:
        step = jax.jit(step) if "jit" in where else step
        result = jax.vmap(step, (None, None, 0))(params, state, take(batch, None))[0][0]
    elif where == "one device":
        result = jax.jit(step)(params, state, batch)[0]
    else:
        mesh = make_mesh((4,), explicit=where == "explicit")
        with jax.set_mesh(mesh):
            result = jax.jit(step)(*place((params, state), mesh), place(batch, mesh, "data"))[0]
    assert_close(result, expected, start=params)


@pytest.mark.parametrize("pick", [lambda w: w, lambda w: w[:8], lambda w: w[::-1] + w[3]])
def test_sliced_and_shared_parameters_of_a_scanned_model(pick):
    def loss_fn(params, batch):
        x = batch["x"] + params["positions"][:9] + params["positions"][2::2][:9]
        x, _ = jax.lax.scan(lambda x, w: (jnp.tanh(x @ pick(w)), None), x, params["layers"])
        return layered_loss(params["layers"], batch | {"x": x})

    key, batch = jax.random.key(0), make_batch(6)
    params = {
        "positions": jax.random.normal(key, (20, 8)),
        "layers": jax.random.normal(key, (3, 8, 8)),
    }
    result = run_step(oa.accumulate(optax.identity(), 3), batch, loss_fn, params)[0]
    expected, _ = jax.grad(loss_fn, has_aux=True)(params, batch)
    assert_close(optax.tree.sub(result, params), expected, 1e-4)


@jax.custom_vjp
def clip_cotangent(x):
    return x


clip_cotangent.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -1, 1),))


def tied_loss(params, batch):
    @jax.jit
    def model(p):
        x, _ = jax.lax.scan(
            lambda x, w: (jnp.tanh(x @ w), None), batch["x"] @ p["embed"], p["layers"]
        )
        return x @ p["head"].T

    return jnp.mean((model(params | {"head": params["embed"]}) - 1) ** 2), len(batch["x"])


def clipping_loss(params, batch):
    def layer(x, w):
        return clip_cotangent(jnp.tanh(x @ w)), None

    x, _ = jax.lax.scan(layer, batch["x"][:, 0] @ params["embed"], params["layers"])
    return jnp.mean((x.sum(1) - 3) ** 2), len(x)


@pytest.mark.parametrize("loss_fn", [tied_loss, clipping_loss])
def test_a_tied_weight_and_a_backward_pass_that_clips_give_the_full_gradient(loss_fn):
    rng, batch = np.random.default_rng(0), make_batch(256)
    params = {"embed": rng.normal(size=(8, 8)), "layers": rng.normal(size=(3, 8, 8))}
    params = jax.tree.map(lambda x: jnp.float32(0.3 * x), params)
    result = run_step(oa.accumulate(optax.identity(), 2), batch, loss_fn, params)[0]
    assert_close(optax.tree.sub(result, params), jax.grad(loss_fn, has_aux=True)(params, batch)[0])


@pytest.mark.parametrize("loss_fn", [mean_loss, layered_loss])
def test_it_finishes_an_open_window(loss_fn):
    params = make_params() if loss_fn is mean_loss else jnp.full((2, 8, 8), 0.1)
    tx, batch = oa.accumulate(optax.identity(), 3), make_batch(8)
    _, state = micro_step(tx, loss_fn)(params, tx.init(params), take(batch, slice(2)))
    result, _, _ = oa.make_step(loss_fn, tx)(params, state, take(batch, slice(2, 8)))
    assert_close(optax.tree.sub(result, params), jax.grad(loss_fn, has_aux=True)(params, batch)[0])


@pytest.mark.parametrize(
    "mode",
    sweep(["pmap", "shard_map", "unchecked", "open window", "replay"], ["open window", "replay"]),
)
def test_four_devices_give_the_full_batch_update_with_one_all_reduce(mode):
    inner = oa.dynamic_loss_scale(momentum(), compute_dtype=jnp.float32)
    tx, mesh = oa.accumulate(inner, 2, axis_name="data"), make_mesh((4,))
    batch = make_batch(12, lengths=[9, 9, 1, 0, 2, 1, 1, 1, 1, 0, 0, 0])
    step = oa.make_step(mean_loss, tx, max_replays=2 if mode == "replay" else 0)
    params, batches = make_params(), [batch]
    if mode == "pmap":
        args = (
            *replicate((params, tx.init(params)), 4),
            jax.tree.map(lambda x: x.reshape(4, 3, *x.shape[1:]), batch),
        )
        step = jax.pmap(step, "data")
    elif mode == "open window":
        placed, early = place(params, mesh), make_batch(4, seed=1)
        state = oa.init_sharded(tx, placed)
        args, specs = (
            (*mapped_step(tx, mesh, state)(placed, state, early), batch),
            oa.state_specs(state),
        )
        options = {
            "in_specs": (jax.P(), specs, jax.P("data")),
            "out_specs": (jax.P(), specs, jax.P()),
        }
        step = jax.jit(jax.shard_map(step, mesh=mesh, **options))
        batches = [jax.tree.map(lambda *x: np.concatenate(x), early, batch)]
    else:
        args, step = (
            (params, tx.init(params), batch),
            data_parallel(step, mesh, check_vma=mode != "unchecked"),
        )
    (where,) = gradient_all_reduces(step.lower(*args).compile().as_text())
    assert where == "ENTRY" or mode == "replay"
    result = step(*step(*args)[:2], args[2])[0]
    result = jax.tree.map(lambda x: x[3], result) if mode == "pmap" else result
    assert_close(result, full_batch(momentum(), params, [*batches, batch]), start=params)


def test_parameters_are_cast_once_a_window():
    tx, params = oa.accumulate(oa.dynamic_loss_scale(SGD), 4), make_params()
    jaxpr = jax.make_jaxpr(oa.make_step(mean_loss, tx))(params, tx.init(params), make_batch(8))

    def scans(jaxpr):
        for eqn in jaxpr.eqns:
            yield from [eqn] if eqn.primitive.name == "scan" else ()
            yield from scans(eqn.params["jaxpr"]) if eqn.primitive.name == "jit" else ()

    (scan,) = scans(jaxpr)
    assert "f16[8,12]" in str(scan)
    assert not re.search(r"f16\[8,12\] = convert_element_type", str(scan))


@pytest.mark.parametrize(
    ("tx", "options", "message"),
    [
        (SGD, {}, "outermost"),
        (oa.accumulate(SGD, target_weight=9), {}, "Pass microbatch_size"),
        (oa.accumulate(SGD, 2), {"microbatch_size": 0}, "microbatch_size=0"),
        (oa.accumulate(SGD, 2), {"aux_reduction": "median"}, "'mean', 'sum', 'max' or 'min'"),
        (oa.accumulate(SGD, 2), {"has_aux": True}, r"\(loss, weight, aux\)"),
        (oa.accumulate(SGD, 2), {"max_replays": 1}, "no scale to lower"),
        (
            oa.accumulate(oa.dynamic_loss_scale(SGD), 2, drop_nonfinite=True),
            {"max_replays": 1},
            "one",
        ),
    ],
)
def test_bad_arguments_raise(tx, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run_step(tx, make_batch(4), **options)


def test_data_parallel_with_fsdp_gives_the_full_batch_update():
    tx, mesh = oa.accumulate(momentum(), 2, axis_name="data"), make_mesh((2, 2), ("data", "fsdp"))
    params, batch = (
        place(make_params(), mesh, "fsdp"),
        make_batch(8, lengths=[9, 9, 1, 2, 1, 0, 0, 0]),
    )
    state = oa.init_sharded(tx, params)
    specs = (jax.P(), oa.state_specs(state))
    step = jax.shard_map(
        oa.make_step(mean_loss, tx),
        mesh=mesh,
        axis_names={"data"},
        in_specs=(*specs, jax.P("data")),
        out_specs=(*specs, jax.P()),
    )
    result = jax.jit(step)(params, state, place(batch, mesh, ("data", "fsdp")))[0]
    assert_close(result, full_batch(momentum(), make_params(), [batch]), start=make_params())


def test_keep_float32_spares_the_parameters_that_it_names():
    def loss_fn(params, rows):
        return (params["a"] + params["b"]) * 0, 1, jax.tree.map(lambda x: x.astype("f4"), params)

    tx, params = oa.accumulate(oa.dynamic_loss_scale(SGD), 2), {"a": 2049.0, "b": 2049.0}
    step = oa.make_step(loss_fn, tx, has_aux=True, keep_float32={"a": True, "b": False})
    assert jax.jit(step)(params, tx.init(params), jnp.ones(2))[2].aux == {"a": 2049, "b": 2048}


@pytest.mark.parametrize(
    ("options", "mean"), [({}, 5), ({"reduction": "sum"}, 2), ({"weighted": False}, 4)], ids=str
)
def test_the_gradient_and_the_loss_follow_the_reduction_on_every_path(options, mean):
    def loss_fn(param, rows):
        return param * rows[0, 0], rows[0, 1]

    tx, rows = oa.accumulate(optax.identity(), 2, **options), jnp.array([[2.0, 1], [6, 3]])
    params, _, m = jax.jit(oa.make_step(loss_fn, tx))(1.0, tx.init(1.0), rows)
    looped = 1.0, tx.init(1.0)
    for row in rows:
        looped = jax.jit(micro_step(tx, loss_fn))(*looped, row[None])
    assert params - 1 == m.loss == looped[0] - 1 == oa.metrics(looped[1]).loss == mean
