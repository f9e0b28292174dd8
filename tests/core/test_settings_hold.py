"""What the user has set is what runs, and what is handed back is what was scored."""

import collections
import itertools
import math
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from gymnasium import spaces
from torch import nn

import agilerl
from agilerl import storage
from agilerl.algorithms import DQN, PPO, RainbowDQN
from agilerl.engine import learner as learner
from agilerl.hpo.state import StrategyState
from agilerl.plugin_api import Adam, Phase, Policy
from agilerl.runs.manifest import Manifest
from agilerl.training.building import make_population
from agilerl.training.config import Config
from agilerl.training.device import fault_of
from agilerl.wrappers.make_evolvable import MakeEvolvable
from support import (
    BOX,
    FOUR,
    Counter,
    assert_same,
    assert_same_runs,
    dqn,
    quick,
    random_batch,
    saved_replay,
)


def resume(run, **options):
    return agilerl.resume(run.out, progress=False, **options)


@pytest.mark.parametrize("base", [PPO, RainbowDQN])
def test_a_subclass_has_its_own_phases_and_policy(base):
    class Own(base):
        phases = (Phase("own", ("actor",), lambda networks, batch, hp: batch.obs.sum(1)),)
        policy = Policy(lambda networks, inputs: inputs.obs)

        def build_networks(self):
            return super().build_networks()

    learner = Own(BOX, FOUR).clone().learner
    assert (learner.phases, learner.policy) == (Own.phases, Own.policy)


def test_a_subclass_that_acts_otherwise_is_not_loaded_as_its_base():
    class Contrary(DQN):
        def choose(self, output, mask):
            return output.argmin(1)

    Contrary(BOX, FOUR).save_checkpoint("agent")
    with pytest.raises(ValueError, match=r"Contrary\.load"):
        agilerl.load("agent")
    assert type(Contrary.load("agent")) is Contrary


class Careless(Counter):
    """It draws from all three global generators, and from a space."""

    def step(self, action):
        _, _, *rest = super().step(action)
        obs = self.observation_space.sample()
        return obs, random.random() + np.random.rand() + float(torch.rand(())), *rest  # noqa: NPY002


def test_a_seed_fixes_the_global_generators_for_the_run_alone():
    before = random.getstate()
    first = quick("DQN", Careless, 50)
    assert random.getstate() == before
    random.random(), np.random.rand(), torch.rand(())  # noqa: NPY002
    assert_same_runs(first.out, quick("DQN", Careless, 50).out)
    assert quick("DQN", Careless, 50, seed=1).score != first.score


class Remembers:
    def __init__(self, pace=1):
        self.pace, self.wins, self.rng = pace, {}, np.random.default_rng(3)

    def parents(self, members, rng):
        best = int(self.rng.integers(3)) if len(self.wins) % 2 else len(self.wins) % 3
        self.wins[len(self.wins), best] = np.float64(self.pace)
        return [best] * 3


def test_a_selection_rules_attributes_survive_a_resume():
    options = {"population": 3, "settings": {"training.evo_steps": 4}}
    straight = quick("DQN", Counter, 84, selection=Remembers(), **options)
    run, rule = quick("DQN", Counter, 48, selection=Remembers(), **options), Remembers(pace=2)
    run = resume(run, steps=84, task=Counter, selection=rule)
    assert_same(straight.journal, run.journal)
    assert list(rule.wins.values()) == [1, 1, 1, 2, 2, 2]


def test_a_rules_state_keeps_its_types():
    state, twin = StrategyState(rule := Remembers()), Remembers()
    tally = collections.defaultdict(list, {3: [-math.inf]})
    rule.wins = [collections.deque([(1, "a")], 5), collections.Counter("aab"), tally, {None}]
    rule.rng = random.Random(5)
    StrategyState(twin).restore(storage.loads(storage.dumps(state.save())))
    assert repr(twin.wins) == repr(rule.wins)
    assert twin.rng.random() == rule.rng.random()


def test_what_a_rule_cannot_store_is_named():
    state = StrategyState(rule := Remembers())
    rule.wins = {"a": Path()}
    with pytest.raises(ValueError, match="`wins`, could not be stored"):
        StrategyState(Remembers()).restore(state.save())


def test_a_warm_start_reads_observations_as_the_network_learned_them():
    space = spaces.Dict(image=spaces.Box(0, 255, (9, 8, 3), np.uint8), x=spaces.Box(0, 1e5, (2,)))
    space.seed(0)
    obs = {key: np.stack([part.sample() for _ in range(30)]) for key, part in space.items()}
    zeros, first = np.zeros(30), DQN(space, FOUR, seed=0)
    first.learn({"obs": obs, "action": zeros, "reward": zeros, "next_obs": obs, "done": zeros})
    first.save_checkpoint("first")
    DQN(space, FOUR, actor_network=DQN.load("first").actor).save_checkpoint("second")
    values = [a.actor(a.preprocess_observation(obs)) for a in (first, DQN.load("second"))]
    assert torch.equal(*values)


def test_so_does_one_from_a_module_of_your_own():
    first, batch = dqn(actor_network=nn.Linear(5, 4), rescale=True), random_batch()
    first.learn(batch | {"obs": 1e4 * batch["obs"]})
    seen = [a.preprocess_observation([1e4] * 5) for a in (first, dqn(actor_network=first.actor))]
    assert torch.equal(*seen)
    assert seen[0].max() < 2


class Lucky(Counter):
    """It pays 1, but for 0 in the 31st to the 50th episodes that anybody plays after `start`."""

    episodes = itertools.count()

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, float(next(Lucky.episodes) not in range(42, 45)), *rest


def test_a_final_score_below_the_target_sends_a_run_back_to_training():
    def run(steps):
        Lucky.episodes = itertools.count()  # 10 train, 2 rank, 30 confirm, and then 3 score
        return quick("DQN", lambda: Lucky(1), steps, {"training.evo_steps": 10}, target=0.9)

    short, long = run(10), run(100)
    assert (short.solved, short.score) == (False, 0)
    assert (long.solved, long.score, long.generations) == (True, 1, 2)


def edit(run, section, **changes):
    manifest = yaml.safe_load((path := run.out / "config.yaml").read_text())
    manifest[section] |= changes
    path.write_text(yaml.safe_dump(manifest))


def test_edits_of_a_runs_config_take_effect():
    run = quick("DQN", "support:Counter", 40, population=2, hyperparameters={"batch_size": 8})
    edit(run, "algorithm", batch_size=4)
    edit(run, "mutation", rl_hp_selection={"tau": [0.5, 0.6]})
    resume(run)  # which trains no further, and must not use the edit up
    rows = resume(run, steps=56).history[-4:]
    assert {(row["batch_size"], row["lr"]) for row in rows} == {(4, 1e-3)}
    assert all(0.5 <= row["tau"] <= 0.6 for row in rows)


@pytest.mark.parametrize(
    ("section", "change"),
    [("network", {"latent_dim": 9}), ("training", {"seed": 4}), ("algorithm", {"num_atoms": 9})],
)
def test_edits_that_cannot_are_refused(section, change):
    edit(run := quick("RainbowDQN", "support:Counter", 10), section, **change)
    with pytest.raises(ValueError, match=f"{section}.{min(change)} has been changed"):
        resume(run, steps=20)


def test_a_changed_task_takes_the_champions_old_score_and_the_old_transitions(caplog):
    run = quick("DQN", "support:Counter", 50, {"environment.config": {"length": 5}})
    edit(run, "environment", config={"length": 3})
    run = resume(run, steps=60)
    assert (run.journal[-2]["champion"]["score"], run.journal[-1]["champion"]["score"]) == (5, 3)
    replay = saved_replay(run.out)
    assert len(replay) == 10 and replay.columns["obs"][:10].max() == 2
    assert "scored 5, and now scores 3" in caplog.text


def test_a_task_that_only_moves_on_keeps_its_replay():
    episodes = itertools.count()

    class Series(Counter):
        def step(self, action):
            obs, _, *rest = super().step(action)
            return obs, float(next(episodes)), *rest

    before = len(saved_replay((run := quick("DQN", Series, 50)).out))
    assert len(saved_replay(resume(run, steps=60, task=Series).out)) > before


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(bytes(99))])
def test_a_lost_config_comes_back_from_the_journal(damage):
    whole = quick("DQN", "support:Counter", 20, {"training.evo_steps": 10})
    run = quick("DQN", "support:Counter", 10, {"training.evo_steps": 10})
    damage(run.out / "config.yaml")
    assert_same_runs(whole.out, resume(run, steps=20).out)


@pytest.mark.parametrize("setting", ['"noise_std": 0.5, ', '"seed": 0, '])
def test_a_setting_that_the_journal_has_lost_is_no_edit(setting):
    run = quick("RainbowDQN", "support:Counter", 10)
    journal = run.out / "journal.jsonl"
    assert setting in journal.read_text()
    journal.write_text(journal.read_text().replace(setting, "", 1))
    assert resume(run, steps=20).steps == 20


@pytest.mark.parametrize("algorithm", ["DQN", "RainbowDQN"])
def test_a_run_goes_on_without_a_lost_piece_of_its_replay(algorithm, monkeypatch, caplog):
    monkeypatch.setattr("agilerl.data.replay.PIECE_BYTES", 1)
    settings = {"replay_buffer.max_size": 2560, "environment.config": {"length": 7}}
    run = quick(algorithm, "support:Counter", 100, settings, hyperparameters={"learn_step": 50})
    before = len(saved_replay(run.out))
    (run.out / "checkpoints" / "pieces" / "replay-20-30.safetensors").unlink()
    replay = saved_replay(resume(run, steps=120).out)
    assert "without that part of its replay" in caplog.text
    assert len(replay) == before - 10 + 20  # with one more generation
    rows = replay.rows(np.arange(len(replay)))
    assert torch.equal(rows["next_obs"], rows["obs"] + 1)
    assert resume(run, steps=140).steps == 140


def trial(algorithm, engine):
    training = {"seed": 0, "pop_size": 2, "device": "cpu", "engine": engine}
    given = {"algorithm": {"name": algorithm}, "environment": {"name": "Pendulum-v1"}}
    manifest = Manifest.check(given | {"training": training}, "")
    return fault_of(lambda: make_population(Config.of(manifest, {}))[0])


@pytest.mark.parametrize("algorithm", ["TD3", "PPO"])
def test_a_path_that_agrees_with_the_plain_one_passes_its_trial(algorithm):
    assert trial(algorithm, "stacked") is None


def test_one_that_computes_otherwise_does_not(monkeypatch):
    step = Adam.step
    monkeypatch.setattr(Adam, "step", lambda self, gradient, *rest: step(self, gradient / 2, *rest))
    assert trial("TD3", "stacked") == "differs from the CPU's by 50%"


@pytest.mark.parametrize(
    ("algorithm", "name", "ours"),
    [("TD3", "learning_rate", "lr_actor"), ("PPO", "clip_range", "clip_coef")],
)
def test_other_libraries_names_lead_to_ours(algorithm, name, ours):
    with pytest.raises(ValueError, match=f"Did you mean '{ours}'"):
        quick(algorithm, "Pendulum-v1", hyperparameters={name: 0.1})


def test_numpys_integers_are_sizes():
    network = nn.Sequential(
        nn.Conv2d(1, np.int64(2), np.int32(3)), nn.Flatten(), nn.Linear(8, FOUR.n)
    )
    evolvable, image = MakeEvolvable(network, torch.zeros(1, 1, 4, 4)), torch.ones(1, 1, 4, 4)
    assert_same(evolvable(image), network(image), atol=1e-6)


def test_a_file_that_nobody_edited_is_not_said_to_be(caplog):
    run = quick("TD3", "Pendulum-v1", hyperparameters={"learn_step": 50})
    resume(run, steps=run.steps + 20)
    assert "edited" not in caplog.text
