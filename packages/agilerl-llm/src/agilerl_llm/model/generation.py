"""Running the model token by token: with each prompt held once, or through transformers."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, Protocol

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.nn.functional import pad

from agilerl_llm.model.backbone import Backbone
from agilerl_llm.model.lora import Lora
from agilerl_llm.model.sampling import Completion, Draft, Sampling
from agilerl_llm.model.trie import Tokens, Trie, padded

_CACHED_TOKENS, _ROWS = 32_768, 128
"""The most that are generated together. One prompt's group alone may have more tokens."""
_GROWTH = 32
"""Tokens for which the cache makes room at a time, since most completions end early."""


Guide = Callable[[Tensor], Tensor]
"""From features to what is added to their logits."""


@dataclass(frozen=True)
class Request:
    """One member's wish for a completion of each prompt. Without `seeds` they are greedy."""

    lora: Lora
    sampling: Sampling
    shared: bool
    singly: bool = False
    guide: Guide | None = None
    prompts: Sequence[Tokens] = ()
    limits: Sequence[int] = ()
    seeds: Sequence[int] | None = None


class Generator(Protocol):
    """A way to generate. Every process makes the same calls, each with prompts of its own."""

    def ready(self) -> AbstractContextManager[None]:
        """`generate` works within this block."""

    def generate(self, requests: Sequence[Request]) -> list[list[Completion]]: ...


@dataclass(frozen=True)
class OwnGenerator:
    """The model that trains, for one member at a time."""

    backbone: Backbone

    def ready(self) -> AbstractContextManager[None]:
        return self.backbone.whole()

    def generate(self, requests: Sequence[Request]) -> list[list[Completion]]:
        return [_generate(self.backbone, r) if r.prompts else [] for r in requests]


@torch.no_grad()
def _generate(backbone: Backbone, request: Request) -> list[Completion]:
    prompts, limits, seeds, shared = request.prompts, request.limits, request.seeds, request.shared
    keys = [prompt.tobytes() for prompt in prompts]
    places = {key: i for i, key in enumerate(keys)}
    if seeds is None and len(places) < len(keys):  # equal prompts have one greedy completion
        prompts = [prompts[i] for i in places.values()]
        limits = [limits[i] for i in places.values()]
        found = _generate(backbone, replace(request, prompts=prompts, limits=limits))
        return list(map(dict(zip(places, found, strict=True)).__getitem__, keys))
    # Runs of `count` equal prompts hold their keys and values once.
    runs = math.gcd(*(len(list(run)) for _, run in groupby(keys)))
    count = max(n for n in range(1, min(runs, _ROWS) + 1) if runs % n == 0)
    longest = max(map(len, prompts)) * (1 if shared else count) + max(limits) * count
    # Or a row that has ended would be fed on, past the model's last position.
    overruns = not shared and max(map(len, prompts)) + max(limits) > (backbone.context or math.inf)
    groups = 1 if request.singly or overruns else min(_CACHED_TOKENS // longest, _ROWS // count)
    together = max(1, groups) * count
    completions: list[Completion] = []
    with backbone.wearing(request.lora), backbone.sharing(shared):
        for start in range(0, len(prompts), together):
            part = slice(start, start + together)
            rows, steps = prompts[part], max(limits[part])
            drawn = None if seeds is None else _uniforms(seeds[part], steps)
            draft = Draft(rows, np.array(limits[part]), drawn, request.sampling, backbone.device)
            if shared:
                _decode_shared(backbone, rows[::count], count, steps, draft, request.guide)
            else:
                _decode_plain(backbone, rows, steps, draft, request.guide)
            completions += draft.completions()
    return completions


def _uniforms(seeds: Sequence[int], steps: int) -> np.ndarray:
    """A row's draws depend on its seed alone, so it is the same however the rows are divided."""
    return np.stack([np.random.default_rng(seed).random(steps) for seed in seeds])


def _decode_shared(
    backbone: Backbone,
    prompts: Sequence[Tokens],
    count: int,
    steps: int,
    draft: Draft,
    guide: Guide | None,
) -> None:
    def logits_of(features: Tensor) -> Tensor:
        logits = backbone.logits(features)
        return logits + guide(features) if guide else logits

    trie = Trie(prompts, backbone.device)
    cache = _Cache(trie, count)
    features = backbone.packed_features(trie.tokens, trie.positions, cache)
    logits = logits_of(features[cache.paths[:, -1]]).repeat_interleave(count, 0)
    lengths = torch.tensor([len(prompt) for prompt in prompts], device=backbone.device)
    with backbone.few_rows(len(logits)):
        for step in range(steps):
            newest, live = draft.extend(logits), draft.live
            if not len(live):
                break
            cache.begin(step, live)
            features = backbone.packed_features(newest[live], lengths[live // count] + step, cache)
            logits = logits_of(features)


class _Cache:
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
        for i, (k, v, *own) in enumerate(self._layers if step % _GROWTH == 0 else ()):
            own_k, own_v = (pad(part, (0, 0, 0, _GROWTH)) for part in own)
            self._layers[i] = (k, v, own_k, own_v)
        self._step, self._pending = step, iter(self._layers)
        self._live = (live // self._count, slice(None), live % self._count)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        if self._pending is None:
            k, v = (part[self.paths].transpose(1, 2).contiguous() for part in (key, value))
            shape = (*k.shape[:2], self._count, 0)
            own = (part.new_empty((*shape, part.shape[-1])) for part in (k, v))
            self._layers.append((k, v, *own))  # type: ignore[arg-type]
            return self._trie.attend(query, key, value, scale, window)

        # P prompts, H key heads, G completions, R query heads to a key head, D their width.
        prompt_k, prompt_v, own_k, own_v = next(self._pending)  # [P, H, L, D] and [P, H, G, T, D]
        step, length = self._step, prompt_k.shape[2]
        own_k[:, :, :, step], own_v[:, :, :, step] = self._spread(key), self._spread(value)
        own_k, own_v = own_k[:, :, :, : step + 1], own_v[:, :, :, : step + 1]
        q = self._spread(query.unflatten(1, (key.shape[1], -1)) * scale)  # [P, H, G, R, D]
        rows = q.shape[2:4]
        on_prompt = (q.flatten(2, 3) @ prompt_k.mT).masked_fill_(self._padding, -torch.inf)
        scores = torch.cat([on_prompt.unflatten(2, rows), q @ own_k.mT], -1)
        if window:
            scores[..., :-window] = -torch.inf
        weights = scores.softmax(-1, dtype=torch.float32).to(q.dtype)
        out = (weights[..., :length].flatten(2, 3) @ prompt_v).unflatten(2, rows)
        return (out + weights[..., length:] @ own_v)[self._live].flatten(1, 2)

    def _spread(self, rows: Tensor) -> Tensor:
        """[live, H, ...] to [P, H, G, ...], with zeros for the rows that have ended."""
        grid = rows.new_zeros((len(self.paths), rows.shape[1], self._count, *rows.shape[2:]))
        grid[self._live] = rows
        return grid


def _decode_plain(
    backbone: Backbone, rows: Sequence[Tokens], steps: int, draft: Draft, guide: Guide | None
) -> None:
    """transformers keeps whatever cache the architecture has, and is told each token to take."""

    def choose(tokens: Tensor, logits: Tensor) -> Tensor:
        own = logits[draft.live].float()
        newest = draft.extend(own + guide(features[0][draft.live]) if guide else own)
        return torch.zeros_like(logits).scatter_(1, newest[:, None], 1.0)

    def ended(tokens: Tensor, *_: Any, **__: Any) -> Tensor:
        return torch.full((len(tokens),), not len(draft.live), device=tokens.device)

    model = backbone.model
    tokens = padded(rows, left=True)
    mask = padded([np.ones_like(row) for row in rows], 0, left=True)
    # Or the model's own sampling settings would fill in for those that are left unset.
    own, model.generation_config = model.generation_config, transformers.GenerationConfig()
    try:
        with backbone.watching() as features:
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
        model.generation_config = own
