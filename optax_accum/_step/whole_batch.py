"""How a user describes a loss that needs all rows at once."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, NoReturn, TypeAlias

import jax

from optax_accum._util.trees import Tree

# (params, microbatch, ...) -> (loss, weight, ...)
LossFn: TypeAlias = Callable[..., Any]


@dataclasses.dataclass(frozen=True, eq=False)
class WholeBatch:
    """A loss of the whole batch, as `whole_batch` returns it. The fields are its arguments."""

    encode: LossFn
    loss: Callable[..., Any]
    reduction: Tree

    def call_loss(self, params: Tree, features: Tree, args: tuple[Tree, ...], batch: Tree) -> Tree:
        """Calls `loss`, with `batch=` if it has such a parameter that nothing else fills."""
        keywords = {"batch": batch} if self._wants_batch(len(args)) else {}
        try:
            return self.loss(params, features, *args, **keywords)
        except TypeError as error:
            error.add_note(
                "whole_batch calls loss(params, features, *args). It passes the batch only to a "
                "further parameter that is named `batch`."
            )
            raise

    def _wants_batch(self, arg_count: int) -> bool:
        """Whether `loss` has a parameter `batch` that is left over by so many further `args`."""
        try:
            signature = inspect.signature(self.loss)
            given = signature.bind_partial(*[None] * (2 + arg_count)).arguments
        except (TypeError, ValueError):  # It has no signature, or the call will say what is wrong.
            return False
        is_bound = "batch" in given or "batch" in getattr(self.loss, "keywords", ())
        return "batch" in signature.parameters and not is_bound

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        """Raises `TypeError`, since only a step can run this loss on the whole batch."""
        raise TypeError(
            "Called like this, a whole_batch loss would see one microbatch only. Pass it straight "
            "to make_step or make_eval_step, and pass its other arguments after the batch."
        )


def whole_batch(encode: LossFn, loss: Callable[..., Any], reduction: Tree = "concat") -> WholeBatch:
    """Makes a loss of the whole batch, to pass where `loss_fn` goes. Only the model is split.

    The update is that of `loss(params, encode(params, batch), batch=batch)`, with the activations
    of only one microbatch in memory. `encode` sees microbatches, which may be trimmed or packed.
    `loss` sees the features of all of them, in the rows and columns of your own padded batch.
    Packing closes the gaps in a row, and gives its padding the feature 0.

    The model runs forward and backward once if the gradient for a row's features depends on no
    features of another microbatch. That holds for any mean or sum over tokens or rows. The step
    verifies this on each call. Otherwise, or if `loss` multiplies matrices, the model first runs
    forward on every microbatch, with the same keys and model state. The update is exact either way.

    Args:
        encode: `encode(params, microbatch, *args)` returns the features, as an array or a dict. It
            takes keys and model state as a `loss_fn` does. A tuple is read as `(features, weight)`,
            which `aux` and the model state may follow. The weight is only what the metrics count.
            Without one, or with `None`, they count real positions with buckets, and rows without.
        loss: `loss(params, features, *args)` returns the loss of the whole batch, or a dict of
            terms to add up and report. If it has a parameter `batch`, it gets the batch of all
            devices there. With `has_aux`, it may return `(loss, aux)` if `encode` has no `aux`. It
            gets the parameters uncast, and the features in at least float32.
        reduction: How the features of all microbatches and devices are joined: `"concat"`, for one
            entry a row, in the order of the batch; `"sum"`; or a tree of these that is a prefix of
            the features.

    Example:
        >>> import jax, jax.numpy as jnp, optax, optax_accum as oa
        >>> variance = oa.whole_batch(lambda p, x: p * x, lambda p, y: jnp.var(y))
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
