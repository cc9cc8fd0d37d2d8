"""The end of a pipeline: any transformation that is not ours."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optax_accum._devices import host_memory
from optax_accum._devices.array_types import match_type, zeros_of_type
from optax_accum._jaxpr.optimizers import GradientUse, gradient_use
from optax_accum._jaxpr.traced import Traced
from optax_accum._state import order, outcomes
from optax_accum._state.reader import SCALING, States, map_outermost
from optax_accum._state.states import Outcome
from optax_accum._transforms import schedule
from optax_accum._transforms.call import HANDOVER, OURS, Call, Handover, Keywords
from optax_accum._transforms.streaming import streamed
from optax_accum._util import arithmetic, bfloat16, parameters, trees
from optax_accum._util.checks import is_traced
from optax_accum._util.trees import Tree


class Optimizer:
    """It takes our keywords, whatever the transformation knows of them."""

    def __init__(self, tx: optax.GradientTransformation) -> None:
        self._tx = tx
        self._update = optax.with_extra_args_support(tx).update
        accepted = inspect.signature(self._update).parameters
        takes_any = any(p.kind is p.VAR_KEYWORD for p in accepted.values())
        # SAM, for one, raises on a keyword that it does not know.
        self._unwanted = set() if takes_any else {*OURS, HANDOVER} - set(accepted)

    def update(self, call: Call, state: Tree) -> tuple[Tree, Tree]:
        keywords = self._keywords(call, state)

        def update(grads: Tree, state: Tree) -> tuple[Tree, Tree]:
            return self._update(grads, state, call.params, **keywords)

        schedule.check_factor_has_effect(self._tx, call.grads, state)
        try:
            _check_paths(update, call, state)
            return update(call.grads, state)
        except TypeError as error:
            if HANDOVER in keywords and keywords[HANDOVER].keywords:
                error.add_note(
                    "What is chained after `accumulate` gets no weight= or value=, since those are "
                    "of one microbatch. If it needs them, put it inside `accumulate`."
                )
            raise

    def gradient_use(self, call: Call, state: Tree) -> GradientUse:
        """The leaves that the optimizer ignores or filters. `call.grads` may be abstract."""
        leaves = jax.tree.leaves(call.grads)
        is_eager = not any(is_traced(x) or isinstance(x, jax.ShapeDtypeStruct) for x in leaves)
        if is_eager and not is_traced(finite := trees.all_finite(leaves)) and finite:
            return GradientUse()  # It makes no difference, and a trace for each call is slow.
        keywords = self._keywords(call, state)

        def update(grads: Tree, state: Tree) -> tuple[Tree, Tree]:
            params = host_memory.on_device(parameters.select_updated(call.params, grads))
            state = host_memory.on_device(state)
            return self._update(trees.widen(grads), state, params, **keywords)

        try:
            traced = Traced.from_function(update, call.grads, state)
        except Exception:  # The real call raises it too, unless that runs eagerly.
            return GradientUse()
        keeps_structure = trees.same_structure(traced.result_types[1], state)
        return gradient_use(traced) if keeps_structure else GradientUse()

    def _keywords(self, call: Call, state: Tree) -> Keywords:
        keywords = {name: x for name, x in call.extra_args.items() if name not in self._unwanted}
        inside = States(state)
        hidden: Keywords = {}
        if HANDOVER in self._unwanted:
            if call.present is not True and inside.accumulators:
                raise TypeError(
                    "A wrapper around `accumulate` takes only some keywords. Give its `update` "
                    "**extra_args, and forward them all."
                )
            return keywords
        if order.has_transformation_after_window(state):
            hidden = {name: keywords.pop(name) for name in ("weight", "value") if name in keywords}
        absent = call.present is not True and inside.accumulators
        if hidden or absent or (call.dropped is not False and inside.scalers):
            keywords[HANDOVER] = Handover(call.present, call.dropped, hidden)
        return keywords

    @jax.named_scope("optimizer")
    def run(self, call: Call, state: Tree) -> tuple[Tree, Tree, jax.Array]:
        """Returns the call's result, the new state and the outcome."""
        params = host_memory.on_device(parameters.select_updated(call.params, call.grads))
        call = call._replace(params=params)
        on_host = [x for x in jax.tree.leaves(state) if host_memory.is_on_host(x)]
        if not any(map(is_traced, on_host)):
            result, new_state, outcome = self._run_on_device(call, host_memory.on_device(state))
            return result, host_memory.back_on_host(new_state, state), outcome

        def update(carry: Tree) -> Tree:
            # `with_buffer` computes a lazy gradient anew, so that it is never stored.
            given = call.with_buffer(call.buffer)._replace(
                params=carry[0] if call.applies else params
            )
            result, new_state, outcome = self._run_on_device(given, carry[1])
            return result, jax.tree.map(match_type, new_state, carry[1]), outcome

        old_result = params
        if not call.applies:
            fetching = Traced.from_function(
                lambda x: update((None, host_memory.on_device(x))), state
            )
            old_result = zeros_of_type(fetching.result_types[0])
        return streamed(update, (old_result, state, jnp.int32(Outcome.EMPTY)))

    def _run_on_device(self, call: Call, state: Tree) -> tuple[Tree, Tree, jax.Array]:
        """`run` for parameters and a state that are all in device memory."""
        params = call.params
        # A window further in takes the FP8 state itself.
        passes_on = bool(States(state).accumulators)
        seen = call.grads if passes_on else arithmetic.without_fp8(call.grads)
        updates, new_state = self.update(call._replace(grads=seen), state)
        updates, new_state, outcome = outcomes.settle(updates, new_state, state, call.guarded)
        if params is not None and trees.same_structure(updates, params):

            def like(update: jax.Array, param: jax.Array) -> jax.Array:
                narrow = trees.is_quantized(param) or (call.recipe and bfloat16.is_bfloat16(param))
                return jnp.asarray(update).astype(param.dtype) if narrow else update

            updates = jax.tree.map(like, updates, params)
        call = call._replace(grads=None if passes_on else call.grads)
        return call.result(updates, outcome), new_state, outcome


def _check_paths(update: Callable[..., tuple[Tree, Tree]], call: Call, state: Tree) -> None:
    """Follows the gradients through a trace, where only that tells frozen leaves from others."""
    params = dict(jax.tree.leaves_with_path(call.params))
    eight_bits = {
        path for path, x in params.items() if trees.is_inexact(x) and trees.is_quantized(x)
    }
    if not (is_partial := order.covers_a_part(state)) and not eight_bits:
        return

    def updates(grads: Tree, ours: list[Any]) -> Tree:
        given = iter(ours)
        return update(grads, map_outermost(lambda _: next(given), SCALING, state))[0]

    traced = Traced.from_function(updates, call.grads, States(state).scaling)
    for path, sources in jax.tree.leaves_with_path(traced.dependencies("grads", "ours")):
        if "grads" in sources and is_partial and "ours" not in sources:
            raise ValueError(f"params{jax.tree_util.keystr(path)}: {order.NOT_COVERED}")
        if "grads" in sources and path in eight_bits:
            raise ValueError(
                f"params{jax.tree_util.keystr(path)} is {params[path].dtype}, in which nearly all "
                "updates round away. Train it in float32 or bfloat16, or freeze it."
            )


def initial_state(tx: optax.GradientTransformation, params: Tree) -> optax.OptState:
    state = tx.init(host_memory.on_device(params))
    schedule.check_factor_has_effect(tx, params, state)
    # A weakly typed leaf would come back strong, and cost a second trace.
    return jax.tree.map(
        lambda x: jnp.asarray(x, jnp.result_type(x)) if jax.typeof(x).weak_type else x,
        state,
    )
