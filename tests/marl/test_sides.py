"""Games in which some agents' gain is others' loss."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import agilerl
from agilerl.algorithms import IPPO, MADDPG
from agilerl.envs.vectorize import make_vec_env
from agilerl.protocols import average
from agilerl.runs.folder import RunFolder
from agilerl.training.train_multi_agent_on_policy import train_multi_agent_on_policy
from agilerl_marl.champions import PastChampions, take_sides
from agilerl_marl.envs.joint import Form, Scoring
from agilerl_marl.envs.tasks import TeamTask
from agilerl_marl.population import OnPolicyTeams
from agilerl_marl.sides import sides_from_returns, sides_from_rewards
from support import assert_same
from teams import BOX, HEAD, SMALL_RUN, THREE, Ruled, Team, built

ONE = ((0, 1),)
TWO = ((0,), (1,))


def last_step(rewards, length=5, before=0.0):
    return np.vstack([np.full((length - 1, len(rewards)), before), rewards])


def chase(rng):
    caught = 10.0 * (rng.random(20) < 0.05)
    return np.stack([caught, caught, -caught - rng.exponential(2, 20)], 1)


def forage(rng):
    return last_step(np.eye(3)[rng.integers(3)][:2], rng.integers(1, 50))


def in_turns(rng):
    paid = np.arange(10)[:, None] % 2 == np.arange(2)
    return np.where(paid, rng.random((10, 2)), -0.1)


def survival(rng):
    length = rng.integers(1, 40)
    return np.stack([np.ones(length), np.r_[np.zeros(length - 1), 40 - length]], 1)


GAMES = {
    "a winner gets 1": (lambda rng: last_step(rng.permutation([0, 1]), rng.integers(1, 9)), TWO),
    "with a cost of time": (lambda r: last_step(r.permutation([-1, 1]), r.integers(1, 9), -1), TWO),
    "a chase, with the prey's own costs": (chase, ((0, 1), (2,))),
    "survival against haste": (survival, TWO),
    "all against all": (lambda r: last_step(r.permutation(5)), tuple((i,) for i in range(5))),
    "pairs": (lambda r: r.normal(size=(4, 1)) * [1, -1, 1, -1], ((0, 2), (1, 3))),
    "one reward": (lambda rng: rng.normal(size=(6, 1)).repeat(2, 1), ONE),
    "unrelated": (lambda rng: rng.normal([3, -3], size=(6, 2)), ONE),
    "opposite trends": (lambda r: r.normal(size=(9, 2)) + np.arange(9)[:, None] * [1, -1], ONE),
    "paid in turns": (in_turns, ONE),
    "food for one, or for nobody": (forage, ONE),
}


@pytest.mark.parametrize("game", GAMES)
def test_rewards_show_the_sides(game):
    episode, sides = GAMES[game]
    for rng in map(np.random.default_rng, range(5)):
        episodes = [np.asarray(episode(rng), float) for _ in range(128)]
        verdicts = (sides_from_rewards(episodes[:count], count == 128) for count in (8, 16, 32, 64))
        early = next((verdict for verdict in verdicts if verdict.settled), None)
        assert (early or sides_from_rewards(episodes, True)).sides == sides


def test_those_who_mostly_take_from_each_other_are_one_team_with_a_doubt():
    rng = np.random.default_rng(0)
    winners = rng.choice(3, 128, p=[0.45, 0.45, 0.1])
    verdict = sides_from_rewards(
        [last_step(np.eye(3)[i][:2], rng.integers(1, 50)) for i in winners], True
    )
    assert verdict.sides == ONE and verdict.rivals


def test_later_returns_show_sides_only_if_they_never_move_together():
    usual = np.array([-5.0, 0, np.nan])
    assert sides_from_returns(np.array([[-4, -1, 7], [-5, 0, -7]]), usual) == ((0, 2), (1,))
    assert sides_from_returns(np.array([[-4, -1, 7], [-4, 1, 7]]), usual) == ((0, 1, 2),)


class Bids(Team):
    """Once, both hunters earn their lead over the hare, who loses it. A sum favours them."""

    def __init__(self, length=1):
        super().__init__(dict.fromkeys(["hunter_0", "hunter_1", "hare"], (BOX, THREE)), length)

    def lead(self, actions):
        return float(actions["hunter_0"] - actions["hare"])

    def step(self, actions):
        observations, _, *rest = super().step(actions)
        lead = self.lead(actions)
        return observations, {"hunter_0": lead, "hunter_1": lead, "hare": -lead}, *rest


class Rare(Bids):
    """Only a hunter who bids alike twelve times wins, which random play does not."""

    def __init__(self):
        super().__init__(length=12)

    def lead(self, actions):
        self.bids = {actions["hunter_0"]} | (self.bids if self.time > 1 else set())
        return float(self.time == 12 and len(self.bids) == 1)


class Always(nn.Module):
    def __init__(self, choice):
        super().__init__()
        self.logits = nn.Parameter(2 * torch.eye(3)[choice])

    def forward(self, obs):
        return self.logits.expand(len(obs), 3)


def bidding(kind, hunters, hare):
    actors = {"hunter": Always(hunters), "hare": Always(hare)}
    return built(kind, Bids(), actor_network=actors, share_policies=True)


def run(task, out="run", steps=8, **options):
    settings = SMALL_RUN | {"training.evo_steps": 8, "environment.vectorization": "sync"}
    options = {"population": 1, "seed": 0, "network": HEAD, "progress": False, **options}
    once = {"update_epochs": 1}
    return agilerl.train(
        "IPPO", task, steps=steps, out=out, settings=settings, hyperparameters=once, **options
    )


@pytest.mark.parametrize("kind", [IPPO, MADDPG])
def test_each_side_is_scored_against_the_same_random_opponents(kind):
    """A bid of 2 for 0 gains 2 against any opponent, and changes nothing for the other side."""
    teams = [bidding(kind, *bids) for bids in ((0, 0), (0, 2), (2, 2))]
    plain, wary, best = (team.test(Bids(), loop=12, sum_scores=False) for team in teams)
    assert teams[0].sides == [["hunter_0", "hunter_1"], ["hare"]]
    assert (wary - plain).tolist() == pytest.approx([0, 0, 2])
    assert (best - plain).tolist() == pytest.approx([2, 2, 2])
    assert plain.tolist() == pytest.approx([-1, -1, -1], abs=0.6)
    teams[2].sides = "one"
    assert teams[2].test(Bids()) == 0


def test_the_classic_loop_ranks_the_better_hare_higher():
    pop, budget = [bidding(IPPO, 1, hare) for hare in (0, 2)], {"max_steps": 1, "evo_steps": 1}
    _, ((worse, better),) = train_multi_agent_on_policy(
        Bids(), "", "", pop, verbose=False, **budget
    )
    assert better - worse == pytest.approx(2)


def test_a_run_says_what_its_score_is_and_its_champion_is_scored_so_again(caplog):
    result = run(Bids, aggregate="sum")
    assert "opposed interests: hunter_0, hunter_1 against hare" in caplog.text
    assert "sum" in result.measure and "against opponents that act at random" in result.measure
    assert result.score == pytest.approx(sum(result.parts.values()))
    loaded = agilerl.load("run")
    again = agilerl.evaluate(loaded, Bids, episodes=8)
    assert again == agilerl.evaluate(result.best, Bids, episodes=8)
    assert again.mean == pytest.approx(np.mean(list(again.parts.values())))
    alone = agilerl.evaluate(loaded, Bids, episodes=8, sides="one").parts
    assert alone["hare"] == -alone["hunter_0"] and len(loaded.sides) == 2
    with pytest.raises(ValueError, match="keeps its sides"):
        agilerl.resume("run", task=Bids, steps=16, sides="one")


@pytest.mark.slow
def test_sides_that_only_a_policy_brings_out_are_taken_up_and_resume_exactly():
    actor = {"actor_network": Always(1)}
    straight = run(Rare, "straight", 16, **actor)
    assert straight.parts == {"hunter_0": 1, "hunter_1": 1, "hare": 0}
    run(Rare, "stopped", **actor)
    agilerl.resume("stopped", steps=16, task=Rare, progress=False, **actor)
    assert_same(*(RunFolder(out).read_checkpoint() for out in ("straight", "stopped")))


@pytest.mark.parametrize("kind", [IPPO, MADDPG])
def test_random_opponents_obey_masks_and_dictated_actions(kind):
    team = built(kind, Ruled())
    team.sides = "chooser"
    assert team.test(Ruled(), loop=4, sum_scores=False).tolist() == [4, 8]


def test_sides_by_id_prefix_or_text():
    team = IPPO([BOX] * 4, [spaces.Discrete(2)] * 4, ["a_0", "a_1", "b", "c"], net_config=HEAD)
    for given in ("a, b + c", ["a"], [["c", "b"]], "b+c"):
        team.sides = given
        assert team.clone().sides == [["a_0", "a_1"], ["b", "c"]]
    for given, message in (("a,a_1", "a_1 is on two"), ("d", "'d'"), (2, "must be `one`")):
        with pytest.raises(ValueError, match=message):
            team.sides = given
    with pytest.raises(ValueError, match="hrae"):
        run(Bids, "other", sides="hrae")


def test_a_team_of_the_first_format_stays_on_one_side():
    shutil.copytree(Path(__file__).with_name("stored") / "format-1" / "mappo", "run")
    assert len(agilerl.load("run").sides) == 1


def test_each_side_of_the_past_champions_is_the_best_of_its_ranking():
    members, champions = [bidding(IPPO, *bids) for bids in ((2, 0), (0, 1))], PastChampions()
    sides, obs = ((0, 1), (2,)), Bids().reset()[0]
    for generation in range(1, 10):
        champions.begin_ranking()
        champions.note(generation, members, np.array([[[5.0, 3]], [[0, 2]]]), sides)
        champions.note(generation, members, np.array([[[0.0, 0]], [[1, 2]]]), sides)
    assert champions.teams[-1].act(obs) == {"hunter_0": 2, "hunter_1": 2, "hare": 1}
    assert [generation for generation, _ in champions.state_dict()["teams"]] == [1, 3, 5, 8, 9]


def test_a_side_brings_its_inputs_statistics_along():
    teams = [built(IPPO, Bids(), seed=seed, standardise=True) for seed in (0, 1)]
    for team, size in zip(teams, (1, 50), strict=True):
        seen = size * np.random.default_rng(size).random((3, 40, 3))
        team.learner.normalizer.add(team.learner.normalizer.measure(list(seen)))
    mixed, obs = teams[0].clone(), Bids().reset()[0]
    take_sides(mixed, teams[1], [(2,)])

    def logits(team, agent):
        return team.actors[agent](team.preprocess_observation(obs)[agent]).tolist()

    assert logits(mixed, "hare") == logits(teams[1], "hare") != logits(teams[0], "hare")
    assert logits(mixed, "hunter_1") == logits(teams[0], "hunter_1")


@pytest.fixture
def bidders():
    """A population of fixed bids: (1, 1) in its first ranking, and then (2, 0) and (0, 2)."""
    envs = make_vec_env(TeamTask(Bids, Form(), Scoring()), 4, "sync")
    population = OnPolicyTeams([bidding(IPPO, 1, 1)], envs, seed=0, planned_steps=1)
    task = SimpleNamespace(scoring=Scoring(sides="hare"))
    population._find_sides(SimpleNamespace(task=task, manifest={"training": {}}))
    population.evaluate(population.members, 2, "select", [1])
    population.members = [bidding(IPPO, 2, 0), bidding(IPPO, 0, 2)]
    return population


def test_a_ranking_meets_past_champions_and_the_final_score_does_not(bidders):
    first, second = map(average, bidders.evaluate(bidders.members, 6, "select", [2]))
    for score, hunters, hare in ((first, 1, -1), (second, -1, 1)):
        assert score.parts["hunter against past champions"] == hunters
        assert score.parts["hare against past champions"] == hare
    lead = {name: first.parts[name] - second.parts[name] for name in first.parts}
    assert lead["hunter against random play"] == pytest.approx(2)
    assert first - second == pytest.approx((2 + 2 - 2) / 3)
    ((final,),) = bidders.evaluate(bidders.members[:1], 1, "score", [])
    assert list(final.parts) == ["hunter_0", "hunter_1", "hare"]


def test_the_last_champion_takes_each_side_from_its_best_player(bidders):
    champion, obs = bidders.members[0], Bids().reset()[0]
    assert bidders.assemble(champion, 4) is champion  # too short a run to pay for a playoff
    bidders.steps = 10_000
    best = bidders.assemble(champion, 4)
    assert best.act(obs) == {"hunter_0": 2, "hunter_1": 2, "hare": 2} and not best.draws_actions


class Doorway(Team):
    """Two who are alike get through only if they choose differently."""

    def __init__(self):
        super().__init__(dict.fromkeys(["a_0", "a_1"], (BOX, THREE)), length=1)

    def step(self, actions):
        observations, _, *rest = super().step(actions)
        return observations, dict.fromkeys(actions, float(len(set(actions.values())) - 1)), *rest


@pytest.mark.parametrize("algorithm", ["IPPO", "VDN"])
def test_a_champion_that_does_clearly_better_by_drawing_its_actions_does_so(algorithm):
    quick = {"batch_size": 2000, "learn_step": 2000, "lr": 1e-9}
    result = agilerl.train(
        *(algorithm, Doorway),
        steps=6000,
        population=1,
        seed=0,
        out="run",
        progress=False,
        actor_network=Always(0),
        hyperparameters=quick,
        settings={"training.engine": "plain"},
    )
    team, obs = agilerl.load("run", actor_network=Always(0)), Doorway().reset()[0]
    assert team.draws_actions and result.score > 0.1
    assert agilerl.evaluate(team, Doorway, episodes=50).mean > 0.1
    assert len({team.act(obs)["a_0"] for _ in range(50)}) > 1
    assert {team.act(obs, deterministic=True)["a_0"] for _ in range(20)} == {0}


def test_a_run_that_is_given_a_target_later_keeps_its_opponents(caplog):
    run(Bids, steps=16)
    result = agilerl.resume("run", task=Bids, steps=24, target=99, progress=False)
    assert "past champions" in result.measure and "seems to have changed" not in caplog.text
