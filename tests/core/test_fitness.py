"""`fitness` and `eval_task` judge the members, while learning keeps the task's reward."""

import json
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import agilerl
from agilerl.algorithms import DQN
from agilerl.cli import main
from agilerl.errors import UsageError
from simulators import FEW, QUICK, Choice, zeros_taken


def train(task="simulators:Choice", settings=None, **options):
    options = {"steps": 300, "out": "run"} | options
    return agilerl.train("DQN", task, settings=FEW | (settings or {}), **QUICK, **options)


@pytest.fixture(scope="module")
def agent():
    return DQN(Choice.observation_space, Choice.action_space, seed=0)


@pytest.mark.parametrize("kind", ["sync", "subprocess"])
def test_a_key_scores_and_the_return_is_shown_beside_it(kind):
    settings = {"environment.config.pay": 3, "environment.vectorization": kind}
    run = train(fitness="is_success", settings=settings | {"environment.num_envs": 2})
    assert (run.score, run.parts) == (1, {"return": 12})
    assert run.measure == "the last info's is_success"
    assert run.history[-1]["training_return"] > 4
    assert all("fitness.return" in row for row in run.history)


def test_a_function_chooses_the_champion_against_the_reward():
    run = train(fitness=zeros_taken, steps=400, population=4)
    assert run.score == 4 - run.parts["return"] == max(row["fitness"] for row in run.history)
    with pytest.raises(UsageError, match="fitness is a Python object"):
        agilerl.resume("run")
    assert agilerl.resume("run", fitness=zeros_taken, progress=False).score == run.score


def test_a_target_is_in_the_fitness():
    run = train(fitness="is_success", target=1, steps=4000, settings={"training.evo_steps": 200})
    assert run.solved
    assert run.steps < 4000


def test_the_command_line_and_eval_use_them(capsys):
    Path("run.yaml").write_text(
        "algorithm: {name: DQN}\ntraining: {score_episodes: 3}\n"
        "environment: {name: 'simulators:Choice', eval_task: {config: {pay: 5}}}"
    )
    arguments = "--steps 300 --seed 0 --engine plain --quiet --json --out run"
    main(f"train run.yaml --fitness simulators:zeros_taken {arguments}".split())
    run = json.loads(capsys.readouterr().out)
    main(["eval", "run", "--json", "--episodes", "3"])
    again = json.loads(capsys.readouterr().out)
    assert (again["mean"], again["parts"]) == (run["score"], run["parts"])
    assert run["parts"]["return"] == 5 * (4 - run["score"])


def test_an_evaluation_task_gives_nothing_to_learn_from():
    run = train(eval_task=lambda: Choice(pay=100), population=2, steps=600)
    assert run.score == 400
    extremes = run.best.learner.normalizer.tensors(False, run.best.device)["extreme_rewards"]
    assert extremes.tolist() == [0, 1]


def test_a_function_gets_the_whole_episode(agent):
    seen = []
    agilerl.evaluate(agent, Choice(2), episodes=2, fitness=lambda e: seen.append(e) or 0)
    for episode in seen:
        assert np.ravel(episode.observations).tolist() == [0, 1, 2, 3, 4]
        assert episode.rewards == [2 * action for action in episode.actions]
        assert episode.infos[:3] == [{}] * 3
        assert episode.info["ones"] * 2 == episode.total
        assert (episode.length, episode.terminated) == (4, True)
    assert len(seen) == 2


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_vector_environment_gives_each_episodes_last_info(agent, mode):
    class Envs(SyncVectorEnv):
        """A subclass is stepped as a whole."""

    envs = Envs([Choice] * 3, autoreset_mode=mode)
    result = agilerl.evaluate(agent, envs, episodes=5, fitness="ones")
    assert result.returns == [result.parts["return"]] * 5


def test_an_episode_that_is_cut_is_judged_where_it_stands(agent):
    result = agilerl.evaluate(agent, Choice, episodes=2, max_steps=3, fitness=lambda e: e.length)
    assert result.returns == [3, 3]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fitness": "is_sucess"}, "Did you mean 'is_success'.*has: is_success, ones"),
        ({"fitness": lambda episode: episode.info["crashed"]}, "no key 'crashed'"),
        ({"fitness": lambda episode: episode.rewards}, "must be one number"),
        ({"fitness": lambda episode: None}, "must be one number"),
        ({"fitness": 3}, "a key of an episode's last info"),
        ({"fitness": "simulators:missing"}, "Cannot import"),
        ({"eval_task": "CartPole-v1"}, "eval_task has observations"),
        ({"eval_task": {"confg": {}}}, "Did you mean 'config'"),
        ({"eval_task": lambda: gymnasium.make("Pendulum-v1")}, "eval_task has observations"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(options, message):
    with pytest.raises(UsageError, match=message):
        train(**options)
    assert not Path("run").exists()


@pytest.mark.parametrize("option", [{"fitness": "ones"}, {"instances": 1}])
def test_a_family_that_cannot_heed_one_refuses_it(option):
    with pytest.raises(UsageError, match="has no meaning for NeuralUCB"):
        agilerl.train("NeuralUCB", "simulators:Choice", **option, **QUICK)


def test_another_fitness_in_a_resume_keeps_the_replay(caplog):
    train(fitness=lambda episode: episode.total)
    agilerl.resume("run", fitness=lambda episode: episode.total + 10, progress=False)
    assert "seems to have changed" in caplog.text
    assert "emptied" not in caplog.text
