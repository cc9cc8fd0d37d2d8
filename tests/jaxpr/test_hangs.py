"""Programs that could hang run in a process of their own."""

import jax
import numpy as np
import optax
import pytest
from helpers import ROOT, finish, make_mesh, place, start_python

import optax_accum as oa
from optax_accum._jaxpr import walk


@pytest.mark.parametrize("program", ["negatives", "split_vocabulary"])
def test_it_ends_with_the_whole_batchs_update(program):
    process = start_python(ROOT / "tests/programs/might_hang.py", program, devices=4)
    assert finish(process).endswith("done\n")


@pytest.mark.parametrize("named", [False, True])
def test_beside_a_model_axis_the_loops_of_map_where_still_follow_the_mask(named):
    def loss_fn(scale, mask):
        mask = jax.lax.with_sharding_constraint(mask, jax.P("data")) if named else mask
        return oa.map_where(lambda x: scale * x, 1.0 * mask, where=mask, chunk_size=1).sum(), 1

    mesh, tx = make_mesh((2, 2), ("data", "model")), optax.sgd(1.0)
    step = oa.make_step(loss_fn, tx, microbatch_size=2, data_axis="data")
    with jax.set_mesh(mesh):
        traced = jax.make_jaxpr(step)(place(1.0, mesh), tx.init(1.0), np.ones((2, 8), bool))
    agreeing = [x.params["agreeing"] for x in walk.equations(traced) if "agreeing" in x.params]
    assert len(agreeing) >= 2 and set(agreeing) == {("data",)}
