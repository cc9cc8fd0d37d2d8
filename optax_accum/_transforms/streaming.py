"""An optimizer's update when its state is in host memory: one part of the state at a time.

Fetching all of Adam's moments at once would need as much device memory as keeping them there. But
each new moment depends on only one old one, and each new parameter on two:

    part 1:  fetch mu["up"],   nu["up"]    ->  update them and params["up"]    ->  store them
    part 2:  fetch mu["down"], nu["down"]  ->  update them and params["down"]  ->  store them

The parts come from a trace of the update, so any optimizer will do. Leaves that meet in some
result belong to one part. If all do, as under a clip of the whole update, there is only one part.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from optax_accum._devices import array_types, host_memory
from optax_accum._devices.array_types import match_type
from optax_accum._jaxpr.conditional import run_if
from optax_accum._jaxpr.traced import Traced
from optax_accum._util import trees
from optax_accum._util.trees import Tree

# A part has at most this share of the bytes in host memory, unless its leaves cannot be separated.
_LARGEST_SHARE = 1 / 4
# Some leaves of a tree, by their numbers.
_Leaves: TypeAlias = dict[int, jax.Array]


class _Part(NamedTuple):
    """One step of the stream, as two sets of indices among the leaves of the carry.

    Attributes:
        fetched: The leaves in host memory that are on the device together.
        computed: All leaves that are computed from those, themselves included.
    """

    fetched: frozenset[int]
    computed: frozenset[int]


def streamed(update: Callable[[Tree], Tree], carry: Tree) -> Tree:
    """Returns `update(carry)`, where some leaves of `carry` are in host memory and stay there.

    Args:
        update: Takes `carry` with all leaves on the device, and returns a tree of its structure.
        carry: The old values, which the new ones overwrite in place.
    """
    old = jax.tree.leaves(carry)
    on_host = frozenset(number for number, x in enumerate(old) if host_memory.is_on_host(x))

    def update_leaves(*leaves: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(update(trees.unflatten_like(carry, leaves)))

    # These stand for the leaves of other parts, on which a part's results do not depend.
    stand_ins = list(old)
    for number in on_host:
        stand_ins[number] = jnp.zeros_like(host_memory.on_device(old[number]))
    traced = Traced.from_function(update_leaves, *stand_ins)
    if traced.has_effects:  # Such as a callback, which must run once and see the true values.
        return host_memory.back_on_host(update(host_memory.on_device(carry)), carry)

    def compute(numbers: frozenset[int], given: _Leaves) -> _Leaves:
        """Returns the new leaves with these `numbers`, from the `given` old ones."""
        arguments = [given.get(n, x) for n, x in enumerate(stand_ins)]
        return traced.call_for(lambda results: {n: results[n] for n in numbers}, *arguments)

    parts = _parts(traced, {n: old[n].size * old[n].dtype.itemsize for n in sorted(on_host)})
    new = compute(frozenset(range(len(old))).difference(*(x.computed for x in parts)), {})
    stored: _Leaves = {}
    for part in parts:
        waiting, stored = _one_after_the_other({n: old[n] for n in part.fetched}, stored)
        new |= stored
        start = {n: old[n] for n in part.computed} | host_memory.on_device(waiting)
        start = {n: match_type(x, traced.result_types[n]) for n, x in start.items()}
        # In a loop, XLA updates a fetched buffer in place. Outside one, it allocates a second.
        # The barrier hides that the loop runs exactly once, so that XLA keeps it.
        always = lax.optimization_barrier(jnp.array(True))
        _, results = run_if(always, functools.partial(compute, part.computed), start)
        stored = host_memory.back_on_host({n: results[n] for n in part.fetched}, waiting)
        new |= results | stored
    return trees.unflatten_like(carry, (new[n] for n in range(len(old))))


def _one_after_the_other(waiting: _Leaves, finished: _Leaves) -> tuple[_Leaves, _Leaves]:
    """Returns `(waiting, finished)` unchanged, with a barrier between them.

    Both map a leaf's index to its array. Nothing reads those `waiting` until those `finished` are
    written. Inside `shard_map`, that holds only among leaves that vary over the same axes.
    """
    leaves = waiting | finished
    # Inside `shard_map`, one barrier for all would make them all vary over the same axes.
    for axes in dict.fromkeys(map(array_types.varying_axes, leaves.values())):
        alike = {n: x for n, x in leaves.items() if array_types.varying_axes(x) == axes}
        leaves |= lax.optimization_barrier(alike)
    return {n: leaves[n] for n in waiting}, {n: leaves[n] for n in finished}


def _parts(update: Traced, host_bytes: dict[int, int]) -> list[_Part]:
    """Groups the leaves in host memory into parts that can be fetched and updated one at a time.

    Leaves that meet in a result of `update` stay together. Small groups are joined, up to a quarter
    of all bytes. `host_bytes` maps the index of each such leaf to its size.
    """
    dependencies = update.dependencies(*range(len(update.argument_types)))
    inseparable: list[_Part] = []
    for number, sources in enumerate(dependencies):
        # A new leaf in host memory takes the place of the old one, even if it does not read that.
        part = _Part((sources | {number}).intersection(host_bytes), frozenset([number]))
        if part.fetched:
            linked = [x for x in inseparable if x.fetched & part.fetched]
            inseparable = [x for x in inseparable if not x.fetched & part.fetched]
            inseparable.append(functools.reduce(_joined, linked, part))

    most_bytes = _LARGEST_SHARE * sum(host_bytes.values())
    parts = inseparable[:1]
    for part in inseparable[1:]:
        joined = _joined(parts[-1], part)
        if sum(host_bytes[n] for n in joined.fetched) <= most_bytes:
            parts[-1] = joined
        else:
            parts.append(part)
    return parts


def _joined(a: _Part, b: _Part) -> _Part:
    """Returns the part that fetches and computes the leaves of both."""
    return _Part(a.fetched | b.fetched, a.computed | b.computed)
