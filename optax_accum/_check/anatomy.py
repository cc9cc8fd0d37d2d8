"""Reading from a trace how a loss combines its rows. That names a fault which the numbers found.

The loss is traced on a number of rows with a prime factor that no other size has, so an axis of
rows is known by its size. Each value is then described as a sum of `Piece`s.
"""

import dataclasses
import enum
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util

from optax_accum._check.subject import Subject, Trace, with_rows
from optax_accum._core import jaxprs
from optax_accum._core.jaxprs import Labels
from optax_accum._core.trees import Tree

_PRIMES = (11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47)
_SUMS = ("reduce_sum", "dot_general", "scatter-add", "scatter_add")
_PRODUCTS = ("mul", "div", "dot_general")
_COPIES = (
    *("broadcast_in_dim", "convert_element_type", "copy", "name", "reduce_sum", "reshape"),
    *("reshard", "sharding_constraint", "squeeze", "stop_gradient", "transpose"),
)
_LINEAR = (*_COPIES, "add", "add_any", "concatenate", "neg", "select_n", "slice", "stack", "sub")
_GUARDS = ("clamp", "max", "min")  # As in `maximum(count, 1)`.
_ALONG = ("cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum", "rev", "sort")


class Kind(enum.Enum):
    FIXED = "from the parameters alone"
    ROWS = "a value for each row"
    POOLED = "added up over the rows"
    MIXED = "one row's part depends on the others"


class Piece(NamedTuple):
    """One summand of a value.

    Attributes:
        kind: What it has to do with the rows.
        learned: Whether it has a gradient.
        recipe: Without one, the leaves and operations that it is made of. Equal recipes are taken
            for equal counts, and an empty one counts rows.
        degree: It grows as this power of the number of rows: 1 for a sum, and 0 for a mean.
        counts: The recipes of the counts that it is multiplied or divided by.
        where: If it is `MIXED`, how and where in the user's code that happens.
    """

    kind: Kind
    learned: bool = False
    recipe: Labels = frozenset()
    degree: int = 0
    counts: Labels = frozenset()
    where: str = ""


_ROW_COUNT = Piece(Kind.POOLED, degree=1, counts=frozenset([frozenset()]))


@dataclasses.dataclass
class Anatomy:
    """Each term's pieces that have a gradient, and its weight's. One mean is the term "".

    Attributes:
        divisions: For each count that something is divided by, where that first happens.
        literals: The numbers that are written into the trace on few rows.
        callers: For the `id` of each equation, itself and the calls around it.
        eps: The coarsest precision in which values of several rows are combined.
    """

    prime: int
    rows: int
    losses: dict[str, list[Piece]] = dataclasses.field(default_factory=dict)
    weights: dict[str, list[Piece]] = dataclasses.field(default_factory=dict)
    divisions: dict[Any, str] = dataclasses.field(default_factory=dict)
    literals: list[float] = dataclasses.field(default_factory=list)
    callers: dict[int, tuple[Any, ...]] = dataclasses.field(default_factory=dict)
    eps: float = float(np.finfo(np.float32).eps)

    @classmethod
    def of(cls, subject: Subject, batch: Tree, height: int, small: Trace) -> "Anatomy":
        """`small` is the trace on `height` rows."""
        sizes = {n for x in jaxprs.equations(small.closed.jaxpr) for n in _numbers(x)}
        self = cls(
            prime := min(_PRIMES, key=lambda p: sum(n % p == 0 for n in sizes)), prime * height
        )
        atoms = (x for equation in jaxprs.equations(small.closed.jaxpr) for x in equation.invars)
        self.literals = sorted({number for x in atoms for number in _number(x)})
        if (trace := subject.trace_if_taken(with_rows(batch, self.rows))) is None:
            terms = small.results.unflatten(small.closed.out_avals)[0]
            self.losses = self.weights = {name: [] for name in terms}
            return self
        self.callers = dict(_callers(trace.closed.jaxpr))
        leaves = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(batch)]
        pieces = [Piece(Kind.FIXED, True)] * trace.parameters
        pieces += [Piece(Kind.ROWS, recipe=frozenset([f"`batch{path}`"])) for path in leaves]
        results = jaxprs.propagate(trace.closed, [frozenset([x]) for x in pieces], self._follow)
        losses, weights = trace.results.unflatten(results)
        for name, loss in losses.items():
            found: Any = jaxprs.union(jax.tree.leaves(loss))
            self.losses[name] = [x for x in found if x.learned or x.kind is Kind.MIXED]
            self.weights[name] = list(weights[name])
        return self

    def _follow(self, equation: Any, operands: list[Any]) -> Labels:
        name, result = (
            equation.primitive.name,
            equation.outvars[0].aval if equation.outvars else None,
        )
        if name == "scan" or result is None:
            return jaxprs.union(operands)
        if name in ("mul", "div") or not self._row_axes(result):
            operands = [own or self._literal(x) for x, own in zip(equation.invars, operands)]
        pieces: Any = jaxprs.union(operands)
        if mixed := [x for x in pieces if x.kind is Kind.MIXED]:
            return frozenset([min(mixed, key=lambda x: x.where)])
        has_rows = any(x.kind is Kind.ROWS for x in pieces)
        pools = not self._row_axes(result) and any(self._row_axes(x.aval) for x in equation.invars)
        is_float = jnp.issubdtype(result.dtype, jnp.inexact)
        if result.dtype == bool and (pools or not has_rows):
            return frozenset()  # A question such as `count > 0`.
        if how := has_rows and self._mixes(equation, pools):
            return self._mixed(equation, how)

        found = (
            self._multiply(equation, *operands) if name in _PRODUCTS else _join(equation, operands)
        )
        if found is None:
            return self._mixed(equation, "a statistic of all rows is used")
        if name == "stop_gradient" or not is_float:
            found = [_detached(x) for x in found if x.kind is not Kind.FIXED]
        if pools and name in _SUMS:
            found = [*map(_pooled, found)] or [_ROW_COUNT]
        if is_float and any(x.kind is Kind.POOLED for x in found):
            self.eps = max(self.eps, float(jnp.finfo(result.dtype).eps))
        return frozenset(found)

    def _mixes(self, equation: Any, pools: bool) -> str:
        name, params, result = equation.primitive.name, equation.params, equation.outvars[0].aval
        sizes = [result.shape[axis] for axis in self._row_axes(result)]
        if math.prod(sizes) % self.prime**2 == 0:
            return "each row meets every other (as shapes (n, 1) and (n,) also do, by mistake)"
        if any(size % self.rows for size in sizes) or (pools and name == "slice"):
            return "rows are grouped or picked by their place in the batch"
        along = np.ravel(
            [params.get(x, ()) for x in ("axis", "dimension", "dimensions") if x in params]
            if name in _ALONG
            else []
        )
        if set(along) & set(self._row_axes(equation.invars[0].aval)) or (
            pools and name not in _SUMS
        ):
            return f"`{name}` runs across the rows"
        return ""

    def _multiply(self, equation: Any, left: Any, right: Any) -> list[Piece] | None:
        """`None` if rows are mixed."""
        divides, found = equation.primitive.name == "div", []
        is_vector = [x.aval.size > 1 for x in equation.invars]
        for a, b in itertools.product(*(x or [Piece(Kind.FIXED)] for x in (left, right))):
            pooled = [x.kind is Kind.POOLED for x in (a, b)]
            statistic = [x and (y.learned or z) for x, y, z in zip(pooled, (a, b), is_vector)]
            counts = [a.counts ^ b.counts]
            if divides and pooled[1] and not b.learned:
                self.divisions = dict.fromkeys(b.counts, self._where(equation)) | self.divisions
                if statistic[1] and a.kind is not Kind.ROWS:  # A count for each task or class.
                    counts, statistic = [*counts, counts[0] | {"each"}], [False, False]
            takes_rows = Kind.ROWS in (a.kind, b.kind)
            if all(statistic) or (divides and statistic[1]) or (any(statistic) and takes_rows):
                return None
            carriers = [x for x in (a, b) if x.learned] or [a, b]
            kinds = [x.kind for x in carriers] + [Kind.ROWS] * takes_rows
            kind = next(x for x in (Kind.ROWS, Kind.POOLED, Kind.FIXED) if x in kinds)
            degree = int(np.clip(a.degree + (-b.degree if divides else b.degree), -2, 2))
            learned = a.learned or b.learned
            recipe = frozenset() if learned or not takes_rows else a.recipe | b.recipe
            found += [Piece(kind, learned, recipe, degree, x) for x in counts]
        return [x for x in found if x != Piece(Kind.FIXED)]

    def _mixed(self, equation: Any, how: str) -> Labels:
        return frozenset([Piece(Kind.MIXED, where=f"{how}, at {self._where(equation)}")])

    def _where(self, equation: Any) -> str:
        """The innermost line that is not in an installed library."""
        calls = (source_info_util.summarize(x.source_info, 50) for x in self.callers[id(equation)])
        frames = [frame for call in calls for frame in call.splitlines()]
        own = [x for x in frames if "-packages" not in x and "optax_accum/_" not in x]
        return (own or frames or ["an unknown line"])[-1]

    def _row_axes(self, kind: Any) -> list[int]:
        shape = getattr(kind, "shape", ())
        return [axis for axis, size in enumerate(shape) if size and size % self.prime == 0]

    def _literal(self, atom: Any) -> Labels:
        """A number such as `len(batch)` counts rows. It was another in the small trace."""
        for degree, number in itertools.product((1, -1), _number(atom)):
            is_new = number not in self.literals
            if is_new and np.isclose(self.literals, number / self.prime**degree, 1e-2, 0).any():
                return frozenset([_ROW_COUNT._replace(degree=degree)])
        return frozenset()


def _join(equation: Any, operands: list[Any]) -> list[Piece] | None:
    """For any operation but a product. `None` if rows are mixed."""
    name = equation.primitive.name
    pieces: list[Any] = [*jaxprs.union(operands)]
    rows, pooled = ([x for x in pieces if x.kind is kind] for kind in (Kind.ROWS, Kind.POOLED))
    keeps_form = name in _LINEAR or (name in _GUARDS and not any(x.learned for x in pieces))
    if (rows and pooled) or (not keeps_form and any(x.degree or x.counts for x in pieces)):
        return None
    if not rows:
        return None if pooled and not keeps_form else pieces
    learned = any(x.learned for x in pieces)
    steps = (
        []
        if name in _COPIES
        else [
            (
                name,
                *(n for x in equation.invars for n in _whole_number(x)),
                equation.params.get("start_indices"),
            )
        ]
    )
    recipe = frozenset() if learned else jaxprs.union([x.recipe for x in rows]).union(steps)
    forms = {(x.degree, x.counts) for x in rows if x.learned} or {
        (x.degree, x.counts) for x in rows
    }
    return [Piece(Kind.ROWS, learned, recipe, *form) for form in forms]


def _pooled(x: Piece) -> Piece:
    counts = x.counts if x.learned else x.counts ^ {x.recipe}
    return Piece(Kind.POOLED, x.learned, degree=min(x.degree + 1, 2), counts=counts)


def _detached(x: Piece) -> Piece:
    if x.learned and x.kind is Kind.ROWS:
        return x._replace(learned=False, recipe=frozenset(["the model's output"]))
    return x


def _callers(jaxpr: Any, around: tuple[Any, ...] = ()) -> Iterator[tuple[int, tuple[Any, ...]]]:
    for equation in jaxpr.eqns:
        yield id(equation), (*around, equation)
        for inner in jaxprs.inner_functions(equation):
            yield from _callers(inner, (*around, equation))


def _number(atom: Any) -> list[float]:
    is_number = jaxprs.is_literal(atom) and not np.shape(atom.val) and np.isreal(atom.val)
    return [float(atom.val)] if is_number and 0 < abs(float(atom.val)) < 2**31 else []


def _whole_number(atom: Any) -> list[int]:
    return [int(x) for x in _number(atom) if x.is_integer()]


def _numbers(equation: Any) -> list[int]:
    sizes = [n for x in equation.outvars for n in getattr(x.aval, "shape", ()) if n]
    return sizes + [n for x in equation.invars for n in _whole_number(x)]
