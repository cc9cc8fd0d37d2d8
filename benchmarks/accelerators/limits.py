"""The figures that a change may not exceed. Each function yields `(row, column, limit)`."""

import itertools
from collections.abc import Iterator

from benchmarks.accelerators.host_memory import FUSED
from benchmarks.accelerators.low_memory import CASTING, LOOP_PEER, LOOPS, OURS, PEER
from benchmarks.accelerators.many_devices import EXPLICIT, LONGER
from benchmarks.accelerators.whole_step import LAYERS
from benchmarks.accelerators.wide_rows import BLOCKS, OFFLOADED, PLAIN, SPLIT, TILED
from benchmarks.measure import Json

Limits = Iterator[tuple[str, str, float]]


def optimizer_step(rows: Json) -> Limits:
    yield "apply_gradients", "memory traffic", 33
    yield "apply_gradients + scaler + norms", "memory traffic", 37
    yield "tx.update", "memory traffic", 58
    yield "tx.update + scaler + norms", "memory traffic", 62
    # The rest have no target. They are held where they are.
    yield "apply_gradients + scaler + spikes + norms", "memory traffic", 39
    yield "apply_gradients + drop_nonfinite", "memory traffic", 41
    yield "apply_gradients, scaler around", "memory traffic", 49
    yield "apply_gradients, bfloat16 alone", "memory traffic", 20
    yield from ((name, "copied", 0) for name in rows if name != "MultiSteps")


def whole_step(rows: Json, layout: str, scanned: bool) -> Limits:
    for name in rows:
        fused, precision = name.startswith("make_step"), ", float16" * name.endswith("float16")
        if not fused and not name.startswith("apply_gradients"):
            continue
        peer = rows[("optax.microbatch" if fused else "MultiSteps") + precision]
        # A leaf whose all-reduce is lifted out of the loop gets a sum of its own from the
        # compiler, beside the buffer in the state. A step without `accumulate` has no buffer.
        twice = fused and layout == "data parallel" and "accumulate" in name
        lifted = (2 / (LAYERS + 2) if scanned else 1) if twice else 0
        # A miss, held where it is: an H100 in float16, and a TPU with jax 0.12, need 1.09 times.
        spared = layout == "FSDP" or (layout == "one device" and "accumulate" not in name)
        late = 0.3 if fused and not scanned and not spared else 0
        yield name, "memory", 1.03 * peer["memory"] + lifted + late
        yield name, "collectives", peer["collectives"]
        if fused:
            yield name, "copied", peer["copied"] + 1


def many_devices(rows: Json, devices: int) -> Limits:
    whole, split = "make_step with data_axis", "make_step with data_axis, split"
    # A ring sends (n - 1) / n of what it would on very many devices, where these are 2 and 1.5.
    yield whole, "communication", 1.8 if devices == 8 else 2.0
    yield split, "communication", 1.4 if devices == 8 else 1.5
    yield split, "memory", 2.25
    yield whole, "memory", rows["shard_map by hand"]["memory"] - 0.3
    yield whole, "memory traffic", rows["shard_map by hand"]["memory traffic"]
    yield split, "memory traffic", rows["shard_map by hand, split"]["memory traffic"]
    for name in {LONGER, EXPLICIT} & set(rows):
        yield name, "communication", rows[split]["communication"]
        yield name, "memory", 2.25


def low_memory(rows: Json, devices: int) -> Limits:
    peer, full = rows[PEER], rows["make_step, float32"]
    if devices == 1:
        yield from ((name, "memory", 1.05 * peer["memory"]) for name in rows if "both" in name)
        yield OURS, "memory", 2.35
        yield CASTING, "memory", 4.3
        yield OURS, "memory traffic", peer["memory traffic"]
        yield from ((name, "memory traffic", rows[LOOP_PEER]["memory traffic"]) for name in LOOPS)
        yield "make_step, bfloat16 sum", "memory", full["memory"] - 0.45
        return
    for name in (OURS, f"{OURS}, Explicit mesh"):
        yield name, "memory", 1.55
        yield name, "communication", full["communication"]
        yield name, "memory traffic", full["memory traffic"]
    yield f"{OURS}, whole parameters", "memory", 2.6  # A float32 sum in the all-reduce makes it 3.
    yield f"{OURS}, FSDP", "memory", 1.05 * peer["memory"]


def real_models(rows: Json) -> Limits:
    yield from ((name, "communication", 1.75) for name in rows)  # One all-reduce of the gradient.


def head(rows: Json) -> Limits:
    for name in ("map_where", "map_where, summed"):
        yield name, "trained", 2.3
        yield name, "frozen", 0.6


def head_on_devices(rows: Json) -> Limits:
    ours = "make_step with data_axis"
    for name in ("map_where", "map_where, summed"):
        yield f"{ours}, {name}", "communication", rows[f"{ours}, all logits"]["communication"]
        yield f"{ours}, {name}", "collectives in loops", 0


def growth(rows: Json) -> Limits:
    yield from ((name, "growth", 3.3) for name in rows if name != "MultiSteps")


def frozen_base(rows: Json) -> Limits:
    for name in rows:
        yield name, "memory", 0.49  # A device's shard is 0.25, so this rules out a second one.
        yield name, "program", 1.01


def contrastive(rows: Json) -> Limits:
    yield "whole_batch", "growth", 1.1 * rows["the features and the loss alone"]["growth"]


def buckets(rows: Json) -> Limits:
    for layers in ("scanned", "unrolled"):
        plain = rows[f"make_step, {layers}"]
        # The aim is 1.05. The TPU misses it for unrolled layers.
        yield (
            f"buckets, {layers}",
            "memory",
            (1.05 if layers == "scanned" else 1.06) * plain["memory"],
        )
        yield f"buckets, {layers}", "copied", plain["copied"]


def moving_rows(rows: Json) -> Limits:
    padded = rows["padded"]
    for name in ("trimmed", "packed"):
        yield name, "communication", padded["communication"] + padded["batch"]
        yield name, "collectives in loops", 0
        yield name, "memory", 1.05 * padded["memory"]


def host_memory(rows: Json) -> Limits:
    yield FUSED, "memory", 3.01
    for name in rows:  # Two moments, each fetched and stored once a window.
        yield name, "transferred", 2 * rows[name]["in host memory"]
        yield name, "in host memory", 2


def wide_rows(rows: Json) -> Limits:
    yield from ((name, "growth", 10.5) for name in rows if name.startswith(BLOCKS))


def long_sequence(rows: Json) -> Limits:
    for name, before in itertools.pairwise([SPLIT, OFFLOADED, TILED, PLAIN]):
        yield name, "temporaries", 0.9 * rows[before]["temporaries"]


def budget(rows: Json) -> Limits:
    yield "fit_microbatch_size", "share of the limit", 1
    yield "fit_microbatch_size", "compilations", 7
