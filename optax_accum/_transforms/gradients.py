"""Taking gradients at the scale and in the dtype that a state asks for."""

import warnings
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike, DTypeLike

from optax_accum._devices import array_types, collectives
from optax_accum._devices.array_types import match_type
from optax_accum._jaxpr.backward import Backward
from optax_accum._jaxpr.conditional import run_if
from optax_accum._jaxpr.empty_losses import backward_without
from optax_accum._state import order, reader
from optax_accum._state.reader import States, only
from optax_accum._state.states import LossScaleState
from optax_accum._transforms.summing import split_factor
from optax_accum._util import arithmetic, boxes, checks, parameters, trees
from optax_accum._util.parameters import FloatPartition
from optax_accum._util.trees import Tree

# A tree of booleans, a prefix of one, or a function of the parameters that returns one.
Mask: TypeAlias = Tree | Callable[[Tree], Tree]


NO_GRADIENT = (
    "The loss does not depend on the parameters, so its gradient is zero. Return the loss first "
    "and its weight second, and compute it from the parameters that the function is given. "
    "optax_accum.check_loss tries a loss before you train with it."
)


def scale_loss(loss: ArrayLike, state: optax.OptState) -> jax.Array:
    """Multiplies a loss by the scale that `state` will remove from its gradients.

    Use it inside the function given to `nnx.grad`, `eqx.filter_grad` and the like. Without a
    scaler it applies the fixed scale of `accumulate`, and without either it applies none.

    Args:
        loss: The loss, in float32.
        state: The optimizer state, or any tree that holds it.

    Example:
        >>> import jax.numpy as jnp, optax, optax_accum as oa
        >>> state = oa.dynamic_loss_scale(optax.sgd(0.1)).init(jnp.zeros(3))
        >>> print(oa.scale_loss(0.5, state))
        32768.0
    """
    scale = _current_scale(boxes.unbox(state))
    if not isinstance(loss, jax.Array | np.ndarray | np.number | int | float):
        raise TypeError(
            f"Expected scale_loss(loss, state), but the loss is a {type(loss).__name__}."
        )
    return multiply_loss(jnp.asarray(loss), scale)


def multiply_loss(loss: jax.Array, scale: jax.Array) -> jax.Array:
    """Returns `loss * scale` in at least the dtype of `scale`, and warns of a float16 loss."""
    warn_of_float16(loss)
    loss = trees.widen(loss, scale.dtype)
    return loss * scale.astype(loss.dtype)


def warn_of_float16(loss: jax.Array) -> None:
    """Warns if `loss` is float16, since its gradient then overflows at the usual scales."""
    if loss.dtype == jnp.float16:
        warnings.warn(
            "The loss is float16, so its gradient overflows at any scale from 65536 up. Cast the "
            "logits to float32 before the mean; casting the loss afterwards does not help.",
            stacklevel=4,
        )


def value_and_grad(
    fun: Callable[..., Any],
    state: optax.OptState,
    *,
    has_aux: bool = False,
    keep_float32: Mask = False,
    weight: ArrayLike | Callable[[Any], ArrayLike] | None = None,
    reduction: Literal["mean", "sum"] | None = None,
) -> Callable[..., tuple[Any, Tree]]:
    """Like `jax.value_and_grad`, but returns the unscaled loss and the scaled gradients.

    With a scaler in `state`, `fun` gets its floating parameters in the scaler's `compute_dtype`.
    With `axis_name` on `accumulate`, the gradients are each device's own, also under `shard_map`.
    Leaves that are not floating arrays, such as Equinox's functions, get a gradient of `None`.
    The function that it returns gives a warning if the loss does not depend on the parameters.

    Args:
        fun: `fun(params, *args, **kwargs)` returns a float32 loss, or `(loss, aux)`.
        state: The optimizer state, or any tree that holds it.
        has_aux: Whether `fun` returns `(loss, aux)`.
        keep_float32: True for parameters that are not to be cast: a tree of booleans, a prefix of
            one, or a function of the parameters that returns one.
        weight: Needed only if the model has a collective over the `axis_name` of `accumulate`:
            this device's weight, or a function that picks it from `aux`. The call of `update`
            stays as it is.
        reduction: Needed with `weight`: the `reduction` of `accumulate`, which is not in the state.

    Example:
        >>> import jax.numpy as jnp, optax, optax_accum as oa
        >>> tx = oa.dynamic_loss_scale(optax.sgd(0.1), oa.LossScaleConfig(init_scale=8.0))
        >>> params = jnp.array(3.0)
        >>> square = lambda p: p.astype(jnp.float32) ** 2
        >>> print(*oa.value_and_grad(square, tx.init(params))(params))
        9.0 48.0
    """
    if weight is not None and reduction not in ("mean", "sum"):
        raise ValueError("With weight=, also pass the reduction of `accumulate`: 'mean' or 'sum'.")
    state = boxes.unbox(state)
    axes = States(state).axes

    def wrapped(params: Tree, *args: Any, **kwargs: Any) -> tuple[Any, Tree]:
        parts = FloatPartition.split(params)
        floats = parts.floats

        def scaled(floats: Tree) -> tuple[jax.Array, Tree]:
            cast = cast_floats(floats, compute_dtype_of(state), keep_float32)
            out = fun(parts.merge(cast), *args, **kwargs)
            if has_aux != (isinstance(out, tuple | list) and len(out) == 2):
                expected = "a pair (loss, aux)" if has_aux else "the loss alone"
                raise TypeError(
                    f"With has_aux={has_aux}, the function must return {expected}. "
                    f"Change it, or pass has_aux={not has_aux}."
                )
            if isinstance(out[0] if has_aux else out, dict):
                raise TypeError(
                    "The loss is a dict. Only make_step takes terms, since it has to count them "
                    "over the whole window first."
                )
            loss = scale_loss(out[0] if has_aux else out, state)
            array_types.check_loss_is_local(loss, axes)
            return loss, out

        loss, pullback, out = jax.vjp(scaled, array_types.mark_varying(floats, axes), has_aux=True)
        checks.as_scalar("loss", loss, "Reduce it over the microbatch.")
        backward = Backward.from_vjp(pullback, loss)
        if jax.tree.leaves(floats) and backward.is_zero:
            warnings.warn(NO_GRADIENT, stacklevel=2)
        crosses = backward.crosses(axes)
        if crosses and weight is not None:
            _check_whole(floats, state, axes)
            local_weight = weight(out[1] if has_aux else out) if callable(weight) else weight
            local_weight = checks.as_weight(local_weight)
            factor = local_weight if reduction == "mean" else local_weight > 0
            return out, _weighable_gradient(backward, loss, factor, axes)
        if crosses:
            raise ValueError(
                f"The model has a collective over {axes}, so each device's weight has to enter "
                "before the backward pass. Pass it to `value_and_grad`, as in "
                "weight=lambda aux: aux, with its reduction=. Or use make_step."
            )
        return out, backward(jnp.ones_like(loss))

    return wrapped


def _weighable_gradient(
    backward: Backward, loss: jax.Array, factor: jax.Array, axes: array_types.Axes
) -> Tree:
    """Returns this device's gradient from a backward pass that crosses devices.

    The gradients have an exact sum once `accumulate` multiplies each by its device's `factor`. For
    that, each loss enters the pass with its factor's share of the largest factor, and the result is
    divided by that share. A device of weight 0 would lose its part, so if there is one, the
    gradients are first all-reduced and shared among the others.
    """
    share, _ = split_factor(factor.astype(loss.dtype), axes)
    share = array_types.mark_varying(share, axes)
    grads = trees.widen(backward_without(share == 0, backward, match_type(share, loss), axes))
    all_shares = collectives.psum(share, axes)

    def pool(grads: Tree) -> Tree:
        """Gives each device its share of the total, since one of weight 0 would lose its part."""
        pooled = arithmetic.multiply(
            collectives.all_reduce_gradients(grads, axes), share / all_shares
        )
        return jax.tree.map(match_type, pooled, grads)

    _, grads = run_if(collectives.any_device(share == 0, axes) & (all_shares > 0), pool, grads)
    return arithmetic.multiply(grads, 1 / jnp.where(share > 0, share, 1))


def _check_whole(floats: Tree, state: optax.OptState, axes: array_types.Axes) -> None:
    """Raises `ValueError` if the devices along `axes` hold shards of the parameters `floats`."""
    scalar = States(state).accumulators[0].window.total_weight
    if any(array_types.split_axes(floats, scalar, axes)):
        raise ValueError(
            f"Some parameters are split over {axes}, and `update` would add up the gradients of "
            "different shards. Use make_step, or split them along an axis that is left to jit."
        )


def compute_dtype_of(state: optax.OptState, dtype: DTypeLike | None = None) -> DTypeLike | None:
    """Returns the `compute_dtype` of the scaler in `state`, or without a scaler `dtype`.

    It raises `ValueError` if both are given and differ.
    """
    if not (scaler := only(States(state).scalers, "dynamic_loss_scale")):
        return dtype
    if dtype is not None and dtype != scaler.compute_dtype.dtype:
        raise ValueError(
            f"compute_dtype={dtype}, but `dynamic_loss_scale` has {scaler.compute_dtype.dtype}. "
            "Pass the dtype to the scaler alone, or for bfloat16 leave the scaler out."
        )
    return scaler.compute_dtype.dtype


def cast_parameters(params: Tree, dtype: DTypeLike | None, keep_float32: Mask) -> Tree:
    """Returns the model `params` cast to `dtype` as in training, or as it is for `None`.

    Of an NNX module, only the float32 parameters are cast.
    """
    if dtype is None:
        return params
    return parameters.merge(params, cast_floats(parameters.castable(params), dtype, keep_float32))


def cast_floats(floats: Tree, dtype: DTypeLike | None, keep_float32: Mask) -> Tree:
    """Casts the real leaves to `dtype` unless it is `None`, or `keep_float32` selects them.

    FP8 state is not cast. It raises `ValueError` unless `keep_float32` gives booleans.
    """
    if dtype is None:
        return floats
    flags = boxes.per_leaf_values("keep_float32", keep_float32, floats)
    if not all(isinstance(flag, bool | np.bool_) for flag in flags):
        raise ValueError("`keep_float32` must hold booleans: True for each part that is not cast.")
    return arithmetic.map_by_kind(
        floats,
        trees.unflatten_like(floats, flags),
        trained=lambda x, keep: x if keep or jnp.iscomplexobj(x) else jnp.asarray(x).astype(dtype),
    )


def _current_scale(state: optax.OptState) -> jax.Array:
    """Returns the loss scale that the wrappers in `state` will remove, or 1 without any.

    It raises if `state` is no state, if its wrappers are in a wrong order, or if they disagree on
    the scale.
    """
    if state is None or isinstance(state, optax.GradientTransformation):
        raise TypeError(
            f"The scale is in the state from `tx.init`, but got {type(state).__name__}."
        )
    order.check_order(state)
    nodes = States(reader.records_on_device(state)).scaling
    if not nodes:
        return jnp.ones((), jnp.float32)
    if len(nodes) > 1 and States(nodes).scalers:
        raise ValueError(
            "A loss has one scale, but here `dynamic_loss_scale` stands beside another scaler or "
            "accumulator. Nest them as accumulate(dynamic_loss_scale(chain_or_partition))."
        )
    first = nodes[0]
    if isinstance(first, LossScaleState):
        inner_scale = _current_scale([first.inner_state])
        return first.current_scale * inner_scale.astype(first.current_scale.dtype)
    scale = first.window.loss_scale
    for other in States(nodes[1:]).accumulators:
        agree = other.window.loss_scale == scale
        if not checks.is_traced(agree) and not agree:
            raise ValueError("A loss has one scale. Give every `accumulate` the same loss_scale.")
        scale = jnp.where(agree, scale, jnp.nan)
    return scale
