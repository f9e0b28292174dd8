"""Between the padded tensors that a hand-written loop holds, and samples."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from agilerl.plugin_api import Ranks, UsageError
from agilerl_llm.data.chat import Chat
from agilerl_llm.data.transcript import LEARNED, RESTART, Transcript
from agilerl_llm.model.scoring import Sample
from agilerl_llm.model.trie import padded

_log = logging.getLogger("agilerl")


@dataclass(frozen=True)
class Rollout:
    samples: list[Sample]
    """In the order of their groups."""
    returns: Tensor  # [prompts, group]
    rewards: list[np.ndarray]
    """Each sample's, one for each of its turns."""


def prompt_tokens(
    prompts: Any, ranks: Ranks
) -> tuple[list[np.ndarray], Chat | None, int | None, int | None]:
    """Each prompt without padding; and the chat, end token and limit, if a gym gave them."""
    prompts = [prompts] if isinstance(prompts, Mapping) else prompts
    if not any(ranks.each(len(prompts))) or not all(
        isinstance(p, Mapping) and "input_ids" in p for p in prompts
    ):
        raise UsageError("Expected prompts as a gym gives them: a list of dicts with `input_ids`.")
    rows = []
    for prompt in prompts:
        tokens, mask = _rows(prompt["input_ids"]), prompt.get("attention_mask")
        real = np.ones(tokens.shape, bool) if mask is None else _rows(mask).astype(bool)
        rows += [row[own] for row, own in zip(tokens, real, strict=True)]
    given = [(p.get("eos_token_id"), p.get("max_context_length")) for p in prompts[:1]]
    return rows, prompts[0].get("chat") if prompts else None, *ranks.joined(given)[0]


def as_tensors(
    groups: Sequence[Sequence[Sample]], pad: int | None, device: torch.device
) -> tuple[list[Tensor], list[Tensor]]:
    """Without `pad`, a short row repeats its end token."""
    ids, masks = [], []
    restarts = any(sample.restarts for group in groups for sample in group)
    for group in groups:
        tokens = padded([sample.tokens for sample in group], pad)
        mask = np.zeros((len(tokens), tokens.shape[1] - 1), np.int8 if restarts else bool)
        for row, sample in zip(mask, group, strict=True):
            row[sample.scored - 1] = LEARNED
            row[[start - 1 for start in sample.restarts]] = RESTART
        ids.append(torch.from_numpy(tokens).to(device))
        masks.append(torch.from_numpy(mask).to(device))
    return ids, masks


def rollout_of(experiences: Any, limit: int | None, least: int, ranks: Ranks) -> Rollout:
    """Every process's, joined. A group has at least `least` samples."""
    if not isinstance(experiences, Sequence) or len(experiences) != 3:
        raise UsageError("learn takes (completion_ids, action_masks, rewards).")
    ids, masks = (list(map(_rows, part)) for part in experiences[:2])
    if [(len(t), t.shape[1] - 1) for t in ids] != [mask.shape for mask in masks]:
        raise UsageError("Each mask must be one token shorter than its completion_ids.")
    pairs = (row for pair in zip(ids, masks, strict=True) for row in zip(*pair, strict=True))
    samples = ranks.joined(Sample.masked(*row) for row in pairs)
    sizes = ranks.joined(map(len, ids))
    rewards = ranks.joined(_reward_rows(experiences[2], sum(map(len, ids))))
    if not samples:
        raise UsageError("learn takes (completion_ids, action_masks, rewards), and they are empty.")
    if len(set(sizes)) > 1 or sizes[0] < least or len(rewards) != len(samples):
        raise UsageError(
            f"Every prompt needs the same number of completions, {'two or more, ' * (least > 1)}"
            f"each with a reward. There are {sizes} completions and {len(rewards)} rewards."
        )
    returns = np.array([row.sum() for row in rewards]).reshape(len(sizes), -1)
    if not (finite := np.isfinite(returns).all(1)).all():
        raise UsageError(f"A reward for prompt {finite.argmin() + 1} is NaN or infinite.")
    longest = max(len(one.tokens) for sample in samples for one in sample.sequences)
    if limit and longest > limit:
        raise UsageError(f"A sequence has {longest} tokens, and the limit is {limit}.")
    return Rollout(samples, torch.from_numpy(returns), list(map(_by_turn, samples, rewards)))


def _reward_rows(given: Any, count: int) -> np.ndarray:
    """[samples, turns]. There is one turn, unless there is an axis for them."""
    rewards = np.array([_rows(part) for part in given], np.float64)
    by_turn = count and rewards.size == count * rewards.shape[-1]
    return rewards.reshape(count, -1) if by_turn else rewards.reshape(-1, 1)


def _by_turn(sample: Sample, given: np.ndarray) -> np.ndarray:
    """A single reward is the last turn's."""
    turns = int(sample.turns.max(initial=-1)) + 1
    if len(given) == 1:
        return np.append(np.zeros(turns), given)[1:]
    if len(given) < turns or given[turns:].any():
        raise UsageError(f"A mask has {turns} turns, which the rewards {given} do not match.")
    return given[:turns]


def dialogues_of(batch: Any, limit: int | None, ranks: Ranks) -> Rollout:
    names = ("input_ids", "action_mask", "rewards")
    if not isinstance(batch, Mapping) or not set(names) <= batch.keys():
        raise UsageError(f"Expected a gym's batch, with {', '.join(names)}.")
    return rollout_of([batch[name] for name in names], limit, 1, ranks)


def responses_of(
    batch: Any, prefixes: Sequence[str], limit: int | None, ranks: Ranks
) -> list[Sample]:
    """Each row's responses in turn, cut at `limit`. Rows that this leaves empty are left out."""
    names = [f"{prefix}{name}" for prefix in prefixes for name in ("input_ids", "attention_mask")]
    if not isinstance(batch, Mapping) or not {*names, "prompt_lengths"} <= batch.keys():
        raise UsageError(f"Expected a gym's batch, with {', '.join(names)} and prompt_lengths.")
    lengths, samples, cut = _rows(batch["prompt_lengths"]).ravel().tolist(), [], 0
    sides = [_transcripts(batch, prefix, lengths) for prefix in prefixes]
    for whole in zip(*sides, strict=True):
        kept = [transcript.cut(limit) for transcript in whole]
        if all(transcript.learned for transcript in kept):
            samples += [Sample.masked(one.tokens, one.marks[1:]) for one in kept]
            cut += any(a is not b for a, b in zip(kept, whole, strict=True))
    samples, count = ranks.joined(samples), sum(ranks.each(len(lengths)))
    if not samples:
        raise UsageError(f"No row of the batch has a response within the limit of {limit} tokens.")
    if dropped := count - len(samples) // len(prefixes):
        _log.warning("Dropped %d rows of a batch: no response within %s tokens.", dropped, limit)
    if cut:
        _log.warning("Cut %d rows of a batch to the limit of %d tokens.", cut, limit)
    return samples


def _transcripts(
    batch: Mapping[str, object], prefix: str, lengths: Sequence[int]
) -> Iterator[Transcript]:
    """Without an `action_mask`, all that follows a row's prompt is learned."""
    ids, real = _rows(batch[f"{prefix}input_ids"]), _rows(batch[f"{prefix}attention_mask"]) != 0
    masks = _rows(batch[name]) if (name := f"{prefix}action_mask") in batch else None
    if lengths and masks is not None and masks.shape != (len(ids), ids.shape[1] - 1):
        raise UsageError(f"{name} must be one token shorter than {prefix}input_ids.")
    for i, length in enumerate(lengths):
        tokens = ids[i][real[i]]
        if masks is None:
            yield Transcript.alternating(np.split(tokens, [length]) if length > 0 else [tokens])
        else:
            yield Transcript(tokens, np.append(0, masks[i])[real[i]])


def _rows(values: Any) -> np.ndarray:
    return np.atleast_2d(values.detach().cpu().numpy() if isinstance(values, Tensor) else values)
