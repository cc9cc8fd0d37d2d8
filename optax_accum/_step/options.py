"""The options of a step, checked once for training, evaluation and NNX."""

import dataclasses
from typing import Any, NamedTuple

import jax
from jax.sharding import AbstractMesh
from jax.typing import DTypeLike

from optax_accum._batching import leftover
from optax_accum._batching.buckets import Buckets
from optax_accum._batching.packing import Packing
from optax_accum._batching.plan import Plan
from optax_accum._batching.split import Split
from optax_accum._batching.trimming import Trimming
from optax_accum._devices import array_types, collectives
from optax_accum._devices.array_types import Axes
from optax_accum._step.reductions import as_reductions
from optax_accum._transforms.gradients import Mask
from optax_accum._util import checks
from optax_accum._util.trees import Tree


class Spread(NamedTuple):
    """A batch of this many `rows`, on this many `devices` of a `mesh`."""

    mesh: AbstractMesh
    devices: int
    rows: int


@dataclasses.dataclass(frozen=True, eq=False)
class Options:
    """The arguments of `make_step` and `make_eval_step`, which describe them.

    In training, `reduction`, `axes` and `steps` are those of `accumulate`. Inside the map of
    `data_axis`, `axes` are that map's, and `spread` says how the batch was dealt to its devices.
    For `make_map`, the function `has_only_values`.
    """

    microbatch_size: int | None = None
    buckets: Buckets | None = None
    has_aux: bool = False
    aux_reduction: Tree = None
    keep_float32: Mask = False
    max_replays: int = 0
    compute_dtype: DTypeLike | None = None
    data_axis: Any = None
    reduction: str = "mean"
    axes: Axes = ()
    steps: int | None = 1
    has_only_values: bool = False
    spread: Spread | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "aux_reduction", as_reductions(self.aux_reduction))
        object.__setattr__(self, "data_axis", array_types.as_axes(self.data_axis))
        if self.compute_dtype is not None:
            dtype = checks.as_dtype("compute_dtype", self.compute_dtype, checks.FLOATS)
            object.__setattr__(self, "compute_dtype", dtype)
        size, buckets = self.microbatch_size, self.buckets
        checks.check_reduction(self.reduction)
        checks.check_count("max_replays", self.max_replays, minimum=0)
        if size is not None:
            checks.check_count("microbatch_size", size)
        if buckets is not None and not isinstance(buckets, Buckets):
            raise TypeError(
                f"buckets={buckets!r} is refused. Pass Buckets(lengths, widths, max_tokens)."
            )
        if buckets is not None and size is not None:
            raise ValueError(
                "microbatch_size and buckets both say how to cut the batch. Leave microbatch_size "
                "out, and set the size with the buckets' max_tokens."
            )
        if not all(isinstance(name, str) for name in self.data_axis):
            raise TypeError(
                f"data_axis={self.data_axis[0]!r} is refused. Pass the name of a mesh axis, such "
                "as 'data', or a tuple of names."
            )
        if self.data_axis and self.axes:
            raise ValueError(
                "data_axis and axis_name both say how devices exchange their sums. Keep data_axis "
                "under plain jit, or axis_name under pmap or shard_map."
            )
        if self.steps is size is buckets is None:
            raise ValueError(
                "A schedule or a target_weight does not say how large a microbatch is. Pass "
                "microbatch_size or buckets, or give `accumulate` an int for accumulation_steps."
            )

    @property
    def own_axes(self) -> Axes:
        """Those of a map of the user's own, over which the loss may have collectives."""
        return () if self.spread else self.axes

    @property
    def packs(self) -> bool:
        return self.buckets is not None and self.buckets.pack

    @property
    def shares(self) -> bool:
        return self.buckets is not None and self.buckets.prefix

    def plan(self, batch: Tree) -> Plan:
        """Returns the plan for this device's rows, which is yet to be `arranged`."""
        _, count, rows = self.spread or (None, 1, 0)

        def evenly(batch: Tree) -> Plan:
            if self.buckets is None:
                size = self.microbatch_size and self.microbatch_size // count
                return Split.from_batch(batch, self.steps, size, self.axes)
            planner = Packing if self.packs else Trimming
            return planner.from_batch(batch, self.buckets, self.axes, count)

        if rows % count == 0:
            return evenly(batch)
        is_real = collectives.index_and_count(self.axes)[0] < rows % count
        return leftover.WithLeftover.from_batch(evenly, batch, is_real, rows)

    def gather(self, x: jax.Array) -> jax.Array:
        """Returns an array of this device's batch as it is in the batch of all devices."""
        _, count, rows = self.spread or (None, 1, 0)
        x = collectives.all_gather(x, self.axes)
        return x[leftover.places(rows, count)] if rows % count else x
