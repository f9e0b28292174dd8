"""The base of actor-critics that learn from their own latest rollout, on any action space."""

import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol, final, overload

import numpy as np
import torch
from torch import Tensor, nn

from agilerl.algorithms.agent import RLAlgorithm
from agilerl.algorithms.continuous import SHARE_ENCODERS
from agilerl.algorithms.hyperparameter import ByRow, Hyperparameter
from agilerl.algorithms.rollout import RolloutAlgorithm
from agilerl.batch import Observation, PolicyBatch
from agilerl.data.normalizer import RunningMeanStd
from agilerl.data.rollout import Rollout
from agilerl.engine.inference import ActionFunction, Forward, infer
from agilerl.engine.learner import Tensors
from agilerl.envs.spaces import Array, Space
from agilerl.errors import UsageError, integer, truth
from agilerl.hpo.ranges import RLParameter, Wide
from agilerl.networks.builder import Part
from agilerl.networks.distributions import NO_BOUNDS, Distribution, Draws, Reading
from agilerl.networks.encoder_head import EncoderHead
from agilerl.networks.parameter import LearnedVector
from agilerl.protocols import State


class RecurrentNetwork(Protocol):
    """Given a state, it also returns the next one."""

    @overload
    def __call__(self, obs: Observation, /) -> Tensor: ...
    @overload
    def __call__(
        self, obs: Observation, /, *, state: Tensor, starts: Tensor | None
    ) -> tuple[Tensor, Tensor]: ...


class Networks:
    actor: RecurrentNetwork
    critic: RecurrentNetwork
    log_std: Callable[[], Tensor]
    """Only where the distribution has `deviations`."""


class Decision(NamedTuple):
    """The policy's output for some rows, taken apart."""

    action: Array
    log_prob: Array
    entropy: Array
    value: Array
    """In the critic's own scale."""
    state: Array


def evaluate(
    distribution: Distribution, networks: Networks, batch: PolicyBatch, starts: Tensor | None
) -> tuple[Reading, Tensor, list[Tensor]]:
    """The distribution's parameters, the value, and any next recurrent states."""
    states = []
    if batch.state is None:
        output, value = networks.actor(batch.obs), networks.critic(batch.obs)
    else:
        before = batch.state.unflatten(1, (2, -1)).unbind(1)
        output, actor_state = networks.actor(batch.obs, state=before[0], starts=starts)
        value, critic_state = networks.critic(batch.obs, state=before[1], starts=starts)
        states = [actor_state, critic_state]
    mask = None if batch.mask is None else batch.mask.flatten(0, -2)
    log_std = networks.log_std() if distribution.deviations else None
    return Reading(output, mask, log_std), value[:, 0], states


def decide(distribution: Distribution, networks: Networks, batch: PolicyBatch) -> Tensor:
    """The fields of a `Decision`, side by side."""
    no_starts = batch.noise.new_zeros(batch.noise.shape[0], 1, dtype=torch.bool)
    parameters, value, states = evaluate(distribution, networks, batch, no_starts)
    action = distribution.sample(parameters, batch.noise)
    scalars = torch.stack([*distribution.score(parameters, action), value], 1)
    return torch.cat([action, scalars, *states], 1)


class OnPolicyAlgorithm(RolloutAlgorithm):
    """An actor-critic with generalised advantages. Its policy draws the actions, from `noise`.

    Its loss's error is the divergence that `target_kl` limits.
    """

    unbounded_from = NO_BOUNDS

    gae_lambda = Hyperparameter(
        0.95,
        "How far advantages look ahead.",
        low=0,
        high=1,
        search=RLParameter(0.85, 0.98, 0.6, 1.6, scale="horizon"),
        wide=Wide("horizon", 2, 0.5, scale="horizon"),
    )
    noise_hold = Hyperparameter(
        1.0,
        "The mean number of a rollout's steps that draw their actions with the same noise.",
        low=1,
        search=RLParameter(1, 16, 0.5, 2),
        wide=Wide("exploration", 1, 32),
    )
    target_kl = Hyperparameter[float | None](
        None, "The mean divergence in an epoch after which no more follow.", above=0
    )
    num_envs = Hyperparameter(
        1,
        "Rows of `get_initial_hidden_state`. Above 1, also a run's environments for each member.",
        low=1,
    )
    action_std_init = Hyperparameter(
        -0.5,
        "The first log deviation of Box actions, whose bounds count as -1 and 1.",
        low=-20,
        high=20,
        fixed=True,
    )
    squash_output = Hyperparameter(
        False, "Whether Box actions go through a tanh, and are not cut at the bounds.", fixed=True
    )
    share_encoders = Hyperparameter[bool | None](None, SHARE_ENCODERS, kind=bool, fixed=True)
    recurrent = Hyperparameter(False, "Whether actor and critic each have an LSTM.", fixed=True)
    max_seq_len = Hyperparameter(
        8, "The steps through which its gradient flows.", low=1, high=4096, fixed=True
    )

    def __init__(self, *arguments: Any, use_rollout_buffer: bool = True, **options: Any) -> None:
        if options.get("max_seq_len", 0) is None:
            del options["max_seq_len"]
        super().__init__(*arguments, **options)
        self.use_rollout_buffer = truth("use_rollout_buffer", use_rollout_buffer)
        """Whether `collect_rollouts` may leave a rollout with it."""
        self.reset_memory()

    def load_state_dict(self, state: State) -> None:
        if (saved := state["hyperparameters"].get("squash_output", False)) != self.squash_output:
            raise UsageError(f"The saved agent has squash_output={saved}. Build this one alike.")
        super().load_state_dict(state)
        self.reset_memory()

    @classmethod
    def network_roles(cls, hyperparameters: Mapping[str, object]) -> dict[str, str]:
        if hyperparameters.get("squash_output"):
            return {"actor": "means before a tanh", "critic": "a state's value"}
        return {"actor": "means or logits", "critic": "a state's value", "log_std": "deviations"}

    def start_from(self, state: State, source: type[RLAlgorithm]) -> None:
        super().start_from(state, source)
        self.reset_memory()

    @functools.cached_property
    def distribution(self) -> Distribution:
        return Distribution(self.action_space)

    def make_distribution(self, action_space: Space) -> Distribution:
        """It squashes if `squash_output` is true here or in net_config."""
        self._values["squash_output"] |= self._builder.config.get("squash_output") is True
        self._builder.squashes = self.squash_output
        if self.squash_output and not self.distribution.deviations:
            raise UsageError(f"squash_output is for Box actions, not {self.action_space}.")
        return Distribution(action_space, self.squash_output)

    def make_networks(
        self, distribution: Distribution, actor: Part | None, critic: Part | None
    ) -> dict[str, nn.Module]:
        self.build_with_memory()
        networks = {"actor": self.make_actor(distribution.outputs, soft=True, part=actor)}
        if distribution.masks > 1 and self._builder.of(actor).gives_probabilities():
            message = "actor_network seems to end in a softmax. Its outputs are read as logits, so"
            warnings.warn(f"{message} the policy can never be sure. Leave it out.", stacklevel=7)
        networks["critic"] = self.make_critic(part=critic)
        if distribution.deviations:
            networks["log_std"] = LearnedVector(distribution.deviations, self.action_std_init)
        return networks

    @property
    def sequence_length(self) -> int:
        return self.max_seq_len if self.recurrent else 1

    def structure(self) -> dict[str, object]:
        return super().structure() | {"squash_output": self.squash_output}

    def value_scale(self) -> tuple[float, float]:
        """A value is the first plus the second times the critic's output."""
        return self.learner.normalizer.returns() if self.learner.rescales else (0, 1)

    def observe_rewards(self, rewards: Array, terminated: Array) -> float:
        return 1  # it rescales the returns instead

    def targets(self, rollout: Rollout, hp: ByRow) -> dict[str, Array]:
        advantage = rollout.advantages(hp.gamma, hp.gae_lambda)
        return {"advantage": advantage, "target": advantage + rollout.value}

    def scaled_targets(self, targets: Mapping[str, Array], acting: Array) -> Mapping[str, Array]:
        self.learner.normalizer.add(returns=RunningMeanStd.of([targets["target"][acting][:, None]]))
        mean, deviation = self.value_scale()
        advantage = _standardised(targets["advantage"], acting)
        return {**targets, "advantage": advantage, "target": (targets["target"] - mean) / deviation}

    @property
    def error_limit(self) -> float | None:
        return self.target_kl

    def leaves_a_choice(self, mask: Array) -> bool:
        return self.distribution.leaves_a_choice(mask)

    @property
    def state_size(self) -> int:
        actor = self.network("actor")
        memory = actor.memory if self.recurrent and isinstance(actor, EncoderHead) else None
        return 0 if memory is None else 2 * memory.state_size

    def get_initial_hidden_state(self, num_envs: int | None = None) -> Array:
        """Zeros, with a row for each environment. Zero a row again when its episode ends."""
        rows = integer("num_envs", num_envs or self.num_envs)
        return np.zeros((rows, self.state_size), np.float32)

    def reset_memory(self) -> None:
        """Tell a recurrent agent's `act` that a new episode begins."""
        self._memory = self.get_initial_hidden_state(1)

    def policy_inputs(
        self, mask: Array, state: Array, rng: np.random.Generator | None = None
    ) -> dict[str, Array]:
        distribution = self.distribution
        shape = len(mask), distribution.outputs
        noise = distribution.noise(rng, len(mask)) if rng else np.zeros(shape, np.float32)
        return {k: v for k, v in {"noise": noise, "mask": mask, "state": state}.items() if v.size}

    def decision(self, output: Array) -> Decision:
        """The policy's output, taken apart."""
        width = self.distribution.width
        end = width + 3 * (len(self.players) or 1)
        scalars = output[:, width:end].reshape(len(output), 3, *self.reward_shape)
        log_prob, entropy, value = scalars.swapaxes(0, 1)
        return Decision(output[:, :width], log_prob, entropy, value, output[:, end:])

    def choose(self, output: Array, mask: Array) -> Array:
        return self.distribution.to_env(self.decision(output).action)

    @final
    def explore(
        self,
        output: Array,
        mask: Array,
        hp: ByRow,
        memory: dict[str, Array],
        rng: np.random.Generator,
    ) -> Array:
        """The policy has already drawn them, and `log_prob` is theirs."""
        return self.choose(output, mask)

    def state_values(self, output: Array, mask: Array) -> Array:
        return self.decision(output).value

    def step_fields(self, output: Array, mask: Array, actions: Array) -> dict[str, Array]:
        decision = self.decision(output)
        return {"action": decision.action, "log_prob": decision.log_prob}

    def _act(self, inputs: Tensors, mask: Array, rng: np.random.Generator | None = None) -> Array:
        output = infer(self.learner, inputs | self.policy_inputs(mask, self._memory, rng))
        self._memory = self.decision(output).state
        return self.choose(output, mask)

    def _sample(self, inputs: Tensors, mask: Array) -> Array:
        return self._act(inputs, mask, self.rng)

    def sampled_step(
        self, policy: Callable[..., Tensor], mask: Tensor, state: Tensor, draws: Draws
    ) -> tuple[Tensor, Tensor]:
        noise = {"noise": self.distribution.drawn_noise(draws)}
        return self.greedy_step(lambda **inputs: policy(**inputs | noise), mask, state)

    def greedy_step(
        self, policy: Callable[..., Tensor], mask: Tensor, state: Tensor
    ) -> tuple[Tensor, Tensor]:
        noise = state.new_zeros(state.shape[0], self.distribution.outputs)
        extras = {"noise": noise, "mask": mask, "state": state}
        output = policy(**{name: x for name, x in extras.items() if x.shape[1]})
        end, size = output.shape[1], state.shape[1]
        return output.narrow(1, 0, self.distribution.width), output.narrow(1, end - size, size)

    def greedy_policy(self, forward: Forward) -> ActionFunction:
        state = self.get_initial_hidden_state(1)

        def policy(owners: Array, obs: Array, mask: Array, starts: Array) -> Array:
            nonlocal state
            output = forward(
                owners, obs, **self.policy_inputs(mask, np.where(starts[:, None], 0, state))
            )
            state = self.decision(output).state
            return self.choose(output, mask)

        return policy


def _standardised(values: Array, counted: Array) -> Array:
    """Along the first axis, by the entries that are `counted`. The others become zero."""
    count = np.maximum(counted.sum(0), 1)
    centred = (values - (values * counted).sum(0) / count) * counted
    deviation = np.sqrt((centred**2).sum(0) / count)
    return centred / np.where(deviation > 0, deviation, 1)
