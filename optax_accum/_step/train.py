"""The fused step: one call is one window."""

import numbers
from typing import Any, Protocol, TypeVar, cast, overload

import jax
import jax.numpy as jnp
import optax

from optax_accum._core import checks, partition, trees
from optax_accum._core.states import AccumulateState, Outcome
from optax_accum._core.trees import Tree
from optax_accum._gradients import Mask
from optax_accum._metrics import Metrics, metrics
from optax_accum._step.batching.buckets import Buckets
from optax_accum._step.batching.choose import check_cut, cut
from optax_accum._step.objectives.base import LossFn, Objective
from optax_accum._step.objectives.choose import check_keywords, with_objective
from optax_accum._step.reductions import as_reductions
from optax_accum._step.replay import Run, check_can_replay, replay
from optax_accum._step.window_run import WindowRun
from optax_accum._transforms.accumulate.buffers import gradient_shapes
from optax_accum._transforms.accumulate.rules import Rules
from optax_accum._transforms.accumulate.transformation import Accumulator
from optax_accum._transforms.accumulate.window import Window
from optax_accum._transforms.wrapper import wrapper_of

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
    aux_reduction: Tree = "mean",
    keep_float32: Mask = False,
    max_replays: int = 0,
    direct_add: bool = True,
    buckets: Buckets | None = None,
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
        tx: A transformation whose outermost wrapper is `accumulate`.
        microbatch_size: The rows in a microbatch; under `pmap` or `shard_map`, on one device. By
            default the batch is cut into `accumulation_steps` parts. Rows need not divide evenly.
        has_aux: Whether `loss_fn` returns `aux`. Its reduction is in `metrics.aux`.
        aux_reduction: `"mean"` (weighted), `"sum"` or `"max"`, in which microbatches of zero weight
            take no part; `"concat"`, for one value a row, in the order of the batch; or a tree of
            these that is a prefix of `aux`. A sum of 32-bit integers is a float, so cannot wrap.
        keep_float32: As in `value_and_grad`.
        max_replays: On overflow, how often to back off and run the window again in the same call.
            Each overflow counts in `total_skipped`, and the data counts once.
        direct_add: Has no effect, and is accepted so that programs which pass it keep working.
        buckets: Groups the rows by length and trims their padding, in place of `microbatch_size`.

    Example:
        >>> import jax, jax.numpy as jnp, optax, optax_accum as oa
        >>> tx = oa.accumulate(optax.sgd(1.0), accumulation_steps=2)
        >>> step = jax.jit(oa.make_step(lambda p, x: (jnp.mean(p * x), len(x)), tx))
        >>> params = jnp.zeros(())
        >>> params, state, m = step(params, tx.init(params), jnp.array([1.0, 2.0, 6.0]))
        >>> print(params, m.weight)
        -3.0 3.0
    """
    accumulator = wrapper_of(tx)
    if not isinstance(accumulator, Accumulator):
        raise TypeError(
            "make_step(loss_fn, tx) needs `accumulate` as the outermost wrapper of tx. Move the "
            "rest inside it, as in "
            "accumulate(dynamic_loss_scale(chain_or_partition), accumulation_steps)."
        )
    rules, axes = accumulator.rules, accumulator.rules.axes
    steps = int(rules.steps) if isinstance(rules.steps, numbers.Integral) else None
    check_cut(microbatch_size, buckets)
    if steps is microbatch_size is buckets is None:
        raise ValueError(
            "A schedule or a target_weight does not say how to cut a batch. Pass microbatch_size "
            "or buckets, or give `accumulate` an int for accumulation_steps."
        )
    reductions = as_reductions(aux_reduction)
    checks.check_count("max_replays", max_replays, minimum=0)

    def step(
        params: Tree,
        state: AccumulateState,
        batch: Tree,
        *args: Tree,
        key: jax.Array | None = None,
        model_state: Tree = None,
        **extra_args: Any,
    ) -> tuple[Any, ...]:
        rules.check_state(state)
        check_keywords(loss_fn, extra_args)
        parts = partition.Partition.split(params)
        like = partition.with_zeros(partition.trained(parts.floats), gradient_shapes(state), params)
        partition.check_gradients(like, gradient_shapes(state))
        plan = cut(batch, steps, microbatch_size, buckets, axes)
        moving = trees.on_device(partition.with_updates(params, like))
        start = Run(moving, state, jax.tree.map(jnp.asarray, model_state))

        def train(objective: Objective) -> tuple[Run, Metrics]:
            _check_window(objective, rules, state)
            run_window = WindowRun(objective, parts, plan, keep_float32, extra_args)
            if max_replays:
                check_can_replay(rules, state)
                closes = not objective.whole_window
                run, replays = replay(run_window, rules, start, max_replays, closes)
            else:
                run, replays = run_window(Window.open(rules, state), start), None
            m = metrics(run.state).replace(aux=run.aux, replays=replays, terms=run.terms)
            if objective.whole_window:  # Under jit, this NaN has to stand in for the error.
                m = m.replace(loss=jnp.where(m.outcome == Outcome.ACCUMULATING, jnp.nan, m.loss))
            return run, m

        run, m = with_objective(
            train, loss_fn, has_aux, reductions, rules.reduction, axes, args, key
        )
        result = parts.merge(run.params), run.state, m
        return result if model_state is None else (*result, run.model_state)

    return cast(Step, step)


def _check_window(objective: Objective, rules: Rules, state: AccumulateState) -> None:
    """Refuses what would change the window behind the back of a loss that has seen all of it."""
    if not (name := objective.whole_window):
        return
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
