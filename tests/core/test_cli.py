import json
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml

import agilerl
from agilerl.cli import main
from support import SMALL_RUN, Counter

QUICK = [
    "--seed=0",
    "--set=learn_step=25",
    "--steps",
    "200",
    "--population",
    "2",
    *(f"--set={k}={v}" for k, v in SMALL_RUN.items()),
]
MANIFEST = """
algorithm:
  name: DQN
  lr: 1e-3
  batch_size: 16
  learn_step: 10
environment:
  name: CartPole-v1
  num_envs: 2
  config: {sutton_barto_reward: true}
  wrappers:
    - gymnasium.wrappers.TimeLimit: {max_episode_steps: 5}
training: {max_steps: 1e2, evo_steps: 50, pop_size: 3, eval_loop: 1, eps_end: 0.2, seed: 1}
network:
  latent_dim: 8
  head_config: {hidden_size: [8]}
mutation:
  probabilities: {no_mut: 0.1, rl_hp_mut: 0.9}
  rl_hp_selection:
    lr: {min: 1e-4, max: 1e-2}
replay_buffer: {max_size: 1e3}
tournament_selection: {tournament_size: 2, elitism: true}
"""


@pytest.fixture
def cli(capsys):
    def call(*arguments):
        try:
            main(list(arguments))
            code = 0
        except SystemExit as stop:
            code = stop.code
        return code, *capsys.readouterr()

    return call


def config(folder):
    return yaml.safe_load(Path(folder, "config.yaml").read_text())


def test_train_resume_eval(cli):
    code, out, err = cli("train", "d-q n", "CartPole-v1", *QUICK, "--json")
    result = json.loads(out)
    expected = "score steps evaluation_steps updates generations seconds solved out"
    assert code == 0 and set(expected.split()) <= set(result)
    assert "generation 5" in err
    assert json.loads(cli("resume", result["out"], "--steps", "4e2", "--json")[1])["steps"] == 400
    scores = json.loads(cli("eval", result["out"], "--episodes", "4", "--seed", "2", "--json")[1])
    direct = agilerl.evaluate(agilerl.load(result["out"]), "CartPole-v1", episodes=4, seed=2)
    assert scores == {
        "mean": direct.mean,
        "std": direct.std,
        "returns": direct.returns,
        "parts": {},
    }
    assert cli("train", "DQN", "CartPole-v1", *QUICK, "--quiet")[2] == ""


def test_a_manifest(cli):
    Path("run.yaml").write_text(MANIFEST)
    run = agilerl.train("run.yaml", out="run", progress=False)
    assert (run.steps, run.generations, run.score, run.best.actor.latent_dim) == (300, 2, 0, 8)
    members = [member["hyperparameters"] for member in run.journal[0]["members"]]
    assert members[0]["lr"] == 1e-3 and len({values["lr"] for values in members}) == 3
    assert {(v["batch_size"], v["eps_end"], v["gamma"]) for v in members} == {(16, 0.2, 0.99)}
    assert json.loads(cli("eval", "run", "--json")[1])["mean"] == 0  # with the config and wrapper

    cli(
        "train",
        "run.yaml",
        "--out",
        "other",
        "--steps",
        "90",
        "--set",
        "LR=3e-4",
        "--set",
        "eps_end=0",
    )
    other = config("other")
    assert (other["algorithm"]["lr"], other["algorithm"]["eps_end"]) == (3e-4, 0)
    assert (other["training"]["steps"], other["mutation"]["rl_hp_selection"]) == (90, {})


@pytest.mark.parametrize(
    "saved",
    [
        MANIFEST.replace("\n", "\r\n").encode("utf-8-sig"),
        MANIFEST.encode("utf-16"),
        MANIFEST.replace("batch_size", "BATCH_SIZE").replace("num_envs", "num-envs").encode(),
        MANIFEST.replace("training", "Training").replace("DQN", "dqn").encode(),
        f"---\n# My run\n\n{MANIFEST}\nreporters:\n\n".encode(),
    ],
    ids=["windows", "utf-16", "key spellings", "letter case", "comments and an empty section"],
)
def test_a_manifest_as_people_save_it(saved, cli):
    Path("clean.yaml").write_text(MANIFEST)
    Path("saved.YML").write_bytes(saved)
    cli("train", "clean.yaml", "--out", "a", "--steps", "3")
    cli("train", "saved.YML", "--out", "b", "--steps", "3")
    assert config("a") == config("b")


def test_an_entrypoint_in_the_working_folder(cli, monkeypatch):
    monkeypatch.syspath_prepend("unused")  # so that sys.path is put back afterwards
    Path("my_tasks.py").write_text("from support import Counter\nprint('chatter')")
    environment = {"name": "mine", "entrypoint": "my_tasks:Counter", "config": {"length": 4}}
    Path("run.json").write_text(
        json.dumps({"algorithm": {"name": "DQN"}, "environment": environment})
    )
    assert json.loads(cli("train", "run.json", *QUICK, "--json")[1])["score"] == 4
    other = cli("train", "run.json", "CartPole-v1", *QUICK, "--set=environment.config={}", "--json")
    assert json.loads(other[1])["score"] > 4


def test_network_settings_from_python_are_stored_as_plain_data():
    network = {"latent_dim": np.int64(8), "encoder_config": {"output_activation": None}}
    run = agilerl.train(
        "DQN", "CartPole-v1", steps=8, population=1, network=network, settings=SMALL_RUN
    )
    assert (run.best.actor.latent_dim, run.best.actor.encoder.output_activation) == (8, "Identity")


def assert_refused(result, cause):
    code, out, err = result
    assert (code, out) == (2, "")
    assert cause in err and len(err.splitlines()) == 1
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("train DQM CartPole-v1", "Did you mean 'DQN'? Available: BC, BC_LM, CISPO, CQN"),
        ("train neuralucb x --label y", "no such file"),
        ("train ILQL x", "ILQL needs a model"),
        ("train DQN", "needs a task"),
        ("train DQN CartPol-v1", "Did you mean: `CartPole`"),
        ("train DQN CartPole-v9", "v9"),
        ("train DQN nowhere:Task-v0", "nowhere"),
        ("train DQN Pendulum-v1", "needs a Discrete action space"),
        ("train TD3 Blackjack-v1", "needs a Box action space"),
        ("train DQN CartPole-v1 --steps 0", "training.steps must be at least 1"),
        ("train DQN CartPole-v1 --steps many", "must be a number"),
        ("train DQN CartPole-v1 --population 1e9", "at most 4,096"),
        ("train DQN CartPole-v1 --target nan", "finite"),
        ("train DQN CartPole-v1 --seed -1", "at least 0"),
        ("train DQN CartPole-v1 --device cuda:99", "no such GPU"),
        ("train DQN CartPole-v1 --engine fast", "Unknown engine"),
        ("train DQN CartPole-v1 --selection best", "Unknown selection"),
        ("train DQN CartPole-v1 --set lr", "KEY=VALUE"),
        ("train DQN CartPole-v1 --set lr=-1", "lr must be above 0"),
        ("train DQN CartPole-v1 --set lr=[1,0.1]", "above its max"),
        ("train DQN CartPole-v1 --set gama=0.9", "Did you mean 'gamma'"),
        ("train DQN CartPole-v1 --set training.evo_step=9", "Did you mean 'evo_steps'"),
        ("train DQN CartPole-v1 --set network.head_config.hidden=[3]", "'hidden_size'"),
        ("train DQN CartPole-v1 --set environment.config.gravity=3", "gravity"),
        ("train DQN CartPole-v1 --set mutation.probabilities.arc_mut=1", "'arch_mut'"),
        ("train DQN CartPole-v1 --set reporters.wandbb={}", "Unknown reporter"),
        ("train DQN CartPole-v1 --set mutation.rl_hp_selection.lr=0.1", "Expected a range"),
        ("train DQN FrozenLake-v1 --set environment.config.map_name=5x5", "5x5"),
        ("train absent.yaml", "Cannot read absent.yaml"),
        ("resume .", "not a run folder"),
        ("eval .", "no saved agent"),
        ("algorithms PPPO", "Unknown algorithm"),
    ],
)
def test_a_mistake_gets_one_message_and_leaves_nothing_behind(arguments, cause, cli):
    assert_refused(cli(*arguments.split()), cause)


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(25))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "must hold the sections"),
        ("algorithm: {name: DQN}", "environment.name is required"),
        ("algorithm: {lr: 1}\nenvironment: {name: x}", "algorithm.name is required"),
        (MANIFEST + "traning: {}", "Did you mean 'training'"),
        (MANIFEST + "network: {}", "line 23: 'network' is given twice"),
        (MANIFEST + "format: 3", "newer agilerl"),
        (MANIFEST.replace("seed: 1", "steps: 5"), "steps or max_steps"),
        (MANIFEST.replace("lr: 1e-3", "lr: 0,001"), "lr must be a number, not '0,001'"),
        (MANIFEST.replace("  lr: 1e-3", "\tlr: 1e-3"), "line 4"),
        (MANIFEST.replace("{max_size: 1e3}", "7"), "replay_buffer: Expected a mapping"),
        ("a: !!python/object/apply:print [1]", "not valid YAML"),
        ("[" * 5000, "levels deep"),
        ("a: &a [*a]", "aliases"),
        (BOMB, "aliases"),
        ("#" * 1_000_001, "larger than"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_bad_manifest(text, cause, cli):
    Path("run.yaml").write_text(text)
    assert_refused(cli("train", "run.yaml"), cause)


def test_listings(cli):
    assert cli("algorithms")[1].split()[:2] == ["DQN", "agilerl-core"]
    assert "Adam's step size" in cli("algorithms", "dqn")[1]
    offered = json.loads(cli("plugins", "--json")[1])["plugins"][0]["offers"]["algorithm"]
    assert " ".join(offered) == "DQN RainbowDQN CQN DDPG TD3 SAC PPO BC TD3BC IQL ContinuousCQL"
    assert agilerl.__version__ in cli("--version")[1]


@pytest.mark.parametrize("named", ["in a manifest", "as the task", "only later"])
def test_a_class_of_ones_own_is_found_again_from_another_folder(named, cli, monkeypatch):
    Path("own").mkdir()
    Path("own/boat.py").write_text("from support import Counter as Boat")
    Path("own/a.yaml").write_text("algorithm: {name: DQN}\nenvironment: {name: 'boat:Boat'}")
    home, path, task = Path.cwd(), list(sys.path), []
    monkeypatch.setattr(sys, "path", list(path))
    if named == "in a manifest":
        cli("train", "own/a.yaml", *QUICK, "--out", "run")
    elif named == "as the task":
        monkeypatch.chdir("own")
        cli("train", "DQN", "boat:Boat", *QUICK, "--out", "../run")
    else:
        options = {"steps": 200, "population": 2, "settings": SMALL_RUN, "progress": False}
        agilerl.train("DQN", Counter, out="run", hyperparameters={"learn_step": 25}, **options)
        assert_refused(cli("resume", "run"), "module:Class")
        task = ["--task", "support:Counter"]
    sys.path[:] = path
    sys.modules.pop("boat", None)
    monkeypatch.chdir(home.parent)
    assert "after 240 steps" in cli("resume", str(home / "run"), "--steps", "240", *task)[1]
    assert "Mean 2.000" in cli("eval", str(home / "run"))[1]
    sys.modules.pop("boat", None)


def test_a_hyperparameter_given_as_a_keyword_is_shown_its_place():
    with pytest.raises(ValueError, match=r"Give lr as hyperparameters={'lr': 0.1}"):
        agilerl.train("DQN", "CartPole-v1", lr=0.1)
