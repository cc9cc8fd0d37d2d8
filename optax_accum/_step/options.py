"""The options of a step, checked once for training, evaluation and NNX."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from jax.typing import DTypeLike

from optax_accum._core import checks, devices
from optax_accum._core.devices import Axes
from optax_accum._core.trees import Tree
from optax_accum._gradients import Mask
from optax_accum._step.batching.buckets import Buckets
from optax_accum._step.batching.grouping import Grouping
from optax_accum._step.batching.packing import Packing
from optax_accum._step.batching.plan import Plan
from optax_accum._step.batching.split import Split
from optax_accum._step.reductions import as_reductions
from optax_accum._step.replicas import Replicas


@dataclasses.dataclass(frozen=True, eq=False)
class Options:
    """The arguments of `make_step` and `make_eval_step`, which describe them.

    In training, `reduction`, `axes` and `steps` are those of `accumulate`. The batch is one of
    `shares` equal parts of that which the sizes are meant for.
    """

    microbatch_size: int | None = None
    buckets: Buckets | None = None
    has_aux: bool = False
    aux_reduction: Tree = None
    keep_float32: Mask = False
    max_replays: int = 0
    compute_dtype: DTypeLike | None = None
    data_axis: Axes = ()
    reduction: str = "mean"
    axes: Axes = ()
    steps: int | None = 1
    shares: int = 1

    @classmethod
    def of(cls, arguments: Mapping[str, Any], **more: Any) -> Self:
        """From the `locals()` of a function that takes any of the options by their names."""
        names = {field.name for field in dataclasses.fields(cls)} & set(arguments)
        given = {name: arguments[name] for name in names} | more
        given["aux_reduction"] = as_reductions(given["aux_reduction"])
        given["data_axis"] = devices.as_axes(given["data_axis"])
        if (dtype := given.get("compute_dtype")) is not None:
            given["compute_dtype"] = checks.as_dtype("compute_dtype", dtype, checks.FLOATS)
        return cls(**given)

    def __post_init__(self) -> None:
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
        if self.data_axis and self.axes not in ((), devices.REPLICAS):
            raise ValueError(
                "data_axis and axis_name both say how devices exchange their sums. Keep data_axis "
                "under plain jit, or axis_name under pmap or shard_map."
            )
        if self.steps is size is buckets is None:
            raise ValueError(
                "Nothing says how to cut a batch: a schedule or a target_weight does not. Pass "
                "microbatch_size or buckets, or give `accumulate` an int for accumulation_steps."
            )

    @property
    def packs(self) -> bool:
        return self.buckets is not None and self.buckets.pack

    def of_a_replica(self, replicas: Replicas) -> Self:
        count = replicas.count
        if self.microbatch_size and self.microbatch_size % count:
            raise ValueError(
                f"microbatch_size={self.microbatch_size} counts the rows of all {count} devices of "
                f"data_axis={self.data_axis}. Pass a multiple of {count}."
            )
        return dataclasses.replace(
            self, axes=devices.REPLICAS, data_axis=replicas.outer_axes, shares=count
        )

    def cut(self, batch: Tree) -> Plan:
        if self.buckets is None:
            size = self.microbatch_size and self.microbatch_size // self.shares
            return Split.of(batch, self.steps, size, self.data_axis)
        kind = Packing if self.buckets.pack else Grouping
        return kind.of(batch, self.buckets, self.axes, self.shares, self.data_axis)
