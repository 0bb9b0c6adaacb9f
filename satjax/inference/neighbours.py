"""Classifiers on fixed features: weighted nearest neighbours, and logistic regression."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from satjax.tasks.classify import cross_entropy
from satjax.tasks.task import Tree

NEIGHBOURS = 20
_TEMPERATURE = 0.07
_MOST_SIMILARITIES = 2**24  # At a time.
_MOST_ITERATIONS = 1000


def knn_shares(bank: np.ndarray, truth: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """Each class's share [queries, classes] of the votes of the nearest rows of `bank`, by cosine."""
    bank, queries = (x / np.linalg.norm(x, axis=1, keepdims=True).clip(1e-12) for x in (bank, queries))
    count, parts = min(NEIGHBOURS, len(bank)), []
    for part in np.array_split(queries, -(-len(queries) * len(bank) // _MOST_SIMILARITIES)):
        similarity = part @ bank.T
        nearest = np.argpartition(similarity, -count, axis=1)[:, -count:]
        votes = np.exp(np.take_along_axis(similarity, nearest, 1) / _TEMPERATURE)
        parts.append(np.einsum("qn,qnc->qc", votes / votes.sum(1, keepdims=True), truth[nearest]))
    return np.concatenate(parts)


def standardised(bank: np.ndarray, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    mean, std = bank.mean(0), bank.std(0)
    std = np.where(std > 1e-6 * np.abs(mean), std, 1)
    return (bank - mean) / std, (queries - mean) / std


def linear_logits(bank: np.ndarray, truth: np.ndarray, queries: np.ndarray, multi_label: bool) -> np.ndarray:
    """Logistic regression on standardised features, with the L2 penalty that scikit-learn calls C = 1."""
    bank, queries = standardised(bank, queries)
    # On the principal axes, each scaled by its curvature, L-BFGS needs a tenth of the steps for the same optimum.
    variances, axes = np.linalg.eigh(bank.T.astype(np.float64) @ bank / len(bank))
    stretch = (variances.clip(0) + 30 / len(bank)) ** -0.5
    basis = (axes * stretch).astype(np.float32)
    weight, bias = _fit(bank @ basis, truth, stretch.astype(np.float32), multi_label)
    return queries @ (basis @ np.asarray(weight)) + np.asarray(bias)


@functools.partial(jax.jit, static_argnums=3)
def _fit(features: Array, truth: Array, stretch: Array, multi_label: bool) -> tuple[Array, Array]:
    def loss(params: tuple[Array, Array]) -> Array:
        logits = jnp.matmul(features, params[0], precision="highest") + params[1]
        errors = cross_entropy(logits, truth, multi_label).sum() * (truth.shape[1] if multi_label else 1)
        return (errors + jnp.square(params[0] * stretch[:, None]).sum() / 2) / len(features)

    optimiser, value_and_gradient = optax.lbfgs(), optax.value_and_grad_from_state(loss)

    def step(carry: Tree) -> Tree:
        params, state, _ = carry
        value, gradient = value_and_gradient(params, state=state)
        updates, state = optimiser.update(gradient, state, params, value=value, grad=gradient, value_fn=loss)
        return optax.apply_updates(params, updates), state, value - optax.tree.get(state, "value")

    def improving(carry: Tree) -> Array:
        return (carry[2] > 1e-7) & (optax.tree.get(carry[1], "count") < _MOST_ITERATIONS)

    zeros = jnp.zeros((features.shape[1], truth.shape[1])), jnp.zeros(truth.shape[1])
    return jax.lax.while_loop(improving, step, (zeros, optimiser.init(zeros), jnp.float32(1)))[0]
