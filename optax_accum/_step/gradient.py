"""A batch's gradient, as one pure function. It knows no optimizer and no stored state.

In outline:

    total = start.total
    for microbatch in plan:
        output, backward = model(microbatch)
        weighting, cotangent = seed(output)       # This depends on the form of the loss.
        total += weighting.factor * backward(loss_scale * cotangent)
    total = all_reduce(total)
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import struct

from optax_accum._batching.plan import Microbatch, Positions, untagged
from optax_accum._devices import array_types, collectives, host_memory
from optax_accum._devices.array_types import Axes, match_type
from optax_accum._jaxpr import in_place
from optax_accum._jaxpr.backward import Backward
from optax_accum._jaxpr.empty_losses import backward_without
from optax_accum._state import reasons
from optax_accum._state.reasons import Reason
from optax_accum._step import reductions
from optax_accum._step.data_axis import DataAxis, behind_a_barrier
from optax_accum._step.loss import Loss
from optax_accum._step.model import Arguments, Form, TracedModel
from optax_accum._step.objectives import features
from optax_accum._step.objectives.objective import (
    Accumulated,
    RunningSum,
    SeedFn,
    one_mean,
    several_means,
)
from optax_accum._step.options import Options
from optax_accum._step.results import Output
from optax_accum._step.whole_batch import LossFn
from optax_accum._transforms.gradients import cast_floats
from optax_accum._transforms.summing import Counts, Summing
from optax_accum._util import parameters, trees
from optax_accum._util.trees import Tree


class Start(NamedTuple):
    """The sum that a batch's gradient is added to, and the loss scale to use.

    Attributes:
        loss_scale: What the loss is multiplied by.
        total: This device's sum so far, whose memory is used again. `None` stands for zeros.
        is_open: Whether that holds any microbatch. Only a loss of one mean can then be added.
        number: How many microbatches the run has had, which seeds the rounding of a bfloat16 sum.
    """

    loss_scale: jax.Array
    total: Tree = None
    is_open: jax.Array | bool = False
    number: jax.Array | int = 0


class Summary(struct.PyTreeNode):
    """What a batch gives besides its gradient, over all devices.

    Attributes:
        counts: Its weight, its loss and its microbatches. If it is rejected, only those count.
        reason: Why it was rejected, or not split as asked. After `OPEN_WINDOW` the sum is as it
            was at the start, and after any other rejection it means nothing.
        aux: The reduced auxiliary values.
        terms: Each term's loss and weight.
        model_state: The new values of the leaves that the loss changes, by their numbers.
        assigned: `None`, or a tree with the value of each parameter that the loss assigns to.
        positions: With buckets, how many were computed and how many were real.
        form: What kind of loss it is.
        crosses: Whether a backward pass crosses the devices.
    """

    counts: Counts
    reason: jax.Array
    aux: Tree
    terms: Tree
    model_state: Tree
    assigned: Tree
    positions: Positions | None
    form: Form = struct.field(pytree_node=False)
    crosses: bool = struct.field(pytree_node=False)


def batch_gradient(
    loss_fn: LossFn, options: Options, summing: Summing, arguments: Arguments, start: Start
) -> tuple[Tree, Summary, Axes]:
    """Adds `loss_scale * weight * gradient` of every microbatch, on every device, to `start`.

    Inside `shard_map` or `pmap`, `start.total` is this device's part of the sum so far. Otherwise
    it is the whole.

    Returns:
        The sum, which is the same on all devices; the summary; and the axes of `options.axes` along
        which a device holds only a shard of some parameter, and so of the sum.
    """
    floats = parameters.FloatPartition.split(arguments.params).floats
    cast = cast_floats(host_memory.on_device(floats), options.compute_dtype, options.keep_float32)
    params = jax.tree.leaves(parameters.trained(floats))
    local_gradient = functools.partial(_local_gradient, loss_fn, summing)

    if data_axis := DataAxis.find(options, arguments):
        local_sums, summary = data_axis.map(
            local_gradient, options, arguments, behind_a_barrier(cast), start._replace(total=None)
        )
        number = start.number + summary.counts.microbatches
        total = summing.reduce_over_devices(
            local_sums,
            lambda part, indices: data_axis.combined(part, [params[i] for i in indices]),
            number,
        )
        if start.total is not None:
            total = summing.add_weighted(start.total, total, number)
        return total, summary, ()

    total, summary = local_gradient(options, arguments, cast, start)
    if not (axes := options.axes):
        return total, summary, ()
    # Without a collective, parameters that differ by device can only be copies.
    split_axes = array_types.split_axes(params, start.loss_scale, axes if summary.crosses else ())
    total = summing.reduce_over_devices(
        total,
        lambda part, indices: collectives.all_reduce_gradients(
            part, axes, [split_axes[i] for i in indices]
        ),
        start.number + summary.counts.microbatches,
    )
    return total, summary, tuple(axis for axis in axes if any(axis in x for x in split_axes))


def _local_gradient(
    loss_fn: LossFn,
    summing: Summing,
    options: Options,
    arguments: Arguments,
    cast: Tree,
    start: Start,
) -> tuple[Tree, Summary]:
    """Returns the gradient sum over this device's rows, and the summary over all devices.

    `cast` has the floating-point parameters in the compute dtype. It raises `ValueError` if an
    option of `accumulate` does not work with this loss.
    """

    def mark_local(floats: Tree) -> Tree:
        return parameters.with_trained(
            floats, array_types.mark_varying(parameters.trained(floats), axes)
        )

    axes = options.axes
    loss = Loss(loss_fn, options, arguments, mark_local(cast))
    model = loss.model
    _check_summing(model, summing)
    is_blocked = jnp.asarray(model.form is not Form.MEAN and start.is_open)

    def add_all(seed: SeedFn, total: Tree, memory: Tree) -> Accumulated:
        add = functools.partial(_add_microbatch, model, seed, summing, start, is_blocked)
        counts = array_types.mark_varying(Counts.none(summing.dtype), axes)
        (total, counts, memory), outputs = loss.loop(add, (total, counts, memory))
        return Accumulated(total, counts, outputs, memory)

    total = summing.zeros(parameters.trained(cast)) if start.total is None else start.total
    running = RunningSum(
        array_types.mark_varying(total, axes), is_blocked, start.loss_scale, start.number
    )
    match model.form:
        case Form.MEAN:
            result = one_mean(model, summing, add_all, running)
        case Form.TERMS:
            result = several_means(loss, summing, add_all, running)
        case _:
            stored = parameters.FloatPartition.split(arguments.params).floats
            uncast = mark_local(host_memory.on_device(stored))
            result = features.whole_batch_loss(loss, summing, add_all, running, uncast)
    total, counts, collected, _ = result.accumulated

    has_invalid_weight = collectives.any_device(collected.value.any(), axes)
    reason = reasons.first(
        reasons.reason_if(is_blocked, Reason.OPEN_WINDOW),
        reasons.reason_if(~is_blocked & has_invalid_weight, Reason.INVALID_WEIGHT),
        jnp.where(is_blocked, 0, loss.reason),
    )
    rejected = reasons.rejects(reason)
    sums, microbatches, dropped = counts
    microbatches, dropped = collectives.pmax((microbatches, dropped), axes)
    sums, dropped, weights = trees.zeros_unless(
        ~rejected, (collectives.psum(sums, axes), dropped, collected.weight)
    )
    aux = untagged(reductions.reduce_aux(collected.aux, weights, axes))
    loss_terms = result.terms
    if collected.terms:
        loss_terms = reductions.reduce_terms(collected.terms, weights, axes)
    return total, Summary(
        counts=Counts(sums, microbatches, dropped),
        reason=reason,
        aux=reductions.invalid_if(rejected, aux if result.aux is None else result.aux),
        terms=loss_terms,
        model_state=reductions.merge_model_state(collected.model_state, weights, axes),
        assigned=model.assigned_parameters(),
        positions=collectives.psum(loss.plan.positions(), axes),
        form=model.form,
        crosses=model.crosses or result.crosses,
    )


def _add_microbatch(
    model: TracedModel,
    seed: SeedFn,
    summing: Summing,
    start: Start,
    is_blocked: jax.Array,
    carry: tuple[Tree, Counts, Tree],
    microbatch: Microbatch,
    state: Tree,
) -> tuple[tuple[Tree, Counts, Tree], Output]:
    """Runs one microbatch forward and backward, and adds its gradient to the `carry`.

    The carry has the sum, its counts, and the memory of `seed`. `state` is the model's, and nothing
    is added if `is_blocked`. In the output that is returned, `weight` is the weight that counted,
    and `value` says whether the microbatch's was invalid.
    """

    def scaled(cotangent: jax.Array, value: jax.Array) -> jax.Array:
        cotangent = trees.widen(cotangent, start.loss_scale.dtype)
        return match_type(cotangent * start.loss_scale.astype(cotangent.dtype), value)

    total, counts, memory = carry
    axes = model.options.axes
    out, backward = model(microbatch, state)
    assert backward
    memory, (weighting, cotangent, is_empty) = seed(memory, out, microbatch)
    cotangent = jax.tree.map(scaled, cotangent, trees.only_floats(out.value))
    number = start.number + counts.microbatches + 1
    # The gradient of a single loss on one device is dropped whole, through its `weighting`.
    loss_count = len(jax.tree.leaves(is_empty))
    if loss_count > 1 or (loss_count and model.crosses):
        crossed = axes if model.crosses else ()
        only_nans = model.form is Form.WHOLE_BATCH
        masked = functools.partial(
            backward_without, is_empty, backward, axes=crossed, only_nans=only_nans
        )
        backward = Backward.from_function(masked, cotangent)
    if summing.adds_in_place and in_place.may_help(backward):
        total, added = summing.add_in_place(
            total, backward, cotangent, weighting, accepted=~is_blocked, number=number, axes=axes
        )
    else:
        total, added = summing.add(
            total,
            backward(cotangent),
            weighting,
            accepted=~is_blocked,
            loss_scale=start.loss_scale,
            number=number,
            axes=axes,
            drop_together=not model.options.data_split,
        )
    counts = optax.tree.add(counts, added._replace(microbatches=jnp.int32(1)))
    invalid = ~out.is_valid & summing.weighted
    return (total, counts, memory), out._replace(value=invalid, weight=added.sums.weight)


def _check_summing(model: TracedModel, summing: Summing) -> None:
    """Raises `ValueError` if an option of `accumulate` does not work with this `model`."""
    if model.crosses and summing.track_noise:
        raise ValueError(
            "The model's collectives mix the devices' gradients, so they are not the "
            "independent samples that track_noise needs. Leave it out, or use jit and no map."
        )
    if model.form is not Form.MEAN and (summing.drop_nonfinite or not summing.weighted):
        option = "drop_nonfinite" if summing.drop_nonfinite else "weighted=False"
        raise ValueError(
            f"`accumulate` has {option}, but {model.form.value} needs every microbatch at its true "
            "weight. Leave it out. To survive an overflow, pass max_replays to make_step."
        )
    if model.options.data_split and not summing.weighted:
        raise ValueError(
            "With weighted=False and data_axis, each device's part of a microbatch would count as "
            "1, and not the microbatch. Leave one of them out."
        )
    if model.form is Form.WHOLE_BATCH and summing.track_noise:
        raise ValueError(
            "With whole_batch the microbatches' gradients are not independent samples, which "
            "track_noise needs. Leave it out."
        )
