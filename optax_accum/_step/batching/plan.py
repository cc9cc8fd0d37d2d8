"""What every way of cutting a batch offers, and the layout of rows that they share.

A batch is seen as equal blocks of rows, none of which spans two devices. A microbatch takes the
same number of rows from each block, so cutting sends nothing. `lanes.py` may move rows beforehand.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jax.sharding import PartitionSpec

from optax_accum._core import trees
from optax_accum._core.trees import Tree
from optax_accum._step.batching.samples import Sampler

Carry = TypeVar("Carry")


class PackedRows(NamedTuple):
    """The rows of a packed microbatch, and the keywords that the loss gets with them."""

    rows: Tree
    segment_ids: jax.Array
    positions: jax.Array
    prefix_ids: jax.Array | None = None

    @property
    def keywords(self) -> dict[str, jax.Array]:
        return {name: x for name, x in zip(self._fields[1:], self[1:]) if x is not None}


class Microbatch(NamedTuple):
    """One microbatch.

    Attributes:
        rows: What the loss gets, or a `PackedRows`.
        number: Its place among the microbatches.
        extras: Its rows of the other arrays that `Plan.loop` was given.
        offsets: The column of the batch at which each row begins, unless that is 0.
        is_real: False if it only repeats the row of another device, and must not count.
    """

    rows: Tree
    number: jax.Array
    extras: Tree = None
    offsets: jax.Array | None = None
    is_real: jax.Array | bool = True


class Positions(NamedTuple):
    """How many positions one device computes, and how many of its own rows' are not padding."""

    computed: jax.Array
    real: jax.Array


class Tagged(struct.PyTreeNode):
    """One of the user's arrays, with its name for errors and the reduction that it awaits."""

    value: Any
    name: str = struct.field(pytree_node=False)
    kind: str = struct.field(pytree_node=False)


class Plan(Protocol):
    """One batch, and how it is cut."""

    @property
    def reason(self) -> jax.Array | int:
        """Why the batch must be rejected, or is not cut as asked."""

    @property
    def most_microbatches(self) -> int:
        """A static upper bound on this device's microbatches, whose number may follow the data."""

    def loop(
        self,
        body: Callable[[Carry, Microbatch], tuple[Carry, Tree]],
        carry: Carry,
        extras: Tree = None,
    ) -> tuple[Carry, Tree]:
        """Like `lax.scan` over the microbatches, but with no promise of their number.

        What `body` tags as "concat" comes back in the order of the batch's rows. The rest is
        stacked, and there may be more entries than microbatches. Those are zeros.
        """

    def examples(self) -> list[Microbatch]:
        """A microbatch of each shape."""

    def positions(self) -> Positions | None:
        """If it knows the rows' lengths."""

    def balanced(self, per_row: list[Any]) -> Self:
        """A plan that moves rows between devices, if that pays. `per_row` has to move too."""

    def without_empty_rows(self, has_weight: Callable[[Microbatch], jax.Array]) -> Self:
        """A plan that may leave out rows which it knows to be empty, if they have no weight."""

    def checked(self, sampler: Sampler) -> Self:
        """A plan that trims or packs nothing, if its cut would change the loss or its weight."""


def total_weight(cut: Plan, weigh: Callable[[Microbatch], jax.Array]) -> jax.Array:
    """This device's."""
    _, weights = cut.loop(lambda _, part: (None, trees.widen(weigh(part))), None)
    return lax.stop_gradient(weights).sum(0)


def window(x: jax.Array, shape: tuple[int, ...], offsets: jax.Array | None) -> jax.Array:
    """A part of each row. Along the axes that `shape` shortens, it begins at the row's offset."""
    if offsets is None or x.shape == shape:
        return x[tuple(map(slice, shape))]

    def one(row: jax.Array, offset: jax.Array) -> jax.Array:
        return lax.dynamic_slice(row, _corner(row.shape, shape[1:], offset), shape[1:])

    return jax.vmap(one)(x, offsets)


def from_window(x: jax.Array, shape: tuple[int, ...], offsets: jax.Array) -> jax.Array:
    """Undoes `window`, with zeros around it."""

    def one(part: jax.Array, offset: jax.Array) -> jax.Array:
        row = jnp.zeros_like(part, shape=shape[1:])
        return lax.dynamic_update_slice(row, part, _corner(row.shape, part.shape, offset))

    return x if x.shape == shape else jax.vmap(one)(x, offsets)


def _corner(whole: tuple[int, ...], part: tuple[int, ...], offset: jax.Array) -> list[Any]:
    return [offset if n != m else jnp.zeros((), offset.dtype) for n, m in zip(whole, part)]


def map_tagged(fn: Callable[..., object], tree: Tree, *rest: Tree) -> Tree:
    """`jax.tree.map` that takes a `Tagged` for a leaf."""
    return jax.tree.map(fn, tree, *rest, is_leaf=lambda node: isinstance(node, Tagged))


def tagged_leaves(tree: Tree) -> list[Tagged]:
    leaves = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Tagged))
    return [leaf for leaf in leaves if isinstance(leaf, Tagged)]


def untagged(tree: Tree) -> Tree:
    return map_tagged(lambda x: x.value, tree)


def is_per_row(node: object) -> bool:
    return isinstance(node, Tagged) and node.kind == "concat"


def check_per_row(name: str, shape: tuple[int, ...], rows: int, rest: tuple[int, ...]) -> None:
    if shape != (rows, *rest):
        raise ValueError(
            f"{name} has shape {shape} on a microbatch of {rows} rows. Return one entry for "
            "each row, along the first axis. For a total in `aux`, use the reduction 'sum'."
        )


def check_one_shape(name: str, shapes: Sequence[tuple[int, ...]]) -> None:
    if len(set(shapes)) > 1:
        raise ValueError(
            f"{name} has a shape that depends on the size of the microbatch. Reduce it over the "
            "rows and positions yourself, or pass the reduction 'concat' for it."
        )


def reshape(x: jax.Array, old: int, lead: tuple[int, ...], axes: tuple[Hashable, ...]) -> jax.Array:
    """Turns the first `old` axes into `lead`, which on an Explicit mesh are split over `axes`."""
    sharding = jax.typeof(x).sharding
    spec = PartitionSpec(*axes, *sharding.spec[old:])
    explicit = sharding.update(spec=spec) if sharding.mesh.explicit_axes else None
    return lax.reshape(x, (*lead, *x.shape[old:]), out_sharding=explicit)


def to_blocks(x: jax.Array, blocks: int) -> jax.Array:
    return reshape(x, 1, (blocks, len(x) // blocks), (jax.typeof(x).sharding.spec[0], None))


def from_blocks(x: jax.Array) -> jax.Array:
    return reshape(x, 2, (x.shape[0] * x.shape[1],), (jax.typeof(x).sharding.spec[0],))


def count_rows(batch: Tree) -> int:
    rows = {
        f"batch{jax.tree_util.keystr(path)}": jnp.shape(leaf)[:1]
        for path, leaf in jax.tree.leaves_with_path(batch)
    }
    sizes = set(rows.values())
    if len(sizes) != 1 or sizes & {(), (0,)}:
        found = ", ".join(f"{name} has {n[0] if n else 'none'}" for name, n in rows.items())
        raise ValueError(
            f"Every leaf of the batch needs the same, positive number of rows, but "
            f"{found or 'it has no leaves'}. Pass what is not per row after the batch."
        )
    return sizes.pop()[0]


def count_shards(batch: Tree) -> tuple[int, list[int]]:
    """The shards that the rows are known to be in, and the sizes of the Auto axes.

    An Auto axis does not tell how an array is split, so any of them may split the rows further.
    """
    shardings = [jax.typeof(leaf).sharding for leaf in jax.tree.leaves(batch)]
    known = math.lcm(*(_shards(s.mesh, s.spec[0]) for s in shardings))
    auto = {name: s.mesh.shape[name] for s in shardings for name in s.mesh.auto_axes}
    return known, list(auto.values())


def divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]


def _shards(mesh: jax.sharding.AbstractMesh, axes: Hashable) -> int:
    names = axes if isinstance(axes, tuple) else () if axes is None else (axes,)
    return math.prod(mesh.shape[name] for name in names)
