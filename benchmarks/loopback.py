"""Two JAX processes on this machine, which listen on 127.0.0.1 only."""

import functools
import socket

import jax
from jaxlib import _jax


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def join(port: int | str, index: int | str, devices: int) -> None:
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        coordinator_address=address,
        num_processes=2,
        process_id=int(index),
        local_device_ids=list(range(devices)),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
        initialization_timeout=300,
    )
    # Gloo listens on the host name's address by default, and JAX has no option to change that.
    _jax.make_gloo_tcp_collectives = functools.partial(
        _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
    )
