import inspect

import chex
import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import (
    assert_close,
    feed,
    full_batch,
    make_batch,
    make_params,
    mean_loss,
    micro_step,
    momentum,
    sweep,
    take,
)
from optax import contrib

import optax_accum as oa

SGD = optax.sgd(0.1)
SPECIAL = {
    "lbfgs": optax.lbfgs(0.1, linesearch=None),
    "lookahead": optax.lookahead(optax.adam(0.1), 2, 0.5),
    "noisy_sgd": optax.noisy_sgd(0.1, key=0),
    "polyak_sgd": optax.polyak_sgd(),
    "cocob": contrib.cocob(),
    "galore": contrib.galore(0.1, rank=2),
    "mechanize": contrib.mechanize(optax.adam(1.0), s_init=0.1),
    "reduce_on_plateau": optax.chain(SGD, contrib.reduce_on_plateau(0.5, patience=1, rtol=0.9)),
    "sam": contrib.sam(SGD, optax.chain(contrib.normalize(), optax.sgd(0.01))),
    "schedule_free": contrib.schedule_free(SGD, 0.1),
    "split_real_and_imaginary": contrib.split_real_and_imaginary(optax.adam(0.1)),
    "dadapt_adamw": contrib.dadapt_adamw(estim_lr0=0.1),
    "prodigy": contrib.prodigy(estim_lr0=0.1),
}


def optimizers():
    """Everything that takes a learning rate first, so that a new optimizer is tested unasked."""
    actual = {}
    for name, factory in (vars(optax) | vars(contrib)).items():
        public = inspect.isfunction(factory) and not name.startswith(("_", "scale_by"))
        if public and next(iter(inspect.signature(factory).parameters), "") == "learning_rate":
            actual[name] = factory
    return sorted((actual | SPECIAL).keys() - {"dpsgd"}), actual


NAMES, FACTORIES = optimizers()


def wrap(inner, **options):
    inner = oa.skip_spikes(oa.track_norms(inner, oa.by_path))
    dtype = options.get("dtype", jnp.float32)
    return oa.accumulate(oa.dynamic_loss_scale(inner, compute_dtype=dtype), 2, **options)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", sweep(NAMES, quick=["adamw", "lookahead", "polyak_sgd", "sam"]))
def test_every_optimizer_gives_its_full_batch_result(name):
    with jax.enable_x64():
        inner = SPECIAL.get(name) or FACTORIES[name](0.1)
        tx, start = wrap(inner, dtype=jnp.float64), make_params(dtype=float)
        start = optax.LookaheadParams.init_synced(start) if name == "lookahead" else start

        def step(tx, params, state, part, batch):
            fast = getattr(params, "fast", params)
            (loss, tokens), grads = oa.value_and_grad(mean_loss, state, has_aux=True)(fast, part)
            extra = {"obj_fn": lambda p: mean_loss(p, batch)[0]} if name == "sophia" else {}
            if tx is not inner:
                extra |= {"weight": tokens, "value": loss}
            elif name != "sam":
                tx, extra = optax.with_extra_args_support(tx), extra | {"value": loss}
            updates, state = tx.update(grads, state, params, **extra)
            return optax.apply_updates(params, updates), state

        step = jax.jit(step, static_argnums=0)
        ours, plain = (start, tx.init(start)), (start, inner.init(start))
        for seed in range(4):
            batch = make_batch(8, seed, float, lengths=[9, 8, 7, 9, 1, 0, 2, 1])
            plain = step(inner, *plain, batch, batch)
            for rows in (slice(4), slice(4, 8)):
                ours = step(tx, *ours, take(batch, rows), batch)
        assert_close(ours[0], plain[0], 1e-6, start=start)


def test_lookahead_works_with_make_step_and_flush():
    inner, batch = SPECIAL["lookahead"], make_batch(6)
    params, tx = optax.LookaheadParams.init_synced(make_params()), wrap(inner)
    grads, tokens = jax.grad(mean_loss, has_aux=True)(params.fast, batch)
    expected, _ = inner.update(grads, inner.init(params), params)
    step = oa.make_step(lambda p, rows: mean_loss(p.fast, rows), tx)
    assert_close(
        optax.tree.sub(jax.jit(step)(params, tx.init(params), batch)[0], params), expected, 1e-4
    )
    _, state = tx.update(optax.tree.scale(65536, grads), tx.init(params), params, weight=tokens)
    assert_close(oa.flush(tx, state, params)[0], expected)


def test_schedule_free_finds_its_state():
    inner, params, batch = SPECIAL["schedule_free"], make_params(), make_batch(4)
    ours, state, _ = oa.make_step(mean_loss, wrap(inner))(params, wrap(inner).init(params), batch)
    evaluated = contrib.schedule_free_eval_params(oa.inner_state(state), ours)
    assert_close(evaluated, full_batch(SGD, params, [batch]), 1e-4, start=params)


def test_a_line_search_on_one_microbatch_raises_and_on_the_whole_batch_is_right():
    params, batch, lbfgs = make_params(), make_batch(4), optax.lbfgs()
    tx, grad_fn = oa.accumulate(lbfgs, 2), jax.value_and_grad(mean_loss, has_aux=True)
    (value, _), grad = grad_fn(params, batch)
    whole = {"grad": grad, "value_fn": lambda p: mean_loss(p, batch)[0]}
    state = tx.init(params)
    for rows in (slice(1), slice(1, 4)):
        (loss, tokens), grads = grad_fn(params, take(batch, rows))
        with pytest.raises(ValueError, match="linesearch=None"):
            tx.update(grads, state, params, weight=tokens, value=loss, **whole | {"grad": grads})
        updates, state = tx.update(grads, state, params, weight=tokens, value=loss, **whole)
    assert_close(
        updates, lbfgs.update(grad, lbfgs.init(params), params, value=value, **whole)[0], 1e-4
    )


def test_dp_sgd_raises_inside_and_works_before():
    with pytest.raises(ValueError, match="per-example"):
        oa.accumulate(contrib.dpsgd(0.1, 1.0, 0.0, 0), 2).init(make_params())
    clip = contrib.differentially_private_aggregate(1.0, 0.0, key=0)
    tx = optax.chain(clip, oa.accumulate(optax.identity(), 2))
    _, state = tx.update(jnp.array([[5.0]]), tx.init(jnp.zeros(1)), weight=1)
    assert tx.update(jnp.array([[0.5], [-9], [0.5]]), state, weight=3)[0] == 0.25


def test_dp_sgd_adds_the_whole_batchs_noise_once_an_update():
    params, rows, clip, multiplier = jnp.zeros(20_000), 32, 1.0, 1.0
    noise = optax.add_noise((clip * multiplier / rows) ** 2, 0.0, key=0)
    clipping = contrib.differentially_private_aggregate(clip, 0.0, key=0)
    tx = optax.chain(clipping, oa.accumulate(noise, 4))
    state, update = tx.init(params), jax.jit(tx.update)
    for _ in range(4):
        ours, state = update(jnp.zeros((8, 20_000)), state, weight=8)
    whole = contrib.differentially_private_aggregate(clip, multiplier, key=1)
    theirs, _ = whole.update(jnp.zeros((rows, 20_000)), whole.init(params))
    assert ours.std() == pytest.approx(float(theirs.std()), rel=0.03)


def test_sam_goes_on_as_if_a_skipped_window_had_never_come():
    sam = contrib.sam(SGD, optax.chain(contrib.normalize(), optax.sgd(0.01)))
    tx = oa.accumulate(oa.dynamic_loss_scale(sam, oa.LossScaleConfig(1.0)), 1)
    ours, _ = feed(tx, [(g, 1) for g in (3.0, float("inf"), 5.0, -2.0, 7.0)], params=1.0)
    theirs, _ = feed(sam, [3.0, 5.0, -2.0, 7.0], params=1.0)
    assert ours == pytest.approx([theirs[0], 0, *theirs[1:]])


FROZEN = {"body": "frozen", "head": "trained"}
HOSTS = {
    "chain": lambda tx: optax.chain(tx, optax.scale(2.0)),
    "named_chain": lambda tx: optax.named_chain(("ours", tx), ("twice", optax.scale(2.0))),
    "partition": lambda tx: optax.partition({"trained": tx, "frozen": optax.set_to_zero()}, FROZEN),
    "masked": lambda tx: optax.chain(
        optax.masked(tx, {"body": False, "head": True}),
        optax.masked(optax.set_to_zero(), {"body": True, "head": False}),
    ),
    "inject_hyperparams": lambda tx: optax.inject_hyperparams(
        lambda x: optax.chain(tx, optax.scale(x))
    )(2.0),
}


@pytest.mark.parametrize("host", sweep(HOSTS, ["chain", "partition"]))
def test_the_wrappers_work_inside_optaxs_combinators(host):
    tx, start, batch = HOSTS[host](wrap(momentum())), make_params(), make_batch(6)
    params, state, step = start, tx.init(start), jax.jit(micro_step(tx))
    for rows in (slice(3), slice(3, 6), slice(6)):
        params, state = step(params, state, take(batch, rows))
    updates, state = oa.flush(tx, state, params)
    expected = full_batch(HOSTS[host](momentum()), start, [batch] * 2)
    assert_close(optax.apply_updates(params, updates), expected, start=start)
    frozen = host in ("partition", "masked")
    assert len(jax.tree.leaves(optax.tree.get(state, "buffer"))) == (1 if frozen else 3)
    assert oa.metrics(state).accumulation.total_updates == 2


def test_the_wrappers_own_numbers_can_be_injected():
    inject = optax.inject_hyperparams
    tx = inject(oa.accumulate)(optax.identity(), accumulation_steps=2, dtype=jnp.float32)
    updates, states = feed(tx, [(1, 1), (5, 3)])
    states[-1].hyperparams["accumulation_steps"] = jnp.int32(3)
    assert updates + feed(tx, [(1, 1), (2, 1), (6, 1)], states[-1])[0] == [0, 4, 0, 0, 3]
    assert feed(inject(oa.dynamic_loss_scale)(SGD, compute_dtype=jnp.bfloat16), [655360])[0] == [-1]
    assert feed(inject(oa.skip_spikes)(SGD, max_norm=20.0), [10, 30])[0] == [-1, 0]
    tracked = feed(inject(oa.track_norms)(SGD, learning_rates=0.25), [1])[1][0]
    assert oa.metrics(tracked).step.learning_rates == 0.25


def test_tree_get_and_set_reach_the_optimizer():
    tx = wrap(optax.inject_hyperparams(optax.sgd)(0.5), track_noise=True)
    state = optax.tree.set(tx.init(0.0), learning_rate=jnp.float32(2))
    updates, states = feed(tx, [(65536, 1)] * 2, state)
    assert (updates[-1], optax.tree.get(states[-1], "count")) == (-2, 1)
    assert optax.tree.get(states[-1], "learning_rate") == 2


@pytest.mark.parametrize("steps", [1, 2])
@pytest.mark.parametrize("groups", [None, oa.by_path])
def test_tree_map_params_maps_the_buffer_and_the_moments(steps, groups):
    tx = oa.accumulate(oa.dynamic_loss_scale(oa.track_norms(optax.adam(0.1), groups)), steps)
    params = make_params()
    state = optax.tree_map_params(tx, jnp.add, tx.init(params), params)
    assert jax.tree.structure(state) == jax.tree.structure(tx.init(params))
    chex.assert_trees_all_equal(
        optax.tree.get(state, "mu"), state.buffer if steps > 1 else params, params
    )


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", sweep(NAMES, quick=["rprop"]))
def test_no_optimizer_is_stepped_on_a_nan(name):
    tx, params = oa.accumulate(SPECIAL.get(name) or FACTORIES[name](0.1), 1), jnp.ones((4, 3))
    grads = params.at[0, 0].set(jnp.nan)
    params = optax.LookaheadParams.init_synced(params) if name == "lookahead" else params
    extra = {"obj_fn": lambda p: (p**2).sum()} if name == "sophia" else {}
    state = tx.init(params)
    _, new = jax.jit(lambda *x: tx.update(*x, weight=1, value=1.0, **extra))(grads, state, params)
    assert oa.metrics(new).outcome == oa.Outcome.NONFINITE
    chex.assert_trees_all_equal(oa.inner_state(new), oa.inner_state(state))
