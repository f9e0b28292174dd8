"""Choosing tokens. Every way of running the model does it here, so that all draw the same ones."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import transformers
from torch import Tensor

from agilerl.plugin_api import widest_float
from agilerl_llm.batch import Tokens
from agilerl_llm.model.trie import padded


@dataclass(frozen=True)
class SamplingParams:
    end_tokens: Collection[int]
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    min_tokens: int = 0


@dataclass(frozen=True)
class Completion:
    tokens: Tokens
    """With the end token, if it got that far."""
    logprobs: np.ndarray
    """At the temperature. Our own come before any filter or penalty, as the trainer's do."""


class Decoding:
    """Completions in progress, each at a length of its own. Without `seeds`, choice is greedy.

    A row's draws depend on its seed alone, so it is the same whichever rows run beside it.
    """

    def __init__(
        self,
        prompts: Sequence[Tokens],
        limits: Sequence[int],
        seeds: Sequence[int] | None,
        settings: SamplingParams,
        device: torch.device,
    ) -> None:
        self._settings, self._limits, steps = (
            settings,
            torch.tensor(limits, device=device),
            max(limits),
        )
        self._lengths, self._uniforms = torch.zeros_like(self._limits), None
        if seeds is not None:
            drawn = np.stack([np.random.default_rng(seed).random(steps) for seed in seeds])
            self._uniforms = torch.from_numpy(drawn).to(device, kind := widest_float(device))
            self._uniforms.clamp_(max=1 - 2 * torch.finfo(kind).eps)  # it may have rounded to 1
        self._ends = torch.tensor(sorted(settings.end_tokens), dtype=torch.int64, device=device)
        self._prompts = torch.from_numpy(padded(prompts)).to(device, torch.int64)
        self._tokens = self._prompts[:, -1:].repeat(1, steps)  # so that it holds only seen tokens
        self._logprobs = torch.zeros(self._tokens.shape, device=device)
        self._filters = transformers.LogitsProcessorList()
        if settings.top_k:
            self._filters.append(transformers.TopKLogitsWarper(settings.top_k))
        if settings.top_p < 1:
            self._filters.append(transformers.TopPLogitsWarper(settings.top_p))
        if settings.min_p:
            self._filters.append(transformers.MinPLogitsWarper(settings.min_p))

    def extend(self, rows: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Add a token to these rows, from their logits. Returns it, and whether each goes on."""
        steps, temperature = self._lengths[rows], self._settings.temperature
        chosen = self._choose(rows, steps, logits)
        logprobs = (logits if temperature == 1 else logits / temperature).log_softmax(-1)
        self._tokens[rows, steps] = chosen
        self._logprobs[rows, steps] = logprobs.gather(1, chosen[:, None])[:, 0]
        self._lengths[rows] = steps + 1
        return chosen, ~torch.isin(chosen, self._ends) & (self._limits[rows] > steps + 1)

    def _choose(self, rows: Tensor, steps: Tensor, logits: Tensor) -> Tensor:
        settings = self._settings
        if settings.repetition_penalty != 1:
            seen = torch.cat([self._prompts[rows], self._tokens[rows]], 1)
            values, penalty = logits.gather(1, seen), settings.repetition_penalty
            logits = logits.scatter(1, seen, values * penalty ** -values.sign())
        if settings.min_tokens:
            ends, early = self._ends[self._ends < logits.shape[1]], steps < settings.min_tokens
            logits = logits.index_copy(
                1, ends, logits[:, ends].masked_fill(early[:, None], -torch.inf)
            )
        if self._uniforms is None:
            return logits.argmax(-1)
        logits = logits if settings.temperature == 1 else logits / settings.temperature
        totals = self._filters(None, logits).softmax(-1).cumsum(-1, dtype=self._uniforms.dtype)
        thresholds = self._uniforms[rows, steps, None] * totals[:, -1:]
        # The clamp is for a diverged member, whose logits are NaN.
        chosen = torch.searchsorted(totals, thresholds, right=True)[:, 0]
        return chosen.clamp(max=totals.shape[1] - 1)

    def completion(self, row: int) -> Completion:
        length = int(self._lengths[row])
        tokens, logprobs = self._tokens[row, :length], self._logprobs[row, :length]
        return Completion(tokens.cpu().numpy(), logprobs.cpu().numpy())
