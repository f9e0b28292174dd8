"""Where an agent runs, and on which back ends. None of it is saved with the agent."""

import contextlib
import logging
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from agilerl.plugin_api import Ranks, import_extra, truth
from agilerl_llm.algorithms.trial import fault_of
from agilerl_llm.backends.deepspeed import zero_of
from agilerl_llm.backends.vllm import vllm_config_of
from agilerl_llm.model.loading import Opened, model_settings, open_model
from agilerl_llm.model.trained import Trained

_log = logging.getLogger("agilerl")
KEYWORDS = ("accelerator", "use_vllm", "vllm_config", "use_liger_loss")
_PRECISIONS = {"bf16": "bfloat16", "fp16": "float16"}


class Placement:
    def __init__(
        self, accelerator: Any, use_vllm: Any, vllm_config: Any, use_liger_loss: Any
    ) -> None:
        self.ranks, self._zero = Ranks(accelerator), zero_of(accelerator)
        self.vllm = vllm_config_of(vllm_config) if truth("use_vllm", use_vllm) else None
        self.liger = truth("use_liger_loss", use_liger_loss)
        if vllm_config is not None and self.vllm is None:
            warnings.warn("vllm_config is not used without use_vllm=True.", stacklevel=3)

    def require_libraries(self) -> None:
        """Before the model is loaded, which can take minutes."""
        if self.vllm:
            import_extra("vllm", "use_vllm", "vllm")
        if self.liger:
            import_extra("liger_kernel", "use_liger_loss", "liger")

    def device(
        self, given: str | torch.device | None, model: Any, quiet: bool
    ) -> str | torch.device:
        if accelerator := self.ranks.accelerator:
            return "cpu" if accelerator.device.type == "cpu" else accelerator.device
        if given is None:
            given = getattr(model, "device", "auto") if isinstance(model, nn.Module) else "auto"
        if not (isinstance(given, str) and given.lower() == "auto" and torch.cuda.is_available()):
            return given
        if (fault := fault_of(torch.device("cuda"))) and not quiet:
            _log.warning(
                "The GPU failed a trial update (%s), so the CPU is used. To use the GPU all the "
                'same, give device="cuda".',
                fault,
            )
        return "cpu" if fault else "cuda"

    def open(self, model: Any, config: Mapping[str, Any] | None, device: torch.device) -> Opened:
        settings, zero = model_settings(config), self._zero
        dtype = _PRECISIONS.get(getattr(self.ranks.accelerator, "mixed_precision", ""))
        if dtype and not isinstance(model, nn.Module):
            settings = {"dtype": dtype} | settings
        with zero.loading() if zero else contextlib.nullcontext():
            shard = zero.shard if zero and zero.stage == 3 else None
            opened = open_model(model, settings, device, shard)
        if dtype and (own := opened.backbone.model.dtype) != getattr(torch, dtype):
            warnings.warn(f"The model stays {own}, whatever mixed_precision says.", stacklevel=3)
        return opened

    def step(self, network: Trained, lr: float, max_norm: float) -> float:
        """On the sum of every process's gradient. Returns its norm."""
        if self._zero:
            return self._zero.step(network, lr, max_norm)
        self.ranks.add_up(network.gradients())
        return network.step(lr, max_norm)
