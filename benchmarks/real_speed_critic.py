"""The update of a modern critic alone: residual blocks with norms, and a head over bins."""

import math
import time

import numpy as np
import torch
from gymnasium import spaces
from real_speed_workload import count_flops
from torch import Tensor, nn

from agilerl.algorithms.dqn import DQN, Networks
from agilerl.engine.engine import Engine
from agilerl.plugin_api import Adam, AsTensors, Hyperparameter, Phase, ReplayBatch

INPUTS, BINS, LIMIT, BATCH = 23, 101, 5.0, 256
NETWORK = {
    "simba": True,
    "latent_dim": 128,
    "encoder_config": {"hidden_size": 128, "num_blocks": 2},
    "head_config": {"hidden_size": []},
}


def cross_entropy(networks: Networks, batch: ReplayBatch, hp: AsTensors) -> Tensor:
    """Against the target's value, spread over its two nearest bins."""
    centres = torch.linspace(-LIMIT, LIMIT, BINS)
    with torch.no_grad():
        value = (networks.actor_target(batch.next_obs).softmax(1) * centres).sum(1)
        target = (batch.reward + batch.discount * value).clamp(-LIMIT, LIMIT)
        shares = (1 - (target[:, None] - centres).abs() * ((BINS - 1) / (2 * LIMIT))).relu()
    return -(shares * networks.actor(batch.obs).log_softmax(1)).sum(1)


def cosine(count: Tensor, hp: AsTensors) -> Tensor:
    return 0.5 + 0.5 * (math.pi * count / 1e6).cos()


class BinnedCritic(DQN):
    decay = Hyperparameter(0.01, "Weight decay.", low=0)
    optimizer = Adam(weight_decay="decay", schedule=cosine)
    phases = (Phase("loss", ("actor",), cross_entropy, targets=("actor",), optimizer=optimizer),)

    def build_networks(self) -> dict[str, nn.Module]:
        return {"actor": self.make_actor(BINS)}


def measure(path: str, seed: int, seconds: float = 5) -> dict[str, float]:
    """After a first block, which includes any compiling."""
    space, rng = spaces.Box(-1, 1, (INPUTS,)), np.random.default_rng(seed)
    agent = BinnedCritic(space, spaces.Discrete(2), net_config=NETWORK, batch_size=BATCH, seed=seed)
    engine, updates = Engine("compiled" if path == "auto" else path), 0
    shapes = {"obs": (INPUTS,), "next_obs": (INPUTS,), "reward": (), "discount": ()}
    batches = {
        k: torch.tensor(rng.random((64, 1, BATCH, *v), np.float32)) for k, v in shapes.items()
    }
    flops = count_flops(lambda: agent.learner.update({k: v[0, 0] for k, v in batches.items()}))
    engine.begin([agent.learner])
    engine.update(batches, [8])
    engine.catch_up()
    started = time.perf_counter()
    while time.perf_counter() < started + seconds:
        engine.update(batches, [64])
        updates += 64
    engine.end()
    seconds = time.perf_counter() - started
    return {
        "seconds": seconds,
        "transitions": updates,
        "further": 1e6 * seconds / updates,
        "flops": flops,
    }
