"""Errors for a loss that cannot work with the step, from its signature or from its trace."""

import dataclasses
import functools
import inspect
from collections.abc import Mapping
from typing import Any

from optax_accum._step.options import Options
from optax_accum._step.whole_batch import LossFn, WholeBatch
from optax_accum._util import checks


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


def fitted(loss_fn: LossFn, options: Options) -> LossFn:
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
    given = ["segment_ids", "positions", *["prefix_ids"] * shares] * options.packs
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    if not takes_any and not parameters.keys() >= set(given):
        name = "loss_fn" if function is loss_fn else "encode"
        raise TypeError(
            "With pack=True, several rows share one, and the model has to keep them apart. Define "
            f"it as {name}(params, microbatch, *args, {', '.join(given)})."
        )
    needed = {
        x.name for x in parameters.values() if x.kind is x.KEYWORD_ONLY and x.default is x.empty
    }
    if not options.packs and needed & {"segment_ids", "positions"}:
        raise TypeError("This loss is for packed rows. Pass buckets=Buckets(..., pack=True).")
    if shares or not options.packs or "prefix_ids" not in needed:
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
