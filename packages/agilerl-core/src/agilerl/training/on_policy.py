"""A population whose members each collect their own rollouts, and learn from them in epochs."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from agilerl.algorithms.rollout import RolloutAlgorithm
from agilerl.data.normalizer import Observed, RewardGuard
from agilerl.data.replay import Indices
from agilerl.data.rollout import Rollout
from agilerl.devices import upload
from agilerl.engine.engine import Engine
from agilerl.engine.inference import Forward
from agilerl.envs.players import widened
from agilerl.envs.spaces import flatten, leaves_of
from agilerl.envs.vec import Array, Step, VecEnv
from agilerl.errors import UsageError
from agilerl.protocols import Purpose, Setup, Share, State
from agilerl.training.collector import Actor, Collector, HyperparameterTable, Schedule, Writer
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


class OnPolicyPopulation(EpisodicPopulation[RolloutAlgorithm]):
    """Trains any `RolloutAlgorithm`.

    Without `evaluation_envs`, evaluation borrows `envs`, whose episodes then start again.
    """

    def __init__(
        self,
        members: Sequence[RolloutAlgorithm],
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
        if not issubclass(setup.algorithm, RolloutAlgorithm):
            raise UsageError(
                f"{setup.algorithm.algo} is registered as on-policy, but is no RolloutAlgorithm."
            )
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
            population._source.sampler.total_envs = envs.count
            return population.take_over(envs)

    def needs_errors(self) -> bool:
        return _limits_errors(self.members)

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
        self.envs, self.sampler = envs, PolicySampler(envs.num_envs, rng)
        self._writer = RolloutWriter(envs, self.sampler, guard)
        self.collector = Collector(envs, self.sampler, self._writer, rng)

    @property
    def rng(self) -> np.random.Generator:
        return self.sampler.rng

    @rng.setter
    def rng(self, rng: np.random.Generator) -> None:
        self.sampler.rng = self.collector.rng = rng

    def begin(self, members: Sequence[RolloutAlgorithm]) -> None:
        self.collector.begin()
        self.sampler.begin(members)

    def collect(self, forward: Forward, quotas: Indices) -> Rollout:
        """Exactly `quotas[i]` transitions for member i."""
        self._writer.schedule = schedule = RolloutSchedule(self.envs.num_envs, quotas)
        self.sampler.begin_rollout(forward, schedule)
        while np.count_nonzero(schedule.active):
            self.collector.step(schedule)
        return self._writer.take_rollout()

    def finished_returns(self) -> list[list[float]]:
        """By member, of the episodes that have ended since `begin`."""
        return self.collector.returns_by_member(len(self.sampler.members))

    def clear_states(self) -> None:
        """Recurrent states start from zero, though the episodes go on."""
        self.sampler.reset(np.arange(self.envs.num_envs))

    def state_dict(self) -> State:
        state = self.collector.state_dict()
        arrays = [state.pop(key) for key in self._STORED if state]
        return state and state | {"arrays": arrays}

    def load_state_dict(self, state: State) -> None:
        arrays = dict(zip(self._STORED, state["arrays"], strict=True)) if state else {}
        self.collector.load_state_dict(state | arrays)


class RolloutSchedule(Schedule):
    """Each member has its own environments. If there are too few, members queue for them."""

    counted: Indices
    """[envs] the member whose quota the last step counted toward, or -1."""

    def __init__(self, envs: int, quotas: Indices) -> None:
        self.remaining, self._envs = quotas.copy(), np.arange(envs)
        self._rank, self.owners = np.divmod(self._envs, len(quotas))
        self._assign()

    def advance(self, step: Step) -> Step:
        wanted = step.indices[self.active[step.indices]]
        members, self.counted = self.owners[wanted], np.full(len(self._envs), -1)
        self.counted[wanted] = members
        self.remaining -= np.bincount(members, minlength=len(self.remaining))
        self._assign()
        return step

    def _assign(self) -> None:
        members, envs = len(self.remaining), len(self._envs)
        if members <= envs:
            self.active = self._rank < self.remaining[self.owners]
        else:
            waiting = np.append(self.remaining, np.zeros(-members % envs)).reshape(-1, envs) > 0
            self.owners, self.active = self._envs + envs * waiting.argmax(0), waiting.max(0)


class PolicySampler(Actor):
    """Each member's `explore` on its policy's output. It carries any recurrent states."""

    obs: Array
    """What the last actions were drawn for."""
    fields: dict[str, Array]
    """What else the loss gets of that step."""
    value: Array
    """Of `obs`, in the members' own scales."""

    def __init__(self, envs: int, rng: np.random.Generator) -> None:
        self.rng = rng
        self.total_envs = envs
        """With those of any other workers."""
        self._memory: dict[str, Array] = {}
        self._states = np.zeros((envs, 0), np.float32)
        self._state_owners = np.full(envs, -1)
        """The `index` of the member whose state and memory each environment holds, or -1."""

    def begin(self, members: Sequence[RolloutAlgorithm]) -> None:
        if (size := members[0].state_size) != self._states.shape[1]:
            self._states = np.zeros((len(self._states), size), np.float32)
            self._state_owners[:] = -1
        self.members, self._member_indices = members, np.array([m.index for m in members])
        self._table = HyperparameterTable(members)
        self._final_steps = np.array([member.steps[-1] for member in members])
        holds = self._table.by_member.get("noise_hold", np.ones(1))
        self._holds = holds if holds.max() > 1 else None
        self._noise: Array | None = None

    def begin_rollout(self, forward: Forward, schedule: RolloutSchedule) -> None:
        self._forward, self._schedule = forward, schedule
        self._final_steps += schedule.remaining

    def act(self, owners: Indices, obs: Array, mask: Array) -> Array:
        agent, self._owners, self._acting = self.members[0], owners, self._member_indices[owners]
        starts = self._state_owners != self._acting
        if np.count_nonzero(starts):
            self._state_owners[starts] = -1
            for rows in (self._states, *self._memory.values()):
                rows[starts] = 0
        self.obs, mask = obs.copy(), mask.copy()
        inputs = agent.policy_inputs(mask, self._states, self.rng)
        noise = {"noise": self._held(inputs.pop("noise"), starts)} if "noise" in inputs else {}
        output = self._forward(owners, self.obs, **noise, **inputs)
        self._next_states = output[:, output.shape[1] - self._states.shape[1] :]
        steps = self._final_steps - self._schedule.remaining
        hp = self._table.exploring(owners, steps, self.total_envs)
        actions = agent.explore(output, mask, hp, self._memory, self.rng)
        inputs |= {"starts": starts} if "state" in inputs else {}
        self.fields = inputs | agent.step_fields(output, mask, actions)
        self.value = agent.state_values(output, mask)
        if self.value.shape != (shape := (len(obs), *agent.reward_shape)):
            raise UsageError(f"{agent.algo}.state_values gave {self.value.shape}, not {shape}.")
        return actions

    def _held(self, fresh: Array, starts: Array) -> Array:
        """Noise that is held explores further, since a policy strays one way for longer."""
        if self._noise is not None and self._holds is not None:
            kept = ~starts & (self.rng.random(len(fresh)) * self._holds[self._owners] >= 1)
            fresh = np.where(kept[:, None], self._noise, fresh)
        self._noise = fresh
        return fresh

    def carry_states(self, moved: Indices) -> None:
        """These environments have taken the last actions."""
        if self._states.size:
            self._states = self._states.copy()  # the old ones are now part of the rollout
            self._states[moved] = self._next_states[moved]
        self._state_owners[moved] = self._acting[moved]

    def next_values(self, reached: Array, mask: Array) -> Array:
        """The values of the observations that the last actions led to."""
        agent = self.members[0]
        inputs = agent.policy_inputs(mask, self._next_states)
        return agent.state_values(self._forward(self._owners, reached, **inputs), mask)

    def reset(self, indices: Indices) -> None:
        self._state_owners[indices] = -1

    def state_dict(self) -> State:
        state = {"states": self._states.copy(), "state_owners": self._state_owners.copy()}
        memory = {name: rows.copy() for name, rows in self._memory.items()}
        return state | ({"memory": memory} if memory else {})

    def load_state_dict(self, state: State) -> None:
        self._states, self._state_owners = state["states"].copy(), state["state_owners"].copy()
        self._memory = {name: rows.copy() for name, rows in state.get("memory", {}).items()}


class _Row(NamedTuple):
    """One step of every environment, named as in `Rollout`. Values are in the members' scales."""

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
        value, owner, shape = sampler.value, schedule.counted, sampler.value.shape
        reward, (terminated, ended) = np.zeros(shape), np.zeros((2, *shape), bool)
        reward[step.indices], terminated[step.indices], ended[step.indices] = step.by_player()
        stops = ended | widened(~schedule.active | (schedule.owners != owner), ended)
        bootstrapped, final = stops & widened(owner >= 0, stops) & ~terminated, value
        if np.count_nonzero(bootstrapped):  # an episode has a future that this rollout will not see
            reached = sampler.obs.copy()
            reached[step.indices] = step.next_obs
            final = sampler.next_values(reached, self._envs.mask)
        sampler.carry_states(step.indices)
        self._rows.append(_Row(sampler.obs, owner, reward, value, stops, bootstrapped, final))
        self._fields.append(sampler.fields)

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
    members: Sequence[RolloutAlgorithm],
    engine: Engine,
    epochs: Sequence[float] | None = None,
) -> None:
    """Pass over it in shuffled minibatches: `epochs[i]` times, or else `update_epochs` times.

    The engine has begun with these members, keeping errors if any has an `error_limit`.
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
    stride = 1 if (measure := _limits_errors(members)) else max(*left, 1)
    while any(left):
        plans = [
            _minibatches(member, usable, min(stride, count))
            for member, usable, count in zip(members, rows, left, strict=True)
        ]
        errors = np.mean(ranks.each(_update(plans, fields, engine, measure)), 0)
        for i, member in enumerate(members):
            too_far = member.error_limit is not None and errors[i] > member.error_limit
            left[i] = 0 if too_far else max(0, left[i] - stride)
    # Only now, since the stored outputs rest on the earlier statistics.
    for member, observations in zip(members, observed, strict=True):
        member.learner.normalizer.add(observations)
    engine.catch_up(statistics=True)


def _limits_errors(members: Sequence[RolloutAlgorithm]) -> bool:
    return any(member.error_limit is not None for member in members)


def _training_data(
    rollout: Rollout, members: Sequence[RolloutAlgorithm]
) -> tuple[dict[str, Array], list[Indices], list[Observed]]:
    """The loss's fields as [steps * envs, ...], and each member's indices and observations.

    A recurrent member's indices are [sequences, length].
    """
    size, targets = rollout.owner.size, _targets(rollout, members)
    acting = rollout.acting.reshape(size, *rollout.reward.shape[2:])
    fields, targets = (
        {name: x.reshape(size, *x.shape[2:]) for name, x in table.items()}
        for table in (rollout.fields, targets)
    )
    finite = rollout.finite([*targets.values(), *fields.values()])
    if not finite[rollout.owner >= 0].all():
        _log.warning("Steps that hold or lead to NaN or infinity are left out of the rollout.")
    for name, x in targets.items():
        fields[name] = np.zeros(x.shape, np.float32 if x.dtype.kind == "f" else x.dtype)
    observations, rows, observed = leaves_of(fields, "obs"), [], []
    for i, member in enumerate(members):
        learner, steps = member.learner, np.flatnonzero((rollout.owner == i) & finite)
        recurrent = "state" in fields
        rows.append(rollout.sequences(i, finite, learner.sequence_length) if recurrent else steps)
        observed.append(learner.normalizer.measure(learner.encoding.samples(observations, steps)))
        if len(steps):
            own = {name: x[steps] for name, x in targets.items()}
            for name, x in member.scaled_targets(own, acting[steps]).items():
                fields[name][steps] = x
    return fields, rows, observed


def _targets(rollout: Rollout, members: Sequence[RolloutAlgorithm]) -> dict[str, Array]:
    """What the algorithm makes of a rollout, once each member's rewards are in its scale."""
    terminated, scales = rollout.stops & (rollout.final_value == 0), np.ones(rollout.owner.shape)
    for i, member in enumerate(members):
        own = rollout.owner == i
        scales[own] = member.observe_rewards(rollout.reward[own], terminated[own])
    scaled = dataclasses.replace(rollout, reward=rollout.reward / widened(scales, rollout.reward))
    targets = members[0].targets(scaled, HyperparameterTable(members).rows(rollout.owner))
    for name, x in targets.items():
        if not isinstance(x, np.ndarray) or x.shape[:2] != rollout.owner.shape:
            raise UsageError(
                f"{members[0].algo}.targets must give {name} as a NumPy array whose first axes are "
                f"{rollout.owner.shape}, not as a {type(x).__name__} of shape {np.shape(x)}."
            )
    return targets


def _minibatches(member: RolloutAlgorithm, rows: Indices, epochs: float) -> Indices:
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
        engine.update({k: upload(v, device) for k, v in batches.items()}, counts)
        for i, errors in enumerate(engine.errors() if measure else ()):
            latest = errors[len(errors) - counts[i] :, : plans[i].shape[1]]
            means[i] += latest.sum() / max(1, len(plans[i]) * plans[i].shape[1])
    return means
