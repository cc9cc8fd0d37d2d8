"""The fused step: one call is one window."""

import dataclasses
import functools
import numbers
from collections.abc import Callable
from typing import Any, Protocol, TypeVar, cast, overload

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from optax_accum._core import checks, devices, partition, trees
from optax_accum._core.reader import States
from optax_accum._core.states import AccumulateState, Outcome
from optax_accum._core.trees import Tree
from optax_accum._gradients import Mask
from optax_accum._metrics import Metrics, metrics
from optax_accum._step import plain
from optax_accum._step.batching.buckets import Buckets
from optax_accum._step.data_parallel import add_on_replicas
from optax_accum._step.loss import Form, Given, Loss, check_keywords, check_takes_segments
from optax_accum._step.options import Options
from optax_accum._step.replay import check_can_replay, replay
from optax_accum._step.replicas import Replicas
from optax_accum._step.whole_batch import LossFn
from optax_accum._step.window_run import Run, Runner, add_batch, for_the_loss
from optax_accum._transforms.accumulate import sums
from optax_accum._transforms.accumulate.accumulator import Accumulator
from optax_accum._transforms.accumulate.rules import Rules
from optax_accum._transforms.accumulate.window import Window
from optax_accum._transforms.pipeline import Pipeline

Params = TypeVar("Params")
ModelState = TypeVar("ModelState")


class Step(Protocol):
    """What `make_step` returns."""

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
    ) -> tuple[Params, optax.OptState, Metrics]: ...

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
    ) -> tuple[Params, optax.OptState, Metrics, ModelState]: ...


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

    One call cuts `batch` into microbatches and always closes the window: `accumulation_steps` only
    says how to cut, and `target_weight` is not read. It uses the state of `tx.update`, so a run can
    move between the two. A window that is open when the call begins is finished by it, unless
    the loss has terms or is a `whole_batch`. That is an error, and under jit the batch is rejected:
    nothing moves, the outcome is `ACCUMULATING` and the loss is NaN.

    `args` reach `loss_fn` as they are. They are not cut, differentiated or cast, and keep their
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
            cut the batch into `accumulation_steps` parts.
        has_aux: Whether `loss_fn` returns `aux`. Its reduction is in `metrics.aux`.
        aux_reduction: `"mean"` (weighted), `"sum"`, `"max"` or `"min"`, in which microbatches of
            zero weight take no part; `"concat"`, for one value a row, in the order of the batch; or
            a tree of these that is a prefix of `aux`. A sum of 32-bit integers is a float, so
            cannot wrap. By default floats are averaged, and integers are refused.
        keep_float32: As in `value_and_grad`.
        max_replays: On overflow, how often to back off and run the window again in the same call.
            Each overflow counts in `total_skipped`, and the data counts once.
        buckets: Trims the padding of the rows, or packs them, in place of `microbatch_size`.
        compute_dtype: What the parameters are cast to for the loss, once a window. By default it is
            the scaler's, and without a scaler they are not cast.
        data_axis: Under plain `jit`, the mesh axis or axes that split the rows. Each device then
            adds up its own gradients, and they are exchanged once a window. Parameters that are
            split over it are gathered once. A layer that mixes rows sees those of one device.

    Example:
        >>> import jax, jax.numpy as jnp, optax, optax_accum as oa
        >>> tx, loss_fn = optax.sgd(1.0), lambda p, x: (jnp.mean(p * x), len(x))
        >>> step = jax.jit(oa.make_step(loss_fn, tx, microbatch_size=2))
        >>> params = jnp.zeros(())
        >>> params, state, m = step(params, tx.init(params), jnp.array([1.0, 2.0, 6.0]))
        >>> print(params, m.weight)
        -3.0 3.0
    """
    return step_with(loss_fn, tx, Options.of(locals()), loss_fn)


def step_with(
    loss_fn: LossFn,
    tx: optax.GradientTransformation,
    options: Options,
    users_own: LossFn,
    as_model: Callable[[Tree], Tree] = lambda params: params,
) -> Step:
    check_takes_segments(loss_fn, options)
    own_rules = _rules_of(tx, options)
    if own_rules:
        steps = int(own_rules.steps) if isinstance(own_rules.steps, numbers.Integral) else None
        shared: Any = {"reduction": own_rules.reduction, "axes": own_rules.axes, "steps": steps}
        options = dataclasses.replace(options, **shared)

    def step(
        params: Tree,
        state: Any,
        batch: Tree,
        *args: Tree,
        key: jax.Array | None = None,
        model_state: Tree = None,
        **extra_args: Any,
    ) -> tuple[Any, ...]:
        check_keywords(users_own, extra_args)
        parts, given = partition.Partition.split(params), Given(batch, args, key, model_state)
        partition.check_not_reduced(parts.floats)
        rules, state = (own_rules, state) if own_rules else plain.open_window(tx, parts, state)
        rules.check_state(state)
        if not rules.axes and (axes := devices.unchecked_axes()):
            raise ValueError(plain.APART.format(axes))
        _check_scaled(options, rules, state)
        shapes = sums.of(state).shapes(parts.floats)
        like = partition.with_zeros(partition.trained(parts.floats), shapes, params)
        partition.check_gradients(like, shapes)
        start = Run(trees.on_device(partition.with_updates(params, like)), state)

        def look(options: Options, given: Given, model: Tree, floats: Tree) -> Loss:
            loss = Loss(
                loss_fn, options, given, lambda x: as_model(partition.merge(model, x)), floats
            )
            _check_window(loss.form, rules, state)
            return loss

        if replicas := Replicas.find(options.data_axis, (params, batch)):
            add = functools.partial(add_on_replicas, replicas, look, options, given, params)
        else:
            loss = look(options, given, params, for_the_loss(parts, start, options).cast)
            add = functools.partial(add_batch, loss)
        once = Runner(add, parts, options, given, extra_args, replicas)
        if options.max_replays:
            check_can_replay(rules, state)
            run, replays = replay(once, rules, start, options.max_replays)
        else:
            run, replays = once(Window.open(rules, state), start), None

        state, m = (
            run.state,
            metrics(run.state).replace(aux=run.aux, replays=replays, terms=run.terms),
        )
        if run.positions:
            m = m.replace(positions=run.positions.computed, padding=run.positions.padding)
        assert run.form
        if run.form.content is not Form.MEAN:
            # Under jit, this NaN has to stand in for the error of an open window.
            m = m.replace(loss=jnp.where(m.outcome == Outcome.ACCUMULATING, jnp.nan, m.loss))
        if not own_rules:
            state, m = state.inner_state, plain.without_window(m)
        result = parts.merge(run.params), state, m
        return result if model_state is None else (*result, given.state_with(run.changing))

    return cast(Step, step)


def _rules_of(tx: optax.GradientTransformation, options: Options) -> Rules | None:
    """Those of `accumulate`, if it is the outermost wrapper."""
    if Pipeline.behind(getattr(getattr(tx, "update", None), "__wrapped__", None)):
        raise TypeError(
            "The `update` of tx has been wrapped, as by jax.jit, but make_step does its work and "
            "never calls it. Pass tx as `accumulate` returned it, and jit the step."
        )
    pipeline = Pipeline.of(tx)
    if not isinstance(pipeline.end, Accumulator):
        if options.microbatch_size is options.buckets is None:
            raise TypeError(
                "Nothing says how to cut a batch. Pass microbatch_size or buckets. To cut it by "
                f"accumulation_steps, {plain.OUTERMOST}"
            )
        return None
    if pipeline.stages:
        raise TypeError(f"For make_step, {plain.OUTERMOST} Move the rest inside it.")
    if options.data_axis and not pipeline.end.rules.weighted:
        raise ValueError(
            "With weighted=False and data_axis, each device's part of a microbatch would count as "
            "1, and not the microbatch. Leave one of them out."
        )
    return pipeline.end.rules


def _check_scaled(options: Options, rules: Rules, state: AccumulateState) -> None:
    is_fixed = checks.is_traced(rules.loss_scale) or rules.loss_scale != 1
    if options.compute_dtype == jnp.float16 and not (is_fixed or States(state).scalers):
        raise ValueError(
            "compute_dtype is float16 and the loss is not scaled, so small gradients would round "
            "to zero. Wrap the optimizer in dynamic_loss_scale, or use bfloat16."
        )


def _check_window(form: Form, rules: Rules, state: AccumulateState) -> None:
    """Refuses what would change the window behind the back of a loss that has seen all of it."""
    if form is Form.MEAN:
        return
    name = form.value
    for option, given in [
        ("drop_nonfinite", rules.drop_nonfinite),
        ("weighted=False", not rules.weighted),
    ]:
        if given:
            raise ValueError(
                f"`accumulate` has {option}, but {name} needs every microbatch at its true "
                "weight. Leave it out. To survive an overflow, pass max_replays to make_step."
            )
    weight = state.window.total_weight
    if not checks.is_traced(weight) and float(weight) > 0:
        raise ValueError(
            f"The state has an open window, but {name} needs its batch to be the whole window. "
            "Close the window first, with optax_accum.flush."
        )
