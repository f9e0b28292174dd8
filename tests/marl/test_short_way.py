"""`agilerl.train` and the command line, on teams."""

import functools
import json
from pathlib import Path

import pytest

import agilerl
from agilerl.cli import main
from agilerl.runs.folder import RunFolder
from support import assert_same
from teams import HEAD, SMALL_RUN, Ruled, Scripted, Team

QUICK = ["--seed=0", "--steps=12", "--population=1", "--out=run", "--json", "--set=batch_size=8"]
QUICK += ["--set=training.evo_steps=12"]
QUICK += [f"--set={key}={value}" for key, value in SMALL_RUN.items()]
MANIFEST = """
algorithm: {name: MAPPO, update_epochs: 1}
environment: {name: "teams:Team", config: {length: 2, aggregate: sum}}
network:
  head_config: {hidden_size: [8]}
  scout:
    head_config: {hidden_size: [9]}
"""


@pytest.fixture
def cli(capsys):
    def call(*arguments):
        try:
            main(list(arguments))
        except SystemExit as stop:
            if stop.code:
                return stop.code, capsys.readouterr().err
        out = capsys.readouterr().out
        return json.loads(out) if "--json" in arguments else out

    return call


def test_matd3_trains_on_mpe_with_continuous_actions(cli):
    config = ["continuous_actions=true", "max_cycles=3"]
    options = [f"--set=environment.config.{each}" for each in config]
    result = cli("train", "MATD3", "mpe2.simple_speaker_listener_v4", *options, *QUICK)
    assert result["updates"]
    assert result["parts"] == pytest.approx(
        dict.fromkeys(["speaker_0", "listener_0"], result["score"])
    )
    assert agilerl.load("run").action_spaces["listener_0"].shape == (5,)


@pytest.mark.parametrize(("options", "score"), [([], 6), (["--aggregate", "sum"], 18)])
def test_each_agents_return_is_reported_beside_the_score(cli, options, score):
    parts = {"scout_0": 3, "base_0": 6, "scout_1": 9}
    result = cli("train", "IPPO", "teams:Team", "--set=update_epochs=1", *options, *QUICK)
    assert (result["score"], result["parts"]) == (score, parts)
    assert ("sum" if options else "mean") in result["measure"]
    events = {event["event"]: event for event in RunFolder("run").journal.events()}
    assert events["result"]["parts"] == events["generation"]["members"][0]["parts"] == parts
    evaluated = cli("eval", "run", "--episodes=2", "--json")
    assert (evaluated["mean"], evaluated["parts"]) == (score, parts)
    assert "base_0" in cli("eval", "run", "--episodes=2")
    assert cli("resume", "run", "--steps=24", "--json")["score"] == score
    for task in (Team, Team(), "teams:Team"):
        assert agilerl.evaluate(agilerl.load("run"), task, episodes=2).parts == parts


def test_a_manifest_configures_each_group_and_its_resolved_form_reruns(cli):
    Path("team.yaml").write_text(MANIFEST)
    assert cli("train", "team.yaml", *QUICK)["score"] == 12
    cli("train", "run/config.yaml", "--out=again")
    first, second = agilerl.load("run"), agilerl.load("again")
    assert [actor.head.hidden_size for actor in first.actors.values()] == [[9], [8], [9]]
    assert_same(first.state_dict(), second.state_dict())


@pytest.mark.parametrize(
    ("name", "task", "hyperparameters"),
    [
        ("MATD3", functools.partial(Scripted, a="x.T", b=" xxxxU"), {"learn_step": 4}),
        ("IPPO", functools.partial(Scripted, a="xxxxU"), {"recurrent": True, "update_epochs": 1}),
    ],
)
def test_a_run_resumes_exactly_in_the_middle_of_episodes(name, task, hyperparameters):
    options = {"settings": SMALL_RUN | {"training.evo_steps": 6}, "network": HEAD, "seed": 0}
    options |= {"hyperparameters": hyperparameters | {"batch_size": 4}, "progress": False}
    for out, steps in (("straight", 12), ("stopped", 6)):
        agilerl.train(name, task, steps=steps, population=1, out=out, **options)
    agilerl.resume("stopped", steps=12, task=task, progress=False)
    assert_same(*(RunFolder(out).read_checkpoint() for out in ("straight", "stopped")))


def test_workers_train_as_this_process_does():
    states = []
    for where in ("sync", "subprocess"):
        settings = SMALL_RUN | {"environment.vectorization": where, "environment.num_envs": 1}
        options = {"network": HEAD, "hyperparameters": {"batch_size": 4}, "progress": False}
        run = agilerl.train(
            "MADDPG", Ruled, steps=8, population=1, seed=0, settings=settings, **options
        )
        states.append(run.best.state_dict())
    assert_same(*states)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("MADDPG CartPole-v1", "made a CartPoleEnv, not a PettingZoo"),
        ("IPPO mpe2.simple_spred_v4", "simple_spred_v4"),
        ("IPPO json", "has no `parallel_env`"),
        ("IPPO support:Counter", "made a Counter, not a PettingZoo"),
        ("IPPO teams:Team --set environment.config.lenght=1", "lenght"),
        ("IPPO teams:Team --aggregate max", "max"),
        ("IPPO teams:Team --set network.scuot.latent_dim=8", "scuot"),
        ("IPPO teams:Team --dataset steps.npz", "dataset"),
        ("MADDPG teams:Team --dataset steps.npz", "dataset"),
        ("DQN CartPole-v1 --aggregate sum", "aggregate"),
    ],
)
def test_a_mistake_exits_with_2_and_its_cause(cli, arguments, message):
    code, error = cli("train", *arguments.split(), *QUICK)
    assert code == 2
    assert message in error
    assert not Path("run").exists()
