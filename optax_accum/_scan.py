"""Scanning a loss over microbatches, into the open window."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.extend
import jax.numpy as jnp
from jax import lax

from optax_accum import _axes, _nesting, _trees, _window
from optax_accum._accumulator import Accumulator
from optax_accum._gate import conform
from optax_accum._gradients import scale_loss
from optax_accum._loss_fn import Loss
from optax_accum._states import AccumulateState
from optax_accum._trees import Tree


def scan_microbatches(
    accumulator: Accumulator,
    loss: Loss,
    params: Tree,
    state: AccumulateState,
    total: Tree,
    stacks: list[Tree],
    model_state: Tree,
    direct_add: bool,
) -> tuple[AccumulateState, Tree, Tree, list[tuple[Tree, jax.Array]]]:
    """Adds every microbatch of `stacks` to the window and to its sum, `total`.

    Returns:
        The state, the sum, the model state, and each stack's auxiliary values and weights.
    """
    params, total, model_state = _axes.vary((params, total, model_state), accumulator.axes)
    loss = jax.jit(loss, inline=True)  # So that the model is traced once.
    first = jax.tree.map(lambda x: x[0], stacks[0])
    jaxpr = loss.trace(params, first, jnp.int32(0), model_state).jaxpr.jaxpr
    arguments = params, state._replace(inner_state=None), total, stacks, model_state

    def scan(direct: bool) -> Any:
        # Under its own jit, an attempt that fails leaves nothing in the caller's trace.
        wrapped = _copying_sliced(loss, jaxpr) if direct else loss
        run = jax.jit(functools.partial(_scan, accumulator, wrapped, direct), inline=True)
        books, *rest = run(*arguments)
        return books._replace(inner_state=state.inner_state), *rest

    if direct_add and _adds_directly(accumulator, state, params, jaxpr):
        # JAX's refs lack rules for some transformations. An error of the model's comes again below.
        with contextlib.suppress(NotImplementedError, TypeError):
            return scan(direct=True)
    return scan(direct=False)


def _scan(
    accumulator: Accumulator,
    loss: Loss,
    direct: bool,
    params: Tree,
    state: AccumulateState,
    total: Tree,
    stacks: list[Tree],
    model_state: Tree,
) -> Any:
    refs = None
    if direct:
        total = _trees.keep_if(state.window.microbatches > 0, total)
        refs, total = jax.tree.map(jax.new_ref, total), None

    def add_microbatch(carry: Any, inputs: Any) -> tuple[Any, Any]:
        (books, total, model_state), (microbatch, index) = carry, inputs

        def scaled(params: Tree) -> tuple[jax.Array, Any]:
            value, rest = loss(params, microbatch, index, model_state)
            return scale_loss(value, state), (value, *rest)

        backward: Any
        out, backward, (value, weight, aux, new_model_state) = jax.vjp(scaled, params, has_aux=True)
        micro = accumulator.describe(weight, value)
        if refs is None:
            (grads,) = backward(jnp.ones_like(out))
            books, total, verdict = accumulator.add(books, total, grads, micro)
        else:
            books, verdict = _window.admit(books, micro)
            factor = accumulator.factor(micro.weight).astype(out.dtype)
            # What is added cannot be masked afterwards, so padding must skip the backward pass.
            lax.cond(verdict.add, lambda: backward.with_refs(refs)(factor) and None, lambda: None)
        model_state = jax.tree.map(
            lambda new, old: lax.select(verdict.add, conform(new, old), old),
            new_model_state,
            model_state,
        )
        weight = jnp.where(verdict.add, micro.weight.astype(accumulator.dtype), 0)
        return (books, total, model_state), (aux, weight)

    carry, outputs, start = (state, total, model_state), [], 0
    for stack in stacks:
        stop = start + len(jax.tree.leaves(stack)[0])
        indices = jnp.arange(start, stop, dtype=jnp.int32)
        carry, output = lax.scan(add_microbatch, carry, (stack, indices))
        outputs.append(output)
        start = stop
    books, total, model_state = carry
    if refs is not None:
        total = jax.tree.map(jax.freeze, refs)
    return books, total, model_state, outputs


def _copying_sliced(loss: Loss, jaxpr: Any) -> Loss:
    """JAX 0.10 cannot add the gradient of `positions[:n]` to a ref, but it can that of a copy."""
    sliced = {id(eqn.invars[0]) for eqn in jaxpr.eqns if eqn.primitive.name == "slice"}

    def wrapped(params: Tree, *rest: Any) -> Any:
        pairs = zip(jax.tree.leaves(params), jaxpr.invars)
        leaves = (jnp.copy(leaf) if id(var) in sliced else leaf for leaf, var in pairs)
        return loss(_trees.with_leaves(params, leaves), *rest)

    return wrapped


def _adds_directly(
    accumulator: Accumulator, state: AccumulateState, params: Tree, jaxpr: Any
) -> bool:
    """Whether the backward pass should add straight into the sum.

    That saves the stacked gradient of scanned layers, and is slower for unrolled ones. It needs a
    gradient that nobody looks at first, in the window's dtype. The weight then enters through the
    cotangent, which would cost float16 its headroom. And with `axis_name`, a device that skipped
    a backward pass would leave the others waiting in any collective of the model.
    """
    if accumulator.drop_nonfinite or accumulator.axes or state.noise is not None:
        return False
    if _nesting.leading_scaler(state):
        return False
    if any(leaf.dtype != accumulator.dtype for leaf in jax.tree.leaves(params)):
        return False
    equations = list(_equations(jaxpr))
    dtypes = {getattr(var.aval, "dtype", None) for eqn in equations for var in eqn.outvars}
    return jnp.dtype(jnp.float16) not in dtypes and any(
        eqn.primitive.name == "scan" for eqn in equations
    )


def _equations(jaxpr: Any) -> Iterator[Any]:
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jax.extend.core.jaxprs_in_params(eqn.params):
            yield from _equations(inner)
