import numpy as np
import pytest
import torch
from torch import nn

from agilerl.algorithms import DQN
from agilerl.algorithms.core.registry import Choice, HyperparameterConfig, RLParameter
from agilerl.hpo import Mutations, TournamentSelection
from agilerl.hpo.evolution import Evolution
from agilerl.hpo.mutations import Mutator
from agilerl.hpo.strategies import Tournament
from agilerl.modules import EvolvableModule
from agilerl.modules.base import mutation
from agilerl.plugin_api import Hyperparameter
from agilerl.protocols import MutationSettings
from support import BOX, FOUR, assert_same, dqn, random_batch, trained

ROOMY = {"latent_dim": 16, "encoder_config": {"hidden_size": [32, 24], "layer_norm": True}}
KINDS = ["architecture", "parameters", "activation", "rl_hp"]


def only(kind, **options):
    weights = {name: float(name == kind) for name in ["no_mutation", *KINDS]}
    return Mutations(**weights, **{"new_layer_prob": 0.5, "rand_seed": 0, **options})


def scored(*fitnesses):
    members = DQN.population(len(fitnesses), BOX, FOUR, seed=0)
    for member, fitness in zip(members, fitnesses, strict=True):
        member.fitness = list(np.ravel(fitness))
    return members


@pytest.mark.parametrize("kind", KINDS)
def test_each_mutation_then_learn_save_load(kind):
    agent, mutations = trained(dqn(net_config=ROOMY)), only(kind)
    for _ in range(25):
        mutations.mutation([agent])
        assert agent.mut != "None"
        shapes = {name: p.shape for name, p in agent.actor.named_parameters()}
        assert {
            k: v.shape[1:] for k, v in agent.learner.optimizer_state["loss", "actor"].items()
        } == shapes
        assert agent.actor_target.init_dict == agent.actor.init_dict
        before = [parameter.clone() for parameter in agent.actor.parameters()]
        trained(agent, 2)
        assert not any(map(torch.equal, before, agent.actor.parameters()))
    agent.save_checkpoint("agent")
    assert_same(trained(DQN.load("agent")).state_dict(), trained(agent).state_dict())


def test_growth_keeps_the_targets_own_function_and_adams_state():
    agent, x = trained(dqn(net_config=ROOMY), 20), torch.randn(9, 5)
    target, old = agent.actor_target(x), agent.state_dict()["moments"]["loss/actor"]
    agent.actor.encoder.add_node(0, 8)
    agent.actor.add_latent_node(4)
    agent.actor.head.add_layer()
    torch.testing.assert_close(agent.actor_target(x), target, atol=1e-5, rtol=0)
    new = agent.learner.optimizer_state["loss", "actor"]
    for name, moments in old.items():
        assert torch.equal(new[name][tuple(map(slice, moments.shape))], moments)
    assert agent.learner.steps == {"loss": 20}
    before = agent.actor.head.hidden[1].gate.clone()
    agent.learn(random_batch())
    assert (agent.actor.head.hidden[1].gate - before).abs().max() < 3 * agent.lr


def test_shrinking_takes_the_same_units_from_target_and_moments():
    agent = trained(dqn())
    weight, moments = agent.actor_target.head.output.weight, agent.state_dict()["moments"]
    removed = agent.actor.head.remove_node(numb_new_nodes=10)["units"]
    kept = [unit for unit in range(64) if unit not in removed]
    assert torch.equal(agent.actor_target.head.output.weight, weight[:, kept])
    assert torch.equal(
        agent.learner.optimizer_state["loss", "actor"]["head.output.weight"],
        moments["loss/actor"]["head.output.weight"][:, :, kept],
    )


class Tower(EvolvableModule):
    """A stranger's evolvable module."""

    def __init__(self, depth=1):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(5, 4), *(nn.Linear(4, 4) for _ in range(depth - 1)))

    @property
    def init_dict(self):
        return {"depth": len(self.layers)}

    def forward(self, x):
        return self.layers(x)

    @mutation("layer")
    def deepen(self, seed=None):
        self.layers.append(nn.Linear(4, 4))
        nn.init.eye_(self.layers[-1].weight), nn.init.zeros_(self.layers[-1].bias)
        return {}


def test_a_strangers_module_evolves_and_reloads():
    (agent,) = only("architecture").mutation([trained(dqn(actor_network=Tower()))])
    assert len(agent.actor.layers) == len(trained(agent.clone()).actor_target.layers) == 2
    agent.save_checkpoint("tower")
    assert_same(DQN.load("tower", actor_network=Tower()).state_dict(), agent.state_dict())


def test_a_mutation_that_cannot_apply_is_recorded_as_skipped():
    (agent,) = only("architecture").mutation([dqn(actor_network=nn.Linear(5, 4))])
    assert (agent.mut, agent.lineage["mutation"]) == ("None", {"kind": "arch_mut", "skipped": True})


def test_a_hyperparameter_mutation_moves_one_by_its_factor_and_records_it():
    config = HyperparameterConfig(lr=RLParameter(1e-5, 1e-3, shrink_factor=0.5))
    (agent,) = only("rl_hp").mutation([dqn(lr=1e-3, hp_config=config)])
    assert agent.hyperparameters() == dqn(lr=5e-4).hyperparameters()
    assert (agent.mut, agent.lineage["mutation"]["changes"]) == ("lr", {"lr": [1e-3, 5e-4]})


def test_the_elite_can_be_spared():
    members = only("rl_hp", mutate_elite=False).mutation(scored(1, 2))
    assert [member.mut == "None" for member in members] == [True, False]


@pytest.mark.parametrize(
    ("values", "start"),
    [
        (RLParameter(1, 3, dtype=int), 1),
        (RLParameter(0, 5, dtype=int), 0),
        (RLParameter(0, 1), 0.0),
        (RLParameter(-2, -1), -1.5),
        (RLParameter(-1, 1), 0.01),
        (RLParameter(0.9, 0.999, scale="horizon"), 0.999),
        (RLParameter(1e-4, 1e-3), 50.0),
        (RLParameter(1, 2, shrink_factor=1), 2.0),
    ],
    ids=str,
)
def test_odd_ranges_stay_legal_and_can_always_move(values, start):
    rng, walk = np.random.default_rng(0), [start]
    for _ in range(400):
        walk.append(values.perturb(walk[-1], rng))
    draws = [values.at(quantile) for quantile in np.linspace(0, 1, 50)]
    assert all(values.min <= v <= values.max and type(v) is values.dtype for v in walk[1:] + draws)
    assert (draws[0], draws[-1]) == pytest.approx((values.min, values.max))
    if values.shrink_factor < 1:
        assert np.diff(walk).all()


def test_categorical_and_array_hyperparameters():
    class Weighted(DQN):
        weights = Hyperparameter(
            [1.0, 2.0], "", low=0, search=RLParameter(0.1, 9, dtype=np.ndarray)
        )

    agent = Weighted(BOX, FOUR, hp_config={"weights": Weighted.weights.search})
    only("rl_hp").mutation([agent])
    assert agent.weights[0] in (0.8, 1.2) and agent.weights[1] in (1.6, 2.4)
    agent.hp_config = HyperparameterConfig(double=Choice([True, False]))
    assert only("rl_hp").mutation([agent.clone()])[0].double is False


@pytest.mark.parametrize(
    ("declare", "cause"),
    [
        (lambda: RLParameter(2, 1), "above its max"),
        (lambda: RLParameter(0, float("inf")), "finite"),
        (lambda: RLParameter(0.1, 0.9, dtype=int), "no whole number"),
        (lambda: RLParameter(1, 2, shrink_factor=1.5), "shrink_factor"),
        (lambda: RLParameter(0, 2, scale="log"), "above 0"),
        (lambda: Choice([]), "list of values"),
        (lambda: HyperparameterConfig(lr=0.1), "must be an RLParameter"),
        (lambda: dqn(hp_config=HyperparameterConfig(gamma=RLParameter(0.5, 2))), "at most 1"),
        (lambda: dqn(hp_config=HyperparameterConfig(taus=RLParameter(0.5, 1))), "mean 'tau'"),
        (lambda: Mutations(0, 0, 0.5, 0, 0, 0), "above 0"),
        (lambda: Mutations(1, -1, 0.5, 0, 0, 0), "architecture must be at least 0"),
        (lambda: only("activation", activation_selection=["Nope"]), "Unknown activation"),
        (lambda: TournamentSelection(0, True, 4), "tournament_size"),
        (lambda: TournamentSelection(2, True, 1).select([dqn()]), "no fitness yet"),
    ],
)
def test_nonsense_is_refused_when_it_is_declared(declare, cause):
    with pytest.raises(ValueError, match=cause):
        declare()


def test_selection_ranks_by_the_recent_mean_and_returns_copies():
    members = scored([9, 9, 0], [0, 4, 6], [99, 0, 8])
    elite, chosen = TournamentSelection(2, True, 5, eval_loop=2).select(members)
    assert elite.index == chosen[0].index == 1
    assert len({member.index for member in chosen}) == len(chosen) == 5
    assert not {id(member.actor) for member in members} & {id(m.actor) for m in [elite, *chosen]}
    assert all(member.lineage["parent"] != 2 for member in chosen)


@pytest.mark.parametrize("size", [1, 2, 9])
@pytest.mark.parametrize("elitism", [True, False])
def test_a_member_that_diverged_never_goes_on(size, elitism):
    members = scored(np.nan, -5, np.inf, -1e9, 100)
    with torch.no_grad():
        members[4].actor.head.output.bias[0] = torch.nan
    for _ in range(10):
        elite, chosen = TournamentSelection(size, elitism, 5).select(members)
        assert elite.index == 1
        assert {member.lineage["parent"] for member in chosen} <= {1, 3}


def test_a_tournament_of_one_is_a_random_draw():
    members, rng = scored(1, 2, 3), np.random.default_rng(0)
    assert {Tournament(1).parents(members, rng)[2] for _ in range(40)} == {0, 1, 2}


def test_only_copies_are_mutated_and_only_the_worst_places_turn_over():
    members = scored(*range(8))
    evolution = Evolution(Tournament(8, turnover=0.25), Mutator({"rl_hp_mut": 1}))
    children = evolution.next_generation([], members, 1, 8).members
    assert [child.index for child in children] == [7, 6, 5, 4, 3, 2, 8, 9]
    assert [child.lineage["parent"] for child in children[6:]] == [7, 7]
    changed = [child.hyperparameters() != members[0].hyperparameters() for child in children]
    assert changed == [False] * 6 + [True] * 2


def test_the_first_generation_is_a_latin_hypercube_with_one_default_member():
    config = HyperparameterConfig(lr=RLParameter(1e-8, 1), gamma=RLParameter(0, 0.8))
    members = DQN.population(9, BOX, FOUR, hp_config=config)
    Mutator({"arch_mut": 1}, MutationSettings()).spread(members, np.random.default_rng(0))
    assert members[0].hyperparameters() == dqn().hyperparameters()
    assert sorted(int(-np.log10(member.lr)) for member in members[1:]) == list(range(8))
    assert sorted(int(member.gamma * 10) for member in members[1:]) == list(range(8))
    assert len({sum(p.numel() for p in member.actor.parameters()) for member in members}) > 2
