"""Faults on one machine end in a message that names them, and a run that resumes."""

import contextlib
import itertools
import shutil
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import yaml

import agilerl
from agilerl import storage
from agilerl.cli import main
from agilerl.runs.folder import RunFolder
from support import SMALL_RUN, Counter, assert_same_runs, dqn, python

FEW_EPOCHS = {"PPO": {"update_epochs": 1}}


def command(algorithm, out, steps=800):
    manifest = {
        "algorithm": {"name": algorithm, "learn_step": 50} | FEW_EPOCHS.get(algorithm, {}),
        "environment": {"name": "mine", "entrypoint": "faulty:Pole", "config": {"after": 130}},
        "training": {"pop_size": 2, "seed": 0, "evo_steps": 100, "eval_steps": 5},
    }
    manifest["environment"]["max_fault_rate"] = 0
    Path("run.yaml").write_text(yaml.safe_dump(manifest))
    settings = [f"--set={key}={value}" for key, value in SMALL_RUN.items()]
    return ["train", "run.yaml", f"--steps={steps}", f"--out={out}", "--quiet", *settings]


def failure(arguments, capsys):
    with pytest.raises(SystemExit) as stop:
        main(arguments)
    assert stop.value.code == 1
    message = capsys.readouterr().err
    assert "go on with: agilerl resume run" in message and "Traceback" not in message
    return message


@pytest.mark.parametrize("algorithm", ["DQN", "PPO"])
@pytest.mark.parametrize(
    ("cue", "cause"),
    [("raise", "step raised KeyError: 'wheel'"), ("nan", "steps held NaN or infinity")],
)
def test_an_environment_that_fails(algorithm, cue, cause, capsys):
    Path(cue).touch()
    assert cause in failure(command(algorithm, "run"), capsys)
    assert RunFolder("run").read_checkpoint()["generation"] >= 2
    Path(cue).unlink()
    assert agilerl.resume("run", progress=False).steps == 800
    if cue == "raise":
        main(command(algorithm, "undisturbed"))
        assert_same_runs("run", "undisturbed")


def test_a_few_nan_rewards_are_left_out_with_a_notice(caplog):
    def task():
        return gymnasium.wrappers.TransformReward(
            Counter(20), lambda reward: np.nan if next(steps) == 9 else reward
        )

    steps, settings = itertools.count(), SMALL_RUN | {"environment.vectorization": "sync"}
    options = {"population": 2, "hyperparameters": {"learn_step": 20}, "progress": False}
    run = agilerl.train("DQN", task, steps=400, settings=settings, **options)
    assert run.best.is_finite() and "NaN or infinity are left out" in caplog.text


@contextlib.contextmanager
def room(size):
    """As on a full disk, writes stop part of the way."""
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("file", ["journal.jsonl", "generation-000003"])
def test_a_full_disk(file, capsys, monkeypatch):
    main(command("DQN", "undisturbed"))
    main(command("DQN", "run", 400))
    size = Path("run/journal.jsonl").stat().st_size + 100
    if file != "journal.jsonl":
        size = Path("run/checkpoints/generation-000002.safetensors").stat().st_size
    monkeypatch.setattr(type(agilerl.load("run")), "save_checkpoint", lambda *_: None)
    with room(size):
        message = failure(["resume", "run", "--steps=800", "--quiet"], capsys)
    assert "Cannot write run/" in message and file in message
    monkeypatch.delattr(type(agilerl.load("run")), "save_checkpoint")
    assert not list(Path("run").rglob(".*writing*"))
    main(["resume", "run", "--quiet"])
    assert_same_runs("run", "undisturbed")


def test_a_repeated_generation_is_in_the_journal_once_whatever_followed_it():
    main(command("DQN", "run", 400))
    main(["resume", "run", "--quiet"])
    file = Path("run/checkpoints/generation-000002.safetensors")
    file.write_bytes(file.read_bytes().replace(b'"checkpoint"', b'"checkpoinu"'))
    run = agilerl.resume("run", steps=600, progress=False)
    assert [row["generation"] for row in run.journal] == [1, 2, 3]


def test_a_damaged_first_checkpoint_begins_the_run_again(caplog):
    main(command("DQN", "undisturbed", 200))
    shutil.copytree("undisturbed", "run")
    Path("run/checkpoints/generation-000001.safetensors").write_bytes(b"\0" * 99)
    agilerl.resume("run", progress=False)
    assert "begins again" in caplog.text
    assert_same_runs("run", "undisturbed")


def test_two_processes_cannot_write_to_one_folder():
    main(command("DQN", "run", 200))
    before = {path: path.read_bytes() for path in Path("run").rglob("*.*")}
    with RunFolder("run").locked():
        other = python("-m", "agilerl", "resume", "run", "--steps=400", check=False)
        assert other.returncode == 2 and "Another process is training in run" in other.stderr
        assert agilerl.load("run").updates
    assert before == {path: path.read_bytes() for path in before}
    with RunFolder("new").locked(), pytest.raises(ValueError, match="Another process"):
        agilerl.train("run.yaml", out="new", progress=False)
    assert agilerl.resume("run", steps=400, progress=False).steps == 400


def test_loading_follows_no_code_that_a_run_names():
    main(command("DQN", "run", 200))
    Path("marks.py").write_text("open('ran', 'w').close()")
    config = Path("run/config.yaml")
    config.write_text(config.read_text().replace("faulty:", "marks:"))
    assert agilerl.load("run").updates and not Path("ran").exists()
    with pytest.raises(ValueError, match="marks:Pole"):
        agilerl.resume("run")
    assert Path("ran").exists()


def test_a_declared_network_is_refused_before_it_is_made():
    huge = {"head_config": {"hidden_size": [16_384] * 64}}
    with pytest.raises(ValueError, match="may have only 250,000,000"):
        agilerl.train("DQN", "CartPole-v1", network=huge)
    wide = {"head_config": {"hidden_size": [4096, 4096]}}
    with pytest.raises(ValueError, match="population of 4,096 such agents needs"):
        agilerl.train("DQN", "CartPole-v1", network=wide, population=4096)
    state = dqn().state_dict()
    state["networks"]["actor"]["init"][""]["head"]["hidden_size"] = [16_000]
    storage.save("agent", "agent", state)
    with pytest.raises(ValueError, match="declared network has at least"):
        agilerl.load("agent")


def test_a_long_state_is_stored_beside_the_tensors_and_a_deep_one_is_refused(monkeypatch):
    monkeypatch.setattr(storage, "_IN_HEADER", 100)
    storage.save("long", "agent", state := {"scores": list(range(1000)), "name": "é"})
    assert storage.read("long", "agent") == state
    for _ in range(100):
        state = [state]
    storage.save("deep", "agent", {"state": state})
    with pytest.raises(ValueError, match="more than 100 levels"):
        storage.read("deep", "agent")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"reset": lambda _, seed: np.zeros(2)}, r"reset must return \(observation, info\)"),
        ({"reset": lambda _: (np.zeros(2), {})}, "reset must take `seed"),
        ({"reset": lambda _, seed: (np.zeros(3), {})}, r"shape \(3,\), but .* \(2,\)"),
        ({"step": lambda *_: (np.zeros(2), 0, False, {})}, "step must return .*truncated, info"),
        ({"step": lambda *_: (0.5, 0, False, False, {})}, r"step gave .* shape \(\), but"),
        ({"step": lambda *_: (np.zeros(2), None, False, False, {})}, "one number, not None"),
        ({"action_space": None}, "needs an `action_space`"),
    ],
)
def test_an_environment_that_breaks_the_interface_is_told_how(changes, cause):
    sound = {"observation_space": gymnasium.spaces.Box(-1, 1, (2,))}
    sound["reset"] = lambda _, seed: (np.zeros((1, 2)), {})
    with pytest.raises(ValueError, match=cause):
        agilerl.train("DQN", type("Broken", (Counter,), sound | changes), steps=40, population=2)
