"""Tiny real models, a tokenizer of single characters, and data for them."""

import functools
import runpy
import string
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers

from agilerl.llm_envs import DialogueGym, MultiTurnGym, PreferenceGym, ReasoningGym, SFTGym

SPECIAL = ["<pad>", "<end>", "<unk>", "<user>", "<assistant>", "<system>"]
CHARACTERS = string.digits + string.ascii_lowercase + " +=?{}\n"
PAD, END, VOCABULARY = 0, 1, len(SPECIAL) + len(CHARACTERS)
CHAT = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
GUESS = Path(__file__).parents[1] / "examples/llm/guess.py"
_guess = runpy.run_path(str(GUESS))
GuessTheNumber, logged_games = _guess["GuessTheNumber"], _guess["logged_games"]
_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_GATED = _SIZES | {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
FAMILIES = {
    "llama": _GATED,
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 128},
    "qwen3": _GATED,
    "mistral": _GATED | {"sliding_window": 5},
    "granite": _GATED | {"logits_scaling": 3.0, "attention_multiplier": 0.5},
    "gemma2": _GATED | {"final_logit_softcapping": 2.0},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
    "lfm2": _SIZES | {"intermediate_size": 48, "num_key_value_heads": 2, "full_attn_idxs": [1]},
}


def tokenizer(**changes):
    vocabulary = {token: i for i, token in enumerate([*SPECIAL, *CHARACTERS])}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex("[\\s\\S]"), "isolated")
    core.decoder = tokenizers.decoders.Fuse()
    core.add_special_tokens(SPECIAL)
    settings = {"pad_token": "<pad>", "eos_token": "<end>", "chat_template": CHAT} | changes
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **settings)


def model(family="llama", seed=0):
    """Shared between tests, since an agent leaves the object that it is given alone."""
    return _model(family, seed)


@functools.cache
def _model(family, seed):
    tokens = {
        "vocab_size": VOCABULARY,
        "pad_token_id": PAD,
        "eos_token_id": END,
        "bos_token_id": END,
    }
    config = transformers.AutoConfig.for_model(
        family, **FAMILIES[family], **tokens, initializer_range=0.2
    )
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        return transformers.AutoModelForCausalLM.from_config(config).eval()


def saved_model(folder="tiny", family="llama", **changes):
    model(family).save_pretrained(folder)
    tokenizer(**changes).save_pretrained(folder)
    return str(folder)


def saved_multimodal(folder="seeing"):
    """A Qwen3.5, of which transformers loads only the text's part as a causal language model."""
    text = _GATED | {"vocab_size": VOCABULARY, "eos_token_id": END, "initializer_range": 0.2}
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
    text |= {"head_dim": 64, "rope_parameters": rope}
    text |= {"layer_types": ["linear_attention", "full_attention"]}
    text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 1}
    config = transformers.Qwen3_5Config(
        text_config=text, vision_config=vision | {"out_hidden_size": 32}
    )
    transformers.Qwen3_5ForConditionalGeneration(config).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def agent(algorithm, family="llama", **options):
    """Its adapter starts at zero. `shaken` makes it matter."""
    defaults = {"actor_network": model(family), "max_output_tokens": 6, "lr": 1e-2}
    return algorithm(**defaults | {"lora_config": {"r": 4}} | options)


@torch.no_grad()
def shaken(agent, seed=0, size=0.05):
    generator = torch.Generator().manual_seed(seed)
    for parameter in agent.networks()["adapter"].parameters():
        parameter.add_(size * torch.randn(parameter.shape, generator=generator))
    return agent


def rows(count=24, seed=0):
    """Every gym's columns. Prompts differ in length, and some share their start."""
    rng, result = np.random.default_rng(seed), []
    for i in range(count):
        a, b = i, int(10 ** rng.uniform(0, 3))
        text, total = f"{a}+{b}=?", str(a + b)
        result.append(
            {"question": text, "answer": total, "prompt": text, "target": f"is {total}"}
            | {"chosen": f"is {total}", "rejected": "no idea"[: 2 + i % 6]}
        )
    return result


def digits(completion, answer, question):
    """The share of the completion that is digits, which even a tiny model can raise."""
    return sum(map(str.isdigit, completion)) / max(1, len(completion))


def gym(algorithm, train=None, test=None, **options):
    data = (train or rows(), test or rows(8, seed=1), options.pop("tokenizer", None) or tokenizer())
    options = {"data_batch_size_per_gpu": 4} | options
    if algorithm.algo in ("ILQL", "BC_LM"):
        return DialogueGym(train or logged_games(24), test or logged_games(8), data[2], **options)
    if algorithm.algo in ("DPO", "SFT"):
        return (PreferenceGym if algorithm.algo == "DPO" else SFTGym)(*data, **options)
    return ReasoningGym(*data, **{"reward_fn": digits} | options)


class Digits:
    """A game of one to three turns, by its seed. Each earns the share of digits in it."""

    def reset(self, seed):
        self.left = 1 + seed % 3
        return f"game {seed % 10}", {}

    def step(self, action):
        self.left -= 1
        return f"{self.left} left", digits(action, None, None), not self.left, False, {}


def games(factory=Digits, **options):
    return MultiTurnGym(factory, tokenizer(), **{"data_batch_size_per_gpu": 4} | options)


def experience(agent, env):
    """What `learn` takes, for the gym's next batch."""
    if isinstance(env, MultiTurnGym):
        return agent.play(env)
    if not isinstance(env, ReasoningGym):
        return env.reset()
    ids, masks = agent.get_action(env.reset())
    return ids, masks, env.step(ids)[1]
