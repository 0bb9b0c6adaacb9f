import math

import numpy as np
import optax
import pytest

from satjax.config import load_config, settle
from satjax.ops.compute_config import Compute
from satjax.tasks.build import build_task
from satjax.training.optimiser import adamw, learning_rate


def test_the_schedule_is_the_published_one():
    config = settle(load_config("scalemae_5band", {"data.path": "tiles", "steps": 800, "batch_size": 512}))
    expected = {0: 0, 10: 1.5e-4, 20: 3e-4, 215: 1.5e-4 * (1 + math.cos(math.pi / 4)), 800: 0}
    assert [learning_rate(config, step) for step in expected] == pytest.approx(list(expected.values()), abs=1e-10)


def test_updates_equal_pytorchs_adamw_with_vectors_exempt_from_decay():
    torch = pytest.importorskip("torch")
    config = settle(load_config("scalemae_5band:tiny", {"learning_rate": 0.1, "steps": 6, "warmup": 0.34}))
    optimiser, rng = adamw(config, build_task(config, (), Compute())), np.random.default_rng(0)
    params = {"weight": np.ones((3, 2), np.float32), "bias": np.ones(2, np.float32)}
    theirs = {name: torch.tensor(value, requires_grad=True) for name, value in params.items()}
    groups = [{"params": [theirs["weight"]], "weight_decay": 0.05}, {"params": [theirs["bias"]], "weight_decay": 0}]
    peer, state = torch.optim.AdamW(groups, betas=(0.9, 0.95)), optimiser.init(params)
    for step in range(6):
        gradient = {name: rng.standard_normal(value.shape, np.float32) for name, value in params.items()}
        updates, state = optimiser.update(gradient, state, params)
        params = optax.apply_updates(params, updates)
        for group, name in zip(peer.param_groups, theirs, strict=True):
            group["lr"], theirs[name].grad = float(learning_rate(config, step)), torch.tensor(gradient[name])
        peer.step()
    for name, value in params.items():
        np.testing.assert_allclose(value, theirs[name].detach(), rtol=1e-5)
