"""Fine-tuning a tiny language model, as a script for AgileRL 2.7 does."""

import string

import numpy as np
import tokenizers
import torch
import transformers
from datasets import Dataset
from peft import LoraConfig

from agilerl.algorithms import DPO, GRPO, SFT
from agilerl.llm_envs import PreferenceGym, ReasoningGym, SFTGym, TokenObservationWrapper
from agilerl.training.train_llm import (
    finetune_llm_multiturn,
    finetune_llm_preference,
    finetune_llm_reasoning,
    finetune_llm_sft,
)
from agilerl.utils.llm_utils import compare_responses, create_llm_accelerator, sample_eval_prompts
from agilerl.utils.utils import create_population

SPECIAL = ["<pad>", "<end>", "<unk>", "<user>", "<assistant>"]
TOKENS = [*SPECIAL, *string.digits, *" +=?\n"]
CHAT = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
TEMPLATE = [{"role": "user", "content": "{question}"}, {"role": "assistant", "content": "="}]
OPTIONS = {"max_steps": 4, "evaluation_interval": 2, "verbose": False, "wandb_project": "sums"}


def tokenizer():
    words = tokenizers.models.WordLevel({token: i for i, token in enumerate(TOKENS)}, "<unk>")
    core = tokenizers.Tokenizer(words)
    core.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex(r"[\s\S]"), "isolated")
    core.decoder = tokenizers.decoders.Fuse()
    core.add_special_tokens(SPECIAL)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="<end>", chat_template=CHAT
    )


def model():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    tokens = {"vocab_size": len(TOKENS), "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 1}
    config = transformers.LlamaConfig(num_hidden_layers=1, **sizes, **tokens)
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(config)


def lora():
    return LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")


def rows():
    prompts, sums = [f"{n}+1" for n in range(4)], [f" = {n + 1}" for n in range(4)]
    columns = {"question": prompts, "prompt": prompts, "rejected": [" = ?"] * 4}
    return Dataset.from_dict(columns | dict.fromkeys(("answer", "chosen", "target"), sums))


def reward(completion, answer, question):
    return float(sum(map(int, filter(str.isdigit, completion))))


class Game:
    def reset(self, seed=None):
        self.left = 2
        return "1+1", {}

    def step(self, action):
        self.left -= 1
        return "2+2", reward(action, None, None), not self.left, False, {}


def agent(algorithm, **options):
    parts = {"actor_network": model(), "lora_config": lora(), "gradient_checkpointing": False}
    return algorithm(pad_token_id=0, pad_token="<pad>", batch_size=2, lr=1e-2, **parts, **options)


def population(algo):
    hp = {"BATCH_SIZE": 2, "GROUP_SIZE": 2, "MAX_OUTPUT_TOKENS": 3, "MAX_MODEL_LEN": 64}
    hp |= {"CLIP_COEF": [0.8, 1.3]} if algo == "GRPO" else {}
    parts = {"tokenizer": tokenizer(), "actor_network": model(), "lora_config": lora()}
    return create_population(algo, None, hp, accelerator=create_llm_accelerator(), **parts)


def reasoning_gym():
    return ReasoningGym(rows(), rows(), tokenizer(), reward, TEMPLATE, data_batch_size_per_gpu=2)


def run_reasoning_by_hand():
    env, learner = reasoning_gym(), agent(GRPO, group_size=2, max_output_tokens=3, beta=0.01)
    result = learner.get_action(obs=env.reset(reset_dataloaders=True))
    _, rewards = env.step(completions=result.completion_ids)
    metrics = learner.learn((result.completion_ids, result.action_masks, rewards))
    assert rewards.shape == (2, 2) and np.isfinite([metrics["mean_loss"], metrics["mean_kl"]]).all()


def run_reasoning_with_train():
    (trained,) = finetune_llm_reasoning(pop=population("GRPO"), env_fn=reasoning_gym, **OPTIONS)
    assert trained.steps[-1] == 4 and trained.fitness


def run_preference_by_hand():
    env = PreferenceGym(rows(), rows(), tokenizer(), data_batch_size_per_gpu=4)
    learner, batch = agent(DPO, nll_alpha=0.0), env.reset()
    first, *_, last = (learner.learn(experiences=batch) for _ in range(4))
    assert last["mean_loss"] < first["mean_loss"]
    assert last["mean_chosen_reward"] > last["mean_rejected_reward"]


def run_preference_with_train():
    env = PreferenceGym(rows(), rows(), tokenizer(), data_batch_size_per_gpu=2)
    (trained,) = finetune_llm_preference(pop=[agent(DPO)], env=env, **OPTIONS)
    samples = sample_eval_prompts(env, n=1)
    assert samples[0][1:] == (f" = {int(samples[0][0][0]) + 1}", " = ?") and trained.steps[-1] == 4
    compare_responses(trained, tokenizer(), samples, max_new_tokens=2)


def run_sft_by_hand():
    env = SFTGym(rows(), rows(), tokenizer(), data_batch_size_per_gpu=4, response_column="chosen")
    learner, batch = agent(SFT), env.reset()
    first, *_, last = (learner.learn(batch)["mean_loss"] for _ in range(4))
    assert last < first
    learner.save_checkpoint("sft", save_optimizer=False)
    twin = agent(SFT)
    twin.load_checkpoint("sft", load_optimizer=False)
    assert twin.learn(batch)["mean_loss"] < first


def run_sft_with_train():
    env = SFTGym(rows(), rows(), tokenizer(), data_batch_size_per_gpu=2)
    (trained,) = finetune_llm_sft(pop=[agent(SFT)], env=env, **OPTIONS)
    assert trained.steps[-1] == 4 and trained.fitness


def make_game():
    return TokenObservationWrapper(Game(), tokenizer(), 2, 0, max_model_len=64, max_output_tokens=3)


def run_multi_turn_by_hand():
    (learner,), env = population("LLMREINFORCE"), make_game()
    (prompt, _), lengths, over = env.reset(seed=0), [], False
    while not over:
        lengths.append(prompt["input_ids"].shape[1])
        tokens = learner.get_action([prompt], training=False).completion_ids[0]
        prompt, _, over, _, _ = env.step(tokens)
    assert lengths[0] == len(["<user>", *"1+1", "<end>", "<assistant>"]) < lengths[1] - 6


def run_multi_turn_with_train():
    (trained,) = finetune_llm_multiturn(population("GRPO"), 2, make_game, **OPTIONS)
    assert trained.steps[-1] >= 4 and trained.scores
