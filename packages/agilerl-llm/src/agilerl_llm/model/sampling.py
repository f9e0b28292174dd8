"""Choosing tokens. Both ways of running the model use this, so that they draw the same ones."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import transformers
from torch import Tensor

from agilerl_llm.model.trie import Tokens, padded


@dataclass(frozen=True)
class Sampling:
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


class Draft:
    """Completions in the making. `uniforms` are [rows, steps]; without them, choice is greedy."""

    def __init__(
        self,
        prompts: Sequence[Tokens],
        limits: np.ndarray,
        uniforms: np.ndarray | None,
        settings: Sampling,
        device: torch.device,
    ) -> None:
        self.live = torch.arange(len(prompts), device=device)
        """The rows that have not ended."""
        self._settings, self._step = settings, 0
        self._limits = torch.from_numpy(limits).to(device)
        self._lengths = torch.zeros_like(self._limits)
        self._uniforms = None if uniforms is None else torch.from_numpy(uniforms).to(device)
        self._ends = torch.tensor(sorted(settings.end_tokens), dtype=torch.int64, device=device)
        self._prompts = torch.from_numpy(padded(prompts)).to(device, torch.int64)
        self._tokens = self._prompts.new_zeros((len(prompts), int(limits.max())))
        self._logprobs = torch.zeros(self._tokens.shape, device=device)
        self._filters = transformers.LogitsProcessorList()
        if settings.top_k:
            self._filters.append(transformers.TopKLogitsWarper(settings.top_k))
        if settings.top_p < 1:
            self._filters.append(transformers.TopPLogitsWarper(settings.top_p))
        if settings.min_p:
            self._filters.append(transformers.MinPLogitsWarper(settings.min_p))

    def extend(self, logits: Tensor) -> Tensor:
        """Add a token to each live row, from its logits. Returns every row's newest token."""
        live, step = self.live, self._step
        chosen = self._choose(logits)
        self._tokens[live, step] = chosen
        logprobs = (logits / self._settings.temperature).log_softmax(-1)
        self._logprobs[live, step] = logprobs.gather(1, chosen[:, None])[:, 0]
        self._lengths[live] = self._step = step + 1
        self.live = live[~torch.isin(chosen, self._ends) & (self._limits[live] > step + 1)]
        return self._tokens[:, step]

    def _choose(self, logits: Tensor) -> Tensor:
        settings, live, step = self._settings, self.live, self._step
        if settings.repetition_penalty != 1:
            seen = torch.cat([self._prompts[live], self._tokens[live, :step]], 1)
            values, penalty = logits.gather(1, seen), settings.repetition_penalty
            logits = logits.scatter(1, seen, values * penalty ** -values.sign())
        if step < settings.min_tokens:
            logits = logits.index_fill(1, self._ends[self._ends < logits.shape[1]], -torch.inf)
        if self._uniforms is None:
            return logits.argmax(-1)
        chances = self._filters(None, logits / settings.temperature).softmax(-1)
        totals = chances.cumsum(-1, dtype=torch.float64)
        places = self._uniforms[live, step, None] * totals[:, -1:]
        # The clamp is for a diverged member, whose logits are NaN.
        return torch.searchsorted(totals, places, right=True)[:, 0].clamp(max=totals.shape[1] - 1)

    def completions(self) -> list[Completion]:
        tokens, logprobs = self._tokens.cpu().numpy(), self._logprobs.cpu().numpy()
        return [
            Completion(tokens[row, :length], logprobs[row, :length])
            for row, length in enumerate(self._lengths.tolist())
        ]
