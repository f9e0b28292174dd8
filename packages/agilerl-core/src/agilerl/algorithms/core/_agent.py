"""The base of single-agent algorithms: acting on observations, and evaluation."""

import warnings
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from agilerl._errors import UsageError, integer
from agilerl.algorithms.core._networked import Networked
from agilerl.engine._acting import Forward, infer, member_by_member
from agilerl.envs._episodes import Policy, episode_seeds, play
from agilerl.envs._given import as_lanes
from agilerl.envs._lanes import Array, Lanes, Step
from agilerl.envs._mask_sources import in_observation, key_in_space
from agilerl.envs._records import flat_mask, mask_width, one
from agilerl.envs._statistics import Bypass
from agilerl.protocols import State, average

_NEEDS_A_MASK = (
    "This agent has learned with action masks, so it knows nothing of illegal actions. Give "
    'the mask too, as in `act(obs, action_mask=info["action_mask"])`.'
)


class RLAlgorithm(Networked):
    """A subclass gives `build_networks`, `phases` and `choose`. Its network `actor` acts."""

    _masked = False
    """Whether it has learned with masks that its observations do not hold."""
    _given_masks = False
    """Whether `get_action` has had one, which counts at the next `learn`."""

    @abstractmethod
    def choose(self, output: Array, mask: Array) -> Array:
        """Greedy actions from a batch of the actor's outputs. `mask` is true where legal."""

    @property
    def first_action(self) -> int:
        """Where a Discrete action space starts. Networks and losses count actions from 0."""
        return int(getattr(self.action_space, "start", 0))

    def preprocess_observation(self, observation: Any) -> Any:
        """One observation or several, as the batch that the networks take."""
        raw = {path: x.to(self.device) for path, x in self._encoding.batch(observation).items()}
        return self._encoding(raw, self._learner.statistics()["observation_scales"])

    def act(self, observation: Any, action_mask: Any = ...) -> Any:
        """One that has learned with masks needs one. `action_mask=None` allows every action."""
        if action_mask is ...:
            action_mask = in_observation(observation, mask_width(self.action_space))
            if action_mask is None and self._masked:
                raise UsageError(_NEEDS_A_MASK)
        inputs, mask = self._inputs(observation, action_mask)
        if not _finite(inputs):
            raise UsageError("The observation holds NaN or infinity, so no action follows from it.")
        if len(mask) != 1:
            raise UsageError("`act` takes one observation. For a batch, use `get_action`.")
        return one(self.action_space, self._act(inputs, mask)[0])

    def _batch_inputs(self, observation: Any, action_mask: Any) -> tuple[dict[str, Tensor], Array]:
        """For `get_action`, which must not end a loop for one step's sake."""
        inputs, mask = self._inputs(observation, action_mask)
        if not _finite(inputs):
            warnings.warn("An observation holds NaN or infinity.", stacklevel=1)
        if action_mask is not None:
            self._given_masks = self._given_masks or (self.training and not mask.all())
        elif self._masked and in_observation(observation, mask.shape[1]) is None:
            warnings.warn(_NEEDS_A_MASK, stacklevel=1)
        return inputs, mask

    def _note_masks(self, restricted: bool) -> None:
        """A team's masks are in its observations, as some single agents' are."""
        if restricted and not self.players:
            self._masked = not key_in_space(self.observation_space, self.action_space)

    def _lanes_for(self, env: object, swap_channels: bool = False, training: bool = True) -> Lanes:
        return as_lanes(env, swap_channels, self._bypass(training))

    def _bypass(self, training: bool) -> Bypass:
        standardise = self._learner.scales.standardise or (training and not self.updates)
        return Bypass(standardise, training)

    def _learn_from(self, lanes: Lanes) -> None:
        """Take over the work of the wrappers that these lanes go without."""
        if "NormalizeObservation" in lanes.traits.left_out:
            self._learner.scales.standardise = True

    def state_dict(self) -> State:
        return super().state_dict() | ({"masked": True} if self._masked else {})

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._masked = bool(state.get("masked"))

    def _act(self, inputs: dict[str, Tensor], mask: Array) -> Array:
        return self.choose(infer(self._learner, inputs), mask)

    @property
    def _state_size(self) -> int:
        """Of the memory that acting carries from step to step."""
        return 0

    def _greedy_step(
        self, policy: Callable[..., Tensor], mask: Tensor, state: Tensor
    ) -> tuple[Tensor, Tensor]:
        """`_act` on tensors alone, for export. `policy` takes any inputs beside the observation.

        Returns flat actions, with choices counted from 0 and Boxes not yet cut at their bounds,
        and the next state.
        """
        if not isinstance(self.action_space, spaces.Discrete):
            raise UsageError("only its own `choose` knows how outputs become actions")
        values = policy()
        values = torch.where(values.isnan(), -torch.inf, values).clamp(min=-1e38)
        return torch.where(mask, values, -torch.inf).argmax(1, keepdim=True), state

    def test(
        self, env: Any, swap_channels: bool = False, max_steps: int | None = None, loop: int = 1
    ) -> float:
        """The mean return of `loop` greedy episodes in each sub-environment. Joins `fitness`."""
        lanes = self._lanes_for(env, swap_channels, training=False)
        count = integer("loop", loop) * lanes.count
        seeds = episode_seeds(count, int(self.rng.integers(2**31)))
        self.fitness.append(average(self._play(lanes, seeds, max_steps)))
        return self.fitness[-1]

    def _play(self, lanes: Lanes, seeds: list[int], limit: int | None) -> list[float]:
        lanes.check_fits(self.observation_space, self.action_space)
        limit = None if limit is None else integer("max_steps", limit)
        policy = self._greedy(member_by_member([self._learner]))
        return self._play_episodes(lanes, policy, 1, seeds, limit)[0][0]

    def _play_episodes(
        self,
        lanes: Lanes,
        policy: Policy,
        agents: int,
        seeds: Sequence[int],
        limit: int | None,
        watch: Callable[[Step], None] | None = None,
    ) -> tuple[list[list[float]], int]:
        """The scores of `agents` members like this one, and the steps taken."""
        return play(lanes, policy, agents, seeds, limit, watch, self.players)

    def _greedy(self, forward: Forward) -> Policy:
        """Play for any members like this one."""
        return lambda owners, obs, mask, starts: self.choose(forward(owners, obs), mask)

    def _inputs(self, observation: Any, action_mask: Any) -> tuple[dict[str, Tensor], Array]:
        """A user's observations as a flat table, and their masks."""
        raw = self._encoding.batch(observation)
        self._encoding.refuse_unknown_categories(raw)
        inputs = {f"obs{path}": value for path, value in raw.items()}
        shape = len(next(iter(raw.values()))), mask_width(self.action_space)
        if action_mask is None:
            action_mask = in_observation(observation, shape[1])
        if action_mask is None:
            return inputs, np.ones(shape, bool)
        if not shape[1]:
            raise UsageError(f"The action space {self.action_space} has nothing to mask.")
        if isinstance(action_mask, Tensor):
            action_mask = action_mask.cpu().numpy()
        mask = flat_mask(self.action_space, action_mask)
        if mask.shape not in (shape, shape[1:]):
            raise UsageError(f"action_mask has shape {mask.shape}, not {shape}.")
        mask = np.broadcast_to(mask, shape).copy()
        if not self._leaves_a_choice(mask):
            raise UsageError("action_mask leaves no legal action. A 1 marks a legal one.")
        return inputs, mask

    def _leaves_a_choice(self, mask: Array) -> bool:
        return bool(mask.any(axis=-1).all())


def _finite(inputs: Mapping[str, Tensor]) -> bool:
    return all(np.isfinite(x.numpy(force=True)).all() for x in inputs.values())
