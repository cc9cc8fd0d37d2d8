"""One of two processes that train, save at a boundary and in mid-window, and go on from each.

Usage: two_processes.py PORT INDEX DIRECTORY
"""

import functools
import pathlib
import sys
import warnings

import grain
import jax
import numpy as np
import pytest
from jax.experimental import multihost_utils

from benchmarks import loopback


def main(port, index, directory):
    loopback.join(port, index, devices=2)
    exchange_once(pathlib.Path(directory, "data_axis"))
    for kind in ("shard_map", "fsdp", "pmap"):
        stop_and_go_on(kind, pathlib.Path(directory, kind))
    fall_back(pathlib.Path(directory, "damaged"))
    print("done")
    jax.distributed.shutdown()


def exchange_once(directory):
    """Two updates with `data_axis` on split parameters, and a checkpoint between them."""
    import helpers

    import optax_accum as oa
    from optax_accum.checkpoint import Checkpointer

    tx, mesh, start = helpers.momentum(), helpers.make_mesh((4,)), helpers.make_params()
    step = jax.jit(oa.make_step(helpers.mean_loss, tx, microbatch_size=4, data_axis="data"))
    params = oa.shard_parameters(jax.device_get(start), mesh, "data")
    run = target = params, oa.init_sharded(tx, params)
    batches = [helpers.make_batch(8, seed, lengths=[9, 1, 2, 4, 1, 0, 0, 0]) for seed in range(2)]
    with Checkpointer(directory) as checkpointer:
        for number, batch in enumerate(batches):
            checkpointer.save(number, step(*run, helpers.place(batch, mesh, "data"))[:2])
            run = checkpointer.restore(target)
    params = multihost_utils.process_allgather(run[0], tiled=True)
    helpers.assert_close(params, helpers.full_batch(tx, start, batches), start=start)


def set_up(kind):
    """A new `(params, state)`, and its step on a batch for all four devices."""
    from helpers import make_mesh, make_params, mapped_step, micro_step, momentum, place, replicate

    import optax_accum as oa

    tx = oa.accumulate(momentum(), 2, axis_name=None if kind == "fsdp" else "data")
    params, mesh, me = jax.device_get(make_params()), make_mesh((4,)), jax.process_index()
    if kind == "pmap":
        step = jax.pmap(micro_step(tx), "data")
        return replicate((params, tx.init(params)), 2), lambda run, batch: step(
            *run, jax.tree.map(lambda x: x[2 * me : 2 * me + 2, None], batch)
        )
    params = place(params, mesh, "data" if kind == "fsdp" else None)
    state = oa.init_sharded(tx, params)
    step = jax.jit(micro_step(tx)) if kind == "fsdp" else mapped_step(tx, mesh, state)
    return (params, state), lambda run, batch: step(*run, place(batch, mesh, "data"))


def own(kind, seed):
    """What differs from process to process."""
    seed += jax.process_index()
    keys = jax.random.split(jax.random.key(seed), 2)
    return {
        "keys": jax.pmap(lambda x: x)(keys) if kind == "pmap" else keys,
        "order": np.random.default_rng(seed).permutation(9),
        "name": f"host {seed}",
        "data": iter(grain.MapDataset.range(9).to_iter_dataset()),
    }


def stop_and_go_on(kind, directory):
    from helpers import assert_close, full_batch, make_batch, make_params, momentum

    import optax_accum as oa
    from optax_accum.checkpoint import Checkpointer
    from optax_accum.history import History

    parts = [make_batch(4, seed, lengths=[9, 1, 2, 0]) for seed in range(4)]
    batches = [jax.tree.map(lambda *x: np.concatenate(x), *parts[i : i + 2]) for i in (0, 2)]
    (run, step), mine, history = set_up(kind), own(kind, 7), History()
    for _ in range(jax.process_index()):
        next(mine["data"])
    with Checkpointer(directory) as checkpointer:
        for call in range(3):
            run = step(run, parts[call])
            history.record(oa.metrics(run[1]) if kind != "pmap" else jax.pmap(oa.metrics)(run[1]))
            if call:
                checkpointer.save(call + 1, {"run": run, "own": mine, "history": history})
        for saved in (2, 3):
            target = {"run": set_up(kind)[0], "own": own(kind, 0), "history": History()}
            with pytest.MonkeyPatch.context() as patch:
                sizes = watch_sizes(patch)
                tree = checkpointer.restore(target, saved)
            # The largest parameter has 96 entries, and a device's shard of it under FSDP has 24.
            assert max(sizes) < 96 if kind == "fsdp" else max(sizes) >= 96, sizes
            for new, old in zip(*map(jax.tree.leaves, (tree["run"], target["run"]))):
                assert new.sharding.is_equivalent_to(old.sharding, old.ndim)
            assert (tree["own"]["name"], len(tree["history"])) == (mine["name"], 1)
            assert next(tree["own"]["data"]) == jax.process_index()
            for name in ("keys", "order"):
                assert (tree["own"][name] == mine[name]).all()

            params = functools.reduce(step, parts[saved:], tree["run"])[0]
            if kind == "pmap":
                params = jax.tree.map(lambda x: np.asarray(x)[1], params)
            else:
                params = multihost_utils.process_allgather(params, tiled=True)
            assert_close(
                params, full_batch(momentum(), make_params(), batches), start=make_params()
            )


def watch_sizes(patch):
    """The sizes of the float arrays that this process gathers, or puts on any one device."""
    sizes = []

    def watched(function):
        def call(*args, **kwargs):
            result = function(*args, **kwargs)
            for x in jax.tree.leaves((args, result)):
                if getattr(x, "dtype", None) == np.float32 and isinstance(
                    x, jax.Array | np.ndarray
                ):
                    sizes.append(x.addressable_data(0).size if isinstance(x, jax.Array) else x.size)
            return result

        return call

    from orbax.checkpoint import v1

    for module, name in [
        (jax, "device_put"),
        (jax, "device_get"),
        (multihost_utils, "process_allgather"),
        (multihost_utils, "assert_equal"),
        (v1, "load"),
    ]:
        patch.setattr(module, name, watched(getattr(module, name)))
    return sizes


def fall_back(directory):
    """Only the second process's file is damaged, and both go back."""
    from helpers import make_mesh, place

    from optax_accum.checkpoint import Checkpointer

    def array(seed):
        return place(np.random.default_rng(seed).random(8000, "f4"), make_mesh((4,)), "data")

    with Checkpointer(directory) as checkpointer:
        for step in (1, 2):
            checkpointer.save(step, [array(step)])
        checkpointer.wait()
        if jax.process_index() == 1:
            for file in (directory / "2/state/ocdbt.process_1/d").iterdir():
                if file.stat().st_size > 5000:
                    file.write_bytes(b"cut")
        with warnings.catch_warnings(record=True, action="always") as caught:
            (actual,) = checkpointer.restore([array(0)], skip_damaged=True)
        assert (actual == array(1)).all() and "Restored step 1" in str(caught[-1].message)
        checkpointer.save(2, [array(2)])
        checkpointer.discard_after(1)
        assert checkpointer.latest_step == 1


if __name__ == "__main__":
    main(*sys.argv[1:])
