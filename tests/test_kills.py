"""Runs that get SIGKILL at random moments resume to the undisturbed result. `nox -s kills`."""

import multiprocessing
import random
import shutil
import time
from pathlib import Path

import pytest

import agilerl
import killed
from agilerl.data import replay
from agilerl.runs.folder import RunFolder
from support import assert_same_runs

KILLS, IN_CI = 51, 3


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    """Each algorithm's run, and how long it took."""
    runs, folder = {}, tmp_path_factory.mktemp("undisturbed")

    def get(*case):
        if case not in runs:
            run = killed.train(*case, folder / "-".join(case))
            assert max(len(row["members"]) for row in run.journal) == 3
            runs[case] = run.out, run.seconds
        return runs[case]

    return get


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.kills] * (n >= IN_CI)) for n in range(KILLS)]
)
def test_a_killed_run_resumes(seed, undisturbed, monkeypatch):
    monkeypatch.setattr(replay, "PIECE_BYTES", killed.PIECE_BYTES)
    name, rng = list(killed.RUNS)[seed % 3], random.Random(seed)
    case = name, ("leader", "tournament")[seed // 2 % 2]
    reference, seconds = undisturbed(*case)
    while not kill(case, rng, seconds, in_a_write=seed % 2 == 0):
        seconds /= 2
    agilerl.resume("run", progress=False, **killed.RUNS[name][0])
    assert_same_runs("run", reference)
    assert not list(Path("run").rglob(".*writing*"))


def kill(case, rng, seconds, in_a_write):
    """False if the moment was missed."""
    shutil.rmtree("run", ignore_errors=True)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["agilerl.training.api", "pandas"])
    process = context.Process(target=killed.train, args=(*case, Path("run").absolute()))
    process.start()

    def writing():
        places = (Path("run", part) for part in ("checkpoints", "checkpoints/pieces", "best"))
        return any(list(place.glob(".*.writing*")) for place in places)

    while not Path("run/journal.jsonl").exists() and process.is_alive():
        time.sleep(0.001)
    time.sleep(rng.uniform(0, seconds))
    while in_a_write and process.is_alive() and not writing():
        time.sleep(0.0002)
    process.kill()
    process.join()
    assert process.exitcode in (0, -9)
    unfinished = all(row["event"] != "result" for row in RunFolder("run").journal.events())
    return unfinished and (writing() or not in_a_write)
