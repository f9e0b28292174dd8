"""Tiny PettingZoo environments, and loops as users write them. Workers import this: no torch."""

import copy
import os

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

BOX, THREE = spaces.Box(-1, 1, (3,)), spaces.Discrete(3)
FIELDS = ["state", "action", "reward", "next_state", "done"]
NET = {"latent_dim": 8, "encoder_config": {"hidden_size": [8]}, "head_config": {"hidden_size": [8]}}
HEAD = {"latent_dim": 8, "head_config": {"hidden_size": [8]}}
SMALL_RUN = {"training.score_episodes": 2, "training.eval_episodes": 2, "environment.num_envs": 2}


class Team(ParallelEnv):
    """Random observations for three steps. An action outside its space is an AssertionError."""

    metadata = {"name": "team"}  # noqa: RUF012

    def __init__(self, agents=None, length=3):
        agents = agents or {"scout_0": (BOX, THREE), "base_0": (BOX, BOX), "scout_1": (BOX, THREE)}
        self.possible_agents, self.length = list(agents), length
        self.observation_spaces = {agent: copy.deepcopy(own[0]) for agent, own in agents.items()}
        self.action_spaces = {agent: own[1] for agent, own in agents.items()}
        self.rng, self.resets = np.random.default_rng(0), 0

    def observation_space(self, agent):
        return self.observation_spaces[agent]

    def action_space(self, agent):
        return self.action_spaces[agent]

    def reset(self, seed=None, options=None):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.agents, self.time, self.resets = list(self.possible_agents), 0, self.resets + 1
        for space in self.observation_spaces.values():
            space.seed(int(self.rng.integers(2**31)))
        return self.show()

    def show(self):
        observations = {agent: self.observation_spaces[agent].sample() for agent in self.agents}
        return observations, {agent: {} for agent in self.agents}

    def check(self, agent, action):
        assert self.action_spaces[agent].contains(action), f"{agent} cannot do {action!r}"

    def step(self, actions):
        for agent in self.agents:
            self.check(agent, actions[agent])
        self.time += 1
        (observations, infos), agents = self.show(), self.agents
        rewards = {agent: 1.0 + place for place, agent in enumerate(agents)}
        self.agents = agents if self.time < self.length else []
        ends = dict.fromkeys(agents, False), dict.fromkeys(agents, not self.agents)
        return observations, rewards, *ends, infos


class Scripted(Team):
    """Each agent's life is a text with a letter for each time, from the reset on.

    It acts (x), skips its turn (.), is not there (space), or is terminated (T), truncated (U) or
    both (B). It observes the time plus 1. The first agent earns the time, the next tenfold.
    """

    def __init__(self, observed=None, **lives):
        observed = observed or spaces.Box(0, 9, (1,))
        super().__init__(dict.fromkeys(lives, (observed, spaces.Discrete(2))))
        self.lives, self.steps = lives, 0

    def having(self, letters, ago=0):
        time = self.time - ago
        return [a for a, life in self.lives.items() if life.ljust(9)[time] in letters]

    def show(self):
        self.agents, seeing = self.having("x."), self.having("xTUB")
        space = self.observation_spaces[self.possible_agents[0]]
        observation = np.full(space.shape, self.time + 1, space.dtype)
        return {a: observation.copy() for a in seeing}, {a: {} for a in seeing}

    def step(self, actions):
        assert list(actions) == self.having("x")
        self.time, self.steps = self.time + 1, self.steps + 1
        (observations, infos), paid = self.show(), self.having("x.", ago=1)
        rewards = {a: self.time * 10.0 ** self.possible_agents.index(a) for a in paid}
        ends = ({a: a in self.having(letters) for a in paid} for letters in ("TB", "UB"))
        return observations, rewards, *ends, infos


class Ruled(Team):
    """Forbids one of `chooser`'s actions at random, and dictates both agents' on odd steps."""

    def __init__(self, mask_in="info", dictates=True):
        masked = spaces.Dict(observation=BOX, action_mask=spaces.MultiBinary(3))
        chooser = masked if mask_in == "observation" else BOX, spaces.Discrete(3, start=1)
        super().__init__({"chooser": chooser, "mover": (BOX, spaces.Box(0, 4, (2,)))}, length=4)
        self.mask_in, self.dictates = mask_in, dictates

    def show(self):
        observations, infos = super().show()
        self.mask = (np.arange(3) != self.rng.integers(3)).astype(np.int8)
        (observations if self.mask_in == "observation" else infos)["chooser"]["action_mask"] = (
            self.mask
        )
        self.dictated = {}
        if self.dictates and self.time % 2:
            self.dictated = {"chooser": 1 + self.mask.argmax(), "mover": np.array([3.0, np.nan])}
        for agent in self.agents:
            infos[agent]["env_defined_actions"] = self.dictated.get(agent)
        return observations, infos

    def check(self, agent, action):
        super().check(agent, action)
        assert agent != "chooser" or self.mask[action - 1]
        assert not self.dictated or np.ravel(action)[0] == np.ravel(self.dictated[agent])[0]


class Broken(Team):
    def __init__(self, dies):
        super().__init__()
        self.dies = dies

    def step(self, actions):
        if self.dies:
            os._exit(7)
        raise ZeroDivisionError("the bridge is out")


class Nim(AECEnv):
    """Take one to three sticks; whoever takes the last wins. So leave a multiple of four."""

    metadata = {"name": "nim"}  # noqa: RUF012

    def __init__(self, sticks=7, longest=None):
        self.possible_agents, self.sticks, self.longest = ["left", "right"], sticks, longest

    def observation_space(self, agent):
        return spaces.Discrete(self.sticks + 1)

    def action_space(self, agent):
        return spaces.Discrete(3, start=1)

    def observe(self, agent):
        return self.left

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection = list(self.possible_agents), "left"
        self.left, self.moves = self.sticks, 0
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))
        self._inform()

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover] or self.truncations[mover]:
            return self._was_dead_step(action)
        assert 1 <= action <= min(3, self.left)
        self.left, self.moves = self.left - action, self.moves + 1
        self.agent_selection = "right" if mover == "left" else "left"
        self.rewards = {a: (self.left == 0) * (1 if a == mover else -1) for a in self.agents}
        self.terminations = dict.fromkeys(self.agents, self.left == 0)
        self.truncations = dict.fromkeys(self.agents, self.moves == self.longest)
        return self._inform()

    def _inform(self):
        self.infos = {a: {"action_mask": np.arange(1, 4) <= self.left} for a in self.agents}


def built(kind, env, **options):
    """A team for a parallel environment or a vector of them."""
    single = "single_" * hasattr(env, "num_envs")
    observed, acted = (
        [getattr(env, f"{single}{role}_space")(agent) for agent in env.possible_agents]
        for role in ("observation", "action")
    )
    return kind(observed, acted, env.possible_agents, **{"seed": 0, "net_config": HEAD, **options})


def fill(agent, env, memory, steps, start=None):
    """Off-policy steps in a vector environment. Returns the `start` for further ones."""
    obs, infos = start or env.reset(seed=0)
    for _ in range(steps):
        actions, raw = agent.get_action(obs, infos=infos)
        next_obs, rewards, terminations, _, infos = env.step(actions)
        memory.save_to_memory(obs, raw, rewards, next_obs, terminations, is_vectorised=True)
        obs = next_obs
    return obs, infos


def gather(agent, env, steps, start=None):
    """IPPO's tuple from a vector environment, and the `start` for the next one."""
    obs, infos = start or env.reset(seed=0)
    lists = [{name: [] for name in agent.agent_ids} for _ in range(6)]
    done = {name: np.zeros(env.num_envs, bool) for name in agent.agent_ids}
    hidden = agent.get_initial_hidden_state(env.num_envs) if agent.recurrent else None
    for _ in range(steps):
        actions, log_probs, _, values, *memory = agent.get_action(obs, infos, hidden)
        next_obs, rewards, terminations, truncations, infos = env.step(actions)
        for kept, new in zip(lists, (obs, actions, log_probs, rewards, done, values), strict=True):
            for name in agent.agent_ids:
                kept[name].append(new[name])
        obs, done = next_obs, {name: terminations[name] | truncations[name] for name in done}
        hidden = memory[0] * ~np.all(list(done.values()), axis=0)[:, None] if memory else None
    return (*lists, obs, done), (obs, infos)
