"""Every algorithm keeps the contract, and the contract catches one that does not."""

import pytest
from gymnasium import spaces

from agilerl import testing
from agilerl.algorithms import DQN, PPO
from agilerl.plugin_api import Phase
from agilerl.plugins._registry import registry

MIXED = spaces.Dict(
    move=spaces.Box(-2, 2, (2,)),
    tool=spaces.Tuple([spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)]),
)
CASES = {entry.name: (entry.name, {}) for _, entry in registry().entries("algorithm")} | {
    "recurrent PPO": ("PPO", {"hyperparameters": {"recurrent": True, "max_seq_len": 3}}),
    "mixed shared PPO": (
        "PPO",
        {"action_space": MIXED, "hyperparameters": {"share_encoders": True, "target_kl": 0.05}},
    ),
    "shared DDPG": ("DDPG", {"hyperparameters": {"share_encoders": True}}),
}


@pytest.mark.parametrize("check", testing.CHECKS, ids=lambda check: check.__name__)
@pytest.mark.parametrize("case", CASES)
def test_contract(case, check):
    name, options = CASES[case]
    check(name, **options)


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
        agent._learner.adam_steps["loss"] = 0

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
