"""`agilerl validate` and `agilerl schema`."""

import json
from pathlib import Path

import jsonschema
import pytest
import yaml

import agilerl
from agilerl.cli import main
from agilerl.cli.schema import manifest_schema
from agilerl.training.validation import problems_of
from support import ROOT

FAULTY = """\
Algorithm:
  name: DQN
  learning_rate: 1e-3
  gamma: 2
  tau: 0.5
environment:
  name: CartPole-v1
  num_envs: 0
training:
  estimated_steps: 500  # right, though only with the next
  seconds: 60
  eval_episodes: 2
  eval_loop: 3
  eval_steps:
mutation:
  rl_hp_selection:
    lr: {min: 1e-4, max: 1e-2}
    n_step: {min: 1}
network:
  latent_dim: 16
  head_config:
    hidden_size: [8]
    activation: Relax
  widht: 3
replay: {max_size: 10}
"""


def problems(text, name="run.yaml"):
    Path(name).write_text(text)
    return problems_of(name)


def test_every_problem_is_listed_with_its_line():
    found = {problem.line: problem.message for problem in problems(FAULTY)}
    words = {3: "'lr'", 4: "gamma", 8: "num_envs", 13: "not both", 18: "min and max"}
    words |= {23: "Relax", 24: "widht", 25: "replay_buffer"}
    assert found.keys() == words.keys()
    assert all(word in found[line] for line, word in words.items())
    assert [path.name for path in Path().iterdir()] == ["run.yaml"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "algorithm: {name: DQM, x: 1}\ntraining: {steps: -1}",
            ["DQM", "environment.name", "steps"],
        ),
        ("algorithm:\nenvironment: {name: CartPole-v1}", ["algorithm"]),
        ("algorithm: DQN\nenvironment: {name: CartPole-v1}", ["algorithm"]),
        ("algorithm: {name: DQN}\nenvironment: {name: CartPol-v1}", ["CartPol"]),
        ("algorithm: {name: SAC}\nenvironment: {name: CartPole-v1}", ["Box"]),
    ],
)
def test_a_missing_or_unknown_name_hides_no_other_problem(text, expected):
    found = problems(text)
    assert len(found) == len(expected)
    assert all(any(word in problem.message for problem in found) for word in expected)


def test_the_command_prints_places_and_exits_with_2(capsys):
    main(["validate", str(ROOT / "examples" / "lunar_lander.yaml")])
    assert capsys.readouterr().out.endswith("is valid.\n")
    given = {"algorithm": {"name": "PPO", "lr": -1}, "environment": {"name": "CartPole-v1"}}
    Path("run.json").write_text(json.dumps(given, indent="\t"))
    with pytest.raises(SystemExit, match="2"):
        main(["validate", "run.json"])
    assert capsys.readouterr().out.startswith("run.json:4: lr must be above 0")


@pytest.fixture(scope="module")
def schema():
    data = json.loads(json.dumps(manifest_schema(), allow_nan=False))
    jsonschema.Draft202012Validator.check_schema(data)
    return jsonschema.Draft202012Validator(data)


def test_the_schema_takes_what_runs_write_and_what_users_do(schema):
    settings = {"training.score_episodes": 1}
    agilerl.train("SAC", "Pendulum-v1", steps=8, out="run", progress=False, settings=settings)
    stored = ROOT.glob("tests/*/stored/*/*/config.yaml")
    for path in (Path("run/config.yaml"), *stored):
        schema.validate(yaml.safe_load(path.read_text()))
    schema.validate({"algorithm": {"name": "QMIX", "temperature": [0.1, 1], "lr": None}})


@pytest.mark.parametrize(
    "wrong",
    [
        {"algorithm": {"name": "DQM"}},
        {"algorithm": {"name": "DQN", "temperature": 1}},
        {"algorithm": {"name": "DQN", "gamma": 2}},
        {"algorithm": {"name": "PPO", "recurrent": [True, False]}},
        {"algorithm": {"name": "DQN"}, "training": {"step": 1}},
        {"algorithm": {"name": "DQN"}, "training": {"selection": "best"}},
        {"algorithm": {"name": "DQN"}, "mutation": {"rl_hp_selection": {"clip_coef": [0, 1]}}},
    ],
)
def test_the_schema_refuses_what_a_run_would(schema, wrong):
    assert not schema.is_valid(wrong)
