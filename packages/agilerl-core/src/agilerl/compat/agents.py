"""The methods that a hand-written loop calls on an agent: `get_action`, `learn` and `test`.

Each function here becomes a method of the class that it names, and of that class's subclasses.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from agilerl.algorithms.agent import NEEDS_A_MASK, RLAlgorithm, all_finite
from agilerl.algorithms.continuous import ContinuousAlgorithm
from agilerl.algorithms.ddpg import DDPG
from agilerl.algorithms.dqn import DQN
from agilerl.algorithms.dqn_rainbow import RainbowDQN
from agilerl.algorithms.hyperparameter import ByRow
from agilerl.algorithms.off_policy import OffPolicyAlgorithm, first_steps
from agilerl.algorithms.on_policy import OnPolicyAlgorithm
from agilerl.algorithms.sac import SAC
from agilerl.compat.buffers import REQUIRED, Sample
from agilerl.compat.rollouts import ActionCall, action_calls, take_rollout
from agilerl.data.replay import MASK
from agilerl.engine.engine import Engine
from agilerl.engine.inference import infer
from agilerl.engine.learner import Tensors
from agilerl.envs.masks import as_mask, in_observation, key_in_space
from agilerl.envs.players import PATH, Players
from agilerl.envs.spaces import Array, leaves_of, nest, vector_value
from agilerl.errors import UsageError, integer, number
from agilerl.plugins.translation import translated
from agilerl.protocols import average
from agilerl.training.evaluation import Evaluator, episode_seeds, vec_env_for
from agilerl.training.on_policy import learn_from

_Experiences = Mapping[str, Any]
"""A buffer's sample, or any mapping like it."""
_Method = TypeVar("_Method", bound=Callable[..., object])
_METHODS: dict[tuple[type, str], Callable[..., object]] = {}


def _method(kind: type, name: str) -> Callable[[_Method], _Method]:
    def register(function: _Method) -> _Method:
        function.__name__, function.__qualname__ = name, f"{kind.__name__}.{name}"
        _METHODS[kind, name] = translated(function)
        return function

    return register


def find_method(owner: type, name: str) -> Callable[..., object]:
    """`RLAlgorithm` calls this lazily, so that it need not import this package."""
    for kind in owner.__mro__:
        if (kind, name) in _METHODS:
            return _METHODS[kind, name]
    raise AttributeError(f"{owner.__name__!r} has no attribute {name!r}")


@_method(RLAlgorithm, "test")
def _test(
    self: RLAlgorithm,
    env: object,
    swap_channels: bool = False,
    max_steps: int | None = None,
    loop: int = 1,
    vectorized: bool | None = None,
) -> float:
    """Append to `fitness` the mean return of `loop` greedy episodes in each sub-environment.

    `vectorized=False` asks for one episode at a time, which takes a single environment.
    """
    if vectorized is False and getattr(env, "num_envs", 1) > 1:
        raise UsageError("vectorized=False needs a single environment, not a vector of them.")
    envs = vec_env_for(self, env, swap_channels, training=False)
    seeds = episode_seeds(integer("loop", loop) * envs.num_envs, int(self.rng.integers(2**31)))
    self.fitness.append(average(Evaluator(envs, max_steps).score_agent(self, seeds)))
    return self.fitness[-1]


@_method(DQN, "get_action")
def _dqn_action(self: DQN, obs: object, epsilon: float = 0.0, action_mask: object = None) -> Array:
    """Epsilon-greedy actions, one for each observation. In the mask, 1 marks a legal one."""
    output, mask = _outputs(self, obs, action_mask)
    if number("epsilon", epsilon, 0, 1) and self.training:
        random = self.rng.random((len(output), 1)) < epsilon
        output = np.where(random, self.rng.random(output.shape), output)
    return self.choose(output, mask)


@_method(DQN, "learn")
def _dqn_learn(self: DQN, experiences: _Experiences) -> float:
    """Take one update on a batch, and return its loss."""
    return _update(self, experiences)[0]["loss"]


@_method(RainbowDQN, "get_action")
def _rainbow_action(
    self: RainbowDQN, obs: object, action_mask: object = None, training: bool = True
) -> Array:
    """Greedy actions under fresh weight noise. A user's own network explores by `eps_end`."""
    training = training and self.training
    if training and (noise := self.acting_noise([self], self.rng)):
        return self.choose(*_outputs(self, obs, action_mask, **noise))
    return _dqn_action(self, obs, self.eps_end * training, action_mask)


@_method(RainbowDQN, "learn")
def _rainbow_learn(
    self: RainbowDQN,
    experiences: _Experiences,
    n_experiences: _Experiences | None = None,
    per: bool = False,
) -> tuple[float, Tensor | None, Array | None]:
    """Take one update. Returns the loss and, with `per`, the rows and their new priorities."""
    if per and not {"idxs", "weights"} <= set(experiences.keys()):
        raise UsageError("per=True needs a sample from a PrioritizedReplayBuffer.")
    losses, priorities = _update(self, experiences, n_experiences)
    return losses["loss"], experiences["idxs"] if per else None, priorities if per else None


@_method(DDPG, "get_action")
def _ddpg_action(self: DDPG, obs: object, training: bool = True) -> Array:
    """[observations, *action shape], within the environment's bounds."""
    output, mask = _outputs(self, obs)
    if not (training and self.training):
        return self.choose(output, mask)
    memory = {"noise": np.zeros(output.shape)}
    if (before := self.noise_state) is not None:
        memory["noise"][: len(before)] = before[: len(output)]
    hp = ByRow(**self.learner.hyperparameters, age=(old := np.full(len(output), np.inf)), steps=old)
    action = self.explore(output, mask, hp, memory, self.rng)
    self.noise_state = memory["noise"]
    return action


@_method(DDPG, "reset_action_noise")
def _reset_noise(self: DDPG, indices: Sequence[int]) -> None:
    """Start the noise again for the environments whose episodes have ended."""
    if (noise := self.noise_state) is not None:
        ended = np.flatnonzero(indices) if np.asarray(indices).dtype == bool else indices
        noise[np.isin(np.arange(len(noise)), ended)] = 0


@_method(SAC, "get_action")
def _sac_action(self: SAC, obs: object, training: bool = True) -> Array:
    """[observations, *action shape], within the environment's bounds."""
    output, mask = _outputs(self, obs)
    if training and self.training:
        return self.to_env(self.sample(output, self.rng))
    return self.choose(output, mask)


@_method(ContinuousAlgorithm, "learn")
def _actor_critic_learn(
    self: ContinuousAlgorithm, experiences: _Experiences
) -> tuple[float | None, float]:
    """Take one update. Returns the actor's loss, if that was due, and the critics'."""
    losses, _ = _update(self, experiences)
    return losses.get("actor_loss"), losses["critic_loss"]


@_method(OnPolicyAlgorithm, "get_action")
def _on_policy_action(
    self: OnPolicyAlgorithm,
    obs: object,
    action_mask: object = None,
    hidden_state: Array | None = None,
) -> tuple[Array, ...]:
    """Legal actions, their log-probabilities, entropies and values, by observation.

    A recurrent agent also returns its next `hidden_state`.
    """
    inputs, mask = _inputs(self, obs, action_mask)
    state = self.get_initial_hidden_state(len(mask))
    if hidden_state is not None:
        if np.shape(hidden_state) != state.shape:
            raise UsageError(f"hidden_state has shape {np.shape(hidden_state)}, not {state.shape}.")
        state[:] = hidden_state
    extras = self.policy_inputs(mask, state, self.rng if self.training else None)
    output = infer(self.learner, inputs | extras)
    decision, (mean, deviation) = self.decision(output), self.value_scale()
    calls = action_calls(self)
    if self.training and (self.recurrent or calls or not mask.all()):
        calls.append(ActionCall(decision.action, decision.log_prob.copy(), mask, state))
        while len(calls) > max(self.learn_step, 10_000):
            calls.popleft()
    action = vector_value(self.action_space, self.choose(output, mask))
    result = action, decision.log_prob, decision.entropy, mean + deviation * decision.value
    return (*result, decision.state) if self.recurrent else result


@_method(OnPolicyAlgorithm, "learn")
def _on_policy_learn(self: OnPolicyAlgorithm, experiences: Sequence[object] | None = None) -> float:
    """Run the epochs on what `collect_rollouts` gathered, and return the mean loss.

    Or on `(obs, actions, log_probs, rewards, dones, values, next_obs, next_done)`, of which the
    first six have an entry for each step. `dones[t]` is the flag from before step t.
    """
    rollout = take_rollout(self, experiences)
    self.note_masks("restricted" in self.scratch)
    engine = Engine("plain")
    engine.begin([self.learner])
    learn_from(rollout, [self], engine)
    nothing = torch.full(self.reward_shape, torch.nan)
    return next(iter(engine.plain_losses()[0].values()), nothing).tolist()  # type: ignore[return-value]


def _inputs(agent: RLAlgorithm, obs: object, action_mask: object) -> tuple[Tensors, Array]:
    """Where `act` raises, this only warns, so that one step does not end a loop."""
    inputs, mask = agent.read_inputs(obs, action_mask)
    if not all_finite(inputs):
        warnings.warn("An observation holds NaN or infinity.", stacklevel=1)
    if action_mask is None:
        if agent.needs_mask and in_observation(obs, mask.shape[1]) is None:
            warnings.warn(NEEDS_A_MASK, stacklevel=1)
    elif agent.training and not mask.all():
        agent.scratch["restricted"] = True  # it counts at the next `learn`
    return inputs, mask


def _outputs(
    agent: OffPolicyAlgorithm, obs: object, action_mask: object = None, **more: Array
) -> tuple[Array, Array]:
    inputs, mask = _inputs(agent, obs, action_mask)
    if agent.training and (normalizer := agent.learner.normalizer).standardise:
        normalizer.add(normalizer.measure(agent.encoding.samples(leaves_of(inputs, "obs"))))
    return infer(agent.learner, inputs | more), mask


def _update(
    agent: OffPolicyAlgorithm, experiences: _Experiences, n_step_batch: _Experiences | None = None
) -> tuple[dict[str, Any], Array]:
    """One update on the plain path, which returns the losses and each sample's error.

    `n_step_batch` holds the same transitions as n-step windows.
    """
    single = batch = _table(agent, experiences, 1)
    if n_step_batch is not None:
        batch = single | _table(agent, n_step_batch, agent.n_step)
    elif (agent.n_step > 1 or agent.reward_shape) and isinstance(experiences, Sample):
        windows = experiences.lengthened(agent.n_step, agent.gamma, bool(agent.reward_shape))
        batch = single | {name: value.to(agent.device) for name, value in windows.items()}
        if (key := key_in_space(agent.observation_space, agent.action_space)) and windows:
            reached = as_mask(nest(batch, "next_obs")[key])
            batch[MASK] = windows.get(MASK, torch.from_numpy(reached)).to(agent.device)
    observations, rewards = agent.measure(single)
    agent.learner.normalizer.add(observations, rewards=rewards)
    agent.note_masks("restricted" in agent.scratch)
    if agent.needs_first_steps:
        batch |= first_steps(single)
    count = len(batch["reward"])
    batch["action"] = agent.network_actions(batch["action"], count)
    for name, noise in agent.draw_noise(1, count).items():
        batch[name] = torch.from_numpy(noise[0]).to(agent.device)
    losses, errors = agent.learner.update(batch)
    return {name: loss.tolist() for name, loss in losses.items()}, errors.cpu().numpy()


def _table(agent: OffPolicyAlgorithm, given: _Experiences, steps: int) -> Tensors:
    """A batch as the learner takes it. Its rewards span this many `steps`."""
    if not hasattr(given, "keys"):  # a tuple
        given = dict(zip(REQUIRED, given, strict=True))
    if missing := [name for name in REQUIRED if name not in given]:
        raise UsageError(f"A batch needs {', '.join(REQUIRED)}; missing: {missing}.")
    table = {name: torch.as_tensor(given[name]) for name in ("action", MASK) if name in given}
    for name, column in (("reward", "reward"), ("discount", "discount"), ("weight", "weights")):
        if column in given:
            table[name] = torch.as_tensor(given[column]).float().reshape(-1)
    continues = 1 - torch.as_tensor(given["done"]).float().reshape(-1)
    table.setdefault("discount", agent.gamma**steps * continues)
    for name in ("obs", "next_obs"):
        table |= {name + path: x for path, x in agent.encoding.batch(given[name]).items()}
    if (key := key_in_space(agent.observation_space, agent.action_space)) and MASK not in table:
        table[MASK] = torch.from_numpy(as_mask(given["next_obs"][key]))
    if agent.reward_shape:
        after = Players.of(table[f"next_obs{PATH}"])
        table["reward"], table["discount"] = after.reward, agent.gamma * (1 - after.terminated)
    return {name: value.to(agent.device) for name, value in table.items()}
