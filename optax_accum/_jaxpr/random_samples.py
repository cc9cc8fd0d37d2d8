"""Finding a function's random samples, and holding them constant for a comparison.

A key gives a row other numbers in each microbatch that the row may land in. To compare two ways of
splitting a loss with dropout, each sampler is replaced by fixed bits. They may differ along an
array's axes, but not along those whose size depends on how the batch is split.

**Preserved** by `with_constant_samples`: every type, and every equation but the samplers and the
loops that sample until they accept. It serves checks alone, never the update.

**On an unknown JAX** nothing changes, since a sampler is known by its types and not by its name.
"""

import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from optax_accum._devices import array_types
from optax_accum._jaxpr import primitives, rewrite, walk
from optax_accum._jaxpr.control_flow import split_while_operands
from optax_accum._jaxpr.dataflow import NOTHING, Analysis, Dataflow, Dependencies, union
from optax_accum._jaxpr.traced import Traced
from optax_accum._util import randomness
from optax_accum._util.randomness import is_key
from optax_accum._util.trees import Tree

Shape: TypeAlias = tuple[int, ...]

# Pairs of the rank of a sample, and an axis along which all samples of that rank are constant.
ConstantAxes: TypeAlias = frozenset[tuple[int, int]]


# One number for each row is 0.4 of the way up its range: no rare event, and not a noise of zero.
_FIRST_WORD = np.uint32(0.4 * 2**32)

# A loop that samples until it accepts may never accept a constant, so it stops after so many tries.
_MOST_TRIES = 32

_SAMPLED, _VARIES = frozenset(["sampled"]), frozenset(["varies"])

_TASK = "compare two runs of a loss that samples in a loop. Pass Buckets(check=False)."


def sample_shapes(traced: Traced) -> list[Shape]:
    """Returns the shape of each random sample in the function, in the order of its equations."""
    return [walk.result_type(x).shape for x in walk.equations(traced.function) if _is_sampler(x)]


def repeated_samples(traced: Traced, *varies: Tree) -> list[Shape | int]:
    """Returns the shapes of the random samples that are the same in every call of the function.

    Those are the samples whose key depends on no argument that varies. If there are any, the
    lengths of all the function's scans follow in the list, since a scan may sample for one row at a
    time.

    Args:
        traced: The function.
        *varies: For each argument, a prefix tree of booleans: whether it differs between calls.
    """
    key_dependencies: dict[JaxprEqn, Dependencies] = {}

    def rule(equation: JaxprEqn, operands: list[Dependencies]) -> Dependencies:
        if _is_sampler(equation):
            pairs = zip(equation.invars, operands)
            key_dependencies[equation] = union(x for atom, x in pairs if _is_key(atom))
        # A mutable array or a callback may give each call another key.
        return _VARIES if walk.has_side_effects(equation) else union(operands)

    inputs = [_VARIES if True in names else NOTHING for names in traced.named_inputs(*varies)]
    Dataflow(rule).analyze(traced.function, inputs)
    repeated = [sampler for sampler, sources in key_dependencies.items() if not sources]
    if not repeated:
        return []
    shapes = [walk.result_type(sampler).shape for sampler in repeated]
    scans = filter(primitives.SCAN.matches, walk.equations(traced.function))
    return [*shapes, *(scan.params["length"] for scan in scans)]


def axes_that_follow_the_batch(traces: Sequence[Traced]) -> ConstantAxes:
    """Returns the axes of random arrays whose sizes change with the shape of the microbatch.

    `traces` are of one loss on microbatches of different shapes. Random numbers have to be held
    constant along these axes, so that a row gets the same ones in any microbatch.
    """
    shapes_by_trace = [sample_shapes(traced) for traced in traces]

    def differs(rank: int, axis: int) -> bool:
        sizes = (frozenset(x[axis] for x in shapes if len(x) == rank) for shapes in shapes_by_trace)
        return len(set(sizes)) > 1

    ranks = {len(shape) for shapes in shapes_by_trace for shape in shapes}
    return frozenset((rank, axis) for rank in ranks for axis in range(rank) if differs(rank, axis))


def with_constant_samples(traced: Traced, axes: ConstantAxes | None = None) -> Traced:
    """Returns the same function, with fixed values in place of its random samples.

    A sample is constant along the given `axes`, which are pairs of a rank and an axis. By default
    it is constant along all its axes. A loop that samples until it accepts stops after 32 tries.
    """

    def bound_loop(equation: JaxprEqn, _: Analysis) -> JaxprEqn:
        if not _has_sampler(equation):
            return equation
        primitives.check_understood(equation, (primitives.WHILE,), _TASK)
        if primitives.WHILE.matches(equation) and _samples_until_it_accepts(equation):
            return rewrite.replace(equation, functools.partial(_bounded_loop, equation))
        return equation

    def fix_sample(equation: JaxprEqn, _: Analysis) -> JaxprEqn:
        if _is_sampler(equation):
            return rewrite.replace(equation, functools.partial(_constant_sample, equation, axes))
        return equation

    def enters(equation: JaxprEqn) -> bool:
        return _has_sampler(equation) and not primitives.KERNEL.matches(equation)

    bounded = rewrite.rewrite(traced.function, bound_loop, enters)
    return traced.with_function(rewrite.rewrite(bounded, fix_sample, enters))


def _is_key(atom: Any) -> bool:
    """Whether a variable or a literal holds random keys."""
    return hasattr(atom.aval, "dtype") and is_key(atom.aval)


def _is_sampler(equation: JaxprEqn) -> bool:
    """Whether `equation` turns a random key into numbers.

    `jax.random.key_data` does not count. It is told apart by having no parameters.
    """
    if not any(map(_is_key, equation.invars)) or len(equation.outvars) != 1:
        return False
    if not equation.params or equation.effects or walk.inner_functions(equation):
        return False
    return not _is_key(equation.outvars[0])


def _has_sampler(equation: JaxprEqn) -> bool:
    """Whether `equation`, or any equation nested in it, draws a random sample."""
    return any(map(_is_sampler, walk.with_nested(equation)))


def _samples_until_it_accepts(loop: JaxprEqn) -> bool:
    """Whether the end of a `while` loop depends on what is sampled inside it."""

    def rule(equation: JaxprEqn, operands: list[Dependencies]) -> Dependencies:
        return _SAMPLED if _is_sampler(equation) else union(operands)

    dataflow, params = Dataflow(rule), loop.params
    carry, _ = dataflow.follow(loop, [NOTHING] * len(loop.invars))
    predicate = dataflow.analyze(params["cond_jaxpr"], [NOTHING] * params["cond_nconsts"] + carry)
    return any(predicate.results)


def _bounded_loop(loop: JaxprEqn, *operands: Any) -> list[Any]:
    """Evaluates a while `loop` on its `operands`, but stops after `_MOST_TRIES` iterations.

    With constant samples, a loop that samples until it accepts might never end.
    """
    params = loop.params
    cond_constants, body_constants, first_carry = split_while_operands(loop, operands)

    def should_continue(state: tuple[jax.Array, list[Any]]) -> jax.Array:
        tries, carry = state
        (predicate,) = walk.run(params["cond_jaxpr"], [*cond_constants, *carry])
        return jnp.any(predicate) & (tries < _MOST_TRIES)

    def iteration(state: tuple[jax.Array, list[Any]]) -> tuple[jax.Array, list[Any]]:
        tries, old = state
        new = walk.run(params["body_jaxpr"], [*body_constants, *old])
        (predicate,) = walk.run(params["cond_jaxpr"], [*cond_constants, *old])
        # Under `vmap`, each entry has its own predicate, and keeps its carry once that is false.
        if mapped_axes := tuple(range(jnp.ndim(predicate))):
            masks = [lax.broadcast_in_dim(predicate, jnp.shape(x), mapped_axes) for x in new]
            new = list(map(lax.select, masks, new, old))
        return tries + 1, new

    _, last_carry = lax.while_loop(should_continue, iteration, (jnp.int32(0), first_carry))
    return last_carry


def _constant_sample(
    sampler: JaxprEqn, axes: ConstantAxes | None, *operands: jax.Array
) -> list[jax.Array]:
    """Evaluates a `sampler` without randomness: it gives fixed bits, or else its mean.

    The mean is for a sampler with a parameter, such as a gamma or a Poisson. `axes` is as in
    `_constant_bits`.
    """
    result_type = walk.result_type(sampler)
    means = [x for x in operands if not is_key(x) and x.shape in ((), result_type.shape)]
    if jnp.issubdtype(result_type.dtype, jnp.unsignedinteger) and not means:
        value = _constant_bits(result_type, axes)
    else:  # Any other, such as a callback that takes a key, gives ones.
        mean = means[0] if means else jnp.ones(())
        value = lax.log(mean) if sampler.params.get("log_space") else mean
        value = jnp.broadcast_to(value, result_type.shape).astype(result_type.dtype)
    if result_type.sharding.mesh.explicit_axes:
        value = jax.sharding.reshard(value, result_type.sharding)
    return [array_types.add_varying(value, result_type.manual_axis_type.varying)]


def _constant_bits(result_type: Any, axes: ConstantAxes | None) -> jax.Array:
    """Returns fixed unsigned integers of `result_type`, in place of random bits.

    They do not change along the `(rank, axis)` pairs in `axes`, or with `None` along any axis.
    """
    shape, rank = result_type.shape, result_type.ndim
    words = jnp.full(shape, _FIRST_WORD)
    for axis in range(rank):
        if axes is not None and (rank, axis) not in axes:
            # No stride comes from a size, so that trimming an axis changes no bit that is left.
            stride = np.uint32(pow(int(randomness.GOLDEN), rank - axis, 2**32))
            words += lax.broadcasted_iota(jnp.uint32, shape, axis) * stride
    spare_bits = 32 - 8 * result_type.dtype.itemsize
    if spare_bits < 0:
        return words.astype(result_type.dtype) << -spare_bits
    return (words >> spare_bits).astype(result_type.dtype)
