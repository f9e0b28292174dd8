"""Adapters that take turns on one model. A step is a row of data, and so is an episode."""

import contextlib
import functools
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import torch

from agilerl.plugin_api import UsageError
from agilerl.protocols import Purpose, Setup, State
from agilerl_llm.algorithms.base import LLMAlgorithm, judge, mean_metrics
from agilerl_llm.data.dealing import Gym
from agilerl_llm.data.games import MultiTurnGym
from agilerl_llm.data.held_out import halves
from agilerl_llm.data.messages import Options, options_of
from agilerl_llm.data.rows import Row
from agilerl_llm.model.loading import locate
from agilerl_llm.training.task import Task

_log = logging.getLogger("agilerl")
RANKING_ROWS = 64
_KEPT_SCORES, _MOST_GENERATIONS = 100, 200
_KEYWORDS = ("model", "tokenizer", "model_config", "use_vllm", "vllm_config", "use_liger_loss")
"""Under `network`, where the rest describes the adapter."""


class LanguagePopulation:
    """In a generation every member learns from the same rows, so luck with data ranks nobody."""

    fixed_episodes = True
    shared = ("position",)

    def __init__(
        self,
        members: Sequence[LLMAlgorithm],
        gym: Gym,
        held_out: Mapping[Purpose, Sequence[Row]],
        max_reward: float | None = None,
    ) -> None:
        self.members, self.gym, self._max_reward = list(members), gym, max_reward
        self.steps = self.evaluation_steps = self.updates = 0
        self.position = gym._start
        """Rows that each member has been dealt, over all passes."""
        self._rows = held_out
        self._resolved: dict[str, dict[str, Any]] = {
            "training": {"threads": torch.get_num_threads()}
        }
        for member in self.members:
            member._check_gym(gym)
        _check_fit(self.members, gym)
        if not members[0].accelerator and int(os.environ.get("WORLD_SIZE", 1)) > 1:
            _log.warning(
                "Several processes were launched, but each will train alone. To share the work, "
                "give --accelerate or accelerator=."
            )
        usual = _usual_options(gym)
        for member in self.members:
            member._adopt(gym._chat)
            member._usual = usual
            if member._place[0] == self._fingerprint:  # it was saved part of the way through
                self.position = max(self.position, member._place[1])
            member._reference_pass = min(member._reference_pass, self.position // len(gym._train))

    @classmethod
    def create(cls, setup: Setup) -> Self:
        training, task = setup.manifest["training"], setup.task
        options = dict(setup.agent_options)
        network = options["net_config"] = dict(options.get("net_config") or {})
        parts = {name: network.pop(name) for name in _KEYWORDS if name in network}
        if (model := parts.pop("model", None)) is not None:
            if "actor_network" in options:
                raise UsageError("Give model or actor_network, not both.")
            options["actor_network"] = model
        elif "actor_network" not in options:
            raise UsageError(f"{setup.algorithm.algo} needs a model: model=... or --model NAME.")
        _refuse_unused(setup)
        if training["device"] == "auto" and options["device"].type != "cpu":
            options["device"] = "auto"  # so that the agents try it first
        options["share_prompts"] &= training["engine"] != "plain"
        members = setup.algorithm.population(setup.size, seed=setup.seed, **options, **parts)
        wanted = training.get("eval_episodes", RANKING_ROWS)
        games = 2 * max(2 * wanted, training["score_episodes"])
        gym = task.gym(members[0], setup.seed, setup.dataset, games, setup.manifest["format"])
        if len(gym._test) < 2:
            raise UsageError(
                "At least 2 held-out rows are needed: one to rank by, one to score. Rows that do "
                "not fit and dialogues below the mean reward do not count. Raise held_out."
            )
        choosing, scoring = halves(gym._test)
        ranking_rows = min(wanted, len(choosing))
        score_rows = min(training["score_episodes"], len(scoring))
        confirming = choosing[ranking_rows:] if len(choosing) >= 2 * ranking_rows else choosing
        population = cls(
            members, gym, {"select": choosing, "confirm": confirming, "score": scoring}
        )
        population.position = 0
        members[0]._warn_of_other_wording()
        _log.info(
            "%s train, %d rank the members and %d score the champion.",
            "New episodes" if isinstance(gym, MultiTurnGym) else f"{len(gym._train):,} rows",
            *(ranking_rows, score_rows),
        )
        budget = _budget(setup, gym)
        if (batch := members[0]._rows_per_step()) > budget["evo_steps"]:
            _log.warning(
                "A batch of %d rows is cut to the %d that a member learns in a generation. For "
                "whole ones, raise steps or training.evo_steps.",
                *(batch, budget["evo_steps"]),
            )
        threads = training.get("threads") or torch.get_num_threads()
        named = {"model": model, "tokenizer": parts.get("tokenizer")}
        stored = {k: v for k, v in task.config.items() if k not in setup.manifest["objects"]}
        population._resolved = {
            "training": {"threads": threads, "eval_episodes": ranking_rows, **budget},
            "network": {k: locate(v) for k, v in named.items() if isinstance(v, str)},
            "environment": {"config": stored}
            | ({task.key: task.source} if isinstance(task.source, str) else {}),
        }
        return population

    @staticmethod
    def assess(agent: Any, task: Task, episodes: int, seed: int, limit: int | None) -> list[float]:
        if limit is not None:
            raise UsageError("max_steps has no meaning for a language model.")
        with contextlib.closing(task.exam(agent, seed)) as gym:
            agent._check_gym(gym, MultiTurnGym)
            _check_fit([agent], gym)
            return judge([agent], gym, task.exam_rows(gym, episodes, seed))[0]

    def resolved(self) -> dict[str, dict[str, Any]]:
        return self._resolved

    def train(self, steps: int) -> list[dict[str, Any]]:
        each, extra = divmod(steps, len(self.members))
        metrics = self._train([each + (i < extra) for i in range(len(self.members))])
        self.position += each + (extra > 0)
        self.steps += steps
        if all(own.get("equal_reward_groups") == 1 for own in metrics):
            _log.warning(
                "In a whole generation every group's rewards were equal, so nothing was learned. "
                "Check the reward against the samples in the journal, and max_output_tokens."
            )
        for member in self.members:
            member._place = [self._fingerprint, self.position]
        return metrics

    def _rows_per_batch(self, member: LLMAlgorithm) -> int:
        return member._rows_per_step()

    def _train(self, quotas: Sequence[int]) -> list[dict[str, Any]]:
        """A batch for each member in turn, so that one engine can generate for them all."""
        before = sum(member.updates for member in self.members)
        courses = list(map(self._batches, self.members, quotas))
        records: list[list[dict[str, Any]]] = [[] for _ in self.members]
        while due := {i: rows for i, course in enumerate(courses) if (rows := next(course, None))}:
            agents = [self.members[i] for i in due]
            lessons = agents[0]._lessons(agents, self.gym, list(due.values()))
            for i, lesson in zip(due, lessons, strict=True):
                records[i].append(self._practise(self.members[i], lesson))
        self.updates += sum(member.updates for member in self.members) - before
        return list(map(mean_metrics, records))

    def _batches(self, member: LLMAlgorithm, quota: int) -> Iterator[list[Row]]:
        position, end = self.position, self.position + quota
        member.set_training_mode(True)
        while position < end and member.is_finite():
            if member.use_separate_reference_adapter:
                member.set_reference_policy(position // len(self.gym._train))
            rows = self.gym._rows_at(position, min(self._rows_per_batch(member), end - position))
            yield rows
            position += len(rows)
        member.steps.append(member.steps[-1] + quota)

    def _practise(self, member: LLMAlgorithm, lesson: Any) -> dict[str, Any]:
        metrics = member._practise(lesson)
        if (rewards := metrics.pop("rewards", None)) is not None:
            member.scores = [*member.scores, float(rewards.mean())][-_KEPT_SCORES:]
            if self._max_reward is not None:
                metrics["accuracy"] = float((rewards >= self._max_reward).mean())
        return metrics

    def evaluate(
        self, agents: Sequence[Any], episodes: int, purpose: Purpose, key: Sequence[int]
    ) -> list[list[float]]:
        rows = self._rows[purpose][:episodes]
        if purpose == "score" and not isinstance(self.gym, MultiTurnGym):
            seen, count = agents[0]._place[1], len(self.gym._train)
            if seen < count <= self.position:
                _log.warning(
                    "The champion learned from %s of the %s rows. No member that learned from more "
                    "was fitter.",
                    *(f"{seen:,}", f"{count:,}"),
                )
        self.evaluation_steps += len(rows) * len(agents)
        return judge(agents, self.gym, rows)

    def branch(self, key: Sequence[int]) -> None:
        """Members draw from their own generators, and on any worker get the same rows."""

    def news(self) -> State:
        return {"position": self.position}

    def merge(self, news: Sequence[State]) -> None:
        self.position = max(own["position"] for own in news)

    def state_dict(self) -> State:
        counts = {k: getattr(self, k) for k in ("steps", "evaluation_steps", "updates", "position")}
        return counts | {"fingerprint": self._fingerprint}

    def load_state_dict(self, state: State) -> None:
        if state["fingerprint"] != self._fingerprint:
            raise UsageError("The data has changed since the run, or its order or template.")
        vars(self).update({k: state[k] for k in self.state_dict() if k != "fingerprint"})

    @functools.cached_property
    def _fingerprint(self) -> str:
        return self.gym._fingerprint()

    def close(self) -> None:
        self.gym.close()


def _usual_options(gym: Gym) -> Options:
    """The tools and keywords of the chat template that every training row has."""
    rows = () if isinstance(gym, MultiTurnGym) or gym._chat.version == 1 else gym._train
    each = (options_of(row.values) for row in rows)
    usual = next(each, {})
    while usual and (own := next(each, None)) is not None:
        usual = {key: value for key, value in usual.items() if own.get(key) == value}
    return usual


def _budget(setup: Setup, gym: Gym) -> dict[str, int]:
    """By default every member, and so whichever becomes the champion, is dealt every row."""
    training = setup.manifest["training"]
    steps, evo_steps, size = (training[key] for key in ("steps", "evo_steps", "pop_size"))
    rows = 0 if isinstance(gym, MultiTurnGym) else len(gym._train)
    if steps < rows * size and "steps" in setup.defaults:
        steps = rows * size
        if "evo_steps" in setup.defaults:
            evo_steps = max(evo_steps, rows // _MOST_GENERATIONS)
        _log.info("So that each member learns from every row, steps is %s.", f"{steps:,}")
    elif steps < rows * size:
        _log.warning(
            "Each member learns from only %s of the %s rows. For all, leave steps out or give %s.",
            *(f"{count:,}" for count in (-(-steps // size), rows, rows * size)),
        )
    return {"steps": steps, "evo_steps": evo_steps}


def _check_fit(members: Sequence[LLMAlgorithm], gym: Gym) -> None:
    """Whatever a row would stop training with, it says now."""
    rows = gym._known_rows()
    longest = max(rows, key=lambda row: len(row.prompt))
    for member in members:
        if (limit := member._context(gym.max_context_length)) and len(longest.prompt) >= limit:
            raise UsageError(
                f"The prompt of {longest.where} has {len(longest.prompt)} tokens, and the model's "
                f"limit is {limit}. Raise max_model_len, or give the gym a max_context_length, "
                "which drops such rows."
            )
    members[0]._check_tokens(row.prompt for row in rows)
    members[0]._check_tokens(response.tokens for row in rows for response in row.responses)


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
