"""A loss that needs all rows at once, by the chain rule through their features.

The loss gives each feature a cotangent, and each microbatch runs backward from its part of that.
If the loss is cheap, `one_pass.py` finds the cotangents on the way. Otherwise a forward pass over
all microbatches comes first, with the same keys and model state.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
from jax import lax

from optax_accum._batching import weighing
from optax_accum._batching.plan import Microbatch, Tagged, map_tagged, tagged_leaves
from optax_accum._devices import collectives
from optax_accum._devices.array_types import Axes
from optax_accum._state.counters import Digits
from optax_accum._state.metrics import Term
from optax_accum._step import reductions
from optax_accum._step.loss import Loss
from optax_accum._step.model import TracedModel
from optax_accum._step.objectives import batch_loss
from optax_accum._step.objectives.batch_loss import BatchLoss, Value
from optax_accum._step.objectives.objective import AddAll, Result, RunningSum, Seed
from optax_accum._step.objectives.one_pass import OnePass
from optax_accum._step.objectives.stores import FeatureStores, Stores
from optax_accum._step.results import Output
from optax_accum._transforms.summing import Summing, Weighting
from optax_accum._util import arithmetic, checks, trees
from optax_accum._util.trees import Tree

# One pass goes over all features for each microbatch, and holds several copies of them. With more
# entries than this, such as all logits, a second forward pass is the smaller cost.
MOST_ENTRIES_FOR_ONE_PASS = 2**26


def whole_batch_loss(
    loss: Loss, summing: Summing, add_all: AddAll, running: RunningSum, uncast: Tree
) -> Result:
    """Adds `weight * loss_scale * gradient` of the whole batch's loss to the window's sum.

    `uncast` has the floats of the model as they are stored.
    """
    model, axes = loss.model, loss.model.options.axes
    names = [x.name for x in tagged_leaves(model.types.value)]
    types = FeatureStores(loss, names).joined_types()
    whole_loss = BatchLoss(model, uncast, running.loss_scale, types)
    is_small = sum(x.size for x in types.values()) <= MOST_ENTRIES_FOR_ONE_PASS
    # A second attempt would write to a mutable array again, and JAX allows none in its loop.
    may_repeat = not any(trace.traced.has_mutable_arrays for trace in model.traces)
    tries_one_pass = whole_loss.is_cheap and is_small and model.has_cheap_weight and may_repeat
    model_features = _from_the_model(model) if tries_one_pass else []

    first_pass = FeatureStores(loss, [name for name in names if name not in model_features])
    stores, outputs = first_pass.encode_all(runs_model=not tries_one_pass)
    features = first_pass.joined(stores)
    weights = _unshared_weights(loss, outputs.weight)
    weight = lax.stop_gradient(collectives.psum(weights.astype(summing.dtype).sum(), axes))
    largest = lax.stop_gradient(collectives.pmax(weights.max().astype(summing.dtype), axes))
    # Each microbatch's cotangents get the size that its own mean loss would give them. So the
    # loss scale means the same, however many microbatches there are.
    boost = weight / jnp.where(largest > 0, largest, 1) / running.loss_scale
    share = 1 / (lax.axis_size(axes) if axes else 1)

    if tries_one_pass:
        one_pass = OnePass(FeatureStores(loss, model_features), features, whole_loss)
        seed_from = functools.partial(_seed, one_pass.stores, boost, largest)
        accumulated, features = one_pass.run(seed_from, add_all, running)
        value, _, gradient = whole_loss(features, share)
    else:
        value, cotangents, gradient = whole_loss(features, share)
        stored = first_pass.stored_cotangents(collectives.psum(cotangents, axes))

        def seed(_: None, out: Output, microbatch: Microbatch) -> tuple[None, Seed]:
            return None, _seed(first_pass, boost, largest, stored, out, microbatch)

        accumulated = add_all(seed, running.total, None)

    value = _of_first_device(value, axes)
    total, counts = accumulated.total, accumulated.counts
    if whole_loss.reads_parameters:
        gradient = arithmetic.multiply(trees.widen(gradient), weight)
        total = summing.add_weighted(
            total, trees.zeros_unless(~running.is_blocked, gradient), running.number, axes
        )
    local_weight = weights.astype(summing.dtype).sum()
    sums = counts.sums._replace(
        weight=local_weight,
        exact_weight=Digits.from_weights(weights, summing.dtype),
        loss_sum=value.loss.astype(summing.dtype) * local_weight,
        loss_weight=local_weight,
    )
    counts = counts._replace(
        sums=trees.zeros_unless(~running.is_blocked & (local_weight > 0), sums)
    )
    terms = {name: Term(x, weight) for name, x in value.terms.items()} or None
    return Result(
        accumulated._replace(total=total, counts=counts), whole_loss.crosses, value.aux, terms
    )


def evaluate(loss: Loss, uncast: Tree) -> tuple[Output, jax.Array]:
    """Returns the whole batch's loss, weight, `aux` and terms, with no gradient.

    `uncast` is the model as it is stored, before any cast to the compute dtype. The second result
    says whether the weights of this device's microbatches are all finite and not negative.
    """
    model, axes = loss.model, loss.model.options.axes
    everything = FeatureStores(loss, [x.name for x in tagged_leaves(model.types.value)])
    stores, outputs = everything.encode_all()
    value = _of_first_device(batch_loss.evaluate(model, uncast, everything.joined(stores)), axes)
    weights = outputs.weight.astype(value.loss.dtype)
    weight = collectives.psum(_unshared_weights(loss, weights).astype(weights.dtype).sum(), axes)

    def as_term(x: jax.Array) -> Term:
        return Term(jnp.where(weight > 0, x, jnp.nan), lax.stop_gradient(weight))

    def as_merged(x: Tagged) -> Tagged:  # Here the reduction only says how batches merge.
        return x.replace(value=x.value.astype(weight.dtype)) if x.kind in ("mean", "sum") else x

    if value.aux is None:
        aux = reductions.reduce_aux(outputs.aux, weights, axes)
    else:
        aux = map_tagged(as_merged, reductions.tag_aux(value.aux, model.options.aux_reduction))
    terms = {name: as_term(x) for name, x in value.terms.items()} or None
    return Output(*as_term(value.loss), aux, terms=terms), checks.is_valid_weight(weights).all()


def _seed(
    stores: FeatureStores,
    boost: jax.Array,
    largest_weight: jax.Array,
    stored_cotangents: Stores,
    out: Output,
    microbatch: Microbatch,
) -> Seed:
    """Returns the start of one microbatch's backward pass: its part of the batch's cotangents.

    They are multiplied by `boost`, and the gradient by `largest_weight`. A feature that is not in
    `stores` gets zeros.
    """
    model = stores.loss.model
    by_name = stores.microbatch_cotangents(stored_cotangents, microbatch, out)

    def cotangent_of(x: Tagged) -> Tagged:
        if x.value is None:
            return x
        cotangent = by_name.get(x.name, jnp.zeros_like(x.value))
        return x.replace(value=cotangent * boost.astype(cotangent.dtype))

    features = trees.only_floats(out.value)
    cotangents = map_tagged(cotangent_of, features)
    empty = map_tagged(_may_be_empty, features, cotangents)
    # Rows without weight still matter if the loss looked at them, as extra negatives do.
    is_used = jnp.array([(x != 0).any() for x in jax.tree.leaves(cotangents)], bool).any()
    is_needed = collectives.any_device(
        (out.weight > 0) | is_used, model.options.axes if model.crosses else ()
    )
    drops_nans = None if model.crosses else jnp.array(jax.tree.leaves(empty), bool).all()
    factor = trees.zeros_unless(is_needed, largest_weight)
    return Seed(Weighting(out.weight, factor, None, drops_nans=drops_nans), cotangents, empty)


def _unshared_weights(loss: Loss, weights: jax.Array) -> jax.Array:
    """Returns the microbatches' weights, in which a shared position counts for each of its rows."""
    model = loss.model
    is_of_rows = "rows" in model.traces[0].sources(lambda out: out.weight)
    if not (model.options.shares and is_of_rows and model.has_cheap_weight):
        return weights
    return weighing.unshared(loss.plan).loop(lambda _, x: (None, model.weigh(x)), None)[1]


def _from_the_model(model: TracedModel) -> list[str]:
    """Returns the names of the features that need the model to run, forward or backward."""
    trace, features = model.traces[0], tagged_leaves(model.types.value)
    assert trace.types.backward
    floats = [x.name for x in features if jnp.issubdtype(x.value.dtype, jnp.inexact)]
    # With a custom derivative, a feature may have a gradient and yet not depend on the parameters.
    differentiated = set(itertools.compress(floats, trace.types.backward.used_cotangents()))

    def needs_no_model(index: int) -> bool:
        return trace.sources(lambda out: tagged_leaves(out.value)[index]) <= {"rows", "key"}

    return [
        x.name for i, x in enumerate(features) if x.name in differentiated or not needs_no_model(i)
    ]


def _of_first_device(value: Value, axes: Axes) -> Value:
    """Returns the first device's value, so that `shard_map` knows that all have the same."""
    return jax.tree.map(lambda x: collectives.all_gather(jnp.asarray(x)[None], axes)[0], value)


def _may_be_empty(feature: Tagged, cotangent: Tagged) -> jax.Array | None:
    """Whether the loss has not looked at this feature, or it is a sum of nothing."""
    if feature.value is None:
        return None
    is_unused = (cotangent.value == 0).all()
    return is_unused | (feature.value == 0).all() if feature.kind == "sum" else is_unused
