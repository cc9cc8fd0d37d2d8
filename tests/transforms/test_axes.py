"""`axis_name`, under pmap and shard_map."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    INF,
    NAN,
    assert_close,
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
    sweep,
    take,
)

import optax_accum as oa

MEAN = optax.identity()
LENGTHS = [9, 9, 1, 0, 2, 1, 0, 0, 1, 0, 9, 3, 1, 1, 0, 0]
MODES = ["pmap", "shard_map", "unchecked shard_map"]


def scaler(inner=MEAN, scale=1.0, **options):
    config = oa.LossScaleConfig(scale, min_scale=0.125)
    return oa.dynamic_loss_scale(inner, config, compute_dtype=jnp.float32, **options)


def on_two_devices(mode, tx, calls):
    """Feeds `(gradients, weights[, flushes])`, one a device. Returns updates and metrics."""

    def call(state, grad, weight, flush):
        grad, weight, flush = (x.reshape(()) for x in (grad, weight, flush))
        update, state = tx.update(grad, state, weight=weight, value=grad, flush=flush)
        return state, jax.tree.map(lambda x: x[None], (update, oa.metrics(state)))

    if mode == "pmap":
        state, step = replicate(tx.init(jnp.zeros(())), 2), jax.pmap(call, "data")
    else:
        mesh, split = make_mesh((2,)), jax.P("data")
        state = oa.init_sharded(tx, place(jnp.zeros(()), mesh))
        specs = oa.state_specs(state)
        options = {"in_specs": (specs, split, split, split), "out_specs": (specs, split)}
        step = jax.jit(jax.shard_map(call, mesh=mesh, check_vma=mode == "shard_map", **options))
    updates = []
    for grads, weights, *flushes in calls:
        flushes = np.array(flushes[0] if flushes else [False, False])
        state, out = step(state, np.float32(grads), np.float32(weights), flushes)
        for leaf in jax.tree.leaves(out):
            np.testing.assert_array_equal(*np.asarray(leaf))
        update, m = jax.tree.map(lambda x: np.asarray(x).ravel()[0], out)
        updates.append(update)
    return updates, m


@pytest.mark.parametrize("mode", sweep(MODES, ["pmap", "shard_map"]))
class TestDevicesAgree:
    @pytest.mark.parametrize("steps", [1, 2])
    def test_the_divisor_is_the_global_weight(self, mode, steps):
        tx = oa.accumulate(MEAN, steps, axis_name="data")
        updates, m = on_two_devices(mode, tx, [([8, 0], [1, 7])] * steps)
        assert (updates[-1], m.loss, m.weight) == (1, 1, 8 * steps)

    def test_on_a_token_budget_and_a_flush_from_one_device(self, mode):
        tx = oa.accumulate(MEAN, target_weight=10, axis_name="data")
        calls = [([1, 1], [1, 4]), ([3, NAN], [5, 0]), ([2, 6], [1, 1], [False, True])]
        assert on_two_devices(mode, tx, calls)[0] == [0, 2, 4]

    def test_on_a_rejected_weight(self, mode):
        tx = oa.accumulate(MEAN, 2, axis_name="data")
        updates, m = on_two_devices(
            mode, tx, [([1, 1], [1, 1]), ([9, 9], [1, -1]), ([3, 3], [1, 1])]
        )
        assert (updates, m.total_rejected) == ([0, 0, 2], 1)

    def test_on_a_dropped_microbatch(self, mode):
        tx = oa.accumulate(scaler(), 2, drop_nonfinite=True, axis_name="data")
        updates, m = on_two_devices(mode, tx, [([9, INF], [1, 1]), ([1, 3], [1, 1])])
        assert (updates, m.total_dropped, m.precision.loss_scale) == ([0, 2], 1, 0.5)

    @pytest.mark.parametrize(
        "tx",
        [
            oa.accumulate(scaler(), 1, axis_name="data"),
            scaler(oa.accumulate(MEAN, lambda _: 1, axis_name="data")),
            scaler(optax.stateless(lambda g, _: jax.lax.pmean(g, "data")), axis_name="data"),
        ],
        ids=["inside", "around", "alone"],
    )
    def test_on_an_overflow_on_one_device(self, mode, tx):
        updates, m = on_two_devices(mode, tx, [([1, INF], [1, 1]), ([0.5, 1.5], [1, 1])])
        assert (updates, m.precision.loss_scale, m.precision.total_skipped) == ([0, 2], 0.5, 1)


@pytest.mark.parametrize(
    "mode", sweep([*MODES, "explicit mesh", "two axes", "with fsdp"], ["pmap", "two axes"])
)
def test_the_update_is_the_full_batchs_with_one_all_reduce_a_window(mode):
    axes = ("data", "more") if mode == "two axes" else "data"
    tx = oa.accumulate(scaler(oa.track_norms(momentum()), 64.0), 2, axis_name=axes)
    params, batch = make_params(), make_batch(16, lengths=LENGTHS)
    parts = [take(batch, slice(8)), take(batch, slice(8, 16))] * 2
    if mode == "pmap":
        run, step = replicate((params, tx.init(params)), 4), jax.pmap(micro_step(tx), "data")
        parts = jax.tree.map(lambda x: x.reshape(4, 2, *x.shape[1:]), parts)
    else:
        square = mode in ("two axes", "with fsdp")
        mesh = (
            make_mesh((2, 2), ("data", "more"))
            if square
            else make_mesh((4,), explicit="ex" in mode)
        )
        placed = place(params, mesh, "more" if mode == "with fsdp" else None)
        run, parts = (placed, oa.init_sharded(tx, placed)), place(parts, mesh, axes)
        specs = (jax.P(), oa.state_specs(run[1]))
        step = jax.shard_map(
            micro_step(tx),
            mesh=mesh,
            in_specs=(*specs, jax.P(axes)),
            out_specs=specs,
            check_vma="unchecked" not in mode,
            axis_names={"data"} if mode == "with fsdp" else set(mesh.axis_names),
        )
        step = jax.jit(step)
    if mode != "with fsdp":  # There the model has all-reduces of its own.
        (where,) = gradient_all_reduces(step.lower(*run, parts[0]).compile().as_text())
        assert where != "ENTRY"
    for part in parts:
        run = step(*run, part)
    result = jax.tree.map(lambda x: x[3], run[0]) if mode == "pmap" else run[0]
    assert_close(result, full_batch(momentum(), params, [batch] * 2), start=params)


def test_flush_works_under_shard_map():
    tx, mesh, batch = oa.accumulate(MEAN, 5, axis_name="data"), make_mesh((4,)), make_batch(8)
    params = place(make_params(), mesh)
    state = oa.init_sharded(tx, params)
    _, state = mapped_step(tx, mesh, state)(params, state, batch)
    specs = oa.state_specs(state)
    flush = jax.shard_map(
        lambda s: oa.flush(tx, s), mesh=mesh, in_specs=(specs,), out_specs=(jax.P(), specs)
    )
    assert_close(jax.jit(flush)(state)[0], jax.grad(mean_loss, has_aux=True)(params, batch)[0])


def test_gradients_that_shard_map_has_summed_raise():
    tx = oa.accumulate(MEAN, 1, reduction="sum", axis_name="data")

    def total(prepare):
        @jax.shard_map(mesh=make_mesh((2,)), in_specs=(jax.P(), jax.P("data")), out_specs=jax.P())
        def step(param, x):
            grad = jax.grad(lambda p: (p * x).sum())(prepare(param))
            return tx.update(grad, tx.init(param), weight=0.5)[0]

        return jax.jit(step)(jnp.zeros(()), jnp.array([1.0, 3.0]))

    with pytest.raises(ValueError, match=r"already summed.*pcast"):
        total(lambda p: p)
    assert total(lambda p: jax.lax.pcast(p, "data", to="varying")) == 4


def test_a_window_copied_from_one_replica_is_rejected_and_counted():
    tx = oa.accumulate(MEAN, 2, axis_name="data")
    step = jax.pmap(lambda state, grad: tx.update(grad, state, weight=1), "data")
    _, state = step(replicate(tx.init(0.0), 2), np.float32([100, 0]))
    state = replicate(jax.tree.map(lambda x: x[0], state), 2)
    for _ in range(2):
        update, state = step(state, np.float32([1, 3]))
    assert (update.tolist(), oa.metrics(state).total_rejected.tolist()) == ([2, 2], [1, 1])


def test_misplaced_states_are_named():
    tx, mesh = oa.accumulate(MEAN, 2, axis_name="data"), make_mesh((2,))
    with pytest.raises(ValueError, match="no enclosing pmap or shard_map"):
        tx.update(1.0, tx.init(0.0), weight=1)
    with pytest.raises(ValueError, match="leading axis of devices"):
        tx.update(1.0, replicate(tx.init(0.0), 2), weight=1)
    params = place(make_params(), mesh)
    step = jax.shard_map(micro_step(tx), mesh=mesh, in_specs=jax.P(), out_specs=jax.P())
    with pytest.raises(ValueError, match="state_specs"):
        jax.jit(step)(params, oa.init_sharded(tx, params), make_batch(2))
