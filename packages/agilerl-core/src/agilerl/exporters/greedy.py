"""An agent's greedy acting as one module, from raw observations to the environment's actions."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from agilerl.algorithms.agent import RLAlgorithm
from agilerl.engine.inference import run_policy
from agilerl.envs.masks import key_in_space
from agilerl.envs.records import mask_width
from agilerl.envs.spaces import flatten, nest

MASK, STATE, NEXT_STATE = "action_mask", "state", "next_state"


def named(prefix: str, value: Any) -> dict[str, Any]:
    """The leaves of a value or a space, as `obs` or `obs.arm.0`."""
    return {
        ".".join([prefix, *map(str, json.loads(path or "[]"))]): leaf
        for path, leaf in flatten(value).items()
    }


class Greedy(nn.Module):
    """It takes the tensors named in `inputs`, and returns those in `outputs`, each a batch."""

    def __init__(self, agent: RLAlgorithm, masked: bool) -> None:
        super().__init__()
        # A copy, since it is moved and switched to evaluation, and `act` may change its memory.
        self.agent = agent.blank()
        self.agent.device = torch.device("cpu")
        self.agent.load_state_dict(agent.state_dict())
        learner = self.agent.learner
        networks = {name: learner.networks[name] for name in learner.policy.networks}
        self.networks = nn.ModuleDict(networks).requires_grad_(False)
        self.scales: Tensor = nn.Buffer(learner.statistics()["observation_scales"])
        self.state_size = self.agent.state_size
        remembers = self.state_size > 0
        self.inputs = [*named("obs", agent.observation_space), *[MASK] * masked]
        self.inputs += [STATE] * remembers
        self.outputs = [*named("action", agent.action_space), *[NEXT_STATE] * remembers]
        self.eval()

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        agent, given = self.agent, dict(zip(self.inputs, inputs, strict=True))
        leaves = zip(agent.encoding.leaves.items(), inputs, strict=False)
        raw = {path: x.to(_dtype(leaf.dtype)) for (path, leaf), x in leaves}
        table = {f"obs{path}": x for path, x in raw.items()}

        def policy(**more: Tensor) -> Tensor:
            statistics = {"observation_scales": self.scales}
            return run_policy(agent.learner, dict(self.networks), table | more, statistics)

        rows = inputs[0].shape[0]
        mask = given[MASK] if MASK in given else _implied_mask(raw, agent, rows)
        flat, state = agent.greedy_step(policy, mask, given.get(STATE, torch.zeros(rows, 0)))
        return (*_for_the_environment(flat, agent.action_space), state)[: len(self.outputs)]


def _implied_mask(raw: Mapping[str, Tensor], agent: RLAlgorithm, rows: int) -> Tensor:
    """The observation's own, in the rows where `act` would take it for one."""
    if not (key := key_in_space(agent.observation_space, agent.action_space)):
        return torch.ones(rows, mask_width(agent.action_space), dtype=torch.bool)
    own = torch.cat([x.float() for x in flatten(nest(raw)[key]).values()], 1)
    legal = own.float() == 1
    is_mask = (legal | (own.float() == 0)).all(1, keepdim=True) & legal.any(1, keepdim=True)
    return legal | ~is_mask


def _for_the_environment(flat: Tensor, space: spaces.Space[Any]) -> list[Tensor]:
    actions, start = [], 0
    for leaf in flatten(space).values():
        size = int(np.prod(leaf.shape))
        x, start = flat[:, start : start + size], start + size
        if isinstance(leaf, spaces.Box):
            # Doubles only where the space needs them, since some runtimes have none.
            x = x.float() if leaf.dtype == np.float32 else x.double()
            x = x.maximum(x.new_tensor(leaf.low.ravel())).minimum(x.new_tensor(leaf.high.ravel()))
        else:
            x = x.long() + torch.tensor(np.ravel(getattr(leaf, "start", 0)).tolist())
        actions.append(x.to(_dtype(leaf.dtype)).reshape(-1, *leaf.shape))
    return actions


def _dtype(dtype: Any) -> torch.dtype:
    return getattr(torch, np.dtype(dtype).name)
