"""From a task and a manifest's `environment` section to a data loader."""

import functools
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
from agilerl_llm.data.environments import EnvLoader
from agilerl_llm.data.format_1 import format_class
from agilerl_llm.data.formats import ChatFormat
from agilerl_llm.data.loaders import DataLoader, DialogueLoader, PromptLoader, TableLoader
from agilerl_llm.data.rewards import load_reward_fn
from agilerl_llm.data.rows import Row, hold_out, remove_overlap, split_held_out
from agilerl_llm.data.user_code import locate_code, names_code
from agilerl_llm.model.loading import locate

_MOST_HELD_OUT = 264
"""Enough by default to rank the members, to confirm a target and to score the champion."""


@dataclass
class Task:
    source: object
    """Data, an environment's factory, or the name of either."""
    config: dict[str, Any]
    """Names of files are absolute here, so that a resumed run finds them from anywhere."""
    of_a_run: bool
    is_env: bool
    key: str
    """Under which the manifest names the source."""

    def training_data(
        self, agent: LLMAlgorithm, seed: int, dataset: object, held_out_seeds: int, run_format: int
    ) -> DataLoader:
        """`held_out_seeds` applies to an environment. `run_format` is the format that the run was
        first stored in.
        """
        version = min(run_format, ChatFormat.version)
        offline = self.is_env and DialogueLoader in agent.loaders
        if dataset is not None and not offline:
            raise UsageError(f"dataset has no meaning for {agent.algo} on this task.")
        if not self.is_env:
            return self._table_loader(agent, seed, version, split=True)
        if not offline and EnvLoader not in agent.loaders:
            raise UsageError(f"{agent.algo} learns from data, not in an environment.")
        env = self._env_loader(
            agent, seed, version, held_out_seeds, ("columns", "subset") * offline
        )
        if not offline:
            return env
        if dataset is None:
            raise UsageError(f"{agent.algo} needs logged dialogues: dataset=... or --dataset FILE.")
        columns, subset = self.config.get("columns"), self.config.get("subset")
        table = DialogueLoader.read(dataset, columns, "the data", subset, version)[0]
        return DialogueLoader(table, None, env.format, agent.max_length(), seed, env=env)

    def evaluation_data(self, agent: LLMAlgorithm, seed: int) -> DataLoader:
        """A source that has no held-out rows of its own is all held out."""
        version = agent.processor.version
        if self.is_env:
            return self._env_loader(agent, seed, version, 1, ("columns", "subset"))
        return self._table_loader(agent, seed, version, split=False)

    def evaluation_rows(self, data: DataLoader, count: int, seed: int) -> Sequence[Row]:
        if isinstance(env := data.scoring_env, EnvLoader):
            return env.fresh_rows(count, seed)
        rows = split_held_out(data.test_rows)[1] if self.of_a_run else data.test_rows
        chosen = np.random.default_rng(seed).choice(len(rows), min(count, len(rows)), replace=False)
        return [rows[i] for i in sorted(chosen)]

    def _format(
        self, agent: LLMAlgorithm, turns: bool, version: int, default: bool | None = None
    ) -> ChatFormat:
        chat = self.config.get("chat", agent.processor.settings["chat"])
        template = self.config.get("template", agent.processor.settings["template"])
        kind = format_class(turns, version)
        return kind(agent.tokenizer, template, default if chat is None else chat)

    def _env_loader(
        self, agent: LLMAlgorithm, seed: int, version: int, held_out: int, others: Sequence[str]
    ) -> EnvLoader:
        config = self.config
        if unused := config.keys() & _READERS.keys() - {"chat", "template", "max_turns", *others}:
            raise UsageError(f"{min(unused)} has no meaning for an environment.")
        return EnvLoader(
            self.source,
            self._format(agent, True, version),
            config.get("max_turns"),
            max_context_length=agent.max_length(),
            env_config={key: value for key, value in config.items() if key not in _READERS},
            held_out=held_out,
            seed=seed,
        )

    def _table_loader(
        self, agent: LLMAlgorithm, seed: int, version: int, split: bool
    ) -> DataLoader:
        if isinstance(self.source, DataLoader):
            if self.config:
                raise UsageError(f"A gym has its own data, so it takes no {min(self.config)}.")
            return self.source
        kind, config = agent.loaders[0], self.config
        assert issubclass(kind, TableLoader)
        make: Callable[..., TableLoader] = kind
        if "max_turns" in config and split:
            raise UsageError("max_turns has no meaning for a dataset.")
        if kind is PromptLoader:
            make = functools.partial(PromptLoader, reward_fn=load_reward_fn(config.get("reward")))
        elif "reward" in config:
            raise UsageError(f"{agent.algo} learns from its data alone, and takes no reward.")
        format = self._format(agent, kind is DialogueLoader, version, kind is PromptLoader or None)

        columns = config.get("columns")
        train, test = kind.read(self.source, columns, "the data", config.get("subset"), version)
        if "test" in config:
            whole, test_split = kind.read(
                config["test"], columns, "the held-out data", None, version
            )
            test = test_split or whole
        if split and test is not None and "held_out" in config:
            raise UsageError(f"held_out does not apply, since {test.name} is held out.")
        if test is None and (split or "held_out" in config):
            config["held_out"] = _count(config.get("held_out"), len(train))
            train, test = hold_out(train, kind.prompt_column, config["held_out"], format)
        elif test and version > 1 and (split or self.of_a_run):
            train, test = remove_overlap(train, test, kind.prompt_column)
        test = test or train
        return make(train if split else test, test, format, agent.max_length(), seed)


def load_task(task: object, environment: Mapping[str, Any]) -> Task:
    """Of an environment's `config`, what we do not read goes to its factory."""
    for key in ("num_envs", "wrappers", "vectorization"):
        if environment.get(key) not in (None, [], "auto"):
            raise UsageError(f"environment.{key} has no meaning for a language model.")
    key = "entrypoint" if environment.get("entrypoint") else "name"
    source = environment["entrypoint"] if key == "entrypoint" else locate(task)
    if isinstance(source, str):
        is_env = key == "entrypoint" or (names_code(source) and not Path(source).exists())
        source = locate_code(source, "environment") if is_env else source
    else:
        is_env = not isinstance(source, DataLoader) and (
            callable(source) or hasattr(source, "step")
        )
    given = {k: v for k, v in (environment.get("config") or {}).items() if v is not None}
    config = {_plain(k) if _plain(k) in _READERS or not is_env else k: v for k, v in given.items()}
    if not is_env:
        refuse_unknown("option of the data", config, _READERS)
    config = {k: _READERS[k](v) if k in _READERS else v for k, v in config.items()}
    return Task(source, config, "name" in environment, is_env, key)


def _plain(key: object) -> str:
    return "_".join(str(key).lower().replace("-", " ").split())


def _reward(reward: object) -> object:
    return locate_code(reward, "reward") if isinstance(reward, str) else reward


def _columns(given: object) -> dict[str, str]:
    if isinstance(given, Mapping):
        return {_plain(column): str(name) for column, name in given.items()}
    pairs = [entry.partition("=") for entry in str(given).split(",")]
    if not all(column.strip() and name.strip() for column, _, name in pairs):
        raise UsageError(f"columns takes OURS=THEIRS,..., as in question=problem, not {given!r}.")
    return {_plain(column): name.strip() for column, _, name in pairs}


def _template(given: object) -> object:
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


_READERS: dict[str, Callable[[object], object]] = {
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
