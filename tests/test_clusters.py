"""Clusters as people have them, each made of several nodes on loopback."""

import contextlib
import json
import logging
import os
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import gymnasium
import psutil
import pytest

import agilerl
import faulty
from agilerl.runs.manifest import Training
from agilerl.training.ray import heartbeat, pool
from agilerl.training.ray.cluster import _shares, on_loopback
from support import SMALL_RUN, assert_same_runs, environment

ray = pytest.importorskip("ray")
SHORT = SMALL_RUN | {"training.evo_steps": 100, "training.eval_steps": 20, "learn_step": 10}
RUN = {"population": 2, "steps": 400, "seed": 0, "progress": False}


@contextlib.contextmanager
def cluster_of(home, *nodes):
    """The head offers nothing. Each node is (its resources, its environment's variables)."""
    from ray.cluster_utils import Cluster

    def add(resources, variables):
        with mock.patch.dict(os.environ, variables):
            cluster.add_node(**resources, include_dashboard=False, object_store_memory=10**8)

    with on_loopback(home):
        cluster = Cluster()
        for node in (({"num_cpus": 0}, {}), *nodes):
            add(*node)
        try:
            yield cluster.address, add
        finally:
            cluster.shutdown()


def telling():
    """An environment that leaves a note of the worker in which it was made."""
    import torch

    if "RAY_RAYLET_PID" in os.environ:
        note = [os.environ.get("CUDA_VISIBLE_DEVICES"), torch.backends.cpu.get_cpu_capability()]
        Path(f"worker-{os.getpid()}").write_text(json.dumps([*note, sys.executable]))
    return gymnasium.make("CartPole-v1")


def notes():
    return [json.loads(path.read_text()) for path in Path().glob("worker-*")]


@pytest.mark.parametrize(
    ("settings", "offered", "expected"),
    [
        ({}, {"CPU": 3}, (3, 0)),
        ({}, {}, (8, 0)),
        ({"device": "cuda"}, {}, (8, 1)),
        ({}, {"CPU": 6, "GPU": 2}, (6, 0.3333)),
        ({"device": "cpu"}, {"CPU": 6, "GPU": 2}, (6, 0)),
        ({"worker_gpus": 0}, {"CPU": 6, "GPU": 2}, (6, 0)),
    ],
)
def test_workers_and_their_gpus_follow_what_is_offered(settings, offered, expected):
    assert _shares(Training(ray="auto", **settings), offered, 1) == expected


def test_a_thread_beats_while_it_moves_and_not_while_it_waits():
    beats, go_on = threading.Semaphore(0), threading.Event()
    scope = {"__name__": "agilerl.pretend"}
    exec("def step(work): work()", scope)

    def work():
        heartbeat.beat_while_moving(beats.release, 0.001, lambda: False)
        while not go_on.is_set():
            scope["step"](lambda: time.sleep(0.001))
        scope["step"](ended.wait)

    ended = threading.Event()
    (thread := threading.Thread(target=work)).start()
    try:
        assert all(beats.acquire(timeout=60) for _ in range(5))
        go_on.set()
        assert not all(beats.acquire(timeout=0.2) for _ in range(2000))
    finally:
        go_on.set()
        ended.set()
        thread.join()


@pytest.mark.slow
def test_a_cluster_grows_from_no_workers_to_unlike_ones_with_gpus_that_are_not_wanted(
    tmp_path, caplog, monkeypatch
):
    gpu = {"num_cpus": 1, "num_gpus": 1}
    older = {"CXX": "none-here", "ATEN_CPU_CAPABILITY": "default"}

    def grow(record):
        if "Waiting for Ray to start 2 workers" in record.getMessage():
            add(gpu, {})
            add(gpu, older)
        return True

    monkeypatch.setattr(pool, "_NOTICE_AFTER", 2)
    monkeypatch.setattr(logging.getLogger("agilerl"), "filters", [grow])
    settings = SHORT | {"training.worker_gpus": 0}
    with cluster_of(tmp_path) as (address, add):
        options = RUN | {"ray": address, "engine": "compiled", "settings": settings}
        run = agilerl.train("DQN", telling, **options)
        logging.getLogger("agilerl").removeFilter(grow)
        assert [note[0] for note in notes()] == ["", ""]
        assert "DEFAULT" in {note[1] for note in notes()}
        assert "No C++ compiler" in caplog.text
        assert all(member["metrics"]["loss"] for member in run.journal[-1]["members"])
        assert agilerl.resume(run.out, task=telling, steps=600, progress=False).steps == 600


@pytest.fixture(scope="module")
def two_nodes(tmp_path_factory):
    with cluster_of(tmp_path_factory.mktemp("home"), *[({"num_cpus": 1}, {})] * 2) as (address, _):
        yield address


@pytest.mark.slow
def test_a_worker_that_hangs_in_any_way_is_replaced_with_the_same_result(two_nodes, caplog):
    options = RUN | {"ray": two_nodes, "settings": SHORT | {"training.worker_timeout": 15}}
    agilerl.train("DQN", faulty.Pole, **options, out="sound")
    for count, way in enumerate(("sleep", "spin", "freeze"), 1):
        Path(f"{way}-once").touch()
        agilerl.train("DQN", faulty.Pole, **options, out=way)
        assert caplog.text.count("has hung for 15 s") == count
        assert_same_runs("sound", way)
        with contextlib.suppress(psutil.NoSuchProcess):
            psutil.Process(int(Path("hanging").read_text())).wait(30)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("uv"), reason="needs uv")
def test_under_uv_run_workers_share_its_environment_and_nothing_is_uploaded():
    script = f"""
import ray, agilerl, test_clusters
seen = []
def look(row):
    seen.append(dict(ray.get_runtime_context().runtime_env))
agilerl.train("DQN", test_clusters.telling, workers=2, settings={SHORT}, callback=look, **{RUN})
assert seen == [{{}}, {{}}], seen
"""
    Path("script.py").write_text(script)
    command = ["uv", "run", "--offline", "--no-project", "--python", sys.executable, "script.py"]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert [Path(note[2]).parent for note in notes()] == [Path(sys.executable).parent] * 2
