"""Sampled observations with the agent's own actions, against which a traced policy is checked."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from agilerl.envs.records import mask_width
from agilerl.envs.spaces import flatten, nest
from agilerl.envs.vec import Array
from agilerl.exporters.greedy import MASK, STATE, Greedy

ROWS = 64
_WIDE = 1e6
"""Bounds beyond this say nothing of a feature's real size."""
_TIES = ROWS // 8
"""A batch is rounded otherwise than single rows, which can tip a near tie."""


class Trial:
    """The rows follow each other, as an episode does for a recurrent agent."""

    def __init__(self, greedy: Greedy) -> None:
        agent, rng = greedy.agent, np.random.default_rng(0)
        obs = _observations(greedy, rng)
        masks = [_mask(agent, rng) if MASK in greedy.inputs else None for _ in range(ROWS)]
        acted = [
            flatten(agent.act(nest({path: x[row] for path, x in obs.items()}), mask))
            for row, mask in enumerate(masks)
        ]
        self._leaves = flatten(agent.action_space)
        self._actions = [np.array([action[path] for action in acted]) for path in self._leaves]
        more = {MASK: masks, STATE: np.zeros((ROWS, greedy.state_size), np.float32)}
        columns = [*obs.values(), *(more[name] for name in greedy.inputs[len(obs) :])]
        self.inputs = [torch.from_numpy(np.array(column)) for column in columns]
        self._remembers = STATE in greedy.inputs

    def fault(self, traced: Callable[..., Sequence[Tensor]]) -> str | None:
        """What `traced` does that the agent does not."""
        inputs, results = [x.clone() for x in self.inputs], []
        for row in range(ROWS):
            results.append(traced(*(x[row : row + 1].clone() for x in inputs)))
            if self._remembers:
                inputs[-1][row + 1 : row + 2] = results[-1][-1]
        if wrong := self._misses([torch.cat(column) for column in zip(*results, strict=True)]):
            return (
                f"its `act` chose otherwise than the graph for {wrong} of {ROWS} observations. A "
                "graph takes the legal action with the highest output, or chooses as DDPG, SAC or "
                "PPO does for a subclass of those"
            )
        if self._misses(traced(*inputs)) > _TIES:
            return "its action for one observation depends on the others in the batch"
        return None

    def _misses(self, outputs: Sequence[Tensor]) -> int:
        wrong = np.zeros(ROWS, bool)
        for leaf, wanted, found in zip(self._leaves.values(), self._actions, outputs, strict=False):
            gap = np.abs(found.numpy().astype(np.float64) - wanted)
            wrong |= ~(gap <= _tolerance(leaf, wanted)).reshape(ROWS, -1).all(1)
        return int(wrong.sum())


def _tolerance(leaf: spaces.Space[Any], actions: Array) -> Any:
    if not isinstance(leaf, spaces.Box):
        return 0
    span = leaf.high.astype(np.float64) - leaf.low
    rounding = (2e-3 if actions.dtype == np.float16 else 5e-7) * np.abs(actions)
    return 1e-4 * np.where(span < _WIDE, span, 1 + np.abs(actions)) + rounding


def _observations(greedy: Greedy, rng: np.random.Generator) -> dict[str, Array]:
    """Drawn from the space, or at the scale of what the agent has seen."""
    columns, start = {}, 0
    for path, leaf in flatten(greedy.agent.observation_space).items():
        leaf = copy.deepcopy(leaf)  # the agent's may be an environment's, with its generator
        leaf.seed(int(rng.integers(2**31)))
        drawn = np.array([leaf.sample() for _ in range(ROWS)], leaf.dtype)
        if features := greedy.agent.encoding.leaves[path].features:
            shift, factor = greedy.scales[:2, start : start + features].numpy()
            usual = shift + rng.standard_normal((ROWS, drawn[0].size)) / factor
            usual = np.clip(usual.reshape(drawn.shape), leaf.low, leaf.high).astype(leaf.dtype)
            drawn = np.where(np.abs(drawn.astype(np.float64)) < _WIDE, drawn, usual)
            drawn[::2], start = usual[::2], start + features
        if path == f'["{MASK}"]' and isinstance(leaf, spaces.Box):
            drawn[::2] = rng.integers(2, size=drawn[::2].shape)
        columns[path] = drawn
    return columns


def _mask(agent: Any, rng: np.random.Generator) -> Array:
    mask = rng.random(mask_width(agent.action_space)) < 0.5
    while not agent._leaves_a_choice(mask[None]):
        mask |= rng.random(len(mask)) < 0.3
    return mask
