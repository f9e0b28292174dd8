"""From a task and a manifest's `environment` section to a gym."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from agilerl.plugin_api import UsageError, integer, number, read_text, refuse_unknown, truth
from agilerl_llm.algorithms.base import LLMAlgorithm
from agilerl_llm.data.chat import Chat
from agilerl_llm.data.code import locate_code, names_code
from agilerl_llm.data.dealing import Gym
from agilerl_llm.data.dialogues import DialogueGym
from agilerl_llm.data.format_1 import chat_class
from agilerl_llm.data.games import MultiTurnGym
from agilerl_llm.data.gyms import ReasoningGym
from agilerl_llm.data.held_out import halves, hold_out, kept_apart
from agilerl_llm.data.rewards import load_reward
from agilerl_llm.data.rows import Row
from agilerl_llm.model.loading import locate

_MOST_HELD_OUT = 264
"""Enough by default to rank the members, to confirm a target and to score the champion."""


@dataclass
class Task:
    source: Any
    config: dict[str, Any]
    """Names of files are absolute here, so that a resumed run finds them from anywhere."""
    of_a_run: bool
    is_game: bool
    key: str
    """Under which the manifest names the source."""

    def gym(self, agent: LLMAlgorithm, seed: int, dataset: Any, games: int, began: int) -> Gym:
        """To train in. If the task is a game, that many of its seeds are held out. `began` is the
        format that the run was first stored in.
        """
        version = min(began, Chat.version)
        offline = self.is_game and DialogueGym in agent._gyms
        if dataset is not None and not offline:
            raise UsageError(f"dataset has no meaning for {agent.algo} on this task.")
        if not self.is_game:
            return self._table_gym(agent, seed, version, split=True)
        if not offline and MultiTurnGym not in agent._gyms:
            raise UsageError(f"{agent.algo} learns from data, not in an environment.")
        env = self._game_gym(agent, seed, version, games, ("columns", "subset") * offline)
        if not offline:
            return env
        if dataset is None:
            raise UsageError(f"{agent.algo} needs logged dialogues: dataset=... or --dataset FILE.")
        columns, subset = self.config.get("columns"), self.config.get("subset")
        table = DialogueGym._read(dataset, columns, "the data", subset, version)[0]
        return DialogueGym(table, None, env._chat, 1, agent._context(), env=env, seed=seed)

    def exam(self, agent: LLMAlgorithm, seed: int) -> Gym:
        """Only to score in. A source that has no held-out rows of its own is all held out."""
        version = agent._format.get("version", 1)
        if self.is_game:
            return self._game_gym(agent, seed, version, 1, ("columns", "subset"))
        return self._table_gym(agent, seed, version, split=False)

    def exam_rows(self, gym: Gym, count: int, seed: int) -> Sequence[Row]:
        if isinstance(referee := gym._referee, MultiTurnGym):
            return referee._fresh_rows(count, seed)
        rows = halves(gym._test)[1] if self.of_a_run else gym._test
        chosen = np.random.default_rng(seed).choice(len(rows), min(count, len(rows)), replace=False)
        return [rows[i] for i in sorted(chosen)]

    def _chat(
        self, agent: LLMAlgorithm, turns: bool, version: int, default: bool | None = None
    ) -> Chat:
        chat = self.config.get("chat", agent._format["chat"])
        template = self.config.get("template", agent._format["template"])
        kind = chat_class(turns, version)
        return kind(agent.tokenizer, template, default if chat is None else chat)

    def _game_gym(
        self, agent: LLMAlgorithm, seed: int, version: int, held_out: int, others: Sequence[str]
    ) -> MultiTurnGym:
        config = self.config
        if unused := config.keys() & _READERS.keys() - {"chat", "template", "max_turns", *others}:
            raise UsageError(f"{min(unused)} has no meaning for an environment.")
        return MultiTurnGym(
            self.source,
            self._chat(agent, True, version),
            config.get("max_turns"),
            max_context_length=agent._context(),
            env_config={key: value for key, value in config.items() if key not in _READERS},
            held_out=held_out,
            seed=seed,
        )

    def _table_gym(self, agent: LLMAlgorithm, seed: int, version: int, split: bool) -> Gym:
        if isinstance(self.source, Gym):
            if self.config:
                raise UsageError(f"A gym has its own data, so it takes no {min(self.config)}.")
            return self.source
        kind: Any = agent._gyms[0]
        config = self.config
        options: dict[str, Any] = {"max_context_length": agent._context(), "seed": seed}
        if "max_turns" in config and split:
            raise UsageError("max_turns has no meaning for a dataset.")
        if kind is ReasoningGym:
            options["reward_fn"] = load_reward(config.get("reward"))
        elif "reward" in config:
            raise UsageError(f"{agent.algo} learns from its data alone, and takes no reward.")
        chat = self._chat(agent, kind is DialogueGym, version, kind is ReasoningGym or None)

        columns = config.get("columns")
        train, test = kind._read(self.source, columns, "the data", config.get("subset"), version)
        if "test" in config:
            whole, own = kind._read(config["test"], columns, "the held-out data", None, version)
            test = own or whole
        if split and test is not None and "held_out" in config:
            raise UsageError(f"held_out does not apply, since {test.name} is held out.")
        if test is None and (split or "held_out" in config):
            config["held_out"] = _count(config.get("held_out"), len(train))
            train, test = hold_out(train, kind._prompt, config["held_out"], chat)
        elif test and version > 1 and (split or self.of_a_run):
            train, test = kept_apart(train, test, kind._prompt)
        test = test or train
        return kind(train if split else test, test, chat, **options)


def load_task(task: Any, environment: Mapping[str, Any]) -> Task:
    """Of a game's `config`, what we do not read goes to its factory."""
    for key in ("num_envs", "wrappers", "vectorization"):
        if environment.get(key) not in (None, [], "auto"):
            raise UsageError(f"environment.{key} has no meaning for a language model.")
    key = "entrypoint" if environment.get("entrypoint") else "name"
    source = environment["entrypoint"] if key == "entrypoint" else locate(task)
    if isinstance(source, str):
        is_game = key == "entrypoint" or (names_code(source) and not Path(source).exists())
        source = locate_code(source, "environment") if is_game else source
    else:
        is_game = not isinstance(source, Gym) and (callable(source) or hasattr(source, "step"))
    given = {k: v for k, v in (environment.get("config") or {}).items() if v is not None}
    config = {_plain(k) if _plain(k) in _READERS or not is_game else k: v for k, v in given.items()}
    if not is_game:
        refuse_unknown("option of the data", config, _READERS)
    config = {k: _READERS[k](v) if k in _READERS else v for k, v in config.items()}
    return Task(source, config, "name" in environment, is_game, key)


def _plain(key: object) -> str:
    return "_".join(str(key).lower().replace("-", " ").split())


def _reward(reward: Any) -> Any:
    return locate_code(reward, "reward") if isinstance(reward, str) else reward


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
        text = re.sub(r"\r\n?", "\n", read_text(path))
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
    "max_turns": lambda value: integer("max_turns", value),
    "template": _template,
    "chat": lambda value: truth("chat", value),
}


def _count(held_out: float | None, rows: int) -> int:
    if held_out is None:
        return max(2, min(rows // 5, _MOST_HELD_OUT))
    if 0 < held_out < 1:
        return max(2, round(held_out * rows))
    return integer("held_out", held_out, low=2)
