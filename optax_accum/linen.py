"""A Flax Linen `TrainState` for our transformations."""

import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax
from flax.linen.fp8_ops import OVERWRITE_WITH_GRADIENT
from flax.training import train_state

from optax_accum import _accumulate, _counters, _nesting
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
        """Passes one microbatch to `tx.update`. As in Flax, other keywords replace fields."""
        given = {"weight": weight, "value": value, "flush": flush}
        update = functools.partial(
            optax.with_extra_args_support(self.tx).update,
            **{name: arg for name, arg in given.items() if arg is not None},
        )
        return self._apply(update, grads, **kwargs)

    def flush(self) -> Self:
        """Closes a partial window without adding a microbatch, and applies its update."""
        # Flax overwrites fp8 scales with their "gradients", so these leave them as they are.
        grads = self.params if OVERWRITE_WITH_GRADIENT in self.params else {}
        return self._apply(lambda _, *args: _accumulate.flush(self.tx, *args), grads)

    def _apply(self, update: Callable[..., Any], grads: Any, **fields: Any) -> Self:
        bound = self.replace(tx=optax.GradientTransformation(self.tx.init, update))
        state = train_state.TrainState.apply_gradients(bound, grads=grads, **fields)
        applied = _nesting.outcome_of(state.opt_state) == Outcome.APPLIED
        return state.replace(tx=self.tx, step=_counters.count(jnp.asarray(self.step), applied))
