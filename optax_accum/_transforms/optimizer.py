"""The end of a pipeline: the user's optimizer, or any other transformation that is not ours."""

import copy
import inspect
from collections.abc import Callable
from typing import Any, Self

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
from optax_accum._transforms.call import HANDOVER, OUR_KEYWORDS, Call, Handover, Keywords
from optax_accum._transforms.streaming import streamed
from optax_accum._util import arithmetic, bfloat16, parameters, trees
from optax_accum._util.checks import is_traced
from optax_accum._util.trees import Tree


class Optimizer:
    """Adapts any Optax transformation to a `Call`, whichever of our keywords it knows."""

    def __init__(self, tx: optax.GradientTransformation) -> None:
        """Reads from the signature of `tx.update` which keywords it can be given."""
        self._tx = tx
        self._update = optax.with_extra_args_support(tx).update
        accepted = inspect.signature(self._update).parameters
        takes_any = any(p.kind is p.VAR_KEYWORD for p in accepted.values())
        # SAM, for one, raises on a keyword that it does not know.
        self._unwanted = set() if takes_any else {*OUR_KEYWORDS, HANDOVER} - set(accepted)
        self._guarded: frozenset[int] | None = None

    def guarding(self, state_leaves: frozenset[int]) -> Self:
        """Returns a copy that skips an update unless it and these `state_leaves` are finite."""
        guarded = copy.copy(self)
        guarded._guarded = state_leaves
        return guarded

    @jax.named_scope("optimizer")
    def update(self, call: Call, state: Tree) -> tuple[Tree, Tree, jax.Array]:
        """Returns the updates or the new parameters, the new state, and the outcome.

        Leaves of `state` that are in host memory visit the device for it, and go back.
        """
        params = host_memory.on_device(parameters.select_updated(call.params, call.buffer))
        call = call._replace(params=params)
        on_host = [x for x in jax.tree.leaves(state) if host_memory.is_on_host(x)]
        if not any(map(is_traced, on_host)):
            result, new_state, outcome = self._update_on_device(call, host_memory.on_device(state))
            return result, host_memory.back_on_host(new_state, state), outcome

        def overwrite(carry: Tree) -> Tree:
            old_result, old_state, _ = carry
            given = call._replace(params=old_result if call.applies else params)
            result, new_state, outcome = self._update_on_device(given, old_state)
            return result, jax.tree.map(match_type, new_state, old_state), outcome

        old_result = params
        if not call.applies:
            traced = Traced.from_function(
                lambda state: self._update_on_device(call, host_memory.on_device(state)), state
            )
            old_result = zeros_of_type(traced.result_types[0])
        return streamed(overwrite, (old_result, state, jnp.int32(Outcome.EMPTY)))

    def _update_on_device(self, call: Call, state: Tree) -> tuple[Tree, Tree, jax.Array]:
        """As `update`, for parameters and a state that are all in device memory."""
        call = call.with_grads(call.grads)  # A lazy gradient is computed once from here on.
        # An `accumulate` further in handles the FP8 state itself.
        has_window = bool(States(state).accumulators)
        grads = call.grads if has_window else arithmetic.without_fp8(call.grads)
        updates, new_state = self.plain_update(call.with_grads(grads), state)
        updates, new_state, outcome = outcomes.settle(updates, new_state, state, self._guarded)

        def in_dtype_of_param(update: jax.Array, param: jax.Array) -> jax.Array:
            # An 8-bit parameter cannot take a float32 update. For a bfloat16 one beside a lazy
            # gradient, that would be the only float32 array of its size.
            saves_memory = call.is_lazy and not has_window and bfloat16.is_bfloat16(param)
            casts = trees.is_quantized(param) or saves_memory
            return jnp.asarray(update).astype(param.dtype) if casts else update

        if call.params is not None and trees.same_structure(updates, call.params):
            updates = jax.tree.map(in_dtype_of_param, updates, call.params)
        call = call.with_grads(None) if has_window else call
        return call.result(updates, outcome), new_state, outcome

    def plain_update(self, call: Call, state: Tree) -> tuple[Tree, Tree]:
        """Returns the updates and the state of `tx.update`, after checking that `tx` is sound."""
        keywords = self._keywords(call, state)

        def update(grads: Tree, state: Tree) -> tuple[Tree, Tree]:
            return self._update(grads, state, call.params, **keywords)

        schedule.check_factor_has_effect(self._tx, call.buffer, state)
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
        """Returns where `tx` ignores a NaN in the gradient, or may replace it as `zero_nans` does.

        The gradient may be abstract. The result is empty if that cannot be traced, or if the
        gradient is concrete and finite.
        """
        given_grads = call.grads
        leaves = jax.tree.leaves(given_grads)
        is_eager = not any(is_traced(x) or isinstance(x, jax.ShapeDtypeStruct) for x in leaves)
        if is_eager and not is_traced(finite := trees.all_finite(leaves)) and finite:
            return GradientUse()  # It makes no difference, and a trace for each call is slow.
        keywords = self._keywords(call, state)

        def update(grads: Tree, state: Tree) -> tuple[Tree, Tree]:
            params = host_memory.on_device(parameters.select_updated(call.params, grads))
            state = host_memory.on_device(state)
            return self._update(trees.widen(grads), state, params, **keywords)

        try:
            traced = Traced.from_function(update, given_grads, state)
        except Exception:  # The real call raises it too, unless that runs eagerly.
            return GradientUse()
        keeps_structure = trees.same_structure(traced.result_types[1], state)
        return gradient_use(traced) if keeps_structure else GradientUse()

    def _keywords(self, call: Call, state: Tree) -> Keywords:
        """Returns the keywords for `tx.update`, with a `Handover` if a wrapper in it needs one.

        If a transformation is chained after `accumulate`, `weight` and `value` travel only inside
        the `Handover`. It raises `TypeError` if an `accumulate` needs one, and a wrapper around it
        would not forward that.
        """
        keywords = {name: x for name, x in call.extra_args.items() if name not in self._unwanted}
        inner = States(state)
        tells_window = call.is_microbatch is not True and bool(inner.accumulators)
        tells_scaler = call.dropped_microbatch is not False and bool(inner.scalers)
        if HANDOVER in self._unwanted:
            if tells_window:
                raise TypeError(
                    "A wrapper around `accumulate` takes only some keywords. Give its `update` "
                    "**extra_args, and forward them all."
                )
            return keywords
        hidden: Keywords = {}
        if order.has_transformation_after_window(state):
            hidden = {name: keywords.pop(name) for name in ("weight", "value") if name in keywords}
        if hidden or tells_window or tells_scaler:
            keywords[HANDOVER] = Handover(call.is_microbatch, call.dropped_microbatch, hidden)
        return keywords


def _check_paths(update: Callable[..., tuple[Tree, Tree]], call: Call, state: Tree) -> None:
    """Raises `ValueError` if a gradient reaches an update that it should not.

    That is one which bypasses `accumulate` or the scaler, or one for an 8-bit parameter. Both are
    fine if the parameter is frozen, and only a trace of `update(grads, state)` shows that.
    """
    params = dict(jax.tree.leaves_with_path(call.params))
    quantized_paths = {
        path for path, x in params.items() if trees.is_inexact(x) and trees.is_quantized(x)
    }
    if not (is_partial := order.covers_a_part(state)) and not quantized_paths:
        return

    def updates(grads: Tree, scaling_states: list[Any]) -> Tree:
        remaining = iter(scaling_states)
        return update(grads, map_outermost(lambda _: next(remaining), SCALING, state))[0]

    traced = Traced.from_function(updates, call.grads, States(state).scaling)
    for path, sources in jax.tree.leaves_with_path(traced.dependencies("grads", "ours")):
        if "grads" in sources and is_partial and "ours" not in sources:
            raise ValueError(f"params{jax.tree_util.keystr(path)}: {order.NOT_COVERED}")
        if "grads" in sources and path in quantized_paths:
            raise ValueError(
                f"params{jax.tree_util.keystr(path)} is {params[path].dtype}, in which nearly all "
                "updates round away. Train it in float32 or bfloat16, or freeze it."
            )


def initial_state(tx: optax.GradientTransformation, params: Tree) -> optax.OptState:
    """Returns `tx.init(params)` without weak types, after checking any weight schedule in `tx`."""
    state = tx.init(host_memory.on_device(params))
    schedule.check_factor_has_effect(tx, params, state)
    # A weakly typed leaf would come back strong, and cost a second trace.
    return jax.tree.map(
        lambda x: jnp.asarray(x, jnp.result_type(x)) if jax.typeof(x).weak_type else x,
        state,
    )
