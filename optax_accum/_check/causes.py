"""Why a trial without buckets failed, and what to do about it."""

import numpy as np

from optax_accum._check.anatomy import Anatomy, Kind, Piece
from optax_accum._check.report import Cause, percent
from optax_accum._check.trial import Trial
from optax_accum._core.jaxprs import Labels

_ROWS = "the number of rows, or of all their positions"


def finding(trial: Trial) -> str:
    """What was measured."""
    if trial.has_nan:
        value = "loss" if trial.worst.is_finite else "gradient"
        return f"The {value} is NaN or infinite for {trial.name}, but the whole batch's is finite."
    if trial.gradient_differs():
        return (
            f"The gradient is {percent(trial.error)} off the whole batch's, for {trial.name}. "
            f"Rounding explains about {percent(trial.noise)}."
        )
    return (
        f"The loss is {abs(trial.worst.loss - trial.whole.loss):.2g} off the whole batch's "
        f"{trial.whole.loss:.4g}, for {trial.name}. The gradient is {percent(trial.error)} off, "
        "most of which may be rounding."
    )


def has_stray_penalty(anatomy: Anatomy, reduction: str) -> bool:
    return any(_stray_penalties(pieces, reduction) for pieces in anatomy.losses.values())


def of(trial: Trial, anatomy: Anatomy, reduction: str, is_whole_batch: bool) -> Cause:
    term = _worst_term(trial, anatomy)
    pieces, weight = anatomy.losses[term], anatomy.weights[term]
    loss = f"The term {term!r}" if term else "`encode`" if is_whole_batch else "The loss"
    data = [x for x in pieces if x.kind is Kind.POOLED]
    weighed = {x.counts for x in weight} or {frozenset()}

    mixed = [x.where for x in pieces if x.kind is Kind.MIXED]
    if trial.has_nan:
        return Cause(
            "a NaN on an empty microbatch",
            f"{loss} has 0 / 0 or a root of 0 there, and its weight is not 0, so the NaN is kept. "
            "It can reach the parameters, or cost the update."
            + "".join(f" It may come from mixing rows: {where}." for where in mixed[:1]),
            "return the count that the loss divides by as the weight, with no floor under it. If "
            "the loss has other parts, divide by jnp.maximum(count, 1), and take no root of a sum.",
        )
    if mixed:
        return _mixed_rows(f"{loss} sees only its own microbatch, but {mixed[0]}.")
    if trial.worst.changes_state and (is_whole_batch or {x.counts for x in data} <= weighed):
        return _mixed_rows(f"{loss} reads model state that an earlier microbatch has changed.")
    if is_whole_batch:
        return Cause(
            "a feature is not what its reduction says",
            "Joined over microbatches, the features are not those of the whole batch.",
            "return one entry a row for 'concat', and plain sums over the rows for 'sum'. Take "
            "every mean in `loss`.",
        )
    if cause := _wrong_reduction(trial, data, loss, reduction):
        return cause
    if _stray_penalties(pieces, reduction):
        return Cause(
            "a penalty that every microbatch adds again",
            f"{loss} has a part that depends on the parameters alone. It is "
            + ("added to a sum" if reduction == "sum" else "divided or multiplied by a count")
            + ", so its share depends on the number of microbatches.",
            "multiply the penalty by the weight."
            if reduction == "sum"
            else "add the penalty to the mean as it is, after the division.",
        )
    if len(forms := {(x.degree, x.counts) for x in data}) > 1:
        return Cause(
            "a part with a count of its own",
            f"{loss} adds up parts that one weight cannot all stand for: "
            f"{'; '.join(sorted(_describe(anatomy, *form) for form in forms))}.",
            "return a dict of the parts' means and a dict of their counts, as in "
            "({'text': a, 'boxes': b}, {'text': tokens, 'boxes': boxes}).",
        )
    return _wrong_weight(trial, anatomy, term, data, loss)


def _mixed_rows(detail: str) -> Cause:
    return Cause(
        "rows affect each other",
        detail,
        "pass oa.whole_batch(encode, loss), and compare the rows in its `loss`. Or work out the "
        "statistic before the step, or make each group of rows one row. Inside a model, use "
        "LayerNorm or frozen statistics in place of BatchNorm.",
    )


def _wrong_reduction(trial: Trial, data: list[Piece], loss: str, reduction: str) -> Cause | None:
    # A divisor may have been worked out in Python, out of sight. So the size has to agree.
    ratio, degrees = trial.worst.norm / trial.whole.norm, {x.degree for x in data}
    is_one_of_many = len(trial.whole.terms) > 1
    if (
        reduction == "mean"
        and degrees <= {1}
        and (ratio < 0.6 or (data and (ratio < 0.95 or is_one_of_many)))
    ):
        return Cause(
            "a sum is taken for a mean",
            f"{loss} grows with the number of rows. It is a sum, or its divisor is a constant.",
            "divide it by the weight, or pass reduction='sum' to `accumulate` and to this check.",
        )
    if reduction == "sum" and degrees <= {0} and (ratio > 1.5 or (data and is_one_of_many)):
        return Cause(
            "a mean is taken for a sum",
            f"{loss} does not grow with the number of rows, but reduction='sum' says that it does.",
            "return the sum, or leave reduction='sum' out, of `accumulate` and of this check.",
        )
    return None


def _wrong_weight(trial: Trial, anatomy: Anatomy, term: str, data: list[Piece], loss: str) -> Cause:
    ours, whole = (x.terms[term].weight if term else x.weight for x in (trial.worst, trial.whole))
    fix = (
        "return the very number that the loss divides by. For a mean over tokens, that counts the "
        "labels after their shift, with no prompt or padding. For a mean over rows, it is the "
        "number of rows."
    )
    if trial.worst.rejected:
        detail = "The weight of a microbatch is negative or NaN, so the step rejects it."
    elif not np.isclose(ours, whole, rtol=1e-4):
        detail = f"The microbatches weigh {ours:g} together, but the whole batch weighs {whole:g}."
        fix = "return a plain count: no constant, no mean, and no floor as in maximum(count, 1)."
    elif data:
        weights = sorted({_count(c) for x in anatomy.weights[term] for c in x.counts}) or [_ROWS]
        divisors = [*map(_count, data[0].counts)]
        detail = f"{loss} is {_describe(anatomy, data[0].degree, data[0].counts)}. The weight "
        if weights == divisors:
            detail += "is made from the same arrays, but in another way."
        else:
            detail += f"is {' and '.join(weights)}."
        if divisors == [_ROWS]:
            fix += " If the mean should leave out the padding, write losses.mean(where=mask)."
    else:
        detail = "If the weight is right, look for a second mean, or for a statistic of all rows."
    return Cause("the weight counts something other than what the loss averages over", detail, fix)


def _worst_term(trial: Trial, anatomy: Anatomy) -> str:
    """The one whose loss is furthest from the whole batch's."""

    def gap(name: str) -> float:
        ours, whole = trial.worst.terms[name], trial.whole.terms[name]
        return float(np.nan_to_num(abs(ours.loss - whole.loss), nan=np.inf if whole.weight else 0))

    return "" if "" in anatomy.losses else max(anatomy.losses, key=gap)


def _stray_penalties(pieces: list[Piece], reduction: str) -> list[Piece]:
    return [x for x in pieces if x.kind is Kind.FIXED and x.degree != (reduction == "sum")]


def _describe(anatomy: Anatomy, degree: int, counts: Labels) -> str:
    if not counts:
        return "a sum"
    places = sorted({anatomy.divisions[x] for x in counts if x in anatomy.divisions})
    over = " and ".join(sorted({_count(x) for x in counts}))
    return f"a sum {'scaled' if degree else 'divided'} by {over}" + "".join(
        f", at {place}" for place in places[:1]
    )


def _count(recipe: object) -> str:
    if not isinstance(recipe, frozenset):
        return "a count for each task or class"
    sources = sorted(x for x in recipe if isinstance(x, str))
    return f"a count made from {' and '.join(sources)}" if sources else _ROWS
