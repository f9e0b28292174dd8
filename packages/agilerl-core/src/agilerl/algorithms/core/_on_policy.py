"""The base of actor-critics that learn from their own latest rollout, on any action space."""

import collections
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from agilerl._errors import UsageError, integer
from agilerl.algorithms.core._agent import RLAlgorithm
from agilerl.algorithms.core._continuous import SHARE_ENCODERS
from agilerl.algorithms.core._epochs import learn_from
from agilerl.algorithms.core._hyperparameter import Hyperparameter
from agilerl.algorithms.core._listed import Asked, listed_rollout
from agilerl.algorithms.core.registry import RLParameter
from agilerl.components._rollout import Array, Rollout
from agilerl.engine._acting import Forward, infer
from agilerl.engine._engine import Engine
from agilerl.envs._episodes import Policy as Player
from agilerl.envs._records import several
from agilerl.networks._builder import Part
from agilerl.networks._distributions import NO_BOUNDS, Distribution, Reading
from agilerl.networks._free import Free
from agilerl.protocols import State


class Decision(NamedTuple):
    """The policy's output for some rows, taken apart."""

    action: Array
    log_prob: Array
    entropy: Array
    value: Array
    """In the critic's own scale."""
    state: Array


def evaluate(
    networks: Any, inputs: Any, starts: Any = None
) -> tuple[Reading, Tensor, list[Tensor]]:
    """What the distribution reads, the value, and the memories' next states, if there are any."""
    states = []
    if hasattr(inputs, "state"):
        before = inputs.state.unflatten(1, (2, -1)).unbind(1)
        output, after = networks.actor(inputs.obs, state=before[0], starts=starts)
        value, critics = networks.critic(inputs.obs, state=before[1], starts=starts)
        states = [after, critics]
    else:
        output, value = networks.actor(inputs.obs), networks.critic(inputs.obs)
    mask = inputs.mask.flatten(0, -2) if hasattr(inputs, "mask") else None
    log_std = networks.log_std() if hasattr(networks, "log_std") else None
    return Reading(output, mask, log_std), value[:, 0], states


def decide(distribution: Distribution, networks: Any, inputs: Any) -> Tensor:
    going_on = inputs.noise.new_zeros(inputs.noise.shape[0], 1, dtype=torch.bool)
    reading, value, states = evaluate(networks, inputs, going_on)
    action = distribution.sample(reading, inputs.noise)
    scalars = torch.stack([*distribution.score(reading, action), value], 1)
    return torch.cat([action, scalars, *states], 1)


class OnPolicyAlgorithm(RLAlgorithm):
    """A loss gets `obs`, `action`, `log_prob`, a standardised `advantage` and a value's `target`.

    Its error is the divergence that `target_kl` limits. A recurrent agent's rows are sequences.
    They also have their first `state`, and flags for episodes' `starts` and for `real` steps.
    """

    schedule = (4_000_000, 4_096)
    _no_bounds_from = NO_BOUNDS

    batch_size = Hyperparameter(128, "Transitions in one update.", low=1, high=1_000_000)
    learn_step = Hyperparameter(1024, "Transitions in a member's rollout.", low=1, high=10**8)
    update_epochs = Hyperparameter(10, "Passes over each rollout.", low=1)
    gamma = Hyperparameter(
        0.99, "Discount.", low=0, high=1, search=RLParameter(0.9, 0.999, 0.5, 2, scale="horizon")
    )
    gae_lambda = Hyperparameter(
        0.95,
        "How far advantages look ahead.",
        low=0,
        high=1,
        search=RLParameter(0.85, 0.98, 0.6, 1.6, scale="horizon"),
    )
    noise_hold = Hyperparameter(
        1.0,
        "The mean number of a rollout's steps that draw their actions with the same noise.",
        low=1,
        search=RLParameter(1, 16, 0.5, 2),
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
    share_encoders = Hyperparameter[bool | None](None, SHARE_ENCODERS, kind=bool, fixed=True)
    recurrent = Hyperparameter(False, "Whether actor and critic each have an LSTM.", fixed=True)
    max_seq_len = Hyperparameter(
        8, "The steps through which its gradient flows.", low=1, high=4096, fixed=True
    )

    def __init__(self, *arguments: Any, use_rollout_buffer: bool = True, **options: Any) -> None:
        if options.get("max_seq_len", 0) is None:
            del options["max_seq_len"]
        super().__init__(*arguments, **options)
        self._forget()

    def _forget(self) -> None:
        self._rollout: Rollout | None = None
        self._asked: collections.deque[Asked] = collections.deque()
        self._memory = self.get_initial_hidden_state(1)

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._forget()

    @functools.cached_property
    def _distribution(self) -> Distribution:
        return Distribution(self.action_space)

    def _networks_for(
        self, distribution: Distribution, actor: Part | None, critic: Part | None
    ) -> dict[str, nn.Module]:
        self._values["recurrent"] |= self._builder.config.get("recurrent") is True
        self._builder.remembers = self.recurrent
        networks = {"actor": self.make_actor(distribution.outputs, soft=True, part=actor)}
        if distribution.masks > 1 and self._builder.of(actor).gives_probabilities():
            message = "actor_network seems to end in a softmax. Its outputs are read as logits, so"
            warnings.warn(f"{message} the policy can never be sure. Leave it out.", stacklevel=6)
        networks["critic"] = self.make_critic(part=critic)
        if distribution.deviations:
            networks["log_std"] = Free(distribution.deviations, self.action_std_init)
        return networks

    def _span(self) -> int:
        return self.max_seq_len if self.recurrent else 1

    def _structure(self) -> dict[str, Any]:
        return super()._structure() | {"size of memory": self.get_initial_hidden_state(1).shape}

    def _value_scale(self) -> tuple[float, float]:
        """A value is the first plus the second times the critic's output."""
        return self._learner.scales.returns() if self._learner.rescales else (0, 1)

    def _leaves_a_choice(self, mask: Array) -> bool:
        return self._distribution.leaves_a_choice(mask)

    @property
    def _state_size(self) -> int:
        return 2 * self.actor.memory.state_size if self.recurrent else 0

    def get_initial_hidden_state(self, num_envs: int | None = None) -> Array:
        """Zeros, with a row for each environment. Zero a row again when its episode ends."""
        rows = integer("num_envs", num_envs or self.num_envs)
        return np.zeros((rows, self._state_size), np.float32)

    def reset_memory(self) -> None:
        """Tell a recurrent agent's `act` that a new episode begins."""
        self._memory = self.get_initial_hidden_state(1)

    def _extras(self, mask: Array, state: Array, rng: Any = None) -> dict[str, Array]:
        """The policy's inputs beside the observation. Without `rng`, it acts greedily."""
        distribution = self._distribution
        shape = len(mask), distribution.outputs
        noise = distribution.noise(rng, len(mask)) if rng else np.zeros(shape, np.float32)
        return {k: v for k, v in {"noise": noise, "mask": mask, "state": state}.items() if v.size}

    def _decision(self, output: Array) -> Decision:
        width = self._distribution.width
        end = width + 3 * (len(self.players) or 1)
        scalars = output[:, width:end].reshape(len(output), 3, *self._by_player)
        log_prob, entropy, value = scalars.swapaxes(0, 1)
        return Decision(output[:, :width], log_prob, entropy, value, output[:, end:])

    def choose(self, output: Array, mask: Array) -> Array:
        return self._distribution.to_env(self._decision(output).action)

    def _act(self, inputs: dict[str, Tensor], mask: Array) -> Array:
        output = infer(self._learner, inputs | self._extras(mask, self._memory))
        self._memory = self._decision(output).state
        return self.choose(output, mask)

    def _greedy_step(
        self, policy: Callable[..., Tensor], mask: Tensor, state: Tensor
    ) -> tuple[Tensor, Tensor]:
        noise = state.new_zeros(state.shape[0], self._distribution.outputs)
        extras = {"noise": noise, "mask": mask, "state": state}
        output = policy(**{name: x for name, x in extras.items() if x.shape[1]})
        end, size = output.shape[1], state.shape[1]
        return output.narrow(1, 0, self._distribution.width), output.narrow(1, end - size, size)

    def _greedy(self, forward: Forward) -> Player:
        state = self.get_initial_hidden_state(1)

        def policy(owners: Array, obs: Array, mask: Array, starts: Array) -> Array:
            nonlocal state
            output = forward(owners, obs, **self._extras(mask, np.where(starts[:, None], 0, state)))
            state = self._decision(output).state
            return self.choose(output, mask)

        return policy

    def get_action(
        self, obs: Any, action_mask: Any = None, hidden_state: Any = None
    ) -> tuple[Any, ...]:
        """Legal actions, their log-probabilities, entropies and values, by observation.

        A recurrent agent also returns its next `hidden_state`.
        """
        inputs, mask = self._batch_inputs(obs, action_mask)
        state = self.get_initial_hidden_state(len(mask))
        if hidden_state is not None:
            if np.shape(hidden_state) != state.shape:
                raise UsageError(
                    f"hidden_state has shape {np.shape(hidden_state)}, not {state.shape}."
                )
            state[:] = hidden_state
        extras = self._extras(mask, state, self.rng if self.training else None)
        output = infer(self._learner, inputs | extras)
        decision, (mean, deviation) = self._decision(output), self._value_scale()
        if self.training and (self.recurrent or self._asked or not mask.all()):
            self._asked.append(Asked(decision.action, decision.log_prob.copy(), mask, state))
            while len(self._asked) > max(self.learn_step, 10_000):
                self._asked.popleft()
        action = several(self.action_space, self.choose(output, mask))
        result = action, decision.log_prob, decision.entropy, mean + deviation * decision.value
        return (*result, decision.state) if self.recurrent else result

    def learn(self, experiences: Sequence[Any] | None = None) -> float:
        """Run the epochs on what `collect_rollouts` gathered, and return the mean loss.

        Or on `(obs, actions, log_probs, rewards, dones, values, next_obs, next_done)`, of which the
        first six have an entry for each step. `dones[t]` is the flag from before step t.
        """
        rollout = self._rollout if experiences is None else listed_rollout(self, experiences)
        if rollout is None:
            raise UsageError("There is nothing to learn from. Call `collect_rollouts` first.")
        self._rollout = None
        self._asked.clear()
        self._note_masks(self._given_masks)
        engine = Engine("plain")
        engine.begin([self._learner])
        learn_from(rollout, [self], engine)
        nothing = torch.full(self._by_player, torch.nan)
        return self._reported(next(iter(engine.plain_losses()[0].values()), nothing))
