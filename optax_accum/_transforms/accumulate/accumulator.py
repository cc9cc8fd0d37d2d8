"""`accumulate` as an Optax transformation: one microbatch a call."""

import dataclasses

import jax
import jax.numpy as jnp
import optax

from optax_accum._core import checks, devices, host_memory, partition
from optax_accum._core.counters import empty_tally, zero
from optax_accum._core.reader import States
from optax_accum._core.states import AccumulateState, LastCall, Totals, WeightedAccumulationState
from optax_accum._core.static import DType, Static
from optax_accum._core.trees import Tree
from optax_accum._jaxpr.optimizers import GradientUse
from optax_accum._transforms import precision, unrounded
from optax_accum._transforms.accumulate import sums
from optax_accum._transforms.accumulate.noise import no_estimate
from optax_accum._transforms.accumulate.rules import Rules
from optax_accum._transforms.accumulate.window import Window
from optax_accum._transforms.call import Call


@dataclasses.dataclass(frozen=True, eq=False)
class Accumulator:
    """The end of a pipeline. What it wraps is another, which gets each window's mean."""

    inner: optax.GradientTransformation
    rules: Rules

    def init(self, params: optax.Params) -> AccumulateState:
        rules, dtype = self.rules, self.rules.dtype
        params = host_memory.on_device(params)
        inner_state = States(precision.initial_state(self.inner, params, dtype)).map_scalers(
            lambda x: x._replace(current_scale=x.current_scale.astype(dtype))
        )
        unrounded.warn_of_parameters(params, inner_state)
        rules.check_inner(inner_state)
        stored, scale = DType(rules.summing.sum_dtype), rules.next_scale(inner_state)
        state = AccumulateState(
            window=WeightedAccumulationState(stored, scale, jnp.zeros((), dtype), zero()),
            buffer=None,
            axes=Static(rules.axes),
            owners=None,
            dropped_in_window=jnp.array(False),
            accumulation_steps=rules.steps_in_force(zero()),
            totals=Totals(zero(), zero(), zero(), zero(), empty_tally(dtype)),
            noise=no_estimate(dtype) if rules.summing.track_noise else None,
            last_call=LastCall.empty(dtype),
            inner_state=inner_state,
        )
        return sums.allocate(state, partition.trained(params), rules.needs_buffer)

    def run(self, call: Call, state: AccumulateState) -> tuple[Tree, AccumulateState, jax.Array]:
        self._check(call, state)
        others = dict(call.extra_args)
        weight, value = others.pop("weight", None), others.pop("value", None)
        flush = checks.as_flag(others.pop("flush", False))
        rules, present = self.rules, jnp.asarray(call.present)
        weighting = rules.summing.weighting(weight, value)
        invalid = ~checks.is_valid_weight(weighting.weight.astype(rules.dtype))
        invalid, flush = devices.anywhere((invalid, flush), rules.axes)
        window = Window.open(rules, state, present).rejecting(present & invalid)
        total, counts = rules.summing_for(call, state).add(
            window.total,
            call.grads,
            weighting,
            accepted=present & ~invalid,
            loss_scale=state.window.loss_scale,
            number=state.totals.total_micro_batches + 1,
            axes=rules.axes,
        )
        window = window.adding(counts._replace(sums=devices.total(counts.sums, rules.axes)), total)
        others |= {} if value is None else {"value": window.mean_loss}
        closing = rules.is_full(window.state.window, state.totals.total_updates) | flush
        result, state = window.close_if(closing, call._replace(extra_args=others))
        return result, state, state.last_call.outcome

    def gradient_use(self, call: Call, state: AccumulateState) -> GradientUse:
        self.rules.check_state(state)
        return self.rules.gradient_use(call, state)

    def _check(self, call: Call, state: AccumulateState) -> None:
        self.rules.check_state(state)
        if self.rules.needs_buffer and not sums.is_stored(state):
            raise ValueError(
                "This state was made for accumulation_steps=1 and stores no sum. Call "
                "`init` again, and move the run to it with optax_accum.carry_over."
            )
        if self.rules.summing.weighted and call.extra_args.get("weight") is None:
            raise TypeError(
                "`update` needs weight=, the number of tokens or samples in this microbatch. With "
                "Flax's TrainState, use optax_accum.linen.TrainState, which forwards it. To count "
                "each microbatch as 1, or inside another `accumulate`, pass weighted=False."
            )
        if self.rules.steps is self.rules.target_weight is call.extra_args.get("flush") is None:
            raise TypeError(
                "`accumulate` has neither accumulation_steps nor target_weight, so no call of "
                "`update` would close its window. Give it one of them. To close each window "
                "yourself, pass flush=True to its last call, and flush=False to the others."
            )
        partition.check_gradients(call.grads, sums.of(state).shapes(call.grads))
        call.check_no_line_search()
        devices.check_not_summed(call.grads, self.rules.axes)
