"""The loss that a user gives to `make_step`: its several forms, and checks of what it returns."""

import dataclasses
import inspect
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from optax_accum._core import checks, devices, trees
from optax_accum._core.devices import Axes
from optax_accum._core.trees import Tree

# (params, microbatch, ...) -> (loss, weight, ...)
LossFn: TypeAlias = Callable[..., tuple[Any, ...]]


class Output(NamedTuple):
    """What the loss gives on one microbatch. The last two are `None` unless they were asked for."""

    loss: jax.Array
    weight: jax.Array
    aux: Tree
    model_state: Tree


@dataclasses.dataclass(frozen=True)
class Objective:
    """The user's loss in one call of a step, behind one signature."""

    loss_fn: LossFn
    has_aux: bool
    axes: Axes
    key: jax.Array | None

    def __post_init__(self) -> None:
        if self.key is not None and not hasattr(self.key, "dtype"):
            raise TypeError(
                f"`key` is a {type(self.key).__name__}. Pass one key, and split it in loss_fn."
            )

    def microbatch(self, model: Tree, rows: Tree, index: jax.Array, model_state: Tree) -> Output:
        stateful = model_state is not None
        keywords = {"model_state": model_state} if stateful else {}
        if (key := self.key) is not None:
            key = jax.random.fold_in(key, devices.position(self.axes)[0]) if self.axes else key
            keywords["key"] = jax.random.fold_in(key, index)
        out = self.loss_fn(model, rows, **keywords)

        names = ["loss", "weight"] + ["aux"] * self.has_aux + ["model_state"] * stateful
        fits = isinstance(out, tuple | list) and len(out) == len(names)
        if not fits or not trees.is_inexact(out[0]):
            raise TypeError(
                f"With has_aux={self.has_aux}, loss_fn must return ({', '.join(names)})."
            )
        loss = checks.as_scalar("loss", out[0], "Reduce it over the microbatch.")
        _check_axes(loss, model, self.axes)
        new_state = out[-1] if stateful else None
        _check_model_state(new_state, model_state)
        return Output(loss, checks.as_weight(out[1]), out[2] if self.has_aux else None, new_state)


def check_keywords(loss_fn: LossFn, extra_args: dict[str, Any]) -> None:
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


def _check_axes(loss: jax.Array, params: Tree, axes: Axes) -> None:
    devices.check_own_loss(loss, axes)
    unsummed = devices.varying_axes(loss).difference(
        *map(devices.varying_axes, filter(trees.is_inexact, jax.tree.leaves(params)))
    )
    if unsummed:
        raise ValueError(
            f"The loss differs along {tuple(unsummed)}. Pass that as axis_name to `accumulate`."
        )


def _check_model_state(new: Tree, old: Tree) -> None:
    def describe(tree: Tree) -> dict[str, str]:
        return {
            jax.tree_util.keystr(path): f"{'float' if trees.is_inexact(x) else 'int or key'}"
            f"{list(jnp.shape(x))}"
            for path, x in jax.tree.leaves_with_path(tree)
        }

    if problems := trees.differences(describe(new), describe(old)):
        raise ValueError(f"loss_fn must return last a model_state like the one it got.{problems}")
