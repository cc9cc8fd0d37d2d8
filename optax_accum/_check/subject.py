"""The loss that is checked, with all that it is called with but the batch."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp

from optax_accum._batching.buckets import Buckets
from optax_accum._batching.plan import Microbatch, Usage, count_rows
from optax_accum._check.apart import apart
from optax_accum._jaxpr.traced import Traced
from optax_accum._step.loss import Loss, usage_of
from optax_accum._step.model import Arguments
from optax_accum._step.options import Options
from optax_accum._step.results import Output, checked_results
from optax_accum._step.whole_batch import LossFn, WholeBatch
from optax_accum._transforms.gradients import cast_floats
from optax_accum._util import boxes
from optax_accum._util.parameters import FloatPartition
from optax_accum._util.trees import Tree

# What JAX, a library or an assertion raises at a shape that it does not take.
REFUSALS = TypeError, ValueError, IndexError, AssertionError, NotImplementedError, ZeroDivisionError


@dataclasses.dataclass(frozen=True, eq=False)
class Subject:
    """`arguments` has no batch.

    If the user's loss is for `packed` rows, `function` gives it one sequence in each, and
    fills the rows up to the `least_width`.
    """

    function: LossFn
    options: Options
    arguments: Arguments
    packed: LossFn | None = None
    least_width: int = 0
    takes_prefix_ids: bool = False

    @classmethod
    def of(cls, loss_fn: LossFn, options: Options, arguments: Arguments, wrt: Any) -> Self:
        params, _, args, key, model_state, *_ = arguments
        loss_fn = _without_aux(loss_fn, options.has_aux, model_state is not None)
        if not boxes.is_nnx(params, "Module"):
            if wrt is not None:
                raise TypeError("wrt= is for an NNX module. Pass frozen weights after the batch.")
            return cls(loss_fn, options, arguments)
        from optax_accum._step import modules

        parts = modules.ModuleParts(params, modules.nnx.Param if wrt is None else wrt)
        function = modules.functional(loss_fn, parts, options.has_aux, key is not None)
        return cls(function, options, parts.arguments(None, args, key, model_state))

    def with_options(self, **changed: Any) -> Self:
        return dataclasses.replace(self, options=dataclasses.replace(self.options, **changed))

    def for_packing(self, buckets: Buckets, batch: Tree) -> "Subject":
        """Returns the subject at the batch's own width, or at a listed one if it takes no other."""

        def at(width: int) -> "Subject":
            function = apart(self.function, buckets, width)
            return dataclasses.replace(
                self,
                function=function,
                packed=self.function,
                least_width=width,
                takes_prefix_ids=buckets.prefix,
            )

        return at(0) if at(0).trace_if_taken(batch) else at(buckets.widths[-1])

    def usage(self, batch: Tree, buckets: Buckets) -> Usage:
        """Returns what the step's plan learns of the loss."""
        options, usages = (
            dataclasses.replace(self.options, buckets=dataclasses.replace(buckets, check=False)),
            [],
        )

        def trace(floats: Tree, rows: Tree) -> None:
            cast = cast_floats(floats, options.compute_dtype, options.keep_float32)
            loss = Loss(
                self.packed or self.function, options, self.arguments._replace(batch=rows), cast
            )
            usages.append(usage_of(loss.model))

        jax.eval_shape(trace, FloatPartition.split(self.arguments.params).floats, batch)
        return usages[0]

    @property
    def is_whole_batch(self) -> bool:
        return isinstance(self.function, WholeBatch)

    def trace(self, rows: Tree) -> Traced:
        """The forward pass, from `(params, rows)` to dicts of the losses and of their weights.

        A loss of one mean has the name "". Nothing is run, so `rows` may be abstract. A fault of
        the backward pass raises too.
        """
        parts, options = FloatPartition.split(self.arguments.params), self.options

        def forward(floats: Tree, rows: Tree) -> Tree:
            cast = cast_floats(floats, options.compute_dtype, options.keep_float32)
            model = Loss(self.function, options, self.arguments._replace(batch=rows), cast).model
            microbatch = Microbatch(rows, jnp.int32(0), count_rows(rows))
            out = model.only(lambda out: Output(out.value, None, terms=out.terms), microbatch, {})
            if out.terms is None:
                return {"": out.value}, {"": out.weight}
            return out.value, {name: term.weight for name, term in out.terms.items()}

        return Traced.from_function(forward, parts.floats, rows)

    def trace_if_taken(self, rows: Tree) -> Traced | None:
        """For a loss that is known to run on the whole batch, `None` if it refuses this shape."""
        try:
            return self.trace(rows)
        except REFUSALS:
            return None


def with_rows(batch: Tree, count: int) -> Tree:
    """The type of a batch with that many rows."""

    def resized(x: Any) -> jax.ShapeDtypeStruct:
        kind = jax.typeof(x)
        sharding = kind.sharding if kind.sharding.mesh.explicit_axes else None
        return jax.ShapeDtypeStruct((count, *x.shape[1:]), kind.dtype, sharding=sharding)

    return jax.tree.map(resized, batch)


def _without_aux(loss_fn: LossFn, has_aux: bool, stateful: bool) -> LossFn:
    """With no values in `aux`, which has no part in the gradient, and would need its reductions."""
    whole = loss_fn if isinstance(loss_fn, WholeBatch) else None

    def microbatch(*args: Any, **keywords: Any) -> Tree:
        out = (whole.encode if whole else loss_fn)(*args, **keywords)
        out = checked_results(out, loss_fn, has_aux, stateful)
        return (*out[:2], (), *out[3:]) if len(out) > 2 + stateful else out

    return dataclasses.replace(whole, encode=microbatch) if whole else microbatch
