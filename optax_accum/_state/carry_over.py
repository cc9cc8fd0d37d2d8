"""Moving a run to another set of wrappers."""

import collections
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_accum._state import reader, sums
from optax_accum._state.reader import States
from optax_accum._state.states import (
    WRAPPERS,
    AccumulateState,
    LossScaleState,
    RoundingState,
    TrackNormsState,
)
from optax_accum._util import arithmetic, bfloat16, boxes, checks, trees
from optax_accum._util.trees import Tree

_WINDOWS = AccumulateState, optax.MultiStepsState

_WRAPPERS = *WRAPPERS, RoundingState, optax.MultiStepsState


def carry_over(old_state: optax.OptState, new_state: optax.OptState) -> optax.OptState:
    """Returns `new_state`, going on from where `old_state` has got to. Call it outside jit.

    The two must be of the same optimizer and parameters. They may differ in our wrappers and in
    `optax.MultiSteps`, and in links of a chain that have no state. The result has the optimizer's
    old moments and counts, and the number of updates. A wrapper that both have keeps its own state,
    but a scaler with a new `compute_dtype` starts at its new scale. An open window is kept.

    What the new state stores in bfloat16, for `stochastic_rounding` or as the `dtype` of
    `accumulate`, is rounded to nearest. Nothing else may lose precision.

    Args:
        old_state: The state of the run so far. The result shares arrays with it.
        new_state: What `init` of the new transformation returns. It gives the shardings.

    Raises:
        ValueError: If the optimizers or their injected settings differ, or an open window cannot
            be kept exactly.

    Example:
        >>> import jax.numpy as jnp, optax, optax_accum as oa
        >>> adam, params = optax.adam(0.1), jnp.ones(2)
        >>> _, old = adam.update(jnp.full(2, 10.0), adam.init(params))
        >>> tx = oa.accumulate(oa.dynamic_loss_scale(adam), accumulation_steps=4)
        >>> state = oa.carry_over(old, tx.init(params))
        >>> print(optax.tree.get(state, "mu"), oa.metrics(state).accumulation.total_updates)
        [1. 1.] 1
    """
    for name, state in {"old_state": old_state, "new_state": new_state}.items():
        for leaf in jax.tree.leaves(state):
            if checks.is_traced(leaf) or isinstance(leaf, jax.ShapeDtypeStruct) or callable(leaf):
                raise TypeError(
                    f"`{name}` holds a {type(leaf).__name__}, and not an array. Outside jit, call "
                    "carry_over(old_state, tx.init(params))."
                )
    if jnp.any(jnp.asarray(_count_updates(boxes.unbox(new_state)))):
        raise ValueError(
            "`new_state` has made updates, which would be lost. Pass the run's state first, as in "
            "carry_over(old_state, tx.init(params))."
        )
    old = boxes.unbox(old_state)
    if any(_is_open(x) for x in _wrappers(old) if isinstance(x, AccumulateState)):
        new_state = States(new_state).map_accumulators(_with_buffer)
    new = boxes.unbox(new_state)
    _check_settings(_bare(old), _bare(new))
    moments = iter(_carry_optimizer(_bare(old), _bare(new), _may_round(new)))
    partners, updates = _pair(_wrappers(old), _wrappers(new)), _count_updates(old)

    def carry(node: Any) -> Any:
        if not isinstance(node, _WRAPPERS):
            return next(moments)
        partner = next(partners)
        inner = jax.tree.map(carry, _inside(node), is_leaf=_is_wrapper)
        return _carry_wrapper(partner, node, inner, updates)

    return boxes.rebox(jax.tree.map(carry, new, is_leaf=_is_wrapper), new_state)


def _is_wrapper(node: object) -> bool:
    return isinstance(node, _WRAPPERS)


def _inside(node: Any) -> Tree:
    return node.inner_opt_state if isinstance(node, optax.MultiStepsState) else node.inner_state


def _wrappers(state: Tree) -> list[Any]:
    """All of them, each before those inside it."""
    return [
        x for node in reader.outermost(state, _WRAPPERS) for x in (node, *_wrappers(_inside(node)))
    ]


def _bare(state: Tree) -> Tree:
    return reader.map_outermost(lambda node: _bare(_inside(node)), _WRAPPERS, state)


def _may_round(state: Tree) -> list[bool]:
    """For each leaf of the bare state, whether it lies inside `stochastic_rounding`."""
    flags = jax.tree.map(lambda _: False, state)
    inside = functools.partial(jax.tree.map, lambda _: True)
    return jax.tree.leaves(_bare(reader.map_outermost(inside, RoundingState, flags)))


def _is_open(node: Any) -> bool:
    if isinstance(node, optax.MultiStepsState):
        return bool(jnp.any(node.mini_step))
    return isinstance(node, AccumulateState) and bool(jnp.any(node.window.microbatches))


def _with_buffer(node: AccumulateState) -> AccumulateState:
    """Lends one to a run with `accumulation_steps=1` that has a longer window to finish."""
    return node if sums.is_stored(node) or node.axes.content else sums.layout_of(node).abstract()


def _count_updates(state: Tree) -> Any:
    for node in _wrappers(state):
        if isinstance(node, optax.MultiStepsState):
            return node.gradient_step
        if isinstance(node, AccumulateState):
            return node.totals.total_updates
        if isinstance(node, TrackNormsState):
            return node.record.step
        if isinstance(node, RoundingState):
            return node.draws
    leaves = jax.tree.leaves_with_path(state)
    return next((x for path, x in leaves if path[-1:] == (jax.tree_util.GetAttrKey("count"),)), 0)


def _pair(olds: list[Any], news: list[Any]) -> Iterator[Any]:
    """For each new wrapper, the old one of its kind and rank, or `None`."""

    def kind(node: Any) -> Any:
        return _WINDOWS if isinstance(node, _WINDOWS) else type(node)

    before, after = (collections.Counter(map(kind, nodes)) for nodes in (olds, news))
    waiting = [node for node in olds if before[kind(node)] == after[kind(node)]]
    for node in filter(_is_open, olds):
        if isinstance(node, optax.MultiStepsState):
            raise ValueError(
                "MultiSteps has an open window, whose weights it has not kept. Carry the state "
                "over just after an update, when its mini_step is 0."
            )
        if before[_WINDOWS] != after[_WINDOWS]:
            raise _cannot_keep("the new state has no `accumulate` in its place")
    queues = {k: iter([node for node in waiting if kind(node) == k]) for k in after}
    return (next(queues[kind(node)], None) for node in news)


def _carry_optimizer(old: Tree, new: Tree, may_round: list[bool]) -> list[Any]:
    """The leaves of `old`, typed and placed as those of `new`."""

    def describe(state: Tree) -> dict[str, str]:
        # A place in a chain is left out of the name, so that links without state may move.
        seen: collections.Counter[str] = collections.Counter()
        found = {}
        for path, leaf in jax.tree.leaves_with_path(state):
            name = trees.path_name(
                tuple(k for k in path if not isinstance(k, jax.tree_util.SequenceKey))
            )
            seen[name] += 1
            found[name + f" (number {seen[name]})" * (seen[name] > 1)] = f"shape {jnp.shape(leaf)}"
        return found

    olds, news = describe(old), describe(new)
    if problems := trees.differences(olds, news):
        raise ValueError(
            "`old_state` is not of the new state's optimizer and parameters. Only our "
            "wrappers and MultiSteps may differ. To drop another, such as optax.apply_if_finite, "
            f"put its inner state in its place. Or start anew with `init`.{problems}"
        )
    leaves = dict(zip(olds, jax.tree.leaves(old)))
    for name, leaf, allowed in zip(news, jax.tree.leaves(new), may_round):
        _check_precision(name, leaves[name], leaf, allowed)
    return [_placed(leaves[name], x) for name, x in zip(news, jax.tree.leaves(new))]


def _check_settings(old: Tree, new: Tree) -> None:
    """Either value may be the one that is meant: a run's may have been changed as it went."""
    kinds = optax.InjectHyperparamsState, optax.InjectStatefulHyperparamsState
    for before, after in zip(reader.outermost(old, kinds), reader.outermost(new, kinds)):
        scheduled = getattr(after, "hyperparams_states", {})
        for name in before.hyperparams.keys() & after.hyperparams.keys() - scheduled.keys():
            was, wanted = (np.asarray(x.hyperparams[name], float) for x in (before, after))
            if was.shape == wanted.shape and not np.allclose(was, wanted, rtol=1e-6, atol=0):
                raise ValueError(
                    f"The injected {name} is {was} in the old state, and {wanted} in the new. Set "
                    f"the one that you want in both first, with optax.tree.set(state, {name}=...)."
                )
        _check_settings(before.inner_state, after.inner_state)


def _check_precision(name: str, old: Any, new: Any, may_round: bool) -> None:
    before, after = jnp.result_type(old), jnp.result_type(new)
    if before == after or (may_round and bfloat16.is_bfloat16(new)):
        return
    with jax.numpy_dtype_promotion("standard"):
        narrows = jnp.promote_types(before, after) != after
    if narrows:
        raise ValueError(
            f"{name} is {before}, and would be rounded to {after} in the new state. Call `init` "
            f"with {before} parameters, or cast the old state yourself. For bfloat16, wrap the "
            "new optimizer in optax_accum.stochastic_rounding."
        )


def _placed(value: Any, like: Any) -> Any:
    if getattr(value, "dtype", None) != jnp.result_type(like) or not isinstance(value, jax.Array):
        value = jnp.asarray(value, jnp.result_type(like))
    if value.shape != jnp.shape(like):
        value = jnp.broadcast_to(value, jnp.shape(like))
    return jax.device_put(value, like.sharding) if getattr(like, "committed", False) else value


def _copied(old: Tree, like: Tree) -> Tree:
    """Small values are copied, since an array that is twice in a state cannot be donated."""
    return jax.tree.map(lambda x, y: _placed(jnp.copy(x), y), old, like)


def _taking(old: Any, new: Any, *left: str) -> Any:
    """`new` with the fields of `old`, but for those named."""
    fields = set(new._fields) - {"inner_state", *left}
    return new._replace(**{x: _copied(getattr(old, x), getattr(new, x)) for x in fields})


def _carry_wrapper(old: Any, new: Any, inner: Tree, updates: Any) -> Any:
    if isinstance(new, _WINDOWS) and old is not None:
        updates = _count_updates(old)
    if isinstance(new, optax.MultiStepsState):
        if _is_open(old):
            raise _cannot_keep("MultiSteps has no weights")
        return new._replace(
            inner_opt_state=inner, gradient_step=_copied(updates, new.gradient_step)
        )
    new = new._replace(inner_state=inner)
    if isinstance(new, AccumulateState):
        return _carry_window(old, new, updates)
    if isinstance(new, TrackNormsState):
        if old is not None and old.group_names == new.group_names:
            return _taking(old, new)
        return new._replace(record=new.record._replace(step=_copied(updates, new.record.step)))
    if isinstance(new, RoundingState):
        return new._replace(draws=_copied(updates if old is None else old.draws, new.draws))
    if old is None:
        return new
    if isinstance(new, LossScaleState) and old.compute_dtype != new.compute_dtype:
        return new._replace(total_skipped=_copied(old.total_skipped, new.total_skipped))
    return _taking(old, new, "compute_dtype")


def _carry_window(old: Any, new: AccumulateState, updates: Any) -> AccumulateState:
    scaler = States(new.inner_state).leading_scaler
    scale = _copied(
        scaler.current_scale if scaler else new.window.loss_scale, new.window.loss_scale
    )
    new = new._replace(window=new.window._replace(loss_scale=scale))
    if not isinstance(old, AccumulateState):
        count = _copied(updates, new.totals.total_updates)
        return new._replace(totals=new.totals._replace(total_updates=count))

    new = _taking(old, new, "window", "buffer", "axes", "owners", "accumulation_steps", "noise")
    if new.noise is not None and old.noise is not None:
        new = new._replace(noise=_copied(old.noise, new.noise))
    if not _is_open(old):
        return new
    if new.noise is not None and old.noise is None:
        # This window's first microbatches were not measured. Infinity keeps it out of the estimate.
        unusable = _copied(jnp.inf, new.noise.weighted_squares)
        new = new._replace(noise=new.noise._replace(weighted_squares=unusable))
    if not sums.layout_of(old).is_like(new):
        raise _cannot_keep(
            "the new state lays its sum out for other devices (a Checkpointer can move it there)"
        )

    def rescaled(total: Tree, like: Tree) -> Tree:
        jax.tree.map(lambda x, y: _check_precision("The open window", x, y, True), total, like)
        total = jax.tree.map(_placed, total, like)
        factor = jnp.max(scale) / jnp.max(_placed(old.window.loss_scale, scale))
        result = arithmetic.map_by_kind(total, trained=lambda x: _times(x, factor))
        was_guarded = States(old.inner_state).leading_scaler is not None
        # As one program: CPU devices hang on a long queue of them, one for each split leaf.
        all_finite = jax.jit(trees.all_finite)
        if not all_finite(result) and ((was_guarded and not scaler) or all_finite(total)):
            raise _cannot_keep("its sum would not be finite in the new state")
        return jax.tree.map(_placed, result, like)

    window = _taking(old.window, new.window, "dtype", "loss_scale")
    return sums.layout_of(old).moved_to(new._replace(window=window), rescaled, _copied)


def _times(x: jax.Array, factor: jax.Array) -> jax.Array:
    """The factor itself is not rounded to bfloat16."""
    return arithmetic.multiply(trees.widen(x), factor).astype(x.dtype)


def _cannot_keep(reason: str) -> ValueError:
    return ValueError(
        f"The old state has an open window, but {reason}. Close the window first, with "
        "optax_accum.flush and the old transformation."
    )
