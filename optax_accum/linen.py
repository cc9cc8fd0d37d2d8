"""A Flax Linen `TrainState` for our transformations."""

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
    """Flax's `TrainState`, except that it forwards our keywords and `step` counts applied updates.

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
        """Creates the state. `step` is an array from the start, so a jitted step traces once."""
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
        """Passes one microbatch to the optimizer. As in Flax, other keywords replace fields.

        A collection of variables, such as `batch_stats={...}`, and the FP8 state in `grads` are
        taken only from a microbatch that counts: one with a weight and nothing non-finite.
        """
        given = {"weight": weight, "value": value, "flush": flush}
        given = {name: arg for name, arg in given.items() if arg is not None}
        beside = COLLECTION in grads
        params, grads_of_params = (x["params"] if beside else x for x in (self.params, grads))
        params, opt_state = apply_gradients(
            self.tx, grads_of_params, self.opt_state, params, **given
        )
        collections = {
            name: x for name, x in kwargs.items() if _is_collection(x, getattr(self, name, None))
        }
        if beside or collections:
            here, anywhere = _counted((grads, collections), weight, opt_state)
            kwargs |= {n: _choose(anywhere, x, getattr(self, n)) for n, x in collections.items()}
        if beside:
            scales = trees.zeros_unless(here, grads[COLLECTION])
            scales = collectives.pmax(scales, States(opt_state).axes)
            scales = _choose(anywhere, self._rolled_once(scales), self.params[COLLECTION])
            params = {"params": params, COLLECTION: scales}
        return self._stepped(params, opt_state, **kwargs)

    def flush(self) -> Self:
        """Closes a partial window without adding a microbatch, and applies its update."""
        beside = COLLECTION in self.params
        params = self.params["params"] if beside else self.params
        updates, opt_state = flush(self.tx, self.opt_state, params)
        params = optax.apply_updates(params, updates)
        return self._stepped({**self.params, "params": params} if beside else params, opt_state)

    def _stepped(self, params: Tree, opt_state: optax.OptState, /, **fields: Any) -> Self:
        records = reader.records_on_device(opt_state)
        applied = outcomes.outcome_of(records) == Outcome.APPLIED
        step = increment(jnp.asarray(self.step), applied)
        if COLLECTION in params and (windows := States(records).accumulators):
            is_open = windows[0].window.total_weight > 0
            params = {**params, COLLECTION: _frozen_if(is_open, params[COLLECTION])}
        return self.replace(step=step, params=params, opt_state=opt_state, **fields)

    def _rolled_once(self, new: Tree) -> Tree:
        """Gives a window one entry in each history, its largest, as the full batch would."""
        windows = States(reader.records_on_device(self.opt_state)).accumulators
        if not windows:
            return new

        is_open = windows[0].window.total_weight > 0
        shapes = {trees.path_name(path): x.shape for path, x in jax.tree.leaves_with_path(new)}

        def merge(path: jax.tree_util.KeyPath, new: jax.Array, old: jax.Array) -> jax.Array:
            name = trees.path_name(path)
            if "amax_history" not in name:
                return jnp.where(is_open, old, new)
            # `nn.scan` and `nn.vmap` add axes. Time is the one along which the scale has one entry.
            scale = shapes[name.replace("amax_history", "scale")]
            newest = tuple(slice(n) for n in scale)
            return jnp.where(is_open, abs(old).at[newest].max(new[newest]), new)

        return jax.tree.map_with_path(merge, new, self.params[COLLECTION])


def _frozen_if(is_open: jax.Array, collection: Tree) -> Tree:
    """Negates the histories while a window is open, so that all its microbatches get one scale.

    An FP8 layer keeps the scale that it has unless its history holds a positive number.
    """

    def frozen(path: jax.tree_util.KeyPath, x: jax.Array) -> jax.Array:
        return jnp.where(is_open, -abs(x), abs(x)) if "amax_history" in trees.path_name(path) else x

    return jax.tree.map_with_path(frozen, collection)


def _is_collection(new: Tree, old: Tree) -> bool:
    """Whether `new` replaces variables that can be held back. Keys and counters always go on."""
    leaves = jax.tree.leaves(new)
    fits = trees.same_structure(new, old) and [*map(jnp.shape, leaves)] == [
        *map(jnp.shape, jax.tree.leaves(old))
    ]
    return isinstance(new, Mapping) and fits and any(map(trees.is_inexact, leaves))


def _counted(
    values: Tree, weight: jax.typing.ArrayLike | None, opt_state: optax.OptState
) -> tuple[jax.Array, jax.Array]:
    """Whether this microbatch counts on this device, and whether it does on any."""
    weight = checks.as_weight(1 if weight is None else weight)
    finite = trees.all_finite(list(filter(trees.is_inexact, jax.tree.leaves(values))))
    here = weight > 0
    flags = (here, ~checks.is_valid_weight(weight) | (here & ~finite))
    any_weight, spoilt = collectives.any_device(flags, States(opt_state).axes)
    sound = ~spoilt & (outcomes.outcome_of(opt_state) != Outcome.SPIKE)
    return here & sound, any_weight & sound


def _choose(counted: jax.Array, new: Tree, old: Tree) -> Tree:
    """`new` if it counted. A device that had only padding may still have NaN, and keeps `old`."""

    def choose(new: jax.Array, old: jax.Array) -> jax.Array:
        usable = counted & jnp.isfinite(new).all() if trees.is_inexact(new) else counted
        return jnp.where(usable, new, old)

    return jax.tree.map(choose, new, old)
