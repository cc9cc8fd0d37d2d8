"""Which mesh axes split an array, as a `PartitionSpec` says it."""

from typing import Any

from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from optax_accum._core import devices
from optax_accum._core.devices import Axes


def check_axes(argument: str, axes: Axes, mesh: Mesh | AbstractMesh) -> None:
    if not axes or len(set(axes).intersection(mesh.axis_names)) != len(axes):
        raise ValueError(
            f"{argument}={axes} is refused. Name one or more of the mesh's axes, each once: "
            f"{mesh.axis_names}."
        )


def axes_of(entry: Any) -> Axes:
    """The axes in one entry of a spec."""
    return () if entry is PartitionSpec.UNCONSTRAINED else devices.as_axes(entry)


def without(spec: PartitionSpec, axes: Axes) -> PartitionSpec:
    def rest(entry: Any) -> Any:
        kept = tuple(axis for axis in axes_of(entry) if axis not in axes)
        return entry if kept == axes_of(entry) else kept or None

    return spec.update(partitions=tuple(map(rest, spec)))
