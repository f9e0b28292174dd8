"""Vector environments, in this process and in workers, and what they make of odd ones."""

from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo.utils.conversions import parallel_to_aec

from agilerl.utils.utils import make_multi_agent_vect_envs
from agilerl.vector.pz_async_vec_env import AsyncPettingZooVecEnv, SyncPettingZooVecEnv
from support import python
from teams import BOX, THREE, Broken, Ruled, Scripted, Team

SCRIPT = """
import multiprocessing, sys
from agilerl.vector.pz_async_vec_env import AsyncPettingZooVecEnv
from teams import Scripted

class Own(Scripted):
    def __init__(self):
        super().__init__(a="xxU")

def play():
    with AsyncPettingZooVecEnv([Own]) as env:
        env.reset()
        print(env.step({"a": [0]})[0]["a"].tolist(), flush=True)

play()  # also in the child, as that imports this script
if __name__ == "__main__":
    child = multiprocessing.get_context("spawn").Process(daemon=True)
    child.start()
    child.join()
    sys.exit(child.exitcode)
"""


def lists(value):
    if isinstance(value, dict):
        return {key: lists(part) for key, part in value.items()}
    if isinstance(value, tuple):
        return list(map(lists, value))
    return repr([np.asarray(x).tolist() for x in (value, getattr(value, "reached", None))])


def played(env):
    with env:
        results = [env.reset(seed=3)]
        for _ in range(5):
            choice = 1 + results[-1][-1]["chooser"]["action_mask"].argmax(1)
            results.append(env.step({"chooser": choice, "mover": np.full((3, 2), 3, np.float32)}))
        return tuple(results), env.call("resets")


def test_workers_give_what_this_process_gives():
    makers = [lambda: Ruled(dictates=True)] * 3
    ours, theirs = (
        played(SyncPettingZooVecEnv(makers)),
        played(AsyncPettingZooVecEnv(makers, workers=2)),
    )
    assert lists(ours[0]) == lists(theirs[0])
    assert ours[1] == theirs[1] == (2, 2, 2)
    first = ours[0][0][0]["mover"]
    assert np.array_equal(first, [Ruled().reset(seed=seed)[0]["mover"] for seed in (3, 4, 5)])


def test_workers_need_no_main_guard_and_start_under_spawn():
    Path("script.py").write_text(SCRIPT)
    assert python("script.py").stdout.split() == ["[[2.0]]"] * 2


@pytest.mark.parametrize(
    ("dies", "message"), [(True, "exited with code 7"), (False, "the bridge is out")]
)
def test_a_worker_that_dies_or_raises_is_an_error(dies, message):
    env = make_multi_agent_vect_envs(Broken, should_async_vector=True, dies=dies)
    env.reset()
    with pytest.raises(Exception, match=message):
        env.step({agent: env.action_space(agent).sample() for agent in env.agents})
    with pytest.raises(RuntimeError, match="have been closed"):
        env.reset()


def test_nested_spaces_are_batched_by_agent():
    nested = spaces.Dict(view=BOX, pair=spaces.Tuple([THREE, spaces.MultiBinary(2)]))
    env = make_multi_agent_vect_envs(Team, 2, agents={"a": (nested, nested), 1: (THREE, THREE)})
    assert (env.num_envs, env.agents, env.single_action_space(1)) == (2, ["a", 1], THREE)
    env.reset(seed=[4, 4])
    obs, rewards, *_ = env.step({agent: env.action_space(agent).sample() for agent in env.agents})
    assert all(env.observation_space(agent).contains(own) for agent, own in obs.items())
    assert np.array_equal(*obs["a"]["view"])
    assert {agent: own.tolist() for agent, own in rewards.items()} == {"a": [1, 1], 1: [2, 2]}


def test_each_environment_resets_alone_and_keeps_its_last_infos():
    env = SyncPettingZooVecEnv([lambda: Scripted(a="xU"), lambda: Scripted(a="xxT")])
    env.reset()
    obs, _, terminated, truncated, infos = env.step({"a": [0, 0]})
    assert (obs["a"].tolist(), obs["a"].reached.tolist()) == ([[1], [2]], [[2], [2]])
    assert (terminated["a"].tolist(), truncated["a"].tolist()) == ([False] * 2, [True, False])
    assert infos["a"]["final_info"]["absent"].tolist() == [True, False]


def test_an_environment_may_reuse_its_arrays():
    class Reusing(Scripted):
        observation, mask = np.zeros(1, np.float32), np.zeros(2)

        def show(self):
            self.agents, self.observation[:], self.mask[:] = self.having("x"), self.time, self.time
            return {"a": self.observation}, {"a": {"time": self.mask}}

    env = make_multi_agent_vect_envs(Reusing, a="xU")
    env.reset()
    obs, *_, infos = env.step({"a": [0]})
    assert (obs["a"].item(), obs["a"].reached.item()) == (0, 1)
    assert infos["a"]["final_info"]["time"].tolist() == [[1, 1]]


def test_an_aec_environment_is_played_in_parallel():
    class Cycling(Team):
        metadata, render_mode = {"name": "cycling", "is_parallelizable": True}, None

    env = make_multi_agent_vect_envs(lambda: parallel_to_aec(Cycling(length=1)))
    env.reset()
    _, rewards, _, truncated, _ = env.step({a: env.action_space(a).sample() for a in env.agents})
    assert [own.item() for own in (*rewards.values(), *truncated.values())] == [1, 2, 3, 1, 1, 1]


def stepped(actions):
    env = make_multi_agent_vect_envs(Scripted, 2, a="xU", b="xU")
    env.reset()
    env.step(actions)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: SyncPettingZooVecEnv([Team()]), "must list functions"),
        (lambda: SyncPettingZooVecEnv([lambda env=Team(): env] * 2), "one recurs"),  # noqa: B008
        (lambda: SyncPettingZooVecEnv([Team, Ruled]), "Environment 1 has other agents"),
        (lambda: SyncPettingZooVecEnv([dict]), "Expected a PettingZoo parallel environment"),
        (lambda: make_multi_agent_vect_envs(Team()), "function that makes an environment"),
        (lambda: make_multi_agent_vect_envs(Team, lenght=1), "lenght"),
        (lambda: make_multi_agent_vect_envs(Team, 2).reset(seed=[1]), "1 seeds for 2"),
        (lambda: make_multi_agent_vect_envs(Scripted, a="xU").step({"a": [0]}), "reset"),
        (lambda: stepped([0, 0]), "dict of actions by agent"),
        (lambda: stepped({"a": [0, 0]}), "no action for 'b'"),
        (lambda: stepped({"a": [0, 0], "b": [0]}), "Expected 2 actions"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()
