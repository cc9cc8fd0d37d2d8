"""An optimizer's state in `pinned_host` memory stays there, and gives the same updates."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    NAN,
    assert_close,
    full_batch,
    make_batch,
    make_mesh,
    make_params,
    mean_loss,
    micro_step,
    place,
    sweep,
    take,
)

import optax_accum as oa
import optax_accum.linen
from optax_accum.checkpoint import Checkpointer

BATCHES = [make_batch(8, seed) for seed in range(2)]
ADAM = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1, eps=0.1))
OPTIMIZERS = {
    "adamw": ADAM,
    "all leaves meet": optax.chain(ADAM, optax.clip_by_global_norm(0.01)),
    "a conditional": optax.apply_if_finite(ADAM, 3),
    "NaNs left to it": optax.chain(optax.zero_nans(), ADAM),
    "factored": optax.adafactor(0.1, min_dim_size_to_factor=4),
    "a frozen part": optax.chain(ADAM, optax.freeze({"body": True, "head": False})),
}


def kinds(state):
    return [x.sharding.memory_kind for x in jax.tree.leaves(state)]


def all_on_host(tree):
    return jax.tree.map(
        lambda x: jax.device_put(x, x.sharding.with_memory_kind("pinned_host")), tree
    )


def start(tx, mesh=None, whole_state=False):
    params = (
        oa.shard_parameters(make_params(), mesh, "data")
        if mesh
        else place(make_params(), make_mesh((1,)))
    )
    state = oa.init_sharded(tx, params, memory_kind="pinned_host")
    assert "pinned_host" in kinds(state)
    return params, all_on_host(state) if whole_state else state


def assert_trains(step, optimizer, params, state, batches=BATCHES):
    before = kinds(state)
    for batch in batches:
        params, state = step(params, state, batch)[:2]
        assert kinds(state) == before
    assert set(kinds(params)) == {"device"}
    assert_close(params, full_batch(optimizer, make_params(), BATCHES), start=make_params())
    return params, state


def guarded(optimizer, steps):
    scaler = oa.dynamic_loss_scale(oa.skip_spikes(oa.track_norms(optimizer)), compute_dtype="f4")
    return oa.accumulate(scaler, steps)


def test_init_sharded_keeps_only_the_optimizers_arrays_on_the_host():
    tx = guarded(ADAM, 2)
    params, state = start(tx, make_mesh((2,)))
    on_host = [x for x in jax.tree.leaves(state) if x.sharding.memory_kind == "pinned_host"]
    moments = jax.tree.leaves([optax.tree.get(state, name) for name in ("mu", "nu")])
    assert [id(x) for x in on_host] == [id(x) for x in moments]
    assert on_host[1].sharding.spec == params["body"]["w"].sharding.spec
    with pytest.raises(ValueError, match="memory_kind='host' is not supported"):
        oa.init_sharded(tx, params, memory_kind="host")


@pytest.mark.parametrize("name", sweep(OPTIMIZERS, ["adamw"]))
def test_the_fused_step_equals_the_full_batch(name):
    tx = OPTIMIZERS[name]
    step = jax.jit(oa.make_step(mean_loss, tx, microbatch_size=3), donate_argnums=(0, 1))
    assert_trains(step, tx, *start(tx))
    assert step._cache_size() == 1


@pytest.mark.slow
def test_small_statistics_come_back_replicated():
    tx = OPTIMIZERS["factored"]
    params, state = start(tx, make_mesh((2,)))
    step = jax.jit(oa.make_step(mean_loss, tx, microbatch_size=4, data_axis="data"))
    new_state = step(params, state, BATCHES[0])[1]
    for new, old in zip(jax.tree.leaves(new_state), jax.tree.leaves(state)):
        assert new.sharding.is_equivalent_to(old.sharding, old.ndim)


@pytest.mark.parametrize("explicit", sweep([False, True], [False]))
def test_with_data_axis_and_replays(explicit):
    mesh, tx = make_mesh((4,), explicit=explicit), guarded(ADAM, 1)
    step = jax.jit(oa.make_step(mean_loss, tx, data_axis="data", max_replays=1))
    with jax.set_mesh(mesh):
        params, state = start(tx, mesh, whole_state=explicit)
        before = kinds(state)
        for batch in BATCHES:
            params, state, _ = step(params, state, batch)
    assert kinds(state) == before
    assert_close(params, full_batch(ADAM, make_params(), BATCHES), start=make_params())


def applying(tx):
    def step(params, state, batch):
        (_, tokens), grads = oa.value_and_grad(mean_loss, state, has_aux=True)(params, batch)
        return oa.apply_gradients(tx, grads, state, params, weight=tokens)

    return step


LOOPS = {
    "apply_gradients": (lambda tx: jax.jit(applying(tx)), oa.accumulate(ADAM, 2), False),
    "update, whole state": (lambda tx: jax.jit(micro_step(tx)), guarded(ADAM, 2), True),
    "in a chain": (lambda tx: jax.jit(applying(tx)), optax.chain(oa.accumulate(ADAM, 2)), True),
    "eager": (applying, oa.accumulate(ADAM, 2), True),
}


@pytest.mark.parametrize("name", sweep(LOOPS, ["apply_gradients"]))
def test_one_microbatch_a_call(name):
    make, tx, whole_state = LOOPS[name]
    halves = [take(batch, rows) for batch in BATCHES for rows in (slice(4), slice(4, 8))]
    params, state = assert_trains(make(tx), ADAM, *start(tx, whole_state=whole_state), halves)
    assert oa.metrics(state).accumulation.total_updates == 2
    assert kinds(oa.flush(tx, state, params)[1]) == kinds(state)


@pytest.mark.slow
def test_inside_shard_map():
    mesh, tx = make_mesh((2,)), oa.accumulate(ADAM, 1, axis_name="data")
    params = place(make_params(), mesh)
    state = oa.init_sharded(tx, params, memory_kind="pinned_host")
    specs = jax.P(), oa.state_specs(state)
    step = jax.shard_map(applying(tx), mesh=mesh, in_specs=(*specs, jax.P("data")), out_specs=specs)
    assert_trains(jax.jit(step), ADAM, params, state)


def test_a_skipped_update_and_a_restart_leave_the_state_as_it_was(tmp_path):
    params, state = start(ADAM)
    step = jax.jit(oa.make_step(mean_loss, ADAM, microbatch_size=3))
    params, state, _ = step(params, state, BATCHES[0])
    *skipped, m = step(params, state, BATCHES[1] | {"x": BATCHES[1]["x"] * NAN})
    assert m.outcome == oa.Outcome.NONFINITE
    assert_close(skipped, [params, state], 0)
    with Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, skipped)
        checkpointer.wait()
        restored = checkpointer.restore(list(start(ADAM)))
    assert kinds(restored) == kinds([params, state])
    assert_trains(step, ADAM, *restored, BATCHES[1:])


@pytest.mark.slow
def test_a_callback_of_the_optimizer_runs_once_on_the_true_state():
    seen = []

    def update(updates, state, params=None):
        jax.debug.callback(seen.append, state["head"])
        return updates, optax.tree.add(state, optax.tree.ones_like(state))

    tx = optax.GradientTransformation(optax.tree.ones_like, update)
    jax.jit(oa.make_step(mean_loss, tx, microbatch_size=8))(*start(tx), BATCHES[0])
    jax.effects_barrier()
    assert len(seen) == 1 and np.all(seen[0] == 1)


@pytest.mark.slow
def test_stochastic_rounding_draws_the_same_bits():
    tx = oa.stochastic_rounding(ADAM)
    params = place(optax.tree.cast(make_params(), jnp.bfloat16), make_mesh((1,)))
    step = jax.jit(oa.make_step(mean_loss, tx, microbatch_size=4))
    results = [
        step(params, oa.init_sharded(tx, params, memory_kind=kind), BATCHES[0])[:2]
        for kind in ("pinned_host", None)
    ]
    assert_close(*results, 0)


@pytest.mark.slow
def test_linens_train_state():
    tx = oa.accumulate(ADAM, 1)
    params, state = start(tx, whole_state=True)
    train_state = oa.linen.TrainState.create(apply_fn=None, params=params, tx=tx)

    @jax.jit
    def step(params, state, batch):
        grads, tokens = jax.grad(mean_loss, has_aux=True)(params, batch)
        old = train_state.replace(params=params, opt_state=state)
        new = old.apply_gradients(grads=grads, weight=tokens)
        return new.params, new.opt_state

    assert_trains(step, ADAM, params, state)


def test_nnx(nnx):
    params, state = start(ADAM)
    model = nnx.Dict(weights=nnx.data(jax.tree.map(nnx.Param, params)))
    optimizer = nnx.Optimizer(model, ADAM, wrt=nnx.Param)
    trained = nnx.state(model, nnx.Param)
    nnx.update(
        optimizer.opt_state, nnx.state(oa.init_sharded(ADAM, trained, memory_kind="pinned_host"))
    )

    def loss_fn(model, batch):
        return mean_loss(nnx.to_pure_dict(nnx.state(model))["weights"], batch)

    step = nnx.jit(oa.nnx.make_step(loss_fn, microbatch_size=3))
    for batch in BATCHES:
        step(model, optimizer, batch)
    assert kinds(nnx.state(optimizer.opt_state)) == kinds(state)
    ours = nnx.to_pure_dict(nnx.state(model))["weights"]
    assert_close(ours, full_batch(ADAM, make_params(), BATCHES), start=make_params())
