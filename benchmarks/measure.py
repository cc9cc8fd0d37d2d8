"""Timing contenders against each other, and checking that they do the same work."""

import dataclasses
import os
import platform
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

Json = dict[str, Any]


@dataclasses.dataclass
class Contender:
    """`window(params, state)` does one whole update, with the compiled `programs`.

    `beside` has further programs, each with the arrays that stay in memory while it runs.
    """

    window: Callable[[Any, Any], tuple[Any, Any]]
    init: Callable[[Any], Any]
    programs: list[Any]
    extra: Json = dataclasses.field(default_factory=dict)
    beside: list[tuple[Any, Any]] = dataclasses.field(default_factory=list)


def machine() -> str:
    """Returns the names of the device and the host's processor, and the versions that matter."""
    return (
        f"{jax.devices()[0].device_kind}, {os.cpu_count()} {platform.machine()} cores, "
        f"jax {jax.__version__}, optax {optax.__version__}"
    )


def optimizer() -> optax.GradientTransformation:
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))


def compile_donating(fn: Callable[..., Any], *args: Any, donate: tuple[int, ...] = (0, 1)) -> Any:
    return jax.jit(fn, donate_argnums=donate).lower(*args).compile()


def size_in_bytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def quartiles(values: Any) -> Json:
    return dict(zip(("q1", "median", "q3"), np.percentile(values, [25, 50, 75]).tolist()))


def peak_bytes(program: Any) -> int:
    """Arguments, results and temporaries on one device, by XLA's own account."""
    s = program.memory_analysis()
    results = s.output_size_in_bytes - s.alias_size_in_bytes
    return s.argument_size_in_bytes + results + s.temp_size_in_bytes


def memory(contender: Contender, params: Any) -> Json:
    """The peak of the hungriest program, in units of the parameters' bytes."""
    peaks = [
        peak_bytes(program) + size_in_bytes(resident) for program, resident in contender.beside
    ]
    return {"peak": max(*peaks, *map(peak_bytes, contender.programs), 0) / size_in_bytes(params)}


def race(
    contenders: dict[str, Contender], params: Any, rounds: int, agree: bool = True, updates: int = 1
) -> Json:
    """Times `updates` windows of each contender a round, in a new order each round.

    `speedup[other]` is taken within each round, so that drift of the machine cancels. Unless
    `agree` is false, all must make the same update.
    """
    runs, results, reference = {}, {}, None
    for name, contender in contenders.items():
        donated = jax.tree.map(jnp.copy, params)
        runs[name] = contender.window(donated, contender.init(donated))
        # Adam's update hides the gradient's size, so its first moment is compared too.
        first = (
            optax.tree.sub(runs[name][0], params),
            jax.tree.map(jnp.copy, _moment(runs[name][1])),
        )
        reference = reference or first
        errors = [_distance(a, b) for a, b in zip(first, reference)]
        if agree and not (errors[0] < 1e-2 and errors[1] < 1e-4):
            raise AssertionError(f"{name} makes another update: relative errors {errors}")
        results[name] = {"update_error": errors[0], "gradient_error": errors[1]}
        results[name] |= memory(contender, params) | contender.extra

    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    rng = np.random.default_rng(0)
    for _ in range(rounds):
        for name in rng.permutation(list(contenders)):
            start = time.perf_counter()
            for _ in range(updates):
                runs[name] = contenders[name].window(*runs[name])
            jax.block_until_ready(runs[name])
            seconds[name].append((time.perf_counter() - start) / updates)
    for name, times in seconds.items():
        results[name]["seconds"] = quartiles(times)
        results[name]["speedup"] = {k: quartiles(np.divide(t, times)) for k, t in seconds.items()}
    return results


def bandwidth(tree: Any, rounds: int = 30) -> float:
    """Bytes a second moved by an in-place `a += b` on arrays like these."""
    add = jax.jit(optax.tree.add, donate_argnums=0)
    total, times = add(optax.tree.zeros_like(tree), tree), []
    for _ in range(rounds):
        start = time.perf_counter()
        total = jax.block_until_ready(add(total, tree))
        times.append(time.perf_counter() - start)
    return 3 * size_in_bytes(tree) / float(np.median(times))


def _moment(state: Any) -> Any:
    return optax.tree.get(state, "mu")


def _distance(a: Any, b: Any) -> float:
    return float(optax.tree.norm(optax.tree.sub(a, b)) / optax.tree.norm(b))
