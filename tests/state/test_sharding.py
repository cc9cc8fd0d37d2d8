"""Sharded jit, on Auto and Explicit meshes."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    assert_close,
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

LAYOUTS = {
    "data parallel": ((4,), ("data",), None),
    "fsdp": ((4,), ("data",), "data"),
    "2x2": ((2, 2), ("data", "model"), "model"),
}
# In each microbatch of eight rows, the last device has only padding.
LENGTHS = [9, 9, 1, 0, 2, 1, 0, 0, 1, 0, 9, 3, 1, 1, 0, 0]
either_mesh = pytest.mark.parametrize("explicit", [False, True], ids=["auto", "explicit"])


def wrapped(steps=2):
    inner = oa.skip_spikes(oa.track_norms(momentum(), oa.by_path))
    return oa.accumulate(oa.dynamic_loss_scale(inner, compute_dtype=jnp.float32), steps)


def gathering(loss_fn, mesh):
    """Explicit meshes ask the model to say how a sharded weight meets a sharded batch."""
    if not mesh.explicit_axes:
        return loss_fn
    return lambda params, batch: loss_fn(jax.sharding.reshard(params, jax.P()), batch)


@pytest.mark.parametrize(
    ("layout", "explicit", "fused"),
    sweep(
        itertools.product(LAYOUTS, [False, True], [False, True]),
        [("fsdp", False, False), ("2x2", True, True)],
    ),
)
def test_a_mesh_gives_the_full_batch_update_and_keeps_its_shardings(layout, explicit, fused):
    shape, names, split = LAYOUTS[layout]
    mesh, tx, batch = make_mesh(shape, names, explicit), wrapped(), make_batch(16, lengths=LENGTHS)
    expected = full_batch(momentum(), make_params(), [batch])
    params, loss_fn = place(make_params(), mesh, split), gathering(mean_loss, mesh)
    state = oa.init_sharded(tx, params)
    step = oa.make_step(loss_fn, tx) if fused else micro_step(tx, loss_fn)
    with jax.set_mesh(mesh):
        for part in [batch] if fused else [take(batch, slice(8)), take(batch, slice(8, 16))]:
            params, state, *_ = jax.jit(step, donate_argnums=(0, 1))(
                params, state, place(part, mesh, "data")
            )
    assert_close(params, expected, start=make_params())
    for tree in (state.buffer, optax.tree.get(state, "trace")):
        for leaf in jax.tree.leaves(tree):
            assert leaf.sharding.is_equivalent_to(jax.NamedSharding(mesh, jax.P(split)), leaf.ndim)


@either_mesh
@pytest.mark.parametrize("jit", [False, True])
def test_plain_init_shards_the_buffer_like_the_parameters(explicit, jit):
    params, tx = place(make_params(), make_mesh((4,), explicit=explicit), "data"), wrapped()
    state = (jax.jit(tx.init) if jit else tx.init)(params)
    assert state.buffer["body"]["w"].addressable_data(0).shape == (2, 12)


@either_mesh
def test_shardings_come_from_abstract_parameters_and_fit_any_optimizer(explicit):
    mesh = make_mesh((4,), explicit=explicit)
    sharding = jax.NamedSharding(mesh, jax.P("data"))
    abstract = {name: jax.ShapeDtypeStruct((128, 256), "f4", sharding=sharding) for name in "abc"}
    parts = {"a": optax.adam(0.1), "b": optax.adafactor(0.1), "c": optax.set_to_zero()}
    tx = oa.accumulate(optax.partition(parts, {name: name for name in "abc"}), 2)
    shardings = oa.state_shardings(tx, abstract)
    assert optax.tree.get(shardings, "mu")["a"] == shardings.buffer["c"] == sharding
    assert (
        optax.tree.get(shardings, "v_row")["b"].spec
        == shardings.window.total_weight.spec
        == jax.P()
    )

    params = jax.tree.map(lambda x: place(jnp.ones(x.shape), mesh, "data"), abstract)
    state = jax.jit(tx.init, out_shardings=shardings)(params)
    with jax.set_mesh(mesh):
        updates, _ = jax.jit(tx.update)(params, state, params, weight=1, flush=True)
        assert updates["a"].mean() == pytest.approx(-0.1, rel=1e-4)


def test_parameters_off_the_mesh_and_unknown_axes_are_named():
    with pytest.raises(ValueError, match=r"params\['body'\]\['b'\] is not on a mesh"):
        oa.init_sharded(wrapped(), make_params())
    with pytest.raises(ValueError, match="'batch' is not in the mesh"):
        tx = oa.accumulate(momentum(), 2, axis_name="batch")
        oa.init_sharded(tx, place(make_params(), make_mesh((4,))))


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
@pytest.mark.parametrize("path", ["update", "shard_map", "make_step"])
def test_the_step_lowers_for_accelerators_without_callbacks_or_float64(platform, path):
    inner = oa.dynamic_loss_scale(oa.skip_spikes(oa.track_norms(optax.adamw(1e-3), oa.by_path)))
    mesh, axis = make_mesh((4,)), "data" if path == "shard_map" else None
    tx = oa.accumulate(inner, 2, target_weight=99, track_noise=True, axis_name=axis)
    params = place(make_params(), mesh)
    state = oa.init_sharded(tx, params)
    step = {
        "update": jax.jit(micro_step(tx)),
        "shard_map": mapped_step(tx, mesh, state),
        "make_step": jax.jit(oa.make_step(mean_loss, tx, max_replays=2)),
    }[path]
    traced = step.trace(params, state, place(make_batch(8), mesh, "data"))
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert "f16" in text
    assert "f64" not in text
    assert "callback" not in text


def test_parameters_with_a_reduced_spec_raise_an_error_that_names_them():
    mesh, tx = make_mesh((2,), explicit=True), oa.accumulate(momentum(), 2)
    params = jax.device_put(make_params(), jax.NamedSharding(mesh, jax.P(reduced={"data"})))
    with jax.set_mesh(mesh), pytest.raises(ValueError, match="has a `reduced` spec"):
        jax.jit(oa.make_step(mean_loss, tx))(params, tx.init(params), make_batch(4))


@pytest.mark.parametrize("auto_axes", [False, True])
def test_factored_adafactor_is_right_on_split_parameters(auto_axes):
    mesh, batch = make_mesh((2,), explicit=auto_axes), make_batch(8)
    optimizer = optax.adafactor(0.1, min_dim_size_to_factor=2)
    tx, params = oa.accumulate(optimizer, 2), place(make_params(), mesh, "data")
    state = oa.init_sharded(tx, params)

    def step(*args):
        return oa.make_step(mean_loss, tx)(*args)[0]

    with jax.set_mesh(mesh):
        step = jax.sharding.auto_axes(step, out_sharding=jax.P("data")) if auto_axes else step
        new = jax.jit(step)(params, state, place(batch, mesh, "data"))
    assert_close(new, full_batch(optimizer, make_params(), [batch]), 1e-4, start=make_params())


@pytest.mark.parametrize(
    ("shape", "before", "after"),
    [
        ((8, 12), (), (None, "data")),
        ((8, 13), (), ("data",)),
        ((7, 13), (), ()),
        ((), (), ()),
        ((8, 12), ("data",), ("data",)),
        ((8, 12), (None, "model"), ("data", "model")),
        ((3, 16), (None, "model"), (None, ("model", "data"))),
        ((3, 4), (None, "model"), (None, "model")),
    ],
)
def test_shard_parameters_splits_what_divides_and_keeps_a_split(shape, before, after):
    mesh, x = make_mesh((4, 2), ("data", "model")), np.random.default_rng(0).random(shape, "f4")
    given = place(x, mesh, *before) if before else x
    abstract = jax.ShapeDtypeStruct(shape, "f4", sharding=getattr(given, "sharding", None))
    real, shaped, setting = oa.shard_parameters([given, abstract, "relu"], mesh, "data")
    assert real.sharding == shaped.sharding == jax.NamedSharding(mesh, jax.P(*after))
    assert setting == "relu" and (np.asarray(real) == x).all()


def test_shard_parameters_chooses_anew_on_a_mesh_that_the_old_split_does_not_fit():
    x = place(np.ones((6, 4), "f4"), make_mesh((2,)), "data")
    assert oa.shard_parameters(x, make_mesh((4,)), "data").sharding.spec == jax.P(None, "data")
    with pytest.raises(ValueError, match="the mesh's axes"):
        oa.shard_parameters(x, make_mesh((4,)), "fsdp")


@pytest.mark.parametrize("devices", [1, 4])
def test_donating_what_shard_parameters_returns_leaves_the_original(devices):
    mesh = make_mesh((devices,))
    params = [jnp.ones(3), jnp.ones(8), place(np.ones(8, "f4"), mesh, "data")]
    jax.jit(optax.tree.zeros_like, donate_argnums=0, keep_unused=True)(
        oa.shard_parameters(params, mesh, "data")
    )
    assert [x.sum() for x in params] == [3, 8, 8]
