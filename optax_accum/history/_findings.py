"""The rules that turn a run's figures into the findings of a report.

Each `_check_...` function is one rule or a few related ones, and yields a `Finding` for each
problem that it sees. For example, if a group's gradient norm has been about 1 for 15 steps and is
40 at step 30, `_check_gradient_spikes` yields a "gradient_spike" for step 30.

Each group of parameters is judged by its own norms alone, and never against another group.
"""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from optax_accum._state.reasons import Reason, rejects
from optax_accum._state.states import Outcome
from optax_accum.history._report import (
    Finding,
    Report,
    Thresholds,
    counted_skips,
    finite_losses,
    finite_median,
    recent,
    smooth,
)
from optax_accum.history._run import Run

_SEVERITIES = ("critical", "warning", "info")
# A gradient norm is compared with the norms of this many preceding steps to detect a spike.
_LOOKBACK = 15
# A finding names at most this many steps.
_MAX_LISTED_STEPS = 5
_RESTORE_ADVICE = "go back to an earlier checkpoint, with skip_spikes or a lower learning rate."


def diagnose(run: Run, report: Report, thresholds: Thresholds) -> Report:
    """Returns a copy of the `report` on `run` with its findings added, the most severe first."""
    findings = [
        *_check_reasons_and_lost_microbatches(run),
        *_check_stall(run, thresholds),
        *_check_nonfinite(run),
    ]
    if report.enough_data:
        findings += _check_skips(run, report, thresholds)
        findings += _check_loss_curve(run, report, thresholds)
        findings += _check_groups(run, thresholds)
    findings.sort(key=lambda finding: _SEVERITIES.index(finding.severity))
    return dataclasses.replace(report, findings=tuple(findings))


def _check_reasons_and_lost_microbatches(run: Run) -> Iterator[Finding]:
    """Yields a finding for each `Reason` in `run`, and for rejected and dropped microbatches."""
    has_rejecting_reason = False
    for name, call_count in (run.reasons or {}).items():
        is_rejection = bool(rejects(Reason[name]))
        has_rejecting_reason |= is_rejection
        cause, _, advice = str(Reason[name]).partition(": ")
        yield Finding(
            name.lower(),
            "critical" if is_rejection else "warning",
            f"In {call_count} {_plural('call', call_count)}: {cause}.",
            advice,
        )
    if run.total_rejected and not has_rejecting_reason:
        yield Finding(
            "rejected_microbatches",
            "warning",
            f"{run.total_rejected} microbatches were rejected.",
            "look for a negative or non-finite weight with check_loss, or for a per-device state "
            "that was restored from one device and not through `fold`. If the loss has terms "
            "or is a whole_batch, close an open window with `flush` before the step.",
        )
    if run.total_dropped:
        yield Finding(
            "dropped_microbatches",
            "info",
            f"{run.total_dropped} microbatches were dropped for non-finite gradients.",
            "with a scaler, a few are its search for the scale. Without one, check the data.",
        )


def _check_stall(run: Run, thresholds: Thresholds) -> Iterator[Finding]:
    """Yields a "stall" if the latest windows of `run` were all empty or all skipped."""
    latest_skips = [skip for skip in run.skips if skip.step == run.last_step]
    if run.empty_streak >= thresholds.min_steps:
        evidence = f"The last {run.empty_streak} windows had no weight."
        advice = (
            "check the mask behind `weight`, with check_loss. With drop_nonfinite, check the data "
            "for NaN."
        )
    elif run.stalled and latest_skips and _has_constant_loss_scale(run):
        evidence = (
            f"The gradients of the last {len(latest_skips)} windows were not finite. The loss "
            f"scale has always been {latest_skips[-1].loss_scale:g}."
        )
        advice = (
            "check the data and the parameters for NaN, and the loss for a root, a logarithm or a "
            "division at 0, which check_loss finds on an empty microbatch. Only in float16 can a "
            "lower min_scale help."
        )
    elif run.stalled and latest_skips:
        evidence = (
            f"The last {len(latest_skips)} windows were skipped, and the loss scale is at its "
            f"floor of {latest_skips[-1].loss_scale:g}."
        )
        advice = (
            "if the loss is finite, lower min_scale. If not, the forward pass overflows: keep "
            "logits and norms in float32, check the data, or use bfloat16."
        )
    elif len(latest_skips) >= thresholds.min_steps and math.isnan(latest_skips[-1].loss_scale):
        evidence = f"The last {len(latest_skips)} windows were all skipped."
        advice = "check the data and the parameters for NaN, and whether max_norm is too low."
    else:
        return
    yield Finding("stall", "critical", evidence, advice, step=run.last_step + 1)


def _check_nonfinite(run: Run) -> Iterator[Finding]:
    """Yields a finding for each group that got a non-finite update, and for a non-finite loss."""
    for group, update_norms in zip(run.group_names, run.by_group("update_norms").T):
        is_finite = np.isfinite(update_norms)
        if not is_finite.all():
            step = run.updates[int(is_finite.argmin())].event.step
            yield Finding(
                "nonfinite_update",
                "critical",
                f"An update whose norm was not finite reached the parameters at step {step}.",
                _RESTORE_ADVICE,
                group=group,
                step=step,
            )
    # A missing loss is NaN too, so only a run that once had a finite loss is judged.
    finite_steps, _ = finite_losses(run)
    if finite_steps.size and run.last_step - finite_steps[-1] >= 3:
        step = int(finite_steps[-1]) + 1
        evidence = f"The loss has not been finite since step {step}."
        yield Finding("nonfinite_loss", "critical", evidence, _RESTORE_ADVICE, step=step)


def _check_skips(run: Run, report: Report, thresholds: Thresholds) -> Iterator[Finding]:
    """Yields a "bad_batch" for skips that point to the data, and "frequent_skips" for too many."""
    skips = counted_skips(run)
    if run.stalled:  # `_check_stall` reports the skips since the last update.
        skips = [skip for skip in skips if skip.step != run.last_step]
    _, losses = finite_losses(run)
    has_constant_scale = _has_constant_loss_scale(run)
    # A dynamic loss scale overflows now and then by design, but that leaves the loss finite.
    bad_steps = [
        skip.step + 1
        for skip in skips
        if skip.outcome == Outcome.SPIKE
        or math.isnan(skip.loss_scale)
        or has_constant_scale
        or (losses.size > 0 and not math.isfinite(skip.loss))
    ]
    if bad_steps:
        yield Finding(
            "bad_batch",
            "warning",
            f"A spike or a non-finite window was skipped just before {_list_steps(bad_steps)}.",
            "look at the data that was read there. The parameters were not touched.",
            step=bad_steps[0],
        )
    if len(skips) >= 3 and len(skips) / (len(skips) + report.updates) > thresholds.skip_rate:
        yield Finding(
            "frequent_skips",
            "warning",
            f"{len(skips)} windows were skipped beside {report.updates} updates.",
            "for overflows, raise growth_interval or pass max_replays to make_step. For spikes, "
            "lower the learning rate or raise the threshold of skip_spikes.",
            step=skips[0].step + 1,
        )


def _check_loss_curve(run: Run, report: Report, thresholds: Thresholds) -> Iterator[Finding]:
    """Yields a "divergence" if the smoothed loss has risen, or a "plateau" if it is stuck."""
    if report.plateau_length is None:  # The run has too few finite losses.
        return
    steps, losses = finite_losses(run)
    smoothed = smooth(losses)
    best_loss = smoothed.min()
    last_loss = smoothed[-1]
    # Near zero a small rise is a large share, so the rise must also stand out of the noise and
    # undo a real part of the progress.
    noise = float(np.median(np.abs(np.diff(losses))))
    progress = smoothed[0] - best_loss
    allowed_rise = max(thresholds.divergence * abs(best_loss), 3 * noise, 0.05 * progress)
    if last_loss - best_loss > allowed_rise:
        smoothed_steps = steps[-len(smoothed) :]
        best_step = int(smoothed_steps[smoothed.argmin()])
        yield Finding(
            "divergence",
            "critical",
            f"The smoothed loss rose from {best_loss:.4g} at step {best_step} to {last_loss:.4g}.",
            "go back to before that step with a lower learning rate, a warm-up or clipping.",
            step=best_step,
        )
    elif report.plateau_length >= thresholds.plateau_steps and report.trend != "falling":
        yield Finding(
            "plateau",
            "info",
            f"The smoothed loss has not improved for {report.plateau_length} updates.",
            "decay the learning rate, use a larger window, or stop.",
            step=int(steps[-1]) - report.plateau_length,
        )


def _check_groups(run: Run, thresholds: Thresholds) -> Iterator[Finding]:
    """Yields the findings about each group's norms, and "no_updates" if no group is changing."""
    steps = run.column("step").astype(int)
    gradient_norms = run.by_group("gradient_norms")
    update_norms = run.by_group("update_norms")
    parameter_norms = run.by_group("parameter_norms")
    if run.initial_norms is not None:
        # Too high a learning rate inflates the parameters, which would hide its large updates.
        parameter_norms = np.minimum(parameter_norms, run.initial_norms)

    for i, group in enumerate(run.group_names):
        findings = [
            *_check_gradient_range(steps, gradient_norms[:, i], thresholds),
            *_check_gradient_spikes(steps, gradient_norms[:, i], thresholds),
            *_check_update_sizes(steps, update_norms[:, i], parameter_norms[:, i], thresholds),
        ]
        for finding in findings:
            yield dataclasses.replace(finding, group=group)
    if update_norms.size and not recent(update_norms).any():
        yield Finding(
            "no_updates",
            "warning",
            "Every recent update was zero, in every group.",
            "check the learning rate and its schedule, and what is frozen.",
        )


def _check_gradient_range(
    steps: np.ndarray, norms: np.ndarray, thresholds: Thresholds
) -> Iterator[Finding]:
    """Yields a finding if 90% of a group's recent gradient norms vanish, or if 25% explode.

    `steps` and `norms` are `[updates]`.
    """
    is_low = norms < thresholds.vanishing
    if recent(is_low).mean() >= 0.9:
        first_step = int(steps[is_low.argmax()])
        yield Finding(
            "vanishing_gradient",
            "warning",
            f"Its gradient norm was below {thresholds.vanishing:g} on {is_low.sum()} of "
            f"{len(steps)} steps, first at step {first_step}.",
            "unless it is frozen or the loss has converged, look for dead or saturated "
            "activations, a stop_gradient, or float16 underflow.",
            step=first_step,
        )
    is_high = norms > thresholds.explosion
    if recent(is_high).mean() >= 0.25:
        first_step = int(steps[is_high.argmax()])
        yield Finding(
            "exploding_gradient",
            "warning",
            f"Its gradient norm was above {thresholds.explosion:g} on {is_high.sum()} of "
            f"{len(steps)} steps, first at step {first_step}.",
            "lower the learning rate or clip. check_loss finds a sum that is taken for a mean.",
            step=first_step,
        )


def _check_gradient_spikes(
    steps: np.ndarray, norms: np.ndarray, thresholds: Thresholds
) -> Iterator[Finding]:
    """Yields one finding if any of a group's gradient norms far exceeds the norms just before it.

    `steps` and `norms` are `[updates]`.
    """
    if len(norms) <= _LOOKBACK:
        return
    # Row `i` of `preceding` has the `_LOOKBACK` norms before `current[i]`.
    current = norms[_LOOKBACK:]
    preceding = np.lib.stride_tricks.sliding_window_view(norms[:-1], _LOOKBACK)
    medians = np.median(preceding, axis=1)
    is_spike = current > thresholds.spike_factor * medians
    # The norm of a one-element group often passes near zero, so the median alone would mislead.
    is_spike &= current > 3 * preceding.max(axis=1)
    is_spike &= medians > thresholds.vanishing
    if is_spike.any():
        first = is_spike.argmax()
        spike_steps = steps[_LOOKBACK:][is_spike].tolist()
        yield Finding(
            "gradient_spike",
            "warning",
            f"Its gradient norm jumped at {_list_steps(spike_steps)}, first from "
            f"{medians[first]:.3g} to {current[first]:.3g}, and the update was applied.",
            "look at the data that was read there. After its warm-up, skip_spikes skips these.",
            step=spike_steps[0],
        )


def _check_update_sizes(
    steps: np.ndarray, update_norms: np.ndarray, parameter_norms: np.ndarray, thresholds: Thresholds
) -> Iterator[Finding]:
    """Yields a finding if 25% of a group's updates, and at least 10, exceed `update_ratio`.

    All three arrays are `[updates]`.
    """
    # If a group starts near zero, as a bias does, any update is a large share of it.
    if not parameter_norms[0] > finite_median(update_norms):
        return
    with np.errstate(divide="ignore", invalid="ignore"):
        ratios = update_norms / parameter_norms
    is_large = ratios > thresholds.update_ratio
    if is_large.mean() >= 0.25 and is_large.sum() >= 10:
        first_step = int(steps[is_large.argmax()])
        yield Finding(
            "large_updates",
            "warning",
            f"On {is_large.sum()} of {len(steps)} steps, first at step {first_step}, an update "
            f"moved the group by about {finite_median(ratios[is_large]):.0%} of its size.",
            "lower the learning rate, by 10 times to begin with.",
            step=first_step,
        )


def _has_constant_loss_scale(run: Run) -> bool:
    """Returns whether `run` has had only one loss scale, as with bfloat16.

    A skip then does not mean that the scale had grown too large.
    """
    return len(set(run.loss_scales())) == 1


def _list_steps(steps: list[int]) -> str:
    """Returns the distinct `steps` as text, such as "steps 1, 2, 4, 7, 8 and 2 more"."""
    steps = list(dict.fromkeys(steps))
    text = ", ".join(map(str, steps[:_MAX_LISTED_STEPS]))
    if len(steps) > _MAX_LISTED_STEPS:
        text += f" and {len(steps) - _MAX_LISTED_STEPS} more"
    return f"{_plural('step', len(steps))} {text}"


def _plural(noun: str, count: int) -> str:
    """Returns `noun`, with an "s" appended if `count` is more than 1."""
    return f"{noun}s" if count > 1 else noun
