"""The gyms."""

from agilerl_llm.data.dialogues import DialogueGym
from agilerl_llm.data.games import MultiTurnGym
from agilerl_llm.data.gyms import PreferenceGym, ReasoningGym, SFTGym

__all__ = ["DialogueGym", "MultiTurnGym", "PreferenceGym", "ReasoningGym", "SFTGym"]
