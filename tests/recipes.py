"""For each example of the manual, in the order of its page, a check against an independent value.

A check gets the page's `params` as they were before the example, and all its names after it.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from helpers import assert_close

import optax_accum as oa

HALF = 3e-2


def its_own(start, page):
    """The example itself asserts an independent value."""


def defines(start, page):
    """It only defines what later examples use."""


def assert_trained(optimizer, ours, start, batches, loss, tolerance=1e-4):
    """`ours` is the parameters and the state that plain Optax has after these whole batches.

    Adam's update hides the gradient's size, so its first moment is compared too.
    """

    @jax.jit
    def step(params, state, batch):
        updates, state = optimizer.update(jax.grad(loss)(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    params, state = start, optimizer.init(start)
    for batch in batches:
        params, state = step(params, state, batch)
    moments = (jax.tree.leaves(optax.tree.get(x, "mu")) for x in (ours[1], state))
    assert_close(*moments, tolerance)
    actual, wanted, start = map(jax.tree.leaves, (ours[0], params, start))
    assert_close(actual, wanted, 10 * tolerance, start=start)


def trained(batches, loss, tolerance=1e-4):
    """`batches(page)` and `loss(page, params, batch)` say what the example should have done."""

    def check(start, page):
        ours, page_loss = (page.params, page.state), lambda *x: loss(page, *x)
        assert_trained(page.optimizer, ours, start, batches(page), page_loss, tolerance)

    return check


def named(name):
    return lambda page, *given: getattr(page, name)(*given)[0]


def readme_step(start, page):
    params = jax.tree.map(jnp.copy, page.params)
    ours = page.step(params, page.optimizer.init(params), page.batches[0])
    loss = named("loss_fn")
    assert_trained(page.optimizer, ours, page.params, page.batches[:1], lambda *x: loss(page, *x))


def windows(page):
    return np.split(page.microbatches.reshape(-1, 32), [32, 64])


def nnx_loop(start, page):
    nnx, rngs = page.nnx, page.nnx.Rngs(0)
    layers = nnx.Embed(40, 16, rngs=rngs), nnx.Linear(16, 40, rngs=rngs)
    graph, start = nnx.split(nnx.Sequential(*layers))

    def loss(params, tokens):
        return cross_entropy(nnx.merge(graph, params)(tokens), tokens).mean(
            where=tokens[:, 1:] != 0
        )

    ours = nnx.state(page.model), page.nnx_optimizer.opt_state
    assert_trained(page.optimizer, ours, start, windows(page), loss, HALF)


def carried_over(start, page):
    assert oa.metrics(page.state).accumulation.total_updates == 2
    assert_close(oa.inner_state(page.state), page.old_state.inner_opt_state, 0)


def cross_entropy(logits, tokens):
    return optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], tokens[:, 1:])


def all_logits(page, table, tokens, *params):
    """Of rows that are padded on the right, each by itself."""
    tokens = tokens.reshape(-1, tokens.shape[-1])
    causal = np.tri(tokens.shape[1], dtype=bool)[None]
    return page.model(*params, tokens, np.arange(tokens.shape[1]), causal) @ table.T, tokens


def chat_loss(page, params, batch):
    actual = all_logits(page, page.base["embed"], batch["input_ids"], params, page.base)
    return cross_entropy(*actual).mean(where=batch["labels"][:, 1:] != -100)


def chat_evaluation(start, page):
    both = jax.tree.map(lambda *x: np.concatenate(x), *page.batches[2:])
    assert_close(page.result.loss, chat_loss(page, page.params, both))


def left_aligned(page, params, batch):
    """The logits, tokens and labels' mask of rows whose padding is moved to the right."""
    order = jnp.argsort(batch["tokens"] == 0, axis=1)
    tokens, has_loss = (jnp.take_along_axis(batch[x], order, 1) for x in ("tokens", "has_loss"))
    return *all_logits(page, params["embed"], tokens, params), has_loss[:, 1:]


def log_probs(page, params, batch):
    logits, tokens, has_loss = left_aligned(page, params, batch)
    return -cross_entropy(logits, tokens), has_loss


def policies(start, page):
    def losses(params, batch):
        (now, mask), (old, _) = (log_probs(page, x, batch) for x in (params, start))
        advantage = jax.nn.standardize(page.rewards, axis=1).reshape(-1, 1)

        def loss(ratio, low, high):
            return -jnp.minimum(ratio * advantage, ratio.clip(low, high) * advantage)

        ratio, whole = jnp.exp(now - old), jnp.exp((now - old).mean(1, where=mask, keepdims=True))
        return {
            "grpo": loss(ratio, 0.8, 1.2).mean(1, where=mask).mean(),
            "gspo": loss(whole, 0.9997, 1.0004).mean(),
            "dapo": loss(ratio, 0.8, 1.28).mean(where=mask),
            "dr_grpo": loss(ratio, 0.8, 1.2).sum(where=mask) / batch["mask"].size,
        }

    ours, batches = (page.params, page.state), [page.rollout] * 3
    assert_trained(page.optimizer, ours, start, batches, lambda *x: losses(*x)["grpo"], 1e-3)
    values = page.score(page.params, page.rollout)
    for name, wanted in losses(page.params, page.rollout).items():
        assert_close(getattr(page, name)(None, values, batch=page.rollout), wanted, 1e-3)


def turns(start, page):
    def loss(page, params, batch):
        values, mask = log_probs(page, params, batch)
        return -(values * batch["advantage"][:, None]).mean(where=mask)

    trained(lambda x: [x.dialogues], loss)(start, page)
    assert not page.m.reason and page.m.positions - page.m.padding < 0.6 * page.m.weight


def dpo(page, params, batch):
    values, mask = log_probs(page, params, batch)
    now = values.sum(1, where=mask).reshape(-1, 2)
    rewards = 0.1 * (now - jax.lax.stop_gradient(now))
    return -jax.nn.log_sigmoid(rewards[:, 0] - rewards[:, 1]).mean()


def distillation(page, params, batch):
    (student, _, mask), (teacher, *_) = (
        left_aligned(page, x, batch) for x in (params, page.teacher)
    )
    gaps = optax.kl_divergence(jax.nn.log_softmax(student), jax.nn.softmax(teacher))
    return gaps[:, :-1].mean(where=mask)


def resumed(start, page):
    ours, batches = (page.run["params"], page.run["state"]), map(page.read_batch, range(6))
    loss = named("loss_fn")
    assert_trained(page.optimizer, ours, page.init(), batches, lambda *x: loss(page, *x), HALF)
    assert len(ours[0]["embed"].devices()) == 2 and len(page.run["history"].steps) == 6


def image_features(page, params):
    return page.convolve(params, page.albums["images"].reshape(-1, 6, 6, 1)).mean((1, 2))


def albums(page, params, batch):
    features = image_features(page, params).reshape(16, 3, -1) * batch["exists"][..., None]
    logits = features.sum(1) @ params["head"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]).mean()


def text_with_images(page, params, batch):
    x = jnp.concatenate([params["head"], image_features(page, params)])
    x = x[jnp.where(batch["image"] > 0, batch["image"] + 7, batch["tokens"])]
    return jnp.square(x).sum(-1).mean(where=batch["tokens"] > 0)


def diffusion(start, page):
    keys = (jax.random.split(jax.random.key(n), 16) for n in range(3))
    batches = [{"images": page.images[:16], "key": x} for x in keys]
    trained(lambda _: batches, named("diffusion_loss"))(start, page)
    # The parameters move about as far in each update, so the average has (1 + 2 + 3) / 3,000 of it.
    moved = optax.tree.scale(0.002, optax.tree.sub(page.params, start))
    assert_close(optax.tree.sub(page.average, start), moved, 0.1)


def reported(start, page):
    assert (page.m.outcome, page.m.reason) == (oa.Outcome.APPLIED, 0)
    assert_close(next(iter(page.history))["loss"], np.log(40))


def wrong_weight(start, page):
    assert "the weight counts something other than what the loss averages over" in page.message


def largest_size(start, page):
    def needs(size):
        step = page.build(size).lower(page.params, page.tx.init(page.params), page.large)
        x = step.compile().memory_analysis()
        results = x.output_size_in_bytes - x.alias_size_in_bytes
        return x.argument_size_in_bytes + x.temp_size_in_bytes + results

    assert needs(page.size) <= 2**20 < needs(2 * page.size)


def nnx_lora(start, page):
    nnx, head = page.nnx, page.model.layers[1]
    assert_close(page.result.loss, jnp.square(head(page.batch) - 1).mean())
    rngs = nnx.Rngs(0)
    nnx.Dropout(0.1, rngs=rngs)  # It draws before the layer does.
    untrained = nnx.LoRALinear(4, 2, lora_rank=2, rngs=rngs)
    np.testing.assert_array_equal(head.kernel[...], untrained.kernel[...])
    # Adam's first update has the size of its rate, whatever dropout has drawn.
    assert_close(np.median(abs(head.lora.lora_b[...])), 1e-2, 1e-2)


def unpacked(page, params, tokens):
    causal = functools.partial(jax.nn.dot_product_attention, is_causal=True)
    return page.loss(params, page.log_probs(params, tokens, causal), batch=tokens)


def first_wide_step(_, page):
    rng = np.random.default_rng(0)
    rng.integers(1, 50, (24, 32)), rng.integers(4, 33, (24, 1))  # The page draws its tokens first.
    start = {name: jnp.float32(rng.normal(size=x) / 8) for name, x in page.shapes.items()}
    trained(lambda x: [x.tokens], unpacked)(start, page)


def flax_layer(start, page):
    rows = page.x.reshape(8, 32, 8)
    wanted = page.nn.MultiHeadAttention(2).apply(page.variables, rows, mask=np.tri(32))
    assert_close(page.y.reshape(rows.shape), wanted)


def long_sequence(start, page):
    def loss(params, x):
        for qkv, up, down in zip(params["qkv"], params["up"], params["down"]):
            query, key, value = jnp.split(x @ qkv, 3, -1)
            x += jax.nn.softmax(query @ key.mT / 8**0.5, where=np.tri(128, dtype=bool)) @ value
            x += jax.nn.gelu(x @ up) @ down
        return jnp.square(x).mean()

    assert_trained(page.optimizer, (page.trained, page.state), page.layers, [page.rows], loss)


def assert_tunix_trained(page, model, config):
    """Against a new model with this `config`, called as Tunix calls it on padded rows."""
    nnx, tokens = page.nnx, page.tokens
    graph, start = nnx.split(type(model)(config, rngs=nnx.Rngs(0)))

    def loss(params):
        positions = np.broadcast_to(page.columns, tokens.shape)
        causal = np.broadcast_to(np.tri(20, dtype=bool), (12, 20, 20))
        logits, _ = nnx.merge(graph, params)(tokens, positions, None, causal)
        return cross_entropy(logits, tokens).mean(where=page.batch["has_loss"][:, 1:])

    wanted = optax.tree.add_scale(start, -0.1, jax.jit(jax.grad(loss))(start))
    ours, wanted, start = map(jax.tree.leaves, (nnx.state(model), wanted, start))
    assert_close(ours, wanted, 1e-3, start=start)


def three_models(start, page):
    for model in page.models.values():
        assert_tunix_trained(page, model, model.config)


def gemma_with_trees(start, page):
    assert_tunix_trained(page, page.gemma, page.gemma_config)


CHECKS = {
    "README.md": [readme_step, trained(lambda x: x.batches[:1], named("loss_fn"))],
    "own-loop.md": [defines, trained(windows, named("loss_fn"), HALF), nnx_loop, carried_over],
    "fine-tuning.md": [
        *[defines] * 3,
        trained(lambda x: x.batches[:3], chat_loss),
        chat_evaluation,
    ],
    "preferences.md": [
        *[defines, policies, turns],
        *[trained(lambda x: [x.pairs], loss) for loss in (dpo, distillation)],
    ],
    "wide-rows.md": [
        *[first_wide_step, flax_layer],
        *[trained(lambda x: [x.tokens], unpacked), long_sequence],
    ],
    "tunix.md": [defines, three_models, gemma_with_trees],
    "pre-training.md": [defines, resumed],
    "images-and-speech.md": [
        defines,
        trained(lambda x: [x.albums], albums),
        trained(lambda x: [x.text], text_with_images),
        trained(lambda x: [x.speech], named("speech_loss")),
        diffusion,
        trained(lambda x: [x.pairs], lambda x, p, y: x.info_nce(p, x.encode(p, y)), 1e-3),
    ],
    "troubleshooting.md": [reported, wrong_weight, largest_size],
    "frameworks.md": [nnx_lora],
    "devices.md": [its_own] * 2,
    **{f"{name}.md": [its_own] for name in ("precision", "step", "wrappers")},
}
