"""What every way of splitting a batch offers, and the layout of rows that they share.

A batch is seen as equal blocks of rows, none of which spans two devices. A microbatch takes the
same number of rows from each block, so splitting sends nothing. `shards.py` may move rows first.

A value that the model returns for each row is collected in a *store*, whose layout is the plan's:

    store = plan.empty_store(name, types)
    store = microbatch.write(store, value)   # For each microbatch.
    values = plan.to_batch(store)            # In the batch's own rows and columns.

Both steps are linear, so their transposes take a cotangent of the batch back to a microbatch.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jax.sharding import PartitionSpec

from optax_accum._util.trees import Tree

Carry = TypeVar("Carry")


class PackedRows(NamedTuple):
    """The rows of a packed microbatch, and the keywords that the loss gets with them."""

    rows: Tree
    segment_ids: jax.Array
    positions: jax.Array
    prefix_ids: jax.Array | None = None

    @property
    def keywords(self) -> dict[str, jax.Array]:
        """The `segment_ids`, `positions` and any `prefix_ids`, by their names."""
        return {name: x for name, x in zip(self._fields[1:], self[1:]) if x is not None}


class Microbatch(NamedTuple):
    """One microbatch.

    Attributes:
        rows: What the loss gets, or a `PackedRows`.
        number: Its place among the microbatches.
        size: How many real positions of the batch it stands for. Without buckets, how many rows.
        write: `write(store, value)` returns the store with this microbatch's value in its place,
            which must have held zeros.
        is_real: False if it only repeats the row of another device, and must not count.
    """

    rows: Tree
    number: jax.Array
    size: jax.Array | int = 0
    write: Any = None
    is_real: jax.Array | bool = True


class Usage(NamedTuple):
    """What a plan has to know of the model, which is learnt by tracing it.

    Attributes:
        reads: For each leaf of the batch, whether any result depends on it.
        value_types: The type of each value that it returns for each row, on the last example.
        may_move: Whether a row gives the same result on any device.
        may_share: Whether all its results stay the same if a common prefix is computed once. A
            total over the microbatch does not, since it would count that prefix once.
        drops_padding: Whether all that it returns for padding is thrown away.
    """

    reads: list[bool]
    value_types: list[Any]
    may_move: bool
    may_share: bool
    drops_padding: bool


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
    """One device's batch, and how it is split."""

    @property
    def most_microbatches(self) -> int:
        """A static upper bound on this device's microbatches, whose number may follow the data."""

    @property
    def misfits(self) -> dict[int, str]:
        """Describes the leaves that have no place in a microbatch, by their numbers in the batch.

        The model gets something in their stead, and must not read it.
        """

    def examples(self) -> list[Microbatch]:
        """Returns a microbatch of each shape."""

    def arranged(self, usage: Usage) -> Self:
        """Returns the plan to run. Rows may have moved between devices, or share their prefixes."""

    def loop(
        self, body: Callable[[Carry, Microbatch], tuple[Carry, Tree]], carry: Carry
    ) -> tuple[Carry, Tree]:
        """Like `lax.scan` over the microbatches, but with no promise of their number.

        The stacked outputs may have more entries than there are microbatches. Those are zeros.
        """

    def empty_store(self, name: str, types: list[Any]) -> Tree:
        """Returns zeros that can hold a value for each row, given its type on each example."""

    def to_batch(self, store: Tree) -> jax.Array:
        """Returns the stored values in the rows and columns of all devices' batch.

        Inside a map this sends nothing: what other devices compute is 0 here. `merge_disjoint`
        completes the array.
        """

    def positions(self) -> Positions | None:
        """Returns `None` if the plan does not know the rows' lengths."""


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
    """Returns where a slice of the shape `part` starts: at `offset` on its shorter axes."""
    return [offset if n != m else jnp.zeros((), offset.dtype) for n, m in zip(whole, part)]


def map_tagged(fn: Callable[..., object], tree: Tree, *rest: Tree) -> Tree:
    """Maps `fn` over the trees as `jax.tree.map` does, but takes each `Tagged` for a leaf."""
    return jax.tree.map(fn, tree, *rest, is_leaf=lambda node: isinstance(node, Tagged))


def tagged_leaves(tree: Tree) -> list[Tagged]:
    """Returns the `Tagged` nodes of `tree`, in order."""
    leaves = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Tagged))
    return [leaf for leaf in leaves if isinstance(leaf, Tagged)]


def untagged(tree: Tree) -> Tree:
    """Returns `tree` with each `Tagged` replaced by its array."""
    return map_tagged(lambda x: x.value, tree)


def is_per_row(node: object) -> bool:
    """Whether `node` is a `Tagged` with an entry for each row, whose reduction is "concat"."""
    return isinstance(node, Tagged) and node.kind == "concat"


def check_per_row(name: str, shape: tuple[int, ...], rows: int, rest: tuple[int, ...]) -> None:
    """Raises `ValueError` unless the value `name` has the `shape` `(rows, *rest)`."""
    if shape != (rows, *rest):
        raise ValueError(
            f"{name} has shape {shape} on a microbatch of {rows} rows. Return one entry for "
            "each row, along the first axis. For a total in `aux`, use the reduction 'sum'."
        )


def check_one_shape(name: str, shapes: Sequence[tuple[int, ...]]) -> None:
    """Raises `ValueError` unless the value `name` has one shape on all microbatches."""
    if len(set(shapes)) > 1:
        raise ValueError(
            f"{name} has a shape that depends on the size of the microbatch. Reduce it over the "
            "rows and positions yourself, or pass the reduction 'concat' for it."
        )


def concatenate_outputs(*stacks: Tree) -> Tree:
    """Joins the stacked outputs of several loops, in their order."""

    def join(*parts: Any) -> Any:
        if isinstance(first := parts[0], Tagged) and first.value is not None:
            check_one_shape(first.name, [x.value.shape[1:] for x in parts])
        return jax.tree.map(lambda *x: jnp.concatenate(x), *parts)

    return map_tagged(join, *stacks)


def added_at(store: jax.Array, index: tuple[Any, ...], x: jax.Array, **options: Any) -> jax.Array:
    """Returns the store with `x` in places that held zeros. Unlike a `set`, this is linear."""
    places = store.at[index]
    return places.max(x, **options) if store.dtype == bool else places.add(x, **options)


def zeroed(x: jax.Array, keep: jax.Array) -> jax.Array:
    """Returns `x` with zeros where `keep`, which has only its leading axes, is false."""
    return jnp.where(jnp.expand_dims(keep, range(keep.ndim, x.ndim)), x, jnp.zeros((), x.dtype))


def named_leaves(batch: Tree) -> dict[str, Any]:
    """Returns the leaves of the batch in their order, by the names that an error gives them."""
    return {f"batch{jax.tree_util.keystr(path)}": x for path, x in jax.tree.leaves_with_path(batch)}


def reshape(x: jax.Array, old: int, lead: tuple[int, ...], axes: tuple[Hashable, ...]) -> jax.Array:
    """Turns the first `old` axes into `lead`, which on an Explicit mesh are split over `axes`."""
    sharding = jax.typeof(x).sharding
    spec = PartitionSpec(*axes, *sharding.spec[old:])
    explicit = sharding.update(spec=spec) if sharding.mesh.explicit_axes else None
    return lax.reshape(x, (*lead, *x.shape[old:]), out_sharding=explicit)


def to_blocks(x: jax.Array, blocks: int) -> jax.Array:
    """Reshapes `[rows, ...]` to `[blocks, rows / blocks, ...]`, split over devices by block."""
    return reshape(x, 1, (blocks, len(x) // blocks), (jax.typeof(x).sharding.spec[0], None))


def from_blocks(x: jax.Array) -> jax.Array:
    """Reshapes `[blocks, rows, ...]` to `[blocks * rows, ...]`. This undoes `to_blocks`."""
    return reshape(x, 2, (x.shape[0] * x.shape[1],), (jax.typeof(x).sharding.spec[0],))


def count_rows(batch: Tree) -> int:
    """Returns the batch's number of rows, or raises unless all leaves have the same, above 0."""
    rows = {name: jnp.shape(leaf)[:1] for name, leaf in named_leaves(batch).items()}
    sizes = set(rows.values())
    if len(sizes) != 1 or sizes & {(), (0,)}:
        counts = ", ".join(f"{name} has {n[0] if n else 'none'}" for name, n in rows.items())
        raise ValueError(
            f"Every leaf of the batch needs the same, positive number of rows, but "
            f"{counts or 'it has no leaves'}. Pass what is not per row after the batch."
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
    """Returns the positive divisors of `number`, ascending."""
    return [n for n in range(1, number + 1) if number % n == 0]


def _shards(mesh: jax.sharding.AbstractMesh, axes: Hashable) -> int:
    """Returns the number of devices along `axes`, which is one entry of a `PartitionSpec`."""
    names = axes if isinstance(axes, tuple) else () if axes is None else (axes,)
    return math.prod(mesh.shape[name] for name in names)
