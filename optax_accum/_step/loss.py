"""The user's loss in one call of a step. It is traced once for each shape of microbatch."""

import enum
import functools
import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp

from optax_accum._core import boxes, checks, devices, keys, partition, trees
from optax_accum._core.backward import Backward
from optax_accum._core.trees import Tree
from optax_accum._gradients import NO_GRADIENT, warn_of_float16
from optax_accum._step import results
from optax_accum._step.batching.plan import Packed, Part, Plan, is_per_row, tagged_leaves
from optax_accum._step.look import COSTLY, REPEATED, Inputs, Look, Results
from optax_accum._step.options import Options
from optax_accum._step.results import Output
from optax_accum._step.whole_batch import LossFn, WholeBatch


class Form(enum.Enum):
    """Unless the loss is one mean, its batch must be the whole window."""

    MEAN = "one weighted mean"
    TERMS = "a loss with terms"
    WHOLE_BATCH = "whole_batch"


class Given(NamedTuple):
    """What a step was called with, but for the parameters and the optimizer's state."""

    batch: Tree
    args: tuple[Tree, ...]
    key: jax.Array | None
    model_state: Tree

    def state_leaves(self) -> dict[int, jax.Array]:
        return dict(enumerate(map(jnp.asarray, jax.tree.leaves(self.model_state))))

    def state_with(self, changing: dict[int, jax.Array]) -> Tree:
        """The model's whole state, with some of its leaves changed."""
        return trees.with_leaves(self.model_state, (self.state_leaves() | changing).values())


class Loss:
    """Its methods take the `floats` of the model, and the `changing` part of the model's state.

    Attributes:
        form: What kind of loss it is.
        crosses: Whether its backward pass crosses the devices that share a window.
        changing: The leaves of the model's state that it changes, by their numbers. No loop carries
            the others, which may be as large as a frozen model.
        plan: How the batch is cut, so that nothing which has weight is left out.
    """

    def __init__(
        self,
        function: LossFn,
        options: Options,
        given: Given,
        build: Callable[[Tree], Tree],
        floats: Tree = None,
    ) -> None:
        """`build(floats)` is the model. Without `floats` it evaluates, and no state changes."""
        if given.key is not None and not hasattr(given.key, "dtype"):
            raise TypeError(
                f"`key` is a {type(given.key).__name__}. Pass one key, and split it in loss_fn."
            )
        self.function, self.options, self.given, self.build = function, options, given, build
        self._state = given.state_leaves()
        self._looks: dict[object, Look] = {}

        plan = options.cut(given.batch)
        examples = [self._inputs(floats, part, {}) for part in plan.examples()]
        looks = [self._look(inputs) for inputs in examples]
        self.types = looks[0].types.output
        self.form = Form.TERMS if self.types.terms else Form.MEAN
        self.form = Form.WHOLE_BATCH if isinstance(function, WholeBatch) else self.form
        passes = [look.types.backward for look in looks if look.types.backward]
        self.crosses = any(backward.crosses(options.axes) for backward in passes)
        changed = {i for look in looks if floats is not None for i in look.changed}
        self.changing = {i: self._state[i] for i in sorted(changed)}
        self._check(looks[0])
        self._check_rows_stay_apart(examples[0])
        if not any(look.is_tied_to_device(options.axes) for look in looks):
            plan = plan.balanced(
                [x.value for x in tagged_leaves(looks[-1].types.output) if is_per_row(x)]
            )
        self.plan = self._keeping_weight(plan, floats, looks[0])

    def __call__(self, floats: Tree, part: Part, changing: Tree) -> Results:
        inputs = self._inputs(floats, part, changing)
        out, backward = self._look(inputs).run(inputs)
        return Results(_unless(part.refused, self._trimmed(out)), backward)

    def only(
        self, pick: Callable[[Output], Tree], floats: Tree, part: Part, changing: Tree
    ) -> Tree:
        """`pick(output)`, for which the model may not have to run."""
        inputs = self._inputs(floats, part, changing)
        return self._look(inputs).run_for(lambda out: pick(self._trimmed(out)), inputs)

    def _trimmed(self, out: Output) -> Output:
        changing = {i: out.model_state[i] for i in self.changing}
        return out._replace(model_state=changing, assigned=None)

    def _inputs(self, floats: Tree, part: Part, changing: Tree) -> Inputs:
        key, axes = self.given.key, self.options.axes
        if key is not None:
            key = keys.fold_in(key, devices.position(axes)[0]) if axes else key
            key = keys.fold_in(key, part.number)
        return Inputs(floats, part.rows, key, devices.vary(self._state | changing, axes))

    def _look(self, inputs: Inputs) -> Look:
        types = tuple(map(jax.typeof, jax.tree.leaves(inputs)))
        if types not in self._looks:
            look = Look.at(self._forward_and_back, inputs)
            self._looks[types] = look.unconstrained(self.options.data_axis)
        return self._looks[types]

    def _forward_and_back(self, inputs: Inputs) -> Results:
        def forward(trained: Tree) -> tuple[Tree, Output]:
            floats = partition.with_trained(inputs.params, trained)
            out = self._forward(inputs._replace(params=floats))
            _check_axes(out.value, trained)
            return trees.only_floats(out.value), out

        if inputs.params is None:
            return Results(self._forward(inputs), None)
        value, pull, out = jax.vjp(forward, partition.trained(inputs.params), has_aux=True)
        for loss in jax.tree.leaves(value):
            warn_of_float16(loss)
        return Results(out, Backward.of(pull, value))

    def _forward(self, inputs: Inputs) -> Output:
        function, given = self.function, self.given
        keywords = {} if inputs.key is None else {"key": inputs.key}
        if isinstance(rows := inputs.rows, Packed):
            keywords |= {"segment_ids": rows.segment_ids, "positions": rows.positions}
            rows = rows.rows
        if given.model_state is not None:
            keywords["model_state"] = given.state_with(inputs.model_state)
        call = function.encode if isinstance(function, WholeBatch) else function
        model = self.build(inputs.params)
        found, assigned = boxes.lend(
            lambda model, *args: call(model, rows, *args, **keywords), model, *given.args
        )
        out = results.read(found, function, self.options, given.state_with({}))
        return out._replace(assigned=assigned)

    def _keeping_weight(self, plan: Plan, floats: Tree, look: Look) -> Plan:
        def weigh(part: Part) -> jax.Array:
            return self.only(_exact_weight, floats, part, {})

        # The `loss` of a whole batch gets the features of every row, and is not scaled by weight.
        whole, sources = self.form is Form.WHOLE_BATCH, look.sources(_exact_weight)
        if not whole and not any(map(is_per_row, tagged_leaves(self.types.aux))):
            plan = plan.without_empty_rows(lambda part: (weigh(part) != 0).any())
        if sources.isdisjoint([COSTLY, "key", "model_state"]) and ("rows" in sources or not whole):
            plan = plan.keeping_weight(weigh)
        return plan

    def _check(self, look: Look) -> None:
        backward = look.types.backward
        results.check_no_assignment(look.origins.assigned)
        if self.options.packs and self.form is not Form.WHOLE_BATCH:
            _check_packed_weights(look)
        if self.form is not Form.WHOLE_BATCH and backward and backward.is_zero:
            if "params" in look.sources(_exact_weight):
                raise ValueError(f"{NO_GRADIENT} The weight does depend on them.")
            warnings.warn(NO_GRADIENT, stacklevel=4)
        if REPEATED in look.sources(lambda out: out):
            raise ValueError(
                "The loss draws random numbers from a key that every microbatch shares, so they "
                "would all get the same ones. Pass it to the step as key=, and take key= in the "
                "loss. If they are meant to be the same, draw them before the step. Turn dropout "
                "off in a module that is only read, with model.eval() or nnx.view."
            )

    def _check_rows_stay_apart(self, inputs: Inputs) -> None:
        """Refuses a per-row value that would be reduced with those of unrelated rows."""

        def with_rows(out: Output, count: int) -> set[str]:
            reduced = [x for x in tagged_leaves(out) if x.kind != "concat"]
            return {x.name for x in reduced if x.value.shape[:1] == (count,)}

        def doubled() -> Output:
            rows = jax.tree.map(lambda x: jnp.concatenate([x, x]), inputs.rows)
            return self._forward(inputs._replace(rows=rows))

        count = len(jax.tree.leaves(inputs.rows)[0])
        if not (suspects := with_rows(self.types, count)):
            return
        try:  # The size may be a coincidence, so see whether it follows the rows.
            suspects &= with_rows(jax.eval_shape(doubled), 2 * count)
        except (TypeError, ValueError):  # A loss may take one size only, and then we cannot tell.
            return
        for name in sorted(suspects):
            option = "aux_reduction" if name.startswith("aux") else "reduction"
            raise ValueError(
                f"{name} has one entry for each row, so its reduction mixes unrelated rows. Pass "
                f"{option}='concat' to keep each row's value, or reduce it over the rows yourself."
            )


def check_keywords(loss_fn: LossFn, extra_args: Mapping[str, object]) -> None:
    """Refuses keywords that the optimizer would swallow, though they were meant for the loss."""
    if not extra_args:
        return
    functions = [loss_fn.encode, loss_fn.loss] if isinstance(loss_fn, WholeBatch) else [loss_fn]
    parameters = [p for fn in functions for p in inspect.signature(fn).parameters.values()]
    for name in extra_args:
        if name in ("weight", "value", "flush", *(p.name for p in parameters)):
            raise TypeError(
                f"`step` does not take {name}=. It passes only key= and model_state= to loss_fn, "
                "which returns the loss and the weight. Pass anything else after the batch."
            )
    checks.check_spelling(extra_args, ("key", "model_state"))
    if any(p.kind is p.VAR_KEYWORD for p in parameters):
        raise TypeError(
            f"{', '.join(extra_args)} would go to the optimizer, and not to the **keywords of "
            "loss_fn. If it is meant for the loss, pass it by position, after the batch. If not, "
            "name the keywords that loss_fn takes."
        )


def check_takes_segments(loss_fn: LossFn, options: Options) -> None:
    function = loss_fn.encode if isinstance(loss_fn, WholeBatch) else loss_fn
    try:
        parameters = inspect.signature(function).parameters
    except (TypeError, ValueError):  # Some compiled functions have none.
        return
    named = [parameters[name] for name in ("segment_ids", "positions") if name in parameters]
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    if options.packs and len(named) < 2 and not takes_any:
        raise TypeError(
            "With pack=True, several rows share one, and the loss has to keep them apart. Define "
            "it as loss_fn(params, microbatch, *args, segment_ids, positions)."
        )
    if not options.packs and any(p.kind is p.KEYWORD_ONLY and p.default is p.empty for p in named):
        raise TypeError("This loss is for packed rows. Pass buckets=Buckets(..., pack=True).")


def _check_packed_weights(look: Look) -> None:
    def weight(name: str, out: Output) -> jax.Array:
        return out.terms[name].weight if out.terms else out.weight

    for name in look.types.output.terms or [""]:
        if "rows" not in look.sources(functools.partial(weight, name)):
            raise ValueError(
                f"With pack=True, weight{f'[{name!r}]' if name else ''} cannot be a constant or "
                "len(microbatch), since a packed row holds any number of rows. Count positions, or "
                "count rows as segment_ids.max(1).sum(). Add a penalty to a term that has a count."
            )


def _unless(refused: jax.Array | None, out: Output) -> Output:
    """A negative weight rejects its microbatch."""
    if refused is None:
        return out
    signed = out.weight.astype(jnp.promote_types(out.weight.dtype, jnp.int8))
    return out._replace(weight=jnp.where(refused, -1, signed))


def _exact_weight(out: Output) -> jax.Array:
    return out.weight if out.counts is None else out.counts


def _check_axes(value: Tree, params: Tree) -> None:
    def varying(tree: Tree) -> set[object]:
        return {axis for x in jax.tree.leaves(tree) for axis in devices.varying_axes(x)}

    if unsummed := varying(value) - varying(params):
        raise ValueError(
            f"The loss differs along {tuple(unsummed)}. Pass that as axis_name to `accumulate`."
        )
