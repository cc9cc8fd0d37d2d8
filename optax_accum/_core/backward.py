"""A traced backward pass, which can be read before it is run."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
from flax import struct

from optax_accum._core import collectives, jaxprs, wide_sums
from optax_accum._core.devices import Axes
from optax_accum._core.jaxprs import Labels
from optax_accum._core.trees import Tree


class Backward(struct.PyTreeNode):
    """A function from cotangents to gradients.

    Attributes:
        residuals: What the forward pass has kept for it.
        jaxpr: Its equations, which take the residuals and then the cotangents.
        structure: That of the gradients.
    """

    residuals: list[Any]
    jaxpr: Any = struct.field(pytree_node=False)
    structure: Any = struct.field(pytree_node=False)

    @classmethod
    def of(cls, pull: Callable[[Tree], tuple[Tree]], value: Tree) -> Self:
        """From what `jax.vjp` returns for a function of one argument."""
        self = cls.traced(lambda x: pull(x)[0], value)
        return self.replace(jaxpr=wide_sums.widened(self.jaxpr, self._from_cotangents))

    @classmethod
    def traced(cls, function: Callable[[Tree], Tree], cotangents: Tree) -> Self:
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(cotangents)
        return cls([*closed.consts], jaxprs.without_constants(closed), jax.tree.structure(shapes))

    def __call__(self, cotangents: Tree) -> Tree:
        return self.structure.unflatten(jaxprs.run(self.jaxpr, (self.residuals, cotangents)))

    def crosses(self, axes: Axes) -> bool:
        """Whether it has a collective over any of `axes`."""
        equations = jaxprs.equations(self.jaxpr) if axes else ()
        return any(collectives.communicates(equation, axes) for equation in equations)

    @property
    def is_zero(self) -> bool:
        """Whether no gradient depends on a cotangent."""
        found = jaxprs.propagate(self.jaxpr, self._from_cotangents, lambda _, x: jaxprs.union(x))
        return not any(found)

    @property
    def _from_cotangents(self) -> list[Labels]:
        count = len(self.jaxpr.invars) - len(self.residuals)
        return self.labelled([frozenset(["cotangent"])] * count)

    def labelled(self, cotangents: Sequence[Labels]) -> list[Labels]:
        """Labels for all arguments of `jaxpr`."""
        return [*(frozenset() for _ in self.residuals), *cotangents]
