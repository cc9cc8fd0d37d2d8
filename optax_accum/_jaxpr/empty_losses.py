"""One backward pass for several losses, of which some may be empty.

An empty mean is 0 / 0, and its gradient is NaN even under a cotangent of 0. Once that has been
added to another term's gradient, or sent to another device, no mask can take it out. But a backward
pass is linear: a value that comes from empty losses alone should be zero. So we run the pass as JAX
has traced it, and mask each such value just before it meets another:

    from_a + from_b   becomes   where(a_is_empty, 0, from_a) + where(b_is_empty, 0, from_b)

**Preserved:** every equation, with its parameters and context, and every value while no loss is
empty. A call, a conditional or a scan gets a new body only if two losses meet inside it.

**On an unknown JAX** it masks the operands of a call that it cannot enter. If two losses meet in
there, the gradient is NaN, and the update is skipped as `NONFINITE`. It is never wrong.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from optax_accum._devices.array_types import Axes
from optax_accum._jaxpr import communication, control_flow, primitives, walk
from optax_accum._jaxpr.backward import Backward
from optax_accum._jaxpr.control_flow import Scan
from optax_accum._jaxpr.dataflow import NOTHING, Analysis, Dataflow, Dependencies, union
from optax_accum._jaxpr.walk import Function
from optax_accum._util import trees
from optax_accum._util.trees import Tree

# A value depends on the numbers of its losses, and on this if it holds a part of another device's.
_REMOTE = "remote"
# What a value meets when it is written to a mutable array, which any loss may write to.
_ANY_LOSS = frozenset(["any loss"])


def backward_without(
    empty: Tree,
    backward: Backward,
    cotangents: Tree,
    axes: Axes = (),
    only_nans: bool = False,
) -> Tree:
    """Returns `backward(cotangents)` with nothing from the losses that are `empty`.

    Args:
        empty: A boolean scalar for each leaf of `cotangents`.
        backward: The pass.
        cotangents: Its argument.
        axes: The devices that the pass crosses. Without any, the caller must itself drop the
            gradient, or its NaNs, if every loss is empty.
        only_nans: Whether the flags are only suspicions, so that finite values must be kept.
    """
    masking = _Masking([jnp.asarray(x) for x in jax.tree.leaves(empty)], axes, only_nans)
    losses = [frozenset([number]) for number in range(len(masking.empty))]
    inputs = [NOTHING] * len(backward.residuals) + losses
    left_to_caller = NOTHING if axes else union(losses)
    outputs = [left_to_caller] * len(backward.function.outvars)
    results = masking.run(backward.function, backward.arguments(cotangents), inputs, outputs)
    return backward.structure.unflatten(results)


@dataclasses.dataclass(frozen=True)
class _Masking:
    """Evaluates a backward pass, and zeroes each value of empty losses before it joins others.

    Attributes:
        empty: For each loss, a boolean scalar that says whether it is empty.
        axes: The devices that the pass crosses.
        only_nans: Whether to zero only the NaNs of such a value.
    """

    empty: list[jax.Array]
    axes: Axes
    only_nans: bool

    def run(
        self,
        function: Function,
        arguments: Sequence[Any],
        inputs: Sequence[Dependencies],
        outputs: Sequence[Dependencies],
    ) -> list[Any]:
        """Evaluates `function` on `arguments` with those masks, and returns its results.

        Args:
            function: The backward pass, or a function inside it.
            arguments: Its arguments.
            inputs: For each argument, the losses that it comes from.
            outputs: For each result, the losses that it will be added to. A result that comes from
                fewer is masked before it is returned.
        """
        analysis = Dataflow(self._rule).analyze(function, inputs)
        results = walk.interpret(function, arguments, functools.partial(self._step, analysis))
        return [*map(self._mask, results, analysis.results, outputs)]

    def _rule(self, equation: JaxprEqn, operands: list[Dependencies]) -> Dependencies:
        """The dataflow rule: an equation's results depend on all the losses that its operands do.

        If it is a collective over `axes`, they are also marked `_REMOTE`, as coming from another
        device.
        """
        losses = union(operands)
        is_sent = losses and self.axes and communication.communicates(equation, self.axes)
        return losses | {_REMOTE} if is_sent else losses

    def _mask(self, x: Any, losses: Dependencies, meets: Dependencies) -> Any:
        """Returns `x`, which comes from `losses`, ready to join a value that comes from `meets`."""
        if not _needs_mask(losses, meets) or not trees.is_inexact(x):
            return x
        flags = [flag for number, flag in enumerate(self.empty) if number in losses]
        is_empty = jnp.stack(flags).all()
        drop = is_empty & jnp.isnan(x) if self.only_nans else is_empty
        return jnp.where(drop, jnp.full_like(x, -0.0), x)

    def _step(self, analysis: Analysis, equation: JaxprEqn, operands: list[Any]) -> list[Any]:
        """Evaluates one equation, after zeroing operands of empty losses that meet others here.

        It goes inside a scan or a call, so that the zeroing happens where the values really meet.
        """
        inputs, outputs = analysis.read(equation.invars), analysis.read(equation.outvars)
        meets = self._rule(equation, inputs)
        if any(map(walk.is_ref, equation.invars)):
            meets |= _ANY_LOSS
        if not any(_needs_mask(losses, meets) for losses in inputs):
            return walk.bind(equation, operands)

        if primitives.SCAN.matches(equation):
            return self._scan(Scan.from_equation(equation), operands, analysis)
        if control_flow.can_rebuild_call(equation):

            def run_body(body: Function, arguments: list[Any], empty: list[Any]) -> list[Any]:
                inner = dataclasses.replace(self, empty=empty)
                return inner.run(body, arguments, analysis.body_inputs(equation), outputs)

            return control_flow.rebuild_call(equation, operands, run_body, self.empty)
        with walk.context_of(equation):
            masked = [self._mask(x, losses, meets) for x, losses in zip(operands, inputs)]
        return walk.bind(equation, masked)

    def _scan(self, scan: Scan, operands: list[Any], analysis: Analysis) -> list[Any]:
        """Evaluates a scan with the zeroing done inside its body, and on its first carry."""
        equation = scan.equation
        inputs, outputs = analysis.body_inputs(equation), analysis.read(equation.outvars)

        def run_body(arguments: list[Any], _: None) -> tuple[list[Any], None]:
            return self.run(scan.body, arguments, inputs, outputs), None

        with walk.context_of(equation):  # Only the first carry meets anything new here.
            operands = [*map(self._mask, operands, analysis.read(equation.invars), inputs)]
        return scan.rebuild(operands, run_body)[0]


def _needs_mask(losses: Dependencies, meets: Dependencies) -> bool:
    """Whether a value of these `losses` must be zeroed before it `meets` values of others.

    `meets` is the union of all operands' losses, so it includes `losses`. A value that has come
    from another device was zeroed there.
    """
    return bool(losses) and losses != meets and _REMOTE not in losses
