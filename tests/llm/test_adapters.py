"""Members as adapters on one model: rank, references, clones and files."""

import copy
import math
import pickle
import random
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers

import language
from agilerl.algorithms import CISPO, DPO, GRPO, GSPO, SFT
from agilerl.hpo import Mutations
from agilerl.plugin_api import UsageError
from language import agent, experience, gym, saved_model, shaken
from support import assert_same

TOKENS = torch.arange(6, 30).view(2, 12)
KINDS = ["no_mutation", "architecture", "parameters", "activation", "rl_hp"]


@torch.no_grad()
def logits(model):
    return model(input_ids=TOKENS).logits


def small(algorithm, **options):
    return agent(algorithm, **({} if algorithm in (DPO, SFT) else {"group_size": 3}) | options)


def trained(member, steps=1):
    env = gym(type(member), data_batch_size_per_gpu=2)
    for _ in range(steps):
        member.learn(experience(member, env))
    return member


def adapter(member):
    return member.networks()["adapter"]


def lora_layers(member):
    return [m for m in member.actor.modules() if isinstance(m, peft.tuners.lora.LoraLayer)]


def rank(member):
    return member.actor.peft_config["default"].r


def mutated(member, kind, seed=0):
    weights = {name: float(name == kind) for name in KINDS}
    return Mutations(**weights, new_layer_prob=0.5, rand_seed=seed).mutation([member])[0]


def peft_model(base=None, **options):
    config = peft.LoraConfig(r=8, init_lora_weights=False, **options)
    return peft.get_peft_model(base or copy.deepcopy(language.model("llama")), config)


def test_adding_rank_keeps_the_function_and_the_new_weights_learn_at_the_usual_pace():
    member = trained(small(SFT, lr=1e-3), 20)
    before = logits(member.actor)
    adapter(member).add_rank()
    assert rank(member) == 8
    assert_same(logits(member.actor), before, atol=1e-5)
    for step in range(4):
        weights = copy.deepcopy(adapter(member))
        trained(member)
        for new, old in zip(adapter(member).parameters(), weights.parameters(), strict=True):
            assert (new - old).abs().max() < 2 * member.lr
            assert step == 0 or (new != old).float().mean() > 0.95


@pytest.mark.parametrize("history", ["trained", "just grown", "new"])
def test_removing_rank_leaves_the_truncated_svd_and_takes_no_oversized_step(history):
    member = small(SFT, lr=1e-3, lora_config={"r": 4 if history == "just grown" else 8})
    trained(member, 0 if history == "new" else 10)
    if history == "just grown":
        adapter(member).add_rank()
    changes = [layer.get_delta_weight("default").detach() for layer in lora_layers(member)]
    adapter(member).remove_rank()
    assert rank(member) == 4
    for layer, (u, s, vh) in zip(lora_layers(member), map(torch.linalg.svd, changes), strict=True):
        assert_same(layer.get_delta_weight("default"), u[:, :4] * s[:4] @ vh[:4], atol=1e-5)
    weights = copy.deepcopy(adapter(member))
    trained(member)
    pairs = zip(adapter(member).parameters(), weights.parameters(), strict=True)
    assert 0 < max((new - old).abs().max() for new, old in pairs) < 3 * member.lr


def test_rank_stays_within_its_bounds_even_beyond_the_width_of_a_layer():
    member = small(SFT, lora_config=None, net_config={"r": 12, "min_rank": 5, "max_rank": 40})
    ranks = []
    for change in ["add_rank"] * 3 + ["remove_rank"] * 4:
        getattr(adapter(trained(member)), change)()
        ranks.append(adapter(member).lora.rank)
    assert ranks == [24, 40, 40, 20, 10, 5, 5] and trained(member).is_finite()
    with pytest.raises(UsageError, match="min_rank"):
        small(SFT, lora_config=None, net_config={"r": 4, "min_rank": 8})


@pytest.mark.parametrize("algorithm", [GRPO, GSPO, CISPO, DPO, SFT])
@pytest.mark.parametrize("kind", KINDS[1:])
def test_a_mutated_clone_learns_saves_and_loads_and_its_parent_is_unchanged(algorithm, kind):
    parent = trained(small(algorithm, lora_config={"r": 8}, lr=1e-4))
    state = copy.deepcopy(parent.state_dict())
    child = mutated(parent.clone(1), kind, seed=len(algorithm.algo))
    changed = {
        "architecture": adapter(child).lora.rank != 8,
        "parameters": not adapter(child).lora.equals(adapter(parent).lora),
        "activation": child.mut == "None",  # an adapter has none
        "rl_hp": child.hyperparameters() != parent.hyperparameters(),
    }
    assert changed[kind]
    weights = copy.deepcopy(adapter(child))
    trained(child).save_checkpoint("child")
    assert not any(map(torch.equal, adapter(child).parameters(), weights.parameters()))
    assert_same(
        algorithm.load("child", model=language.model("llama")).state_dict(), child.state_dict()
    )
    assert_same(parent.state_dict(), state)


@pytest.mark.parametrize("algorithm", [GRPO, DPO])
@pytest.mark.parametrize("share_prompts", [True, False])
def test_a_diverged_member_harms_nobody(algorithm, share_prompts):
    member = shaken(small(algorithm, beta=0.1, share_prompts=share_prompts))
    expected = trained(member.clone()).state_dict()
    member.clean_up()
    diverged = shaken(member.clone(), size=math.nan)
    trained(diverged).test(gym(algorithm))
    assert not diverged.is_finite()
    assert_same(trained(member).state_dict(), expected)


@pytest.mark.parametrize("change", ["add_rank", "remove_rank"])
def test_changing_the_rank_of_a_diverged_member_does_not_stop_the_rest(change):
    diverged = shaken(small(SFT, lora_config={"r": 8}), size=math.nan)
    getattr(adapter(diverged), change)()
    assert not diverged.is_finite()


@pytest.mark.parametrize("algorithm", [GRPO, DPO])
@pytest.mark.parametrize("given", ["object", "folder"])
def test_a_trained_adapter_is_the_start_and_stays_the_reference(algorithm, given):
    start = peft_model(transformers.AutoModelForCausalLM.from_pretrained(saved_model()))
    start.save_pretrained("start")
    source = {"actor_network": start if given == "object" else None, "model_name": "start"}
    member = small(algorithm, **source, lora_config=None, beta=0.5)
    assert_same(logits(member.actor), logits(start), atol=1e-5)
    metric, first = ("kl", 0) if algorithm is GRPO else ("loss", math.log(2))
    batch = experience(member, gym(algorithm))
    grown = member.clone()
    adapter(grown).add_rank()  # which has to compute the reference
    assert grown.learn(batch)[metric] == pytest.approx(first, abs=1e-5)
    assert member.learn(batch)[metric] == pytest.approx(first)
    assert member.learn(batch)[metric] != pytest.approx(first, abs=1e-3)
    fresh = small(algorithm, actor_network=start, lora_config=None)
    assert_same(member.state_dict()["reference"], fresh.state_dict()["adapter"]["lora"])


def test_set_reference_policy_renews_the_reference_once_for_each_pass():
    member, batch = shaken(small(DPO)), gym(DPO).reset()

    def is_at_reference(renew):
        member.set_reference_policy(renew)
        return member.learn(batch)["loss"] == pytest.approx(math.log(2))

    assert list(map(is_at_reference, [0, 1, 1, 2, None, 2])) == [0, 1, 0, 1, 1, 0]


def test_a_dpo_member_that_only_grew_still_ties_with_its_start():
    member = small(DPO, actor_network=peft_model(target_modules="all-linear"), lora_config=None)
    adapter(member).add_rank()
    pairs = [gym(DPO, test=[row]) for row in language.rows(4)]
    assert [member.test(pair) for pair in pairs] == [0.5] * 4


@pytest.mark.parametrize(
    ("family", "options", "change"),
    [
        ("llama", {"target_modules": "all-linear"}, "add_rank"),
        ("gpt2", {"target_modules": "all-linear"}, "remove_rank"),
        ("llama", {"target_modules": ["q_proj", "down_proj"], "use_rslora": True}, "remove_rank"),
        ("llama", {"target_modules": ["v_proj"], "layers_to_transform": [1]}, "add_rank"),
        ("llama", {"target_modules": "all-linear", "exclude_modules": ["up_proj"]}, "add_rank"),
        ("gpt2", {"target_modules": ["attn.c_proj"], "use_rslora": True}, "add_rank"),
    ],
)
def test_plain_peft_loads_the_adapter_and_a_merged_model_equals_it(family, options, change):
    base, batch = language.model(family), gym(SFT).reset()
    options = {"r": 8, "lora_alpha": 12, "fan_in_fan_out": family == "gpt2", **options}
    member = shaken(small(SFT, family=family, lora_config=peft.LoraConfig(**options)))
    theirs = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(**options))
    theirs.load_state_dict(member.actor.state_dict())
    assert_same(logits(member.actor), logits(theirs), atol=1e-5)

    getattr(adapter(trained(member)), change)()
    bare, expected = logits(base), logits(trained(member).actor)
    member.save_checkpoint("saved")
    member.actor.save_pretrained("actor")
    member.export_merged("merged")
    for folder in ("saved/adapter", "actor"):
        loaded = peft.PeftModel.from_pretrained(copy.deepcopy(base), folder)
        assert_same(logits(loaded), expected, atol=1e-5)
    merged = transformers.AutoModelForCausalLM.from_pretrained("merged")
    assert_same(logits(merged), expected, atol=1e-4)
    assert_same((logits(base), logits(member.actor)), (bare, expected))
    losses = (m.learn(batch, training=False) for m in (member, small(SFT, actor_network=merged)))
    assert next(losses) == pytest.approx(next(losses), rel=1e-5)


def test_layers_can_be_chosen_without_naming_modules():
    member = small(SFT, lora_config={"r": 4, "layers_to_transform": [1]})
    assert len(lora_layers(member)) == 7


@pytest.mark.parametrize("wrapped", [False, True])
def test_the_users_model_is_left_as_it_was(wrapped):
    model = copy.deepcopy(language.model("gpt2"))
    model.enable_input_require_grads()
    model = (peft_model(model, fan_in_fan_out=True) if wrapped else model).train()

    def snapshot():
        return {
            "weights": copy.deepcopy(model.state_dict()),
            "gradients": [(p.requires_grad, p.grad) for p in model.parameters()],
            "modules": [(type(m), m.training) for m in model.modules()],
            "config": model.config.to_dict(),
            "logits": logits(copy.deepcopy(model).eval()),  # a hook that was left would show
            "generation": model.generation_config.to_dict(),
        }

    before = snapshot()
    for share_prompts in (True, False):
        member = small(GRPO, actor_network=model, lora_config=None, share_prompts=share_prompts)
        trained(member).export_merged(f"merged-{share_prompts}")
        assert_same(logits(member.actor), logits(member.actor))  # the model's dropout is off
    assert_same(snapshot(), before)


def test_an_adapter_that_transformers_loaded_is_taken_over():
    shaken(SFT(model_name=saved_model())).save_checkpoint("saved")
    model = transformers.AutoModelForCausalLM.from_pretrained("saved/adapter")
    expected = logits(model)
    SFT(actor_network=model, tokenizer=language.tokenizer()).export_merged("merged")
    assert not Path("merged/adapter_config.json").exists()
    for own in (model, transformers.AutoModelForCausalLM.from_pretrained("merged")):
        assert_same(logits(own), expected, atol=1e-4)


def test_merging_an_actor_with_peft_leaves_the_shared_model_alone():
    model = copy.deepcopy(language.model("llama"))
    member = shaken(small(SFT, actor_network=model))
    bare, expected = logits(model), logits(member.actor)
    assert_same(logits(member.actor.merge_and_unload()), expected, atol=1e-4)
    assert_same((logits(model), logits(member.actor)), (bare, expected))


def test_members_share_one_copy_of_the_base_weights():
    def addresses(model):
        return {p.data_ptr() for name, p in model.named_parameters() if "lora_" not in name}

    first = small(GRPO)
    for member in (first, first.clone(1), small(DPO)):
        assert addresses(member.actor) == addresses(language.model("llama"))
    named = SFT(model_name=saved_model())
    named.save_checkpoint("saved")
    others = DPO(model_name="./tiny"), SFT.load("saved"), GRPO(model_name="saved/adapter")
    assert all(addresses(other.actor) == addresses(named.actor) for other in others)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("bias", "all"),
        ("lora_bias", True),
        ("rank_pattern", {"q_proj": 2}),
        ("alpha_pattern", {"q_proj": 2}),
        ("init_lora_weights", "pissa"),
        ("layer_replication", [(0, 2), (1, 2)]),
        ("trainable_token_indices", [3]),
    ],
)
def test_unsupported_lora_options_are_refused_by_name(name, value):
    for config in ({name: value}, peft.LoraConfig(**{name: value})):
        with pytest.raises(UsageError, match=name):
            small(SFT, lora_config=config)


@pytest.mark.parametrize("target", ["lm_head", "embed_tokens", "nothing"])
def test_targets_that_are_not_linear_layers_of_the_decoder_are_refused(target):
    with pytest.raises(UsageError, match="match no layer" if target == "nothing" else target):
        small(SFT, lora_config={"target_modules": [target]})


@pytest.mark.parametrize("algorithm", [GRPO, DPO, SFT])
def test_saving_and_loading_halfway_changes_no_bit(algorithm):
    options = {"batch_size": 1 if algorithm is not GRPO else 4, "update_epochs": 2}
    options |= {"schedule_steps": 20, "lora_config": {"r": 4, "lora_dropout": 0.1}}
    straight = trained(small(algorithm, **options, **({} if algorithm is SFT else {"beta": 0.1})))
    straight.set_reference_policy(1)
    adapter(straight).add_rank()
    straight.save_checkpoint("half")
    expected = trained(straight, 2).state_dict()
    straight.clean_up()
    in_place = small(algorithm, seed=5)
    in_place.load_checkpoint("half")
    for resumed in (algorithm.load("half", model=language.model("llama")), in_place):
        assert_same(trained(resumed, 2).state_dict(), expected)


def test_a_weights_only_checkpoint_is_smaller_and_starts_adam_anew():
    member = trained(small(SFT), 3)
    before = copy.deepcopy(member.state_dict())
    member.save_checkpoint("light", weights_only=True)
    member.save_checkpoint("whole")
    assert_same(member.state_dict(), before)
    light, whole = (Path(name, "agent.safetensors").stat().st_size for name in ("light", "whole"))
    assert light < whole / 2
    loaded = SFT.load("light", model=language.model("llama"))
    assert_same(logits(loaded.actor), logits(member.actor))
    pairs = zip(adapter(trained(loaded)).parameters(), adapter(member).parameters(), strict=True)
    for new, old in pairs:  # Adam's first step moves every weight by lr
        assert (new - old).abs().median().item() == pytest.approx(member.lr, rel=1e-3)


def test_loading_onto_another_base_model_is_refused():
    trained(small(SFT)).save_checkpoint("saved")
    other = small(SFT, actor_network=language.model(seed=1))
    before = other.state_dict()
    with pytest.raises(UsageError, match="other base weights"):
        other.load_checkpoint("saved")
    assert_same(other.state_dict(), before)
    with pytest.raises(UsageError, match="other base weights"):
        SFT.load("saved", model=language.model("gpt2"))
    with pytest.raises(UsageError, match="model="):
        SFT.load("saved")


def test_no_global_generator_is_touched():
    def generators():
        legacy = np.random.get_state()  # noqa: NPY002
        return torch.get_rng_state(), pickle.dumps((random.getstate(), legacy))

    folder, before = saved_model(), generators()
    for share_prompts in (True, False):
        lora = {"r": 8, "lora_dropout": 0.1}
        options = {"share_prompts": share_prompts, "gradient_checkpointing": True}
        member = small(GRPO, actor_network=None, model_name=folder, lora_config=lora, **options)
        for kind in KINDS:
            mutated(member, kind)
        trained(member.clone(1)).save_checkpoint("saved")
    logits(GRPO.load("saved").actor)
    GRPO(model_name="saved", max_output_tokens=2).act("1+1=?")
    member.export_merged("merged")
    assert_same(generators(), before)
