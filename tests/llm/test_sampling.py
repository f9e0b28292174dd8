"""Generation against transformers' own."""

import copy

import numpy as np
import pytest
import torch
import transformers

import language
from agilerl.algorithms import GRPO
from agilerl.plugin_api import UsageError
from language import END, FAMILIES, PAD, VOCABULARY, agent, gym, shaken
from support import assert_same

both_paths = pytest.mark.parametrize("share_prompts", [True, False])


def prompts_of(*lengths):
    rng = np.random.default_rng(0)
    return [{"input_ids": torch.tensor(rng.integers(2, VOCABULARY, (1, n)))} for n in lengths]


def completions(member, prompts, training=True):
    groups = zip(*member.get_action(prompts, training), strict=True)
    return [row[1:][mask].tolist() for pair in groups for row, mask in zip(*pair, strict=True)]


def generated(model, prompts, **options):
    """Greedy, and one prompt at a time."""
    options = {"do_sample": False, "max_new_tokens": 6} | options
    rows = [prompt["input_ids"] for prompt in prompts]
    return [model.generate(input_ids=r, **options)[0, r.shape[1] :].tolist() for r in rows]


def ending_at(*tokens):
    model = copy.deepcopy(language.model())
    model.generation_config.eos_token_id = [END, *tokens]
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_completions_are_those_of_generate(family):
    member, prompts = shaken(agent(GRPO, family, max_output_tokens=9)), prompts_of(1, 12, 4)
    expected = generated(member.actor, prompts, max_new_tokens=9)
    assert completions(member, prompts, training=False) == expected


@both_paths
@pytest.mark.parametrize("penalty", [0.5, 3.0])
def test_the_repetition_penalty_is_that_of_generate(share_prompts, penalty):
    member = agent(GRPO, repetition_penalty=penalty, share_prompts=share_prompts)
    prompts = prompts_of(3, 25, 12)
    expected = generated(language.model(), prompts, repetition_penalty=penalty)
    assert completions(member, prompts, False) == expected != generated(language.model(), prompts)


@both_paths
def test_end_tokens_stop_a_row_but_not_before_min_output_tokens(share_prompts):
    model, prompts = ending_at(*range(2, VOCABULARY, 2)), prompts_of(3, 9, 5, 2)
    for least in (0, 3):
        member = agent(GRPO, actor_network=model, share_prompts=share_prompts)
        member.min_output_tokens = least
        assert completions(member, prompts, False) == generated(
            model, prompts, min_new_tokens=least
        )
        lengths = set(map(len, completions(member, prompts)))
        assert min(lengths) == least + 1 and len(lengths) > 2


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.5},
        {"top_k": 3},
        {"top_p": 0.5, "temperature": 0.7},
        {"min_p": 0.3, "temperature": 1.5},
        {"top_k": 12, "top_p": 0.8, "min_p": 0.1, "repetition_penalty": 2.0, "temperature": 0.8},
    ],
)
def test_tokens_are_drawn_with_the_chances_that_transformers_gives(settings):
    (prompt,), count = prompts_of(20), 2000
    options = {"do_sample": True, "top_k": 0, "max_new_tokens": 1} | settings
    output = language.model().generate(
        **prompt, **options, output_scores=True, return_dict_in_generate=True
    )
    chances = output.scores[0][0].softmax(-1)
    member = agent(GRPO, group_size=count, max_output_tokens=1, **settings)
    shares = member.get_action([prompt])[0][0][:, -1].bincount(minlength=VOCABULARY) / count
    assert not shares[chances == 0].any()
    assert ((shares - chances).abs() <= 4 * (chances / count).sqrt() + 1 / count).all()


@both_paths
def test_masks_come_from_lengths_when_the_pad_is_the_end_token(share_prompts):
    options = {"group_size": 300, "max_output_tokens": 4, "temperature": 100.0}
    member = agent(GRPO, pad_token_id=END, share_prompts=share_prompts, **options)
    (ids,), (masks,) = member.get_action([{"input_ids": torch.tensor([[7, END, 8]])}])
    short = (ids[:, 3] != END) & (ids[:, 4] == END)  # a word, the end token, two pads
    assert short.any() and (ids[short, 4:] == END).all()
    assert (masks[short] == torch.tensor([0, 0, 1, 1, 0, 0])).all()
    whole = (ids[:, 3:] != END).all(1)
    assert (ids[whole] == PAD).any() and masks[whole, 2:].all()


@both_paths
def test_each_prompt_gets_what_max_model_len_leaves_it(share_prompts):
    options = {"max_model_len": 12, "min_output_tokens": 6, "share_prompts": share_prompts}
    member = agent(GRPO, group_size=2, **options)
    assert list(map(len, completions(member, prompts_of(2, 11, 8)))) == [6, 6, 1, 1, 4, 4]
    member.max_output_tokens, member.min_output_tokens = None, 12
    assert list(map(len, completions(member, prompts_of(2, 8), False))) == [10, 4]
    with pytest.raises(UsageError, match="Prompt 2 has 12 tokens, and the limit is 12"):
        member.get_action(prompts_of(2, 12))


@both_paths
def test_a_prompt_near_the_models_last_position_can_share_a_batch_with_a_short_one(share_prompts):
    member = agent(GRPO, "gpt2", min_output_tokens=6, share_prompts=share_prompts)
    assert list(map(len, completions(member, prompts_of(126, 3), False))) == [2, 6]


@both_paths
def test_the_models_own_generation_config_does_not_leak_in(share_prompts):
    model, prompts = copy.deepcopy(language.model()), prompts_of(3, 9)
    model.generation_config = transformers.GenerationConfig(
        do_sample=True,
        temperature=0.1,
        top_k=2,
        repetition_penalty=5.0,
        num_beams=2,
        max_length=4,
        suppress_tokens=list(range(2, 30)),
        eos_token_id=END,
    )
    own, usual = (
        agent(GRPO, actor_network=m, share_prompts=share_prompts) for m in (model, language.model())
    )
    for training in (True, False):
        assert_same(own.get_action(prompts, training), usual.get_action(prompts, training))


def test_padded_prompts_in_one_tensor_equal_the_same_prompts_apart():
    member, prompts = agent(GRPO, group_size=2), prompts_of(3, 7)
    rows = [prompt["input_ids"][0] for prompt in prompts]
    tokens = torch.nn.utils.rnn.pad_sequence(rows, True, PAD, "left")
    together = {"input_ids": tokens, "attention_mask": tokens != PAD}
    assert_same(member.clone().get_action(together), member.get_action(prompts))


def test_sampling_follows_the_seed_and_greedy_choice_draws_nothing():
    prompts = gym(GRPO).reset()
    member, twin, other = (agent(GRPO, group_size=2, seed=seed) for seed in (1, 1, 2))
    twin.get_action(prompts, training=False)
    twin.test(gym(GRPO))
    first = completions(member, prompts)
    assert first == completions(twin, prompts)
    assert completions(other, prompts) != first != completions(member, prompts)
