"""The user's function as the check of trimming and packing runs it, on a sample of the rows.

The check compares the values that a function returns for each position. A loss has none, so then it
compares a gradient: that of a few parameters close to the loss, for which little of the backward
pass has to run. Random numbers are held constant, so that a row draws alike wherever it lies.
"""

import functools
import math

import jax
import jax.numpy as jnp

from optax_accum._batching import comparison
from optax_accum._batching.comparison import Sample
from optax_accum._batching.plan import Microbatch, PackedRows, Tagged, is_per_row, tagged_leaves
from optax_accum._batching.verify import Model
from optax_accum._jaxpr import random_samples
from optax_accum._jaxpr.traced import Traced
from optax_accum._step import results
from optax_accum._step.model import Arguments, Form, TracedModel
from optax_accum._step.results import Output
from optax_accum._step.trace import IS_ROW, Inputs, trace_model
from optax_accum._util import arithmetic, parameters, randomness, trees
from optax_accum._util.trees import Tree

# So many parameters are differentiated. One would not do: half of LoRA's begin without a gradient.
_PARAMETERS = 4
# A larger one is left out if there are others, since a head's gradient costs as much as its logits.
_MOST_ENTRIES = 2**22
# A mean loss below this may be the difference of larger numbers, and have their rounding.
_SMALL_LOSS = 0.1


def for_the_check(model: TracedModel) -> Model:
    """Returns what `verify.py` needs of the model: how to run a sample, and to weigh rows."""
    trace, is_loss = model.traces[0], model.form in (Form.MEAN, Form.TERMS)
    has_totals = is_loss or bool(_float_sums(model.types))
    needs_gradient = has_totals and trace.types.backward is not None
    parameter_indices = _cheapest_parameters(model) if needs_gradient else []
    value_names = [
        x.name
        for x in filter(is_per_row, tagged_leaves((model.types.value, model.types.aux)))
        if jnp.issubdtype(x.value.dtype, jnp.inexact)
        or (not is_loss and _needs_no_model(model, x.name))
    ]
    traces: dict[object, Traced] = {}

    def sample(microbatch: Microbatch) -> Sample:
        inputs = model.inputs(microbatch, {})
        types = tuple(map(jax.typeof, jax.tree.leaves(inputs)))
        if types not in traces:
            run = functools.partial(_sample, model, parameter_indices, value_names)
            traced = trace_model(run, inputs, model.fixed_arguments, model.options, IS_ROW)
            traces[types] = random_samples.with_constant_samples(traced)
        return jax.tree.map(jnp.asarray, traces[types].call_for(lambda x: x, inputs))

    sources = trace.sources(lambda out: out.exact_weight)
    # A constant weight of `encode` is only for the metrics, and shows nothing.
    can_weigh = sources <= {"params", "rows"} and (is_loss or "rows" in sources)
    return Model(
        sample=sample,
        weigh=model.weigh if can_weigh else None,
        weight_reads=trace.reads(lambda results: results.output.exact_weight),
        has_totals=has_totals,
        tolerance=comparison.tolerance_for(trace.traced),
    )


def _sample(
    model: TracedModel,
    parameter_indices: list[int],
    value_names: list[str],
    inputs: Inputs,
    fixed: Arguments,
) -> Sample:
    """Runs the model on a sample of the rows, and returns what the check compares.

    `parameter_indices` are those of the leaves to differentiate, and `value_names` those of the
    per-row results to return.
    """
    leaves = jax.tree.leaves(inputs.params)

    def forward(chosen: dict[int, jax.Array]) -> tuple[jax.Array, tuple[Sample, jax.Array]]:
        params = trees.unflatten_like(inputs.params, (dict(enumerate(leaves)) | chosen).values())
        out = model.forward(inputs._replace(params=params), fixed)
        totals, sizes = _totals(model, out, _is_empty(out, inputs))
        floats = [
            trees.widen(x.value) if trees.is_inexact(x.value) else x.value.astype(jnp.float32)
            for x in tagged_leaves((out.value, out.aux))
            if x.name in value_names
        ]
        # With equal factors, the gradients of shares that add up to 1 would cancel.
        mixed = [(x.real * _factors(x.real)).sum().astype(jnp.float32) for x in totals]
        sample = Sample(floats, totals, sizes, jnp.zeros(0))
        return sum(mixed, jnp.float32(0)), (sample, _is_empty(out, inputs))

    if not parameter_indices:
        _, (sample, _) = forward({})
        return sample
    gradient, (sample, is_empty) = jax.grad(forward, has_aux=True)(
        {i: leaves[i] for i in parameter_indices}
    )
    sketches = [randomness.sketch(x.real, seed) for seed, x in trees.widen(gradient).items()]
    flat = jnp.concatenate([_replicated(x).ravel().astype(jnp.float32) for x in sketches])
    # A mean of nothing has a gradient of NaN, which the step would leave out.
    return sample._replace(gradient=jnp.where(jnp.isnan(flat) & is_empty, 0, flat))


def _totals(
    model: TracedModel, out: Output, is_empty: jax.Array
) -> tuple[list[jax.Array], list[jax.Array]]:
    """Returns the results that add up over rows, and the magnitudes that their rounding follows.

    For a loss, they are each term's mean times its weight. For a `whole_batch`, they are the summed
    features, in which a NaN counts as 0 if the microbatch `is_empty`, which is to say without
    weight.
    """
    if model.form not in (Form.MEAN, Form.TERMS):
        sums = [jnp.where(jnp.isnan(x.value) & is_empty, 0, x.value) for x in _float_sums(out)]
        return sums, [abs(x) / comparison.FOR_TOTALS for x in sums]
    terms = out.terms or {"": results.as_term(out.value, out.weight, model.options.reduction)}
    weights = [jax.lax.stop_gradient(term.weight) for term in terms.values()]
    totals = [trees.zeros_unless(w > 0, term.loss * w) for w, term in zip(weights, terms.values())]
    return totals, [abs(total) + _SMALL_LOSS * weight for total, weight in zip(totals, weights)]


def _is_empty(out: Output, inputs: Inputs) -> jax.Array:
    """Whether a microbatch has the weight 0, or has no weight and is packed padding."""
    if out.weight is not None:
        return out.weight == 0
    if isinstance(inputs.rows, PackedRows):
        return ~inputs.rows.segment_ids.any()
    return jnp.array(False)


def _replicated(x: jax.Array) -> jax.Array:
    """Returns `x` without its Explicit sharding, so that it can be flattened."""
    sharding = jax.typeof(x).sharding
    return jax.sharding.reshard(x, sharding.update(spec=jax.P())) if any(sharding.spec) else x


def _factors(x: jax.Array) -> jax.Array:
    """Returns the numbers 1, 2, 3, 1, 2, 3 and so on, in the shape of `x`."""
    return 1 + jnp.arange(x.size, dtype=x.dtype).reshape(x.shape) % 3


def _float_sums(out: Output) -> list[Tagged]:
    """Returns the floating-point features of `out` whose reduction is "sum"."""
    sums = [x for x in tagged_leaves(out.value) if x.kind == "sum"]
    return [x for x in sums if jnp.issubdtype(x.value.dtype, jnp.inexact)]


def _needs_no_model(model: TracedModel, name: str) -> bool:
    """Whether the result called `name` depends on the rows alone.

    An integer from the model, such as the likeliest token, may change through rounding.
    """

    def pick(out: Output) -> Tree:
        return [x for x in tagged_leaves((out.value, out.aux)) if x.name == name]

    return model.traces[0].sources(pick) <= {"rows"}


def _cheapest_parameters(model: TracedModel) -> list[int]:
    """Returns the indices of a few parameters close to the loss, whose gradients cost the least."""
    backward = model.traces[0].types.backward
    assert backward
    numbered = trees.unflatten_like(model.floats, range(len(jax.tree.leaves(model.floats))))
    costs = dict(zip(jax.tree.leaves(parameters.trained(numbered)), backward.costs()))
    sizes = [math.prod(jnp.shape(x)) for x in jax.tree.leaves(model.floats)]
    # What stands for the gradient of FP8 state is a maximum, which does not add up over rows.
    paths = jax.tree.leaves_with_path(parameters.trained(numbered))
    trained = [number for path, number in paths if not arithmetic.is_overwritten(path)]
    reached = [number for number in trained if costs[number] is not None and sizes[number]]
    closest = sorted(reached, key=lambda number: (costs[number], sizes[number]))[:_PARAMETERS]
    return [number for number in closest if sizes[number] <= _MOST_ENTRIES] or closest[:1]
