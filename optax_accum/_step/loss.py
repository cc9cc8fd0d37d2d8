"""The user's function together with the plan of its batch, and a loop over the microbatches."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from optax_accum._batching import verify, weighing
from optax_accum._batching.buckets import misfit_error
from optax_accum._batching.plan import (
    Carry,
    Microbatch,
    Plan,
    Tagged,
    Usage,
    is_per_row,
    map_tagged,
    tagged_leaves,
)
from optax_accum._devices import array_types
from optax_accum._devices.array_types import match_type
from optax_accum._state import reasons
from optax_accum._state.reasons import Reason
from optax_accum._step import loss_checks, samples
from optax_accum._step.model import Arguments, Form, TracedModel
from optax_accum._step.options import Options
from optax_accum._step.results import Output
from optax_accum._step.whole_batch import LossFn
from optax_accum._util.trees import Tree


class Loss:
    """The user's function on one device's rows, with a checked plan of microbatches to loop over.

    Attributes:
        model: The user's function, traced for each shape of microbatch.
        plan: How the batch is split, so that the split changes nothing.
        reason: Why the batch must be rejected, or is not split as asked.
    """

    def __init__(
        self, function: LossFn, options: Options, arguments: Arguments, floats: Tree = None
    ) -> None:
        """Plans the microbatches, traces `function` on them, and checks any trimming or packing.

        `floats` are the parameters to differentiate, or `None` in evaluation.
        """
        with jax.named_scope("plan_microbatches"):
            plan = options.plan(arguments.batch)
        examples = plan.examples()
        try:
            model = TracedModel(function, options, arguments, floats, examples)
        except (TypeError, ValueError) as error:
            if plan.misfits:  # Its own error, about some shapes, would not name the cause.
                error.add_note(f"If the model reads the following: {_misfit_error(plan, options)}")
            raise
        usage = usage_of(model)
        if any(usage.reads[number] for number in plan.misfits):
            raise _misfit_error(plan, options, usage.reads)
        if model.form in (Form.MEAN, Form.TERMS):
            loss_checks.check_weights(model.traces[0], options.packs)
        loss_checks.check_rows_stay_apart(
            model.inputs(examples[0], {}),
            model.forward_trace,
            has_one_microbatch=plan.most_microbatches == 1 and not options.axes,
        )

        buckets, reason = options.buckets, jnp.int32(Reason.NONE)
        with jax.named_scope("plan_microbatches"):
            plan = plan.arranged(usage)
            if buckets and not usage.value_types and model.form is not Form.WHOLE_BATCH:
                plan = weighing.without_empty_rows(plan, model.weigh)
        if buckets:
            if buckets.check:
                plan, reason = verify.verified(plan, samples.for_the_check(model))
            if buckets.prefix and not usage.may_share:
                reason = reasons.first(reason, Reason.UNSHARED)
        self.model, self.plan, self.reason = model, plan, reason

    @jax.named_scope("microbatches")
    def loop(
        self, visit: Callable[[Carry, Microbatch, Tree], tuple[Carry, Output]], carry: Carry
    ) -> tuple[Carry, Output]:
        """Calls `visit(carry, microbatch, state)` on every microbatch.

        Every loop starts from the same model state, and gives a microbatch the same key. A
        microbatch to which `visit` gives a weight of 0 leaves the state as it was.

        Returns:
            The last carry, and the outputs. They have this device's last state. A "concat" value
            of `aux` has the rows of all devices, with zeros for those that others compute. All else
            is stacked along a first axis of microbatches.
        """

        def body(carried: Tree, microbatch: Microbatch) -> tuple[Tree, Output]:
            carry, old_state, stores = carried
            carry, out = visit(carry, microbatch, old_state)
            state = jax.tree.map(
                lambda new, old: lax.select(out.weight > 0, match_type(new, old), old),
                out.model_state,
                old_state,
            )
            per_row = filter(is_per_row, tagged_leaves(out.aux))
            stores = stores | {x.name: microbatch.write(stores[x.name], x.value) for x in per_row}
            aux = map_tagged(lambda x: x.replace(value=None) if is_per_row(x) else x, out.aux)
            return (carry, state, stores), out._replace(aux=aux, model_state=None, counts=None)

        def collected(x: Tagged) -> Tagged:
            return x.replace(value=self.plan.to_batch(stores[x.name])) if is_per_row(x) else x

        state = array_types.mark_varying(self.model.state, self.model.options.axes)
        start = carry, state, self.empty_stores(lambda out: out.aux)
        (carry, state, stores), outputs = self.plan.loop(body, start)
        return carry, outputs._replace(aux=map_tagged(collected, outputs.aux), model_state=state)

    def empty_stores(self, pick: Callable[[Output], Tree]) -> dict[str, Tree]:
        """Returns zeros in which the microbatches collect each "concat" value of `pick(output)`.

        The keys are the values' names, such as "aux['logits']". The layout of a store is the
        plan's.
        """
        on_each_example = (tagged_leaves(pick(trace.types.output)) for trace in self.model.traces)
        return {
            types[0].name: self.plan.empty_store(types[0].name, [x.value for x in types])
            for types in zip(*on_each_example)
            if is_per_row(types[0])
        }


def usage_of(model: TracedModel) -> Usage:
    """Returns what a plan has to know of the model, such as which arrays of the batch it reads."""
    options, results = model.options, tagged_leaves(model.traces[-1].types.output)
    is_tied_to_device = options.user_axes and any(
        x.is_tied_to_device(options.axes) for x in model.traces
    )
    reads = [any(flags) for flags in zip(*(trace.reads() for trace in model.traces))]
    state_sources = model.traces[0].sources(lambda out: [out.model_state[i] for i in model.state])
    has_totals = any(x.kind in ("sum", "mean") for x in results) or "rows" in state_sources
    return Usage(
        reads=reads,
        value_types=[x.value for x in results if is_per_row(x)],
        may_move=not is_tied_to_device,
        # A weight that needs no model is taken from the rows without sharing.
        may_share=not has_totals and model.has_cheap_weight,
        drops_padding=not has_totals and model.types.weight is None,
    )


def _misfit_error(plan: Plan, options: Options, reads: list[bool] | None = None) -> ValueError:
    """Returns the error for arrays of the batch whose shape cannot be trimmed or packed.

    With `reads`, a flag for each leaf of the batch, it names only those that the model reads.
    """
    assert options.buckets
    misfits = [x for number, x in plan.misfits.items() if reads is None or reads[number]]
    return misfit_error(options.buckets, misfits)
