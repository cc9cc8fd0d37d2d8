"""The fused step, and a flush, for a Flax NNX module and its `nnx.Optimizer`."""

from typing import Any, Protocol

import jax
import optax
from flax import nnx
from jax.typing import DTypeLike

from optax_accum._batching.buckets import Buckets
from optax_accum._jaxpr.dropped import raise_if_dropped
from optax_accum._state.metrics import Metrics, metrics
from optax_accum._state.states import Outcome
from optax_accum._step import train
from optax_accum._step.loss_checks import adapt_loss, check_keywords
from optax_accum._step.modules import ModuleParts, functional
from optax_accum._step.options import Options
from optax_accum._step.whole_batch import LossFn
from optax_accum._transforms import accumulation
from optax_accum._transforms.gradients import Mask
from optax_accum._util import boxes
from optax_accum._util.trees import Tree

__all__ = ["flush", "make_step"]

_LOST = (
    "This changes the model and the optimizer in place, but those changes are thrown away, so "
    "nothing would be trained. Use nnx.jit, and not jax.jit. Or return both objects from the "
    "function that you compile."
)


class _Step(Protocol):
    """The type of the function that `make_step` returns."""

    def __call__(
        self,
        model: nnx.Module,
        optimizer: nnx.Optimizer,
        batch: Tree,
        *args: Tree,
        key: jax.Array | None = None,
        **extra_args: Any,
    ) -> Metrics:
        """Makes one update on `batch`, and returns its metrics.

        `model` and `optimizer` are changed in place. `args` and `key` go to the loss, and
        `extra_args` to the optimizer.
        """


def make_step(
    loss_fn: LossFn,
    *,
    microbatch_size: int | None = None,
    buckets: Buckets | None = None,
    has_aux: bool = False,
    aux_reduction: Tree = None,
    keep_float32: Mask = False,
    max_replays: int = 0,
    compute_dtype: DTypeLike | None = None,
    data_axis: str | tuple[str, ...] | None = None,
) -> _Step:
    """Makes `step(model, optimizer, batch, *args) -> metrics`, for you to pass to `nnx.jit`.

    This is `optax_accum.make_step` for a module, and it changes both objects in place.

    - What the optimizer's `wrt` selects is trained. Any other `nnx.Param` is frozen: it gets no
      gradient, cast or buffer. Donate the model, or `nnx.jit` returns a copy of it.
    - Random streams draw anew for each microbatch, device and step.
    - Any other variable that the loss changes, such as BatchNorm's statistics, goes on from one
      microbatch to the next. Padding and a skipped window leave it as it was.
    - A layer that assigns to its own parameters, as `nnx.SpectralNorm` does, does so once a step.
    - `optimizer.step` counts the applied updates.
    - `key=` reaches the loss as it does there, and other keywords go to the optimizer.

    Args:
        loss_fn: `loss_fn(model, microbatch, *args)` returns `(loss, weight)`, or
            `(loss, weight, aux)`. It may have terms, or be a `whole_batch` of two such functions.
        microbatch_size: As in `optax_accum.make_step`.
        buckets: As in `optax_accum.make_step`.
        has_aux: As in `optax_accum.make_step`.
        aux_reduction: As in `optax_accum.make_step`.
        keep_float32: As in `optax_accum.make_step`, for `nnx.state(model, optimizer.wrt)`.
        max_replays: As in `optax_accum.make_step`.
        compute_dtype: As in `optax_accum.make_step`. Only what is trained is cast.
        data_axis: As in `optax_accum.make_step`.

    Example:
        >>> import jax.numpy as jnp, optax, optax_accum as oa, optax_accum.nnx
        >>> from flax import nnx
        >>> model = nnx.Dict(w=nnx.Param(jnp.zeros(())))
        >>> optimizer = nnx.Optimizer(model, optax.sgd(1.0), wrt=nnx.Param)
        >>> loss_fn = lambda model, x: (jnp.mean(model.w * x), len(x))
        >>> step = nnx.jit(oa.nnx.make_step(loss_fn, microbatch_size=2))
        >>> m = step(model, optimizer, jnp.array([1.0, 2.0, 6.0]))
        >>> print(model.w[...], optimizer.step[...], m.weight)
        -3.0 1 3.0
    """
    options = Options.from_arguments(locals())
    loss_fn = adapt_loss(loss_fn, options)

    def step(
        model: nnx.Module,
        optimizer: nnx.Optimizer,
        batch: Tree,
        *args: Tree,
        **extra_args: Any,
    ) -> Metrics:
        key = extra_args.pop("key", None)  # `nnx.scan` cannot wrap a keyword-only default.
        _check_optimizer(optimizer)
        check_keywords(loss_fn, extra_args)
        parts = ModuleParts(model, optimizer.wrt)
        params, state, m, others = train.train(
            functional(loss_fn, parts, has_aux, keyed=key is not None),
            optimizer.tx,
            train.options_for(optimizer.tx, options),
            parts.arguments(batch, args, key, extra_args.get("model_state")),
            boxes.unbox(optimizer.opt_state),
            extra_args,
        )
        params, m = raise_if_dropped(params, m, _LOST)
        parts.write_back(params, others)
        return _advance(optimizer, state, m)

    return step


def flush(model: nnx.Module, optimizer: nnx.Optimizer, **extra_args: Any) -> Metrics:
    """Closes the window that `optimizer.update` left open, and applies its update to `model`.

    Args:
        model: The module.
        optimizer: Its optimizer, whose transformation is or contains `accumulate`.
        **extra_args: Passed on to the inner optimizer.

    Example:
        >>> import jax.numpy as jnp, optax, optax_accum as oa, optax_accum.nnx
        >>> from flax import nnx
        >>> model = nnx.Dict(w=nnx.Param(jnp.zeros(())))
        >>> optimizer = nnx.Optimizer(model, oa.accumulate(optax.sgd(1.0), 4), wrt=nnx.Param)
        >>> _ = optimizer.update(model, nnx.grad(lambda model: 3 * model.w)(model), weight=7)
        >>> print(oa.nnx.flush(model, optimizer).weight, model.w[...])
        7.0 -3.0
    """
    _check_optimizer(optimizer)
    params = boxes.unbox(nnx.state(model, optimizer.wrt))
    updates, state = accumulation.flush(
        optimizer.tx, boxes.unbox(optimizer.opt_state), params, **extra_args
    )
    params, m = raise_if_dropped(optax.apply_updates(params, updates), metrics(state), _LOST)
    nnx.update(model, params)
    return _advance(optimizer, state, m)


def _check_optimizer(optimizer: object) -> None:
    """Raises `TypeError` unless `optimizer` is an `nnx.Optimizer`."""
    if not isinstance(optimizer, nnx.Optimizer):
        raise TypeError(
            f"Expected the model and then an nnx.Optimizer, but got a {type(optimizer).__name__}. "
            "Pass nnx.Optimizer(model, tx, wrt=nnx.Param)."
        )


def _advance(optimizer: nnx.Optimizer, state: optax.OptState, m: Metrics) -> Metrics:
    """Writes `state` into `optimizer`, counts the update if it was applied, and returns `m`."""
    nnx.update(optimizer.opt_state, nnx.state(state))
    optimizer.step[...] += (m.outcome == Outcome.APPLIED).astype(optimizer.step.dtype)
    return m
