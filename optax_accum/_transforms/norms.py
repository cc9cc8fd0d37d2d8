"""Norms and learning rates by parameter group."""

import dataclasses
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import optax

from optax_accum._state import reader
from optax_accum._state.counters import increment, new_counter
from optax_accum._state.states import LastCall, OptimizationStep, Outcome, Static, TrackNormsState
from optax_accum._transforms import optimizer
from optax_accum._transforms.call import Call
from optax_accum._transforms.pipeline import ALWAYS_UPDATE, Frozen, Ruling, Stage
from optax_accum._util import arithmetic, boxes, checks, parameters, trees
from optax_accum._util.private import is_placeholder
from optax_accum._util.trees import Tree

Rates: TypeAlias = optax.ScalarOrSchedule | Mapping[Any, optax.ScalarOrSchedule] | None

_INJECTED = (optax.InjectHyperparamsState, optax.InjectStatefulHyperparamsState)


def track_norms(
    inner: optax.GradientTransformation,
    groups: Tree | Callable[[Tree], Tree] | None = None,
    learning_rates: Rates = None,
) -> optax.GradientTransformationExtraArgs:
    """Records the norms and learning rates of each applied update, as `metrics(state).step`.

    It goes inside `accumulate` and `dynamic_loss_scale`, and around clipping, so that it sees the
    real gradient and the real update. Norms are computed in float32. Without `params`, the
    parameter norms are NaN.

    Args:
        inner: The optimizer.
        groups: Labels as in `optax.partition`: a tree, a prefix, or a function of the parameters,
            such as `by_path`. By default there is one group, `"all"`. The sorted names are in
            `metrics(state).group_names`.
        learning_rates: A number, a schedule, or a mapping from groups to either. It is recorded,
            not applied. A rate that is not given is read from an `optax.inject_hyperparams` in
            `inner` that covers everything, or the partition with the group's label; else it is NaN.

    Example:
        >>> import jax.numpy as jnp, optax, optax_accum as oa
        >>> params = {"body": jnp.zeros(2), "head": jnp.zeros(())}
        >>> tx = oa.track_norms(optax.sgd(0.5), groups=oa.by_path, learning_rates=0.5)
        >>> grads = {"body": jnp.array([3.0, 4.0]), "head": jnp.array(2.0)}
        >>> m = oa.metrics(tx.update(grads, tx.init(params), params)[1])
        >>> print(m.group_names, m.step.gradient_norms, m.step.update_norms)
        ('body', 'head') [5. 2.] [2.5 1. ]
    """
    groups = "all" if groups is None else groups
    if isinstance(groups, float):
        raise TypeError(
            f"groups={groups} is not a label. For a rate, pass learning_rates={groups}."
        )
    return _Tracker(inner, groups, learning_rates).as_transformation()


@dataclasses.dataclass(frozen=True, eq=False)
class _Tracker(Stage):
    """`track_norms` as a stage of a `Pipeline`, with the arguments of that function."""

    name, state_type, measures = "track_norms", TrackNormsState, True

    groups: Tree
    learning_rates: Rates

    def _groups_of(self, tree: Tree) -> tuple[list[Hashable], list[Hashable]]:
        """Returns the group of each leaf of `tree`, and the sorted list of distinct groups."""
        labels = boxes.per_leaf_values("groups", self.groups, tree)
        try:
            return labels, sorted(set(labels))
        except TypeError:
            raise ValueError("`groups` must hold labels that sort, such as strings.") from None

    def init(self, params: Tree) -> TrackNormsState:
        """Returns the first state, with a record of zeros and the state of `inner`.

        It raises `ValueError` if `inner` accumulates or unscales, or if a learning rate names no
        group.
        """
        inner_state = optimizer.initial_state(self.inner, params)
        self.check_sees_real_gradients(inner_state)
        names: Any
        if is_placeholder(params):
            size = 0
            names = Static((self.groups,)) if isinstance(self.groups, str) else new_counter()
        else:
            groups = self._groups_of(parameters.trained(params))[1]
            _check_rates(self.learning_rates, groups)
            size, names = len(groups), Static(tuple(map(str, groups)))
        rates, grads, weights, updates = (jnp.zeros(size, jnp.float32) for _ in range(4))
        record = OptimizationStep(new_counter(), rates, grads, weights, updates, jnp.float32(0))
        return TrackNormsState(names, record, LastCall.empty(jnp.float32), inner_state)

    def decide(self, call: Call, state: TrackNormsState, frozen: Frozen) -> Ruling:
        """Always lets the optimizer run, and records the call's outcome, loss and weight."""

        def record(state: TrackNormsState, outcome: jax.Array) -> TrackNormsState:
            return state._replace(last_call=call.as_record(outcome, jnp.float32))

        return Ruling(call, ALWAYS_UPDATE, record)

    def measure(
        self,
        call: Call,
        state: TrackNormsState,
        updates: Tree,
        inner_state: Tree,
        outcome: jax.Array,
    ) -> tuple[Tree, TrackNormsState]:
        """Returns the same `updates`, and `state` with this update's norms if it is applied."""
        grads = call.grads
        groups = self._groups_of(grads)[1]
        if call.is_lazy:  # Or XLA keeps in float32 what it would need to compute them again.
            updates = jax.tree.map(jax.lax.optimization_barrier, updates)
        param_squares, update_squares = _squares(call.params, grads), _squares(updates, grads)
        if call.applies and trees.same_structure(updates, grads):
            leaves = map(_ordered_after, jax.tree.leaves(updates), param_squares, update_squares)
            updates = trees.unflatten_like(updates, leaves)
        rates = [
            _rate(self.learning_rates, group, state.record.step, inner_state) for group in groups
        ]
        record = OptimizationStep(
            step=increment(state.record.step),
            learning_rates=jnp.array(rates, jnp.float32),
            gradient_norms=self._norms(_squares(grads, grads), grads),
            parameter_norms=self._norms(param_squares, grads),
            update_norms=self._norms(update_squares, grads),
            loss=call.as_record(outcome, jnp.float32).mean_loss(),
        )
        record = optax.tree.where(outcome == Outcome.APPLIED, record, state.record)
        return updates, state._replace(record=record)

    def note_spike(self, call: Call) -> Callable[[TrackNormsState], TrackNormsState]:
        """Returns a function that writes the norms of this gradient into a state."""
        grads = call.grads
        norms = self._norms(_squares(grads, grads), grads)
        return lambda state: state._replace(record=state.record._replace(gradient_norms=norms))

    def _norms(self, squares: list[jax.Array], grads: Tree) -> jax.Array:
        """Returns `[groups]` norms, from the squared norm of each leaf of a tree like `grads`."""
        labels, groups = self._groups_of(grads)
        members: dict[Hashable, list[jax.Array]] = {group: [] for group in groups}
        for group, square in zip(labels, squares):
            members[group].append(square)
        return jnp.sqrt(jnp.array([jnp.array(part).sum() for part in members.values()]))


@jax.named_scope("track_norms")
def _squares(tree: Tree, grads: Tree) -> list[jax.Array]:
    """Returns the squared norm of each leaf of `tree` for which `grads` is not `None`.

    If `tree` itself is `None`, each is NaN.
    """
    if tree is None:
        return [jnp.float32(jnp.nan)] * len(jax.tree.leaves(grads))
    trained = arithmetic.without_fp8(parameters.select_differentiated(tree, grads))
    return [trees.squared_norm(x) for x in jax.tree.leaves(trained)]


def by_path(params: Tree, depth: int | None = None) -> Tree:
    """Labels each leaf with its path, for `track_norms(groups=by_path)`.

    Args:
        params: The parameters.
        depth: Keeps only this many levels, as in `groups=lambda p: by_path(p, depth=1)`. By
            default, one group a leaf.

    Example:
        >>> import optax_accum as oa
        >>> params = {"head": {"b": 0.0, "w": 0.0}}
        >>> oa.by_path(params), oa.by_path(params, depth=1)
        ({'head': {'b': 'head/b', 'w': 'head/w'}}, {'head': {'b': 'head', 'w': 'head'}})
    """
    if depth is not None:
        checks.check_count("depth", depth)
    return jax.tree.map_with_path(
        lambda path, _: trees.path_name(path[:depth]) or "all", boxes.unbox(params)
    )


def _ordered_after(
    update: jax.Array, parameter_square: jax.Array, update_square: jax.Array
) -> jax.Array:
    """Returns `update` unchanged, but makes the compiler compute the two squared norms first.

    It would otherwise copy the parameter, to take its norm after the update has overwritten it.
    """
    never = (parameter_square < 0) | (update_square < 0)
    return jnp.where(never, never.astype(jnp.result_type(update)), update)


def _check_rates(rates: Rates, groups: list[Hashable]) -> None:
    """Raises unless each of the `learning_rates` is valid and belongs to a known group."""
    by_group = rates if isinstance(rates, Mapping) else dict.fromkeys(groups, rates)
    for group, rate in by_group.items():
        if group not in groups:
            raise ValueError(f"learning_rates names the group {group!r}. Use one of {groups}.")
        if rate is not None and not callable(rate):
            checks.as_scalar("learning_rates", rate, "Pass a number, a schedule or a dict of them.")


def _rate(rates: Rates, group: Hashable, step: jax.Array, inner_state: optax.OptState) -> jax.Array:
    """Returns the learning rate of `group` at `step`: the given one, an injected one, or NaN."""
    rate = rates.get(group) if isinstance(rates, Mapping) else rates
    if rate is None:
        injected = list(_injected_rates(inner_state, group))
        rate = injected[0] if len(injected) == 1 and jnp.ndim(injected[0]) == 0 else jnp.nan
    return jnp.asarray(rate(step) if callable(rate) else rate).astype(jnp.float32)


def _injected_rates(state: optax.OptState, group: Hashable) -> Iterator[jax.typing.ArrayLike]:
    """Yields each injected learning rate in `state` that may apply to `group`.

    One behind a mask or an unknown partition yields NaN, since its reach is not known.
    """
    for node in reader.outermost(state, (*_INJECTED, optax.PartitionState, optax.MaskedState)):
        if isinstance(node, _INJECTED):
            if "learning_rate" in node.hyperparams:
                yield node.hyperparams["learning_rate"]
            yield from _injected_rates(node.inner_state, group)
        elif isinstance(node, optax.PartitionState) and group in node.inner_states:
            yield from _injected_rates(node.inner_states[group].inner_state, group)
        else:
            yield from (jnp.nan for _ in _injected_rates(node[0], group))
