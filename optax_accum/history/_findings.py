"""Turning a run's figures into findings. Each group is judged by its own norms alone."""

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
# The steps whose median norm a spike is measured against.
_LOOKBACK = 15
_RECOVER = "go back to an earlier checkpoint, with skip_spikes or a lower learning rate."


def diagnose(run: Run, report: Report, thresholds: Thresholds) -> Report:
    findings = [*_lost_microbatches(run), *_stall(run, thresholds), *_nonfinite(run)]
    if report.enough_data:
        findings += [*_skips(run, report, thresholds), *_loss(run, report, thresholds)]
        steps = run.column("step").astype(int)
        updates, sizes = run.by_group("update_norms"), run.by_group("parameter_norms")
        if (
            run.initial_norms is not None
        ):  # Too high a rate inflates the norms, which would hide it.
            sizes = np.minimum(sizes, run.initial_norms)
        columns = zip(run.group_names, run.by_group("gradient_norms").T, updates.T, sizes.T)
        for group, norms, moves, size in columns:
            found = [*_norms(steps, norms, thresholds), *_updates(steps, moves, size, thresholds)]
            findings += [dataclasses.replace(finding, group=group) for finding in found]
        if updates.size and not recent(updates).any():
            evidence = "Every recent update was zero, in every group."
            advice = "check the learning rate and its schedule, and what is frozen."
            findings.append(Finding("no_updates", "warning", evidence, advice))
    findings.sort(key=lambda finding: _SEVERITIES.index(finding.severity))
    return dataclasses.replace(report, findings=tuple(findings))


def _some(steps: list[int]) -> str:
    steps = list(dict.fromkeys(steps))
    more = f" and {len(steps) - 5} more" if len(steps) > 5 else ""
    return f"step{'s' * (len(steps) > 1)} {', '.join(map(str, steps[:5]))}{more}"


def _has_one_scale(run: Run) -> bool:
    """Whether the scale is pinned, as for bfloat16. A skip then says nothing about it."""
    return len({*run.column("loss_scale"), *(skip.loss_scale for skip in run.skips)}) == 1


def _stall(run: Run, thresholds: Thresholds) -> Iterator[Finding]:
    streak = [skip for skip in run.skips if skip.step == run.last_step]
    if run.empty_streak >= thresholds.min_steps:
        yield Finding(
            "stall",
            "critical",
            f"The last {run.empty_streak} windows had no weight.",
            "check the mask behind `weight`, with check_loss. With drop_nonfinite, check the data "
            "for NaN.",
            step=run.last_step + 1,
        )
    elif run.stalled and streak and _has_one_scale(run):
        yield Finding(
            "stall",
            "critical",
            f"The gradients of the last {len(streak)} windows were not finite. The loss scale has "
            f"always been {streak[-1].loss_scale:g}.",
            "check the data and the parameters for NaN, and the loss for a root, a logarithm or a "
            "division at 0, which check_loss finds on an empty microbatch. Only in float16 can a "
            "lower min_scale help.",
            step=run.last_step + 1,
        )
    elif run.stalled and streak:
        yield Finding(
            "stall",
            "critical",
            f"The last {len(streak)} windows were skipped, and the loss scale is at its floor of "
            f"{streak[-1].loss_scale:g}.",
            "if the loss is finite, lower min_scale. If not, the forward pass overflows: keep "
            "logits and norms in float32, check the data, or use bfloat16.",
            step=run.last_step + 1,
        )
    elif len(streak) >= thresholds.min_steps and math.isnan(streak[-1].loss_scale):
        yield Finding(
            "stall",
            "critical",
            f"The last {len(streak)} windows were all skipped.",
            "check the data and the parameters for NaN, and whether max_norm is too low.",
            step=run.last_step + 1,
        )


def _lost_microbatches(run: Run) -> Iterator[Finding]:
    for name, calls in (run.reasons or {}).items():
        cause, _, fix = str(Reason[name]).partition(": ")
        evidence = f"In {calls} call{'s' * (calls > 1)}: {cause}."
        yield Finding(
            name.lower(), "critical" if rejects(Reason[name]) else "warning", evidence, fix
        )
    if run.total_rejected and not any(rejects(Reason[name]) for name in run.reasons or ()):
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


def _nonfinite(run: Run) -> Iterator[Finding]:
    for group, norms in zip(run.group_names, run.by_group("update_norms").T):
        if not np.isfinite(norms).all():
            step = run.updates[int(np.isfinite(norms).argmin())].event.step
            yield Finding(
                "nonfinite_update",
                "critical",
                f"An update whose norm was not finite reached the parameters at step {step}.",
                _RECOVER,
                group,
                step,
            )
    # A missing loss is NaN too, so only a run that once had one is judged.
    steps = finite_losses(run)[0]
    if steps.size and run.last_step - steps[-1] >= 3:
        evidence = f"The loss has not been finite since step {steps[-1] + 1}."
        yield Finding("nonfinite_loss", "critical", evidence, _RECOVER, step=int(steps[-1]) + 1)


def _skips(run: Run, report: Report, thresholds: Thresholds) -> Iterator[Finding]:
    # A run that is stalled now has its own finding.
    skips = [s for s in counted_skips(run) if not (run.stalled and s.step == run.last_step)]
    has_loss, pinned = finite_losses(run)[1].size > 0, _has_one_scale(run)
    # A scaler overflows now and then by design, but that leaves the loss finite.
    bad = [
        skip.step + 1
        for skip in skips
        if skip.outcome == Outcome.SPIKE
        or math.isnan(skip.loss_scale)
        or pinned
        or (has_loss and not math.isfinite(skip.loss))
    ]
    if bad:
        yield Finding(
            "bad_batch",
            "warning",
            f"A spike or a non-finite window was skipped just before {_some(bad)}.",
            "look at the data that was read there. The parameters were not touched.",
            step=bad[0],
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


def _loss(run: Run, report: Report, thresholds: Thresholds) -> Iterator[Finding]:
    if report.plateau_length is None:
        return
    steps, losses = finite_losses(run)
    smoothed = smooth(losses)
    best, last = smoothed.min(), smoothed[-1]
    # Near zero a small rise is a large share, so the rise must also stand out of the noise and
    # undo a real part of the progress.
    noise = float(np.median(np.abs(np.diff(losses))))
    margin = max(thresholds.divergence * abs(best), 3 * noise, 0.05 * (smoothed[0] - best))
    if last - best > margin:
        step = int(steps[-len(smoothed) :][smoothed.argmin()])
        yield Finding(
            "divergence",
            "critical",
            f"The smoothed loss rose from {best:.4g} at step {step} to {last:.4g}.",
            "go back to before that step with a lower learning rate, a warm-up or clipping.",
            step=step,
        )
    elif report.plateau_length >= thresholds.plateau_steps and report.trend != "falling":
        yield Finding(
            "plateau",
            "info",
            f"The smoothed loss has not improved for {report.plateau_length} updates.",
            "decay the learning rate, use a larger window, or stop.",
            step=int(steps[-1]) - report.plateau_length,
        )


def _norms(steps: np.ndarray, norms: np.ndarray, thresholds: Thresholds) -> Iterator[Finding]:
    low, high = norms < thresholds.vanishing, norms > thresholds.explosion
    if recent(low).mean() >= 0.9:
        yield Finding(
            "vanishing_gradient",
            "warning",
            f"Its gradient norm was below {thresholds.vanishing:g} on {low.sum()} of {len(low)} "
            f"steps, first at step {steps[low.argmax()]}.",
            "unless it is frozen or the loss has converged, look for dead or saturated "
            "activations, a stop_gradient, or float16 underflow.",
            step=int(steps[low.argmax()]),
        )
    if recent(high).mean() >= 0.25:
        yield Finding(
            "exploding_gradient",
            "warning",
            f"Its gradient norm was above {thresholds.explosion:g} on {high.sum()} of {len(high)} "
            f"steps, first at step {steps[high.argmax()]}.",
            "lower the learning rate or clip. check_loss finds a sum that is taken for a mean.",
            step=int(steps[high.argmax()]),
        )
    if len(norms) > _LOOKBACK:
        before = np.lib.stride_tricks.sliding_window_view(norms[:-1], _LOOKBACK)
        usual, now = np.median(before, axis=1), norms[_LOOKBACK:]
        # A one-element group's norm passes near zero, so a spike must also top the whole lookback.
        spikes = (now > thresholds.spike_factor * usual) & (now > 3 * before.max(axis=1))
        spikes &= usual > thresholds.vanishing
        if spikes.any():
            first, at = spikes.argmax(), steps[_LOOKBACK:][spikes].tolist()
            yield Finding(
                "gradient_spike",
                "warning",
                f"Its gradient norm jumped at {_some(at)}, first from {usual[first]:.3g} to "
                f"{now[first]:.3g}, and the update was applied.",
                "look at the data that was read there. After its warm-up, skip_spikes skips these.",
                step=at[0],
            )


def _updates(
    steps: np.ndarray, updates: np.ndarray, sizes: np.ndarray, thresholds: Thresholds
) -> Iterator[Finding]:
    # Of a group that starts at next to nothing, as a bias does, any update is a large share.
    if not sizes[0] > finite_median(updates):
        return
    with np.errstate(divide="ignore", invalid="ignore"):
        ratios = updates / sizes
    high = ratios > thresholds.update_ratio
    if high.mean() >= 0.25 and high.sum() >= 10:
        yield Finding(
            "large_updates",
            "warning",
            f"On {high.sum()} of {len(high)} steps, first at step {steps[high.argmax()]}, an "
            f"update moved the group by about {finite_median(ratios[high]):.0%} of its size.",
            "lower the learning rate, by 10 times to begin with.",
            step=int(steps[high.argmax()]),
        )
