"""What a run will need of one process's memory, worked out before any weight is loaded."""

import contextlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import torch
import transformers
from peft import LoraConfig
from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_utils import set_zero3_state

from agilerl.plugin_api import total_memory
from agilerl_llm.model.loading import dtype_for
from agilerl_llm.model.lora import LINEAR
from agilerl_llm.model.origin import QUANTISATION, saved_config
from agilerl_llm.model.peft import trained_size

LEAST_PASS = 2**28
_LIBRARIES = {"cpu": 6 * 10**8}
"""What the imports take of the device. On a GPU it is the context."""
_CONTEXT, _LOGITS = 5 * 10**8, 2 * 10**8
_BITS = {"load_in_4bit": 4.2, "load_in_8bit": 8.1}
"""For each weight, with its share of the scales."""


@dataclass(frozen=True)
class Footprint:
    """In bytes, for one process."""

    model: int
    """With the libraries."""
    trained: int
    """One member's weights, in float32."""

    @classmethod
    def of(
        cls,
        model: PreTrainedModel | str,
        settings: Mapping[str, object],
        lora: LoraConfig | None,
        device: torch.device,
        parts: int,
    ) -> Self | None:
        """Without `lora`, all weights are trained. The model is divided into so many `parts`.

        None if there is no configuration to go by, for which loading has the words.
        """
        if isinstance(model, str):
            if (config := saved_config(model, settings, offline=False)) is None:
                return None
            dtype, remote = dtype_for(config, settings, device), settings.get("trust_remote_code")
            method = settings.get(QUANTISATION) or getattr(config, QUANTISATION, None) or {}
            # Under ZeRO 3, transformers would otherwise divide and fill even these empty weights.
            with contextlib.suppress(ValueError), torch.device("meta"), set_zero3_state():
                make = transformers.AutoModelForCausalLM.from_config
                model = make(config, dtype=dtype, trust_remote_code=bool(remote))
            if isinstance(model, str):
                return None
            bits = _bits(method)
        elif hasattr(model, "get_decoder"):
            bits = None
        else:
            return None
        head = model.get_output_embeddings()
        linear = [m.weight for m in model.modules() if isinstance(m, LINEAR) and m is not head]
        weights = sum(p.nbytes for p in model.parameters())
        weights -= sum(int(w.nbytes - w.numel() * bits / 8) for w in linear) if bits else 0
        if parts > 1:  # and what is whole while it runs
            embeddings = sum(
                m.weight.nbytes for m in model.modules() if isinstance(m, nn.Embedding)
            )
            layer = weights // model.config.get_text_config().num_hidden_layers
            weights = (weights if lora else 2 * weights) // parts + 2 * (embeddings + layer)
        trained = (
            trained_size(model, lora)
            if lora
            else sum(map(torch.numel, model.parameters())) // parts
        )
        return cls(weights + _LIBRARIES.get(device.type, _CONTEXT) + _LOGITS, 4 * trained)

    def total(self, members: int, pass_bytes: int = LEAST_PASS) -> int:
        """Each member and the champion has weights, two moments and a copy in a checkpoint. Then
        come a gradient, the weights in the model's type, and the first member as it began.
        """
        return self.model + (4 * (members + 1) + 3) * self.trained + pass_bytes


def _bits(method: object) -> float | None:
    """For each quantised weight, from a `quantization_config`. In doubt it is the fewer."""
    get = method.get if isinstance(method, Mapping) else lambda key: getattr(method, key, None)
    known = next((bits for key, bits in _BITS.items() if get(key)), get("bits"))
    return known or (8 if "8" in str(get("quant_method")) else 4) if method else None


def device_memory(device: torch.device, processes: int) -> int:
    """The whole of it and not what is free now, so that one machine always makes one plan."""
    sharing = min(processes, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    return total_memory(device) // (sharing if device.type in ("cpu", "mps") else 1)


def pass_bytes(gibibytes: float | None, device: torch.device) -> int:
    """For activations in training, and for keys and values in generation."""
    return int((gibibytes or (1 if device.type == "cpu" else 2)) * 2**30)
