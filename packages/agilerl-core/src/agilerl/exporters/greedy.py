"""An agent's policy as one module, and the check of a traced copy against it."""

import copy
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import DTypeLike
from torch import Tensor, nn

from agilerl.algorithms.agent import RLAlgorithm
from agilerl.engine.inference import run_policy
from agilerl.envs.masks import key_in_space, mask_width
from agilerl.envs.spaces import Array, flatten, nest, path_of
from agilerl.networks.distributions import Draws

MASK, STATE, NEXT_STATE = "action_mask", "state", "next_state"
ROWS = 64
_WIDE = 1e6
"""Bounds beyond this say nothing of a feature's real size."""
_MAX_TIES = ROWS // 8
"""A batch is rounded differently from single rows, which can tip a near tie."""


def _leaf_names(prefix: str, space: spaces.Space[object]) -> list[str]:
    """Such as `obs` or `obs.arm.0`."""
    return [".".join([prefix, *map(str, path_of(path))]) for path in flatten(space)]


class GreedyPolicy(nn.Module):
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
        self.deterministic = True
        recurrent = self.state_size > 0
        self.inputs = [*_leaf_names("obs", agent.observation_space), *[MASK] * masked]
        self.inputs += [STATE] * recurrent
        self.outputs = [*_leaf_names("action", agent.action_space), *[NEXT_STATE] * recurrent]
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
        state = given.get(STATE, torch.zeros(rows, 0))
        if self.deterministic:
            flat, state = agent.greedy_step(policy, mask, state)
        else:
            draws = Draws(lambda n: torch.rand(rows, n), lambda n: torch.randn(rows, n))
            flat, state = agent.sampled_step(policy, mask, state, draws)
        return (*_to_env(flat, agent.action_space), state)[: len(self.outputs)]


def _implied_mask(raw: Mapping[str, Tensor], agent: RLAlgorithm, rows: int) -> Tensor:
    """The mask inside the observation, for the rows in which `act` would take it for a mask."""
    if not (key := key_in_space(agent.observation_space, agent.action_space)):
        return torch.ones(rows, mask_width(agent.action_space), dtype=torch.bool)
    entries = torch.cat([x.float() for x in flatten(nest(raw)[key]).values()], 1)
    legal = entries == 1
    is_mask = (legal | (entries == 0)).all(1, keepdim=True) & legal.any(1, keepdim=True)
    return legal | ~is_mask


def _to_env(flat: Tensor, space: spaces.Space[object]) -> list[Tensor]:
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


def _dtype(dtype: DTypeLike) -> torch.dtype:
    return getattr(torch, np.dtype(dtype).name)


class TraceCheck:
    """Sampled observations with the agent's actions. A recurrent agent sees them in order."""

    def __init__(self, greedy: GreedyPolicy) -> None:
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
        self._recurrent = STATE in greedy.inputs

    def fault(self, traced: Callable[..., Sequence[Tensor]]) -> str | None:
        """What `traced` does that the agent does not."""
        inputs, results = [x.clone() for x in self.inputs], []
        for row in range(ROWS):
            results.append(traced(*(x[row : row + 1].clone() for x in inputs)))
            if self._recurrent:
                inputs[-1][row + 1 : row + 2] = results[-1][-1]
        if wrong := self._misses([torch.cat(column) for column in zip(*results, strict=True)]):
            return (
                f"its `act` chose otherwise than the graph for {wrong} of {ROWS} observations. A "
                "graph takes the legal action with the highest output, or chooses as DDPG, SAC or "
                "PPO does for a subclass of those"
            )
        if self._misses(traced(*inputs)) > _MAX_TIES:
            return "its action for one observation depends on the others in the batch"
        return None

    def _misses(self, outputs: Sequence[Tensor]) -> int:
        wrong = np.zeros(ROWS, bool)
        for leaf, wanted, found in zip(self._leaves.values(), self._actions, outputs, strict=False):
            gap = np.abs(found.numpy().astype(np.float64) - wanted)
            wrong |= ~(gap <= _tolerance(leaf, wanted)).reshape(ROWS, -1).all(1)
        return int(wrong.sum())


def _tolerance(leaf: spaces.Space[object], actions: Array) -> Array | float:
    if not isinstance(leaf, spaces.Box):
        return 0
    span = leaf.high.astype(np.float64) - leaf.low
    rounding = (2e-3 if actions.dtype == np.float16 else 5e-7) * np.abs(actions)
    return 1e-4 * np.where(span < _WIDE, span, 1 + np.abs(actions)) + rounding


def _observations(greedy: GreedyPolicy, rng: np.random.Generator) -> dict[str, Array]:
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


def _mask(agent: RLAlgorithm, rng: np.random.Generator) -> Array:
    mask = rng.random(mask_width(agent.action_space)) < 0.5
    while not agent.leaves_a_choice(mask[None]):
        mask |= rng.random(len(mask)) < 0.3
    return mask
