"""`make_step`: the fused step, in which one call splits a batch and makes one update."""

import dataclasses
import functools
import numbers
from typing import Any, Protocol, TypeVar, cast, overload

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.typing import DTypeLike

from optax_accum._batching.buckets import Buckets
from optax_accum._devices import array_types, host_memory
from optax_accum._devices.array_types import match_type
from optax_accum._state import reader, sums
from optax_accum._state.metrics import Metrics
from optax_accum._state.reader import States
from optax_accum._state.sharding import keep_statistics_replicated
from optax_accum._state.states import Outcome
from optax_accum._step.loss_checks import adapt_loss, check_keywords
from optax_accum._step.model import Arguments
from optax_accum._step.options import Options
from optax_accum._step.updates import Updater, with_replays
from optax_accum._step.whole_batch import LossFn
from optax_accum._transforms import half_precision, mean
from optax_accum._transforms.accumulation import Accumulator
from optax_accum._transforms.call import Keywords
from optax_accum._transforms.gradients import Mask, compute_dtype_of
from optax_accum._transforms.pipeline import Pipeline
from optax_accum._transforms.window import WindowRules
from optax_accum._util import checks, parameters
from optax_accum._util.trees import Tree

_OUTERMOST = (
    "`accumulate` must be the outermost wrapper of tx, with its own `update`, as in "
    "accumulate(dynamic_loss_scale(chain_or_partition), accumulation_steps)."
)

Params = TypeVar("Params")
ModelState = TypeVar("ModelState")


class Step(Protocol):
    """The type of the function that `make_step` returns, with and without `model_state`."""

    @overload
    def __call__(
        self,
        params: Params,
        state: optax.OptState,
        batch: Tree,
        *args: Tree,
        key: jax.Array | None = None,
        model_state: None = None,
        **extra_args: Any,
    ) -> tuple[Params, optax.OptState, Metrics]:
        """Makes one update on `batch`. Returns the new parameters and state, and the metrics."""

    @overload
    def __call__(
        self,
        params: Params,
        state: optax.OptState,
        batch: Tree,
        *args: Tree,
        key: jax.Array | None = None,
        model_state: ModelState,
        **extra_args: Any,
    ) -> tuple[Params, optax.OptState, Metrics, ModelState]:
        """Makes one update for a model with state, and returns the new `model_state` last."""


def make_step(
    loss_fn: LossFn,
    tx: optax.GradientTransformation,
    *,
    microbatch_size: int | None = None,
    has_aux: bool = False,
    aux_reduction: Tree = None,
    keep_float32: Mask = False,
    max_replays: int = 0,
    buckets: Buckets | None = None,
    compute_dtype: DTypeLike | None = None,
    data_axis: str | tuple[str, ...] | None = None,
) -> Step:
    """Makes `step(params, state, batch, *args) -> (params, state, metrics)`, for you to jit.

    Up to rounding, a call equals this code, but holds only one microbatch's activations:

        grads, weight = jax.grad(loss_fn, has_aux=True)(params, batch, *args)
        updates, state = tx.update(grads, state, params)
        params = optax.apply_updates(params, updates)

    With `accumulate` in `tx`, each call closes the window: `accumulation_steps` only says how to
    split the batch, and `target_weight` is not read. The state is that of `tx.update`, so a run can
    move between the two. A call finishes a window that `tx.update` has left open, unless the loss
    has terms or is a `whole_batch`. That raises `ValueError`, and under jit the batch is rejected.
    A rejected batch changes nothing and has a NaN loss, and `metrics.reason` says why.

    `args` reach `loss_fn` as they are. They are not split, differentiated or cast, and keep their
    shardings, so they suit a frozen base, a reference model or a coefficient.

    `step` takes two more keywords, and passes any others to the inner optimizer:

    - `key`: `loss_fn` gets `key=`, a distinct one for each microbatch and device.
    - `model_state`: `loss_fn` gets `model_state=` and returns the new one last; so does `step`.
      It is left as it was by a microbatch of zero weight, and by a window that is not applied.

    Args:
        loss_fn: `loss_fn(params, microbatch, *args)` returns `(loss, weight)`, or
            `(loss, weight, aux)`. The loss and the weight may be dicts with the same keys. The loss
            is then the sum of these terms, each a weighted mean over the window and all devices.
            For a loss that compares rows with each other, pass a `whole_batch`.
        tx: Any optimizer, with its own state. The metrics that need the counters of `accumulate`
            are then `None`. Or a transformation whose outermost wrapper is `accumulate`.
        microbatch_size: The rows in a microbatch: on all devices under `jit`, and on one under
            `pmap` or `shard_map`. Rows need not divide evenly. With `accumulate`, the default is to
            split the batch into `accumulation_steps` parts.
        has_aux: Whether `loss_fn` returns `aux`. Its reduction is in `metrics.aux`.
        aux_reduction: `"mean"` (weighted), `"sum"`, `"max"` or `"min"`, in which microbatches of
            zero weight take no part; `"concat"`, for one value a row, in the order of the batch; or
            a tree of these that is a prefix of `aux`. A sum of 32-bit integers is a float, so
            cannot wrap. By default floats are averaged, and an integer raises `TypeError`.
        keep_float32: As in `value_and_grad`.
        max_replays: On overflow, how often to back off and run the window again in the same call.
            Each overflow counts in `total_skipped`, and the data counts once.
        buckets: Trims the padding of the rows, or packs them, in place of `microbatch_size`.
        compute_dtype: What the parameters are cast to for the loss, once a window. By default it is
            the scaler's, and without a scaler they are not cast.
        data_axis: Under plain `jit`, the mesh axis or axes that split the rows. Each device then
            adds up its own gradients, and they are all-reduced once a window. Any number of rows
            will do. Parameters and `args` that are split over it are gathered once. A layer that
            mixes rows sees those of one device.

    Example:
        >>> import jax, jax.numpy as jnp, optax, optax_accum as oa
        >>> tx, loss_fn = optax.sgd(1.0), lambda p, x: (jnp.mean(p * x), len(x))
        >>> step = jax.jit(oa.make_step(loss_fn, tx, microbatch_size=2))
        >>> params = jnp.zeros(())
        >>> params, state, m = step(params, tx.init(params), jnp.array([1.0, 2.0, 6.0]))
        >>> print(params, m.weight)
        -3.0 3.0
    """
    options = Options.from_arguments(locals())
    loss_fn = adapt_loss(loss_fn, options)
    options = options_for(tx, options)

    def step(
        params: Tree,
        state: Any,
        batch: Tree,
        *args: Tree,
        key: jax.Array | None = None,
        model_state: Tree = None,
        **extra_args: Any,
    ) -> tuple[Any, ...]:
        check_keywords(loss_fn, extra_args)
        arguments = Arguments(params, batch, args, key, model_state)
        results = train(loss_fn, tx, options, arguments, state, extra_args)
        return results[:3] if model_state is None else results

    return cast(Step, step)


def train(
    loss_fn: LossFn,
    tx: optax.GradientTransformation,
    options: Options,
    arguments: Arguments,
    state: Any,
    keywords: Keywords,
) -> tuple[Tree, optax.OptState, Metrics, Tree]:
    """Runs one call of a step. Returns the new parameters, state, metrics and model state.

    `options` must come from `options_for`, and `keywords` go to the optimizer. It raises if the
    state does not suit `tx`, the parameters or the options.
    """
    given_state, state = state, reader.records_on_device(state)
    pipeline = Pipeline.from_transformation(tx)
    rules = pipeline.end.rules if isinstance(pipeline.end, Accumulator) else None
    floats = parameters.FloatPartition.split(arguments.params).floats
    parameters.check_not_reduced(floats)
    _check_state(state, rules, options, floats)
    dtype = compute_dtype_of(state, options.compute_dtype)
    options = dataclasses.replace(options, compute_dtype=dtype)

    updater = Updater(loss_fn, options, arguments, keywords)
    like_grads = parameters.trained(floats)
    if rules:
        attempt = functools.partial(updater.with_window, rules, state)
        sum_shapes = sums.layout_of(state).shapes(floats)
        like_grads = parameters.with_integer_zeros(like_grads, sum_shapes, arguments.params)
        parameters.check_gradients(like_grads, sum_shapes)
    else:
        attempt = functools.partial(updater.with_optimizer, pipeline)

    params = host_memory.on_device(parameters.select_updated(arguments.params, like_grads))
    if options.max_replays:
        new_params, state, metrics, summary = with_replays(
            attempt, params, state, options.max_replays
        )
    else:
        new_params, state, metrics, summary = attempt(params, state)
    state = host_memory.back_on_host(keep_statistics_replicated(state, params), given_state)

    metrics = metrics.replace(aux=summary.aux, terms=summary.terms, reason=summary.reason)
    if summary.positions:
        computed, real = summary.positions
        metrics = metrics.replace(positions=computed, padding=jnp.maximum(computed - real, 0))
    old_leaves, is_applied = arguments.state_leaves(), metrics.outcome == Outcome.APPLIED
    new_leaves = {
        index: lax.select(is_applied, match_type(new, old_leaves[index]), old_leaves[index])
        for index, new in summary.model_state.items()
    }
    new_params = parameters.merge(arguments.params, new_params)
    return new_params, state, metrics, arguments.state_with(new_leaves)


def options_for(tx: optax.GradientTransformation, options: Options) -> Options:
    """Returns `options`, completed by the arguments of `accumulate` if `tx` begins with that.

    It raises `TypeError` if `make_step` cannot run `tx`, or nothing gives the size of a microbatch.
    """
    if Pipeline.behind(getattr(getattr(tx, "update", None), "__wrapped__", None)):
        raise TypeError(
            "The `update` of tx has been wrapped, as by jax.jit, but make_step does its work and "
            "never calls it. Pass tx as `accumulate` returned it, and jit the step."
        )
    pipeline = Pipeline.from_transformation(tx)
    if not isinstance(pipeline.end, Accumulator):
        if options.microbatch_size is options.buckets is None:
            raise TypeError(
                "Nothing says how large a microbatch is. Pass microbatch_size or buckets. To use "
                f"accumulation_steps, {_OUTERMOST}"
            )
        return options
    if pipeline.stages:
        raise TypeError(f"For make_step, {_OUTERMOST} Move the rest inside it.")
    rules = pipeline.end.rules
    steps = int(rules.steps) if isinstance(rules.steps, numbers.Integral) else None
    return dataclasses.replace(
        options, reduction=rules.summing.reduction, axes=rules.axes, steps=steps
    )


def _check_state(state: Any, rules: WindowRules | None, options: Options, floats: Tree) -> None:
    """Raises if `state` does not suit the `options`, or the map that the step runs in.

    `rules` are those of `accumulate` if `tx` begins with it, and `floats` are the trained
    parameters.
    """
    if rules:
        rules.check_state(state)
    else:
        _check_optimizer(state, floats)
    unreduced_axes = (
        array_types.untracked_axes() if rules else jax.sharding.get_abstract_mesh().manual_axes
    )
    if unreduced_axes and not options.axes:
        raise ValueError(
            "The step runs under pmap or shard_map, and each device would train by itself. Name "
            "that axis there, and in accumulate(optimizer, 1, axis_name=...). Or use jit with "
            "data_axis."
        )
    has_scaler = bool(States(state).scalers)
    has_fixed_scale = rules and (checks.is_traced(rules.loss_scale) or rules.loss_scale != 1)
    if options.compute_dtype == jnp.float16 and not (has_scaler or has_fixed_scale):
        raise ValueError(
            "compute_dtype is float16 and the loss is not scaled, so small gradients would round "
            "to zero. Wrap the optimizer in dynamic_loss_scale, or use bfloat16."
        )
    if options.max_replays and not has_scaler:
        raise ValueError("max_replays has no scale to lower. Put `dynamic_loss_scale` inside tx.")
    if options.max_replays and rules and rules.summing.drop_nonfinite:
        raise ValueError(
            "max_replays runs an overflowed microbatch again, and drop_nonfinite goes on without "
            "it. Choose one."
        )


def _check_optimizer(state: optax.OptState, floats: Tree) -> None:
    """Raises if `make_step` cannot run a `tx` that does not begin with `accumulate`.

    An example is one with `optax.MultiSteps` in it. It also warns of half-precision `floats`.
    """
    if States(state).accumulators:
        raise TypeError(
            f"The state holds an `accumulate`, but tx does not begin with one. {_OUTERMOST} To go "
            "on without it, move the run with optax_accum.carry_over(state, tx.init(params))."
        )
    if reader.outermost(state, optax.MultiStepsState):
        raise TypeError(
            "tx holds optax.MultiSteps, which would average whole batches without their weights. "
            "make_step accumulates by itself, so pass it the optimizer that MultiSteps wraps."
        )
    mean.check_optimizer(state)
    half_precision.warn_of_parameters(floats, state)
