"""Finding the largest microbatch that fits, from the compiler's account of memory."""

import functools
import itertools
import math
import os
import re
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from optax_accum._batching.batch_arrays import count_rows, divisors
from optax_accum._util import checks
from optax_accum._util.trees import Tree

# The share of a device's memory that is left for fragmentation and for the next batch.
_MARGIN = 0.1


def fit_microbatch_size(
    build: Callable[[int], Any],
    params: Tree,
    state: Tree,
    batch: Tree,
    *args: Tree,
    memory_limit: float | None = None,
    sizes: Iterable[int] | None = None,
    **kwargs: Any,
) -> int:
    """Returns the largest of `sizes` whose compiled step fits in each device's memory.

    Nothing is run. A step's memory is the compiler's account of its arguments, results and
    temporaries, and the arrays that the loss closes over. The search compiles a few sizes only. It
    allows for a size that needs more than the next one up, or than a larger one that divides the
    batch or its shards.

    Args:
        build: `build(size)` returns your step, jitted as you will run it, with its donation.
        params: The step's first argument. Any argument may be a `jax.ShapeDtypeStruct`.
        state: Its second.
        batch: Its third.
        *args: Any others.
        memory_limit: In bytes a device. By default, nine tenths of what JAX may use on the device
            that the step is compiled for. Pass it for a device that is not attached.
        sizes: What `build` may get, such as values of `max_tokens`. By default, numbers of rows
            that suit the batch and its shards under `jit`.
        **kwargs: The step's keywords, such as `key`.

    Raises:
        ValueError: If no size fits. It says by how much the smallest is over.

    Example:
        >>> import jax, jax.numpy as jnp, optax, optax_accum as oa
        >>> tx, params = oa.accumulate(optax.sgd(0.1)), jnp.ones((8, 4096))
        >>> loss_fn = lambda p, x: (jnp.tanh(x @ p).mean(), len(x))
        >>> build = lambda size: jax.jit(oa.make_step(loss_fn, tx, microbatch_size=size))
        >>> batch = jax.ShapeDtypeStruct((1024, 8), jnp.float32)
        >>> oa.fit_microbatch_size(build, params, tx.init(params), batch, memory_limit=2**30)
        1024
    """
    if memory_limit is not None:
        checks.check_number("memory_limit", memory_limit)
    rows = count_rows(batch)
    sizes = _default_sizes(batch, rows) if sizes is None else list(sizes)
    if not sizes:
        raise ValueError("`sizes` is empty. Pass one or more, or leave it out.")
    for size in sizes:
        checks.check_count("size", size)
    sizes = sorted(set(map(int, sizes)))

    @functools.cache
    def excess(size: int) -> tuple[float, str]:
        """Returns by how many bytes the step is over the limit, and a phrase that says so."""
        step = build(size)
        if not hasattr(step, "lower"):
            raise TypeError("`build` must return a jitted step, as in jax.jit(make_step(...)).")
        try:
            compiled = step.lower(params, state, batch, *args, **kwargs).compile()
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            # A TPU's compiler rejects a program that is too large for the chip.
            return math.inf, f"is rejected by the compiler: {str(error).splitlines()[0]}"
        # The wrappers of NNX hold JAX's own object.
        compiled = getattr(compiled, "compiled", compiled)
        needed = _peak_memory(compiled)
        limit = memory_limit or _usable_memory(compiled)
        description = (
            f"needs {_format_bytes(needed)}, which is {_format_bytes(needed - limit)} over "
            f"{_format_bytes(limit)}"
        )
        return needed - limit, description

    def fits(size: int) -> bool:
        return excess(size)[0] <= 0

    if fits(sizes[-1]):  # Without a loop, the whole batch may need less than a part of it.
        return sizes[-1]
    # A remainder has activations of its own, and a size that does not divide over the shards is
    # not split among them. Either may need more than a larger size, so each kind is searched apart.
    shards = rows // _rows_in_a_shard(batch, rows)
    best = 0
    for kind in itertools.product((False, True), repeat=2):
        of_this_kind = [size for size in sizes if (size % shards > 0, rows % size > 0) == kind]
        best = max(best, _largest_that_fits([size for size in of_this_kind if size > best], fits))
    if not best:
        raise ValueError(
            f"No size fits. The smallest, {sizes[0]}, {excess(sizes[0])[1]}. Donate the parameters "
            "and the state, use jax.checkpoint in the model, shard it over more devices, or store "
            "it in bfloat16 with stochastic_rounding."
        )
    return best


def _largest_that_fits(sizes: list[int], fits: Callable[[int], bool]) -> int:
    """Returns the largest of the ascending `sizes` that `fits`, or 0 if none does.

    It bisects. Memory does not always grow with the size, so it believes a failure only if the next
    size fails too.
    """
    low, high = -1, len(sizes)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if fits(sizes[middle]) else (low, middle)
    if high + 1 < len(sizes) and fits(sizes[high + 1]):
        return max(sizes[high + 1], _largest_that_fits(sizes[high + 2 :], fits))
    return sizes[low] if low >= 0 else 0


def _rows_in_a_shard(batch: Tree, rows: int) -> int:
    """Returns the fewest rows that one device holds of any array of a batch of `rows`."""
    shardings = [(getattr(x, "sharding", None), np.shape(x)) for x in jax.tree.leaves(batch)]
    return min(s.shard_shape(shape)[0] if s else rows for s, shape in shardings)


def _default_sizes(batch: Tree, rows: int) -> list[int]:
    """Returns the sizes of microbatch to try for a batch of so many `rows`.

    They are those that divide each shard's rows, with powers of two where those are far apart.
    """
    shard_rows = _rows_in_a_shard(batch, rows)
    dividing = divisors(shard_rows)
    powers = [2**n for n in range(shard_rows.bit_length())]
    in_between = [n for n in powers if not any(n <= size < 2 * n for size in dividing)]
    return [rows // shard_rows * size for size in dividing + in_between]


def _peak_memory(compiled: Any) -> int:
    """Returns a `compiled` step's peak memory on one device, in bytes, with its constants."""
    account = compiled.memory_analysis()
    results = account.output_size_in_bytes - account.alias_size_in_bytes
    buffers = account.argument_size_in_bytes + results + account.temp_size_in_bytes
    # The compiler's account leaves the constants out.
    return buffers + _constant_bytes(compiled.as_text())


def _constant_bytes(program: str) -> int:
    """Returns the bytes of the arrays that are built into the HLO text `program`."""
    constants = re.findall(r"= [a-z]+(\d*)\w*\[([\d,]+)\]\S* constant\(\{\.\.\.\}\)", program)
    sizes = [int(bits or 8) * math.prod(map(int, shape.split(","))) for bits, shape in constants]
    return sum(sizes) // 8


def _usable_memory(compiled: Any) -> float:
    """Returns the bytes that a step may take on one of its devices, less a margin.

    It raises `ValueError` if the device does not report its memory.
    """
    devices = jax.tree.leaves(compiled.output_shardings)[0].device_set
    attached = [device for device in jax.local_devices() if device in devices]
    if attached and attached[0].platform == "cpu":
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / len(attached)
    else:
        memory = (attached[0].memory_stats() or {}).get("bytes_limit", 0) if attached else 0
    if not memory:
        raise ValueError(
            f"The memory of this {next(iter(devices)).device_kind} cannot be read from here. Pass "
            "memory_limit, in bytes a device."
        )
    return (1 - _MARGIN) * memory


def _format_bytes(size: float) -> str:
    """Returns a `size` in bytes as text, such as "1.5 GiB"."""
    if size < 2**20:
        return f"{size:.0f} bytes"
    unit, name = (2**30, "GiB") if size >= 2**30 else (2**20, "MiB")
    return f"{size / unit:.4g} {name}"
