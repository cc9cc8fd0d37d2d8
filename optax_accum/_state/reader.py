"""The one reader of optimizer states: it finds ours, wherever Optax or a user has nested them."""

import collections
import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import optax

from optax_accum._devices.array_types import Axes
from optax_accum._devices.host_memory import on_device
from optax_accum._state.states import (
    WRAPPERS,
    AccumulateState,
    LossScaleState,
    RoundingState,
    SkipSpikesState,
    TrackNormsState,
    WeightScheduleState,
)
from optax_accum._util.trees import Tree


def records_on_device(state: optax.OptState) -> optax.OptState:
    """Returns `state` with the leaves of our four wrappers fetched from host memory.

    The leaves of the optimizer inside them stay where they are.
    """

    def fetch(wrapper: Any) -> Any:
        records = on_device(wrapper._replace(inner_state=None))
        return records._replace(inner_state=records_on_device(wrapper.inner_state))

    return map_outermost(fetch, WRAPPERS, state)


Node = TypeVar("Node")

Kind = type | tuple[type, ...]

# The exact types of the states of `optax.chain` and `optax.named_chain`.
CHAINS = (tuple, collections.OrderedDict)

SCALING = (AccumulateState, LossScaleState)


@dataclasses.dataclass(frozen=True)
class States:
    """Finds our states in any `tree`. Each list leaves out those inside another of its own kind."""

    tree: Tree

    @property
    def wrappers(self) -> list[Any]:
        """The states of `accumulate`, `dynamic_loss_scale`, `skip_spikes` and `track_norms`."""
        return outermost(self.tree, WRAPPERS)

    @property
    def accumulators(self) -> list[AccumulateState]:
        """The states of `accumulate`."""
        return outermost(self.tree, AccumulateState)

    @property
    def scalers(self) -> list[LossScaleState]:
        """The states of `dynamic_loss_scale`."""
        return outermost(self.tree, LossScaleState)

    @property
    def scaling(self) -> list[AccumulateState | LossScaleState]:
        """The states of `accumulate` and `dynamic_loss_scale`, which take a scaled gradient."""
        return outermost(self.tree, SCALING)

    @property
    def spike_guards(self) -> list[SkipSpikesState]:
        """The states of `skip_spikes`."""
        return outermost(self.tree, SkipSpikesState)

    @property
    def trackers(self) -> list[TrackNormsState]:
        """The states of `track_norms`."""
        return outermost(self.tree, TrackNormsState)

    @property
    def weight_schedules(self) -> list[WeightScheduleState]:
        """The states of `scale_by_weight_schedule`."""
        return outermost(self.tree, WeightScheduleState)

    @property
    def roundings(self) -> list[RoundingState]:
        """The states of `stochastic_rounding`."""
        return outermost(self.tree, RoundingState)

    @property
    def leading_scaler(self) -> LossScaleState | None:
        """The state of `dynamic_loss_scale` if it sees the gradient first, or `None`.

        It does so if it is the tree itself, or the first transformation of a chain.
        """
        first = self.tree
        while type(first) in CHAINS and first:
            first = first[0] if isinstance(first, tuple) else next(iter(first.values()))
        return first if isinstance(first, LossScaleState) else None

    @property
    def axes(self) -> Axes:
        """The `axis_name`s of all uses of `accumulate`, as one tuple."""
        return tuple(dict.fromkeys(axis for x in self.accumulators for axis in x.axes.content))

    def map_accumulators(self, fn: Callable[..., object], *rest: Tree) -> Tree:
        """Returns the tree with `fn(state, *counterparts)` for each `AccumulateState`.

        The counterparts are the nodes at the same place in the trees `rest`.
        """
        return map_outermost(fn, AccumulateState, self.tree, *rest)

    def map_scalers(self, fn: Callable[..., object], *rest: Tree) -> Tree:
        """As `map_accumulators`, but for each `LossScaleState`."""
        return map_outermost(fn, LossScaleState, self.tree, *rest)

    def map_all(self, accumulator: Callable[..., object], other: Callable[..., object]) -> Tree:
        """Returns the tree with `accumulator(node)` for each `AccumulateState`.

        Each leaf outside those becomes `other(leaf)`.
        """
        return jax.tree.map(
            lambda node: (accumulator if isinstance(node, AccumulateState) else other)(node),
            self.tree,
            is_leaf=lambda node: isinstance(node, AccumulateState),
        )

    def paths(self, nodes: list[Node]) -> list[tuple[jax.tree_util.KeyPath, Node]]:
        """Returns `(path, state)` for each of `nodes`, which is one of this class's lists."""
        kinds = tuple({type(node) for node in nodes})
        pairs = jax.tree.leaves_with_path(self.tree, is_leaf=lambda x: isinstance(x, kinds))
        return [(path, node) for path, node in pairs if isinstance(node, kinds)]


def only(states: list[Node], name: str) -> Node | None:
    """Returns the one entry of `states` or `None`, and raises if `name` is used several times."""
    if len(states) > 1:
        raise ValueError(
            f"This state holds {len(states)} uses of `{name}` side by side. Put one `{name}` "
            "around the partition or chain, or pass the part of the state that you mean."
        )
    return states[0] if states else None


def outermost(tree: Tree, kind: Kind) -> list[Any]:
    """Returns the nodes of the type `kind` that no other node of that type contains."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


def map_outermost(fn: Callable[..., object], kind: Kind, tree: Tree, *rest: Tree) -> Tree:
    """Replaces each of the `outermost` nodes by `fn(node, *counterparts)`."""
    return jax.tree.map(
        lambda node, *others: fn(node, *others) if isinstance(node, kind) else node,
        tree,
        *rest,
        is_leaf=lambda node: isinstance(node, kind),
    )


def has_private_aggregate(state: optax.OptState) -> bool:
    """Whether the optimizer has Optax's DP-SGD aggregation in it."""
    return bool(outermost(state, optax.contrib.DifferentiallyPrivateAggregateState))
