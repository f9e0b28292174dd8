"""Every algorithm keeps the contract, and the contract catches one that does not."""

import numpy as np
import pytest
from gymnasium import spaces

import agilerl
from agilerl import testing
from agilerl.algorithms import DQN, PPO
from agilerl.hpo.mutation import Mutations
from agilerl.plugin_api import Phase
from agilerl.plugins.registry import registry
from support import FOR_DATASETS, ON_GYMNASIUM, SMALL_RUN, with_slow

MIXED = spaces.Dict(
    move=spaces.Box(-2, 2, (2,)),
    tool=spaces.Tuple([spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)]),
)
CASES = {name: (name, {}) for name in ON_GYMNASIUM} | {
    "recurrent PPO": ("PPO", {"hyperparameters": {"recurrent": True, "max_seq_len": 3}}),
    "mixed shared PPO": (
        "PPO",
        {"action_space": MIXED, "hyperparameters": {"share_encoders": True, "target_kl": 0.05}},
    ),
    "shared DDPG": ("DDPG", {"hyperparameters": {"share_encoders": True}}),
}
CASES |= {name: (name, {"hyperparameters": {"batch_size": 16}}) for name in FOR_DATASETS}
OF_STATE = [check for check in testing.CHECKS if check is not testing.check_engines]


@pytest.mark.parametrize("path", ["compiled", pytest.param("stacked", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "case", with_slow(CASES, "DDPG", "CQN", "shared DDPG", "mixed shared PPO", "TD3BC")
)
def test_the_engines_agree(case, path):
    name, options = CASES[case]
    testing.check_engines(name, (path,), **options)


@pytest.mark.parametrize("check", OF_STATE, ids=lambda check: check.__name__)
@pytest.mark.parametrize("case", with_slow(CASES, "DDPG", "shared DDPG", "TD3BC", "ContinuousCQL"))
def test_contract(case, check):
    name, options = CASES[case]
    if name in FOR_DATASETS:  # a step is an update
        options = options | {"settings": {"training.evo_steps": 32}}
    elif check is not testing.check_learns:  # the others need only a few updates
        few = {"update_epochs": 2} if name == "PPO" else {"learn_step": 16}
        options = options | {"hyperparameters": few | options.get("hyperparameters", {})}
    check(name, **options)


@pytest.mark.parametrize("name", ["RainbowDQN", "CQN", "TD3", "SAC", "PPO"])
def test_a_batch_of_one_gives_a_finite_loss_and_moments_fit_after_mutations(name):
    task = "Pendulum-v1" if name in ("TD3", "SAC") else "CartPole-v1"
    settings = SMALL_RUN | {"training.eval_steps": 2, "training.evo_steps": 3}
    options = {"steps": 3, "population": 1, "seed": 0, "settings": settings, "progress": False}
    run = agilerl.train(name, task, hyperparameters={"batch_size": 1}, **options)
    assert np.isfinite(list(run.journal[0]["members"][0]["metrics"].values())).all()
    for _ in range(20):
        Mutations(0, 1, 0.3, 0, 0, 0).mutation([agent := run.best])
    for slot, moments in agent.learner.optimizer_state.items():
        live = agent.networks()[slot[1]].named_parameters()
        assert {k: v.shape[1:] for k, v in moments.items()} == {k: p.shape for k, p in live}


@pytest.mark.parametrize("name", with_slow(["RainbowDQN", "PPO"], "RainbowDQN"))
def test_a_compiled_run_resumes_exactly(name):
    probabilities = {"mutation.probabilities.rl_hp_mut": 1}
    testing.check_resumes(name, engine="compiled", settings=probabilities)


def test_an_algorithm_that_learns_the_opposite_is_caught(monkeypatch):
    def loss(networks, batch, hp):
        return (
            networks.actor(batch.obs).gather(1, batch.action[:, None])[:, 0] + batch.reward
        ) ** 2

    monkeypatch.setattr(DQN, "phases", (Phase("loss", ("actor",), loss),))
    with pytest.raises(AssertionError, match="on the probe"):
        testing.check_learns("DQN", steps=200)


def test_state_that_is_not_saved_is_caught(monkeypatch):
    load = PPO.load_state_dict

    def forgetful(agent, state):
        load(agent, state)
        agent.learner.steps["loss"] = 0

    monkeypatch.setattr(PPO, "load_state_dict", forgetful)
    with pytest.raises(AssertionError, match="adam_steps"):
        testing.check_clones("PPO")


def test_the_probe_pays_by_cue_and_refuses_illegal_actions():
    env = testing.Probe(spaces.Discrete(4), spaces.Box(0, 4, (1,)))
    cue, _ = env.reset(seed=0)
    right = {3: 3.0, 0: 1.0}
    cue, reward, *_ = env.step([right[cue]])
    assert (reward, *env.step([2.0])[1:3]) == (0.5, 0.25, True)
    with pytest.raises(AssertionError, match="is not in"):
        env.step([4.5])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("check", "name"),
    [
        *((testing.check_mutation, entry.name) for _, entry in registry().entries("mutation")),
        *((testing.check_strategy, entry.name) for _, entry in registry().entries("selection")),
        (testing.check_block, "simba"),
        (testing.check_environment, "CartPole-v1"),
    ],
)
def test_the_cores_other_parts_keep_their_contracts(check, name):
    check(name)
