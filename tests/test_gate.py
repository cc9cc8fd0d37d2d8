"""The fast path, read from the compiled program so that it cannot rot."""

import re

import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import hlo_computations

import optax_accum as oa

PARAMS = {f"w{i}": jax.ShapeDtypeStruct((512, 384), jnp.float32) for i in range(6)}
BYTES = 6 * 512 * 384 * 4
ADAM = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))


def compile_step(tx):
    def step(params, state, grads, weight):
        updates, state = tx.update(grads, state, params, weight=weight)
        return optax.apply_updates(params, updates), state

    state = jax.eval_shape(tx.init, PARAMS)
    return jax.jit(step, donate_argnums=(0, 1)).lower(PARAMS, state, PARAMS, 1.0).compile()


def copies(program):
    return len(re.findall(r"f32\[512,384\]\S* copy\(", program.as_text()))


@pytest.mark.parametrize(
    "inner",
    [
        ADAM,
        oa.dynamic_loss_scale(oa.track_norms(ADAM)),
        oa.dynamic_loss_scale(oa.skip_spikes(oa.track_norms(ADAM))),
    ],
    ids=["alone", "scaler and norms", "all"],
)
def test_no_parameter_sized_copy_and_one_temporary_tree(inner):
    program = compile_step(oa.accumulate(inner, 8))
    assert copies(program) == 0
    assert program.memory_analysis().temp_size_in_bytes <= 1.05 * BYTES
    assert " conditional(" in hlo_computations(program.as_text())["ENTRY"]


def test_the_check_sees_the_copies_of_multisteps():
    assert copies(compile_step(optax.MultiSteps(ADAM, 8))) > 0


def test_nested_gates_trace_the_optimizer_once():
    traces = []

    def count(grads, params):
        traces.append(1)
        return grads

    compile_step(oa.accumulate(oa.dynamic_loss_scale(oa.skip_spikes(optax.stateless(count))), 8))
    assert len(traces) == 1
