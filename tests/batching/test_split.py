import re

import jax
import numpy as np
import optax
import pytest
from helpers import (
    assert_close,
    full_batch,
    make_batch,
    make_mesh,
    make_params,
    mean_loss,
    momentum,
    place,
    run_step,
)

import optax_accum as oa

SGD = optax.sgd(1.0)


@pytest.mark.parametrize(
    ("rows", "steps", "size", "microbatches"),
    [
        (12, 4, None, 4),
        (14, 4, None, 4),
        (3, 8, None, 3),
        (14, 2, 4, 4),
        (5, 1, 2, 3),
        (5, 1, 9, 1),
    ],
)
def test_any_split_gives_the_full_batch_update(rows, steps, size, microbatches):
    batch = make_batch(rows, lengths=np.arange(rows) % 4 * 3)
    params, _, m = run_step(oa.accumulate(momentum(), steps), batch, microbatch_size=size)
    assert_close(params, full_batch(momentum(), make_params(), [batch]), start=make_params())
    assert (m.weight, m.accumulation.total_micro_batches) == (batch["mask"].sum(), microbatches)
    assert m.loss == pytest.approx(mean_loss(make_params(), batch)[0])


@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize(("rows", "size"), [(32, None), (28, None), (28, 8)])
def test_a_sharded_batch_is_not_moved(explicit, rows, size):
    tx, mesh, batch = oa.accumulate(SGD, 4), make_mesh((4,), explicit=explicit), make_batch(rows)
    params = place(make_params(), mesh)
    args = params, oa.init_sharded(tx, params), place(batch, mesh, "data")
    with jax.set_mesh(mesh):
        step = jax.jit(oa.make_step(mean_loss, tx, microbatch_size=size)).lower(*args).compile()
    assert not re.search("all-gather|all-to-all|collective-permute", step.as_text())
    assert_close(step(*args)[0], full_batch(SGD, make_params(), [batch]), start=params)


def test_unequal_rows_are_named():
    with pytest.raises(ValueError, match=r"batch\['x'\] has 4, batch\['y'\] has 3"):
        run_step(oa.accumulate(SGD, 2), make_batch(4) | {"y": np.ones(3)})
