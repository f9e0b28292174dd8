"""Between the padded tensors that a hand-written loop holds, and the typed batches."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from agilerl.plugin_api import Ranks, UsageError
from agilerl_llm.batch import DatasetBatch, RolloutBatch, Sample, Tokens
from agilerl_llm.data.dialogues import DialogueLoader
from agilerl_llm.data.loaders import DataLoader, PreferenceLoader, response_batch
from agilerl_llm.data.rows import Row
from agilerl_llm.data.transcript import LEARNED, RESTART, Transcript
from agilerl_llm.model.trie import padded

PaddedBatch = dict[str, Any]
"""What a gym serves. `action_mask` is one shorter than `input_ids`."""
Experiences = tuple[list[Tensor], list[Tensor], Tensor]
"""For each prompt, [group, length] tokens and their masks; and all the rewards."""


class Completions(NamedTuple):
    """For each prompt, [group, length] tokens, and masks that are one shorter."""

    completion_ids: list[Tensor]
    action_masks: list[Tensor]

    @property
    def sampling_logps(self) -> None:
        """The agent keeps them itself."""


def padded_prompt(data: DataLoader, row: Row) -> PaddedBatch:
    return {
        "input_ids": torch.from_numpy(row.prompt).long()[None],
        "attention_mask": torch.ones((1, len(row.prompt)), dtype=torch.int64),
        "text": row.text,
        "eos_token_id": data.format.tokenizer.eos_token_id,
        "max_context_length": data.max_context_length,
        "chat": data.format,
    }


def padded_rows(data: DataLoader, rows: Sequence[Row]) -> PaddedBatch:
    """Of a loader of responses. A dialogue's `rewards` are [rows, most turns]."""
    batch: PaddedBatch = {"chat": data.format}
    for i, prefix in enumerate(_prefixes(type(data))):
        ids = [row.responses[i].tokens.astype(np.int64) for row in rows]
        marks = _stacked([row.responses[i].marks[1:] for row in rows])
        batch[f"{prefix}input_ids"] = _stacked(ids, data.pad_token_id)
        batch[f"{prefix}attention_mask"] = _stacked(list(map(np.ones_like, ids)))
        batch[f"{prefix}action_mask"] = marks if (marks < 0).any() else marks.bool()
    if isinstance(data, DialogueLoader):
        batch["rewards"] = _stacked([row.rewards for row in rows])
        return batch | {"return_mean": data.return_mean, "return_std": data.return_std}
    batch["prompt"] = [row.text for row in rows]
    return batch | {"prompt_lengths": [len(row.prompt) for row in rows]}


def padded_groups(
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


def unpadded_prompts(prompts: Sequence[Mapping[str, Any]], ranks: Ranks) -> list[Tokens]:
    if not any(ranks.each(len(prompts))) or not all(
        isinstance(p, Mapping) and "input_ids" in p for p in prompts
    ):
        raise UsageError("Expected prompts as a gym gives them: a list of dicts with `input_ids`.")
    rows = []
    for prompt in prompts:
        tokens, mask = _matrix(prompt["input_ids"]), prompt.get("attention_mask")
        real = np.ones(tokens.shape, bool) if mask is None else _matrix(mask).astype(bool)
        rows += [row[kept] for row, kept in zip(tokens, real, strict=True)]
    return rows


def rollout_batch(experiences: object, limit: int | None, least: int, ranks: Ranks) -> RolloutBatch:
    """Every process's, joined. A group has at least `least` samples."""
    if not isinstance(experiences, Sequence) or len(experiences) != 3:
        raise UsageError("learn takes (completion_ids, action_masks, rewards).")
    ids, masks = (list(map(_matrix, part)) for part in experiences[:2])
    if [(len(t), t.shape[1] - 1) for t in ids] != [mask.shape for mask in masks]:
        raise UsageError("Each mask must be one token shorter than its completion_ids.")
    pairs = (row for pair in zip(ids, masks, strict=True) for row in zip(*pair, strict=True))
    samples = ranks.joined(Sample.of_mask(*row) for row in pairs)
    sizes = ranks.joined(map(len, ids))
    rewards = ranks.joined(_reward_rows(experiences[2], sum(map(len, ids))))
    if not samples:
        raise UsageError("learn takes (completion_ids, action_masks, rewards), and they are empty.")
    if len(set(sizes)) > 1 or sizes[0] < least or len(rewards) != len(samples):
        raise UsageError(
            f"Every prompt needs the same number of completions, {'two or more, ' * (least > 1)}"
            f"each with a reward. There are {sizes} completions and {len(rewards)} rewards."
        )
    return RolloutBatch.of(samples, rewards, sizes[0], limit)


def dataset_batch(
    batch: object, loader: type[DataLoader], limit: int | None, ranks: Ranks
) -> DatasetBatch:
    """Every process's, joined, from what a gym of that kind served."""
    if issubclass(loader, DialogueLoader):
        names = ["input_ids", "action_mask", "rewards"]
        if not isinstance(batch, Mapping) or not set(names) <= batch.keys():
            raise UsageError(f"Expected a gym's batch, with {', '.join(names)}.")
        dialogues = rollout_batch([batch[name] for name in names], limit, 1, ranks)
        moments = batch.get("return_mean", 0.0), batch.get("return_std", 1.0)
        return DatasetBatch(dialogues.samples, dialogues.rewards, *moments)
    prefixes = _prefixes(loader)
    names = [f"{prefix}{name}" for prefix in prefixes for name in ("input_ids", "attention_mask")]
    if not isinstance(batch, Mapping) or not {*names, "prompt_lengths"} <= batch.keys():
        raise UsageError(f"Expected a gym's batch, with {', '.join(names)} and prompt_lengths.")
    lengths = _matrix(batch["prompt_lengths"]).ravel().tolist()
    sides = [_transcripts(batch, prefix, lengths) for prefix in prefixes]
    return response_batch(ranks.joined(zip(*sides, strict=True)), limit)


def _prefixes(loader: type[DataLoader]) -> tuple[str, ...]:
    return ("chosen_", "rejected_") if issubclass(loader, PreferenceLoader) else ("",)


def _reward_rows(given: Iterable[ArrayLike], count: int) -> np.ndarray:
    """[samples, turns]. There is one turn, unless there is an axis for them."""
    rewards = np.array([_matrix(part) for part in given], np.float64)
    by_turn = count and rewards.size == count * rewards.shape[-1]
    return rewards.reshape(count, -1) if by_turn else rewards.reshape(-1, 1)


def _transcripts(
    batch: Mapping[str, ArrayLike], prefix: str, lengths: Sequence[int]
) -> Iterator[Transcript]:
    """Without an `action_mask`, all that follows a row's prompt is learned."""
    ids, real = _matrix(batch[f"{prefix}input_ids"]), _matrix(batch[f"{prefix}attention_mask"]) != 0
    masks = _matrix(batch[name]) if (name := f"{prefix}action_mask") in batch else None
    if lengths and masks is not None and masks.shape != (len(ids), ids.shape[1] - 1):
        raise UsageError(f"{name} must be one token shorter than {prefix}input_ids.")
    for i, length in enumerate(lengths):
        tokens = ids[i][real[i]]
        if masks is None:
            yield Transcript.alternating(np.split(tokens, [length]) if length > 0 else [tokens])
        else:
            yield Transcript(tokens, np.append(0, masks[i])[real[i]])


def _matrix(values: ArrayLike) -> np.ndarray:
    return np.atleast_2d(values.detach().cpu().numpy() if isinstance(values, Tensor) else values)


def _stacked(rows: Sequence[np.ndarray], fill: int = 0) -> Tensor:
    """A process may be served no rows at the end of a pass."""
    tensors = list(map(torch.from_numpy, rows))
    return pad_sequence(tensors, True, fill) if rows else torch.zeros((0, 1), dtype=torch.int64)
