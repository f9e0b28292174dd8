"""The base of algorithms that learn from their own latest rollout."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from agilerl.algorithms.agent import RLAlgorithm
from agilerl.algorithms.hyperparameter import DISCOUNT, ByRow, Hyperparameter
from agilerl.batch import RolloutBatch
from agilerl.data.normalizer import reward_moments
from agilerl.data.rollout import Rollout
from agilerl.envs.spaces import Array, flatten
from agilerl.hpo.ranges import RLParameter, Wide


class RolloutAlgorithm(RLAlgorithm):
    """An on-policy algorithm. A subclass adds `explore`, `state_values` and `targets`.

    One member's methods serve the rows of all, so they read hyperparameters from `hp`. The losses
    get a `RolloutBatch`. A plugin registers the class with `population=ON_POLICY`.
    """

    schedule = (4_000_000, 4_096)
    batch_type: ClassVar[type[RolloutBatch]] = RolloutBatch

    batch_size = Hyperparameter(128, "Transitions in one update.", low=1, high=1_000_000)
    learn_step = Hyperparameter(1024, "Transitions in a member's rollout.", low=1, high=10**8)
    update_epochs = Hyperparameter(
        10, "Passes over each rollout.", low=1, wide=Wide("updates", 0.3, 2)
    )
    gamma = Hyperparameter(
        0.99,
        "Discount.",
        low=0,
        high=1,
        search=RLParameter(0.9, 0.999, 0.5, 2, scale="horizon"),
        wide=DISCOUNT,
    )
    num_envs = Hyperparameter(1, "Above 1, a run's environments for each member. Else 8.", low=1)

    @abstractmethod
    def explore(
        self,
        output: Array,
        mask: Array,
        hp: ByRow,
        memory: dict[str, Array],
        rng: np.random.Generator,
    ) -> Array:
        """Training actions from the policy's `output`, which has a row for each environment.

        `memory` keeps arrays by row between calls. A row's are zeroed when its episode ends.
        """

    @abstractmethod
    def state_values(self, output: Array, mask: Array) -> Array:
        """[rows]: what each observation is worth, for `Rollout.value` and `next_value`."""

    @abstractmethod
    def targets(self, rollout: Rollout, hp: ByRow) -> dict[str, Array]:
        """Further fields for the loss, such as `target`, each [steps, envs, ...].

        It is called once for each rollout, before the epochs. `hp` is [steps, envs] too.
        """

    def policy_inputs(
        self, mask: Array, state: Array, rng: np.random.Generator | None = None
    ) -> dict[str, Array]:
        """The policy's inputs beside the observation. Without `rng`, it acts greedily."""
        return {}

    def step_fields(self, output: Array, mask: Array, actions: Array) -> dict[str, Array]:
        """What a rollout keeps of a step, beside the policy's inputs."""
        spaces, leaves = flatten(self.action_space).values(), flatten(actions).values()
        counted = [
            (x.astype(np.float32) if x.dtype.kind == "f" else x.astype(np.int64))
            - getattr(space, "start", 0)
            for space, x in zip(spaces, leaves, strict=True)
        ]
        if actions.dtype.names:
            counted = [np.hstack([x.reshape(len(x), -1) for x in counted], dtype=np.float32)]
        return {"action": counted[0], "output": output} | ({"mask": mask} if mask.size else {})

    def value_scale(self) -> tuple[float, float]:
        """A value is the first plus the second times what `state_values` gives."""
        return 0, 1

    def observe_rewards(self, rewards: Array, terminated: Array) -> float:
        """Add its own steps' to the statistics. Returns what they are to be divided by."""
        self.learner.normalizer.add(rewards=reward_moments(rewards, terminated))
        return float(self.learner.statistics()["reward_scale"])

    def scaled_targets(self, targets: Mapping[str, Array], acting: Array) -> Mapping[str, Array]:
        """The `targets` of its own steps, [steps, ...], as the loss is to get them."""
        return targets

    @property
    def error_limit(self) -> float | None:
        """The mean error in an epoch after which no more follow."""
        return None
