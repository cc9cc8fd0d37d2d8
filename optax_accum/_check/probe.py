"""A `Probe` runs the step's own loop on a batch, and brings a sketch of the gradient to the host.

A comparison needs many gradients, each as large as the model. So only a *sketch* of each is kept:
the entries of a large leaf are added up with fixed random signs, along all axes but the longest.

    gradient      signs        sketch
    1  2  3       +  -  +
    4  5  6       -  -  +      -3  -7  9

A sketch is linear in the gradient, and keeps norms and distances to within a few percent.
"""

import dataclasses
import functools
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from optax_accum._batching.batch_arrays import count_rows
from optax_accum._batching.buckets import Buckets
from optax_accum._check.subject import Subject
from optax_accum._jaxpr import random_samples
from optax_accum._jaxpr.arithmetic import computing_dtypes
from optax_accum._jaxpr.traced import Traced
from optax_accum._state import reasons
from optax_accum._step.gradient import Start, batch_gradient
from optax_accum._step.loss_checks import with_prefix_ids
from optax_accum._transforms.summing import Summing
from optax_accum._util import arithmetic, randomness, trees
from optax_accum._util.trees import Tree

# A batch is split either by a number of rows per microbatch, or by buckets.
SplitRule: TypeAlias = int | Buckets

# With float16, these loss scales are tried in order until the gradient is finite.
_FLOAT16_LOSS_SCALES = (2.0**12, 2.0**6, 1.0, 2.0**-6)
# A loss scale times this factor rounds differently, because the factor is no power of two.
_RESCALE_FACTOR = 1.37
# At most this many bytes of parameters are copied in order to perturb them.
_MAX_PERTURBED_BYTES = 2**26
_ARRAY_TYPES = jax.Array | np.ndarray


class Measurement(NamedTuple):
    """What the optimizer and the metrics would get from one batch, on the host.

    Attributes:
        gradient: `[sketch_size]`, the sketches of all leaves of the mean gradient, concatenated.
        loss: The mean loss.
        weight: The total weight.
        terms: Each term's mean loss and weight, by its name. It is empty for a loss without terms.
        reason: The `Reason` that the step reports.
        changes_state: Whether the loss changes the model's state.
    """

    gradient: np.ndarray
    loss: float
    weight: float
    terms: dict[str, Any]
    reason: int
    changes_state: bool

    @classmethod
    def from_device(cls, results: tuple[Any, ...]) -> "Measurement":
        """Returns the measurement for the device arrays that `_run_step` has returned."""
        sketches, loss, weight, terms, reason, changes_state = jax.device_get(results)
        gradient = np.concatenate([np.zeros(0), *map(np.ravel, sketches)])
        return cls(gradient, float(loss), float(weight), terms, int(reason), bool(changes_state))

    def scaled(self, factor: float) -> "Measurement":
        """Returns the measurement with its gradient multiplied by `factor`."""
        return self._replace(gradient=self.gradient * factor)

    @property
    def is_rejected(self) -> bool:
        """Returns whether the step would reject the batch, as it does for a negative weight."""
        return bool(reasons.rejects(self.reason))

    @property
    def is_finite(self) -> bool:
        """Returns whether the gradient has no NaN and no infinity."""
        return bool(np.isfinite(self.gradient).all())

    @property
    def norm(self) -> float:
        """Returns the Euclidean norm of the sketch, which is close to that of the gradient."""
        return float(np.linalg.norm(self.gradient))

    @property
    def term_weights(self) -> list[Any]:
        """Returns each term's weight, or the total weight alone if the loss has no terms."""
        return [term.weight for term in self.terms.values()] or [self.weight]


class Probe:
    """Measures one subject on any batch, with the loss's random samples held constant.

    It compiles once for each `SplitRule` and shape of the batch, whatever the values are.

    Attributes:
        dtypes: The floating-point dtypes in which the loss and its gradient are computed.
    """

    def __init__(
        self, subject: Subject, example_batch: Tree, constant_axes: random_samples.ConstantAxes
    ) -> None:
        """Prepares to measure `subject` on batches that it shards as `example_batch` is sharded.

        Each random sample of the loss is held constant along its `constant_axes`, so that a row
        gets the same random numbers in any microbatch.
        """
        self._subject = subject
        self._example_batch = example_batch
        self._constant_axes = constant_axes
        self.dtypes = _float_dtypes(subject.trace(example_batch))
        self._loss_scales = _FLOAT16_LOSS_SCALES if np.dtype("float16") in self.dtypes else (1.0,)
        self._programs: dict[SplitRule, Any] = {}

    def with_subject(self, subject: Subject) -> "Probe":
        """Returns a probe for another `subject`, with the same sharding and random numbers."""
        return Probe(subject, self._example_batch, self._constant_axes)

    def zeros_for_rows(self, num_rows: int) -> jax.Array:
        """Returns `[num_rows]` int32 zeros, which are sharded and so split as the batch's rows."""
        leaf = jax.tree.leaves(self._example_batch)[0]
        zeros = np.zeros(num_rows, np.int32)
        if jax.typeof(leaf).sharding.mesh.empty:
            return jnp.asarray(zeros)
        row_spec = jax.P(*leaf.sharding.spec[:1])
        return jax.device_put(zeros, leaf.sharding.update(spec=row_spec))

    def measure(
        self,
        batch: Tree,
        split: SplitRule,
        vary_rounding: bool = False,
        perturbation: float = 0.0,
        params: Tree = None,
    ) -> Measurement:
        """Returns the gradient, the loss and the weight that the step accumulates over `batch`.

        Args:
            batch: Arrays of the shape `[rows, ...]`, in the structure of the example batch.
            split: The rows per microbatch, or buckets. All rows at once give the reference.
            vary_rounding: Whether to use another loss scale and another key. That changes only how
                the backward pass rounds.
            perturbation: If it is not 0, some of the subject's parameters are changed by about this
                fraction, so that the forward pass rounds differently too.
            params: Parameters to use in place of the subject's, if there is no `perturbation`.
        """
        arguments = self._subject.arguments
        if perturbation:
            params = _perturb(arguments.params, perturbation)
        if params is not None:
            arguments = arguments._replace(params=params)
        if vary_rounding and arguments.key is not None:
            # Any random sample that could not be held constant then counts as noise.
            arguments = arguments._replace(key=jax.random.fold_in(arguments.key, 1))
        arguments = arguments._replace(batch=jax.tree.map(_shard_like, batch, self._example_batch))
        arrays = trees.arrays(arguments, _ARRAY_TYPES)

        if split not in self._programs:
            self._programs[split] = jax.jit(functools.partial(self._run_without_randomness, split))
        for loss_scale in self._loss_scales:
            if vary_rounding:
                loss_scale *= _RESCALE_FACTOR
            results = self._programs[split](arrays, np.float32(loss_scale))
            measurement = Measurement.from_device(results)
            if measurement.is_finite:
                break
        return measurement

    def _run_without_randomness(
        self, split: SplitRule, arrays: list[Any], loss_scale: jax.Array
    ) -> tuple[Any, ...]:
        """Returns the results of `_run_step`, with every random sample replaced by fixed bits.

        `arrays` are the array leaves of the loss's `Arguments`, those of the batch included.
        """

        def run(arrays: list[Any], loss_scale: jax.Array) -> tuple[Any, ...]:
            """Returns the results of `_run_step` for the arguments that `arrays` belong to."""
            template = self._subject.arguments._replace(batch=self._example_batch)
            arguments = trees.with_arrays(template, arrays, _ARRAY_TYPES)
            subject = dataclasses.replace(self._subject, arguments=arguments)
            return _run_step(subject, split, loss_scale)

        traced = Traced.from_function(run, arrays, loss_scale)
        return random_samples.with_constant_samples(traced, self._constant_axes)(arrays, loss_scale)


class _ReferenceSumming(Summing):
    """A `Summing` that builds the reference's gradient in one piece, as `jax.grad` does."""

    adds_in_place = False


def _run_step(subject: Subject, split: SplitRule, loss_scale: jax.Array) -> tuple[Any, ...]:
    """Accumulates the gradient over `subject.arguments.batch`, with the loop of `make_step`.

    Returns:
        The fields of a `Measurement` on the device. The gradient is a list of each leaf's sketch,
        already divided by the scalar `loss_scale` and by the weight.
    """
    arguments = subject.arguments
    if isinstance(split, Buckets):
        options = dataclasses.replace(subject.options, buckets=split)
    else:
        options = dataclasses.replace(subject.options, microbatch_size=split)

    loss_fn = subject.loss_fn
    if subject.packed_loss_fn and options.packs:
        loss_fn = subject.packed_loss_fn
        if subject.takes_prefix_ids and not options.shares:
            loss_fn = with_prefix_ids(loss_fn)

    is_reference = split == count_rows(arguments.batch)
    summing_class = _ReferenceSumming if is_reference else Summing
    summing = summing_class(trees.working_dtype(arguments.params), options.reduction)
    start = Start(loss_scale.astype(summing.dtype))
    grad_sum, summary, _ = batch_gradient(loss_fn, options, summing, arguments, start)

    sums = summary.counts.sums
    divisor = jnp.where(sums.weight > 0, sums.weight, 1)
    sketches = [x / loss_scale / divisor for x in _sketch_leaves(arithmetic.without_fp8(grad_sum))]
    mean_loss = sums.loss_sum / sums.weight
    changes_state = bool(summary.model_state)
    return sketches, mean_loss, sums.weight, summary.terms or {}, summary.reason, changes_state


def _float_dtypes(loss: Traced) -> set[np.dtype]:
    """Returns float32, and the float dtypes over 8 bits of the loss's arithmetic and parameters."""
    param_dtypes = {x.dtype for x in jax.tree.leaves(loss.argument_types[0])}
    dtypes = computing_dtypes(loss) | param_dtypes
    floats = {x for x in dtypes if jnp.issubdtype(x, jnp.floating) and x.itemsize > 1}
    return {np.dtype("float32"), *floats}


def _sketch_leaves(grads: Tree) -> list[jax.Array]:
    """Returns the sketch of each leaf of `grads`, in float32 or better."""
    leaves = trees.widen([jnp.asarray(x) for x in jax.tree.leaves(grads)])
    return [randomness.sketch(x, seed) for seed, x in enumerate(leaves, start=1)]


def _perturb(params: Tree, fraction: float) -> Tree:
    """Returns `params` with random relative changes whose root mean square is about `fraction`.

    Only the smallest floating-point leaves change, so that a large model is not copied.
    """
    leaves = jax.tree.leaves(params)
    floats = [
        i for i, x in enumerate(leaves) if isinstance(x, _ARRAY_TYPES) and trees.is_inexact(x)
    ]
    rng = np.random.default_rng(0)
    copied_bytes = 0
    for index in sorted(floats, key=lambda i: leaves[i].nbytes):
        leaf = leaves[index]
        copied_bytes += leaf.nbytes
        if copied_bytes > _MAX_PERTURBED_BYTES:
            break
        # One entry in 16 changes four times as much, so that half precision can represent it.
        step = max(4 * fraction, float(jnp.finfo(leaf.dtype).eps))
        signs = rng.choice([-1, 0, 1], leaf.shape, p=[1 / 32, 15 / 16, 1 / 32])
        perturbed = np.asarray(leaf) * (1 + step * signs)
        leaves[index] = _shard_like(np.asarray(perturbed, leaf.dtype), leaf)
    return trees.unflatten_like(params, leaves)


def _shard_like(x: Any, like: Any) -> Any:
    """Returns `x` with the sharding of `like` if that is committed, so that nothing recompiles."""
    return jax.device_put(x, like.sharding) if getattr(like, "committed", False) else x
