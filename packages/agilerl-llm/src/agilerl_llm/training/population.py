"""A population of adapters on one model. A step is a row of data, and so is an episode."""

import contextlib
import functools
import logging
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Self

import torch

from agilerl.plugin_api import UsageError, cores
from agilerl.protocols import Purpose, Setup, State
from agilerl_llm.algorithms.base import LLMAlgorithm, TrainResult, evaluate_agents, mean_metrics
from agilerl_llm.data.environments import EnvLoader
from agilerl_llm.data.loaders import DataLoader, PromptLoader
from agilerl_llm.data.messages import TemplateOptions, options_of
from agilerl_llm.data.rows import Row, split_held_out
from agilerl_llm.data.streams import Bookmark
from agilerl_llm.training.members import make_members
from agilerl_llm.training.task import Task

_log = logging.getLogger("agilerl")
RANKING_ROWS = 64
_KEPT_SCORES, _MOST_GENERATIONS = 100, 200
_RARE = ("out_of_context", "unscored")
"""Metrics that are left out while they are zero."""
_COUNTS = ("steps", "evaluation_steps", "updates", "position")
_FULL_GENERATIONS = 10
"""In full fine-tuning, whose checkpoints take long to write."""


class LanguagePopulation:
    """In a generation every member learns from the same rows, so luck with data ranks nobody."""

    fixed_episodes = True
    pools_experience = False
    """Then a row is one step, however many members learn from it."""
    shared = ("position",)

    def __init__(
        self,
        members: Sequence[LLMAlgorithm],
        data: DataLoader,
        held_out: Mapping[Purpose, Sequence[Row]],
        max_reward: float | None = None,
        position: int = 0,
    ) -> None:
        self.members, self.data, self._max_reward = list(members), data, max_reward
        self.steps = self.evaluation_steps = self.updates = 0
        self.position = position
        """Rows that each member has been served, over all epochs."""
        self._held_out = held_out
        self._resolved: dict[str, dict[str, object]] = {
            "training": {"threads": torch.get_num_threads()}
        }
        for member in self.members:
            member.check_loader(data)
        _check_fit(self.members, data)
        if not members[0].ranks.accelerator and int(os.environ.get("WORLD_SIZE", 1)) > 1:
            _log.warning(
                "Several processes were launched, but each will train alone. To share the work, "
                "give --accelerate or accelerator=."
            )
        if isinstance(data, PromptLoader):
            self.members[0].sampler(data.format)  # which tells the format of the model's end tokens
            data.check_tools()
        self.is_sharded = self.members[0].is_sharded
        self.heeds = ["environment.instances"] * isinstance(data.scoring_env, EnvLoader)
        options = _common_options(data)
        for member in self.members:
            member.processor.adopt(data.format)
            member.processor.default_options = options
            if member.data_fingerprint == self._fingerprint:  # it was saved part of the way through
                self.position = max(self.position, member.data_position)
            if member.reference_epoch:
                member.reference_epoch = min(member.reference_epoch, data.epoch_at(self.position))

    @classmethod
    def create(cls, setup: Setup) -> Self:
        training, task = setup.manifest["training"], setup.task
        _refuse_unused(setup)
        members, choices = make_members(setup)
        wanted = training.get("eval_episodes", RANKING_ROWS)
        held_out_seeds = 2 * max(2 * wanted, training["score_episodes"])
        data = task.training_data(
            members[0], setup.seed, setup.dataset, held_out_seeds, setup.manifest["format"]
        )
        if len(data.test_rows) < 2:
            raise UsageError(
                "At least 2 held-out rows are needed: one to rank by, one to score. Rows that do "
                "not fit and dialogues below the mean reward do not count. Raise held_out."
            )
        selecting, scoring = split_held_out(data.test_rows)
        ranking_rows = min(wanted, len(selecting))
        score_rows = min(training["score_episodes"], len(scoring))
        confirming = selecting[ranking_rows:] if len(selecting) >= 2 * ranking_rows else selecting
        held_out: dict[Purpose, Sequence[Row]]
        held_out = {"select": selecting, "confirm": confirming, "score": scoring}
        population = cls(members, data, held_out, task.config.get("max_reward"))
        population.pools_experience = setup.pooled
        members[0].processor.warn_if_changed()
        _log.info(
            "%s train, %d rank the members and %d score the champion.",
            "New episodes"
            if isinstance(data, EnvLoader)
            else "Streamed rows"
            if data.stream
            else f"{len(data.train_rows):,} rows",
            *(ranking_rows, score_rows),
        )
        budget = _budget(setup, data, members[0].adapter.lora.is_full)
        if data.rewards:
            per_update = members[0].rows_per_step() * training["pop_size"]
            data.rewards.max_steps = -(-budget["steps"] // per_update)
        if (batch := members[0].rows_per_step()) > budget["evo_steps"]:
            _log.warning(
                "A batch of %d rows is cut to the %d that a member learns in a generation. For "
                "whole ones, raise steps or training.evo_steps.",
                *(batch, budget["evo_steps"]),
            )
        threads = training.get("threads") or min(torch.get_num_threads(), cores())
        stored = {
            k: v for k, v in task.config.items() if k not in (*setup.manifest["objects"], "epochs")
        }
        population._resolved = choices | {
            "training": {
                "threads": threads,
                "eval_episodes": ranking_rows,
                **budget,
                **choices["training"],
            },
            "environment": {"config": stored | {**task.factory_config}}
            | ({task.key: task.source} if isinstance(task.source, str) else {}),
        }
        return population

    @staticmethod
    def assess(
        agent: LLMAlgorithm, task: Task, episodes: int, seed: int, limit: int | None
    ) -> list[float]:
        if limit is not None:
            raise UsageError("max_steps has no meaning for a language model.")
        with contextlib.closing(task.evaluation_data(agent, seed)) as data:
            agent.check_loader(data, EnvLoader)
            _check_fit([agent], data)
            return evaluate_agents([agent], data, task.evaluation_rows(data, episodes, seed))[0]

    def resolved(self) -> dict[str, dict[str, object]]:
        return self._resolved

    def train(self, steps: int) -> list[dict[str, object]]:
        share, extra = divmod(steps, 1 if self.pools_experience else len(self.members))
        metrics = self._train([share + (i < extra) for i in range(len(self.members))])
        self.position += share + (extra > 0)
        self.steps += steps
        if all(found.get("equal_reward_groups") == 1 for found in metrics):
            _log.warning(
                "In a whole generation every group's rewards were equal, so nothing was learned. "
                "Check the reward against the samples in the journal, and max_output_tokens."
            )
        for member in self.members:
            member.data_fingerprint, member.data_position = self._fingerprint, self.position
        return metrics

    def rows_per_batch(self, member: LLMAlgorithm) -> int:
        return member.rows_per_step()

    def _train(self, quotas: Sequence[int]) -> list[dict[str, object]]:
        """One batch for each member at a time, so that one engine can generate for them all."""
        before = sum(member.updates for member in self.members)
        streams = list(map(self._batches, self.members, quotas))
        records: list[list[dict[str, object]]] = [[] for _ in self.members]
        while due := {i: rows for i, stream in enumerate(streams) if (rows := next(stream, None))}:
            agents = [self.members[i] for i in due]
            results = agents[0].train_together(agents, self.data, list(due.values()))
            for i, result in zip(due, results, strict=True):
                records[i].append(self._record(self.members[i], result))
        self.updates += sum(member.updates for member in self.members) - before
        return [
            {k: v for k, v in mean_metrics(own).items() if v or k not in _RARE} for own in records
        ]

    def _batches(self, member: LLMAlgorithm, quota: int) -> Iterator[list[Row]]:
        position, end = self.position, self.position + quota
        member.set_training_mode(True)
        while position < end and member.is_finite():
            if member.use_separate_reference_adapter:
                member.set_reference_policy(self.data.epoch_at(position))
            rows = self.data.rows_at(position, min(self.rows_per_batch(member), end - position))
            if self.data.rewards:
                self.data.rewards.step = position // self.rows_per_batch(member)
            yield rows
            position += len(rows)
        member.steps.append(member.steps[-1] + quota)

    def _record(self, member: LLMAlgorithm, result: TrainResult) -> dict[str, object]:
        metrics = dict(result.metrics)
        if (rewards := result.returns) is not None:
            member.scores = [*member.scores, float(rewards.mean())][-_KEPT_SCORES:]
            if self._max_reward is not None:
                metrics["accuracy"] = float((rewards >= self._max_reward).mean())
        return metrics

    def evaluate(
        self, agents: Sequence[LLMAlgorithm], episodes: int, purpose: Purpose, key: Sequence[int]
    ) -> list[list[float]]:
        rows = self._held_out[purpose][:episodes]
        if purpose == "score" and not (isinstance(self.data, EnvLoader) or self.data.stream):
            seen, count = agents[0].data_position, len(self.data.train_rows)
            if seen < count <= self.position:
                _log.warning(
                    "The champion learned from %s of the %s rows. No member that learned from more "
                    "was fitter.",
                    *(f"{seen:,}", f"{count:,}"),
                )
        self.evaluation_steps += len(rows) * len(agents)
        return evaluate_agents(agents, self.data, rows)

    def branch(self, key: Sequence[int]) -> None:
        """Members draw from their own generators, and on any worker get the same rows."""

    def news(self) -> State:
        return {"position": self.position}

    def merge(self, news: Sequence[State]) -> None:
        self.position = max(delta["position"] for delta in news)

    def state_dict(self) -> State:
        counts = {name: getattr(self, name) for name in _COUNTS}
        stream = self.data.stream
        bookmark = {"bookmark": list(stream.known_bookmark(self.position))} if stream else {}
        return counts | {"fingerprint": self._fingerprint} | bookmark

    def load_state_dict(self, state: State) -> None:
        if state["fingerprint"] != self._fingerprint:
            raise UsageError("The data has changed since the run, or its order or template.")
        vars(self).update({name: state[name] for name in _COUNTS})
        if self.data.stream and "bookmark" in state:
            self.data.stream.restore(Bookmark(*state["bookmark"]))

    @functools.cached_property
    def _fingerprint(self) -> str:
        return self.data.fingerprint()

    def close(self) -> None:
        self.data.close()


def _common_options(data: DataLoader) -> TemplateOptions:
    """The tools and keywords of the chat template that every training row has."""
    rows = () if isinstance(data, EnvLoader) or data.format.version == 1 else data.train_rows
    by_row = (options_of(row.values) for row in rows)
    common = next(by_row, {})
    while common and (options := next(by_row, None)) is not None:
        common = {key: value for key, value in common.items() if options.get(key) == value}
    return common


def _budget(setup: Setup, data: DataLoader, is_full: bool) -> dict[str, int]:
    """By default every member, and so whichever becomes the champion, is served every row."""
    training, epochs = setup.manifest["training"], setup.task.config.get("epochs")
    steps, evo_steps, size = (training[key] for key in ("steps", "evo_steps", "pop_size"))
    is_open = "steps" in setup.defaults
    if epochs and not is_open:
        raise UsageError("epochs is a budget in place of steps and seconds. Give only one.")
    if data.stream:
        rows = data.stream.source.count(bool(epochs)) if is_open else 0
    else:
        rows = 0 if isinstance(data, EnvLoader) and not epochs else len(data.train_rows)
    if epochs:
        steps = size * math.ceil(round(epochs * rows, 6))
        evo_steps = (
            min(evo_steps, -(-steps // (5 * size))) if "evo_steps" in setup.defaults else evo_steps
        )
    elif is_open and steps < rows * size:
        steps = rows * size
        _log.info("So that each member learns from every row, steps is %s.", f"{steps:,}")
    elif steps < rows * size:
        _log.warning(
            "Each member learns from only %s of the %s rows. For all, leave steps out or give %s.",
            *(f"{count:,}" for count in (-(-steps // size), rows, rows * size)),
        )
    if "evo_steps" in setup.defaults and not training.get("seconds"):
        evo_steps = max(
            evo_steps, steps // (size * (_FULL_GENERATIONS if is_full else _MOST_GENERATIONS))
        )
    return {"steps": steps, "evo_steps": evo_steps}


def _check_fit(members: Sequence[LLMAlgorithm], data: DataLoader) -> None:
    """Raise now whatever error a row would raise in training."""
    rows = data.known_rows()
    longest = max(rows, key=lambda row: len(row.prompt))
    for member in members:
        if (limit := member.max_length(data.max_context_length)) and len(longest.prompt) >= limit:
            raise UsageError(
                f"The prompt of {longest.where} has {len(longest.prompt)} tokens, and the model's "
                f"limit is {limit}. Raise max_model_len, or give the gym a max_context_length, "
                "which drops such rows."
            )
    members[0].backbone.check_tokens(row.prompt for row in rows)
    members[0].backbone.check_tokens(response.tokens for row in rows for response in row.responses)


def _refuse_unused(setup: Setup) -> None:
    manifest = setup.manifest
    unused = {
        "training.eval_steps": manifest["training"].get("eval_steps"),
        "training.eval_loop": manifest["training"].get("eval_loop"),
        "training.learning_delay": manifest["training"]["learning_delay"],
        "replay_buffer": manifest["replay_buffer"],
        "critic_network": "critic_network" in setup.agent_options,
    }
    for name, value in unused.items():
        if value:
            raise UsageError(f"{name} has no meaning for a language model.")
    if (engine := manifest["training"]["engine"]) not in ("auto", "plain"):
        raise UsageError(f"For a language model the engine is auto or plain, not {engine!r}.")
