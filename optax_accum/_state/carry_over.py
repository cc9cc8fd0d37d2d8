"""Moves a run to another set of wrappers, around the same optimizer.

Each state is taken apart into its wrappers and the optimizer's state inside them. The optimizer's
leaves are matched by name, and the wrappers by kind and order:

    old     accumulate(                   adam )
    new     accumulate(dynamic_loss_scale(adam))

Here Adam's moments and count are carried over, and so are the totals of `accumulate`. The scaler
has no counterpart, so it starts as `init` made it. If the old window is open, its sum is multiplied
by the new loss scale, since the window's remaining gradients will be scaled too.
"""

import collections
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

# These two count as one kind of wrapper, so that either can take over from the other.
_ACCUMULATORS = AccumulateState, optax.MultiStepsState

# In this file, a wrapper is a state of any of these types.
_WRAPPERS = *WRAPPERS, RoundingState, optax.MultiStepsState


def carry_over(old_state: optax.OptState, new_state: optax.OptState) -> optax.OptState:
    """Returns `new_state`, going on from where `old_state` has got to. Call it outside jit.

    The two must be of the same optimizer and parameters. They may differ in our wrappers and in
    `optax.MultiSteps`, and in stateless transformations of a chain. The result has the optimizer's
    old moments and counts, and the number of updates. A wrapper that both have keeps its own state,
    but a scaler with a new `compute_dtype` starts at its new scale. So that none is paired wrongly,
    all wrappers of one kind start anew if their number has changed. An open window is kept.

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
    _check_is_concrete("old_state", old_state)
    _check_is_concrete("new_state", new_state)
    new_updates = _count_updates(boxes.unbox(new_state))
    if jnp.any(jnp.asarray(new_updates)):
        raise ValueError(
            "`new_state` has made updates, which would be lost. Pass the run's state first, as in "
            "carry_over(old_state, tx.init(params))."
        )
    old = boxes.unbox(old_state)
    old_wrappers = _all_wrappers(old)
    if any(_has_open_window(x) for x in old_wrappers if isinstance(x, AccumulateState)):
        new_state = States(new_state).map_accumulators(_with_buffer)
    new = boxes.unbox(new_state)

    old_optimizer = _strip_wrappers(old)
    new_optimizer = _strip_wrappers(new)
    _check_hyperparams(old_optimizer, new_optimizer)
    # Both iterators are in the order in which `carry` visits the new state.
    leaves = iter(_carry_optimizer(old_optimizer, new_optimizer, _is_inside_rounding(new)))
    counterparts = _match_wrappers(old_wrappers, _all_wrappers(new))
    update_count = _count_updates(old)

    def carry(node: Any) -> Any:
        """Returns the next leaf or wrapper `node` of the new state, with the old run's values."""
        if not _is_wrapper(node):
            return next(leaves)
        counterpart = next(counterparts)
        inner_state = jax.tree.map(carry, _inner_state(node), is_leaf=_is_wrapper)
        return _carry_wrapper(counterpart, node, inner_state, update_count)

    carried = jax.tree.map(carry, new, is_leaf=_is_wrapper)
    return boxes.rebox(carried, new_state)


def _check_is_concrete(name: str, state: Tree) -> None:
    """Raises `TypeError` if the argument `name` has a tracer, an abstract array or a function."""
    for leaf in jax.tree.leaves(state):
        if checks.is_traced(leaf) or isinstance(leaf, jax.ShapeDtypeStruct) or callable(leaf):
            raise TypeError(
                f"`{name}` holds a {type(leaf).__name__}, and not an array. Outside jit, call "
                "carry_over(old_state, tx.init(params))."
            )


def _is_wrapper(node: object) -> bool:
    """Whether `node` is the state of one of our wrappers, or of `optax.MultiSteps`."""
    return isinstance(node, _WRAPPERS)


def _inner_state(wrapper: Any) -> Tree:
    """Returns the state of the transformation that `wrapper` wraps."""
    if isinstance(wrapper, optax.MultiStepsState):
        return wrapper.inner_opt_state
    return wrapper.inner_state


def _all_wrappers(state: Tree) -> list[Any]:
    """Returns all wrappers in `state`, each before those inside it."""
    wrappers = []
    for wrapper in reader.outermost(state, _WRAPPERS):
        wrappers += [wrapper, *_all_wrappers(_inner_state(wrapper))]
    return wrappers


def _strip_wrappers(state: Tree) -> Tree:
    """Returns `state` with every wrapper replaced by its inner state."""
    return reader.map_outermost(lambda x: _strip_wrappers(_inner_state(x)), _WRAPPERS, state)


def _is_inside_rounding(state: Tree) -> list[bool]:
    """Returns whether each leaf of `_strip_wrappers(state)` is inside `stochastic_rounding`."""
    flags = jax.tree.map(lambda _: False, state)
    flags = reader.map_outermost(lambda x: jax.tree.map(lambda _: True, x), RoundingState, flags)
    return jax.tree.leaves(_strip_wrappers(flags))


def _has_open_window(wrapper: Any) -> bool:
    """Whether `wrapper` is an accumulator with microbatches that it has not applied yet."""
    if isinstance(wrapper, optax.MultiStepsState):
        return bool(jnp.any(wrapper.mini_step))
    return isinstance(wrapper, AccumulateState) and bool(jnp.any(wrapper.window.microbatches))


def _with_buffer(state: AccumulateState) -> AccumulateState:
    """Returns `state` with an abstract buffer, if it has neither a buffer nor an `axis_name`.

    A run with `accumulation_steps=1` stores no sum, but needs one to finish a longer window.
    """
    if sums.is_stored(state) or state.axes.content:
        return state
    return sums.layout_of(state).abstract()


def _count_updates(state: Tree) -> Any:
    """Returns the number of updates that `state` has made, as a scalar or one for each replica.

    It comes from the first wrapper that counts them, or else the first field `count`, or else is 0.
    """
    for wrapper in _all_wrappers(state):
        if isinstance(wrapper, optax.MultiStepsState):
            return wrapper.gradient_step
        if isinstance(wrapper, AccumulateState):
            return wrapper.totals.total_updates
        if isinstance(wrapper, TrackNormsState):
            return wrapper.record.step
        if isinstance(wrapper, RoundingState):
            return wrapper.draws
    for path, leaf in jax.tree.leaves_with_path(state):
        if path and path[-1] == jax.tree_util.GetAttrKey("count"):
            return leaf
    return 0


def _match_wrappers(old_wrappers: list[Any], new_wrappers: list[Any]) -> Iterator[Any]:
    """Returns the old counterpart of each of the `new_wrappers` in turn, or `None` for it.

    Wrappers of one kind are matched in order, but only if both lists have equally many. This raises
    `ValueError` for an open window that has no counterpart, or that is of `optax.MultiSteps`.
    """

    def kind(wrapper: Any) -> Any:
        """Returns the key that `wrapper` shares with its possible counterparts."""
        return _ACCUMULATORS if isinstance(wrapper, _ACCUMULATORS) else type(wrapper)

    old_counts = collections.Counter(map(kind, old_wrappers))
    new_counts = collections.Counter(map(kind, new_wrappers))
    for wrapper in filter(_has_open_window, old_wrappers):
        if isinstance(wrapper, optax.MultiStepsState):
            raise ValueError(
                "MultiSteps has an open window, whose weights it has not kept. Carry the state "
                "over just after an update, when its mini_step is 0."
            )
        if old_counts[_ACCUMULATORS] != new_counts[_ACCUMULATORS]:
            raise _open_window_error("the new state has no `accumulate` in its place")
    matchable = [x for x in old_wrappers if old_counts[kind(x)] == new_counts[kind(x)]]
    queues = {key: iter([x for x in matchable if kind(x) == key]) for key in new_counts}
    return (next(queues[kind(wrapper)], None) for wrapper in new_wrappers)


def _named_leaves(state: Tree) -> dict[str, Any]:
    """Returns the leaves of `state` in order, by names such as "mu/kernel" or "count (number 2)".

    A name leaves out positions in a chain, so that stateless transformations may come and go.
    """
    occurrences: collections.Counter[str] = collections.Counter()
    leaves = {}
    for path, leaf in jax.tree.leaves_with_path(state):
        named_keys = tuple(key for key in path if not isinstance(key, jax.tree_util.SequenceKey))
        name = trees.path_name(named_keys)
        occurrences[name] += 1
        if occurrences[name] > 1:
            name = f"{name} (number {occurrences[name]})"
        leaves[name] = leaf
    return leaves


def _carry_optimizer(old: Tree, new: Tree, may_round: list[bool]) -> list[Any]:
    """Returns the leaves of `old` with the order, dtypes and shardings of those of `new`.

    Both states are without wrappers. `may_round` says for each leaf of `new` whether it may be
    rounded to bfloat16. Any other loss of precision, or another name or shape, raises `ValueError`.
    """
    old_leaves = _named_leaves(old)
    new_leaves = _named_leaves(new)
    old_shapes = {name: f"shape {jnp.shape(leaf)}" for name, leaf in old_leaves.items()}
    new_shapes = {name: f"shape {jnp.shape(leaf)}" for name, leaf in new_leaves.items()}
    if problems := trees.differences(old_shapes, new_shapes):
        raise ValueError(
            "`old_state` is not of the new state's optimizer and parameters. Only our "
            "wrappers and MultiSteps may differ. To drop another, such as optax.apply_if_finite, "
            f"put its inner state in its place. Or start anew with `init`.{problems}"
        )
    for name, leaf_may_round in zip(new_leaves, may_round):
        _check_precision(name, old_leaves[name], new_leaves[name], leaf_may_round)
    return [_convert_like(old_leaves[name], leaf) for name, leaf in new_leaves.items()]


def _check_hyperparams(old: Tree, new: Tree) -> None:
    """Raises `ValueError` if a constant of `optax.inject_hyperparams` differs in the two states.

    Either value may be the intended one, since a user may have changed the old one during the run.
    """
    kinds = optax.InjectHyperparamsState, optax.InjectStatefulHyperparamsState
    for old_node, new_node in zip(reader.outermost(old, kinds), reader.outermost(new, kinds)):
        scheduled = getattr(new_node, "hyperparams_states", {})
        new_constants = new_node.hyperparams.keys() - scheduled.keys()
        for name in old_node.hyperparams.keys() & new_constants:
            old_value = np.asarray(old_node.hyperparams[name], float)
            new_value = np.asarray(new_node.hyperparams[name], float)
            are_comparable = old_value.shape == new_value.shape
            if are_comparable and not np.allclose(old_value, new_value, rtol=1e-6, atol=0):
                raise ValueError(
                    f"The injected {name} is {old_value} in the old state, and {new_value} in the "
                    "new. Set the one that you want in both first, with "
                    f"optax.tree.set(state, {name}=...)."
                )
        _check_hyperparams(old_node.inner_state, new_node.inner_state)


def _check_precision(name: str, old: Any, new: Any, may_round: bool) -> None:
    """Raises `ValueError` if the leaf `old` would lose precision in the dtype of the leaf `new`.

    If `may_round`, rounding to bfloat16 is allowed. `name` names the leaf in the message.
    """
    old_dtype = jnp.result_type(old)
    new_dtype = jnp.result_type(new)
    if old_dtype == new_dtype or (may_round and bfloat16.is_bfloat16(new)):
        return
    with jax.numpy_dtype_promotion("standard"):
        loses_precision = jnp.promote_types(old_dtype, new_dtype) != new_dtype
    if loses_precision:
        raise ValueError(
            f"{name} is {old_dtype}, and would be rounded to {new_dtype} in the new state. Call "
            f"`init` with {old_dtype} parameters, or cast the old state yourself. For bfloat16, "
            "wrap the new optimizer in optax_accum.stochastic_rounding."
        )


def _convert_like(value: Any, like: Any) -> jax.Array:
    """Returns `value` cast and broadcast as `like` is, and on its devices if it is committed."""
    dtype = jnp.result_type(like)
    if not isinstance(value, jax.Array) or value.dtype != dtype:
        value = jnp.asarray(value, dtype)
    if value.shape != jnp.shape(like):
        value = jnp.broadcast_to(value, jnp.shape(like))
    return jax.device_put(value, like.sharding) if getattr(like, "committed", False) else value


def _copy_like(tree: Tree, like: Tree) -> Tree:
    """Returns a copy of a small `tree`, with the dtypes, shapes and shardings of `like`.

    One count may fill several fields, and an array that is twice in a state cannot be donated.
    """
    return jax.tree.map(lambda x, y: _convert_like(jnp.copy(x), y), tree, like)


def _copy_fields(old: Any, new: Any, exclude: tuple[str, ...] = ()) -> Any:
    """Returns the NamedTuple `new` with the fields of `old`, except `inner_state` and `exclude`."""
    fields = set(new._fields) - {"inner_state", *exclude}
    copies = {field: _copy_like(getattr(old, field), getattr(new, field)) for field in fields}
    return new._replace(**copies)


def _carry_wrapper(old: Any, new: Any, inner_state: Tree, update_count: Any) -> Any:
    """Returns the wrapper `new` around `inner_state`, with what it can keep of the wrapper `old`.

    `old` is `None` if there is no counterpart. A wrapper that counts updates then starts at the
    run's `update_count`. It raises `ValueError` if `old` has an open window that `new` cannot keep.
    """
    if isinstance(new, _ACCUMULATORS) and old is not None:
        update_count = _count_updates(old)
    if isinstance(new, optax.MultiStepsState):
        if _has_open_window(old):
            raise _open_window_error("MultiSteps has no weights")
        gradient_step = _copy_like(update_count, new.gradient_step)
        return new._replace(inner_opt_state=inner_state, gradient_step=gradient_step)
    new = new._replace(inner_state=inner_state)
    if isinstance(new, AccumulateState):
        return _carry_accumulator(old, new, update_count)
    if isinstance(new, TrackNormsState):
        if old is not None and old.group_names == new.group_names:
            return _copy_fields(old, new)
        step = _copy_like(update_count, new.record.step)
        return new._replace(record=new.record._replace(step=step))
    if isinstance(new, RoundingState):
        sample_count = update_count if old is None else old.draws
        return new._replace(draws=_copy_like(sample_count, new.draws))
    if old is None:
        return new
    if isinstance(new, LossScaleState) and old.compute_dtype != new.compute_dtype:
        return new._replace(total_skipped=_copy_like(old.total_skipped, new.total_skipped))
    return _copy_fields(old, new, exclude=("compute_dtype",))


def _carry_accumulator(old: Any, new: AccumulateState, update_count: Any) -> AccumulateState:
    """Returns `new` with the totals, the noise estimate and any open window of `old`.

    If `old` is `None` or of `optax.MultiSteps`, only `update_count` is kept. `new.inner_state` must
    have been carried over already, since the window takes its loss scale from there.
    """
    scaler = States(new.inner_state).leading_scaler
    scale = scaler.current_scale if scaler else new.window.loss_scale
    scale = _copy_like(scale, new.window.loss_scale)
    new = new._replace(window=new.window._replace(loss_scale=scale))
    if not isinstance(old, AccumulateState):
        total_updates = _copy_like(update_count, new.totals.total_updates)
        return new._replace(totals=new.totals._replace(total_updates=total_updates))

    excluded = "window", "buffer", "axes", "owners", "accumulation_steps", "noise"
    new = _copy_fields(old, new, exclude=excluded)
    if new.noise is not None and old.noise is not None:
        new = new._replace(noise=_copy_like(old.noise, new.noise))
    return _carry_open_window(old, new) if _has_open_window(old) else new


def _carry_open_window(old: AccumulateState, new: AccumulateState) -> AccumulateState:
    """Returns `new` with the open window of `old`, whose sum is converted to the new loss scale.

    It raises `ValueError` if the new buffer cannot hold that sum.
    """
    if new.noise is not None and old.noise is None:
        # This window's first microbatches were not measured. Infinity keeps it out of the estimate.
        unusable = _copy_like(jnp.inf, new.noise.weighted_squares)
        new = new._replace(noise=new.noise._replace(weighted_squares=unusable))
    if not sums.layout_of(old).is_like(new):
        raise _open_window_error(
            "the new state lays its sum out for other devices (a Checkpointer can move it there)"
        )
    had_scaler = States(old.inner_state).leading_scaler is not None
    has_scaler = States(new.inner_state).leading_scaler is not None
    loses_scaler = had_scaler and not has_scaler
    new_scale = new.window.loss_scale
    old_scale = _convert_like(old.window.loss_scale, new_scale)
    factor = jnp.max(new_scale) / jnp.max(old_scale)  # `max` drops the axes of replicas.

    def rescale(total: Tree, like: Tree) -> Tree:
        """Returns the old sum `total` times `factor`, typed and placed as the buffer `like`."""
        jax.tree.map(
            lambda x, y: _check_precision("The open window", x, y, may_round=True), total, like
        )
        total = jax.tree.map(_convert_like, total, like)
        rescaled = arithmetic.map_by_kind(total, trained=lambda x: _multiply_widened(x, factor))
        # This is one program, since CPU devices hang on a queue with one for each split leaf.
        all_finite = jax.jit(trees.all_finite)
        # A sum that had overflowed before may stay so, unless the scaler that would skip it goes.
        if not all_finite(rescaled) and (loses_scaler or all_finite(total)):
            raise _open_window_error("its sum would not be finite in the new state")
        return jax.tree.map(_convert_like, rescaled, like)

    window = _copy_fields(old.window, new.window, exclude=("dtype", "loss_scale"))
    return sums.layout_of(old).moved_to(new._replace(window=window), rescale, _copy_like)


def _multiply_widened(x: jax.Array, factor: jax.Array) -> jax.Array:
    """Returns `x * factor` in the dtype of `x`, without rounding the scalar `factor` to that."""
    return arithmetic.multiply(trees.widen(x), factor).astype(x.dtype)


def _open_window_error(reason: str) -> ValueError:
    """Returns the error for an open window that cannot be kept, with `reason` as its cause."""
    return ValueError(
        f"The old state has an open window, but {reason}. Close the window first, with "
        "optax_accum.flush and the old transformation."
    )
