"""A language model's head: its memory on one device, and its step's communication on eight."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks import data_parallel, heads, transformer
from benchmarks.accelerators import compilers
from benchmarks.hlo import Program
from benchmarks.measure import Json, size_in_bytes

POSITIONS, WIDTH, VOCABULARY, CHUNK = 8192, 2048, 151936, 512


def memory(compiler: str) -> Json:
    """The GiB that the loss and its gradients need, besides the arguments and the results."""

    def temporaries(head: heads.Head, trained: tuple[int, ...]) -> float:
        step = jax.jit(jax.value_and_grad(lambda *x: head(*x, CHUNK) / POSITIONS, trained))
        return step.lower(*arguments).compile().memory_analysis().temp_size_in_bytes / 2**30

    shapes = [jax.ShapeDtypeStruct((n, WIDTH), jnp.bfloat16) for n in (VOCABULARY, POSITIONS)]
    labels = jax.ShapeDtypeStruct((POSITIONS,), jnp.int32)
    arguments = compilers.abstract([*shapes, labels], compilers.mesh(compiler, 1))
    return {
        name: {"trained": temporaries(head, (0, 1)), "frozen": temporaries(head, (1,))}
        for name, head in heads.HEADS.items()
    }


def communication(compiler: str, devices: int = 8, steps: int = 8) -> Json:
    """In units of the parameters. A loop whose length follows the data counts as one iteration."""

    def count(head: heads.Head, how: str) -> Any:
        model = data_parallel.Model(functools.partial(heads.summed_loss, head, CHUNK), jnp.bfloat16)
        compiled = data_parallel.compile_step(how, model, devices, mesh, shapes, batch)
        program = Program(compiled.as_text())
        return {
            "communication": program.bytes_sent(devices) / size_in_bytes(shapes),
            "collectives in loops": program.collectives_in_loops(),
        }

    shapes = jax.eval_shape(lambda: transformer.init(transformer.Size(32768, 1024, 4), True))
    batch = jax.ShapeDtypeStruct((steps * devices, 2, 2048), jnp.int32)
    mesh = compilers.mesh(compiler, devices)
    return {
        f"{how}, {name}": count(heads.HEADS[name], how)
        for how in ("make_step with data_axis", "optax.microbatch")
        for name in ("all logits", "map_where", "map_where, summed")
    }
