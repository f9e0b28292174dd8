"""AgileRL's keywords and helpers for language models."""

import pytest
import torch

import language
from agilerl.algorithms import DPO, GRPO, LLMPPO, SFT
from agilerl.llm_envs import TokenObservationWrapper, apply_chat_template
from agilerl.plugin_api import UnsupportedError
from agilerl.utils.algo_utils import VLLMConfig
from agilerl.utils.llm_utils import build_bnb_quantization_config, compare_responses


def test_keywords_are_converted_to_ours():
    agent = language.agent(GRPO, clip_coef=[0.8, 1.3], use_sequence_packing=False, wrap=False)
    assert (agent.clip_coef, agent.clip_high, agent.share_prompts) == (0.2, 0.3, False)
    assert language.agent(LLMPPO, action_granularity="token").advantage_granularity == "token"
    assert VLLMConfig(kv_cache_dtype="fp8", swap_space=None).engine_args == {
        "kv_cache_dtype": "fp8"
    }
    assert build_bnb_quantization_config("nf4").load_in_4bit
    assert build_bnb_quantization_config("none") is None


def test_what_cannot_be_honoured_is_refused_with_advice():
    with pytest.raises(UnsupportedError, match="override `advantages`"):
        language.agent(GRPO, whiten_advantages=True)
    with pytest.raises(UnsupportedError, match=r"`act\(text\)`"):
        language.agent(DPO).get_action("1+1")


def test_a_checkpoint_loads_with_or_without_its_optimiser():
    agent = language.agent(SFT)
    agent.learn(language.gym(SFT).reset())
    agent.save_checkpoint("saved")
    agent.load_checkpoint("saved")
    assert agent.adapter.moments and not agent.is_at_reference()
    agent.load_checkpoint("saved", load_optimizer=False, overwrite_reference_adapter=True)
    assert not agent.adapter.moments and agent.is_at_reference()


def test_a_wrapped_game_gives_the_whole_conversation_until_its_last_turn():
    words = language.tokenizer()
    env = TokenObservationWrapper(language.Digits(), words, max_turns=2)
    reply = torch.tensor([words.encode("7a<end><pad>")])
    prompt, _ = env.reset(seed=2)
    prompt, *outcome = env.step(torch.cat([prompt["input_ids"], reply], 1))
    text = "<user>game 2<end>\n<assistant>7a<end>\n<user>2 left<end>\n<assistant>"
    assert (words.decode(prompt["input_ids"][0]), outcome) == (text, [0.5, False, False, {}])
    assert env.step(torch.cat([prompt["input_ids"], reply], 1)) == ({}, 0.5, False, True, {})


def test_a_template_is_filled_in():
    words, template = language.tokenizer(), [{"role": "user", "content": "{question}={answer}"}]
    ids = apply_chat_template(template, "1+1", "2", words)["input_ids"]
    assert words.decode(ids[0]) == "<user>1+1=2<end>\n<assistant>"


def test_the_comparison_shows_the_bare_model_beside_the_agent(capsys):
    words, agent = language.tokenizer(), language.agent(SFT)

    def answers():
        compare_responses(agent, words, [("1+1=?", "is 2", None)], max_new_tokens=6)
        head, rest = capsys.readouterr().out.split("Base model:")
        assert "Chosen:\n    is 2" in head and "Rejected" not in head
        return rest.split("Fine-tuned model:")

    base, untrained = answers()
    language.shaken(agent, size=0.5)
    assert base == untrained == (later := answers())[0] != later[1]
