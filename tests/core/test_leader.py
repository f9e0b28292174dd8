"""The default strategy: its decisions on scripted scores, and whole runs on small tasks."""

import json

import numpy as np
import pytest
import yaml
from scipy import stats

import agilerl
from agilerl.algorithms import PPO, SAC, TD3
from agilerl.algorithms.hyperparameter import ByRow
from agilerl.hpo.evolution import Evolution
from agilerl.hpo.leader import Leader
from agilerl.hpo.trials import move_of, trials
from agilerl.protocols import Budget
from agilerl.runs.folder import RunFolder
from agilerl.training.config import Config, Keywords
from agilerl.training.defaults import widen_ranges
from agilerl.training.loop import Loop, Plan
from agilerl.training.ranking import Referee, lead_of
from support import BOX, FOUR, Counter, Patience, assert_same, assert_same_runs, dqn, with_slow

STEPS, GENERATION = 400_000, 10_000


class Scripted:
    """An episode's score is `skill(agent, its share of the budget so far)`, plus noise."""

    def __init__(self, skill, noise=0.0, length=100, seed=0):
        self.members, self.skill, self.noise, self.length = [dqn()], skill, noise, length
        self.steps = self.evaluation_steps = self.updates = 0
        self.rng = np.random.default_rng(seed)

    def train(self, steps):
        self.steps += steps
        for member in self.members:
            member.steps.append(self.steps)
        return [{} for _ in self.members]

    def evaluate(self, agents, episodes, purpose, key):
        self.evaluation_steps += len(agents) * episodes * self.length
        means = [self.skill(agent, agent.steps[-1] / STEPS) for agent in agents]
        return [self.rng.normal(mean, self.noise, episodes).tolist() for mean in means]


def scripted(skill, pooled=True, try_first=(), **options):
    population, leader = Scripted(skill, **options), Leader()
    widen_ranges(population.members, population.members[0].hyperparameters(), offline=False)
    leader.begin(
        Budget(STEPS, GENERATION, 4, pooled, ["rl_hp_mut"], try_first),
        population.members[0].clone().clone,
    )
    plan = Plan(STEPS, GENERATION, None, None, keep_champion=True, threads=1, places=4)
    loop = Loop(population, Evolution(leader), plan)
    loop.run(lambda: None)
    return loop, trials(loop.history)


def plateau(agent, share):
    return 100 * min(share / 0.05, 1)


def rescued(agent, share):
    return plateau(agent, share) + 200 * (agent.gamma > 0.99)


@pytest.mark.parametrize("power", [0.3, 1, 2])
def test_a_leader_that_improves_is_left_alone(power):
    loop, past = scripted(lambda agent, share: share**power)
    assert not past and loop.champion.generation == 40
    assert loop.verdict().startswith("Evolution made no difference")


@pytest.mark.parametrize(
    ("pooled", "sizes"), [(True, [4] * 4 + [2] * 24), (False, [4] * 8 + [2] * 2)]
)
def test_a_stalled_leader_gives_way_after_further_races(pooled, sizes):
    loop, (first, *_) = scripted(rescued, pooled)
    assert [len(row.members) for row in first.generations] == sizes
    assert first.generations[0].generation == 6
    moves = ["more horizon", "more exploration", "less step size"]
    assert list(map(move_of, first.challengers)) == moves
    assert [member.parent for member in first.challengers] == (
        [0] * 3 if pooled else [None, None, 0]
    )
    assert [lead.mean for lead in first.leads(first.winner.index)] == [200] * (2 + pooled)
    assert loop.champion.agent.gamma >= 0.9987 and loop.champion.agent.n_step >= 7
    assert "probably helped" in loop.verdict() and "led by 200 ± 0 (90%, " in loop.verdict()


def test_a_lead_that_fades_is_not_followed():
    loop, (first, *_) = scripted(
        lambda a, share: plateau(a, share) + (a.n_step > 1) * (0.25 - share)
    )
    assert len(first.leads(first.challengers[0].index)) == 2
    assert first.successor == 0 and loop.population.members[0].n_step == 1
    # While it led, it was the best agent of the run.
    assert loop.champion.generation == 6 and loop.verdict().startswith("This run cannot tell")


def test_a_change_that_pays_only_for_a_while_does_not_oust_the_leader():
    def skill(agent, share):
        return 300 if agent.n_step > 1 else plateau(agent, share) + 2000 * max(share - 0.4, 0)

    loop, (first, *_) = scripted(skill)
    assert [lead.mean > 0 for lead in first.leads(first.challengers[0].index)] == [
        True,
        True,
        False,
    ]
    assert (loop.champion.agent.n_step, loop.champion.generation) == (1, 40)


def test_a_fruitless_trial_is_reported():
    loop, past = scripted(lambda agent, share: plateau(agent, share) - 7 * (agent.n_step > 1))
    assert [len(trial.challengers) for trial in past] == [3, 3]
    assert "none of their changes, and the best of 6" in loop.verdict()
    assert "tied on" in loop.verdict()


def test_a_doubted_value_is_tried_though_the_leader_improves():
    loop, past = scripted(lambda agent, share: share * agent.lr * 1000, try_first=["lr"])
    assert list(map(move_of, past[0].challengers)) == ["more lr", "less lr"]
    assert loop.champion.agent.lr > 3e-3


@pytest.mark.parametrize("pooled", [True, False])
def test_noise_seldom_replaces_the_leader_and_costs_little(pooled):
    runs = [scripted(plateau, pooled, noise=20, length=1000, seed=seed) for seed in range(10)]
    past = [trial for _, own in runs for trial in own]
    assert len(past) >= 8 and sum(bool(trial.winner) for trial in past) <= 0.2 * len(past)
    for loop, _ in runs:
        spent, sizes = loop.population.evaluation_steps, [len(row.members) for row in loop.history]
        assert spent <= 0.15 * (STEPS + spent)
        assert np.mean(sizes) < 2 if pooled else np.mean(1 / np.array(sizes)) > 0.65


def test_an_earlier_champion_that_is_truly_better_stays():
    loop, _ = scripted(lambda agent, share: 100 * min(share, 1.6 - share), noise=1)
    assert 30 <= loop.champion.generation <= 34


def test_a_few_equal_episodes_do_not_end_a_race():
    """The leader fails in a fifth of the episodes, and the challenger in none."""

    class Successes:
        steps, evaluation_steps = 10**6, 0

        def evaluate(self, agents, episodes, purpose, key):
            luck = np.random.default_rng(key).random(episodes)
            return [(luck < rate).astype(float).tolist() for rate in agents]

    races = (Referee(Successes(), None, 10**6, 1).race([0.8, 1], "select", n) for n in range(100))
    assert sum(lead_of(own, leader).mean > 0 for leader, own in races) >= 99


@pytest.mark.parametrize("count", [2, 3, 4, 7, 30, 128])
def test_a_lead_has_students_interval(count):
    own, other = np.random.default_rng(count).normal(size=(2, count))
    expected = stats.ttest_rel(own, other).confidence_interval(0.9)
    lead = lead_of([*own, 99], other)
    assert (lead.episodes, lead.mean) == (count, pytest.approx((own - other).mean()))
    assert lead.margin == pytest.approx(expected.high - lead.mean, rel=0.01)


@pytest.mark.parametrize(
    ("algorithm", "actions", "expected"),
    [
        (SAC, BOX, {"gamma": (0.95, 0.9995), "n_step": (1, 16), "target_entropy": (-4, 0.6)}),
        (TD3, BOX, {"learn_step": (0.25, 2), "action_repeat": (1, 16), "lr_actor": (1e-4, 5e-3)}),
        (PPO, FOUR, {"ent_coef": (3e-4, 0.05), "gae_lambda": (0.9, 0.975), "lr": (1e-4, 5e-3)}),
    ],
)
def test_wide_ranges_lie_around_the_first_values(algorithm, actions, expected):
    agent = algorithm(BOX, actions, seed=0)
    ranges = widen_ranges([agent], expected, offline=False)
    assert {name: (bounds.min, bounds.max) for name, bounds in ranges.items()} == expected
    lowers = {name for name, (_, rises) in agent.effects().items() if not rises}
    assert lowers == ({"learn_step"} if actions is BOX else set())


def test_a_repeated_action_lasts_that_long_on_average():
    agent, rng, memory = SAC(BOX, BOX, seed=0), np.random.default_rng(0), {}
    hp = ByRow(action_repeat=np.array([1, 4, 10]))
    actions = np.array([agent.repeated(rng.random((3, 5)), hp, memory, rng) for _ in range(4000)])
    changes = np.diff(actions, axis=0).any(-1).mean(0)
    assert changes == pytest.approx([1, 0.25, 0.1], rel=0.1)


@pytest.mark.parametrize(
    ("given", "selection", "places"),
    [
        ({}, "leader", 4),
        ({"population": 1}, "leader", 1),
        ({"hyperparameters": {"lr": (1e-4, 1e-2)}}, "leader", 4),
        ({"selection": "leader", "population": 6}, "leader", 6),
        ({"population": 4}, "tournament", 4),
        ({"workers": 2}, "tournament", 8),
        ({"settings": {"training.max_steps": 1000}}, "tournament", 8),
        ({"settings": {"mutation.probabilities.arch_mut": 1}}, "tournament", 8),
        ({"settings": {"tournament_selection.turnover": 0.5}}, "tournament", 8),
    ],
)
def test_settings_that_belong_to_a_population_imply_one(given, selection, places):
    training = Config.parse("DQN", Keywords(task="CartPole-v1", **given)).manifest.training
    assert (training.selection, training.pop_size) == (selection, places)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"settings": {"mutation.try_first": ["lr"]}, "population": 2}, "only when selection is"),
        ({"settings": {"mutation.try_first": ["lr"], "lr": 1e-3}}, "try_first 'lr'"),
        ({"settings": {"mutation.redraw": 1}, "selection": "leader"}, "redraw does not apply"),
        ({"selection": "multi_frequency", "population": 3}, "needs 2 members"),
    ],
)
def test_a_setting_without_effect_is_refused(given, message):
    with pytest.raises(ValueError, match=message):
        agilerl.train("DQN", Counter, **given)


QUICK = {"seed": 0, "progress": False, "engine": "plain"}
SHORT_SIGHTED = {"gamma": 0.5, "mutation.rl_hp_selection.gamma": [0.5, 0.99], "batch_size": 32}
SHORT_SIGHTED |= {"training.evo_steps": 120, "training.score_episodes": 3, "lr": 0.01}
OWN = {
    "DQN": {"learn_step": 4, "tau": 0.3, "eps_end": 0.5},
    "PPO": {"learn_step": 60, "update_epochs": 4, "ent_coef": 0.3, "environment.num_envs": 4},
}


class Stop(BaseException):
    pass


@pytest.mark.parametrize("name", with_slow(OWN, "DQN"))
def test_a_wrong_discount_is_put_right_and_the_run_resumes_exactly(name):
    options = QUICK | {"steps": 4800, "settings": SHORT_SIGHTED | OWN[name]}
    single = agilerl.train(name, Patience, population=1, **options)
    run = agilerl.train(name, Patience, out="whole", **options)
    assert (single.history[-1]["fitness"], run.history[-1]["fitness"], run.score) == (1, 5, 5)
    assert "probably helped" in run.verdict and "more gamma (gamma 0.5 to 0.9" in run.verdict
    assert json.dumps(run.verdict)[1:-1] in (run.out / "report.html").read_text()
    # Off-policy, a challenger takes nothing from the leader's updates.
    before, first = run.journal[4:6]
    added = first["updates"] - before["updates"]
    assert len(first["members"]) > 1 and (name == "PPO" or added == len(first["members"]) * 120 / 4)

    stops = {3, 7, 9, 14}

    def stop(row):
        if row["generation"] in stops:
            stops.remove(row["generation"])
            raise Stop

    with pytest.raises(Stop):
        agilerl.train(name, Patience, out="parts", callback=stop, **options)
    while stops:
        with pytest.raises(Stop):
            agilerl.resume("parts", task=Patience, callback=stop, progress=False)
    agilerl.resume("parts", task=Patience, progress=False)
    assert_same_runs("whole", "parts")


@pytest.mark.parametrize("name", ["DQN", "PPO"])
def test_until_a_trial_the_default_run_is_the_single_agent(name):
    options = QUICK | {"steps": 500, "settings": OWN[name] | {"training.score_episodes": 3}}
    runs = [agilerl.train(name, "CartPole-v1", population=size, **options) for size in (None, 1)]
    assert_same(*(RunFolder(run.out).read_checkpoint()["members"] for run in runs))
    assert runs[0].score == runs[1].score and "nothing evolved" in runs[1].verdict


def test_growth_and_fresh_starts_are_shown_and_replayed():
    settings = {"training.evo_steps": 40, "training.score_episodes": 2, "update_epochs": 1}
    run = agilerl.train(
        "PPO", Counter, steps=1600, population=5, selection="leader", settings=settings, **QUICK
    )
    leader, *challengers = run.journal[5]["members"]
    assert [member["parent"] for member in challengers] == [None, None, 0, 0]
    assert challengers[3]["parameters"] > leader["parameters"]
    assert '"fresh":true' in (run.out / "report.html").read_text()
    schedule = yaml.safe_load((run.out / "schedule.yaml").read_text())
    assert schedule["environment"]["num_envs"] == 8


def test_a_provisional_champion_must_confirm_a_later_target():
    options = QUICK | {"settings": {"training.score_episodes": 3, "learn_step": 20}}
    run = agilerl.train("DQN", Counter, steps=2000, **options)
    more = agilerl.resume(run.out, task=Counter, steps=4000, target=2, progress=False)
    assert more.solved and more.generations == run.generations + 1
    assert more.journal[-1]["champion"]["episodes"] >= 30


def test_given_ranges_are_tried_even_in_a_short_run_or_said_not_to_be():
    ranges = {"lr": (1e-5, 1e-2), "batch_size": {"choices": [16, 32, 64]}, "learn_step": 50}
    settings = {"training.score_episodes": 2}
    run = agilerl.train(
        "DQN", Counter, steps=500, hyperparameters=ranges, settings=settings, **QUICK
    )
    moves = [member["mutation"]["move"] for member in run.journal[1]["members"][1:]]
    assert moves == ["more lr", "less lr", "batch_size 16"]
    run = agilerl.train("DQN", Counter, steps=2, hyperparameters=ranges, settings=settings, **QUICK)
    assert run.verdict.endswith("before it tried other values of batch_size, lr.")
    for changes in ({"hyperparameters": {"lr": 1e-3}}, {"selection": "tournament"}):
        again = agilerl.train(run.out / "config.yaml", Counter, progress=False, **changes)
        assert "lr" not in (RunFolder(again.out).read_manifest().mutation.try_first or ())


def test_without_its_journal_the_leader_goes_on_alone():
    settings = {"training.score_episodes": 2, "training.evo_steps": 20, "lr": [1e-4, 1e-2]}
    run = agilerl.train("DQN", Counter, steps=200, settings=settings | {"learn_step": 50}, **QUICK)
    (run.out / "journal.jsonl").unlink()
    more = agilerl.resume(run.out, task=Counter, steps=400, progress=False)
    assert {len(row["members"]) for row in more.journal} == {1} and "lost rows" in more.verdict


def test_a_subclass_that_narrows_a_search_is_not_widened():
    assert PPO.lr.with_default(1e-4).wide and not PPO.lr.with_default(1e-4, search=None).wide
