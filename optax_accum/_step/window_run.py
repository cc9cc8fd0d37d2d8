"""One run of a window: prepare the loss, add every microbatch, and close."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax

from optax_accum._core import collectives, devices, jaxprs, partition, trees
from optax_accum._core.states import Outcome
from optax_accum._core.trees import Tree
from optax_accum._gradients import Mask, to_compute_dtype
from optax_accum._step import reductions
from optax_accum._step.backward import add_gradient
from optax_accum._step.batching.plan import Part, Plan
from optax_accum._step.loop import Loop, Output
from optax_accum._step.objectives.base import Model, Objective, Prepared
from optax_accum._step.replay import Run
from optax_accum._transforms.accumulate.books import Microbatch
from optax_accum._transforms.accumulate.window import Closing, Window
from optax_accum._transforms.wrapper import Keywords


@dataclasses.dataclass(frozen=True)
class WindowRun:
    """What one call of the step was given. It stays the same when a window is run again."""

    objective: Objective
    parts: partition.Partition
    plan: Plan
    keep_float32: Mask
    extra_args: Keywords

    def __call__(self, window: Window, run: Run) -> Run:
        axes, trained = window.rules.axes, partition.trained(run.params)
        floats = self.parts.select(run.params)
        cast = self._model(to_compute_dtype(floats, run.state, self.keep_float32))
        loop = Loop(self.plan, run.model_state, axes)
        loop = self.objective.skipping_empty_rows(cast.build(cast.trained), loop)
        prepared = self.objective.prepare(cast, self._model(floats), loop, window)
        blocked = window.books.window.total_weight > 0 if self.objective.whole_window else False

        window = window.for_loop(trained)
        if prepared.gradient is not None:
            shared = partition.with_zeros(prepared.gradient, window.total, run.params)
            window = window.add_shared(trees.keep_if(jnp.logical_not(blocked), shared))
        window, out, crosses = self._add_all(window, loop, cast, prepared, run.params, blocked)
        # Without a collective, parameters that differ by device can only be copies.
        shards = collectives.split_axes(trained, run.state.window.total_weight, axes)
        closing = Closing(run.params, self.extra_args, apply=True)
        params, state = window.close(run.state, closing, shards if crosses else None, blocked)

        applied = state.last_call.outcome == Outcome.APPLIED
        model_state = reductions.merge_model_state(out.model_state, out.weight, axes)
        model_state = jax.tree.map(
            functools.partial(lax.select, applied), model_state, run.model_state
        )
        aux = reductions.reduce_aux(out.aux, out.weight, axes)
        terms = out.terms and {
            name: reductions.reduce_term(term, out.weight, axes) for name, term in out.terms.items()
        }
        aux = aux if prepared.aux is None else prepared.aux
        return Run(params, state, model_state, aux, terms or prepared.terms)

    def _model(self, floats: Tree) -> Model:
        return Model(
            devices.vary(partition.trained(floats), self.objective.axes),
            lambda trained: self.parts.merge(partition.with_trained(floats, trained)),
        )

    def _add_all(
        self,
        window: Window,
        loop: Loop,
        model: Model,
        prepared: Prepared,
        params: Tree,
        blocked: jax.Array | bool,
    ) -> tuple[Window, Output, bool]:
        """The results of `Loop.run`, and whether the backward pass crosses devices."""
        objective, crossing = self.objective, [prepared.crosses]

        def visit(window: Window, part: Part, model_state: Tree) -> tuple[Window, Output]:
            def forward(trained: Tree) -> Output:
                return objective.microbatch(model.build(trained), part, model_state)

            def seed(out: Output, crosses: bool) -> tuple[Microbatch, Tree]:
                micro, cotangent = prepared.seed(out, part, crosses)
                return micro._replace(refused=micro.refused | blocked), cotangent

            # Where one backward pass serves several losses, an empty one's NaN cannot be masked.
            is_shared = objective.axes or objective.whole_window
            safe = jaxprs.with_safe_means(forward) if is_shared else forward
            window, out, crosses = add_gradient(window, safe, seed, model.trained, params)
            crossing.append(crosses)
            return window, out

        return *loop.run(visit, window, prepared.beside), any(crossing)
