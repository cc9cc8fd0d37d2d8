"""Where a window's sum of gradients is stored. This is the only code that reads `buffer`."""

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
    """`shapes` of whole arrays, but a shard's where `shard_map` has split the leaf of `like`."""
    leaves = dict(jax.tree.leaves_with_path(unbox(like)))

    def local(path: jax.tree_util.KeyPath, whole: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        x = leaves.get(path)
        if not isinstance(x, jax.Array) or not array_types.varying_axes(x) or x.ndim != whole.ndim:
            return whole
        divides = all(n and size % n == 0 for size, n in zip(whole.shape, x.shape))
        return whole.update(shape=x.shape) if divides else whole

    return jax.tree.map_with_path(local, shapes)


_WHOLE = (0, 1)


@dataclasses.dataclass(frozen=True)
class SumLayout:
    """The sum is shaped like a gradient. Each method that changes it returns a new state."""

    state: AccumulateState

    def shapes(self, local: Tree = None) -> Tree:
        """Of one gradient, without the axes of devices or `vmap`. `local` is this device's own."""
        leading = self.state.window.total_weight.ndim + isinstance(self, PerDeviceSum)
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape[leading:], x.dtype), self.arrays()
        )

    def arrays(self) -> Tree:
        return self.state.buffer

    def read(self) -> tuple[Tree, jax.Array, jax.Array]:
        """This device's sum; whether it is its own to add to; and whether a part has been lost."""
        return self.arrays(), jnp.array(True), jnp.array(False)

    def write(self, total: Tree, whole: bool) -> AccumulateState:
        """Stores this device's part of the sum, or if `whole` the sum over all devices."""
        return self.state._replace(buffer=total)

    def same_everywhere(self, types: AccumulateState, may_be_open: bool) -> AccumulateState:
        """After a loop in which each device wrote the whole sum: typed as `types` says."""
        return self.state

    def unsaved(self) -> AccumulateState:
        return self.state._replace(buffer=None)

    def abstract(self) -> AccumulateState:
        """With `shapes` for a buffer, even if it had none."""
        return self.state._replace(buffer=self.shapes())

    def is_like(self, other: AccumulateState) -> bool:
        """Whether this sum means the same in the buffer of `other`."""
        ours, theirs = (jax.tree.leaves((x.buffer, x.owners)) for x in (self.state, other))
        return [*map(np.shape, ours)] == [*map(np.shape, theirs)]

    def moved_to(
        self, new: AccumulateState, convert: Callable[..., Tree], copy: Callable[..., Tree]
    ) -> AccumulateState:
        """`new`, which it `is_like`, with this sum. Both functions get `(ours, theirs)`."""
        total = convert(boxes.rebox(self.state.buffer, new.buffer), new.buffer)
        return new._replace(buffer=total, owners=copy(self.state.owners, new.owners))

    def map_parts(self, fn: Callable[..., object], *rest: AccumulateState) -> AccumulateState:
        """Maps `fn` over the arrays that have a leading axis of devices."""
        return self.state

    def with_device_axis(self) -> AccumulateState:
        """For a state of `PartitionSpec`s whose buffer mirrors the parameters."""
        return self.state

    def fold(
        self, one_replica: Callable[[Tree], Tree], to_host: Callable[[Tree], np.ndarray]
    ) -> AccumulateState:
        """The state that `accumulate` would have without `axis_name`."""
        return jax.tree.map(one_replica, self.state)._replace(axes=Static(()))

    def folded_like(self, drop_axes: Callable[[Tree, int], Tree]) -> AccumulateState:
        """With the abstract buffer that `fold` would give it."""
        return self.state

    def spread(self, folded: AccumulateState, place: Callable[..., jax.Array]) -> AccumulateState:
        """Undoes `fold`, for the devices of this state."""
        if isinstance(layout_of(folded), PerDeviceSum):
            raise ValueError("This state still has per-device sums. Call `fold` before saving it.")
        return folded._replace(axes=self.state.axes)


class UnstoredSum(SumLayout):
    """Every call closes its window, so only the shapes of the whole arrays are kept."""

    def shapes(self, local: Tree = None) -> Tree:
        return _as_shards(self.state.buffer.shapes(), parameters.trained(local))

    def arrays(self) -> None:
        return None

    def write(self, total: Tree, whole: bool) -> AccumulateState:
        return self.state


class PerDeviceSum(SumLayout):
    """With `axis_name`, each device has its own part of the sum, along a leading axis.

    The stored field `owners` says whose each part is: `(i, n)` for device `i` of `n`. So `(0, 1)`
    marks a whole sum, which may be copied to any number of devices. One of them will count it.
    """

    def arrays(self) -> Tree:
        return boxes.remove_device_axis_name(self.state.buffer)

    def read(self) -> tuple[Tree, jax.Array, jax.Array]:
        axes, labels = self.state.axes.content, self.state.owners
        me = collectives.index_and_count(axes)
        if labels.shape != (1, 2):
            raise ValueError(
                f"Each device must get its own part of the state, but this one got {len(labels)}. "
                "Pass optax_accum.state_specs(state) in shard_map's in_specs and out_specs."
            )
        mine, whole = ((labels[0] == jnp.asarray(x, jnp.int32)).all() for x in (me, _WHOLE))
        # A part is lost if one replica's state is copied to all in mid-window.
        lost = collectives.any_device(~(mine | whole), axes)
        return jax.tree.map(lambda x: x[0], self.arrays()), mine | (whole & (me[0] == 0)), lost

    def write(self, total: Tree, whole: bool) -> AccumulateState:
        label = (
            jnp.array(_WHOLE, jnp.int32)
            if whole
            else collectives.index_and_count(self.state.axes.content)
        )
        parts = boxes.rebox(jax.tree.map(lambda x: x[None], total), self.state.buffer)
        return self.state._replace(buffer=parts, owners=label[None])

    def same_everywhere(self, types: AccumulateState, may_be_open: bool) -> AccumulateState:
        state, buffer = self.state, zeros_of_type(types.buffer)

        def first(part: jax.Array, like: jax.Array) -> jax.Array:
            # Along an axis that splits the parameter, each device keeps its own shard.
            copies = tuple(x for x in state.axes.content if x not in array_types.varying_axes(like))
            mine = collectives.index_and_count(copies)[0] == 0 if copies else True
            return match_type(collectives.psum(trees.zeros_unless(mine, part), copies), like)

        if may_be_open:
            is_open = state.window.microbatches > 0
            _, buffer = run_if(is_open, lambda x: jax.tree.map(first, state.buffer, x), buffer)
        return state._replace(buffer=buffer, owners=jnp.array([_WHOLE], jnp.int32))

    def map_parts(self, fn: Callable[..., object], *rest: AccumulateState) -> AccumulateState:
        buffer, labels = jax.tree.map(fn, *((x.buffer, x.owners) for x in (self.state, *rest)))
        return self.state._replace(buffer=buffer, owners=labels)

    def with_device_axis(self) -> AccumulateState:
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
        labels = to_host(boxes.unbox(self.state.owners))
        lead, parts = labels.shape[:-1], sorted(map(tuple, labels.reshape(-1, 2).tolist()))
        counted = np.zeros(lead, bool)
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
            return jnp.where(counted.reshape(lead + (1,) * (x.ndim - len(lead))), x, 0)

        total = arithmetic.map_by_kind(
            self.arrays(),
            trained=lambda x: counting(x).sum(range(len(lead))),
            overwritten=lambda x: counting(x).max(range(len(lead))),
        )
        rest = SumLayout(self.state._replace(buffer=None, owners=None)).fold(one_replica, to_host)
        return rest._replace(buffer=total)

    def folded_like(self, drop_axes: Callable[[Tree, int], Tree]) -> AccumulateState:
        leading = jax.tree.leaves(self.state.owners)[0].ndim - 1
        buffer = jax.tree.map(lambda x: drop_axes(x, leading), self.arrays())
        return self.state._replace(buffer=buffer, owners=None)

    def spread(self, folded: AccumulateState, place: Callable[..., jax.Array]) -> AccumulateState:
        folded, like = super().spread(folded, place), self.state
        whole = boxes.rebox(folded.buffer, like.buffer), np.array(_WHOLE, np.int32)
        buffer, labels = jax.tree.map(place, whole, (like.buffer, like.owners))
        return folded._replace(buffer=buffer, owners=labels)


def layout_of(state: AccumulateState) -> SumLayout:
    if isinstance(state.buffer, NoBuffer):
        return UnstoredSum(state)
    return SumLayout(state) if state.owners is None else PerDeviceSum(state)


def is_stored(state: AccumulateState) -> bool:
    return not isinstance(layout_of(state), UnstoredSum)


def allocate(state: AccumulateState, params: Tree, needed: bool) -> AccumulateState:
    """Gives a new state its buffer. If none is `needed`, only the shapes are remembered."""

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
    """With the dtypes of a sum in `dtype`. FP8 state holds scales, and is never half precision."""
    return arithmetic.map_by_kind(
        tree,
        trained=lambda x: trees.cast(x, dtype),
        overwritten=lambda x: trees.cast(x, trees.at_least_float32(dtype)),
    )
