"""The options of a step, checked once for training, evaluation and NNX."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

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


class DataSplit(NamedTuple):
    """How `data_axis` has split a batch.

    Attributes:
        mesh: The mesh, as it is outside the `shard_map`.
        devices: The number of devices along the data axis.
        rows: The number of rows in the batch of all devices.
    """

    mesh: AbstractMesh
    devices: int
    rows: int


@dataclasses.dataclass(frozen=True, eq=False)
class Options:
    """The arguments of `make_step` and `make_eval_step`, whose docstrings describe most fields.

    Attributes:
        reduction: Whether the loss is a mean or a sum. In training, that of `accumulate`.
        axes: The axes of the devices that share a window: `axis_name`, or inside its map
            `data_axis`.
        steps: The `accumulation_steps`, if that is an int.
        has_only_values: Whether the function returns values and no loss, as for `make_map`.
        data_split: Inside the map of `data_axis`, how the batch was split over its devices.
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
    data_split: DataSplit | None = None

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any], **others: Any) -> Self:
        """Returns the options among the `locals()` of a public function, with `others` added.

        So an option is spelled out only here, and in each signature that offers it.
        """
        names = {field.name for field in dataclasses.fields(cls)}
        return cls(**{name: x for name, x in arguments.items() if name in names} | others)

    def __post_init__(self) -> None:
        """Normalizes the fields, and raises for a value or a pair that cannot work."""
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
                f"buckets={buckets!r} is no Buckets. Pass Buckets(lengths, widths, max_tokens)."
            )
        if buckets is not None and size is not None:
            raise ValueError(
                "microbatch_size and buckets both say how to split the batch. Leave "
                "microbatch_size out, and set the size with the buckets' max_tokens."
            )
        if not all(isinstance(name, str) for name in self.data_axis):
            raise TypeError(
                f"data_axis={self.data_axis[0]!r} is no name. Pass the name of a mesh axis, such "
                "as 'data', or a tuple of names."
            )
        if self.data_axis and self.axes:
            raise ValueError(
                "data_axis and axis_name both say how devices all-reduce their sums. Keep "
                "data_axis under plain jit, or axis_name under pmap or shard_map."
            )
        if self.steps is size is buckets is None:
            raise ValueError(
                "A schedule or a target_weight does not say how large a microbatch is. Pass "
                "microbatch_size or buckets, or give `accumulate` an int for accumulation_steps."
            )

    @property
    def user_axes(self) -> Axes:
        """The axes of the user's own `pmap` or `shard_map`, which the loss may reduce over."""
        return () if self.data_split else self.axes

    @property
    def packs(self) -> bool:
        """Whether several rows are packed into one."""
        return self.buckets is not None and self.buckets.pack

    @property
    def shares(self) -> bool:
        """Whether packed rows share their common prefixes."""
        return self.buckets is not None and self.buckets.prefix

    def plan(self, batch: Tree) -> Plan:
        """Returns the plan for this device's rows, which is yet to be `arranged`."""
        _, devices, rows = self.data_split or (None, 1, 0)

        def plan_even_share(batch: Tree) -> Plan:
            if self.buckets is None:
                size = self.microbatch_size and self.microbatch_size // devices
                return Split.from_batch(batch, self.steps, size, self.axes)
            planner = Packing if self.packs else Trimming
            return planner.from_batch(batch, self.buckets, self.axes, devices)

        if rows % devices == 0:
            return plan_even_share(batch)
        is_real = collectives.index_and_count(self.axes)[0] < rows % devices
        return leftover.WithLeftover.from_batch(plan_even_share, batch, is_real, rows)

    def gather(self, x: jax.Array) -> jax.Array:
        """From an array of this device's rows, returns that of the whole batch, in its order."""
        _, devices, rows = self.data_split or (None, 1, 0)
        x = collectives.all_gather(x, self.axes)
        return x[leftover.places(rows, devices)] if rows % devices else x
