"""One trace of the loss, for one shape of microbatch, and what can be read from it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optax_accum._batching.plan import PackedRows
from optax_accum._devices.array_types import Axes
from optax_accum._jaxpr import communication, copies, loop_counts, random_samples, replica
from optax_accum._jaxpr.backward import Backward
from optax_accum._jaxpr.traced import Traced
from optax_accum._step.options import Options
from optax_accum._step.results import Output
from optax_accum._util import trees
from optax_accum._util.trees import Tree


class Inputs(NamedTuple):
    """All that differs between two calls of the loss in one step."""

    params: Tree
    rows: Tree
    key: Tree
    model_state: Tree


IS_ROW = Inputs(params=False, rows=True, key=False, model_state=False)


class Results(NamedTuple):
    """The output of the user's function, and its backward pass, which is `None` in evaluation."""

    output: Output
    backward: Backward | None


@dataclasses.dataclass(frozen=True, eq=False)
class Trace:
    """The loss on one shape of microbatch.

    Both passes are traced together, so a custom derivative that closes over the microbatch works as
    it does under `jax.grad`.
    """

    traced: Traced

    @property
    def types(self) -> Results:
        """Its results, as shapes and dtypes."""
        return self.traced.result_types

    def run(self, inputs: Inputs) -> Results:
        """Runs the traced function forward on `inputs`. Returns its output and backward pass."""
        out, backward = self.traced(inputs)
        return Results(jax.tree.map(jnp.asarray, out), backward)

    def run_for(self, pick: Callable[[Output], Tree], inputs: Inputs) -> Tree:
        """Runs only what is needed for the part of the output that `pick` returns."""
        values = self.traced.call_for(lambda results: pick(results.output), inputs)
        return jax.tree.map(jnp.asarray, values)

    def sources(self, pick: Callable[[Output], Tree]) -> frozenset[str | int]:
        """Returns what the part `pick(output)` of the output depends on.

        That may be "params", "rows", "key", `COSTLY`, and indices of leaves of the model's state.
        """
        names = frozenset().union(*jax.tree.leaves(pick(self._dependencies.output)))
        return frozenset("rows" if isinstance(x, _BatchLeaf) else x for x in names)

    def reads(self, pick: Callable[[Results], Tree] = lambda results: results) -> list[bool]:
        """Returns for each leaf of the batch whether the part `pick(results)` depends on it."""
        names = frozenset().union(*jax.tree.leaves(pick(self._dependencies)))
        return [leaf in names for leaf in jax.tree.leaves(self._batch_leaves)]

    def is_tied_to_device(self, axes: Axes) -> bool:
        """Whether a row might give another result on another of the devices along `axes`."""
        return communication.depends_on_device(self.traced, axes, IS_ROW)

    @property
    def repeated_samples(self) -> list[Any]:
        """The shapes of the random samples that would be equal in every microbatch.

        It also has the lengths of any loops around them, so that a caller can see whether they
        follow the number of rows.
        """
        varies = Inputs(params=False, rows=True, key=True, model_state=True)
        return random_samples.repeated_samples(self.traced, varies)

    @property
    def changed(self) -> set[int]:
        """The numbers of the leaves of the model's state that do not come back as they went in."""
        inputs, out = self._origins
        return {i for i, x in inputs.model_state.items() if out.model_state[i] != x}

    @property
    def assigned(self) -> set[int]:
        """The numbers of the trained parameters to which the loss assigns another value."""
        inputs, out = self._origins
        params = jax.tree.leaves(inputs.params)
        return {i for i, x in out.assigned.items() if params[i] != x}

    @functools.cached_property
    def _origins(self) -> tuple[Inputs, Output]:
        """The inputs and the output, with a `copies.Origin` in place of each leaf.

        A leaf of the output has the same origin as an input only if it is a mere copy of that.
        """
        return copies.argument_origins(self.traced)[0], copies.result_origins(self.traced).output

    @functools.cached_property
    def _dependencies(self) -> Results:
        """The results, with the set of what each leaf depends on in place of that leaf."""
        inputs, rows = self.traced.argument_types[0], self._batch_leaves
        if isinstance(inputs.rows, PackedRows):
            rows = jax.tree.map(lambda _: "rows", inputs.rows)._replace(rows=rows)
        numbers = {i: i for i in inputs.model_state}
        return self.traced.dependencies(Inputs("params", rows, "key", numbers), costly=True)

    @property
    def _batch_leaves(self) -> Tree:
        """The batch, with a `_BatchLeaf` in place of each array."""
        rows = self.traced.argument_types[0].rows
        batch = rows.rows if isinstance(rows, PackedRows) else rows
        return trees.unflatten_like(batch, map(_BatchLeaf, range(len(jax.tree.leaves(batch)))))


@dataclasses.dataclass(frozen=True)
class _BatchLeaf:
    """The dependency on one array of the batch."""

    number: int


def trace_model(
    function: Callable[[Tree, Tree], Tree],
    inputs: Tree,
    fixed: Tree,
    options: Options,
    is_row: Tree = False,
) -> Traced:
    """Traces `function(inputs, fixed)`, which runs the user's code, as a function of `inputs`.

    `is_row` is a prefix tree of `inputs` that is true for the arrays of the batch.
    """
    if options.data_split:
        mesh, axes = options.data_split.mesh, options.axes
        traced = replica.trace(function, inputs, fixed, mesh=mesh, axes=axes, is_row=is_row)
    else:
        traced = Traced.from_function(lambda inputs: function(inputs, fixed), inputs)
    return loop_counts.agree(traced, options.axes) if options.axes else traced


_MICROBATCH = frozenset(["rows", "key"])


def state_behind_assignments(trace: Trace, changed_frozen: frozenset[int]) -> set[int]:
    """Returns the indices of the leaves of the model's state that advance only once a step.

    Layers such as `nnx.SpectralNorm` assign to their own parameters. On the whole batch, such a
    layer is called once and so assigns once. To give the same result, every microbatch has to start
    from the parameter as it was before the step. The same holds for the state that the new value is
    computed from, such as the vector of a power iteration.

    Args:
        trace: The loss.
        changed_frozen: The leaves of the state that are frozen parameters to which it assigns. One
            whose value depends on the microbatch goes on to the next, as other state does.

    Raises:
        ValueError: If the value of a trained parameter depends on the microbatch.
    """
    trained = trace.assigned
    sources = trace.sources(lambda out: [out.assigned[i] for i in trained]) if trained else set()
    sources = _with_their_sources(trace, frozenset(sources))
    if sources & _MICROBATCH:
        raise ValueError(
            "The loss assigns to an nnx.Param that is trained, and the value depends on the rows "
            "or on random numbers, so each microbatch would give another. Keep that value in "
            "another kind of variable, which optax_accum.nnx.make_step carries on."
        )
    for leaf in changed_frozen:
        of_leaf = _with_their_sources(trace, frozenset([leaf]))
        sources |= frozenset() if of_leaf & _MICROBATCH else of_leaf
    return {x for x in sources if isinstance(x, int)}


def _with_their_sources(trace: Trace, sources: frozenset[str | int]) -> frozenset[str | int]:
    """Returns `sources`, with all that the state's leaves among them depend on in turn."""
    if not (leaves := [x for x in sources if isinstance(x, int)]):
        return sources
    more = sources | trace.sources(lambda out: [out.model_state[i] for i in leaves])
    return sources if more == sources else _with_their_sources(trace, more)
