"""What all wrappers do alike with the transformation that they wrap."""

import inspect
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optax_accum import _axes, _checks, _nesting, _trees
from optax_accum._gate import run_update
from optax_accum._states import AccumulateState, LastCall, LossScaleState
from optax_accum._trees import Tree

# Private keywords of `update`. To `accumulate`: false if the call brings only a flush.
PRESENT = "_microbatch_present"
# From `accumulate` to its scaler: whether the window, which comes unscaled, lost a microbatch.
DROPPED = "_window_dropped_overflow"


class Inner:
    """The transformation inside a wrapper. It takes our keywords, whatever it knows of them."""

    def __init__(self, inner: Any) -> None:
        if not (hasattr(inner, "init") and hasattr(inner, "update")):
            raise TypeError(
                f"inner={inner!r} is not a gradient transformation. "
                "Pass the optimizer first, such as optax.adamw(3e-4)."
            )
        self._tx = optax.with_extra_args_support(inner)
        accepted = inspect.signature(self._tx.update).parameters
        takes_any = any(p.kind is p.VAR_KEYWORD for p in accepted.values())
        # SAM, for one, raises on a keyword that it does not know.
        self._unwanted = set() if takes_any else {"value", "weight", "flush"} - set(accepted)

    def init(self, params: Tree) -> optax.OptState:
        # A weakly typed leaf would come back strong, and cost a second trace.
        return jax.tree.map(
            lambda x: jnp.asarray(x, jnp.result_type(x)) if jax.typeof(x).weak_type else x,
            self._tx.init(params),
        )

    def run(
        self, grads: Tree, state: Tree, params: Tree, extra_args: dict[str, Any], apply: bool
    ) -> tuple[Tree, Tree]:
        """Returns the updates, or with `apply` the new parameters, and the new state."""
        extra_args = {name: x for name, x in extra_args.items() if name not in self._unwanted}
        params = _trees.with_updates(params, grads)
        return run_update(self._tx.update, grads, state, params, extra_args, apply)


def check_state(name: str, state: Any, kind: type) -> None:
    if not isinstance(state, kind):
        raise TypeError(
            f"`{name}` got a {type(state).__name__} for its state. Pass the state that this very "
            "transformation's `init` made, and call `init` again after adding a wrapper."
        )


def as_loss(value: Any, dtype: Any) -> jax.Array:
    return _checks.as_scalar("value", value, "Pass the unscaled loss.").astype(dtype)


def describe_call(
    outcome: jax.Array, extra_args: dict[str, Any], dtype: Any, axes: _axes.Axes = ()
) -> LastCall:
    """The `LastCall` of a wrapper that sees one gradient at a time."""
    weight, value = extra_args.get("weight"), extra_args.get("value")
    weight = jnp.ones((), dtype) if weight is None else _checks.as_weight(weight).astype(dtype)
    counts = _checks.is_valid_weight(weight) & (weight > 0)
    loss = 0 if value is None else as_loss(value, dtype)
    loss_sum, weight = _axes.total(jnp.where(counts, jnp.stack([loss * weight, weight]), 0), axes)
    return LastCall(outcome, loss_sum, jnp.where(value is None, 0, weight), weight)


def check_sees_real_gradients(name: str, inner_state: optax.OptState) -> None:
    if _nesting.outermost(inner_state, (AccumulateState, LossScaleState)):
        raise ValueError(
            f"`{name}` around `accumulate` or `dynamic_loss_scale` would see partial or scaled "
            f"gradients. Nest them as accumulate(dynamic_loss_scale({name}(optimizer)))."
        )


def check_no_line_search(grads: Tree, extra_args: dict[str, Any]) -> None:
    """Refuses the usual line-search call, whose `grad=` is the raw gradient over again."""
    if any(a is b for a, b in zip(jax.tree.leaves(extra_args.get("grad")), jax.tree.leaves(grads))):
        raise ValueError(
            "`grad=` is one microbatch's raw gradient, but a line search needs the unscaled "
            "gradient and the `value_fn` of the whole batch. Pass those, or turn the search off, "
            "as in optax.lbfgs(learning_rate, linesearch=None)."
        )
