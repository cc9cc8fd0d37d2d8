"""The loss that a user gives to `make_step`: its several forms, and checks of what it returns."""

import dataclasses
import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from optax_accum._core import boxes, checks, devices, trees
from optax_accum._core.devices import Axes
from optax_accum._core.trees import Tree
from optax_accum._step.reductions import kinds_of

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
    args: tuple[Tree, ...]
    key: jax.Array | None
    aux_reduction: Tree

    def __post_init__(self) -> None:
        if self.key is not None and not hasattr(self.key, "dtype"):
            raise TypeError(
                f"`key` is a {type(self.key).__name__}. Pass one key, and split it in loss_fn."
            )

    def microbatch(self, model: Tree, rows: Tree, index: jax.Array, model_state: Tree) -> Output:
        def call(rows: Tree) -> tuple[Any, ...]:
            # A copy of the tree, because Equinox's State can be used only once.
            keywords = {"model_state": jax.tree.map(lambda x: x, model_state)} if stateful else {}
            if (key := self.key) is not None:
                key = jax.random.fold_in(key, devices.position(self.axes)[0]) if self.axes else key
                keywords["key"] = jax.random.fold_in(key, index)
            with boxes.lent((model, *self.args)) as (own, *args):
                return self.loss_fn(own, rows, *args, **keywords)

        stateful = model_state is not None
        out = call(rows)
        check_results(out, self.has_aux, stateful)
        loss = checks.as_scalar("loss", out[0], "Reduce it over the microbatch.")
        devices.check_own_loss(loss, self.axes)
        aux, new_state = out[2] if self.has_aux else None, out[-1] if stateful else None
        _check_model_state(new_state, model_state)
        _warn_of_mixed_rows(aux, self.aux_reduction, rows, lambda rows: call(rows)[2])
        return Output(loss, checks.as_weight(out[1]), aux, new_state)


def check_results(out: object, has_aux: bool, stateful: bool) -> None:
    names = ["loss", "weight"] + ["aux"] * has_aux + ["model_state"] * stateful
    if not (isinstance(out, tuple | list) and len(out) == len(names) and trees.is_inexact(out[0])):
        raise TypeError(f"With has_aux={has_aux}, loss_fn must return ({', '.join(names)}).")


def _warn_of_mixed_rows(
    aux: Tree, reductions: Tree, rows: Tree, aux_of: Callable[[Tree], Tree]
) -> None:
    """Warns if a per-row value would be reduced with those of unrelated rows."""
    count, leaves = len(jax.tree.leaves(rows)[0]), jax.tree.leaves_with_path(aux)
    suspects = [
        index
        for index, ((_, leaf), kind) in enumerate(zip(leaves, kinds_of(reductions, aux)))
        if kind != "concat" and jnp.shape(leaf)[:1] == (count,)
    ]
    if not suspects:
        return
    # The size may be a coincidence, so see whether it follows the rows.
    try:
        larger = jax.eval_shape(
            lambda: jax.tree.leaves(aux_of(jax.tree.map(lambda x: jnp.concatenate([x, x]), rows)))
        )
    except Exception:  # A loss may take one size only, and then we cannot tell.
        return
    for index in suspects:
        if larger[index].shape[:1] == (2 * count,):
            warnings.warn(
                f"aux{jax.tree_util.keystr(leaves[index][0])} has one entry for each row, so its "
                "reduction mixes unrelated rows. Pass aux_reduction='concat' to keep each row's "
                "value, or reduce it over the rows in loss_fn.",
                stacklevel=2,
            )


def check_keywords(loss_fn: LossFn, extra_args: Mapping[str, object]) -> None:
    """Refuses keywords that the optimizer would swallow, though they were meant for the loss."""
    for name in extra_args:
        if name in ("weight", "value", "flush") or name in inspect.signature(loss_fn).parameters:
            raise TypeError(
                f"`step` does not take {name}=. It passes only key= and model_state= to loss_fn, "
                "which returns the loss and the weight. Pass anything else after the batch."
            )
    if extra_args and any(
        p.kind is p.VAR_KEYWORD for p in inspect.signature(loss_fn).parameters.values()
    ):
        warnings.warn(
            f"{', '.join(extra_args)} goes to the optimizer, and not to the **keywords of loss_fn. "
            "If it is meant for the loss, pass it by position, after the batch.",
            stacklevel=3,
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
