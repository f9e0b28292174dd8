"""What a bandit trains on: a table or a log with held-out rows, or an environment."""

import logging
import os
import zlib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from agilerl.plugin_api import Array, UsageError, gymnasium_task, integer, refuse_unknown
from agilerl.protocols import Purpose
from agilerl_bandits.algorithms import NeuralBandit
from agilerl_bandits.envs import BanditSpec, EnvRunner, TableRunner, table_spec
from agilerl_bandits.tables.doubly_robust import Estimate, doubly_robust, estimate
from agilerl_bandits.tables.encoding import Contexts, TableEncoding, TrainingLog
from agilerl_bandits.tables.logs import ROLES, Events, ParsedLog
from agilerl_bandits.tables.parsing import ParsedTable
from agilerl_bandits.tables.raw import RawTable, listed, read_raw_table
from agilerl_bandits.tables.reward_model import RewardModel, cross_fitted
from agilerl_bandits.tables.splitting import Split, event_groups, split, split_events

_log = logging.getLogger("agilerl")
_OPTIONS = ("label", "targets", "ignore", "categorical", "numeric", "decimal", "dates", "held_out")
_RUN_OPTIONS = ("split_seed", "fingerprint")
_FEWEST_EVENTS = 20
Source: TypeAlias = str | os.PathLike[str] | pd.DataFrame


def load_task(task: object, environment: Mapping[str, Any]) -> "EnvTask | TableTask | LogTask":
    for key in ("num_envs", "vectorization"):
        if environment.get(key) not in (None, "auto"):
            raise UsageError(f"A bandit pulls in one environment. Leave environment.{key} out.")
    config = environment.get("config") or {}
    options = {"_".join(str(k).lower().replace("-", " ").split()): v for k, v in config.items()}
    if not environment.get("entrypoint") and _is_table(task, options):
        if environment.get("wrappers"):
            raise UsageError("A table takes no environment.wrappers.")
        given = {k: v for k, v in options.items() if v is not None}
        return LogTask(task, given) if given.keys() & ROLES else TableTask(task, given)
    if "label" in options and not environment.get("entrypoint"):
        raise UsageError(f"A label is for a table, but the task is a {type(task).__name__}.")
    if options.keys() >= set(ROLES) and not environment.get("entrypoint"):
        raise UsageError(f"A log is a file or a data frame, not a {type(task).__name__}.")
    if isinstance(task, str) or environment.get("entrypoint") or callable(task):
        made = gymnasium_task(task, environment)
        return EnvTask(made.build(), owned=True)
    if config or environment.get("wrappers"):
        raise UsageError("An environment that is already made takes no config or wrappers.")
    return EnvTask(task)


def _is_table(task: object, options: Mapping[str, object]) -> bool:
    if isinstance(task, str):
        suffix = Path(task).suffix[1:]
        named = bool(options.keys() & {"label", "targets"}) or options.keys() >= set(ROLES)
        return named or suffix.isalpha() or os.path.isfile(task)  # noqa: PTH113
    return isinstance(task, os.PathLike | pd.DataFrame)


def as_task(task: object) -> "EnvTask | TableTask | LogTask":
    return task if isinstance(task, EnvTask | TableTask | LogTask) else EnvTask(task)


class EnvTask:
    encoding, fingerprint = None, ""

    def __init__(self, env: object, *, owned: bool = False, swap_channels: bool = False) -> None:
        self.runner = EnvRunner(env, swap_channels)
        self.spec = self.runner.spec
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


class _HeldOutTask(ABC):
    """Half of the held-out rows rank the members, and the other half score the champion."""

    episodes = 10**9
    """By default an agent is scored on every row."""
    encoding: TableEncoding
    fingerprint: str

    def __init__(self, source: Source, options: dict[str, object]) -> None:
        refuse_unknown("option of a table", options, _OPTIONS + ROLES + _RUN_OPTIONS)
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

    @abstractmethod
    def _read(self, format: int) -> Split:
        """Also sets the `encoding` and the `fingerprint`."""

    def _encoding_of(self, agent: NeuralBandit, limit: int | None) -> TableEncoding:
        if limit is not None:
            raise UsageError("max_steps has no meaning for a table.")
        if agent.table_encoding is None:
            raise UsageError("This agent was not trained on a table, so it cannot read one.")
        unused = self._options.keys() & {"ignore", "categorical", "numeric", "held_out"}
        if unused and "fingerprint" not in self._options:
            raise UsageError(
                f"{min(unused)} is for training. An agent reads rows as it learned to."
            )
        return agent.table_encoding

    def _scoring_rows(self, format: int) -> Array:
        """Those of the run whose manifest gave the options."""
        rows = self._read(format).score
        if self.fingerprint != self._options["fingerprint"]:
            raise UsageError(
                "The table has changed since the run, so its held-out rows are unknown. To score "
                "all of a table's rows, give it with --task."
            )
        return rows

    def close(self) -> None:  # noqa: B027
        """Nothing is held open."""


class TableTask(_HeldOutTask):
    """Each row has a label, which names its right arm."""

    measure = "the mean reward on held-out rows"

    @property
    def spec(self) -> BanditSpec:
        return self.runner.spec

    def _read(self, format: int) -> Split:
        raw = read_raw_table(self._source, [self._options.get("label")], every_row=format == 1)
        raw, options = self._with_targets(raw, self._options)
        table = ParsedTable.of(raw, options, format=format)
        seed = integer("split_seed", options["split_seed"], low=0)
        parts = split(table, options.get("held_out"), seed)
        self.encoding = TableEncoding.fit(table, parts.train)
        self._contexts, self._arms = self.encoding.encode(table.columns), table.arms
        count = len(self.encoding.label.arms)
        self.runner = TableRunner(self._contexts, self._arms, parts.train, count)
        checksum = _fingerprint(self._contexts, self._arms)
        if format > 1:  # ids that are left out decide the split too
            checksum = zlib.crc32(parts.train.astype(np.int64).data, checksum)
        self.fingerprint = f"crc32 {checksum}"
        return parts

    def _with_targets(
        self, raw: RawTable, options: dict[str, object]
    ) -> tuple[RawTable, dict[str, object]]:
        """With the column of any `targets` file as the label."""
        if "targets" not in options:
            return raw, options
        if "label" in self._options:
            raise UsageError("Give label or targets, not both.")
        path = self._options["targets"] = str(Path(str(options["targets"])).expanduser().absolute())
        joined = raw.beside(read_raw_table(path, [""]))  # the header of pandas' row numbers
        return joined, options | {"label": joined.columns[-1].name}

    def score(self, agent: NeuralBandit, purpose: Purpose, episodes: int) -> list[float]:
        rows = self._held_out[purpose][:episodes]
        return _rewards(agent, self._contexts, rows, self._arms)

    def assess(
        self, agent: NeuralBandit, episodes: int, seed: int, limit: int | None
    ) -> list[float]:
        """On all rows, but for a run's own table, on those that scored its champion."""
        encoding = self._encoding_of(agent, limit)
        if encoding.log and "label" not in self._options:
            return LogTask(self._source, self._options).assess(agent, episodes, seed, limit)
        if "fingerprint" in self._options:
            rows = self._scoring_rows(encoding.format)
            contexts, arms = self._contexts, self._arms
        else:
            contexts, arms = self._read_like(encoding)
            rows = np.arange(len(arms))
        return _rewards(agent, contexts, _sample(rows, episodes, seed), arms)

    def _read_like(self, encoding: TableEncoding) -> tuple[Contexts, Array]:
        options = {"label": encoding.label.name} | self._options
        raw = read_raw_table(self._source, [options["label"], *(f.name for f in encoding.features)])
        raw, options = self._with_targets(raw, options)
        table = ParsedTable.of(raw, options, encoding, encoding.format)
        arms = encoding.label.arms_of(table.label)
        if strange := [table.label.arms[arm] for arm in np.flatnonzero(arms < 0)]:
            _log.warning("The agent has no arm for %s, so those rows earn 0.", listed(strange))
        return encoding.encode(table.columns), arms[table.arms]


class LogTask(_HeldOutTask):
    """Each row has what one arm paid. A single reward model of the training rows scores all."""

    measure = "the doubly robust estimate of the mean reward on held-out rows of the log"

    def __init__(self, source: Source, options: dict[str, object]) -> None:
        super().__init__(source, options)
        if options.keys() & {"label", "targets"}:
            raise UsageError(
                "Give --label for a table of right arms, or --action, --reward and --propensity "
                "for a log, but not both."
            )

    def _read(self, format: int) -> Split:
        log = ParsedLog.read(self._source, self._options)
        table, count = log.table, len(log.rewards)
        if count < _FEWEST_EVENTS:
            raise UsageError(f"The log has {count} rows, and needs at least {_FEWEST_EVENTS}.")
        log.check_learnable()
        seed = integer("split_seed", self._options["split_seed"], low=0)
        groups = event_groups(table, log.propensities)
        parts = split_events(groups, self._options.get("held_out"), seed)
        encoding = TableEncoding.fit(table, parts.train)
        contexts = encoding.encode(table.columns)
        self.events = Events(contexts, table.arms, log.rewards, log.propensities, groups)
        checksum = self.events.checksum(count)
        known = TrainingLog(log.names["reward"], log.names["propensity"], count, checksum)
        self.encoding = replace(encoding, log=known)
        self.fingerprint = f"crc32 {zlib.crc32(groups.astype(np.int64).data, checksum)}"
        self.spec, self.training_rows = table_spec(contexts, len(table.label.arms)), parts.train
        self._model = RewardModel(self.events, parts.train)
        return parts

    def pulls(self, rows: Array) -> dict[str, Array]:
        """As a history or a replay holds them."""
        events = self.events
        return {
            "obs": events.contexts[rows],
            "reward": events.rewards[rows].astype(np.float32),
            "action": events.arms[rows].astype(np.int64),
        }

    def score(self, agent: NeuralBandit, purpose: Purpose, episodes: int) -> list[float]:
        """A target is confirmed on all the ranking rows, since a hundred would show nothing."""
        rows = self._held_out[purpose][: None if purpose == "confirm" else episodes]
        chosen = _greedy_arms(agent, self.events.contexts, rows)
        return doubly_robust(self.events, rows, chosen, self._model.predict(rows, chosen)).tolist()

    def final_estimate(self, agent: NeuralBandit, episodes: int) -> Estimate:
        return self._estimate(agent, self._held_out["score"][:episodes])

    def _estimate(self, agent: NeuralBandit, rows: Array) -> Estimate:
        chosen = _greedy_arms(agent, self.events.contexts, rows)
        return estimate(self.events, rows, chosen, self._model.predict(rows, chosen), agent.arms)

    def assess(
        self, agent: NeuralBandit, episodes: int, seed: int, limit: int | None
    ) -> list[float]:
        """On all rows, but for a run's own log, on those that scored its champion."""
        encoding = self._encoding_of(agent, limit)
        if "fingerprint" in self._options:
            rows = _sample(self._scoring_rows(encoding.format), episodes, seed)
            found = self._estimate(agent, rows)
        else:
            found = self._cross_fitted(agent, encoding, episodes, seed)
        if found.warning:
            _log.warning("%s", found.warning)
        return found.scores()

    def _cross_fitted(
        self, agent: NeuralBandit, encoding: TableEncoding, episodes: int, seed: int
    ) -> Estimate:
        options, known = self._options, encoding.log
        if known:
            names = encoding.label.name, known.reward, known.propensity
            options = dict(zip(ROLES, names, strict=True)) | options
        log = ParsedLog.read(self._source, options, encoding)
        table = log.table
        arms = encoding.label.arms_of(table.label)
        # Arms that the agent lacks get further numbers. It never picks them, but their rows count.
        arms = np.where(arms < 0, len(agent.arms) + np.arange(len(arms)), arms)[table.arms]
        contexts, groups = encoding.encode(table.columns), event_groups(table, log.propensities)
        events = Events(contexts, arms, log.rewards, log.propensities, groups)
        rows = _sample(np.arange(len(arms)), episodes, seed)
        chosen = _greedy_arms(agent, contexts, rows)
        found = estimate(events, rows, chosen, cross_fitted(events, rows, chosen, seed), agent.arms)
        if known and known.rows <= len(arms) and events.checksum(known.rows) == known.checksum:
            doubt = "the agent was trained on rows of this log, which flatter it"
            return replace(found, doubts=[doubt, *found.doubts])
        return found


def _sample(rows: Array, most: int, seed: int) -> Array:
    if len(rows) <= most:
        return rows
    return np.random.default_rng(seed).choice(rows, most, replace=False)


def _fingerprint(contexts: Contexts, arms: Array) -> int:
    """Rounded, since machines differ in the last digit."""
    checksum = zlib.crc32(arms.astype(np.int64).data)
    for part in contexts.batches(np.arange(len(arms))):
        checksum = zlib.crc32((part.round(2) + 0).data, checksum)
    return checksum


def _greedy_arms(agent: NeuralBandit, contexts: Contexts, rows: Array) -> Array:
    outputs = (agent.infer(part)[:, : agent.spec.arms] for part in contexts.batches(rows))
    return np.concatenate([agent.choose(output, np.array(True)) for output in outputs])


def _rewards(agent: NeuralBandit, contexts: Contexts, rows: Array, arms: Array) -> list[float]:
    return (_greedy_arms(agent, contexts, rows) == arms[rows]).astype(float).tolist()
