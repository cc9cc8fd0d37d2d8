"""Tracing a model inside the `shard_map` of `data_axis`, even if it names that axis.

A model that never names the axis is traced right there, and is not rewritten at all.

A large model does name it: it says that its rows are split over the data axis, in constraints or in
maps of its own. Inside our map JAX rejects that. So such a model is traced as if the mesh had one
replica, and each equation is then bound again with the data axes taken out:

    sharding_constraint[P("data", "model")]   becomes   sharding_constraint[P(None, "model")]

**Preserved:** every primitive, with its effects, its name stack, and each parameter but for the
meshes and the data axes in it. The gradient is taken before the rewrite and no batching rule is
involved, so each operation is the one that the model has on one device.

**On an unknown JAX** it raises if an equation that it does not know names the axis, or is a map.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from optax_accum._devices import placement
from optax_accum._devices.array_types import Axes
from optax_accum._jaxpr import communication, primitives, rewrite, walk
from optax_accum._jaxpr.backward import map_functions
from optax_accum._jaxpr.primitives import SHARD_MAP, on_mesh
from optax_accum._jaxpr.traced import Traced
from optax_accum._jaxpr.walk import Function
from optax_accum._util import trees
from optax_accum._util.trees import Tree

_FIX = (
    "With data_axis={}, the model sees the rows of one device. A shard_map that covers that "
    "axis must leave out mesh=, and take the mesh from jax.set_mesh. On an Explicit mesh, "
    "name shardings by a PartitionSpec. Or leave data_axis out."
)
_TASK = "run a model that has a map of its own and names the data axis. Leave data_axis out."


def trace(
    function: Callable[[Tree, Tree], Tree],
    inputs: Tree,
    fixed: Tree,
    *,
    mesh: AbstractMesh,
    axes: Axes,
    is_row: Tree = False,
) -> Traced:
    """Traces `function(inputs, fixed)` as a function of `inputs`, inside the map over `axes`.

    It raises `ValueError` if the model has a collective over `axes`.

    Args:
        function: It runs the model. Any `Backward` among its results is rewritten too.
        inputs: Arrays.
        fixed: A tree of arrays and other things, which the result closes over.
        mesh: The mesh outside the map.
        axes: The data axes.
        is_row: A prefix tree of `inputs` that is true for the arrays of the batch.
    """
    direct_error = None
    try:
        traced = Traced.from_function(lambda inputs: function(inputs, fixed), inputs)
        equations = (x for body in _functions(traced) for x in walk.equations(body))
        if not any(_names_any(axes, equation) for equation in equations):
            return traced
    except Exception as error:  # JAX has many ways to reject a manual axis.
        direct_error = error

    def with_arrays(inputs: Tree, arrays: list[Any]) -> Tree:
        return function(inputs, trees.with_arrays(fixed, arrays))

    arrays = trees.arrays(fixed)
    try:
        outside = _trace_outside(with_arrays, (inputs, arrays), (is_row, False), mesh, axes)
    except Exception as error:
        if repr(error) != repr(direct_error):  # Otherwise the mesh has no part in it.
            error.add_note(_FIX.format(axes))
        raise
    _check_no_collective(outside.function, axes)
    binder = _Binder(jax.sharding.get_abstract_mesh(), axes)

    def rebound(inputs: Tree) -> Tree:
        results = binder.run(outside.function, jax.tree.leaves((inputs, arrays)))
        return map_functions(binder.retrace, trees.unflatten_like(outside.result_types, results))

    return Traced.from_function(rebound, inputs)


def _functions(traced: Traced) -> list[Function]:
    """Returns the jaxpr of the forward pass, and that of each backward pass among its results."""
    functions = [traced.function]
    map_functions(functions.append, traced.result_types)
    return functions


def _names_any(axes: Axes, equation: JaxprEqn) -> bool:
    """Whether `equation` names any of `axes`, in a collective or in a sharding parameter."""
    named = communication.named_axes(equation)

    def collect(param: Any) -> None:
        spec = param.spec if isinstance(param, NamedSharding) else param
        if isinstance(spec, PartitionSpec):
            named.update(_axes_in(spec))

    walk.map_params(collect, tuple(equation.params.values()))
    return not named.isdisjoint(axes)


def _axes_in(spec: PartitionSpec) -> set[Any]:
    """Returns all mesh axes that `spec` names."""
    return {axis for entry in spec.partitions for axis in placement.axes_in_entry(entry)}


def _check_no_collective(forward: Function, axes: Axes) -> None:
    """Raises `ValueError` if the forward pass has a collective over the data axes.

    It may hold a backward pass, as that of `map_where` does, whose all-reduces are allowed.
    """
    for equation in walk.jaxpr_of(forward).eqns:
        if primitives.is_transposed(equation) or primitives.MARK_VARYING.matches(equation):
            continue
        if not communication.named_axes(equation).isdisjoint(axes):
            raise _collective_error(equation, axes)
        for inner in walk.inner_functions(equation):
            _check_no_collective(inner, axes)


def _trace_outside(
    function: Callable[..., Tree], arguments: Tree, is_row: Tree, mesh: AbstractMesh, axes: Axes
) -> Traced:
    """Traces `function(*arguments)` as if outside our map, on the first mesh that the model fits.

    The candidates come from `_settings`. Only tracing shows which fits, and if none does, the first
    one's error is raised. `is_row` is a prefix tree of `arguments` that is true for the arrays of
    the batch.
    """

    def typed(setting: AbstractMesh, splits: bool, x: jax.Array) -> Any:
        array_type = _retyped(jax.typeof(x), lambda _: setting, axes)
        if not splits:
            return array_type
        spec = array_type.sharding.spec
        spec = spec.update(partitions=((*axes, *placement.axes_in_entry(spec[0])), *spec[1:]))
        return array_type.update(sharding=array_type.sharding.update(spec=spec))

    errors = []
    for setting, splits_rows in _settings(mesh, axes):
        splits = jax.tree.broadcast(is_row if splits_rows else False, arguments)
        types = jax.tree.map(functools.partial(typed, setting), splits, arguments)
        try:
            with on_mesh(setting):
                traced = Traced.from_function(function, *types)
                return dataclasses.replace(
                    traced,
                    function=_expanded(traced.function),
                    result_types=map_functions(_expanded, traced.result_types),
                )
        except Exception as error:
            errors.append(error)
    raise errors[0]


def _settings(mesh: AbstractMesh, axes: Axes) -> Iterator[tuple[AbstractMesh, bool]]:
    """Yields meshes to trace on, each with whether the types of the rows name the data axes."""
    sizes = tuple(1 if name in axes else size for name, size in mesh.shape.items())
    one_replica = mesh.update(axis_sizes=sizes)
    yield one_replica, False
    if axes[0] in mesh.explicit_axes:  # A map's `in_specs` must then be those of its arguments.
        yield one_replica, True
    yield mesh, False  # The model may hold the real mesh, as in `shard_map(mesh=mesh)`.


def _expanded(function: Function) -> Function:
    """Returns the function with a plain call in place of each equation that hides its body."""

    def change(equation: JaxprEqn, _: object) -> JaxprEqn:
        if not walk.hides_its_body(equation):
            return equation
        return walk.with_inner_functions(rewrite.expand(equation), _expanded)

    def enters(equation: JaxprEqn) -> bool:
        hidden = map(walk.hides_its_body, walk.with_nested(equation))
        return not next(hidden) and any(hidden)

    return rewrite.rewrite(function, change, enters)


@dataclasses.dataclass(frozen=True)
class _Binder:
    """Binds equations inside our map.

    Attributes:
        mesh: The mesh inside our map.
        axes: The data axes.
        retraced: The new form of each function, so that one which is called twice stays one.
    """

    mesh: AbstractMesh
    axes: Axes
    retraced: dict[Function, Function] = dataclasses.field(default_factory=dict)

    def run(self, function: Function, arguments: list[Any]) -> list[Any]:
        """Evaluates `function` on `arguments` inside our map, with the data axes taken out."""
        return walk.interpret(function, arguments, self._step, literal=_untyped)

    def retrace(self, function: Function) -> Function:
        """Returns `function` traced again, with the types that it has inside our map."""
        if function not in self.retraced:
            types = [self._param(x.aval) for x in walk.jaxpr_of(function).invars]
            closed = jax.make_jaxpr(functools.partial(self.run, function))(types)
            self.retraced[function] = walk.in_form_of(function, closed)
        return self.retraced[function]

    def _step(self, equation: JaxprEqn, operands: list[Any]) -> list[Any]:
        """Evaluates one equation inside our map, with the data axes taken out of it."""
        primitives.check_understood(equation, (SHARD_MAP,), _TASK)
        with walk.context_of(equation):
            traced_on = jax.sharding.get_abstract_mesh()
            with on_mesh(self._mesh(traced_on)):
                if SHARD_MAP.matches(equation):
                    return self._shard_map(equation, operands)
                if not communication.named_axes(equation).isdisjoint(self.axes):
                    return self._collective(equation, operands, traced_on)
                return walk.bind_here(equation, operands, **self._params(equation))

    def _collective(
        self, equation: JaxprEqn, operands: list[Any], traced_on: AbstractMesh
    ) -> list[Any]:
        """Binds an all-reduce sum or a mark of varying without the data axes, and raises on others.

        JAX itself puts those two into a `shard_map` that covers the data axes.
        """
        is_sum = primitives.ALL_REDUCE_SUM.matches(equation)
        is_known = is_sum or primitives.MARK_VARYING.matches(equation)
        if not is_known or equation.params.get("axis_index_groups"):
            raise _collective_error(equation, self.axes)
        named = equation.params["axes"]
        if other_axes := tuple(axis for axis in named if axis not in self.axes):
            operands = walk.bind_here(equation, operands, axes=other_axes)
        # Along the data axes the sum is a weight's gradient, which the step adds up later. JAX has
        # divided it by the number of copies.
        copies = math.prod(traced_on.shape[axis] for axis in named if axis in self.axes)
        return [x * copies for x in operands] if is_sum and copies > 1 else operands

    def _shard_map(self, equation: JaxprEqn, operands: list[Any]) -> list[Any]:
        """Evaluates a `shard_map` of the model's over its other axes alone, if it has any.

        It raises `ValueError` if that map splits an array over a data axis with several devices.
        """
        params = equation.params
        for spec in (*params["in_specs"], *params["out_specs"]):
            if any(params["mesh"].shape[axis] > 1 for axis in _axes_in(spec) & set(self.axes)):
                raise ValueError(_FIX.format(self.axes))
        if not (other_axes := set(params["newly_manual_axes"]) - set(self.axes)):
            return self.run(params["jaxpr"], operands)
        mapped = jax.shard_map(
            lambda *arguments: tuple(self.run(params["jaxpr"], list(arguments))),
            in_specs=self._param(params["in_specs"]),
            out_specs=self._param(params["out_specs"]),
            axis_names=other_axes,
            check_vma=params["check_vma"],
        )
        return list(mapped(*operands))

    def _params(self, equation: JaxprEqn) -> dict[str, Any]:
        """Returns the parameters of `equation`, on our mesh and without the data axes."""
        params = equation.params
        if params.get("update_jaxpr"):  # JAX may have typed a scatter's addition on an outer mesh.
            others = {name: self._param(x) for name, x in params.items() if name != "update_jaxpr"}
            return others | {"update_jaxpr": _on_scalars(params["update_jaxpr"])}
        is_kernel = primitives.KERNEL.matches(equation)
        if is_kernel and not params["interpret"]:  # Its own compiler reads no sharding.
            return {"out_avals": self._param(params["out_avals"])}
        with params["grid_mapping"].trace_env() if is_kernel else contextlib.nullcontext():
            return {name: self._param(x) for name, x in params.items()}

    def _param(self, x: Any) -> Any:
        """Returns one parameter of an equation, on our mesh and without the data axes.

        That changes functions, types, shardings, specs and meshes. Anything else is returned as it
        is.
        """
        if isinstance(x, tuple):
            return walk.map_params(self._param, x)
        if walk.is_function(x):
            return self.retrace(x)
        if isinstance(x, jax.core.ShapedArray):
            # A constant may be typed on no mesh, which lets it pass from one to another.
            return x if x.sharding.mesh.empty else _retyped(x, self._mesh, self.axes)
        if isinstance(x, jax.ref.AbstractRef):
            return x.update(inner_aval=self._param(x.inner_aval))
        if type(x).__name__ in ("GridMapping", "BlockMapping"):  # Pallas does not export them.
            return x.replace(**{name: self._param(value) for name, value in vars(x).items()})
        if isinstance(x, NamedSharding):
            return x.update(mesh=self._mesh(x.mesh), spec=self._param(x.spec))
        if isinstance(x, PartitionSpec):
            return placement.without_axes(x, self.axes)
        return self._mesh(x) if isinstance(x, AbstractMesh) else x

    def _mesh(self, traced_on: Any) -> AbstractMesh:
        """Returns our mesh, with the types that the mesh `traced_on` gives the other axes."""
        axis_types = dict(zip(traced_on.axis_names, traced_on.axis_types))
        others = {name: axis_types[name] for name in self.mesh.axis_names if name in axis_types}
        return self.mesh.update_axis_types(others | dict.fromkeys(self.axes, AxisType.Manual))


def _untyped(literal: Any) -> Any:
    """Returns a literal's value as NumPy's. JAX's own would name the mesh that it was traced on."""
    value = np.asarray(literal.val, literal.aval.dtype)
    return value if value.ndim else value[()]


def _on_scalars(jaxpr: Function) -> Function:
    """Returns a function of scalars, traced again on the current mesh."""
    types = [jax.ShapeDtypeStruct((), x.aval.dtype) for x in jaxpr.invars]
    run = functools.partial(walk.interpret, jaxpr, step=walk.bind_here, literal=_untyped)
    return jax.make_jaxpr(run)(types).jaxpr


def _retyped(array_type: Any, mesh_for: Callable[[Any], AbstractMesh], axes: Axes) -> Any:
    """Returns an array's type on `mesh_for(its mesh)`, neither split nor varying on `axes`."""
    sharding, manual = array_type.sharding, array_type.manual_axis_type
    return array_type.update(
        sharding=NamedSharding(
            mesh_for(sharding.mesh), placement.without_axes(sharding.spec, axes)
        ),
        manual_axis_type=manual.update(varying=manual.varying - set(axes)),
    )


def _collective_error(equation: JaxprEqn, axes: Axes) -> ValueError:
    """Returns the error for a model that has a collective over the data `axes`."""
    return ValueError(
        f"The model has a collective over data_axis={axes} ({primitives.name_of(equation)}), but "
        "each device works alone until the gradients are added up. Leave data_axis out, or map the "
        "step yourself and give `accumulate` an axis_name."
    )
