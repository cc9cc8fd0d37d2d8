"""What every way of splitting a batch offers, and the loop that trimming and packing share.

A `Plan` runs a function on each `Microbatch`. A value that the model returns for each row is
collected in a *store*, whose layout is the plan's:

    store = plan.empty_store(name, types)
    store = microbatch.write(store, value)   # For each microbatch.
    values = plan.to_batch(store)            # In the batch's own rows and columns.

Both steps are linear, so their transposes take a cotangent of the batch back to a microbatch.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax

from optax_accum._devices.array_types import zeros_of_type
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
        """Returns this device's computed and real positions, or `None` without lengths."""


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
    """Joins the stacked outputs of several loops, in their order.

    It raises `ValueError` if a value has another shape in one loop than in another.
    """

    def join(*parts: Any) -> Any:
        if isinstance(first := parts[0], Tagged) and first.value is not None:
            check_one_shape(first.name, [x.value.shape[1:] for x in parts])
        return jax.tree.map(lambda *x: jnp.concatenate(x), *parts)

    return map_tagged(join, *stacks)


class Shape(NamedTuple):
    """A kind of microbatch: its number of columns, and of `rows` from each data shard."""

    width: int
    rows: int


class Schedule(NamedTuple):
    """Which microbatches run, if their number is known only at run time.

    Trimming and packing both put each data shard's work in an order. A *place* is an index in that
    order: of a row under trimming, and of a packed row under packing.

    Attributes:
        shapes: Their shapes, in the order in which they run.
        counts: How many of each shape there are.
        first_place: The place at which the first begins. Each next one follows directly.
        most_microbatches: A static upper bound on the sum of the counts.
    """

    shapes: Sequence[Shape]
    counts: Sequence[jax.Array | int]
    first_place: jax.Array | int
    most_microbatches: int

    @property
    def positions(self) -> jax.Array:
        """The number of positions that one data shard computes."""
        sizes = (count * x.rows * x.width for x, count in zip(self.shapes, self.counts))
        return jnp.int32(sum(sizes))

    def loop(
        self,
        microbatch_at: Callable[[Shape, jax.Array], Microbatch],
        body: Callable[[Carry, Microbatch], tuple[Carry, Tree]],
        carry: Carry,
    ) -> tuple[Carry, Tree]:
        """Scans `body(carry, microbatch)` over the scheduled microbatches, as `Plan.loop` does.

        `microbatch_at(shape, place)` builds one of them. It raises `ValueError` if an output's
        shape depends on that of the microbatch.
        """

        def visit(shape: Shape, carry: Carry, place: jax.Array, number: jax.Array) -> Tree:
            return body(carry, microbatch_at(shape, place)._replace(number=number))

        def iteration(visit: Callable[..., Tree], shape: Shape, _: jax.Array, state: Tree) -> Tree:
            carry, stacks, place, number = state
            carry, outputs = visit(carry, place, number)
            stacks = jax.tree.map(functools.partial(_write_at, number), stacks, outputs)
            return carry, stacks, place + shape.rows, number + 1

        def empty_stack(*outputs: Any) -> Any:
            if isinstance(last := outputs[-1], Tagged):
                check_one_shape(last.name, [x.shape for x in jax.tree.leaves(outputs)])
            return jax.tree.map(
                lambda x: lax.broadcast(x, [self.most_microbatches]), zeros_of_type(last)
            )

        # The cache of `jit` lets one trace serve both `eval_shape` and the loop.
        visits = [jax.jit(functools.partial(visit, shape)) for shape in self.shapes]
        place, number = jnp.int32(self.first_place), jnp.int32(0)
        output_types = [visit.eval_shape(carry, place, number)[1] for visit in visits]
        state = carry, map_tagged(empty_stack, *output_types), place, number
        for shape, visit, count in zip(self.shapes, visits, self.counts):
            state = lax.fori_loop(0, count, functools.partial(iteration, visit, shape), state)
        carry, stacks, _, _ = state
        return carry, stacks


def _write_at(number: jax.Array, stack: jax.Array, x: jax.Array) -> jax.Array:
    """Returns `stack` with `x` written at the index `number` of its first axis."""
    return lax.dynamic_update_slice_in_dim(stack, jnp.asarray(x, stack.dtype)[None], number, 0)
