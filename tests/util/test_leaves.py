"""Parameters of unusual types, annotations and placements."""

import pickle

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import make_mesh, place

import optax_accum as oa
from optax_accum.checkpoint import Checkpointer, fold, spread

SGD = optax.sgd(1.0)


def freezing(tx):
    return optax.partition({"w": tx, "base": optax.set_to_zero()}, {"w": "w", "base": "base"})


def scaler(inner):
    return oa.dynamic_loss_scale(inner, oa.LossScaleConfig(4.0), compute_dtype=jnp.float32)


FROZEN = {
    "inside": oa.accumulate(freezing(SGD), 2),
    "inside all": oa.accumulate(scaler(oa.skip_spikes(oa.track_norms(freezing(SGD)))), 2),
    "outside": freezing(oa.accumulate(SGD, 2)),
    "between": scaler(freezing(oa.accumulate(SGD, 2))),
}


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "int8", "int32"])
@pytest.mark.parametrize("where", FROZEN)
def test_a_frozen_leaf_of_any_type_stays_as_it_is(where, dtype):
    tx, base = (
        FROZEN[where],
        np.array([3, 2**24 + 1 if dtype == "int32" else 4]).astype(jnp.dtype(dtype)),
    )
    start = {"w": jnp.zeros(()), "base": jnp.asarray(base)}

    def loss_fn(params, rows):
        return params["w"] * params["base"][0].astype(jnp.float32) * rows.mean(), len(rows)

    @jax.jit
    def run(params):
        state, one = tx.init(params), jnp.ones(1)
        ours, _ = jax.grad(lambda p: loss_fn(p, one), has_aux=True, allow_int=True)(params)
        by_hand = {"w": oa.scale_loss(ours["w"], state), "base": jnp.zeros_like(params["base"])}
        given = [by_hand, by_hand | {"base": ours["base"]}][: 1 if where == "outside" else 2]
        for grads in given:
            updates, state = tx.update(grads, state, params, weight=1, flush=True)
            params = optax.apply_updates(params, updates)
        _, grads = oa.value_and_grad(loss_fn, state, has_aux=True)(params, one)
        params, state = oa.apply_gradients(tx, grads, state, params, weight=1)
        updates, state = oa.flush(tx, state, params)
        params = optax.apply_updates(params, updates)
        if "inside" in where:
            params = oa.make_step(loss_fn, tx)(params, state, jnp.ones(2))[0]
        return params

    params = run(start)
    assert params["w"] == -3 * {"outside": 2, "between": 3}.get(where, 4)
    assert (params["base"].dtype, params["base"].tolist()) == (base.dtype, base.tolist())


@pytest.mark.parametrize("tx", [oa.accumulate(SGD, 2), scaler(SGD)])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_parameters_get_a_warning(tx, dtype):
    with pytest.warns(UserWarning, match=r"'w' is b?float16.*in float32"):
        tx.init({"w": jnp.ones((), dtype)})


def test_float32_parameters_that_are_cast_to_bfloat16_keep_small_updates():
    config = oa.LossScaleConfig(1.0, max_scale=1.0)
    tx = oa.accumulate(
        oa.dynamic_loss_scale(optax.adam(1e-4), config, compute_dtype=jnp.bfloat16), 1
    )
    step = oa.make_step(lambda p, _: (p.astype(jnp.float32), 1), tx)
    start = jnp.ones(()), tx.init(jnp.ones(()))
    params, _ = jax.lax.fori_loop(0, 200, lambda _, run: step(*run, jnp.ones(1))[:2], start)
    assert params == pytest.approx(0.98, abs=1e-4)


def test_linens_annotations_follow_the_axis_of_devices(tmp_path):
    mesh, tx = make_mesh((2, 2), ("data", "model")), oa.accumulate(SGD, 3, axis_name="data")
    params = {
        "kernel": nn.Partitioned(place(jnp.zeros((3, 4)), mesh, None, "model"), (None, "model"))
    }
    assert nn.get_partition_spec(tx.init(params)).buffer["kernel"] == jax.P(None, None, "model")

    def add(params, state, x):
        grads = jax.tree.map(lambda p: p + x[0], params)
        return oa.apply_gradients(tx, grads, state, params, weight=1)

    state = oa.init_sharded(tx, params)
    specs = jax.P(), oa.state_specs(state)
    step = jax.jit(
        jax.shard_map(
            add, mesh=mesh, in_specs=(*specs, jax.P("data")), out_specs=specs, axis_names={"data"}
        )
    )
    params, state = step(params, state, jnp.array([1.0, 3.0]))
    assert fold(state).buffer["kernel"].names == (None, "model")
    with Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(0, spread(fold(state), state))
        state = checkpointer.restore(state)
    for _ in range(2):
        params, state = step(params, state, jnp.array([5.0, 5.0]))
    assert (params["kernel"].value == -4).all()


def test_a_pickled_buffer_with_the_parameters_own_annotations_goes_on():
    tx, params = oa.accumulate(SGD, 2, axis_name="data"), nn.Partitioned(jnp.zeros(2), ("model",))
    state = tx.init(params)
    state = pickle.loads(
        pickle.dumps(state._replace(buffer=state.buffer.replace(names=("model",))))
    )

    def run(x):
        return tx.update(params.replace(value=x), state, weight=1, flush=True)[0].value

    assert jax.vmap(run, axis_name="data")(jnp.array([[1.0, 1], [3, 3]]))[0].tolist() == [-2, -2]


@pytest.mark.parametrize("names", [(None, "model"), jax.P(None, "model")], ids=["tuple", "spec"])
def test_nnxs_annotations_follow_the_axis_of_devices(nnx, names):
    with jax.set_mesh(make_mesh((2, 2), ("data", "model"))):
        model = nnx.Dict(kernel=nnx.Param(jnp.zeros((3, 4)), out_sharding=names))
        optimizer = nnx.Optimizer(model, oa.accumulate(SGD, 2, axis_name="data"), wrt=nnx.Param)
    assert optimizer.opt_state.buffer["kernel"].get_value().sharding.spec == jax.P(
        None, None, "model"
    )
    assert model.kernel.get_metadata()["out_sharding"] == names


def test_parameters_in_host_memory_are_fetched():
    tx = oa.accumulate(scaler(oa.track_norms(optax.adamw(1.0, weight_decay=0.0))), 2)
    host = jax.NamedSharding(make_mesh((2,)), jax.P(), memory_kind="pinned_host")
    params = jax.device_put(jnp.zeros(2), host)

    def step(params, state):
        moved, state = oa.apply_gradients(tx, jnp.ones(2), state, params, weight=1, flush=True)
        updates, state = tx.update(jnp.ones(2), state, params, weight=1, flush=True)
        fused = oa.make_step(lambda p, _: (p.sum() / 4, 1), tx)(params, state, jnp.ones(2))[0]
        return moved, updates, fused

    np.testing.assert_allclose(jax.jit(step)(params, tx.init(params)), -1, rtol=1e-4)


def test_unreduced_gradients_are_named():
    tx = oa.accumulate(SGD, 2)
    with jax.set_mesh(mesh := make_mesh((2,), explicit=True)):
        grads = jax.ShapeDtypeStruct(
            (2,), "f4", sharding=jax.NamedSharding(mesh, jax.P(unreduced={"data"}))
        )
        with pytest.raises(ValueError, match="unreduced"):
            jax.jit(tx.update).trace(grads, tx.init(jnp.zeros(2)), weight=1)
