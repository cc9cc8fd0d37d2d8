"""Running the fused step's own loop on a batch, and bringing a sketch of its gradient to the host.

A sketch adds up a gradient's entries with fixed random signs, along all axes but the longest. It is
linear, and it keeps norms and distances to within a few percent. So no whole gradient is ever kept
for a comparison.
"""

import dataclasses
import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_accum._batching import plan
from optax_accum._batching.buckets import Buckets
from optax_accum._check.subject import Subject
from optax_accum._jaxpr import draws
from optax_accum._jaxpr.arithmetic import computing_dtypes
from optax_accum._jaxpr.traced import Traced
from optax_accum._state import reasons
from optax_accum._step.gradient import Start, batch_gradient
from optax_accum._step.signatures import with_prefix_ids
from optax_accum._transforms.summing import Summing
from optax_accum._util import arithmetic, randomness, trees
from optax_accum._util.trees import Tree

_NUDGED_BYTES = 2**26
_ARRAYS = jax.Array | np.ndarray


class Measured(NamedTuple):
    """One window, as the optimizer and the metrics would get it.

    Attributes:
        gradient: The sketch of the mean gradient.
        loss: The mean loss.
        weight: The total weight.
        terms: Each term's mean loss and weight.
        reason: The `Reason` of the step.
        changes_state: Whether the loss changes the model's state.
    """

    gradient: np.ndarray
    loss: float
    weight: float
    terms: dict[str, Any]
    reason: int
    changes_state: bool

    def scaled(self, factor: float) -> "Measured":
        return self._replace(gradient=self.gradient * factor)

    @property
    def rejected(self) -> bool:
        return bool(reasons.rejects(self.reason))

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.gradient).all())

    @property
    def norm(self) -> float:
        return float(np.linalg.norm(self.gradient))


class Probe:
    """It compiles once for each way to cut, whatever the values and the order of the rows are."""

    def __init__(self, subject: Subject, like: Tree, shared: draws.ConstantAxes) -> None:
        """Each batch is placed `like` this one."""
        self._subject, self._like, self._shared = subject, like, shared
        self.dtypes = _arithmetic(subject.trace(like))
        self._scales = (2.0**12, 2.0**6, 1.0, 2.0**-6) if np.dtype("f2") in self.dtypes else (1.0,)
        self._programs: dict[int | Buckets, Any] = {}

    def of(self, subject: Subject) -> "Probe":
        return Probe(subject, self._like, self._shared)

    def zero_for_each(self, rows: int) -> jax.Array:
        """Placed as the batch's rows are, so that the step would cut it alike."""
        sharding, zeros = jax.typeof(jax.tree.leaves(self._like)[0]).sharding, np.zeros(rows, "i4")
        if sharding.mesh.empty:
            return jnp.asarray(zeros)
        real = jax.tree.leaves(self._like)[0].sharding
        return jax.device_put(zeros, real.update(spec=jax.P(*real.spec[:1])))

    def __call__(
        self,
        batch: Tree,
        cut: int | Buckets,
        again: bool = False,
        nudge: float = 0.0,
        params: Tree = None,
    ) -> Measured:
        """`cut` is a microbatch's rows, or buckets.

        If `again`, the backward pass runs at another scale, which changes only how it rounds. To
        do that to the forward pass, `nudge` moves some of the parameters by this share.
        """
        given = self._subject.arguments
        params = _nudged(given.params, nudge) if nudge else params
        given = given if params is None else given._replace(params=params)
        if again and given.key is not None:  # Any draw that was not fixed then counts as noise.
            given = given._replace(key=jax.random.fold_in(given.key, 1))
        given = given._replace(batch=jax.tree.map(_placed, batch, self._like))
        if cut not in self._programs:
            self._programs[cut] = jax.jit(functools.partial(self._without_draws, cut))
        arrays = trees.arrays(given, _ARRAYS)
        for scale in self._scales:
            scale *= 1.37 if again else 1
            measured = _on_host(self._programs[cut](arrays, np.float32(scale)))
            if measured.is_finite:
                break
        return measured

    def _without_draws(self, cut: int | Buckets, arrays: list[Any], scale: jax.Array) -> Measured:
        def window(arrays: list[Any], scale: jax.Array) -> Measured:
            given = trees.with_arrays(subject.arguments._replace(batch=self._like), arrays, _ARRAYS)
            return _window(dataclasses.replace(subject, arguments=given), cut, scale)

        subject = self._subject
        traced = Traced.from_function(window, arrays, scale)
        return draws.with_constant_samples(traced, self._shared)(arrays, scale)


class _PlainSumming(Summing):
    """For the reference, whose gradient is built whole, as `jax.grad` builds it."""

    adds_in_place = False


def _window(subject: Subject, cut: int | Buckets, scale: jax.Array) -> Any:
    how: Any = {"buckets" if isinstance(cut, Buckets) else "microbatch_size": cut}
    options, arguments = dataclasses.replace(subject.options, **how), subject.arguments
    function = subject.function
    if subject.packed and options.packs:
        function = (
            with_prefix_ids(subject.packed)
            if subject.takes_prefix_ids and not options.shares
            else subject.packed
        )
    is_reference = cut == plan.count_rows(arguments.batch)
    summing_class = _PlainSumming if is_reference else Summing
    summing = summing_class(trees.working_dtype(arguments.params), options.reduction)
    start = Start(scale.astype(summing.dtype))
    total, summary, _ = batch_gradient(function, options, summing, arguments, start)
    sums, total = summary.counts.sums, _sketch(arithmetic.without_fp8(total))
    gradient = [
        x / scale / jnp.where(sums.weight > 0, sums.weight, 1) for x in jax.tree.leaves(total)
    ]
    scalars = sums.loss_sum / sums.weight, sums.weight, summary.terms or {}, summary.reason
    return gradient, *scalars, bool(summary.model_state)


def _on_host(results: Any) -> Measured:
    gradient, loss, weight, terms, reason, changes = jax.device_get(results)
    flat = np.concatenate([np.zeros(0), *map(np.ravel, gradient)])
    return Measured(flat, float(loss), float(weight), terms, int(reason), bool(changes))


def _arithmetic(loss: Traced) -> set[np.dtype]:
    """The dtypes in which the loss computes, or takes its gradient."""
    dtypes = computing_dtypes(loss) | {x.dtype for x in jax.tree.leaves(loss.argument_types[0])}
    return {
        np.dtype("f4"),
        *(x for x in dtypes if jnp.issubdtype(x, jnp.floating) and x.itemsize > 1),
    }


def _sketch(grads: Tree) -> Tree:
    leaves = trees.widen([jnp.asarray(x) for x in jax.tree.leaves(grads)])
    return trees.unflatten_like(grads, map(randomness.sketch, leaves, itertools.count(1)))


def _nudged(params: Tree, share: float) -> Tree:
    """Only the smallest leaves are moved, so that a large model is not copied."""
    leaves, room = jax.tree.leaves(params), _NUDGED_BYTES
    floats = [i for i, x in enumerate(leaves) if isinstance(x, _ARRAYS) and trees.is_inexact(x)]
    rng = np.random.default_rng(0)
    for index in sorted(floats, key=lambda i: leaves[i].nbytes):
        if (room := room - (x := leaves[index]).nbytes) >= 0:
            # One entry in 16 moves four times as far, so that a half-precision leaf can follow.
            step = max(4 * share, float(jnp.finfo(x.dtype).eps))
            factors = 1 + step * rng.choice([-1, 0, 1], x.shape, p=[1 / 32, 15 / 16, 1 / 32])
            leaves[index] = _placed(np.asarray(np.asarray(x) * factors, x.dtype), x)
    return trees.unflatten_like(params, leaves)


def _placed(x: Any, like: Any) -> Any:
    """Typed and placed alike, so that the same program serves."""
    return jax.device_put(x, like.sharding) if getattr(like, "committed", False) else x
