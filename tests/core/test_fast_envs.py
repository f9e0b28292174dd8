"""Each way of running a task's environments: the same transitions, and an exact resume."""

import contextlib
import os
import random
import subprocess
import sys
import threading
import time
from pathlib import Path

import gymnasium
import numpy as np
import psutil
import pytest
from gymnasium import spaces
from gymnasium.envs.classic_control.cartpole import CartPoleEnv, CartPoleVectorEnv
from gymnasium.envs.registration import EnvSpec

from agilerl import storage
from agilerl.envs import resume, vectorize
from agilerl.envs.make import gymnasium_task
from agilerl.envs.spaces import empty_actions, flatten, to_state
from agilerl.envs.vectorize import as_vec_env, choose_vectorization, make_vec_env
from agilerl.errors import MissingPluginError, UsageError
from support import assert_same, environment, play


class Dice(gymnasium.Env):
    """Nested, masked and noisy. It uses nothing of `support`, which workers would import."""

    observation_space = spaces.Dict(eye=spaces.Discrete(3), sum=spaces.Box(-99, 99, (2,)))
    action_space = spaces.Tuple([spaces.Discrete(3), spaces.Box(-1, 1, ())])

    def __init__(self, on_step=None, pause=0):
        self.on_step, self.pause, self.closed = on_step, pause, False

    def _show(self, push):
        self.eye = int(self.np_random.integers(3))
        obs = {"eye": self.eye, "sum": np.float32([push, self.np_random.random()])}
        return obs, {"action_mask": (np.arange(3) != self.eye, None)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._show(0)

    def step(self, action):
        assert action[0] != self.eye
        if self.pause:
            time.sleep(self.pause)
        if self.on_step:
            self.on_step()
        obs, info = self._show(action[1])
        return obs, action[0], *(self.np_random.random(2) < 0.1), info

    def close(self):
        self.closed = True


def cartpole(**config):
    return gymnasium_task("CartPole-v1", {"config": config})


def walk(envs, steps, seed=0):
    """Random legal steps, with some envs sitting out."""
    rng, seen = np.random.default_rng(seed), []
    for _ in range(steps):
        actions = empty_actions(envs.action_space, envs.num_envs)
        choice, *others = flatten(actions).values()
        choice[:] = (envs.mask + rng.random(envs.mask.shape)).argmax(1)
        for leaf in others:
            leaf[:] = rng.uniform(-1, 1, leaf.shape)
        step = envs.step(actions, rng.random(envs.num_envs) < 0.8)
        ended = step.indices[step.ended]
        envs.reset_done(ended.tolist(), rng.integers(2**31, size=len(ended)).tolist())
        seen.append(step)
    return seen


def plain(steps):
    return [[to_state(column) for column in step] for step in steps]


@pytest.fixture
def opened():
    with contextlib.ExitStack() as stack:

        def open_and_start(task, count, kind, seed=0, **options):
            if kind == "envpool":
                pytest.importorskip("envpool")
            envs = stack.enter_context(
                contextlib.closing(make_vec_env(task, count, kind, **options))
            )
            envs.reset(range(count), range(seed, seed + count))
            return envs

        yield open_and_start


@pytest.fixture
def two_cores(monkeypatch):
    monkeypatch.setattr(vectorize, "worker_count", lambda envs: min(envs, 2))


@pytest.mark.parametrize("kind", ["subprocess", "shared"])
def test_workers_give_exactly_what_one_process_gives(opened, kind):
    def noisy():
        print("a line"), os.write(1, b"\x08 raw bytes")

    here, there = (opened(lambda: Dice(noisy), 5, name) for name in ("sync", kind))
    assert_same(plain(walk(here, 40)), plain(walk(there, 40)))
    assert_same(here.state_dict(), there.state_dict())
    walk(here, 5, seed=1)
    assert there.load_state_dict(here.state_dict()) == []
    assert_same(plain(walk(here, 9)), plain(walk(there, 9)))
    assert not there.needs_reset


@pytest.mark.parametrize("kind", ["sync", "native", "envpool"])
def test_episodes_end_at_the_time_limit_and_no_reset_is_a_transition(opened, kind):
    envs, ages, lengths = opened(cartpole(max_episode_steps=14), 4, kind), np.zeros(4, int), []
    assert envs.has_time_limit
    for step in walk(envs, 150):
        fresh = ages[step.indices] == 0
        ages[step.indices] += 1
        assert (step.reward == 1).all()
        assert (abs(step.obs[fresh]) <= 0.05).all()
        # Euler's step for the position shows that next_obs follows from obs.
        moved = step.obs[:, 0] + 0.02 * step.obs[:, 1]
        np.testing.assert_allclose(step.next_obs[:, 0], moved, atol=1e-6)
        fell, late = abs(step.next_obs[:, 2]) > np.radians(12), ages[step.indices] == 14
        assert (step.ended == (fell | late)).all()
        assert (step.terminated == fell)[~late | ~fell].all()
        lengths += ages[step.indices[step.ended]].tolist()
        ages[step.indices[step.ended]] = 0
    assert min(lengths) < max(lengths) == 14


@pytest.mark.parametrize("kind", ["sync", "native", "envpool"])
def test_resume_is_exact(opened, kind):
    first, second = opened(cartpole(), 3, kind), opened(cartpole(), 3, kind, seed=9)
    assert not np.array_equal(first.obs, second.obs)
    for steps in (0, 100):
        walk(first, steps)
        storage.save("envs", "envs", first.state_dict())
        assert second.load_state_dict(storage.read("envs", "envs")) == []
        assert_same(plain(walk(first, 30)), plain(walk(second, 30)))
        assert_same(first.state_dict(), second.state_dict())


def test_a_log_that_leads_elsewhere_loses_every_episode(opened, caplog):
    envs = opened(cartpole(), 3, "native")
    walk(envs, 5)
    assert envs.load_state_dict(envs.state_dict() | {"seeds": [7, 8, 9]}) == [0, 1, 2]
    assert "does not repeat itself" in caplog.text


def test_a_long_log_is_stale_until_the_envs_start_again(opened, monkeypatch):
    monkeypatch.setattr(resume, "LONG_LOG", 30)
    ours = opened(cartpole(max_episode_steps=10), 2, "native")
    callers = as_vec_env(gymnasium.make_vec("CartPole-v1", 2))
    callers.reset([0, 1], [0, 1])
    walk(ours, 29), walk(callers, 40)
    assert (ours.needs_reset, callers.needs_reset, callers.state_dict()) == (
        False,
        False,
        {"restart": [0, 1]},
    )
    walk(ours, 1)
    assert ours.needs_reset
    ours.reset([0, 1], [0, 1])
    assert not ours.needs_reset


@pytest.mark.parametrize("kind", ["sync", "native", "envpool"])
def test_evaluation_gives_every_agent_the_same_episodes(opened, kind):
    def policy(agent_of, obs, mask, starts):
        return (obs[:, 2] > 0).astype(int)

    results = [
        play(opened(cartpole(), count, kind, evaluation=True), policy, 3, [5, 6, 7, 8])
        for count in (3, 16)
    ]
    for returns, steps in results:
        assert returns == [results[0][0][0]] * 3
        assert steps == np.sum(returns)
    assert len(set(returns[0])) > 1


@pytest.mark.parametrize("kind", ["sync", "subprocess"])
def test_one_environment_twice_is_refused(kind):
    env = Dice()
    with pytest.raises(UsageError, match="must make a new one"):
        make_vec_env(lambda: env, 40, kind)


def test_training_and_evaluation_envs_share_no_environment():
    envs = [Dice(), Dice(), Dice()]
    task = iter([*envs, envs[0]]).__next__
    training = make_vec_env(task, 2, "sync")
    with pytest.raises(UsageError, match="must make a new one"):
        make_vec_env(task, 2, "sync", evaluation=True)
    assert [env.closed for env in envs] == [False, False, True]
    training.close()
    assert all(env.closed for env in envs)


class Forgetful(CartPoleVectorEnv):
    def __init__(self, num_envs, **options):
        super().__init__(num_envs)


class Wider(CartPoleVectorEnv):
    def __init__(self, num_envs, max_episode_steps):
        super().__init__(num_envs, max_episode_steps)
        self.single_action_space = spaces.Discrete(3)


@pytest.mark.parametrize(
    ("name", "settings", "reason"),
    [
        ("Pendulum-v1", {}, "no vector_entry_point"),
        (CartPoleEnv, {}, "not a registered id"),
        ("CartPole-v1", {"wrappers": ["gymnasium.wrappers:FlattenObservation"]}, "wrappers"),
        ("CartPole-v1", {"config": {"max_episode_steps": -1}}, "time limit"),
        ("Forgetful-v0", {}, "max_episode_steps"),
        ("Wider-v0", {}, "spaces"),
    ],
)
def test_native_is_taken_only_where_it_is_the_same_task(name, settings, reason, monkeypatch):
    for vector in (Forgetful, Wider):
        spec = EnvSpec(f"{vector.__name__}-v0", CartPoleEnv, None, False, 9)
        spec.vector_entry_point = vector
        monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    assert choose_vectorization(cartpole(), "auto", 8) == "native"
    assert choose_vectorization(gymnasium_task(name, settings), "auto", 1) == "sync"
    with pytest.raises(UsageError, match=reason):
        choose_vectorization(gymnasium_task(name, settings), "native", 8)


def test_auto_takes_workers_for_slow_tasks_that_can_be_copied(two_cores):
    lock, numbers = threading.Lock(), iter(range(999))
    tasks = {
        Dice: "sync",
        lambda: Dice(pause=0.004): "subprocess",
        lambda: Dice(lock.locked, 0.004): "sync",
        lambda: Dice(numbers.__next__, 0.004): "sync",
    }
    assert [choose_vectorization(task, "auto", 2) for task in tasks] == list(tasks.values())
    with pytest.raises(UsageError, match=r"cannot be sent.*lock"):
        choose_vectorization(list(tasks)[2], "subprocess", 2)
    with pytest.raises(UsageError, match="Did you mean 'subprocess'"):
        choose_vectorization(Dice, "subproces", 2)


def test_a_long_run_shares_moderately_slow_environments_with_an_idle_core(two_cores, monkeypatch):
    monkeypatch.setattr(vectorize._Timed, "median", lambda self: 1e-4)
    assert vectorize.seconds_per_step(vectorize.as_task(Dice), 8, "shared") > 0
    seconds = {"shared": 0.6, "sync": 1}
    monkeypatch.setattr(vectorize, "seconds_per_step", lambda task, count, kind: seconds[kind])
    kinds = [choose_vectorization(Dice, "auto", 8, steps) for steps in (10_000, 1_000_000)]
    assert kinds == ["sync", "shared"]
    seconds["shared"] = 0.9  # where workers are slow to wake
    assert choose_vectorization(Dice, "auto", 8, 1_000_000) == "sync"


def test_the_probe_leaves_no_trace(two_cores):
    def make():
        made.append(Dice(random.random))
        return made[-1]

    Dice.action_space.seed(0)
    made, before = [], (random.getstate(), Dice.action_space[1].np_random.bit_generator.state)
    choose_vectorization(make, "auto", 2)
    assert before == (random.getstate(), Dice.action_space[1].np_random.bit_generator.state)
    assert [env.closed for env in made] == [True]


@pytest.mark.parametrize(
    ("fault", "message"),
    [(lambda: {}["gear"], "KeyError: 'gear'"), (lambda: os._exit(3), "exited with code 3")],
)
def test_a_failing_worker_is_an_error(opened, fault, message):
    before = set(psutil.Process().children())
    envs = opened(lambda: Dice(fault), 2, "subprocess")
    pids = [child.pid for child in set(psutil.Process().children()) - before]
    assert pids
    with pytest.raises(RuntimeError, match=message):
        walk(envs, 3)
    assert not any(map(psutil.pid_exists, pids))
    with pytest.raises(RuntimeError, match="closed"):
        walk(envs, 3)


SCRIPT = """
import sys, time, gymnasium

class Stuck(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)
    def reset(self, seed=None, options=None):
        return int("torch" in sys.modules), {}
    def step(self, action):
        print("stepping")
        time.sleep(60)

gymnasium.register("Class-v0", Stuck)
gymnasium.register("Path-v0", "__main__:Stuck")
import trains_when_imported
"""
MODULE = """
import gymnasium, numpy as np, psutil
from agilerl.envs.vectorize import make_vec_env

def make():
    return gymnasium.make("Class-v0") and gymnasium.make("Path-v0")

envs = make_vec_env(make, 1, "subprocess")
envs.reset([0], [0])
print(envs.obs[0], psutil.Process().children()[0].pid, flush=True)
envs.step(np.zeros(1, int), np.ones(1, bool))
"""


def test_a_script_needs_no_guard_and_its_workers_end_with_it():
    Path("script.py").write_text(SCRIPT)
    Path("trains_when_imported.py").write_text(MODULE)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "script.py"], env=environment(), **pipes) as script:
        try:
            has_torch, pid = map(int, script.stdout.readline().split())
            assert script.stderr.readline() == "stepping\n"
            assert not has_torch
            if os.name == "posix":  # a terminal sends Ctrl-C to one group of processes
                assert os.getpgid(pid) != os.getpgid(script.pid)
        finally:
            script.kill()
        # The worker holds the other end of standard error, so this waits for it too.
        assert script.communicate(timeout=20)[1] == ""


def test_envpool_says_what_it_cannot_run(monkeypatch):
    pytest.importorskip("envpool")
    for task, reason in [
        (Dice, "neither a function"),
        (gymnasium_task("CartPole-v1", {"wrappers": ["gymnasium:Wrapper"]}), "nor wrappers"),
        (gymnasium_task("CartPol-v1", {}), "Did you mean 'CartPole-v1'"),
        (cartpole(gravity=3), "gravity"),
        (cartpole(seed=3), "sets EnvPool's seed"),
        (gymnasium_task("TicTacToe-v1", {}), "several players"),
    ]:
        with pytest.raises(UsageError, match=reason):
            choose_vectorization(task, "envpool", 2)
    monkeypatch.setitem(sys.modules, "envpool", None)
    with pytest.raises(MissingPluginError, match=r'pip install "\.\[envpool\]"'):
        make_vec_env(cartpole(), 2, "envpool")


def test_envpools_spaces_are_gymnasiums_where_they_fit(opened, caplog):
    pytest.importorskip("Box2D")
    lander = gymnasium_task("LunarLander-v3", {})
    assert opened(lander, 2, "envpool").observation_space == lander().observation_space
    assert not caplog.text
    grid = opened(gymnasium_task("MiniGrid-Empty-5x5-v0", {}), 2, "envpool")
    assert '["image"]' in walk(grid, 3)[-1].next_obs.dtype.names
    caplog.clear()
    assert opened(gymnasium_task("Blackjack-v1", {}), 2, "envpool").obs.shape == (2, 3)
    assert "does not fit the other" in caplog.text


def test_atari_ids_need_no_import():
    pytest.importorskip("ale_py")
    code = "from agilerl.envs.make import gymnasium_task; gymnasium_task('ALE/Pong-v5', {})()"
    subprocess.run([sys.executable, "-c", code], check=True, env=environment(), timeout=60)
