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
        going, _, carry = state
        return (
            match_type(False, going),
            going,
            trees.unflatten_like(carry, jax.tree.leaves(body(carry))),
        )

    start = condition, match_type(False, condition), carry
    return bounded_while(lambda state: state[0], once, start, most=1)[1:]


def bounded_while(
    goes_on: Callable[[Tree], jax.Array], body: Callable[[Tree], Tree], carry: Tree, most: int
) -> Tree:
    """Runs `lax.while_loop(goes_on, body, carry)`, with a reverse-mode derivative.

    The loop must end after at `most` so many iterations, which the derivative unrolls.
    """
    # A custom derivative may close over no tracer, so those of `body` become arguments.
    traced, constants = Traced.from_function(body, carry).closure_converted()

    def run(carry: Tree, constants: list[jax.Array]) -> Tree:
        return trees.unflatten_like(carry, jax.tree.leaves(traced(constants, carry)))

    def unrolled(carry: Tree, constants: list[jax.Array]) -> Tree:
        for _ in range(most):
            going, inputs = goes_on(carry), (carry, constants)
            if traced.has_effects:
                carry = lax.cond(going, run, lambda carry, _: carry, *inputs)
                continue
            # Under `vmap`, the derivative of a `lax.cond` cannot be transposed. The inner `where`
            # keeps a NaN out of the derivative when `body` is not chosen.
            inputs = optax.tree.where(going, inputs, lax.stop_gradient(inputs))
            carry = optax.tree.where(going, run(*inputs), carry)
        return carry

    @jax.custom_jvp
    def loop(carry: Tree, constants: list[jax.Array]) -> Tree:
        return lax.while_loop(goes_on, lambda carry: run(carry, constants), carry)

    loop.defjvp(lambda primals, tangents: _jvp(unrolled, primals, tangents), symbolic_zeros=True)
    return loop(carry, constants)


def _jvp(fun: Callable[..., Tree], primals: Tree, tangents: Tree) -> tuple[Tree, Tree]:
    """Returns `jax.jvp(fun, primals, tangents)`, but keeps zero tangents symbolic.

    A real 0 would become NaN in the derivative of Adam's square root.
    """
    leaves = jax.tree.leaves(primals)
    nonzero = {i: t for i, t in enumerate(jax.tree.leaves(tangents)) if type(t) is not SymbolicZero}
    seen: list[Tree] = []
    watch = jax.custom_jvp(lambda results: results)

    @functools.partial(watch.defjvp, symbolic_zeros=True)
    def note_tangents(primals: Tree, tangents: Tree) -> tuple[Tree, Tree]:
        seen.append(tangents[0])
        return primals[0], tangents[0]

    def of_perturbed(values: dict[int, jax.Array]) -> Tree:
        arguments = trees.unflatten_like(primals, (values.get(i, x) for i, x in enumerate(leaves)))
        return watch(fun(*arguments))

    results, tangents = jax.jvp(of_perturbed, ({i: leaves[i] for i in nonzero},), (nonzero,))
    return results, seen[0] if seen else tangents
