"""Finding our states, by type, inside any optimizer state."""

import collections
from collections.abc import Callable
from typing import TypeVar, overload

import jax
import optax

from optax_accum._core.devices import Axes
from optax_accum._core.states import AccumulateState, LossScaleState
from optax_accum._core.trees import Tree

Node = TypeVar("Node")
Kind = type | tuple[type, ...]


@overload
def outermost(tree: Tree, kind: type[Node]) -> list[Node]: ...
@overload
def outermost(tree: Tree, kind: tuple[type, ...]) -> list[Tree]: ...
def outermost(tree: Tree, kind: Kind) -> list[Tree]:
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


@overload
def only(tree: Tree, kind: type[Node], name: str) -> Node | None: ...
@overload
def only(tree: Tree, kind: tuple[type, ...], name: str) -> Tree: ...
def only(tree: Tree, kind: Kind, name: str) -> Tree:
    """The one outermost node of a type, or `None`."""
    found = outermost(tree, kind)
    if len(found) > 1:
        raise ValueError(
            f"This state holds {len(found)} uses of `{name}` side by side. Put one `{name}` around "
            "the partition or chain, or pass the part of the state that you mean."
        )
    return found[0] if found else None


def first_link(state: optax.OptState) -> optax.OptState:
    """The state of the transformation that sees the gradient first, through any chains."""
    while type(state) in (tuple, collections.OrderedDict) and state:
        state = state[0] if isinstance(state, tuple) else next(iter(state.values()))
    return state


def leading_scaler(state: AccumulateState) -> LossScaleState | None:
    """The scaler that `accumulate` hands its windows to."""
    link = first_link(state.inner_state)
    return link if isinstance(link, LossScaleState) else None


def accumulation_axes(state: optax.OptState) -> Axes:
    """The axes over which the accumulators in `state` sum."""
    found = outermost(state, AccumulateState)
    return tuple(dict.fromkeys(axis for node in found for axis in node.axes.content))
