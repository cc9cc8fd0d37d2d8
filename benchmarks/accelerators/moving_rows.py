"""What it costs 8 devices to balance their rows, in MiB that one of them sends in a window."""

import jax
import jax.numpy as jnp

import optax_accum as oa
from benchmarks import transformer
from benchmarks.accelerators import compilers
from benchmarks.hlo import Program
from benchmarks.measure import Json, optimizer, peak_bytes, size_in_bytes

# A row has one column more than the model sees, for its last label.
DEVICES, ROWS, SHORT, LENGTH = 8, 512, 513, 1025


def run(compiler: str) -> Json:
    def lengths(rows: jax.Array) -> jax.Array:
        return (rows != transformer.PAD).sum(1)

    mesh, budget = compilers.mesh(compiler, DEVICES), 2 * DEVICES * LENGTH
    shapes = jax.eval_shape(lambda: transformer.init(transformer.Size(32768, 1024, 8), True))
    batch = compilers.abstract(jax.ShapeDtypeStruct((ROWS, LENGTH), jnp.int32), mesh, "data")
    carried = compilers.abstract((shapes, jax.eval_shape(optimizer().init, shapes)), mesh)
    splits = {
        "padded": {"microbatch_size": budget // LENGTH},
        "trimmed": {"buckets": oa.Buckets(lengths, (SHORT, LENGTH), budget)},
        "packed": {"buckets": oa.Buckets(lengths, [LENGTH], budget, pack=True)},
    }
    results: Json = {}
    for name, split in splits.items():
        step = oa.make_step(
            transformer.mean_loss,
            optimizer(),
            data_axis="data",
            compute_dtype=jnp.bfloat16,
            **split,
        )
        compiled = jax.jit(step, donate_argnums=(0, 1)).lower(*carried, batch).compile()
        program = Program(compiled.as_text())
        figures = {
            "communication": program.bytes_sent(DEVICES),
            "memory": peak_bytes(compiled),
            "batch": size_in_bytes(batch),
        }
        results[name] = {column: x / 2**20 for column, x in figures.items()}
        results[name]["collectives in loops"] = program.collectives_in_loops()
    return results
