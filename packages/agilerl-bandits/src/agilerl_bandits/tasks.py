"""What a bandit trains on: a table with held-out rows, or an environment."""

import logging
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from agilerl.plugin_api import Array, UsageError, gymnasium_task, integer, refuse_unknown
from agilerl.protocols import Purpose
from agilerl_bandits.algorithms import NeuralBandit
from agilerl_bandits.envs import EnvRunner, TableRunner
from agilerl_bandits.tables.encoding import Contexts, TableEncoding
from agilerl_bandits.tables.parsing import ParsedTable
from agilerl_bandits.tables.raw import read_raw_table
from agilerl_bandits.tables.splitting import Split, split

_log = logging.getLogger("agilerl")
_OPTIONS = ("label", "ignore", "categorical", "numeric", "decimal", "dates", "held_out")
_RUN_OPTIONS = ("split_seed", "fingerprint")


def load_task(task: object, environment: Mapping[str, Any]) -> "EnvTask | TableTask":
    for key in ("num_envs", "vectorization"):
        if environment.get(key) not in (None, "auto"):
            raise UsageError(f"A bandit pulls in one environment. Leave environment.{key} out.")
    config = environment.get("config") or {}
    options = {"_".join(str(k).lower().replace("-", " ").split()): v for k, v in config.items()}
    if not environment.get("entrypoint") and _is_table(task, options):
        if environment.get("wrappers"):
            raise UsageError("A table takes no environment.wrappers.")
        return TableTask(task, {k: v for k, v in options.items() if v is not None})
    if "label" in options and not environment.get("entrypoint"):
        raise UsageError(f"A label is for a table, but the task is a {type(task).__name__}.")
    if isinstance(task, str) or environment.get("entrypoint") or callable(task):
        made = gymnasium_task(task, environment)
        return EnvTask(made.build(), owned=True)
    if config or environment.get("wrappers"):
        raise UsageError("An environment that is already made takes no config or wrappers.")
    return EnvTask(task)


def _is_table(task: object, options: Mapping[str, object]) -> bool:
    if isinstance(task, str):
        suffix = Path(task).suffix[1:]
        return "label" in options or suffix.isalpha() or os.path.isfile(task)  # noqa: PTH113
    return isinstance(task, os.PathLike | pd.DataFrame)


def as_task(task: object) -> "EnvTask | TableTask":
    return task if isinstance(task, EnvTask | TableTask) else EnvTask(task)


class EnvTask:
    encoding, fingerprint = None, ""

    def __init__(self, env: object, *, owned: bool = False, swap_channels: bool = False) -> None:
        self.runner = EnvRunner(env, swap_channels)
        self._close = getattr(env, "close", None) if owned else None

    def open(self, seed: int, manifest: Mapping[str, Any]) -> dict[str, dict[str, object]]:
        if manifest["format"] > 1:
            self.runner.refuse_running_statistics()
        return {}

    def assess(
        self, agent: NeuralBandit, episodes: int, seed: int, limit: int | None
    ) -> list[float]:
        agent.spec.check_fits(self.runner.spec)
        seeds = np.random.default_rng([seed, *b"assess"]).integers(2**31, size=episodes).tolist()
        return self.runner.score(agent.greedy_arm, seeds, limit)

    def close(self) -> None:
        if self._close:
            self._close()


class TableTask:
    """Half of the held-out rows rank the members, and the other half score the champion."""

    measure = "the mean reward on held-out rows"
    episodes = 10**9
    """By default an agent is scored on every row."""

    def __init__(
        self, source: str | os.PathLike[str] | pd.DataFrame, options: dict[str, object]
    ) -> None:
        refuse_unknown("option of a table", options, _OPTIONS + _RUN_OPTIONS)
        is_frame = isinstance(source, pd.DataFrame)
        self._source = source if is_frame else str(Path(source).expanduser().absolute())
        self._options = options

    def open(self, seed: int, manifest: Mapping[str, Any]) -> dict[str, dict[str, object]]:
        """Read and split it, and return the manifest's entries that repeat this."""
        options = self._options
        options.setdefault("split_seed", seed)
        train, select, score = self._read(manifest["format"])
        options["fingerprint"] = self.fingerprint
        self._held_out: dict[Purpose, Array] = {"select": select, "confirm": select, "score": score}
        self.runner = TableRunner(self._contexts, self._arms, train, len(self.encoding.label.arms))
        _log.info("%s", self.encoding.describe())
        _log.info(
            "%s rows train, %s rank the members and %s score the champion.",
            *(f"{len(rows):,}" for rows in (train, select, score)),
        )
        training = manifest["training"]
        counts = {
            "eval_episodes": min(training.get("eval_episodes", len(select)), len(select)),
            "score_episodes": min(training["score_episodes"], len(score)),
        }
        located = {"name": self._source} if isinstance(self._source, str) else {}
        return {"training": counts, "environment": {"config": options, **located}}

    def _read(self, format: int) -> Split:
        options = self._options
        raw = read_raw_table(self._source, [options.get("label")], every_row=format == 1)
        table = ParsedTable.of(raw, options, format=format)
        seed = integer("split_seed", options["split_seed"], low=0)
        parts = split(table, options.get("held_out"), seed)
        self.encoding = TableEncoding.fit(table, parts.train)
        self._contexts, self._arms = self.encoding.encode(table.columns), table.arms
        checksum = _fingerprint(self._contexts, self._arms)
        if format > 1:  # ids that are left out decide the split too
            checksum = zlib.crc32(parts.train.astype(np.int64).data, checksum)
        self.fingerprint = f"crc32 {checksum}"
        return parts

    def score(self, agent: NeuralBandit, purpose: Purpose, episodes: int) -> list[float]:
        rows = self._held_out[purpose][:episodes]
        return _rewards(agent, self._contexts, rows, self._arms)

    def assess(
        self, agent: NeuralBandit, episodes: int, seed: int, limit: int | None
    ) -> list[float]:
        """On all rows, but for a run's own table, on those that scored its champion."""
        if limit is not None:
            raise UsageError("max_steps has no meaning for a table.")
        if (encoding := agent.table_encoding) is None:
            raise UsageError("This agent was not trained on a table, so it cannot read one.")
        read = self._held_out_rows if "fingerprint" in self._options else self._all_rows
        contexts, rows, arms = read(encoding)
        if len(rows) > episodes:
            rows = np.random.default_rng(seed).choice(rows, episodes, replace=False)
        return _rewards(agent, contexts, rows, arms)

    def _held_out_rows(self, encoding: TableEncoding) -> tuple[Contexts, Array, Array]:
        rows = self._read(encoding.format).score
        if self.fingerprint != self._options["fingerprint"]:
            raise UsageError(
                "The table has changed since the run, so its held-out rows are unknown. To score "
                "all of a table's rows, give it with --task."
            )
        return self._contexts, rows, self._arms

    def _all_rows(self, encoding: TableEncoding) -> tuple[Contexts, Array, Array]:
        options = {"label": encoding.label.name} | self._options
        if unused := options.keys() & {"ignore", "categorical", "numeric", "held_out"}:
            raise UsageError(
                f"{min(unused)} is for training. An agent reads rows as it learned to."
            )
        raw = read_raw_table(self._source, [options["label"], *(f.name for f in encoding.features)])
        table = ParsedTable.of(raw, options, encoding, encoding.format)
        arms = encoding.label.arms_of(table.label)[table.arms]
        return encoding.encode(table.columns), np.arange(len(arms)), arms

    def close(self) -> None:
        """Nothing is held open."""


def _fingerprint(contexts: Contexts, arms: Array) -> int:
    """Rounded, since machines differ in the last digit."""
    checksum = zlib.crc32(arms.astype(np.int64).data)
    for part in contexts.batches(np.arange(len(arms))):
        checksum = zlib.crc32((part.round(2) + 0).data, checksum)
    return checksum


def _rewards(agent: NeuralBandit, contexts: Contexts, rows: Array, arms: Array) -> list[float]:
    predicted = [agent.infer(part)[:, : agent.spec.arms] for part in contexts.batches(rows)]
    chosen = agent.choose(np.concatenate(predicted), np.array(True))
    return (chosen == arms[rows]).astype(float).tolist()
