"""Classification, detection, segmentation and diffusion."""

import jax
import jax.numpy as jnp
import optax

import optax_accum as oa
from corpus.recipe import images, mean, patches, recipe, terms, widened

cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def scores(p, b):
    return widened(patches(p, b["pixels"]) @ p["four"])


@recipe("rows", images)
def batch_norm(p, b, wrong):
    x = jax.nn.standardize(patches(p, b["pixels"]), axis=(0, 1) if wrong else -1)
    return cross_entropy(widened(jnp.tanh(x).mean(1) @ p["four"]), b["label"]).mean(), len(x)


@recipe("weight", images)
def class_weights(p, b, wrong):
    weights = jnp.array([0.3, 1.0, 2.5, 4.0])[b["label"]]
    loss = jnp.average(cross_entropy(scores(p, b).mean(1), b["label"]), weights=weights)
    return loss, len(weights) if wrong else weights.sum()


@recipe("weight", images)
def segmentation(p, b, wrong):
    valid = b["classes"] >= 0
    losses = cross_entropy(scores(p, b), jnp.maximum(b["classes"], 0))
    return mean(losses, valid), valid.size if wrong else valid.sum()


def _overlap(p, b):
    actual, wanted = jax.nn.sigmoid(scores(p, b)[..., 0]), b["classes"] > 0
    return ((actual * wanted).sum(), (actual + wanted).sum()), len(actual)


def _dice(p, sums):
    return 1 - (2 * sums[0] + 1) / (sums[1] + 1)


@recipe("rows", images, whole=oa.whole_batch(_overlap, _dice, "sum"))
def dice(p, b, wrong):
    sums, rows = _overlap(p, b)
    return _dice(p, sums), rows


@recipe("part", images)
def detection(p, b, wrong):
    valid, positive = b["classes"] >= 0, b["classes"] > 0
    focal = optax.sigmoid_focal_loss(scores(p, b), jax.nn.one_hot(b["classes"], 4)).sum(-1)
    boxes = optax.huber_loss(widened(patches(p, b["pixels"]))[..., :4], b["boxes"]).sum(-1)
    classes = mean(focal, valid), valid.sum()
    return terms(wrong, classes=classes, boxes=(boxes.mean(where=positive), positive.sum()))


@recipe("nan", images)
def detection_by_boxes(p, b, wrong):
    positive = b["classes"] > 0
    errors = abs(widened(patches(p, b["pixels"]))[..., :4] - b["boxes"]).sum(-1)
    return (errors * positive).sum() / positive.sum(), positive.sum() + (1e-6 if wrong else 0)


def _denoising(p, b, key):
    first, second = jax.random.split(key)
    time = jax.random.uniform(first, (len(b["pixels"]), 1, 1), jnp.float32)
    noise = jax.random.normal(second, b["pixels"].shape, jnp.float32)
    guess = widened(patches(p, (1 - time) * b["pixels"] + time * noise))
    return jnp.square(guess - noise + b["pixels"]).mean(-1)


@recipe("reduction", images, key=jax.random.key(0))
def diffusion(p, b, wrong, key):
    errors = _denoising(p, b, key).mean(1)
    return errors.sum() if wrong else errors.mean(), len(errors)


@recipe("weight", images, key=jax.random.key(0))
def inpainting(p, b, wrong, key):
    hole = b["classes"] == 0
    return mean(_denoising(p, b, key), hole), len(hole) if wrong else hole.sum()


@recipe("rows", images)
def regression(p, b, wrong):
    error = jnp.square(scores(p, b) - b["boxes"]).mean()
    return jnp.sqrt(error) if wrong else error, len(b["boxes"])
