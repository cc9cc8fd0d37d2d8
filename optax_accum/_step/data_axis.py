"""`data_axis`: a `shard_map` in which each device works on its own rows, under plain `jit`."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec, use_abstract_mesh

from optax_accum._batching import leftover
from optax_accum._batching.batch_arrays import count_rows
from optax_accum._devices import placement
from optax_accum._devices.array_types import Axes, with_auto_axes
from optax_accum._step.model import Arguments
from optax_accum._step.options import DataSplit, Options
from optax_accum._util import arithmetic, trees
from optax_accum._util.trees import Tree


@dataclasses.dataclass(frozen=True)
class DataAxis:
    """The devices along the `axes` of a `mesh`, over which the rows of a batch are split."""

    mesh: AbstractMesh
    axes: Axes

    @classmethod
    def find(cls, options: Options, arguments: Arguments) -> Self | None:
        """Returns the data axis that `options` name, on the mesh of the `arguments`.

        It returns `None` without the option, and for one device along Auto axes, which needs no
        map. It raises `ValueError` if there is no mesh, if the axes are not all Auto or all
        Explicit axes of it, or if `microbatch_size` does not divide over their devices.
        """
        if not (axes := options.data_axis):
            return None
        mesh = placement.current_mesh((arguments.params, arguments.batch))
        if mesh is None:
            raise ValueError(
                f"data_axis={axes}, but no argument is on a mesh. Place the parameters with "
                "shard_parameters or jax.device_put, or call the step under jax.set_mesh(mesh)."
            )
        placement.check_axes("data_axis", axes, mesh)
        if not any(set(axes) <= set(kind) for kind in (mesh.auto_axes, mesh.explicit_axes)):
            raise ValueError(
                f"data_axis={axes} must be all Auto or all Explicit, but the mesh is {mesh}. "
                "Under pmap or shard_map, pass axis_name and leave data_axis out."
            )
        data_axis = cls(mesh, axes)
        if options.microbatch_size and options.microbatch_size % data_axis.size:
            raise ValueError(
                f"microbatch_size={options.microbatch_size} counts the rows of all "
                f"{data_axis.size} devices of data_axis={axes}. Pass a multiple of "
                f"{data_axis.size}."
            )
        return data_axis if data_axis.size > 1 or data_axis._is_explicit else None

    @property
    def size(self) -> int:
        """The number of devices along the data axis."""
        return math.prod(self.mesh.shape[axis] for axis in self.axes)

    def map(
        self,
        function: Callable[..., tuple[Tree, Tree]],
        options: Options,
        arguments: Arguments,
        *shared: Tree,
    ) -> tuple[Tree, Tree]:
        """Calls `function(options, arguments, *shared)` on each device, with its rows.

        All other arrays are gathered whole. The function returns a pair. The first part is local to
        its device, and comes back with a leading axis of devices. The second is the same on all of
        them.
        """
        batch = jax.tree.map(jnp.asarray, arguments.batch)
        data_split = DataSplit(self.mesh, self.size, count_rows(batch))
        options = dataclasses.replace(
            options, data_axis=None, axes=self.axes, data_split=data_split
        )
        rest = arguments._replace(batch=None), *shared
        other_explicit_axes = [axis for axis in self.mesh.explicit_axes if axis not in self.axes]
        given = batch, trees.arrays(rest)
        result_specs = []  # Tracing `on_a_device` puts the specs of its results here.

        # As a call, it keeps its constants to itself. The map would give them its own axis types.
        @jax.jit
        def call(rows: Tree, arrays: list[jax.Array]) -> tuple[Tree, Tree]:
            arguments, *shared = trees.with_arrays(rest, arrays)
            return function(options, arguments._replace(batch=rows), *shared)

        def on_a_device(*local: Tree) -> tuple[Tree, Tree]:
            with _with_type(AxisType.Explicit, other_explicit_axes):
                rows, arrays = self._resharded(local, jax.tree.map(self._inner_spec, given))
                per_device, common = call(rows, arrays)
                result_specs.append(jax.tree.map(self._inner_spec, (per_device, common)))
            per_device, common = self._resharded((per_device, common), PartitionSpec())
            return jax.tree.map(lambda x: x[None], per_device), common

        # JAX would gather along any Explicit axis that the map leaves out. So at the map's borders
        # every axis is Auto.
        @jax.jit
        def mapped(given: Tree) -> tuple[Tree, Tree]:
            split = PartitionSpec(self.axes), PartitionSpec()
            with use_abstract_mesh(self.mesh):
                with _with_type(AxisType.Auto, self.mesh.explicit_axes):
                    batch, arrays = self._resharded(given, PartitionSpec())
                    results = jax.shard_map(
                        on_a_device,
                        in_specs=split,
                        out_specs=split,
                        axis_names=set(self.axes),
                        check_vma=False,
                    )(jax.tree.map(self._evenly_divisible, batch), arrays)
                local_specs, common_specs = result_specs.pop()
                devices = self.axes if self._is_explicit else None
                stacked_specs = jax.tree.map(lambda x: PartitionSpec(devices, *x), local_specs)
                return self._resharded(results, (stacked_specs, common_specs))

        return mapped(given)

    def combined(self, sums: Tree, like: list[jax.Array]) -> Tree:
        """Adds up the devices' gradient sums, `[devices, ...]`, in at least float32.

        The result is sharded `like` these parameters, one for each leaf.
        """
        total = arithmetic.map_by_kind(
            trees.widen(sums), trained=lambda x: x.sum(0), overwritten=lambda x: x.max(0)
        )
        if not self._is_explicit:  # The compiler splits it as the optimizer needs it.
            return total
        placed = [self._sharding_of(x) for x in like]
        return jax.sharding.reshard(total, trees.unflatten_like(total, placed))

    def left_to_compiler(self, function: Callable[..., Tree], given: Tree, like: Tree) -> Tree:
        """Returns `function(*given)`, run with Auto axes and sharded `like` that tree.

        On an Explicit axis, an optimizer that multiplies matrices would have to name each sharding.
        """
        if not self.mesh.explicit_axes:
            return function(*given)

        def of_arrays(arrays: list[jax.Array]) -> Tree:
            return function(*trees.with_arrays(given, arrays))

        out_sharding = jax.tree.map(self._sharding_of, like)
        return with_auto_axes(of_arrays, self.mesh, out_sharding)(trees.arrays(given))

    @property
    def _is_explicit(self) -> bool:
        """Whether the data axis is an Explicit axis of the mesh."""
        return self.axes[0] in self.mesh.explicit_axes

    def _sharding_of(self, x: jax.Array) -> NamedSharding:
        """Returns the sharding that the type of `x` names, on this mesh."""
        return NamedSharding(self.mesh, jax.typeof(x).sharding.spec)

    def _evenly_divisible(self, x: jax.Array) -> jax.Array:
        """Returns the rows of `x`, padded and reordered so that they divide over the devices."""
        return x[leftover.padded_order(len(x), self.size)] if len(x) % self.size else x

    def _inner_spec(self, x: jax.Array) -> PartitionSpec:
        """Returns the spec of `x` without the data axis, as it is inside the map."""
        return placement.without_axes(jax.typeof(x).sharding.spec, self.axes)

    def _resharded(self, tree: Tree, spec: Tree) -> Tree:
        """Reshards `tree` to `spec` under the axis types now in force, if any is Explicit."""
        return jax.sharding.reshard(tree, spec) if self.mesh.explicit_axes else tree


def _with_type(kind: AxisType, axes: Sequence[Hashable]) -> AbstractContextManager[None]:
    """Returns a context in which these `axes` of the current mesh have the type `kind`."""
    mesh = jax.sharding.get_abstract_mesh()
    return use_abstract_mesh(mesh.update_axis_types(dict.fromkeys(axes, kind)))


def behind_a_barrier(params: Tree) -> Tree:
    """Returns `params` unchanged, behind an optimization barrier.

    Give it the parameters after their cast to the compute dtype. The compiler then gathers them in
    that dtype, and cannot move the cast to after the all-gather.
    """
    return trees.with_arrays(params, lax.optimization_barrier(trees.arrays(params)))
