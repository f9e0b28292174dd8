"""Training that goes on from an adapter."""

import copy
import math

import numpy as np
import peft
import pytest
import torch

import agilerl
import language
from agilerl.algorithms import DPO, GRPO, SFT
from agilerl.hpo import Mutations
from language import agent, experience, gym, shaken

RANK_ONLY = {"no_mut": 0, "rl_hp_mut": 0, "arch_mut": 1}


def started(algorithm, rank, dtype=torch.float32, **options):
    config = peft.LoraConfig(r=rank, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(copy.deepcopy(language.model()).to(dtype), config)
    return agent(algorithm, actor_network=model, lora_config=None, **options)


def rank(member):
    return member.actor.peft_config["default"].r


@pytest.mark.parametrize("seed", range(4))
def test_a_member_that_learns_nothing_stays_at_its_reference_whatever_its_rank(seed):
    start = int(np.random.default_rng(seed).integers(5, 24))
    member = started(DPO, start, (torch.float32, torch.bfloat16)[seed % 2], lr=1e-14)
    env, ranks = gym(DPO), []
    mutations = Mutations(0, 1, 0, 0, 0, 0, rand_seed=seed)
    for _ in range(8):
        ranks.append(rank(mutations.mutation([member])[0]))
        assert member.learn(env.reset())["loss"] == pytest.approx(math.log(2), abs=1e-5)
        assert member.test(env, 2) == 0.5
    assert min(ranks) >= start and (np.diff(ranks) < 0).any()


def test_the_first_kl_is_zero_even_where_a_lower_rank_is_allowed():
    member = started(GRPO, 12, net_config={"min_rank": 3}, beta=0.2, group_size=3)
    assert member.networks()["adapter"].remove_rank() is None
    assert member.learn(experience(member, gym(GRPO)))["kl"] == 0
    assert member.networks()["adapter"].remove_rank() and rank(member) == 6


def test_every_member_of_a_run_starts_as_the_earlier_champion():
    options = {"model_name": language.saved_model(), "lora_config": {"r": 10}}
    shaken(SFT(**options), size=0.2).save_checkpoint("earlier")
    run = agilerl.train(
        "SFT",
        language.rows(),
        model="earlier",
        population=5,
        steps=30,
        seed=1,
        hyperparameters={"lr": 1e-14},
        settings={"training.evo_steps": 2, "mutation.probabilities": RANK_ONLY},
        progress=False,
    )
    members = [member for row in run.journal for member in row["members"]]
    assert len({member["parameters"] for member in members}) > 1
    assert np.ptp([member["fitness"] for member in members]) < 1e-5
