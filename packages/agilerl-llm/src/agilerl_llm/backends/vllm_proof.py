"""Proof that vLLM has the trainer's model, and applies an adapter to it.

It passes over an adapter's layers in silence where it does not know their names.
"""

from collections.abc import Callable

import numpy as np
import torch

from agilerl.plugin_api import Ranks, UsageError
from agilerl_llm.model.backbone import Backbone
from agilerl_llm.model.lora import Lora

_TOKENS = 48
_EXACT_GAP, _ROUNDED_GAP = 0.02, 0.5
"""What the same weights may differ by in log-probability, in float32 and in half precision."""
_LEAST_EFFECT = 0.2
_STRENGTHS = 1e-3 * 2.0 ** np.arange(14)
Logprobs = Callable[[Lora | None, list[int]], np.ndarray]
"""With an adapter or none, of each token but the first."""


def prove(
    backbone: Backbone,
    ranks: Ranks,
    like: Lora,
    theirs: Logprobs,
    room: int,
    alike: bool,
    exact: bool,
) -> None:
    """With a random adapter on the layers of `like`. `alike` says that both are meant to have the
    same weights, and `exact` that both are in float32.
    """
    tokens = (
        np.random.default_rng(0).integers(backbone.vocabulary, size=min(_TOKENS, room)).tolist()
    )

    @torch.no_grad()
    def ours(lora: Lora | None) -> np.ndarray:
        ids = torch.tensor([tokens], device=backbone.device)
        with backbone.wearing(lora):
            logits = backbone.logits(backbone.features(ids, torch.ones_like(ids))[0, :-1])
        return logits.log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0].cpu().numpy()

    def felt(strength: float) -> bool:
        effect = _gap(ours(_random(like, strength)), bare)
        return effect >= max(_LEAST_EFFECT, 8 * noise * alike)

    their_bare = theirs(None, tokens)
    with backbone.whole():
        bare = ours(None)
        noise = _gap(their_bare, bare)
        if alike and not noise <= (_EXACT_GAP if exact else _ROUNDED_GAP):
            raise UsageError(
                f"The model that vLLM loads from {backbone.name} is not the one that trains: their "
                f"log-probabilities differ by {noise:.2g}. Save the model as it is to a folder and "
                "give that, or leave out use_vllm."
            )
        strength = ranks.on_main(lambda: next(filter(felt, _STRENGTHS), _STRENGTHS[-1]))
        adapted = ours(trial := _random(like, strength))
    found, effect = theirs(trial, tokens), _gap(adapted, bare)
    ignored = not _gap(found, their_bare) >= effect / 4
    if ignored or (alike and not _gap(found, adapted) <= effect / 5 + 2 * noise):
        raise UsageError(
            f"vLLM {'ignores' if ignored else 'applies only a part of'} an adapter on this "
            f"{type(backbone.model).__name__}, so members would not generate with what they learn. "
            "Choose other target_modules, or leave out use_vllm."
        )


def _random(like: Lora, strength: float) -> Lora:
    """It adds noise of that size, relative to each layer's input."""
    generator = torch.Generator().manual_seed(0)
    down, up = (
        [(torch.randn(t.shape, generator=generator) / t.shape[-1] ** 0.5).to(t) for t in part]
        for part in (like.down, like.up)
    )
    return Lora(like.groups, down, [float(strength) * tensor for tensor in up], 1.0)


def _gap(one: np.ndarray, other: np.ndarray) -> float:
    return float(np.abs(one - other).mean())
