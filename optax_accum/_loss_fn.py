"""The loss that a user gives to `make_step`: its several forms, and checks of what it returns."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from optax_accum import _axes, _checks, _trees
from optax_accum._trees import Tree

# (params, microbatch, index, model_state) -> (loss, (weight, aux, model_state))
Loss: TypeAlias = Callable[[Tree, Tree, jax.Array, Tree], tuple[jax.Array, tuple[Any, Tree, Tree]]]


def adapt(
    loss_fn: Callable[..., Any],
    has_aux: bool,
    key: jax.Array | None,
    axes: _axes.Axes,
    rebuild: Callable[[Tree], Tree],
) -> Loss:
    """Gives every form of the user's loss one signature."""
    if key is not None and not hasattr(key, "dtype"):
        raise TypeError(f"`key` is a {type(key).__name__}. Pass one key, and split it in loss_fn.")
    if key is not None and axes:
        key = jax.random.fold_in(key, _axes.position(axes)[0])

    def loss(params: Tree, microbatch: Tree, index: jax.Array, model_state: Tree) -> Any:
        stateful = model_state is not None
        keywords = {"model_state": model_state} if stateful else {}
        if key is not None:
            keywords["key"] = jax.random.fold_in(key, index)
        out = loss_fn(rebuild(params), microbatch, **keywords)

        names = ["loss", "weight"] + ["aux"] * has_aux + ["model_state"] * stateful
        fits = isinstance(out, tuple | list) and len(out) == len(names)
        if not fits or not _trees.is_inexact(out[0]):
            raise TypeError(f"With has_aux={has_aux}, loss_fn must return ({', '.join(names)}).")
        value = _checks.as_scalar("loss", out[0], "Reduce it over the microbatch.")
        _check_axes(value, params, axes)
        new_state = out[-1] if stateful else None
        _check_model_state(new_state, model_state)
        return value, (_checks.as_weight(out[1]), out[2] if has_aux else None, new_state)

    return loss


def check_keywords(loss_fn: Callable[..., Any], extra_args: dict[str, Any]) -> None:
    """Refuses keywords that the optimizer would swallow, though they were meant for the loss."""
    for name in extra_args:
        if name in ("weight", "value", "flush") or name in inspect.signature(loss_fn).parameters:
            raise TypeError(
                f"`step` does not take {name}=. It passes only key= and model_state= to loss_fn, "
                "which returns the loss and the weight. Bind anything else with functools.partial."
            )
    if extra_args and any(
        p.kind is p.VAR_KEYWORD for p in inspect.signature(loss_fn).parameters.values()
    ):
        warnings.warn(
            f"{', '.join(extra_args)} goes to the optimizer, and not to the **keywords of loss_fn. "
            "If it is meant for the loss, bind it with functools.partial.",
            stacklevel=3,
        )


def _check_axes(loss: jax.Array, params: Tree, axes: _axes.Axes) -> None:
    _axes.check_own_loss(loss, axes)
    unsummed = _axes.varying_axes(loss).difference(
        *map(_axes.varying_axes, jax.tree.leaves(params))
    )
    if unsummed:
        raise ValueError(
            f"The loss differs along {tuple(unsummed)}. Pass that as axis_name to `accumulate`."
        )


def _check_model_state(new: Tree, old: Tree) -> None:
    def describe(tree: Tree) -> dict[str, str]:
        return {
            jax.tree_util.keystr(path): f"{'float' if _trees.is_inexact(x) else 'int or key'}"
            f"{list(jnp.shape(x))}"
            for path, x in jax.tree.leaves_with_path(tree)
        }

    if problems := _trees.differences(describe(new), describe(old)):
        raise ValueError(f"loss_fn must return last a model_state like the one it got.{problems}")
