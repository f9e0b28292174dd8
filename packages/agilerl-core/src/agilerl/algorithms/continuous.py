"""The base of off-policy actor-critics, whose networks see actions from -1 to 1."""

import functools
from collections.abc import Callable, Mapping
from typing import ClassVar

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from agilerl.algorithms.hyperparameter import STEP_SIZE, ByRow, Hyperparameter
from agilerl.algorithms.off_policy import OffPolicyAlgorithm
from agilerl.batch import ReplayBatch
from agilerl.devices import upload
from agilerl.envs.spaces import Array
from agilerl.errors import UsageError
from agilerl.hpo.ranges import RLParameter, Wide

SHARE_ENCODERS = "Whether critics read the actor's encoder. Unset: only for images."


class ContinuousAlgorithm(OffPolicyAlgorithm):
    """Its phases are named `critic_loss` and `actor_loss`."""

    action_space: spaces.Box
    exploration_hyperparameters: ClassVar[tuple[str, ...]] = ("learn_step", "action_repeat")

    learn_step = OffPolicyAlgorithm.learn_step.with_default(0.5)
    n_step = OffPolicyAlgorithm.n_step.with_default(
        3, search=RLParameter(1, 8, 0.6, 1.6, int), wide=OffPolicyAlgorithm.n_step.wide
    )
    lr_actor = Hyperparameter(
        1e-3,
        "The actor's step size.",
        above=0,
        search=RLParameter(3e-4, 2e-3, 0.5, 2),
        wide=STEP_SIZE,
    )
    lr_critic = Hyperparameter(
        2e-3,
        "The critics' step size.",
        above=0,
        search=RLParameter(7e-4, 5e-3, 0.5, 2),
        wide=STEP_SIZE,
    )
    policy_freq = Hyperparameter(2, "The critics' updates for each of the actor's.", low=1)
    random_steps = Hyperparameter(
        200, "A member's first transitions, which the training loops play at random.", low=0
    )
    action_repeat = Hyperparameter(
        1.0,
        "The mean number of steps for which the training loops keep an action.",
        low=1,
        wide=Wide("exploration", 1, 16),
    )
    num_atoms = Hyperparameter(
        1, "A critic's outputs: a value, or a distribution of it.", low=1, high=1001, fixed=True
    )
    share_encoders = Hyperparameter[bool | None](None, SHARE_ENCODERS, kind=bool, fixed=True)

    @functools.cached_property
    def _range(self) -> Array:
        """[2, actions]: the middle of each, and half its range."""
        space = self.action_space
        if not isinstance(space, spaces.Box) or not space.is_bounded():
            raise UsageError(
                f"{self.algo} needs a Box action space with finite bounds, not {space}, since it "
                "follows the critic's gradient as far as actions go. PPO takes any."
            )
        low, high = (bound.ravel().astype(np.float64) for bound in (space.low, space.high))
        return np.stack([high + low, high - low]) / 2

    def count_actions(self) -> int:
        return self._range.shape[1]

    def make_critics(self, *names: str) -> dict[str, nn.Module]:
        actions = self.count_actions()
        return {name: self.make_critic(actions, outputs=self.num_atoms) for name in names}

    @classmethod
    def network_roles(cls, hyperparameters: Mapping[str, object]) -> dict[str, str]:
        role = f"an action's value, in {hyperparameters.get('num_atoms', 1)} atoms"
        return dict.fromkeys(("critic", "critic_1", "critic_2"), role)

    def structure(self) -> dict[str, object]:
        return super().structure() | {"num_atoms": self.num_atoms}

    def to_env(self, unit: Array) -> Array:
        """From -1 to 1 into the action space. A network that has diverged still acts legally."""
        action = self._range[0] + self._range[1] * np.where(unit == unit, unit, 0)
        space = self.action_space
        action = action.round() if space.low.dtype.kind != "f" else action
        action = np.minimum(np.maximum(action.reshape(-1, *space.shape), space.low), space.high)
        return action.astype(space.dtype)

    def greedy_step(
        self, policy: Callable[..., Tensor], mask: Tensor, state: Tensor
    ) -> tuple[Tensor, Tensor]:
        unit, dtype = policy(), self.action_space.low.dtype
        unit = torch.where(unit.isnan(), 0, unit if dtype == np.float32 else unit.double())
        centre, half = unit.new_tensor(self._range)
        action = centre + half * unit
        return action if dtype.kind == "f" else action.round(), state

    def network_actions(self, stored: Tensor, *batch_shape: int) -> Tensor:
        centre, half = upload(self._range, stored.device)
        return ((stored.reshape(*batch_shape, -1) - centre) / half.clamp(min=1e-30)).float()

    def repeated(
        self, unit: Array, hp: ByRow, memory: dict[str, Array], rng: np.random.Generator
    ) -> Array:
        """`unit`, but with the last action in the rows that `action_repeat` keeps to it."""
        if np.max(hp.action_repeat) == 1:
            return unit
        if "last_action" in memory:
            kept = memory["has_acted"] & (rng.random(len(unit)) * hp.action_repeat >= 1)
            unit = np.where(kept[:, None], memory["last_action"], unit)
        memory["last_action"], memory["has_acted"] = unit.copy(), np.ones(len(unit), bool)
        return unit

    def after_warm_up(self, unit: Array, hp: ByRow, rng: np.random.Generator) -> Array:
        """`to_env`, but with random actions for the members that are within `random_steps`."""
        if (early := hp.age * len(unit) < hp.random_steps).any():
            unit = np.where(early[:, None], rng.uniform(-1, 1, unit.shape), unit)
        return self.to_env(unit)

    def normal_noise(self, updates: int, batch_size: int, *shape: int) -> dict[str, Array]:
        size = updates, batch_size, *shape, self.count_actions()
        return {"noise": self.rng.standard_normal(size, np.float32)}


class NoisyBatch(ReplayBatch):
    noise: Tensor
    """Standard normal, from `normal_noise`."""
