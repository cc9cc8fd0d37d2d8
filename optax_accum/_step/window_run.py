"""One run of a window: prepare the loss, add every microbatch, and close."""

import functools
import warnings
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from optax_accum._core import devices, partition, shards, trees
from optax_accum._core.control import conform
from optax_accum._core.empty_losses import backward_without
from optax_accum._core.states import AccumulateState, Outcome
from optax_accum._core.trees import Tree
from optax_accum._gradients import to_compute_dtype
from optax_accum._step import reductions
from optax_accum._step.batching.plan import Part, untagged
from optax_accum._step.loop import over_microbatches
from optax_accum._step.loss import Form, Loss
from optax_accum._step.objectives import features, one_loss, terms
from optax_accum._step.objectives.prepared import Prepared
from optax_accum._step.options import Options
from optax_accum._step.results import Output
from optax_accum._transforms.accumulate.window import Window
from optax_accum._transforms.call import Call, Keywords


class Run(NamedTuple):
    """What goes into a window, and what comes out of it. `changing` is as in `Loss`."""

    params: Tree
    state: AccumulateState
    changing: Tree = None
    aux: Tree = None
    terms: Tree = None


def for_the_loss(floats: Tree, state: AccumulateState, options: Options) -> tuple[Tree, Tree]:
    """`floats` as each device's own: in the compute dtype, and as they are stored."""

    def own(tree: Tree) -> Tree:
        return partition.with_trained(tree, devices.vary(partition.trained(tree), options.axes))

    return own(to_compute_dtype(floats, state, options.keep_float32)), own(floats)


def run_window(
    loss: Loss, parts: partition.Partition, extra_args: Keywords, window: Window, run: Run
) -> Run:
    rules, axes, trained = window.rules, loss.options.axes, partition.trained(run.params)
    cast, full = for_the_loss(parts.select(run.params), run.state, loss.options)
    match loss.form:
        case Form.MEAN:
            prepared = one_loss.prepare(loss, rules)
        case Form.TERMS:
            prepared = terms.prepare(loss, rules, cast)
        case Form.WHOLE_BATCH:
            prepared = features.prepare(loss, window, cast, full)
    if loss.crosses and rules.noise_decay is not None:
        warnings.warn(
            "The model's collectives mix the devices' gradients, so they are not the "
            "independent samples that track_noise needs. Leave it out, or use sharded jit.",
            stacklevel=2,
        )
    blocked = False if loss.form is Form.MEAN else window.counts.window.total_weight > 0

    window = window.for_loop(trained)
    if prepared.gradient is not None:
        shared = partition.with_zeros(prepared.gradient, window.total, run.params)
        window = window.add_shared(trees.keep_if(jnp.logical_not(blocked), shared))
    add = functools.partial(_add, loss, prepared, cast, run.params, blocked)
    window, out = over_microbatches(loss, add, window, prepared.beside)

    # Where losses share a backward pass, an empty one's NaN may still get through. It stops here.
    guarded = loss.crosses or loss.form is not Form.MEAN
    keywords = extra_args | {"value": window.mean_loss}
    call = Call(None, run.params, keywords, applies=True, guarded=guarded)
    # Without a collective, parameters that differ by device can only be copies.
    split = shards.split_axes(trained, run.state.window.total_weight, axes)
    params, state = window.close(
        run.state, call, split if loss.crosses or prepared.crosses else None, unless=blocked
    )

    applied = state.last_call.outcome == Outcome.APPLIED
    changing = reductions.merge_model_state(out.model_state, out.weight, axes)
    changing = jax.tree.map(functools.partial(lax.select, applied), changing, loss.changing)
    aux = untagged(reductions.reduce_aux(out.aux, out.weight, axes))
    aux = aux if prepared.aux is None else prepared.aux
    reduced = out.terms and reductions.reduce_terms(out.terms, out.weight, axes)
    return Run(params, state, changing, aux, reduced or prepared.terms)


def _add(
    loss: Loss,
    prepared: Prepared,
    cast: Tree,
    params: Tree,
    blocked: jax.Array | bool,
    window: Window,
    part: Part,
    changing: Tree,
) -> tuple[Window, Output]:
    """Adds one microbatch's gradient. Its output has a weight of 0 if it did not count."""

    def scaled(cotangent: jax.Array, value: jax.Array) -> jax.Array:
        cotangent = trees.widen(cotangent, window.loss_scale.dtype)
        return conform(cotangent * window.loss_scale.astype(cotangent.dtype), value)

    out, backward = loss(cast, part, changing)
    assert backward
    micro, cotangent, empty = prepared.seed(out, part)
    cotangent = jax.tree.map(scaled, cotangent, trees.only_floats(out.value))
    if empty is None:
        grads = backward(cotangent)
    else:
        axes = loss.options.axes if loss.crosses else ()
        grads = backward_without(empty, backward, cotangent, axes, loss.form is Form.WHOLE_BATCH)
    micro = micro._replace(refused=micro.refused | blocked)
    window, admission = window.add(micro, partition.with_zeros(grads, window.total, params))
    weight = jnp.where(admission.counts, micro.weight.astype(window.rules.dtype), 0)
    return window, out._replace(value=None, weight=weight)
