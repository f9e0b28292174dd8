"""The base of algorithms that learn from a replay buffer."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from agilerl._errors import UsageError
from agilerl.algorithms.core._agent import RLAlgorithm
from agilerl.algorithms.core._hyperparameter import Hyperparameter
from agilerl.algorithms.core.registry import RLParameter
from agilerl.components.replay_buffer import _REQUIRED, _Sample
from agilerl.envs._lanes import Array


class _Fraction(float):
    def __rfloordiv__(self, other: float) -> Any:
        return int(super().__rfloordiv__(other))


class _Ratio(Hyperparameter[float]):
    """Reads so that scripts can count a loop with it: `range(num_envs // agent.learn_step)`."""

    def __get__(self, agent: Any, owner: type) -> Any:
        if agent is None:
            return self
        value = super().__get__(agent, owner)
        return int(value) if value.is_integer() else _Fraction(value)


class OffPolicyAlgorithm(RLAlgorithm):
    """A loss gets `obs`, `action`, `reward`, `next_obs` and `discount` for n-step windows.

    `reward` is the window's discounted sum. `discount` weighs the value of `next_obs`, and is zero
    where the episode terminated. `next_action_mask` is there only if the environment gives masks.
    """

    batch_size = Hyperparameter(64, "Transitions in one update.", low=1, high=1_000_000)
    learn_step = _Ratio(
        0.5, "The member's own transitions per update. It may be a fraction.", low=0.001
    )
    gamma = Hyperparameter(
        0.99,
        "Discount.",
        low=0,
        high=1,
        search=RLParameter(0.98, 0.997, 0.6, 1.6, scale="horizon"),
    )
    n_step = Hyperparameter(
        1,
        "Rewards summed before the target network takes over.",
        low=1,
        high=1000,
        search=RLParameter(1, 10, 0.6, 1.6, int),
    )
    tau = Hyperparameter(
        0.01,
        "How far a target network moves toward its source in one update.",
        above=0,
        high=1,
        search=RLParameter(0.005, 0.05, 0.5, 2),
    )

    @abstractmethod
    def explore(
        self,
        output: Array,
        mask: Array,
        hp: Any,
        memory: dict[str, Array],
        rng: np.random.Generator,
    ) -> Array:
        """Training actions for rows that may belong to different members.

        `hp` has each hyperparameter by row, and `hp.age`: the row's member's transitions divided
        by the number of rows. `memory` keeps arrays by row between calls; a row's entries are
        zeroed when its episode ends.
        """

    def _update(self, experiences: Mapping[str, Any]) -> dict[str, float]:
        """One update on the plain path, from a buffer's sample or any mapping like it."""
        if not hasattr(experiences, "keys"):
            experiences = dict(zip(_REQUIRED, experiences, strict=True))
        if missing := [name for name in _REQUIRED if name not in experiences]:
            raise UsageError(f"A batch needs {', '.join(_REQUIRED)}; missing: {missing}.")
        batch: dict[str, Tensor] = {
            name: torch.as_tensor(experiences[name], device=self.device)
            for name in (*_REQUIRED, "next_action_mask")
            if name in experiences
        }
        batch["reward"] = batch["reward"].float().reshape(-1)
        batch["discount"] = self.gamma * (1 - batch.pop("done").float().reshape(-1))
        if self.n_step > 1 and isinstance(experiences, _Sample):
            longer = experiences.lengthened(self.n_step, self.gamma)
            batch |= {name: value.to(self.device) for name, value in longer.items()}
        count = len(batch["reward"])
        for name in ("obs", "next_obs"):
            batch[name] = self._encoding.batch(batch[name])
        batch["action"] = self._own_actions(batch["action"], count)
        return {name: float(loss) for name, loss in self._learner.update(batch).items()}

    def _own_actions(self, stored: Tensor, *batch_shape: int) -> Tensor:
        actions = stored.reshape(*batch_shape, *(self.action_space.shape or ()))
        return actions - self.first_action if self.first_action else actions
