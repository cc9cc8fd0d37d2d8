"""Compiles our steps and the peers' for an H100, or a TPU v5e, and checks the counts."""

import argparse
import concurrent.futures
import itertools
import json
import multiprocessing
import pathlib
import sys
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax

from benchmarks import show
from benchmarks.accelerators import (
    batches,
    compilers,
    frozen_base,
    growth,
    heads,
    host_memory,
    limits,
    low_memory,
    many_devices,
    moving_rows,
    optimizer_step,
    real_models,
    whole_step,
    wide_rows,
)
from benchmarks.measure import Json


class Part(NamedTuple):
    count: Callable[[str], Json]
    limits: Callable[[Json], limits.Limits]


def parts() -> dict[str, Part]:
    by_title = {"optimizer step": Part(optimizer_step.run, limits.optimizer_step)}
    for layout in whole_step.LAYOUTS:
        for layers in ("scanned", "unrolled"):
            case = {"layout": layout, "scanned": layers == "scanned"}
            by_title[f"whole step, {layout}, {layers}"] = Part(
                partial(whole_step.run, **case), partial(limits.whole_step, **case)
            )
    for model, devices in itertools.product(("MLP", "transformer"), (8, 64)):
        by_title[f"{model} on {devices} devices"] = Part(
            partial(many_devices.run, model=model, devices=devices),
            partial(limits.many_devices, devices=devices),
        )
    for title, devices in {"on one device": 1, "split over 8 devices": 8}.items():
        by_title[f"bfloat16 alone, {title}"] = Part(
            partial(low_memory.run, devices=devices), partial(limits.low_memory, devices=devices)
        )
    by_title["real models on 8 devices"] = Part(real_models.run, limits.real_models)
    by_title["a head, in GiB"] = Part(heads.memory, limits.head)
    by_title["a head on 8 devices"] = Part(heads.communication, limits.head_on_devices)
    by_title["frozen base, in units of its bytes"] = Part(frozen_base.run, limits.frozen_base)
    by_title["contrastive loss, in MiB"] = Part(batches.contrastive, limits.contrastive)
    by_title["buckets"] = Part(batches.buckets, limits.buckets)
    by_title["moving rows, in MiB"] = Part(moving_rows.run, limits.moving_rows)
    by_title["moments in host memory"] = Part(host_memory.run, limits.host_memory)
    by_title["attention on wide rows, in MiB"] = Part(wide_rows.attention, limits.wide_rows)
    by_title["a long sequence, in MiB"] = Part(wide_rows.long_sequence, limits.long_sequence)
    by_title["budget"] = Part(batches.budget, limits.budget)
    return by_title | {"growth": Part(growth.run, limits.growth)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accelerators", description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], metavar="TEXT", help="part of a title")
    parser.add_argument(
        "--compilers", nargs="+", type=str.upper, choices=compilers.NAMES, default=["H100"]
    )
    parser.add_argument("--out", type=pathlib.Path, default="build/accelerators", metavar="DIR")
    args = parser.parse_args()
    chosen = {title: part for title, part in parts().items() if any(x in title for x in args.only)}
    if not chosen:
        parser.error(f"--only {args.only!r} is in no title. They are: {'; '.join(parts())}")

    print(f"Counts from the compilers of jax {jax.__version__}, not timings. P is the parameters'")
    print("bytes. Bytes moved, copied and in collectives are one device's, over a window of 8.")
    results, exceeded = {}, []
    with concurrent.futures.ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        jobs = {
            title: {name: pool.submit(part.count, name) for name in args.compilers}
            for title, part in chosen.items()
        }
        for title, part in chosen.items():
            results[title] = {name: job.result() for name, job in jobs[title].items()}
            print(f"\n## {title}\n\n{show.counts(results[title])}", flush=True)
            exceeded += [
                f"{compiler}, {title}, {row}: {column} is {rows[row][column]:.2f}, over {limit:.2f}"
                for compiler, rows in results[title].items()
                for row, column, limit in part.limits(rows)
                if round(rows[row][column], 2) > round(limit, 2)
            ]
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / f"jax-{jax.__version__}.json").write_text(json.dumps(results, indent=1) + "\n")
    if exceeded:
        sys.exit("\n".join(["\nThese figures are over their limits:", *exceeded]))
    print(f"\nEvery figure for the {' and the '.join(args.compilers)} is within its limit.")


if __name__ == "__main__":
    main()
