"""Choosing how a batch is cut, from a step's options."""

from optax_accum._core import checks
from optax_accum._core.devices import Axes
from optax_accum._core.trees import Tree
from optax_accum._step.batching.buckets import Buckets
from optax_accum._step.batching.grouping import Grouping
from optax_accum._step.batching.plan import Plan
from optax_accum._step.batching.split import Split


def check_cut(microbatch_size: int | None, buckets: Buckets | None) -> None:
    if microbatch_size is not None:
        checks.check_count("microbatch_size", microbatch_size)
    if buckets is not None and not isinstance(buckets, Buckets):
        raise TypeError(
            f"buckets={buckets!r} is refused. Pass Buckets(lengths, widths, max_tokens)."
        )
    if buckets is not None and microbatch_size is not None:
        raise ValueError(
            "microbatch_size and buckets both say how to cut the batch. Leave microbatch_size "
            "out, and set the size with the buckets' max_tokens."
        )


def cut(
    batch: Tree, steps: int | None, size: int | None, buckets: Buckets | None, axes: Axes
) -> Plan:
    return Split.of(batch, steps, size) if buckets is None else Grouping.of(batch, buckets, axes)
