"""A Flax Linen `TrainState` for our transformations."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import optax
from flax.linen.fp8_ops import OVERWRITE_WITH_GRADIENT
from flax.training import train_state

from optax_accum import _accumulate, _apply, _counters, _nesting
from optax_accum._states import Outcome

__all__ = ["TrainState"]


class TrainState(train_state.TrainState):
    """Flax's `TrainState`, except that it forwards our keywords and `step` counts applied updates.

    `value_and_grad`, `scale_loss` and `metrics` take it in place of the optimizer state.

    Example:
        >>> import jax.numpy as jnp, optax, optax_accum as oa
        >>> from optax_accum.linen import TrainState
        >>> tx = oa.accumulate(optax.sgd(1.0), accumulation_steps=2)
        >>> state = TrainState.create(apply_fn=None, params={"w": jnp.zeros(())}, tx=tx)
        >>> state = state.apply_gradients(grads={"w": 1.0}, weight=1)
        >>> state = state.apply_gradients(grads={"w": 5.0}, weight=3)
        >>> print(state.step, state.params["w"])
        1 -4.0
    """

    @classmethod
    def create(
        cls, *, apply_fn: Any, params: Any, tx: optax.GradientTransformation, **kwargs: Any
    ) -> Self:
        """Creates the state. `step` is an array from the start, so a jitted step traces once."""
        state = super().create(apply_fn=apply_fn, params=params, tx=tx, **kwargs)
        return state.replace(step=_counters.zero())

    def apply_gradients(
        self,
        *,
        grads: Any,
        weight: jax.typing.ArrayLike | None = None,
        value: jax.typing.ArrayLike | None = None,
        flush: jax.typing.ArrayLike | None = None,
        **kwargs: Any,
    ) -> Self:
        """Passes one microbatch to the optimizer. As in Flax, other keywords replace fields."""
        given = {"weight": weight, "value": value, "flush": flush}
        given = {name: arg for name, arg in given.items() if arg is not None}
        params, opt_state = _apply.apply_gradients(
            self.tx, _trained(grads), self.opt_state, _trained(self.params), **given
        )
        return self._with(params, opt_state, grads, **kwargs)

    def flush(self) -> Self:
        """Closes a partial window without adding a microbatch, and applies its update."""
        params = _trained(self.params)
        updates, opt_state = _accumulate.flush(self.tx, self.opt_state, params)
        return self._with(optax.apply_updates(params, updates), opt_state, self.params)

    def _with(self, params: Any, opt_state: Any, overwritten: Any, /, **fields: Any) -> Self:
        if OVERWRITE_WITH_GRADIENT in overwritten:
            params = {
                "params": params,
                OVERWRITE_WITH_GRADIENT: overwritten[OVERWRITE_WITH_GRADIENT],
            }
        applied = _nesting.outcome_of(opt_state) == Outcome.APPLIED
        step = _counters.count(jnp.asarray(self.step), applied)
        return self.replace(step=step, params=params, opt_state=opt_state, **fields)


def _trained(tree: Any) -> Any:
    """Flax keeps FP8 scales beside the parameters, and overwrites them with their "gradients"."""
    return tree["params"] if OVERWRITE_WITH_GRADIENT in tree else tree
