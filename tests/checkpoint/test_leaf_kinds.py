"""Every kind of leaf is stored whole, or raises an error with its path."""

import collections
import functools

import flax.linen as nn
import grain
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import make_mesh, place

import optax_accum as oa
from optax_accum.checkpoint import Checkpointer

NARROW = [jnp.int4, jnp.uint4, jnp.int2, jnp.float4_e2m1fn, jnp.float8_e4m3fn, jnp.float8_e4m3]


@pytest.fixture
def ckpt(tmp_path):
    with Checkpointer(tmp_path) as checkpointer:
        yield checkpointer


class Loader:
    def __init__(self):
        self.position = 3

    def __call__(self):
        self.position += 1


@pytest.mark.parametrize("saved_on", ["host", "device", "mesh"])
def test_narrow_and_big_endian_arrays_come_back_anywhere(ckpt, saved_on):
    moves = {
        "host": np.array,
        "device": jnp.array,
        "mesh": lambda x: place(x, make_mesh((2,)), "data"),
    }
    narrow = [np.array([[1, -1, 0], [1, 1, -2]]).astype(dtype) for dtype in NARROW]
    big = [np.array([1, 258], dtype) for dtype in (">f4", ">i8", ">u2")]
    ckpt.save(0, ([*map(moves[saved_on], narrow)], big))
    for move in moves.values():
        restored = ckpt.restore(
            ([move(np.zeros_like(x)) for x in narrow], [*map(np.zeros_like, big)])
        )
        for new, old in zip(jax.tree.leaves(restored), narrow + big, strict=True):
            assert (new.dtype, np.asarray(new).tolist()) == (old.dtype, old.tolist())


@pytest.mark.parametrize(
    ("leaf", "message"),
    [
        (Loader(), "/x is a Loader"),
        (np.ma.masked_equal([1, 2], 2), "/x is a masked array"),
        (collections.OrderedDict([(1, 5), ("1", 6)]), "path /x/1"),
        (np.array([None]), "/x is a object array"),
        (np.array([1], "timedelta64[s]"), "/x is a timedelta64"),
        (jax.ShapeDtypeStruct((), "f4"), "/x is abstract"),
    ],
)
def test_what_would_be_lost_raises_with_its_path(ckpt, leaf, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ckpt.save(0, {"x": leaf})
    assert ckpt.latest_step is None


def test_code_is_passed_through(ckpt):
    code = [jax.nn.relu, jax.nn.silu, jnp.add, np.tanh, jnp.float16, float, nn.Dense(2)]
    code += [functools.partial(Loader()), oa.accumulate(optax.adam(0.1), 2), lambda: 0]
    ckpt.save(0, (code, 5))
    assert ckpt.restore((code, 0)) == (code, 5)


def dataset():
    return iter(grain.MapDataset.range(20).shuffle(seed=1).repeat(2).to_iter_dataset().batch(3))


def loader():
    sampler = grain.samplers.IndexSampler(20, shuffle=True, num_epochs=2, seed=1)
    source = grain.sources.RangeDataSource(0, 20, 1)
    return iter(grain.DataLoader(data_source=source, sampler=sampler))


@pytest.mark.parametrize("start", [dataset, loader])
def test_a_grain_iterator_goes_on_where_it_was(ckpt, start):
    def rest(iterator):
        return [np.asarray(x).tolist() for x in iterator]

    everything, data = rest(start()), start()
    next(data), next(data)
    ckpt.save(2, {"data": data, "params": np.ones(2)})
    next(data)
    fresh = start()
    with pytest.raises(ValueError, match="does not match"):
        ckpt.restore({"data": fresh, "params": np.ones(3)})
    assert rest(fresh) == everything
    assert rest(ckpt.restore({"data": start(), "params": np.ones(2)})["data"]) == everything[2:]


@pytest.mark.parametrize("spec", [("data",), ()])
def test_an_array_in_the_hosts_memory_on_several_devices_comes_back_there(tmp_path, spec):
    sharding = jax.NamedSharding(make_mesh((2,)), jax.P(*spec), memory_kind="pinned_host")
    values, checkpointer = np.arange(8, dtype="f4"), Checkpointer(tmp_path)
    checkpointer.save(0, [jax.device_put(values, sharding)])
    (restored,) = checkpointer.restore([jax.device_put(0 * values, sharding)])
    assert restored.sharding == sharding and restored.tolist() == values.tolist()
    assert checkpointer.restore([0 * values])[0].tolist() == values.tolist()
