"""Where an agent runs: its device, its processes, and the libraries that do part of its work."""

import contextlib
import functools
import logging
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from agilerl.plugin_api import Ranks, UsageError, gpu, import_extra, truth
from agilerl_llm.backends.deepspeed import zero_of
from agilerl_llm.backends.fsdp import FSDPSharder
from agilerl_llm.backends.vllm import VLLMConfig, VLLMEngine, vllm_config_of
from agilerl_llm.batch import Sample
from agilerl_llm.model.backbone import Backbone, Sharder
from agilerl_llm.model.generation import (
    GenerationRequest,
    Generator,
    TorchGenerator,
)
from agilerl_llm.model.loading import (
    LoadedModel,
    ModelSource,
    default_dtype,
    load_model,
    model_settings,
)
from agilerl_llm.model.networks import Adapter, TrainableModule
from agilerl_llm.model.peft import lora_config_of, new_lora
from agilerl_llm.model.sampling import SamplingParams
from agilerl_llm.model.scoring import Scorer

if TYPE_CHECKING:
    from accelerate import Accelerator

_log = logging.getLogger("agilerl")
BACKEND_KEYWORDS = ("accelerator", "use_vllm", "vllm_config", "use_liger_loss", "fsdp")
_PRECISIONS = {"bf16": "bfloat16", "fp16": "float16"}
_CPU = torch.device("cpu")
_TOLERANCES = {"float32": 0.02, "bfloat16": 0.2}
"""Of a relative error. Rounding alone, in TensorFloat-32 too, comes to under a fifth of this."""
_TRIAL_PROMPTS = [np.array(tokens) for tokens in ([3, 9, 4, 7, 5], [3, 9, 4, 7, 5], [3, 9, 8])]
_TRIAL_LR = 2e-2


class Backend:
    """None of it is saved with an agent."""

    def __init__(
        self,
        accelerator: "Accelerator | None",
        use_vllm: bool,
        vllm_config: VLLMConfig | Mapping[str, object] | None,
        use_liger_loss: bool,
        fsdp: bool = False,
    ) -> None:
        self.ranks, self._zero = Ranks(accelerator), zero_of(accelerator)
        self.vllm = vllm_config_of(vllm_config) if truth("use_vllm", use_vllm) else None
        self.use_liger = truth("use_liger_loss", use_liger_loss)
        self.fsdp = (truth("fsdp", fsdp) or self.ranks.wants_fsdp) and self.ranks.count > 1
        if truth("fsdp", fsdp) and accelerator is None:
            raise UsageError(
                "FSDP divides a model among launched processes. Give --accelerate or accelerator=."
            )
        others = {"DeepSpeed": self._zero, "vLLM": self.vllm, "Liger": self.use_liger}
        if self.fsdp and any(others.values()):
            raise UsageError(f"FSDP does not go with {next(k for k, v in others.items() if v)}.")
        if vllm_config is not None and self.vllm is None:
            warnings.warn("vllm_config is not used without use_vllm=True.", stacklevel=4)

    def require_libraries(self) -> None:
        """Before the model is loaded, which can take minutes."""
        if self.vllm:
            import_extra("vllm", "use_vllm", "vllm")
        if self.use_liger:
            import_extra("liger_kernel", "use_liger_loss", "liger")

    def choose_device(
        self, given: str | torch.device | None, model: ModelSource | None, quiet: bool
    ) -> str | torch.device:
        """With "auto", a GPU is taken only if it trains as the CPU does."""
        if accelerator := self.ranks.accelerator:
            return "cpu" if accelerator.device.type == "cpu" else accelerator.device
        if given is None:
            given = getattr(model, "device", "auto") if isinstance(model, nn.Module) else "auto"
        if not (isinstance(given, str) and given.lower() == "auto"):
            return given
        if (device := gpu()) is None:
            return "cpu"
        if (fault := device_fault(device)) and not quiet:
            _log.warning(
                "The GPU failed a trial update (%s), so the CPU is used. To use the GPU all the "
                'same, give device="%s".',
                *(fault, device),
            )
        return "cpu" if fault else device

    def load(
        self, model: ModelSource, config: object, device: torch.device, full: bool
    ) -> LoadedModel:
        """`full` says that members train the model's own weights."""
        settings, zero = model_settings(config), self._zero
        dtype = self.with_precision({}).get("dtype")
        settings = settings if isinstance(model, nn.Module) else self.with_precision(settings)
        with zero.loading() if zero else contextlib.nullcontext():
            shard: Sharder | None = zero.shard if zero and zero.stage == 3 else None
            shard = FSDPSharder(device, full) if self.fsdp else shard
            loaded = load_model(model, settings, device, shard)
        if dtype and (actual := loaded.backbone.dtype) != getattr(torch, str(dtype)):
            warnings.warn(f"The model stays {actual}, whatever mixed_precision says.", stacklevel=4)
        return loaded

    def with_precision(self, settings: Mapping[str, object]) -> dict[str, object]:
        """With the accelerator's type, unless they have one."""
        dtype = _PRECISIONS.get(getattr(self.ranks.accelerator, "mixed_precision", ""))
        return ({"dtype": dtype} if dtype else {}) | dict(settings)

    @property
    def parts(self) -> int:
        """Among how many processes the model is divided."""
        return self.ranks.count if self.fsdp or (self._zero and self._zero.stage == 3) else 1

    def check(self, is_full: bool, has_dora: bool, saves_modules: bool, is_quantised: bool) -> None:
        """Refuse what one of the libraries would get wrong."""
        is_divided = self.fsdp or (self._zero and self._zero.stage == 3)
        divider = "FSDP" if self.fsdp else "ZeRO stage 3"
        kind = "full fine-tuning" if is_full else "DoRA" if has_dora else "modules_to_save"
        is_plain = not (is_full or has_dora or saves_modules)
        clashes = {
            ("vLLM", kind): self.vllm and not is_plain,
            ("Liger", kind): self.use_liger and (is_full or saves_modules),
            ("DeepSpeed", kind): self._zero and is_full,
            (divider, kind): is_divided and not (is_plain or is_full),
            (divider, "a quantised model"): is_divided and is_quantised,
            ("Quantisation", kind): is_quantised and is_full,
        }
        if clash := next((pair for pair, applies in clashes.items() if applies), None):
            raise UsageError(" does not go with ".join(clash) + ".")

    def generator(self, backbone: Backbone, max_rank: int, max_length: int | None) -> Generator:
        if self.vllm:
            return VLLMEngine.join(backbone, self.vllm, self.ranks, max_rank, max_length)
        return TorchGenerator(backbone)

    def step(self, network: TrainableModule, lr: float, max_norm: float) -> float:
        """On the sum of every process's gradient. Returns its norm."""
        if self._zero:
            return self._zero.step(network, lr, max_norm)
        if self.fsdp and isinstance(network, Adapter) and network.lora.is_full:
            squares = nn.utils.get_total_norm(network.gradients()).square()  # FSDP has summed it
            self.ranks.add_up([squares])
            return network.step(lr, max_norm, squares.sqrt())
        self.ranks.add_up(network.gradients())
        return network.step(lr, max_norm)


@functools.cache
def device_fault(device: torch.device) -> str | None:
    """What goes wrong there, in words, when a tiny model generates and takes one step."""
    try:
        for dtype in dict.fromkeys(("float32", default_dtype(device))):
            for shared in (True, False):
                tried, trusted = (
                    _TinyLearner.on(device, dtype, shared),
                    _TinyLearner.on(_CPU, "float32", shared),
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
class _TinyLearner:
    scorer: Scorer
    adapter: Adapter

    @classmethod
    def on(cls, device: torch.device, dtype: str, shared: bool) -> "_TinyLearner":
        sizes = {"vocab_size": 32, "hidden_size": 64, "intermediate_size": 64}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
        config = transformers.LlamaConfig(
            **sizes, **heads, num_hidden_layers=2, initializer_range=0.1
        )
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            model = transformers.AutoModelForCausalLM.from_config(config)
        backbone = Backbone(model.to(getattr(torch, dtype)), {}, device, None)
        settings = lora_config_of({"r": 4, "lora_alpha": 1, "init_lora_weights": False})
        adapter = Adapter(new_lora(backbone.model, settings, 0), 0.0, 4, 4)
        return cls(Scorer(backbone, Ranks(), shared and backbone.shares_prefixes), adapter)

    def generate(self) -> tuple[list[Sample], Tensor]:
        request = GenerationRequest(
            self.adapter.lora,
            SamplingParams(set()),
            self.scorer.share_prefixes,
            prompts=_TRIAL_PROMPTS,
            limits=[6, 6, 3],
            seeds=[0, 1, 2],
        )
        (completions,) = TorchGenerator(self.scorer.backbone).generate([request])
        samples = [
            Sample.of_response(p, c.tokens)
            for p, c in zip(_TRIAL_PROMPTS, completions, strict=True)
        ]
        return samples, torch.from_numpy(np.concatenate([c.logprobs for c in completions]))

    def learn(self, samples: list[Sample]) -> dict[str, Tensor]:
        with self.scorer.forward_with_grad(self.adapter.lora, samples, None) as output:
            output.logprobs.mean().neg().backward()
        before = output.logprobs.detach()
        gradient = torch.cat([part.flatten() for part in self.adapter.gradients()])
        self.adapter.step(_TRIAL_LR, 1.0)
        gains = torch.cat(self.scorer.per_sample(self.adapter.lora, samples)) - before
        return {
            "log-probabilities": before.cpu(),
            "gradients": gradient.cpu(),
            "updates": gains.cpu(),
        }
