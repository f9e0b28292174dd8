"""Log-probabilities of chosen tokens, in micro-batches and without the tensor of all logits."""

import contextlib
import ctypes
import functools
import platform
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from agilerl.plugin_api import Ranks
from agilerl_llm.batch import Sample, Tokens
from agilerl_llm.model.backbone import Backbone
from agilerl_llm.model.lora import Lora
from agilerl_llm.model.trie import Trie, common_length, padded, rows_of

_CHUNK = 2**22
"""Logits that exist at one time. glibc would fetch twice as many anew from the system each time."""
_TRIMMED_BYTES = 2**29
_RECOMPUTED_TOKENS, _FEWEST_TOKENS = 4096, 512
_CACHED_BATCHES = 256
_FREE_PADDING = 32
"""Tokens in a row that cost less than a further pass would."""
_T = TypeVar("_T")
Head = Callable[[Tensor], Tensor]


DUMMY_SAMPLE = Sample.of_response(np.zeros(1), np.zeros(1))
_TRIM_EVERY = 3


@dataclass(eq=False)
class ForwardPass:
    """The model's output on one micro-batch. A row is a scored token, sample after sample."""

    backbone: Backbone
    temperature: float
    features: Tensor  # [rows, width]
    targets: Tensor  # [rows]
    mask: Tensor  # [samples, most scored]

    @functools.cached_property
    def logprobs(self) -> Tensor:
        """[rows]"""
        head = (self.backbone.logits, self.backbone.vocabulary)
        learns = torch.is_grad_enabled() and self.backbone.head_learns
        compute = _recomputed_logprobs if learns else target_logprobs
        return compute(self.features, self.targets, *head, self.temperature)

    @property
    def logp(self) -> Tensor:
        """[samples, most scored]"""
        return self.pad(self.logprobs)

    def pad(self, rows: Tensor) -> Tensor:
        """[rows, ...] to [samples, most scored, ...], with zeros where there are fewer."""
        mask = self.mask.view(*self.mask.shape, *[1] * (rows.ndim - 1))
        return rows.new_zeros((*self.mask.shape, *rows.shape[1:])).masked_scatter(mask, rows)

    def rows_from(self, values: Sequence[np.ndarray]) -> Tensor:
        """[rows], from each sample's values for its scored tokens."""
        return torch.from_numpy(np.concatenate(values)).to(self.backbone.device, torch.float32)

    def split(self, rows: Tensor) -> Sequence[Tensor]:
        return rows.split(self.mask.sum(1).tolist())


Readout = Callable[[ForwardPass], Tensor]
"""From a pass to something for each of its rows."""


def _logprobs(output: ForwardPass) -> Tensor:
    return output.logprobs


@dataclass(frozen=True)
class Scorer:
    """Runs samples through the model in passes of a size that memory allows.

    Every process is given all the samples, and runs its own part of them.
    """

    backbone: Backbone
    ranks: Ranks
    share_prefixes: bool
    temperature: float = 1.0
    samples_per_row: int = 1
    """A row's samples, such as a preference pair, stay in one pass."""
    samples_per_pass: int | None = None
    recompute: bool | None = None
    """Gradient checkpointing. None is for passes that would otherwise keep too much."""
    kept_bytes: int = 2**31
    """What a pass may keep for its backward pass, unless its size is set."""

    def micro_batches(self, samples: Sequence[Sample]) -> list[slice | None]:
        """This process's. None is a dummy pass, in which it only sends its shards to the others."""
        spans = self.ranks.spans(len(samples) // self.samples_per_row)
        plans = [
            list(
                self._divide(samples, s.start * self.samples_per_row, s.stop * self.samples_per_row)
            )
            for s in spans
        ]
        local = plans[self.ranks.index]
        dummies = max(map(len, plans)) - len(local) if self.backbone.shards else 0
        return [*local, *[None] * dummies]

    def _divide(self, samples: Sequence[Sample], start: int, stop: int) -> Iterator[slice]:
        while start < stop:
            count = self.samples_per_pass or self._fitting(samples[start:stop])
            rows = max(1, count // self.samples_per_row)
            end = min(start + rows * self.samples_per_row, stop)
            yield slice(start, end)
            start = end

    def _fitting(self, samples: Sequence[Sample]) -> int:
        room = self.kept_bytes // self.backbone.token_bytes
        if self.recompute or (self.recompute is None and room < _FEWEST_TOKENS):
            room = _RECOMPUTED_TOKENS
        # Checkpointing costs less than computing a long prompt again in another pass.
        more = len(samples[0].tokens) + _RECOMPUTED_TOKENS
        more = more if self.share_prefixes and self.recompute is not False else 0
        for count, size in enumerate(self._sizes(samples)):
            shared = common_length(samples[count - 1].tokens, samples[count].tokens)
            if count and size > (max(room, more) if shared > room // 4 else room):
                return count
        return len(samples)

    def _sizes(self, samples: Sequence[Sample]) -> Iterator[int]:
        """Tokens that go through the model for the first one, two, ... samples, or a few more."""
        total, count, longest, before = 0, 0, 0, np.empty(0, np.int64)
        for sample in samples:
            for tokens in (sequence.tokens for sequence in sample.sequences):
                total += len(tokens) - common_length(before, tokens)
                count, longest, before = count + 1, max(longest, len(tokens)), tokens
            yield total if self.share_prefixes else count * longest

    @contextlib.contextmanager
    def forward_with_grad(
        self, lora: Lora, samples: Sequence[Sample], dropout: tuple[float, int] | None
    ) -> Iterator[ForwardPass]:
        """One pass with gradient. The backward pass belongs inside the block."""
        kept = max(self._sizes(samples)) * self.backbone.token_bytes
        # Without checkpointing, a pass would keep the weights of every layer that it gathered.
        large = kept > self.kept_bytes or bool(self.backbone.shards)
        recompute = large if self.recompute is None else self.recompute
        trims = self.backbone.device.type == "cpu" and kept > _TRIMMED_BYTES
        with (
            torch.enable_grad(),
            _trimming_heap(self.backbone.layers if trims else []),
            self.backbone.with_adapter(lora, dropout, recompute),
            self.backbone.packed_attention(self.share_prefixes),
        ):
            yield self._score(samples)

    @torch.no_grad()
    def forward(
        self, lora: Lora | None, samples: Sequence[Sample], read: Callable[[ForwardPass, slice], _T]
    ) -> list[_T]:
        """What `read` takes from each of this process's passes, without gradient."""
        found = []
        with self.backbone.with_adapter(lora), self.backbone.packed_attention(self.share_prefixes):
            for part in self.micro_batches(samples):
                output = self._score(samples[part] if part else [DUMMY_SAMPLE])
                found += [read(output, part)] if part else []
        return found

    def per_sample(
        self, lora: Lora | None, samples: Sequence[Sample], read: Readout = _logprobs
    ) -> list[Tensor]:
        """Each sample's rows, whichever process ran it. By default its log-probabilities."""
        if not samples:
            return []
        passes = self.forward(lora, samples, lambda output, _: output.split(read(output).cpu()))
        local = [row.clone() for rows in passes for row in rows]
        return [row.to(self.backbone.device) for row in self.ranks.joined(local)]

    def cached_logprobs(self, frozen: Lora | None, samples: Sequence[Sample]) -> list[Tensor]:
        """Members meet the same rows, so the first one does this work for all.

        Rounding depends on what shares a pass. The key has all that decides this, so that no result
        depends on whether it was found here.
        """
        cache = self.backbone.logprob_cache
        settings = (self.share_prefixes, self.temperature, self.ranks.count, self.samples_per_pass)
        key = (
            frozen and frozen.checksum,
            *settings,
            self.recompute,
            self.kept_bytes,
            *(s.key for s in samples),
        )
        cache[key] = cache.pop(key) if key in cache else self.per_sample(frozen, samples)
        if len(cache) > _CACHED_BATCHES:
            del cache[next(iter(cache))]
        return cache[key]

    def _score(self, samples: Sequence[Sample]) -> ForwardPass:
        sequences = [sequence for sample in samples for sequence in sample.sequences]
        backbone, inputs = self.backbone, [sequence.tokens[:-1] for sequence in sequences]

        def tensor(array: np.ndarray) -> Tensor:
            return torch.from_numpy(array).to(backbone.device)

        if self.share_prefixes:
            trie = Trie(inputs, backbone.device)
            features, paths = (
                backbone.packed_features(trie.tokens, trie.positions, trie),
                trie.paths,
            )
        else:
            features, paths = self._padded_features(inputs)
        nodes = np.concatenate([p[s.scored - 1] for p, s in zip(paths, sequences, strict=True)])
        features = rows_of(features, tensor(nodes))
        targets = np.concatenate([sample.tokens[sample.scored] for sample in samples])
        lengths = np.array([len(sample.scored) for sample in samples])
        scored = tensor(np.arange(lengths.max()) < lengths[:, None])
        return ForwardPass(backbone, self.temperature, features, tensor(targets), scored)

    def _padded_features(self, inputs: Sequence[Tokens]) -> tuple[Tensor, list[np.ndarray]]:
        """As a trie gives them. Rows of like length go together, so that little is padding."""
        backbone, parts, paths = self.backbone, [], list(inputs)
        order, taken = sorted(range(len(inputs)), key=lambda i: -len(inputs[i])), 0
        while order:
            # Shards need every process to make as many passes.
            least = 0 if backbone.shards else len(inputs[order[0]]) * 0.75 - _FREE_PADDING
            chosen = [i for i in order if len(inputs[i]) >= least]
            rows, order = [inputs[i] for i in chosen], order[len(chosen) :]
            both = padded(rows), padded(list(map(np.ones_like, rows)), 0)
            tokens, mask = (torch.from_numpy(part).to(backbone.device) for part in both)
            parts.append(backbone.features(tokens, mask).flatten(0, 1))
            for i in chosen:
                paths[i], taken = taken + np.arange(len(inputs[i])), taken + tokens.shape[1]
        return torch.cat(parts), paths


def _recomputed_logprobs(
    features: Tensor, targets: Tensor, head: Head, vocabulary: int, temperature: float
) -> Tensor:
    """As `target_logprobs`, for a head that learns. The backward pass makes the logits again."""

    def of(chunk: Tensor, chosen: Tensor) -> Tensor:
        return (head(chunk) / temperature).log_softmax(-1).gather(1, chosen[:, None])[:, 0]

    rows = max(1, 8 * _CHUNK // vocabulary)  # each chunk adds up a gradient of the head's size
    pairs = zip(features.split(rows), targets.split(rows), strict=True)
    return torch.cat([checkpoint(of, *pair, use_reentrant=False) for pair in pairs])


def target_logprobs(
    features: Tensor, targets: Tensor, head: Head, vocabulary: int, temperature: float = 1.0
) -> Tensor:
    """The log-probability of each target under the softmax of `head`, which is frozen."""
    return _TargetLogprobs.apply(features, targets, head, vocabulary, temperature)


class _Context(Protocol):
    """What autograd hands to a custom function."""

    needs_input_grad: tuple[bool, ...]
    saved_tensors: tuple[Tensor, ...]

    def save_for_backward(self, *tensors: Tensor) -> None: ...


class _TargetLogprobs(torch.autograd.Function):
    """Each log-probability depends on one row of features. So its gradient, one more such row, is
    taken while that chunk's logits exist, and the backward pass only scales it.
    """

    @staticmethod
    def forward(
        ctx: _Context,
        features: Tensor,
        targets: Tensor,
        head: Head,
        vocabulary: int,
        temperature: float,
    ) -> Tensor:
        # Made first, since small tensors between the chunks would keep their memory from reuse.
        values, wanted = (
            features.new_empty(len(features), dtype=torch.float32),
            ctx.needs_input_grad[0],
        )
        slopes, rows = (
            torch.empty_like(features) if wanted else features,
            max(1, _CHUNK // vocabulary),
        )
        for part in (slice(start, start + rows) for start in range(0, len(features), rows)):
            chosen = targets[part, None]
            with torch.set_grad_enabled(wanted):
                chunk = features[part].detach().requires_grad_(wanted)
                logits = head(chunk)
            logprobs = (logits if temperature == 1 else logits / temperature).log_softmax(-1)
            values[part] = logprobs.gather(1, chosen)[:, 0]
            if wanted:  # the slope in the logits is (one-hot - probabilities) / temperature
                excess = logprobs.exp_().scatter_(1, chosen, values[part].expm1()[:, None])
                slopes[part] = torch.autograd.grad(logits, chunk, excess)[0] / -temperature
                del excess
            del logits, logprobs
        if wanted:
            ctx.save_for_backward(slopes)
        return values

    @staticmethod
    def backward(ctx: _Context, gradient: Tensor) -> tuple[Tensor, None, None, None, None]:
        (slopes,) = ctx.saved_tensors
        return (gradient[:, None] * slopes).to(slopes.dtype), None, None, None, None


@contextlib.contextmanager
def _trimming_heap(layers: Sequence[nn.Module]) -> Iterator[None]:
    """Hand freed memory back after every few of these layers, forward and backward.

    glibc's allocator seldom reuses the hole that a freed tensor leaves between autograd's small
    objects. Left alone, the holes of one large pass on a CPU outweigh all that it keeps.
    """
    with contextlib.ExitStack() as undo:
        for layer in layers[::_TRIM_EVERY] if platform.libc_ver()[0] == "glibc" else ():
            undo.enter_context(layer.register_forward_hook(_after_layer))
        yield


def _after_layer(layer: nn.Module, arguments: object, output: object) -> None:
    _trim()
    if isinstance(output, Tensor) and output.requires_grad:
        output.register_hook(_trim)


def _trim(*_: object) -> None:
    ctypes.CDLL(None).malloc_trim(0)
