"""Generating completions: with each prompt's keys and values held once, or through transformers.

Both ways choose tokens with `_Decoding`, so that they draw the same ones.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Protocol

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.nn.functional import pad

from agilerl_llm.batch import Tokens
from agilerl_llm.model.backbone import Backbone
from agilerl_llm.model.lora import Lora
from agilerl_llm.model.trie import Trie, padded

_CACHED_TOKENS, _ROWS = 32_768, 128
"""The most that are generated together. One prompt's group alone may have more tokens."""
_GROWTH = 32
"""Tokens for which the cache makes room at a time, since most completions end early."""


LogitBias = Callable[[Tensor], Tensor]
"""From features to what is added to their logits."""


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


class _Decoding:
    """Completions in progress. `uniforms` are [rows, steps]; without them, choice is greedy."""

    def __init__(
        self,
        prompts: Sequence[Tokens],
        limits: np.ndarray,
        uniforms: np.ndarray | None,
        settings: SamplingParams,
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
        probabilities = self._filters(None, logits / settings.temperature).softmax(-1)
        totals = probabilities.cumsum(-1, dtype=torch.float64)
        thresholds = self._uniforms[live, step, None] * totals[:, -1:]
        # The clamp is for a diverged member, whose logits are NaN.
        return torch.searchsorted(totals, thresholds, right=True)[:, 0].clamp(
            max=totals.shape[1] - 1
        )

    def completions(self) -> list[Completion]:
        tokens, logprobs = self._tokens.cpu().numpy(), self._logprobs.cpu().numpy()
        return [
            Completion(tokens[row, :length], logprobs[row, :length])
            for row, length in enumerate(self._lengths.tolist())
        ]


@dataclass(frozen=True)
class GenerationRequest:
    """Asks for a completion of each prompt, under one adapter. Without `seeds` they are greedy."""

    lora: Lora
    sampling: SamplingParams
    share_prefixes: bool
    one_at_a_time: bool = False
    logit_bias: LogitBias | None = None
    prompts: Sequence[Tokens] = ()
    limits: Sequence[int] = ()
    seeds: Sequence[int] | None = None


class Generator(Protocol):
    """A way to generate. Every process makes the same calls, each with prompts of its own."""

    def ready(self) -> AbstractContextManager[None]:
        """`generate` works within this block."""

    def generate(self, requests: Sequence[GenerationRequest]) -> list[list[Completion]]: ...


@dataclass(frozen=True)
class TorchGenerator:
    """Generates with the model that trains, for one member at a time."""

    backbone: Backbone

    def ready(self) -> AbstractContextManager[None]:
        return self.backbone.gathered()

    def generate(self, requests: Sequence[GenerationRequest]) -> list[list[Completion]]:
        return [_generate(self.backbone, r) if r.prompts else [] for r in requests]


@torch.no_grad()
def _generate(backbone: Backbone, request: GenerationRequest) -> list[Completion]:
    prompts, limits, seeds = request.prompts, request.limits, request.seeds
    shared = request.share_prefixes
    keys = [prompt.tobytes() for prompt in prompts]
    distinct = {key: i for i, key in enumerate(keys)}
    if seeds is None and len(distinct) < len(keys):  # equal prompts have one greedy completion
        prompts = [prompts[i] for i in distinct.values()]
        limits = [limits[i] for i in distinct.values()]
        found = _generate(backbone, replace(request, prompts=prompts, limits=limits))
        return list(map(dict(zip(distinct, found, strict=True)).__getitem__, keys))
    # Runs of `count` equal prompts hold their keys and values once.
    runs = math.gcd(*(len(list(run)) for _, run in groupby(keys)))
    count = max(n for n in range(1, min(runs, _ROWS) + 1) if runs % n == 0)
    longest = max(map(len, prompts)) * (1 if shared else count) + max(limits) * count
    # Otherwise a row that has ended would be fed on, past the model's last position.
    overruns = not shared and max(map(len, prompts)) + max(limits) > (backbone.context or math.inf)
    groups = (
        1 if request.one_at_a_time or overruns else min(_CACHED_TOKENS // longest, _ROWS // count)
    )
    together = max(1, groups) * count
    completions: list[Completion] = []
    with backbone.with_adapter(request.lora), backbone.packed_attention(shared):
        for start in range(0, len(prompts), together):
            part = slice(start, start + together)
            rows, steps = prompts[part], max(limits[part])
            drawn = None if seeds is None else _uniforms(seeds[part], steps)
            state = _Decoding(
                rows, np.array(limits[part]), drawn, request.sampling, backbone.device
            )
            if shared:
                _decode_shared(backbone, rows[::count], count, steps, state, request.logit_bias)
            else:
                _decode_plain(backbone, rows, steps, state, request.logit_bias)
            completions += state.completions()
    return completions


def _uniforms(seeds: Sequence[int], steps: int) -> np.ndarray:
    """A row's draws depend on its seed alone, so it is the same however the rows are divided."""
    return np.stack([np.random.default_rng(seed).random(steps) for seed in seeds])


def _decode_shared(
    backbone: Backbone,
    prompts: Sequence[Tokens],
    count: int,
    steps: int,
    state: _Decoding,
    logit_bias: LogitBias | None,
) -> None:
    def logits_of(features: Tensor) -> Tensor:
        logits = backbone.logits(features)
        return logits + logit_bias(features) if logit_bias else logits

    trie = Trie(prompts, backbone.device)
    cache = _KVCache(trie, count)
    features = backbone.packed_features(trie.tokens, trie.positions, cache)
    logits = logits_of(features[cache.paths[:, -1]]).repeat_interleave(count, 0)
    lengths = torch.tensor([len(prompt) for prompt in prompts], device=backbone.device)
    with backbone.small_batch(len(logits)):
        for step in range(steps):
            newest, live = state.extend(logits), state.live
            if not len(live):
                break
            cache.begin(step, live)
            features = backbone.packed_features(newest[live], lengths[live // count] + step, cache)
            logits = logits_of(features)


class _KVCache:
    """Keys and values: a prompt's once for its whole group, and each completion's own.

    It is the layout of the prompts' pass and, after `begin`, of one new token for each live row.
    """

    def __init__(self, trie: Trie, count: int) -> None:
        device = trie.tokens.device
        self._trie, self._count = trie, count
        # Padded on the left, so that a column is equally far back for every prompt.
        self.paths = torch.from_numpy(padded(trie.paths, left=True)).to(device)
        real = padded([np.ones(len(path), bool) for path in trie.paths], False, left=True)
        self._padding = torch.from_numpy(~real).to(device)[:, None, None]
        self._layers: list[tuple[Tensor, Tensor, Tensor, Tensor]] = []
        self._pending: Iterator[tuple[Tensor, Tensor, Tensor, Tensor]] | None = None

    def begin(self, step: int, live: Tensor) -> None:
        for i, (k, v, *new) in enumerate(self._layers if step % _GROWTH == 0 else ()):
            new_k, new_v = (pad(part, (0, 0, 0, _GROWTH)) for part in new)
            self._layers[i] = (k, v, new_k, new_v)
        self._step, self._pending = step, iter(self._layers)
        self._live = (live // self._count, slice(None), live % self._count)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        if self._pending is None:
            k, v = (part[self.paths].transpose(1, 2).contiguous() for part in (key, value))
            shape = (*k.shape[:2], self._count, 0)
            new_k, new_v = (part.new_empty((*shape, part.shape[-1])) for part in (k, v))
            self._layers.append((k, v, new_k, new_v))
            return self._trie.attend(query, key, value, scale, window)

        # P prompts, H key heads, G completions, R query heads to a key head, D their width.
        prompt_k, prompt_v, new_k, new_v = next(self._pending)  # [P, H, L, D] and [P, H, G, T, D]
        step, length = self._step, prompt_k.shape[2]
        new_k[:, :, :, step], new_v[:, :, :, step] = self._spread(key), self._spread(value)
        new_k, new_v = new_k[:, :, :, : step + 1], new_v[:, :, :, : step + 1]
        q = self._spread(query.unflatten(1, (key.shape[1], -1)) * scale)  # [P, H, G, R, D]
        rows = q.shape[2:4]
        on_prompt = (q.flatten(2, 3) @ prompt_k.mT).masked_fill_(self._padding, -torch.inf)
        scores = torch.cat([on_prompt.unflatten(2, rows), q @ new_k.mT], -1)
        if window:
            scores[..., :-window] = -torch.inf
        weights = scores.softmax(-1, dtype=torch.float32).to(q.dtype)
        out = (weights[..., :length].flatten(2, 3) @ prompt_v).unflatten(2, rows)
        return (out + weights[..., length:] @ new_v)[self._live].flatten(1, 2)

    def _spread(self, rows: Tensor) -> Tensor:
        """[live, H, ...] to [P, H, G, ...], with zeros for the rows that have ended."""
        grid = rows.new_zeros((len(self.paths), rows.shape[1], self._count, *rows.shape[2:]))
        grid[self._live] = rows
        return grid


def _decode_plain(
    backbone: Backbone,
    rows: Sequence[Tokens],
    steps: int,
    state: _Decoding,
    logit_bias: LogitBias | None,
) -> None:
    """transformers keeps whatever cache the architecture has, and is told each token to take."""

    def choose(tokens: Tensor, logits: Tensor) -> Tensor:
        live = logits[state.live].float()
        newest = state.extend(live + logit_bias(features[0][state.live]) if logit_bias else live)
        return torch.zeros_like(logits).scatter_(1, newest[:, None], 1.0)

    def ended(tokens: Tensor, *_: object, **__: object) -> Tensor:
        return torch.full((len(tokens),), not len(state.live), device=tokens.device)

    model = backbone.model
    tokens = padded(rows, left=True)
    mask = padded([np.ones_like(row) for row in rows], 0, left=True)
    # Otherwise the model's own sampling settings would fill in for those that are left unset.
    defaults, model.generation_config = model.generation_config, transformers.GenerationConfig()
    try:
        with backbone.capture_features() as features:
            model.generate(
                input_ids=torch.from_numpy(tokens).to(backbone.device, torch.int64),
                attention_mask=torch.from_numpy(mask).to(backbone.device, torch.int64),
                max_new_tokens=steps,
                do_sample=False,
                use_cache=True,
                synced_gpus=False,  # under ZeRO stage 3 the model is whole by now
                logits_processor=[choose],
                stopping_criteria=[ended],
            )
    finally:
        model.generation_config = defaults
