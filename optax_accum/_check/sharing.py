"""Whether sharing a prefix changes the gradient, or the step would refuse to, and why."""

import dataclasses

import jax
import jax.numpy as jnp

from optax_accum._check import causes
from optax_accum._check.report import Cause, nothing_shown
from optax_accum._check.trial import Trial
from optax_accum._core.reasons import Reason
from optax_accum._core.trees import Tree
from optax_accum._step.batching import plan, prefixes
from optax_accum._step.batching.buckets import Buckets, lead_and_columns
from optax_accum._step.batching.sharing import SharedPacking

__tracebackhide__ = True


def without(buckets: Buckets) -> Buckets:
    """With prefixes of no tokens, so that the loss gets the same keywords."""

    def none(batch: Tree) -> jax.Array:
        return jnp.zeros(plan.count_rows(batch), jnp.int32)

    return dataclasses.replace(buckets, prefix=none) if buckets.prefix else buckets


def exposing(buckets: Buckets, batch: Tree) -> Buckets:
    """With one packed row in a microbatch, in which at least two answers meet."""
    width = max(buckets.widths[-1], 2 * lead_and_columns(buckets, batch)[1])
    return dataclasses.replace(buckets, widths=[width], max_tokens=1, check=False)


def check(trial: Trial, buckets: Buckets) -> None:
    """Packing without the prefix has passed."""
    assert isinstance(trial.cut, Buckets)
    _check_data(trial.batch, trial.cut)
    if trial.weight_differs():
        raise Cause(
            "the prefix has weight",
            "A token of it may be a label, or the weight may count its tokens or its segment.",
            "count only the answers' labels, in the loss and in the weight, and let `prefix` end "
            "before the first label.",
        ).error("The step does not share this prefix, because that would change the weight.")
    if trial.gradient_differs():
        raise Cause(
            "an answer's gradient changes when its prefix is shared",
            "Attention may not reach the prefix, or reach other answers. A convolution or a "
            "recurrence cannot reach it. The model may read a value that differs between answers.",
            "use attention_mask(segment_ids, prefix_ids) and `positions`, and give the prefix no "
            "loss. For a model with other layers that mix positions, leave `prefix` out.",
        ).error(causes.finding(trial))
    checked = dataclasses.replace(trial.cut, check=True)
    if buckets.check and trial.probe(trial.batch, checked).reason == Reason.UNSHARED:
        raise Cause(
            "the prefix has a loss, a feature or a weight",
            "It cancels in this batch, but the step cannot know that it always does.",
            "mask all three to the answers' labels. If you shift the labels of a whole_batch loss "
            "before the step, let `prefix` count one token less.",
        ).error("The gradient is right, but the step does not share this prefix.")


def _check_data(batch: Tree, buckets: Buckets) -> None:
    @jax.jit
    def measure(batch: Tree) -> Tree:
        cut = SharedPacking.of(batch, buckets, (), 1)
        assert cut.own.shared
        return cut.own.shared.columns.any(), prefixes.in_content(cut.own, cut.differences())

    names = [f"batch{jax.tree_util.keystr(path)}" for path, _ in jax.tree.leaves_with_path(batch)]
    is_any, differ = jax.device_get(measure(batch))
    if not is_any:
        raise nothing_shown("no prefix has two tokens", "pass a batch with longer prompts.")
    for name in (name for name, x in zip([*names, "The mask of `lengths`"], differ) if x):
        raise Cause(
            "the prefix is not shared",
            "",
            "let `prefix` count only the real tokens, and not the padding, that all of a prompt's "
            "answers begin with. Put each prompt's answers along axis 1.",
        ).error(f"{name} differs between the answers of one prompt, within its prefix.")
