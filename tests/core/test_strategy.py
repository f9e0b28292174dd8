"""Strategies: what they see of a run, and what becomes of their proposals."""

import dataclasses
import json
import math
from pathlib import Path

import pytest

import agilerl
from agilerl.errors import UsageError
from agilerl.hpo.evolution import Evolution
from agilerl.protocols import DRAW_MUTATION, Proposal, Share
from agilerl.training.loop import Loop, Plan
from support import assert_same_runs, dqn, quick


def train(strategy, out, generations):
    """Three members, and 120 steps in a generation."""
    settings = {"training.evo_steps": 40, "training.eval_steps": 10}
    options = {"hyperparameters": {"learn_step": 10, "batch_size": 8}, "population": 3}
    steps = 120 * generations
    return quick("DQN", "CartPole-v1", steps, settings, selection=strategy, out=out, **options)


class Cumulative:
    """Every past generation decides the copy's learning rate, and who gets the larger share."""

    def __init__(self, unequal=False):
        self.unequal = unequal

    def propose(self, history, members, rng):
        assert [row.generation for row in history] == list(range(1, len(history) + 1))
        assert [m.index for m in history[-1].members] == [m.index for m in members]
        total = sum(m.fitness + m.hyperparameters["lr"] for row in history for m in row.members)
        large = Share(steps=2, updates=4) if self.unequal else Share()
        return [
            Proposal(int(total) % 3, share=large),
            Proposal(0, hyperparameters={"lr": 1e-3 / total}),
            Proposal(0, mutation=DRAW_MUTATION),
        ]


@pytest.mark.parametrize("unequal", [False, True])
def test_a_strategy_that_reads_the_history_resumes_exactly(unequal):
    strategy = Cumulative(unequal)
    run = train(strategy, "straight", 4)
    train(strategy, "stopped", 2)
    agilerl.resume("stopped", steps=480, selection=Cumulative(unequal), progress=False)
    assert_same_runs("straight", "stopped")
    first, second = (row["members"] for row in run.journal[:2])
    total = sum(member["fitness"] + member["hyperparameters"]["lr"] for member in first)
    assert second[1]["hyperparameters"]["lr"] == pytest.approx(1e-3 / total)
    assert second[0].get("share") == ({"steps": 1.5, "updates": 2.0} if unequal else None)


def test_shares_divide_the_steps_and_the_updates():
    seen = []

    class Unequal:
        def propose(self, history, members, rng):
            seen.append([(member.steps[-1], member.updates) for member in members])
            shares = [Share(4, 0), Share(1, 1), Share(1, 2)]
            return [Proposal(i, share=share) for i, share in enumerate(shares)]

    train(Unequal(), "run", 3)
    # With equal shares each takes 40 steps, and an update for every 10 of them.
    gained = [(b[0] - a[0], b[1] - a[1]) for a, b in zip(*seen, strict=True)]
    assert gained == [(80, 0), (20, 4), (20, 8)]


def test_a_strategy_is_warned_of_generations_that_the_journal_has_lost(caplog):
    class Counting:
        def propose(self, history, members, rng):
            assert len(history) == 1
            return list(map(Proposal, range(3)))

    train(Counting(), "run", 2)
    journal = Path("run/journal.jsonl")
    rows = journal.read_text().splitlines(keepends=True)
    journal.write_text("".join(row for row in rows if json.loads(row).get("generation") != 1))
    agilerl.resume("run", steps=360, selection=Counting(), progress=False)
    assert "The journal has lost 1 of its generations" in caplog.text


class Scored:
    """A population with only the released protocol. A member scores its index, and 1 scores NaN."""

    def __init__(self):
        self.members = [dqn(index=index) for index in range(3)]
        self.steps = self.evaluation_steps = self.updates = 0

    def train(self, steps):
        self.steps += steps
        return [{"loss": [0.5]}] * len(self.members)

    def evaluate(self, agents, episodes, purpose, key):
        return [[math.nan if agent.index == 1 else agent.index] * episodes for agent in agents]


class Fixed:
    def __init__(self, proposals):
        self.proposals, self.seen = proposals, []

    def propose(self, history, members, rng):
        self.seen = list(history)
        return self.proposals


def next_members(strategy):
    """The second generation of a loop with no folder."""
    loop = Loop(Scored(), Evolution(strategy), Plan(60, 30, 1, None, False, 1))
    loop.run(lambda: None)
    return loop.population.members


def test_the_history_is_typed_and_read_only():
    next_members(strategy := Fixed(list(map(Proposal, range(3)))))
    (row,) = strategy.seen
    assert (row.generation, row.steps, row.champion) == (1, 30, None)
    assert [member.fitness for member in row.members] == [0, -math.inf, 2]
    assert (row.members[0].share, row.members[0].metrics["loss"]) == (Share(), (0.5,))
    with pytest.raises(dataclasses.FrozenInstanceError):
        row.steps = 0
    with pytest.raises(TypeError):
        row.members[0].hyperparameters["lr"] = 1


def test_each_kind_of_change_is_made_and_recorded():
    def halve_tau(agent, rng, settings):
        agent.tau /= 2
        return {"factor": 0.5}

    start = dqn()
    kept, copied, grown = next_members(
        Fixed(
            [
                Proposal(2, hyperparameters={"lr": 0.25}),
                Proposal(2, mutation=halve_tau, hyperparameters={"gamma": 0.5}),
                Proposal(0, mutation="arch_mut"),
            ]
        )
    )
    assert [(m.index, m.lineage["parent"]) for m in (kept, copied, grown)] == [
        (2, 2),
        (3, 2),
        (0, 0),
    ]
    assert kept.lineage["mutation"] == {"kind": "rl_hp_mut", "changes": {"lr": [start.lr, 0.25]}}
    assert (copied.lr, copied.tau, copied.mut) == (start.lr, start.tau / 2, "halve_tau+gamma")
    assert copied.lineage["mutation"] == {
        "kind": "halve_tau",
        "factor": 0.5,
        "changes": {"gamma": [start.gamma, 0.5]},
    }
    assert grown.lineage["mutation"]["kind"] == "arch_mut"


def test_an_agent_that_the_strategy_built_is_taken_as_it_is():
    fresh = dqn(index=7)
    assert next_members(Fixed([Proposal(0), Proposal(0), Proposal(agent=fresh)]))[2] is fresh


def test_a_copy_gets_no_index_that_a_built_agent_has():
    proposals = [Proposal(0), Proposal(0), Proposal(agent=dqn(index=3))]
    assert [member.index for member in next_members(Fixed(proposals))] == [0, 4, 3]


def test_an_initializer_replaces_the_first_spread():
    class Alike(Fixed):
        def initialize(self, members, rng):
            members[2].lr = 0.25

    (row,) = train(Alike([]), "run", 1).journal
    assert [m["hyperparameters"]["lr"] for m in row["members"]] == [dqn().lr, dqn().lr, 0.25]


@pytest.mark.parametrize(
    ("proposals", "message"),
    [
        ([0, 1], "a list of Proposal objects"),
        ([], "for each of 1 to 3"),
        ([Proposal(0)] * 4, "for each of 1 to 3"),
        ([Proposal(3)], "one of the 3 members"),
        ([Proposal()], "either a parent or an agent"),
        ([Proposal(0, mutation="arch_mutt")], "Did you mean 'arch_mut'"),
        ([Proposal(0, hyperparameters={"gama": 0.5})], "Did you mean 'gamma'"),
        ([Proposal(0, share=Share(steps=-1))], "share of the steps must be at least 0"),
        ([Proposal(0, share=Share(updates=0))], "share of the updates must be above 0"),
        ([Proposal(0), Proposal(1, share=Share(2))], "Scored trains all its members alike"),
    ],
)
def test_what_cannot_be_done_is_refused(proposals, message):
    with pytest.raises(UsageError, match=message):
        next_members(Fixed(proposals))
