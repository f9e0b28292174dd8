"""What a bandit trains on: a table with held-out rows, or an environment."""

import logging
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from agilerl.plugin_api import UsageError, gymnasium_task, integer, refuse_unknown
from agilerl.protocols import Purpose
from agilerl_bandits.envs import Rows
from agilerl_bandits.form import Array
from agilerl_bandits.stream import Stream
from agilerl_bandits.tables.cells import read_cells
from agilerl_bandits.tables.contexts import Contexts
from agilerl_bandits.tables.encoding import TableEncoding
from agilerl_bandits.tables.reading import Reading
from agilerl_bandits.tables.splitting import Split, split

_log = logging.getLogger("agilerl")
_OPTIONS = ("label", "ignore", "categorical", "numeric", "decimal", "dates", "held_out")
_OF_A_RUN = ("split_seed", "fingerprint")


def load_task(task: Any, environment: Mapping[str, Any]) -> "Simulation | Table":
    for key in ("num_envs", "vectorization"):
        if environment.get(key) not in (None, "auto"):
            raise UsageError(f"A bandit pulls in one environment. Leave environment.{key} out.")
    config = environment.get("config") or {}
    options = {"_".join(str(k).lower().replace("-", " ").split()): v for k, v in config.items()}
    if not environment.get("entrypoint") and _is_table(task, options):
        if environment.get("wrappers"):
            raise UsageError("A table takes no environment.wrappers.")
        return Table(task, {k: v for k, v in options.items() if v is not None})
    if "label" in options and not environment.get("entrypoint"):
        raise UsageError(f"A label is for a table, but the task is a {type(task).__name__}.")
    if isinstance(task, str) or environment.get("entrypoint") or callable(task):
        made = gymnasium_task(task, environment)
        return Simulation(made.build(), owned=True)
    if config or environment.get("wrappers"):
        raise UsageError("An environment that is already made takes no config or wrappers.")
    return Simulation(task)


def _is_table(task: Any, options: Mapping[str, Any]) -> bool:
    if isinstance(task, str):
        suffix = Path(task).suffix[1:]
        return "label" in options or suffix.isalpha() or os.path.isfile(task)  # noqa: PTH113
    return isinstance(task, os.PathLike | pd.DataFrame)


def as_task(task: Any) -> "Simulation | Table":
    return task if isinstance(task, Simulation | Table) else Simulation(task)


class Simulation:
    encoding, fingerprint = None, ""

    def __init__(self, env: Any, *, owned: bool = False, swap_channels: bool = False) -> None:
        self.stream = Stream(env, swap_channels)
        self._close = getattr(env, "close", None) if owned else None

    def open(self, seed: int, manifest: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
        if manifest["format"] > 1:
            self.stream.refuse_running_statistics()
        return {}

    def assess(self, agent: Any, episodes: int, seed: int, limit: int | None) -> list[float]:
        agent._form.check_fits(self.stream.form)
        seeds = np.random.default_rng([seed, *b"assess"]).integers(2**31, size=episodes).tolist()
        return self.stream.score(agent._greedy_arm, seeds, limit)

    def close(self) -> None:
        if self._close:
            self._close()


class Table:
    """Half of the held-out rows rank the members, and the other half score the champion."""

    measure = "the mean reward on held-out rows"
    episodes = 10**9
    """Every row that there is."""

    def __init__(self, source: Any, options: dict[str, Any]) -> None:
        refuse_unknown("option of a table", options, _OPTIONS + _OF_A_RUN)
        self._options, self._source = options, source
        if not isinstance(source, pd.DataFrame):
            self._source = str(Path(source).expanduser().absolute())

    def open(self, seed: int, manifest: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
        """Read and split it, and return the manifest's entries that repeat this."""
        options = self._options
        options.setdefault("split_seed", seed)
        train, select, score = self._read(manifest["format"])
        options["fingerprint"] = self.fingerprint
        self._held_out: dict[Purpose, Array] = {"select": select, "confirm": select, "score": score}
        self.stream = Stream(Rows(self._contexts, self._arms, train, len(self.encoding.label.arms)))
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
        place = {"name": self._source} if isinstance(self._source, str) else {}
        return {"training": counts, "environment": {"config": options, **place}}

    def _read(self, format: int) -> Split:
        options = self._options
        cells = read_cells(self._source, [options.get("label")], every_row=format == 1)
        reading = Reading.of(cells, options, format=format)
        seed = integer("split_seed", options["split_seed"], low=0)
        parts = split(reading, options.get("held_out"), seed)
        self.encoding = TableEncoding.fit(reading, parts.train)
        self._contexts, self._arms = self.encoding.encode(reading.columns), reading.arms
        checksum = _fingerprint(self._contexts, self._arms)
        if format > 1:  # ids that are left out decide the split too
            checksum = zlib.crc32(parts.train.astype(np.int64).data, checksum)
        self.fingerprint = f"crc32 {checksum}"
        return parts

    def score(self, agent: Any, purpose: Purpose, episodes: int) -> list[float]:
        rows = self._held_out[purpose][:episodes]
        return _rewards(agent, self._contexts, rows, self._arms)

    def assess(self, agent: Any, episodes: int, seed: int, limit: int | None) -> list[float]:
        """On all rows, but for a run's own table, on those that scored its champion."""
        if limit is not None:
            raise UsageError("max_steps has no meaning for a table.")
        if (encoding := agent._table) is None:
            raise UsageError("This agent was not trained on a table, so it cannot read one.")
        read = self._held_out_of if "fingerprint" in self._options else self._all_for
        contexts, rows, arms = read(encoding)
        if len(rows) > episodes:
            rows = np.random.default_rng(seed).choice(rows, episodes, replace=False)
        return _rewards(agent, contexts, rows, arms)

    def _held_out_of(self, encoding: TableEncoding) -> tuple[Contexts, Array, Array]:
        rows = self._read(encoding.format).score
        if self.fingerprint != self._options["fingerprint"]:
            raise UsageError(
                "The table has changed since the run, so its held-out rows are unknown. To score "
                "all of a table's rows, give it with --task."
            )
        return self._contexts, rows, self._arms

    def _all_for(self, encoding: TableEncoding) -> tuple[Contexts, Array, Array]:
        options = {"label": encoding.label.name} | self._options
        if unused := options.keys() & {"ignore", "categorical", "numeric", "held_out"}:
            raise UsageError(
                f"{min(unused)} is for training. An agent reads rows as it learned to."
            )
        cells = read_cells(self._source, [options["label"], *(f.name for f in encoding.features)])
        reading = Reading.of(cells, options, encoding, encoding.format)
        arms = encoding.label.arms_of(reading.label)[reading.arms]
        return encoding.encode(reading.columns), np.arange(len(arms)), arms

    def close(self) -> None:
        """Nothing is held open."""


def _fingerprint(contexts: Contexts, arms: Array) -> int:
    """Rounded, since machines differ in the last digit."""
    checksum = zlib.crc32(arms.astype(np.int64).data)
    for part in contexts.parts(np.arange(len(arms))):
        checksum = zlib.crc32((part.round(2) + 0).data, checksum)
    return checksum


def _rewards(agent: Any, contexts: Contexts, rows: Array, arms: Array) -> list[float]:
    predicted = [agent.infer(part)[:, : agent._form.arms] for part in contexts.parts(rows)]
    return (agent.choose(np.concatenate(predicted), True) == arms[rows]).astype(float).tolist()
