"""Running a model inside `shard_map`, although it names the axes that the map has taken.

A large model says that its rows are split over the data axis, in constraints or in maps of its own.
Inside our map JAX refuses that. So we trace the model as if the mesh had one replica, and then bind
each equation again with the data axes taken out of every sharding. No batching rule is involved,
so each operation and its gradient are those that the model has on one device.
"""

import dataclasses
import functools
import math
import re
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.extend import core
from jax.sharding import AbstractMesh, AxisType, NamedSharding

from optax_accum._core import collectives, jaxprs, specs, trees
from optax_accum._core.backward import Backward
from optax_accum._core.devices import Axes
from optax_accum._core.trees import Tree

_SUMS = ("psum", "psum_invariant")
_FIX = (
    "With data_axis={}, the model sees the rows of one device. A shard_map that covers that "
    "axis must leave out mesh=, and take the mesh from jax.set_mesh. On an Explicit mesh, "
    "name shardings by a PartitionSpec. Or leave data_axis out."
)


def trace(
    function: Callable[[Tree, Tree], Tree],
    inputs: Tree,
    fixed: Tree,
    mesh: AbstractMesh,
    axes: Axes,
) -> tuple[Any, Tree]:
    """`function(inputs, fixed)` as a traced function of `inputs`, and the types of its results.

    Call it inside the map over the `axes` of `mesh`. A `Backward` among the results can run there.
    """
    given = inputs, trees.arrays(fixed)

    def on(mesh: AbstractMesh) -> tuple[Any, Tree]:
        def of_arrays(inputs: Tree, arrays: list[Any]) -> Tree:
            return function(inputs, trees.with_arrays(fixed, arrays))

        types = jax.tree.map(lambda x: _retyped(jax.typeof(x), lambda _: mesh, axes), given)
        with jaxprs.on_mesh(mesh):
            return jax.make_jaxpr(of_arrays, return_shape=True)(*types)

    sizes = tuple(1 if name in axes else size for name, size in mesh.shape.items())
    inner = jax.sharding.get_abstract_mesh()
    closed, types = _first_that_fits(on, [mesh.update(axis_sizes=sizes), mesh, inner], axes)
    for equation in jaxprs.equations(closed.jaxpr):
        if collectives.names(equation, axes) and equation.primitive.name != "pvary":
            raise _refusal(equation, axes)
    binder = _Binder(inner, axes)

    def moved(node: Any) -> Any:
        return node.replace(jaxpr=binder.function(node.jaxpr)) if _is_backward(node) else node

    def inside(inputs: Tree) -> Tree:
        results = jaxprs.interpret(closed, jax.tree.leaves((inputs, given[1])), binder.step)
        return jax.tree.map(moved, trees.with_leaves(types, results), is_leaf=_is_backward)

    return jax.make_jaxpr(inside, return_shape=True)(inputs)


def _first_that_fits(on: Callable[[Any], Tree], meshes: list[AbstractMesh], axes: Axes) -> Tree:
    """Most models fit the mesh of one replica. Only tracing shows that one does not.

    It may hold the real mesh, as in `shard_map(mesh=mesh)`. Or it may have an operation that JAX
    cannot differentiate beside an Explicit axis, such as `ragged_dot`, and need that of our map.
    """
    errors: list[Exception] = []
    for mesh in meshes:
        try:
            return on(mesh)
        except (ValueError, NotImplementedError) as error:
            if not errors and not re.search("mesh|harding", str(error)):
                raise
            errors.append(error)
    errors[0].add_note(_FIX.format(axes))
    raise errors[0]


@dataclasses.dataclass(frozen=True)
class _Binder:
    """`mesh` is that of our map. `done` keeps a function that is called twice one function."""

    mesh: AbstractMesh
    axes: Axes
    done: dict[Any, Any] = dataclasses.field(default_factory=dict)

    def step(self, equation: Any, operands: list[Any]) -> list[Any]:
        with equation.ctx.manager:
            name, traced_on = equation.primitive.name, jax.sharding.get_abstract_mesh()
        mesh = self._mesh(traced_on)
        if name == "pvary":  # Our map does not track what differs between devices.
            return operands
        if name == "shard_map":
            with jaxprs.on_mesh(mesh):
                return self._shard_map(equation, operands)
        if name in _SUMS:
            # Along the data axes this is a weight's gradient, which the step adds up later.
            named = equation.params["axes"]
            copies = math.prod(traced_on.shape[x] for x in named if x in self.axes)
            with jaxprs.on_mesh(mesh):
                rest = tuple(x for x in named if x not in self.axes)
                return [x * copies for x in lax.psum(operands, rest)]
        if collectives.names(equation, self.axes):
            raise _refusal(equation, self.axes)
        params = dict(equation.params)
        if params.get("update_jaxpr"):  # JAX may have typed a scatter's addition on an outer mesh.
            with jaxprs.on_mesh(mesh):
                params["update_jaxpr"] = self._on_scalars(params["update_jaxpr"])
        elif name != "pallas_call":
            params = {key: self._param(x) for key, x in params.items()}
        elif params["interpret"]:
            with params["grid_mapping"].trace_env(), jaxprs.on_mesh(mesh):
                params = {key: self._param(x) for key, x in params.items()}
        else:  # A kernel has a compiler of its own, which reads no sharding.
            params["out_avals"] = self._param(params["out_avals"])
        return jaxprs.bind(equation, operands, params, mesh)

    def function(self, function: Any) -> Any:
        """The same function, traced again with the types of our map."""
        if function not in self.done:
            jaxpr = getattr(function, "jaxpr", function)
            run = functools.partial(jaxprs.interpret, function, step=self.step)
            closed = jax.make_jaxpr(run)([self._param(x.aval) for x in jaxpr.invars])
            self.done[function] = closed.jaxpr if function is jaxpr else closed
        return self.done[function]

    def _on_scalars(self, jaxpr: Any) -> Any:
        def step(equation: Any, operands: list[Any]) -> list[Any]:
            return jaxprs.bind(equation, operands, mesh=mesh)

        mesh = jax.sharding.get_abstract_mesh()
        types = [jax.ShapeDtypeStruct((), x.aval.dtype) for x in jaxpr.invars]
        return jax.make_jaxpr(functools.partial(jaxprs.interpret, jaxpr, step=step))(types).jaxpr

    def _param(self, x: Any) -> Any:
        if type(x) is tuple:
            return tuple(map(self._param, x))
        if isinstance(x, core.Jaxpr | core.ClosedJaxpr):
            return self.function(x)
        if isinstance(x, jax.core.ShapedArray):
            return _retyped(x, self._mesh, self.axes)
        if hasattr(x, "inner_aval"):  # A reference.
            return x.update(inner_aval=self._param(x.inner_aval))
        if type(x).__name__ in ("GridMapping", "BlockMapping"):
            return x.replace(**{key: self._param(value) for key, value in vars(x).items()})
        if isinstance(x, NamedSharding):
            return x.update(mesh=self._mesh(x.mesh), spec=specs.without(x.spec, self.axes))
        return self._mesh(x) if isinstance(x, AbstractMesh) else x

    def _mesh(self, traced_on: Any) -> AbstractMesh:
        """Ours, with the types that the model has given the other axes at this point."""
        kinds = dict(zip(traced_on.axis_names, traced_on.axis_types))
        others = {name: kinds[name] for name in self.mesh.axis_names if name in kinds}
        return self.mesh.update_axis_types(others | dict.fromkeys(self.axes, AxisType.Manual))

    def _shard_map(self, equation: Any, operands: list[Any]) -> list[Any]:
        params = equation.params
        for spec in (*params["in_specs"], *params["out_specs"]):
            named = {x for entry in spec for x in specs.axes_of(entry)}.intersection(self.axes)
            if any(params["mesh"].shape[x] > 1 for x in named):
                raise ValueError(_FIX.format(self.axes))

        def body(*operands: Any) -> tuple[Any, ...]:
            return tuple(jaxprs.interpret(params["jaxpr"], operands, self.step))

        if not (rest := set(params["newly_manual_axes"]) - set(self.axes)):
            return list(body(*operands))
        ins, outs = (
            tuple(specs.without(x, self.axes) for x in params[name])
            for name in ("in_specs", "out_specs")
        )
        mapped = jax.shard_map(body, in_specs=ins, out_specs=outs, axis_names=rest, check_vma=False)
        return list(mapped(*operands))


def _retyped(kind: Any, mesh_for: Callable[[Any], AbstractMesh], axes: Axes) -> Any:
    spec = specs.without(kind.sharding.spec, axes)
    return kind.update(
        sharding=NamedSharding(mesh_for(kind.sharding.mesh), spec),
        manual_axis_type=kind.manual_axis_type.update(varying=frozenset()),
    )


def _refusal(equation: Any, axes: Axes) -> ValueError:
    return ValueError(
        f"The model has a collective over data_axis={axes} ({equation.primitive.name}), but each "
        "device works alone until the gradients are added up. Leave data_axis out, or map the "
        "step yourself and give `accumulate` an axis_name."
    )


def _is_backward(node: object) -> bool:
    return isinstance(node, Backward)
