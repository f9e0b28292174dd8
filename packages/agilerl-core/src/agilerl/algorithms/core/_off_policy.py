"""The base of algorithms that learn from a replay buffer."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from agilerl._errors import UsageError
from agilerl.algorithms.core._agent import RLAlgorithm
from agilerl.algorithms.core._hyperparameter import Hyperparameter
from agilerl.algorithms.core.registry import RLParameter
from agilerl.components._moments import reward_moments
from agilerl.components._ring import MASK
from agilerl.components.replay_buffer import _REQUIRED, _Sample
from agilerl.engine._acting import infer
from agilerl.envs._lanes import Array
from agilerl.envs._mask_sources import as_mask, key_in_space
from agilerl.envs._nested import field_of, leaves_of, nest
from agilerl.envs._players import PATH, Players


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
    Rewards are rescaled, and prioritised replay's weights are applied, outside the loss.
    """

    _prioritised: ClassVar[bool] = False
    """Whether a run's replay is prioritised, by the hyperparameters `alpha` and `beta`."""
    _meant_for_datasets: ClassVar[bool] = False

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

    def draw_noise(self, updates: int, batch_size: int) -> dict[str, Array]:
        """Further fields for the loss, as float32 [updates, batch_size, ...] from `self.rng`."""
        return {}

    def _acting_noise(self, peers: Sequence[Any], rng: np.random.Generator) -> dict[str, Array]:
        """Further inputs for the policy while `peers` explore."""
        return {}

    @property
    def _single_steps_too(self) -> bool:
        """Whether the loss also reads each window's first step, as `first_reward` and so on."""
        return False

    def _outputs(
        self, observation: Any, action_mask: Any = None, **more: Array
    ) -> tuple[Array, Array]:
        inputs, mask = self._batch_inputs(observation, action_mask)
        if self.training and self._learner.scales.standardise:
            seen = self._encoding.samples(leaves_of(inputs, "obs"))
            self._learner.scales.add(self._learner.scales.measure(seen))
        return infer(self._learner, inputs | more), mask

    def _update(self, experiences: Any, longer: Any = None) -> tuple[dict[str, Any], Array]:
        """One update on the plain path, from a buffer's sample or any mapping like it.

        `longer` holds the same transitions as n-step windows. Returns the losses and the errors.
        """
        single = batch = self._table(experiences, 1)
        if longer is not None:
            batch = single | self._table(longer, self.n_step)
        elif (self.n_step > 1 or self.players) and isinstance(experiences, _Sample):
            windows = experiences.lengthened(self.n_step, self.gamma)
            batch = single | {name: value.to(self.device) for name, value in windows.items()}
            if (key := key_in_space(self.observation_space, self.action_space)) and windows:
                reached = as_mask(nest(batch, "next_obs")[key])
                batch[MASK] = windows.get(MASK, torch.from_numpy(reached)).to(self.device)
        self._learner.scales.add(**self._moments(single))
        self._note_masks(self._given_masks)
        if self._single_steps_too:
            batch |= first_steps(single)
        count = len(batch["reward"])
        batch["action"] = self._own_actions(batch["action"], count)
        for name, noise in self.draw_noise(1, count).items():
            batch[name] = torch.from_numpy(noise[0]).to(self.device)
        losses, errors = self._learner.update(batch)
        return {name: self._reported(loss) for name, loss in losses.items()}, errors.cpu().numpy()

    def _table(self, given: Any, steps: int) -> dict[str, Tensor]:
        if not hasattr(given, "keys"):
            given = dict(zip(_REQUIRED, given, strict=True))
        if missing := [name for name in _REQUIRED if name not in given]:
            raise UsageError(f"A batch needs {', '.join(_REQUIRED)}; missing: {missing}.")
        table = {k: torch.as_tensor(given[k]) for k in ("action", "next_action_mask") if k in given}
        for name, column in (("reward",) * 2, ("discount",) * 2, ("weight", "weights")):
            if column in given:
                table[name] = torch.as_tensor(given[column]).float().reshape(-1)
        going_on = 1 - torch.as_tensor(given["done"]).float().reshape(-1)
        table.setdefault("discount", self.gamma**steps * going_on)
        for name in ("obs", "next_obs"):
            table |= {name + path: x for path, x in self._encoding.batch(given[name]).items()}
        if (key := key_in_space(self.observation_space, self.action_space)) and MASK not in table:
            table[MASK] = torch.from_numpy(as_mask(given["next_obs"][key]))
        if self.players:
            after = Players.of(table[f"next_obs{PATH}"])
            table["reward"], table["discount"] = after.reward, self.gamma * (1 - after.terminated)
        return {name: value.to(self.device) for name, value in table.items()}

    def _moments(self, steps: Mapping[str, Tensor]) -> dict[str, Any]:
        """Of single steps, for the agent's running statistics."""
        seen = self._encoding.samples(leaves_of(steps, "obs"))
        return {
            "observations": self._learner.scales.measure(seen),
            "rewards": reward_moments(steps["reward"].cpu(), steps["discount"].cpu() == 0),
        }

    def _own_actions(self, stored: Tensor, *batch_shape: int) -> Tensor:
        actions = stored.reshape(*batch_shape, *(self.action_space.shape or ()))
        return actions - self.first_action if self.first_action else actions


def first_steps(single: Mapping[str, Tensor]) -> dict[str, Tensor]:
    outcome = ("reward", "discount", "next_obs", "next_action_mask")
    return {f"first_{name}": value for name, value in single.items() if field_of(name) in outcome}
