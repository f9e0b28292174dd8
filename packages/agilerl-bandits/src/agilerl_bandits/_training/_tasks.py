"""What a bandit trains on: a table with held-out rows, or an environment."""

import logging
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from agilerl.plugin_api import UsageError, gymnasium_task, integer, number, refuse_unknown
from agilerl.protocols import Purpose
from agilerl_bandits._envs import Rows
from agilerl_bandits._form import Array
from agilerl_bandits._stream import Stream
from agilerl_bandits._tables._cells import read_cells
from agilerl_bandits._tables._encoding import TableEncoding
from agilerl_bandits._tables._reading import Reading

_log = logging.getLogger("agilerl")
_OPTIONS = ("label", "ignore", "categorical", "decimal", "dates", "held_out")
_OF_A_RUN = ("split_seed", "fingerprint")
_HELD_OUT, _MOST_HELD_OUT = 0.3, 20_000
_AT_ONCE = 4096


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
        cells = read_cells(self._source, [options.get("label")], manifest["format"] == 1)
        reading = Reading.of(cells, options)
        train, select, score = self._split(reading.arms)
        self.encoding = TableEncoding.fit(reading, train)
        self._features, self._arms = self.encoding.encode(reading.columns), reading.arms
        self._held_out: dict[Purpose, Array] = {"select": select, "confirm": select, "score": score}
        count = len(self.encoding.label.arms)
        self.stream = Stream(Rows(self._features[train], self._arms[train], count))
        self.fingerprint = options["fingerprint"] = _fingerprint(self._features, self._arms)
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

    def _split(self, arms: Array) -> tuple[Array, Array, Array]:
        """Each arm has nearly its share of each part, and a training row if there is room."""
        wanted = number("held_out", self._options.get("held_out", _HELD_OUT), low=0)
        held = round(wanted * len(arms)) if wanted < 1 else integer("held_out", wanted)
        held = held if "held_out" in self._options else min(held, _MOST_HELD_OUT)
        if not 2 <= held < len(arms):
            raise UsageError(
                f"Of {len(arms):,} rows, {held:,} would be held out. At least 2 must be, and 1 not."
            )
        rng = np.random.default_rng([integer("split_seed", self._options["split_seed"], low=0)])
        order = rng.permutation(len(arms))
        order = order[np.argsort(arms[order], kind="stable")]
        sizes = np.bincount(arms)
        within = np.arange(len(arms)) - (sizes.cumsum() - sizes)[arms[order]]
        chosen = np.sort(np.argsort((within + 1) / sizes[arms[order]], kind="stable")[:held])
        select, score = (rng.permutation(order[chosen[half::2]]) for half in (0, 1))
        return np.sort(np.delete(order, chosen)), select, score

    def score(self, agent: Any, purpose: Purpose, episodes: int) -> list[float]:
        rows = self._held_out[purpose][:episodes]
        return _rewards(agent, self._features[rows], self._arms[rows])

    def assess(self, agent: Any, episodes: int, seed: int, limit: int | None) -> list[float]:
        """On all rows, but for a run's own table, on those that scored its champion."""
        if limit is not None:
            raise UsageError("max_steps has no meaning for a table.")
        if (encoding := agent._table) is None:
            raise UsageError("This agent was not trained on a table, so it cannot read one.")
        options = {"label": encoding.label.name} | self._options
        of_a_run = "fingerprint" in options
        if not of_a_run and (unused := options.keys() & {"ignore", "categorical", "held_out"}):
            raise UsageError(
                f"{min(unused)} is for training. An agent reads rows as it learned to."
            )
        cells = read_cells(self._source, [options["label"], *(f.name for f in encoding.features)])
        reading = Reading.of(cells, options, like=encoding)
        features = encoding.encode(reading.columns)
        if of_a_run and _fingerprint(features, reading.arms) != options["fingerprint"]:
            raise UsageError(
                f"{cells.name} has changed since the run, so its held-out rows are unknown. To "
                "score all of a table's rows, give it with --task."
            )
        rows = self._split(reading.arms)[2] if of_a_run else np.arange(len(reading.arms))
        if len(rows) > episodes:
            rows = np.random.default_rng(seed).choice(rows, episodes, replace=False)
        arms = encoding.label.arms_of(reading.label)[reading.arms[rows]]
        return _rewards(agent, features[rows], arms)

    def close(self) -> None:
        """Nothing is held open."""


def _fingerprint(features: Array, arms: Array) -> str:
    """Rounded, since machines differ in the last digit."""
    of_arms = zlib.crc32(arms.astype(np.int64).data)
    return f"crc32 {zlib.crc32((features.round(2) + 0).data, of_arms)}"


def _rewards(agent: Any, features: Array, arms: Array) -> list[float]:
    parts = np.array_split(features, -(-len(features) // _AT_ONCE))
    predicted = np.concatenate([agent.infer(part)[:, : agent._form.arms] for part in parts])
    return (agent.choose(predicted, True) == arms).astype(float).tolist()
