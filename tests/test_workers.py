"""Populations on a real Ray: two nodes on loopback, and the one that a run starts itself."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest

import agilerl
import faulty
import language
import manual
from agilerl.cli import main
from agilerl.runs.folder import RunFolder
from agilerl.self_play import SelfPlay
from agilerl.training.ray import pool
from agilerl.training.ray.cluster import on_loopback
from support import SMALL_RUN, assert_same_runs, python
from teams import Nim

ray = pytest.importorskip("ray")
SHORT = SMALL_RUN | {"training.evo_steps": 100, "training.eval_steps": 40}


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    """The nodes have one CPU each, so two workers cannot share one."""
    from ray.cluster_utils import Cluster

    with on_loopback(tmp_path_factory.mktemp("home")):
        cluster = Cluster()
        for _ in range(2):
            cluster.add_node(num_cpus=1, include_dashboard=False, object_store_memory=10**8)
        yield cluster.address
        cluster.shutdown()


def generations(out):
    return [row["generation"] for row in RunFolder(out).journal.events() if "generation" in row]


@pytest.mark.slow
def test_two_nodes_solve_cartpole_though_a_worker_is_killed(address, caplog):
    Path("die-once").touch()
    options = {"target": 475, "seed": 0, "engine": "plain", "progress": False}
    budget = {"training.evo_steps": 4096, "training.score_episodes": 32, "update_epochs": 5}
    options |= {"population": 4, "settings": budget}
    run = agilerl.train("PPO", lambda: faulty.Pole(600), ray=address, **options)
    assert run.solved and run.score > 475 and not ray.is_initialized()
    assert caplog.text.count("has died") == 1 and len(list(Path().glob("node-*"))) == 2
    assert generations(run.out) == list(range(1, run.generations + 1))
    for row in run.journal:
        assert row["steps"] == 4 * 4096 * row["generation"]
        assert all(member["metrics"] and member["fitness"] for member in row["members"])


def test_the_manuals_commands_run(address):
    manual.run_page("docs/scaling.md", replace=("HEAD:6379", address))
    assert generations("runs/wide") == [1, 2, 3, 4]


def table():
    x = np.random.default_rng(0).normal(size=(120, 2))
    return pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "arm": x[:, 0] > 0})


def dataset():
    rng = np.random.default_rng(0)
    obs = rng.normal(size=(201, 4)).astype(np.float32)
    columns = {"observations": obs[:-1], "next_observations": obs[1:], "rewards": np.ones(200)}
    return columns | {"actions": rng.integers(2, size=200), "terminals": rng.random(200) < 0.1}


FEW = {"hyperparameters": {"learn_step": 10}}
FAMILIES = {
    "RainbowDQN": lambda: (
        {"task": faulty.Pole},
        FEW | {"settings": SHORT | {"replay_buffer.max_size": 700}},
    ),
    "PPO": lambda: ({"task": faulty.Pole}, {"hyperparameters": {"recurrent": True}}),
    "TD3": lambda: ({"task": "Pendulum-v1"}, FEW | {"engine": "compiled"}),
    "CQN": lambda: ({"task": "CartPole-v1", "dataset": dataset()}, {}),
    "MADDPG": lambda: ({"task": "mpe2.simple_spread_v4"}, FEW),
    "DQN": lambda: ({"task": SelfPlay(Nim)}, FEW),
    "NeuralUCB": lambda: (
        {"task": table()},
        {"label": "arm", "settings": {"training.evo_steps": 20}},
    ),
    "GRPO": lambda: (
        {"task": language.Digits, "model": language.saved_model()},
        {
            "hyperparameters": {"max_output_tokens": 2, "group_size": 2},
            "settings": {
                f"training.{k}": 4 for k in ("evo_steps", "eval_episodes", "score_episodes")
            },
        },
    ),
}


@pytest.fixture
def killing(monkeypatch):
    """Kills worker 1's process whenever the nth call of that kind has just been sent to it."""
    send, moments = pool.WorkerPool._send, {}

    def sending(workers, index, method, *arguments):
        moments[method] = moments.get(method, 0) - (index == 1)
        if index != 1 or moments[method]:
            return send(workers, index, method, *arguments)
        pid = ray.get(workers._workers[index].actor.__ray_call__.remote(lambda _: os.getpid()))
        psutil.Process(pid).suspend()
        sent = send(workers, index, method, *arguments)
        psutil.Process(pid).kill()
        return sent

    monkeypatch.setattr(pool.WorkerPool, "_send", sending)
    return moments


class Stop(BaseException):
    pass


@pytest.mark.slow
@pytest.mark.parametrize("name", ["RainbowDQN", "PPO", "NeuralUCB"])
def test_a_leader_resumes_exactly_within_a_trial(name, address, killing, caplog):
    objects, options = FAMILIES[name]()
    settings = options.get("settings", SHORT) | {"mutation.try_first": ["lr"]}
    options |= {"settings": settings, "selection": "leader", "seed": 0, "ray": address}
    options |= objects | {"steps": 16 * settings["training.evo_steps"], "progress": False}
    run = agilerl.train(name, **options, out="whole")
    assert [len(row["members"]) > 1 for row in run.journal[1:5]] == [False, True, True, True]

    def stop(row):
        if row["generation"] == 4:
            raise Stop

    killing.update(settle=3)
    with pytest.raises(Stop):
        agilerl.train(name, **options, out="parts", callback=stop)
    assert caplog.text.count("has died") == 1
    agilerl.resume("parts", **objects, progress=False)
    assert_same_runs("whole", "parts")


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_deaths_and_resuming_change_nothing_and_the_count_of_workers_can_change(
    name, address, killing, caplog
):
    objects, options = FAMILIES[name]()
    options = {"settings": SHORT, "population": 3, "seed": 0, "ray": address} | options
    each, objects = 3 * options["settings"]["training.evo_steps"], objects | {"progress": False}
    agilerl.train(name, **objects, **options, steps=4 * each, out="whole")
    killing.update(settle=2)
    agilerl.train(name, **objects, **options, steps=3 * each, out="parts")
    assert caplog.text.count("has died") == 1
    agilerl.resume("parts", **objects, steps=4 * each)
    assert_same_runs("whole", "parts")

    for generation, workers in enumerate((0, 1), 5):
        where = {"workers": workers} | ({"ray": address} if workers else {})
        run = agilerl.resume("parts", **objects, steps=generation * each, **where)
    assert [row["steps"] for row in run.journal] == [each * n for n in range(1, 7)]
    updates = [row["updates"] for row in run.journal]
    assert updates == sorted(set(updates)) and "does not repeat" not in caplog.text
    state = RunFolder("parts").read_checkpoint()
    if name == "NeuralUCB":  # everybody's pulls reached the replay, the history and the regret
        metrics = [member["metrics"] for row in run.journal for member in row["members"]]
        assert state["population"]["regret"] == sum(own["new_regret"] for own in metrics)
        assert sum(len(p["gaps"]) for p in state["population"]["memory"]["pieces"]) == 6 * each
        assert {member["history"]["count"] for member in state["members"]} == {6 * each}
    if name == "GRPO":
        assert state["population"]["position"] == 6 * 4


class Breathing:
    def parents(self, members, rng):
        return [0, 0, 0] if len(members) == 1 else [2]


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_trains_generations_of_any_size(name, workers, address):
    objects, options = FAMILIES[name]()
    options = {"settings": SHORT, "population": 3, "seed": 0, "workers": workers} | options
    options |= {"ray": address} if workers else {}
    each = options["settings"]["training.evo_steps"]
    objects |= {"progress": False, "selection": Breathing()}
    agilerl.train(name, **objects, **options, steps=4 * each, out="parts")
    run = agilerl.resume("parts", **objects, steps=7 * each)
    assert [row["steps"] for row in run.journal] == [3 * each, 4 * each, 7 * each]
    agilerl.train(name, **objects, **options, steps=7 * each, out="whole")
    assert_same_runs("whole", "parts")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cue", "cause"),
    [("die", "Worker . has died 4 times"), ("raise", "step raised KeyError: 'wheel' .*faulty.py")],
)
def test_a_lasting_fault_on_a_worker_ends_a_run_that_can_resume(cue, cause, address):
    options = {"task": faulty.Pole, "progress": False}
    settings = SHORT | {"environment.max_fault_rate": 0}
    Path(cue).touch()
    with pytest.raises(RuntimeError, match=cause):
        agilerl.train("DQN", steps=800, out="run", settings=settings, ray=address, **options, **FEW)
    Path(cue).unlink()
    assert agilerl.resume("run", workers=0, **options).steps == 800


@pytest.mark.slow
def test_a_module_in_the_working_folder_travels_to_the_cluster(address, monkeypatch, tmp_path):
    shutil.copy(faulty.__file__, "only_here.py")
    Path("run.yaml").write_text(
        "algorithm: {name: DQN}\nenvironment: {name: mine, entrypoint: 'only_here:Pole'}"
    )
    start = pool.WorkerPool._start

    def without_the_file(workers, indices):
        Path("only_here.py").unlink(missing_ok=True)
        return start(workers, indices)

    monkeypatch.setattr(pool.WorkerPool, "_start", without_the_file)
    monkeypatch.syspath_prepend(tmp_path)
    assert agilerl.train("run.yaml", steps=800, settings=SHORT, ray=address, progress=False).updates


@pytest.mark.slow
def test_the_command_line_starts_a_ray_of_its_own_and_leaves_nothing_running():
    command = "train DQN CartPole-v1 --steps 800 --workers 2 --out run --json"
    before = set(psutil.pids())
    done = python("-m", "agilerl", *command.split(), "--set=training.score_episodes=3")
    assert json.loads(done.stdout)["steps"] == 800 and "2 workers" in done.stderr
    new = (p for p in psutil.process_iter(["cwd", "status"]) if p.pid not in before)
    here = [p for p in new if p.info["cwd"] == str(Path.cwd())]
    assert not psutil.wait_procs(here, 20)[1]
    main(["resume", "run", "--steps=1600", "--workers=0", "--quiet"])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"workers": 9}, "9 workers need as many members"),
        ({"workers": -1}, "at least 0"),
        ({"workers": 0, "ray": "auto"}, "ray has no meaning without workers"),
        ({"settings": {"training.worker_cpus": 2}}, "worker_cpus has no meaning"),
        ({"workers": 2, "device": "cuda", "settings": {"training.worker_gpus": 0}}, "cannot use"),
        ({"workers": 2, "device": "cuda:1"}, "auto, cpu or cuda"),
    ],
)
def test_bad_options_are_refused_before_ray_starts(options, cause):
    with pytest.raises(ValueError, match=cause):
        agilerl.train("DQN", "CartPole-v1", **options)
    assert not Path("runs").exists()
