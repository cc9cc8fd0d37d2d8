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
    """Fetches the leaves of our wrappers' states, and leaves those of other optimizers alone."""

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
    """Our states in any tree. Each list leaves out those inside another of its own kind."""

    tree: Tree

    @property
    def wrappers(self) -> list[Any]:
        return outermost(self.tree, WRAPPERS)

    @property
    def accumulators(self) -> list[AccumulateState]:
        return outermost(self.tree, AccumulateState)

    @property
    def scalers(self) -> list[LossScaleState]:
        return outermost(self.tree, LossScaleState)

    @property
    def scaling(self) -> list[AccumulateState | LossScaleState]:
        """Those that take a scaled gradient."""
        return outermost(self.tree, SCALING)

    @property
    def spike_guards(self) -> list[SkipSpikesState]:
        return outermost(self.tree, SkipSpikesState)

    @property
    def trackers(self) -> list[TrackNormsState]:
        return outermost(self.tree, TrackNormsState)

    @property
    def weight_schedules(self) -> list[WeightScheduleState]:
        return outermost(self.tree, WeightScheduleState)

    @property
    def roundings(self) -> list[RoundingState]:
        return outermost(self.tree, RoundingState)

    @property
    def leading_scaler(self) -> LossScaleState | None:
        """The scaler, if it sees the gradient first, through any chains."""
        link = self.tree
        while type(link) in CHAINS and link:
            link = link[0] if isinstance(link, tuple) else next(iter(link.values()))
        return link if isinstance(link, LossScaleState) else None

    @property
    def axes(self) -> Axes:
        """The axes over which the accumulators sum."""
        return tuple(dict.fromkeys(axis for x in self.accumulators for axis in x.axes.content))

    def map_accumulators(self, fn: Callable[..., object], *rest: Tree) -> Tree:
        return map_outermost(fn, AccumulateState, self.tree, *rest)

    def map_scalers(self, fn: Callable[..., object], *rest: Tree) -> Tree:
        return map_outermost(fn, LossScaleState, self.tree, *rest)

    def map_all(self, accumulator: Callable[..., object], other: Callable[..., object]) -> Tree:
        """Maps one function over the accumulators, and another over the leaves outside them."""
        return jax.tree.map(
            lambda node: (accumulator if isinstance(node, AccumulateState) else other)(node),
            self.tree,
            is_leaf=lambda node: isinstance(node, AccumulateState),
        )

    def paths(self, nodes: list[Node]) -> list[tuple[jax.tree_util.KeyPath, Node]]:
        """One of the lists above, with the path of each state."""
        kinds = tuple({type(node) for node in nodes})
        found = jax.tree.leaves_with_path(self.tree, is_leaf=lambda x: isinstance(x, kinds))
        return [(path, node) for path, node in found if isinstance(node, kinds)]


def only(found: list[Node], name: str) -> Node | None:
    if len(found) > 1:
        raise ValueError(
            f"This state holds {len(found)} uses of `{name}` side by side. Put one `{name}` around "
            "the partition or chain, or pass the part of the state that you mean."
        )
    return found[0] if found else None


def outermost(tree: Tree, kind: Kind) -> list[Any]:
    """The nodes of a type that no other node of that type contains."""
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
    return bool(outermost(state, optax.contrib.DifferentiallyPrivateAggregateState))
