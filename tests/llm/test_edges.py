"""Half precision, clocks, odd settings and files that have moved."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import torch

import agilerl
import language
from agilerl.algorithms import DQN, GRPO, GSPO, SFT
from agilerl.cli import main
from agilerl.training.train_llm import finetune_llm_sft
from agilerl.utils.utils import create_population
from agilerl_llm import losses
from agilerl_llm.model import scoring
from language import agent, experience, gym, shaken
from support import BOX, FOUR, assert_same


def test_a_chat_template_sees_a_fixed_date():
    dated = language.tokenizer(chat_template="{{ strftime_now('%Y') }}" + language.CHAT)
    assert gym(GRPO, tokenizer=dated).reset()[0]["text"].startswith("2025<user>")


def test_in_bfloat16_unchanged_weights_give_ratios_of_exactly_1(monkeypatch):
    gaps = []

    def watched(logp, old, *rest):
        gaps.append(float((logp - old).detach().abs().max()))
        return losses.clipped_sequence(logp, old, *rest)

    loss = losses.PolicyLoss(watched, losses.per_completion)
    monkeypatch.setitem(losses.POLICY_LOSSES, "gspo", loss)
    half = {"actor_network": language.saved_model(), "model_config": {"dtype": "bfloat16"}}
    member = shaken(agent(GSPO, **half, batch_size=32, update_epochs=2))
    member.learn(experience(member, gym(GSPO)))
    assert gaps[0] == 0 < gaps[1]


def test_completions_longer_than_the_caches_first_block_are_those_of_the_plain_path():
    long = {"min_output_tokens": 70, "max_output_tokens": 70, "group_size": 2}
    both = (shaken(agent(GRPO, **long, share_prompts=shared)) for shared in (True, False))
    assert_same(*(member.get_action(gym(GRPO).reset()) for member in both))


def test_a_batch_larger_than_a_generation_gets_a_notice(caplog):
    options = {"steps": 10, "population": 1, "hyperparameters": {"batch_size": 40}}
    agilerl.train("SFT", language.rows(), model=language.saved_model(), **options)
    assert "A batch of 40 rows is cut to the 2" in caplog.text


def test_a_saved_member_goes_on_from_its_place_in_a_new_gym():
    quiet = {"verbose": False, "evaluation_interval": 2}
    (straight,) = finetune_llm_sft([agent(SFT)], gym(SFT), max_steps=16, **quiet)
    finetune_llm_sft([agent(SFT)], gym(SFT), max_steps=8, checkpoint_steps=8, **quiet)
    loaded = SFT.load("sft-checkpoint/0", model=language.model())
    (resumed,) = finetune_llm_sft([loaded], gym(SFT), max_steps=16, **quiet)
    assert_same(straight.state_dict(), resumed.state_dict())


def test_init_hp_describes_the_adapter():
    hp = {"LORA_R": 2, "LORA_ALPHA": 64, "TARGET_MODULES": ["q_proj"], "MIN_OUTPUT_TOKENS": None}
    (member,) = create_population("GRPO", None, hp, actor_network=language.model())
    config = member.actor.peft_config["default"]
    assert (config.r, config.lora_alpha, set(config.target_modules)) == (2, 64, {"q_proj"})


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"model_config": {"dtype": "bf16"}}, "dtype is bfloat16"),
        ({"model_config": "x"}, "model_config is a mapping"),
        ({"lora_config": {"target_modules": "*proj"}}, "regular expression"),
        ({"lora_config": {"layers_to_transform": "0,1"}}, "layers_to_transform must be a number"),
        ({"lora_config": {"use_rslora": "no"}}, "true or false"),
    ],
)
def test_odd_settings_get_a_message(options, cause):
    with pytest.raises(ValueError, match=cause):
        SFT(model_name=language.saved_model(), **options)


def test_a_damaged_model_gets_a_message():
    Path(language.saved_model(), "model.safetensors").write_bytes(b"short")
    with pytest.raises(ValueError, match="Cannot load a causal language model"):
        SFT(model_name="tiny")


def test_an_adapters_own_tokenizer_comes_with_it():
    shaken(SFT(model_name=language.saved_model())).save_checkpoint("saved")
    language.tokenizer(chat_template="mine").save_pretrained("saved/adapter")
    assert SFT(model_name="saved/adapter").tokenizer.chat_template == "mine"


def test_an_agent_whose_model_has_moved_is_exported():
    member = shaken(SFT(model_name=language.saved_model()))
    member.save_checkpoint("saved")
    shutil.move("tiny", "moved")
    main(["export", "saved", "--merged", "out", "--model", "moved"])
    tokens = torch.tensor([[3, 9, 12]])
    merged = SFT(model_name="out").actor(tokens).logits
    torch.testing.assert_close(merged, member.actor(tokens).logits, atol=1e-4, rtol=0)


def test_load_takes_no_hyperparameter():
    DQN(BOX, FOUR).save_checkpoint("agent")
    with pytest.raises(ValueError, match="'lr'"):
        agilerl.load("agent", lr=0.5)


def test_a_reward_with_the_three_names_in_another_order_gets_each_by_name():
    seen = []

    def reward(question, answer, completion):
        seen.append((question, answer))
        return 0

    rows = [{"question": [1, 2], "answer": 3}]
    env = gym(GRPO, rows, reward_fn=reward, conversation_template="add {question}")
    assert env.reset()[0]["text"] == "<user>add [1, 2]<end>\n<assistant>"
    experience(agent(GRPO), env)
    assert seen == [([1, 2], 3)] * 8


def test_mistakes_that_would_train_in_silence_get_notices(caplog):
    rows = [{"question": str(n), "solution": "x"} for n in range(10)]
    options = {"reward": lambda *_: 0, "template": "{hint} {question}", "steps": 2, "population": 1}
    few = {"max_output_tokens": 2}
    agilerl.train("GRPO", rows, model=language.saved_model(), hyperparameters=few, **options)
    for notice in ("the reward gets None", "{hint} stays", "nothing was learned"):
        assert notice in caplog.text


def test_a_whole_conversation_is_split_at_its_last_turn():
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    rows, columns = [{"messages": turns}], {"prompt": "messages", "target": "messages"}
    batch = gym(SFT, rows, rows, columns=columns).reset()
    assert language.tokenizer().decode(batch["input_ids"][0]) == "<user>a<end>\n<assistant>b<end>"
    assert batch["prompt_lengths"] == [5]


def test_eval_on_other_data_keeps_the_reward(capsys):
    Path("rows.json").write_text(json.dumps(language.rows(10)))
    Path("reward.py").write_text("def half(*_): return 0.5")
    train = (
        "train GRPO rows.json --reward reward.py:half --steps 1 --population 1 --out run --quiet"
    )
    main([*train.split(), "--model", language.saved_model(), "--set", "max_output_tokens=2"])
    main(["eval", "run", "--task", "rows.json"])
    assert "Mean 0.500, deviation 0.000, over 10" in capsys.readouterr().out


def test_generation_applies_the_biases_of_linear_layers():
    biased = copy.deepcopy(language.model())
    for layer in biased.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.bias = torch.nn.Parameter(torch.randn(layer.out_features))
    both = (agent(GRPO, actor_network=biased, share_prompts=shared) for shared in (True, False))
    assert_same(*(member.get_action(gym(GRPO).reset()) for member in both))


def test_rows_that_an_agents_own_limit_empties_are_counted(caplog):
    rows = [{"prompt": "a" * length, "target": "b"} for length in (2, 9)]
    assert agent(SFT, max_model_len=8).learn(gym(SFT, rows).reset())["loss"] > 0
    assert "Dropped 1 rows of a batch" in caplog.text


def test_a_group_too_large_to_keep_is_checkpointed_and_not_split(monkeypatch):
    def learned(**options):
        member = shaken(agent(GRPO, min_output_tokens=6, **options))
        rows = [{"question": letter * 30, "answer": ""} for letter in "ab"]
        rollout, widths = experience(member, gym(GRPO, rows)), []
        embedding = member.backbone.model.get_input_embeddings()
        with embedding.register_forward_pre_hook(lambda _, ids: widths.append(ids[0].numel())):
            return member.learn(rollout)["grad_norm"], widths

    whole, one_pass = learned()
    monkeypatch.setattr(scoring, "_FEWEST_TOKENS", 1)
    monkeypatch.setattr(scoring, "_TRIMMED_BYTES", 1)
    norm, passes = learned(pass_memory=45 * agent(GRPO).backbone.token_bytes / 2**30)
    # The two prompts share only <user>, which each pass now computes.
    assert len(passes) == 2 and sum(passes) == one_pass[0] + 1
    assert norm == pytest.approx(whole, rel=1e-4)
