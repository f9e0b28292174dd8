"""Containers: a cgroup's limits, and folders that cannot be written or run from."""

import os
import tempfile
import types
from pathlib import Path

import gymnasium
import numpy as np
import psutil
import pytest
import yaml

import agilerl
from agilerl import limits
from agilerl.engine.codegen import compiler
from support import Counter, quick

pytestmark = pytest.mark.skipif(os.name != "posix", reason="cgroups and mounts are POSIX's")
V2 = "30 25 0:26 {root} {here}/cg rw,nosuid shared:4 - cgroup2 cgroup2 rw"
V1 = """\
25 1 8:1 / / rw - ext4 /dev/sda1 rw
31 25 0:27 /docker/abc {here}/cg/cpu rw - cgroup cgroup rw,cpu,cpuacct
32 25 0:28 /docker/abc {here}/cg/memory rw - cgroup cgroup rw,memory"""


@pytest.fixture
def confine(monkeypatch):
    def write(membership, mounts, files, root="/"):
        mounts = mounts.format(here=Path.cwd(), root=root)
        for name, text in {"own/cgroup": membership, "own/mountinfo": mounts, **files}.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(f"{text}\n")

    monkeypatch.setattr(limits, "PROCESS", Path("own").absolute())
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.delenv(limits.LIMIT, raising=False)
    return write


def test_with_no_cgroup_they_are_the_machines(confine):
    assert (limits.cores(), limits.memory()) == (64, psutil.virtual_memory().total)


@pytest.mark.parametrize(("quota", "cores"), [("max", 64), (250_000, 2), (10_000, 1), (10**8, 64)])
def test_a_quota_is_rounded_down(confine, quota, cores):
    confine("0::/", V2, {"cg/cpu.max": f"{quota} 100000", "cg/memory.max": "max"})
    assert (limits.cores(), limits.memory()) == (cores, psutil.virtual_memory().total)


def test_the_tightest_of_the_groups_above_counts(confine):
    files = {"cg/pod/cpu.max": "300000 100000", "cg/pod/job/cpu.max": "max 100000"}
    files |= {"cg/pod/memory.max": 900, "cg/pod/job/memory.high": 700, "cg/other/memory.max": 1}
    confine("0::/pod/job", V2, files)
    assert (limits.cores(), limits.memory()) == (3, 700)


@pytest.mark.parametrize(("quota", "cores"), [(-1, 64), (400_000, 4)])
def test_version_1_as_docker_mounts_it(confine, quota, cores):
    files = {"cg/cpu/cpu.cfs_quota_us": quota, "cg/cpu/cpu.cfs_period_us": 100_000}
    membership = "4:cpu,cpuacct:/docker/abc\n3:memory:/docker/abc\n0::/"
    confine(membership, V1, files | {"cg/memory/memory.limit_in_bytes": 5000})
    assert (limits.cores(), limits.memory()) == (cores, 5000)


class Noise(Counter):
    observation_space = gymnasium.spaces.Box(0, 1, (2500,))

    def reset(self, **options):
        return np.zeros(2500, np.float32), super().reset(**options)[1]

    def step(self, action):
        return self.observation_space.sample(), *super().step(action)[1:]


def test_a_default_run_fits_one_core_and_a_gigabyte(confine):
    confine("0::/", V2, {"cg/cpu.max": "100000 100000", "cg/memory.max": 10**9})
    settings, helpers = {"training.score_episodes": 2}, []
    options = {"callback": lambda row: helpers.extend(set(psutil.Process().children()) - before)}
    before = set(psutil.Process().children())
    run = agilerl.train("DQN", Noise, steps=64, settings=settings, progress=False, **options)
    stored = yaml.safe_load((run.out / "config.yaml").read_text())
    row = 2500 * 4 + 8 + 4 + 4 + 12  # the observation, action, reward, flag and links
    assert stored["replay_buffer"]["max_size"] == 250_000_000 // row
    assert stored["training"]["threads"] == 1
    assert not helpers
    with pytest.raises(ValueError, match=r"this machine has 1\.0 GB"):
        agilerl.train("DQN", Noise, settings={"replay_buffer.max_size": 200_000})


def test_a_home_that_cannot_be_written_costs_only_the_cache(monkeypatch, tmp_path):
    Path("home").touch()  # not even root can make a folder in a file
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("AGILERL_CACHE")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert compiler.compiler().runtime("core").result().team_bytes() > 0
    assert len(list(tmp_path.glob("agilerl-*/*.so"))) == 1


@pytest.mark.skipif(not hasattr(os, "ST_NOEXEC"), reason="only Linux tells")
def test_with_no_folder_to_run_code_from_a_run_goes_on(monkeypatch, caplog):
    monkeypatch.setattr(os, "statvfs", lambda _: types.SimpleNamespace(f_flag=os.ST_NOEXEC))
    assert quick("DQN", Counter, 80, engine="compiled").updates
    assert "No folder can be written and run from" in caplog.text
