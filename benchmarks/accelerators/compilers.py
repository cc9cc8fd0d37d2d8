"""Devices that can be compiled for, though they are not there."""

import functools
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import jax
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.experimental import topologies

NAMES = ("H100", "TPU")

# An H100 SXM with 80 GB, in the text form of XLA's GpuTargetConfigProto.
_H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
runtime_version { major: 12 minor: 8 }
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  device_memory_size: 84942979072  memory_bandwidth: 3352320000000  l2_cache_size: 52428800
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
}
"""


@functools.cache
def devices(name: str, count: int = 4) -> list[Any]:
    """At least `count` devices of one of `NAMES`, or this machine's CPU."""
    host = jax.devices()  # This also registers the plugins.
    if name == "CPU":
        return host
    if name == "TPU":
        grid = {8: "2x4", 64: "8x8"}.get(count, "2x2")
        return topologies.get_topology_desc(f"v5e:{grid}", "tpu").devices
    grid = f"1x{max(1, count // 8)}x{min(8, max(4, count))}"  # A host has up to eight.
    return topologies.get_topology_desc("h100", "cuda", target_config=_H100, topology=grid).devices


def mesh(name: str, count: int) -> jax.sharding.Mesh:
    return jax.sharding.Mesh(devices(name, count)[:count], "data")


def abstract(tree: Any, mesh: Any, *spec: Any) -> Any:
    """The shapes of `tree`, placed on `mesh`."""
    sharding = jax.NamedSharding(mesh, jax.P(*spec))
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)


def platforms(mesh: jax.sharding.Mesh) -> tuple[str]:
    """The `lowering_platforms` for a program on `mesh`."""
    return (mesh.devices.flat[0].platform.replace("gpu", "cuda"),)


def cudnn_of_an_h100() -> AbstractContextManager[Any]:
    """JAX asks the card for cuDNN's version. In this context, it gets an H100's answers."""
    return mock.patch.multiple(
        cudnn,
        check_cudnn_version=lambda: 91000,
        check_compute_capability=lambda version: True,
        is_cuda_compute_capability_equal=lambda version: version == "9.0",
    )
