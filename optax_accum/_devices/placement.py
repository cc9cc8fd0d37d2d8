"""Placing parameters on a mesh, and reading which mesh axes a `PartitionSpec` names."""

import math
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from optax_accum._devices import array_types
from optax_accum._devices.array_types import Axes
from optax_accum._util import trees
from optax_accum._util.trees import Tree


def check_axes(argument: str, axes: Axes, mesh: Mesh | AbstractMesh) -> None:
    """Raises `ValueError` unless the `axes` of an `argument` are distinct axes of `mesh`."""
    if not axes or len(set(axes).intersection(mesh.axis_names)) != len(axes):
        raise ValueError(
            f"{argument}={axes} does not fit. Name one or more of the mesh's axes, each once: "
            f"{mesh.axis_names}."
        )


def axes_in_entry(entry: Any) -> Axes:
    """Returns the mesh axes in one entry of a `PartitionSpec`, as a tuple."""
    return () if entry is PartitionSpec.UNCONSTRAINED else array_types.as_axes(entry)


def without_axes(spec: PartitionSpec, axes: Axes) -> PartitionSpec:
    """Returns `spec` with these mesh `axes` removed from all its entries."""

    def rest(entry: Any) -> Any:
        kept = tuple(axis for axis in axes_in_entry(entry) if axis not in axes)
        return entry if kept == axes_in_entry(entry) else kept or None

    return spec.update(partitions=tuple(map(rest, spec)))


def shard_parameters(params: Tree, mesh: Mesh, axis_name: str | tuple[str, ...]) -> Tree:
    """Places `params` on `mesh`, with each array split over `axis_name` if it can be.

    An array is split along its longest axis that divides evenly. A split that it already has is
    kept, as over a model axis. An array that does not divide is whole on each device. The results
    are copies, so donating them leaves `params` intact.

    Args:
        params: Arrays, or `jax.ShapeDtypeStruct`s, which come back with their `sharding` set.
            Other leaves are left as they are.
        mesh: The mesh.
        axis_name: The axis or axes of the mesh, usually the `data_axis` of `make_step`.

    Example:
        >>> import jax, jax.numpy as jnp, optax_accum as oa
        >>> mesh = jax.sharding.Mesh(jax.devices(), "data")
        >>> oa.shard_parameters(jnp.ones((3, 64)), mesh, "data").sharding.spec
        P(None, 'data')
    """
    if not isinstance(mesh, Mesh | jax.sharding.AbstractMesh):
        raise TypeError(
            f"`mesh` is a {type(mesh).__name__}. Pass a mesh, as in "
            f"jax.sharding.Mesh(devices, {axis_name!r})."
        )
    axes = array_types.as_axes(axis_name)
    check_axes("axis_name", axes, mesh)

    def place(x: Any) -> Any:
        if not isinstance(x, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct):
            return x
        sharding = NamedSharding(mesh, _split_spec(x, mesh, axes))
        if isinstance(x, jax.ShapeDtypeStruct):
            return x.update(sharding=sharding)
        # A whole array shares its buffer with `x`, even with may_alias=False.
        return jax.device_put(x, sharding).copy()

    return jax.tree.map(place, params)


def _split_spec(x: Any, mesh: Mesh, axes: array_types.Axes) -> PartitionSpec:
    """Returns the spec that `shard_parameters` gives the array `x`.

    It keeps the axes that split `x` already, and adds `axes` to the longest dimension that they
    divide.
    """

    def divides(dim: int, names: array_types.Axes) -> bool:
        return x.shape[dim] % math.prod(mesh.shape[name] for name in names) == 0

    entries: list[array_types.Axes] = [()] * x.ndim
    for dim, entry in enumerate(getattr(getattr(x, "sharding", None), "spec", ())):
        names = tuple(name for name in axes_in_entry(entry) if name in mesh.axis_names)
        entries[dim] = names if divides(dim, names) else ()
    rest = tuple(axis for axis in axes if not any(axis in entry for entry in entries))
    if dims := [dim for dim, entry in enumerate(entries) if divides(dim, entry + rest)]:
        entries[max(dims, key=lambda dim: (not entries[dim], x.shape[dim]))] += rest
    while entries and not entries[-1]:  # As `jit` writes it, so that its results need no new trace.
        entries.pop()
    return PartitionSpec(*(entry or None for entry in entries))


def current_mesh(tree: Tree) -> AbstractMesh | None:
    """Returns the mesh of `jax.set_mesh`, or else the first that an array in `tree` is on."""
    array_meshes = (jax.typeof(x).sharding.mesh for x in trees.arrays(tree))
    meshes = jax.sharding.get_abstract_mesh(), *array_meshes
    return next((mesh for mesh in meshes if not mesh.empty), None)
