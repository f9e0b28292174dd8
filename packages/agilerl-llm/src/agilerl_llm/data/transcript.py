"""Text as tokens, with a mark on those that are learned."""

import functools
import itertools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

LEARNED, RESTART = 1, -1
_NEIGHBOURS = 48
"""Characters that may bear on the token after them."""
_BARE = {"verbose": False, "return_attention_mask": False, "return_token_type_ids": False}
_END = operator.itemgetter(1)
NO_TOKENS = np.empty(0, np.int32)


def shared_length(*sequences: Iterable[object]) -> int:
    """Of the start that they have in common."""
    columns = zip(*sequences, strict=False)
    return sum(1 for _ in itertools.takewhile(lambda row: row.count(row[0]) == len(row), columns))


@dataclass(frozen=True, eq=False)
class Transcript:
    """One sequence, or several end to end where a chat template rewrites earlier turns."""

    tokens: np.ndarray
    marks: np.ndarray
    """For each token: LEARNED, RESTART on the first of a further sequence, and otherwise 0."""
    turns: tuple[int, ...] = ()
    """For each run of learned tokens, the position of its message in the conversation."""

    @classmethod
    def alternating(cls, pieces: Sequence[np.ndarray], turns: Iterable[int] = ()) -> Self:
        """From pieces that are by turns given and learned."""
        marks = np.repeat(np.arange(len(pieces), dtype=np.int8) % 2, list(map(len, pieces)))
        return cls(np.concatenate(pieces), marks, tuple(turns))

    @classmethod
    def joined(cls, sequences: Sequence[Self]) -> Self:
        if len(sequences) < 2:
            return sequences[0] if sequences else cls.alternating([NO_TOKENS])
        marks = np.concatenate([sequence.marks for sequence in sequences])
        marks[np.cumsum([len(sequence.marks) for sequence in sequences[:-1]])] = RESTART
        turns = tuple(turn for sequence in sequences for turn in sequence.turns)
        return cls(np.concatenate([sequence.tokens for sequence in sequences]), marks, turns)

    @property
    def learned(self) -> int:
        return int(np.count_nonzero(self.marks == LEARNED))

    @property
    def prompt(self) -> np.ndarray:
        return self.tokens[: self.marks.argmax()] if self.learned else self.tokens

    @property
    def longest(self) -> int:
        return max(stop - start for start, stop in self._sequences())

    def cut(self, limit: int | None) -> Self:
        """Each sequence up to the last token that is learned within `limit`."""
        if limit is None or self.longest <= limit:
            return self
        kept = []
        for start, stop in self._sequences():
            marks = self.marks[start:stop][:limit].clip(0)
            if length := np.flatnonzero(marks).max(initial=-1) + 1:
                kept.append(type(self)(self.tokens[start : start + length], marks[:length]))
        return self.joined(kept)

    def _sequences(self) -> Iterable[tuple[int, int]]:
        restarts = np.flatnonzero(self.marks == RESTART).tolist()
        return itertools.pairwise([0, *restarts, len(self.tokens)])


@dataclass(frozen=True)
class Span:
    """The characters of one turn."""

    start: int
    stop: int
    message: int


MarkedText = list[tuple[str, Sequence[Span]]]
"""A transcript that is still text: each of its sequences, with the turns in it."""


class Encoder:
    """A token depends on its neighbours, so text is encoded where it stands and never alone."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._tokenizer = tokenizer

    def __call__(self, text: str, add_special_tokens: bool = False) -> np.ndarray:
        encoded = self._tokenizer(text, add_special_tokens=add_special_tokens, **_BARE)
        return np.array(encoded["input_ids"], np.int32)

    def batch(self, texts: list[str]) -> list[np.ndarray]:
        found = self._tokenizer(texts, add_special_tokens=False, **_BARE) if texts else {}
        return [np.array(ids, np.int32) for ids in found.get("input_ids", ())]

    def plain(self, texts: list[str]) -> list[np.ndarray]:
        """The starts of texts, with the tokens that the tokenizer puts before one, once."""
        if self._tokenizer.bos_token_id in self._start.tolist():
            texts = list(map(self.without_start, texts))
        return [np.concatenate([self._start, tokens]) for tokens in self.batch(texts)]

    def started(self, text: str, tokens: np.ndarray) -> np.ndarray:
        """As `plain`, for a text that has been encoded without those."""
        spelt = text.lstrip().startswith(self._tokenizer.bos_token or ())
        return self.plain([text])[0] if spelt else np.concatenate([self._start, tokens])

    def without_start(self, text: str) -> str:
        start = self._tokenizer.bos_token
        return text.lstrip().removeprefix(start) if text.lstrip().startswith(start or ()) else text

    def after(self, before: str, text: str) -> np.ndarray:
        """The tokens of `text` once those of `before` are fixed, as a prompt's are."""
        return self.batch_after([(before, text)])[0]

    def batch_after(self, pairs: Sequence[tuple[str, str]]) -> list[np.ndarray]:
        found = dict[int, np.ndarray]()
        for contexts in ([before[-_NEIGHBOURS:] for before, _ in pairs], ["\n"] * len(pairs)):
            left = [i for i in range(len(pairs)) if i not in found]
            heads = self.batch([contexts[i] for i in left])
            wholes = self.batch([contexts[i] + pairs[i][1] for i in left])
            for i, head, whole in zip(left, heads, wholes, strict=True):
                if np.array_equal(whole[: len(head)], head):
                    found[i] = whole[len(head) :]
        return [found[i] if i in found else self(text) for i, (_, text) in enumerate(pairs)]

    def transcripts(self, marked_texts: Sequence[MarkedText]) -> list[Transcript]:
        """In one call of the tokenizer, which shares its work among the cores."""
        texts = [text for marked in marked_texts for text, _ in marked]
        fast = getattr(self._tokenizer, "is_fast", False)
        options = _BARE | {"add_special_tokens": False, "return_offsets_mapping": fast}
        found = self._tokenizer(texts, **options) if texts else {"input_ids": []}
        encoded = zip(
            found["input_ids"], found.get("offset_mapping", [None] * len(texts)), strict=True
        )
        return [
            Transcript.joined([self._marked(*sequence, *next(encoded)) for sequence in marked])
            for marked in marked_texts
        ]

    def _marked(
        self,
        text: str,
        spans: Sequence[Span],
        ids: list[int],
        offsets: list[tuple[int, int]] | None,
    ) -> Transcript:
        """Tokens that overlap a span are learned. The last span goes on to the end."""
        tokens = np.array(ids, np.int32)
        if offsets is not None:
            ends = np.maximum.accumulate(np.fromiter(map(_END, offsets), np.int64, len(ids)))
            starts = ends.searchsorted([span.start for span in spans], "right").tolist()
            stops = (ends.searchsorted([span.stop for span in spans]) + 1).tolist()
        else:

            def count(position: int) -> int:
                return shared_length(ids, self(text[:position]).tolist())

            starts, stops = [count(s.start) for s in spans], [count(s.stop) for s in spans]
        marks, turns = np.zeros(len(tokens), np.int8), []
        for span, start, stop in zip(spans, starts, [*stops[:-1], len(tokens)], strict=True):
            start = max(start, 1)  # nothing predicts the first
            turns += [span.message] if start < stop and not marks[start - 1] else []
            marks[start:stop] = LEARNED
        return Transcript(tokens, marks, tuple(turns))

    @functools.cached_property
    def _start(self) -> np.ndarray:
        framed, bare = self("a", add_special_tokens=True), self("a")
        offsets = (i for i in range(len(framed)) if np.array_equal(framed[i:][: len(bare)], bare))
        return framed[: next(offsets, 0)]
