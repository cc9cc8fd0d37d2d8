"""The loss that is checked, with all that it is called with but the batch."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp

from optax_accum._check.apart import apart
from optax_accum._core import boxes
from optax_accum._core.partition import Partition
from optax_accum._core.trees import Tree
from optax_accum._gradients import cast_floats
from optax_accum._jaxpr.traced import Traced
from optax_accum._step.batching.buckets import Buckets
from optax_accum._step.batching.plan import Microbatch
from optax_accum._step.loss import Arguments, Loss
from optax_accum._step.options import Options
from optax_accum._step.results import Output, check_results
from optax_accum._step.whole_batch import LossFn, WholeBatch

# What JAX, a library or an assertion raises at a shape that it does not take.
REFUSALS = TypeError, ValueError, IndexError, AssertionError, NotImplementedError, ZeroDivisionError


@dataclasses.dataclass(frozen=True, eq=False)
class Subject:
    """`arguments` has no batch.

    If the user's loss is for `packed` rows, `function` gives it one sequence in each.
    """

    function: LossFn
    options: Options
    arguments: Arguments
    packed: LossFn | None = None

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

    def for_packing(self, buckets: Buckets) -> Self:
        function = apart(self.function, buckets)
        return dataclasses.replace(self, function=function, packed=self.function)

    @property
    def is_whole_batch(self) -> bool:
        return isinstance(self.function, WholeBatch)

    def trace(self, rows: Tree) -> Traced:
        """The forward pass, from `(params, rows)` to dicts of the losses and of their weights.

        A loss of one mean has the name "". Nothing is run, so `rows` may be abstract. A fault of
        the backward pass raises too.
        """
        parts, options = Partition.split(self.arguments.params), self.options

        def pick(out: Output) -> Tree:
            if out.terms is None:
                return {"": out.value}, {"": out.weight}
            return out.value, {name: term.weight for name, term in out.terms.items()}

        def forward(floats: Tree, rows: Tree) -> Tree:
            cast = cast_floats(floats, options.compute_dtype, options.keep_float32)
            loss = Loss(self.function, options, self.arguments._replace(batch=rows), cast)
            return loss.only(pick, Microbatch(rows, jnp.int32(0)), {})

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
    """With 0 for `aux`, which has no part in the gradient, and would need its reductions."""
    whole = loss_fn if isinstance(loss_fn, WholeBatch) else None

    def microbatch(*args: Any, **keywords: Any) -> Tree:
        out = (whole.encode if whole else loss_fn)(*args, **keywords)
        check_results(out, loss_fn, has_aux, stateful)
        return (*out[:2], 0.0, *out[3:]) if len(out) > 2 + stateful else out

    return dataclasses.replace(whole, encode=microbatch) if whole else microbatch
