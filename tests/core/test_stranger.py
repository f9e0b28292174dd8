"""tests/plugins/stranger has one of everything, and gets all that the core's own parts get."""

import ast
import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces

import agilerl
from agilerl import testing
from agilerl.cli import main
from agilerl.plugins.registry import registry
from agilerl.runs.folder import RunFolder
from support import BOX, FOUR, ROOT, Counter, assert_same_runs, installed, quick

SETTINGS = {"training.evo_steps": 150, "training.score_episodes": 8, "environment.num_envs": 6}
EVERYTHING = {
    "network": {"encoder_cls": "Gated"},
    "selection": "seniority",
    "settings": SETTINGS | {"mutation.probabilities.widen": 1},
    "population": 3,
    "engine": "compiled",
    "steps": 1800,
    "seed": 0,
    "progress": False,
}


@pytest.fixture(scope="module", autouse=True)
def _plugin(tmp_path_factory):
    with installed(tmp_path_factory.mktemp("site"), "stranger"):
        yield


class Stop(BaseException):
    pass


def stop(row):
    if row["generation"] == 3:
        raise Stop


def test_it_imports_only_what_the_manual_shows():
    public = set(re.findall(r"(?m)^[\w.]+", (ROOT / "tests/public_api.txt").read_text()))
    files = list((ROOT / "tests/plugins/stranger").glob("*.py"))
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text()))]
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom)]
    used = {f"{node.module}.{alias.name}" for node in imports for alias in node.names}
    assert {name for name in used if name.startswith("agilerl")} - public == set()
    assert len(used) > 10


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_all_of_it_compiles_learns_resumes_and_is_reported(workers, caplog, capsys):
    run = agilerl.train("Sarsa", "corridor/6", **EVERYTHING, workers=workers, out="whole")
    with pytest.raises(Stop):
        agilerl.train(
            "Sarsa", "corridor/6", **EVERYTHING, workers=workers, out="parts", callback=stop
        )
    main(["resume", "parts", "--quiet"])  # so it needs no Python object
    assert_same_runs("whole", "parts")

    state = RunFolder("whole").read_checkpoint()
    engine = state["population"]["engine"]
    assert engine["path"] == "compiled" and (workers or engine["outlines"])
    assert not [record for record in caplog.records if record.levelname == "WARNING"]
    assert run.score == 1 and state["evolution"]["attributes"].keys() == {"leads"}
    assert type(agilerl.load("whole").actor.encoder).__module__ == "stranger.block"
    assert [row["members"][-1]["mutation"]["kind"] for row in run.journal[1:]] == ["widen"] * 3
    page = Path("whole/report.html").read_text()
    assert all(word in page for word in ("Sarsa", "corridor/6", "widen", "random_steps"))
    capsys.readouterr()
    main(["eval", "whole", "--episodes=4", "--json"])
    assert json.loads(capsys.readouterr().out)["mean"] == 1


def seen_by_the_loss(monkeypatch, task, **hyperparameters):
    """The batch of one rollout of five steps, in order, from an actor that gives 4 and 8."""
    kind, batches, actor = registry().load("algorithm", "Sarsa"), [], torch.nn.Linear(1, 2)
    actor.weight.data[:], actor.bias.data = 0, torch.tensor([4.0, 8.0])
    targets, (phase,) = kind.targets, kind.phases

    def numbered(agent, rollout, hp):
        return targets(agent, rollout, hp) | {"time": np.arange(5)[:, None]}

    def loss(networks, batch, hp):
        batches.append(batch)
        return phase.loss(networks, batch, hp)

    monkeypatch.setattr(kind, "targets", numbered)
    monkeypatch.setattr(kind, "phases", (type(phase)("loss", ("actor",), loss),))
    values = {"gamma": 0.5, "batch_size": 5, **hyperparameters}
    settings = {"training.evo_steps": 5, "environment.num_envs": 1}
    quick("Sarsa", task, 5, settings, actor_network=actor, hyperparameters=values)
    return {k: v[batches[0].time.argsort()].tolist() for k, v in vars(batches[0]).items()}


@pytest.mark.parametrize(
    ("truncate", "expected"),
    [(False, [1.75, 1.5, 1, 3, 4]), (True, [2.5, 3, 4, 3, 4])],
)
def test_its_own_returns_reach_the_loss(truncate, expected, monkeypatch):
    """An episode has three steps, each worth 1. A state is worth 6, the mean of 4 and 8."""
    batch = seen_by_the_loss(monkeypatch, lambda: Counter(3, truncate))
    assert batch["target"] == expected and batch["obs"] == [[0], [1], [2], [0], [1]]
    assert batch["output"] == [[4, 8]] * 5 and batch["mask"] == [[True, True]] * 5


class Rich(Counter):
    action_space = spaces.Discrete(2, start=7)

    def step(self, action):
        assert action in (7, 8)
        return super().step(action)[0], 5000.0, True, False, {}


@pytest.mark.parametrize(("rescale", "target"), [(True, 1), (False, 5000)])
def test_rewards_are_rescaled_and_actions_count_from_zero(rescale, target, monkeypatch):
    batch = seen_by_the_loss(monkeypatch, Rich, rescale=rescale)
    assert batch["target"] == pytest.approx([target] * 5) and set(batch["action"]) == {0, 1}


def test_exploration_gets_each_members_steps_and_a_memory_that_ends_with_the_episode(monkeypatch):
    kind, seen = registry().load("algorithm", "Sarsa"), []

    def explore(agent, output, mask, hp, memory, rng):
        memory["time"] = memory.get("time", 0) + np.ones(2)
        seen.append([*hp.steps, *hp.age, *memory["time"]])
        return agent.choose(output, mask)

    monkeypatch.setattr(kind, "explore", explore)
    settings = {"training.evo_steps": 2, "environment.num_envs": 2}
    quick("Sarsa", lambda: Counter(3), 8, settings, population=2, selection="none")
    assert seen == [[n, n, n / 2, n / 2, n % 3 + 1, n % 3 + 1] for n in range(4)]


def test_nested_actions_are_kept_side_by_side():
    agent = registry().load("algorithm", "Sarsa")(BOX, FOUR)
    agent.action_space = spaces.Tuple([spaces.Discrete(3, start=5), spaces.Box(0, 1, (2,))])
    actions = agilerl.plugin_api.empty_actions(agent.action_space, 1)
    actions[0] = 6, (0.25, 0.5)
    fields = agent.step_fields(np.zeros((1, 5)), np.ones((1, 3), bool), actions)
    assert fields["action"].tolist() == [[1, 0.25, 0.5]]


def test_the_default_network_lies_beneath_the_users():
    def actor(**options):
        return registry().load("algorithm", "Sarsa")(BOX, FOUR, **options).actor

    wider = actor(net_config={"encoder_config": {"hidden_size": [7]}})
    assert wider.encoder.init_dict["hidden_size"] == [7]
    assert actor().encoder.init_dict["output_layernorm"]
    assert wider.encoder.init_dict["output_layernorm"]
    assert actor(net_config={"simba": True}).head.init_dict["activation"] == "Tanh"
    assert type(actor(actor_network=torch.nn.Linear(5, 4))) is torch.nn.Linear


def test_a_vec_env_class_is_a_task_for_the_cores_algorithms_with_their_recipes():
    settings = {"environment.config.cells": 2, "training.recipe": True}
    run = quick("DQN", "stranger.corridor:Corridor", 40, settings)
    assert run.score == 1 and run.evaluation_steps < 100  # the one legal step arrives
    assert quick("PPO", "corridor/2", 40, {"training.recipe": True}).best.standardise


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"environment.vectorization": "subprocess"}, "A VecEnv steps itself"),
        ({"environment.wrappers": ["gymnasium.wrappers:ClipAction"]}, "A VecEnv steps itself"),
        ({"environment.timeout": 3}, "A VecEnv steps itself"),
        ({"environment.config.cell": 3}, "Corridor must take .* argument 'cell'"),
    ],
)
def test_settings_that_a_vec_env_cannot_heed_are_refused(settings, cause):
    with pytest.raises(ValueError, match=cause):
        quick("DQN", "stranger.corridor:Corridor", settings=settings)


@pytest.mark.parametrize("check", [testing.check_learns, testing.check_seeds])
def test_its_algorithm_learns_from_its_seed(check):
    check("Sarsa")


@pytest.mark.slow
def test_each_part_keeps_its_contract():
    gated = {"network": {"encoder_cls": "Gated"}}
    testing.check_block("Gated", "Sarsa")
    testing.check_algorithm("Sarsa", **gated)
    testing.check_mutation("widen", **gated)
    testing.check_strategy("seniority")
    testing.check_environment("corridor/6")
