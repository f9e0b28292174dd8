"""The gyms."""

from agilerl_llm._data._dialogues import DialogueGym
from agilerl_llm._data._games import MultiTurnGym
from agilerl_llm._data._gyms import PreferenceGym, ReasoningGym, SFTGym

__all__ = ["DialogueGym", "MultiTurnGym", "PreferenceGym", "ReasoningGym", "SFTGym"]
