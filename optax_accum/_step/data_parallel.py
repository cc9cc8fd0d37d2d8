"""A window under `data_axis`: each replica adds up its own rows, and their sums are added once."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from optax_accum._core import arithmetic, partition
from optax_accum._core.control import conform
from optax_accum._core.trees import Tree
from optax_accum._step.loss import Given, Loss
from optax_accum._step.options import Options
from optax_accum._step.replicas import Replicas
from optax_accum._step.window_run import Added, Weights, add_batch
from optax_accum._transforms.accumulate.window import Window


def add_on_replicas(
    replicas: Replicas,
    look: Callable[[Options, Given, Tree, Tree], Loss],
    options: Options,
    given: Given,
    model: Tree,
    window: Window,
    weights: Weights,
    is_open: jax.Array,
) -> tuple[Window, Added]:
    """As `add_batch`. `look(options, given, model, floats)` traces the loss."""
    options = options.of_a_replica(replicas)
    # On an Explicit mesh, a sum that was rounded before its split would be sent whole.
    is_split = any(any(jax.typeof(x).sharding.spec) for x in jax.tree.leaves(weights.params))

    def replica(rows: Tree, shared: Tree) -> Tree:
        given, model, weights, outer, is_open = shared
        loss = look(options, given._replace(batch=rows), model, weights.cast)
        # The rules have no axes, so that no microbatch waits for another device, even for a scalar.
        own, added = add_batch(loss, outer.of_a_replica(options.axes), weights, is_open)
        total = (arithmetic.over_devices if is_split else outer.exchanged)(own.total, options.axes)
        return outer.counts.joined(own.counts, options.axes), total, added

    gathered = weights._replace(cast=replicas.gather(weights.cast))
    shared = given._replace(batch=None), model, gathered, window.replace(total=None), is_open
    counts, total, added = replicas.run(replica, given.batch, shared)
    total = jax.tree.map(_split_like, total, partition.trained(weights.params))
    return window.replace(counts=counts).add_shared(total), added


def _split_like(total: jax.Array, param: jax.Array) -> jax.Array:
    return conform(total, jnp.zeros_like(param, total.dtype))
