"""DoRA, modules_to_save, QLoRA and full fine-tuning, and the memory that they take."""

import copy
import json
from pathlib import Path

import peft
import pytest
import torch
import transformers
import yaml

import agilerl
import agilerl.cli
import language
from agilerl.algorithms import DPO, GRPO, SFT
from agilerl.runs.folder import RunFolder
from agilerl_llm.model.memory import Footprint
from agilerl_llm.model.peft import lora_config_of
from language import agent, experience, gym, rows, shaken
from support import assert_same
from updates import learned

TOKENS = torch.arange(6, 30).view(2, 12)
load_model = transformers.AutoModelForCausalLM.from_pretrained
KINDS = {
    "dora": {"r": 4, "use_dora": True},
    "saved": {"r": 4, "modules_to_save": ["lm_head", "wte", "ln_f"]},
    "full": False,
}


@torch.no_grad()
def logits(model):
    return model(input_ids=TOKENS).logits.float()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_loss_and_gradient_are_those_of_transformers_and_peft(kind, checkpointing):
    """GPT-2 has biases, transposed layers, and an output layer that is tied to the embeddings."""
    member = agent(SFT, "gpt2", lora_config=KINDS[kind], gradient_checkpointing=checkpointing)
    assert_same(logits(member.actor), logits(language.model("gpt2")), atol=1e-5)
    model, batch = copy.deepcopy(shaken(member).actor), gym(SFT).reset()
    if kind == "full":
        model.requires_grad_(True)
    labels = batch["input_ids"].masked_fill(
        ~torch.nn.functional.pad(batch["action_mask"], (1, 0)), -100
    )
    (loss := model(input_ids=batch["input_ids"], labels=labels).loss).backward()
    expected = torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])
    metrics, gradient = learned(member, batch)
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert_same(gradient.sort()[0], expected.sort()[0], atol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_a_saved_agent_is_the_same_in_peft_merged_and_as_a_start(kind):
    folder = language.saved_model(family="gpt2")
    member = shaken(SFT(model_name=folder, lora_config=KINDS[kind]))
    member.learn(gym(SFT).reset())
    member.save_checkpoint("saved")
    member.export_merged("merged")
    expected = logits(member.actor)
    assert torch.dist(expected, logits(load_model(folder))) > 1
    others = [load_model("merged"), agilerl.load("saved").actor, DPO(model_name="saved").actor]
    if kind != "full":
        others += [peft.PeftModel.from_pretrained(load_model(folder), "saved/adapter")]
        others += [SFT(model_name="saved/adapter").actor, SFT(actor_network=others[-1]).actor]
    for model in others:
        assert_same(logits(model), expected, atol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_sampling_and_the_reference_use_the_right_weights(kind):
    member = shaken(agent(GRPO, "gpt2", lora_config=KINDS[kind], beta=0.1, group_size=2))
    ids, masks, rewards = experience(member, gym(GRPO))

    def logp(model):
        found = [
            model(input_ids=i).logits[:, :-1].log_softmax(-1).gather(2, i[:, 1:, None])[..., 0]
            for i in ids
        ]
        return [
            row[m]
            for rows, mask in zip(found, masks, strict=True)
            for row, m in zip(rows, mask, strict=True)
        ]

    own, bare = logp(member.actor), logp(language.model("gpt2"))
    recorded = list(member.state_dict()["sampled"]["logprobs"].values())
    assert_same(torch.cat(recorded), torch.cat(own).detach(), atol=1e-4)
    kl = [((b - a).expm1() - (b - a)).mean().item() for a, b in zip(own, bare, strict=True)]
    assert member.learn((ids, masks, rewards))["kl"] == pytest.approx(sum(kl) / len(kl), rel=1e-3)


def test_growing_dora_s_rank_keeps_the_function_and_it_learns_on():
    member, batch = (
        shaken(agent(SFT, lora_config=KINDS["dora"] | {"modules_to_save": ["norm"]})),
        gym(SFT).reset(),
    )
    member.learn(batch)
    before = member.learn(batch, training=False)["loss"]
    assert member.networks()["adapter"].add_rank()
    assert member.learn(batch)["loss"] == pytest.approx(before, rel=1e-5)
    assert member.networks()["adapter"].remove_rank()
    assert member.learn(batch)["loss"] < before


def train(steps, **options):
    options = {"model": "tiny", "seed": 0, "settings": {"training.evo_steps": 16}} | options
    return agilerl.train("SFT", "rows.jsonl", steps=steps, progress=False, **options)


@pytest.fixture
def _files():
    language.saved_model()
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows(60))))


@pytest.mark.usefixtures("_files")
@pytest.mark.parametrize(
    "options",
    [
        {"quantization": "4bit"},
        {"quantization": "8bit", "lora": "{r: 4, use_dora: true}"},
        {"lora": False},
    ],
    ids=str,
)
def test_a_run_learns_resumes_exactly_and_loads_with_its_score(options, capsys):
    if "quantization" in options:
        pytest.importorskip("bitsandbytes")
    options = options | {"population": 2, "hyperparameters": {"lr": (3e-3, 1e-2)}}
    whole, part = train(128, **options), train(64, **options)
    resumed = agilerl.resume(part.out, steps=128, progress=False)
    assert_same(*(RunFolder(run.out).read_checkpoint() for run in (whole, resumed)))
    assert whole.score > whole.journal[0]["members"][0]["fitness"] + 0.3
    assert ("quantization" in options) == getattr(
        agilerl.load(whole.out).backbone.model, "is_quantized", False
    )
    agilerl.cli.main(["eval", str(whole.out), "--json"])
    assert json.loads(capsys.readouterr().out)["mean"] == whole.score


@pytest.mark.usefixtures("_files")
def test_full_fine_tuning_has_a_tenth_of_lora_s_step_size():
    member = SFT(model_name="tiny", lora_config=False)
    assert (member.lr, member.hp_config["lr"].max) == (3e-5, 2e-4)
    run = train(16, lora="false")
    saved = yaml.safe_load((run.out / "config.yaml").read_text())
    bounds = saved["mutation"]["rl_hp_selection"]["lr"]
    assert (run.best.lr, saved["algorithm"]["lr"], bounds["min"], bounds["max"]) == (
        3e-5,
        3e-5,
        5e-6,
        2e-4,
    )


@pytest.fixture
def large():
    """The configuration of a model of 6.7 billion weights, and none of them."""
    transformers.LlamaConfig(dtype="bfloat16").save_pretrained("large")
    return "large"


def test_the_estimate_follows_the_weights_worked_out_by_hand(large):
    def estimate(lora=True, parts=1, **settings):
        config = lora_config_of(None) if lora else None
        return Footprint.of(
            large, {"dtype": "bfloat16"} | settings, config, torch.device("cpu"), parts
        )

    linear, embeddings = 32 * (4 * 4096 * 4096 + 3 * 4096 * 11008), 2 * 32_000 * 4096
    assert estimate().model == pytest.approx(2 * (linear + embeddings) + 0.8e9, rel=1e-3)
    assert estimate().trained == 4 * 16 * 32 * (4 * 2 * 4096 + 3 * (4096 + 11008))
    four_bits = estimate(quantization_config={"load_in_4bit": True}).model
    assert four_bits == pytest.approx(0.525 * linear + 2 * embeddings + 0.8e9, rel=1e-3)
    assert estimate(lora=False, parts=8).trained == pytest.approx(
        (linear + embeddings) / 2, rel=1e-3
    )


@pytest.mark.usefixtures("_files")
def test_what_cannot_fit_is_refused_before_any_weight_is_loaded(large):
    half = {"model": large, "model_config": {"dtype": "bfloat16"}}
    with pytest.raises(
        ValueError, match=r"needs about 16\.\d GB.*has 8.0 GB. Try quantization=4bit"
    ):
        train(16, memory=8, **half)
    with pytest.raises(ValueError, match="LoRA in place of full"):
        train(16, memory=80, lora=False, **half)


@pytest.mark.usefixtures("_files")
def test_a_run_shrinks_to_fit_and_keeps_that_plan(caplog):
    need = Footprint.of("tiny", {}, None, torch.device("cpu"), 1)
    memory = (need.total(2) + 1000) / 1e9
    run = train(32, lora=False, memory=memory)
    assert "room for 2 of 4 members" in caplog.text and run.best.pass_memory == 0.25
    assert agilerl.resume(run.out, steps=48, memory=0.5, progress=False).best.pass_memory == 0.25
    assert yaml.safe_load((run.out / "config.yaml").read_text())["training"]["pop_size"] == 2
    with pytest.raises(ValueError, match="keeps its lora"):
        agilerl.resume(run.out, lora=True)
    with pytest.raises(ValueError, match="Try fewer members"):
        train(32, lora=False, memory=memory, population=4)


@pytest.mark.usefixtures("_files")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lora": False, "network": {"r": 4}}, "none of LoRA's settings"),
        ({"network": {"modules_to_save": ["nothing"]}}, "no such module"),
        ({"quantization": "3bit"}, "4bit or 8bit"),
        ({"quantization": "4bit", "lora": False}, "does not go with full|qlora"),
        ({"fsdp": True}, "--accelerate"),
    ],
)
def test_settings_that_do_not_go_together_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        train(16, **options)


@pytest.mark.usefixtures("_files")
@pytest.mark.parametrize("has_it", [False, True])
def test_a_cpu_takes_bfloat16_for_a_model_that_is_stored_so(has_it, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_it})
    assert SFT(model_name="tiny").backbone.dtype == torch.float32
    load_model("tiny", dtype="bfloat16").save_pretrained("tiny")
    dtype, run = torch.bfloat16 if has_it else torch.float32, train(16)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": not has_it})
    for champion in (run.best, agilerl.load(run.out), agilerl.resume(run.out, progress=False).best):
        assert champion.backbone.dtype == dtype


@pytest.mark.usefixtures("_files")
def test_a_quantised_run_goes_on_with_the_same_option():
    pytest.importorskip("bitsandbytes")
    first = train(16, quantization="4bit")
    assert train(16, model=first.out, quantization="4bit").best.backbone.model.is_quantized
    with pytest.raises(ValueError, match="quantised otherwise"):
        train(16, model=first.out, quantization="8bit")
