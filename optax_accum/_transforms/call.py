"""`Call`: the arguments of one `update`, on their way through our wrappers to the optimizer."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from optax_accum._devices import collectives
from optax_accum._devices.array_types import Axes
from optax_accum._state.states import LastCall, Outcome
from optax_accum._util import arithmetic, checks
from optax_accum._util.trees import Tree

# The keywords of `update`. Those that we do not know belong to the user's optimizer.
Keywords: TypeAlias = dict[str, Any]
OUR_KEYWORDS = ("weight", "value", "flush")
HANDOVER = "optax_accum"


class Handover(NamedTuple):
    """The part of a `Call` that has to pass a foreign wrapper between two of ours.

    An example is `dynamic_loss_scale(chain(accumulate(adam), ema))`. Optax's `chain` knows no
    `Call`, but forwards keywords. So this travels as the keyword `HANDOVER`.

    Attributes:
        is_microbatch: As in `Call`.
        dropped_microbatch: As in `Call`.
        keywords: Keywords for our inner wrapper that the transformations beside it must not read.
    """

    is_microbatch: jax.Array | bool = True
    dropped_microbatch: jax.Array | bool = False
    keywords: Keywords | None = None


class Call(NamedTuple):
    """The arguments of `update` but for the state, and what outer wrappers tell inner ones.

    Attributes:
        buffer: The arrays that hold the gradient. Read the gradient itself as `grads`.
        params: The parameters, if they were given.
        extra_args: The keywords.
        applies: Whether the result is to be the new parameters, and not the updates.
        is_unscaled: Whether `accumulate` has removed the loss scale, so the scaler must not.
        is_microbatch: False if `accumulate` must not count this call, as for a bare flush.
        dropped_microbatch: Whether `drop_nonfinite` left a microbatch out of this mean, so the
            scaler must back off.
        to_gradient: If not `None`, the gradient is `to_gradient(buffer)`, and is computed wherever
            it is read, also inside a gate. That saves a float32 copy of the parameters if the
            gradient cannot overwrite its source, such as the mean of a bfloat16 sum.
    """

    buffer: Tree
    params: Tree
    extra_args: Keywords
    applies: bool = False
    is_unscaled: bool = False
    is_microbatch: jax.Array | bool = True
    dropped_microbatch: jax.Array | bool = False
    to_gradient: Callable[[Tree], Tree] | None = None

    @classmethod
    def from_arguments(
        cls, grads: Tree, params: Tree, keywords: Keywords, applies: bool = False
    ) -> Self:
        """Returns the call for the arguments of `update`.

        The keywords may hold a `Handover`: what an outer wrapper of ours sends past a wrapper that
        is not ours. That is unpacked into the call. A keyword that looks like a misspelling of one
        of ours raises.
        """
        keywords = dict(keywords)
        handover = keywords.pop(HANDOVER, Handover())
        checks.check_spelling(keywords, OUR_KEYWORDS)
        return cls(
            grads,
            params,
            keywords | (handover.keywords or {}),
            applies,
            is_microbatch=handover.is_microbatch,
            dropped_microbatch=handover.dropped_microbatch,
        )

    @property
    def grads(self) -> Tree:
        """The gradient."""
        return self.to_gradient(self.buffer) if self.to_gradient else self.buffer

    @property
    def is_lazy(self) -> bool:
        """Whether the gradient is computed from another array, which stays in memory beside it."""
        return self.to_gradient is not None

    def with_grads(self, grads: Tree) -> Self:
        """Returns the call with another gradient. `is_lazy` stays as it is."""
        return self._replace(buffer=grads, to_gradient=(lambda x: x) if self.is_lazy else None)

    def result(self, updates: Tree, outcome: jax.Array) -> Tree:
        """Returns the new parameters if the call `applies` its updates, and else the updates.

        FP8 state takes its next value from the gradient, if the `outcome` is `APPLIED`.
        """
        finish = arithmetic.apply_updates if self.applies else arithmetic.with_fp8_updates
        return finish(updates, self.grads, self.params, outcome == Outcome.APPLIED)

    def weight(self, dtype: DTypeLike) -> jax.Array:
        """Returns the keyword `weight` as a scalar: 1 if there is none, and 0 if it is invalid."""
        given = self.extra_args.get("weight")
        weight = checks.as_weight(1 if given is None else given).astype(dtype)
        return jnp.where(checks.is_valid_weight(weight) & (weight > 0), weight, 0)

    def as_record(self, outcome: jax.Array, dtype: DTypeLike, axes: Axes = ()) -> LastCall:
        """Returns the `outcome` with this call's loss and weight, summed over devices on `axes`."""
        weight, value = self.weight(dtype), self.extra_args.get("value")
        loss = 0 if value is None else checks.as_loss(value, dtype)
        local_sums = jnp.where(weight > 0, jnp.stack([loss * weight, weight]), 0)
        loss_sum, weight = collectives.psum(local_sums, axes)
        return LastCall(outcome, loss_sum, jnp.where(value is None, 0, weight), weight)

    def check_no_line_search(self) -> None:
        """Raises for the usual line-search call, whose `grad=` is the raw gradient over again."""
        pairs = zip(jax.tree.leaves(self.extra_args.get("grad")), jax.tree.leaves(self.grads))
        if any(a is b for a, b in pairs):
            raise ValueError(
                "`grad=` is one microbatch's raw gradient, but a line search needs the unscaled "
                "gradient and the `value_fn` of the whole batch. Pass those, or turn the search "
                "off, as in optax.lbfgs(learning_rate, linesearch=None)."
            )
