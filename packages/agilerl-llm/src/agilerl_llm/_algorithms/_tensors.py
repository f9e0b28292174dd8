"""Between the padded tensors that a hand-written loop holds, and samples."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from agilerl.plugin_api import UsageError
from agilerl_llm._model._scoring import Sample
from agilerl_llm._model._trie import padded

_log = logging.getLogger("agilerl")


def prompt_tokens(prompts: Any) -> tuple[list[np.ndarray], int | None, int | None]:
    """Each prompt without padding; and the end token and limit of length, if a gym gave them."""
    prompts = [prompts] if isinstance(prompts, Mapping) else prompts
    if not len(prompts) or not all(isinstance(p, Mapping) and "input_ids" in p for p in prompts):
        raise UsageError("Expected prompts as a gym gives them: a list of dicts with `input_ids`.")
    rows = []
    for prompt in prompts:
        tokens, mask = _rows(prompt["input_ids"]), prompt.get("attention_mask")
        real = np.ones(tokens.shape, bool) if mask is None else _rows(mask).astype(bool)
        rows += [row[own] for row, own in zip(tokens, real, strict=True)]
    return rows, prompts[0].get("eos_token_id"), prompts[0].get("max_context_length")


def as_tensors(
    groups: Sequence[Sequence[Sample]], pad: int | None, device: torch.device
) -> tuple[list[Tensor], list[Tensor]]:
    """Without `pad`, a short row repeats its end token."""
    ids, masks = [], []
    for group in groups:
        tokens = padded([sample.tokens for sample in group], pad)
        mask = np.zeros((len(tokens), tokens.shape[1] - 1), bool)
        for row, sample in zip(mask, group, strict=True):
            row[sample.scored - 1] = True
        ids.append(torch.from_numpy(tokens).to(device))
        masks.append(torch.from_numpy(mask).to(device))
    return ids, masks


def rollout_of(experiences: Sequence[Any], limit: int | None) -> tuple[list[Sample], Tensor]:
    """Samples in the order of their groups, and the rewards as [prompts, group]."""
    if not isinstance(experiences, Sequence) or len(experiences) != 3 or not len(experiences[0]):
        raise UsageError("learn takes (completion_ids, action_masks, rewards).")
    ids, masks = (list(map(_rows, part)) for part in experiences[:2])
    rewards = experiences[2]
    rewards = np.array([_rows(part) for part in rewards], np.float64).ravel()
    if [(len(t), t.shape[1] - 1) for t in ids] != [mask.shape for mask in masks]:
        raise UsageError("Each mask must be one token shorter than its completion_ids.")
    sizes = {len(group) for group in ids}
    if len(sizes) > 1 or min(sizes) < 2 or len(rewards) != len(ids) * min(sizes):
        raise UsageError(
            "Every prompt needs the same number of completions, two or more, each with a reward. "
            f"There are {[len(group) for group in ids]} completions and {len(rewards)} rewards."
        )
    if not (finite := np.isfinite(rewards).reshape(len(ids), -1).all(1)).all():
        raise UsageError(f"A reward for prompt {finite.argmin() + 1} is NaN or infinite.")
    samples = [
        Sample.masked(*row)
        for pair in zip(ids, masks, strict=True)
        for row in zip(*pair, strict=True)
    ]
    if limit and (longest := max(len(sample.tokens) for sample in samples)) > limit:
        raise UsageError(f"A sequence has {longest} tokens, and the limit is {limit}.")
    return samples, torch.from_numpy(rewards).view(len(ids), -1)


def responses_of(batch: Any, prefixes: Sequence[str], limit: int | None) -> list[Sample]:
    """Each row's responses in turn, cut at `limit`. Rows that this leaves empty are left out."""
    names = [f"{prefix}{name}" for prefix in prefixes for name in ("input_ids", "attention_mask")]
    if not isinstance(batch, Mapping) or not {*names, "prompt_lengths"} <= batch.keys():
        raise UsageError(f"Expected a gym's batch, with {', '.join(names)} and prompt_lengths.")
    parts, samples = [_rows(batch[name]) for name in names], []
    lengths = _rows(batch["prompt_lengths"]).ravel().tolist()
    for i, length in enumerate(lengths):
        rows = [
            ids[i][mask[i] != 0][:limit] for ids, mask in zip(parts[::2], parts[1::2], strict=True)
        ]
        if 0 < length < min(map(len, rows)):
            samples += [Sample.after(row[:length], row[length:]) for row in rows]
    if not samples:
        raise UsageError(f"No row of the batch has a response within the limit of {limit} tokens.")
    if dropped := len(lengths) - len(samples) // len(prefixes):
        _log.warning("Dropped %d rows of a batch: no response within %s tokens.", dropped, limit)
    return samples


def _rows(values: Any) -> np.ndarray:
    return np.atleast_2d(values.detach().cpu().numpy() if isinstance(values, Tensor) else values)
