"""Simulators that are scarce, that exist only as a vector, or that crash and hang."""

import sys
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper

import agilerl
from agilerl.algorithms import PPO
from agilerl.data.normalizer import RewardGuard
from agilerl.engine.inference import member_by_member
from agilerl.envs.faults import Faults, Handling
from agilerl.envs.make import Task
from agilerl.envs.vectorize import make_vec_env
from agilerl.errors import RunError, UsageError
from agilerl.runs.folder import RunFolder
from agilerl.training.api import evaluate_run
from agilerl.training.on_policy import RolloutSource
from simulators import QUICK, Choice, Counted, Flaky

SHORT = {"DQN": {}, "PPO": {"learn_step": 50, "batch_size": 50, "lr": 0.01}}


def train(algorithm, task, settings=None, **options):
    settings = {"training.score_episodes": 8} | (settings or {})
    options = {"steps": 400, "out": "run", "hyperparameters": SHORT[algorithm]} | options
    return agilerl.train(algorithm, task, settings=settings, **QUICK, **options)


@pytest.fixture(autouse=True)
def log():
    Counted.log.clear()
    return Counted.log


@pytest.mark.parametrize("algorithm", SHORT)
def test_one_instance_takes_just_the_counted_steps_and_resumes_without_replaying(algorithm, log):
    run = train(algorithm, "simulators:Counted", instances=1, population=2, steps=402)
    assert run.score == 4
    assert (log.count("make"), log.count("close")) == (1, 1)
    assert log.count("step") == run.steps + run.evaluation_steps
    log.clear()
    more = agilerl.resume("run", steps=500, progress=False)
    final_score = 8 * 4  # which the checkpoint came before
    taken = more.evaluation_steps - run.evaluation_steps + final_score + 98
    assert (log.count("make"), log.count("step")) == (1, taken)


def test_a_lent_environment_is_neither_copied_nor_closed(log):
    assert train("DQN", env := Counted()).score == 4
    assert agilerl.resume("run", task=env, steps=450, progress=False).steps == 450
    assert (log.count("make"), log.count("close")) == (1, 0)


def test_a_trial_of_the_pace_makes_no_further_instance(log):
    train("DQN", Counted, instances=2, seconds=29, steps=100)
    assert (log.count("make"), log.count("close")) == (2, 2)


def test_one_that_cannot_be_seeded_gets_no_seed(log):
    train("DQN", "simulators:Counted", {"environment.seeded": False}, steps=100)
    agilerl.resume("run", steps=150, progress=False)
    assert "seed" not in log


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"instances": 1, "settings": {"environment.num_envs": 4}}, "1 environments in all"),
        ({"instances": 0}, "instances must be at least 1"),
    ],
)
def test_counts_that_disagree_are_refused(options, message):
    with pytest.raises(UsageError, match=message):
        train("DQN", Counted, **options)


class Tensors(VectorWrapper):
    device = "cpu"

    def reset(self, *, seed=None, options=None):
        options = options and {"reset_mask": options["reset_mask"].numpy()}
        obs, info = self.env.reset(seed=seed, options=options)
        return torch.tensor(obs), info

    def step(self, actions):
        *results, info = self.env.step(actions.numpy())
        return *map(torch.tensor, results), info


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize(("algorithm", "wrapper"), [("DQN", Tensors), ("PPO", VectorWrapper)])
def test_a_vector_environment_is_made_once(algorithm, wrapper, mode, log):
    def make():
        return wrapper(SyncVectorEnv([Counted] * 3, autoreset_mode=mode))

    run = train(algorithm, make, fitness="is_success")
    assert (run.score, run.parts["return"]) == (1, 4)
    assert (log.count("make"), log.count("close")) == (3, 3)
    assert agilerl.resume("run", task=make, steps=450, progress=False).steps == 450


def test_an_id_may_have_only_a_vector_environment(monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec(
        "Wide-v0", vector_entry_point=lambda num_envs: SyncVectorEnv([Choice] * num_envs)
    )
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    run = train("DQN", spec.id, {"environment.num_envs": 5})
    assert run.score == agilerl.evaluate(run.best, spec.id, episodes=3).mean == 4


def faults():
    return len(Path("faults").read_text())


@pytest.mark.parametrize(
    ("algorithm", "task", "settings"),
    [
        ("DQN", Flaky, {"vectorization": "sync"}),
        ("PPO", Flaky, {"vectorization": "sync"}),
        ("DQN", lambda: Flaky("reset"), {"vectorization": "sync"}),
        ("PPO", Flaky, {"vectorization": "subprocess"}),
        ("DQN", lambda: Flaky("die", 0.02), {"vectorization": "subprocess", "num_envs": 3}),
        ("PPO", lambda: Flaky("hang", 0.015), {"timeout": 1, "num_envs": 1}),
        pytest.param(
            "DQN",
            Flaky("hang", 0.02),
            {"timeout": 0.5},
            marks=pytest.mark.skipif(sys.platform == "win32", reason="needs signals"),
        ),
        ("DQN", lambda: SyncVectorEnv([lambda: Flaky(share=0.03)] * 3), {}),
        ("PPO", lambda: SyncVectorEnv([lambda: Flaky(share=0.03)] * 3), {}),
    ],
    ids=["dqn", "ppo", "reset", "worker", "death", "hang", "lent-hang", "vector", "ppo-vector"],
)
def test_a_fault_costs_an_episode_and_is_counted(algorithm, task, settings):
    run = train(algorithm, task, {f"environment.{key}": value for key, value in settings.items()})
    assert (run.steps, run.score, run.score_std) == (400, 4, 0)
    assert 0 < run.faults <= faults()  # a reset that is tried again counts once


def test_the_replay_holds_only_steps_that_happened():
    train("DQN", Flaky, {"environment.vectorization": "sync"})
    (chunk,) = RunFolder("run").read_checkpoint()["population"]["memory"]["pieces"]
    times, gaps = chunk["columns"]["obs"].numpy(), chunk["gaps"]
    assert ((gaps == 0) == (times == 0)).all()
    assert (times[np.arange(400) - gaps] + 1 == times)[gaps > 0].all()
    assert (chunk["columns"]["done"].numpy() == (times == 3)).all()


def test_a_rollout_bootstraps_from_the_last_observation_before_a_fault():
    task = Task(Flaky, {"share": 1}, [], handling=Handling(fault_rate=1))
    envs, agent = make_vec_env(task, 1, "sync"), PPO(Choice.observation_space, Choice.action_space)
    envs.faults = Faults(1)
    source = RolloutSource(envs, np.random.default_rng(0), RewardGuard())
    source.begin([agent])
    rollout = source.collect(member_by_member([agent.learner]), np.array([4]))
    assert rollout.owner.ravel().tolist() == [0, 0, -1, 0, 0]
    assert rollout.stops.ravel().tolist() == [False, True, True, False, True]
    assert rollout.final_value[1] == rollout.value[2] != 0


def test_a_run_with_faults_resumes_exactly():
    settings = {"environment.vectorization": "sync", "training.evo_steps": 100}
    options = {"population": 2, "target": 99}
    whole = train("DQN", "simulators:Flaky", settings, out="whole", **options)

    def stop(row):
        if row["generation"] == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train("DQN", "simulators:Flaky", settings, callback=stop, **options)
    resumed = agilerl.resume("run", progress=False)
    assert resumed.journal[-1]["members"] == whole.journal[-1]["members"]
    assert resumed.faults >= whole.faults > 0  # it has played the champion's episodes again


def test_one_that_stays_broken_is_made_again(log):
    class Breaks(Counted):
        def step(self, action):
            if log.count("make") == 1 and log.count("step") >= 50:
                raise OSError("dead")
            return super().step(action)

    run = train("DQN", Breaks, instances=1)
    assert (run.faults, run.score) == (2, 4)
    assert [entry for entry in log if entry in ("make", "close")] == ["make", "close"] * 2


@pytest.mark.parametrize(
    ("share", "rate", "message"),
    [(0.5, None, "over environment.max_fault_rate, 0.2"), (0.1, 0, "line"), (1, 1, "all failed")],
)
def test_past_the_rate_the_run_stops_with_the_cause(share, rate, message):
    settings = {"environment.max_fault_rate": rate, "environment.vectorization": "sync"}
    with pytest.raises(RunError, match=f"step raised ConnectionError: the socket.*{message}"):
        train("DQN", lambda: Flaky(share=share), settings)


def test_an_outage_is_waited_for_and_counts_once(monkeypatch):
    pauses = []
    monkeypatch.setattr("agilerl.envs.vec.time", SimpleNamespace(sleep=pauses.append))

    class Down(Counted):
        outage = 30

        def reset(self, **options):
            if self.log.count("step") >= 50 and sum(pauses) < self.outage:
                raise ConnectionError("refused")
            return super().reset(**options)

    assert train("DQN", Down, instances=1, steps=100).faults == 1
    Down.outage = 1e9
    Counted.log.clear()
    with pytest.raises(RunError, match=r"refused.*each time that it was tried again"):
        train("DQN", Down, instances=1, out="down")


def test_a_vector_environments_fault_counts_all_its_episodes_toward_the_rate():
    with pytest.raises(RunError, match="max_fault_rate"):
        train("DQN", lambda: SyncVectorEnv([lambda: Flaky(share=0.05)] * 16), steps=2000)


def test_rankings_wait_for_the_episodes_that_they_would_cut():
    class Long(Choice):
        def step(self, action):
            self.time += 1
            return np.zeros(1, np.float32), 0.0, self.time == 30, False, {}

    settings = {"training.evo_steps": 20, "training.eval_steps": 2}
    run = train("PPO", lambda: SyncVectorEnv([Long] * 4), settings, target=1)
    # The first ranking cuts them at 5 steps, and then they end after each further 30.
    assert [row["steps"] for row in run.history if "training_return" in row] == [140, 260, 380]


def test_eval_tolerates_what_the_run_did():
    train("DQN", "simulators:Flaky", {"environment.vectorization": "sync"})
    before = faults()
    assert evaluate_run("run", None, 50, 0).returns == [4] * 50
    assert faults() > before
