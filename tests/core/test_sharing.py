"""Replays in chunks: what checkpoints store, and what workers exchange."""

from pathlib import Path

import numpy as np
import pytest
import torch

import agilerl
from agilerl import storage
from agilerl.components import ReplayBuffer
from agilerl.data import replay
from agilerl.runs.folder import RunFolder
from agilerl.training.building import make_population
from agilerl.training.config import Config, Keywords
from support import SMALL_RUN, Masked, assert_same, assert_same_runs


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(replay, "PIECE_BYTES", 400)


def play(buffer, rng, steps, obs):
    for _ in range(steps):
        after, done = rng.normal(size=obs.shape).astype(np.float32), rng.random(len(obs)) < 0.2
        reward = np.where(rng.random(len(obs)) < 0.03, np.nan, rng.random(len(obs)))
        rows = {"action": rng.integers(3, size=len(obs)), "reward": reward, "done": done}
        if rng.random() < 0.05:
            rows["next_action_mask"] = rng.random((len(obs), 3)) < 0.5
        buffer.add({"obs": obs.copy(), "next_obs": after, **rows})
        obs[:] = np.where(done[:, None], -after, after)


@pytest.mark.parametrize("seed", range(12))
def test_pieces_written_at_any_time_restore_the_replay(seed, small_pieces):
    rng = np.random.default_rng(seed)
    size, obs = int(rng.integers(3, 90)), np.zeros((rng.integers(1, 5), 2), np.float32)
    buffer, folder = ReplayBuffer(size), RunFolder("run")
    for generation in range(1, 9):
        play(buffer, rng, rng.integers(1, 25), obs)
        folder.checkpoints.save(generation, buffer.in_pieces())
        (twin := ReplayBuffer(size)).restore(RunFolder("run").read_checkpoint())
        assert_same(
            *(
                {k: b.state_dict()[k] for k in ("counter", "columns", "successor", "ends")}
                for b in (twin, buffer)
            )
        )


def train(out, steps):
    settings = SMALL_RUN | {"training.evo_steps": 50, "replay_buffer.max_size": 400}
    options = {"population": 2, "seed": 0, "hyperparameters": {"learn_step": 50}}
    return agilerl.train(
        "DQN", "CartPole-v1", steps=steps, out=out, settings=settings, progress=False, **options
    )


def test_a_piece_is_written_once_and_goes_when_no_checkpoint_needs_it(small_pieces, monkeypatch):
    written, save = [], storage.save
    monkeypatch.setattr(
        storage, "save", lambda p, *a, **k: written.append(Path(p).name) or save(p, *a, **k)
    )
    train("halves", 600)
    agilerl.resume("halves", steps=1200, progress=False)
    pieces = [name for name in written if name.startswith("replay")]
    assert len(pieces) == len(set(pieces)) > 120
    # A piece has 10 rows. The replay, and a generation's 100 steps and up to 104 of its ranking.
    assert len(list(Path("halves/checkpoints/pieces").iterdir())) <= (400 + 204) // 10 + 1
    train("straight", 1200)
    assert_same_runs("straight", "halves")


def test_a_damaged_piece_is_named(small_pieces, caplog):
    train("straight", 600), train("run", 600)
    pieces = sorted(
        Path("run/checkpoints/pieces").iterdir(), key=lambda p: int(p.stem.split("-")[1])
    )
    pieces[-1].write_bytes(pieces[-2].read_bytes())
    agilerl.resume("run", progress=False)
    assert f"{pieces[-1].name} is damaged" in caplog.text
    assert_same_runs("straight", "run")
    pieces[len(pieces) // 2].unlink()
    assert agilerl.resume("run", steps=700, progress=False).steps == 700
    assert f"{pieces[len(pieces) // 2].name} is missing" in caplog.text


@pytest.mark.parametrize("size", [30, 150, 1000])
def test_populations_that_exchange_news_hold_one_replay_of_true_transitions(size):
    settings = {"replay_buffer.max_size": size, "environment.num_envs": 4}
    options = {"population": 2, "seed": 0, "hyperparameters": {"learn_step": 20, "batch_size": 8}}
    config = Config.parse("DQN", Keywords(task=lambda: Masked(7), settings=settings, **options))
    parts = [make_population(config, size=1)[0] for _ in range(2)]
    for index, part in enumerate(parts):
        part.branch([index])
    for generation in range(1, 5):
        for part, steps in zip(parts, (40, 25), strict=True):
            part.train(steps)
        news = [storage.dumps(part.news()) for part in parts]
        for part in parts:
            part.merge(list(map(storage.loads, news)))
        assert_same(*(part.memory.state_dict() for part in parts))
        memory = parts[0].memory
        assert len(memory) == min(size, 65 * generation)
        rows = memory.windows(np.arange(len(memory)), 3, 1.0)
        assert torch.equal(rows["next_obs"] - rows["obs"], rows["reward"])
        assert rows["reward"].max() == 3
