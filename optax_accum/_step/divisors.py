"""Reading from a trace what a loss is a mean over.

Where a loss is `sum / count + penalty`, the whole batch's is `sum(sums) / sum(counts) + penalty`,
whatever weight it reports. We know that form only if the count is a plain sum of values that each
row gives by itself, or the number of rows. For any other loss, the reported weight serves.
"""

import functools
import itertools
from typing import Any, NamedTuple

from optax_accum._core import graphs, jaxprs
from optax_accum._core.graphs import Node
from optax_accum._core.jaxprs import Labels

_DATA = frozenset(["rows", "key"])
_POOLED = "pooled"  # It may combine values of several rows.
_LINEAR = ("add", "add_any", "concatenate", "neg", "stack", "sub", "transpose")


class Divisor(NamedTuple):
    """The loss divides by `denominator`: its `total`, or a guard such as `max(total, 1)`."""

    denominator: Node
    total: Node

    @property
    def unit(self) -> list[float]:
        """The numbers that scale it. If they follow a microbatch's shape, totals do not add."""
        products = (x for x in self.total.ancestors() if x.name in ("mul", "div"))
        return sorted(y.number for x in products for y in x.operands if y.number is not None)

    def is_same_as(self, weight: Node) -> bool:
        is_plain = self.denominator is self.total or weight.aval.dtype.kind in "iu"
        return is_plain and graphs.are_equal(self.total, weight.source)


class _Part(NamedTuple):
    """A summand of a value.

    Attributes:
        is_summed: Whether it has been added up over the rows.
        divisor: The count of the data that it has been divided by.
        size: A number that it has been divided by, which may count the rows.
        is_opaque: Whether it comes from an operation that we do not follow.
    """

    is_summed: bool = False
    divisor: Divisor | None = None
    size: Node | None = None
    is_opaque: bool = False


def follow(equation: Any, operands: list[Labels]) -> Labels:
    """The rule for the graph that `read` takes. Its inputs have the names of `Inputs` as labels."""
    name, labels = equation.primitive.name, jaxprs.union(operands)
    combines = name.startswith(("reduce_", "argm", "psum", "pm", "all_")) or name == "dot_general"
    if not (combines and labels & _DATA) or name == "reduce_precision":
        return labels
    is_scalar, axes = not equation.outvars[0].aval.shape, equation.params.get("axes", [0])
    pools = is_scalar or (name != "dot_general" and any(x == 0 or isinstance(x, str) for x in axes))
    return labels | {_POOLED} if pools else labels


def read(loss: Node, rows: int | None) -> Divisor | None:
    """`rows` is their number, unless they are packed."""
    parts = _Reader(rows).parts(loss)
    if not parts or not all(x.is_summed for x in parts):
        return None
    if divisor := parts[0].divisor:
        same = (x.divisor and all(map(graphs.are_equal, x.divisor, divisor)) for x in parts)
        return divisor if all(same) else None
    if any(x.divisor or x.is_opaque or not x.size for x in parts):
        return None
    return Divisor(parts[0].size, parts[0].size)  # type: ignore[arg-type]


class _Reader:
    def __init__(self, rows: int | None) -> None:
        self.rows = rows
        self.parts = functools.cache(self._parts)

    def _parts(self, node: Node) -> list[_Part] | None:
        """Those that depend on the data. `None` if two of its factors are pooled."""
        node = node.source
        name, operands = node.name, node.operands
        if not node.labels & _DATA:
            return []
        if _POOLED not in node.labels:
            return [_Part()]
        if name in ("mul", "dot_general"):
            found = _product(*map(self.parts, operands))
        elif name == "div":
            found = _product(self.parts(operands[0]), self._reciprocal(operands[1]))
            found = found and [x._replace(size=x.size or self._size(x, operands[1])) for x in found]
        elif name == "integer_pow" and node.equation.params["y"] == -1:
            found = self._reciprocal(operands[0])
        elif name in (*_LINEAR, "cond", "reduce_sum", "select_n"):
            each = [self.parts(x) for x in node.branches or operands[name == "select_n" :]]
            found = None if None in each else [*dict.fromkeys(itertools.chain(*each))]  # type: ignore[arg-type]
        else:
            found = [_Part(is_summed=node.aval.size == 1, is_opaque=True)]
        adds_up = name in ("reduce_sum", "dot_general") and node.aval.size == 1
        return found and [x._replace(is_summed=x.is_summed or adds_up) for x in found]

    def _reciprocal(self, node: Node) -> list[_Part] | None:
        if _POOLED not in node.labels:
            return self.parts(node)
        divisor = _divisor(node.source)
        return divisor and [_Part(divisor=divisor)]

    def _size(self, part: _Part, node: Node) -> Node | None:
        number = node.number
        counts = part.is_summed and self.rows and number and number > 0 and number % self.rows == 0
        return node.source if counts else None


def _product(left: list[_Part] | None, right: list[_Part] | None) -> list[_Part] | None:
    if left is None or right is None:
        return None
    if not (left and right):
        return left or right
    pairs = [*itertools.product(left, right)]
    for a, b in (*pairs, *(pair[::-1] for pair in pairs)):
        if (a.divisor and b.divisor) or (a.is_summed and (b.is_summed or not b.divisor)):
            return None
    return [
        _Part(a.is_summed or b.is_summed, a.divisor or b.divisor, None, a.is_opaque or b.is_opaque)
        for a, b in pairs
    ]


def _divisor(node: Node) -> Divisor | None:
    values = node.operands[node.name == "select_n" :]
    varying = [x.source for x in values if x.labels & _DATA]
    if len(varying) == 1 and (node.name == "mul" or (node.name == "div" and not values[1].labels)):
        return _divisor(varying[0])  # A factor that all rows share.
    if len(varying) == 1 and node.name in ("max", "add", "select_n"):
        return Divisor(node, varying[0]) if _is_count(varying[0]) and _is_fixed(node) else None
    return Divisor(node, node) if _is_count(node) and _is_fixed(node) else None


def _is_count(node: Node) -> bool:
    """Whether it is a plain sum over the rows."""
    operands = [x.source for x in node.operands]
    if node.name == "reduce_sum":
        return _POOLED not in operands[0].labels or _is_count(operands[0])
    if node.name == "mul" and sum(bool(x.labels & _DATA) for x in operands) == 1:
        return any(map(_is_count, operands))
    return node.name == "add" and all(map(_is_count, operands))


def _is_fixed(node: Node) -> bool:
    """Whether it is one number that can be known before the model runs."""
    return node.aval.size == 1 and node.labels <= _DATA | {_POOLED}
