"""One run of a window: prepare the loss, add every microbatch, and close."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax

from optax_accum._core import devices, partition, shards, trees
from optax_accum._core.control import conform
from optax_accum._core.empty_losses import backward_without
from optax_accum._core.states import AccumulateState, Outcome
from optax_accum._core.static import Static
from optax_accum._core.trees import Tree
from optax_accum._gradients import to_compute_dtype
from optax_accum._step import reductions
from optax_accum._step.batching.plan import Part, Positions, untagged
from optax_accum._step.loop import over_microbatches
from optax_accum._step.loss import Form, Given, Loss
from optax_accum._step.objectives import features, one_loss, terms
from optax_accum._step.objectives.prepared import Prepared
from optax_accum._step.options import Options
from optax_accum._step.replicas import Replicas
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
    positions: Positions | None = None
    form: Static | None = None


class Weights(NamedTuple):
    """The parameters; and as each device's own, their floats in the compute dtype and as stored."""

    params: Tree
    cast: Tree
    full: Tree


class Added(struct.PyTreeNode):
    """What a batch gives besides its gradient, over all devices. `crosses` is as in `Loss`."""

    changing: Tree
    aux: Tree
    terms: Tree
    positions: Positions | None
    form: Form = struct.field(pytree_node=False)
    crosses: bool = struct.field(pytree_node=False)


AddBatch: TypeAlias = Callable[[Window, Weights, jax.Array], tuple[Window, Added]]


def for_the_loss(parts: partition.Partition, run: Run, options: Options) -> Weights:
    def own(tree: Tree) -> Tree:
        return partition.with_trained(tree, devices.vary(partition.trained(tree), options.axes))

    floats = parts.select(run.params)
    cast = to_compute_dtype(floats, run.state, options.keep_float32, options.compute_dtype)
    return Weights(run.params, own(cast), own(floats))


@dataclasses.dataclass(frozen=True, eq=False)
class Runner:
    """What stays the same when a window is run again."""

    add: AddBatch
    parts: partition.Partition
    options: Options
    given: Given
    extra_args: Keywords
    replicas: Replicas | None

    def __call__(self, window: Window, run: Run) -> Run:
        is_open = window.counts.window.total_weight > 0
        filled, added = self.add(window, for_the_loss(self.parts, run, self.options), is_open)
        blocked = added.form is not Form.MEAN and is_open
        filled = filled.whole_or_nothing(window, blocked)
        keywords = self.extra_args | {"value": filled.mean_loss}
        call = Call(None, run.params, keywords, applies=True)
        # Without a collective, parameters that differ by device can only be copies.
        trained, scalar = partition.trained(run.params), run.state.window.total_weight
        split = shards.split_axes(trained, scalar, self.options.axes) if added.crosses else None

        closing = filled, run.state, call, split, blocked
        if self.replicas:
            params, state = self.replicas.left_to_compiler(Window.close, closing, run[:2])
        else:
            params, state = Window.close(*closing)

        applied, old = state.last_call.outcome == Outcome.APPLIED, self.given.state_leaves()
        changing = {
            i: lax.select(applied, conform(x, old[i]), old[i]) for i, x in added.changing.items()
        }
        return Run(
            params, state, changing, added.aux, added.terms, added.positions, Static(added.form)
        )


def add_batch(
    loss: Loss, window: Window, weights: Weights, is_open: jax.Array
) -> tuple[Window, Added]:
    """Adds every microbatch, unless the window `is_open` and the batch has to be all of it."""
    rules, axes, (params, cast, full) = window.rules, loss.options.axes, weights
    match loss.form:
        case Form.MEAN:
            prepared = one_loss.prepare(loss, rules)
        case Form.TERMS:
            prepared = terms.prepare(loss, rules, cast)
        case Form.WHOLE_BATCH:
            prepared = features.prepare(loss, window, cast, full)
    if loss.crosses and rules.noise_decay is not None:
        raise ValueError(
            "The model's collectives mix the devices' gradients, so they are not the "
            "independent samples that track_noise needs. Leave it out, or use sharded jit."
        )
    blocked = loss.form is not Form.MEAN and is_open

    window = window.for_loop(partition.trained(params))
    if prepared.gradient is not None:
        shared = partition.with_zeros(prepared.gradient, window.total, params)
        window = window.add_shared(trees.keep_if(jnp.logical_not(blocked), shared))
    add = functools.partial(_add, loss, prepared, cast, params, blocked)
    window, out = over_microbatches(loss, add, window, prepared.beside)

    aux = untagged(reductions.reduce_aux(out.aux, out.weight, axes))
    reduced = out.terms and reductions.reduce_terms(out.terms, out.weight, axes)
    return window, Added(
        changing=reductions.merge_model_state(out.model_state, out.weight, axes),
        aux=aux if prepared.aux is None else prepared.aux,
        terms=reduced or prepared.terms,
        positions=loss.plan.positions(),
        form=loss.form,
        crosses=loss.crosses or prepared.crosses,
    )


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
