"""Where a window's sum of gradients is stored. This is the only code that reads `buffer`.

`layout_of(state)` gives one of three layouts. For a parameter of shape `[3]`, they are:

| layout | when | `buffer` | `owners` |
| --- | --- | --- | --- |
| `SumLayout` | usually | `[3]` | `None` |
| `UnstoredSum` | `accumulation_steps=1` | a `NoBuffer` | `None` |
| `PerDeviceSum` | `axis_name`, on 2 devices | `[2, 3]` | `[[0, 2], [1, 2]]` |
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from optax_accum._devices import array_types, collectives
from optax_accum._devices.array_types import match_type, zeros_of_type
from optax_accum._jaxpr.conditional import run_if
from optax_accum._state.counters import new_counter
from optax_accum._state.states import AccumulateState, NoBuffer, Static
from optax_accum._util import arithmetic, boxes, checks, parameters, trees
from optax_accum._util.boxes import unbox
from optax_accum._util.private import is_placeholder
from optax_accum._util.trees import Tree


def _as_shards(shapes: Tree, like: Tree) -> Tree:
    """Returns the `shapes` of whole arrays, but a shard's where `shard_map` has split `like`."""
    leaves = dict(jax.tree.leaves_with_path(unbox(like)))

    def local(path: jax.tree_util.KeyPath, whole: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        x = leaves.get(path)
        if not isinstance(x, jax.Array) or not array_types.varying_axes(x) or x.ndim != whole.ndim:
            return whole
        divides = all(n and size % n == 0 for size, n in zip(whole.shape, x.shape))
        return whole.update(shape=x.shape) if divides else whole

    return jax.tree.map_with_path(local, shapes)


# The entry of `owners` for a sum over all devices: it is part 0 of 1.
_WHOLE = (0, 1)


@dataclasses.dataclass(frozen=True)
class SumLayout:
    """The operations on the stored sum of a `state`, for a sum that is shaped like a gradient.

    The other layouts override what differs. Each method that changes the sum returns a new state.
    """

    state: AccumulateState

    def shapes(self, local: Tree = None) -> Tree:
        """Returns the shapes and dtypes of one gradient, without axes of devices or `vmap`.

        `local` is a gradient or the parameters as this device has them. Only `UnstoredSum` reads
        it.
        """
        leading = self.state.window.total_weight.ndim + isinstance(self, PerDeviceSum)
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape[leading:], x.dtype), self.arrays()
        )

    def arrays(self) -> Tree:
        """Returns the stored arrays, or `None` if there are none."""
        return self.state.buffer

    def read(self) -> tuple[Tree, jax.Array, jax.Array]:
        """Returns this device's sum, and two boolean scalars.

        The first says whether the sum counts on this device, and is not a copy of another's. The
        second says whether some device's part has been lost.
        """
        return self.arrays(), jnp.array(True), jnp.array(False)

    def write(self, total: Tree, whole: bool) -> AccumulateState:
        """Returns the state with the sum `total`.

        That is this device's part, or if `whole` the sum over all devices.
        """
        return self.state._replace(buffer=total)

    def same_everywhere(self, types: AccumulateState, may_be_open: bool) -> AccumulateState:
        """Returns the state, typed as `types` says, after a loop of replays.

        In that loop each device wrote the whole sum, but `shard_map` no longer knows that all are
        equal. Unless the window `may_be_open`, the buffer's values do not matter.
        """
        return self.state

    def unsaved(self) -> AccumulateState:
        """Returns the state without its buffer, as an empty window is saved."""
        return self.state._replace(buffer=None)

    def abstract(self) -> AccumulateState:
        """Returns the state with `shapes()` for its buffer, even if it stores no sum."""
        return self.state._replace(buffer=self.shapes())

    def is_like(self, other: AccumulateState) -> bool:
        """Whether the state `other` has a buffer of the same shapes, which can take this sum."""
        ours, theirs = (jax.tree.leaves((x.buffer, x.owners)) for x in (self.state, other))
        return [*map(np.shape, ours)] == [*map(np.shape, theirs)]

    def moved_to(
        self, new: AccumulateState, convert: Callable[..., Tree], copy: Callable[..., Tree]
    ) -> AccumulateState:
        """Returns the state `new` with this sum in its buffer.

        `convert(our_buffer, new.buffer)` returns the buffer for it, and `copy(our_owners,
        new.owners)` the `owners`. Each takes values from its first argument, and the layout from
        its second.
        """
        total = convert(boxes.rebox(self.state.buffer, new.buffer), new.buffer)
        return new._replace(buffer=total, owners=copy(self.state.owners, new.owners))

    def map_parts(self, fn: Callable[..., object], *rest: AccumulateState) -> AccumulateState:
        """Returns the state with `fn` mapped over the arrays that have an axis of devices.

        `fn` also gets the matching leaves of the states `rest`.
        """
        return self.state

    def with_device_axis(self) -> AccumulateState:
        """Adds the axis of devices to a state whose leaves are `PartitionSpec`s.

        The specs of its buffer are those of the parameters. This layout has no such axis.
        """
        return self.state

    def fold(
        self, one_replica: Callable[[Tree], Tree], to_host: Callable[[Tree], np.ndarray]
    ) -> AccumulateState:
        """Returns the state that `accumulate` would have on one device, without `axis_name`.

        `one_replica(leaf)` removes the axes of `pmap` from a leaf, and `to_host(leaf)` reads it
        into NumPy. A layout with a part on each device raises `ValueError` if one is missing.
        """
        return jax.tree.map(one_replica, self.state)._replace(axes=Static(()))

    def folded_like(self, drop_axes: Callable[[Tree, int], Tree]) -> AccumulateState:
        """Returns this abstract state with the shapes that `fold` would give its buffer.

        `drop_axes(leaf, count)` removes that many leading axes from an abstract leaf.
        """
        return self.state

    def spread(self, folded: AccumulateState, place: Callable[..., jax.Array]) -> AccumulateState:
        """Returns the `folded` state, laid out for the devices of this one. It undoes `fold`.

        `place(value, like)` copies a value to each device of the array `like`. It raises
        `ValueError` if `folded` still has per-device sums.
        """
        if isinstance(layout_of(folded), PerDeviceSum):
            raise ValueError("This state still has per-device sums. Call `fold` before saving it.")
        return folded._replace(axes=self.state.axes)


class UnstoredSum(SumLayout):
    """The layout if every call closes its window. It keeps only the shapes of the gradient."""

    def shapes(self, local: Tree = None) -> Tree:
        """Returns the shapes of a gradient, which are a shard's where `local` has shards."""
        return _as_shards(self.state.buffer.shapes(), parameters.trained(local))

    def arrays(self) -> None:
        """Returns `None`, since no sum is stored."""
        return None

    def write(self, total: Tree, whole: bool) -> AccumulateState:
        """Returns the state unchanged, since no sum is stored."""
        return self.state


class PerDeviceSum(SumLayout):
    """With `axis_name`, each device has its own part of the sum, along a leading axis.

    The stored field `owners` says whose each part is: `(i, n)` for device `i` of `n`. So `(0, 1)`
    marks a whole sum, which may be copied to any number of devices. One of them will count it.
    """

    def arrays(self) -> Tree:
        """Returns the stored `[devices, ...]` arrays, annotated as the parameters are."""
        return boxes.remove_device_axis_name(self.state.buffer)

    def read(self) -> tuple[Tree, jax.Array, jax.Array]:
        """Returns this device's sum, whether it counts here, and whether a part is lost.

        It raises `ValueError` if the state has entered `shard_map` without `state_specs`.
        """
        axes, owners = self.state.axes.content, self.state.owners
        this_device = collectives.index_and_count(axes)
        if owners.shape != (1, 2):
            raise ValueError(
                f"Each device must get its own part of the state, but this one got {len(owners)}. "
                "Pass optax_accum.state_specs(state) in shard_map's in_specs and out_specs."
            )
        is_mine = (owners[0] == jnp.asarray(this_device, jnp.int32)).all()
        is_whole = (owners[0] == jnp.asarray(_WHOLE, jnp.int32)).all()
        # A part is lost if one replica's state is copied to all in mid-window.
        is_lost = collectives.any_device(~(is_mine | is_whole), axes)
        total = jax.tree.map(lambda x: x[0], self.arrays())
        counts_here = is_mine | (is_whole & (this_device[0] == 0))
        return total, counts_here, is_lost

    def write(self, total: Tree, whole: bool) -> AccumulateState:
        """Returns the state with this device's part of the sum, or with the `whole` sum."""
        owner = (
            jnp.array(_WHOLE, jnp.int32)
            if whole
            else collectives.index_and_count(self.state.axes.content)
        )
        parts = boxes.rebox(jax.tree.map(lambda x: x[None], total), self.state.buffer)
        return self.state._replace(buffer=parts, owners=owner[None])

    def same_everywhere(self, types: AccumulateState, may_be_open: bool) -> AccumulateState:
        """Returns the state with the first device's sum on all devices, marked as the whole sum.

        Every device holds the whole sum already, so this only tells `shard_map` that they are
        equal, as `types` wants. That costs an all-reduce if the window is open. If it is closed, or
        the caller says that it is by `may_be_open=False`, the buffer is zeros.
        """
        state, buffer = self.state, zeros_of_type(types.buffer)

        def first(part: jax.Array, like: jax.Array) -> jax.Array:
            # Along an axis that splits the parameter, each device keeps its own shard.
            copies = tuple(x for x in state.axes.content if x not in array_types.varying_axes(like))
            is_first = collectives.index_and_count(copies)[0] == 0 if copies else True
            return match_type(collectives.psum(trees.zeros_unless(is_first, part), copies), like)

        if may_be_open:
            is_open = state.window.microbatches > 0
            _, buffer = run_if(is_open, lambda x: jax.tree.map(first, state.buffer, x), buffer)
        return state._replace(buffer=buffer, owners=jnp.array([_WHOLE], jnp.int32))

    def map_parts(self, fn: Callable[..., object], *rest: AccumulateState) -> AccumulateState:
        """Returns the state with `fn` mapped over `buffer` and `owners`."""
        buffer, owners = jax.tree.map(fn, *((x.buffer, x.owners) for x in (self.state, *rest)))
        return self.state._replace(buffer=buffer, owners=owners)

    def with_device_axis(self) -> AccumulateState:
        """Puts the `axis_name` in front of each `PartitionSpec` of the buffer."""
        axes = self.state.axes.content

        def add(spec: PartitionSpec) -> PartitionSpec:
            # Along an axis that splits the parameter itself, each device has its own shard already.
            used = {axis for entry in spec for axis in array_types.as_axes(entry)}
            return PartitionSpec(tuple(axis for axis in axes if axis not in used), *spec)

        buffer = boxes.add_device_axis_name(jax.tree.map(add, self.state.buffer))
        return self.state._replace(buffer=buffer, owners=PartitionSpec(axes))

    def fold(
        self, one_replica: Callable[[Tree], Tree], to_host: Callable[[Tree], np.ndarray]
    ) -> AccumulateState:
        """Returns the state for one device, in which the devices' parts are added up.

        It raises `ValueError` if the window is open and some device's part is missing.
        """
        owners = to_host(boxes.unbox(self.state.owners))
        device_shape = owners.shape[:-1]
        parts = sorted(map(tuple, owners.reshape(-1, 2).tolist()))
        counted = np.zeros(device_shape, bool)
        if not to_host(boxes.unbox(self.state.window.microbatches)).any():
            pass  # The buffer of an empty window means nothing.
        elif set(parts) == {_WHOLE}:
            counted.flat[0] = True
        elif parts == [(index, len(parts)) for index in range(len(parts))]:
            counted[...] = True
        else:
            raise ValueError(
                f"This open window was summed on {parts[0][1]} devices, but the state holds the "
                f"sums of {sorted({index for index, _ in parts})} only. Pass the state of all "
                "devices, and use optax_accum.state_specs(state) with shard_map."
            )

        def counting(x: jax.Array) -> jax.Array:
            return jnp.where(
                counted.reshape(device_shape + (1,) * (x.ndim - len(device_shape))), x, 0
            )

        total = arithmetic.map_by_kind(
            self.arrays(),
            trained=lambda x: counting(x).sum(range(len(device_shape))),
            overwritten=lambda x: counting(x).max(range(len(device_shape))),
        )
        rest = SumLayout(self.state._replace(buffer=None, owners=None)).fold(one_replica, to_host)
        return rest._replace(buffer=total)

    def folded_like(self, drop_axes: Callable[[Tree, int], Tree]) -> AccumulateState:
        """Returns this abstract state without the buffer's axes of devices."""
        leading = jax.tree.leaves(self.state.owners)[0].ndim - 1
        buffer = jax.tree.map(lambda x: drop_axes(x, leading), self.arrays())
        return self.state._replace(buffer=buffer, owners=None)

    def spread(self, folded: AccumulateState, place: Callable[..., jax.Array]) -> AccumulateState:
        """Returns the `folded` state with a copy of its whole sum on each device."""
        folded, like = super().spread(folded, place), self.state
        whole = boxes.rebox(folded.buffer, like.buffer), np.array(_WHOLE, np.int32)
        buffer, owners = jax.tree.map(place, whole, (like.buffer, like.owners))
        return folded._replace(buffer=buffer, owners=owners)


def layout_of(state: AccumulateState) -> SumLayout:
    """Returns the object that reads and writes the gradient sum of `state`."""
    if isinstance(state.buffer, NoBuffer):
        return UnstoredSum(state)
    return SumLayout(state) if state.owners is None else PerDeviceSum(state)


def is_stored(state: AccumulateState) -> bool:
    """Whether `state` has a buffer for the gradient sum."""
    return not isinstance(layout_of(state), UnstoredSum)


def allocate(state: AccumulateState, params: Tree, needed: bool) -> AccumulateState:
    """Returns a new `state` with zeros like `params` for its buffer.

    If no buffer is `needed`, only the shapes are kept.
    """

    def placed_like(buffer: jax.Array, param: jax.Array) -> jax.Array:
        # Under jit, zeros that do not depend on `param` would not be placed like it.
        if checks.is_traced(param) and not jax.typeof(param).sharding.mesh.empty:
            never = lax.optimization_barrier(False)
            return jnp.where(never, param.astype(buffer.dtype), buffer)
        return buffer

    def empty() -> Tree:
        buffer = cast_to_sum_dtype(jax.tree.map(jnp.zeros_like, params), state.window.dtype.dtype)
        return jax.tree.map(placed_like, buffer, params)

    if not needed:
        if is_placeholder(params):
            return state._replace(buffer=new_counter())
        return state._replace(buffer=NoBuffer.like(jax.eval_shape(empty)))
    buffer = empty()
    if not state.axes.content:
        return state._replace(buffer=buffer)
    parts = jax.tree.map(lambda x: x[None], boxes.add_device_axis_name(buffer))
    return state._replace(buffer=parts, owners=jnp.array([_WHOLE], jnp.int32))


def cast_to_sum_dtype(tree: Tree, dtype: DTypeLike) -> Tree:
    """Casts a gradient to the `dtype` of a sum. FP8 state stays at least float32."""
    return arithmetic.map_by_kind(
        tree,
        trained=lambda x: trees.cast(x, dtype),
        overwritten=lambda x: trees.cast(x, trees.at_least_float32(dtype)),
    )
