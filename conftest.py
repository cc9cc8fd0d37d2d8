"""The tests run on JAX's default backend. On a CPU they get 8 devices."""

import gc
import os
from importlib.metadata import version

# Each worker would otherwise reserve most of a GPU's memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# The tests' programs are tiny, so nearly all their time is LLVM's. XLA's own passes still run.
os.environ["XLA_FLAGS"] = " ".join(
    [
        "--xla_backend_optimization_level=0",
        "--xla_llvm_disable_expensive_passes=true",
        "--xla_cpu_parallel_codegen_split_count=1",  # The workers use all cores already.
        # Later releases reject this flag.
        "--xla_cpu_use_fusion_emitters=false" if version("jaxlib").startswith("0.10.") else "",
        os.environ.get("XLA_FLAGS", ""),
    ]
)
# XLA's CPU runtime, when it loads a program from the persistent cache, no longer orders the
# collectives inside a loop against those outside it. Devices then wait in different ones.
os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "0"

import jax
import pytest

# Tracing makes many objects that live long, and the collector would keep going over them.
gc.set_threshold(100_000, 50, 100)
jax.config.update("jax_num_cpu_devices", 8)
# An accelerator's default products round to TF32 or bfloat16, far beyond the tests' tolerances.
if jax.default_backend() != "cpu":
    jax.config.update("jax_default_matmul_precision", "float32")


def pytest_addoption(parser):
    parser.addoption("--one-case", action="store_true", help="only the first case of each test")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("--one-case"):
        # A slow test's sweep marks its other cases as slow again, so its quick case comes first.
        ranked = sorted(items, key=lambda item: len([*item.iter_markers("slow")]))
        chosen = set({item.nodeid.partition("[")[0]: item for item in reversed(ranked)}.values())
        items[:] = [x for x in items if x in chosen or x.get_closest_marker("every_case")]


@pytest.fixture
def nnx():
    """Imported late, so that the other tests run with a JAX that Flax has not caught up with."""
    import optax_accum.nnx

    return optax_accum.nnx.nnx
