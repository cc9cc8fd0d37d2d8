"""A window moves between devices."""

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from helpers import (
    assert_close,
    full_batch,
    make_batch,
    make_mesh,
    make_params,
    mapped_step,
    micro_step,
    momentum,
    place,
    replicate,
    sweep,
    take,
)

import optax_accum as oa
from optax_accum.checkpoint import Checkpointer, fold, spread

BATCH = make_batch(16, lengths=[9, 9, 1, 0, 2, 1, 0, 0] * 2)
FIRST, SECOND = take(BATCH, slice(8)), take(BATCH, slice(8, 16))


def set_up(kind, devices):
    """Returns a new `(params, state)`, and a function that feeds it a microbatch."""
    inner = oa.dynamic_loss_scale(momentum(), compute_dtype=np.float32)
    tx = oa.accumulate(inner, 2, axis_name=None if kind in ("jit", "fsdp") else "data")
    params = make_params()
    if kind == "pmap":
        step = jax.pmap(micro_step(tx), "data")
        return replicate((params, tx.init(params)), devices), lambda p, s, batch: step(
            p, s, jax.tree.map(lambda x: x.reshape(devices, -1, *x.shape[1:]), batch)
        )
    if kind == "jit":
        return (params, tx.init(params)), jax.jit(micro_step(tx))
    mesh = make_mesh((devices,), explicit=kind == "explicit")
    params = place(params, mesh, "data" if kind == "fsdp" else None)
    state = oa.init_sharded(tx, params)
    step = jax.jit(micro_step(tx)) if kind == "fsdp" else mapped_step(tx, mesh, state)
    return (params, state), lambda p, s, batch: step(p, s, place(batch, mesh, "data"))


def assert_finishes(run, step, kind):
    params = step(*run, SECOND)[0]
    params = jax.tree.map(lambda x: x[-1], params) if kind == "pmap" else params
    assert_close(params, full_batch(momentum(), make_params(), [BATCH]), start=make_params())


@pytest.mark.parametrize(
    ("before", "kind", "devices"),
    sweep(
        [
            *[("shard_map", "shard_map", n) for n in (1, 2, 8)],
            ("shard_map", "jit", 1),
            ("shard_map", "pmap", 2),
            ("explicit", "explicit", 2),
            ("pmap", "pmap", 2),
            ("pmap", "pmap", 4),
            ("pmap", "jit", 1),
            ("fsdp", "fsdp", 2),
            ("fsdp", "shard_map", 8),
        ],
        quick=[("shard_map", "shard_map", 2), ("pmap", "jit", 1)],
    ),
)
def test_a_window_saved_on_four_devices_finishes_on_others(tmp_path, before, kind, devices):
    run, step = set_up(before, 4)
    target, next_step = set_up(kind, devices)
    with Checkpointer(tmp_path) as ckpt:
        ckpt.save(0, run)
        ckpt.save(1, step(*run, FIRST))
        at_boundary, restored = ckpt.restore(target, 0), ckpt.restore(target)
    for new, old in zip(*map(jax.tree.leaves, (restored, target))):
        assert new.sharding.is_equivalent_to(old.sharding, old.ndim)
    assert_finishes(restored, next_step, kind)
    assert_finishes(next_step(*at_boundary, FIRST), next_step, kind)


def test_a_restored_window_can_be_saved_again_before_it_goes_on():
    run, step = set_up("shard_map", 4)
    target, next_step = set_up("shard_map", 2)
    assert_finishes(
        spread(fold(spread(fold(step(*run, FIRST)), run)), target), next_step, "shard_map"
    )


@pytest.mark.parametrize("kind", sweep(["shard_map", "pmap"], ["shard_map"]))
def test_fold_and_spread_serve_any_manager(tmp_path, kind):
    run, step = set_up(kind, 4)
    target, next_step = set_up(kind, 2)
    with ocp.StandardCheckpointer() as plain:
        plain.save(tmp_path / "saved", fold(step(*run, FIRST)))
        plain.wait_until_finished()
        restored = spread(plain.restore(tmp_path / "saved", fold(target)), like=target)
    assert_finishes(restored, next_step, kind)


def test_the_target_may_be_numpy_or_abstract(tmp_path):
    run, step = set_up("pmap", 4)
    target, next_step = set_up("pmap", 2)
    with Checkpointer(tmp_path) as ckpt:
        ckpt.save(0, step(*run, FIRST))
        assert_finishes(ckpt.restore(jax.device_get(target)), next_step, "pmap")

        target, next_step = set_up("shard_map", 2)
        tx = oa.accumulate(
            oa.dynamic_loss_scale(momentum(), compute_dtype="f4"), 2, axis_name="data"
        )
        params = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), target[0]
        )
        state = jax.eval_shape(lambda: oa.init_sharded(tx, params))
        assert_finishes(ckpt.restore((params, state)), next_step, "shard_map")
        with pytest.raises(TypeError, match="is a NamedSharding"):
            ckpt.restore((params, oa.state_shardings(tx, params)))


def test_replica_zero_alone_raises():
    run, step = set_up("pmap", 4)
    with pytest.raises(ValueError, match=r"summed on 4 devices.*\[0\] only"):
        fold(jax.tree.map(lambda x: x[0], step(*run, FIRST)))


def test_sums_passed_off_as_replicated_raise():
    tx, params = oa.accumulate(optax.sgd(1.0), 2, axis_name="data"), make_params()
    specs = {"in_specs": (jax.P(), jax.P(), jax.P("data")), "out_specs": jax.P()}
    step = jax.shard_map(micro_step(tx), mesh=make_mesh((4,)), check_vma=False, **specs)
    with pytest.raises(ValueError, match="state_specs"):
        fold(jax.jit(step)(params, tx.init(params), FIRST))


def test_spread_names_what_does_not_fit():
    tx = oa.accumulate(optax.sgd(1.0), 2, axis_name="data")
    with pytest.raises(ValueError, match="Call `fold`"):
        spread(tx.init(0.0), tx.init(0.0))
    with pytest.raises(ValueError, match=r"has shape \(1,\)"):
        spread(fold(tx.init(np.ones(1))), tx.init(np.ones(3)))
