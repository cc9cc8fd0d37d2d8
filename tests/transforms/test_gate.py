"""The gate: what the compiled program does, and what JAX can still do with it."""

import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import INF, assert_close, finish, make_params, momentum, start_python

import optax_accum as oa
from benchmarks.hlo import Program

PARAMS = {f"w{i}": jax.ShapeDtypeStruct((512, 384), jnp.float32) for i in range(6)}
BYTES = 6 * 512 * 384 * 4
ADAM = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))
UNIT = oa.LossScaleConfig(1.0)


def updating(tx, grads, state, params, **keywords):
    updates, state = optax.with_extra_args_support(tx).update(grads, state, params, **keywords)
    return optax.apply_updates(params, updates), state


either_path = pytest.mark.parametrize(
    "path", [updating, oa.apply_gradients], ids=["update", "apply"]
)


def compile_step(tx, path=updating, params=PARAMS):
    def step(params, state, grads, weight):
        return path(tx, grads, state, params, weight=weight)

    state = jax.eval_shape(tx.init, params)
    return jax.jit(step, donate_argnums=(0, 1)).lower(params, state, params, 1.0).compile()


def copies(program):
    return len(re.findall(r"f32\[512,384\]\S* copy\(", program.as_text()))


@either_path
@pytest.mark.parametrize(
    "inner",
    [
        ADAM,
        oa.dynamic_loss_scale(oa.track_norms(ADAM)),
        oa.dynamic_loss_scale(oa.skip_spikes(oa.track_norms(ADAM))),
    ],
    ids=["alone", "scaler and norms", "all"],
)
def test_no_parameter_sized_copy_and_no_needless_pass(inner, path):
    program = compile_step(oa.accumulate(inner, 8), path)
    assert copies(program) == 0
    # To take the norm of an update that it then applies, the CPU holds it beside the gradient.
    trees = 1 if inner is ADAM or path is updating else 2
    assert program.memory_analysis().temp_size_in_bytes <= (trees + 0.05) * BYTES
    # Between updates the gradient is added, and `apply_updates` passes over the parameters.
    between = Program(program.as_text()).bytes_moved(closing=False) / BYTES
    assert between == pytest.approx(6 if path is updating else 3, abs=0.01)


@pytest.mark.parametrize(
    "tx",
    [
        oa.accumulate(optax.identity(), 8, drop_nonfinite=True, track_noise=True),
        oa.dynamic_loss_scale(oa.accumulate(optax.identity(), 8)),
    ],
    ids=["drop_nonfinite", "scaler around"],
)
def test_the_program_is_linear_in_the_leaves(tx):
    def size(leaves):
        params = {f"w{i}": jax.ShapeDtypeStruct((8,), jnp.float32) for i in range(leaves)}
        return len(Program(compile_step(tx, params=params).as_text()))

    assert size(48) <= 3.3 * size(16)


def nested(rate):
    return oa.accumulate(oa.dynamic_loss_scale(oa.skip_spikes(optax.adam(rate)), UNIT), 2)


@pytest.mark.parametrize(
    ("path", "derive"),
    [(updating, jax.grad), (oa.apply_gradients, jax.grad), (oa.apply_gradients, jax.jacfwd)],
)
def test_a_jitted_run_has_the_derivative_of_plain_optax(path, derive):
    """By the rate, which the optimizer closes over. Adam's root has no slope at the 0."""
    grads, start = jnp.array([[1.0, 0.0], [5.0, 0.0]]), jnp.ones(2)

    def ours(rate, steps):
        tx, params = nested(lambda count: rate / (steps + count)), start
        state = tx.init(params)
        for grad, weight in zip(grads, (1, 3)):
            params, state = path(tx, grad, state, params, weight=weight)
        return jnp.sum(params**2)

    def plain(rate):
        tx = optax.adam(rate / 2)
        return jnp.sum(updating(tx, jnp.array([4.0, 0.0]), tx.init(start), start)[0] ** 2)

    assert derive(jax.jit(ours))(0.5, 2) == pytest.approx(float(jax.grad(plain)(0.5)), rel=1e-5)


@either_path
def test_the_update_has_the_derivative_of_the_weighted_mean(path):
    tx = oa.accumulate(oa.skip_spikes(optax.sgd(1.0)), 2)

    @jax.jit
    def run(grads):
        def call(carry, x):
            return path(tx, x[0], carry[1], carry[0], weight=x[1]), None

        return jax.lax.scan(call, (jnp.zeros(()), tx.init(0.0)), (grads, jnp.array([1, 3])))[0][0]

    assert jax.grad(run)(jnp.ones(2)).tolist() == [-0.25, -0.75]


@either_path
def test_runs_under_vmap_that_close_at_different_times_have_a_derivative(path):
    tx = oa.accumulate(oa.skip_spikes(optax.sgd(0.25)), target_weight=2)

    def run(params, weight):
        return path(tx, 2 * params, tx.init(params), params, weight=weight)[0]

    total = jax.grad(lambda params: jax.vmap(run, (None, 0))(params, jnp.array([0, 1, 3])).sum())
    assert jax.jit(total)(1.0) == 1 + 1 + 0.5


@either_path
def test_an_exported_step_runs_for_any_size(path):
    tx = oa.accumulate(oa.dynamic_loss_scale(optax.sgd(1.0), UNIT), 2)

    def run(params, grads):
        state = tx.init(params)
        for factor, weight in [(1, 1), (5, 3)]:
            params, state = path(tx, factor * grads, state, params, weight=weight)
        return params

    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), jnp.float32)
    platforms = {jax.export.default_export_platform(), "cuda", "tpu"}
    exported = jax.export.export(jax.jit(run), platforms=sorted(platforms))(shape, shape)
    assert exported.call(jnp.zeros(3), jnp.ones(3)).tolist() == [-4] * 3


@pytest.mark.parametrize("jit", [jax.jit, lambda f: f], ids=["jit", "eager"])
@pytest.mark.parametrize(
    "tx",
    [
        momentum(),
        optax.MultiSteps(optax.sgd(0.1), 2),
        oa.accumulate(oa.dynamic_loss_scale(oa.skip_spikes(oa.track_norms(momentum()))), 2),
        oa.dynamic_loss_scale(oa.accumulate(momentum(), 2), UNIT),
        optax.chain(oa.accumulate(oa.skip_spikes(momentum()), 2), optax.scale(2.0)),
    ],
    ids=["plain", "MultiSteps", "inside", "around", "in a chain"],
)
def test_apply_gradients_is_update_and_then_apply_updates(tx, jit):
    def run(path):
        step = jit(lambda *args, weight: path(tx, *args, weight=weight))
        params = make_params() | {"half": jnp.ones(2, jnp.bfloat16)}
        state, seen = tx.init(optax.tree.cast(params, jnp.float32)), []
        for seed, weight in enumerate([1, 3, 0, 0, 2, 1]):
            grads = make_params(seed) | {"half": jnp.full(2, INF if seed == 5 else 4.0)}
            params, state = step(grads, state, params, weight=weight)
            seen.append(
                (
                    params,
                    optax.tree.get_all_with_path(state, "trace"),
                    optax.tree.get(state, "totals"),
                )
            )
        return jax.tree.map(np.asarray, [(p, [x for _, x in t], n) for p, t, n in seen])

    ours, theirs = run(oa.apply_gradients), run(updating)
    chex.assert_trees_all_equal_dtypes(ours, theirs)
    chex.assert_trees_all_close(*optax.tree.cast((ours, theirs), np.float32), rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("tx", [optax.sgd(1.0), oa.accumulate(optax.sgd(1.0), 1)])
def test_apply_gradients_returns_what_has_no_gradient(tx):
    params, grads = {"w": 3.0, "f": abs, "ids": np.arange(2)}, {"w": 1.0, "f": None, "ids": None}
    new, _ = oa.apply_gradients(tx, grads, tx.init(grads), params, weight=1)
    assert (new["w"], new["f"]) == (2, abs)
    assert new["ids"] is params["ids"]


def test_apply_gradients_moves_lookaheads_slow_weights():
    inner, grads = optax.lookahead(optax.sgd(1.0), 1, 0.5), make_params(1)
    params, tx = optax.LookaheadParams.init_synced(make_params()), oa.accumulate(inner, 1)
    new, _ = jax.jit(lambda *a: oa.apply_gradients(tx, *a, weight=2))(
        grads, tx.init(params), params
    )
    assert_close(new, updating(inner, grads, inner.init(params), params)[0], start=params)


def test_apply_gradients_names_the_order_of_its_arguments():
    tx = oa.accumulate(optax.sgd(1.0), 2)
    with pytest.raises(TypeError, match=r"apply_gradients\(tx, grads, state, params"):
        oa.apply_gradients({"w": 1.0}, tx, tx.init({"w": 0.0}), {"w": 0.0}, weight=1)
    with pytest.raises(TypeError, match=r"apply_gradients\(tx, grads, state, params"):
        oa.apply_gradients(tx, 1.0, 0.0, tx.init(0.0), weight=1)
    with pytest.raises(ValueError, match=r"expected shape \(2, 3\), got shape \(3,\)"):
        oa.apply_gradients(tx, jnp.ones(3), tx.init(jnp.ones(3)), jnp.ones((2, 3)), weight=1)


def test_an_infinity_is_found_under_fast_math(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=true")
    code = """if True:
        import jax, numpy as np, optax, optax_accum as oa
        tx = oa.dynamic_loss_scale(optax.identity(), oa.LossScaleConfig(1.0))
        for x in (np.inf, np.nan, 3e38):
            grads = np.where(np.arange(4096) > 77, x, 1).astype(np.float32)
            print(jax.jit(tx.update)(grads, tx.init(grads))[1].skipped)
    """
    assert finish(start_python("-c", code)).split() == ["True", "True", "False"]


def test_the_check_sees_a_copy():
    assert copies(jax.jit(lambda x: (x, x)).lower(jnp.ones((512, 384))).compile()) > 0


def test_nested_gates_trace_the_optimizer_once_to_find_frozen_leaves_and_once_to_run_it():
    traces = []

    def count(grads, params):
        traces.append(1)
        return grads

    compile_step(oa.accumulate(oa.dynamic_loss_scale(oa.skip_spikes(optax.stateless(count))), 8))
    assert len(traces) == 2
