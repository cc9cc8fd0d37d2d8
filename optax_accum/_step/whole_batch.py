"""How a user describes a loss that needs all rows at once."""

import dataclasses
from collections.abc import Callable
from typing import Any, NoReturn, TypeAlias

import jax

from optax_accum._core.trees import Tree

# (params, microbatch, ...) -> (loss, weight, ...)
LossFn: TypeAlias = Callable[..., tuple[Any, ...]]


@dataclasses.dataclass(frozen=True, eq=False)
class WholeBatch:
    """What `whole_batch` returns."""

    encode: LossFn
    loss: Callable[..., Any]
    reduction: Tree

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(
            "Called like this, a whole_batch loss would see one microbatch only. Pass it straight "
            "to make_step or make_eval_step, and pass its other arguments after the batch."
        )


def whole_batch(encode: LossFn, loss: Callable[..., Any], reduction: Tree = "concat") -> WholeBatch:
    """Makes a loss that compares rows with each other, to pass where `loss_fn` goes.

    The update is that of `loss(params, encode(params, batch)[0])`, with the activations of only one
    microbatch in memory. The step encodes every microbatch, differentiates `loss` at the joined
    features, and then runs each microbatch again to send its part of that gradient back. Both runs
    get the same key and model state.

    Args:
        encode: `encode(params, microbatch, *args)` returns `(features, weight)`. It takes keys and
            model state, and may return `aux`, as a `loss_fn` does. The weight is what the metrics
            count. It does not scale the loss, whatever the `reduction` of `accumulate` is.
        loss: `loss(params, features, *args)` returns the loss of the whole batch, or a dict of
            terms to add up and report. With `has_aux`, it may return `(loss, aux)` if `encode` has
            no `aux`. It gets the parameters uncast, and the features in at least float32.
        reduction: How the features of all microbatches and devices are joined: `"concat"`, for one
            entry a row, in the order of the batch; `"sum"`; or a tree of these that is a prefix of
            the features.

    Example:
        >>> import jax, jax.numpy as jnp, optax, optax_accum as oa
        >>> variance = oa.whole_batch(lambda p, x: (p * x, len(x)), lambda p, y: jnp.var(y))
        >>> tx, params = oa.accumulate(optax.sgd(0.25), accumulation_steps=2), jnp.ones(())
        >>> step = jax.jit(oa.make_step(variance, tx))
        >>> params, state, m = step(params, tx.init(params), jnp.array([1.0, 3.0]))
        >>> print(params, m.loss)
        0.5 1.0
    """
    if not (callable(encode) and callable(loss)):
        raise TypeError("whole_batch(encode, loss) takes two functions.")
    kinds = jax.tree.leaves(reduction)
    if not kinds or any(kind not in ("concat", "sum") for kind in kinds):
        raise ValueError(
            f"reduction={reduction!r} is unknown. Use 'concat', 'sum' or a tree of these. For a "
            "mean, sum the values and their count, and divide in `loss`."
        )
    return WholeBatch(encode, loss, reduction)
