"""From a data source and a manifest's `environment` section to a gym."""

import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from agilerl.plugin_api import UsageError, integer, number, refuse_unknown, truth
from agilerl_llm._algorithms._base import LLMAlgorithm
from agilerl_llm._data._gyms import Gym, ReasoningGym
from agilerl_llm._data._rewards import load_reward, locate_reward
from agilerl_llm._data._rows import hold_out
from agilerl_llm._model._loading import locate

_log = logging.getLogger("agilerl")
_MOST_HELD_OUT = 264
"""Enough by default to rank the members, to confirm a target and to score the champion."""


@dataclass
class Task:
    source: Any
    config: dict[str, Any]
    """Names of files are absolute here, so that a resumed run finds them from anywhere."""
    of_a_run: bool

    def gym(self, agent: LLMAlgorithm, seed: int, split: bool = True) -> Gym:
        """Without `split`, a source that has no held-out rows of its own is all held out."""
        if isinstance(self.source, Gym):
            if self.config:
                raise UsageError(f"A gym has its own data, so it takes no {min(self.config)}.")
            agent._check_gym(self.source)
            return self.source
        kind, config, tokenizer = agent._gym, self.config, agent.tokenizer
        options: dict[str, Any] = {"max_context_length": agent._context(), "seed": seed}
        if kind is ReasoningGym:
            options["reward_fn"] = load_reward(config.get("reward"))
        elif "reward" in config:
            raise UsageError(f"{agent.algo} learns from its data alone, and takes no reward.")
        options["chat"] = config.get("chat", agent._format["chat"])
        if options["chat"] is None:
            options["chat"] = kind is ReasoningGym or bool(tokenizer.chat_template)
            if not options["chat"]:
                _log.warning("The model has no chat template, so text is used as it is.")
        options["conversation_template"] = config.get("template", agent._format["template"])

        columns = config.get("columns")
        train, test = kind._read(self.source, columns, "the data", config.get("subset"))
        if "test" in config:
            whole, own = kind._read(config["test"], columns, "the held-out data")
            test = own or whole
        if split and test is not None and "held_out" in config:
            raise UsageError(f"held_out does not apply, since {test.name} is held out.")
        if test is None and (split or "held_out" in config):
            config["held_out"] = _count(config.get("held_out"), len(train))
            train, test = hold_out(train, kind._prompt, config["held_out"])
        test = test or train
        return kind(train if split else test, test, tokenizer, **options)


def load_task(task: Any, environment: Mapping[str, Any]) -> Task:
    for key in ("num_envs", "dataset", "entrypoint", "wrappers", "vectorization"):
        if environment.get(key) not in (None, [], "auto"):
            raise UsageError(f"environment.{key} has no meaning for a language model.")
    given = environment.get("config") or {}
    config = {_plain(key): value for key, value in given.items() if value is not None}
    refuse_unknown("option of the data", config, _READERS)
    config = {key: _READERS[key](value) for key, value in config.items()}
    return Task(locate(task), config, "name" in environment)


def _plain(key: object) -> str:
    return "_".join(str(key).lower().replace("-", " ").split())


def _reward(reward: Any) -> Any:
    return locate_reward(reward) if isinstance(reward, str) else reward


def _columns(given: Any) -> dict[str, str]:
    if isinstance(given, Mapping):
        return {_plain(ours): str(theirs) for ours, theirs in given.items()}
    pairs = [entry.partition("=") for entry in str(given).split(",")]
    if not all(ours.strip() and theirs.strip() for ours, _, theirs in pairs):
        raise UsageError(f"columns takes OURS=THEIRS,..., as in question=problem, not {given!r}.")
    return {_plain(ours): theirs.strip() for ours, _, theirs in pairs}


def _template(given: Any) -> Any:
    """Messages, the text of a user's message, or a file of either. The run stores its content."""
    if not isinstance(given, str | os.PathLike) or "{question}" in os.fspath(given):
        return given
    path = Path(given).expanduser()
    try:
        text = path.read_text(encoding="utf-8-sig")
        return (
            yaml.safe_load(text)
            if path.suffix.lower() in (".json", ".yaml", ".yml")
            else text.strip()
        )
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise UsageError(
            f"The template has no {{question}} in it, and is not a file that can be read: {error}"
        ) from None


_READERS: dict[str, Callable[[Any], Any]] = {
    "reward": _reward,
    "test": locate,
    "held_out": lambda value: number("held_out", value),
    "columns": _columns,
    "subset": str,
    "template": _template,
    "chat": lambda value: truth("chat", value),
}


def _count(held_out: float | None, rows: int) -> int:
    if held_out is None:
        return max(2, min(rows // 5, _MOST_HELD_OUT))
    if 0 < held_out < 1:
        return max(2, round(held_out * rows))
    return integer("held_out", held_out, low=2)
