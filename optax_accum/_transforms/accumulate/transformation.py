"""`accumulate` as an Optax transformation: one microbatch a call."""

import dataclasses

import jax.numpy as jnp
import optax

from optax_accum._core import checks, devices, nesting, partition, trees
from optax_accum._core.counters import empty_tally, zero
from optax_accum._core.states import (
    AccumulateState,
    LastCall,
    LossScaleState,
    Totals,
    WeightedAccumulationState,
)
from optax_accum._core.static import DType, Static
from optax_accum._core.trees import Tree
from optax_accum._transforms import wrapper
from optax_accum._transforms.accumulate import buffers
from optax_accum._transforms.accumulate.noise import no_estimate
from optax_accum._transforms.accumulate.rules import Rules
from optax_accum._transforms.accumulate.window import Closing, Window
from optax_accum._transforms.notes import Delivery


@dataclasses.dataclass(frozen=True, eq=False)
class Accumulator(wrapper.Wrapper):
    rules: Rules

    def init(self, params: optax.Params) -> AccumulateState:
        rules, dtype = self.rules, self.rules.dtype
        wrapper.warn_of_rounding(params)
        params = trees.on_device(params)
        inner_state = nesting.map_outermost(
            lambda scaler: scaler._replace(current_scale=scaler.current_scale.astype(dtype)),
            LossScaleState,
            rules.inner.init(trees.widen(params, dtype)),
        )
        rules.check_inner(inner_state)
        scale = rules.next_scale(inner_state)
        state = AccumulateState(
            window=WeightedAccumulationState(DType(dtype), scale, jnp.zeros((), dtype), zero()),
            buffer=None,
            axes=Static(rules.axes),
            owners=None,
            dropped_in_window=jnp.array(False),
            accumulation_steps=rules.steps_in_force(zero()),
            totals=Totals(zero(), zero(), zero(), zero(), empty_tally(dtype)),
            noise=None if rules.noise_decay is None else no_estimate(dtype),
            last_call=LastCall.empty(dtype),
            inner_state=inner_state,
        )
        return buffers.allocate(state, partition.trained(params), dtype, rules.needs_buffer)

    def run(
        self,
        grads: Tree,
        state: AccumulateState | Delivery,
        params: Tree,
        extra_args: wrapper.Keywords,
        apply: bool,
    ) -> tuple[Tree, optax.OptState]:
        # `flush`, or a scaler around this window, puts a note around the state.
        noted, notes = state, []
        while isinstance(state, Delivery):
            notes.append(state)
            state = state.state
        present = jnp.array([note.present for note in notes], bool).all() if notes else True
        bare = any(note.bare for note in notes)
        weight, value = extra_args.pop("weight", None), extra_args.pop("value", None)
        flush = extra_args.pop("flush", False)
        self._check(grads, state, extra_args, bare)
        micro = self.rules.describe(weight, value)._replace(
            present=present, flush=checks.as_flag(flush)
        )
        # A bare flush has no loss of its own, but its window may.
        how = Closing(
            params, extra_args, apply, value is not None or bare, any(x.guarded for x in notes)
        )

        window, verdict = Window.open(self.rules, state, present).add(micro, grads)
        result, state = window.close_if(window.is_full | verdict.flush, state, how)
        return result, nesting.map_outermost(lambda _: state, AccumulateState, noted)

    def _check(
        self, grads: Tree, state: AccumulateState, extra_args: wrapper.Keywords, bare: bool
    ) -> None:
        self.rules.check_state(state)
        if self.rules.needs_buffer and not buffers.has_buffer(state):
            raise ValueError(
                "This state was made for accumulation_steps=1 and has no gradient buffer. Call "
                "`init` again, and move the run to it with optax_accum.carry_over."
            )
        partition.check_gradients(grads, buffers.gradient_shapes(state))
        wrapper.check_no_line_search(grads, extra_args)
        if not bare:
            devices.check_not_summed(grads, self.rules.axes)
