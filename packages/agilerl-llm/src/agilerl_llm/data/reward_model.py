"""A model that scores sequences, as a reward function in TRL's manner."""

from collections.abc import Sequence

import torch
import transformers
from transformers import PreTrainedModel

from agilerl.plugin_api import UsageError
from agilerl_llm.data.messages import Messages, text_of

_AT_ONCE = 16


class RewardModel:
    """`model` is one, its name or its folder. Its tokenizer has the same name."""

    def __init__(self, model: PreTrainedModel | str, device: torch.device) -> None:
        name = model if isinstance(model, str) else model.name_or_path
        self.__name__ = name.rstrip("/\\").replace("\\", "/").rpartition("/")[2]
        try:
            if isinstance(model, str):
                model, found = transformers.AutoModelForSequenceClassification.from_pretrained(
                    name, trust_remote_code=False, output_loading_info=True
                )
                if found["missing_keys"]:
                    raise ValueError(f"it has no weights for {min(found['missing_keys'])}")
                model = model.to(device)
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(
                name, trust_remote_code=False
            )
        except Exception as error:  # each format fails in a way of its own
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            raise UsageError(
                f"Name the reward as FILE.py:FUNCTION or MODULE:FUNCTION, or name a reward model "
                f"with its tokenizer. {name!r} is neither: {cause}."
            ) from error
        if (labels := model.config.num_labels) != 1:
            raise UsageError(
                f"A reward model has one output, but {self.__name__} has {labels}. Write a reward "
                "function that picks one."
            )
        self._model, config = model.eval(), model.config.get_text_config()
        self._tokenizer.truncation_side = "left"  # so that the completion stays
        longest = getattr(config, "max_position_embeddings", None) or 2**30
        self._longest = min(longest, self._tokenizer.model_max_length)
        pads = (
            config.pad_token_id is not None and config.pad_token_id == self._tokenizer.pad_token_id
        )
        self._at_once = _AT_ONCE if pads else 1

    @torch.no_grad()
    def __call__(
        self, prompts: Sequence[str | Messages], completions: Sequence[str | Messages]
    ) -> list[float]:
        texts, scores = list(map(self._text, prompts, completions)), []
        for start in range(0, len(texts), self._at_once):
            inputs = self._tokenizer(
                texts[start : start + self._at_once],
                return_tensors="pt",
                padding=self._at_once > 1,
                padding_side="right",
                truncation=True,
                max_length=self._longest,
                add_special_tokens=self._tokenizer.cls_token is not None,  # an encoder reads that
            )
            scores += self._model(**inputs.to(self._model.device)).logits[:, 0].float().tolist()
        return scores

    def _text(self, prompt: str | Messages, completion: str | Messages) -> str:
        if isinstance(prompt, str) or isinstance(completion, str):
            return f"{prompt}{completion}"
        if self._tokenizer.chat_template:
            return self._tokenizer.apply_chat_template([*prompt, *completion], tokenize=False)
        return "\n".join(map(text_of, [*prompt, *completion]))
