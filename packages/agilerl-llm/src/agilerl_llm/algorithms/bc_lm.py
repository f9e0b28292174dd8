"""Behaviour cloning of logged dialogues."""

from collections.abc import Mapping
from typing import Any

from agilerl_llm.algorithms.sft import SFT
from agilerl_llm.algorithms.tensors import dialogues_of
from agilerl_llm.data.dialogues import DialogueGym
from agilerl_llm.model.scoring import Sample

__all__ = ["BC_LM"]


class BC_LM(SFT):
    """Learns all of the assistant's turns, whatever they earned."""

    algo = "BC_LM"
    schedule = (16_384, 256)
    _gyms = (DialogueGym,)

    def _samples(self, batch: Mapping[str, Any]) -> list[Sample]:
        return dialogues_of(batch, self._context(), self._ranks).samples
