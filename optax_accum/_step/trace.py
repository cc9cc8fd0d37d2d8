"""One trace of the loss, for one shape of microbatch, and what can be read from it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from optax_accum._core import checks, collectives, devices, draws, jaxprs, replica, trees
from optax_accum._core.backward import Backward
from optax_accum._core.devices import Axes
from optax_accum._core.jaxprs import Labels
from optax_accum._core.trees import Tree
from optax_accum._step.options import Options
from optax_accum._step.results import Output

# A value has the names of the `Inputs` that it depends on as its labels, and may have these.
COSTLY = "costly"  # It comes from a layer of a model, or from the host.
_TIED = "tied"
_COSTLY = ("dot_general", "conv_general_dilated", "pallas_call", "ffi_call", "pure_callback")


class Inputs(NamedTuple):
    """All that differs between two calls of the loss in one step."""

    params: Tree
    rows: Tree
    key: jax.Array | None
    model_state: Tree


class Results(NamedTuple):
    """`backward` is `None` in evaluation."""

    output: Output
    backward: Backward | None


@dataclasses.dataclass(frozen=True, eq=False)
class Trace:
    """The loss on one shape of microbatch.

    Both passes are traced together, so a custom derivative that closes over the microbatch works as
    it does under `jax.grad`.

    Attributes:
        closed: The forward pass.
        types: Its results, as shapes and dtypes.
        given: The structure of its inputs.
    """

    closed: Any
    types: Results
    given: Any

    def run(self, inputs: Inputs) -> Results:
        out, backward = trees.with_leaves(self.types, jaxprs.run(self.closed, inputs))
        return Results(jax.tree.map(jnp.asarray, out), backward)

    def run_for(self, pick: Callable[[Output], Tree], inputs: Inputs) -> Tree:
        """Runs only what is needed for the part of the output that `pick` returns."""
        wanted = pick(self._numbers)
        found = jaxprs.call(self.closed, jax.tree.leaves(inputs), jax.tree.leaves(wanted))
        return trees.with_leaves(wanted, map(jnp.asarray, found))

    def without_draws(self) -> Self:
        """With the same random number everywhere, so that a row draws alike wherever it lies."""
        return dataclasses.replace(self, closed=draws.fixed(self.closed))

    def sources(self, pick: Callable[[Output], Tree]) -> Labels:
        """The labels of all that this part of the output comes from."""
        return jaxprs.union([self._labels[n] for n in jax.tree.leaves(pick(self._numbers))])

    def is_tied_to_device(self, axes: Axes) -> bool:
        """Whether a row might give another result on another of the devices along `axes`.

        It might if the loss asks where it runs, sends values of its rows to other devices, or has
        an argument that is not known to be the same on all of them.
        """

        def follow(equation: Any, operands: list[Labels]) -> Labels:
            labels, asks = jaxprs.union(operands), equation.primitive.name == "axis_index"
            sends = "rows" in labels and collectives.communicates(equation, axes)
            return labels | {_TIED} if asks or sends else labels

        constants = [
            frozenset([_TIED] * (checks.is_traced(x) and devices.may_differ(x, axes)))
            for x in self.closed.consts
        ]
        return _TIED in jaxprs.union(jaxprs.propagate(self.closed, self._inputs, follow, constants))

    @property
    def shared_draws(self) -> list[Any]:
        """The sizes of the random arrays that every microbatch draws alike, and of any loops."""
        drawn, loops = {}, {}

        def follow(equation: Any, operands: list[Labels]) -> Labels:
            name, labels = equation.primitive.name, jaxprs.union(operands)
            if name in ("random_bits", "random_gamma"):  # A loop's last visit has all its labels.
                drawn[id(equation)] = equation.outvars[0].aval.shape, labels
            if name == "scan":
                loops[id(equation)] = equation.params["length"]
            return labels

        jaxprs.propagate(self.closed, self._inputs, follow)
        shared = [shape for shape, labels in drawn.values() if labels <= {"params"}]
        return shared and [*shared, *loops.values()]

    @functools.cached_property
    def origins(self) -> Output:
        """For each leaf of the output, what it is a copy of."""
        return trees.with_leaves(self.types, jaxprs.origins(self.closed)).output

    @property
    def changed(self) -> set[int]:
        """The numbers of the leaves of the model's state that do not come back as they went in."""
        given = self.given.unflatten(self.closed.jaxpr.invars).model_state
        found = self.origins.model_state
        return {i for i, x in given.items() if found[i] != (x, tuple(range(x.aval.ndim)))}

    @functools.cached_property
    def _numbers(self) -> Output:
        return trees.with_leaves(self.types, range(len(self.closed.jaxpr.outvars))).output

    @property
    def _inputs(self) -> list[Labels]:
        parts = zip(Inputs._fields, self.given.children())
        return [frozenset([name]) for name, part in parts for _ in range(part.num_leaves)]

    @functools.cached_property
    def _labels(self) -> list[Labels]:
        return jaxprs.propagate(self.closed, self._inputs, _follow)


def _follow(equation: Any, operands: list[Labels]) -> Labels:
    name, labels = equation.primitive.name, jaxprs.union(operands)
    return labels | {COSTLY} if name in _COSTLY else labels


def traced(
    function: Callable[[Tree, Tree], Tree], inputs: Tree, fixed: Tree, options: Options
) -> tuple[Any, Tree]:
    """The user's `function(inputs, fixed)` as a function of `inputs`, and its results' types."""
    if options.spread:
        return replica.trace(function, inputs, fixed, options.spread.mesh, options.axes)
    return jax.make_jaxpr(lambda x: function(x, fixed), return_shape=True)(inputs)
