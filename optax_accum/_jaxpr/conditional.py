"""Conditionals that every compiler keeps, that copy no buffer, and that have derivatives."""

import functools
from collections.abc import Callable

import jax
import optax
from jax import lax
from jax.custom_derivatives import SymbolicZero

from optax_accum._devices.array_types import match_type
from optax_accum._jaxpr.traced import Traced
from optax_accum._util import trees
from optax_accum._util.checks import is_traced
from optax_accum._util.trees import Tree


def run_if(
    condition: jax.Array, body: Callable[[Tree], Tree], carry: Tree
) -> tuple[jax.Array, Tree]:
    """Returns `condition` and `body(carry) if condition else carry`.

    This is a loop of zero or one iterations. XLA's GPU compiler turns a `lax.cond` into a `select`,
    which runs `body` every time, or else copies all that passes through it.
    """
    if not is_traced(condition):  # An eager loop would compile on every call.
        return condition, body(carry) if condition else carry

    def once(state: tuple[jax.Array, jax.Array, Tree]) -> tuple[jax.Array, jax.Array, Tree]:
        should_run, _, carry = state
        finished = match_type(False, should_run)
        new_carry = trees.unflatten_like(carry, jax.tree.leaves(body(carry)))
        return finished, should_run, new_carry

    # The loop's state is whether it has yet to run, whether it has run, and the carry.
    start = condition, match_type(False, condition), carry
    _, has_run, result = bounded_while(lambda state: state[0], once, start, max_iterations=1)
    return has_run, result


def bounded_while(
    should_continue: Callable[[Tree], jax.Array],
    body: Callable[[Tree], Tree],
    carry: Tree,
    max_iterations: int,
) -> Tree:
    """Runs `lax.while_loop(should_continue, body, carry)`, with a reverse-mode derivative.

    The loop must end after at most `max_iterations`, which the derivative unrolls.
    """
    # A custom derivative may close over no tracer, so those of `body` become arguments.
    traced, constants = Traced.from_function(body, carry).closure_converted()

    def run(carry: Tree, constants: list[jax.Array]) -> Tree:
        return trees.unflatten_like(carry, jax.tree.leaves(traced(constants, carry)))

    def unrolled(carry: Tree, constants: list[jax.Array]) -> Tree:
        for _ in range(max_iterations):
            is_running = should_continue(carry)
            inputs = carry, constants
            if traced.has_effects:
                carry = lax.cond(is_running, run, lambda carry, _: carry, *inputs)
                continue
            # Under `vmap`, the derivative of a `lax.cond` cannot be transposed. The inner `where`
            # keeps a NaN out of the derivative when `body` is not chosen.
            inputs = optax.tree.where(is_running, inputs, lax.stop_gradient(inputs))
            carry = optax.tree.where(is_running, run(*inputs), carry)
        return carry

    @jax.custom_jvp
    def loop(carry: Tree, constants: list[jax.Array]) -> Tree:
        return lax.while_loop(should_continue, lambda carry: run(carry, constants), carry)

    loop.defjvp(lambda primals, tangents: _jvp(unrolled, primals, tangents), symbolic_zeros=True)
    return loop(carry, constants)


def _jvp(fun: Callable[..., Tree], primals: Tree, tangents: Tree) -> tuple[Tree, Tree]:
    """Returns `jax.jvp(fun, primals, tangents)`, but keeps zero tangents symbolic.

    A real 0 would become NaN in the derivative of Adam's square root.
    """
    leaves = jax.tree.leaves(primals)
    nonzero = {i: t for i, t in enumerate(jax.tree.leaves(tangents)) if type(t) is not SymbolicZero}
    # `jax.jvp` turns symbolic zeros into arrays, so an identity notes the tangents before that.
    symbolic_tangents: list[Tree] = []
    observed_identity = jax.custom_jvp(lambda results: results)

    @functools.partial(observed_identity.defjvp, symbolic_zeros=True)
    def note_tangents(primals: Tree, tangents: Tree) -> tuple[Tree, Tree]:
        symbolic_tangents.append(tangents[0])
        return primals[0], tangents[0]

    def perturbed_fun(values: dict[int, jax.Array]) -> Tree:
        arguments = trees.unflatten_like(primals, (values.get(i, x) for i, x in enumerate(leaves)))
        return observed_identity(fun(*arguments))

    results, tangents = jax.jvp(perturbed_fun, ({i: leaves[i] for i in nonzero},), (nonzero,))
    return results, symbolic_tangents[0] if symbolic_tangents else tangents
