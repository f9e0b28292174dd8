"""Keys and values in generation: a prompt's once for its whole group, and each completion's own.

Rows leave it when they end, and new ones join between any two steps.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from agilerl_llm.model.trie import Trie, attention_weights, padded

_GROWTH = 32
"""Tokens for which it makes room at a time, since most completions end early."""


@dataclass
class _Layer:
    """P prompts, R rows, H key heads, D their width."""

    prompt: list[Tensor]  # keys and values, [P, H, L, D], padded on the left
    own: list[Tensor]  # [R, H, T, D], padded on the right


@dataclass
class Prefill:
    """The layout of the prompts' pass. It keeps each layer's keys and values."""

    trie: Trie
    layers: list[list[Tensor]] = field(default_factory=list)

    def __post_init__(self) -> None:
        paths = padded(self.trie.paths, left=True)
        self.paths = torch.from_numpy(paths).to(self.trie.tokens.device)

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
        cap: float | None = None,
    ) -> Tensor:
        self.layers.append([part[self.paths].transpose(1, 2).contiguous() for part in (key, value)])
        return self.trie.attend(query, key, value, scale, window, cap)


class KVCache:
    """After `advance`, it is the layout of one new token for each row."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._layers = device, list[_Layer]()
        self.prompt_lengths = np.empty(0, np.int64)
        self._prompt_of = self._lengths = np.empty(0, np.int64)  # of each row
        self._grid: tuple[Tensor, Tensor] | None = None

    def add(self, prefill: Prefill, counts: Sequence[int]) -> None:
        """So many new rows for each of its prompts, after those that it has."""
        first, added = len(self.prompt_lengths), sum(counts)
        self.prompt_lengths = np.append(self.prompt_lengths, list(map(len, prefill.trie.paths)))
        self._prompt_of = np.append(self._prompt_of, first + np.repeat(range(len(counts)), counts))
        self._lengths, self._grid = np.append(self._lengths, np.zeros(added, np.int64)), None
        if not first:
            self._layers = [
                _Layer(parts, [p.new_zeros((added, p.shape[1], 0, p.shape[3])) for p in parts])
                for parts in prefill.layers
            ]
            return
        longest = int(self.prompt_lengths.max())
        for layer, new in zip(self._layers, prefill.layers, strict=True):
            layer.prompt = [
                torch.cat([pad(part, (0, 0, longest - part.shape[2], 0)) for part in both])
                for both in zip(layer.prompt, new, strict=True)
            ]
            layer.own = [pad(part, (0, 0, 0, 0, 0, 0, 0, added)) for part in layer.own]

    def keep(self, rows: np.ndarray) -> None:
        """Only these rows, and only the prompts that they have."""
        prompts, self._prompt_of = np.unique(self._prompt_of[rows], return_inverse=True)
        has_fewer_prompts = len(prompts) < len(self.prompt_lengths)
        self.prompt_lengths, self._lengths = self.prompt_lengths[prompts], self._lengths[rows]
        longest = int(self.prompt_lengths.max(initial=1))
        room = -(-int(self._lengths.max(initial=0)) // _GROWTH) * _GROWTH
        kept_rows, kept_prompts, self._grid = self._tensor(rows), self._tensor(prompts), None
        for layer in self._layers:
            layer.own = [part[:, :, :room].index_select(0, kept_rows) for part in layer.own]
            if has_fewer_prompts:
                layer.prompt = [
                    p[:, :, -longest:].index_select(0, kept_prompts) for p in layer.prompt
                ]

    def advance(self) -> Tensor:
        """Returns each new token's position."""
        if self._lengths.max() == self._layers[0].own[0].shape[2]:
            for layer in self._layers:
                layer.own = [pad(part, (0, 0, 0, _GROWTH)) for part in layer.own]
        self._grid = self._grid or self._by_prompt()
        self._pending: Iterator[_Layer] = iter(self._layers)
        self._new = (
            self._tensor(np.arange(len(self._lengths))),
            slice(None),
            self._tensor(self._lengths),
        )
        self._biases: dict[int | None, Tensor] = {}
        self._positions = self._tensor(self.prompt_lengths[self._prompt_of] + self._lengths)
        self._lengths = self._lengths + 1
        return self._positions

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
        cap: float | None = None,
    ) -> Tensor:
        layer = next(self._pending)
        (prompt_k, prompt_v), (own_k, own_v) = layer.prompt, layer.own
        own_k[self._new], own_v[self._new] = key, value
        q = (query * scale).unflatten(1, (key.shape[1], -1))  # [R, H, query heads to each, D]
        scores = torch.cat([self._times_prompt(q, prompt_k.mT), q @ own_k.mT], -1)
        weights = attention_weights(scores, self._bias(window, layer), cap)
        on_prompt, on_own = weights.tensor_split([prompt_k.shape[2]], -1)
        return (self._times_prompt(on_prompt, prompt_v) + on_own @ own_v).flatten(1, 2)

    def _times_prompt(self, rows: Tensor, matrices: Tensor) -> Tensor:
        """[R, H, Q, a], each times its prompt's [H, a, b], in one product for each prompt."""
        assert self._grid
        (cells, places), (prompts, heads) = self._grid, matrices.shape[:2]
        is_full = len(cells) == len(places)  # the rows are then the grid
        grid = (rows if is_full else rows.index_select(0, cells)).unflatten(0, (prompts, -1))
        product = grid.transpose(1, 2).flatten(2, 3) @ matrices
        product = product.view(prompts, heads, -1, rows.shape[2], matrices.shape[3])
        product = product.transpose(1, 2).flatten(0, 1)
        return product if is_full else product.index_select(0, places)

    def _by_prompt(self) -> tuple[Tensor, Tensor]:
        """The row in each cell of a grid of [P, most rows of one prompt], and each row's cell."""
        prompts, rows = self._prompt_of, np.arange(len(self._prompt_of))
        width = np.bincount(prompts).max()
        places = prompts * width + rows - np.searchsorted(prompts, prompts)
        cells = np.zeros(len(self.prompt_lengths) * width, np.int64)
        cells[places] = rows
        return self._tensor(cells), self._tensor(places)

    def _bias(self, window: int | None, layer: _Layer) -> Tensor:
        if window not in self._biases:
            before, after = layer.prompt[0].shape[2], layer.own[0].shape[2]
            back = self._new[2][:, None] - torch.arange(-before, after, device=self._device)
            hidden = (back < 0) | (back > self._positions[:, None]) | (back >= (window or 2**62))
            bias = torch.zeros_like(back, dtype=layer.own[0].dtype).masked_fill_(hidden, -torch.inf)
            self._biases[window] = bias[:, None, None]
        return self._biases[window]

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self._device)
