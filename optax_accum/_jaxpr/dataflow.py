"""Following what each value of a function depends on.

The caller gives each argument a set of *dependencies*, which may be any hashable things. A rule
says what an equation's results depend on. By default they inherit all from the operands:

    a: {"params"}   b: {"rows"}   c = a * b: {"params", "rows"}   d = sum(b): {"rows"}

Calls, conditionals and loops are followed exactly. In any other equation that has inner functions,
each value is taken to depend on all operands. A mutable array collects all that is written to it.
"""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeAlias

from jax.extend.core import JaxprEqn

from optax_accum._jaxpr import primitives, walk
from optax_accum._jaxpr.control_flow import Scan, split_while_operands
from optax_accum._jaxpr.walk import Function

Dependencies: TypeAlias = frozenset[Hashable]
# The dependencies of an equation's results, from those of its operands. A rule is asked about each
# equation without inner functions, maybe several times, and last with all that it depends on.
Rule: TypeAlias = Callable[[JaxprEqn, list[Dependencies]], Dependencies]
NOTHING: Dependencies = frozenset()


def union(sets: Iterable[Dependencies]) -> Dependencies:
    """Returns the union of the `sets`.

    Where one of them holds all others, it is returned itself, since a model may have thousands of
    leaves.
    """
    result = NOTHING
    for other in sets:
        if other is not result and not other <= result:
            result = other if result <= other else result | other
    return result


def inherit(equation: JaxprEqn, operands: list[Dependencies]) -> Dependencies:
    """The default rule: an equation's results depend on all that its `operands` depend on."""
    return union(operands)


@dataclasses.dataclass(frozen=True)
class Analysis:
    """The dependencies of the variables of one function, without those of its inner functions."""

    jaxpr: Any
    by_variable: dict[Any, Dependencies]

    def __getitem__(self, atom: Any) -> Dependencies:
        """Returns the dependencies of a variable. A literal has none."""
        return NOTHING if walk.is_literal(atom) else self.by_variable.get(atom, NOTHING)

    def read(self, atoms: Iterable[Any]) -> list[Dependencies]:
        """Returns the dependencies of each of these variables or literals."""
        return [self[atom] for atom in atoms]

    @property
    def results(self) -> list[Dependencies]:
        """The dependencies of each result of the function."""
        return self.read(self.jaxpr.outvars)

    @property
    def written(self) -> Dependencies:
        """The dependencies of the mutable arrays that the function got, once it has run."""
        return union(self.read(filter(walk.is_ref, self.jaxpr.invars)))

    def body_inputs(self, equation: JaxprEqn) -> list[Dependencies]:
        """Returns the dependencies of the body's arguments, for a call, cond or scan."""
        operands = self.read(equation.invars)
        if primitives.SCAN.matches(equation):
            scan = Scan.from_equation(equation)
            constants, _, sliced = scan.split_operands(operands)
            # After the analysis, the final carry depends on all that any iteration's does.
            carry, _ = scan.split_results(self.read(equation.outvars))
            return constants + carry + sliced
        return operands[1:] if primitives.COND.matches(equation) else operands


@dataclasses.dataclass(frozen=True)
class Dataflow:
    """A kind of analysis.

    Attributes:
        rule: The rule for one equation. It is also asked about a scan, for each sliced array.
        either: The dependencies of a conditional's result, from those that it has in each branch.
    """

    rule: Rule = inherit
    either: Callable[[Sequence[Dependencies]], Dependencies] = union

    def analyze(
        self,
        function: Function,
        arguments: Sequence[Dependencies],
        constants: Sequence[Dependencies] = (),
    ) -> Analysis:
        """Returns what each variable of `function` depends on, by this analysis's rule.

        `arguments` and `constants` have the dependencies of each of its arguments and constants.
        Those that are left out at the end depend on nothing.
        """
        jaxpr = walk.jaxpr_of(function)
        by_variable = dict(zip(jaxpr.constvars, constants)) | dict(zip(jaxpr.invars, arguments))
        analysis = Analysis(jaxpr, by_variable)
        for equation in jaxpr.eqns:
            refs = [x for x in equation.invars if walk.is_ref(x)]
            while True:  # A loop may read what it has written in an earlier iteration.
                results, written = self.follow(equation, analysis.read(equation.invars))
                if all(written <= analysis[x] for x in refs):
                    break
                by_variable.update({x: analysis[x] | written for x in refs})
            by_variable.update(zip(equation.outvars, results))
        return analysis

    def follow(
        self, equation: JaxprEqn, operands: list[Dependencies]
    ) -> tuple[list[Dependencies], Dependencies]:
        """Returns the dependencies of the equation's results, and of what it writes to refs."""
        bodies = walk.inner_functions(equation)
        if not bodies:
            result = self.rule(equation, operands)
            return [result] * len(equation.outvars), result
        if walk.is_call(equation):
            body = self.analyze(bodies[0], operands)
            return body.results, body.written
        if primitives.COND.matches(equation):
            branch_index, *arguments = operands
            branches = [self.analyze(body, arguments) for body in bodies]
            alternatives = zip(*(branch.results for branch in branches))
            results = [branch_index | self.either(choices) for choices in alternatives]
            return results, branch_index | union(branch.written for branch in branches)
        if primitives.SCAN.matches(equation):
            return self._follow_scan(Scan.from_equation(equation), operands)
        if primitives.WHILE.matches(equation):
            return self._follow_while(equation, operands)
        result = self._follow_unknown(equation, operands)
        return [result] * len(equation.outvars), result

    def _follow_scan(
        self, scan: Scan, operands: list[Dependencies]
    ) -> tuple[list[Dependencies], Dependencies]:
        """Returns the dependencies of a scan's results, and of what it writes to refs.

        The body is analyzed again until those of the carry stop growing.
        """
        constants, carry, sliced = scan.split_operands(operands)
        # Reading an array a slice at a time mixes its positions, which the rule may care about.
        sliced = [self.rule(scan.equation, [x]) for x in sliced]
        while True:
            body = self.analyze(scan.body, constants + carry + sliced)
            new_carry, outputs = scan.split_results(body.results)
            if all(new <= old for new, old in zip(new_carry, carry)):
                return carry + outputs, body.written
            carry = [*map(union, zip(carry, new_carry))]

    def _follow_while(
        self, equation: JaxprEqn, operands: list[Dependencies]
    ) -> tuple[list[Dependencies], Dependencies]:
        """Returns the dependencies of a while loop's results, and of what it writes.

        Both include those of its condition. The body is analyzed again until they stop growing.
        """
        params = equation.params
        cond_constants, body_constants, carry = split_while_operands(equation, operands)
        while True:
            (predicate,) = self.analyze(params["cond_jaxpr"], cond_constants + carry).results
            body = self.analyze(params["body_jaxpr"], body_constants + carry)
            new_carry = [union([x, predicate]) for x in body.results]
            if all(new <= old for new, old in zip(new_carry, carry)):
                return carry, body.written | predicate
            carry = [*map(union, zip(carry, new_carry))]

    def _follow_unknown(self, equation: JaxprEqn, operands: list[Dependencies]) -> Dependencies:
        """Returns one set of dependencies for all results of any other equation.

        It is the rule's, with whatever the rule adds inside the equation's inner functions.
        """
        result = self.rule(equation, operands)
        everything = union(operands)
        for body in walk.inner_functions(equation):
            inputs = [everything] * len(walk.jaxpr_of(body).invars)
            # Only what the rule adds in there, since the rule has spoken for the operands.
            result |= union(self.analyze(body, inputs).by_variable.values()) - everything
        return result
