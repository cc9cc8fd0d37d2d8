"""Where a window's sum is stored. This is the only code that reads `buffer` and `owners`.

Without `axis_name` the buffer is shaped like a gradient. With it, each device has a slot of its own
along a leading axis, and `owners[slot]` is `(i, n)` if that slot holds the share of device `i` of
`n`. So `(0, 1)` marks a whole sum, which may be copied to any number of devices.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from optax_accum._core import arithmetic, boxes, checks, devices, trees
from optax_accum._core.control import conform, run_if, zeros
from optax_accum._core.counters import zero
from optax_accum._core.devices import Axes
from optax_accum._core.states import AccumulateState
from optax_accum._core.private import is_placeholder
from optax_accum._core.static import NoBuffer, Static
from optax_accum._core.trees import Tree

_WHOLE = (0, 1)


def allocate(
    state: AccumulateState, params: Tree, dtype: DTypeLike, needed: bool
) -> AccumulateState:
    """Gives a new state its buffer. If none is `needed`, only the shapes are remembered."""

    def zeros_like(param: jax.Array) -> jax.Array:
        buffer = trees.cast(jnp.zeros_like(param), dtype)
        # Under jit, zeros that do not depend on `param` would not be placed like it.
        if checks.is_traced(param) and not jax.typeof(param).sharding.mesh.empty:
            never = lax.optimization_barrier(False)
            return jnp.where(never, trees.cast(param, dtype), buffer)
        return buffer

    if not needed:
        if is_placeholder(params):
            return state._replace(buffer=zero())
        return state._replace(
            buffer=NoBuffer.like(jax.eval_shape(lambda: jax.tree.map(zeros_like, params)))
        )
    buffer = jax.tree.map(zeros_like, params)
    if not state.axes.content:
        return state._replace(buffer=buffer)
    slots = jax.tree.map(lambda x: x[None], boxes.annotated(buffer))
    return state._replace(buffer=slots, owners=jnp.array([_WHOLE], jnp.int32))


def has_buffer(state: AccumulateState) -> bool:
    return not isinstance(state.buffer, NoBuffer)


def has_slots(state: AccumulateState) -> bool:
    return state.owners is not None


def gradient_shapes(state: AccumulateState) -> Tree:
    """Shapes and dtypes of one gradient, without the axes of devices or of `vmap`."""
    if not has_buffer(state):
        return state.buffer.shapes()
    leading = state.window.total_weight.ndim + has_slots(state)
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape[leading:], x.dtype), _unannotated(state)
    )


def read(state: AccumulateState) -> tuple[Tree, jax.Array, jax.Array]:
    """Reads this device's slot.

    Returns:
        The sum, or `None` without a buffer; whether it is this device's to add to; and whether any
        device has a stray share, as after copying one replica's state to all in mid-window.
    """
    if state.owners is None:
        return state.buffer if has_buffer(state) else None, jnp.array(True), jnp.array(False)
    me = devices.position(state.axes.content)
    if state.owners.shape != (1, 2):
        raise ValueError(
            f"Each device must get one slot of the state, but this one got {len(state.owners)}. "
            "Pass optax_accum.state_specs(state) in shard_map's in_specs and out_specs."
        )
    mine, whole = ((state.owners[0] == jnp.asarray(x, jnp.int32)).all() for x in (me, _WHOLE))
    stray = devices.anywhere(~(mine | whole), state.axes.content)
    return jax.tree.map(lambda x: x[0], _unannotated(state)), mine | (whole & (me[0] == 0)), stray


def write(state: AccumulateState, total: Tree, whole: bool) -> AccumulateState:
    """Stores this device's share of the sum, or if `whole` the sum over all devices."""
    if not has_slots(state):
        return state._replace(buffer=total) if has_buffer(state) else state
    owner = jnp.array(_WHOLE, jnp.int32) if whole else devices.position(state.axes.content)
    slots = boxes.rebox(jax.tree.map(lambda x: x[None], total), state.buffer)
    return state._replace(buffer=slots, owners=owner[None])


def cleared(state: AccumulateState, types: AccumulateState) -> AccumulateState:
    """An empty window's `state` with a new buffer, typed as `jax.eval_shape` says in `types`."""
    if not has_slots(state):
        return state
    return state._replace(buffer=zeros(types.buffer), owners=jnp.array([_WHOLE], jnp.int32))


def as_whole(state: AccumulateState, types: AccumulateState) -> AccumulateState:
    """`cleared`, unless the window is open. Then every slot must hold the whole sum."""
    if not has_slots(state):
        return state
    axes, empty = state.axes.content, cleared(state, types)

    def first(slot: jax.Array, like: jax.Array) -> jax.Array:
        # Along an axis that splits the parameter, each device keeps its own shard.
        copies = tuple(axis for axis in axes if axis not in devices.varying_axes(like))
        mine = devices.position(copies)[0] == 0 if copies else True
        return conform(devices.total(trees.keep_if(mine, slot), copies), like)

    def restore(like: Tree) -> Tree:
        return jax.tree.map(first, state.buffer, like)

    is_open = state.window.microbatches > 0
    return empty._replace(buffer=run_if(is_open, restore, empty.buffer)[1])


def without_buffer(state: AccumulateState) -> AccumulateState:
    return state._replace(buffer=None)


def with_abstract_buffer(state: AccumulateState) -> AccumulateState:
    """`state` with `gradient_shapes` for its buffer."""
    return state._replace(buffer=gradient_shapes(state))


def are_alike(old: AccumulateState, new: AccumulateState) -> bool:
    """Whether the sum in `old` means the same in the buffer of `new`."""
    shapes = ([np.shape(x) for x in jax.tree.leaves((s.buffer, s.owners))] for s in (old, new))
    return next(shapes) == next(shapes)


def take_over(
    old: AccumulateState,
    new: AccumulateState,
    convert: Callable[[Tree, Tree], Tree],
    copy: Callable[[Tree, Tree], Tree],
) -> AccumulateState:
    """`new` with the sum of `old`, which `are_alike`. Both functions get `(old's, new's)`."""
    total = convert(boxes.rebox(old.buffer, new.buffer), new.buffer)
    return new._replace(buffer=total, owners=copy(old.owners, new.owners))


def map_slots(
    fn: Callable[..., object], state: AccumulateState, *rest: AccumulateState
) -> AccumulateState:
    """Maps `fn` over the arrays that have an axis of slots."""
    if not has_slots(state):
        return state
    buffer, owners = jax.tree.map(fn, *((x.buffer, x.owners) for x in (state, *rest)))
    return state._replace(buffer=buffer, owners=owners)


def with_slot_specs(specs: AccumulateState) -> AccumulateState:
    """Adds the axis of slots to a state of `PartitionSpec`s whose buffer mirrors the parameters."""
    if not has_slots(specs):
        return specs
    axes: Axes = specs.axes.content

    def add(spec: PartitionSpec) -> PartitionSpec:
        # Along an axis that splits the parameter itself, each device has its own shard already.
        used = {axis for entry in spec for axis in devices.as_axes(entry)}
        return PartitionSpec(tuple(axis for axis in axes if axis not in used), *spec)

    return specs._replace(
        buffer=boxes.annotated(jax.tree.map(add, specs.buffer)), owners=PartitionSpec(axes)
    )


def fold(
    state: AccumulateState,
    one_replica: Callable[[Tree], Tree],
    to_host: Callable[[Tree], np.ndarray],
) -> AccumulateState:
    """The state that `accumulate` would have without `axis_name`."""
    if not has_slots(state):
        return jax.tree.map(one_replica, state)._replace(axes=Static(()))
    owners = to_host(boxes.unbox(state.owners))
    slots, shares = owners.shape[:-1], sorted(map(tuple, owners.reshape(-1, 2).tolist()))
    counted = np.zeros(slots, bool)
    if not to_host(boxes.unbox(state.window.microbatches)).any():
        pass  # The buffer of an empty window means nothing.
    elif set(shares) == {_WHOLE}:
        counted.flat[0] = True
    elif shares == [(index, len(shares)) for index in range(len(shares))]:
        counted[...] = True
    else:
        raise ValueError(
            f"This open window was summed on {shares[0][1]} devices, but the state holds the "
            f"shares of {sorted({index for index, _ in shares})} only. Pass the state with all "
            "its replicas, and use optax_accum.state_specs(state) with shard_map."
        )

    def shares_of(x: jax.Array) -> jax.Array:
        return jnp.where(counted.reshape(slots + (1,) * (x.ndim - len(slots))), x, 0)

    total = arithmetic.map_by_kind(
        _unannotated(state),
        trained=lambda x: shares_of(x).sum(range(len(slots))),
        overwritten=lambda x: shares_of(x).max(range(len(slots))),
    )
    rest = jax.tree.map(one_replica, state._replace(buffer=None, owners=None, axes=Static(())))
    return rest._replace(buffer=total)


def spread(
    folded: AccumulateState, like: AccumulateState, place: Callable[[Tree, Tree], jax.Array]
) -> AccumulateState:
    """Undoes `fold`. Each slot gets the whole sum, marked as such, and one device will count it."""
    if has_slots(folded):
        raise ValueError("This state still has per-device sums. Call `fold` before saving it.")
    folded = folded._replace(axes=like.axes)
    if not has_slots(like):
        return folded
    whole = boxes.rebox(folded.buffer, like.buffer), np.array(_WHOLE, np.int32)
    buffer, owners = jax.tree.map(place, whole, (like.buffer, like.owners))
    return folded._replace(buffer=buffer, owners=owners)


def without_slots(
    like: AccumulateState, drop_axes: Callable[[Tree, int], jax.ShapeDtypeStruct]
) -> AccumulateState:
    """`like` with the abstract buffer that `fold` would give it."""
    if not has_slots(like):
        return like
    leading = jax.tree.leaves(like.owners)[0].ndim - 1
    return like._replace(
        buffer=jax.tree.map(lambda x: drop_axes(x, leading), _unannotated(like)), owners=None
    )


def _unannotated(state: AccumulateState) -> Tree:
    return boxes.unannotated(state.buffer) if has_slots(state) else state.buffer
