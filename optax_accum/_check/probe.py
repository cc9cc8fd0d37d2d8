"""Running the fused step's own loop on a batch, and bringing a sketch of its gradient to the host.

A sketch adds up a gradient's entries with fixed random signs, along all axes but the longest. It is
linear, and it keeps norms and distances to within a few percent. So the window can add up
sketches, and no whole gradient is ever kept for a comparison.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_accum._check import draws
from optax_accum._check.subject import Subject
from optax_accum._core import arithmetic, hashing, partition, trees
from optax_accum._core.trees import Tree
from optax_accum._step.batching.buckets import Buckets
from optax_accum._step.batching.plan import Part, Tagged, count_rows
from optax_accum._step.loss import Loss
from optax_accum._step.window_run import Run, add_batch, for_the_loss
from optax_accum._transforms.accumulate.accumulator import Accumulator
from optax_accum._transforms.accumulate.api import accumulate
from optax_accum._transforms.accumulate.counts import Admission, Microbatch
from optax_accum._transforms.accumulate.window import Window
from optax_accum._transforms.pipeline import Pipeline

_KEPT_WHOLE = 4096  # A leaf of up to this many entries is its own sketch.
_NUDGED_BYTES = 2**26


class Measured(NamedTuple):
    """One window, as the optimizer and the metrics would get it.

    Attributes:
        gradient: The sketch of the mean gradient.
        loss: The mean loss.
        weight: The total weight.
        terms: Each term's mean loss and weight.
        rejected: How many microbatches had no valid weight.
        microbatch: For each row, the number of its microbatch.
        size: For each row, how many entries of the batch the loss got for it.
        changes_state: Whether the loss changes the model's state.
    """

    gradient: np.ndarray
    loss: float
    weight: float
    terms: dict[str, Any]
    rejected: int
    microbatch: np.ndarray
    size: np.ndarray
    changes_state: bool

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.gradient).all())

    @property
    def norm(self) -> float:
        return float(np.linalg.norm(self.gradient))


class Probe:
    """It compiles once for each way to cut, whatever the values and the order of the rows are."""

    def __init__(self, subject: Subject, like: Tree, shared: draws.Shared, float16: bool) -> None:
        """Each batch is placed `like` this one. With `float16`, the loss is scaled."""
        self._subject, self._like, self._shared = subject, like, shared
        self._scales = (2.0**12, 2.0**6, 1.0, 2.0**-6) if float16 else (1.0,)
        self._programs: dict[int | Buckets, Any] = {}

    def of(self, subject: Subject) -> "Probe":
        return Probe(subject, self._like, self._shared, len(self._scales) > 1)

    def __call__(
        self, batch: Tree, cut: int | Buckets, again: bool = False, nudge: float = 0.0
    ) -> Measured:
        """`cut` is a microbatch's rows, or buckets.

        If `again`, the backward pass runs at another scale, which changes only how it rounds. To
        do that to the forward pass, `nudge` moves some of the parameters by this share.
        """
        subject, given = self._subject, self._subject.given
        params = _nudged(subject.params, nudge) if nudge else subject.params
        if again and given.key is not None:  # Any draw that was not fixed then counts as noise.
            given = given._replace(key=jax.random.fold_in(given.key, 1))
        given = given._replace(batch=jax.tree.map(_placed, batch, self._like))
        if cut not in self._programs:
            self._programs[cut] = jax.jit(functools.partial(self._without_draws, cut))
        arrays = [x for x in jax.tree.leaves((params, given)) if _is_array(x)]
        for scale in self._scales:
            scale *= 1.37 if again else 1
            measured = _on_host(self._programs[cut](arrays, np.float32(scale)))
            if measured.is_finite:
                break
        return measured

    def _without_draws(self, cut: int | Buckets, arrays: list[Any], scale: jax.Array) -> Measured:
        def window(arrays: list[Any], scale: jax.Array) -> Measured:
            # Equinox's functions and Python's numbers stay as they are.
            like, new = (subject.params, subject.given._replace(batch=self._like)), iter(arrays)
            leaves = (next(new) if _is_array(x) else x for x in jax.tree.leaves(like))
            params, given = trees.with_leaves(like, leaves)
            return _window(dataclasses.replace(subject, params=params, given=given), cut, scale)

        subject = self._subject
        closed, types = jax.make_jaxpr(window, return_shape=True)(arrays, scale)
        closed = draws.fixed(closed, self._shared)
        results = jax.core.eval_jaxpr(closed.jaxpr, closed.consts, *arrays, scale)
        return trees.with_leaves(types, results)


class _WindowOfSketches(Window):
    def for_loop(self, like: Tree) -> Self:
        return super().for_loop(_sketch(like))

    def add(self, micro: Microbatch, grads: Tree) -> tuple[Self, Admission]:
        return super().add(micro, _sketch(grads))

    def add_shared(self, grads: Tree) -> Self:
        return super().add_shared(_sketch(grads))


def _window(subject: Subject, cut: int | Buckets, scale: jax.Array) -> Any:
    how: Any = {"buckets" if isinstance(cut, Buckets) else "microbatch_size": cut}
    options = dataclasses.replace(subject.options, **how)
    parts, reduction = partition.Partition.split(subject.params), options.reduction
    dtype = trees.working_dtype(parts.floats)
    tx = accumulate(optax.identity(), 1, reduction=reduction, dtype=dtype)  # type: ignore[arg-type]
    accumulator = Pipeline.of(tx).end
    assert isinstance(accumulator, Accumulator)
    state = accumulator.around(optax.EmptyState(), parts.floats)
    state = state._replace(window=state.window._replace(loss_scale=scale.astype(dtype)))

    weights = for_the_loss(parts, Run(trees.on_device(parts.floats), state), options)
    loss = Loss(
        subject.packed if subject.packed and options.packs else subject.function,
        options,
        subject.given,
        lambda floats: subject.as_model(parts.merge(floats)),
        weights.cast,
    )
    empty = _WindowOfSketches.open(accumulator.rules, state)
    window, added = add_batch(loss, empty, weights, jnp.array(False))
    weight, total = window.counts.window.total_weight, arithmetic.without_fp8(window.total)
    gradient = [x / scale / jnp.where(weight > 0, weight, 1) for x in jax.tree.leaves(total)]
    rejected, terms = window.counts.totals.total_rejected, added.terms or {}
    return gradient, window.mean_loss, weight, terms, rejected, *_layout(loss), bool(added.changing)


def _layout(loss: Loss) -> Iterator[jax.Array]:
    def describe(_: None, part: Part) -> tuple[None, list[Tagged]]:
        leaves = jax.tree.leaves(part.rows)
        rows = jnp.zeros_like(leaves[0][(slice(None), *[0] * (leaves[0].ndim - 1))], jnp.int32)
        size = sum(x.size for x in leaves) // len(rows)
        return None, [Tagged(rows + x, "", "concat") for x in (part.number, size)]

    if loss.options.packs:  # There a row is no unit of a microbatch.
        return iter([jnp.zeros(count_rows(loss.given.batch), jnp.int32)] * 2)
    return (x.value for x in loss.plan.loop(describe, None)[1])


def _on_host(results: Any) -> Measured:
    gradient, loss, weight, terms, rejected, microbatch, size, changes = jax.device_get(results)
    flat = np.concatenate([np.zeros(0), *map(np.ravel, gradient)])
    scalars = float(loss), float(weight), terms, int(rejected)
    return Measured(flat, *scalars, microbatch, size, bool(changes))


def _sketch(grads: Tree) -> Tree:
    def sketch(x: jax.Array, seed: int) -> jax.Array:
        x = trees.widen(jnp.asarray(x))
        if x.size <= _KEPT_WHOLE or x.ndim == 1:
            return x
        others = [axis for axis in range(x.ndim) if axis != np.argmax(x.shape)]
        return jnp.where(hashing.bits(x.shape, seed) >> 31 == 1, x, -x).sum(others)

    return trees.with_leaves(grads, map(sketch, jax.tree.leaves(grads), itertools.count(1)))


def _nudged(params: Tree, share: float) -> Tree:
    """Only the smallest leaves are moved, so that a large model is not copied."""
    leaves, room = jax.tree.leaves(params), _NUDGED_BYTES
    floats = [i for i, x in enumerate(leaves) if _is_array(x) and trees.is_inexact(x)]
    rng = np.random.default_rng(0)
    for index in sorted(floats, key=lambda i: leaves[i].nbytes):
        if (room := room - (x := leaves[index]).nbytes) >= 0:
            # One entry in 16 moves four times as far, so that a half-precision leaf can follow.
            step = max(4 * share, float(jnp.finfo(x.dtype).eps))
            factors = 1 + step * rng.choice([-1, 0, 1], x.shape, p=[1 / 32, 15 / 16, 1 / 32])
            leaves[index] = _placed(np.asarray(np.asarray(x) * factors, x.dtype), x)
    return trees.with_leaves(params, leaves)


def _placed(x: Any, like: Any) -> Any:
    """Typed and placed alike, so that the same program serves."""
    return jax.device_put(x, like.sharding) if getattr(like, "committed", False) else x


def _is_array(x: object) -> bool:
    return isinstance(x, jax.Array | np.ndarray)
