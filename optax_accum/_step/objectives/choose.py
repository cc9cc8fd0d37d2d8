"""Finding out which form a loss has."""

import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from optax_accum._step.objectives.base import LossFn, Objective
from optax_accum._step.objectives.one_loss import HasTerms, OneLoss
from optax_accum._step.objectives.terms import Terms
from optax_accum._step.objectives.whole_batch import Features, WholeBatch

Result = TypeVar("Result")


def with_objective(run: Callable[[Objective], Result], loss_fn: LossFn, *fields: Any) -> Result:
    """`run(objective)`. For terms it starts again, which spares the usual loss a second trace."""
    if isinstance(loss_fn, WholeBatch):
        return run(Features(loss_fn, *fields))
    try:
        return run(OneLoss(loss_fn, *fields))
    except HasTerms:
        pass
    return run(Terms(loss_fn, *fields))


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
    if any(p.kind is p.VAR_KEYWORD for p in parameters):
        warnings.warn(
            f"{', '.join(extra_args)} goes to the optimizer, and not to the **keywords of loss_fn. "
            "If it is meant for the loss, pass it by position, after the batch.",
            stacklevel=3,
        )
