"""The loss that is checked, with all that it is called with but the batch."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from optax_accum._check.apart import apart
from optax_accum._core import boxes, partition
from optax_accum._core.partition import Partition
from optax_accum._core.trees import Tree
from optax_accum._gradients import cast_parameters
from optax_accum._step.batching.buckets import Buckets
from optax_accum._step.batching.plan import Part
from optax_accum._step.loss import Given, Loss
from optax_accum._step.options import Options
from optax_accum._step.results import Output, check_results
from optax_accum._step.whole_batch import LossFn, WholeBatch


class Trace(NamedTuple):
    """The forward pass on one microbatch.

    Attributes:
        closed: Its equations. They take the parameters, and then the leaves of the microbatch.
        parameters: How many of their arguments are parameters.
        results: The structure of `(loss, weight)`. Both are dicts, with "" for a loss of one mean.
    """

    closed: Any
    parameters: int
    results: Any


@dataclasses.dataclass(frozen=True, eq=False)
class Subject:
    """`as_model(params)` is what `function` takes. `given` has no batch.

    If the user's loss is for `packed` rows, `function` gives it one sequence in each.
    """

    function: LossFn
    options: Options
    params: Tree
    given: Given
    as_model: Callable[[Tree], Tree] = lambda params: params
    packed: LossFn | None = None

    @classmethod
    def of(cls, loss_fn: LossFn, options: Options, params: Tree, given: Given, wrt: Any) -> Self:
        loss_fn = _without_aux(loss_fn, options.has_aux, given.model_state is not None)
        if not boxes.is_nnx(params, "Module"):
            if wrt is not None:
                raise TypeError("wrt= is for an NNX module. Pass frozen weights after the batch.")
            return cls(loss_fn, options, params, given)
        if given.model_state is not None:
            raise TypeError("An NNX module holds its own state. Leave model_state= out.")
        from optax_accum._step import modules

        parts = modules.Parts(params, modules.nnx.Param if wrt is None else wrt)
        function = modules.functional(loss_fn, parts, options.has_aux, given.key is not None)
        key = jax.random.key(0) if given.key is None else given.key
        given = Given(None, ((parts.streams, parts.others), *given.args), key, parts.others)
        return cls(function, options, boxes.unbox(parts.trained), given, parts.as_variables)

    def for_packing(self, buckets: Buckets) -> Self:
        function = apart(self.function, buckets)
        return dataclasses.replace(self, function=function, packed=self.function)

    @property
    def is_whole_batch(self) -> bool:
        return isinstance(self.function, WholeBatch)

    def trace(self, rows: Tree) -> Trace:
        """Nothing is compiled or run, so `rows` may be abstract."""
        parts, options = Partition.split(self.params), self.options

        def pick(out: Output) -> Tree:
            if out.terms is None:
                return {"": out.value}, {"": out.weight}
            return out.value, {name: term.weight for name, term in out.terms.items()}

        def forward(floats: Tree, rows: Tree) -> Tree:
            if options.compute_dtype is not None:
                floats = cast_parameters(floats, options.compute_dtype, options.keep_float32)
            model = self.as_model(partition.merge(self.params, floats))
            loss = Loss(self.function, options, self.given._replace(batch=rows), lambda _: model)
            return loss.only(pick, None, Part(rows, jnp.int32(0)), {})

        closed, results = jax.make_jaxpr(forward, return_shape=True)(parts.floats, rows)
        return Trace(closed, len(jax.tree.leaves(parts.floats)), jax.tree.structure(results))

    def trace_if_taken(self, rows: Tree) -> Trace | None:
        """For a loss that is known to run on the whole batch, `None` if it refuses this shape."""
        try:
            return self.trace(rows)
        except Exception:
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
