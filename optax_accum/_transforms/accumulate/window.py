"""The window: open it from a state, add microbatches, and close it into a state.

`update`, `apply_gradients` and the fused step all go through here.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from flax import struct

from optax_accum._core import arithmetic, collectives, devices, nesting, trees
from optax_accum._core.control import computed_once
from optax_accum._core.counters import count
from optax_accum._core.devices import Axes
from optax_accum._core.states import (
    AccumulateState,
    LossScaleState,
    Outcome,
    WeightScheduleState,
    choose,
)
from optax_accum._core.trees import Tree
from optax_accum._transforms import notes
from optax_accum._transforms.accumulate import buffers
from optax_accum._transforms.accumulate.books import Books, Microbatch, Verdict
from optax_accum._transforms.accumulate.noise import average_in
from optax_accum._transforms.accumulate.rules import Rules
from optax_accum._transforms.gate import step_if
from optax_accum._transforms.wrapper import Keywords


class Closing(NamedTuple):
    """How a window is to be closed.

    Attributes:
        params: The parameters, for the optimizer.
        extra_args: The keywords for the optimizer.
        apply: Whether the result is the new parameters, and not the updates.
        with_value: Whether the optimizer gets the window's mean loss as `value`.
        guarded: Whether to skip a sum that is not finite, though no scaler is inside.
    """

    params: Tree
    extra_args: Keywords
    apply: bool
    with_value: bool = True
    guarded: bool = False


class Window(struct.PyTreeNode):
    """An open window, as one device sees it. A loop can carry it.

    Attributes:
        rules: The arguments of `accumulate`.
        books: Its counts and weights, over all devices.
        total: This device's scaled, weighted sum of the gradients. `None` stands for zeros.
    """

    rules: Rules = struct.field(pytree_node=False)
    books: Books
    total: Tree

    @classmethod
    def open(cls, rules: Rules, state: AccumulateState, adding: jax.Array | bool = True) -> Self:
        """Takes up the window in `state`. Unless `adding`, an empty one's buffer is left alone."""
        stored, mine, stray = buffers.read(state)
        books = Books.open(state, stray)
        # The stored sum counts if the window is open, and it is not a copy of another device's.
        keep = jnp.where(books.window.microbatches > 0, mine, jnp.logical_not(adding))
        return cls(rules, books, trees.keep_if(keep, stored))

    def for_loop(self, like: Tree) -> Self:
        """With a sum of the type that adding gradients `like` these gives, as a loop needs."""
        zeros = trees.cast(optax.tree.zeros_like(like), self.rules.dtype)
        return self.replace(
            total=devices.vary(zeros if self.total is None else self.total, self.rules.axes)
        )

    def counting_from(self, earlier: "Window") -> Self:
        """With the lifetime counts of `earlier`, so that data which is run again counts once."""
        return self.replace(books=self.books._replace(totals=earlier.books.totals))

    @property
    def loss_scale(self) -> jax.Array:
        return self.books.window.loss_scale

    @property
    def is_full(self) -> jax.Array:
        return self.rules.is_full(self.books.window, self.books.totals.total_updates)

    @jax.named_scope("accumulate")
    def add(self, micro: Microbatch, grads: Tree) -> tuple[Self, Verdict]:
        rules = self.rules
        factor = rules.factor(micro.weight) if micro.factor is None else micro.factor
        grads = arithmetic.multiply(trees.cast(grads, rules.dtype), factor)
        if rules.drop_nonfinite:
            micro = micro._replace(finite=computed_once(trees.all_finite(grads)))
        if self.books.noise is not None:
            weight = jnp.where(micro.weight > 0, micro.weight, 1).astype(rules.dtype)
            mean = _divide(arithmetic.without_fp8(grads), weight, self.loss_scale)
            micro = micro._replace(weighted_square=weight * trees.squared_norm(mean, rules.dtype))
        books, verdict = self.books.admit(micro, rules.axes)
        # Not `keep_if`: an all-reduce is lifted out of a loop only past a constant zero. This one
        # is negative so that it is not shared with the model's.
        grads = jax.tree.map(lambda x: jnp.where(verdict.add, x, jnp.full_like(x, -0.0)), grads)
        total = grads if self.total is None else arithmetic.combine(self.total, grads)
        return self.replace(books=books, total=total), verdict

    def add_shared(self, grads: Tree) -> Self:
        """Adds a scaled, weighted gradient that belongs to no microbatch."""
        return self.replace(
            total=arithmetic.combine(self.total, trees.cast(grads, self.rules.dtype))
        )

    def close_if(
        self, closing: jax.Array, state: AccumulateState, how: Closing
    ) -> tuple[Tree, AccumulateState]:
        """Closes the window or stores it. Devices exchange their sums only if it is closed."""
        result, total, state = self._finish(closing, state, how, self.rules.axes, ())
        return result, buffers.write(state, total, whole=False)

    def close(
        self,
        state: AccumulateState,
        how: Closing,
        split: list[Axes] | None,
        unless: jax.Array | bool = False,
    ) -> tuple[Tree, AccumulateState]:
        """Closes the window `unless` told not to, and gives all devices the same state.

        `split` has, for each leaf, the axes along which a device holds only a shard of it.
        """
        whole = self.replace(total=arithmetic.over_devices(self.total, self.rules.axes, split))
        any_split = tuple(axis for axis in self.rules.axes if any(axis in x for x in split or ()))
        result, total, state = whole._finish(jnp.logical_not(unless), state, how, (), any_split)
        return result, buffers.write(state, total, whole=True)

    @jax.named_scope("close_window")
    def _finish(
        self, closing: jax.Array, state: AccumulateState, how: Closing, unsummed: Axes, split: Axes
    ) -> tuple[Tree, Tree, AccumulateState]:
        """Steps the optimizer if `closing`. Returns its result, the sum's buffer and the state."""
        window, has_scaler = self.books.window, bool(nesting.leading_scaler(state))
        # If every microbatch was dropped, the scaler gets 0 / 0, and so skips and backs off.
        stepping = closing & (
            (window.total_weight > 0) | (self.books.dropped_in_window & has_scaler)
        )
        # Out here the division fuses with the sum and is done in place. In the gate it would cost
        # a temporary the size of the parameters. Dividing an open window by 1 changes no bit.
        divisors = (jnp.where(stepping, x, 1) for x in (window.total_weight, window.loss_scale))
        mean = _divide(self.total, *divisors)

        def step(mean: Tree, carried: Tree, params: Tree) -> tuple[Tree, Tree]:
            inner_state, _, square = carried
            mean = arithmetic.over_devices(mean, unsummed)
            if square is not None:
                square = trees.squared_norm(arithmetic.without_fp8(mean), self.rules.dtype)
            result, *rest = self._hand_over(mean, inner_state, how._replace(params=params), split)
            return result, (*rest, square)

        idle = choose((closing, Outcome.EMPTY), otherwise=Outcome.ACCUMULATING)
        carried = state.inner_state, idle, state.noise and jnp.zeros((), self.rules.dtype)
        if split:
            collectives.check_elementwise(jax.make_jaxpr(step)(mean, carried, how.params), split)
        result, total, carried = step_if(stepping, step, mean, carried, how.params, how.apply)
        return result, total, self._settle(closing, state, *carried)

    def _hand_over(
        self, mean: Tree, inner_state: optax.OptState, how: Closing, split: Axes
    ) -> tuple[Tree, optax.OptState, jax.Array]:
        """Runs the inner transformation on the window's mean."""
        inner, books = self.rules.inner, self.books
        value = {"value": books.last_call.mean_loss()} if how.with_value else {}
        if nesting.outermost(inner_state, WeightScheduleState):
            value["weight"] = books.window.total_weight
        rest = how.params, how.extra_args | value, how.apply
        if nesting.outermost(inner_state, LossScaleState):
            noted = nesting.map_outermost(
                lambda x: notes.ClosedWindow(x, books.dropped_in_window, split),
                LossScaleState,
                inner_state,
            )
            result, noted, outcome = inner.run(mean, noted, *rest)
            return result, notes.remove(notes.ClosedWindow, noted), outcome
        if how.guarded or self.rules.drop_nonfinite:  # Finite parts can overflow in their sum.
            with jax.named_scope(collectives.FINITE_CHECK):
                finite = ~devices.anywhere(~trees.all_finite(mean), split)
            return inner.run_if(finite, jnp.int32(Outcome.NONFINITE), mean, inner_state, *rest)
        return inner.run(mean, inner_state, *rest)

    def _settle(
        self,
        closing: jax.Array,
        state: AccumulateState,
        inner_state: optax.OptState,
        outcome: jax.Array,
        square: jax.Array,
    ) -> AccumulateState:
        """Writes the books into `state`, with a new window if `closing`."""
        (window, dropped, totals, noise, call), rules = self.books, self.rules
        applied = outcome == Outcome.APPLIED
        total_updates = count(totals.total_updates, applied)
        return state._replace(
            window=window._replace(
                loss_scale=jnp.where(closing, rules.next_scale(inner_state), window.loss_scale),
                total_weight=jnp.where(closing, 0, window.total_weight),
                microbatches=jnp.where(closing, 0, window.microbatches),
            ),
            dropped_in_window=dropped,
            accumulation_steps=rules.steps_in_force(total_updates),
            totals=totals._replace(total_updates=total_updates),
            noise=noise
            and average_in(noise, square, window.total_weight, applied, rules.noise_decay),
            last_call=call._replace(outcome=outcome, covered_weight=window.total_weight),
            inner_state=inner_state,
        )


def _divide(tree: Tree, weight: jax.Array, scale: jax.Array) -> Tree:
    # XLA would rewrite x / weight / scale as x / (weight * scale), whose product can overflow.
    tree = arithmetic.map_by_kind(tree, trained=lambda x: x / weight.astype(x.dtype))
    return arithmetic.multiply(tree, 1 / scale)
