"""Trains a small transformer on ragged text, in float16 or in bfloat16 alone."""

import argparse
import contextlib
import importlib.util
import pathlib
import sys

import numpy as np
import optax

from optax_accum.checkpoint import Checkpointer
from optax_accum.demo._measure import gradient_errors, mean_loss
from optax_accum.demo._text import PAD, read_paragraphs
from optax_accum.demo._train import init_params, train

_SAME_FLAG = "To resume a run, pass --bfloat16 if and only if it was started with that."


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m optax_accum.demo", description=__doc__)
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


def main() -> None:
    args = parse_arguments()
    rows = load(args.text_file)
    held_out, rows = np.split(rows, [np.clip(len(rows) // 10, 1, 128)])
    lengths = (rows[:, 1:] != PAD).sum(axis=1)
    print(f"Training on {len(rows)} paragraphs of {lengths.min()} to {lengths.max()} bytes.")
    print("The first update waits for the model to compile.", flush=True)

    first = init_params(args.bfloat16)
    with contextlib.ExitStack() as stack:
        try:
            folder = args.checkpoint_dir
            saver = folder and stack.enter_context(Checkpointer(folder, keep_last=3))
            params, history = train(first, rows, args.updates, saver)
        except (OSError, ValueError) as error:  # The checkpointer's, which name cause and fix.
            sys.exit(f"{error}\n{_SAME_FLAG}" if "bfloat16" in str(error) else str(error))

    first, params = optax.tree.cast((first, params), np.float32)
    print(f"\n{history.report()}\n")
    before, after = mean_loss(first, held_out), mean_loss(params, held_out)
    print(f"Held-out loss: {before:.3f} before, {after:.3f} after (nats a byte)")
    print("Distance from the full-batch gradient on one window, relative to its norm:")
    sum_dtype = "bfloat16" if args.bfloat16 else "float32"
    for name, distance in gradient_errors(params, rows, sum_dtype).items():
        print(f"  {name:<17} {distance:.1e}")
    if args.plot:
        history.plot(args.plot)
        print(f"Wrote {args.plot}")


if __name__ == "__main__":
    main()
