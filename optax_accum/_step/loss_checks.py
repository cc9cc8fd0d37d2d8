"""Errors for a loss that cannot work with the step, from its signature or from its trace."""

import dataclasses
import functools
import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from optax_accum._batching.plan import tagged_leaves
from optax_accum._devices import array_types
from optax_accum._step.options import Options
from optax_accum._step.results import Output
from optax_accum._step.trace import Inputs, Trace
from optax_accum._step.whole_batch import LossFn, WholeBatch
from optax_accum._transforms.gradients import NO_GRADIENT
from optax_accum._util import checks
from optax_accum._util.trees import Tree


def check_keywords(loss_fn: LossFn, extra_args: Mapping[str, object]) -> None:
    """Raises `TypeError` for keywords that would go to the optimizer but are for the loss."""
    if not extra_args:
        return
    functions = [loss_fn.encode, loss_fn.loss] if isinstance(loss_fn, WholeBatch) else [loss_fn]
    parameters = [p for fn in functions for p in inspect.signature(fn).parameters.values()]
    for name in extra_args:
        if name in ("weight", "value", "flush", *(p.name for p in parameters)):
            raise TypeError(
                f"`step` does not take {name}=. It passes only key= and model_state= to loss_fn, "
                "which returns the loss and the weight. Pass anything else after the batch."
            )
    checks.check_spelling(extra_args, ("key", "model_state"))
    if any(p.kind is p.VAR_KEYWORD for p in parameters):
        raise TypeError(
            f"{', '.join(extra_args)} would go to the optimizer, and not to the **keywords of "
            "loss_fn. If it is meant for the loss, pass it by position, after the batch. If not, "
            "name the keywords that loss_fn takes."
        )


def adapt_loss(loss_fn: LossFn, options: Options) -> LossFn:
    """Returns `loss_fn` ready for these `options`, or raises if it lacks the keywords of packing.

    A loss that requires `prefix_ids` is given zeros for them if no prefix is shared.
    """
    shares = options.shares
    if shares and not (isinstance(loss_fn, WholeBatch) or options.has_only_values):
        raise TypeError(
            "prefix=True needs whole_batch, since a loss on packed rows would count a shared "
            "position once. Split it into `encode`, which returns a value for each position, and a "
            "`loss` of those values in the padded batch, and pass whole_batch(encode, loss)."
        )
    function = loss_fn.encode if isinstance(loss_fn, WholeBatch) else loss_fn
    try:
        parameters = inspect.signature(function).parameters
    except (TypeError, ValueError):  # Some compiled functions have none.
        return loss_fn
    passed_keywords = ["segment_ids", "positions"] if options.packs else []
    if shares:
        passed_keywords.append("prefix_ids")
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    if not takes_any and not parameters.keys() >= set(passed_keywords):
        name = "loss_fn" if function is loss_fn else "encode"
        raise TypeError(
            "With pack=True, several rows share one, and the model has to keep them apart. Define "
            f"it as {name}(params, microbatch, *args, {', '.join(passed_keywords)})."
        )
    required_keywords = {
        x.name for x in parameters.values() if x.kind is x.KEYWORD_ONLY and x.default is x.empty
    }
    if not options.packs and required_keywords & {"segment_ids", "positions"}:
        raise TypeError("This loss is for packed rows. Pass buckets=Buckets(..., pack=True).")
    if shares or not options.packs or "prefix_ids" not in required_keywords:
        return loss_fn
    return with_prefix_ids(loss_fn)


def with_prefix_ids(loss_fn: LossFn) -> LossFn:
    """Returns a loss for shared prefixes as one for plain packing, in which no row has a prefix."""
    function = loss_fn.encode if isinstance(loss_fn, WholeBatch) else loss_fn

    @functools.wraps(function)
    def without_prefixes(*args: Any, **keywords: Any) -> Any:
        return function(*args, **keywords, prefix_ids=0 * keywords["segment_ids"])

    if isinstance(loss_fn, WholeBatch):
        return dataclasses.replace(loss_fn, encode=without_prefixes)
    return without_prefixes


def check_weights(trace: Trace, packs: bool) -> None:
    """Raises `ValueError` for a weight that cannot count packed rows, or is the loss.

    It warns of any other loss that does not depend on the parameters.
    """

    def weight(name: str, out: Output) -> jax.Array:
        return out.terms[name].weight if out.terms else out.weight

    for name in (trace.types.output.terms or [""]) if packs else ():
        if "rows" not in trace.sources(functools.partial(weight, name)):
            raise ValueError(
                f"With pack=True, weight{f'[{name!r}]' if name else ''} cannot be a constant or "
                "len(microbatch), since a packed row holds any number of rows. Use whole_batch, "
                "whose loss sees the padded batch and needs no weight. Only a mean over tokens can "
                "stay as it is, with their number as its weight."
            )
    if trace.types.backward and trace.types.backward.is_zero:
        if "params" in trace.sources(lambda out: out.exact_weight):
            raise ValueError(f"{NO_GRADIENT} The weight does depend on them.")
        warnings.warn(NO_GRADIENT, stacklevel=4)


def check_rows_stay_apart(
    inputs: Inputs, trace_of: Callable[[Inputs], Trace], has_one_microbatch: bool
) -> None:
    """Raises `ValueError` if splitting the batch would mix up values of its rows.

    That is so if a value for each row is averaged over microbatches, or if every microbatch would
    draw the same random numbers for its rows.

    Args:
        inputs: Those of one microbatch.
        trace_of: Traces the loss for given inputs. It is also tried on twice the rows.
        has_one_microbatch: Whether the batch is not split at all, so that no sample can repeat.
    """

    def reduced_with_length(trace: Trace, row_count: int) -> set[str]:
        reduced = [x for x in tagged_leaves(trace.types.output) if x.kind != "concat"]
        return {x.name for x in reduced if x.value.shape[:1] == (row_count,)}

    trace = trace_of(inputs)
    row_count = len(jax.tree.leaves(inputs.rows)[0])
    per_row_names = reduced_with_length(trace, row_count)
    samples = [] if has_one_microbatch else trace.repeated_samples
    if not (per_row_names or samples):
        return
    rows = jax.tree.map(lambda x: jnp.concatenate([x, x]), inputs.rows)
    try:  # A size may be a coincidence, so see whether it follows the rows.
        doubled = trace_of(inputs._replace(rows=rows))
    except (TypeError, ValueError):  # A loss may take one size only.
        doubled = None
    if samples and (doubled is None or samples != doubled.repeated_samples):
        raise ValueError(
            "The loss draws random numbers for its rows from a key that every microbatch "
            "shares, so they would all get the same ones. Pass it to the step as key=, and "
            "take key= in the loss. Turn dropout off in a module that is only read, with "
            "model.eval() or nnx.view."
        )
    if doubled is None:
        return
    for name in sorted(per_row_names & reduced_with_length(doubled, 2 * row_count)):
        option = "aux_reduction" if name.startswith("aux") else "reduction"
        raise ValueError(
            f"{name} has one entry for each row, so its reduction mixes unrelated rows. Pass "
            f"{option}='concat' to keep each row's value, or reduce it over the rows yourself."
        )


def check_axes(value: Tree, params: Tree) -> None:
    """Raises `ValueError` if the loss `value` varies along a device axis that `params` do not.

    Nothing would sum the gradient over that axis.
    """

    def varying(tree: Tree) -> set[object]:
        return {axis for x in jax.tree.leaves(tree) for axis in array_types.varying_axes(x)}

    if unsummed := varying(value) - varying(params):
        raise ValueError(
            f"The loss differs along {tuple(unsummed)}. Pass that as axis_name to `accumulate`."
        )
