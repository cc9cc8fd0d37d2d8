"""What is timed against what, on which model and batch."""

import functools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp

import optax_accum as oa
from benchmarks import heads, transformer
from benchmarks.gpu import contenders, model
from benchmarks.measure import Contender
from benchmarks.transformer import PAD, Size


class Race(NamedTuple):
    """The `params` that all start from, and a function that compiles each contender.

    A timing spans `updates` calls in a row, so that the host can run ahead of the device.
    """

    params: Any
    builders: dict[str, Callable[[], Contender]]
    updates: int = 1


class Sizes(NamedTuple):
    """The models, and `rows`: how many rows of `length` positions a full microbatch has."""

    usual: Size
    large_vocabulary: Size
    small: Size
    rows: int
    length: int


SIZES = {
    "full": Sizes(Size(50304, 1024, 24), Size(151936, 1024, 24), Size(4096, 128, 2), 8, 1024),
    "tiny": Sizes(Size(256, 64, 1), Size(512, 64, 1), Size(256, 64, 1), 2, 256),
}
MICROBATCHES = 8


@functools.cache
def _params(size: Size) -> Any:
    return transformer.init(size, scanned=True)


def _is_real(batch: model.Batch) -> Any:
    return batch["tokens"] != PAD


def whole_step(size: Size, rows: int, length: int, updates: int = 1) -> Race:
    """Full rows, with nothing to skip. A microbatch is `[rows, length]`."""
    params, batch = _params(size), model.random_text(MICROBATCHES * rows, length, size.vocabulary)
    builders = {
        "MultiSteps": partial(contenders.multi_steps, params, batch, rows),
        "optax.microbatch": partial(contenders.microbatch, params, batch, rows),
        "two programs": partial(contenders.two_programs, params, batch, rows),
        "apply_gradients": partial(contenders.apply_gradients, params, batch, rows),
        "make_step": partial(contenders.fused, params, batch, microbatch_size=rows),
    }
    return Race(params, builders, updates)


def float16(sizes: Sizes) -> Race:
    """Our dynamic loss scale, against a fixed one. A CPU has no attention in float16."""
    params, rows = _params(sizes.usual), sizes.rows
    batch = model.random_text(MICROBATCHES * rows, sizes.length, sizes.usual.vocabulary)
    builders = {
        "optax.microbatch": partial(contenders.microbatch, params, batch, rows, dtype=jnp.float16),
        "make_step": partial(
            contenders.fused, params, batch, dtype=jnp.float16, microbatch_size=rows
        ),
    }
    return Race(params, builders)


def ragged(sizes: Sizes) -> Race:
    """Real text that is padded to 512 positions: trimming and packing."""
    params, max_tokens = _params(sizes.usual), sizes.rows * sizes.length
    rows = max_tokens // 512
    batch = model.paragraphs(32 * rows)

    def prepacked_loss(params: Any, part: model.Batch) -> Any:
        return model.summed_loss(params, part, segment_ids=part["segment_ids"])

    def ours(loss_fn: Any, widths: list[int], **options: Any) -> Callable[[], Contender]:
        buckets = oa.Buckets(_is_real, widths, max_tokens, **options)
        return partial(contenders.fused, params, batch, loss_fn, buckets=buckets)

    prepacked = model.packed_on_the_host(batch, rows)
    whole = oa.whole_batch(model.token_losses, model.token_mean)
    builders = {
        "optax.microbatch": partial(contenders.microbatch, params, batch, rows),
        "packed on the host": partial(
            contenders.microbatch, params, prepacked, rows, prepacked_loss
        ),
        "make_step, trimmed": ours(model.mean_loss, [64, 128, 256, 512]),
        "make_step, packed": ours(model.mean_loss, [512], pack=True),
        "make_step, packed, whole_batch": ours(whole, [512], pack=True),
        "make_step, packed, no check": ours(model.mean_loss, [512], pack=True, check=False),
    }
    return Race(params, builders)


def head(sizes: Sizes, labelled: float) -> Race:
    """A large vocabulary, where the share `labelled` of the positions has a label."""
    size, rows = sizes.large_vocabulary, sizes.rows
    params = _params(size)
    batch = model.random_text(MICROBATCHES * rows, sizes.length, size.vocabulary, labelled)
    small_chunk, large_chunk = sizes.length // 2, sizes.length * 2

    def ours(name: str, chunk_size: int) -> Callable[[], Contender]:
        loss_fn = partial(model.mean_loss, head=heads.HEADS[name], chunk_size=chunk_size)
        return partial(contenders.fused, params, batch, loss_fn, microbatch_size=rows)

    chunked = partial(model.summed_loss, head=heads.scanned_chunks, chunk_size=large_chunk)
    builders = {
        "optax.microbatch": partial(contenders.microbatch, params, batch, rows),
        f"a scan of chunks of {large_chunk}": partial(
            contenders.microbatch, params, batch, rows, chunked
        ),
        f"make_step, map_where, {large_chunk}": ours("map_where", large_chunk),
        f"make_step, map_where, summed, {large_chunk}": ours("map_where, summed", large_chunk),
        f"make_step, map_where, summed, {small_chunk}": ours("map_where, summed", small_chunk),
    }
    return Race(params, builders)


def trees(sizes: Sizes) -> Race:
    """Prompts with 8 answers each: prefix trees, against padded rows."""
    params, max_tokens = _params(sizes.usual), 8 * sizes.length
    batch = model.rollouts(4 * sizes.rows, sizes.usual.vocabulary, scale=sizes.length // 256)
    longest = batch["tokens"].shape[1]

    def ours(width: int, max_length: int | None) -> Callable[[], Contender]:
        encode = partial(model.token_losses, max_length=max_length)
        buckets = oa.Buckets(_is_real, [width], max_tokens, pack=True, prefix=True)
        loss_fn = oa.whole_batch(encode, model.token_mean)
        return partial(contenders.fused, params, batch, loss_fn, buckets=buckets)

    builders = {
        "optax.microbatch": partial(contenders.microbatch, params, batch, 8),
        f"make_step, trees in {max_tokens // 2}": ours(max_tokens // 2, longest),
        f"make_step, trees in {max_tokens}": ours(max_tokens, longest),
        f"make_step, trees in {max_tokens}, square mask": ours(max_tokens, None),
    }
    return Race(params, builders)


def by_name(sizes: Sizes) -> dict[str, Callable[[], Race]]:
    """Returns a function for each race, by the name that `--only` takes."""
    return {
        "step": partial(whole_step, sizes.usual, sizes.rows, sizes.length),
        "step-one-row": partial(whole_step, sizes.usual, 1, sizes.length),
        "step-small-model": partial(whole_step, sizes.small, sizes.rows, 64, updates=20),
        "float16": partial(float16, sizes),
        "ragged": partial(ragged, sizes),
        "head-quarter": partial(head, sizes, 0.25),
        "head-all": partial(head, sizes, 1.0),
        "trees": partial(trees, sizes),
    }
