"""Training that goes on from an adapter."""

import copy
import math
import shutil
from pathlib import Path

import numpy as np
import peft
import pytest
import torch

import agilerl
import language
from agilerl.algorithms import DPO, GRPO, SFT
from agilerl.hpo import Mutations
from language import agent, experience, gym, shaken
from support import assert_same

TOKENS = torch.arange(6, 18)[None]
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
        ranks.append(mutations.mutation([member])[0].networks()["adapter"].lora.rank)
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


def earlier(**options):
    member = shaken(SFT(model_name=language.saved_model(), **options))
    member.save_checkpoint("earlier/best")
    return member.actor(TOKENS).logits


@pytest.mark.parametrize(
    "file",
    ["agent.safetensors", "adapter/adapter_model.safetensors", "adapter/adapter_config.json"],
)
def test_either_copy_of_an_earlier_champion_will_do(file, caplog):
    expected, path = earlier(), Path("earlier/best", file)
    content = bytearray(path.read_bytes())
    content[-2] ^= 64
    path.write_bytes(content)
    assert_same(DPO(model_name="earlier").actor(TOKENS).logits, expected)
    assert ("is damaged" in caplog.text) == (file == "agent.safetensors")


def test_an_earlier_champion_brings_the_settings_of_its_model():
    expected = earlier(model_config={"rms_norm_eps": 0.3})
    assert_same(GRPO(model_name="earlier").actor(TOKENS).logits, expected)


def test_an_earlier_champion_whose_base_has_changed_gets_a_notice(caplog):
    earlier()
    language.model(seed=1).save_pretrained("tiny")
    DPO(model_name="earlier")
    assert "other base weights" in caplog.text


@pytest.mark.parametrize("pattern", ["best/*.*", "best/adapter/*", "checkpoints/*2.*", "*.jsonl"])
def test_a_run_goes_on_past_a_damaged_file_of_its_own(pattern):
    options = {"model": language.saved_model(), "population": 1, "seed": 0, "progress": False}
    options |= {"settings": {"training.evo_steps": 2}}
    agilerl.train("SFT", language.rows(), steps=4, out="run", **options)
    for file in (damaged := list(Path("run").glob(pattern))):
        file.write_bytes(file.read_bytes()[:40])
    run = agilerl.resume("run", task=language.rows(), steps=6, progress=False)
    assert damaged and run.steps == 6
    for source in ("run", "run/best/adapter"):
        assert_same(SFT(model_name=source).actor(TOKENS).logits, run.best.actor(TOKENS).logits)


def test_a_later_run_tells_of_another_template_and_outlives_the_earlier_one(caplog):
    options = {"population": 1, "steps": 2, "seed": 0, "progress": False}
    data, model = language.rows(), language.saved_model()
    agilerl.train("SFT", data, model=model, template="add {question}", out="first", **options)
    agilerl.train("DPO", data, model="first", template="add {question}", **options)
    assert "another" not in caplog.text
    agilerl.train("DPO", data, model="first", out="second", **options)
    assert "trained with another template than" in caplog.text
    shutil.rmtree("first")
    assert agilerl.resume("second", task=data, model=model, steps=4, progress=False).steps == 4
