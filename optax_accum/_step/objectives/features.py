"""A loss that needs all rows at once, by the chain rule through their features."""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from optax_accum._core import arithmetic, boxes, checks, devices, partition, trees
from optax_accum._core.control import conform, zeros
from optax_accum._core.devices import Axes
from optax_accum._core.trees import Tree
from optax_accum._gradients import multiply_loss
from optax_accum._jaxpr import copies
from optax_accum._jaxpr.backward import Backward
from optax_accum._jaxpr.traced import Traced
from optax_accum._metrics import Term
from optax_accum._step import reductions
from optax_accum._step.batching import plan
from optax_accum._step.batching.plan import (
    Microbatch,
    Tagged,
    check_one_shape,
    map_tagged,
    tagged_leaves,
)
from optax_accum._step.loss import Arguments, Loss
from optax_accum._step.objectives.objective import Objective, Seed
from optax_accum._step.results import Output, as_losses
from optax_accum._step.trace import trace_model
from optax_accum._step.whole_batch import WholeBatch
from optax_accum._transforms.summing import Summing, Weighting


class _Result(NamedTuple):
    loss: jax.Array
    terms: dict[str, jax.Array]
    aux: Tree


def objective(loss: Loss, summing: Summing, loss_scale: jax.Array, uncast: Tree) -> Objective:
    """`uncast` has the floats of the model as they are stored."""
    axes, dtype = loss.options.axes, summing.dtype
    if summing.track_noise:
        raise ValueError(
            "With whole_batch the microbatches' gradients are not independent samples, which "
            "track_noise needs. Leave it out."
        )
    encoded = _encode_all(loss)
    weight = _total(encoded.weight, dtype, axes)

    def join(floats: Tree) -> tuple[Tree, Tree]:
        features = _join(partition.merge(encoded.value, floats), loss)
        return trees.only_floats(features), features

    def forward_and_back(inputs: Tree, fixed: Arguments) -> tuple[jax.Array, _Result, Backward]:
        def scaled(floats: tuple[Tree, Tree]) -> tuple[jax.Array, _Result]:
            model = fixed.model(partition.with_trained(params, floats[0]))
            result = _whole_loss(loss, model, partition.merge(features, floats[1]), fixed.args)
            return multiply_loss(devices.vary(result.loss, loss.options.own_axes), scale), result

        params, features, scale = inputs
        floats = partition.trained(params), trees.only_floats(features)
        value, pull, result = jax.vjp(scaled, floats, has_aux=True)
        return value, result, Backward.from_vjp(pull, value)

    _, unjoin, features = jax.vjp(join, trees.only_floats(encoded.value), has_aux=True)
    value, result, backward = _run(forward_and_back, (uncast, features, loss_scale), loss)
    # Every device has computed the same loss, so each sends back its share.
    gradient, joined = backward(conform(1 / (lax.axis_size(axes) if axes else 1), value))
    (cotangents,) = unjoin(joined)
    result = _agreed(result, axes)
    # Each microbatch's cotangents get the size that its own mean loss would give them. So the
    # loss scale means the same, however many microbatches there are.
    largest = lax.stop_gradient(devices.largest(encoded.weight.max().astype(dtype), axes))
    boost = weight / jnp.where(largest > 0, largest, 1) / loss_scale
    by_name = {
        x.name: x.value * boost.astype(x.value.dtype)
        for x in tagged_leaves(cotangents)
        if x.value is not None
    }
    per_row = {x.name for x in tagged_leaves(cotangents) if x.kind == "concat"} & set(by_name)

    def seed(out: Output, microbatch: Microbatch) -> Seed:
        def own(x: Tagged) -> Tagged:
            if x.value is None:
                return x
            if x.name in per_row:  # Buckets pad a feature that has an axis of positions.
                rows = microbatch.extras[x.name]
                return x.replace(value=plan.window(rows, x.value.shape, microbatch.offsets))
            return x.replace(value=trees.keep_if(_sums_count(out, microbatch), by_name[x.name]))

        features = trees.only_floats(out.value)
        mine = map_tagged(own, features)
        # Rows without weight still matter if the loss looked at them, as extra negatives do.
        used = jnp.array([(x != 0).any() for x in jax.tree.leaves(mine)], bool).any()
        needed = devices.anywhere((out.weight > 0) | used, axes if loss.crosses else ())
        loss_sum = result.loss.astype(dtype) * out.weight.astype(dtype)
        weighting = Weighting(out.weight, trees.keep_if(needed, largest), loss_sum)
        return Seed(weighting, mine, map_tagged(_may_be_empty, features, mine))

    return Objective(
        seed,
        extras={name: by_name[name] for name in per_row},
        gradient=arithmetic.multiply(trees.widen(gradient), weight),
        crosses=backward.crosses(axes),
        aux=result.aux,
        terms={name: Term(x, weight) for name, x in result.terms.items()} or None,
    )


def evaluate(loss: Loss, uncast: Tree) -> tuple[Output, jax.Array]:
    """The whole batch's output, and whether this device's weights are valid."""

    def forward(features: Tree, fixed: Arguments) -> _Result:
        return _whole_loss(loss, fixed.params, features, fixed.args)

    axes, encoded = loss.options.axes, _encode_all(loss)
    result = _agreed(_run(forward, _join(encoded.value, loss), loss, params=uncast), axes)
    weights = encoded.weight.astype(result.loss.dtype)
    weight = _total(weights, weights.dtype, axes)

    def as_term(value: jax.Array) -> Term:
        return Term(jnp.where(weight > 0, value, jnp.nan), weight)

    def as_merged(x: Tagged) -> Tagged:  # Here the reduction only says how batches merge.
        return x.replace(value=x.value.astype(weight.dtype)) if x.kind in ("mean", "sum") else x

    if result.aux is None:
        aux = reductions.reduce_aux(encoded.aux, weights, axes, loss.options.gather)
    else:
        aux = map_tagged(as_merged, reductions.tag_aux(result.aux, loss.options.aux_reduction))
    terms = {name: as_term(x) for name, x in result.terms.items()} or None
    return Output(*as_term(result.loss), aux, terms=terms), checks.is_valid_weight(weights).all()


def _run(function: Callable[..., Tree], inputs: Tree, loss: Loss, **changed: Tree) -> Tree:
    """Calls a `function` that runs the user's `loss`."""
    fixed = loss.arguments._replace(batch=None, **changed)
    return jax.tree.map(jnp.asarray, trace_model(function, inputs, fixed, loss.options)(inputs))


def _encode_all(loss: Loss) -> Output:
    """This device's features, joined over its microbatches. No activation is kept."""

    def sums_of(out: Output) -> dict[str, jax.Array]:
        return {x.name: x.value for x in tagged_leaves(out.value) if x.kind == "sum"}

    def visit(sums: Tree, microbatch: Microbatch, state: Tree) -> tuple[Tree, Output]:
        out = loss(microbatch, state).output
        for name, x in sums_of(out).items():
            check_one_shape(name, [x.shape, sums[name].shape])
        sums = jax.tree.map(
            jnp.add, sums, trees.keep_if(_sums_count(out, microbatch), sums_of(out))
        )
        rest = map_tagged(lambda x: x.replace(value=0) if x.kind == "sum" else x, out.value)
        return sums, out._replace(value=rest)

    sums, out = loss.loop(visit, zeros(sums_of(loss.types)))
    features = map_tagged(lambda x: x.replace(value=sums.get(x.name, x.value)), out.value)
    return out._replace(value=features)


def _join(features: Tree, loss: Loss) -> Tree:
    def join(x: Tagged) -> jax.Array:
        return devices.total(x.value, axes) if x.kind == "sum" else loss.options.gather(x.value)

    axes = loss.options.axes
    return devices.vary(map_tagged(join, features), axes)


def _whole_loss(loss: Loss, model: Tree, features: Tree, args: tuple[Tree, ...]) -> _Result:
    assert isinstance(loss.function, WholeBatch)
    function = loss.function.loss
    call = functools.partial(boxes.lend, lambda own, *args: function(own, features, *args))
    out, assignments = call(model, *args)
    # `nnx.remat`, for one, assigns the value that a parameter already has.
    if assignments and loss.floats is not None:
        _check_only_read(Traced.from_function(lambda: _of_model(model, call(model, *args)[1])))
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


def _of_model(model: Tree, assignments: list[tuple[Tree, Tree]]) -> list[tuple[Tree, Tree]]:
    """Those pairs of an old and a new array whose old one is a leaf of `model`."""
    leaves = set(map(id, jax.tree.leaves(model)))
    return [(old, new) for old, new in assignments if id(old) in leaves]


def _check_only_read(assignments: Traced) -> None:
    if any(old != new for old, new in copies.result_origins(assignments)):
        raise ValueError(
            "The `loss` of whole_batch assigns to an nnx.Param that is trained, and that change "
            "would be lost. Call such a layer in `encode`."
        )


def _total(weights: jax.Array, dtype: DTypeLike, axes: Axes) -> jax.Array:
    return lax.stop_gradient(devices.total(weights.astype(dtype).sum(), axes))


def _agreed(result: _Result, axes: Axes) -> _Result:
    """The first device's result, so that `shard_map` knows that all have the same."""
    return jax.tree.map(lambda x: devices.gather(jnp.asarray(x)[None], axes)[0], result)


def _sums_count(out: Output, microbatch: Microbatch) -> jax.Array:
    """False if the microbatch has no weight and its sums are NaN, as after a mean of nothing."""
    sums = [x.value for x in tagged_leaves(out.value) if x.kind == "sum"]
    return microbatch.is_real & ((out.weight > 0) | trees.all_finite(trees.only_floats(sums)))


def _may_be_empty(feature: Tagged, cotangent: Tagged) -> jax.Array | None:
    """Whether the loss has not looked at this feature, or it is a sum of nothing."""
    if feature.value is None:
        return None
    unused = (cotangent.value == 0).all()
    return unused | (feature.value == 0).all() if feature.kind == "sum" else unused
