"""Which mesh axes split an array, as a `PartitionSpec` or a traced constraint says it."""

from typing import Any

from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from optax_accum._core import devices, jaxprs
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

    return PartitionSpec(*map(rest, spec))


def unconstrained(jaxpr: Any, axes: Axes) -> Any:
    """The same function, whose sharding constraints do not name `axes`. No value changes."""

    def loosen(equation: Any) -> Any:
        sharding = equation.params.get("sharding")
        if equation.primitive.name != "sharding_constraint" or type(sharding) is not NamedSharding:
            return equation
        sharding = sharding.update(spec=without(sharding.spec, axes))
        return equation.replace(params=equation.params | {"sharding": sharding})

    return jaxprs.map_equations(loosen, jaxpr) if axes else jaxpr
