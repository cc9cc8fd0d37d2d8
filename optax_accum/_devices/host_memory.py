"""Arrays in `pinned_host` memory, which have to visit the device for any arithmetic.

A leaf of an optimizer's state that comes in there also goes out there. The counters and the
gradient sum of our own wrappers are fetched for a whole call, by `reader.records_on_device`. The
leaves of the user's optimizer are fetched only for an update, by `_transforms/streaming.py`.
"""

import jax
import optax

from optax_accum._util import trees
from optax_accum._util.trees import Tree


def is_on_host(leaf: object) -> bool:
    """Whether `leaf` is a JAX array in `pinned_host` memory. A NumPy array is not."""
    return isinstance(leaf, jax.Array) and jax.typeof(leaf).memory_space == jax.memory.Space.Host


def on_device(tree: Tree) -> Tree:
    """Returns `tree` with the leaves that are in host memory copied to their devices."""
    return jax.tree.map(lambda x: _moved(x, to_host=False) if is_on_host(x) else x, tree)


def back_on_host(new_state: optax.OptState, old_state: optax.OptState) -> optax.OptState:
    """Returns `new_state`, with each leaf in host memory that is there in `old_state`."""
    were_on_host = [is_on_host(x) for x in jax.tree.leaves(old_state)]
    if not any(were_on_host):
        return new_state
    leaves = [
        _moved(x, to_host=True) if was_on_host and not is_on_host(x) else x
        for x, was_on_host in zip(jax.tree.leaves(new_state), were_on_host, strict=True)
    ]
    return trees.unflatten_like(new_state, leaves)


def _moved(x: jax.Array, to_host: bool) -> jax.Array:
    """Returns a copy of `x` in host or device memory, with the same sharding."""
    if isinstance(x, jax.core.Tracer):
        return jax.device_put(x, jax.memory.Space.Host if to_host else jax.memory.Space.Device)
    return jax.device_put(x, x.sharding.with_memory_kind("pinned_host" if to_host else "device"))
