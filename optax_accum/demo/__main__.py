"""The demo's command line, and the measurements that it prints after training."""

import argparse
import contextlib
import importlib.util
import pathlib
import sys
from typing import Any

import jax
import numpy as np
import optax

import optax_accum as oa
from optax_accum.checkpoint import Checkpointer
from optax_accum.demo._model import loss_fn
from optax_accum.demo._text import PAD, microbatches, read_paragraphs
from optax_accum.demo._train import ROWS_PER_DEVICE, WINDOW, init_params, train

_DESCRIPTION = "Trains a small transformer on ragged text, in float16 or in bfloat16 alone."
_RESUME_ADVICE = "To resume a run, pass --bfloat16 if and only if it was started with that."

_loss_and_token_count = jax.jit(loss_fn)
_grads_and_token_count = jax.jit(jax.grad(loss_fn, has_aux=True))


def parse_arguments() -> argparse.Namespace:
    """Returns the parsed command line, or exits with a usage message if it is not valid."""
    parser = argparse.ArgumentParser(prog="python -m optax_accum.demo", description=_DESCRIPTION)
    parser.add_argument(
        "text_file",
        nargs="?",
        type=pathlib.Path,
        metavar="TEXT_FILE",
        help="UTF-8 text with blank lines between paragraphs (default: Python's reference manual)",
    )
    parser.add_argument("--updates", type=int, default=200, metavar="N", help="(default: 200)")
    parser.add_argument(
        "--checkpoint-dir",
        metavar="DIR",
        help="keep the last 3 steps here, and resume from the newest",
    )
    parser.add_argument("--plot", type=pathlib.Path, metavar="FILE", help="write a plot of the run")
    parser.add_argument(
        "--bfloat16",
        action="store_true",
        help="keep everything in bfloat16, with stochastic rounding, in half the memory",
    )
    args = parser.parse_args()
    if args.updates < 1:
        parser.error(f"--updates must be 1 or more, not {args.updates}")
    if args.plot and (
        args.plot.suffix not in (".png", ".svg", ".pdf") or not args.plot.parent.is_dir()
    ):
        parser.error("--plot needs a .png, .svg or .pdf file in a folder that exists")
    if args.plot and not importlib.util.find_spec("matplotlib"):
        parser.error("--plot needs Matplotlib: run `pip install matplotlib`")
    return args


def load(path: pathlib.Path | None) -> np.ndarray:
    """Returns the text at `path` as shuffled `[rows, LENGTH + 1]` tokens.

    It exits with a one-line message if the file is unreadable, is not UTF-8 or is too short.
    """
    try:
        rows = read_paragraphs(path)
    except OSError as error:
        sys.exit(f"Cannot read {path}: {error.strerror}. Pass the path of a text file.")
    except UnicodeDecodeError as error:
        sys.exit(f"{path} is not UTF-8 text (at byte {error.start}). Save it as UTF-8.")
    if (rows == 0).any():
        sys.exit(f"{path} has NUL bytes, as UTF-16 and binary files do. Save it as UTF-8 text.")
    if len(rows) < 2:
        problem = "has only one short paragraph" if len(rows) else "is empty"
        sys.exit(f"{path} {problem}. Pass a text with at least two paragraphs.")
    return np.random.default_rng(0).permutation(rows)


def mean_loss(params: optax.Params, rows: np.ndarray) -> float:
    """Returns the loss per byte, in nats, over all of the `[rows, LENGTH + 1]` tokens."""
    results = [_loss_and_token_count(params, batch) for batch in microbatches(rows, 16)]
    losses, token_counts = zip(*results)
    return float(np.average(losses, weights=token_counts))


def gradient_errors(params: optax.Params, rows: np.ndarray, sum_dtype: str) -> dict[str, float]:
    """Returns the relative error of the gradients from `accumulate` and `optax.MultiSteps`.

    Both accumulate one window from the start of the `[rows, LENGTH + 1]` tokens, and `accumulate`
    stores its sum in `sum_dtype`. The reference is the gradient of that window as one batch.
    """
    window = microbatches(rows[: WINDOW * ROWS_PER_DEVICE], ROWS_PER_DEVICE)
    full_batch_grads, _ = _grads_and_token_count(params, np.concatenate(window))
    # Around `identity`, the last update of a window is the accumulated gradient itself.
    accumulators: dict[str, Any] = {
        "optax_accum": oa.accumulate(optax.identity(), len(window), dtype=sum_dtype),
        "optax.MultiSteps": optax.MultiSteps(optax.identity(), len(window)),
    }
    errors = {}
    for name, tx in accumulators.items():
        state = tx.init(params)
        update = jax.jit(tx.update)
        for batch in window:
            grads, token_count = _grads_and_token_count(params, batch)
            mean_grads, state = update(grads, state, weight=token_count)
        difference = optax.tree.sub(mean_grads, full_batch_grads)
        errors[name] = float(optax.tree.norm(difference) / optax.tree.norm(full_batch_grads))
    return errors


def main() -> None:
    """Trains as the command line asks, and prints the report and the measurements."""
    args = parse_arguments()
    rows = load(args.text_file)
    held_out_count = np.clip(len(rows) // 10, 1, 128)
    held_out_rows, train_rows = np.split(rows, [held_out_count])
    lengths = (train_rows[:, 1:] != PAD).sum(axis=1)
    print(f"Training on {len(train_rows)} paragraphs of {lengths.min()} to {lengths.max()} bytes.")
    print("The first update waits for the model to compile.", flush=True)

    initial_params = init_params(args.bfloat16)
    with contextlib.ExitStack() as stack:
        try:
            checkpointer = None
            if args.checkpoint_dir:
                checkpointer = stack.enter_context(Checkpointer(args.checkpoint_dir, keep_last=3))
            params, history = train(initial_params, train_rows, args.updates, checkpointer)
        except (OSError, ValueError) as error:  # The checkpointer's errors name a cause and a fix.
            sys.exit(f"{error}\n{_RESUME_ADVICE}" if "bfloat16" in str(error) else str(error))
    print(f"\n{history.report()}\n")

    # The measurements are in float32, whatever the training used.
    initial_params = optax.tree.cast(initial_params, np.float32)
    params = optax.tree.cast(params, np.float32)
    loss_before = mean_loss(initial_params, held_out_rows)
    loss_after = mean_loss(params, held_out_rows)
    print(f"Held-out loss: {loss_before:.3f} before, {loss_after:.3f} after (nats a byte)")
    print("Distance from the full-batch gradient on one window, relative to its norm:")
    sum_dtype = "bfloat16" if args.bfloat16 else "float32"
    for name, distance in gradient_errors(params, train_rows, sum_dtype).items():
        print(f"  {name:<17} {distance:.1e}")
    if args.plot:
        history.plot(args.plot)
        print(f"Wrote {args.plot}")


if __name__ == "__main__":
    main()
