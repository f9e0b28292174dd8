"""Every way of running the model gives the same, and the tuned one does no work twice."""

import contextlib
import copy
import dataclasses
import itertools

import numpy as np
import pytest
import torch
import transformers
from torch.nn.functional import scaled_dot_product_attention

import language
from agilerl.algorithms import DPO, GRPO, SFT
from agilerl_llm.model import generation, scoring
from agilerl_llm.model.trie import Trie
from language import FAMILIES, VOCABULARY, agent, experience, gym, shaken
from support import assert_same
from updates import assert_learn_alike, learned

REWARDS = torch.tensor([[0.0, 1, 3], [3, 0, 1], [1, 1, 0], [0, 0, 5]])


def batch_for(member):
    batch = experience(member.clone(), gym(type(member)))
    return (*batch[:2], REWARDS) if isinstance(member, GRPO) else batch


@contextlib.contextmanager
def work():
    """The tokens that enter the model in each pass, and the rows of each tensor of logits."""
    passes, logits = [], []

    def note(module, arguments, output):
        if isinstance(module, torch.nn.Embedding):
            passes.append(arguments[0].numel())
        elif getattr(module, "out_features", None) == VOCABULARY:
            logits.append(output.numel() // VOCABULARY)

    with torch.nn.modules.module.register_module_forward_hook(note):
        yield passes, logits


def distinct_prefixes(sequences):
    return len({tuple(row[: end + 1].tolist()) for row in sequences for end in range(len(row))})


def inputs_of(ids, masks):
    """Each sequence without its padding and its last token, from which nothing is predicted."""
    rows = zip(*([row for group in part for row in group] for part in (ids, masks)), strict=True)
    return [row[: mask.nonzero().max() + 1] for row, mask in rows]


@pytest.mark.parametrize("family", FAMILIES)
def test_both_paths_sample_the_same_tokens_and_learn_the_same(family):
    options = {"group_size": 3, "beta": 0.2, "temperature": 0.8, "max_output_tokens": 8}
    tuned, plain = (shaken(agent(GRPO, family, share_prompts=s, **options)) for s in (True, False))
    assert tuned.backbone.shares_prefixes == (family not in ("bloom", "lfm2"))
    prompts = gym(GRPO).reset()
    rollout = tuned.get_action(prompts)
    assert_same(rollout, plain.get_action(prompts))
    assert_same(tuned.state_dict()["sampled"], plain.state_dict()["sampled"], atol=1e-4)
    assert_learn_alike(tuned, plain, (*rollout, REWARDS))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_loss_and_gradient_are_those_of_transformers_and_peft(family):
    assert_equals_its_actor(shaken(agent(SFT, family)))


@pytest.mark.parametrize(
    ("family", "settings", "targets"),
    [
        pytest.param("phimoe", {"sliding_window": 6}, ["q_proj"], id="window only in the mask"),
        pytest.param("phimoe", {}, "all-linear", id="router derived from Linear"),
        pytest.param("qwen2_moe", {}, "all-linear", id="shared expert named as the fused ones"),
    ],
)
def test_a_mixture_of_experts_equals_transformers_and_peft_too(family, settings, targets):
    sizes = {"vocab_size": VOCABULARY, "num_experts": 2, "num_local_experts": 2}
    sizes |= {"moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
    config = transformers.AutoConfig.for_model(
        family, num_experts_per_tok=2, initializer_range=0.2, **FAMILIES["llama"] | sizes | settings
    )
    model, lora = transformers.AutoModelForCausalLM.from_config(config), {"target_modules": targets}
    assert_equals_its_actor(shaken(agent(SFT, actor_network=model, lora_config=lora)))


def assert_equals_its_actor(member):
    batch = gym(SFT).reset()
    model, tokens = copy.deepcopy(member.actor), batch["input_ids"]
    in_prompt = torch.arange(tokens.shape[1]) < torch.tensor(batch["prompt_lengths"])[:, None]
    labels = tokens.masked_fill(in_prompt | (batch["attention_mask"] == 0), -100)
    (loss := model(input_ids=tokens, labels=labels).loss).backward()
    groups = member.state_dict()["adapter"]["lora"]["groups"]
    layers = [model.get_base_model().get_submodule(name) for names in groups for name in names]
    weights = [m.lora_A.default.weight for m in layers] + [m.lora_B.default.weight for m in layers]
    metrics, gradient = learned(member, batch)
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert_same(gradient, torch.cat([weight.grad.flatten() for weight in weights]), atol=1e-5)


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_both_paths_agree_on_prompts_of_several_hundred_tokens(family):
    rng = np.random.default_rng(0)
    stem = rng.integers(2, VOCABULARY, 300)
    prompts = [{"input_ids": row} for row in (stem, stem[:257], stem[:3], np.append(stem[:20], 9))]
    tuned, plain = (
        shaken(agent(GRPO, family, group_size=3, share_prompts=s)) for s in (True, False)
    )
    rollout = tuned.get_action(prompts)
    assert_same(rollout, plain.get_action(prompts))
    assert_learn_alike(tuned, plain, (*rollout, REWARDS))


@pytest.mark.parametrize("seed", range(12))
def test_attention_in_a_trie_equals_attention_in_each_sequence(seed):
    rng = np.random.default_rng(seed)
    sequences = [rng.integers(3, size=rng.choice([1, 5, 40, 256, 257, 530]))]
    for _ in range(7):  # a start of an earlier one, and perhaps more
        stem = sequences[rng.integers(len(sequences))]
        tail = rng.integers(3, size=rng.choice([0, 0, 1, 16, 17, 270]))
        sequences.append(np.append(stem[: rng.integers(len(stem)) + 1], tail))
    sequences += [sequences[2], rng.integers(3, size=4)]
    trie, window = Trie(sequences, torch.device("cpu")), [None, 1, 7, 260][seed % 4]
    assert len(trie.tokens) == distinct_prefixes(sequences)
    parts = [torch.randn(len(trie.tokens), heads, 4, requires_grad=True) for heads in (4, 2, 2)]
    packed, found, expected = trie.attend(*parts, 0.3, window), [], []
    for sequence, path in zip(sequences, trie.paths, strict=True):
        assert trie.tokens[path].tolist() == sequence.tolist()
        assert trie.positions[path].tolist() == list(range(len(sequence)))
        seen = torch.ones(len(path), len(path), dtype=torch.bool).tril().triu(1 - (window or 9999))
        alone = (part[path].transpose(0, 1) for part in parts)
        output = scaled_dot_product_attention(*alone, seen, scale=0.3, enable_gqa=True)
        found.append(packed[path])
        expected.append(output.transpose(0, 1))
    assert_same(found, expected, atol=1e-5)
    slopes = (torch.autograd.grad(torch.cat(x).sin().sum(), parts) for x in (found, expected))
    assert_same(*slopes, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("algorithm", [GRPO, DPO, SFT])
@pytest.mark.parametrize(
    "saving",
    [
        {"micro_batch_size_per_gpu": 3},
        {"micro_batch_size_per_gpu": 5, "share_prompts": False, "gradient_checkpointing": True},
        {"gradient_checkpointing": True},
        {"reduce_memory_peak": True},
    ],
)
def test_saving_memory_equals_the_whole_batch(algorithm, saving):
    options = {GRPO: {"group_size": 3, "beta": 0.1}, DPO: {"nll_alpha": 0.5}, SFT: {}}[algorithm]
    whole, thrifty = (shaken(agent(algorithm, **options, **more)) for more in ({}, saving))
    assert_same(batch := batch_for(whole), batch_for(thrifty))
    assert_learn_alike(thrifty, whole, batch)


def test_passes_that_would_keep_too_much_are_split_and_recomputed(monkeypatch):
    whole = shaken(agent(GRPO, group_size=3, loss_type="dapo"))
    split, batch = whole.clone(), batch_for(whole)
    _, expected = learned(whole, batch)
    split.pass_memory = 1e-9
    monkeypatch.setattr(scoring, "_RECOMPUTED_TOKENS", 40)
    with work() as (passes, _):
        assert_same(learned(split, batch)[1], expected, atol=1e-5)
    # A pass takes that many tokens beyond its first sequence, so that a long prompt is shared.
    assert len(passes) > 2 and max(passes) <= 40 + max(ids.shape[1] for ids in batch[0])


@pytest.mark.parametrize("family", ["llama", "gpt2", "bloom"])
def test_checkpointing_keeps_less_and_draws_the_same_dropout_twice(family):
    def run(dropout, checkpointing):
        lora, kept = {"r": 4, "lora_dropout": dropout}, []
        member = shaken(agent(SFT, family, lora_config=lora, gradient_checkpointing=checkpointing))
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
            return learned(member, gym(SFT).reset())[1], sum(map(torch.numel, kept))

    (gradient, little), (expected, much) = run(0.3, True), run(0.3, False)
    assert_same(gradient, expected, atol=1e-6)
    assert little < much / 2
    assert torch.dist(gradient, run(0.0, True)[0]) > 0.1 * gradient.norm()


def test_a_prompt_goes_through_the_model_once_for_its_group():
    member, prompts = agent(GRPO, group_size=3), gym(GRPO).reset()
    with work() as (passes, _):
        ids, masks = member.get_action(prompts)
    assert passes[0] == distinct_prefixes([prompt["input_ids"][0] for prompt in prompts])
    assert sum(passes[1:]) == sum(mask.sum() for mask in masks) - 12
    with work() as (passes, _):
        member.learn((ids, masks, REWARDS))
    assert passes == [distinct_prefixes(inputs_of(ids, masks))]


@pytest.mark.parametrize(
    ("options", "moved", "count"),
    [
        ({"batch_size": 6, "update_epochs": 2}, True, 4),  # sampling gave the old policy
        ({"beta": 0.1, "update_epochs": 3}, False, 3),  # the first step gives the reference
        ({"beta": 0.1, "update_epochs": 3}, True, 3 + 1),
    ],
)
def test_no_pass_is_made_whose_result_is_known(options, moved, count):
    member = shaken(agent(GRPO, group_size=3, **options), size=0.05 * moved)
    rollout = member.get_action(gym(GRPO).reset())
    with work() as (passes, _):
        member.learn((*rollout, REWARDS))
    assert len(passes) == count


def test_dpo_members_compute_the_reference_once_between_them():
    members, batch = [shaken(agent(DPO), seed) for seed in range(3)], gym(DPO).reset()
    members[0].clean_up()
    with work() as (passes, _):
        for member in members:
            member.learn(batch)
    assert len(passes) == 3 + 1


def test_groups_with_equal_rewards_cost_nothing_without_a_kl_term():
    member = shaken(agent(GRPO, group_size=3))
    ids, masks = member.get_action(gym(GRPO).reset())
    before = member.state_dict()
    with work() as (passes, _):
        metrics = member.learn((ids, masks, torch.ones(4, 3)))
        assert_same(member.state_dict(), before)
        member.learn((ids, masks, torch.cat([REWARDS[:1], torch.ones(3, 3)])))
    assert (metrics["loss"], metrics["equal_reward_groups"]) == (0, 1)
    assert passes == [distinct_prefixes(inputs_of(ids[:1], masks[:1]))]


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "bloom"])
def test_logits_exist_only_in_chunks(family, monkeypatch):
    whole = shaken(agent(GRPO, family, group_size=3, beta=0.1))
    chunked, batch = whole.clone(), batch_for(whole)
    _, expected = learned(whole, batch)
    monkeypatch.setattr(scoring, "_CHUNK", 7 * VOCABULARY)
    with work() as (_, logits):
        assert_same(learned(chunked, batch)[1], expected, atol=1e-5)
    assert max(logits) == 7
    assert sum(logits) == 2 * sum(mask.sum() for mask in batch[1])  # the policy and the reference


@pytest.mark.parametrize("share_prompts", [True, False])
def test_bfloat16_roughly_agrees(share_prompts):
    options = {"group_size": 3, "beta": 0.1, "share_prompts": share_prompts}
    model = copy.deepcopy(language.model()).bfloat16()
    half, full = (
        shaken(agent(GRPO, actor_network=m, **options)) for m in (model, language.model())
    )
    assert half.backbone.shares_prefixes
    assert_learn_alike(half, full, batch_for(half), tolerance=0.15)
    assert {p.dtype for p in half.networks()["adapter"].parameters()} == {torch.float32}


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "lfm2"])
@pytest.mark.parametrize("seed", range(3))
def test_rows_that_leave_and_enter_get_what_they_would_alone(family, seed, monkeypatch):
    rng, sampler = np.random.default_rng(seed), shaken(agent(GRPO, family)).sampler(None)
    stems = [rng.integers(2, VOCABULARY, rng.integers(1, 12)) for _ in range(8)]
    prompts = [stem for stem in stems for _ in range(rng.integers(1, 5))]
    request = sampler.request(prompts, range(len(prompts)))
    request = dataclasses.replace(request, limits=[int(stem[0]) for stem in prompts])
    (alone,) = sampler.generator.generate([dataclasses.replace(request, share_prefixes=False)])
    sampler.generate(prompts[:1])  # any trial of the architecture
    monkeypatch.setattr(generation, "_ROWS", 6)
    with work() as (_, logits):
        (found,) = sampler.generator.generate([request])
    assert_same(
        [list(vars(c).values()) for c in found], [list(vars(c).values()) for c in alone], atol=1e-4
    )
    assert max(logits) <= 6 and sum(logits) <= sum(len(c.tokens) for c in found)
    if family != "lfm2":  # places are filled again while others are still taken
        assert any(1 < before < after for before, after in itertools.pairwise(logits))


def test_gemma_2_s_cap_on_attention_applies_where_transformers_applies_it():
    model = copy.deepcopy(language.model("gemma2"))
    model.set_attn_implementation("eager")
    for layer in model.model.layers:
        layer.self_attn.attn_logit_softcapping = 0.05
    options = {"actor_network": model, "group_size": 3}
    tuned, plain = (shaken(agent(GRPO, share_prompts=s, **options)) for s in (True, False))
    assert tuned.backbone.shares_prefixes
    assert_same(rollout := tuned.get_action(gym(GRPO).reset()), plain.get_action(gym(GRPO).reset()))
    assert_learn_alike(tuned, plain, (*rollout, REWARDS))


def test_a_hybrid_model_computes_a_prompt_once_for_its_group_in_generation():
    for member in (
        agent(GRPO, "lfm2"),
        GRPO(model_name=language.saved_multimodal(), max_output_tokens=6),
    ):
        member.get_action(prompts := [{"input_ids": np.arange(6, 26)}])
        with work() as (passes, _):
            _, (mask,) = member.get_action(prompts)
        assert passes[0] == 20 and sum(passes[1:]) == mask.sum() - 8
