"""A real vLLM engine, where it is installed: `nox -s vllm`."""

import contextlib
import copy
import inspect
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

import agilerl
import language
from agilerl.algorithms import GRPO, SFT
from agilerl.utils.algo_utils import VLLMConfig
from agilerl_llm.backends.vllm import engine_dtype, verify_engine
from language import shaken
from support import assert_close, launch
from updates import assert_learns_as, logprobs

needs_vllm = pytest.mark.skipif(not agilerl.HAS_VLLM, reason="vLLM is not installed")
CONFIG = {"enforce_eager": True, "max_loras": 2, "max_num_seqs": 32}
TOKENIZER = language.tokenizer()
LONG = " ".join(map(str, range(100)))
"""Longer than two blocks of the prefix cache, which have up to 128 tokens."""


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """It keeps the engine alive. vLLM has no attention for heads as narrow as our usual ones."""
    folder, config = str(tmp_path_factory.mktemp("model")), copy.deepcopy(language.model().config)
    config.head_dim = 64
    torch.manual_seed(0)
    type(language.model())(config).save_pretrained(folder)
    language.tokenizer().save_pretrained(folder)
    options = {"max_output_tokens": 8, "max_model_len": 512, "lr": 1e-2, "group_size": 4}
    return GRPO(model_name=folder, use_vllm=True, vllm_config=CONFIG, **options)


def member(first, seed, **values):
    twin = shaken(first.clone(), seed)
    for name, value in values.items():
        setattr(twin, name, value)
    return twin


def without_vllm(agent):
    twin = GRPO(model_name=agent.backbone.name)
    twin.load_state_dict(agent.state_dict())
    return twin


def sequences(batch):
    return list(zip(*([row for group in part for row in group] for part in batch[:2]), strict=True))


@needs_vllm
def test_members_get_their_own_outputs_from_one_call(first, monkeypatch):
    pop, env = [member(first, seed) for seed in range(3)], language.games()  # past max_loras
    pop[0].act("start")
    llm, calls = first.generator()._llm, []
    generate = llm.generate
    monkeypatch.setattr(llm, "generate", lambda *a, **k: calls.append(1) or generate(*a, **k))
    plain = list(map(without_vllm, pop))
    for agent in pop + plain:
        agent.set_training_mode(False)
    rows = [env.test_rows[:3]] * 3
    together, alone = (
        [[episode.tokens.tolist() for episode in own] for own in GRPO.collect(agents, env, rows)]
        for agents in (pop, plain)
    )
    assert together == alone and len(set(map(str, together))) == 3
    assert len(calls) == 3  # one for each turn


@needs_vllm
def test_new_weights_take_effect_under_prefix_caching(first, monkeypatch):
    agent, prompt = member(first, 0), [torch.tensor(TOKENIZER(LONG).input_ids).numpy()]

    def greedy(agent):
        return agent.sampler(None).generate(prompt)[0].logprobs

    before = greedy(agent)
    llm, cached = first.generator()._llm, []
    generate = llm.generate

    def watched(*arguments, **options):
        results = generate(*arguments, **options)
        cached.append(results[0].num_cached_tokens)
        return results

    monkeypatch.setattr(llm, "generate", watched)
    assert greedy(agent) == pytest.approx(before, abs=1e-4) and cached.pop() >= 256
    for change in (
        lambda: agent.learn(agent.play(language.games())),
        lambda: shaken(agent, 1, 0.1).networks()["adapter"].add_rank(),
        lambda: agent.networks()["adapter"].remove_rank() and shaken(agent, 2, 0.1),
    ):
        change()
        after = greedy(agent)
        assert cached[-1] == 0 and abs(after[0] - before[0]) > 0.01
        assert after == pytest.approx(greedy(without_vllm(agent)), abs=1e-3)
        before = after


@needs_vllm
@pytest.mark.parametrize("temperature", [0.6, 1.5])
def test_log_probabilities_are_the_trainers(first, temperature):
    agent = member(first, 0, temperature=temperature)
    batch = agent.play(language.games())
    drawn = agent.state_dict()["sampled"]["logprobs"]
    with torch.no_grad():
        ours = [logprobs(agent.actor, *row, temperature) for row in sequences(batch)]
    ours = {tuple(own.tolist()): own for own in ours}.values()
    gap = (torch.cat(list(drawn.values())) - torch.cat(list(ours))).abs()
    print(f"Largest gap at {temperature}: {gap.max():.1e}")
    assert gap.max() < 1e-3 and agent.learn(batch)["sampler_gap"] < 1e-4


@needs_vllm
def test_a_filter_shows_in_the_samplers_probabilities(first):
    agent = member(first, 0, top_k=1)
    assert agent.learn((*agent.play(language.games())[:2], torch.rand(4, 4)))["sampler_gap"] > 0.1
    assert not torch.cat(list(agent.state_dict()["sampled"]["logprobs"].values())).any()


@needs_vllm
@pytest.mark.parametrize("corrected", [True, False])
def test_tokens_are_weighted_by_the_trainers_chance_over_the_samplers(first, corrected):
    agent = member(first, 0, vllm_importance_sampling_correction=corrected, lr=1e-3)
    ids, masks, _ = agent.play(language.games(data_batch_size_per_gpu=1))
    for logp, factor in zip(
        agent.state_dict()["sampled"]["logprobs"].values(), (1, 0.5, 1.5, 4), strict=True
    ):
        logp -= torch.tensor(factor).log()
    rewards = torch.tensor([[0.0, 1, 2, 5]])
    weights = (rewards[0] - 2) / rewards.std() * torch.tensor([1, 0.5, 1.5, 2]) ** corrected

    def loss_of(model, _):
        rows = [logprobs(model, *row) for row in sequences((ids, masks))]
        return -(weights * torch.stack([(x - x.detach()).exp().mean() for x in rows])).mean()

    assert_learns_as(agent, (ids, masks, rewards), [None], loss_of)


@needs_vllm
def test_a_population_evolves_on_one_engine_and_loads_without_it(first):
    first.act("start")
    engine = first.generator()._llm
    run = agilerl.train(
        "GRPO",
        language.Digits,
        model=first.backbone.name,
        use_vllm=True,
        vllm_config=CONFIG,
        population=3,
        steps=48,
        seed=0,
        hyperparameters={"max_output_tokens": 3, "max_model_len": 512, "lr": (5e-3, 2e-2)},
        settings={"training.eval_episodes": 6, "training.score_episodes": 6},
        progress=False,
    )
    assert run.best.generator()._llm is engine and run.score > 1.5
    assert len(engine.llm_engine.list_loras()) <= 3
    loaded = agilerl.load(run.out)
    assert not loaded.use_vllm and loaded.act("game 1") == run.best.act("game 1")


SHARED = """
import accelerate, json, language, sys
from agilerl.algorithms import GRPO
accelerator = accelerate.Accelerator(cpu=True)
config = {"enforce_eager": True, "tensor_parallel_size": int(sys.argv[2])}
options = {"max_output_tokens": 4, "max_model_len": 256, "group_size": 4, "seed": 0}
agent = GRPO(
    model_name=sys.argv[1], use_vllm=True, vllm_config=config, accelerator=accelerator, **options
)
metrics = language.shaken(agent).learn(agent.play(language.games(accelerator=accelerator)))
json.dump(metrics, open(f"{sys.argv[2]}-{accelerator.process_index}.json", "w"))
"""


@needs_vllm
def test_two_processes_learn_the_same_with_an_engine_each_or_one_between_them(first, monkeypatch):
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    Path("shared.py").write_text(SHARED)
    for size in (1, 2):
        launch("shared.py", first.backbone.name, size)
    found = [json.loads(file.read_text()) for file in Path().glob("?-?.json")]
    assert_close(found, found[:1] * 4)
    assert found[0]["sampler_gap"] < 1e-4 < found[0]["grad_norm"]


@needs_vllm
def test_vllm_has_the_keywords_that_only_a_gpu_can_try():
    import vllm

    fields = vars(VLLMConfig()).keys() - {"sleep_mode", "engine_args"}
    ours = fields | {"enable_sleep_mode", "distributed_executor_backend"}
    assert ours <= inspect.signature(vllm.EngineArgs).parameters.keys()
    assert "level" in inspect.signature(vllm.LLM.sleep).parameters


APART = """
import json, language, sys
from agilerl.algorithms import GRPO
model, config = sys.argv[1], json.loads(sys.argv[2])
options = {"max_output_tokens": 6, "group_size": 4, "seed": 0}
agent = language.shaken(GRPO(model_name=model, use_vllm=True, vllm_config=config, **options))
metrics = agent.learn(agent.play(language.games()))
agent.save_checkpoint("saved")
scores = [own.test(language.games()) for own in (agent, GRPO.load("saved"))]
json.dump(metrics | {"scores": scores}, open("found.json", "w"))
"""


@needs_vllm
@pytest.mark.parametrize("case", ["long", "bfloat16"])
def test_an_engine_starts_and_samples_from_the_member(first, case):
    folder, config = first.backbone.name, CONFIG | {"dtype": case if case == "bfloat16" else None}
    if case == "long":  # its keys and values alone would take 2 GB
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        model.config.max_position_embeddings = 2**20
        model.save_pretrained(folder := "long")
        language.tokenizer().save_pretrained(folder)
    subprocess.run(
        [sys.executable, "-c", APART, folder, json.dumps(config)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        check=True,
    )
    found = json.loads(Path("found.json").read_text())
    assert found["sampler_gap"] < (0.1 if case == "bfloat16" else 1e-3)
    assert found["scores"][0] == found["scores"][1]


@needs_vllm
def test_an_adapter_that_vllm_ignores_is_refused(first, monkeypatch):
    options = {"max_model_len": 512, "lora_config": {"target_modules": ["o_proj"]}}
    agent = GRPO(model_name=first.backbone.name, use_vllm=True, vllm_config=CONFIG, **options)
    monkeypatch.setattr(
        type(agent.backbone.origin), "checkpoint_name", lambda _, own: f"text.{own}"
    )
    with pytest.raises(ValueError, match="vLLM ignores an adapter"):
        agent.act("1+1")


@needs_vllm
def test_an_adapters_file_may_be_cleared_away(first):
    pop = [member(first, seed) for seed in (11, 12)]
    answers = [agent.act("game 1") for agent in pop]
    for adapter in first.generator()._adapters.values():
        shutil.rmtree(adapter.lora_path)
    assert [agent.act("game 1") for agent in pop] == answers


def copy_that(skipped, seed=0):
    """Log-probabilities from another copy of the model, which passes over some layers."""

    @torch.no_grad()
    def logprobs_of(lora, tokens):
        model, tokens = copy.deepcopy(language.model(seed=seed)), torch.tensor(tokens)
        for name, down, up in lora.layers() if lora else ():
            if not re.search(skipped, name):
                model.get_submodule(name).weight += lora.scaling * up @ down
        return logprobs(model, tokens, slice(None)).numpy()

    return logprobs_of


@pytest.mark.parametrize(
    ("engine", "cause"),
    [
        (copy_that("nothing"), None),
        (copy_that("."), "ignores"),
        (copy_that("mlp"), "only a part"),
        (copy_that("nothing", seed=1), "not the one that trains"),
    ],
)
def test_the_proof_tells_what_an_engine_does_with_an_adapter(engine, cause):
    agent = language.agent(GRPO)
    with pytest.raises(ValueError, match=cause) if cause else contextlib.nullcontext():
        verify_engine(agent.backbone, agent.ranks, agent.adapter.lora, engine, 64, True, True)


def test_on_a_gpu_the_engine_is_in_half_precision():
    old = "float32"
    assert engine_dtype(None, torch.float32, None) == torch.float32
    assert engine_dtype(None, torch.float32, old) == torch.float16
    assert engine_dtype("auto", torch.bfloat16, old) == torch.float16
    assert engine_dtype(None, torch.float32, "bfloat16") == torch.bfloat16
    with pytest.raises(ValueError, match="cannot run adapters in float32"):
        engine_dtype("float32", torch.float32, old)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"sleep": True}, "Did you mean 'sleep_mode'"),
        ({"gpu_memory_utilization": 30}, "gpu_memory_utilization"),
        ({"tensor_parallel_size": 0}, "at least 1"),
        ({"engine_args": {"enable_lora": False}}, "enable_lora cannot"),
        ("fast", "mapping"),
    ],
)
def test_a_bad_configuration_is_refused_before_anything_starts(config, cause):
    with pytest.raises(ValueError, match=cause):
        language.agent(GRPO, use_vllm=True, vllm_config=config)


def test_vllm_is_not_asked_for_in_vain():
    with pytest.raises(ValueError, match="generates nothing"):
        language.agent(SFT, use_vllm=True)
    with pytest.warns(UserWarning, match="without use_vllm"):
        language.agent(GRPO, vllm_config=VLLMConfig())
