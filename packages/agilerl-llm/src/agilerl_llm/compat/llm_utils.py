"""`agilerl.utils.llm_utils`: what a script does before and after fine-tuning."""

import os
import random
import textwrap
from collections.abc import Mapping, Sequence

import torch
from accelerate import Accelerator
from transformers import BitsAndBytesConfig, PreTrainedTokenizerBase

from agilerl.plugin_api import UsageError, integer, number, refuse_unknown
from agilerl_llm.algorithms.base import LLMAlgorithm
from agilerl_llm.compat.gyms import (
    DialogueGym,
    Gym,
    MultiTurnGym,
    PreferenceGym,
    ReasoningGym,
    SFTGym,
)

__all__ = [
    "DialogueGym",
    "MultiTurnGym",
    "PreferenceGym",
    "ReasoningGym",
    "SFTGym",
    "build_bnb_quantization_config",
    "compare_responses",
    "create_llm_accelerator",
    "sample_eval_prompts",
]

Example = tuple[str, str | None, str | None]
"""A prompt, and any chosen and rejected response."""
_QUANTIZATIONS: dict[str, dict[str, object]] = {
    "int8": {"load_in_8bit": True},
    "nf4": {
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_compute_dtype": torch.bfloat16,
        "bnb_4bit_use_double_quant": True,
    },
}


def create_llm_accelerator(*, deepspeed_plugin: object = None) -> Accelerator | None:
    """None for one process on a CPU, which needs none."""
    is_launched = int(os.environ.get("WORLD_SIZE", 1)) > 1
    if deepspeed_plugin is None and not is_launched and not torch.cuda.device_count():
        return None
    return Accelerator(deepspeed_plugin=deepspeed_plugin)


def build_bnb_quantization_config(spec: object) -> BitsAndBytesConfig | None:
    """From `nf4`, `int8`, `none`, or a mapping of the configuration's keywords."""
    if isinstance(spec, str):
        name = spec.strip().lower() or "none"
        refuse_unknown("quantization", [name], [*_QUANTIZATIONS, "none"])
        spec = _QUANTIZATIONS.get(name)
    if not isinstance(spec, Mapping | BitsAndBytesConfig | None):
        raise UsageError(f"A quantization is a name, a mapping or a BitsAndBytesConfig: {spec!r}.")
    return BitsAndBytesConfig(**spec) if isinstance(spec, Mapping) else spec


def sample_eval_prompts(env: Gym, n: int = 5, seed: int = 0) -> list[Example]:
    """Up to `n` of the held-out rows."""
    count = min(integer("n", n), len(env.test_rows))
    examples = []
    for row in random.Random(seed).sample(list(env.test_rows), count):
        said = [env.format.decode(one.tokens[len(row.prompt) :]) for one in row.responses]
        chosen, rejected = [*said, None, None][:2]
        examples.append((row.text, chosen, rejected))
    return examples


def compare_responses(
    agent: LLMAlgorithm,
    tokenizer: PreTrainedTokenizerBase,
    samples: Sequence[Example],
    max_new_tokens: int = 200,
    temperature: float = 1.0,
    do_sample: bool = False,
    skip_special_tokens: bool = True,
    show_base_model: bool = True,
) -> None:
    """Print each prompt with the data's responses, the base model's and the agent's."""
    options: dict[str, object] = {"max_new_tokens": integer("max_new_tokens", max_new_tokens)}
    options |= {"do_sample": do_sample, "pad_token_id": tokenizer.eos_token_id}
    options |= {"temperature": number("temperature", temperature)} if do_sample else {}
    models = {"Base model": agent.backbone.whole_model()} if show_base_model else {}
    models["Fine-tuned model"] = agent.actor.eval()
    for place, (prompt, chosen, rejected) in enumerate(samples, 1):
        texts = {"Prompt": prompt, "Chosen": chosen, "Rejected": rejected}
        ids = tokenizer(prompt, return_tensors="pt")["input_ids"].to(agent.device)
        for name, model in models.items():
            tokens = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)
            said = tokens[0, ids.shape[1] :]
            texts[name] = tokenizer.decode(said, skip_special_tokens=skip_special_tokens)
        print(f"\nSample {place} of {len(samples)}")
        for name, text in texts.items():
            if text is not None:
                print(f"{name}:\n{textwrap.indent(text.strip(), '    ')}")
