"""What packing and `map_where` each save when SmolLM2 learns to chat, with LoRA in float32."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

import optax_accum as oa
from benchmarks import heads, show, smollm
from benchmarks.measure import Contender, Json, compile_donating, optimizer, race
from benchmarks.transformer import PAD

ROWS, LENGTH, POSITIONS, CHUNK = 16, 96, 384, 64


def summed_loss(
    head: heads.Head,
    lora: Any,
    rows: Any,
    base: Any,
    segment_ids: Any = None,
    positions: Any = None,
) -> tuple[jax.Array, jax.Array]:
    mask = None if segment_ids is None else segment_ids[:, :, None] == segment_ids[:, None]
    x = smollm.hidden(base, rows["tokens"], positions, mask, lora)[:, :-1]
    labels = jnp.maximum(rows["labels"][:, 1:], PAD)
    return head(base["embed"], x, labels, CHUNK), jnp.sum(labels != PAD)


def contender(step: Any, lora: Any, *given: Any) -> Contender:
    program = compile_donating(step, lora, optimizer().init(lora), *given)
    return Contender(lambda *run: program(*run, *given)[:2], optimizer().init, [program])


def run(rounds: int = 5) -> Json:
    base, lora, batch = smollm.load(jnp.float32), smollm.adapters(), smollm.chats(ROWS, LENGTH)

    def peer(lora: Any, state: Any, batch: Any, base: Any) -> Any:
        grad = jax.grad(functools.partial(summed_loss, heads.all_logits), has_aux=True)
        total, count = optax.microbatch(grad, 1, POSITIONS // LENGTH)(lora, batch, base)
        updates, state = optimizer().update(optax.tree.scale(1 / count, total), state, lora)
        return optax.apply_updates(lora, updates), state

    def fused(head: heads.Head, **cut: Any) -> Any:
        def mean(*arguments: Any, **segments: Any) -> tuple[jax.Array, jax.Array]:
            total, count = summed_loss(head, *arguments, **segments)
            return total / count, count

        return oa.make_step(mean, optimizer(), **cut)

    packed = oa.Buckets(lambda x: x["tokens"] != smollm.PAD, [POSITIONS // 2], POSITIONS, pack=True)
    steps = {
        "optax.microbatch": peer,
        "make_step, map_where": fused(heads.selected, microbatch_size=POSITIONS // LENGTH),
        "make_step, packed": fused(heads.all_logits, buckets=packed),
        "make_step, both": fused(heads.selected, buckets=packed),
    }
    contenders = {name: contender(step, lora, batch, base) for name, step in steps.items()}
    return {
        "real": round((batch["tokens"] != smollm.PAD).mean(), 2),
        "labelled": round((batch["labels"] >= 0).mean(), 2),
        "MiB of temporaries": {
            name: x.programs[0].memory_analysis().temp_size_in_bytes >> 20
            for name, x in contenders.items()
        },
        "contenders": race(contenders, lora, rounds),
    }


if __name__ == "__main__":
    print(show.table(run()))
