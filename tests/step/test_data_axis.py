"""`data_axis` and `shard_parameters`, against the whole batch on one device."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    INF,
    assert_close,
    full_batch,
    make_batch,
    make_mesh,
    make_params,
    mean_loss,
    micro_step,
    momentum,
    place,
    run_step,
    summed_loss,
    sweep,
    take,
)
from jax import lax

import optax_accum as oa
from benchmarks.hlo import Program
from optax_accum.checkpoint import Checkpointer

# On four devices, the last has only padding.
BATCH = make_batch(24, lengths=[9, 1, 2, 0, 4, 1] * 3 + [0] * 6)
BOTH = pytest.mark.parametrize("explicit", [False, True], ids=["auto", "explicit"])
SLOW_EXPLICIT = pytest.mark.parametrize("explicit", sweep([False, True], [False]))


def run(
    explicit, loss_fn=mean_loss, tx=None, *args, batch=BATCH, params=None, call=None, **options
):
    """One step on four devices, with split parameters. The results are on the host."""
    mesh, tx = make_mesh((4,), explicit=explicit), tx or momentum()
    options = options if "buckets" in options else {"microbatch_size": 8} | options
    step = jax.jit(oa.make_step(loss_fn, tx, data_axis="data", **options))
    params = oa.shard_parameters(make_params() if params is None else params, mesh, "data")
    state, args = oa.init_sharded(tx, params), oa.shard_parameters(args, mesh, "data")
    with jax.set_mesh(mesh):
        actual = step(params, state, place(batch, mesh, "data"), *args, **(call or {}))
    assert_placed_alike(actual[0], params)
    return jax.device_get(actual)


def assert_placed_alike(new, old):
    for a, b in zip(*map(jax.tree.leaves, (new, old)), strict=True):
        assert a.sharding.is_equivalent_to(b.sharding, b.ndim)


def assert_stepped(params, optimizer=None, tolerance=1e-5):
    expected = full_batch(optimizer or momentum(), make_params(), [BATCH])
    assert_close(params, expected, tolerance, start=make_params())


def layered(pin):
    def loss_fn(params, batch):
        def layer(x, w):
            hidden = pin(jnp.tanh(x @ w["up"]), "model")
            where = jax.typeof(x).sharding if jax.typeof(x).sharding.mesh.explicit_axes else None
            return pin(x + jnp.dot(hidden, w["down"], out_sharding=where), None), None

        x, _ = lax.scan(jax.checkpoint(layer), pin(batch["x"], None), params)
        return (x**2).mean(-1).mean(where=batch["mask"]), batch["mask"].sum()

    return loss_fn


def layered_params():
    rng, shapes = np.random.default_rng(0), {"up": (3, 8, 256), "down": (3, 256, 8)}
    return {name: np.float32(0.1 * rng.normal(size=shape)) for name, shape in shapes.items()}


LAYOUTS = {
    "data": ((4, 1), ("data", "model"), "data"),
    "model first": ((2, 4), ("model", "data"), "data"),
    "two data axes": ((2, 2, 2), ("fsdp", "model", "data"), ("data", "fsdp")),
}
PINS = [(layout, pin) for layout in LAYOUTS for pin in ("none", "spec", "concrete", "explicit")]


@pytest.mark.parametrize(
    ("layout", "pin"), sweep(PINS, [("model first", "concrete"), ("two data axes", "explicit")])
)
def test_a_model_that_pins_its_activations_is_exact_and_all_reduces_once(layout, pin):
    shape, names, axis = LAYOUTS[layout]
    mesh = make_mesh(shape, names, explicit=pin == "explicit")
    loss_fn = layered(
        {
            "none": lambda x, _: x,
            "spec": lambda x, last: lax.with_sharding_constraint(x, jax.P(axis, None, last)),
            "concrete": lambda x, last: lax.with_sharding_constraint(
                x, jax.NamedSharding(mesh, jax.P(axis, None, last))
            ),
            "explicit": lambda x, last: jax.sharding.reshard(x, jax.P(axis, None, last)),
        }[pin]
    )
    start, tx = layered_params(), optax.sgd(1.0, momentum=0.9)
    params = {"up": place(start["up"], mesh, None, None, "model")}
    params = oa.shard_parameters(
        params | {"down": place(start["down"], mesh, None, "model")}, mesh, axis
    )
    arguments = params, oa.init_sharded(tx, params), place(BATCH, mesh, axis)
    with jax.set_mesh(mesh) if pin in ("spec", "explicit") else contextlib.nullcontext():
        step = jax.jit(oa.make_step(loss_fn, tx, microbatch_size=4, data_axis=axis))
        compiled = step.lower(*arguments).compile()
    actual = compiled(*arguments)
    assert_placed_alike(actual[:2], arguments[:2])
    grads, _ = jax.grad(layered(lambda x, _: x), has_aux=True)(start, BATCH)
    assert_close(jax.device_get(actual[0]), optax.tree.sub(start, grads), start=start)
    # A device hands in its shard to be gathered, and its sum to be added. Activations are smaller.
    shard_bytes = 4 * optax.tree.size(start) / mesh.shape["model"]
    assert Program(compiled.as_text()).bytes_in_collectives(1024) == shard_bytes * (1 + 1 / 4)


OPTIMIZERS = {
    "clipping": optax.chain(optax.clip_by_global_norm(0.01), optax.sgd(1.0)),
    "lamb": optax.lamb(0.1),
    "adafactor": optax.adafactor(0.1, min_dim_size_to_factor=4),
    "muon": optax.contrib.muon(0.1),
    "guards": oa.skip_spikes(oa.track_norms(momentum(), oa.by_path)),
}


@BOTH
@pytest.mark.parametrize("name", sweep(OPTIMIZERS, ["muon"]))
def test_any_optimizer_is_right_on_split_parameters(name, explicit):
    assert_stepped(run(explicit, tx=OPTIMIZERS[name])[0], OPTIMIZERS[name], 1e-4)


@BOTH
def test_buckets_replay_and_values_for_each_row(explicit):
    def loss_fn(params, rows):
        return *mean_loss(params, rows), (rows["mask"].sum(1), rows["mask"].size)

    tx = oa.dynamic_loss_scale(momentum(), oa.LossScaleConfig(2.0**19))
    buckets = oa.Buckets(lambda rows: rows["mask"].sum(1), widths=(2, 9), max_tokens=36)
    options = {"has_aux": True, "aux_reduction": ("concat", "max"), "max_replays": 9}
    params, _, m = run(explicit, loss_fn, tx, buckets=buckets, **options)
    assert_stepped(params, tolerance=1e-2)
    assert m.replays > 0 and m.aux[1] == 36 / 4
    np.testing.assert_array_equal(m.aux[0], BATCH["mask"].sum(1))


def two_terms(params, rows):
    late = rows | {"mask": rows["mask"] & (jnp.arange(9) > 3)}
    pairs = {"all": mean_loss(params, rows), "late": mean_loss(params, late)}
    return tuple({name: pair[i] for name, pair in pairs.items()} for i in (0, 1))


def encode(params, rows):
    return jnp.tanh(rows["x"][:, 0] @ params["body"]["w"]), len(rows["x"])


def contrast(params, features):
    scores = features @ features.T * params["head"].mean()
    return -jnp.trace(jax.nn.log_softmax(scores)) / len(scores)


WHOLE = {
    "terms": (two_terms, lambda p: sum(two_terms(p, BATCH)[0].values())),
    "whole_batch": (oa.whole_batch(encode, contrast), lambda p: contrast(p, encode(p, BATCH)[0])),
}


@SLOW_EXPLICIT
@pytest.mark.parametrize("name", WHOLE)
def test_losses_of_the_whole_window_train_and_evaluate(name, explicit):
    (loss_fn, whole), start = WHOLE[name], make_params()
    loss, grads = jax.value_and_grad(whole)(start)
    params, _, m = run(explicit, loss_fn, optax.sgd(1.0))
    assert_close(params, optax.tree.sub(start, grads), 1e-4, start=start)
    mesh = make_mesh((4,), explicit=explicit)
    evaluate = jax.jit(oa.make_eval_step(loss_fn, microbatch_size=8, data_axis="data"))
    result = evaluate(oa.shard_parameters(start, mesh, "data"), place(BATCH, mesh, "data"))
    np.testing.assert_allclose([m.loss, result.loss], loss, rtol=1e-5)


@BOTH
def test_keys_model_state_and_frozen_arguments(explicit):
    def loss_fn(head, rows, body, *, key, model_state):
        loss, count = mean_loss({"body": body, "head": head}, rows)
        drawn = jax.random.uniform(key, (len(rows["x"]),))
        return loss, count, drawn, {"loss": loss, "calls": model_state["calls"] + 1}

    start, call = make_params(), {"key": jax.random.key(0)}
    call["model_state"] = {"loss": 0.0, "calls": 0}
    options = {"has_aux": True, "aux_reduction": "concat", "microbatch_size": 24}
    head, _, m, state = run(
        explicit, loss_fn, optax.sgd(1.0), start["body"], params=start["head"], call=call, **options
    )
    (loss, _), grads = jax.value_and_grad(mean_loss, has_aux=True)(start, BATCH)
    assert_close(head, start["head"] - grads["head"], start=start["head"])
    assert len(set(m.aux)) == 24 and state["calls"] == 1
    np.testing.assert_allclose(state["loss"], loss, rtol=1e-5)


@SLOW_EXPLICIT
def test_a_run_turns_it_on_in_an_open_window_and_resumes_on_fewer_devices(explicit, tmp_path):
    tx, early = oa.accumulate(momentum(), 3, reduction="sum"), make_batch(4, seed=1)
    start = make_params()
    saved = jax.jit(micro_step(tx, summed_loss))(start, tx.init(start), early)
    for number, devices in enumerate([4, 2]):
        mesh = make_mesh((devices,), explicit=explicit)
        target = oa.shard_parameters(start, mesh, "data")
        with Checkpointer(tmp_path) as checkpointer:
            checkpointer.save(number, saved)
            restored = checkpointer.restore((target, oa.init_sharded(tx, target)))
        step = jax.jit(oa.make_step(summed_loss, tx, data_axis="data"))
        *saved, m = step(*restored, place(BATCH, mesh, "data"))
        saved = tuple(saved)
    first = jax.tree.map(lambda *x: np.concatenate(x), early, BATCH)
    assert_close(saved[0], full_batch(momentum(), start, [first, BATCH]), start=start)
    assert m.accumulation.total_micro_batches == 7


def test_a_device_drops_its_own_part_of_a_bad_microbatch():
    batch = jax.tree.map(np.copy, BATCH)
    batch["x"][0] = INF
    tx = oa.accumulate(momentum(), 3, drop_nonfinite=True)
    params, _, m = run(False, mean_loss, tx, batch=batch)
    rest = take(BATCH, np.delete(np.arange(24), [0, 3]))
    assert m.total_dropped == 1 and m.weight == int(m.lifetime_weight) == rest["mask"].sum()
    assert_close(params, full_batch(momentum(), make_params(), [rest]), start=make_params())


@pytest.mark.parametrize("weight", [2**31 - 1, 0.375])
def test_the_lifetime_weight_is_exact(weight):
    m = run(False, lambda p, x: (p["head"].sum(), weight), oa.accumulate(momentum()))[2]
    assert float(m.lifetime_weight) == 12 * weight


def test_the_noise_scale_is_that_of_the_devices_parts():
    tx = oa.accumulate(momentum(), track_noise=True)
    parts = take(BATCH, np.arange(24).reshape(4, 2, 3).transpose(1, 0, 2).ravel())
    expected = run_step(tx, parts, microbatch_size=2)[2].noise_scale
    np.testing.assert_allclose(run(False, tx=tx)[2].noise_scale, expected, rtol=1e-4)


@BOTH
def test_not_even_a_scalar_is_all_reduced_for_each_microbatch(explicit):
    mesh = make_mesh((4,), explicit=explicit)
    params = oa.shard_parameters(make_params(), mesh, "data")
    step = jax.jit(oa.make_step(two_terms, optax.sgd(1.0), microbatch_size=8, data_axis="data"))
    few, many = (
        step.lower(params, optax.sgd(1.0).init(params), place(make_batch(n), mesh, "data"))
        for n in (16, 64)
    )
    few, many = (Program(x.compile().as_text()).bytes_in_collectives(0) for x in (few, many))
    assert few == many


@BOTH
def test_an_nnx_module_with_dropout_and_a_frozen_layer(nnx, explicit):
    def loss_fn(model, rows):
        errors = ((model(rows["x"]) - rows["y"]) ** 2).mean(-1)
        return errors.mean(where=rows["mask"]), rows["mask"].sum()

    def build():
        rngs = nnx.Rngs(0)
        layers = nnx.Linear(8, 12, rngs=rngs), nnx.Dropout(1e-9, rngs=rngs)
        return nnx.Sequential(*layers, nnx.Linear(12, 4, rngs=rngs))

    mesh, head = make_mesh((4,), explicit=explicit), nnx.All(nnx.Param, nnx.PathContains(2))
    model, plain = build(), build()
    grads, _ = nnx.grad(loss_fn, argnums=nnx.DiffState(0, head), has_aux=True)(plain, BATCH)
    nnx.update(model, oa.shard_parameters(nnx.state(model), mesh, "data"))
    with jax.set_mesh(mesh):
        optimizer = nnx.Optimizer(model, optax.sgd(1.0, momentum=0.9), wrt=head)
        step = nnx.jit(oa.nnx.make_step(loss_fn, microbatch_size=8, data_axis="data"))
        step(model, optimizer, place(BATCH, mesh, "data"))
    start, actual = nnx.state(plain, head), jax.device_get(nnx.state(model, head))
    assert_close(actual, optax.tree.sub(start, grads), start=start)
    assert optimizer.step[...] == 1
    assert model.layers[2].kernel[...].addressable_data(0).shape == (3, 4)


@pytest.mark.slow
@SLOW_EXPLICIT
def test_it_works_eagerly_on_whole_parameters_and_a_batch_on_the_host(explicit):
    mesh = make_mesh((4,), explicit=explicit)
    params = place(make_params(), mesh)
    step = oa.make_step(mean_loss, momentum(), microbatch_size=16, data_axis="data")
    with jax.set_mesh(mesh):
        actual = step(params, oa.init_sharded(momentum(), params), BATCH)[0]
    assert_placed_alike(actual, params)
    assert_stepped(jax.device_get(actual))


@pytest.mark.parametrize("devices", sweep([1, 4], [1]))
def test_a_model_that_names_no_sharding_runs_on_an_explicit_mesh_of_any_size(devices):
    def loss_fn(table, tokens):
        return (table[tokens] ** 2).mean(), len(tokens)

    mesh, tx = make_mesh((devices,), explicit=True), optax.sgd(1.0)
    start, tokens = np.arange(32, dtype="f4").reshape(8, 4), np.arange(12) % 5
    step = jax.jit(oa.make_step(loss_fn, tx, microbatch_size=4, data_axis="data"))
    table = oa.shard_parameters(start, mesh, "data")
    actual = step(table, tx.init(table), place(tokens, mesh, "data"))[0]
    assert_close(np.asarray(actual), start - jax.grad(loss_fn, has_aux=True)(start, tokens)[0])


def test_one_device_gets_the_program_that_it_has_without_the_option():
    params = place(make_params(), make_mesh((1,)))
    steps = (
        oa.make_step(mean_loss, momentum(), microbatch_size=8, data_axis=x) for x in ("data", None)
    )
    ours, plain = (
        jax.jit(x).lower(params, momentum().init(params), BATCH).as_text() for x in steps
    )
    assert ours == plain


@pytest.mark.slow
def test_the_largest_microbatch_that_fits_counts_all_devices():
    def build(size):
        return jax.jit(oa.make_step(mean_loss, momentum(), microbatch_size=size, data_axis="data"))

    def needs(size):
        return build(size).lower(*arguments).compile().memory_analysis().temp_size_in_bytes

    mesh = make_mesh((4,))
    params = oa.shard_parameters(make_params(), mesh, "data")
    arguments = params, oa.init_sharded(momentum(), params), place(make_batch(256), mesh, "data")
    size = oa.fit_microbatch_size(build, *arguments, memory_limit=90_000)
    assert size % 4 == 0 and size < 256 and needs(size) < 90_000


def with_shard_map(params, rows):
    spec = jax.P("data")
    x = jax.shard_map(lambda x: x - lax.pmean(x, "data"), in_specs=spec, out_specs=spec)(rows["x"])
    return mean_loss(params, rows | {"x": x})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"microbatch_size": 6}, "Pass a multiple of 4"),
        ({"tx": oa.accumulate(momentum(), 2, axis_name="data")}, "data_axis and axis_name"),
        ({"tx": oa.accumulate(momentum(), 2, weighted=False)}, "weighted=False and data_axis"),
        (
            {"loss_fn": with_shard_map, "microbatch_size": 24 * 4, "batch": make_batch(96)},
            "has a collective over data_axis",
        ),
    ],
)
def test_what_it_cannot_serve_raises(options, message):
    with pytest.raises(ValueError, match=message):
        run(False, **options)


@pytest.mark.parametrize(
    ("axis", "devices", "rows", "message"),
    [
        ("rows", 4, 8, "the mesh's axes"),
        (("data", "data"), 4, 8, "each once"),
        (0, 4, 8, "the name of a mesh axis"),
        ("data", 0, 8, "no argument is on a mesh"),
    ],
)
def test_a_bad_axis_or_batch_raises(axis, devices, rows, message):
    params = place(make_params(), make_mesh((devices,))) if devices else make_params()
    with pytest.raises((TypeError, ValueError), match=message):
        jax.jit(oa.make_eval_step(mean_loss, data_axis=axis))(params, make_batch(rows))


@pytest.mark.parametrize("axis", ["data", None])
@pytest.mark.parametrize("tx", [OPTIMIZERS["adafactor"], optax.sm3(0.1)], ids=["adafactor", "sm3"])
def test_a_step_that_is_compiled_ahead_of_time_takes_its_own_results(tx, axis):
    mesh = make_mesh((4,))
    params, batch = oa.shard_parameters(make_params(), mesh, "data"), place(BATCH, mesh, "data")
    state = oa.init_sharded(tx, params)
    step = jax.jit(oa.make_step(mean_loss, tx, microbatch_size=8, data_axis=axis))
    compiled = step.lower(params, state, batch).compile()
    for _ in range(2):
        params, state, _ = compiled(params, state, batch)
    expected = full_batch(tx, make_params(), [BATCH] * 2)
    assert_close(jax.device_get(params), expected, 1e-4, start=make_params())
