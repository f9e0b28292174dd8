"""A plain model whose weights include an adapter."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from agilerl.plugin_api import UsageError
from agilerl_llm.model.lora import Lora


@torch.no_grad()
def merged(model: Any, lora: Lora) -> Any:
    """Give `model` new weights. Its old ones are not written to.

    Quantised ones become the values that they stood for, which is what the adapter was added to.
    """
    if getattr(model, "is_quantized", False):
        try:
            model = model.dequantize(model.dtype)
        except NotImplementedError:
            raise UsageError(
                "The model is quantised in a way that transformers cannot undo, so the adapter "
                "cannot be merged into it. Use the saved agent's adapter/ on that model."
            ) from None
    generator = torch.Generator(model.device).manual_seed(0)
    for name, down, up in lora.layers():
        layer = model.get_submodule(name)
        change = lora.scaling * up @ down
        weight = layer.weight + (change.T if isinstance(layer, Conv1D) else change)
        weight = _rounded(weight, layer.weight.dtype, generator)
        layer.weight = nn.Parameter(weight.contiguous(), False)
    return model


def _rounded(exact: Tensor, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """Stochastically. In half precision, the nearest value to a slightly changed weight is the old
    one, so rounding to it would take out what was learned.
    """
    if exact.dtype == dtype:
        return exact
    nearest = exact.to(dtype)
    error = exact - nearest
    beyond = nearest.nextafter(torch.full_like(nearest, torch.inf).copysign(error).to(dtype))
    chance = error / (beyond.float() - nearest.float())
    drawn = torch.rand(exact.shape, generator=generator, device=exact.device)
    return torch.where(drawn < chance, beyond, nearest)
