"""Populations of bandits, through `train_bandits` and `agilerl.train`."""

import json
import shutil
from pathlib import Path

import gymnasium
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

import agilerl
from agilerl import testing
from agilerl.algorithms import NeuralUCB
from agilerl.cli import main
from agilerl.components.replay_buffer import PrioritizedReplayBuffer, ReplayBuffer
from agilerl.hpo.mutation import Mutations
from agilerl.hpo.tournament import TournamentSelection
from agilerl.training.train_bandits import train_bandits
from agilerl.utils.utils import create_population
from agilerl.wrappers.learning import BanditEnv
from support import Masked, assert_same, assert_same_runs

STORED = Path(__file__).with_name("stored") / "format-1"
QUICK = {"population": 2, "seed": 0, "progress": False}


def quadrants(rows=200):
    """The label is whether two numbers have the same sign, which no linear rule can tell."""
    x = np.random.default_rng(0).choice([-1, 1], (rows, 2)) * np.linspace(0.5, 1, rows)[:, None]
    return pd.DataFrame(x, columns=["x", "y"]), np.where(x[:, 0] * x[:, 1] > 0, "same", "other")


def population(env, size=2, algo="NeuralUCB", **settings):
    spaces_ = spaces.Box(-1, 1, env.context_dim), spaces.Discrete(env.arms)
    return create_population(algo, None, settings, *spaces_, population_size=size)


def test_a_bandit_env_puts_the_row_in_each_arms_block():
    env = BanditEnv(pd.DataFrame([[1, 2], [3, 4]], index=[7, 9]), pd.DataFrame(["b", "a"]))
    assert (env.arms, env.context_dim, env.labels) == (2, (4,), ["b", "a"])
    context = env.reset()
    for arm in (0, 1, 1, 0, 0, 1):
        a, b = row = context[0, :2].tolist()
        assert context.tolist() == [[a, b, 0, 0], [0, 0, a, b]]
        context, reward = env.step(arm)
        assert reward == (row == [[1, 2], [3, 4]][arm])


@pytest.mark.parametrize(
    ("features", "targets", "message"),
    [
        ([[1], [2]], [0], "each of the 2 rows"),
        ([[1], [np.nan]], [0, 1], "Row 1, column 0"),
        ([["red"], ["blue"]], [0, 1], "must be numbers"),
        ([[1], [2]], [0, None], "Row 1 of targets"),
        ([], [], "rows and columns"),
    ],
)
def test_a_bandit_env_refuses_what_it_cannot_show(features, targets, message):
    with pytest.raises(ValueError, match=message):
        BanditEnv(features, targets)


def test_a_hand_written_loop_learns():
    env, memory = BanditEnv(*quadrants()), ReplayBuffer(50)
    (agent,) = population(env, 1, LEARN_STEP=1, LAMBDA=0.5, BATCH_SIZE=16, LR=0.01)
    context = env.reset()
    for _ in range(120):
        arm = agent.get_action(context)
        pulled, (context, reward) = context[arm], env.step(arm)
        memory.add({"obs": pulled[None], "reward": [reward]})
        for _ in range(agent.learn_step):
            agent.learn(memory.sample(agent.batch_size))
        agent.regret.append(agent.regret[-1] + 1 - reward)
    assert agent.lamb == 0.5 and agent.test(env, max_steps=40, loop=2) == agent.fitness[-1] >= 38
    twin = ReplayBuffer(50)
    twin.load_state_dict(memory.state_dict())
    assert_same(twin.sample(4), memory.sample(4))


class Recording(BanditEnv):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.rewards, self.resets = [], []

    def reset(self):
        self.resets.append(len(self.rewards))
        return super().reset()

    def step(self, arm):
        context, reward = super().step(arm)
        self.rewards.append(reward)
        return context, reward


def test_every_pull_update_and_regret_is_counted():
    env, memory = Recording(*quadrants()), ReplayBuffer(100)
    members = population(env)
    members[1].learn_step = 3
    steps = {"max_steps": 25, "evo_steps": 25, "episode_steps": 10, "eval_steps": 4}
    members, rows = train_bandits(env, "x", "y", members, memory, **steps, verbose=False)
    assert [(m.steps[-1], m.updates) for m in members] == [(25, 50), (25, 75)]
    assert len(memory) == 50 and env.resets == [0, 0, 20, 40, 50, 54]
    assert rows == [[sum(env.rewards[50:54]), sum(env.rewards[54:])]]
    for place, member in enumerate(members):
        own = np.array(env.rewards[place:50:2])
        assert member.regret == [0, *np.cumsum(1 - own)]
        assert member.scores == [own[:10].sum(), own[10:20].sum(), own[20:].sum()]
        assert member.history["reward"].tolist() == env.rewards[:50]


def test_every_pull_goes_through_the_buffers_own_add():
    env, added = Recording(*quadrants()), []

    class Logging(ReplayBuffer):
        def add(self, batch):
            added.extend(batch["reward"].tolist())
            super().add(batch)

    steps = {"max_steps": 3, "evo_steps": 3, "eval_steps": 1}
    train_bandits(env, "x", "y", population(env), Logging(9), **steps, verbose=False)
    assert added == env.rewards[:6]


@pytest.mark.parametrize("engine", ["plain", "stacked"])
def test_an_evolving_population_learns_and_keeps_its_confidence(engine):
    env = BanditEnv(*quadrants())
    members, rows = train_bandits(
        *(
            env,
            "quadrants",
            "NeuralTS",
            population(env, algo="NeuralTS", LR=0.01),
            ReplayBuffer(500),
        ),
        max_steps=60,
        evo_steps=20,
        eval_steps=20,
        engine=engine,
        tournament=TournamentSelection(2, True, 2),
        mutation=Mutations(0, 1, 0, 0, 0, 1, rand_seed=0),
        save_elite=True,
        verbose=False,
    )
    assert len(rows) == 3 and max(rows[-1]) == 20
    assert [m.history.count for m in (*members, agilerl.load("quadrants-NeuralTS-elite.pt"))] == [
        120
    ] * 3


def test_padded_members_have_their_own_features():
    env = BanditEnv(*quadrants())
    results = []
    for engine in ("plain", "stacked"):
        members = NeuralUCB.population(2, spaces.Box(-1, 1, (4,)), spaces.Discrete(2), seed=0)
        members[0].actor.head.remove_node(numb_new_nodes=9, seed=0)
        members[0].actor.head.change_activation("Sigmoid")
        members[1].actor.head.add_layer(seed=0)
        for member in members:
            member.lr = 1e-12  # so that it does not matter when an update's result arrives
        options = {"max_steps": 20, "eval_steps": 1, "verbose": False, "engine": engine}
        train_bandits(env, "x", "y", members, ReplayBuffer(50), **options)
        results.append(members[0].history["obs"])
    assert_same(*results)


class OneAway(BanditEnv):
    """An arm is closed at each step, and a right answer pays 5."""

    best_reward = 5

    def step(self, arm):
        assert self.action_mask[arm]
        context, reward = super().step(arm)
        return context, 5 * reward

    @property
    def action_mask(self):
        return np.arange(self.arms) != self._row % 3


def test_an_environment_gives_masks_and_the_best_reward():
    env = OneAway(np.eye(6), [0, 1, 2] * 2)  # the right arm is always the closed one
    run = agilerl.train("NeuralTS", env, steps=20, settings={"training.eval_steps": 2}, **QUICK)
    assert run.score == 0 == agilerl.evaluate(run.best, env, episodes=2).mean
    metrics = [event["members"][0]["metrics"] for event in run.journal]
    assert [(m["regret"], m["population_regret"]) for m in metrics] == [
        (10 * n, 20 * n) for n in range(1, 6)
    ]


def test_a_gymnasium_task_has_masks_and_returns_but_no_regret():
    settings = {"training.eval_steps": 5, "training.score_episodes": 2}
    run = agilerl.train("NeuralUCB", Masked, steps=20, settings=settings, **QUICK)
    assert run.score == 2 and "regret" not in run.journal[-1]["members"][0]["metrics"]


@pytest.mark.parametrize(
    ("name", "check"),
    [("NeuralUCB", check) for check in testing.CHECKS] + [("NeuralTS", testing.check_resumes)],
)
def test_contract(name, check):
    settings = {"training.eval_steps": 4}
    if check is testing.check_resumes:
        settings |= {"training.evo_steps": 12, "training.eval_episodes": 2}
    check(name, settings=settings, hyperparameters={"learn_step": 1})


def write_table(name="table.csv"):
    features, labels = quadrants()
    features.assign(x=features.x * 1e6 + 5e7, y=features.y / 1e4, kind=labels).to_csv(
        name, index=False
    )


def test_a_table_from_the_command_line(capsys):
    write_table()
    command = "train NeuralUCB table.csv --label kind --steps 400 --population 2 --seed 0"
    main([*command.split(), "--out", "run", "--json"])
    out, err = capsys.readouterr()
    result = json.loads(out)
    assert result["score"] == 1 and result["measure"] == "the mean reward on held-out rows"
    assert "Numbers: 'x', 'y'." in err and "140 rows train, 30 rank the members and 30 score" in err
    assert agilerl.load("run").act({"x": 5.1e7, "y": -1e-4}) == "other"
    for more, rows in (([], 30), (["--task", "table.csv"], 200), (["--episodes", "7"], 7)):
        main(["eval", "run", "--json", *more])
        assert json.loads(capsys.readouterr().out)["returns"] == [1] * rows


def test_held_out_rows_are_never_trained_on():
    """Labels are noise and rows can be told apart, so only a leak could beat chance."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(300, 20))).assign(arm=rng.integers(2, size=300))
    run = agilerl.train("NeuralUCB", frame, label="arm", held_out=240, steps=300, **QUICK)
    assert len(run.best.history["obs"].unique(dim=0)) <= 60
    assert run.journal[-1]["members"][0]["metrics"]["training_reward"] > 0.85 > 0.65 > run.score


def test_a_table_run_resumes_exactly_from_anywhere_but_not_on_other_data(monkeypatch):
    write_table()
    options = {"label": "kind", "settings": {"training.evo_steps": 15}, **QUICK}
    agilerl.train("NeuralTS", "table.csv", steps=90, out="straight", **options)
    agilerl.train("NeuralTS", "table.csv", steps=30, out="stopped", **options)
    monkeypatch.chdir("straight")
    agilerl.resume("../stopped", steps=90, progress=False)
    assert_same_runs(".", "../stopped")
    Path("../table.csv").write_text(Path("../table.csv").read_text().replace("same", "other", 1))
    with pytest.raises(ValueError, match="table has changed"):
        agilerl.resume("../stopped", steps=120)


def test_a_stored_run_chooses_as_it_did_and_resumes():
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    expected, agent = json.loads(Path("expected.json").read_text()), agilerl.load("service.pt")
    for who in ("run", "service.pt"):
        estimates = np.array(agilerl.load(who).estimates(expected["row"]))
        assert estimates == pytest.approx(np.array(expected[who]), abs=1e-5)
    assert agent.pending == ["late"] and np.isfinite(agent.report("late", 1))
    assert agilerl.resume("run", task="table.csv", steps=24, progress=False).generations == 2


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ("table.csv", {}, "with --label. Found: 'x', 'y', 'kind'"),
        ("table.csv", {"label": "kind", "held_out": 200}, "Of 200 rows, 200 would be"),
        ("table.csv", {"label": "kind", "hyperparameters": {"shared_context": False}}, "Leave"),
        ("table.csv", {"label": "kind", "settings": {"training.eval_steps": 5}}, "no meaning"),
        ("table.csv", {"label": "kind", "settings": {"environment.num_envs": 5}}, "num_envs"),
        ("table.csv", {"label": "kind", "settings": {"environment.config.lable": 1}}, "'label'"),
        ("absent.csv", {"label": "kind"}, "no such file"),
        ("Pendulum-v1", {}, "Discrete action space"),
        (Masked, {"label": "kind"}, "A label is for a table"),
        ([1, 2], {}, "not from this list"),
    ],
)
def test_a_run_refuses_bad_input_before_it_writes(task, options, message):
    write_table()
    with pytest.raises(ValueError, match=message):
        agilerl.train("NeuralUCB", task, out="run", **options)
    assert not Path("run").exists()


def test_the_loop_refuses_what_does_not_fit():
    env, other = BanditEnv(*quadrants()), BanditEnv(np.eye(3), [0, 1, 2])
    for given, memory, message in (
        (other, ReplayBuffer(9), r"shape \(4,\), but the task gives .* \(9,\)"),
        (env, PrioritizedReplayBuffer(9), "plain ReplayBuffer"),
        (gymnasium.make_vec("CartPole-v1"), ReplayBuffer(9), "one Gymnasium environment"),
    ):
        with pytest.raises(ValueError, match=message):
            train_bandits(given, "x", "y", population(env), memory)
    members = population(env)
    members[0].get_action(env.reset()), members[1].pull(env.reset())
    with pytest.raises(ValueError, match="still awaits rewards"):
        train_bandits(env, "x", "y", members, ReplayBuffer(9))
