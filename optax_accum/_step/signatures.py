"""Refusing keywords that would not reach the function that they are meant for."""

import inspect
from collections.abc import Mapping

from optax_accum._core import checks
from optax_accum._step.options import Options
from optax_accum._step.whole_batch import LossFn, WholeBatch


def check_keywords(loss_fn: LossFn, extra_args: Mapping[str, object]) -> None:
    """Refuses keywords that the optimizer would swallow, though they were meant for the loss."""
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


def check_takes_segments(loss_fn: LossFn, options: Options) -> None:
    function = loss_fn.encode if isinstance(loss_fn, WholeBatch) else loss_fn
    try:
        parameters = inspect.signature(function).parameters
    except (TypeError, ValueError):  # Some compiled functions have none.
        return
    named = [parameters[name] for name in ("segment_ids", "positions") if name in parameters]
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    if options.packs and len(named) < 2 and not takes_any:
        raise TypeError(
            "With pack=True, several rows share one, and the loss has to keep them apart. Define "
            "it as loss_fn(params, microbatch, *args, segment_ids, positions)."
        )
    if not options.packs and any(p.kind is p.KEYWORD_ONLY and p.default is p.empty for p in named):
        raise TypeError("This loss is for packed rows. Pass buckets=Buckets(..., pack=True).")
