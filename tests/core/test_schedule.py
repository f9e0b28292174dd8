"""A run's history as rows, and the replay of its champion's line."""

from pathlib import Path

import pandas as pd
import pytest
import yaml

import agilerl
import language
from agilerl.runs.folder import RunFolder
from agilerl.runs.history import champion_line, flat_rows
from agilerl.training.config import Config, Keywords
from support import SMALL_RUN, Counter, assert_same_runs

EVERYTHING = {f"mutation.probabilities.{name}_mut": 1 for name in ("rl_hp", "arch", "act")}


def row(generation, champion, *family):
    members = [
        {"index": index, "parent": parent, "mut": "lr" if parent not in (None, index) else None}
        | {"fitness": 1.0, "parameters": 9, "parts": {"a": 2.0}}
        | {"hyperparameters": {"lr": 0.1, "steps": 3}, "metrics": {"lr": 0.2, "samples": [{}]}}
        for index, parent in family
    ]
    totals = {"steps": 10 * generation, "evaluation_steps": 0, "updates": 0, "seconds": 1.0}
    champion = dict(zip(("generation", "index"), champion, strict=True))
    return {"generation": generation, **totals, "champion": champion, "members": members}


def test_the_champions_line_ends_where_it_was_crowned():
    rows = [
        row(1, (1, 0), (0, None), (1, None)),
        row(2, (1, 0), (1, 1), (2, 1)),
        row(3, (3, 3), (2, 2), (3, 2)),
        row(4, (3, 3), (3, 3), (4, 3)),
    ]
    assert champion_line(rows[:2]) == {1: 0} and champion_line(rows) == {1: 1, 2: 2, 3: 3}
    assert flat_rows(rows)[3] == {
        "evaluated": True,
        "generation": 2,
        "steps": 20,
        "evaluation_steps": 0,
        "updates": 0,
        "seconds": 1.0,
        "member": 2,
        "parent": 1,
        "mutation": "lr",
        "champion_line": True,
        "fitness": 1.0,
        "parameters": 9,
        "fitness.a": 2.0,
        "lr": 0.1,
        "hyperparameters.steps": 3,
        "metrics.lr": 0.2,
    }


class Newest:
    """Makes every member a mutated copy but one, so that lines are long."""

    def parents(self, members, rng):
        return [len(members) - 1] * len(members)


def line_of(run):
    line = champion_line(run.journal)
    members = ((row["generation"], m) for row in run.journal for m in row["members"])
    return [
        (member["hyperparameters"], member["architecture"])
        for generation, member in members
        if line.get(generation) == member["index"]
    ]


def families():
    small = SMALL_RUN | {"training.evo_steps": 8, "training.eval_steps": 4}
    rows = {f"training.{key}": 4 for key in ("evo_steps", "eval_episodes", "score_episodes")}
    yield pytest.param("DQN", lambda: {"task": Counter}, small | {"learn_step": 4}, id="DQN")
    yield pytest.param("PPO", lambda: {"task": Counter}, small | {"update_epochs": 2}, id="PPO")
    for name, task, settings in [
        ("TD3", lambda: {"task": "Pendulum-v1"}, small),
        ("IPPO", lambda: {"task": "mpe2.simple_speaker_listener_v4"}, small),
        ("MADDPG", lambda: {"task": "mpe2.simple_spread_v4"}, small),
        (
            "NeuralUCB",
            lambda: {"task": pd.DataFrame({"x": [1.5, 2.5] * 20, "y": [0, 1] * 20}), "label": "y"},
            {"training.evo_steps": 8},
        ),
        (
            "GRPO",
            lambda: {"task": language.Digits, "model": language.saved_model()},
            rows | {"max_output_tokens": 2, "group_size": 2},
        ),
    ]:
        yield pytest.param(name, task, settings, id=name, marks=pytest.mark.slow)


@pytest.mark.parametrize(("name", "task", "settings"), list(families()))
def test_one_agent_replays_the_champions_line(name, task, settings):
    each = settings["training.evo_steps"]
    settings = settings | EVERYTHING
    options = {"population": 2, "seed": 0, "selection": Newest(), "settings": settings}
    run = agilerl.train(name, **task(), **options, steps=16 * each, out="run", progress=False)
    line = line_of(run)
    again = agilerl.train("run/schedule.yaml", **task(), out="again", progress=False)
    assert again.steps == each * len(line) and len(again.history) == len(line)
    assert [
        (m["hyperparameters"], m["architecture"]) for r in again.journal for m in r["members"]
    ] == line
    if task()["task"] is Counter:  # every score is the same, so the newest champion is the last
        assert len(line) == 8 and line[0][1] != line[-1][1] and line[0][0] != line[-1][0]
        assert again.best.actor.init_dict == run.best.actor.init_dict
        assert Path("again/schedule.yaml").read_text() == Path("run/schedule.yaml").read_text()
        envs = yaml.safe_load(Path("again/config.yaml").read_text())["environment"]["num_envs"]
        assert envs == {"DQN": 4, "PPO": 2}[name]
        frame = pd.DataFrame(run.history)
        assert len(frame) == 16 and frame.lr.dtype == float
        assert list(frame[frame.champion_line].lr) == [values["lr"] for values, _ in line]


BY_HAND = """
algorithm: {name: DQN, lr: 1e-2}
environment: {name: CartPole-v1, num_envs: 2}
training: {pop_size: 1, steps: 40, evo_steps: 10, seed: 0, score_episodes: 2}
network: {head_config: {hidden_size: [16]}}
schedule:
- {generation: 2, hyperparameters: {LR: 1e-3, gamma: 0.5}}
- generation: 4
  architecture: [{method: actor.head.add_node, arguments: {numb_new_nodes: 8, seed: 0}}]
"""


def test_a_schedule_written_by_hand_resumes_and_yields_to_a_setting(caplog):
    Path("s.yaml").write_text(BY_HAND)
    frame = pd.DataFrame(agilerl.train("s.yaml", out="whole").history)
    assert list(frame.lr) == [1e-2, 1e-3, 1e-3, 1e-3]
    assert list(frame.mutation.fillna("")) == ["", "lr+gamma", "", "head.add_node"]
    assert frame.parameters[3] > frame.parameters[2] == frame.parameters[0]
    agilerl.train("s.yaml", steps=20, out="parts")
    assert "last change, in generation 4" in caplog.text
    agilerl.resume("parts", steps=40)
    assert_same_runs("whole", "parts")
    frame = pd.DataFrame(agilerl.train("s.yaml", hyperparameters={"lr": 0.5}).history)
    assert set(frame.lr) == {0.5} and frame.gamma[1] == 0.5


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("pop_size: 1", "pop_size: 2", "for one agent"),
        ("generation: 4", "generation: 2", "twice"),
        ("gamma: 0.5", "gamma: 5", "generation 2: gamma must be at most 1"),
        ("gamma: 0.5", "gama: 0.5", "Did you mean 'gamma'"),
        ("head.add_node", "head.zero_grad", "generation 4: Unknown mutation"),
        ("numb_new_nodes", "nodes", "generation 4: .*nodes"),
        ("generation: 4", "steps: 4", "Unknown key 'steps'"),
    ],
)
def test_a_bad_schedule_is_refused_before_training(old, new, cause):
    Path("s.yaml").write_text(BY_HAND.replace(old, new))
    with pytest.raises(ValueError, match=cause):
        agilerl.train("s.yaml")
    assert not Path("runs").exists()


def test_an_extended_run_is_replayed_whole_in_the_same_environment():
    config, seen = {"bonus": {1: 10}, "limit": float("inf")}, []

    def task(**given):
        seen.append(given)
        return Counter()

    settings = SMALL_RUN | {"training.evo_steps": 10, "training.learning_delay": 20}
    options = {"task": task, "selection": Newest(), "progress": False}
    settings |= {"environment.config": config}
    agilerl.train("DQN", **options, population=2, steps=22, seed=0, settings=settings, out="run")
    for steps in (44, 66):
        run = agilerl.resume("run", **options, steps=steps)
    again = agilerl.train("run/schedule.yaml", task, out="again", progress=False)
    assert (run.generations, again.generations, again.steps) == (6, 4, 33)
    assert line_of(again)[-1] == line_of(run)[-1] and all(own == config for own in seen)
    assert RunFolder("again").read_manifest().training.learning_delay == 10


def test_a_setting_displaces_a_range_and_a_schedule_under_any_of_its_names():
    manifest = {
        "algorithm": {"name": "LLMPPO", "lr_actor": 0.5},
        "environment": {"name": "rows.jsonl"},
        "training": {"pop_size": 1},
        "mutation": {"rl_hp_selection": {"lr_actor": [0.1, 1]}},
        "schedule": [{"generation": 2, "hyperparameters": {"lr_actor": 0.2}}],
    }
    Path("s.yaml").write_text(yaml.safe_dump(manifest))
    found = Config.parse("s.yaml", Keywords(hyperparameters={"lr": 0.3})).manifest
    assert found.algorithm["lr_actor"] == 0.3 and "lr" not in found.algorithm
    assert found.mutation.rl_hp_selection == found.schedule[0].hyperparameters == {}
