"""A loss that needs all rows at once, by the chain rule through their features."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from optax_accum._core import arithmetic, boxes, checks, devices, jaxprs, partition, trees
from optax_accum._core.backward import Backward
from optax_accum._core.control import conform, zeros
from optax_accum._core.devices import Axes
from optax_accum._core.trees import Tree
from optax_accum._gradients import multiply_loss
from optax_accum._metrics import Term
from optax_accum._step import reductions
from optax_accum._step.batching import plan
from optax_accum._step.batching.plan import (
    Part,
    Tagged,
    check_one_shape,
    map_tagged,
    tagged_leaves,
)
from optax_accum._step.loop import over_microbatches
from optax_accum._step.loss import Loss
from optax_accum._step.objectives.prepared import Prepared, Seed
from optax_accum._step.results import Output, as_losses, check_no_assignment
from optax_accum._step.whole_batch import WholeBatch
from optax_accum._transforms.accumulate.counts import Microbatch
from optax_accum._transforms.accumulate.window import Window


class _Result(NamedTuple):
    loss: jax.Array
    terms: dict[str, jax.Array]
    aux: Tree


def prepare(loss: Loss, window: Window, cast: Tree, full: Tree) -> Prepared:
    """The model's floats come in the compute dtype, and as they are stored."""
    rules, axes = window.rules, loss.options.axes
    if rules.noise_decay is not None:
        raise ValueError(
            "With whole_batch the microbatches' gradients are not independent samples, which "
            "track_noise needs. Leave it out."
        )
    encoded = _encode_all(loss, cast)
    weight, valid = _weigh(encoded.weight, rules.dtype, axes)

    def join(floats: Tree) -> tuple[Tree, Tree]:
        features = _join(partition.merge(encoded.value, floats), axes)
        return trees.only_floats(features), features

    def scaled(inputs: tuple[Tree, Tree]) -> tuple[jax.Array, _Result]:
        model = loss.build(partition.with_trained(full, inputs[0]))
        result = _whole_loss(loss, model, partition.merge(features, inputs[1]))
        return multiply_loss(devices.vary(result.loss, axes), window.loss_scale), result

    floats, unjoin, features = jax.vjp(join, trees.only_floats(encoded.value), has_aux=True)
    value, pull, result = jax.vjp(scaled, (partition.trained(full), floats), has_aux=True)
    backward = Backward.of(pull, value)
    # Every device has computed the same loss, so each sends back its share.
    gradient, joined = backward(conform(1 / (lax.axis_size(axes) if axes else 1), value))
    (cotangents,) = unjoin(joined)
    result = _agreed(result, axes)
    # Each microbatch's cotangents get the size that its own mean loss would give them. So the
    # loss scale means the same, however many microbatches there are.
    largest = lax.stop_gradient(devices.largest(encoded.weight.max().astype(rules.dtype), axes))
    boost = weight / jnp.where(largest > 0, largest, 1) / window.loss_scale
    by_name = {
        x.name: x.value * boost.astype(x.value.dtype)
        for x in tagged_leaves(cotangents)
        if x.value is not None
    }
    per_row = {x.name for x in tagged_leaves(cotangents) if x.kind == "concat"} & set(by_name)

    def seed(out: Output, part: Part) -> Seed:
        def own(x: Tagged) -> Tagged:
            if x.value is None:
                return x
            if x.name in per_row:  # Buckets pad a feature that has an axis of positions.
                return x.replace(
                    value=plan.window(part.beside[x.name], x.value.shape, part.offsets)
                )
            return x.replace(value=trees.keep_if(_sums_count(out), by_name[x.name]))

        features = trees.only_floats(out.value)
        mine = map_tagged(own, features)
        # Rows without weight still matter if the loss looked at them, as extra negatives do.
        used = jnp.array([(x != 0).any() for x in jax.tree.leaves(mine)], bool).any()
        needed = devices.anywhere((out.weight > 0) | used, axes if loss.crosses else ())
        loss_sum = result.loss.astype(rules.dtype) * out.weight.astype(rules.dtype)
        factor = trees.keep_if(needed, largest)
        micro = Microbatch(out.weight, loss_sum, factor=factor, refused=~valid)
        return Seed(micro, mine, map_tagged(_may_be_empty, features, mine))

    return Prepared(
        seed,
        beside={name: by_name[name] for name in per_row},
        gradient=trees.keep_if(valid, arithmetic.multiply(trees.widen(gradient), weight)),
        crosses=backward.crosses(axes),
        aux=result.aux,
        terms={name: Term(x, weight) for name, x in result.terms.items()} or None,
    )


def evaluate(loss: Loss, uncast: Tree) -> Output:
    """The batch's loss and weight, its reduced `aux` with their tags, and its terms."""
    axes, encoded = loss.options.axes, _encode_all(loss, None)
    result = _agreed(_whole_loss(loss, uncast, _join(encoded.value, axes)), axes)
    weights = encoded.weight.astype(result.loss.dtype)
    weight, valid = _weigh(weights, weights.dtype, axes)
    weight = jnp.where(valid, weight, jnp.nan)

    def as_term(value: jax.Array) -> Term:
        return Term(jnp.where(valid & (weight > 0), value, jnp.nan), weight)

    def as_merged(x: Tagged) -> Tagged:  # Here the reduction only says how batches merge.
        return x.replace(value=x.value.astype(weight.dtype)) if x.kind in ("mean", "sum") else x

    if result.aux is None:
        aux = reductions.reduce_aux(encoded.aux, weights, axes)
    else:
        aux = map_tagged(as_merged, reductions.tag_aux(result.aux, loss.options.aux_reduction))
    terms = {name: as_term(x) for name, x in result.terms.items()} or None
    return Output(*as_term(result.loss), aux, terms=terms)


def _encode_all(loss: Loss, floats: Tree) -> Output:
    """This device's features, joined over its microbatches. No activation is kept."""

    def sums_of(out: Output) -> dict[str, jax.Array]:
        return {x.name: x.value for x in tagged_leaves(out.value) if x.kind == "sum"}

    def visit(sums: Tree, part: Part, changing: Tree) -> tuple[Tree, Output]:
        out = loss(floats, part, changing).output
        for name, x in sums_of(out).items():
            check_one_shape(name, [x.shape, sums[name].shape])
        sums = jax.tree.map(jnp.add, sums, trees.keep_if(_sums_count(out), sums_of(out)))
        rest = map_tagged(lambda x: x.replace(value=0) if x.kind == "sum" else x, out.value)
        return sums, out._replace(value=rest)

    sums, out = over_microbatches(loss, visit, zeros(sums_of(loss.types)))
    features = map_tagged(lambda x: x.replace(value=sums.get(x.name, x.value)), out.value)
    return out._replace(value=features)


def _join(features: Tree, axes: Axes) -> Tree:
    def join(x: Tagged) -> jax.Array:
        return (devices.total if x.kind == "sum" else reductions.gather)(x.value, axes)

    return devices.vary(map_tagged(join, features), axes)


def _whole_loss(loss: Loss, model: Tree, features: Tree) -> _Result:
    assert isinstance(loss.function, WholeBatch)
    function, args = loss.function.loss, loss.given.args
    call = functools.partial(boxes.lend, lambda own, *args: function(own, features, *args))
    out, assigned = call(model, *args)
    if assigned:  # `nnx.remat`, for one, assigns the value that a parameter already has.
        found = jaxprs.origins(jax.make_jaxpr(lambda: call(model, *args)[1])())
        check_no_assignment([*zip(found[::2], found[1::2])])
    has_aux = loss.options.has_aux
    wants_aux = has_aux and loss.types.aux is None
    if wants_aux != (isinstance(out, tuple | list) and len(out) == 2):
        raise TypeError(
            "With has_aux=True, exactly one of `encode` and `loss` must return aux."
            if has_aux
            else "The `loss` of whole_batch must return the loss alone, with no weight. To "
            "return (loss, aux), pass has_aux=True."
        )
    value, aux = out if wants_aux else (out, None)
    if isinstance(value, Mapping):
        terms = trees.widen(as_losses(value))
        return _Result(jnp.stack(list(terms.values())).sum(), terms, aux)
    value = checks.as_scalar("loss", value, "Reduce it over the batch.")
    return _Result(trees.widen(value), {}, aux)


def _weigh(weights: jax.Array, dtype: DTypeLike, axes: Axes) -> tuple[jax.Array, jax.Array]:
    """The batch's weight, and whether all of it is valid. No part can be left out alone."""
    valid = ~devices.anywhere(~checks.is_valid_weight(weights).all(), axes)
    total = lax.stop_gradient(devices.total(weights.astype(dtype).sum(), axes))
    return trees.keep_if(valid, total), valid


def _agreed(result: _Result, axes: Axes) -> _Result:
    """The first device's result, so that `shard_map` knows that all have the same."""
    return jax.tree.map(lambda x: reductions.gather(jnp.asarray(x)[None], axes)[0], result)


def _sums_count(out: Output) -> jax.Array:
    """False if the microbatch has no weight and its sums are NaN, as after a mean of nothing."""
    sums = [x.value for x in tagged_leaves(out.value) if x.kind == "sum"]
    return (out.weight > 0) | trees.all_finite(trees.only_floats(sums))


def _may_be_empty(feature: Tagged, cotangent: Tagged) -> jax.Array | None:
    """Whether the loss has not looked at this feature, or it is a sum of nothing."""
    if feature.value is None:
        return None
    unused = (cotangent.value == 0).all()
    return unused | (feature.value == 0).all() if feature.kind == "sum" else unused
