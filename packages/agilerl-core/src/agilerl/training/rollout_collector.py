"""Plays environments on behalf of on-policy members, one rollout at a time."""

from collections.abc import Sequence

import numpy as np

from agilerl.algorithms.on_policy import OnPolicyAlgorithm
from agilerl.data.reward_guard import RewardGuard
from agilerl.data.rollout import Array, Rollout
from agilerl.engine.inference import Forward
from agilerl.envs.players import widened
from agilerl.envs.spaces import flatten
from agilerl.envs.vec import VecEnv
from agilerl.protocols import State


class RolloutCollector:
    """VecEnv are divided among the members. If there are too few, members take turns on them.

    Episodes run on from one rollout to the next, and so does a recurrent member's memory.
    """

    def __init__(self, lanes: VecEnv, rng: np.random.Generator, guard: RewardGuard) -> None:
        self.lanes, self.rng, self._guard = lanes, rng, guard
        self.started = False
        """False when the lanes need new episodes: at first, or after serving an evaluation."""
        self.finished: list[list[float]] = []
        """The returns of the episodes that each member has finished since `begin`."""
        self._returns = np.zeros(lanes.count)
        self._state = np.zeros((lanes.count, 0), np.float32)
        self._rememberers = np.full(lanes.count, -1)
        """The index of the member whose memory each lane holds, or -1 if it is to be cleared."""

    def begin(self, members: Sequence[OnPolicyAlgorithm]) -> None:
        count = self.lanes.count
        if not self.started or self.lanes.stale:
            self.lanes.start(range(count), self._seeds(count))
            self._returns[:], self._rememberers[:], self.started = 0, -1, True
        if (blank := members[0].get_initial_hidden_state(count)).shape != self._state.shape:
            self._state, self._rememberers[:] = blank, -1
        self._members, self.finished = members, [[] for _ in members]
        self._indices = np.array([member.index for member in members])
        self._holds = np.array([member.noise_hold for member in members])
        self._holding = self._holds.max() > 1
        self._noise: Array | None = None

    def clear_memories(self) -> None:
        self._rememberers[:] = -1

    def gather(self, forward: Forward, quotas: Array) -> Rollout:
        """Exactly `quotas[i]` transitions for member i."""
        self._remaining = quotas.copy()
        self._owners, self._active = self._share(quotas)
        steps = []
        while self._active.any():
            steps.append(self._step(forward))
        table = {name: np.stack([step[name] for step in steps]) for name in steps[0]}
        owner, reward, stops, cut = map(table.pop, ("owner", "reward", "stops", "cut"))
        scales = np.array([member.value_scale() for member in self._members]).T[:, owner]
        mean, deviation = (widened(scale, reward) for scale in scales)
        value, final = (mean + deviation * table.pop(name) for name in ("value", "final"))
        obs = {k: np.ascontiguousarray(v) for k, v in flatten(table.pop("obs"), "obs").items()}
        return Rollout(
            obs | table, owner, self._guard(reward), value, stops, np.where(cut, final, 0)
        )

    def _step(self, forward: Forward) -> dict[str, Array]:
        """Move the lanes on. Returns a row for every lane, whether it took a step or not."""
        lanes, agent, owners = self.lanes, self._members[0], self._owners
        starts = self._rememberers != self._indices[owners]
        self._state[starts], self._rememberers[starts] = 0, -1
        obs, extras = (
            lanes.obs.copy(),
            agent.policy_inputs(lanes.mask.copy(), self._state, self.rng),
        )
        extras["noise"] = self._noise = self._held(extras["noise"], starts)
        output = forward(owners, obs, **extras)
        decision = agent.decision(output)
        step = lanes.step(agent.choose(output, lanes.mask), self._active)

        shape, moved = decision.value.shape, np.zeros(lanes.count, bool)
        reward, (terminated, ended) = np.zeros(shape), np.zeros((2, *shape), bool)
        reward[step.indices], terminated[step.indices], ended[step.indices] = step.by_player()
        moved[step.indices] = True
        counted = moved & self._active
        self._remaining -= np.bincount(owners[counted], minlength=len(self._remaining))
        self._owners, self._active = self._share(self._remaining)
        stops = ended | widened(~counted | ~self._active | (self._owners != owners), ended)
        cut, final = stops & widened(counted, stops) & ~terminated, decision.value
        if cut.any():  # the episode has a future that this rollout will not see
            reached = obs.copy()
            reached[step.indices] = step.next_obs
            after = forward(owners, reached, **agent.policy_inputs(lanes.mask, decision.state))
            final = agent.decision(after).value

        self._state = np.where(moved[:, None], decision.state, self._state)
        self._rememberers[moved] = self._indices[owners[moved]]
        self._returns[step.indices] += step.reward
        if step.ended.any():
            self._close_episodes(step.indices[step.ended], owners)
        row = {name: value for name, value in extras.items() if name != "noise"}
        row |= {"starts": starts} if "state" in extras else {}
        row |= {"obs": obs, "action": decision.action, "log_prob": decision.log_prob}
        row |= {"owner": np.where(counted, owners, -1), "reward": reward, "stops": stops}
        return row | {"value": decision.value, "cut": cut, "final": final}

    def _held(self, fresh: Array, starts: Array) -> Array:
        """Held noise explores further, since a policy strays in one direction for longer."""
        if self._noise is None or not self._holding:
            return fresh
        kept = ~starts & (self.rng.random(len(fresh)) * self._holds[self._owners] >= 1)
        return np.where(kept[:, None], self._noise, fresh)

    def _share(self, remaining: Array) -> tuple[Array, Array]:
        """Each lane's member, and whether that one needs its next step."""
        places, members = np.arange(self.lanes.count), len(remaining)
        if members <= len(places):
            return places % members, places // members < remaining[places % members]
        queues = np.append(remaining, np.zeros(-members % len(places))).reshape(-1, len(places)) > 0
        return places + len(places) * queues.argmax(0), queues.max(0)

    def _close_episodes(self, ended: Array, owners: Array) -> None:
        for lane in ended:
            self.finished[owners[lane]].append(float(self._returns[lane]))
        self._returns[ended], self._rememberers[ended] = 0, -1
        self.lanes.renew(ended.tolist(), self._seeds(len(ended)))

    def _seeds(self, count: int) -> list[int]:
        return self.rng.integers(2**31, size=count).tolist()

    def state_dict(self) -> State:
        if not self.started:
            return {}
        return {
            "lanes": self.lanes.state_dict(),
            "arrays": [array.copy() for array in (self._returns, self._state, self._rememberers)],
        }

    def load_state_dict(self, state: State) -> None:
        # A run that goes on with workers has other lanes, and so new episodes.
        self.started = bool(state) and len(state["arrays"][0]) == self.lanes.count
        if not self.started:
            return
        self._returns, self._state, self._rememberers = (array.copy() for array in state["arrays"])
        lost = self.lanes.load_state_dict(state["lanes"])
        self._returns[lost], self._rememberers[lost] = 0, -1
