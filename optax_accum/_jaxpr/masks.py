"""What a loss shows of how its batch marks padding, so that `check_loss` can make shorter rows.

The loss is a function of `(params, batch)`, and the leaves of the batch go by their numbers. These
findings only choose which batches are tried. A correct loss is exact on any of them.
"""

from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from optax_accum._core import trees
from optax_accum._core.trees import Tree
from optax_accum._jaxpr import primitives, walk
from optax_accum._jaxpr.dataflow import NOTHING, Dataflow, Dependencies, union
from optax_accum._jaxpr.traced import Traced

_MODEL = frozenset(["model"])


def direct_uses(loss: Traced) -> tuple[Tree, set[Any]]:
    """The leaves that reach each result, and those that reach a divisor, without the model.

    What the parameters have a part in depends on `"model"` alone.
    """
    in_divisors: set[Any] = set()

    def rule(equation: JaxprEqn, operands: list[Dependencies]) -> Dependencies:
        if primitives.DIVIDE.matches(equation):
            in_divisors.update(operands[1])
        inherited = union(operands)
        return _MODEL if inherited & _MODEL else inherited

    analysis = Dataflow(rule).analyze(loss.function, _inputs(loss, _MODEL))
    return trees.with_leaves(loss.result_types, analysis.results), in_divisors


def compared_values(loss: Traced) -> dict[int, list[int]]:
    """For each leaf, the values that would stand for padding, from what it is compared with.

    `x < 0` is left out, since all indexing asks that.
    """
    values: dict[int, list[int]] = {}

    def rule(equation: JaxprEqn, operands: list[Dependencies]) -> Dependencies:
        # A leaf's values depend on its number, and a constant on a 1-tuple of its value.
        pairs: Any = zip(equation.invars, operands)
        operands = [_as_constant(atom.val) if walk.is_literal(atom) else x for atom, x in pairs]
        if primitives.COMPARISONS_AT.matches(equation) or primitives.AT_LEAST.matches(equation):
            offset = -1 if primitives.AT_LEAST.matches(equation) else 0
            constants = [x[0] + offset for x in operands[1] if isinstance(x, tuple)]
            for leaf in (x for x in operands[0] if isinstance(x, int)):
                values.setdefault(leaf, []).extend(constants)
        if primitives.CONCATENATE.matches(equation):
            return union(operands)
        return operands[0] if primitives.MOVES.matches(equation) else NOTHING

    constants = [*map(_as_constant, loss.function.consts)]
    Dataflow(rule).analyze(loss.function, _inputs(loss, NOTHING), constants)
    return values


def _inputs(loss: Traced, of_params: Dependencies) -> list[Dependencies]:
    params, batch = map(jax.tree.leaves, loss.argument_types)
    return [of_params] * len(params) + [frozenset([number]) for number in range(len(batch))]


def _as_constant(x: Any) -> Dependencies:
    """The dependency that holds a whole number, if `x` is one."""
    if np.shape(x) or isinstance(x, jax.Ref | jax.core.Tracer):
        return NOTHING
    if jax.dtypes.issubdtype(jax.typeof(x).dtype, jax.dtypes.prng_key):
        return NOTHING
    return frozenset([(int(x),)] if np.isreal(x) and float(x).is_integer() else [])
