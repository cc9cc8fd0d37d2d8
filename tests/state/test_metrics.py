import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import feed, make_batch, make_params, micro_step
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.summary import Writer
from tensorboard.util.tensor_util import make_ndarray

import optax_accum as oa

SGD = optax.sgd(0.1)


def test_absent_wrappers_are_none_and_present_ones_are_found_anywhere():
    tx = optax.chain(optax.identity(), optax.masked(oa.accumulate(SGD, 4), True))
    m = oa.metrics({"train": [tx.init(make_params())]})
    assert (m.precision, m.step, m.noise_scale, m.total_spikes) == (None,) * 4
    assert dataclasses.astuple(m.accumulation) == (0, 0, 4, 3, 8 * 12 + 12 + 12 * 4)
    m = oa.metrics(oa.dynamic_loss_scale(SGD).init(0.0))
    assert (m.window, m.accumulation, m.precision.loss_scale) == (None, None, 65536)


def test_dtypes_and_sizes_stay_static_through_jit():
    params = [jax.ShapeDtypeStruct((70_000, 1_000_000), jnp.bfloat16)]
    for steps in (1, 2):
        tx = oa.accumulate(oa.dynamic_loss_scale(SGD, compute_dtype=jnp.bfloat16), steps)
        m = jax.eval_shape(lambda p, tx=tx: oa.metrics(tx.init(p)), params)
        assert m.accumulation.total_param_elements == 70 * 10**9
        assert m.window.dtype == jnp.float32 == m.window.dtype != jnp.float16
        assert jnp.dtype(m.precision.compute_dtype) == jnp.bfloat16


@pytest.mark.parametrize("weight", [2**31 - 1, float(2**34 + 2**11), 4099.25])
def test_lifetime_weight_is_exact_without_x64(weight):
    tx, calls = oa.accumulate(SGD, 3), 5000
    state = jax.lax.fori_loop(
        0, calls, lambda _, s: tx.update(1.0, s, weight=jnp.asarray(weight))[1], tx.init(0.0)
    )
    assert float(oa.metrics(state).lifetime_weight) == calls * weight


def test_lifetime_weight_is_read_as_a_number_under_jit():
    state = feed(oa.accumulate(SGD, 3), [(1, 500)])[1][0]
    assert jax.jit(lambda state: oa.metrics(state).flat()["lifetime_weight"])(state) == 500


def test_counters_saturate():
    tx, top = oa.accumulate(SGD, 1), jnp.int32(2**31 - 1)
    state = optax.tree.set(tx.init(0.0), total_updates=top - 1, total_micro_batches=top)
    m = oa.metrics(feed(tx, [(1, 1), (1, 1), (1, 1e30), (1, 1e30)], state)[1][-1])
    assert m.accumulation.total_updates == m.accumulation.total_micro_batches == top
    assert int(m.lifetime_weight) == 2**64 - 1


def test_the_flat_view_goes_through_tensorboard(tmp_path):
    inner = oa.track_norms(SGD, oa.by_path, learning_rates=0.1)
    tx = oa.accumulate(oa.dynamic_loss_scale(inner, oa.LossScaleConfig(64.0)), 1)
    params, batch = make_params(), make_batch(4)
    flat = oa.metrics(jax.jit(micro_step(tx))(params, tx.init(params), batch)[1]).flat()
    writer = Writer(str(tmp_path))
    for name, value in flat.items():
        writer.add_scalar(name, value, step=1)
    writer.close()

    events = EventAccumulator(str(tmp_path)).Reload()
    read = {
        tag: make_ndarray(events.Tensors(tag)[0].tensor_proto) for tag in events.Tags()["tensors"]
    }
    assert read == flat
    assert (read["loss_scale"], read["lifetime_weight"]) == (64, batch["mask"].sum())
    assert read["parameter_norm/body/w"] == pytest.approx(np.linalg.norm(params["body"]["w"]))


def test_an_absent_or_ambiguous_state_is_named():
    for read in (oa.metrics, oa.inner_state):
        with pytest.raises(ValueError, match="holds no optax_accum state"):
            read(make_params())
        with pytest.raises(ValueError, match="side by side"):
            read([oa.accumulate(SGD, 2).init(0.0)] * 2)
