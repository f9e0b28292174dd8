"""Fitted Q evaluation (Le et al., 2019): a policy's value from logged steps alone.

A network learns Q(s, a) = r + discount Q(s', policy(s')) on held-out episodes, and is read at
their starts.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from agilerl.algorithms.agent import RLAlgorithm
from agilerl.algorithms.hyperparameter import AsTensors, Hyperparameter
from agilerl.algorithms.supervised import EngineAlgorithm
from agilerl.batch import ReplayBatch
from agilerl.data.datasets import Dataset
from agilerl.data.replay import MASK, ReplayStorage, Table
from agilerl.engine.engine import Engine, choose_path
from agilerl.engine.inference import infer
from agilerl.engine.phase import Network, Phase
from agilerl.envs.encoding import Encoding
from agilerl.envs.masks import mask_width
from agilerl.envs.spaces import Array, flatten, leaves_of
from agilerl.errors import UsageError

HELD_OUT = 0.2
"""The default share of the episodes."""
_FEWEST_STEPS, _FEWEST_EPISODES, _PIECES = 200, 20, 50
"""A log with fewer episodes is cut into so many pieces, which take their place."""
_MOST_FEATURES = 4096
_LONGEST_HORIZON, _UPDATES_PER_STEP, _FEWEST_UPDATES = 100, 40, 600
"""A value passes back a step at a time, so the updates grow with the horizon."""
_STAGES, _FINAL_FITS, _ROWS = 4, 3, 4096
_FAIR_ERROR, _NEAR_SHARE, _NEAR_DISTANCE = 0.2, 0.3, 1.0
"""Beyond these, an estimate is called untrustworthy."""
_NO_CHECK = "The log's steps are not in order, so the method could not be checked on it."
_NETWORK = {
    "latent_dim": 64,
    "encoder_config": {"output_layernorm": True},
    "head_config": {"hidden_size": [64], "layer_norm": True},
}


def split(data: Dataset, share: float, seed: int) -> tuple[Dataset, Dataset, Dataset]:
    """To train, to rank and to score, by whole episodes."""
    if len(data) < _FEWEST_STEPS:
        raise UsageError(
            f"The dataset has {len(data)} steps, but without a task it needs {_FEWEST_STEPS}, "
            "since some are held out."
        )
    episodes = data.episode_numbers()
    if episodes[-1] + 1 < _FEWEST_EPISODES:
        episodes = np.arange(len(data)) * _PIECES // len(data)
    places = np.random.default_rng([seed, *b"split"]).permutation(episodes[-1] + 1)[episodes]
    each = max(2, int(share / 2 * (episodes[-1] + 1)))
    ranks, scores = places < each, (each <= places) & (places < 2 * each)
    return data.part(~ranks & ~scores), data.part(ranks), data.part(scores)


def discount_for(data: Dataset) -> float:
    """Such that little of a return lies beyond the point where the log cuts episodes off."""
    lengths = np.bincount(data.episode_numbers())
    cut = lengths[~data.done[lengths.cumsum() - 1]]
    is_usual = len(cut) > len(lengths) / 4 and np.median(cut) > 1
    horizon = np.clip(np.median(cut) / 3, 5, _LONGEST_HORIZON) if is_usual else _LONGEST_HORIZON
    return round(1 - 1 / float(horizon), 3)


class Networks:
    actor: Network
    actor_target: Network


def td_loss(networks: Networks, batch: ReplayBatch, hp: Hyperparameters) -> Tensor:
    with torch.no_grad():
        following = networks.actor_target(batch.next_obs)[:, 0].maximum(hp.low).minimum(hp.high)
    return (networks.actor(batch.obs)[:, 0] - batch.reward - batch.discount * following) ** 2


class FittedQ(EngineAlgorithm):
    """Its observation is a state and an action, side by side."""

    algo = "FittedQ"
    phases = (Phase("loss", ("actor",), td_loss, targets=("actor",)),)
    batch_type = ReplayBatch

    lr = Hyperparameter(2e-3, "Adam's step size.")
    tau = Hyperparameter(0.1, "How far the target network moves in one update.")
    low = Hyperparameter(0.0, "The lowest value that the logged rewards allow.")
    high = Hyperparameter(0.0, "The highest.")

    def build_networks(self) -> dict[str, nn.Module]:
        return {"actor": self.make_actor(1, soft=True)}

    def choose(self, output: Array, mask: Array) -> Array:
        return output[:, 0].clip(self.low, self.high)


class Hyperparameters(AsTensors, FittedQ):
    """As the loss reads them."""


class _Choices(NamedTuple):
    """One policy's encoded actions."""

    first: Array
    """At the episodes' starts."""
    following: Array
    """After each step."""
    rows: Array
    """The steps for which that is known."""


class HeldOut:
    """Logged episodes, on which agents like `example` are evaluated."""

    def __init__(
        self, data: Dataset, example: RLAlgorithm, gamma: float, engine: str, seed: int
    ) -> None:
        if example.encoding.width > _MOST_FEATURES:
            raise UsageError(
                f"Without a task, an observation may have {_MOST_FEATURES:,} numbers, not "
                f"{example.encoding.width:,}. Give a task in which members can be scored."
            )
        data.fill(memory := ReplayStorage(len(data)))
        self._steps = steps = memory.windows(np.arange(len(data)), 1, gamma)
        self._gamma, self._seed, self._wanted = gamma, seed, engine
        self._engine: Engine | None = None
        self._episodes = data.episode_numbers()
        self._starts = np.flatnonzero(np.diff(self._episodes, prepend=-1))
        self.episodes = len(self._starts)
        self._action_space, self._action_encoding = (
            example.action_space,
            Encoding(example.action_space),
        )
        self._obs, self._next_obs = (
            _flat(example.encoding, leaves_of(steps, name)) for name in ("obs", "next_obs")
        )
        self._actions = self._encoded(steps["action"].numpy())
        logged = np.hstack([self._obs, self._actions])
        self._mean, self._deviation = logged.mean(0), logged.std(0) + 1e-6 * np.abs(logged).max(0)
        self._deviation[self._deviation == 0] = 1

        # Values are learned as deviations from that of the mean step, in units of their size.
        self._rewards, self._discounts = steps["reward"].numpy(), steps["discount"].numpy()
        self._horizon = 1 / (1 - self._discounts.mean())
        self._offset = self._rewards.mean() * self._horizon
        self._scale = max(abs(self._offset) / 4, self._rewards.std() * self._horizon**0.5, 1e-9)

    def values(self, agents: Sequence[RLAlgorithm]) -> list[list[float]]:
        """For each agent and episode."""
        return self._fit([self._choices_of(agent) for agent in agents], [0] * len(agents)).tolist()

    def final_values(self, agent: RLAlgorithm, most: int) -> tuple[list[float], str]:
        """The mean of several fits for so many episodes at `most`, and how far to trust it."""
        own, logged = self._choices_of(agent), self._logged_choices()
        checks = [logged] if len(logged.rows) > len(self._rewards) / 2 else []
        fits = self._fit([*[own] * _FINAL_FITS, *checks], [*range(_FINAL_FITS), 0])
        means = fits.mean(1)
        is_near, likeness = self._likeness(own)
        is_fair, check = self._check(means[-1]) if checks else (False, _NO_CHECK)
        trust = "Trust it as a rough guide" if is_near and is_fair else "Do not trust it"
        return fits[:_FINAL_FITS].mean(0)[:most].tolist(), (
            f"No episode was played: the score is an estimate from {self.episodes:,} held-out "
            f"episodes. {trust}, and try the policy before you rely on it. {_FINAL_FITS} fits gave "
            f"{means[:_FINAL_FITS].min():.4g} to {means[:_FINAL_FITS].max():.4g}. {check} "
            f"{likeness}"
        )

    def _check(self, estimate: float) -> tuple[bool, str]:
        """The same method on the logged behaviour, whose returns are known."""
        ages = np.arange(len(self._rewards)) - self._starts[self._episodes]
        returns = np.bincount(self._episodes, self._rewards * self._gamma**ages)
        is_fair = abs(estimate - returns.mean()) <= _FAIR_ERROR * np.sqrt((returns**2).mean())
        return is_fair, (
            f"For the logged behaviour the method gives {estimate:.4g}, where the truth is "
            f"{returns.mean():.4g}."
        )

    def _likeness(self, own: _Choices) -> tuple[bool, str]:
        """The log says nothing of what other actions than its own lead to."""
        linked = np.flatnonzero(np.diff(self._episodes) == 0)
        chosen = np.concatenate([own.first, own.following[linked]])
        logged = self._actions[np.r_[self._starts, linked + 1]]
        end = "and the estimate errs more the further it strays."
        if not isinstance(self._action_space, spaces.Box):
            share = (chosen == logged).all(1).mean()
            return (
                share >= _NEAR_SHARE,
                f"The policy takes {share:.0%} of the logged actions, {end}",
            )
        distance = np.sqrt(((chosen - logged) ** 2).mean() / max(logged.var(0).mean(), 1e-12))
        text = f"The policy's actions lie {distance:.2f} deviations from the logged ones, {end}"
        return distance <= _NEAR_DISTANCE, text

    def _choices_of(self, agent: RLAlgorithm) -> _Choices:
        def act(name: str, rows: Array, masks: Tensor | None) -> Array:
            leaves, chosen = leaves_of(self._steps, name), []
            for part in np.array_split(rows, -(-len(rows) // _ROWS)):
                output = infer(agent.learner, {f"obs{k}": v[part] for k, v in leaves.items()})
                legal = np.ones((len(part), mask_width(self._action_space)), bool)
                chosen.append(agent.choose(output, legal if masks is None else masks[part].numpy()))
            return self._encoded(np.concatenate(chosen))

        rows = np.arange(len(self._rewards))
        following = act("next_obs", rows, self._steps.get(MASK))
        # Only the masks after a step are kept, so the first action must be the logged one.
        is_masked = MASK in self._steps
        first = self._actions[self._starts] if is_masked else act("obs", self._starts, None)
        return _Choices(first, following, rows)

    def _logged_choices(self) -> _Choices:
        known = (np.diff(self._episodes, append=-1) == 0) | (self._discounts == 0)
        following = np.roll(self._actions, -1, axis=0)
        return _Choices(self._actions[self._starts], following, np.flatnonzero(known))

    def _encoded(self, actions: Array) -> Array:
        shaped = actions.reshape(len(actions), *(self._action_space.shape or ()))
        return _flat(self._action_encoding, {"": torch.from_numpy(shaped)})

    def _inputs(self, obs: Array, actions: Array) -> Array:
        return ((np.hstack([obs, actions]) - self._mean) / self._deviation).clip(-10, 10)

    def _fit(self, policies: Sequence[_Choices], seeds: Sequence[int]) -> Array:
        """[policies, episodes]. Fits with one seed have the same weights and batches at first."""
        inputs = self._inputs(self._obs, self._actions)
        following = [self._inputs(self._next_obs, policy.following) for policy in policies]
        rewards = (self._rewards + (self._discounts - 1) * self._offset) / self._scale
        fits = [self._new_fit(inputs.shape[1], seed) for seed in seeds[: len(policies)]]
        learners = [fit.learner for fit in fits]
        updates = max(_FEWEST_UPDATES, int(_UPDATES_PER_STEP * self._horizon))
        engine = self._engine = self._engine or Engine(choose_path(self._wanted, learners, np.inf))
        for stage in range(_STAGES):
            for fit in fits:
                fit.progress = stage / _STAGES
            engine.begin(learners)
            for _ in range(-(-updates // (_STAGES * engine.block_size))):
                shape = engine.block_size, engine.batch_size
                drawn = [f.rng.choice(p.rows, shape) for f, p in zip(fits, policies, strict=True)]
                rows = np.stack(drawn, 1)
                batches = {
                    "obs": inputs[rows],
                    "next_obs": np.stack([x[r] for x, r in zip(following, drawn, strict=True)], 1),
                    "reward": rewards[rows],
                    "discount": self._discounts[rows],
                }
                tensors = {k: torch.from_numpy(v).float() for k, v in batches.items()}
                engine.update(tensors, [engine.block_size] * len(fits))
            engine.end()
        starts = (self._inputs(self._obs[self._starts], policy.first) for policy in policies)
        values = [fit.choose(fit.infer(x), x) for fit, x in zip(fits, starts, strict=True)]
        return self._offset + self._scale * np.array(values, np.float64)

    def _new_fit(self, width: int, seed: int) -> FittedQ:
        extremes = np.array([self._rewards.min(), self._rewards.max()], np.float64)
        values = np.r_[extremes / (1 - self._gamma), extremes[: 2 * (not self._discounts.all())]]
        low, high = (np.array([values.min(), values.max()]) - self._offset) / self._scale
        return FittedQ(
            spaces.Box(-np.inf, np.inf, (width,)),
            spaces.Discrete(1),
            net_config=_NETWORK,
            seed=self._seed + seed,
            batch_size=128,
            rescale=False,
            anneal_lr=True,
            low=low,
            high=high,
        )


def _flat(encoding: Encoding, raw: Table) -> Array:
    leaves = flatten(encoding(raw)).values()
    return torch.cat([leaf.flatten(1).float() for leaf in leaves], 1).numpy()
