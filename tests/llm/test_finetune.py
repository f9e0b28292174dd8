import importlib
import importlib.util
import math
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers

import agilerl
import language
from agilerl.algorithms import CISPO, DPO, GRPO, GSPO, SFT
from agilerl.algorithms.core import LLMAlgorithm
from agilerl.algorithms.core.registry import HyperparameterConfig, RLParameter
from agilerl.hpo.mutation import Mutations
from agilerl.hpo.tournament import TournamentSelection
from agilerl.training.train_llm import (
    finetune_llm_preference,
    finetune_llm_reasoning,
    finetune_llm_sft,
)
from agilerl.utils.algo_utils import CosineLRScheduleConfig
from agilerl.utils.utils import create_population, save_llm_checkpoint
from language import PAD, gym, rows
from support import assert_same

FINETUNE = {GRPO: finetune_llm_reasoning, DPO: finetune_llm_preference, SFT: finetune_llm_sft}
INIT_HP = {"BATCH_SIZE": 16, "LR": 1e-2, "MAX_OUTPUT_TOKENS": 4, "MAX_MODEL_LEN": 64}


def population(algorithm=SFT, size=2, hp=None, **options):
    lora = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    model = {} if "model_name" in options else {"actor_network": language.model()}
    options = model | {"tokenizer": language.tokenizer(), "lora_config": lora} | options
    hp = INIT_HP | ({"GROUP_SIZE": 4} if issubclass(algorithm, GRPO) else {}) | (hp or {})
    return create_population(algorithm.algo, None, hp, population_size=size, **options)


class Noting(TournamentSelection):
    """Keeps the rows that a member had taken at each selection."""

    at = ()

    def select(self, population):
        self.at += (population[0].steps[-1],)
        return super().select(population)


def evolution(size=2):
    mutation = Mutations(0, 0, 0, 0, 0, rl_hp=1, rand_seed=0)
    return {"tournament": Noting(2, True, size, 1), "mutation": mutation}


def finetune(pop, env, **options):
    return FINETUNE[type(pop[0])](pop, env, **{"verbose": False} | options)


def weights(agent):
    return agent.state_dict()["adapter"]


def test_every_import_path():
    for algorithm in (GRPO, GSPO, CISPO, DPO, SFT):
        module = importlib.import_module(f"agilerl.algorithms.{algorithm.algo.lower()}")
        assert getattr(module, algorithm.algo) is algorithm and issubclass(algorithm, LLMAlgorithm)
    one, other = map(importlib.import_module, ("agilerl.llm_envs", "agilerl.utils.llm_utils"))
    for name in ("ReasoningGym", "PreferenceGym", "SFTGym"):
        assert getattr(one, name) is getattr(other, name)
    assert agilerl.HAS_LLM_DEPENDENCIES


def test_a_subclass_of_the_base_needs_only_learn():
    class Own(LLMAlgorithm):
        algo = "Own"

        def learn(self, batch):
            return {"loss": 0.0}

    assert LLMAlgorithm.__abstractmethods__ == {"learn"}
    own, usual = (language.agent(kind, tokenizer=language.tokenizer()) for kind in (Own, SFT))
    assert own.clone().act("1+1=?") == usual.act("1+1=?")


@pytest.mark.parametrize("algorithm", [GRPO, DPO, SFT])
def test_the_loops_go_through_an_overridden_learn(algorithm):
    class Counts(algorithm):
        calls = 0

        def learn(self, batch):
            self.calls += 1
            return super().learn(batch)

    own, usual = (language.agent(kind) for kind in (Counts, algorithm))
    for member in (own, usual):
        FINETUNE[algorithm]([member], gym(algorithm), max_steps=8, evaluation_rows=1, verbose=False)
    assert own.calls == 2 and own.updates
    assert_same(weights(own), weights(usual))


@pytest.mark.parametrize("algorithm", [GRPO, GSPO, CISPO, DPO, SFT])
def test_a_population_from_a_models_name(algorithm, recwarn):
    own = {"ALGO": algorithm.algo, "POP_SIZE": 2, "TOURN_SIZE": 2, "ELITISM": True, "EVAL_LOOP": 1}
    own |= {"PAD_TOKEN_ID": PAD, "PAD_TOKEN": "<pad>", "USE_VLLM": False, "MAX_GRAD_NORM": 0.5}
    own |= {"COSINE_LR_SCHEDULER": None, "UPDATE_EPOCHS": 2, "REDUCE_MEMORY_PEAK": True}
    pop = population(algorithm, hp=own, model_name=language.saved_model())
    assert [(type(agent), agent.index) for agent in pop] == [(algorithm, 0), (algorithm, 1)]
    assert {(a.lr, a.max_grad_norm, a.update_epochs) for a in pop} == {(1e-2, 0.5, 2)}
    assert not [w for w in recwarn if "INIT_HP" in str(w.message)]
    first, second = (agent.actor.get_input_embeddings().weight for agent in pop)
    assert first.data_ptr() == second.data_ptr() and pop[0].actor.peft_config["default"].r == 4


def test_init_hp_gives_the_pad_token():
    assert population(GRPO, 1, {"PAD_TOKEN_ID": 2, "PAD_TOKEN": "<unk>"})[0].pad_token_id == 2


@pytest.mark.parametrize("form", [dict, CosineLRScheduleConfig])
def test_init_hp_gives_the_cosine_schedule(form):
    schedule = form(num_epochs=10, warmup_proportion=0.3)
    (agent,) = population(SFT, 1, {"COSINE_LR_SCHEDULER": schedule})
    assert agent.learn(gym(SFT).reset())["lr"] == pytest.approx(1e-2 / 4)


@pytest.mark.parametrize(
    ("key", "library", "extra"),
    [("USE_VLLM", "vllm", "vllm"), ("USE_LIGER_LOSS", "liger_kernel", "liger")],
)
def test_a_back_end_that_is_not_installed_names_its_extra(key, library, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(ImportError, match=rf"{key.lower()}.*agilerl\[{extra}\]"):
        population(GRPO, 1, {key: True})


def test_a_population_needs_a_model():
    with pytest.raises(ValueError, match="model_name or actor_network"):
        create_population("GRPO", None, INIT_HP, tokenizer=language.tokenizer())


def test_a_hand_written_loop_learns_and_evolves():
    search = HyperparameterConfig(lr=RLParameter(min=1e-2, max=5e-2))
    pop, env = population(GRPO, hp={"LR": 2e-2}, hp_config=search, lora_config={"r": 4}), gym(GRPO)
    tournament = TournamentSelection(2, True, 2, 1)
    mutations = Mutations(0, 0.3, 0.2, 0.1, 0.1, 0.5, rand_seed=0)
    before, prompts, changes = pop[0].test(env, loop=2), env.reset(reset_dataloaders=True), set()
    for _ in range(4):
        for agent in pop:
            for _ in range(3):
                agent.set_reference_policy(env.num_epochs)
                ids, masks = agent.get_action(prompts)
                prompts, rewards = env.step(ids)
                assert math.isfinite(agent.learn((ids, masks, rewards))["loss"])
                agent.steps[-1] += len(ids)
            agent.test(env, loop=2)
        elite, pop = tournament.select(pop)
        pop = mutations.mutation(pop)
        changes |= {agent.mut for agent in pop}
    assert elite.fitness[-1] > before + 0.3 and "lr" in changes
    assert elite.steps[-1] == 48


@pytest.mark.parametrize("algorithm", [GRPO, DPO, SFT])
def test_members_are_scored_and_evolve_at_their_own_intervals(algorithm, capsys):
    pop, env, evolving = population(algorithm), gym(algorithm), evolution()
    options = {"evo_steps": 4, "evaluation_interval": 2, "max_steps": 48, "verbose": True}
    pop = finetune(pop, env, init_hp=INIT_HP, **evolving, **options)
    assert [agent.steps for agent in pop] == [[0, 8, 16, 24]] * 2
    assert evolving["tournament"].at == (16,)
    assert all(agent.fitness[-1] == agent.clone().test(env, loop=2) for agent in pop)
    assert "generation 3" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({}, [10, 10]),
        ({"num_epochs": 2}, [20, 20]),
        ({"max_steps": 27}, [14, 13]),
        ({"max_steps": 12, "num_epochs": 2}, [6, 6]),
        ({"max_steps": 1000, "num_epochs": 1}, [10, 10]),
    ],
)
def test_the_budget_is_rows_or_passes(options, steps):
    pop = finetune(population(), gym(SFT, rows(10)), **options)
    assert [agent.steps[-1] for agent in pop] == steps


def test_every_member_meets_every_row_once_in_a_pass():
    seen = []

    def reward(completion, answer, question):
        seen.append(question)
        return len(completion)

    test = [{"question": "held out", "answer": "0"}]
    finetune(population(GRPO), gym(GRPO, rows(10), test, reward_fn=reward), evaluation_interval=2)
    assert {seen.count(row["question"]) for row in rows(10)} == {2 * 4}


@pytest.mark.parametrize("algorithm", [GRPO, SFT])
def test_a_second_call_goes_on_where_the_first_ended(algorithm):
    options = {"evaluation_interval": 2}
    whole = finetune(population(algorithm), gym(algorithm), max_steps=32, **options)
    env = gym(algorithm)
    parts = finetune(population(algorithm), env, max_steps=16, **options)
    parts = finetune(parts, env, max_steps=32, **options)
    assert_same(*([agent.state_dict() for agent in pop] for pop in (whole, parts)))
    with pytest.warns(UserWarning, match="already taken max_steps=32"):
        assert finetune(parts, env, max_steps=32)[0].steps[-1] == 16


def test_a_population_evolves_across_calls_of_one_generation_each():
    pop, env, options = population(), gym(SFT), evolution()
    for total in (16, 32, 48):
        pop = finetune(pop, env, max_steps=total, evo_steps=2, **options)
    assert options["tournament"].at == (8, 16)


def test_the_elite_and_checkpoints_are_saved_and_load_again():
    saving = {"save_elite": True, "elite_path": "elite", "checkpoint_steps": 16}
    env, pop = gym(SFT), population(model_name=language.saved_model())
    pop = finetune(pop, env, max_steps=40, evaluation_interval=1, **saving)
    best = max(pop, key=lambda agent: agent.fitness[-1])
    assert_same(weights(agilerl.load("elite")), weights(best))
    assert [SFT.load(f"sft-checkpoint/{place}").steps[-1] for place in (0, 1)] == [16, 16]
    with pytest.warns(UserWarning, match="without `save_elite`"):
        finetune(pop, env, max_steps=48, elite_path="unused")
    assert not Path("unused").exists()


def test_save_llm_checkpoint_writes_what_peft_and_an_agent_read():
    agent, other = population(model_name=language.saved_model())
    save_llm_checkpoint(language.shaken(agent), "saved")
    other.load_checkpoint("saved")
    assert_same(weights(other), weights(agent))
    base = transformers.AutoModelForCausalLM.from_pretrained("tiny")
    plain, ids = peft.PeftModel.from_pretrained(base, "saved/adapter"), torch.arange(9)
    torch.testing.assert_close(plain(ids[None]).logits, agent.actor(ids[None]).logits)


@pytest.mark.skipif(not importlib.util.find_spec("wandb"), reason="needs the wandb extra")
def test_weights_and_biases_offline_gets_the_accuracy():
    logging = {"wb": True, "wandb_kwargs": {"dir": str(Path.cwd())}, "init_hp": {"MY_KEY": 1}}
    finetune(population(GRPO, 1), gym(GRPO), max_steps=4, max_reward=1, **logging)
    (log,) = Path("wandb").glob("offline-run-*/*.wandb")
    for text in (b"MY_KEY", b"fitness/best", b"accuracy", b"equal_reward_groups"):
        assert text in log.read_bytes()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda: {"env": gym(DPO)}, "needs a SFTGym, not PreferenceGym"),
        (lambda: {"pop": population(DPO)}, "DPO needs a PreferenceGym"),
        (lambda: {"pop": []}, "one or more"),
        (lambda: {"pop": population(hp={"MAX_MODEL_LEN": 6})}, r"row \d+.*limit is 6"),
        (lambda: {"max_reward": 1}, "no max_reward"),
        (lambda: {"evo_steps": 0}, "evo_steps"),
        (lambda: {"num_epochs": -1}, "num_epochs"),
        (lambda: {"accelerator": object()}, "accelerator"),
        (lambda: evolution(3), "population_size is 3"),
    ],
)
def test_bad_input_is_refused_before_any_training(change, cause):
    arguments = {"pop": population(), "env": gym(SFT)} | change()
    with pytest.raises(ValueError, match=cause):
        finetune_llm_sft(**arguments)
    assert not any(agent.updates for agent in arguments["pop"])
