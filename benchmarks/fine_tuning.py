"""What packing, `map_where` and `prefix` save on SmolLM2, with LoRA in float32."""

import argparse
import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

import optax_accum as oa
from benchmarks import heads, policies, show, smollm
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
    attend = policies.attention(segment_ids, max_length=LENGTH)
    x = smollm.hidden(base, rows["tokens"], positions, attend, lora)[:, :-1]
    labels = jnp.maximum(rows["labels"][:, 1:], PAD)
    return head(base["embed"], x, labels, CHUNK), jnp.sum(labels != PAD)


def contender(step: Any, lora: Any, *given: Any) -> Contender:
    program = compile_donating(step, lora, optimizer().init(lora), *given)
    return Contender(lambda *run: program(*run, *given)[:2], optimizer().init, [program])


def peer(summed: Any, size: int) -> Any:
    def step(lora: Any, state: Any, batch: Any, base: Any) -> Any:
        total, count = optax.microbatch(jax.grad(summed, has_aux=True), 1, size)(lora, batch, base)
        updates, state = optimizer().update(optax.tree.scale(1 / count, total), state, lora)
        return optax.apply_updates(lora, updates), state

    return step


def chat(rounds: int) -> Json:
    base, lora, batch = smollm.load(jnp.float32), smollm.adapters(), smollm.chats(ROWS, LENGTH)

    def fused(head: heads.Head, **split: Any) -> Any:
        def mean(*arguments: Any, **segments: Any) -> tuple[jax.Array, jax.Array]:
            total, count = summed_loss(head, *arguments, **segments)
            return total / count, count

        return oa.make_step(mean, optimizer(), **split)

    def token_losses(lora: Any, rows: Any, base: Any, *, segment_ids: Any, positions: Any) -> Any:
        attend = policies.attention(segment_ids, max_length=LENGTH)
        x = smollm.hidden(base, rows["tokens"], positions, attend, lora)[:, :-1]
        head, labels = functools.partial(heads.token_losses, base["embed"]), rows["labels"][:, 1:]
        return oa.map_where(head, x, labels, where=labels >= 0, chunk_size=CHUNK)

    def token_mean(lora: Any, losses: jax.Array, base: Any, batch: Any) -> jax.Array:
        return losses.mean(where=batch["labels"][:, 1:] >= 0)

    packed = oa.Buckets(lambda x: x["tokens"] != smollm.PAD, [POSITIONS // 2], POSITIONS, pack=True)
    steps = {
        "optax.microbatch": peer(
            functools.partial(summed_loss, heads.all_logits), POSITIONS // LENGTH
        ),
        "make_step, map_where": fused(heads.selected, microbatch_size=POSITIONS // LENGTH),
        "make_step, packed": fused(heads.all_logits, buckets=packed),
        "make_step, both": fused(heads.selected, buckets=packed),
        "make_step, both, as whole_batch": oa.make_step(
            oa.whole_batch(token_losses, token_mean), optimizer(), buckets=packed
        ),
        "make_step, both, check=False": fused(
            heads.selected, buckets=dataclasses.replace(packed, check=False)
        ),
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


def grpo(rounds: int) -> Json:
    """The first update on a rollout of 2 prompts with 8 answers each."""
    base, lora = smollm.load(jnp.float32), smollm.adapters()
    batch = policies.rollouts(2, 8, len(base["embed"]), smollm.PAD)

    def padded(lora: Any, rows: Any, base: Any) -> tuple[jax.Array, jax.Array]:
        x = smollm.hidden(base, rows["tokens"][:, :-1], lora=lora)
        losses = heads.token_losses(base["embed"], x, rows["tokens"][:, 1:])
        answer = rows["answer"][:, 1:]
        return (losses * rows["advantage"][:, None]).sum(where=answer), answer.sum()

    def log_probs(
        lora: Any, rows: Any, base: Any, *, segment_ids: Any, positions: Any, prefix_ids: Any
    ) -> jax.Array:
        attend = policies.attention(segment_ids, prefix_ids)
        x = smollm.hidden(base, rows["tokens"], positions, attend, lora)[:, :-1]
        head = functools.partial(heads.token_losses, base["embed"])
        labels, where = rows["tokens"][:, 1:], rows["answer"][:, 1:]
        return -oa.map_where(head, x, labels, where=where, chunk_size=4 * CHUNK)

    loss = oa.whole_batch(
        log_probs, lambda lora, values, base, batch: policies.dapo(lora, values, batch)
    )

    def ours(check: bool) -> Contender:
        trees = policies.packing(768, True, pad=smollm.PAD, check=check)
        return contender(oa.make_step(loss, optimizer(), buckets=trees), lora, batch, base)

    contenders = {
        "optax.microbatch": contender(peer(padded, 2), lora, batch, base),
        "make_step, prefix and map_where": ours(check=True),
        "the same with check=False": ours(check=False),
    }
    return {
        "padded": batch["tokens"].size,
        "distinct": policies.distinct(batch["tokens"], smollm.PAD),
        "contenders": race(contenders, lora, rounds),
    }


def main() -> None:
    jobs = {"chat": chat, "grpo": grpo}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fine_tuning", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=jobs, default=jobs)
    parser.add_argument("--rounds", type=int, default=5, help="default: 5")
    args = parser.parse_args()
    for name in args.only:
        print(f"\n## {name}\n\n{show.table(jobs[name](args.rounds))}", flush=True)


if __name__ == "__main__":
    main()
