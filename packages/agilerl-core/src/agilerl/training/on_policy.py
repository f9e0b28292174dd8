"""A population whose members each collect their own rollouts, and learn from them in epochs."""

import contextlib
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch

from agilerl.algorithms.on_policy import OnPolicyAlgorithm
from agilerl.data.normalizer import Observed, RewardGuard, RunningMeanStd
from agilerl.data.replay import Indices
from agilerl.data.rollout import Rollout
from agilerl.engine.engine import Engine
from agilerl.engine.inference import Forward
from agilerl.envs.players import widened
from agilerl.envs.spaces import flatten, leaves_of
from agilerl.envs.vec import Array, Step, VecEnv
from agilerl.errors import UsageError
from agilerl.protocols import Purpose, Setup, Share, State
from agilerl.training.collector import Actor, Collector, Schedule, Writer
from agilerl.training.populations import (
    EpisodicPopulation,
    Quotas,
    Trained,
    build_members,
    run_options,
)
from agilerl.training.run_envs import RunEnvs

_log = logging.getLogger("agilerl")
_ENVS_PER_MEMBER = 8


class OnPolicyPopulation(EpisodicPopulation[OnPolicyAlgorithm]):
    """Without `evaluation_envs`, evaluation borrows `envs`, whose episodes then start again."""

    def __init__(
        self,
        members: Sequence[OnPolicyAlgorithm],
        envs: VecEnv,
        *,
        seed: int,
        planned_steps: int,
        evaluation_envs: VecEnv | None = None,
        eval_steps: int | None = None,
        engine: str = "auto",
    ) -> None:
        updates = planned_steps * members[0].update_epochs / members[0].batch_size
        # Acting alone repays compiling in a run of some length.
        updates += planned_steps / envs.num_envs
        super().__init__(
            members,
            evaluation_envs or envs,
            seed=seed,
            planned_updates=updates,
            eval_steps=eval_steps,
            engine=engine,
            training_envs=envs,
        )
        self._source = RolloutSource(envs, self.rng, self.reward_guard)

    @classmethod
    def create(cls, setup: Setup) -> Self:
        if setup.dataset is not None or setup.manifest["replay_buffer"]:
            raise UsageError(f"{setup.algorithm.algo} is on-policy: it has no dataset or replay.")
        if setup.manifest["training"]["learning_delay"]:
            raise UsageError(f"{setup.algorithm.algo} is on-policy: it has no learning_delay.")
        per_member = setup.agent_options["num_envs"]
        count = setup.size * (per_member if per_member > 1 else _ENVS_PER_MEMBER)
        with RunEnvs(setup, count) as envs:
            members = build_members(envs.fitted(setup), envs.spaces)
            population = cls(
                members, envs.open_training(), evaluation_envs=envs.evaluation, **run_options(setup)
            )
            return population.take_over(envs)

    def needs_errors(self) -> bool:
        return _limits_divergence(self.members)

    def check_share(self, share: Share) -> None:
        if share.updates and not share.steps:
            raise UsageError(
                f"An on-policy member learns only from its own steps, so it cannot have {share}."
            )

    def train_members(self, quotas: Quotas) -> Trained:
        """A quota is split into equal rollouts, as near to `learn_step` as can be.

        A share of the updates that differs from that of the steps changes the number of epochs.
        """
        members, steps, nonfinite = self.members, quotas.steps, 0
        self._source.begin(members)
        rollouts = np.maximum(np.rint(steps / [m.learn_step for m in members]), 1).astype(int)
        epochs = quotas.update_steps / np.maximum(steps, 1) * [m.update_epochs for m in members]
        for i in range(rollouts.max()):
            sizes = steps * (i + 1) // rollouts - steps * i // rollouts
            rollout = self._source.collect(self.engine.forward, sizes * (i < rollouts))
            nonfinite += rollout.nonfinite_steps()
            learn_from(rollout, members, self.engine, epochs.tolist())
        return Trained(self._source.finished_returns(), nonfinite)

    @contextlib.contextmanager
    def evaluating(self, purpose: Purpose) -> Iterator[None]:
        self._source.collector.started &= self.evaluator.envs is not self.envs
        yield None

    def branch(self, key: Sequence[int]) -> None:
        super().branch(key)
        self._source.collector.started = False

    def state_dict(self) -> State:
        return super().state_dict() | {"gatherer": self._source.state_dict()}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._source.load_state_dict(state["gatherer"])


# Collecting rollouts


class RolloutSource:
    """A `Collector` with the on-policy parts.

    Episodes run on from one rollout to the next, and so does a recurrent member's state.
    """

    _STORED = ("returns", "states", "state_owners")
    """The order in which checkpoints list the collector's arrays."""

    def __init__(self, envs: VecEnv, rng: np.random.Generator, guard: RewardGuard) -> None:
        self.envs, self._sampler = envs, PolicySampler(envs.num_envs, rng)
        self._writer = RolloutWriter(envs, self._sampler, guard)
        self.collector = Collector(envs, self._sampler, self._writer, rng)

    @property
    def rng(self) -> np.random.Generator:
        return self._sampler.rng

    @rng.setter
    def rng(self, rng: np.random.Generator) -> None:
        self._sampler.rng = self.collector.rng = rng

    def begin(self, members: Sequence[OnPolicyAlgorithm]) -> None:
        self.collector.begin()
        self._sampler.begin(members)

    def collect(self, forward: Forward, quotas: Indices) -> Rollout:
        """Exactly `quotas[i]` transitions for member i."""
        self._sampler.forward = forward
        self._writer.schedule = schedule = RolloutSchedule(self.envs.num_envs, quotas)
        while np.count_nonzero(schedule.active):
            self.collector.step(schedule)
        return self._writer.take_rollout()

    def finished_returns(self) -> list[list[float]]:
        """By member, of the episodes that have ended since `begin`."""
        return self.collector.returns_by_member(len(self._sampler.members))

    def clear_states(self) -> None:
        """Recurrent states start from zero, though the episodes go on."""
        self._sampler.reset(np.arange(self.envs.num_envs))

    def state_dict(self) -> State:
        state = self.collector.state_dict()
        return state and {"lanes": state["lanes"], "arrays": [state[key] for key in self._STORED]}

    def load_state_dict(self, state: State) -> None:
        arrays = dict(zip(self._STORED, state["arrays"], strict=True)) if state else {}
        self.collector.load_state_dict(state | arrays)


class RolloutSchedule(Schedule):
    """Each member has its own environments. If there are too few, members queue for them."""

    counted: Indices
    """[envs] the member whose quota the last step counted toward, or -1."""

    def __init__(self, envs: int, quotas: Indices) -> None:
        self._remaining, self._envs = quotas.copy(), np.arange(envs)
        self._rank, self.owners = np.divmod(self._envs, len(quotas))
        self._assign()

    def advance(self, step: Step) -> Step:
        wanted = step.indices[self.active[step.indices]]
        members, self.counted = self.owners[wanted], np.full(len(self._envs), -1)
        self.counted[wanted] = members
        self._remaining -= np.bincount(members, minlength=len(self._remaining))
        self._assign()
        return step

    def _assign(self) -> None:
        members, envs = len(self._remaining), len(self._envs)
        if members <= envs:
            self.active = self._rank < self._remaining[self.owners]
        else:
            waiting = np.append(self._remaining, np.zeros(-members % envs)).reshape(-1, envs) > 0
            self.owners, self.active = self._envs + envs * waiting.argmax(0), waiting.max(0)


class PolicySampler(Actor):
    """Draws actions from the members' policies, and carries their recurrent states."""

    forward: Forward
    obs: Array
    """What the last actions were drawn for."""
    inputs: dict[str, Array]
    """What else the loss needs to repeat that: any `mask`, `state` and `starts`."""

    def __init__(self, envs: int, rng: np.random.Generator) -> None:
        self.rng = rng
        self._states = np.zeros((envs, 0), np.float32)
        self._state_owners = np.full(envs, -1)
        """The `index` of the member whose state each environment holds, or -1 to clear it."""

    def begin(self, members: Sequence[OnPolicyAlgorithm]) -> None:
        blank = members[0].get_initial_hidden_state(len(self._states))
        if blank.shape != self._states.shape:
            self._states, self._state_owners[:] = blank, -1
        self.members, self._member_indices = members, np.array([m.index for m in members])
        holds = np.array([member.noise_hold for member in members])
        self._holds = holds if holds.max() > 1 else None
        self._noise: Array | None = None

    def act(self, owners: Indices, obs: Array, mask: Array) -> Array:
        agent, self._owners, self._acting = self.members[0], owners, self._member_indices[owners]
        starts = self._state_owners != self._acting
        if np.count_nonzero(starts):
            self._states[starts], self._state_owners[starts] = 0, -1
        self.obs, self.inputs = obs.copy(), agent.policy_inputs(mask.copy(), self._states, self.rng)
        self._noise = self._held(self.inputs.pop("noise"), starts)
        output = self.forward(owners, self.obs, noise=self._noise, **self.inputs)
        self.decision = agent.decision(output)
        if "state" in self.inputs:
            self.inputs["starts"] = starts
        return agent.choose(output, mask)

    def _held(self, fresh: Array, starts: Array) -> Array:
        """Noise that is held explores further, since a policy strays one way for longer."""
        if self._noise is None or self._holds is None:
            return fresh
        kept = ~starts & (self.rng.random(len(fresh)) * self._holds[self._owners] >= 1)
        return np.where(kept[:, None], self._noise, fresh)

    def carry_states(self, moved: Indices) -> None:
        """These environments have taken the last actions."""
        if self._states.size:
            self._states = self._states.copy()  # the old ones are now part of the rollout
            self._states[moved] = self.decision.state[moved]
        self._state_owners[moved] = self._acting[moved]

    def next_values(self, reached: Array, mask: Array) -> Array:
        """The critics' outputs for the observations that the last actions led to."""
        agent = self.members[0]
        inputs = agent.policy_inputs(mask, self.decision.state)
        return agent.decision(self.forward(self._owners, reached, **inputs)).value

    def reset(self, indices: Indices) -> None:
        self._state_owners[indices] = -1

    def state_dict(self) -> State:
        return {"states": self._states.copy(), "state_owners": self._state_owners.copy()}

    def load_state_dict(self, state: State) -> None:
        self._states, self._state_owners = state["states"].copy(), state["state_owners"].copy()


class _Row(NamedTuple):
    """One step of every environment, named as in `Rollout`. Values are in the critics' scales."""

    obs: Array
    owner: Indices
    reward: Array
    value: Array
    stops: Array
    bootstrapped: Array
    """Where `final_value` applies."""
    final_value: Array


class RolloutWriter(Writer):
    """Keeps a row for every environment at every step, whether it moved or not."""

    schedule: RolloutSchedule

    def __init__(self, envs: VecEnv, sampler: PolicySampler, guard: RewardGuard) -> None:
        self._envs, self._sampler, self._guard = envs, sampler, guard
        self._rows: list[_Row] = []
        self._fields: list[dict[str, Array]] = []

    def write(self, step: Step) -> None:
        sampler, schedule = self._sampler, self.schedule
        decision, owner, shape = sampler.decision, schedule.counted, sampler.decision.value.shape
        reward, (terminated, ended) = np.zeros(shape), np.zeros((2, *shape), bool)
        reward[step.indices], terminated[step.indices], ended[step.indices] = step.by_player()
        stops = ended | widened(~schedule.active | (schedule.owners != owner), ended)
        bootstrapped, final = stops & widened(owner >= 0, stops) & ~terminated, decision.value
        if np.count_nonzero(bootstrapped):  # an episode has a future that this rollout will not see
            reached = sampler.obs.copy()
            reached[step.indices] = step.next_obs
            final = sampler.next_values(reached, self._envs.mask)
        sampler.carry_states(step.indices)
        row = _Row(sampler.obs, owner, reward, decision.value, stops, bootstrapped, final)
        self._rows.append(row)
        self._fields.append(
            sampler.inputs | {"action": decision.action, "log_prob": decision.log_prob}
        )

    def cut(self, indices: Indices) -> None:
        if len(self._rows) > 1:
            before, failed = self._rows[-2:]
            cut = np.zeros_like(before.stops)
            cut[indices] = ~before.stops[indices]
            self._rows[-2] = before._replace(
                stops=before.stops | cut,
                bootstrapped=before.bootstrapped | cut,
                final_value=np.where(cut, failed.value, before.final_value),
            )

    def take_rollout(self) -> Rollout:
        rows = _Row(*map(np.stack, zip(*self._rows, strict=True)))
        fields = {name: np.ascontiguousarray(x) for name, x in flatten(rows.obs, "obs").items()}
        fields |= {name: np.stack([row[name] for row in self._fields]) for name in self._fields[0]}
        self._rows, self._fields = [], []
        scales = np.array([m.value_scale() for m in self._sampler.members]).T[:, rows.owner]
        mean, deviation = (widened(scale, rows.reward) for scale in scales)
        value = mean + deviation * rows.value
        final_value = np.where(rows.bootstrapped, mean + deviation * rows.final_value, 0)
        return Rollout(fields, rows.owner, self._guard(rows.reward), value, rows.stops, final_value)


# Learning from a rollout


def learn_from(
    rollout: Rollout,
    members: Sequence[OnPolicyAlgorithm],
    engine: Engine,
    epochs: Sequence[float] | None = None,
) -> None:
    """Pass over it in shuffled minibatches: `epochs[i]` times, or else `update_epochs` times.

    The engine has begun with these members, keeping errors if any has a `target_kl`.
    """
    fields, rows, observed = _training_data(rollout, members)
    # Processes that pool their gradients must take the same updates.
    ranks = members[0].learner.ranks
    fewest = np.min(ranks.each(list(map(len, rows))), 0)
    rows = [
        usable if len(usable) == count else member.rng.permutation(usable)[:count]
        for member, usable, count in zip(members, rows, fewest, strict=True)
    ]
    epochs = epochs or [member.update_epochs for member in members]
    left = [count if len(usable) else 0 for count, usable in zip(epochs, rows, strict=True)]
    # Unless a member may stop early, all epochs go at once, which makes fuller blocks.
    stride = 1 if (measure := _limits_divergence(members)) else max(*left, 1)
    while any(left):
        plans = [
            _minibatches(member, usable, min(stride, count))
            for member, usable, count in zip(members, rows, left, strict=True)
        ]
        divergences = np.mean(ranks.each(_update(plans, fields, engine, measure)), 0)
        for i, member in enumerate(members):
            too_far = member.target_kl is not None and divergences[i] > member.target_kl
            left[i] = 0 if too_far else max(0, left[i] - stride)
    # Only now, since the stored log-probabilities rest on the earlier statistics.
    for member, observations in zip(members, observed, strict=True):
        member.learner.normalizer.add(observations)
    engine.catch_up(statistics=True)


def _limits_divergence(members: Sequence[OnPolicyAlgorithm]) -> bool:
    return any(member.target_kl is not None for member in members)


def _training_data(
    rollout: Rollout, members: Sequence[OnPolicyAlgorithm]
) -> tuple[dict[str, Array], list[Indices], list[Observed]]:
    """The loss's fields as [steps * envs, ...], and each member's indices and observations.

    A recurrent member's indices are [sequences, length].
    """
    gamma, gae_lambda = (
        np.array([m.gamma for m in members]),
        np.array([m.gae_lambda for m in members]),
    )
    size, players = rollout.owner.size, rollout.reward.shape[2:]
    advantages = rollout.advantages(gamma, gae_lambda).reshape(size, *players)
    returns = advantages + rollout.value.reshape(size, *players)
    acting = rollout.acting.reshape(size, *players)
    fields = {name: x.reshape(size, *x.shape[2:]) for name, x in rollout.fields.items()}
    finite = rollout.finite([advantages, *fields.values()])
    if not finite[rollout.owner >= 0].all():
        _log.warning("Steps that hold or lead to NaN or infinity are left out of the rollout.")
    fields["advantage"], fields["target"] = np.zeros((2, size, *players), np.float32)
    observations, rows, observed = leaves_of(fields, "obs"), [], []
    for i, member in enumerate(members):
        learner, steps = member.learner, np.flatnonzero((rollout.owner == i) & finite)
        recurrent = "state" in fields
        rows.append(rollout.sequences(i, finite, learner.sequence_length) if recurrent else steps)
        observed.append(learner.normalizer.measure(learner.encoding.samples(observations, steps)))
        if len(steps):
            fields["advantage"][steps] = _standardised(advantages[steps], acting[steps])
            seen = returns[steps][acting[steps]]
            learner.normalizer.add(returns=RunningMeanStd.of([seen[:, None]]))
            mean, deviation = member.value_scale()
            fields["target"][steps] = (returns[steps] - mean) / deviation
    return fields, rows, observed


def _standardised(values: Array, counted: Array) -> Array:
    """Along the first axis, by the entries that are `counted`. The others become zero."""
    count = np.maximum(counted.sum(0), 1)
    centred = (values - (values * counted).sum(0) / count) * counted
    deviation = np.sqrt((centred**2).sum(0) / count)
    return centred / np.where(deviation > 0, deviation, 1)


def _minibatches(member: OnPolicyAlgorithm, rows: Indices, epochs: float) -> Indices:
    """[updates, batch, ...]. An epoch's last batch is filled up from its first."""
    size = member.learner.batch_rows
    per_epoch = -(-len(rows) // size)
    orders = [
        np.resize(member.rng.permutation(len(rows)), (per_epoch, size))
        for _ in range(math.ceil(epochs))
    ]
    order = np.concatenate([np.empty((0, size), np.int64), *orders])
    return rows[order[: round(epochs * per_epoch)]]


def _update(
    plans: Sequence[Indices], fields: Mapping[str, Array], engine: Engine, measure: bool
) -> Array:
    """Take each member's planned minibatches. With `measure`, returns its mean error over them."""
    means, device = np.zeros(len(plans)), engine.device
    # Padding repeats one of the member's own rows, so that no other member's data can reach it.
    padding = np.reshape([plan.max(initial=0) for plan in plans], (-1, *[1] * (plans[0].ndim - 1)))
    for first in range(0, max(map(len, plans)), engine.block_size):
        block = [plan[first : first + engine.block_size] for plan in plans]
        counts = [len(part) for part in block]
        indices = np.full((max(counts), len(plans), engine.batch_size, *plans[0].shape[2:]), -1)
        for i, part in enumerate(block):
            indices[: len(part), i, : part.shape[1]] = part
        real = indices >= 0
        indices = np.where(real, indices, padding)
        batches = {
            name: value.take(indices[..., 0] if name == "state" else indices, axis=0)
            for name, value in fields.items()
        }
        batches |= {"real": real} if "state" in fields else {}
        engine.update({k: torch.from_numpy(v).to(device) for k, v in batches.items()}, counts)
        for i, errors in enumerate(engine.errors() if measure else ()):
            latest = errors[len(errors) - counts[i] :, : plans[i].shape[1]]
            means[i] += latest.sum() / max(1, len(plans[i]) * plans[i].shape[1])
    return means
