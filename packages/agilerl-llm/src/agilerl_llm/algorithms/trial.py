"""Whether a device trains as the CPU does. `device="auto"` takes a GPU only if so."""

import functools
from dataclasses import dataclass

import numpy as np
import torch
import transformers
from torch import Tensor

from agilerl.plugin_api import Ranks
from agilerl_llm.model import peft as _peft
from agilerl_llm.model.adapter import Adapter
from agilerl_llm.model.backbone import Backbone
from agilerl_llm.model.generation import OwnGenerator, Request
from agilerl_llm.model.loading import usual_dtype
from agilerl_llm.model.sampling import Sampling
from agilerl_llm.model.scoring import Sample, Scorer

_CPU = torch.device("cpu")
_TOLERANCES = {"float32": 0.02, "bfloat16": 0.2}
"""Of a relative error. Rounding alone, in TensorFloat-32 too, comes to under a fifth of this."""
_PROMPTS = [np.array(tokens) for tokens in ([3, 9, 4, 7, 5], [3, 9, 4, 7, 5], [3, 9, 8])]
_STEP = 2e-2


@functools.cache
def fault_of(device: torch.device) -> str | None:
    """What goes wrong there, in words, when a tiny model generates and takes one step."""
    try:
        for dtype in dict.fromkeys(("float32", usual_dtype(device))):
            for shared in (True, False):
                tried, trusted = (
                    _Learner.on(device, dtype, shared),
                    _Learner.on(_CPU, "float32", shared),
                )
                samples, drawn = tried.generate()
                found, expected = tried.learn(samples), trusted.learn(samples)
                found["samples"], expected["samples"] = drawn, expected["log-probabilities"]
                for name, values in expected.items():
                    error = torch.dist(found[name], values) / values.norm()
                    if not error <= _TOLERANCES[dtype]:
                        return f"in {dtype}, its {name} differ from the CPU's by {error:.0%}"
    except Exception as error:  # a driver, a kernel or our own code
        return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    return None


@dataclass(frozen=True)
class _Learner:
    scorer: Scorer
    adapter: Adapter

    @classmethod
    def on(cls, device: torch.device, dtype: str, shared: bool) -> "_Learner":
        sizes = {"vocab_size": 32, "hidden_size": 64, "intermediate_size": 64}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
        config = transformers.LlamaConfig(
            **sizes, **heads, num_hidden_layers=2, initializer_range=0.1
        )
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            model = transformers.AutoModelForCausalLM.from_config(config)
        backbone = Backbone(model.to(getattr(torch, dtype)), {}, device, None)
        settings = _peft.lora_config_of({"r": 4, "lora_alpha": 1, "init_lora_weights": False})
        adapter = Adapter(_peft.new_lora(backbone.model, settings, 0), 0.0, 4, 4)
        return cls(Scorer(backbone, Ranks(), shared and backbone.shares), adapter)

    def generate(self) -> tuple[list[Sample], Tensor]:
        asked = {"prompts": _PROMPTS, "limits": [6, 6, 3], "seeds": [0, 1, 2]}
        request = Request(self.adapter.lora, Sampling(set()), self.scorer.shared, **asked)  # type: ignore[arg-type]
        (said,) = OwnGenerator(self.scorer.backbone).generate([request])
        samples = [Sample.after(p, own.tokens) for p, own in zip(_PROMPTS, said, strict=True)]
        return samples, torch.from_numpy(np.concatenate([own.logprobs for own in said]))

    def learn(self, samples: list[Sample]) -> dict[str, Tensor]:
        with self.scorer.learning(self.adapter.lora, samples, None) as scored:
            scored.logprobs.mean().neg().backward()
        before = scored.logprobs.detach()
        gradient = torch.cat([part.flatten() for part in self.adapter.gradients()])
        self.adapter.step(_STEP, 1.0)
        gains = torch.cat(self.scorer.each(self.adapter.lora, samples)) - before
        return {
            "log-probabilities": before.cpu(),
            "gradients": gradient.cpu(),
            "updates": gains.cpu(),
        }
