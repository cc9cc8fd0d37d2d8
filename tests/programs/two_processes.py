"""One of two processes that finish a window, start another, and save.

Usage: two_processes.py PORT INDEX DIRECTORY
"""

import sys

import jax


def main(port, index, directory):
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        coordinator_address=address,
        num_processes=2,
        process_id=int(index),
        local_device_ids=[0, 1],
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
        initialization_timeout=300,
    )
    bind_collectives_to_loopback()
    from helpers import make_batch, make_mesh, make_params, mapped_step, momentum, place

    import optax_accum as oa
    from optax_accum.checkpoint import Checkpointer
    from optax_accum.history import History

    tx, mesh = oa.accumulate(momentum(), 2, axis_name="data"), make_mesh((4,))
    params = place(jax.device_get(make_params()), mesh)
    state, history = oa.init_sharded(tx, params), History()
    step = mapped_step(tx, mesh, state)

    def advance(params, state, seed):
        return step(params, state, place(make_batch(4, seed, lengths=[9, 1, 2, 0]), mesh, "data"))

    for seed in range(3):
        params, state = advance(params, state, seed)
        history.record(oa.metrics(state))
    tree = {"params": params, "state": state, "key": jax.random.key(7), "history": history}
    with Checkpointer(directory) as checkpointer:
        checkpointer.save(3, tree)
        tree = checkpointer.restore(tree)
    print(float(advance(tree["params"], tree["state"], 3)[0]["head"].sum()))
    jax.distributed.shutdown()


def bind_collectives_to_loopback():
    """Gloo listens on the host name's address by default, and JAX has no option to change that."""
    import functools

    from jaxlib import _jax

    _jax.make_gloo_tcp_collectives = functools.partial(
        _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
