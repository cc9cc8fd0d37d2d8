"""`data_axis`: one replica of a computation for each share of the rows, under plain `jit`.

The replicas are a `vmap`, whose axis is split over the devices. So the results are right wherever
the compiler puts them, and code that is written for a named axis serves as it is.

Inside, a model may still say that its rows are split over the data axis, which the `vmap` has
taken. On an Auto axis we take that name out of its constraints. On an Explicit axis the name is
part of every type, so the model sees another mesh, in which the data axis has size 1.
"""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from optax_accum._core import specs, trees
from optax_accum._core.devices import REPLICAS, Axes
from optax_accum._core.trees import Tree
from optax_accum._step.batching import plan

_NOTE = (
    "With data_axis={0}, the loss runs under jax.vmap, on one device's rows. It cannot hold a "
    "shard_map over {0}, or an operation that vmap lacks. On an Explicit mesh, name shardings by a "
    "PartitionSpec, and pass arrays after the batch instead of closing over them. If one of these "
    "is the cause and has to stay, leave data_axis out."
)


@dataclasses.dataclass(frozen=True)
class Replicas:
    """The devices along the axes `names` of a mesh."""

    mesh: AbstractMesh
    names: Axes

    @classmethod
    def find(cls, names: Axes, arguments: Tree) -> Self | None:
        """`None` for one device along Auto axes, where the plain step does the same."""
        if not names:
            return None
        arrays = (x for x in jax.tree.leaves(arguments) if isinstance(x, jax.Array))
        meshes = jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in arrays)
        mesh = next((mesh for mesh in meshes if not mesh.empty), None)
        if mesh is None:
            raise ValueError(
                f"data_axis={names}, but no argument is on a mesh. Place the parameters with "
                "shard_parameters or jax.device_put, or call the step under jax.set_mesh(mesh)."
            )
        specs.check_axes("data_axis", names, mesh)
        if not any(set(names) <= set(kind) for kind in (mesh.auto_axes, mesh.explicit_axes)):
            raise ValueError(
                f"data_axis={names} must be all Auto or all Explicit, but the mesh is {mesh}. "
                "Under pmap or shard_map, pass axis_name and leave data_axis out."
            )
        replicas = cls(mesh, names)
        return replicas if replicas.count > 1 or replicas._is_explicit else None

    @property
    def count(self) -> int:
        return math.prod(self.mesh.shape[name] for name in self.names)

    @property
    def _is_explicit(self) -> bool:
        return self.names[0] in self.mesh.explicit_axes

    def gather(self, params: Tree) -> Tree:
        """Makes each array whole along the data axis, in the dtype that it has now."""
        return _on_arrays(self._gather, params)

    def _gather(self, arrays: list[jax.Array]) -> list[jax.Array]:
        # Without the barrier, the compiler may send the arrays as they were before their cast.
        arrays = lax.optimization_barrier(arrays)
        if self._is_explicit:
            return [self._moved(x, self.mesh) for x in arrays]
        # No constraint can say "not along this axis, and as you like along the others". This does.
        whole: Any = {"in_specs": PartitionSpec(), "out_specs": PartitionSpec()}
        return jax.shard_map(
            lax.optimization_barrier, mesh=self.mesh, axis_names=set(self.names), **whole
        )(arrays)

    def run(self, function: Callable[[Tree, Tree], Tree], batch: Tree, shared: Tree) -> Tree:
        """`function(rows, shared)` for each replica. It must combine them over `REPLICAS`."""
        batch = jax.tree.map(jnp.asarray, batch)
        if (rows := plan.count_rows(batch)) % self.count:
            raise ValueError(
                f"The batch has {rows} rows, which do not divide over the {self.count} devices of "
                f"data_axis={self.names}. Add rows of padding, up to a multiple of {self.count}."
            )

        def replicated(arrays: list[jax.Array], batch: Tree) -> Tree:
            blocks = jax.tree.map(self._as_blocks, batch)
            with self._mesh_of_replicas() as mesh:
                blocks = jax.tree.map(lambda x: self._dealt(x, mesh), blocks)
                given = _with_arrays(shared, [self._moved(x, mesh) for x in arrays])
                results = jax.vmap(
                    lambda rows: function(rows, given),
                    out_axes=None,
                    axis_name=REPLICAS[0],
                    spmd_axis_name=self.outer_axes,
                )(blocks)
            return jax.tree.map(lambda x: self._moved(x, self.mesh), results)

        try:  # The other mesh has no devices of its own, so it can only be traced.
            return jax.jit(replicated)(_arrays(shared), batch)
        except Exception as error:
            error.add_note(_NOTE.format(self.names))
            raise

    def left_to_compiler(self, function: Callable[..., Tree], given: Tree, like: Tree) -> Tree:
        """`function(*given)`, placed `like` these arrays, with no Explicit axis on the way.

        On such an axis, an optimizer that multiplies matrices would have to name each sharding.
        """
        if not self.mesh.explicit_axes:
            return function(*given)
        placed = jax.tree.map(lambda x: NamedSharding(self.mesh, jax.typeof(x).sharding.spec), like)
        return jax.sharding.auto_axes(
            lambda arrays: function(*_with_arrays(given, arrays)),
            axes=self.mesh.explicit_axes,
            out_sharding=placed,
        )(_arrays(given))

    @property
    def outer_axes(self) -> Axes:
        """The Auto axes that split the `vmap`'s. It has too few rules for Explicit ones."""
        return tuple(f"{name}_replicas" for name in self.names) if self._is_explicit else self.names

    @contextlib.contextmanager
    def _mesh_of_replicas(self) -> Iterator[AbstractMesh]:
        if not self._is_explicit:
            yield self.mesh
            return
        outer = dict(zip(self.names, self.outer_axes))
        old = list(zip(self.mesh.axis_sizes, self.mesh.axis_names, self.mesh.axis_types))
        new = [(n, outer[x], AxisType.Auto) if x in outer else (n, x, kind) for n, x, kind in old]
        sizes, names, kinds = zip(*new, *((1, x, kind) for _, x, kind in old if x in outer))
        mesh = self.mesh.update(axis_sizes=sizes, axis_names=names, axis_types=kinds)
        with jax.sharding.use_abstract_mesh(mesh):
            yield mesh

    def _as_blocks(self, x: jax.Array) -> jax.Array:
        """With a leading axis of replicas."""
        rows, *rest = specs.without(jax.typeof(x).sharding.spec, self.names)
        if self._is_explicit:
            spec = PartitionSpec((*self.names, *specs.axes_of(rows)), *rest)
            x = jax.sharding.reshard(x, NamedSharding(self.mesh, spec))
        lead = self.names if self._is_explicit else None
        return plan.reshape(x, 1, (self.count, len(x) // self.count), (lead, rows))

    def _dealt(self, blocks: jax.Array, mesh: AbstractMesh) -> jax.Array:
        spec = PartitionSpec(self.outer_axes, *[PartitionSpec.UNCONSTRAINED] * (blocks.ndim - 1))
        return lax.with_sharding_constraint(self._moved(blocks, mesh), NamedSharding(mesh, spec))

    def _moved(self, x: jax.Array, mesh: AbstractMesh) -> jax.Array:
        if not self._is_explicit:
            return x
        spec = specs.without(jax.typeof(x).sharding.spec, self.names)
        return jax.sharding.reshard(x, NamedSharding(mesh, spec))


def _arrays(tree: Tree) -> list[jax.Array]:
    return [x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array)]


def _with_arrays(tree: Tree, arrays: list[jax.Array]) -> Tree:
    new = iter(arrays)
    leaves = (next(new) if isinstance(x, jax.Array) else x for x in jax.tree.leaves(tree))
    return trees.with_leaves(tree, leaves)


def _on_arrays(function: Callable[[list[jax.Array]], list[jax.Array]], tree: Tree) -> Tree:
    return _with_arrays(tree, jax.jit(function)(_arrays(tree)))
