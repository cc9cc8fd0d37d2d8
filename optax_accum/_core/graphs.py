"""A traced function as a graph, which can be read backwards from a result, through any call."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from optax_accum._core import jaxprs
from optax_accum._core.jaxprs import Labels, Rule

_INLINED = ("jit", "closed_call", "remat2", "custom_jvp_call")
# These change at most the type or the place of a value.
_COPIES = (
    *("broadcast_in_dim", "convert_element_type", "copy", "name", "pvary", "reshape", "reshard"),
    *("sharding_constraint", "squeeze", "stop_gradient"),
)


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """The result number `index` of an `equation`. Or that argument, or else a constant `value`.

    A conditional's result is one of its `branches`.
    """

    aval: Any
    labels: Labels = frozenset()
    equation: Any = None
    operands: tuple["Node", ...] = ()
    index: int | None = None
    value: Any = None
    branches: tuple["Node", ...] = ()

    @property
    def name(self) -> str:
        return self.equation.primitive.name if self.equation else ""

    @property
    def source(self) -> "Node":
        """What it is a copy of. A cast that rounds to whole numbers is no copy."""
        if self.name not in _COPIES:
            return self
        before, after = (
            jnp.issubdtype(x.aval.dtype, jnp.floating) for x in (*self.operands[:1], self)
        )
        rounds = (before and not after) or self.aval.dtype == bool != self.operands[0].aval.dtype
        return self if rounds else self.operands[0].source

    @property
    def number(self) -> float | None:
        """If it is a copy of one that is written into the trace."""
        value = self.source.value
        is_number = isinstance(value, int | float | np.generic | np.ndarray) and not np.shape(value)
        return float(np.real(value)) if is_number else None

    def ancestors(self) -> Iterator["Node"]:
        """Itself, and all that it is computed from."""
        waiting, seen = [self], {self}
        while waiting:
            yield (node := waiting.pop())
            waiting += [x for x in dict.fromkeys(node.operands) if x not in seen]
            seen.update(node.operands)


def of(closed: Any, inputs: Sequence[Labels], rule: Rule) -> list[Node]:
    """A node for each result. The labels are as in `jaxprs.propagate`."""

    def follow(function: Any, arguments: Sequence[Node]) -> list[Node]:
        jaxpr = getattr(function, "jaxpr", function)
        constants = zip(jaxpr.constvars, getattr(function, "consts", ()))
        nodes = {x: Node(x.aval, value=value) for x, value in constants}
        nodes.update(zip(jaxpr.invars, arguments))

        def read(atoms: Sequence[Any]) -> list[Node]:
            return [Node(x.aval, value=x.val) if jaxprs.is_literal(x) else nodes[x] for x in atoms]

        for equation in jaxpr.eqns:
            operands = read(equation.invars)
            name, inner = equation.primitive.name, jaxprs.inner_functions(equation)
            if name in _INLINED:
                results = follow(inner[0], operands)
            else:
                labels = jaxprs.propagate_through(equation, [x.labels for x in operands], rule)
                each = [follow(x, operands[1:]) for x in inner] if name == "cond" else []
                results = [
                    Node(
                        x.aval,
                        own,
                        equation,
                        tuple(operands),
                        index,
                        None,
                        tuple(y[index] for y in each),
                    )
                    for index, (x, own) in enumerate(zip(equation.outvars, labels))
                ]
            nodes.update(zip(equation.outvars, results))
        return read(jaxpr.outvars)

    pairs = enumerate(zip(closed.jaxpr.invars, inputs))
    return follow(closed, [Node(x.aval, labels, index=index) for index, (x, labels) in pairs])


def evaluate(nodes: Sequence[Node], arguments: Sequence[Any]) -> list[Any]:
    """Their values, for which nothing else is run."""

    @functools.cache
    def value(node: Node) -> Any:
        if node.index is None:
            return node.value
        if node.equation is None:
            return arguments[node.index]
        return jaxprs.bind(node.equation, [*map(value, node.operands)])[node.index]

    return [*map(value, nodes)]


def are_equal(first: Node, second: Node) -> bool:
    """Whether the two are computed in the same way, but for casts of whole numbers."""

    def uncast(node: Node) -> Node:
        is_exact = node.name == "convert_element_type" and node.operands[0].aval.dtype.kind in "biu"
        return uncast(node.operands[0]) if is_exact and node.aval.dtype.itemsize >= 4 else node

    @functools.cache
    def equal(a: Node, b: Node) -> bool:
        a, b = uncast(a), uncast(b)
        if a is b or (
            a.number is not None and a.number == b.number and a.aval.shape == b.aval.shape
        ):
            return True
        if not a.name or (a.name, a.index, len(a.operands)) != (b.name, b.index, len(b.operands)):
            return False
        return a.equation.params == b.equation.params and all(map(equal, a.operands, b.operands))

    return equal(first, second)
