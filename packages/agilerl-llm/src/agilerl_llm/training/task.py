"""From a task and a manifest's `environment` section to a data loader."""

import functools
import logging
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from agilerl.plugin_api import UsageError, integer, number, read_text, refuse_unknown, truth
from agilerl_llm.algorithms.base import LLMAlgorithm
from agilerl_llm.data.dialogues import DialogueLoader
from agilerl_llm.data.environments import EnvLoader
from agilerl_llm.data.format_1 import format_class
from agilerl_llm.data.formats import ChatFormat
from agilerl_llm.data.loaders import DataLoader, PromptLoader, TableLoader
from agilerl_llm.data.reward_signatures import signature_of
from agilerl_llm.data.rewards import Rewards
from agilerl_llm.data.rows import Row, split_held_out
from agilerl_llm.data.suites import names_suite
from agilerl_llm.data.tables import Table
from agilerl_llm.data.tool_template import with_tool_support
from agilerl_llm.data.tools import Toolbox
from agilerl_llm.data.user_code import import_code, locate_code, named_items, names_code
from agilerl_llm.model.loading import locate
from agilerl_llm.training.splits import TableSource

_log = logging.getLogger("agilerl")
_OF_AN_ENVIRONMENT = ("chat", "template", "max_turns", "overlap", "epochs", "max_reward")
_MAY_BE_THEIRS = ("max_reward", "epochs", "overlap", "tools", "streaming", "reward_weights")
_OF_PROMPTS = ("reward", "max_reward", "reward_weights", "environment_factory", "overlap")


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
    instances: int | None = None
    factory_config: Mapping[str, object] = field(default_factory=dict)
    """What an environment's factory takes under the name of one of our options."""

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
        self,
        agent: LLMAlgorithm,
        turns: bool,
        version: int,
        default: bool | None = None,
        table: Table | None = None,
        has_tools: bool = False,
    ) -> ChatFormat:
        """`default` is for `chat`, if neither the user, the agent nor the table's layout says."""
        chat = self.config.get("chat", agent.processor.settings["chat"])
        template = self.config.get("template", agent.processor.settings["template"])
        tokenizer = with_tool_support(agent.tokenizer) if has_tools else agent.tokenizer
        if table and chat is None and template is None and not has_tools:
            if table.is_plain:
                chat = False
                _log.info(
                    "As in TRL, the text of %s is used as it is. To put it in the chat template, "
                    "give chat=True (--chat true).",
                    table.name,
                )
            elif table.template and not tokenizer.chat_template:
                chat, template = False, table.template
        format = format_class(turns, version)(
            tokenizer, template, default if chat is None else chat
        )
        format.assistant_only = self.config.get("assistant_only_loss", True)
        return format

    def _env_loader(
        self, agent: LLMAlgorithm, seed: int, version: int, held_out: int, others: Sequence[str]
    ) -> EnvLoader:
        config = self.config
        if unused := config.keys() & _READERS.keys() - {*_OF_AN_ENVIRONMENT, *others}:
            raise UsageError(f"{min(unused)} has no meaning for an environment.")
        return EnvLoader(
            self.source,
            self._format(agent, True, version),
            config.get("max_turns"),
            max_context_length=agent.max_length(),
            env_config={k: v for k, v in config.items() if k not in _READERS}
            | {**self.factory_config},
            held_out=held_out,
            seed=seed,
            overlap=config.get("overlap", version > 1),
            instances=self.instances,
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
        make, toolbox, uses = self._loader_maker(agent, kind, split, version)
        source = TableSource(kind, self.source, config, version, *uses)
        turns, chat = kind is DialogueLoader, kind is PromptLoader or None
        format = self._format(
            agent, turns, version, chat, source.train, bool(toolbox and toolbox.schemas)
        )
        train, test = source.split(format, trains=split, of_a_run=self.of_a_run)
        loader = make(train if split else test, test, format, agent.max_length(), seed)
        if source.stream and split:
            loader.go_on_with(source.stream, source.further_rows(train, test))
        return loader

    def _loader_maker(
        self, agent: LLMAlgorithm, kind: type[TableLoader], trains: bool, version: int
    ) -> tuple[Callable[..., TableLoader], Toolbox | None, tuple[bool, bool]]:
        """With the user's code. Also any tools, and `every_column` and `prompt_first`."""
        config, files = self.config, dict[Path, str]()
        unused = {*_OF_PROMPTS} if kind is not PromptLoader else {"assistant_only_loss"}
        unused |= {"tools", "assistant_only_loss", "streaming"} if kind is DialogueLoader else set()
        if "reward" in unused & config.keys():
            raise UsageError(f"{agent.algo} learns from its data alone, and takes no reward.")
        if unused := unused & config.keys():
            raise UsageError(f"{min(unused)} has no meaning for {agent.algo}.")
        overlap, toolbox = config.get("overlap", version > 1), None
        if config.get("tools") or "environment_factory" in config:
            toolbox = Toolbox(
                config.get("tools"), config.get("environment_factory"), overlap, files
            )
        if "max_turns" in config and trains and not (toolbox and kind is PromptLoader):
            raise UsageError("max_turns has no meaning for a dataset, unless tools are called.")
        if kind is not PromptLoader:
            listing = functools.partial(kind, tool_schemas=toolbox.schemas) if toolbox else kind
            return listing, toolbox, (False, False)
        rewards = Rewards(
            config.get("reward"),
            config.get("reward_weights"),
            own=toolbox.rewards if toolbox else (),
            overlap=overlap,
            device=agent.device,
            files=files,
        )
        make = functools.partial(
            PromptLoader, rewards=rewards, toolbox=toolbox, max_turns=config.get("max_turns")
        )
        is_trl = rewards.take_lists or bool(toolbox and toolbox.has_environment)
        return make, toolbox, (is_trl or rewards.read_columns, is_trl)


def load_task(task: object, environment: Mapping[str, Any]) -> Task:
    """Of an environment's `config`, what we do not read goes to its factory."""
    for key in ("num_envs", "wrappers", "vectorization"):
        if environment.get(key) not in (None, [], "auto"):
            raise UsageError(f"environment.{key} has no meaning for a language model.")
    key = "entrypoint" if environment.get("entrypoint") else "name"
    source = environment["entrypoint"] if key == "entrypoint" else locate(task)
    if isinstance(source, str) and names_suite(source):
        is_env = True
    elif isinstance(source, str):
        is_env = key == "entrypoint" or (names_code(source) and not Path(source).exists())
        source = locate_code(source, "environment") if is_env else source
    else:
        is_env = not isinstance(source, DataLoader) and (
            callable(source) or hasattr(source, "step")
        )
    given = {k: v for k, v in (environment.get("config") or {}).items() if v is not None}
    theirs = _of_the_factory(source, given) if is_env else {}
    given = {key: value for key, value in given.items() if key not in theirs}
    config = {_plain(k) if _plain(k) in _READERS or not is_env else k: v for k, v in given.items()}
    if not is_env:
        refuse_unknown("option of the data", config, _READERS)
    config = {k: _READERS[k](v) if k in _READERS else v for k, v in config.items()}
    instances = environment.get("instances")
    return Task(source, config, "name" in environment, is_env, key, instances, theirs)


def _of_the_factory(factory: object, config: Mapping[str, object]) -> dict[str, object]:
    """Entries with the name of one of our options, if the factory has such a parameter."""
    if not (shared := config.keys() & _MAY_BE_THEIRS) or (
        isinstance(factory, str) and names_suite(factory)
    ):
        return {}
    factory = import_code(factory, "environment") if isinstance(factory, str) else factory
    signature = signature_of(factory) if callable(factory) else None
    return {key: config[key] for key in shared if signature and key in signature.parameters}


def _plain(key: object) -> str:
    return "_".join(str(key).lower().replace("-", " ").split())


def _located(what: str, given: object) -> object:
    """Code, or for a reward also a model; one or several."""

    def located(item: object) -> object:
        if not isinstance(item, str | os.PathLike):
            return item
        name = os.fspath(item)
        is_model = what == "reward" and not names_code(name) and not name.endswith(".py")
        return locate(name) if is_model else locate_code(name, what)

    items = list(map(located, named_items(given)))
    return items[0] if len(items) == 1 and not isinstance(given, list | tuple) else items


def _epochs(given: object) -> float:
    if (epochs := number("epochs", given, 0, 10**6)) == 0:
        raise UsageError("epochs must be above 0.")
    return epochs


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
    "reward": functools.partial(_located, "reward"),
    "reward_weights": lambda value: [number("A reward's weight", w) for w in named_items(value)],
    "tools": functools.partial(_located, "tool"),
    "environment_factory": functools.partial(_located, "factory"),
    "epochs": _epochs,
    **{
        name: functools.partial(truth, name)
        for name in ("overlap", "streaming", "assistant_only_loss")
    },
    "test": locate,
    "max_reward": lambda value: number("max_reward", value),
    "held_out": lambda value: number("held_out", value),
    "columns": _columns,
    "subset": str,
    "max_turns": lambda value: integer("max_turns", value),
    "template": _template,
    "chat": lambda value: truth("chat", value),
}
