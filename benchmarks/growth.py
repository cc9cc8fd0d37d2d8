"""How time, memory and compile time grow."""

import jax
import optax

import optax_accum as oa
from benchmarks import transformer
from benchmarks.measure import Json, optimizer, race
from benchmarks.optimizer_step import looped, microbatches, random_tree
from benchmarks.whole_step import fused, random_batch


def with_parameters(leaf_counts: tuple[int, ...], rounds: int) -> Json:
    """The optimizer step. Sizes run one after the other, since they do not fit side by side."""
    results = {}
    for leaves in leaf_counts:
        params = random_tree(0, leaves)
        ours = looped(oa.accumulate(optimizer(), 8), params, microbatches(leaves, 8), True)
        results[optax.tree.size(params)] = race({"apply_gradients": ours}, params, rounds)
    return results


def with_microbatches(size: transformer.Size, counts: tuple[int, ...], rounds: int) -> Json:
    """The whole step, on microbatches of 2x64 tokens."""
    params, results = transformer.init(size, scanned=True), {}
    for steps in counts:
        jax.clear_caches()
        ours = fused(params, random_batch(2 * steps, 64, size.vocabulary), steps)
        results[steps] = race({"make_step": ours}, params, rounds)
    return results


def with_leaves(counts: tuple[int, ...]) -> Json:
    """Seconds to trace and compile the optimizer step, on leaves of 32x32."""
    results = {}
    for leaves in counts:
        params, data = random_tree(0, leaves, 32), microbatches(leaves, 8, 32)
        peers = {
            "MultiSteps": optax.MultiSteps(optimizer(), 8),
            "apply_gradients": oa.accumulate(optimizer(), 8),
            "apply_gradients + scaler + norms": oa.accumulate(
                oa.dynamic_loss_scale(oa.track_norms(optimizer())), 8
            ),
            "apply_gradients, scaler around": oa.dynamic_loss_scale(oa.accumulate(optimizer(), 8)),
            "apply_gradients + drop_nonfinite": oa.accumulate(optimizer(), 8, drop_nonfinite=True),
        }
        results[leaves] = {}
        for name, tx in peers.items():
            jax.clear_caches()
            results[leaves][name] = looped(tx, params, data, name != "MultiSteps").extra
    return results
