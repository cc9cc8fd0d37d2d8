import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import make_mesh

import optax_accum as oa
from benchmarks.measure import peak_bytes

TX = oa.accumulate(optax.sgd(0.1))


def abstract(*shape, sharding=None):
    return jax.ShapeDtypeStruct(shape, jnp.float32, sharding=sharding)


def loss_fn(params, x, scale, *, key):
    return jnp.tanh(scale * x @ params).std(), len(x)


def build(size):
    return jax.jit(oa.make_step(loss_fn, TX, microbatch_size=size), donate_argnums=(0, 1))


@pytest.mark.slow
def test_it_finds_what_compiling_every_size_finds_and_allocates_nothing():
    params, key, sizes = abstract(8, 2**24), jax.random.key(0), [2**n for n in range(6, 11)]
    args = params, jax.eval_shape(TX.init, params), abstract(1024, 8), 0.5
    peaks = [peak_bytes(build(size).lower(*args, key=key).compile()) for size in sizes]
    assert oa.fit_microbatch_size(build, *args, key=key, memory_limit=peaks[2]) == 256
    assert peaks[2] < min(peaks[3:])
    with pytest.raises(ValueError, match=r"smallest, 64, needs .* GiB, which is 1 GiB over"):
        oa.fit_microbatch_size(build, *args, key=key, memory_limit=peaks[0] - 2**30, sizes=sizes)


def search(memory, rows, sharding=None, **options):
    """Searches steps whose memory is `memory(size)`. Returns the size, and all that were tried."""
    tried = []

    def build(size):
        def compile():
            tried.append(size)
            others = dict.fromkeys(
                (f"{x}_size_in_bytes" for x in ("argument", "output", "alias")), 0
            )
            account = types.SimpleNamespace(temp_size_in_bytes=memory(size), **others)
            return types.SimpleNamespace(memory_analysis=lambda: account, as_text=str)

        return types.SimpleNamespace(lower=lambda *_: types.SimpleNamespace(compile=compile))

    batch = abstract(rows, sharding=sharding)
    return oa.fit_microbatch_size(build, None, None, batch, **options), tried


@pytest.mark.parametrize("limit", [1, 5, 64, 130, 199, 400, 512])
def test_few_compilations_find_the_largest_though_a_remainder_costs_more(limit):
    def memory(size):
        return size * (2 if 512 % size else 1)

    sizes = range(1, 513)
    size, tried = search(memory, 512, sizes=sizes, memory_limit=limit)
    assert size == max(x for x in sizes if memory(x) <= limit)
    assert len(tried) == len(set(tried)) <= 16
    assert len(search(memory, 512, memory_limit=limit)[1]) <= 6


@pytest.mark.parametrize("bump", [1, 2, 3, 4, 5])
def test_one_size_that_needs_more_than_the_next_hides_nothing(bump):
    def memory(size):
        return 10**6 if size == 100 * bump else size

    assert search(memory, 7, sizes=range(100, 1000, 100), memory_limit=650)[0] == 600


def test_the_default_sizes_suit_the_shards_and_a_prime_number_of_rows():
    sharding = jax.NamedSharding(make_mesh((4,)), jax.P("data"))
    assert search(lambda size: size, 96, sharding, memory_limit=31)[0] == 24
    assert search(lambda size: size, 101, memory_limit=40)[0] == 32


def test_a_compiler_that_runs_out_of_memory_is_a_size_that_does_not_fit():
    def memory(size):
        if size > 4:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Exceeded hbm capacity by 3G.")
        return 0

    assert search(memory, 64, memory_limit=1)[0] == 4
    with pytest.raises(ValueError, match="by 3G"):
        search(memory, 64, memory_limit=1, sizes=[8])


def test_the_default_limit_is_the_devices_memory_and_nnx_works(nnx):
    def loss_fn(model, x):
        return (jnp.tanh(x * model.w).T @ jnp.sin(x)).std(), 1

    def build(size):
        return nnx.jit(oa.nnx.make_step(loss_fn, microbatch_size=size))

    model = nnx.Dict(w=nnx.Param(jnp.ones(50_000)))
    args = model, nnx.Optimizer(model, TX, wrt=nnx.Param), abstract(2**24, 1)
    assert oa.fit_microbatch_size(build, *args, sizes=[8, 2**23]) == 8


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sizes": []}, "is empty"),
        ({"sizes": [0]}, "size=0"),
        ({"memory_limit": "8GB"}, "8GB"),
        ({}, "must return a jitted step"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        oa.fit_microbatch_size(lambda size: print, None, None, abstract(4), **options)


def test_an_array_that_the_loss_closes_over_is_counted():
    table, params = np.random.default_rng(0).normal(size=(512, 512)).astype("f4"), jnp.ones(512)

    def build(size):
        loss = lambda p, x: (jnp.tanh((p * x) @ table).mean(), len(x))  # noqa: E731
        return jax.jit(oa.make_step(loss, TX, microbatch_size=size))

    args = build, params, TX.init(params), abstract(2, 512)
    assert oa.fit_microbatch_size(*args, memory_limit=1.5 * table.nbytes) == 2
    with pytest.raises(ValueError, match="No size fits"):
        oa.fit_microbatch_size(*args, memory_limit=table.nbytes)


def test_sizes_below_the_number_of_devices_hide_nothing():
    sharding = jax.NamedSharding(make_mesh((8,)), jax.P("data"))

    def memory(size):  # A microbatch that is not split makes each device gather the batch.
        return 1000 if size % 8 else size

    assert search(memory, 64, sharding, sizes=[1, 2, 4, 8, 16, 32], memory_limit=10)[0] == 8
