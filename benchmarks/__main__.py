"""Benchmarks optax_accum against its peers on JAX's default device."""

import argparse
from collections.abc import Callable
from functools import partial

import jax

from benchmarks import (
    checkpoints,
    command_line,
    growth,
    heads,
    history,
    losses,
    measure,
    optimizer_step,
    policies,
    ragged,
    show,
    two_processes,
    whole_step,
)
from benchmarks.measure import Json
from benchmarks.transformer import Size

# The transformer, the one for batches of many tokens, and the leaves of 1024x1024 in the
# optimizer step.
SIZES = {
    "tiny": (Size(512, 32, 2), Size(256, 32, 1), 1),
    "27m": (Size(4096, 512, 8), Size(256, 256, 2), 24),
    "gpt2": (Size(50257, 768, 12), Size(50257, 768, 12), 118),
}


def suites(size: str, rounds: int) -> dict[str, Callable[[], Json]]:
    """Returns a function for each benchmark, by the name that `--only` takes."""
    model, lighter, leaves = SIZES[size]
    few = max(1, rounds // 3)  # For the benchmarks in which a round takes long.
    tiny = size == "tiny"
    large_vocabulary = Size(32768, 256, 4) if size == "27m" else model
    return {
        "optimizer": partial(optimizer_step.run, leaves, 2 * rounds),
        "scanned": partial(whole_step.run, model, True, 2, rounds, all_peers=True),
        "unrolled": partial(whole_step.run, model, False, 2, rounds, all_peers=True),
        "unrolled-8x64": partial(whole_step.run, model, False, 8, few, all_peers=False),
        "unrolled-16x64": partial(whole_step.run, model, False, 16, few, all_peers=False),
        "head-quarter": partial(heads.run, large_vocabulary, 0.25, rounds),
        "head-alone": partial(heads.run, large_vocabulary._replace(layers=0), 0.25, rounds),
        "head-all": partial(heads.run, large_vocabulary, 1.0, rounds),
        "ragged": partial(ragged.run, lighter, 2 * rounds),
        "positions": ragged.run_positions,
        "planning": partial(ragged.run_planning, rounds),
        "checks": partial(ragged.run_checks, lighter, 2 * rounds, (2,) if tiny else (1, 2, 4)),
        "one-pass": partial(policies.run_passes, lighter, 2 * rounds),
        "token-mean": partial(policies.run_token_mean, lighter, 2 * rounds),
        "trees-grpo": partial(policies.run_trees, lighter, rounds, turns=False),
        "trees-turns": partial(policies.run_trees, lighter, rounds, turns=True),
        "trees-widths": partial(
            policies.run_widths,
            lighter,
            few,
            prompts=2 if tiny else 128,
            widths=(768,) if tiny else (768, 2048, 4096, 8192),
        ),
        "trees-planning": partial(policies.run_planning, rounds, 1 if tiny else 10),
        "trees-compiling": partial(
            policies.run_compiling, lighter._replace(layers=1 if tiny else 12), few
        ),
        "no-padding": partial(ragged.run_without_padding, lighter, 4 * rounds),
        "terms": partial(losses.run_terms, lighter, 4 * rounds),
        "contrastive": partial(losses.run_contrastive, lighter, 2 * rounds),
        **{
            f"two-processes-{steps}": partial(two_processes.run, 32 if tiny else 256, steps, rounds)
            for steps in (2, 8, 32)
        },
        "checkpoints": partial(checkpoints.run, 100 if tiny else 1, rounds),
        "history": partial(history.run, (100, 1000) if tiny else (10**4, 10**5, 10**6), rounds),
        "parameters": partial(growth.with_parameters, (1, 2) if tiny else (24, 72, 240), few),
        "microbatches": partial(growth.with_microbatches, model, (2, 16, 256), min(few, 2)),
        "leaves": partial(growth.with_leaves, (2, 4) if tiny else (100, 300, 1000)),
        "compiling": partial(growth.step_with_leaves, (2, 4) if tiny else (300, 1000, 3000)),
        "import": partial(growth.import_time, rounds),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    names = list(suites("tiny", 1))
    args = command_line.parse_options(
        parser, names, SIZES, size="27m", rounds=9, out="build/benchmarks"
    )
    # In TF32, the contenders' updates would differ by more than the check allows.
    jax.config.update("jax_default_matmul_precision", "float32")

    chosen = {
        name: run for name, run in suites(args.size, args.rounds).items() if name in args.only
    }
    results = command_line.report(((name, run()) for name, run in chosen.items()), args)
    show.plot(results, measure.machine(), args.out / "results.png")


if __name__ == "__main__":
    main()
