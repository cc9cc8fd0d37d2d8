"""A Flax Linen `TrainState` for our transformations.

Most of this file deals with FP8 layers. Such a layer keeps a `scale` and an `amax_history` of the
largest magnitudes that it has seen. Flax passes their new values in the place of a gradient, in
the collection `_overwrite_with_gradient`. Each backward pass adds an entry to the history and may
change the scale. The full batch would add one entry and use one scale, so a window must too.

For a window of three microbatches, whose largest magnitudes are 3, 5 and 4, the history is:

    before the window     [ 2,  0,  1]
    after microbatch 1    [-3, -1, -2]    The layer rolls the history left and writes index 0.
    after microbatch 2    [-5, -1, -2]    A later microbatch can only enlarge that entry.
    after microbatch 3    [ 5,  1,  2]    The window has closed.

The history is negated while the window is open, because a layer keeps its current scale if its
history has no positive entry.
"""

from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax
from flax.training import train_state

from optax_accum._devices import collectives
from optax_accum._state import outcomes, reader
from optax_accum._state.counters import increment, new_counter
from optax_accum._state.reader import States
from optax_accum._state.states import Outcome
from optax_accum._transforms.accumulation import flush
from optax_accum._transforms.apply import apply_gradients
from optax_accum._util import checks, trees
from optax_accum._util.arithmetic import COLLECTION
from optax_accum._util.trees import Tree

__all__ = ["TrainState"]


class TrainState(train_state.TrainState):
    """A Flax `TrainState` whose `apply_gradients` passes `weight`, `value` and `flush` to `tx`.

    Its `step` counts the applied updates, and not the microbatches.
    `value_and_grad`, `scale_loss` and `metrics` take it in place of the optimizer state.

    Example:
        >>> import jax.numpy as jnp, optax, optax_accum as oa
        >>> from optax_accum.linen import TrainState
        >>> tx = oa.accumulate(optax.sgd(1.0), accumulation_steps=2)
        >>> state = TrainState.create(apply_fn=None, params={"w": jnp.zeros(())}, tx=tx)
        >>> state = state.apply_gradients(grads={"w": 1.0}, weight=1)
        >>> state = state.apply_gradients(grads={"w": 5.0}, weight=3)
        >>> print(state.step, state.params["w"])
        1 -4.0
    """

    @classmethod
    def create(
        cls,
        *,
        apply_fn: Callable[..., object] | None,
        params: Tree,
        tx: optax.GradientTransformation,
        **kwargs: Any,
    ) -> Self:
        """Returns the initial state for `params` and `tx`. Other keywords set a subclass's fields.

        Unlike in Flax, `step` is an array from the start, so a jitted step is traced only once.
        """
        state = super().create(apply_fn=apply_fn, params=params, tx=tx, **kwargs)
        return state.replace(step=new_counter())

    def apply_gradients(
        self,
        *,
        grads: Tree,
        weight: jax.typing.ArrayLike | None = None,
        value: jax.typing.ArrayLike | None = None,
        flush: jax.typing.ArrayLike | None = None,
        **kwargs: Any,
    ) -> Self:
        """Passes the gradient of one microbatch to the optimizer, and returns the new state.

        A collection of variables, such as `batch_stats={...}`, and the FP8 state in `grads` are
        taken only from a microbatch that counts: one with a positive weight and nothing non-finite.

        Args:
            grads: The gradient, with the structure of `params`.
            weight: The microbatch's scalar weight, such as its number of tokens.
            value: The microbatch's scalar loss.
            flush: Whether this microbatch closes the window, even if the window is not full.
            **kwargs: As in Flax, new values for other fields of the state.
        """
        extra_args = {"weight": weight, "value": value, "flush": flush}
        extra_args = {name: arg for name, arg in extra_args.items() if arg is not None}
        has_fp8 = COLLECTION in grads
        params = self.params["params"] if has_fp8 else self.params
        param_grads = grads["params"] if has_fp8 else grads
        params, opt_state = apply_gradients(
            self.tx, param_grads, self.opt_state, params, **extra_args
        )

        collections = {
            name: new_value
            for name, new_value in kwargs.items()
            if _is_variable_collection(new_value, getattr(self, name, None))
        }
        if has_fp8 or collections:
            counts_here, counts_anywhere = _microbatch_counts(
                (grads, collections), weight, opt_state
            )
            for name, collection in collections.items():
                kwargs[name] = _accept_if(counts_anywhere, collection, getattr(self, name))
        if has_fp8:
            fp8_state = trees.zeros_unless(counts_here, grads[COLLECTION])
            fp8_state = collectives.pmax(fp8_state, States(opt_state).axes)
            fp8_state = self._merge_fp8_into_window(fp8_state)
            fp8_state = _accept_if(counts_anywhere, fp8_state, self.params[COLLECTION])
            params = {"params": params, COLLECTION: fp8_state}
        return self._after_call(params, opt_state, **kwargs)

    def flush(self) -> Self:
        """Closes a partial window without adding a microbatch, and returns the updated state."""
        has_fp8 = COLLECTION in self.params
        params = self.params["params"] if has_fp8 else self.params
        updates, opt_state = flush(self.tx, self.opt_state, params)
        params = optax.apply_updates(params, updates)
        if has_fp8:
            params = {**self.params, "params": params}
        return self._after_call(params, opt_state)

    def _after_call(self, params: Tree, opt_state: optax.OptState, /, **fields: Any) -> Self:
        """Returns the state with the new `params`, `opt_state` and other `fields`.

        `step` rises if the optimizer applied an update. Any FP8 histories in `params` are negated
        if the window is still open.
        """
        records = reader.records_on_device(opt_state)
        is_applied = outcomes.outcome_of(records) == Outcome.APPLIED
        step = increment(jnp.asarray(self.step), is_applied)
        if COLLECTION in params and (is_open := _is_window_open(records)) is not None:
            params = {**params, COLLECTION: _freeze_scales_if(is_open, params[COLLECTION])}
        return self.replace(step=step, params=params, opt_state=opt_state, **fields)

    def _merge_fp8_into_window(self, fp8_state: Tree) -> Tree:
        """Returns a microbatch's `fp8_state` merged with the stored FP8 state of its window.

        The first microbatch of a window replaces the stored state. A later one keeps the stored
        scales, and can only raise the newest entry of each history.
        """
        is_open = _is_window_open(reader.records_on_device(self.opt_state))
        if is_open is None:
            return fp8_state
        shapes = {
            trees.path_name(path): leaf.shape for path, leaf in jax.tree.leaves_with_path(fp8_state)
        }

        def merge(path: jax.tree_util.KeyPath, new: jax.Array, stored: jax.Array) -> jax.Array:
            """Returns the merged value of one scale or history."""
            name = trees.path_name(path)
            if "amax_history" not in name:
                return jnp.where(is_open, stored, new)
            # `nn.scan` and `nn.vmap` add axes. The time axis is where the scale has one entry.
            scale_shape = shapes[name.replace("amax_history", "scale")]
            newest = tuple(slice(size) for size in scale_shape)
            merged = abs(stored).at[newest].max(new[newest])
            return jnp.where(is_open, merged, new)

        return jax.tree.map_with_path(merge, fp8_state, self.params[COLLECTION])


def _is_window_open(opt_state: optax.OptState) -> jax.Array | None:
    """Returns whether the window has any weight in it, or `None` if there is no `accumulate`."""
    accumulators = States(opt_state).accumulators
    return accumulators[0].window.total_weight > 0 if accumulators else None


def _freeze_scales_if(is_open: jax.Array, fp8_state: Tree) -> Tree:
    """Returns `fp8_state` with negative histories if the window `is_open`, and else positive ones.

    An FP8 layer keeps its current scale unless its history has a positive entry. All microbatches
    of a window therefore get the same scale.
    """

    def set_sign(path: jax.tree_util.KeyPath, leaf: jax.Array) -> jax.Array:
        """Returns a history with the right sign, and any other leaf unchanged."""
        if "amax_history" not in trees.path_name(path):
            return leaf
        return jnp.where(is_open, -abs(leaf), abs(leaf))

    return jax.tree.map_with_path(set_sign, fp8_state)


def _is_variable_collection(new: Tree, old: Tree) -> bool:
    """Returns whether `new` is a mapping with floats, and has the structure and shapes of `old`.

    Only such a field keeps its old value after a microbatch that does not count. Any other field,
    such as a random key or a counter, is always replaced.
    """
    if not isinstance(new, Mapping) or not trees.same_structure(new, old):
        return False
    new_leaves = jax.tree.leaves(new)
    new_shapes = [jnp.shape(leaf) for leaf in new_leaves]
    old_shapes = [jnp.shape(leaf) for leaf in jax.tree.leaves(old)]
    return new_shapes == old_shapes and any(map(trees.is_inexact, new_leaves))


def _microbatch_counts(
    values: Tree, weight: jax.typing.ArrayLike | None, opt_state: optax.OptState
) -> tuple[jax.Array, jax.Array]:
    """Returns two boolean scalars: whether the microbatch counts on this device, and on any.

    It counts on a device where its `weight` is positive. It counts nowhere if some device has an
    invalid weight, or a positive weight and non-finite `values`, or if the optimizer's new state
    `opt_state` reports a spike.
    """
    weight = checks.as_weight(1 if weight is None else weight)
    float_leaves = [leaf for leaf in jax.tree.leaves(values) if trees.is_inexact(leaf)]
    is_finite = trees.all_finite(float_leaves)
    has_weight = weight > 0
    is_invalid = ~checks.is_valid_weight(weight) | (has_weight & ~is_finite)
    any_has_weight, any_is_invalid = collectives.any_device(
        (has_weight, is_invalid), States(opt_state).axes
    )
    is_accepted = ~any_is_invalid & (outcomes.outcome_of(opt_state) != Outcome.SPIKE)
    return has_weight & is_accepted, any_has_weight & is_accepted


def _accept_if(counts: jax.Array, new: Tree, old: Tree) -> Tree:
    """Returns the tree `new` if the boolean scalar `counts` is true, and else the tree `old`.

    A leaf that is not finite always keeps its old value. A device that had only padding may have
    such a leaf, even though the microbatch counts on another device.
    """

    def choose(new_leaf: jax.Array, old_leaf: jax.Array) -> jax.Array:
        """Returns `new_leaf` if it counts and is finite, and else `old_leaf`."""
        is_usable = counts & jnp.isfinite(new_leaf).all() if trees.is_inexact(new_leaf) else counts
        return jnp.where(is_usable, new_leaf, old_leaf)

    return jax.tree.map(choose, new, old)
