"""The base of algorithms that learn from a replay buffer."""

import functools
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar, NamedTuple, Self

import numpy as np
from torch import Tensor

from agilerl.algorithms.agent import RLAlgorithm
from agilerl.algorithms.hyperparameter import DISCOUNT, ByRow, Hyperparameter, Ratio
from agilerl.batch import ReplayBatch
from agilerl.data.normalizer import Observed, RunningMeanStd, reward_moments
from agilerl.engine.inference import ActionFunction, Forward, infer
from agilerl.engine.learner import Tensors
from agilerl.envs.spaces import Array, field_of, leaves_of
from agilerl.hpo.ranges import RLParameter, Wide
from agilerl.protocols import State


class Prioritised(NamedTuple):
    """The names of the hyperparameters that hold prioritised replay's two exponents."""

    alpha: str
    beta: str


class OffPolicyAlgorithm(RLAlgorithm):
    """A subclass adds `explore`. Its losses get a `ReplayBatch`.

    With a `state_size` it is recurrent: its policy gets a `state` and appends the next one to its
    output, and its losses get a `SequenceBatch` of `sequence_length` steps.
    """

    batch_type: ClassVar[type[ReplayBatch]] = ReplayBatch
    prioritised_replay: ClassVar[Prioritised | None] = None
    """Without this, a run draws its batches evenly."""
    meant_for_datasets: ClassVar[bool] = False
    """Whether its own loss keeps it to the actions that a dataset shows."""
    needs_dataset: ClassVar[bool] = False
    """Whether it can learn nothing from steps of its own."""
    exploration_hyperparameters: ClassVar[tuple[str, ...]] = ("learn_step",)
    noise_state: Array | None = None
    """The state of any noise process, between a hand-written loop's calls of `get_action`."""
    _memory: Array | float = 0.0

    batch_size = Hyperparameter(64, "Transitions in one update.", low=1, high=1_000_000)
    learn_step = Ratio(
        0.5,
        "The member's own transitions per update. It may be a fraction.",
        low=0.001,
        wide=Wide("updates", 4, 0.5),
    )
    gamma = Hyperparameter(
        0.99,
        "Discount.",
        low=0,
        high=1,
        search=RLParameter(0.98, 0.997, 0.6, 1.6, scale="horizon"),
        wide=DISCOUNT,
    )
    n_step = Hyperparameter(
        1,
        "Rewards summed before the target network takes over.",
        low=1,
        high=1000,
        search=RLParameter(1, 10, 0.6, 1.6, int),
        wide=Wide("horizon", 0.1, 16, most=16),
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
        hp: ByRow,
        memory: dict[str, Array],
        rng: np.random.Generator,
    ) -> Array:
        """Training actions for rows that may belong to different members.

        `hp.age` is the member's own steps so far, divided by the number of environments.
        `memory` keeps arrays by row between calls. A row's are zeroed when its episode ends.
        """

    def draw_noise(self, updates: int, batch_size: int) -> dict[str, Array]:
        """Further fields for the loss, as float32 [updates, batch_size, ...] from `self.rng`."""
        return {}

    def acting_noise(self, peers: Sequence[Self], rng: np.random.Generator) -> dict[str, Array]:
        """Further inputs for the policy while `peers` explore."""
        return {}

    @property
    def burn_in(self) -> int:
        """Steps at the start of a sequence that only fill a recurrent agent's memory."""
        return self.sequence_length // 4

    def reset_memory(self) -> None:
        """Tell a recurrent agent's `act` that a new episode begins."""
        self._memory = 0.0

    def remembering(self, policy: Callable[..., Array], state: Array) -> tuple[Array, Array]:
        """The output of `policy`, which is given any `state`, and the next state."""
        if not (size := state.shape[1]):
            return policy(), state
        output = policy(state=state)
        return output[:, :-size], output[:, -size:]

    def next_output(self, inputs: Tensors) -> Array:
        """For one observation, which a recurrent agent then remembers."""
        state = np.zeros((1, self.state_size), np.float32) + self._memory
        output, self._memory = self.remembering(
            lambda **more: infer(self.learner, inputs | more), state
        )
        return output

    def _act(self, inputs: Tensors, mask: Array) -> Array:
        return self.choose(self.next_output(inputs), mask)

    def greedy_policy(self, forward: Forward) -> ActionFunction:
        if not self.state_size:
            return super().greedy_policy(forward)
        state = np.zeros((1, self.state_size), np.float32)

        def policy(owners: Array, obs: Array, mask: Array, starts: Array) -> Array:
            nonlocal state
            before = np.where(starts[:, None], 0, state)
            output, state = self.remembering(functools.partial(forward, owners, obs), before)
            return self.choose(output, mask)

        return policy

    @property
    def needs_first_steps(self) -> bool:
        """Whether the loss also reads each window's first step, as `first_reward` and so on."""
        return False

    def network_actions(self, stored: Tensor, *batch_shape: int) -> Tensor:
        """The environment's actions, as the networks and the losses count them."""
        actions = stored.reshape(*batch_shape, *(self.action_space.shape or ()))
        return actions - self.first_action if self.first_action else actions

    def measure(self, steps: Mapping[str, Tensor]) -> tuple[Observed, RunningMeanStd]:
        """The observations and the rewards of single steps, for `Normalizer.add`."""
        seen = self.learner.normalizer.measure(self.encoding.samples(leaves_of(steps, "obs")))
        return seen, reward_moments(steps["reward"].cpu(), steps["discount"].cpu() == 0)

    def state_dict(self) -> State:
        noise = {} if self.noise_state is None else {"noise": self.noise_state.copy()}
        return super().state_dict() | noise

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self.noise_state = state["noise"].copy() if "noise" in state else None
        self.reset_memory()


def first_steps(single: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The outcomes of one-step windows, under the names that they have beside n-step ones."""
    outcome = ("reward", "discount", "next_obs", "next_action_mask")
    return {f"first_{name}": value for name, value in single.items() if field_of(name) in outcome}
