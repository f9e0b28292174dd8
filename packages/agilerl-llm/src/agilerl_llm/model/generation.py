"""Generating completions, in the fastest of three ways that the architecture allows."""

import collections
import inspect
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import torch
import transformers
from torch import Tensor

from agilerl_llm.batch import Tokens
from agilerl_llm.model.backbone import Backbone
from agilerl_llm.model.kv_cache import KVCache, Prefill
from agilerl_llm.model.lora import Lora
from agilerl_llm.model.sampling import Completion, Decoding, SamplingParams
from agilerl_llm.model.trie import Trie, padded

_ROWS = 128
"""The most that are generated together."""
_PREFILLED_TOKENS = 8192
_reorders: "weakref.WeakKeyDictionary[Backbone, bool]" = weakref.WeakKeyDictionary()

LogitBias = Callable[[Tensor], Tensor]
"""From features to what is added to their logits."""
Finished = Callable[[int, dict[int, Completion]], None]
"""Is told a request's index, and by their prompts' index the completions that have just ended."""


@dataclass(frozen=True)
class GenerationRequest:
    """Asks for a completion of each prompt, under one adapter. Without `seeds` they are greedy."""

    lora: Lora
    sampling: SamplingParams
    share_prefixes: bool
    one_at_a_time: bool = False
    logit_bias: LogitBias | None = None
    cache_bytes: int = 2**31
    """For keys and values. One prompt's group alone may take more."""
    prompts: Sequence[Tokens] = ()
    limits: Sequence[int] = ()
    seeds: Sequence[int] | None = None


class Generator(Protocol):
    """A way to generate. Every process makes the same calls, each with prompts of its own."""

    def ready(self) -> AbstractContextManager[None]:
        """`generate` works within this block."""

    def generate(
        self, requests: Sequence[GenerationRequest], finished: Finished | None = None
    ) -> list[list[Completion]]: ...


@dataclass(frozen=True)
class TorchGenerator:
    """Generates with the model that trains, for one member at a time."""

    backbone: Backbone

    def ready(self) -> AbstractContextManager[None]:
        return self.backbone.gathered()

    def generate(
        self, requests: Sequence[GenerationRequest], finished: Finished | None = None
    ) -> list[list[Completion]]:
        backbone, results = self.backbone, []
        for index, request in enumerate(requests):
            found: dict[int, Completion] = {}
            if request.prompts or backbone.shards:
                decode = _way_of(backbone, request)
                with torch.no_grad(), backbone.with_adapter(request.lora), backbone.out_of_step():
                    if request.prompts:
                        decode(_Run(backbone, request, found, finished, index))
            results.append([found[row] for row in range(len(request.prompts))])
        return results


@dataclass(frozen=True)
class _Group:
    """Rows with one prompt."""

    prompt: Tokens
    rows: list[int]
    limit: int


class _Run:
    """One request in progress."""

    def __init__(
        self,
        backbone: Backbone,
        request: GenerationRequest,
        found: dict[int, Completion],
        finished: Finished | None = None,
        index: int = 0,
    ) -> None:
        self.backbone, self.request = backbone, request
        self._found, self._finished, self._index = found, finished, index
        prompts, limits, seeds = request.prompts, request.limits, request.seeds
        self._decoding = Decoding(prompts, limits, seeds, request.sampling, backbone.device)
        equals = collections.defaultdict(list)
        for row, prompt in enumerate(prompts):
            equals[prompt.tobytes(), limits[row]].append(row)
        self._twins = {} if seeds is not None else {rows[0]: rows for rows in equals.values()}
        """Equal prompts have one greedy completion."""
        parts = ([row] for row in self._twins) if self._twins else equals.values()
        self.queue = collections.deque(
            _Group(prompts[rows[0]], rows[start : start + _ROWS], limits[rows[0]])
            for rows in parts
            for start in range(0, len(rows), _ROWS)
        )

    def take(self, shares: bool, rows: int = 0, prompt_lengths: Sequence[int] = ()) -> list[_Group]:
        """The next groups that fit beside so many rows and such prompts. `shares` says that a
        group holds its prompt once.
        """
        taken, lengths, request = list[_Group](), list(prompt_lengths), self.request
        room, limit = request.cache_bytes // self.backbone.cached_bytes, max(request.limits)
        while self.queue and not (request.one_at_a_time and lengths):
            group = self.queue[0]
            rows, longest = rows + len(group.rows), max([*lengths, len(group.prompt)])
            tokens = longest * (len(lengths) + 1 if shares else rows) + limit * rows
            # Otherwise a row that has ended could be fed on, past the model's last position.
            overruns = not shares and longest + limit > (self.backbone.context or math.inf)
            prefilled = sum(len(other.prompt) for other in taken) > _PREFILLED_TOKENS
            if lengths and (rows > _ROWS or tokens > room or overruns or prefilled):
                break
            lengths.append(len(group.prompt))
            taken.append(self.queue.popleft())
        return taken

    def tensor(self, values: Sequence[int] | np.ndarray) -> Tensor:
        return torch.as_tensor(values, dtype=torch.int64, device=self.backbone.device)

    def extend(
        self, rows: np.ndarray, logits: Tensor, features: Tensor
    ) -> tuple[Tensor, np.ndarray]:
        """Each row's next token, and the places in `rows` of those that go on."""
        if bias := self.request.logit_bias:
            logits = logits + bias(features)
        tokens, goes_on = self._decoding.extend(self.tensor(rows), logits)
        live, ended = goes_on.cpu().numpy(), dict[int, Completion]()
        for row in rows[~live].tolist():
            ended |= dict.fromkeys(self._twins.get(row, [row]), self._decoding.completion(row))
        self._found.update(ended)
        if ended and self._finished:
            self._finished(self._index, ended)
        return tokens, np.flatnonzero(live)


def _way_of(backbone: Backbone, request: GenerationRequest) -> Callable[[_Run], None]:
    if not request.share_prefixes:
        return _decode_plain
    if backbone.shares_prefixes:
        return _decode_packed
    if backbone not in _reorders:
        _reorders[backbone] = not backbone.shards and _can_reorder(backbone)
    return _decode_reordering if _reorders[backbone] else _decode_plain


def _decode_packed(run: _Run) -> None:
    """With our own attention. Rows leave as they end, and waiting ones take their places."""
    backbone, cache = run.backbone, KVCache(run.backbone.device)
    rows, features, fullest = np.empty(0, np.int64), list[Tensor](), 0
    with backbone.packed_attention():
        while len(rows) or run.queue:
            # A pass over prompts costs a whole step, so it waits for a quarter of the places.
            is_due = 4 * len(rows) <= 3 * fullest
            while is_due and (groups := run.take(True, len(rows), cache.prompt_lengths.tolist())):
                prefill = Prefill(trie := Trie([group.prompt for group in groups], backbone.device))
                last = backbone.packed_features(trie.tokens, trie.positions, prefill)
                counts = [len(group.rows) for group in groups]
                features.append(last[prefill.paths[:, -1]].repeat_interleave(run.tensor(counts), 0))
                cache.add(prefill, counts)
                rows = np.concatenate([rows, *(group.rows for group in groups)])
                fullest = len(rows)
                del prefill, last
            newest = torch.cat(features)
            tokens, live = run.extend(rows, backbone.logits(newest), newest)
            if len(live) < len(rows):
                rows, tokens = rows[live], tokens[run.tensor(live)]
                cache.keep(live)
            features = (
                [backbone.packed_features(tokens, cache.advance(), cache)] if len(rows) else []
            )


def _left_padded(run: _Run, prompts: Sequence[Tokens]) -> tuple[Tensor, Tensor]:
    mask = padded([np.ones_like(prompt) for prompt in prompts], 0, left=True)
    return run.tensor(padded(prompts, left=True)), run.tensor(mask)


def _waves(run: _Run) -> Iterator[tuple[list[_Group], np.ndarray]]:
    while groups := run.take(shares=False):
        yield groups, np.concatenate([group.rows for group in groups])


def _decode_reordering(run: _Run) -> None:
    """With the architecture's own cache, as hybrid models need. A prompt is computed once for its
    group, and rows leave as they end.
    """
    model = run.backbone.model
    takes = inspect.signature(model.forward).parameters
    name = next(name for name in ("cache", "past_key_values", "cache_params") if name in takes)
    for groups, rows in _waves(run):
        (tokens, mask), cache = _left_padded(run, [group.prompt for group in groups]), None
        sources = np.repeat(range(len(groups)), [len(group.rows) for group in groups])
        with run.backbone.capture_features() as features:
            while len(rows):
                positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
                known = {"position_ids": positions, "logits_to_keep": 1, name: cache}
                known = {key: value for key, value in known.items() if key in takes}
                output = model(input_ids=tokens, attention_mask=mask, use_cache=True, **known)
                cache, picked = getattr(output, name), run.tensor(sources)
                logits = output.logits[picked, -1].float()
                tokens, live = run.extend(rows, logits, features[0][picked])
                if len(live) and not np.array_equal(sources[live], np.arange(len(mask))):
                    cache.reorder_cache(run.tensor(sources[live]))
                mask = torch.nn.functional.pad(mask[run.tensor(sources[live])], (0, 1), value=1)
                rows, tokens, sources = (
                    rows[live],
                    tokens[run.tensor(live), None],
                    np.arange(len(live)),
                )


def _decode_plain(run: _Run) -> None:
    """transformers keeps whatever cache the architecture has, and is told each token to take."""
    model = run.backbone.model
    # Otherwise the model's own sampling settings would fill in for those that are left unset.
    defaults, model.generation_config = model.generation_config, transformers.GenerationConfig()
    try:
        for groups, rows in _waves(run):
            _generate_wave(run, rows, max(group.limit for group in groups))
    finally:
        model.generation_config = defaults


def _generate_wave(run: _Run, rows: np.ndarray, steps: int) -> None:
    places = np.arange(len(rows))  # of the rows that have not ended

    def choose(tokens: Tensor, logits: Tensor) -> Tensor:
        nonlocal places
        at, forced = run.tensor(places), torch.zeros_like(logits)
        newest, live = run.extend(rows[places], logits[at].float(), features[0][at])
        forced[at, newest], places = 1.0, places[live]
        return forced

    def ended(tokens: Tensor, *_: object, **__: object) -> Tensor:
        return torch.full((len(tokens),), not len(places), device=tokens.device)

    tokens, mask = _left_padded(run, [run.request.prompts[row] for row in rows])
    with run.backbone.capture_features() as features:
        run.backbone.model.generate(
            input_ids=tokens,
            attention_mask=mask,
            max_new_tokens=steps,
            do_sample=False,
            use_cache=True,
            synced_gpus=False,  # `out_of_step` sees to that
            logits_processor=[choose],
            stopping_criteria=[ended],
        )


@torch.no_grad()
def _can_reorder(backbone: Backbone) -> bool:
    """Find by trial whether the architecture's cache can be copied and thinned out."""
    prompts = list(map(backbone.trial_tokens, ([3, 9, 4, 7], [3, 9, 4, 7], [5, 8])))
    request = GenerationRequest(Lora([], [], [], 1.0), SamplingParams(()), True)
    request = replace(request, prompts=prompts, limits=[4, 4, 2], seeds=[0, 1, 2])
    found: dict[int, Completion] = {}
    try:
        _decode_reordering(_Run(backbone, request, found))
    except Exception:  # whatever an unknown architecture makes of the attempt
        return False
    for row, prompt in enumerate(prompts):
        tokens = torch.tensor([[*prompt, *found[row].tokens]], device=backbone.device)
        features = backbone.features(tokens, torch.ones_like(tokens))[0, len(prompt) - 1 : -1]
        expected = (
            backbone.logits(features).log_softmax(-1).gather(1, tokens[0, len(prompt) :, None])
        )
        tolerance = 1e-3 if backbone.full_precision else 0.2
        if not np.allclose(found[row].logprobs, expected[:, 0].cpu(), atol=tolerance):
            return False
    return True
