"""What environments give, in their several ways, is what teams and players learn from."""

import copy
import functools

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo.utils import BaseParallelWrapper, BaseWrapper

import agilerl
from agilerl.algorithms import IPPO, MADDPG
from agilerl.components.multi_agent_replay_buffer import MultiAgentReplayBuffer
from agilerl.plugin_api import Phase
from agilerl.self_play import SelfPlay
from agilerl.utils.utils import make_multi_agent_vect_envs
from agilerl_marl.envs.joint import Form, Scoring, joint_env
from agilerl_marl.envs.stepper import TeamStepper
from agilerl_marl.self_play.game import Game
from support import assert_same
from teams import BOX, FIELDS, HEAD, SMALL_RUN, THREE, Nim, Ruled, Scripted, Team, built, gather


def run(algorithm, task, **options):
    settings = SMALL_RUN | {"training.evo_steps": 8, "environment.vectorization": "sync"}
    options |= {"population": 1, "seed": 0, "network": HEAD, "progress": False, "steps": 8}
    return agilerl.train(algorithm, task, settings=settings, **options)


class Listed(gymnasium.Env):
    """The second agent ends after one step, and the first after three. It must always do 2."""

    observation_space, action_space = spaces.Tuple([BOX, THREE]), spaces.Tuple([THREE, THREE])

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return (np.zeros(3, "f"), 1), {"action_mask": np.array([[0, 0, 1], [1, 1, 1]])}

    def step(self, action):
        assert action[0] == 2 and self.action_space.contains(action)
        time, (seen, info) = self.time + 1, self.reset()
        self.time = time
        return seen, np.array([1, 5 * (time == 1)]), [time == 3, True], False, info


def test_a_gymnasium_environment_with_a_part_for_each_agent(monkeypatch):
    monkeypatch.setitem(
        gymnasium.registry, "Listed-v0", gymnasium.envs.registration.EnvSpec("Listed-v0", Listed)
    )
    result = run("MADDPG", "Listed-v0")
    assert result.parts == {"agent_0": 3, "agent_1": 5}
    for task in (Listed, Listed()):
        assert agilerl.evaluate(result.best, task, episodes=1).mean == 4


class Flagged(Team):
    """Gives these flags in its second step, and never says who has left."""

    def __init__(self, terminations, truncations=False, info=None):
        super().__init__(dict.fromkeys("ab", (BOX, THREE)), length=9)
        self.flags, self.info = (terminations, truncations), dict.fromkeys("ab", info)

    def step(self, actions):
        seen, rewards, *ends, _ = super().step(actions)
        return seen, rewards, *(self.flags if self.time == 2 else ends), self.info


def second_turn(env):
    stepper = TeamStepper(env)
    stepper.reset()
    return [stepper.step({"a": 0, "b": 0}) for _ in range(2)][-1]


@pytest.mark.parametrize(
    ("flags", "terminated", "truncated"),
    [
        (({"__all__": True},), [1, 1], [0, 0]),
        (({"a": True}, {"__all__": True}), [1, 0], [0, 1]),
        (({"__all__": True}, {"__all__": True}), [0, 0], [1, 1]),
        (({"__all__": True}, {"b": True}), [1, 0], [0, 1]),
        ((np.True_,), [1, 1], [0, 0]),
        (({"a": True, "b": True}, {}, {"TimeLimit.truncated": True}), [0, 0], [1, 1]),
    ],
)
def test_ends_for_all(flags, terminated, truncated):
    turn = second_turn(Flagged(*flags))
    assert turn.over and turn.table[1:3].tolist() == [terminated, truncated]


def test_an_end_for_a_stranger_is_refused():
    with pytest.raises(ValueError, match="flags an end for 'all'"):
        second_turn(Flagged({"all": True}))


class Reusing(Nim):
    """Writes each player's view, which is its seat, into one array. Masks come by a method."""

    render_mode, view = None, np.zeros(1, "f")

    def observation_space(self, agent):
        return spaces.Box(0, 1, (1,))

    def observe(self, agent):
        self.view[:] = self.possible_agents.index(agent)
        return self.view

    def _inform(self):
        self.infos = {agent: {} for agent in self.agents}

    def action_masks(self):
        return np.arange(1, 4) <= self.left


def test_in_turns_the_mover_alone_acts_on_its_own_view_and_mask():
    turn = TeamStepper(Reusing(sticks=2)).reset()
    assert turn.players.present.tolist() == [1, 0]
    assert [own[0] for own in turn.observations.values()] == [0, 1]
    assert turn.infos["left"]["action_mask"].tolist() == [1, 1, 0]


def test_a_game_takes_masks_from_a_method_and_keeps_a_truncated_players_view():
    game = Game(Reusing(sticks=2, longest=1))
    game.start(0)
    assert game.view()[1].tolist() == [1, 1, 0]
    game.move(1)
    assert {seat: view[0] for seat, (view, _) in game.truncated.items()} == {0: 0, 1: 1}


def test_a_game_lasts_as_long_as_it_says(caplog):
    class Slow(Nim):
        def observation_space(self, agent):
            return BOX

    env, one = Slow(sticks=10_004), [lambda *_: 1] * 2
    assert Game(env).play(one, 0) == [0, 0] and "cut after 10000 moves" in caplog.text
    env.max_cycles = 6000
    assert Game(env).play(one, 0) == [-1, 1]


class Asked(Ruled):
    def __init__(self):
        super().__init__(dictates=False)

    def show(self):
        return super().show()[0], {agent: {} for agent in self.agents}

    def action_mask(self, agent):
        return self.mask if agent == "chooser" else None


def test_a_team_obeys_a_mask_from_a_method_and_will_not_act_without_it():
    team, env = agilerl.load(run("IPPO", Asked).out), Asked()
    observations, infos = env.reset(seed=0)
    with pytest.raises(ValueError, match="learned with action masks"):
        team.act(observations)
    with pytest.warns(UserWarning, match="learned with action masks"):
        team.act(observations, infos)
    env.step(team.act(observations, {"chooser": {"action_masks": env.mask}}))


def test_a_mask_in_the_observation_needs_no_infos():
    env = Ruled("observation", dictates=False)
    team = built(MADDPG, env)
    team.test(env)
    env.step(team.act(env.reset()[0]))


class Wrecked(Scripted):
    """An agent's last observation is partly NaN, and all are written into one array each."""

    def __init__(self):
        super().__init__(spaces.Box(0, 9, (2,)), a="xT", b="x.xT")
        self.arrays = {agent: np.zeros(2, "f") for agent in "ab"}

    def show(self):
        for agent, own in self.arrays.items():
            own[:] = self.time + 1, np.nan if agent in self.having("T") else 0
        seen, infos = super().show()
        return {agent: self.arrays[agent] for agent in seen}, infos


def test_an_agent_that_is_wrecked_or_waits_keeps_its_last_sound_observation():
    env = joint_env(Wrecked(), Form(), Scoring("sum"))
    env.reset()
    seen, reward, *_ = env.step({"a": 0, "b": 0})
    assert reward == 11 and [own.tolist() for own in seen["agents"].values()] == [[1, 0], [1, 0]]


def test_a_loop_of_ones_own_keeps_the_reward_beside_a_wreck():
    memory, obs = MultiAgentReplayBuffer(9, FIELDS, ["a"]), {"a": np.zeros(2)}
    memory.save_to_memory(obs, {"a": [1.0]}, {"a": -7}, {"a": np.r_[1, np.nan]}, {"a": True})
    assert memory.sample(1)[2]["a"].item() == -7
    with pytest.warns(UserWarning, match="very same array"):
        memory.save_to_memory(obs, {"a": [1.0]}, {"a": 0}, obs, {"a": False})


def test_values_that_their_declared_type_would_cut_are_refused():
    class Scaled(Team):
        def show(self):
            return {"a": np.array([0.4])}, {"a": {}}

    env = make_multi_agent_vect_envs(Scaled, agents={"a": (spaces.Box(0, 9, (1,), int), THREE)})
    with pytest.raises(ValueError, match=r"holds 0\.4, which its space would turn into 0"):
        env.reset()


def stored(prepare):
    env = make_multi_agent_vect_envs(Scripted, a="xxU")
    memory, obs = MultiAgentReplayBuffer(9, FIELDS, ["a"]), prepare(env.reset()[0])
    for _ in range(2):
        after, rewards, done, _, _ = env.step({"a": [0]})
        after = prepare(after)
        memory.save_to_memory(obs, {"a": [[1, 0]]}, rewards, after, done, is_vectorised=True)
        obs = after
    obs, _, _, after, _ = memory.sample(40)
    return set(zip(obs["a"].ravel().tolist(), after["a"].ravel().tolist(), strict=True))


def test_copied_observations_keep_an_episodes_last_and_changed_ones_are_refused():
    assert stored(lambda obs: {"a": np.array(obs["a"], float)}) == {(1, 2), (2, 3)}
    assert stored(lambda obs: {"a": obs["a"] * 2}) == {(2, 4), (4, 6)}
    with pytest.raises(ValueError, match="start of the next episode"):
        stored(lambda obs: {"a": np.array(obs["a"]) * 2})


def test_copies_in_on_policy_lists_are_still_bootstrapped_at_a_time_limit():
    env = make_multi_agent_vect_envs(Scripted, a="xxU")
    team = built(IPPO, env, update_epochs=1)
    lists, _ = gather(team, env, 4)
    twin, copies = team.clone(), list(lists)
    twin.scratch = copy.copy(team.scratch)
    copies[0], copies[6] = {"a": list(map(np.array, lists[0]["a"]))}, {"a": np.array(lists[6]["a"])}
    assert_same(twin.learn(copies), team.learn(lists))


class Statistics:
    def __init__(self):
        self.mean, self.var = np.zeros(1), np.ones(1)


def standardising(base, moves):
    class Standardising(base):
        def __init__(self, env):
            super().__init__(env)
            self.by_agent = {agent: Statistics() for agent in env.possible_agents}

        def step(self, action):
            for own in self.by_agent.values():
                own.mean = own.mean + moves
            return self.env.step(action)

    return Standardising


def test_a_wrapper_whose_statistics_move_is_refused_before_it_ranks_anybody(caplog):
    def task(moves):
        return standardising(BaseParallelWrapper, moves)(Team())

    with pytest.raises(ValueError, match="Standardising keeps running statistics"):
        run("IPPO", functools.partial(task, 1))
    with pytest.raises(ValueError, match="Standardising keeps running statistics"):
        run("DQN", SelfPlay(lambda: standardising(BaseWrapper, 1)(Nim())))
    team = built(IPPO, Team())
    assert team.test(task(0)) == 18 and not caplog.text
    assert team.test(task(1)) == 18 and "running statistics" in caplog.text


def test_a_subclass_trains_by_its_own_phases_or_hears_why_not():
    def still(networks, batch, hp):
        return 0 * getattr(networks, "actor_[a]")(batch.obs["agents"]["a"]).sum(1, keepdim=True)

    class Idle(IPPO):
        phases = (Phase("loss", ("actor_[a]",), still),)

    env = make_multi_agent_vect_envs(Scripted, a="xxU")
    team = built(Idle, env)
    before = copy.deepcopy(team.actor.state_dict())
    team.learn(gather(team, env, 4)[0])
    assert_same(team.actor.state_dict(), before)
    with pytest.raises(ValueError, match=r"phases train 'actor_\[a\]', but a team's networks"):
        built(Idle, Team())


def test_no_illegal_action_reaches_the_environment():
    inner = Ruled(dictates=False)
    env = joint_env(inner, Form(), Scoring())
    env.reset(seed=0)
    for _ in range(3):
        assert env.step({"chooser": 1 + inner.mask.argmin(), "mover": np.zeros(2, "f")})[1] == 1.5
