"""A traced backward pass, which can be read and rewritten before it is run."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
from flax import struct
from jax.extend.core import JaxprEqn

from optax_accum._devices.array_types import Axes
from optax_accum._jaxpr import communication, primitives, walk, wide_sums
from optax_accum._jaxpr.dataflow import NOTHING, Dataflow, Dependencies, union
from optax_accum._jaxpr.traced import Traced
from optax_accum._util.trees import Tree

COTANGENTS, RESIDUALS = frozenset(["cotangents"]), frozenset(["residuals"])


class Backward(struct.PyTreeNode):
    """A function from cotangents to gradients.

    Attributes:
        residuals: What the forward pass has kept for it.
        function: Its jaxpr, which takes the residuals and then the cotangents.
        structure: The tree structure of the gradients.
    """

    residuals: list[Any]
    function: Any = struct.field(pytree_node=False)
    structure: Any = struct.field(pytree_node=False)

    @classmethod
    def from_vjp(cls, pullback: Callable[[Tree], tuple[Tree]], value: Tree) -> Self:
        """Traces the `pullback` that `jax.vjp` gave with `value`, for one argument.

        Its half-precision sums are rewritten to add up in float32.
        """
        backward = cls.from_function(lambda cotangents: pullback(cotangents)[0], value)
        widened = wide_sums.widen(backward.function, backward._argument_dependencies(NOTHING))
        return backward.replace(function=widened)

    @classmethod
    def from_function(cls, function: Callable[[Tree], Tree], cotangents: Tree) -> Self:
        """Traces a `function` from `cotangents` to gradients, as it is.

        The arrays that it closes over become the residuals.
        """
        traced, residuals = Traced.from_function(function, cotangents).closure_converted()
        return cls(residuals, traced.function, jax.tree.structure(traced.result_types))

    def __call__(self, cotangents: Tree) -> Tree:
        """Runs the backward pass, and returns the gradients for these `cotangents`."""
        return self.structure.unflatten(walk.run(self.function, self.arguments(cotangents)))

    def arguments(self, cotangents: Tree) -> list[Any]:
        """Returns the flat arguments of `function`: the residuals, and then the `cotangents`."""
        return [*self.residuals, *jax.tree.leaves(cotangents)]

    def crosses(self, axes: Axes) -> bool:
        """Whether the pass has a collective over any of `axes`."""
        return bool(axes) and any(communication.communicates(x, axes) for x in self.function.eqns)

    @property
    def is_zero(self) -> bool:
        """Whether no gradient depends on a cotangent."""
        analysis = Dataflow().analyze(self.function, self._argument_dependencies(NOTHING))
        return not any(analysis.results)

    def dependencies(self) -> Tree:
        """Returns what each gradient depends on: `COTANGENTS`, `RESIDUALS`, both, or nothing."""
        analysis = Dataflow().analyze(self.function, self._argument_dependencies(RESIDUALS))
        return self.structure.unflatten(analysis.results)

    def used_cotangents(self) -> list[bool]:
        """Returns for each leaf of the cotangents whether any gradient depends on it."""
        numbers = range(len(self.function.invars) - len(self.residuals))
        inputs = [NOTHING] * len(self.residuals) + [frozenset([number]) for number in numbers]
        used = union(Dataflow().analyze(self.function, inputs).results)
        return [number in used for number in numbers]

    def costs(self) -> list[int | None]:
        """Returns for each gradient how many layers of the model the cotangent passes on its way.

        A layer is a costly operation, such as a matrix multiplication. The list follows the leaves
        of the gradient, and has `None` for one that does not depend on the cotangent.
        """

        def rule(equation: JaxprEqn, operands: list[Dependencies]) -> Dependencies:
            inherited = union(operands)
            is_layer = inherited and primitives.COSTLY.matches(equation)
            return inherited | {id(equation)} if is_layer else inherited

        analysis = Dataflow(rule).analyze(self.function, self._argument_dependencies(NOTHING))
        return [len(x - COTANGENTS) if x else None for x in analysis.results]

    def _argument_dependencies(self, of_residuals: Dependencies) -> Sequence[Dependencies]:
        """Returns the dependencies of each argument: `of_residuals`, or else `COTANGENTS`."""
        cotangent_count = len(self.function.invars) - len(self.residuals)
        return [of_residuals] * len(self.residuals) + [COTANGENTS] * cotangent_count


def map_functions(change: Callable[[Any], Any], tree: Tree) -> Tree:
    """Returns `tree` with `change(function)` in each `Backward` that it holds."""

    def is_backward(node: object) -> bool:
        return isinstance(node, Backward)

    def visit(node: Any) -> Any:
        return node.replace(function=change(node.function)) if is_backward(node) else node

    return jax.tree.map(visit, tree, is_leaf=is_backward)
