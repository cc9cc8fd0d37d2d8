"""Checking what the user's function returns, and giving it one form."""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optax_accum._batching.plan import Tagged, map_tagged
from optax_accum._devices import array_types
from optax_accum._state.metrics import Term
from optax_accum._step import reductions
from optax_accum._step.options import Options
from optax_accum._step.whole_batch import LossFn, WholeBatch
from optax_accum._util import boxes, checks, trees
from optax_accum._util.trees import Tree


class Output(NamedTuple):
    """What the user's function gives on one microbatch, or on all of them.

    Attributes:
        value: What is differentiated: the loss, a dict of losses, or tagged features.
        weight: The microbatch's weight. In a trace it is `None` if the function returns none.
        aux: The tagged auxiliary values, if any.
        model_state: The leaves of the model's new state, by their numbers.
        terms: Each term's mean loss and weight, if the loss has terms.
        counts: Their weights in the order of their names, as integers if they all are.
        assigned: The new value of each trained `nnx.Param` that the loss may have changed, by its
            number among the parameters.
    """

    value: Tree
    weight: Any
    aux: Tree = None
    model_state: Tree = None
    terms: dict[str, Term] | None = None
    counts: jax.Array | None = None
    assigned: Tree = None

    @property
    def exact_weight(self) -> jax.Array:
        """The weight without rounding: a scalar, or a vector with that of each term."""
        return self.weight if self.counts is None else self.counts

    @property
    def is_valid(self) -> jax.Array:
        """Whether every weight is finite and not negative."""
        return checks.is_valid_weight(self.exact_weight).all()


def read(results: Tree, loss_fn: LossFn, options: Options, model_state: Tree) -> Output:
    """Checks the `results` of one call of the user's function, and returns them as an `Output`.

    `model_state` is the state that the function was given, or `None`.
    """
    if options.has_only_values:
        values = reductions.tag("The result", results, itertools.repeat("concat"))
        return Output(jnp.zeros(()), None, values, {})
    stateful = model_state is not None
    results = checked_results(results, loss_fn, options.has_aux, stateful)
    new_state = results[-1] if stateful else None
    _check_model_state(new_state, model_state)
    value, weight = results[:2]
    if isinstance(loss_fn, WholeBatch):
        out = _features(value, weight, loss_fn.reduction, options)
    elif isinstance(value, Mapping) or isinstance(weight, Mapping):
        out = _terms(value, weight, options)
    else:
        loss = checks.as_scalar("loss", value, "Reduce it over the microbatch.")
        array_types.check_loss_is_local(loss, options.user_axes)
        out = Output(loss, checks.as_weight(weight))
    aux = results[2] if len(results) > 2 + stateful else None
    return out._replace(
        aux=None if aux is None else reductions.tag_aux(aux, options.aux_reduction),
        model_state=dict(enumerate(jax.tree.leaves(new_state))),
    )


def checked_results(results: Tree, loss_fn: LossFn, has_aux: bool, stateful: bool) -> Tree:
    """Returns the function's `results` as a tuple, or raises if it has the wrong length.

    Features that come without a weight get `None` for it. `stateful` says whether a model state is
    last.
    """
    if isinstance(loss_fn, WholeBatch) and not isinstance(results, tuple | list):
        results = results, None
    count = len(results) - stateful if isinstance(results, tuple | list) else 0  # Without a state.
    state = ", model_state" if stateful else ""

    if isinstance(loss_fn, WholeBatch):
        if count in (2, 2 + has_aux):
            return results
        aux = "[, aux]" if has_aux else ""
        other_way = "" if stateful else " Or return the features alone, as an array or a dict."
        raise TypeError(
            f"With has_aux={has_aux}, `encode` must return (features, weight{aux}{state}), where "
            f"the weight may be None.{other_way}"
        )

    if count != 2 + has_aux:
        returned = max(count + stateful, 1)
        problem = f"It returned {returned} {'values' if returned > 1 else 'value'}."
        if count == 3:
            problem += " To return aux, pass has_aux=True."
    elif isinstance(results[0], Mapping) or trees.is_inexact(results[0]):
        return results
    else:
        problem = "The first value is no float, so see that the loss comes before the weight."
    opening, aux = ("With has_aux=True, ", ", aux") if has_aux else ("", "")
    raise TypeError(
        f"{opening}loss_fn must return (loss, weight{aux}{state}), where the weight is the count "
        f"that the loss is a mean over. {problem} For several terms, the loss and the weight are "
        "two dicts with the same keys. A loss that is written for the whole batch needs no weight: "
        "pass it to whole_batch."
    )


def as_term(loss: jax.Array, weight: jax.Array, reduction: str) -> Term:
    """Returns a mean loss with its weight, from a `loss` that is a mean or a sum by `reduction`."""
    loss = trees.widen(loss)
    weight = weight.astype(loss.dtype)
    return Term(loss if reduction == "mean" else loss / jnp.where(weight > 0, weight, 1), weight)


def as_losses(losses: Mapping[str, Tree]) -> dict[str, jax.Array]:
    """Returns the terms of a loss as float scalars, sorted by name, or raises if they are not."""
    if not losses or not all(isinstance(name, str) for name in losses):
        raise ValueError(f"The terms are {list(losses)}. Return one or more, named by strings.")
    for name, loss in losses.items():
        checks.as_scalar(f"loss[{name!r}]", loss, "Reduce it over the rows.")
        if not trees.is_inexact(loss):
            raise TypeError(f"loss[{name!r}] is not a float. Return it where the loss goes.")
    return {name: jnp.asarray(losses[name]) for name in sorted(losses)}


def _terms(value: Tree, weight: Tree, options: Options) -> Output:
    """Returns the `Output` for a dict of losses and a dict of their weights.

    It raises `ValueError` unless the two have the same keys, and each loss is this device's own.
    """
    _check_names(value, weight)
    losses = as_losses(value)
    weights = {name: checks.as_weight(weight[name], f"weight[{name!r}]") for name in losses}
    for loss in losses.values():
        array_types.check_loss_is_local(loss, options.user_axes)
    # A count stays an integer, so that the lifetime total is exact. Their sum might not fit one.
    are_integers = all(jnp.can_cast(x.dtype, jnp.int32) for x in weights.values())
    counts = jnp.stack([x.astype(jnp.int32 if are_integers else float) for x in weights.values()])
    terms = {name: as_term(losses[name], weights[name], options.reduction) for name in losses}
    return Output(losses, counts.astype(float).sum(), terms=terms, counts=counts)


def _features(value: Tree, weight: Tree, reduction: Tree, options: Options) -> Output:
    """Returns the `Output` of an `encode`, each feature widened and tagged with its `reduction`.

    `weight` is the scalar that `encode` returned with its features, or `None`.
    """

    def widen(x: Tagged) -> Tagged:
        is_short = x.kind == "sum" and not trees.is_inexact(x.value) and x.value.dtype.itemsize < 4
        return x.replace(value=x.value.astype(jnp.int32) if is_short else trees.widen(x.value))

    if weight is not None:
        fix = "A tuple from `encode` is (features, weight). Return several features as a dict."
        weight = checks.as_weight(checks.as_scalar("weight", weight, fix))
    kinds = boxes.per_leaf_values("reduction", reduction, value)
    features = map_tagged(widen, reductions.tag("features", value, kinds))
    return Output(array_types.mark_varying(features, options.user_axes), weight)


def _check_names(losses: Tree, weights: Tree) -> None:
    """Raises `ValueError` unless `losses` and `weights` are two dicts with the same keys."""

    def names(x: Tree) -> str:
        return f"has the keys {sorted(map(str, x))}" if isinstance(x, Mapping) else "is no dict"

    both = isinstance(losses, Mapping) and isinstance(weights, Mapping)
    if not both or losses.keys() != weights.keys():
        raise ValueError(
            f"The loss {names(losses)}, but the weight {names(weights)}. Return two dicts with the "
            "same keys, so that each term has its own weight."
        )


def _check_model_state(new: Tree, old: Tree) -> None:
    """Raises `ValueError` unless the `new` state has the structure and shapes of `old`."""

    def describe(tree: Tree) -> dict[str, str]:
        return {
            jax.tree_util.keystr(path): f"{'float' if trees.is_inexact(x) else 'int or key'}"
            f"{list(jnp.shape(x))}"
            for path, x in jax.tree.leaves_with_path(tree)
        }

    if problems := trees.differences(describe(new), describe(old)):
        raise ValueError(f"loss_fn must return last a model_state like the one it got.{problems}")
