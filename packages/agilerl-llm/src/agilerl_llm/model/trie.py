"""Sequences packed into one row of tokens, in which every distinct prefix occurs once.

All of a transformer but its attention treats tokens one by one, so only attention needs to know.
A group's prompt, a preference pair's prompt and a system message are all just shared prefixes.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from agilerl_llm.batch import Tokens

_SCORES = 2**24
_PIECE = 256
"""Attention takes a branch in pieces this long, each with only the keys up to its own end."""


def common_length(a: Tokens, b: Tokens) -> int:
    length = min(len(a), len(b))
    differences = np.flatnonzero(a[:length] != b[:length])
    return int(differences[0]) if len(differences) else length


def padded(rows: Sequence[np.ndarray], fill: int | None = None, left: bool = False) -> np.ndarray:
    """Rows as one array. Without `fill`, each repeats its outermost value."""
    width = max(map(len, rows))
    result = np.empty((len(rows), width), rows[0].dtype)
    for target, row in zip(result, rows, strict=True):
        target[:] = row[0 if left else -1] if fill is None else fill
        target[slice(width - len(row), None) if left else slice(len(row))] = row
    return result


@dataclass
class _Bucket:
    """Pieces of like length, padded to one call of attention."""

    queries: Tensor  # [pieces, Q] nodes
    keys: Tensor  # [pieces, K] nodes: the path from the root, so that column k has position k
    positions: Tensor  # [pieces, Q]
    biases: dict[tuple[int | None, int], Tensor] = field(default_factory=dict)

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
        cap: float | None = None,
    ) -> Tensor:
        # The heads that share a key head go along the query axis, so no key is repeated.
        groups, repeats = key.shape[1], query.shape[1] // key.shape[1]
        q = rows_of(query, self.queries).unflatten(2, (groups, repeats)).transpose(1, 2)
        k, v = (rows_of(part, self.keys).transpose(1, 2) for part in (key, value))
        bias = self._bias(window, repeats, query.dtype)
        # A CPU's fused kernel takes half precision slower than two products do.
        is_quicker = q.is_cpu and q.itemsize < 4 and groups * bias.numel() <= _SCORES
        if cap or is_quicker:
            out = attention_weights((q.flatten(2, 3) * scale) @ k.mT, bias, cap) @ v
        else:
            out = scaled_dot_product_attention(q.flatten(2, 3), k, v, bias, scale=scale)
        return out.unflatten(2, (-1, repeats)).transpose(1, 2).flatten(0, 1)

    def _bias(self, window: int | None, repeats: int, dtype: torch.dtype) -> Tensor:
        if (window, repeats) not in self.biases:
            columns = torch.arange(self.keys.shape[1], device=self.keys.device)
            back = self.positions.repeat_interleave(repeats, 1)[:, None, :, None] - columns
            hidden = (back < 0) | (back >= (window or len(columns)))
            bias = torch.zeros_like(back, dtype=dtype).masked_fill_(hidden, -torch.inf)
            self.biases[window, repeats] = bias
        return self.biases[window, repeats]


class Trie:
    def __init__(self, sequences: Sequence[Tokens], device: torch.device) -> None:
        self.paths: list[np.ndarray] = [np.empty(0, np.int64)] * len(sequences)
        """For each sequence, the node of each of its tokens."""
        tokens, positions, pieces = [], [], defaultdict(list)
        count, before, path = 0, np.empty(0, np.int64), np.empty(0, np.int64)
        # In sorted order, no earlier sequence shares more with one than the one before it does.
        for i in sorted(range(len(sequences)), key=lambda i: sequences[i].tolist()):
            sequence = sequences[i]
            shared, length = common_length(before, sequence), len(sequence)
            path = np.concatenate([path[:shared], np.arange(count, count + length - shared)])
            tokens.append(sequence[shared:])
            positions.append(np.arange(shared, length))
            for start in range(shared, length, _PIECE):
                end = min(start + _PIECE, length)
                pieces[(end - start - 1 | 15).bit_length()].append((path[:end], start))
            self.paths[i], before, count = path, sequence, count + length - shared

        def tensor(array: np.ndarray) -> Tensor:
            return torch.from_numpy(array).to(device, torch.int64)

        self.tokens, self.positions = (tensor(np.concatenate(part)) for part in (tokens, positions))
        self._buckets = []
        output_rows, taken = np.empty(count, np.int64), 0
        for group in pieces.values():
            queries = padded([path[start:] for path, start in group])
            for path, start in group:
                output_rows[path[start:]] = taken + np.arange(len(path) - start)
                taken += queries.shape[1]
            nodes, keys = tensor(queries), tensor(padded([path for path, _ in group]))
            self._buckets.append(_Bucket(nodes, keys, self.positions[nodes]))
        self._output_rows = tensor(output_rows)
        self.windows: set[int | None] = set()
        """Those that attention has been asked for."""

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
        cap: float | None = None,
    ) -> Tensor:
        """Each node attends to its ancestors. All are [nodes, heads, width], as is the result."""
        self.windows.add(window)
        # A prompt's keys are gathered once for each branch, which is too much to keep.
        arguments = (query, key, value, scale, window, cap)
        outputs = [checkpoint(b.attend, *arguments, use_reentrant=False) for b in self._buckets]
        return torch.cat(outputs).flatten(1, 2).index_select(0, self._output_rows)


def rows_of(tensor: Tensor, index: Tensor) -> Tensor:
    """`tensor[index]`, whose gradient on a CPU does not depend on the timing of threads."""
    return tensor.index_select(0, index.flatten()).unflatten(0, index.shape)


def attention_weights(scores: Tensor, bias: Tensor, cap: float | None) -> Tensor:
    scores = (scores / cap).tanh() * cap if cap else scores
    return (scores + bias).softmax(-1)
