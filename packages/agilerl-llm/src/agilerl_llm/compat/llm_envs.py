"""`agilerl.llm_envs`: the gyms, and a text environment that is played in tokens."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from agilerl.plugin_api import HasAgileRLMembers, UsageError, integer, translated
from agilerl_llm.compat.gyms import DialogueGym, MultiTurnGym, PreferenceGym, ReasoningGym, SFTGym
from agilerl_llm.compat.tensors import PaddedBatch
from agilerl_llm.data.environments import TextEnv
from agilerl_llm.data.formats import ChatFormat, DialogueFormat, NextPrompt

__all__ = [
    "DialogueGym",
    "MultiTurnGym",
    "PreferenceGym",
    "ReasoningGym",
    "SFTGym",
    "TokenObservationWrapper",
    "apply_chat_template",
]


def apply_chat_template(
    conversation_template: Sequence[Mapping[str, str]],
    question: str,
    answer: str,
    tokenizer: PreTrainedTokenizerBase,
) -> dict[str, Tensor]:
    """One prompt, with the template's `{question}` and `{answer}` filled in."""
    prompt = ChatFormat(tokenizer, conversation_template).prompt(question, {"answer": answer})
    return _as_batch(prompt.tokens)


def _as_batch(tokens: np.ndarray) -> dict[str, Tensor]:
    ids = torch.tensor(tokens, dtype=torch.int64)[None]
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


class TokenObservationWrapper(HasAgileRLMembers):
    """Its observations are prompts for `get_action`, which hold the whole conversation so far.

    An episode is truncated after `max_turns`, or when `max_model_len` leaves no room for a further
    `max_output_tokens`. `finetune_llm_multiturn` takes a factory of these, and uses their settings.
    """

    @translated
    def __init__(
        self,
        env: object,
        tokenizer: PreTrainedTokenizerBase,
        max_turns: int,
        pad_id: int | None = None,
        apply_chat_template: bool = True,
        max_model_len: int | None = None,
        max_output_tokens: int | None = None,
    ) -> None:
        self.env, self.tokenizer, self.pad_id = env, tokenizer, pad_id
        self.max_turns = integer("max_turns", max_turns)
        self.apply_chat_template = apply_chat_template
        self.max_model_len, self.max_output_tokens = max_model_len, max_output_tokens
        self._text: TextEnv | None = None
        self._tokens: np.ndarray | None = None
        """Of the conversation, while it awaits a reply."""

    def reset(self, seed: int | None = None) -> tuple[PaddedBatch, dict[str, object]]:
        if self._text is None:
            self._format = DialogueFormat(self.tokenizer, None, self.apply_chat_template)
            self._text = TextEnv(lambda: self.env, {})
        seed = int(torch.randint(2**31, ())) if seed is None else seed
        self._prompt = self._format.begin(self._text.reset(seed).result())
        self._tokens, self._turns = self._prompt.tokens, 0
        return self._observation(self._tokens), {}

    def step(
        self, full_completion_ids: Tensor
    ) -> tuple[PaddedBatch, float, bool, bool, dict[str, object]]:
        """Takes one row of `get_action`'s tokens. After the last turn the observation is empty."""
        if self._text is None or self._tokens is None:
            raise UsageError("Call reset() before step(), and again when an episode has ended.")
        row = torch.atleast_2d(full_completion_ids)[0].cpu().numpy()
        said, self._tokens = row[len(self._tokens) :], None
        ends = np.isin(said, list(self._format.ends | self._format.model_ends))
        said = said[: np.flatnonzero(ends).min(initial=len(said)) + 1]
        before = row[: len(row) - len(ends)]
        said = said if self.pad_id is None or ends.any() else said[said != self.pad_id]
        reward, observation = self._text.step(self._format.decode(said)).result()
        self._turns += 1
        if observation is None or self._turns == self.max_turns:
            return {}, reward, observation is None, observation is not None, {}
        self._prompt = prompt = self._format.next_prompt(self._prompt, said, observation)
        tokens = _joined(before, said, prompt)
        if self.max_model_len and len(tokens) + (self.max_output_tokens or 1) > self.max_model_len:
            return {}, reward, False, True, {}
        self._tokens = tokens
        return self._observation(tokens), reward, False, False, {}

    def _observation(self, tokens: np.ndarray) -> PaddedBatch:
        limits = {
            "eos_token_id": self.tokenizer.eos_token_id,
            "max_context_length": self.max_model_len,
        }
        return {**_as_batch(tokens), **limits, "chat": self._format}

    def close(self) -> None:
        if callable(close := getattr(self.env, "close", None)):
            close()


def _joined(before: np.ndarray, said: np.ndarray, prompt: NextPrompt) -> np.ndarray:
    """A template that rewrites earlier turns starts the sequence again."""
    return prompt.tokens if prompt.restarts else np.concatenate([before, said, prompt.tokens])
