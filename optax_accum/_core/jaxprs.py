"""Walking, labelling and running traced functions. No other module evaluates one."""

import contextlib
import functools
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
from jax.extend import core, source_info_util
from jax.sharding import AbstractMesh, use_abstract_mesh

from optax_accum._core.trees import Tree

Labels: TypeAlias = frozenset[Hashable]
# The labels of an equation's results, from those of its operands.
Rule: TypeAlias = Callable[[core.JaxprEqn, list[Labels]], Labels]

# These run one inner function, once, on their own operands.
_CALLS = ("jit", "closed_call", "remat2", "custom_jvp_call", "custom_vjp_call", "shard_map")
_COPIES = ("copy", "name", "optimization_barrier", "pvary", "sharding_constraint", "transpose")


class Scan(NamedTuple):
    """Where a scan's operands and results lie. JAX's releases differ in how they record it."""

    constants: slice
    carry: slice
    sliced: slice
    carried: int

    @classmethod
    def of(cls, equation: core.JaxprEqn) -> "Scan":
        (body,) = inner_functions(equation)

        def unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
            return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner))

        end = unstacked(equation.invars, body.invars)
        carried = unstacked(equation.outvars, body.outvars)
        return cls(slice(end - carried), slice(end - carried, end), slice(end, None), carried)


def inner_functions(equation: core.JaxprEqn) -> list[Any]:
    return list(core.jaxprs_in_params(equation.params))


def equations(jaxpr: Any) -> Iterator[core.JaxprEqn]:
    """Every equation, however nested."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in inner_functions(equation):
            yield from equations(inner)


def map_equations(
    change: Callable[[Any], Any], function: Any, skips: Callable[[Any], bool] = lambda _: False
) -> Any:
    """`function` with `change` applied to every equation, but inside those that it `skips`."""
    inside = functools.partial(map_equations, change, skips=skips)
    if not isinstance(function, core.Jaxpr):
        jaxpr = inside(function.jaxpr)
        return function if jaxpr is function.jaxpr else function.replace(jaxpr=jaxpr)
    eqns = [x if skips(x) else change(with_inner(x, inside)) for x in function.eqns]
    return function if all(map(operator.is_, eqns, function.eqns)) else function.replace(eqns=eqns)


def union(labels: Sequence[Labels]) -> Labels:
    return frozenset().union(*labels)


def propagate(
    jaxpr: Any, inputs: Sequence[Labels], rule: Rule, constants: Sequence[Labels] = ()
) -> list[Labels]:
    """The labels of a function's results, from those of its arguments and constants.

    It follows calls, branches and loops, and asks `rule` about every other equation.
    """
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    known = dict(zip(jaxpr.constvars, constants)) | dict(zip(jaxpr.invars, inputs))

    def read(atoms: Sequence[Any]) -> list[Labels]:
        return [frozenset() if is_literal(x) else known.get(x, frozenset()) for x in atoms]

    for equation in jaxpr.eqns:
        known.update(
            zip(equation.outvars, propagate_through(equation, read(equation.invars), rule))
        )
    return read(jaxpr.outvars)


def sources(function: Callable[..., Any], **arguments: Any) -> Any:
    """For each leaf of the function's result, the names of the arguments that it depends on."""
    closed, types = jax.make_jaxpr(function, return_shape=True)(*arguments.values())
    inputs = [frozenset([name]) for name, x in arguments.items() for _ in jax.tree.leaves(x)]
    found = propagate(closed, inputs, lambda _, operands: union(operands))
    return jax.tree.unflatten(jax.tree.structure(types), found)


def propagate_through(equation: core.JaxprEqn, operands: list[Labels], rule: Rule) -> list[Labels]:
    name, inner = equation.primitive.name, inner_functions(equation)
    follow = functools.partial(propagate, rule=rule)
    if name in _CALLS and len(inner) == 1 and len(inner[0].invars) == len(operands):
        return follow(inner[0], operands)
    if name == "cond":
        results = zip(*(follow(branch, operands[1:]) for branch in inner))
        return [union([operands[0], *labels]) for labels in results]
    if name == "scan":
        where = Scan.of(equation)
        # What is read a slice at a time mixes positions, which `rule` may care about.
        sliced = [rule(equation, [x]) for x in operands[where.sliced]]
        return _until_stable(
            lambda carry: follow(inner[0], operands[where.constants] + carry + sliced),
            operands[where.carry],
        )
    if name == "while":
        params = equation.params
        body, carry = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

        def trip(labels: list[Labels]) -> list[Labels]:
            (going,) = follow(params["cond_jaxpr"], operands[:body] + labels)
            return [x | going for x in follow(params["body_jaxpr"], operands[body:carry] + labels)]

        return _until_stable(trip, operands[carry:])
    return [rule(equation, operands)] * len(equation.outvars)


def rewrite(
    function: Any, inputs: Sequence[Labels], change: Callable[[Any, dict[Any, Labels]], list[Any]]
) -> Any:
    """`function`, in which it and each inner one has the equations `change(jaxpr, labels)`.

    A variable has the labels of all the `inputs` that it depends on.
    """
    if not isinstance(function, core.Jaxpr):
        jaxpr = rewrite(function.jaxpr, inputs, change)
        return function if jaxpr is function.jaxpr else function.replace(jaxpr=jaxpr)
    known: dict[Any, Labels] = dict(zip(function.invars, inputs))
    eqns = []
    for equation in function.eqns:
        operands = [
            frozenset() if is_literal(x) else known.get(x, frozenset()) for x in equation.invars
        ]
        results = propagate_through(equation, operands, lambda _, labels: union(labels))
        known.update(zip(equation.outvars, results))
        if (inner := _inner_labels(equation, operands, results)) is not None:
            equation = with_inner(equation, functools.partial(rewrite, inputs=inner, change=change))
        eqns.append(equation)
    eqns = change(function.replace(eqns=eqns), known)
    # JAX's caches know a function by its identity.
    return function if all(map(operator.is_, eqns, function.eqns)) else function.replace(eqns=eqns)


def _inner_labels(equation: Any, operands: list[Labels], results: list[Labels]) -> Any:
    """Those of the arguments of a call's, a branch's or a scan's inner functions."""
    name = equation.primitive.name
    if name == "scan":
        where = Scan.of(equation)
        return operands[where.constants] + results[: where.carried] + operands[where.sliced]
    return operands[1:] if name == "cond" else operands if name in _CALLS else None


def with_inner(equation: Any, change: Callable[[Any], Any]) -> Any:
    """`equation`, with `change` applied to each of its inner functions."""

    def changed(param: Any) -> Any:
        if type(param) is tuple:
            new = tuple(map(changed, param))
            return param if all(map(operator.is_, new, param)) else new
        return change(param) if isinstance(param, core.Jaxpr | core.ClosedJaxpr) else param

    params = {name: changed(x) for name, x in equation.params.items()}
    same = all(map(operator.is_, params.values(), equation.params.values()))
    return equation if same else equation.replace(params=params)


def replaced(equation: Any, function: Callable[..., list[Any]]) -> Any:
    """An equation that calls `function` on the same operands. The results must keep their types."""

    def call(*operands: Any) -> list[Any]:
        return jax.jit(function)(*operands)

    with equation.ctx.manager:
        closed = jax.make_jaxpr(call)(*(x.aval for x in equation.invars))
    (new,) = closed.eqns
    return equation.replace(primitive=new.primitive, params=new.params)


def values_in(closed: Any, arguments: Sequence[Any], wanted: Any) -> Any:
    """Runs a function, and returns the values of a tree of its variables."""
    atoms, structure = jax.tree.flatten(wanted)
    found = evaluate(closed.jaxpr, bound(closed, arguments), closed.eqns, atoms)
    return jax.tree.unflatten(structure, found)


def origins(jaxpr: Any) -> list[tuple[Any, tuple[int, ...]]]:
    """For each result, the variable that it is a mere copy of, and the order of that one's axes."""
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    copies: dict[Any, tuple[Any, tuple[int, ...]]] = {}

    def origin(atom: Any, order: Sequence[int] | None = None) -> tuple[Any, tuple[int, ...]]:
        own = id(atom) if is_literal(atom) else atom, tuple(range(getattr(atom.aval, "ndim", 0)))
        source, axes = copies.get(own[0], own)
        return source, axes if order is None else tuple(axes[n] for n in order)

    for equation in jaxpr.eqns:
        name, inner = equation.primitive.name, inner_functions(equation)
        if name in _COPIES:
            for result, operand in zip(equation.outvars, equation.invars):
                copies[result] = origin(operand, equation.params.get("permutation"))
        elif name in ("jit", "closed_call", "remat2"):
            operands = dict(zip(inner[0].invars, equation.invars))
            for result, (source, order) in zip(equation.outvars, origins(inner[0])):
                if source in operands:
                    copies[result] = origin(operands[source], order)
        elif name == "scan":  # `nnx.scan` hands back each layer's variables, changed or not.
            where = Scan.of(equation)
            operands = dict(zip(inner[0].invars[where.sliced], equation.invars[where.sliced]))
            stacked = list(zip(equation.outvars, origins(inner[0])))[where.carried :]
            for result, (source, order) in stacked:
                if source in operands:
                    copies[result] = origin(operands[source], [0, *(n + 1 for n in order)])
    return [origin(atom) for atom in jaxpr.outvars]


def is_literal(atom: object) -> bool:
    return isinstance(atom, core.Literal)


def run(function: Any, arguments: Tree) -> list[Any]:
    """The flat results of a traced function."""
    jaxpr, constants = getattr(function, "jaxpr", function), getattr(function, "consts", [])
    return jax.core.eval_jaxpr(jaxpr, constants, *jax.tree.leaves(arguments))


def interpret(
    function: Any, arguments: Sequence[Any], step: Callable[[Any, list[Any]], list[Any]]
) -> list[Any]:
    """As `run`, with `step(equation, operands)` in the place of each equation."""
    jaxpr, values = getattr(function, "jaxpr", function), bound(function, arguments)

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [x.val if is_literal(x) else values[x] for x in atoms]

    for equation in jaxpr.eqns:
        values.update(zip(equation.outvars, step(equation, read(equation.invars))))
    return read(jaxpr.outvars)


def bind(equation: Any, operands: Sequence[Any], params: Any = None, mesh: Any = None) -> list[Any]:
    """Runs one equation, with other `params` or on another abstract `mesh` if given."""
    primitive, source = equation.primitive, equation.source_info
    names = source_info_util.current_name_stack() + source.name_stack
    params = primitive.get_bind_params(equation.params if params is None else params)
    with (
        source_info_util.user_context(source.traceback, name_stack=names),
        equation.ctx.manager,
        contextlib.nullcontext() if mesh is None else on_mesh(mesh),
    ):
        results = primitive.bind(*operands, **params)
    return list(results) if primitive.multiple_results else [results]


@contextlib.contextmanager
def on_mesh(mesh: AbstractMesh) -> Iterator[None]:
    """Traces on an abstract mesh of any size. JAX allows another size only after an empty one."""
    with use_abstract_mesh(AbstractMesh((), ())), use_abstract_mesh(mesh):
        yield


def evaluate(jaxpr: Any, values: dict[Any, Any], eqns: Sequence[Any], results: Any) -> list[Any]:
    """Runs `eqns` of `jaxpr` on the `values` of its variables, and returns the `results`."""
    atoms = [*(x for equation in eqns for x in equation.invars), *results]
    needed = list(dict.fromkeys(x for x in atoms if not is_literal(x) and x in values))
    effects = frozenset().union(*(equation.effects for equation in eqns))
    part = core.Jaxpr([], needed, list(results), list(eqns), effects, _unnamed(jaxpr))
    return run(part, [values[x] for x in needed])


def call(closed: Any, arguments: Sequence[Any], results: Sequence[int]) -> list[Any]:
    """Some results of a function. What they do not need is not run, and has no effects."""
    wanted = [closed.jaxpr.outvars[index] for index in results]
    return evaluate(
        closed.jaxpr, bound(closed, arguments), _leading_to(wanted, closed.eqns), wanted
    )


def _leading_to(
    results: Sequence[Any], eqns: Sequence[Any], keep_effects: bool = False
) -> list[Any]:
    live, found = {x for x in results if not is_literal(x)}, []
    for equation in reversed(eqns):
        if not live.isdisjoint(equation.outvars) or (keep_effects and equation.effects):
            live.update(x for x in equation.invars if not is_literal(x))
            found.append(equation)
    return found[::-1]


def without_constants(closed: Any) -> Any:
    """The same function, which takes its constants as its first arguments and holds no array."""
    jaxpr = closed.jaxpr
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    return core.Jaxpr([], inputs, jaxpr.outvars, jaxpr.eqns, jaxpr.effects, _unnamed(jaxpr))


def with_constants_first(closed: Any, early: Callable[[Any], bool]) -> tuple[Any, list[Any]]:
    """As `without_constants`, and the constants. An `early` equation on those alone is run now."""
    jaxpr = closed.jaxpr
    fixed, first, rest = set(jaxpr.constvars), [], []
    for equation in jaxpr.eqns:
        is_fixed = not equation.effects and all(
            is_literal(x) or x in fixed for x in equation.invars
        )
        if is_fixed:
            fixed.update(equation.outvars)
            first.append(equation)
        if not (is_fixed and early(equation)):
            rest.append(equation)
    known = [*jaxpr.constvars, *(x for eqn in first if early(eqn) for x in eqn.outvars)]
    values = evaluate(jaxpr, bound(closed, ()), _leading_to(known, first), known)
    inputs, rest = [*known, *jaxpr.invars], _leading_to(jaxpr.outvars, rest, keep_effects=True)
    return core.Jaxpr([], inputs, jaxpr.outvars, rest, jaxpr.effects, _unnamed(jaxpr)), values


def bound(closed: Any, arguments: Sequence[Any]) -> dict[Any, Any]:
    """The values of a function's constants and arguments."""
    jaxpr, constants = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
    return dict(zip(jaxpr.constvars, constants)) | dict(zip(jaxpr.invars, arguments))


def _unnamed(jaxpr: Any) -> Any:
    return jaxpr.debug_info._replace(arg_names=None, result_paths=None)


def _until_stable(
    trip: Callable[[list[Labels]], list[Labels]], carry: list[Labels]
) -> list[Labels]:
    while True:
        results = trip(carry)
        merged = [old | new for old, new in zip(carry, results)]
        if merged == carry:
            return carry + results[len(carry) :]
        carry = merged
