"""The user's function in one call of a step: its traces, and what they show of it."""

import enum
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from optax_accum._batching.plan import Microbatch, PackedRows
from optax_accum._devices import array_types, collectives, host_memory
from optax_accum._jaxpr.backward import Backward
from optax_accum._step import loss_checks, results
from optax_accum._step.options import Options
from optax_accum._step.results import Output
from optax_accum._step.trace import (
    IS_ROW,
    Inputs,
    Results,
    Trace,
    state_behind_assignments,
    trace_model,
)
from optax_accum._step.whole_batch import LossFn, WholeBatch
from optax_accum._transforms.gradients import warn_of_float16
from optax_accum._util import boxes, parameters, randomness, trees
from optax_accum._util.trees import Tree


class Form(enum.Enum):
    """The kind of result of the user's function. Only a `MEAN` can join an open window."""

    MEAN = "one weighted mean"
    TERMS = "a loss with terms"
    WHOLE_BATCH = "whole_batch"
    VALUES = "make_map"


class Arguments(NamedTuple):
    """The arguments of one call of a step, but for those of the optimizer.

    Attributes:
        params: The parameters.
        batch: The batch, or inside the map of `data_axis` this device's rows.
        args: What follows the batch.
        key: The step's `key=`.
        model_state: The step's `model_state=`.
        as_model: Turns `params` into what the loss gets, which under NNX has boxes.
        frozen_parameters: The indices of the leaves of `model_state` that are an `nnx.Param`.
    """

    params: Tree
    batch: Tree
    args: tuple[Tree, ...]
    key: jax.Array | None
    model_state: Tree
    as_model: Callable[[Tree], Tree] = lambda params: params
    frozen_parameters: frozenset[int] = frozenset()

    def model(self, floats: Tree) -> Tree:
        """Returns the loss's first argument, with these `floats` in it unless that is `None`."""
        return self.as_model(
            self.params if floats is None else parameters.merge(self.params, floats)
        )

    def state_leaves(self) -> dict[int, jax.Array]:
        """Returns the leaves of the model's state, by their indices."""
        return dict(enumerate(map(jnp.asarray, jax.tree.leaves(self.model_state))))

    def state_with(self, changed: dict[int, jax.Array]) -> Tree:
        """Returns the model's state, with the `changed` leaves, by index, replaced."""
        return trees.unflatten_like(self.model_state, (self.state_leaves() | changed).values())


class TracedModel:
    """The function that runs on each microbatch. It is traced once for each shape of those.

    Attributes:
        floats: What is differentiated: the parameters in the compute dtype. In evaluation, `None`.
        traces: Its trace on each of the examples.
        types: The shapes and dtypes of its output on the first.
        form: What kind of function it is.
        crosses: Whether its backward pass crosses the devices that share a window.
        state: The leaves of the model's state that it changes, by their numbers. No loop carries
            the others, which may be as large as a frozen model.
    """

    def __init__(
        self,
        function: LossFn,
        options: Options,
        arguments: Arguments,
        floats: Tree,
        examples: list[Microbatch],
    ) -> None:
        """Traces `function` on each of the `examples`, one for each shape of microbatch."""
        if arguments.key is not None and not hasattr(arguments.key, "dtype"):
            raise TypeError(
                f"`key` is a {type(arguments.key).__name__}. Pass one key, and split it in loss_fn."
            )
        self.function, self.options, self.arguments = function, options, arguments
        self.floats, self._example = floats, examples[0]
        self._whole_state = arguments.state_leaves()
        self._traces_by_types: dict[object, Trace] = {}
        self._once_a_step: set[int] = set()
        self.traces = [self._trace(self.inputs(microbatch, {})) for microbatch in examples]
        self.types = self.traces[0].types.output
        if isinstance(function, WholeBatch):
            self.form = Form.WHOLE_BATCH
        elif options.has_only_values:
            self.form = Form.VALUES
        else:
            self.form = Form.TERMS if self.types.terms else Form.MEAN
        passes = [trace.types.backward for trace in self.traces if trace.types.backward]
        self.crosses = any(backward.crosses(options.axes) for backward in passes)
        changed = {i for trace in self.traces if floats is not None for i in trace.changed}
        self.state = {i: self._whole_state[i] for i in sorted(changed)}
        self._assigned = self.traces[0].assigned
        self._once_a_step = state_behind_assignments(
            self.traces[0], arguments.frozen_parameters & changed
        )

    @property
    def fixed_arguments(self) -> Arguments:
        """The arguments that are the same for every microbatch."""
        return self.arguments._replace(batch=None, key=None)

    @property
    def has_cheap_weight(self) -> bool:
        """Whether a microbatch's weight can be had without running the model."""
        return self.traces[0].sources(lambda out: out.exact_weight) <= {"params", "rows", "key"}

    def __call__(self, microbatch: Microbatch, state: Tree) -> Results:
        """Runs the function forward. Returns its output, and in training its backward pass.

        `state` has the leaves of the model's state that have changed so far, by their indices.
        The function is traced once for each new shape of the inputs.
        """
        inputs = self.inputs(microbatch, state)
        out, backward = self._trace(inputs).run(inputs)
        return Results(self._completed(out, microbatch), backward)

    def only(self, pick: Callable[[Output], Output], microbatch: Microbatch, state: Tree) -> Output:
        """Runs only as much of the function as one part of its output needs, which may be no model.

        `pick(output)` returns an `Output` with `None` in the fields that are not wanted. The result
        has the picked fields, and the weights.
        """

        def with_weights(out: Output) -> Output:
            return pick(out)._replace(weight=out.weight, counts=out.counts)

        inputs = self.inputs(microbatch, state)
        return self._completed(self.forward_trace(inputs).run_for(with_weights, inputs), microbatch)

    def weigh(self, microbatch: Microbatch) -> jax.Array:
        """Returns the microbatch's weight, or a vector with that of each term."""
        return self.only(lambda out: Output(None, None), microbatch, {}).exact_weight

    def forward_trace(self, inputs: Inputs) -> Trace:
        """Returns the trace for such inputs. If there is none yet, it gets no backward pass."""
        return self._trace(inputs, forward_only=True)

    def assigned_parameters(self) -> Tree:
        """Returns what the loss assigns to trained parameters, as `nnx.WeightNorm` does.

        The result is `None`, or a tree with `None` for the other parameters. The values are
        computed from the parameters as they are stored, so that the compute dtype does not round
        them.
        """
        if not self._assigned:
            return None
        stored = host_memory.on_device(
            parameters.FloatPartition.split(self.arguments.params).floats
        )
        inputs = self.inputs(self._example, {})._replace(params=stored)
        trace = self.forward_trace(inputs)
        values = trace.run_for(lambda out: {i: out.assigned[i] for i in self._assigned}, inputs)

        def same_on_all_devices(new: jax.Array, old: jax.Array) -> jax.Array:
            return collectives.pmax(
                new, tuple(array_types.varying_axes(new) - array_types.varying_axes(old))
            )

        leaves = enumerate(jax.tree.leaves(stored))
        new = (same_on_all_devices(values[i], x) if i in values else None for i, x in leaves)
        return trees.unflatten_like(stored, new)

    def _completed(self, out: Output, microbatch: Microbatch) -> Output:
        """Returns `out` with its default weight, and only the state that changes.

        A microbatch that is all padding gets the weight 0.
        """
        if out.weight is None:
            out = out._replace(
                weight=array_types.mark_varying(jnp.int32(microbatch.size), self.options.axes)
            )
        if microbatch.is_real is not True:
            weight, counts = trees.zeros_unless(microbatch.is_real, (out.weight, out.counts))
            out = out._replace(weight=weight, counts=counts)
        state = out.model_state and {i: out.model_state[i] for i in self.state}
        return out._replace(model_state=state, assigned=None)

    def inputs(self, microbatch: Microbatch, state: Tree) -> Inputs:
        """Returns the parameters, rows, key and model state for one microbatch.

        `state` has the leaves of the model's state that have changed so far, by their numbers.
        """
        key, axes = self.arguments.key, self.options.axes
        if key is not None:
            key = randomness.fold_in(key, collectives.index_and_count(axes)[0]) if axes else key
            key = randomness.fold_in(key, microbatch.number)
        carried = {i: x for i, x in state.items() if i not in self._once_a_step}
        state = array_types.mark_varying(self._whole_state | carried, axes)
        return Inputs(self.floats, microbatch.rows, key, state)

    def _trace(self, inputs: Inputs, forward_only: bool = False) -> Trace:
        """Returns the trace for inputs of these types, and makes it if it is the first.

        With `forward_only`, a new trace gets no backward pass.
        """

        def forward(inputs: Inputs, fixed: Arguments) -> Results:
            return Results(self.forward(inputs, fixed), None)

        types = tuple(map(jax.typeof, jax.tree.leaves(inputs)))
        if types not in self._traces_by_types:
            function = forward if forward_only or self.floats is None else self._forward_and_back
            traced = trace_model(function, inputs, self.fixed_arguments, self.options, IS_ROW)
            self._traces_by_types[types] = Trace(traced)
        return self._traces_by_types[types]

    def _forward_and_back(self, inputs: Inputs, fixed: Arguments) -> Results:
        """Calls the user's function under `jax.vjp`. This is for tracing."""

        def forward(trained: Tree) -> tuple[Tree, Output]:
            floats = parameters.with_trained(inputs.params, trained)
            out = self.forward(inputs._replace(params=floats), fixed)
            loss_checks.check_axes(out.value, trained)
            return trees.only_floats(out.value), out

        value, pullback, out = jax.vjp(forward, parameters.trained(inputs.params), has_aux=True)
        for loss in jax.tree.leaves(value):
            warn_of_float16(loss)
        return Results(out, Backward.from_vjp(pullback, value))

    def forward(self, inputs: Inputs, fixed: Arguments) -> Output:
        """Calls the user's function itself, and returns its checked output.

        This is for tracing. `fixed` has the arguments that are the same for every microbatch.
        """
        function = self.function
        keywords = {} if inputs.key is None else {"key": inputs.key}
        if isinstance(rows := inputs.rows, PackedRows):
            keywords, rows = keywords | rows.keywords, rows.rows
        if fixed.model_state is not None:
            keywords["model_state"] = fixed.state_with(inputs.model_state)
        call = function.encode if isinstance(function, WholeBatch) else function
        returned, assignments = boxes.call_on_copies(
            lambda model, *args: call(model, rows, *args, **keywords),
            fixed.model(inputs.params),
            *fixed.args,
        )
        out = results.read(returned, function, self.options, fixed.state_with({}))
        # What is assigned to a module that is only read is dropped, as its other changes are.
        numbers = {id(x): i for i, x in enumerate(jax.tree.leaves(inputs.params))}
        assigned = {numbers[id(old)]: new for old, new in assignments if id(old) in numbers}
        return out._replace(assigned=assigned)
