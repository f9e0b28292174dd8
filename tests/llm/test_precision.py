"""A champion loads and is exported on the model that it was scored on."""

import copy
from pathlib import Path

import peft
import pytest
import torch
import transformers

import agilerl
import language
from agilerl.algorithms import SFT
from language import gym, saved_model, shaken
from support import assert_same

TOKENS = torch.arange(6, 30).view(2, 12)
NF4 = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
load_model = transformers.AutoModelForCausalLM.from_pretrained


@torch.no_grad()
def logits(model):
    return model(input_ids=TOKENS).logits.float()


def saved(way, family="llama", **settings):
    folder = saved_model(family=family)
    given = {"model_name": folder, "model_config": settings}
    member = SFT(**given if way == "name" else {"actor_network": load_model(folder, **settings)})
    shaken(member).save_checkpoint("saved")
    return member


@pytest.mark.parametrize("way", ["name", "object"])
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"dtype": "bfloat16"}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}}),
        ("mistral", {"sliding_window": 2}),
        ("gemma2", {"attn_implementation": "eager", "attn_logit_softcapping": 0.1}),
    ],
)
def test_what_changes_the_models_output_is_stored(way, family, settings, caplog):
    expected = logits(saved(way, family, **settings).actor)
    assert_same(logits(agilerl.load("saved").actor), expected)
    assert "not as it was" not in caplog.text


def test_a_type_that_nobody_named_is_stored_too():
    copy.deepcopy(language.model()).bfloat16().save_pretrained("half")
    SFT(model_name="half", model_config={"dtype": "auto"}).save_checkpoint("saved")
    assert agilerl.load("saved").state_dict()["model"]["settings"] == {"dtype": "bfloat16"}


def test_another_precision_must_be_asked_for_and_gets_a_notice(caplog):
    saved("name")
    assert agilerl.load("saved", model_config={"dtype": "bfloat16"}).actor.dtype == torch.bfloat16
    assert "dtype was float32, and is bfloat16" in caplog.text


@pytest.mark.parametrize("way", ["name", "object"])
def test_a_4_bit_champion_learns_loads_and_merges_as_it_was_scored(way):
    pytest.importorskip("bitsandbytes")
    member, batch = saved(way, quantization_config=dict(NF4)), gym(SFT).reset()
    assert member.learn(batch)["loss"] > member.learn(batch)["loss"]
    member.save_checkpoint("saved")
    expected, whole = logits(member.actor), load_model("tiny")
    unquantised = peft.PeftModel.from_pretrained(copy.deepcopy(whole), "saved/adapter")
    assert torch.dist(logits(unquantised), expected) > 1
    assert_same(logits(agilerl.load("saved").actor), expected)
    agilerl.export("saved", merged="merged")
    assert_same(logits(load_model("merged")), expected, atol=1e-3)
    with pytest.raises(ValueError, match=r"was 4-bit \(nf4"):
        agilerl.load("saved", model=whole)


def test_a_stored_agent_cannot_choose_other_keywords():
    state = saved("name").state_dict()
    strange = {"attn_implementation": "someone/kernel", "trust_remote_code": True}
    state["model"] |= {"settings": strange, "changes": strange | {"rms_norm_eps": 0.5}}
    backbone = SFT.blank_for(state, "cpu").backbone
    assert backbone.settings == {"rms_norm_eps": 0.5}
    state["model"]["settings"] = {"quantization_config": {"quant_method": "gptq"}}
    with pytest.raises(ValueError, match="quantised with gptq"):
        SFT.blank_for(state, "cpu")


def test_merging_in_bfloat16_keeps_changes_smaller_than_its_steps():
    model = copy.deepcopy(language.model()).bfloat16()
    member = shaken(SFT(actor_network=model, tokenizer=language.tokenizer()), size=1e-4)
    member.export_merged("merged")
    merged, along, total = load_model("merged"), 0, 0
    for name, layer in member.actor.get_base_model().named_modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            wanted = layer.get_delta_weight("default").detach().float()
            found = merged.get_submodule(name).weight.detach().float() - layer.weight.float()
            along, total = along + (found * wanted).sum(), total + wanted.square().sum()
    assert merged.dtype == torch.bfloat16 and along / total == pytest.approx(1, abs=0.08)


def test_what_was_set_on_a_tokenizer_is_set_again():
    words = transformers.AutoTokenizer.from_pretrained(saved_model())
    words.eos_token, words.chat_template = "<system>", "<user>" + language.CHAT
    member = SFT(model_name="tiny")
    member.processor.adopt(gym(SFT, tokenizer=words, chat=True).format)
    member.save_checkpoint("saved")
    plain = language.tokenizer()
    for own in (agilerl.load("saved").tokenizer, agilerl.load("saved", tokenizer=plain).tokenizer):
        assert (own.eos_token, own.chat_template) == (words.eos_token, words.chat_template)
    assert plain.eos_token == "<end>"


def test_a_tokenizer_that_gives_other_tokens_is_refused():
    words = transformers.AutoTokenizer.from_pretrained(saved_model(), add_eos_token=True)
    SFT(model_name="tiny", tokenizer=words).save_checkpoint("saved")
    with pytest.raises(ValueError, match="other tokens"):
        agilerl.load("saved").act("1")
    assert agilerl.load("saved", tokenizer=words).tokenizer is words


def test_an_adapter_has_the_names_of_a_multimodal_models_files_too():
    folder = language.saved_multimodal()
    member = shaken(SFT(model_name=folder, model_config={"text_config": {"rms_norm_eps": 0.1}}))
    member.save_checkpoint("saved")
    expected = logits(member.actor)
    assert_same(logits(agilerl.load("saved").actor), expected)
    member.export_merged("merged")
    assert_same(logits(load_model("merged")), expected, atol=1e-3)
    for kind in (transformers.AutoModelForCausalLM, transformers.AutoModelForImageTextToText):
        base = kind.from_pretrained(folder, text_config={"rms_norm_eps": 0.1})
        assert_same(
            logits(peft.PeftModel.from_pretrained(base, "saved/adapter")), expected, atol=1e-4
        )


def test_what_is_shared_holds_no_secret_home_folder_or_row(monkeypatch):
    home = Path("homes", "quentin").absolute()
    (home / "work").mkdir(parents=True)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(home / "work")
    secrets = {"token": "hf_zebra", "proxies": {"https": "http://me:zebra@proxy.invalid"}}
    run = agilerl.train(
        "GRPO",
        [row | {"question": f"{row['question']} zebra"} for row in language.rows()],
        model=saved_model(home / "models" / "base"),
        tokenizer=saved_model(home / "words"),
        model_config=secrets,
        reward=language.digits,
        population=1,
        steps=2,
        hyperparameters={"group_size": 2, "max_output_tokens": 2},
        progress=False,
    )
    agilerl.export(run.best, merged=run.out / "best" / "merged")
    for file in filter(Path.is_file, (run.out / "best").rglob("*")):
        assert not any(word in file.read_bytes() for word in (b"quentin", b"zebra")), file
    assert agilerl.load(run.out).act("1+1") == run.best.act("1+1")
    plain = peft.AutoPeftModelForCausalLM.from_pretrained(run.out / "best" / "adapter")
    assert_same(logits(plain), logits(run.best.actor), atol=1e-5)
