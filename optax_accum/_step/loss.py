"""The user's loss in one call of a step: its traces, and a loop over its microbatches."""

import enum
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from optax_accum._core import boxes, devices, keys, partition, trees
from optax_accum._core.control import conform
from optax_accum._core.trees import Tree
from optax_accum._gradients import warn_of_float16
from optax_accum._jaxpr.backward import Backward
from optax_accum._step import refusals, results
from optax_accum._step.assignments import state_behind_assignments
from optax_accum._step.batching import samples
from optax_accum._step.batching.plan import (
    Carry,
    Microbatch,
    PackedRows,
    Plan,
    is_per_row,
    tagged_leaves,
)
from optax_accum._step.batching.samples import Sample, Sampler
from optax_accum._step.options import Options
from optax_accum._step.results import Output
from optax_accum._step.trace import IS_ROW, Inputs, Results, Trace, trace_model
from optax_accum._step.whole_batch import LossFn, WholeBatch


class Form(enum.Enum):
    """Unless the loss is one mean, its batch must be the whole window."""

    MEAN = "one weighted mean"
    TERMS = "a loss with terms"
    WHOLE_BATCH = "whole_batch"


class Arguments(NamedTuple):
    """A step's arguments, but for the optimizer's. The loss gets `as_model(params)`.

    `frozen_parameters` has the numbers of the leaves of `model_state` that are an `nnx.Param`.
    """

    params: Tree
    batch: Tree
    args: tuple[Tree, ...]
    key: jax.Array | None
    model_state: Tree
    as_model: Callable[[Tree], Tree] = lambda params: params
    frozen_parameters: frozenset[int] = frozenset()

    def model(self, floats: Tree) -> Tree:
        """With other values for its floating-point arrays, unless `floats` is `None`."""
        return self.as_model(
            self.params if floats is None else partition.merge(self.params, floats)
        )

    def state_leaves(self) -> dict[int, jax.Array]:
        return dict(enumerate(map(jnp.asarray, jax.tree.leaves(self.model_state))))

    def state_with(self, changed: dict[int, jax.Array]) -> Tree:
        """The model's whole state, with other values for the leaves that have these numbers."""
        return trees.with_leaves(self.model_state, (self.state_leaves() | changed).values())


class Loss:
    """It is traced once for each shape of microbatch.

    Attributes:
        floats: What is differentiated: the parameters in the compute dtype. In evaluation, `None`.
        types: The shapes and dtypes of its output.
        form: What kind of loss it is.
        crosses: Whether its backward pass crosses the devices that share a window.
        state: The leaves of the model's state that it changes, by their numbers. No loop carries
            the others, which may be as large as a frozen model.
        plan: How the batch is cut, so that the cut changes nothing.
    """

    def __init__(
        self, function: LossFn, options: Options, arguments: Arguments, floats: Tree = None
    ) -> None:
        if arguments.key is not None and not hasattr(arguments.key, "dtype"):
            raise TypeError(
                f"`key` is a {type(arguments.key).__name__}. Pass one key, and split it in loss_fn."
            )
        self.function, self.options, self.arguments = function, options, arguments
        self.floats, self._whole_state = floats, arguments.state_leaves()
        self._traces: dict[object, Trace] = {}
        self._once_a_step: set[int] = set()
        plan = options.cut(arguments.batch)
        examples = [self._inputs(microbatch, {}) for microbatch in plan.examples()]
        traces = [self._trace(inputs) for inputs in examples]
        self.types = traces[0].types.output
        self.form = Form.TERMS if self.types.terms else Form.MEAN
        self.form = Form.WHOLE_BATCH if isinstance(function, WholeBatch) else self.form
        passes = [trace.types.backward for trace in traces if trace.types.backward]
        self.crosses = any(backward.crosses(options.axes) for backward in passes)
        changed = {i for trace in traces if floats is not None for i in trace.changed}
        self.state = {i: self._whole_state[i] for i in sorted(changed)}
        self._assigned = traces[0].assigned
        self._once_a_step = state_behind_assignments(
            traces[0], arguments.frozen_parameters & changed
        )
        if self.form is not Form.WHOLE_BATCH and not options.has_only_values:
            refusals.check_weights(traces[0], options.packs)
        refusals.check_rows_stay_apart(
            examples[0],
            lambda inputs: self._trace(inputs, forward_only=True),
            has_one_microbatch=plan.most_microbatches == 1 and not options.axes,
        )
        if not (
            options.own_axes and any(trace.is_tied_to_device(options.axes) for trace in traces)
        ):
            per_row = filter(is_per_row, tagged_leaves(traces[-1].types.output))
            plan = plan.balanced([x.value for x in per_row])
        self.plan = self._checked(plan, traces[0]) if options.buckets else plan

    def __call__(self, microbatch: Microbatch, state: Tree) -> Results:
        inputs = self._inputs(microbatch, state)
        out, backward = self._trace(inputs).run(inputs)
        out = self._with_changed_state(out)
        if microbatch.is_real is not True:
            weight, counts = trees.keep_if(microbatch.is_real, (out.weight, out.counts))
            out = out._replace(weight=weight, counts=counts)
        return Results(out, backward)

    def only(self, pick: Callable[[Output], Tree], microbatch: Microbatch, state: Tree) -> Tree:
        """`pick(output)`, for which the model may not have to run."""
        inputs = self._inputs(microbatch, state)
        trace = self._trace(inputs, forward_only=True)
        return trace.run_for(lambda out: pick(self._with_changed_state(out)), inputs)

    def assigned_parameters(self) -> Tree:
        """What the loss assigns to trained parameters, as `nnx.WeightNorm` does to its kernel.

        Returns `None`, or a tree with `None` for the other parameters. The values are computed from
        the parameters as they are stored, so that the compute dtype does not round them.
        """
        if not self._assigned:
            return None
        stored = trees.on_device(partition.Partition.split(self.arguments.params).floats)
        inputs = self._inputs(self.plan.examples()[0], {})._replace(params=stored)
        trace = self._trace(inputs, forward_only=True)
        values = trace.run_for(lambda out: {i: out.assigned[i] for i in self._assigned}, inputs)

        def same_on_all_devices(new: jax.Array, old: jax.Array) -> jax.Array:
            return devices.largest(
                new, tuple(devices.varying_axes(new) - devices.varying_axes(old))
            )

        leaves = enumerate(jax.tree.leaves(stored))
        new = (same_on_all_devices(values[i], x) if i in values else None for i, x in leaves)
        return trees.with_leaves(stored, new)

    def loop(
        self,
        visit: Callable[[Carry, Microbatch, Tree], tuple[Carry, Output]],
        carry: Carry,
        extras: Tree = None,
    ) -> tuple[Carry, Output]:
        """Calls `visit(carry, microbatch, state)` on every microbatch. Every loop starts alike.

        A microbatch to which `visit` gives a weight of 0 leaves the model's state as it was. The
        outputs are collected as `Plan.loop` says, with this device's last state.
        """

        def body(carried: tuple[Carry, Tree], microbatch: Microbatch) -> tuple[Tree, Output]:
            carry, out = visit(carried[0], microbatch, carried[1])
            state = jax.tree.map(
                lambda new, old: lax.select(out.weight > 0, conform(new, old), old),
                out.model_state,
                carried[1],
            )
            return (carry, state), out._replace(model_state=None, counts=None)

        start = carry, devices.vary(self.state, self.options.axes)
        (carry, state), outputs = self.plan.loop(body, start, extras)
        return carry, outputs._replace(model_state=state)

    def _with_changed_state(self, out: Output) -> Output:
        return out._replace(model_state={i: out.model_state[i] for i in self.state}, assigned=None)

    def _inputs(self, microbatch: Microbatch, state: Tree) -> Inputs:
        key, axes = self.arguments.key, self.options.axes
        if key is not None:
            key = keys.fold_in(key, devices.position(axes)[0]) if axes else key
            key = keys.fold_in(key, microbatch.number)
        carried = {i: x for i, x in state.items() if i not in self._once_a_step}
        state = devices.vary(self._whole_state | carried, axes)
        return Inputs(self.floats, microbatch.rows, key, state)

    def _trace(self, inputs: Inputs, forward_only: bool = False) -> Trace:
        def forward(inputs: Inputs, fixed: Arguments) -> Results:
            return Results(self._forward(inputs, fixed), None)

        types = tuple(map(jax.typeof, jax.tree.leaves(inputs)))
        if types not in self._traces:
            fixed = self.arguments._replace(batch=None, key=None)
            function = forward if forward_only or self.floats is None else self._forward_and_back
            self._traces[types] = Trace(trace_model(function, inputs, fixed, self.options, IS_ROW))
        return self._traces[types]

    def _forward_and_back(self, inputs: Inputs, fixed: Arguments) -> Results:
        def forward(trained: Tree) -> tuple[Tree, Output]:
            floats = partition.with_trained(inputs.params, trained)
            out = self._forward(inputs._replace(params=floats), fixed)
            refusals.check_axes(out.value, trained)
            return trees.only_floats(out.value), out

        value, pull, out = jax.vjp(forward, partition.trained(inputs.params), has_aux=True)
        for loss in jax.tree.leaves(value):
            warn_of_float16(loss)
        return Results(out, Backward.from_vjp(pull, value))

    def _forward(self, inputs: Inputs, fixed: Arguments) -> Output:
        function = self.function
        keywords = {} if inputs.key is None else {"key": inputs.key}
        if isinstance(rows := inputs.rows, PackedRows):
            keywords, rows = keywords | rows.keywords, rows.rows
        if fixed.model_state is not None:
            keywords["model_state"] = fixed.state_with(inputs.model_state)
        call = function.encode if isinstance(function, WholeBatch) else function
        found, assignments = boxes.lend(
            lambda model, *args: call(model, rows, *args, **keywords),
            fixed.model(inputs.params),
            *fixed.args,
        )
        out = results.read(found, function, self.options, fixed.state_with({}))
        # What is assigned to a module that is only read is dropped, as its other changes are.
        numbers = {id(x): i for i, x in enumerate(jax.tree.leaves(inputs.params))}
        assigned = {numbers[id(old)]: new for old, new in assignments if id(old) in numbers}
        return out._replace(assigned=assigned)

    def _checked(self, plan: Plan, trace: Trace) -> Plan:
        def weigh(microbatch: Microbatch) -> jax.Array:
            return self.only(_exact_weight, microbatch, {})

        # The `loss` of a whole batch gets the features of every row, and is not scaled by weight.
        whole, sources = self.form is Form.WHOLE_BATCH, trace.sources(_exact_weight)
        if not whole and not any(map(is_per_row, tagged_leaves(self.types.aux))):
            plan = plan.without_empty_rows(lambda microbatch: (weigh(microbatch) != 0).any())
        if not (self.options.buckets and self.options.buckets.check):
            return plan
        is_cheap = sources <= {"params", "rows"}
        all_read = whole or self.options.has_only_values
        counts = is_cheap and ("rows" in sources or not all_read)
        tolerance = samples.tolerance(trace.traced)
        return plan.checked(Sampler(self._sample, weigh if counts else None, tolerance, all_read))

    def _sample(self, microbatch: Microbatch) -> Sample:
        inputs = self._inputs(microbatch, {})
        trace = self._trace(inputs, forward_only=True).without_draws()
        out = trace.run_for(lambda out: out._replace(model_state=None, assigned=None), inputs)
        floats = [x for x in tagged_leaves((out.value, out.aux)) if trees.is_inexact(x.value)]
        values = [x.value for x in floats if is_per_row(x)]
        if self.form is Form.WHOLE_BATCH:
            sums = [x.value for x in floats if x.kind == "sum" and x.name.startswith("features")]
            return Sample.of([], [], trees.keep_if(out.weight > 0, sums), values)
        terms = out.terms or {"": results.as_term(out.value, out.weight, self.options.reduction)}
        weights = jnp.atleast_1d(out.exact_weight).astype(float)
        means = [term.loss for term in terms.values()]
        return Sample.of([*zip(means, weights)], [weights], [], values)


def _exact_weight(out: Output) -> jax.Array:
    return out.exact_weight
